// k points for each query from all pairs, in any number of dimensions.
//
// A block has 32 queries, and takes the other cloud through shared memory 128 points and 16 axes at
// a time. A warp has four of the queries and a lane four of the points, so two 16-byte loads serve
// 16 differences. A matrix product would halve the arithmetic, but it cancels for near points.
//
//               points   lane 0  1 ... 31 | 0  1 ... 31 | 0  1 ... 31 | 0  1 ... 31
//   queries of warp 0      four offers for each, in the order of the points
//              warp 1
#include "clouds/neighbours/list.cuh"
#include "clouds/neighbours/strategies.h"
#include "clouds/shared/index.h"
#include "common/launch.cuh"
#include "common/vector.cuh"

namespace matchops::neighbours {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kEach = 4;
constexpr int kQueries = kEach * kWarps, kPoints = kEach * 32, kAxes = 16;

template <class W>
struct DenseArgs {
  ForwardParams p;
  const Bits<W>* reach;  // [2, B]
  Divisor blocks;        // of a sample
};

// In place of a List for a ball: its hits come in order, so they go straight to their slots.
template <class Goal>
class HitsInOrder {
 public:
  __device__ __forceinline__ void start(int64_t place) { place_ = place, count_ = 0; }

  __device__ __forceinline__ void offer(const Goal& goal, Hit hit) {
    const unsigned hits = __ballot_sync(~0u, hit < Hit::none());
    const int slot = count_ + __popc(hits & ((1u << threadIdx.x % 32) - 1));
    if (hit < Hit::none() && slot < goal.p.k) goal.keep(place_ + slot, hit);
    count_ += __popc(hits);
  }

  __device__ __forceinline__ void write(const Goal& goal) const {
    for (int slot = count_ + threadIdx.x % 32; slot < goal.p.k; slot += 32) {
      goal.write(place_ + slot, Hit::none());
    }
  }

  __device__ __forceinline__ bool is_full(const Goal& goal) const { return count_ >= goal.p.k; }

 private:
  int64_t place_;
  int count_;
};

// Calls put(axis, point, scaled coordinate) for kCount points from `first` on, reading memory in
// its own order. Points past `length` get `beyond`.
template <int kCount, class W, class Put>
__device__ __forceinline__ void stage(const Cloud& cloud, int64_t sample, int first, int length,
                                      int first_axis, int axes, W factor, W beyond, Put&& put) {
  const bool axes_together = axes == kAxes && cloud.stride[2] < cloud.stride[1];
  dispatch_narrower<W>(cloud.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(cloud.data) + sample * cloud.stride[0] +
                       first * cloud.stride[1] + first_axis * cloud.stride[2];
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < kCount * axes; i += kThreads) {
      const int axis = axes_together ? i % kAxes : i / kCount;
      const int point = axes_together ? i / kAxes : i % kCount;
      put(axis, point,
          first + point < length
              ? widen(data[point * cloud.stride[1] + axis * cloud.stride[2]]) * factor
              : beyond);
    }
  });
}

