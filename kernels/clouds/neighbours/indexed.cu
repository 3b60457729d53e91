// k points for each query, from the spatial index. A warp has one query at a time.
//
//   a row of nodes   | 0 | 1 | 2 | ... | 31 |     a lane bounds a child; the least bound goes first
//   a tile           | 0 | 1 | 2 | ... | 31 |     a lane has a point, and offers it to the list
//
// Why a warp: its lanes never diverge, every query takes the tiles in its own best order, and the
// list is spread over the lanes' registers. The queries come in the order of their own index, so
// that those of a block find the same nodes and tiles in L1.
#include "clouds/neighbours/list.cuh"
#include "clouds/neighbours/strategies.h"
#include "clouds/shared/walk.cuh"
#include "common/launch.cuh"

namespace matchops::neighbours {
namespace {

using clouds::kTile;
using clouds::Node;

constexpr int kWarps = 4, kMaxQueries = 8;

template <class W>
struct IndexedArgs {
  ForwardParams p;
  clouds::Index<W> x, y;
  int queries;     // of a warp; it divides kTile
  Divisor blocks;  // of a sample
};

template <class W, class Goal, int kRows>
struct QuerySearch {
  using Bound = typename Goal::Entry;

  __device__ __forceinline__ Bound bound(const Node<W>& reference) const {
    const Node<W> node = reference;
    return goal.bound(square_between(query, node.box, factor), node.lowest_index);
  }

  __device__ __forceinline__ int rank(const Bound& bound) const {
    return bound < list.worst ? bound.rank() : clouds::kNoRank;
  }

  __device__ __forceinline__ bool enters(const Node<W>&) const { return true; }
  __device__ __forceinline__ void end_row() const {}

  __device__ __forceinline__ void visit(const IndexedPoint<W> point) {
    list.offer(goal, goal.entry(square_between(query, point.at, factor), point.index));
  }

  Goal goal;
  W factor;
  Point<W> query;  // scaled
  List<Goal, kRows> list;
};

template <class W, class Goal, int kRows>
__global__ void __launch_bounds__(32 * kWarps, 8)
    indexed_kernel(const __grid_constant__ IndexedArgs<W> args) {
  __shared__ clouds::WalkStack<typename Goal::Entry> stacks[32 * kWarps];
  const ForwardParams& p = args.p;
  int sample = blockIdx.x;
  const int first = (args.blocks.peel(sample) * kWarps + ptx::warp_index()) * args.queries;
  const clouds::Tree<W> own = args.x.tree(sample), other = clouds::pinned(args.y.tree(sample));
  const int thread = ptx::pinned(threadIdx.x), lane = ptx::pinned(thread % 32);
  ptx::await_previous_kernel();
  if (first >= own.tiles * kTile) return;
  const int filled = first / kTile * kTile + own.nodes[first / kTile].count;
  const Scale<W> scale = Scale<W>::of(max(args.x.reach[sample], args.y.reach[sample]));
  const State state = p.state(sample, scale.finite);
  const int length = state == State::valid ? p.side[0].length(sample) : 0;

#pragma unroll 1
  for (int query = max(first, length); query < min(first + args.queries, p.side[0].size); ++query) {
    for (int slot = threadIdx.x % 32; slot < p.k; slot += 32) {
      p.write_none<W>(sample, query, slot, state);
    }
  }
  if (length == 0) return;

  QuerySearch<W, Goal, kRows> search{Goal(p, scale), ptx::pinned(scale.factor)};
#pragma unroll 1
  for (int place = first; place < min(first + args.queries, filled); ++place) {
    const IndexedPoint<W> query = own.points[place];
    search.query = query.at * scale.factor;
    search.list.start(p.place(sample, query.index));
    clouds::walk(other, search, stacks[thread], lane);
    search.list.write(search.goal);
  }
}

template <class W, class Goal>
void run(const Context& context, const ForwardParams& p) {
  clouds::Indices<W> indices{p.batch, p.side[0].same_as(p.side[1]) ? 1 : 2};
  Arena::allocate(context, [&](Arena& arena) {
    for (int i = 0; i < indices.count; ++i) indices.side[i].take(arena, p.batch, p.side[i]);
  });
  clouds::build(context, indices);

  IndexedArgs<W> args{p, indices.side[0], indices.side[indices.count - 1], kMaxQueries};
  const int64_t warps = int64_t{128} * cuda::device_info(context.device).multiprocessors;
  while (args.queries > 1 && p.batch * p.side[0].size < args.queries * warps) args.queries /= 2;
  args.blocks = Divisor(ceil_div(args.x.tiles * kTile, kWarps * args.queries));
  dispatch_rows(p.k, [&](auto rows) {
    cuda::launch(context, "neighbours.indexed", indexed_kernel<W, Goal, rows>,
                 {p.batch * args.blocks.value, 32 * kWarps}, args);
  });
}

}  // namespace

void search_index(const Context& context, const ForwardParams& p) {
  dispatch_goal(p, [&](auto kind) {
    run<typename decltype(kind)::Wide, typename decltype(kind)::Type>(context, p);
  });
}

}  // namespace matchops::neighbours
