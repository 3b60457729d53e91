// The points of the scatter that is the value's gradient. Each level is a layer.
//
// A decoder's few points leave most cells empty. A kernel that sorts their corners by cell in
// shared memory is only a few percent faster even there: reading the value for the points'
// gradients and writing this one are most of the time. Vector atomics take 1.6 to 3 times as long.
#include "common/scatter/layers.cuh"
#include "sampling/attention/strategies.h"
#include "sampling/shared/scatter.cuh"

namespace matchops::attention {
namespace {

using scatter::kBatch;
using scatter::kThreads;

// Up to kCount points of a level, kThreads apart. They are numbered through the queries.
template <class W, int kCount>
struct Batch {
  int count;
  int query[kCount];
  Position<W> at[kCount];
  W weight[kCount];

  __device__ __forceinline__ Batch(const Problem& p, const Softmax<W>* softmax,
                                   const scatter::Plane& plane, int first) {
    const Divisor each = p.level_points.count(plane.layer);
    const int all = p.queries * each.value, skipped = p.level_points.first(plane.layer);
    const int64_t first_query = plane.sample * p.queries;
    count = ceil_div(max(all - first, 0), kThreads);
    int k[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      query[i] = min(first + i * kThreads, all - 1);
      k[i] = each.peel(query[i]);
    }
    W x[kCount], y[kCount];
    dispatch_narrower<W>(p.in.offset_dtype, [&](auto type) {
      const auto* pairs = p.in.offsets<decltype(type)>(first_query, plane.group) + 2 * skipped;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto pair = load<2>(stepped(pairs, query[i], p.in.offset_query) + 2 * k[i]);
        x[i] = widen(pair.value[0]), y[i] = widen(pair.value[1]);
      }
    });
    dispatch_narrower<W>(p.in.weight_dtype, [&](auto type) {
      const auto* weights = p.in.weights<decltype(type)>(first_query, plane.group) + skipped;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        weight[i] = widen(stepped(weights, query[i], p.in.weight_query)[k[i]]);
      }
    });
    if (p.softmax) {
      softmax += (plane.sample * p.groups + plane.group) * p.queries;
#pragma unroll
      for (int i = 0; i < kCount; ++i) weight[i] = softmax[query[i]](weight[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      at[i] = {scaled(y[i], plane.height), scaled(x[i], plane.width)};
  }

  __device__ __forceinline__ scatter::Landing<W> landing(int i) const {
    return {at[i], weight[i], query[i]};
  }
};

template <class W>
struct ScatteredPoints {
  Problem p;
  const Softmax<W>* softmax;
  const scatter::Layer* levels;

  // Where there is a query for each cell, as in an encoder, it usually looks around that cell.
  __device__ __forceinline__ scatter::Cell expected(const scatter::Plane& plane, int index) const {
    if (p.queries != p.cells) return {0, 0};
    const int query = p.level_points.count(plane.layer)
                          .divide(index / kThreads * kThreads * kBatch + kThreads * kBatch / 2);
    int l = p.shapes.count - 1;
    while (l > 0 && levels[l].first_cell > query) --l;
    const scatter::Layer& home = levels[l];
    const float rows = __fdividef(query - home.first_cell, max(home.width, 1));
    return {int(__saturatef(__fdividef(rows, max(home.height, 1))) * plane.height),
            int((rows - floorf(rows)) * plane.width)};
  }

  __device__ __forceinline__ auto batch(const scatter::Plane& plane, int index) const {
    return Batch<W, kBatch>(p, softmax, plane,
                            index / kThreads * kThreads * kBatch + index % kThreads);
  }

  __device__ __forceinline__ auto single(const scatter::Plane& plane, int point) const {
    const Batch<W, 1> one(p, softmax, plane, point);
    scatter::Landing<W> landing = one.landing(0);
    if (!one.count) landing.at.y.cell = -2;  // outside: its level has fewer points than another
    return landing;
  }
};

struct Sizes {
  Shapes shapes;
  int cells;

  __device__ __forceinline__ Level size(int level) const { return shapes.find(cells, level); }
};

// The bins of all levels, or zero if the host does not know their sizes.
int count_bins(const Problem& p, const std::vector<int64_t>& sizes) {
  int bins = 0;
  if (sizes.empty()) return bins;
  Shapes{p.shapes.count, sizes.data()}.for_each(p.cells, [&](int, const Level& level) {
    bins += (level.height + 1) * scatter::Layer::bins_across(level.width);
  });
  return bins;
}

template <class W>
void run(const Context& context, const BackwardParams& p, int bins, const void* softmax) {
  scatter::Job job = sampling::scatter_job(p);
  job.points = p.shapes.count * p.queries * p.level_points.most();
  job.batches = ceil_div(p.queries * p.level_points.most(), kThreads * kBatch) * kThreads;
  const auto layers =
      scatter::make_table(context, job, Sizes{p.shapes, p.cells}, p.shapes.count, bins);
  scatter::run<W>(context, job,
                  ScatteredPoints<W>{p, static_cast<const Softmax<W>*>(softmax), layers.table},
                  layers);
}

}  // namespace

void value_gradient(const Context& context, const BackwardParams& p,
                    const std::vector<int64_t>& sizes, const void* softmax) {
  (p.dtype == DType::float64 ? run<double> : run<float>)(context, p, count_bins(p, sizes), softmax);
}

}  // namespace matchops::attention