template <class W, class Goal, class Collector>
__global__ void __launch_bounds__(kThreads)
    dense_kernel(const __grid_constant__ DenseArgs<W> args) {
  // The padding spreads a column's writes over the banks.
  __shared__ Vector<W, kEach> queries[kAxes][kWarps + 1], points[kAxes][32 + 1];
  const ForwardParams& p = args.p;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index();
  int sample = blockIdx.x;
  const int first_query = args.blocks.peel(sample) * kQueries, mine = first_query + warp * kEach;
  ptx::await_previous_kernel();
  const Scale<W> scale = Scale<W>::of(max(args.reach[sample], args.reach[p.batch + sample]));
  const State state = p.state(sample, scale.finite);
  const int length = state == State::valid ? p.side[0].length(sample) : 0;
  const int other_length = p.side[1].length(sample);
#pragma unroll 1
  for (int query = max(mine, length); query < min(mine + kEach, p.side[0].size); ++query) {
    for (int slot = lane; slot < p.k; slot += 32) p.write_none<W>(sample, query, slot, state);
  }
  if (first_query >= length) return;

  const Goal goal(p, scale);
  Collector found[kEach];
#pragma unroll
  for (int q = 0; q < kEach; ++q) found[q].start(p.place(sample, mine + q));
#pragma unroll 1
  for (int first = 0; first < other_length; first += kPoints) {
    W sums[kEach][kEach] = {};
#pragma unroll 1
    for (int first_axis = 0; first_axis < p.dims(); first_axis += kAxes) {
      const int axes = min(p.dims() - first_axis, kAxes);
      if (first_axis > 0) __syncthreads();
      if (first == 0 || p.dims() > kAxes) {
        stage<kQueries>(
            p.side[0], sample, first_query, length, first_axis, axes, scale.factor, W(0),
            [&](int axis, int i, W x) { queries[axis][i / kEach].value[i % kEach] = x; });
      }
      stage<kPoints>(p.side[1], sample, first, other_length, first_axis, axes, scale.factor,
                     W(INFINITY),
                     [&](int axis, int i, W y) { points[axis][i % 32].value[i / 32] = y; });
      __syncthreads();
      const auto accumulate = [&](auto&& add) {
#pragma unroll 4
        for (int axis = 0; axis < axes; ++axis) {
          const Vector<W, kEach> x = queries[axis][warp], y = points[axis][lane];
#pragma unroll
          for (int i = 0; i < kEach * kEach; ++i) {
            add(sums[i / kEach][i % kEach], x.value[i / kEach] - y.value[i % kEach]);
          }
        }
      };
      if (p.manhattan) {
        accumulate([](W& sum, W apart) { sum += fabs(apart); });
      } else {
        accumulate([](W& sum, W apart) { sum = fma(apart, apart, sum); });
      }
    }

    bool done = true;
#pragma unroll
    for (int q = 0; q < kEach; ++q) {
      if (mine + q >= length) continue;
      // This loop stays rolled, as an offer is long. The sums rotate, to stay in registers.
#pragma unroll 1
      for (int index = first + lane; index < first + kPoints; index += 32) {
        found[q].offer(goal, goal.entry(sums[q][0], index < other_length ? index : INT_MAX));
#pragma unroll
        for (int i = 1; i < kEach; ++i) sums[q][i - 1] = sums[q][i];
      }
      if constexpr (std::is_same_v<Goal, Ball<W>>) {
        done &= found[q].is_full(goal);
      } else {
        done = false;
      }
    }
    if (__syncthreads_and(done)) break;
  }
#pragma unroll
  for (int q = 0; q < kEach; ++q) {
    if (mine + q < length) found[q].write(goal);
  }
}

template <class W, class Goal>
void run(const Context& context, const ForwardParams& p) {
  Bits<W>* reach = context.scratch<Bits<W>>(2 * p.batch);
  clouds::measure_reach<W>(context, p, 2, reach);
  const DenseArgs<W> args{p, reach, Divisor(ceil_div(p.side[0].size, kQueries))};
  const auto launch = [&](auto kernel) {
    cuda::launch(context, "neighbours.dense", kernel, {p.batch * args.blocks.value, kThreads},
                 args);
  };
  if constexpr (std::is_same_v<Goal, Ball<W>>) {
    launch(dense_kernel<W, Goal, HitsInOrder<Goal>>);
  } else {
    dispatch_rows(p.k, [&](auto rows) { launch(dense_kernel<W, Goal, List<Goal, rows>>); });
  }
}

}  // namespace

void search_densely(const Context& context, const ForwardParams& p) {
  dispatch_goal(p, [&](auto kind) {
    run<typename decltype(kind)::Wide, typename decltype(kind)::Type>(context, p);
  });
}

}  // namespace matchops::neighbours
