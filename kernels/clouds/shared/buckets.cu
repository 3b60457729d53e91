// Deals large clouds into buckets, as a sample sort does, but with a k-d tree for its splitters.
//
// A round splits every part of a cloud into up to 128, in three launches:
//   plan    a block for each part builds a k-d tree over a sample of its points
//   count   blocks send all points down that tree, and count those that reach each leaf
//   move    they do so again, and now write each point into its leaf's range
// One round serves 160,000 points, and two serve 20 million.
#include "clouds/shared/block_tree.cuh"
#include "common/launch.cuh"

namespace matchops::clouds {
namespace {

constexpr int kThreads = 256, kEach = 4, kMaxFanout = kThreads / 2;

// Keys above `key` go right. So do equal ones after `place`, which spreads duplicates evenly.
template <class W>
struct alignas(kSplitBytes) Split {
  Bits<W> key;
  int axis, place;
};

// One round for one of the two clouds.
template <class W>
struct Round {
  Index<W> index;
  int64_t parts_in_batch;       // before the round; 0 if this cloud sits it out
  int part_bits, fanout_bits;   // log2 of a sample's parts before it, and of what each becomes
  int samples;                  // for each new part
  int shares;                   // the blocks that count or move a part
  const IndexedPoint<W>* from;  // null in the first round, which reads the cloud
  IndexedPoint<W>* to;
  const Range* old_parts;
  Range* new_parts;
};

template <class W>
struct RoundArgs {
  Round<W> side[2];
  bool move;
};

// A part of a cloud before the round.
template <class W>
struct Part {
  __device__ __forceinline__ Part(const Round<W>& round, int64_t number)
      : round(round), sample(number >> round.part_bits), first_leaf(number << round.fanout_bits) {
    places = round.from ? round.old_parts[number] : Range{0, round.index.cloud.length(sample)};
  }

  __device__ __forceinline__ int64_t offset() const { return sample * round.index.tiles * kTile; }

  __device__ __forceinline__ IndexedPoint<W> operator[](int place) const {
    if (round.from) return round.from[offset() + place];
    return {round.index.cloud.template point<W>(sample, place), place};
  }

  __device__ __forceinline__ Split<W>* splits() const {
    return reinterpret_cast<Split<W>*>(round.index.splits) + first_leaf;
  }

  // For each leaf how many points it has, and then for each how many have been moved.
  __device__ __forceinline__ int* counters() const { return round.index.counters + 2 * first_leaf; }

