// Ball queries in a small cloud of up to three dimensions, from all pairs.
//
// A block has 32 queries, and takes the other cloud through shared memory 1,024 points at a time.
//
//   compare   a lane for each query, and 128 points for each warp -> a bit for each pair
//   write     four queries for each warp, and a word of 32 bits for each lane
//
// Why bits: they are in the order of the points, so a prefix sum gives every hit its slot, and
// comparing needs neither a branch nor another lane.
#include "clouds/neighbours/strategies.h"
#include "clouds/shared/index.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::neighbours {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kEach = 32 / kWarps, kPoints = 32 * 32;

template <class W>
struct BallArgs {
  ForwardParams p;
  const Bits<W>* reach;  // [2, B]
  Divisor blocks;        // of a sample
};

template <class W, bool kHollow>
__global__ void __launch_bounds__(kThreads) ball_kernel(const __grid_constant__ BallArgs<W> args) {
  __shared__ IndexedPoint<W> points[kPoints];
  __shared__ unsigned words[32][32 + 1];  // by word and query
  const ForwardParams& p = args.p;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index();
  int sample = blockIdx.x;
  const int first_query = args.blocks.peel(sample) * 32, mine = first_query + warp * kEach;
  ptx::await_previous_kernel();
  const Scale<W> scale = Scale<W>::of(max(args.reach[sample], args.reach[p.batch + sample]));
  const int length = p.state(sample, scale.finite) == State::valid ? p.side[0].length(sample) : 0;
  const int other_length = first_query < length ? p.side[1].length(sample) : 0;
  const Point<W> far{INFINITY, INFINITY, INFINITY};
  const Point<W> query = first_query + lane < length
                             ? p.side[0].point<W>(sample, first_query + lane) * scale.factor
                             : far;
  const Ball<W> ball(p, scale);

  int counts[kEach] = {};
#pragma unroll 1
  for (int first = 0; first < other_length; first += kPoints) {
    const int count = min(other_length - first, kPoints);
    Point<W> loaded[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      loaded[i] =
          p.side[1].point<W>(sample, first + min(i * kThreads + int(threadIdx.x), count - 1));
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      points[i * kThreads + threadIdx.x] = {i * kThreads + threadIdx.x < count ? loaded[i] : far};
    }
    __syncthreads();
#pragma unroll 1
    for (int word = warp; word * 32 < count; word += kWarps) {
      unsigned hits = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const IndexedPoint<W> point = points[word * 32 + i];
        const W square = square_between(query, point.at, scale.factor);
        if (square < ball.limit && !(kHollow && ball.is_too_near(square))) hits |= 1u << i;
      }
      words[word][lane] = hits;
    }
    __syncthreads();
    bool full = true;
#pragma unroll
    for (int q = 0; q < kEach; ++q) {
      unsigned hits = lane * 32 < count ? words[lane][warp * kEach + q] : 0;
      const int through = counts[q] + warp_prefix(__popc(hits));
      int64_t* index = p.index + p.place(sample, mine + q);
#pragma unroll 1
      for (int slot = through - __popc(hits); hits && slot < p.k; hits &= hits - 1) {
        index[slot++] = first + lane * 32 + __ffs(hits) - 1;
      }
      counts[q] = __shfl_sync(~0u, through, 31);
      full &= counts[q] >= p.k;
    }
    if (first + kPoints >= other_length || __syncthreads_and(full)) break;
  }
#pragma unroll
  for (int q = 0; q < kEach; ++q) {
#pragma unroll 1
    for (int slot = counts[q] + lane; slot < p.k && mine + q < p.side[0].size; slot += 32) {
      p.index[p.place(sample, mine + q) + slot] = -1;
    }
  }
}

}  // namespace

void search_small_balls(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) {
    using W = decltype(type);
    const BallArgs<W> args{p, clouds::measure_reach<W>(context, p),
                           Divisor(ceil_div(p.side[0].size, 32))};
    cuda::launch(context, "neighbours.ball",
                 p.min_radius > 0 ? ball_kernel<W, true> : ball_kernel<W, false>,
                 {p.batch * args.blocks.value, kThreads}, args);
  });
}

}  // namespace matchops::neighbours
