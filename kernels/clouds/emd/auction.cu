// The auction on the GPU, with a block for each sample.
//
// In a round up to 32 points bid at once, each with a warp. Towards the end of a phase there are
// fewer, and each then has several warps. Of those that want the same object the first gets it.
// Why one block: a sample takes thousands of rounds, most with few bidders, and a barrier in a
// block costs a tenth of one across blocks.
#include "clouds/emd/auction.h"
#include "clouds/emd/strategies.h"
#include "clouds/shared/block.cuh"
#include "common/fast_math.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::emd {
namespace {

constexpr int kSlots = 32;

// An object and its price, or a bidder and the owner of the object with the same number.
template <class W>
struct alignas(16) PointState {
  Point<W> at;
  Price<W> tag;
};

template <class W>
struct alignas(16) RoundState {
  Box<W> shared_scratch[kMaxThreads / 32];
  Bid<W> bids[kSlots];
  int bidders[kSlots];
  int active;
};

template <class W>
struct AuctionArgs {
  ForwardParams p;
  PointState<W>* entries;  // [B, 2, N], unless they are in shared memory
};

template <class W, bool kSquared>
struct Market {
  using P = Price<W>;

  RoundState<W>& round_state;
  PointState<W>*bidders, *objects;
  int count;
  W per_cost;

  __device__ __forceinline__ P cost(const Point<W>& a, const Point<W>& b) const {
    const Point<W> apart = a - b;
    const W square = apart.dot(apart);
    return P(fmin((kSquared ? square : fast::sqrt(square)) * per_cost, W(kCap<W>)));
  }

  __device__ double total() const {
    double sum = 0;
    for (int j = threadIdx.x; j < count; j += blockDim.x) {
      const Point<W> apart = bidders[bidders[j].tag].at - objects[j].at;
      sum += kSquared ? apart.dot(apart) : sqrt(apart.dot(apart));
    }
    return block_sum(sum, round_state.shared_scratch);
  }

  __device__ void open(W new_per_cost) {
    per_cost = new_per_cost;
    for (int j = threadIdx.x; j < count; j += blockDim.x) {
      const Point<W> mine = objects[j].at;
      P least = kCap<W>;
#pragma unroll 8
      for (int i = 0; i < count; ++i) least = min(least, cost(bidders[i].at, mine));
      objects[j].tag = kCap<W> - least;
    }
  }

  __device__ double bound() const {
    P lowest = kNever<W>;
    for (int j = threadIdx.x; j < count; j += blockDim.x) lowest = min(lowest, objects[j].tag);
    lowest = block_reduce(lowest, round_state.shared_scratch, [](P a, P b) { return min(a, b); });
    int64_t sum = 0;
    for (int j = threadIdx.x; j < count; j += blockDim.x) sum -= objects[j].tag -= lowest;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const Point<W> mine = bidders[i].at;
      P least = kNever<W>;
#pragma unroll 8
      for (int j = 0; j < count; ++j) {
        const PointState<W> object = objects[j];
        least = min(least, cost(mine, object.at) + object.tag);
      }
      sum += least;
    }
    return double(block_sum(sum, round_state.shared_scratch));
  }

  __device__ void run_phase(P epsilon, int bits) const {
    const int warps = blockDim.x / 32, warp = ptx::warp_index();
    for (int j = threadIdx.x; j < count; j += blockDim.x) bidders[j].tag = -1;
    int active = min(count, kSlots), next = active;
    if (warp == 0) round_state.bidders[threadIdx.x] = threadIdx.x;
    __syncthreads();
#pragma unroll 1
    for (; active; active = round_state.active) {
      // A bidder has 2^shift warps.
      const int shift = max(0, __clz(active - 1) - __clz(warps - 1));
#pragma unroll 1
      for (int part = warp; part < active << shift; part += warps) {
        const Bid<W> bid =
            scan(round_state.bidders[part >> shift], bits, part & ((1 << shift) - 1), 1 << shift);
        if (threadIdx.x % 32 == 0) round_state.bids[part] = bid;
      }
      __syncthreads();
      if (warp == 0) award(active, shift, next, epsilon);
      __syncthreads();
    }
  }

  // A warp's bid for one of some parts of the objects.
  __device__ __forceinline__ Bid<W> scan(int bidder, int bits, int part, int parts) const {
    const Point<W> mine = bidders[bidder].at;
    const TieBreak<W> tie_break(bidder, bits);
    Bid<W> bid;
#pragma unroll 4
    for (int j = 32 * part + threadIdx.x % 32; j < count; j += 32 * parts) {
      const PointState<W> object = objects[j];
      const P value =
          cost(mine, object.at) + object.tag + P(j * tie_break.factor >> tie_break.shift);
      bid.second = min(bid.second, max(bid.best, value));
      if (value < bid.best) bid.best = value, bid.object = j;
    }
    const P best = warp_min(bid.best);
    const int object = warp_min(bid.best == best ? bid.object : INT_MAX);
    return {best, warp_min(bid.best == best && bid.object == object ? bid.second : bid.best),
            object};
  }

