// The gradient of the columns, and from it those of the offsets and the mask.
//
// A block has one tile, whose grad_out it keeps in shared memory, and goes through a slice's
// chunks:
//
//   gradient[chunk, pixels] = weight[outputs, chunk]^T * grad_out[outputs, pixels]
//   ------- barrier -------
//   a thread for each 16 bytes of a slab: its dot products with the four corners, and its copy for
//   the gradient of the input
//   ------- barrier -------
//   a thread for each point: writes its gradients, or adds them to those from the part before
#include "sampling/deform_conv/sampler.cuh"

namespace matchops::deform_conv {
namespace {

// A matrix for each chunk and each 64 outputs.
template <class T>
struct TransposedSource {
  Problem p;
  Tiling t;

  __device__ __forceinline__ auto matrix(int64_t chunk) const {
    const int first = 64 * int(peel(chunk, ceil_div(t.group_outputs, 64)));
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

// Where a slab's results go.
struct alignas(16) SlabPlace {
  int64_t begin;  // in `columns`, or -1 for a slab outside the slice
  int number;     // of its point
  bool add;       // whether an earlier part has written that point's gradients
};

// The matrices of grad_out follow it, and then the records. Once a point's slab is done, the three
// floats of its record are its slopes: by y, by x and by the mask.
struct Shared {
  float gradient[kTile][kChunk + 4];
  SlabPlace places[2][kMostSlots];  // of even and odd chunks
  int pixels[kTile];                // within the output, or -1
};

// Fills the matrices, with a row for each output of a weight group. Neighbouring threads read
// neighbouring elements.
template <int kWarps, class T>
__device__ __forceinline__ void load_gradient(Matrix<T>* to, const BackwardParams& p,
                                              const Tiling& t, int64_t sample, int tile,
                                              int group) {
  constexpr int kTogether = 8;
  const bool turned = p.grad_out.channels_last();
  const int slot = 2 * (turned ? threadIdx.x / kWarps : threadIdx.x % 32);
  const int first = turned ? threadIdx.x % kWarps : threadIdx.x / 32;
  const Pixel pair[2] = {t.pixel(tile, slot), t.pixel(tile, slot + 1)};
#pragma unroll 1
  for (int done = 0; done < round_up(t.group_outputs, 64); done += kTogether * kWarps) {
    T values[kTogether][2];
#pragma unroll
    for (int i = 0; i < 2 * kTogether; ++i) {
      const int output = min(done + first + i / 2 * kWarps, t.group_outputs - 1);
      values[i / 2][i % 2] =
          *p.grad_out.at<T>(sample, group * t.group_outputs + output, pair[i % 2].y, pair[i % 2].x);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const bool there = done + first + kWarps * i < t.group_outputs;
      const float both[2] = {there ? widen(values[i][0]) : 0, there ? widen(values[i][1]) : 0};
      to[done / 64].set(done % 64 + first + kWarps * i, slot, both);
    }
  }
}

constexpr int kItems = 2;  // of a thread whose loads overlap; more would spill

template <int kThreads, class T>
__device__ __forceinline__ void use_gradient(const ColumnArgs& args, const Shared& shared,
                                             Record* all, const SlabPlace* places, const T* images,
                                             int first) {
  constexpr int kSize = Item<T>::kSize;
  const Tiling& t = args.t;
  Record records[kItems];
  Corners<T, kSize> corners[kItems];
#pragma unroll
  for (int i = 0; i < kItems && images; ++i) {
    const Item<T> item(t, first + i * kThreads);
    records[i] = all[item.point];
    corners[i] = item.read(t, images, records[i]);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const Item<T> item(t, first + i * kThreads);
    float gradient[kSize];
#pragma unroll
    for (int c = 0; c < kSize; c += 4) {
      const auto four = load<4>(&shared.gradient[item.pixel()][item.place(t) + c]);
      memcpy(gradient + c, &four, sizeof(four));
    }
    const int64_t begin = places[item.slot()].begin;
    const int pixel = shared.pixels[item.pixel()];
    if (args.columns && (begin | pixel) >= 0) {
      T* slab = static_cast<T*>(args.columns) + begin + item.channel;
      store_global(stepped(slab, pixel, t.part_channels()), narrow<T>(gradient));
    }
    if (!images) continue;
    float dots[4] = {};
    corners[i].add_dots(dots, gradient);
    const Slopes<float> slopes =
        sum_over_lanes(records[i].position().interpolate(dots), t.part_channels() / kSize);
    __syncwarp();
    if (item.channel == 0) {
      all[item.point] = {records[i].cell, records[i].mask * slopes.by_y,
                         records[i].mask * slopes.by_x, slopes.value};
    }
  }
}

// Writes the gradients of this thread's points, whose records have their slopes by now.
template <class T>
__device__ __forceinline__ void write_points(const BackwardParams& p, const Tiling& t,
                                             int64_t sample, const Pixel& pixel,
                                             const SlabPlace* places, const Record* records) {
  dispatch_same_or_wide<T>(
      (p.grad_offset.data ? p.grad_offset : p.grad_mask).dtype, [&](auto type) {
        using P = decltype(type);
        P* const offsets = p.grad_offset.at<P>(sample, 0, pixel.y, pixel.x);
        P* const masks = p.grad_mask.at<P>(sample, 0, pixel.y, pixel.x);
#pragma unroll 1
        for (int point = threadIdx.x; point < t.slots() * kTile; point += blockDim.x) {
          const SlabPlace place = places[point / kTile];
          if (place.begin < 0) continue;
          Record slopes = records[point];
          // Zeros times a gradient that is not finite must not reach a point outside the image.
          if (slopes.cell == t.empty_cell()) slopes = {};
          // A block adds in the order of its chunks. Outside deterministic mode another may add
          // there too: see may_cut.
          const auto put = [&](P* to, float value) {
            if constexpr (std::is_same_v<P, float>) {
              if (place.add) return void(atomicAdd(to, value));
            }
            *to = narrow<P>(value);
          };
          if (p.grad_offset.data) {
            P* pair = stepped(offsets, 2 * place.number, int(p.grad_offset.channel));
            put(pair, slopes.fraction_y), put(pair + p.grad_offset.channel, slopes.fraction_x);
          }
          if (p.grad_mask.data)
            put(stepped(masks, place.number, int(p.grad_mask.channel)), slopes.mask);
        }
      });
}

__device__ __forceinline__ SlabPlace place_of(const ColumnArgs& args, int in_slice, int chunk,
                                              int slot) {
  const Tiling& t = args.t;
  const Slab slab = t.slab(chunk, slot);
  const int part = slab.part - args.slice.first_part;
  const int64_t plane = (part * args.slice.samples + in_slice) * t.taps.value + slab.tap;
  int group = slab.part;
  const bool add = t.offset_parts.peel(group) > 0;
  return {
      slab.valid && inside(part, args.slice.parts) ? plane * args.p.pixels() << t.part_shift : -1,
      group * t.taps.value + slab.tap, add};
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
  const int lane = threadIdx.x % 32, warp = ptx::warp_index(),
            pieces = ceil_div(t.group_outputs, 64);
  auto* const records = reinterpret_cast<Record*>(grad + pieces);
  const Waves::Piece job = args.waves.of(blockIdx.x, args.chunks);
  const int begin = args.first_chunk + job.begin, end = args.first_chunk + job.end;
  int in_slice = job.job;
  const int tile = t.tiles.peel(in_slice);
  const int64_t sample = slice.first_sample + in_slice;
  const T* images = p.wants_point_gradients() ? images_of<T>(t, args.images, sample) : nullptr;
  if (threadIdx.x < kTile) {
    const Pixel pixel = t.pixel(tile, threadIdx.x);
    shared.pixels[threadIdx.x] = pixel.valid ? pixel.y * t.width + pixel.x : -1;
  }
  ptx::await_previous_kernel();

  const auto slabs = [&](int chunk) { return args.images.slabs + chunk * t.slots(); };
  Points<T, 16 / kWarps> points;
  points.fetch(p, t, sample, tile, slabs(begin));
#pragma unroll 1
  for (int chunk = begin; chunk < end; ++chunk) {
    if (int group = chunk; t.group_chunks.peel(group) == 0 || chunk == begin) {
      load_gradient<kWarps>(grad, p, t, sample, ptx::opaque(tile), group);
      __syncthreads();
    }
    // A warp has 16 of the chunk, and all pixels or half of them.
    const int row = warp % 4 * 16, column = warp / 4 * 32;
    float sums[1][kColumns][4] = {};
    const auto* weight =
        static_cast<const Fragments<T>*>(args.weight) + (int64_t{chunk} * pieces * 4 + warp % 4);
    Rows<T, 1> rows(weight);
    SlabPlace* places = shared.places[chunk % 2];
    if (threadIdx.x < t.slots()) places[threadIdx.x] = place_of(args, in_slice, chunk, threadIdx.x);
    points.publish(p, t, slabs(chunk), records);
    points.fetch(p, t, sample, tile, slabs(min(chunk + 1, end - 1)));
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      if (piece > 0) rows = Rows<T, 1>(weight + 4 * piece);
      rows.template multiply<true>(sums, grad[piece], column);
    }
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i) {
      shared.gradient[column + i / 4 * 8 + lane % 4 * 2 + i % 2][row + i / 2 % 2 * 8 + lane / 4] =
          sums[0][i / 4][i % 4];
    }
    __syncthreads();
#pragma unroll 1
    for (int first = ptx::opaque(threadIdx.x); first < Item<T>::kCount;
         first += kItems * kThreads) {
      use_gradient<kThreads>(args, shared, records, places, images, first);
    }
    __syncthreads();
    if (images && points.pixel.valid) write_points<T>(p, t, sample, points.pixel, places, records);
  }
}

}  // namespace

const void* pack_transposed_weight(const Context& context, const Problem& p, const Tiling& t) {
  const int64_t chunks = p.weight_groups * t.group_chunks.value;
  const void* packed;
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    using T = decltype(type);
    packed =
        pack<T>(context, chunks * ceil_div(t.group_outputs, 64), kChunk, TransposedSource<T>{p, t});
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
  const int fitting =
      (device.shared_memory + cuda::kReservedSharedMemory) / (bytes + cuda::kReservedSharedMemory);
  const bool small = fitting >= 4;
  const int first = t.chunk_of(slice.first_part, 0);
  const int chunks = t.chunk_of(slice.first_part + slice.parts - 1, p.taps() - 1) + 1 - first;
  // Several parts of an offset group must stay in one block, unless all only add, in any order.
  const int in_group = slice.first_part % t.offset_parts.value;
  const bool only_adds = in_group > 0 && in_group + slice.parts <= t.offset_parts.value;
  const bool may_cut =
      t.offset_parts.value == 1 || slice.parts == 1 || (only_adds && !p.deterministic);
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
