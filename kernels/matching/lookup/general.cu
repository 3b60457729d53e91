// The lookup for any problem on any device, with lanes along the channels.
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "matching/lookup/direct.cuh"
#include "matching/lookup/strategies.h"

namespace matchops::lookup {
namespace {

// A warp walks down a window in strips, with a lane for each column's products. Calls
// body(tap, slopes) in one lane for each tap.
template <class T, class Body>
__device__ __forceinline__ void for_each_tap(const Problem& p, int64_t sample, int l, int y, int x,
                                             Body&& body) {
  using W = Wide<T>;
  const int lane = threadIdx.x % 32;
  const Level& level = p.level[l];
  const Position<W> at = p.window<W>(sample, l, y, x);
  const T* first = p.first.at<T>(sample, 0, y, x);
  for (int strip = 0; strip < p.across(); strip += 31) {
    W corners[4] = {};
    for (int i = 0; i < p.side(); ++i) {
      corners[0] = corners[2], corners[1] = corners[3], corners[2] = 0;
      for (int j = 0; j < min(32, p.side() - strip); ++j) {
        const int row = at.y.cell + i, column = at.x.cell + strip + j;
        if (!inside(row, level.height) || !inside(column, level.width)) continue;
        const T* cell = p.second.at<T>(sample, 0, 0, level.first_cell + row * level.width + column);
        W dot = 0;
        for (int c = lane; c < p.channels; c += 32) {
          dot += widen(first[c * p.first.channel]) * widen(cell[c * p.second.channel]);
        }
        dot = warp_sum(dot);
        if (lane == j) corners[2] = dot;
      }
      corners[3] = __shfl_down_sync(~0u, corners[2], 1);
      if (i > 0 && lane < min(31, p.across() - strip)) {
        body(p.tap(l, i - 1, strip + lane), at.interpolate(corners));
      }
    }
  }
}

template <class T>
__global__ void forward_kernel(const __grid_constant__ ForwardParams p) {
  cuda::for_each_item(32 * p.batch * p.levels * p.pixels(), [&](int64_t thread) {
    int64_t sample = thread / 32;
    const int x = peel(sample, p.width), y = peel(sample, p.height), l = peel(sample, p.levels);
    for_each_tap<T>(p, sample, l, y, x, [&](int tap, const Slopes<Wide<T>>& slopes) {
      *p.out.at<T>(sample, tap, y, x) = narrow<T>(Wide<T>(p.scale) * slopes.value);
    });
  });
}

template <class T>
__global__ void coords_gradient_kernel(const __grid_constant__ BackwardParams p) {
  using W = Wide<T>;
  cuda::for_each_item(32 * p.batch * p.pixels(), [&](int64_t thread) {
    int64_t sample = thread / 32;
    const int x = peel(sample, p.width), y = peel(sample, p.height);
    W by_y = 0, by_x = 0;
    for (int l = p.levels - 1; l >= 0; --l) {
      by_y /= 2, by_x /= 2;
      if (!p.touches(p.window<W>(sample, l, y, x), l)) continue;
      for_each_tap<T>(p, sample, l, y, x, [&](int tap, const Slopes<W>& slopes) {
        const W grad = widen(*p.grad_out.at<T>(sample, tap, y, x));
        by_y += grad * slopes.by_y;
        by_x += grad * slopes.by_x;
      });
    }
    by_y = warp_sum(by_y), by_x = warp_sum(by_x);
    if (thread % 32 == 0) p.write_coords_gradient(sample, y, x, by_y, by_x);
  });
}

template <class T>
__device__ __forceinline__ void put(T* to, Wide<T> value, bool add) {
  *to = narrow<T>(add ? widen(*to) + value : value);
}

template <class T>
__global__ void first_gradient_kernel(const __grid_constant__ BackwardParams p) {
  using W = Wide<T>;
  cuda::for_each_item(p.batch * p.pixels() * p.channels, [&](int64_t sample) {
    const int c = peel(sample, p.channels), x = peel(sample, p.width), y = peel(sample, p.height);
    const W sum = first_gradient_at<T>(p, sample, c, y, x);
    put(p.grad_first.at<T>(sample, c, y, x), W(p.scale) * sum, p.add);
  });
}

struct BinnedParams : BackwardParams {
  WindowBins bins;
};

template <class T>
__global__ void second_gradient_kernel(const __grid_constant__ BinnedParams p) {
  using W = Wide<T>;
  cuda::for_each_item(p.batch * p.cells * p.channels, [&](int64_t sample) {
    const int c = peel(sample, p.channels), cell = peel(sample, p.cells);
    int l = p.levels - 1;
    while (cell < p.level[l].first_cell) --l;
    const int within = cell - p.level[l].first_cell;
    const int row = within / p.level[l].width, column = within % p.level[l].width;
    const W sum = second_gradient_at<T>(p, p.bins, int(sample), c, l, row, column);
    put(p.grad_second.at<T>(sample, c, 0, cell), W(p.scale) * sum, p.add);
  });
}

template <class Params, class Kernel>
void launch(const Context& context, const char* name, const Params& p, int64_t per_sample,
            Kernel&& kernel) {
  dispatch(p.first.dtype, [&](auto type) {
    cuda::launch(context, name, kernel(type), cuda::grid_for(p.batch * per_sample), p);
  });
}

}  // namespace

void general_forward(const Context& context, const ForwardParams& p) {
  launch(context, "lookup.general_forward", p, int64_t{32} * p.levels * p.pixels(),
         [](auto type) { return forward_kernel<decltype(type)>; });
}

void general_coords_gradient(const Context& context, const BackwardParams& p) {
  launch(context, "lookup.general_coords", p, int64_t{32} * p.pixels(),
         [](auto type) { return coords_gradient_kernel<decltype(type)>; });
}

void general_first_gradient(const Context& context, const BackwardParams& p) {
  launch(context, "lookup.general_first", p, int64_t{p.channels} * p.pixels(),
         [](auto type) { return first_gradient_kernel<decltype(type)>; });
}

void general_second_gradient(const Context& context, const BackwardParams& p,
                             const WindowBins& bins) {
  launch(context, "lookup.general_second", BinnedParams{p, bins}, int64_t{p.channels} * p.cells,
         [](auto type) { return second_gradient_kernel<decltype(type)>; });
}

}  // namespace matchops::lookup
