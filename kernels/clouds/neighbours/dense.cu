// k points for each query from all pairs, in any number of dimensions.
//
// A block has 32 queries, and takes the other cloud through shared memory in tiles of 128 points.
// A warp has four of the queries and a lane four of the points, so two 16-byte loads serve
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
constexpr int kQueries = kEach * kWarps, kPoints = kEach * 32, kRows = 16;

template <class W>
struct DenseArgs {
  ForwardParams p;
  const Bits<W>* reach;  // [2, B]
  Divisor blocks;        // of a sample
  Divisor rows_of_tile;  // in a Stage
};

// What is in shared memory at a time: kRows rows of kCount scaled coordinates, each for one axis of
// one tile of points. That is several tiles if the clouds have few axes, and else part of a tile.
template <class W, int kCount>
class Stage {
 public:
  // Starts the loads from point `first` and axis `first_axis` on. Points past `length` get
  // `beyond`.
  __device__ __forceinline__ void load(const Cloud& cloud, const Divisor& rows_of_tile,
                                       int64_t sample, int first, int first_axis, int length,
                                       W beyond) {
    // Neighbouring threads follow the memory's order.
    along_axes_ = cloud.dims >= kRows && cloud.stride[2] < cloud.stride[1];
    dispatch_narrower<W>(cloud.dtype, [&](auto type) {
      const auto* data = static_cast<const decltype(type)*>(cloud.data) + sample * cloud.stride[0];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        int tile = row(i);
        const int axis = first_axis + rows_of_tile.peel(tile);
        const int point = first + tile * kCount + column(i);
        const bool valid = point < length && axis < cloud.dims;
        held_[i] = valid ? widen(data[point * cloud.stride[1] + axis * cloud.stride[2]]) : beyond;
      }
    });
  }

  // Calls put(row, column, coordinate) for what this thread has loaded.
  template <class Put>
  __device__ __forceinline__ void store(W factor, Put&& put) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) put(row(i), column(i), held_[i] * factor);
  }

 private:
  static constexpr int kHeld = kRows * kCount / kThreads;

  __device__ __forceinline__ unsigned row(int i) const {
    return along_axes_ ? threadIdx.x % kRows : threadIdx.x / kCount + i * (kThreads / kCount);
  }
  __device__ __forceinline__ unsigned column(int i) const {
    return along_axes_ ? threadIdx.x / kRows + i * (kThreads / kRows) : threadIdx.x % kCount;
  }

  bool along_axes_;
  W held_[kHeld];
};

template <class W>
struct Staged {
  // The padding spreads a column's writes over the banks.
  Vector<W, kEach> queries[kRows][kWarps + 1], points[kRows][32 + 1];

  // Adds so many axes to sums[query][point], with the points' from `first_row` on.
  __device__ __forceinline__ void add(W (&sums)[kEach][kEach], int first_row, int axes,
                                      bool manhattan) const {
    const auto accumulate = [&](auto&& join) {
#pragma unroll 4
      for (int axis = 0; axis < axes; ++axis) {
        const Vector<W, kEach> x = queries[axis][threadIdx.x / 32];
        const Vector<W, kEach> y = points[first_row + axis][threadIdx.x % 32];
#pragma unroll
        for (int i = 0; i < kEach * kEach; ++i) {
          join(sums[i / kEach][i % kEach], x.value[i / kEach] - y.value[i % kEach]);
        }
      }
    };
    if (manhattan) return accumulate([](W& sum, W apart) { sum += fabs(apart); });
    accumulate([](W& sum, W apart) { sum = fma(apart, apart, sum); });
  }
};

// Offers a query the tile of points from `first` on.
template <class W, class Goal, int kListRows>
__device__ __forceinline__ void offer(List<Goal, kListRows>& list, const Goal& goal,
                                      W (&sums)[kEach], int first, int length) {
  // This loop stays rolled, as an offer is long. The sums rotate, to stay in registers.
#pragma unroll 1
  for (int index = first + threadIdx.x % 32; index < first + kPoints; index += 32) {
    list.offer(goal, goal.entry(sums[0], index < length ? index : INT_MAX));
#pragma unroll
    for (int i = 1; i < kEach; ++i) sums[i - 1] = sums[i];
  }
}

