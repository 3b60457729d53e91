// Both maps' gradients from many lookups at once, as block-sparse matrix products.
//
// A pyramid's lookups land close together, so their weights are summed first, and each pair of
// tiles that any window joins (tile_pairs.h) is multiplied once for each gradient:
//
//   sums[64 of the owner, 256 channels] += weights[64, 64 of the other] * the other's features
//
// A block owns one tile of either map, and a warp 32 of its channels. A tile with many partners,
// as where coordinates collide, is shared by several blocks. They add to the result in turns, so
// every run gives the same bits. Storing the weights would spare computing them twice, but their
// number has no useful bound. Reading the lookups' gradients through L1 is what limits it.
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "matching/lookup/pair_weights.cuh"
#include "matching/lookup/strategies.h"

namespace matchops::lookup {
namespace {

constexpr int kChannels = 32 * (kPairThreads / 32);
constexpr int kMostParts = 8;   // blocks that share a tile
constexpr int kPartPairs = 16;  // a tile with more partners is shared

struct PairedArgs {
  SumParams p;
  TilePairs pairs;
  int first_owner;
  Divisor chunks, samples;
  int* turns;  // for each tile and chunk, the blocks that have added their sums
};

// One map's part of a tile: pixels or cells that are evenly spaced along its rows.
template <class T>
struct Tile {
  T* data;
  int pitch, row_length, rows, columns;  // the last two may be above 8

  __device__ __forceinline__ Tile(const Problem& p, const Map& map, int sample, const Corner& at) {
    const Level level = at.level < 0 ? Level{p.height, p.width, 0} : p.level[at.level];
    data = map.at<T>(sample, 0, 0, level.first_cell + at.y * level.width + at.x);
    pitch = int(map.x), row_length = level.width;
    rows = level.height - at.y, columns = level.width - at.x;
  }

  // Past the map's edge, the nearest that there is.
  __device__ __forceinline__ T* at(int row, int column) const {
    return stepped(data, min(row, rows - 1) * row_length + min(column, columns - 1), pitch);
  }
};

// A warp's sums for 64 pixels or cells and 32 channels. Column n of a product has four channels
// from 4 * (n / 2) + 16 * (n % 2) on, so that both reads and writes take whole sectors.
template <class T>
class Sums {
 public:
  __device__ __forceinline__ Sums(int first, int channels) : first_(first), channels_(channels) {}

  template <bool kCellsOwn>
  __device__ __forceinline__ void add(const PairWeights& weights, const Tile<T>& other) {
    const int lane = threadIdx.x % 32, wanted = first_ + lane / 8 * 4 + lane / 4 % 2 * 16;
    const int channel = wanted < channels_ ? wanted : 0;
#pragma unroll 1
    for (int row = 0; row < min(other.rows, kPairSide); row += 2) {
      Packed<T, 4> features[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        features[i] = features[i].load(other.at(row + i / 2, lane % 4 * 2 + i % 2) + channel);
      }
      Words words[4];
      float finite_check = 0;  // sums 0 * x, which is NaN if any x is not finite
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        words[i / 4].value[i % 4] = bit_cast<uint32_t>(features[i / 4][i % 4]);
        finite_check += 0 * features[i / 4][i % 4];
      }
      if (__any_sync(~0u, finite_check != 0)) spoil<kCellsOwn>(weights, row * kPairSide, words);
      PackedPair<float> right[4][2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int c = i / 2, half = i % 2;
        right[c][half] = PackedPair<float>::of(words[2 * half], c, words[2 * half + 1], c);
      }
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const SplitLeft<float> left = weights.operand<kCellsOwn>(16 * m, row * kPairSide);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          left.multiply(sums_[m][c], sums_[m][c], right[c][0], right[c][1]);
        }
      }
    }
  }

  __device__ __forceinline__ void write(const Tile<T>& to, float scale, bool add) const {
    const int lane = threadIdx.x % 32, channel = first_ + lane % 4 * 4;
    if (lane / 4 >= to.columns) return;
#pragma unroll
    for (int first = 0; first < 16; first += 8) {
      Packed<T, 4> before[8] = {};
      const auto address = [&](int i) { return to.at(i / 2, lane / 4) + channel + i % 2 * 16; };
      const auto valid = [&](int i) { return i / 2 < to.rows && channel + i % 2 * 16 < channels_; };
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        if (add && valid(i)) before[i % 8] = before[0].load(address(i));
      }
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        float total[4];
#pragma unroll
        for (int c = 0; c < 4; ++c) total[c] = before[i % 8][c] + scale * sums_[i / 4][c][i % 4];
        if (valid(i)) store_global(address(i), narrow<T>(total));
      }
    }
  }

 private:
  // A weight of zero would carry a NaN or an infinity to sums that do not depend on it. This takes
  // such features out, and finds the sums that do depend on them with a product of its own.
  template <bool kCellsOwn>
  __device__ __forceinline__ void spoil(const PairWeights& weights, int other, Words (&words)[4]) {
    constexpr uint32_t kOne = 0x3f80, kMagnitudes = 0x7fff7fff;  // in bfloat16
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      uint32_t bad[2] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (isfinite(bit_cast<float>(words[i].value[c]))) continue;
        bad[i / 2] |= kOne << i % 2 * 16;
        words[i].value[c] = 0;
      }
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const SplitLeft<float> left = weights.operand<kCellsOwn>(16 * m, other);
        uint32_t sizes[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) sizes[i] = left.part[i].high & kMagnitudes;
        float reached[4] = {};
        ptx::mma<BFloat16>(reached, sizes, bad[0], bad[1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[m][c][i] = reached[i] == 0 ? sums_[m][c][i] : NAN;
      }
    }
  }

  int first_, channels_;
  float sums_[4][4][4] = {};
};