  // The first warp settles a round. Whoever loses or is outbid goes on, beside new bidders.
  __device__ __forceinline__ void award(int active, int shift, int& next, P epsilon) const {
    const int lane = threadIdx.x;
    const unsigned before = (1u << lane) - 1;
    const bool valid = lane < active << shift, bids = valid && lane >> shift << shift == lane;
    Bid<W> bid = valid ? round_state.bids[lane] : Bid<W>{};
    int bidder = bids ? round_state.bidders[lane >> shift] : -1;
    for (int other = 1; other < 1 << shift; other *= 2) {
      bid.merge({__shfl_xor_sync(~0u, bid.best, other), __shfl_xor_sync(~0u, bid.second, other),
                 __shfl_xor_sync(~0u, bid.object, other)});
    }
    const unsigned rivals = __match_any_sync(~0u, bids ? bid.object : -1);
    if (bids && !(rivals & before)) {
      objects[bid.object].tag += bid.second - bid.best + epsilon;
      const int outbid = int(bidders[bid.object].tag);
      bidders[bid.object].tag = bidder;
      bidder = outbid;
    }
    __syncwarp();
    const unsigned staying = __ballot_sync(~0u, bidder >= 0);
    const int stay = __popc(staying), joining = min(kSlots - stay, count - next);
    if (bidder >= 0) round_state.bidders[__popc(staying & before)] = bidder;
    if (lane < joining) round_state.bidders[stay + lane] = next + lane;
    if (lane == 0) round_state.active = stay + joining;
    next += joining;
  }
};

template <class W, bool kSquared, bool kShared>
__global__ void __launch_bounds__(kMaxThreads, 1)
    auction_kernel(const __grid_constant__ AuctionArgs<W> args) {
  const ForwardParams& p = args.p;
  auto& round_state = *reinterpret_cast<RoundState<W>*>(ptx::shared_memory());
  const int64_t sample = blockIdx.x;
  const int size = p.side[0].size;
  ptx::await_previous_kernel();
  const int count = p.side[0].length(sample);
  int64_t* match = p.match + sample * size;
  for (int i = threadIdx.x; i < size; i += blockDim.x) match[i] = -1;
  Box<W> bounds, of_y;
  const bool usable = find_bounds(p.side[0], sample, bounds, round_state.shared_scratch) &
                      find_bounds(p.side[1], sample, of_y, round_state.shared_scratch);
  bounds.include(of_y);
  const State state = p.state(sample, usable);
  W cost = state == State::empty ? 0 : NAN;
  if (state == State::valid) {
    const UnitScale<W> scale(bounds);
    auto* entries = kShared ? reinterpret_cast<PointState<W>*>(&round_state + 1)
                            : args.entries + 2 * sample * size;
    Market<W, kSquared> market{round_state, entries, entries + size, count};
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      market.bidders[i] = {p.side[0].point<W>(sample, i) * scale.factor(), i};
      market.objects[i] = {p.side[1].point<W>(sample, i) * scale.factor(), 0};
    }
    __syncthreads();
    const double total =
        solve<W>(market, count, longest_in(bounds, scale.factor(), kSquared), p.tolerance);
    cost = scale.undo(total, kSquared);
    for (int j = threadIdx.x; j < count && !isnan(total); j += blockDim.x)
      match[market.bidders[j].tag] = j;
  }
  if (p.cost && threadIdx.x == 0) static_cast<W*>(p.cost)[sample] = cost;
}

template <class W, bool kShared>
auto kernel_for(const ForwardParams& p) {
  return p.squared ? auction_kernel<W, true, kShared> : auction_kernel<W, false, kShared>;
}

}  // namespace

int shared_auction_bytes(const ForwardParams& p) {
  int bytes;
  p.dispatch([&](auto type) {
    using W = decltype(type);
    bytes = sizeof(RoundState<W>) + 2 * p.side[0].size * sizeof(PointState<W>);
  });
  return bytes;
}

void auction_in_shared_memory(const Context& context, const ForwardParams& p, int threads) {
  p.dispatch([&](auto type) {
    using W = decltype(type);
    cuda::launch(context, "emd.auction.shared", kernel_for<W, true>(p),
                 {p.batch, threads, shared_auction_bytes(p)}, AuctionArgs<W>{p});
  });
}

void auction_in_global_memory(const Context& context, const ForwardParams& p, int threads) {
  p.dispatch([&](auto type) {
    using W = decltype(type);
    cuda::launch(context, "emd.auction.global", kernel_for<W, false>(p),
                 {p.batch, threads, sizeof(RoundState<W>), true},
                 AuctionArgs<W>{p, context.scratch<PointState<W>>(2 * p.batch * p.side[0].size)});
  });
}

}  // namespace matchops::emd
