// The gradient of the input is a scatter of that of the columns, in which each part of a sample is
// an image of its own, and each point has its own source.
#include <vector>

#include "common/scatter/scatter.cuh"
#include "sampling/deform_conv/strategies.h"

namespace matchops::deform_conv {
namespace {

using scatter::kBatch;

constexpr int kStripWidth = 16;

// One tap of up to kCount pixels that lie one below the other.
template <int kCount>
struct PixelColumn {
  int count, first_source, width, stride, anchor_y, anchor_x;
  float by_y[kCount], by_x[kCount], mask[kCount];

  __device__ __forceinline__ PixelColumn(const Problem& p, const Tiling& t, int64_t sample,
                                         int part, int tap, int y, int x, int count)
      : count(count),
        first_source(tap * p.pixels() + y * t.width + x),
        width(t.width),
        stride(p.y.stride) {
    const int point = t.offset_parts.divide(part) * t.taps.value + tap;
    const int column = t.kernel_width.peel(tap);
    anchor_y = p.y.anchor(y, tap), anchor_x = p.x.anchor(x, column);
    dispatch_narrower<float>(p.offset.dtype, [&](auto type) {
      using P = decltype(type);
      const P *pair = p.offset.at<P>(sample, 2 * point, y, x),
              *its = p.mask.at<P>(sample, point, y, x);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        by_y[i] = widen(pair[0]), by_x[i] = widen(pair[p.offset.channel]);
        mask[i] = p.mask.data ? widen(*its) : 1;
        if (i + 1 < count) pair += p.offset.y, its += p.mask.y;
      }
    });
  }

  __device__ __forceinline__ scatter::Landing<float> landing(int i) const {
    return {{coordinate(anchor_y + i * stride, by_y[i]), coordinate(anchor_x, by_x[i])},
            mask[i],
            first_source + i * width};
  }
};

// Columns are numbered across a strip, then through the taps, and then down one strip and up the
// next, so that a block of the sort gets a compact patch.
struct PixelColumns {
  Problem p;
  Tiling t;
  Slice slice;
  Divisor samples, bands, width;

  // The first pixel of a band of a strip.
  __device__ __forceinline__ scatter::Cell start(int strip) const {
    const int band = bands.peel(strip);
    return {(strip % 2 ? bands.value - 1 - band : band) * kBatch, strip * kStripWidth};
  }

  __device__ __forceinline__ scatter::Cell expected(const scatter::Plane&, int index) const {
    const auto [y, x] = start(t.taps.divide(index / kStripWidth));
    return {p.y.anchor(min(y + kBatch / 2, p.y.cells - 1), p.y.kernel / 2),
            p.x.anchor(min(x + kStripWidth / 2, p.x.cells - 1), p.x.kernel / 2)};
  }

  template <int kCount>
  __device__ __forceinline__ auto column(const scatter::Plane& plane, int tap, int y, int x,
                                         int count) const {
    int part = int(plane.sample);
    const int64_t sample = slice.first_sample + samples.peel(part);
    return PixelColumn<kCount>(p, t, sample, slice.first_part + part, tap, y, x, count);
  }

  __device__ __forceinline__ auto batch(const scatter::Plane& plane, int index) const {
    int band = index / kStripWidth;
    const int tap = t.taps.peel(band);
    const auto [y, left] = start(band);
    const int x = left + index % kStripWidth;
    return column<kBatch>(plane, tap, y, min(x, t.width - 1),
                          x < t.width ? min(kBatch, p.y.cells - y) : 0);
  }

