// Splits each bucket into tiles, with a block for each, and then makes the nodes above them.
//
// Bucket b, whose points begin at place p, has the tiles from p / 32 + b on. That needs no prefix
// sum and leaves at most one tile empty. A bucket that is too large for shared memory is split a
// piece at a time: its tiles then overlap, which costs searches some time and nothing else.
#include "clouds/shared/block_tree.cuh"
#include "common/launch.cuh"

namespace matchops::clouds {
namespace {

constexpr int kUpperThreads = 1024;

template <class W>
struct TileArgs : Indices<W> {
  int capacity;  // of a block, in points
};

template <class W>
__global__ void __launch_bounds__(BlockTree<W>::kMaxThreads, 2)
    tiles_kernel(const __grid_constant__ TileArgs<W> args) {
  const int64_t first_blocks = args.batch * args.side[0].buckets;
  const int side = blockIdx.x >= first_blocks;
  const Index<W>& index = args.side[side];
  const int64_t number = blockIdx.x - side * first_blocks;
  int64_t sample = number;
  const int bucket = int(peel(sample, index.buckets));
  const int lane = threadIdx.x % 32, warp = ptx::warp_index();
  const Tree<W> tree = index.tree(sample);
  char* shared_memory = ptx::shared_memory();
  ptx::await_previous_kernel();
  if (args.counters && side == 0 && bucket == 0 && threadIdx.x == 0) args.counters[sample] = 0;

  const Range places = index.rounds ? index.parts[0][number] : Range{0, index.cloud.length(sample)};
  // A small bucket sheds the warps that would only repeat the others' steps.
  const int threads = BlockTree<W>::threads_for(min(places.size(), args.capacity)),
            warps = threads / 32;
  if (warp >= warps) return;
  const BlockTree<W> block_tree(shared_memory, warps);
  const int first_tile = places.begin / kTile + bucket;
  const Range tiles{first_tile, first_tile + ceil_div(places.size(), kTile)};
  Bits<W> reach = 0;
#pragma unroll 1
  for (int done = 0; done < places.size(); done += args.capacity) {
    const int count = min(places.size() - done, args.capacity);
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += threads) {
      const int place = places.begin + done + i;
      const IndexedPoint<W> point =
          index.rounds ? index.dealt[sample * index.tiles * kTile + place]
                       : IndexedPoint<W>{index.cloud.template point<W>(sample, place), place};
      reach = max(reach, magnitude_bits(point.at));
      block_tree.points[i] = point;
    }
    block_tree.split(count, kTile, [](auto...) {});
#pragma unroll 2
    for (int first = warp * kTile; first < count; first += warps * kTile) {
      const int tile = tiles.begin + (done + first) / kTile, size = min(count - first, kTile);
      const IndexedPoint<W> point = block_tree.points[first + min(lane, size - 1)];
      const Node<W> node = warp_node(Box<W>::of(point.at), point.index, size);
      tree.points[tile * kTile + lane] =
          lane < size ? point : IndexedPoint<W>{{INFINITY, INFINITY, INFINITY}, INT_MAX};
      if (lane == 0) tree.nodes[tile] = node;
    }
    __syncthreads();
  }

  const int next = bucket + 1 < index.buckets ? places.end / kTile + bucket + 1 : index.tiles;
  for (int i = tiles.end + threadIdx.x; i < next; i += threads) tree.nodes[i] = Node<W>::empty();
  // The groups are the two sides of the first cut, unless one is enough.
  const int middle = tiles.size() <= 32 ? tiles.end : tiles.begin + tiles.size() / 2;
  for (int half = warp; half < 2; half += warps) {
    const int group = index.tiles + 2 * bucket + half;
    const Range children = half ? Range{middle, tiles.end} : Range{tiles.begin, middle};
    const Node<W> node = node_around(tree.nodes, children);
    if (lane == 0) tree.nodes[group] = node, tree.children(group) = children;
  }

  Bits<W>* of_warps = reinterpret_cast<Bits<W>*>(shared_memory);
  reach = warp_max(reach);
  if (lane == 0) of_warps[warp] = reach;
  __syncthreads();
  if (warp > 0) return;
  reach = warp_max(of_warps[min(lane, warps - 1)]);
  if (lane == 0 && index.rounds) atomicMax(index.reach + sample, reach);
  if (lane == 0 && !index.rounds) index.reach[sample] = reach;
}

// A block for each cloud, and a warp for each node of a level.
template <class W>
__global__ void __launch_bounds__(kUpperThreads)
    upper_kernel(const __grid_constant__ Indices<W> args) {
  const Index<W>& index = args.side[blockIdx.x % args.count];
  const Tree<W> tree = index.tree(blockIdx.x / args.count);
  ptx::await_previous_kernel();
  for (Range level{index.tiles, index.tiles + 2 * index.buckets}; level.size() > 32;) {
    const Range above{level.end, level.end + level.size() / 32};
    for (int i = threadIdx.x / 32; i < above.size(); i += blockDim.x / 32) {
      const Range children{level.begin + 32 * i, level.begin + 32 * (i + 1)};
      const Node<W> node = node_around(tree.nodes, children);
      if (threadIdx.x % 32 == 0) {
        tree.nodes[above.begin + i] = node, tree.children(above.begin + i) = children;
      }
    }
    __syncthreads();
    level = above;
  }
}

}  // namespace

template <class W>
void split_into_tiles(const Context& context, const Indices<W>& indices) {
  TileArgs<W> args{indices, kTile};
  int64_t blocks = 0;
  int groups = 0;
  for (int side = 0; side < indices.count; ++side) {
    const Index<W>& index = indices.side[side];
    args.capacity = std::clamp(round_up(index.cloud.size, kTile), args.capacity, kBlockPoints<W>);
    blocks += indices.batch * index.buckets;
    groups = std::max(groups, 2 * index.buckets);
  }
  const cuda::Grid grid{blocks, BlockTree<W>::threads_for(args.capacity),
                        BlockTree<W>::bytes_for(args.capacity)};
  cuda::launch(context, "index.tiles", tiles_kernel<W>, grid, args);
  if (groups <= 32) return;
  cuda::launch(context, "index.upper", upper_kernel<W>,
               {indices.batch * indices.count, std::min(groups, kUpperThreads)}, indices);
}

template void split_into_tiles(const Context&, const Indices<float>&);
template void split_into_tiles(const Context&, const Indices<double>&);

}  // namespace matchops::clouds
