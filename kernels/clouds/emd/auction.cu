// The auction on the GPU: one launch, in which a team of blocks takes each sample from its points
// to its certificate (market.cuh).
//
// A sample takes some hundreds of rounds and steps, most of them with little work, so what limits
// it is the wait for memory and for barriers. Both are several times shorter within one block. So
// where a sample fits shared memory, each of its blocks keeps a copy and is a team by itself.
#include "clouds/emd/market.cuh"
#include "clouds/emd/strategies.h"
#include "common/arena.h"
#include "common/launch.cuh"

namespace matchops::emd {
namespace {

template <class W>
struct BlockState {
  TeamState<W> team;  // where the block is the whole team
  Box<W> shared_scratch[kMaxThreads / 32];
};

template <class W>
struct AuctionArgs {
  ForwardParams p;
  int blocks;            // for each sample
  TeamState<W>* states;  // [B], for what those blocks do together
  Offer<W>* offers;      // [B, 2, N], if they have copies
  char* memory;          // [B, Memory::bytes_for(N)], if the samples are in global memory
};

template <class W, bool kShared>
__global__ void __launch_bounds__(kMaxThreads, 1)
    auction_kernel(const __grid_constant__ AuctionArgs<W> args) {
  const ForwardParams& p = args.p;
  auto& block = *reinterpret_cast<BlockState<W>*>(ptx::shared_memory());
  const int size = p.side[0].size;
  const int64_t sample = blockIdx.x / args.blocks;
  const Team<W> alone(&block.team, 0, 1);
  const Team<W> together(args.states + sample, blockIdx.x % args.blocks, args.blocks);
  if (kShared && threadIdx.x < 3) block.team.tallies[threadIdx.x] = {};
  ptx::await_previous_kernel();

  Box<W> bounds, of_y;
  const bool usable = find_bounds(p.side[0], sample, bounds, block.shared_scratch) &
                      find_bounds(p.side[1], sample, of_y, block.shared_scratch);
  bounds.include(of_y);
  const State state = p.state(sample, usable);
  int64_t* match = p.match + sample * size;
  int matched = 0;
  W cost = state == State::empty ? 0 : NAN;
  if (state == State::valid) {
    const int count = p.side[0].length(sample);
    const Magnification<W> scale(bounds);
    char* memory = kShared ? reinterpret_cast<char*>(&block + 1)
                           : args.memory + sample * Memory<W>::bytes_for(size);
    const Copies<W> copies{kShared ? together : alone, args.offers + 2 * sample * size};
    Market<W> market(kShared ? alone : together, copies, {memory, count}, p, sample,
                     scale.factor());
    const double longest = longest_in(bounds, scale.factor(), p.squared);
    const double total = solve<W>(market, count, longest, p.squared, p.tolerance);
    cost = scale.undo(total, p.squared);
    if (!isnan(total)) market.write(together, match), matched = count;
  }
  together.for_each_thread(size - matched, [&](int i) { match[matched + i] = -1; });
  if (p.cost && threadIdx.x == 0 && together.rank() == 0) static_cast<W*>(p.cost)[sample] = cost;
}

}  // namespace

int shared_auction_bytes(const ForwardParams& p) {
  int bytes;
  p.dispatch([&](auto type) {
    using W = decltype(type);
    bytes = sizeof(BlockState<W>) + Memory<W>::bytes_for(p.side[0].size);
  });
  return bytes;
}

void auction_in_shared_memory(const Context& context, const ForwardParams& p, int threads,
                              int blocks) {
  p.dispatch([&](auto type) {
    using W = decltype(type);
    AuctionArgs<W> args{p, blocks};
    cuda::Grid grid{p.batch * blocks, threads, shared_auction_bytes(p)};
    if ((grid.cooperative = blocks > 1)) {
      Arena::allocate(context, [&](Arena& arena) {
        arena.take(args.states, p.batch);
        arena.take(args.offers, 2 * p.batch * p.side[0].size);
      });
      cuda::zero(context, args.states, p.batch * sizeof(TeamState<W>));
    }
    cuda::launch(context, grid.cooperative ? "emd.auction.copies" : "emd.auction.shared",
                 auction_kernel<W, true>, grid, args);
  });
}

void auction_in_global_memory(const Context& context, const ForwardParams& p, int threads,
                              int blocks) {
  p.dispatch([&](auto type) {
    using W = decltype(type);
    AuctionArgs<W> args{p, blocks};
    cuda::Grid grid{p.batch * blocks, threads, sizeof(BlockState<W>)};
    grid.needs_cache = true, grid.cooperative = blocks > 1;
    Arena::allocate(context, [&](Arena& arena) {
      arena.take(args.states, p.batch);
      arena.take(args.memory, p.batch * Memory<W>::bytes_for(p.side[0].size));
    });
    cuda::zero(context, args.states, p.batch * sizeof(TeamState<W>));
    cuda::launch(context, grid.cooperative ? "emd.auction.team" : "emd.auction.global",
                 auction_kernel<W, false>, grid, args);
  });
}

}  // namespace matchops::emd
