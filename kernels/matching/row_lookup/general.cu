// Straight from global memory, for any strides and sizes: a thread for each window forward, for
// each entry of a span backward, and for each pixel's position.
#include "common/launch.cuh"
#include "matching/row_lookup/strategies.h"

namespace matchops::row_lookup {
namespace {

template <class T>
__global__ void forward_kernel(const __grid_constant__ ForwardParams p) {
  cuda::for_each_item(p.pixels() * p.channels * p.levels, [&](int64_t index) {
    const Pixel at = p.pixel(peel(index, p.pixels()));
    const int channel = int(peel(index, p.channels));
    p.write_window<T>(at, p.place<Wide<T>>(at), int(index), channel, p.row<T>(at, channel));
  });
}

MATCHOPS_INLINE int touched_entries(const Problem& p) {
  return p.span() < p.entries ? p.span() : p.entries;
}

template <class T>
__global__ void rows_kernel(const __grid_constant__ BackwardParams p) {
  using W = Wide<T>;
  cuda::for_each_item(p.pixels() * p.channels * touched_entries(p), [&](int64_t index) {
    const int offset = int(peel(index, touched_entries(p))), channel = int(peel(index, p.channels));
    const Pixel at = p.pixel(index);
    const Place<W> place = p.place<W>(at);
    const int entry = max(p.span_begin(place.cell), 0) + offset;
    if (entry >= p.entries) return;
    T& sum = at.in<T>(p.grad_rows.map, channel)[entry];
    sum = narrow<T>(widen(sum) + p.entry_gradient<W>(place.cell, entry, [&](int level, int k) {
      return p.weight(p.first_tap<T>(p.grad_out, at, level, channel), place, level, k);
    }));
  });
}

template <class T>
__global__ void position_kernel(const __grid_constant__ BackwardParams p) {
  cuda::for_each_item(p.pixels(),
                      [&](int64_t index) { p.write_position_gradient<T>(p.pixel(index)); });
}

}  // namespace

void general_forward(const Context& context, const ForwardParams& p) {
  dispatch(p.out.dtype, [&](auto type) {
    cuda::launch(context, "row_lookup.general_forward", forward_kernel<decltype(type)>,
                 cuda::grid_for(p.pixels() * p.channels * p.levels), p);
  });
}

void general_rows_gradient(const Context& context, const BackwardParams& p) {
  dispatch(p.grad_out.dtype, [&](auto type) {
    cuda::launch(context, "row_lookup.general_rows", rows_kernel<decltype(type)>,
                 cuda::grid_for(p.pixels() * p.channels * touched_entries(p)), p);
  });
}

void position_gradient(const Context& context, const BackwardParams& p) {
  dispatch(p.grad_out.dtype, [&](auto type) {
    cuda::launch(context, "row_lookup.position", position_kernel<decltype(type)>,
                 cuda::grid_for(p.pixels(), 64), p);
  });
}

}  // namespace matchops::row_lookup
