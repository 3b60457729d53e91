// The gradients of the weight and of the columns in one pass, so that each corner is read once.
//
// A block has one chunk and a share of a slice's tiles. The chunk's weights and their gradient stay
// in registers, and the tiles of grad_out pass through shared memory. For tile i:
//
//   start to read the corners of tile i
//   grad_weight[outputs, chunk] += grad_out[outputs, pixels] * columns[pixels, chunk]   of i - 1
//   write the points' gradients                                                         of i - 1
//   gradient[chunk, pixels] = weight[outputs, chunk]^T * grad_out[outputs, pixels]      of i
//   locate the points of i + 1, and start to read those of i + 2
//   ------- barrier -------
//   start to copy a later tile of grad_out
//   from the corners of tile i: the columns, and the points' slopes (chunk_gradient.cuh)
//   ------- barrier -------
//
// Every read of global memory thus has other work to hide behind, which so few warps need. What
// limits it is the bandwidth of L1 and shared memory. With 256 outputs it is latency, as the
// registers then leave room for only eight warps on a multiprocessor.
#include "sampling/deform_conv/chunk_gradient.cuh"

namespace matchops::deform_conv {
namespace {

constexpr int kThreads = 256;
constexpr int kTogether = 2;  // a thread's items whose corners are read at once

// A piece is 64 outputs. With more than one, a block needs all registers of a multiprocessor.
constexpr int resident_blocks(int pieces) { return pieces > 1 ? 1 : 2; }

// The registers hold no more.
template <class T>
constexpr int kMostPieces = 4 / kTerms<T>;

// The records of even and of odd tiles follow it.
template <class T, int kPieces>
struct CombinedMemory {
  static constexpr int kStages = resident_blocks(kPieces) > 1 ? 2 : 3;

  Matrix<T> grad_out[kStages][kPieces];  // a row for each output
  Matrix<T> columns;                     // a row for each pixel
  ChunkGradient gradient;
  SlabPoint slabs[kMostSlots];
  SlabPlace places[kMostSlots];
  int pixels[2][kTile];  // of even and odd tiles

  static int bytes(const Tiling& t) {
    return sizeof(CombinedMemory) + 2 * t.slots() * kTile * sizeof(Record);
  }
};

template <class T>
struct TileCopyArgs {
  BackwardParams p;
  Tiling t;
  Matrix<T>* to;  // [batch, tiles, weight groups, pieces]
  Divisor groups;
  int pieces;
};

// A block for each tile and weight group.
template <class T>
__global__ void __launch_bounds__(kThreads)
    tile_copy_kernel(const __grid_constant__ TileCopyArgs<T> args) {
  int sample = blockIdx.x;
  const int group = args.groups.peel(sample), tile = args.t.tiles.peel(sample);
  ptx::await_previous_kernel();
  load_gradient<kThreads / 32>(args.to + int64_t{blockIdx.x} * args.pieces, args.p, args.t, sample,
                               tile, group, args.pieces);
}

template <class T>
struct CombinedArgs {
  BackwardParams p;
  Tiling t;
  Slice slice;
  Images images;
  const Fragments<T>* weight;
  const Matrix<T>* grad_out;
  void* columns;
  WeightShares shares;
  int first_chunk;
  Divisor chunks;
  int begun_chunks;  // how many of them have sums from an earlier slice
};

template <class T, int kPieces>
class CombinedBlock {
  using Memory = CombinedMemory<T, kPieces>;
  using ItemCorners = Corners<T, Item<T>::kSize>;

 public:
  __device__ __forceinline__ CombinedBlock(const CombinedArgs<T>& args, int chunk)
      : args_(args),
        p_(args.p),
        t_(args.t),
        shared_(*reinterpret_cast<Memory*>(ptx::shared_memory())),
        chunk_(chunk),
        warp_(ptx::warp_index()) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      weight_[piece] = Rows<T, 1>(args.weight + (int64_t{chunk} * kPieces + piece) * 4 + warp_ % 4);
    }
    if (const int slot = threadIdx.x; slot < t_.slots()) {
      const SlabPlace place(p_, t_, args.slice, chunk, slot);
      SlabPoint slab = args.images.slabs[chunk * t_.slots() + slot];
      if (place.begin < 0) slab.first_cell = -1;  // it adds to the weight's gradient in its slice
      shared_.places[slot] = place, shared_.slabs[slot] = slab;
    }
    __syncthreads();
  }

  // Goes through the slice's tiles `first`, `first + step` and so on.
  __device__ __forceinline__ void run(int first, int step, int end) {
    const auto ahead = [&](int tile, int by) { return min(tile + by * step, end - 1); };
#pragma unroll
    for (int stage = 0; stage < Memory::kStages - 1; ++stage) copy(ahead(first, stage), stage);
    fetch_points(first);
    publish_points(0);
    fetch_points(ahead(first, 1));
    await_copy();

    int tile = first, odd = 0, stage = 0, stage_before = Memory::kStages - 1;
#pragma unroll 1
    for (;; tile += step, odd ^= 1) {
      ItemCorners corners[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether && tile < end; ++i) corners[i] = read_corners(tile, odd, i);
      if (tile > first) finish(tile - step, !odd, stage_before);
      if (tile >= end) break;
      find_gradient(stage);
      publish_points(!odd);
      fetch_points(ahead(tile, 2));
      __syncthreads();
      copy(ahead(tile, Memory::kStages - 1), stage_before);
      use_corners(corners, tile, odd);
      await_copy();
      stage_before = stage, stage = stage + 1 < Memory::kStages ? stage + 1 : 0;
    }
    ptx::wait_copies<0>(0);
  }

