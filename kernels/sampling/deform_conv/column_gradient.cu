// The gradient of the columns, and from it those of the offsets and the mask.
//
// A block has one tile, whose grad_out it keeps in shared memory, and goes through a slice's
// chunks:
//
//   gradient[chunk, pixels] = weight[outputs, chunk]^T * grad_out[outputs, pixels]
//   ------- barrier -------
//   the points' gradients, and a copy for that of the input (chunk_gradient.cuh)
//
// With weight_gradient.cu, this serves the problems that combined_gradient.cu does not.
#include "sampling/deform_conv/chunk_gradient.cuh"

namespace matchops::deform_conv {
namespace {

// A matrix for each chunk and each 64 outputs.
template <class T>
struct TransposedSource {
  Problem p;
  Tiling t;
  int pieces;

  __device__ __forceinline__ auto matrix(int64_t chunk) const {
    const int first = 64 * int(peel(chunk, pieces));
    return [this, chunk, first](int place, int output) {
      return weight_at<T>(p, t, int(chunk), first + output, place);
    };
  }
};

struct ColumnArgs {
  BackwardParams p;
  Tiling t;
  Slice slice;
  int first_chunk, chunks;
  Waves waves;
  const void* weight;
  Images images;
  void* columns;
};

// The matrices of grad_out follow it, and then the records.
struct Shared {
  ChunkGradient gradient;
  SlabPlace places[2][kMostSlots];  // of even and odd chunks
  int pixels[kTile];                // within the output, or -1
};

constexpr int kItems = 2;  // of a thread whose loads overlap; more would spill

template <int kThreads, class T>
__device__ __forceinline__ void use_gradient(const Tiling& t, const Shared& shared, Record* all,
                                             const SlabPlace* places, const T* images, T* columns,
                                             int first) {
  Record records[kItems];
  Corners<T, Item<T>::kSize> corners[kItems];
#pragma unroll
  for (int i = 0; i < kItems && images; ++i) {
    const Item<T> item(t, first + i * kThreads);
    records[i] = all[item.point];
    corners[i] = item.read(t, images, records[i]);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const ItemGradient<T> gradient(t, Item<T>(t, first + i * kThreads), shared.gradient);
    gradient.write(columns, places, shared.pixels);
    if (images) gradient.find_slopes(all, records[i], corners[i]);
  }
}

template <class T, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 16 / kWarps)
    column_kernel(const __grid_constant__ ColumnArgs args) {
  constexpr int kThreads = 32 * kWarps, kColumns = 32 / kWarps;
  const BackwardParams& p = args.p;
  const Tiling& t = args.t;
  const Slice& slice = args.slice;
  auto& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  auto* const grad = reinterpret_cast<Matrix<T>*>(&shared + 1);
  const int warp = ptx::warp_index(), pieces = ceil_div(t.group_outputs, 64);
  auto* const records = reinterpret_cast<Record*>(grad + pieces);
  const Waves::Piece job = args.waves.of(blockIdx.x, args.chunks);
  const int begin = args.first_chunk + job.begin, end = args.first_chunk + job.end;
  int in_slice = job.job;
  const int tile = t.tiles.peel(in_slice);
  const int64_t sample = slice.first_sample + in_slice;
  const T* images = p.wants_point_gradients() ? images_of<T>(t, args.images, sample) : nullptr;
  if (threadIdx.x < kTile) shared.pixels[threadIdx.x] = number_of(t, t.pixel(tile, threadIdx.x));
  ptx::await_previous_kernel();

  const auto slabs = [&](int chunk) { return args.images.slabs + chunk * t.slots(); };
  Points<T, 16 / kWarps> points;
  points.fetch(p, t, sample, tile, slabs(begin));
#pragma unroll 1
  for (int chunk = begin; chunk < end; ++chunk) {
    if (int group = chunk; t.group_chunks.peel(group) == 0 || chunk == begin) {
      load_gradient<kWarps>(grad, p, t, sample, ptx::opaque(tile), group, pieces);
      __syncthreads();
    }
    // A warp has 16 of the chunk, and all pixels or half of them.
    const int row = warp % 4 * 16, column = warp / 4 * 32;
    float sums[1][kColumns][4] = {};
    const auto* weight =
        static_cast<const Fragments<T>*>(args.weight) + (int64_t{chunk} * pieces * 4 + warp % 4);
    Rows<T, 1> rows(weight);
    SlabPlace* places = shared.places[chunk % 2];
    if (threadIdx.x < t.slots()) places[threadIdx.x] = SlabPlace(p, t, slice, chunk, threadIdx.x);
    points.publish(p, t, slabs(chunk), records);
    points.fetch(p, t, sample, tile, slabs(min(chunk + 1, end - 1)));
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      if (piece > 0) rows = Rows<T, 1>(weight + 4 * piece);
      rows.template multiply<true>(sums, grad[piece], column);
    }
    shared.gradient.set(row, column, sums[0]);
    __syncthreads();
#pragma unroll 1
    for (int first = ptx::opaque(threadIdx.x); first < Item<T>::kCount;
         first += kItems * kThreads) {
      use_gradient<kThreads>(t, shared, records, places, images,
                             columns_of<T>(p, t, args.columns, in_slice), first);
    }
    __syncthreads();
    if (images && points.pixel.valid) write_points<T>(p, t, sample, points.pixel, places, records);
  }
}

}  // namespace

const void* pack_transposed_weight(const Context& context, const Problem& p, const Tiling& t,
                                   int pieces) {
  const int64_t chunks = p.weight_groups * t.group_chunks.value;
  const void* packed;
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    using T = decltype(type);
    packed = pack<T>(context, chunks * pieces, kChunk, TransposedSource<T>{p, t, pieces});
  });
  return packed;
}

int column_gradient_bytes(DType dtype, int outputs) {
  const int matrix = dtype == DType::float32 ? sizeof(Matrix<float>) : sizeof(Matrix<Half>);
  return int{sizeof(Shared) + kMostSlots * kTile * sizeof(Record)} + ceil_div(outputs, 64) * matrix;
}

void column_gradient(const Context& context, const BackwardParams& p, const Tiling& t,
                     const Slice& slice, const void* weight, const Images& images, void* columns) {
  const int unused = (kMostSlots - t.slots()) * kTile * int{sizeof(Record)};
  const int bytes = column_gradient_bytes(p.input.dtype, t.group_outputs) - unused;
  // Four warps repeat less of the work, but only if four blocks fit are there enough of them.
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  const int fitting = device.blocks_with(bytes);
  const bool small = fitting >= 4;
  const int first = slice.first_chunk(t), chunks = slice.chunks(t);
  const bool may_cut = t.offset_parts.value == 1 || slice.parts == 1 || t.adds_in_any_order(p);
  const Waves waves(slice.samples * t.tiles.value,
                    device.multiprocessors * (small ? 4 : std::min(fitting, 2)),
                    may_cut ? chunks : 1);
  const ColumnArgs args{p, t, slice, first, chunks, waves, weight, images, columns};
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    using T = decltype(type);
    cuda::launch(context, "deform_conv.column_gradient",
                 small ? column_kernel<T, 4> : column_kernel<T, 8>,
                 {waves.blocks(), small ? 128 : 256, bytes, true}, args);
  });
}

}  // namespace matchops::deform_conv
