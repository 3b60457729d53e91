// Straight from global memory, for any strides and sizes: a thread for each pixel and channel
// forward, and for each pixel's position backward. Neighbouring threads have neighbouring pixels,
// so in a planar volume and for a smooth disparity they share their sectors.
#include "common/launch.cuh"
#include "matching/row_lookup/strategies.h"
#include "matching/row_lookup/window.cuh"

namespace matchops::row_lookup {
namespace {

template <class T>
__global__ void forward_kernel(const __grid_constant__ ForwardParams p) {
  cuda::for_each_item(p.pixels() * p.channels, [&](int64_t index) {
    const Pixel at = p.pixel(peel(index, p.pixels()));
    const Place<Wide<T>> place = p.place<Wide<T>>(at);
#pragma unroll 1
    for (int level = p.levels - 1; level >= 0; --level) {
      write_window<T>(p, at, place, level, int(index), at.in<T>(p.rows.map, index), p.rows.step);
    }
  });
}

template <class T>
__global__ void position_kernel(const __grid_constant__ BackwardParams p) {
  cuda::for_each_item(p.pixels(),
                      [&](int64_t index) { p.write_position_gradient<T>(p.pixel(index)); });
}

}  // namespace

void general_forward(const Context& context, const ForwardParams& p) {
  cuda::Grid grid = cuda::grid_for(p.pixels() * p.channels, 128);
  grid.needs_cache = true;
  dispatch(p.out.dtype, [&](auto type) {
    cuda::launch(context, "row_lookup.general_forward", forward_kernel<decltype(type)>, grid, p);
  });
}

void position_gradient(const Context& context, const BackwardParams& p) {
  dispatch(p.grad_out.dtype, [&](auto type) {
    cuda::launch(context, "row_lookup.position", position_kernel<decltype(type)>,
                 cuda::grid_for(p.pixels(), 64), p);
  });
}

}  // namespace matchops::row_lookup
