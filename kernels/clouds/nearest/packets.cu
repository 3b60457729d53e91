// Nearest points on the GPU. A warp takes a tile of one cloud, with a lane for each point, and
// walks the other cloud's index with all 32 at once.
//
//   this cloud    | tile | tile | tile | ...     a warp each
//   other cloud   | child | child | ... |        1. a lane for each child: is it near the tile?
//                     \____/                     2. a lane for each point: does it need the child?
//                      tile                      3. each lane compares its point with all 32
//
// Why a packet: points that lie together need mostly the same tiles, and one nearest point fits a
// lane's registers. The search for k of them gives each query a warp (neighbours/indexed.cu).
#include "clouds/nearest/average.cuh"
#include "clouds/shared/walk.cuh"
#include "common/launch.cuh"

namespace matchops::nearest {
namespace {

using clouds::Bits;
using clouds::bits_of;
using clouds::kTile;
using clouds::Neighbour;
using clouds::Node;

constexpr int kWarps = 4, kRun = 8;

template <class W>
class PacketSearch {
 public:
  struct Bound {
    W gap;     // from the packet's box
    int rank;  // by the distance from the anchor

    static __device__ __forceinline__ Bound none() { return {INFINITY, clouds::kNoRank}; }
  };

  __device__ __forceinline__ PacketSearch(const Point<W>& point, const Box<W>& around, W factor,
                                          IndexedPoint<W>* stage)
      : mine_(point * factor),
        around_{around.low * factor, around.high * factor},
        factor_(factor),
        stage_(stage) {
    anchor_on(~0u);
  }

  __device__ __forceinline__ Bound bound(const Node<W>& node) const {
    const Neighbour<W> nearest{bits_of(square_between(anchor_, node.box, factor_)), 0};
    return {square_between(around_, node.box, factor_), nearest.rank()};
  }

  __device__ __forceinline__ int rank(const Bound& bound) const {
    return bound.gap <= farthest_ ? bound.rank : clouds::kNoRank;
  }

  __device__ __forceinline__ bool enters(const Node<W>& reference) {
    const Node<W> node = reference;
    const Neighbour<W> best{bits_of(square_between(mine_, node.box, factor_)), node.lowest_index};
    const unsigned needing = __ballot_sync(~0u, best < found);
    if (needing && node.count == 0) anchor_on(needing);
    return needing;
  }

  // A tile is loaded while the one before it is compared.
  __device__ __forceinline__ void visit(const IndexedPoint<W> loaded) {
    end_row();
    waiting_ = loaded, is_waiting_ = true;
  }

  __device__ __forceinline__ void end_row() {
    if (is_waiting_) compare();
    is_waiting_ = false;
  }

  Neighbour<W> found = Neighbour<W>::none();

 private:
  // The children of a node are ranked for one of the points that need it. So an outlier in the
  // packet steers the search where the others have no business.
  __device__ __forceinline__ void anchor_on(unsigned lanes) {
    const int lane = __ffs(lanes) - 1;
    anchor_ = {__shfl_sync(~0u, mine_.x, lane), __shfl_sync(~0u, mine_.y, lane),
               __shfl_sync(~0u, mine_.z, lane)};
  }

  // Most runs improve nothing, so their indices are a second step.
  __device__ __forceinline__ void compare() {
    __syncwarp();
    stage_[threadIdx.x % 32] = waiting_;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTile; first += kRun) {
      W squares[kRun], least[2] = {INFINITY, INFINITY};
      int indices[kRun], index[2] = {INT_MAX, INT_MAX};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const IndexedPoint<W> other = stage_[first + i];
        squares[i] = square_between(mine_, other.at, factor_), indices[i] = other.index;
        least[i % 2] = fmin(least[i % 2], squares[i]);
      }
      const W square = fmin(least[0], least[1]);
      if (!__any_sync(~0u, bits_of(square) <= found.square)) continue;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (squares[i] == square) index[i % 2] = min(index[i % 2], indices[i]);
      }
      const Neighbour<W> best{bits_of(square), min(index[0], index[1])};
      if (best < found) found = best;
    }
    farthest_ = bit_cast<W>(warp_max(found.square));
  }

  Point<W> mine_, anchor_;
  Box<W> around_;
  W factor_, farthest_ = INFINITY;
  IndexedPoint<W>* stage_;
  IndexedPoint<W> waiting_;
  bool is_waiting_ = false;
};

template <class W>
struct PacketArgs : SearchArgs<W> {
  Divisor blocks;  // of a sample
};

// For a warp. The sample's packets are numbered through both clouds.
template <class W>
__device__ __forceinline__ void search_packet(const SearchArgs<W>& args, int sample, int number) {
  __shared__ IndexedPoint<W> stage[kWarps][kTile];
  __shared__ clouds::WalkStack<typename PacketSearch<W>::Bound> stacks[32 * kWarps];
  const ForwardParams& p = args.p;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index();
  const int way = number >= args.indices.side[0].tiles;
  const int tile = number - way * args.indices.side[0].tiles;
  const clouds::Tree<W> own = args.indices.side[way].tree(sample);
  ptx::await_previous_kernel();
  if (way >= p.ways || tile >= own.tiles) return;

  const Node<W> packet = own.nodes[tile];
  const clouds::Scale<W> scale = args.scale(sample);
  const State state = p.state(sample, scale.finite);
  const int length = state == State::valid ? p.side[way].length(sample) : 0;
  const int place = tile * kTile + lane;
  if (place >= length && place < p.side[way].size) p.write_none<W>(sample, way, place, state);
  if (length == 0 || packet.count == 0) return;

  const IndexedPoint<W> mine = own.points[tile * kTile + min(lane, packet.count - 1)];
  PacketSearch<W> search(mine.at, packet.box, scale.factor, stage[warp]);
  clouds::walk(clouds::pinned(args.indices.side[!way].tree(sample)), search, stacks[threadIdx.x],
               lane);
  if (lane < packet.count) {
    const W distance = scale.distance(bit_cast<W>(search.found.square), p.squared);
    p.write(sample, way, mine.index, distance, search.found.index);
  }
}

template <class W>
__global__ void __launch_bounds__(32 * kWarps, sizeof(W) == 4 ? 7 : 5)
    packets_kernel(const __grid_constant__ PacketArgs<W> args) {
  int sample = blockIdx.x;
  const int number = args.blocks.peel(sample) * kWarps + ptx::warp_index();
  search_packet(args, sample, number);
  if (!args.small) return;
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && finishes_last(args, sample, args.blocks.value))) return;
  double sums[2];
  sum_distances<32 * kWarps, W>(sums, args.p, sample, 0, 1);
  if (threadIdx.x == 0) write_cost(args, sample, sums);
}

}  // namespace

template <class W>
void search_in_packets(const Context& context, const SearchArgs<W>& args) {
  const auto& [x, y] = args.indices.side;
  const int packets = x.tiles + (args.p.ways - 1) * y.tiles;
  const PacketArgs<W> with_grid{args, Divisor(std::max(1, ceil_div(packets, kWarps)))};
  cuda::launch(context, "nearest.packets", packets_kernel<W>,
               {args.p.batch * with_grid.blocks.value, 32 * kWarps}, with_grid);
}

template void search_in_packets(const Context&, const SearchArgs<float>&);
template void search_in_packets(const Context&, const SearchArgs<double>&);

}  // namespace matchops::nearest