template <class W, class Goal, int kListRows>
__global__ void __launch_bounds__(kThreads)
    dense_kernel(const __grid_constant__ DenseArgs<W> args) {
  __shared__ Staged<W> staged;
  const ForwardParams& p = args.p;
  int sample = blockIdx.x;
  const int first_query = args.blocks.peel(sample) * kQueries;
  const int mine = first_query + ptx::warp_index() * kEach;
  ptx::await_previous_kernel();
  const int other_length = p.side[1].length(sample);
  Stage<W, kQueries> queries;
  Stage<W, kPoints> points;
  const auto load = [&](int first, int first_axis) {
    const int end = min(first_query + kQueries, p.side[0].length(sample));
    if (first == 0 || p.dims() > kRows) {
      queries.load(p.side[0], args.rows_of_tile, sample, first_query, first_axis, end, 0);
    }
    points.load(p.side[1], args.rows_of_tile, sample, first, first_axis, other_length, INFINITY);
  };
  load(0, 0);

  const Scale<W> scale = Scale<W>::of(max(args.reach[sample], args.reach[p.batch + sample]));
  const State state = p.state(sample, scale.finite);
  const int length = state == State::valid ? p.side[0].length(sample) : 0;
#pragma unroll 1
  for (int query = max(mine, length); query < min(mine + kEach, p.side[0].size); ++query) {
    for (int slot = threadIdx.x % 32; slot < p.k; slot += 32)
      p.write_none<W>(sample, query, slot, state);
  }
  if (first_query >= length) return;

  const Goal goal(p, scale);
  List<Goal, kListRows> found[kEach];
#pragma unroll
  for (int q = 0; q < kEach; ++q) found[q].start(p.place(sample, mine + q));
  const int rows = args.rows_of_tile.value, step = args.rows_of_tile.divide(kRows) * kPoints;
  W sums[kEach][kEach] = {};
  // The next stage is loaded while this one is compared.
#pragma unroll 1
  for (int first = 0, first_axis = 0; first < other_length;) {
    queries.store(scale.factor, [&](int row, int i, W x) {
      staged.queries[row][i / kEach].value[i % kEach] = x;
    });
    points.store(scale.factor,
                 [&](int row, int i, W y) { staged.points[row][i % 32].value[i / 32] = y; });
    __syncthreads();
    const bool last_axes = first_axis + kRows >= p.dims();
    const int next = last_axes ? first + step : first,
              next_axis = last_axes ? 0 : first_axis + kRows;
    if (next < other_length) load(next, next_axis);

#pragma unroll 1
    for (int tile = first, row = 0; tile < min(first + step, other_length);
         tile += kPoints, row += rows) {
      staged.add(sums, row, min(p.dims() - first_axis, kRows), p.manhattan);
      if (!last_axes) break;
#pragma unroll
      for (int q = 0; q < kEach; ++q) {
        if (mine + q < length) offer(found[q], goal, sums[q], tile, other_length);
#pragma unroll
        for (W& sum : sums[q]) sum = 0;
      }
    }
    __syncthreads();
    first = next, first_axis = next_axis;
  }
#pragma unroll
  for (int q = 0; q < kEach; ++q) {
    if (mine + q < length) found[q].write(goal);
  }
}

template <class W, class Goal>
void run(const Context& context, const ForwardParams& p) {
  const DenseArgs<W> args{p, clouds::measure_reach<W>(context, p),
                          Divisor(ceil_div(p.side[0].size, kQueries)),
                          Divisor(std::min(p.dims(), kRows))};
  dispatch_rows(p.k, [&](auto rows) {
    cuda::launch(context, "neighbours.dense", dense_kernel<W, Goal, rows>,
                 {p.batch * args.blocks.value, kThreads}, args);
  });
}

}  // namespace

void search_densely(const Context& context, const ForwardParams& p) {
  dispatch_goal(p, [&](auto kind) {
    run<typename decltype(kind)::Wide, typename decltype(kind)::Type>(context, p);
  });
}

}  // namespace matchops::neighbours