  // `to` is this block's [outputs, chunk].
  __device__ __forceinline__ void write_sums(float* to, bool add) const {
    const int lane = threadIdx.x % 32;
    to += (row() + lane / 4) * kChunk + column() + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 8 * kPieces; ++i) {
      const int piece = i / 8, lower = i / 4 % 2, n = i % 4;
      const float* pair = sums_[piece][n] + 2 * lower;
      float* at = to + (64 * piece + 8 * lower) * kChunk + 8 * n;
      const Vector<float, 2> before = add ? load<2>(at) : Vector<float, 2>{};
      store(at, Vector<float, 2>{before.value[0] + pair[0], before.value[1] + pair[1]});
    }
  }

 private:
  // Of both products, a warp has 16 rows of each 64, and 32 columns.
  __device__ __forceinline__ int row() const { return warp_ % 4 * 16; }
  __device__ __forceinline__ int column() const { return warp_ / 4 * 32; }

  __device__ __forceinline__ Record* records(int odd) const {
    return reinterpret_cast<Record*>(&shared_ + 1) + odd * t_.slots() * kTile;
  }

  __device__ __forceinline__ void copy(int tile, int stage) {
    constexpr int kBytes = kPieces * sizeof(Matrix<T>);
    const int64_t in_batch = args_.slice.first_sample * t_.tiles.value + tile;
    const auto* from = reinterpret_cast<const char*>(
        args_.grad_out + (in_batch * p_.weight_groups + t_.group_chunks.divide(chunk_)) * kPieces);
    auto* to = reinterpret_cast<char*>(shared_.grad_out[stage]);
    start_copies<16, ceil_div(kBytes, 16 * kThreads), true>([&](int i) {
      const int at = 16 * (i * kThreads + threadIdx.x);
      return Copy{to + at, from + at, true, 16 * (i + 1) * kThreads <= kBytes || at < kBytes};
    });
    ptx::commit_copies();
  }

  // For the next tile, with a barrier.
  static __device__ __forceinline__ void await_copy() {
    ptx::wait_copies<Memory::kStages - 2>(Memory::kStages - 2);
    __syncthreads();
  }

  __device__ __forceinline__ void fetch_points(int in_slice) {
    const int tile = t_.tiles.peel(in_slice);
    points_.fetch(p_, t_, args_.slice.first_sample + in_slice, tile, shared_.slabs);
  }

  __device__ __forceinline__ void publish_points(int odd) {
    points_.publish(p_, t_, shared_.slabs, records(odd));
    if (threadIdx.x < kTile) shared_.pixels[odd][threadIdx.x] = number_of(t_, points_.pixel);
  }

  __device__ __forceinline__ Item<T> item(int number) const {
    return {t_, ptx::opaque(threadIdx.x) + number * kThreads};
  }

  __device__ __forceinline__ ItemCorners read_corners(int tile, int odd, int number) const {
    const int64_t sample = args_.slice.first_sample + t_.tiles.divide(tile);
    const Item<T> its = item(number);
    return its.read(t_, images_of<T>(t_, args_.images, sample), records(odd)[its.point]);
  }

  __device__ __forceinline__ void find_gradient(int stage) {
    float sums[1][4][4] = {};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      weight_[piece].template multiply<true>(sums, shared_.grad_out[stage][piece], column());
    }
    shared_.gradient.set(row(), column(), sums[0]);
  }

  // `corners` are those of this thread's first items.
  __device__ __forceinline__ void use_corners(ItemCorners (&corners)[kTogether], int tile,
                                              int odd) {
    T* columns = columns_of<T>(p_, t_, args_.columns, t_.tiles.divide(tile));
    constexpr int kItems = Item<T>::kCount / kThreads;
#pragma unroll
    for (int number = 0; number < kItems; ++number) {
      const Item<T> its = item(number);
      const Record record = records(odd)[its.point];
      const ItemCorners mine = corners[number % kTogether];
      if (number + kTogether < kItems) {
        corners[number % kTogether] = read_corners(tile, odd, number + kTogether);
      }
      its.blend(t_, record, mine, shared_.columns);
      const ItemGradient<T> gradient(t_, its, shared_.gradient);
      gradient.write(columns, shared_.places, shared_.pixels[odd]);
      gradient.find_slopes(records(odd), record, mine);
    }
  }

  __device__ __forceinline__ void finish(int in_slice, int odd, int stage) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Words left[kPieces][kTerms<T>];
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        shared_.grad_out[stage][piece].get(left[piece], row(), step);
      }
      add_step<true>(sums_, left, shared_.columns, step, column());
    }
    if (!points_.any(t_) || !p_.wants_point_gradients()) return;
    const Pixel pixel = t_.pixel(t_.tiles.peel(in_slice), threadIdx.x % kTile);
    if (!pixel.valid) return;
    write_points<T>(p_, t_, args_.slice.first_sample + in_slice, pixel, shared_.places,
                    records(odd));
  }

  const CombinedArgs<T>& args_;
  const BackwardParams& p_;
  const Tiling& t_;
  Memory& shared_;
  const int chunk_, warp_;
  Points<T, kMostSlots * kTile / kThreads> points_;
  Rows<T, 1> weight_[kPieces];
  float sums_[kPieces][4][4] = {};
};

