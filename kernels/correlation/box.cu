// The box sum that turns a single-tap volume into one of several taps, and its transpose.
//
// Tiling: a thread owns eight outputs of one column of one plane, with lanes along the dimension
// that is contiguous in the output. Why: where the box slides a pixel at a time, its rows are
// shared by the outputs below one another, so each is summed once, and all of a thread's loads for
// one column of the box are in flight together. No running sum is kept: it would lose accuracy.
#include "common/launch.cuh"
#include "correlation/strategies.h"

namespace matchops::correlation {
namespace {

constexpr int kRows = 8;
constexpr int kTaps = 5;  // rows of the box that are summed in one go

struct Args {
  Box box;
  int64_t bands, items;  // bands of kRows rows
};

template <class In>
__device__ void add_sliding(Wide<In> (&sum)[kRows], const Box& box, const In* plane, int64_t y,
                            int64_t x) {
  for (int64_t tap = 0; tap < box.y.taps; tap += kTaps) {
    const int taps = int(min(box.y.taps - tap, int64_t{kTaps}));
    const int64_t top = y + box.y.offset + tap;
    const int begin = int(min(max(-top, int64_t{0}), int64_t{kRows + kTaps}));
    const int end = int(max(min(box.y.in_size - top, int64_t{kRows + taps - 1}), int64_t{0}));
    Wide<In> rows[kRows + kTaps - 1] = {};
    for (int64_t v = 0; v < box.x.taps; ++v) {
      const int64_t column = box.x.source(x, v);
      if (column < 0) continue;
      const In* in = plane + top * box.in.y + column * box.in.x;
      In held[kRows + kTaps - 1];
#pragma unroll
      for (int row = 0; row < kRows + kTaps - 1; ++row, in += box.in.y) {
        held[row] = row >= begin && row < end ? *in : In{};
      }
#pragma unroll
      for (int row = 0; row < kRows + kTaps - 1; ++row) rows[row] += widen(held[row]);
    }
#pragma unroll
    for (int u = 0; u < kTaps; ++u) {
      if (u >= taps) break;
#pragma unroll
      for (int row = 0; row < kRows; ++row) sum[row] += rows[row + u];
    }
  }
}

template <class In>
__device__ void add_strided(Wide<In> (&sum)[kRows], const Box& box, const In* plane, int64_t y,
                            int64_t x) {
  for (int64_t u = 0; u < box.y.taps; ++u) {
    int64_t rows[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) rows[row] = box.y.source(y + row, u);
    for (int64_t v = 0; v < box.x.taps; ++v) {
      const int64_t column = box.x.source(x, v);
      if (column < 0) continue;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (rows[row] >= 0) sum[row] += widen(plane[rows[row] * box.in.y + column * box.in.x]);
      }
    }
  }
}

template <class In, class Out, bool kSliding>
__global__ void box_kernel(const __grid_constant__ Args args) {
  const Box& box = args.box;
  cuda::for_each_item(args.items, [&](int64_t item) {
    int64_t plane = box.out.channels_last() ? peel(item, box.planes) : 0;
    const int64_t x = peel(item, box.x.out_size), y = peel(item, args.bands) * kRows;
    if (!box.out.channels_last()) plane = peel(item, box.planes);
    Wide<In> sum[kRows] = {};
    if constexpr (kSliding) {
      add_sliding(sum, box, box.in.at<In>(item, plane, 0, 0), y, x);
    } else {
      add_strided(sum, box, box.in.at<In>(item, plane, 0, 0), y, x);
    }
    Out* out = box.out.at<Out>(item, plane, y, x);
    const int rows = int(min(box.y.out_size - y, int64_t{kRows}));
#pragma unroll
    for (int row = 0; row < kRows; ++row, out += box.out.y) {
      if (row < rows) *out = narrow<Out>(sum[row]);
    }
  });
}

template <class In, class Out>
void launch_box(const Context& context, const Box& box) {
  const int64_t bands = ceil_div(box.y.out_size, kRows);
  const Args args{box, bands, box.batch * box.planes * bands * box.x.out_size};
  const cuda::Grid grid = cuda::grid_for(args.items, 128);
  if (box.y.stride == 1 && box.y.divisor == 1 && box.y.tap_step == 1) {
    cuda::launch(context, "correlation.box_sliding", box_kernel<In, Out, true>, grid, args);
  } else {
    cuda::launch(context, "correlation.box_strided", box_kernel<In, Out, false>, grid, args);
  }
}

}  // namespace

void box_sum(const Context& context, const Box& box) {
  dispatch_box(box,
               [&](auto in, auto out) { launch_box<decltype(in), decltype(out)>(context, box); });
}

}  // namespace matchops::correlation