  __device__ __forceinline__ auto single(const scatter::Plane& plane, int point) const {
    const int x = width.peel(point), y = t.rows.peel(point);
    return column<1>(plane, point, y, x, 1).landing(0);
  }
};

struct UnpackArgs {
  Map to;  // from the slice's first sample and channel on
  const void* from;
  int64_t count;  // of vectors
  int part_shift, samples, height, width;
};

// Neighbouring threads write neighbouring elements.
template <class From, class T>
__global__ void unpack_kernel(const __grid_constant__ UnpackArgs args) {
  constexpr int kSize = 16 / sizeof(From);
  const int vectors = (1 << args.part_shift) / kSize, cells = args.height * args.width;
  const int shift = args.to.channels_last() ? 0 : 5;  // 2^shift cells come before the next vector
  cuda::for_each_item(args.count, [&](int64_t index) {
    const int lane = index & ((1 << shift) - 1);
    index >>= shift;
    const int channel = int(index & (vectors - 1)) * kSize;
    int64_t image = (index * kSize >> args.part_shift << shift) + lane;
    const int cell = int(peel(image, round_up(cells, 32)));
    if (cell >= cells) return;
    const auto vector = load<kSize>(static_cast<const From*>(args.from) +
                                    ((image * cells + cell) << args.part_shift) + channel);
    const int64_t sample = peel(image, args.samples);
    T* to = args.to.at<T>(sample, (image << args.part_shift) + channel, cell / args.width,
                          cell % args.width);
#pragma unroll
    for (int c = 0; c < kSize; ++c) {
      if constexpr (std::is_same_v<From, T>) {
        to[c * args.to.channel] = vector.value[c];
      } else {
        to[c * args.to.channel] = narrow<T>(vector.value[c]);
      }
    }
  });
}

// Returns the sums, in the input's dtype.
const void* scatter_by_sorting(const Context& context, const BackwardParams& p, const Tiling& t,
                               const Slice& slice, const void* columns) {
  const PixelColumns points{
      p, t, slice, Divisor(slice.samples), Divisor(ceil_div(p.y.cells, kBatch)), Divisor(t.width)};
  const int cell_bytes = t.part_channels() * size_of(p.input.dtype);
  scatter::Job job{};
  job.samples = slice.parts * slice.samples;
  job.groups = 1, job.channels = t.part_channels();
  job.sources = job.points = p.taps() * p.pixels();
  job.cells = p.y.size * p.x.size;
  job.batches = ceil_div(t.width, kStripWidth) * points.bands.value * p.taps() * kStripWidth;
  job.dtype = p.input.dtype;
  job.from = columns;
  job.to = context.scratch(job.samples * job.cells * cell_bytes);
  job.deterministic = p.deterministic;
  job.scratch_bytes = job.samples * (job.points + int64_t{job.cells}) * 24;
  scatter::run<float>(context, job, points, scatter::OneLayer(p.y.size, p.x.size));
  return job.to;
}

}  // namespace

void input_gradient(const Context& context, const BackwardParams& p, const Tiling& t,
                    const Slice& slice, const void* columns) {
  // The next slice uses the same memory again.
  std::vector<void*> borrowed;
  Context scope = context;
  scope.borrow = [&](int64_t bytes) { return borrowed.emplace_back(context.borrow(bytes)); };
  const float* wide = scatter_in_patches(scope, p, t, slice, columns);
  const int cell_bytes = t.part_channels() * (wide ? 4 : size_of(p.input.dtype));

  const Map& grad = p.grad_input;
  const UnpackArgs args{
      grad.advanced(slice.first_sample * grad.batch +
                    (slice.first_part << t.part_shift) * grad.channel),
      wide ? wide : scatter_by_sorting(scope, p, t, slice, columns),
      slice.parts * slice.samples * round_up(p.y.size * p.x.size, 32) * (cell_bytes / 16),
      t.part_shift,
      int(slice.samples),
      p.y.size,
      p.x.size};
  cuda::Grid grid = cuda::grid_for(args.count);
  grid.needs_cache = true;
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    using T = decltype(type);
    cuda::launch(context, "deform_conv.unpack_input",
                 wide ? unpack_kernel<float, T> : unpack_kernel<T, T>, grid, args);
  });
  for (void* block : borrowed) context.release(block);
}

}  // namespace matchops::deform_conv
