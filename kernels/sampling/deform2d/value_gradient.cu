// The points of the scatter that is the value's gradient.
//
// Why not one kernel that sorts a tile's points on chip, as attention's regions.cu does: it is at
// most a tenth faster, and slower on small maps and for far points. And its tensor-core products
// are too coarse for the offsets' gradients on smooth float32 features.
// Vector atomics take two to four times as long. Running beside the points' gradients on a second
// stream gains nothing, as the bandwidth of L1 and shared memory limits both.
#include "sampling/deform2d/strategies.h"
#include "sampling/shared/scatter.cuh"

namespace matchops::deform2d {
namespace {

using scatter::kBatch;

// Point k of up to kCount pixels that lie one below the other.
template <class W, int kCount>
struct PixelColumn {
  const Problem& p;
  int count, first_pixel, anchor_y, anchor_x;
  W by_y[kCount], by_x[kCount], weight[kCount];

  __device__ __forceinline__ PixelColumn(const Problem& p, const Softmax<W>* softmax,
                                         int64_t sample, int group, int y, int x, int k, int count)
      : p(p), count(count), first_pixel(y * p.x.cells + x) {
    const Tap tap = p.tap(k);
    anchor_y = p.y.anchor(y) + p.exact_scale * tap.y;
    anchor_x = p.x.anchor(x) + p.exact_scale * tap.x;
    const int64_t first = sample * p.queries + first_pixel;
    const auto step = [&](int i) { return min(i, max(count, 1) - 1) * p.x.cells; };
    dispatch_narrower<W>(p.in.offset_dtype, [&](auto type) {
      using P = decltype(type);
      const P *offsets = p.in.offsets<P>(first, group) + 2 * k,
              *weights = p.in.weights<P>(first, group) + k;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const P* offset = stepped(offsets, step(i), p.in.offset_query);
        by_x[i] = widen(offset[0]);
        by_y[i] = widen(offset[1]);
        weight[i] = widen(*stepped(weights, step(i), p.in.weight_query));
      }
    });
    if (p.exact_scale != 1) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        by_y[i] = p.displacement(tap.y, by_y[i]);
        by_x[i] = p.displacement(tap.x, by_x[i]);
      }
    }
    if (p.softmax) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        weight[i] =
            softmax[(sample * p.groups + group) * p.queries + first_pixel + step(i)](weight[i]);
    }
  }

  __device__ __forceinline__ scatter::Landing<W> landing(int i) const {
    const int pixel = first_pixel + i * p.x.cells;
    return {{coordinate(anchor_y + i * p.y.stride, by_y[i]), coordinate(anchor_x, by_x[i])},
            weight[i],
            pixel};
  }
};

// Columns are numbered down one strip of pixels and up the next, so that a block of the sort gets a
// compact patch.
template <class W>
struct PixelColumns {
  Problem p;
  Divisor points, bands, strip_width;
  const Softmax<W>* softmax;

  // The first pixel of a column, from its index without the point.
  __device__ __forceinline__ scatter::Cell start(int index) const {
    const int x = strip_width.peel(index), band = bands.peel(index);
    return {(index % 2 ? bands.value - 1 - band : band) * kBatch, index * strip_width.value + x};
  }

  __device__ __forceinline__ scatter::Cell expected(const scatter::Plane&, int index) const {
    const auto [y, x] = start(points.divide(index));
    const int middle = strip_width.divide(x) * strip_width.value + strip_width.value / 2;
    return {p.y.anchor(min(y + kBatch / 2, p.y.cells - 1)), p.x.anchor(min(middle, p.x.cells - 1))};
  }

  __device__ __forceinline__ auto batch(const scatter::Plane& plane, int index) const {
    const int k = points.peel(index);
    const auto [y, x] = start(index);
    const int count = x < p.x.cells ? min(kBatch, p.y.cells - y) : 0;
    return PixelColumn<W, kBatch>(p, softmax, plane.sample, plane.group, y, min(x, p.x.cells - 1),
                                  k, count);
  }

  __device__ __forceinline__ auto single(const scatter::Plane& plane, int point) const {
    const int k = points.peel(point), x = p.columns.peel(point);
    return PixelColumn<W, 1>(p, softmax, plane.sample, plane.group, point, x, k, 1).landing(0);
  }
};

template <class W>
void run(const Context& context, const BackwardParams& p) {
  // A strip is so wide that a block's pixels reach over some 32 rows of the value.
  const int64_t wide =
      ceil_div(int64_t{scatter::kThreads} * kBatch * p.y.stride, int64_t{32} * p.points);
  const int strips = ceil_div(p.x.cells, 1 << std::clamp(ceil_log2(wide), 3, 5));
  void* softmax = sampling::allocate_softmax(context, p);
  if (softmax) sampling::find_softmax(context, p, softmax);
  const PixelColumns<W> columns{p, Divisor(p.points), Divisor(ceil_div(p.y.cells, kBatch)),
                                Divisor(ceil_div(p.x.cells, strips)),
                                static_cast<Softmax<W>*>(softmax)};
  scatter::Job job = sampling::scatter_job(p);
  job.batches = columns.bands.value * strips * columns.strip_width.value * p.points;
  scatter::run<W>(context, job, columns, scatter::OneLayer(p.y.size, p.x.size));
}

}  // namespace

void value_gradient(const Context& context, const BackwardParams& p) {
  p.dtype == DType::float64 ? run<double>(context, p) : run<float>(context, p);
}

}  // namespace matchops::deform2d
