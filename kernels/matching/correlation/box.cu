// The box sum that turns a single-tap volume into one of several taps, and its transpose.
//
// Tiling: a thread owns eight outputs of one column of one plane, with lanes along the dimension
// that is contiguous in the output. Why: where the box slides a pixel at a time, its rows are
// shared by the outputs below one another, so each is summed once, and all of a thread's loads for
// one column of the box are in flight together. No running sum is kept: it would lose accuracy.
#include "common/launch.cuh"
#include "matching/correlation/strategies.h"

namespace matchops::correlation {
namespace {

constexpr int kRows = 8;
constexpr int kThreads = 128;

// A box of stride 1, in 32 bits.
struct SlidingArgs {
  Map in, out;
  Divisor inner, columns, bands, outer;  // the planes are `inner` or `outer`, by the layout
  int items;
  int in_height, in_width, out_height;
  int top, left, taps_y, taps_x, step_x;
  int in_y, in_x, out_y;  // strides in bytes
};

// Sums the box's rows kTaps at a time.
template <class In, class Out, int kTaps>
__global__ void __launch_bounds__(kThreads) sliding_kernel(const __grid_constant__ SlidingArgs a) {
  constexpr int kSpan = kRows + kTaps - 1;
  int b = blockIdx.x * kThreads + threadIdx.x;
  const bool idle = b >= a.items;
  int plane = a.inner.peel(b);
  const int x = a.columns.peel(b), y = a.bands.peel(b) * kRows;
  plane += a.outer.peel(b);
  const char* in = reinterpret_cast<const char*>(a.in.at<In>(b, plane, 0, 0));
  ptx::await_previous_kernel();
  if (idle) return;

  Wide<In> sum[kRows] = {};
#pragma unroll 1
  for (int tap = 0; tap < a.taps_y; tap += kTaps) {
    const int top = y + a.top + tap;
    // Rows outside are read from the nearest one inside and then dropped, so no load has a test.
    const char* rows[kSpan];
    Wide<In> totals[kSpan] = {};
#pragma unroll
    for (int n = 0; n < kSpan; ++n) rows[n] = in + min(max(top + n, 0), a.in_height - 1) * a.in_y;
#pragma unroll 1
    for (int v = 0, column = x + a.left; v < a.taps_x; ++v, column += a.step_x) {
      if (!inside(column, a.in_width)) continue;
      const unsigned offset = column * a.in_x;
#pragma unroll
      for (int n = 0; n < kSpan; ++n)
        totals[n] += widen(*reinterpret_cast<const In*>(rows[n] + offset));
    }
#pragma unroll
    for (int n = 0; n < kSpan; ++n) totals[n] = inside(top + n, a.in_height) ? totals[n] : 0;
#pragma unroll
    for (int u = 0; u < kTaps; ++u) {
      if (tap + u >= a.taps_y) break;
#pragma unroll
      for (int row = 0; row < kRows; ++row) sum[row] += totals[row + u];
    }
  }
  char* out = reinterpret_cast<char*>(a.out.at<Out>(b, plane, y, x));
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (y + row < a.out_height)
      *reinterpret_cast<Out*>(out + unsigned(row * a.out_y)) = narrow<Out>(sum[row]);
  }
}

struct GeneralArgs {
  BoxSum box;
  int64_t bands, items;
};

template <class In, class Out>
__global__ void general_kernel(const __grid_constant__ GeneralArgs args) {
  const BoxSum& box = args.box;
  cuda::for_each_item(args.items, [&](int64_t b) {
    int64_t plane = box.out.channels_last() ? peel(b, box.planes) : 0;
    const int64_t x = peel(b, box.x.out_size), y = peel(b, args.bands) * kRows;
    if (!box.out.channels_last()) plane = peel(b, box.planes);
    Wide<In> sum[kRows] = {};
    for (int64_t u = 0; u < box.y.taps; ++u) {
      int64_t rows[kRows];
#pragma unroll
      for (int n = 0; n < kRows; ++n) rows[n] = box.y.source(y + n, u);
      for (int64_t v = 0; v < box.x.taps; ++v) {
        const int64_t column = box.x.source(x, v);
        if (column < 0) continue;
        const In* in = box.in.at<In>(b, plane, 0, column);
#pragma unroll
        for (int n = 0; n < kRows; ++n)
          sum[n] += widen(rows[n] >= 0 ? in[rows[n] * box.in.y] : In{});
      }
    }
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      if (y + n < box.y.out_size) *box.out.at<Out>(b, plane, y + n, x) = narrow<Out>(sum[n]);
    }
  });
}

bool slides(const BoxSum& box, int64_t items) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  for (const BoxAxis& a : {box.y, box.x}) {
    if (a.stride != 1 || a.divisor != 1) return false;
    if (a.in_size + a.out_size + std::abs(a.offset) + a.taps * a.tap_step >= kLimit) return false;
  }
  const int64_t in = box.y.in_size * box.in.y + box.x.in_size * box.in.x;
  return box.y.tap_step == 1 && items < kLimit && in * size_of(box.in.dtype) < kLimit &&
         kRows * box.out.y * size_of(box.out.dtype) < kLimit;
}

SlidingArgs sliding_args(const BoxSum& box, int64_t bands, int64_t items) {
  SlidingArgs a;
  a.in = box.in;
  a.out = box.out;
  (box.out.channels_last() ? a.inner : a.outer) = Divisor(box.planes);
  a.columns = Divisor(box.x.out_size);
  a.bands = Divisor(bands);
  a.items = int(items);
  a.in_height = int(box.y.in_size);
  a.in_width = int(box.x.in_size);
  a.out_height = int(box.y.out_size);
  a.top = int(box.y.offset);
  a.left = int(box.x.offset);
  a.taps_y = int(box.y.taps);
  a.taps_x = int(box.x.taps);
  a.step_x = int(box.x.tap_step);
  a.in_y = int(box.in.y * size_of(box.in.dtype));
  a.in_x = int(box.in.x * size_of(box.in.dtype));
  a.out_y = int(box.out.y * size_of(box.out.dtype));
  return a;
}

}  // namespace

void box_sum(const Context& context, const BoxSum& box) {
  const int64_t bands = ceil_div(box.y.out_size, kRows);
  const int64_t items = box.batch * box.planes * bands * box.x.out_size;
  dispatch_box(box, [&](auto in, auto out) {
    using In = decltype(in);
    using Out = decltype(out);
    if (slides(box, items)) {
      cuda::launch(context, "correlation.box_sliding",
                   box.y.taps <= 3 ? sliding_kernel<In, Out, 3> : sliding_kernel<In, Out, 5>,
                   {ceil_div(items, kThreads), kThreads}, sliding_args(box, bands, items));
    } else {
      cuda::launch(context, "correlation.box_general", general_kernel<In, Out>,
                   cuda::grid_for(items), GeneralArgs{box, bands, items});
    }
  });
}

}  // namespace matchops::correlation