template <class T, int kPieces>
__global__ void __launch_bounds__(kThreads, resident_blocks(kPieces))
    combined_kernel(const __grid_constant__ CombinedArgs<T> args) {
  int share = blockIdx.x;
  const int in_slice = args.chunks.peel(share), chunk = args.first_chunk + in_slice;
  const int tiles = int(args.slice.samples) * args.t.tiles.value;
  ptx::await_previous_kernel();
  if (share >= tiles) return;  // in a last slice with fewer samples
  CombinedBlock<T, kPieces> block(args, chunk);
  block.run(share, args.shares.count, tiles);
  block.write_sums(args.shares.of(share, chunk), in_slice < args.begun_chunks);
}

// Calls `function` with a value of the element type and the pieces, unless they are too many.
template <class Function>
void dispatch_pieces(const Problem& p, const Tiling& t, Function&& function) {
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    const int pieces = t.padded_outputs() / 64;
    if (pieces == 1) function(type, std::integral_constant<int, 1>{});
    if (pieces == 2) function(type, std::integral_constant<int, 2>{});
    if constexpr (kMostPieces<decltype(type)> == 4) {
      if (pieces == 4) function(type, std::integral_constant<int, 4>{});
    }
  });
}

}  // namespace

bool CombinedGradient::suits(const Context& context, const BackwardParams& p, const Tiling& t) {
  // Different blocks have the parts of an offset group.
  if (t.offset_parts.value > 1 && !t.adds_in_any_order(p)) return false;
  bool fits = false;
  dispatch_pieces(p, t, [&](auto type, auto pieces) {
    const int bytes = CombinedMemory<decltype(type), pieces>::bytes(t);
    fits = cuda::device_info(context.device).blocks_with(bytes) >= resident_blocks(pieces);
  });
  return fits;
}

CombinedGradient::CombinedGradient(const Context& context, const BackwardParams& p, const Tiling& t,
                                   const Slice& largest, const Images& images)
    : context_(context), p_(p), t_(t), images_(images) {
  dispatch_pieces(p, t, [&](auto type, auto pieces) {
    using T = decltype(type);
    weight_ = pack_transposed_weight(context, p, t, pieces);
    const int64_t blocks = p.batch * t.tiles.value * p.weight_groups;
    const TileCopyArgs<T> args{p, t, context.scratch<Matrix<T>>(blocks * pieces),
                               Divisor(p.weight_groups), pieces};
    cuda::launch(context, "deform_conv.copy_tiles", tile_copy_kernel<T>,
                 {blocks, kThreads, 0, true}, args);
    grad_out_ = args.to;

    int chunks = 0;
    for (Slice slice = largest; slice.first_part < t.parts; slice.first_part += largest.parts) {
      slice.parts = std::min(slice.parts, t.parts - slice.first_part);
      chunks = std::max(chunks, slice.chunks(t));
    }
    const int resident =
        cuda::device_info(context.device).multiprocessors * resident_blocks(pieces);
    shares_ = WeightShares(context, p, t, largest.samples * t.tiles.value, resident / chunks);
  });
}

void CombinedGradient::run(const Slice& slice, void* columns) const {
  const int first = slice.first_chunk(t_), chunks = slice.chunks(t_);
  const bool straddles =
      slice.first_part > 0 && t_.chunk_of(slice.first_part - 1, p_.taps() - 1) == first;
  dispatch_pieces(p_, t_, [&](auto type, auto pieces) {
    using T = decltype(type);
    const CombinedArgs<T> args{p_,
                               t_,
                               slice,
                               images_,
                               static_cast<const Fragments<T>*>(weight_),
                               static_cast<const Matrix<T>*>(grad_out_),
                               columns,
                               shares_,
                               first,
                               Divisor(chunks),
                               slice.first_sample > 0 ? chunks : straddles};
    cuda::launch(
        context_, "deform_conv.combined_gradient", combined_kernel<T, pieces>,
        {int64_t{shares_.count} * chunks, kThreads, CombinedMemory<T, pieces>::bytes(t_), true},
        args);
  });
}

void CombinedGradient::finish() const { sum_weight_shares(context_, p_, t_, shares_); }

}  // namespace matchops::deform_conv