  const Round<W>& round;
  int64_t sample, first_leaf;
  Range places;
};

template <class W>
__global__ void __launch_bounds__(BlockTree<W>::kMaxThreads)
    plan_kernel(const __grid_constant__ RoundArgs<W> args) {
  const int side = blockIdx.x >= args.side[0].parts_in_batch;
  const Round<W>& round = args.side[side];
  const int fanout = 1 << round.fanout_bits, count = fanout * round.samples;
  const BlockTree<W> tree(ptx::shared_memory(), blockDim.x / 32);
  ptx::await_previous_kernel();
  const Part<W> part(round, blockIdx.x - side * args.side[0].parts_in_batch);
  for (int i = threadIdx.x; i < 2 * fanout; i += blockDim.x) part.counters()[i] = 0;
  if (threadIdx.x == 0) round.index.reach[part.sample] = 0;
  if (part.places.size() == 0) return;

  // One point from each of `count` equal stretches. A hash chooses it, as scans are periodic.
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const uint32_t hash = (i * 0x9e3779b1u ^ i * 0x9e3779b1u >> 15) * 0x85ebca6bu;
    const uint64_t fraction = (uint64_t(i) << 16 | hash >> 16) * part.places.size();
    const int place = part.places.begin + int(fraction >> (15 + __ffs(count)));
    tree.points[i] = {part[place].at, place};
  }
  tree.split(count, round.samples, [&](int node, int axis, Bits<W> key, int place) {
    part.splits()[node] = {key, axis, place};
  });
}

template <class W>
__global__ void __launch_bounds__(kThreads) deal_kernel(const __grid_constant__ RoundArgs<W> args) {
  __shared__ Split<W> splits[kMaxFanout];
  __shared__ int counts[kMaxFanout], bases[kMaxFanout], of_warps[kThreads / 32];
  const int64_t first_blocks = args.side[0].parts_in_batch * args.side[0].shares;
  const int side = blockIdx.x >= first_blocks;
  const Round<W>& round = args.side[side];
  int64_t number = blockIdx.x - side * first_blocks;
  const int share = int(peel(number, round.shares)), fanout = 1 << round.fanout_bits;
  ptx::await_previous_kernel();
  const Part<W> part(round, number);

  // The first threads also have a leaf each.
  const int leaf = threadIdx.x;
  if (leaf > 0 && leaf < fanout && part.places.size()) splits[leaf] = part.splits()[leaf];
  if (leaf < fanout) counts[leaf] = 0;
  const int size = args.move && leaf < fanout ? part.counters()[leaf] : 0;
  const int through = warp_prefix(size);
  if (leaf % 32 == 31) of_warps[leaf / 32] = through;
  __syncthreads();
  int begin = part.places.begin + through - size;
  for (int warp = 0; warp < leaf / 32; ++warp) begin += of_warps[warp];
  if (args.move && share == 0 && leaf < fanout) {
    round.new_parts[part.first_leaf + leaf] = {begin, begin + size};
  }

  constexpr int kStep = kEach * kThreads;
  for (int first = part.places.begin + share * kStep; first < part.places.end;
       first += round.shares * kStep) {
    const auto place = [&](int i) { return first + i * kThreads + int(threadIdx.x); };
    IndexedPoint<W> points[kEach];
    int nodes[kEach], ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      points[i] = part[min(place(i), part.places.end - 1)];
      nodes[i] = 1;
    }
    for (int level = 0; level < round.fanout_bits; ++level) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const Split<W> split = splits[nodes[i]];
        const Bits<W> key = key_of(points[i].at.along(split.axis));
        nodes[i] += nodes[i] + (key > split.key || (key == split.key && place(i) > split.place));
      }
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ranks[i] = place(i) < part.places.end ? atomicAdd(counts + nodes[i] - fanout, 1) : -1;
    }
    __syncthreads();
    if (leaf < fanout && counts[leaf]) {
      bases[leaf] = begin + atomicAdd(part.counters() + args.move * fanout + leaf, counts[leaf]);
      counts[leaf] = 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (args.move && ranks[i] >= 0) {
        round.to[part.offset() + bases[nodes[i] - fanout] + ranks[i]] = points[i];
      }
    }
  }
}

// The round after which `later` more follow.
template <class W>
Round<W> round_of(int64_t batch, const Index<W>& index, int later) {
  if (later >= index.rounds) return {};
  const int done = index.rounds - 1 - later, depth = ceil_log2(index.buckets);
  const int part_bits = depth * done / index.rounds;
  const int fanout_bits = depth * (done + 1) / index.rounds - part_bits;
  static_assert(kBlockPoints<W> / kMinSamples <= kMaxFanout);
  IndexedPoint<W>* buffers[2] = {index.dealt, index.points};
  return {index,
          batch << part_bits,
          part_bits,
          fanout_bits,
          std::min(2 * kMinSamples, kBlockPoints<W> >> fanout_bits),
          ceil_div(index.cloud.size >> part_bits, kEach * kThreads),
          done ? buffers[(later + 1) % 2] : nullptr,
          buffers[later % 2],
          index.parts[(later + 1) % 2],
          index.parts[later % 2]};
}

}  // namespace

template <class W>
void deal_into_buckets(const Context& context, const Indices<W>& indices) {
  const int rounds = std::max(indices.side[0].rounds, indices.side[indices.count - 1].rounds);
  for (int later = rounds - 1; later >= 0; --later) {
    RoundArgs<W> args{};
    int64_t parts = 0, blocks = 0;
    int samples = 0;
    for (int side = 0; side < indices.count; ++side) {
      const Round<W>& round = args.side[side] = round_of(indices.batch, indices.side[side], later);
      parts += round.parts_in_batch;
      blocks += round.parts_in_batch * round.shares;
      samples = std::max(samples, round.samples << round.fanout_bits);
    }
    cuda::launch(context, "index.plan", plan_kernel<W>,
                 {parts, BlockTree<W>::threads_for(samples), BlockTree<W>::bytes_for(samples)},
                 args);
    cuda::launch(context, "index.count", deal_kernel<W>, {blocks, kThreads}, args);
    args.move = true;
    cuda::launch(context, "index.move", deal_kernel<W>, {blocks, kThreads}, args);
  }
}

template void deal_into_buckets(const Context&, const Indices<float>&);
template void deal_into_buckets(const Context&, const Indices<double>&);

}  // namespace matchops::clouds