// The set bits of a row, dealt to its parts in turn. The whole warp must call these.
class Partners {
 public:
  __device__ __forceinline__ Partners(const uint32_t* row, int words, int part)
      : row_(row), skip_(part) {
    int count = 0;
    for (int word = threadIdx.x % 32; word < words; word += 32) count += __popc(row[word]);
    count = warp_sum(count);
    parts = min(max(ceil_div(count, kPartPairs), 1), kMostParts);
    left = ceil_div(max(count - part, 0), parts);
  }

  int parts, left;

  __device__ __forceinline__ int take() {
    while (__popc(bits_) <= skip_) skip_ -= __popc(bits_), bits_ = row_[++word_];
    for (; skip_ > 0; --skip_) bits_ &= bits_ - 1;
    skip_ = parts, --left;
    return 32 * word_ + __ffs(bits_) - 1;
  }

 private:
  const uint32_t* row_;
  uint32_t bits_ = 0;
  int word_ = -1, skip_;
};

template <class T>
__global__ void __launch_bounds__(kPairThreads, 2) kernel(const __grid_constant__ PairedArgs args) {
  const SumParams& p = args.p;
  const TilePairs& pairs = args.pairs;
  const PairWeights weights(ptx::shared_memory());
  const int part = blockIdx.x % kMostParts;
  int owner = blockIdx.x / kMostParts;
  const int channel = args.chunks.peel(owner) * kChannels + 32 * ptx::warp_index();
  const int sample = args.samples.peel(owner);
  owner += args.first_owner;
  ptx::await_previous_kernel();
  Partners partners(pairs.row(sample, owner), pairs.words(owner), part);
  if (part >= partners.parts) return;

  const Corner own = pairs.corner(p, owner);
  const bool cells_own = own.level >= 0;
  Sums<T> sums(channel, p.channels);
#pragma unroll 1
  while (partners.left > 0) {
    const Corner other = pairs.corner(p, partners.take() + (cells_own ? pairs.cell_tiles : 0));
    weights.fill<T>(p, sample, cells_own ? other : own, cells_own ? own : other);
    if (channel >= p.channels) continue;
    const Tile<T> features(p, cells_own ? p.first : p.second, sample, other);
    cells_own ? sums.template add<true>(weights, features)
              : sums.template add<false>(weights, features);
  }

  // Blocks start in the order of their numbers, so the one before this has started.
  int* turn = args.turns + blockIdx.x / kMostParts;
  if (part > 0) {
    while (threadIdx.x == 0 && ptx::load_acquired(turn) < part) __nanosleep(100);
    __syncthreads();
  }
  sums.write(Tile<T>(p, cells_own ? p.grad_second : p.grad_first, sample, own), float(p.scale),
             part > 0 || p.add);
  __syncthreads();
  if (threadIdx.x == 0 && part + 1 < partners.parts) ptx::count_released(turn);
}

}  // namespace

bool suits_pairs(const Context& context, const SumParams& p) {
  const auto in_vectors = [&](const Map& map, int height) {
    return !map.data ||
           (map.channel_vectors(4) && map.x < 1 << 28 && (height == 1 || map.y == p.width * map.x));
  };
  for (int k = 0; k < p.lookups.count; ++k) {
    if (p.lookups.each[k].grad_out.channel * p.across() >= 1 << 28) return false;
  }
  // The bits grow with the square of the maps' size. Up to here they take 64 MiB a sample.
  const TilePairs pairs(p);
  const bool few_pairs = pairs.tiles() < 1 << 18 && pairs.words_before(pairs.tiles()) < 1 << 24;
  const int64_t blocks = p.batch * pairs.tiles() * ceil_div(p.channels, kChannels) * kMostParts;
  return cuda::device_info(context.device).arch >= 80 && p.first.dtype != DType::float64 &&
         p.channels % 4 == 0 && few_pairs && blocks < limits().indices &&
         in_vectors(p.first, p.height) && in_vectors(p.grad_first, p.height) &&
         in_vectors(p.second, 1) && in_vectors(p.grad_second, 1);
}

void paired_gradients(const Context& context, const SumParams& p) {
  PairedArgs args{p, TilePairs(p)};
  TilePairs& pairs = args.pairs;
  args.first_owner = p.grad_second.data ? 0 : pairs.cell_tiles;
  args.chunks = Divisor(ceil_div(p.channels, kChannels));
  args.samples = Divisor(p.batch);
  const int owners = (p.grad_first.data ? pairs.tiles() : pairs.cell_tiles) - args.first_owner;
  const int64_t turns = p.batch * owners * args.chunks.value;
  const int64_t words = turns + p.batch * pairs.words_before(pairs.tiles());
  args.turns = context.scratch<int>(words);
  pairs.bits = reinterpret_cast<uint32_t*>(args.turns + turns);
  cuda::zero(context, args.turns, words * sizeof(int));
  mark_pairs(context, p, pairs);
  dispatch_up_to_float32(p.first.dtype, [&](auto type) {
    cuda::launch(context, "lookup.paired", kernel<decltype(type)>,
                 {turns * kMostParts, kPairThreads, PairWeights::bytes(p.lookups.count), true},
                 args);
  });
}

}  // namespace matchops::lookup
