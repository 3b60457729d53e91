// The gradient of the value is a scatter of the output's gradient: this describes its points.
#include "common/scatter/scatter.cuh"
#include "deform2d/params.h"

namespace matchops::deform2d {
namespace {

using scatter::kBatch;

// Point k of up to kCount pixels that lie one below the other.
template <class W, int kCount>
struct Column {
  const Problem& p;
  int count, k, first_pixel, anchor_y, anchor_x;
  W by_y[kCount], by_x[kCount], weight[kCount];

  __device__ __forceinline__ Column(const Problem& p, const Softmax<W>* softmax, int64_t sample,
                                    int group, int y, int x, int k, int count)
      : p(p), count(count), k(k), first_pixel(y * p.x.cells + x) {
    const Tap tap = p.tap(k);
    anchor_y = p.y.anchor(y) + p.exact_scale * tap.y;
    anchor_x = p.x.anchor(x) + p.exact_scale * tap.x;
    const int64_t first = sample * p.pixels() + first_pixel;
    const auto step = [&](int i) { return min(i, max(count, 1) - 1) * p.x.cells; };
    dispatch_narrower<W>(p.in.dtype, [&](auto type) {
      using P = decltype(type);
      const P *offsets = p.in.offsets<P>(first, group) + 2 * k,
              *weights = p.in.weights<P>(first, group) + k;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const P* offset = stepped(offsets, step(i), p.in.offset_pixel);
        by_x[i] = widen(offset[0]);
        by_y[i] = widen(offset[1]);
        weight[i] = widen(*stepped(weights, step(i), p.in.weight_pixel));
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
        weight[i] = softmax[(first + step(i)) * p.groups + group](weight[i]);
    }
  }

  __device__ __forceinline__ scatter::Landing<W> landing(int i) const {
    const int pixel = first_pixel + i * p.x.cells;
    return {{coordinate(anchor_y + i * p.y.stride, by_y[i]), coordinate(anchor_x, by_x[i])},
            weight[i],
            pixel,
            pixel * p.points + k};
  }
};

// Columns are numbered down one strip of pixels and up the next, so that a block of the sort gets a
// compact patch.
template <class W>
struct Columns {
  Problem p;
  Divisor points, width, bands, strip_width;
  Softmax<W>* softmax;  // [B, Ho, Wo, G], with that option

  // The first pixel of a column, from its index without the point.
  __device__ __forceinline__ scatter::Cell start(int index) const {
    const int x = strip_width.peel(index), band = bands.peel(index);
    return {(index % 2 ? bands.value - 1 - band : band) * kBatch, index * strip_width.value + x};
  }

  __device__ __forceinline__ scatter::Cell expected(int index) const {
    const auto [y, x] = start(points.divide(index));
    const int middle = strip_width.divide(x) * strip_width.value + strip_width.value / 2;
    return {p.y.anchor(min(y + kBatch / 2, p.y.cells - 1)), p.x.anchor(min(middle, p.x.cells - 1))};
  }

  __device__ __forceinline__ auto batch(int64_t sample, int group, int index) const {
    const int k = points.peel(index);
    const auto [y, x] = start(index);
    const int count = x < p.x.cells ? min(kBatch, p.y.cells - y) : 0;
    return Column<W, kBatch>(p, softmax, sample, group, y, min(x, p.x.cells - 1), k, count);
  }

  __device__ __forceinline__ auto single(int64_t sample, int group, int point) const {
    const int k = points.peel(point), x = width.peel(point);
    return Column<W, 1>(p, softmax, sample, group, point, x, k, 1).landing(0);
  }
};

template <class W>
__global__ void softmax_kernel(const __grid_constant__ Columns<W> columns) {
  const Problem& p = columns.p;
  cuda::for_each_item(p.batch * p.pixels() * p.groups, [&](int64_t site) {
    int64_t pixel = site;
    const int group = peel(pixel, p.groups);
    dispatch_narrower<W>(p.in.dtype, [&](auto type) {
      columns.softmax[site] = Softmax<W>::of(p.in.weights<decltype(type)>(pixel, group), p.points);
    });
  });
}

template <class W>
void run(const Context& context, const Problem& p) {
  // A strip is so wide that a block's pixels reach over some 32 rows of the value.
  const int64_t wide =
      ceil_div(int64_t{scatter::kThreads} * kBatch * p.y.stride, int64_t{32} * p.points);
  const int strips = ceil_div(p.x.cells, 1 << std::clamp(ceil_log2(wide), 3, 5));
  Columns<W> columns{p, Divisor(p.points), Divisor(p.x.cells), Divisor(ceil_div(p.y.cells, kBatch)),
                     Divisor(ceil_div(p.x.cells, strips))};
  const int64_t sites = p.batch * p.pixels() * p.groups;
  const int64_t softmax_bytes = p.softmax ? sites * sizeof(Softmax<W>) : 0;
  if (p.softmax) {
    columns.softmax = static_cast<Softmax<W>*>(context.scratch(softmax_bytes));
    cuda::launch(context, "deform2d.softmax", softmax_kernel<W>, cuda::grid_for(sites), columns);
  }
  // The scratch memory is at most a wide copy of the output and the gradients.
  const int64_t results =
      sites * (p.channels + 3 * p.points) + p.batch * p.y.size * p.x.size * p.pitch();
  scatter::Job job;
  job.samples = p.batch;
  job.groups = p.groups;
  job.channels = p.channels;
  job.sources = p.pixels();
  job.points = p.pixels() * p.points;
  job.batches = columns.bands.value * strips * columns.strip_width.value * p.points;
  job.height = p.y.size;
  job.width = p.x.size;
  job.dtype = p.dtype;
  job.from = p.out;
  job.to = p.grad_value;
  job.deterministic = p.deterministic;
  job.scratch_bytes = std::max<int64_t>(results * sizeof(W) - softmax_bytes, 1 << 20);
  scatter::run<W>(context, job, columns);
}

}  // namespace

void value_gradient(const Context& context, const Problem& p) {
  p.dtype == DType::float64 ? run<double>(context, p) : run<float>(context, p);
}

}  // namespace matchops::deform2d
