// The forward pass. A block has one tile and up to 256 outputs, and goes through the chunks of
// their weight group:
//
//   sample the chunk (sampler.cuh) | barrier | sums[outputs, pixels] += weight * columns | barrier
//
// While one block of a multiprocessor samples, others multiply. The bandwidth of L1, which the
// corners and the operands share, is what limits it. Reading the next chunk's corners during the
// product is no faster: it takes registers, and a second matrix leaves less of L1 to the cache.
//
// The blocks of the last wave (Waves in tiling.h) leave their sums to a second kernel.
#include "sampling/deform_conv/sampler.cuh"

namespace matchops::deform_conv {
namespace {

template <class T>
struct WeightSource {
  Problem p;
  Tiling t;

  __device__ __forceinline__ auto matrix(int64_t chunk) const {
    return [this, chunk](int row, int k) { return weight_at<T>(p, t, int(chunk), row, k); };
  }
};

template <class T>
struct ForwardArgs {
  ForwardParams p;
  Tiling t;
  Images images;
  const Fragments<T>* weight;
  Divisor output_blocks, groups;
  int warps;  // of a job
  Waves waves;
  Vector<float, 4>* parts;  // the sums of the pieces: [pieces, cut, a thread's vectors, threads]
  bool in_pairs;  // whether two pixels of the output from an even column on are an aligned vector
};

// What a warp computes.
struct WarpJob {
  int sample, tile, group, row_group;

  template <class T>
  __device__ __forceinline__ WarpJob(const ForwardArgs<T>& args, int index, int warp, int rows)
      : sample(index) {
    row_group = (args.output_blocks.peel(sample) * args.warps + warp) * rows;
    group = args.groups.peel(sample), tile = args.t.tiles.peel(sample);
  }
};

template <class T, int kRows>
__device__ __forceinline__ void write(const ForwardArgs<T>& args, const float (&sums)[kRows][8][4],
                                      const WarpJob& job) {
  const int sample = job.sample, tile = job.tile, group = job.group, first = 16 * job.row_group;
  const ForwardParams& p = args.p;
  const Tiling& t = args.t;
  const int lane = threadIdx.x % 32, output = group * t.group_outputs + first + lane / 4;
  const int outputs = t.group_outputs - first - lane / 4;
  float biases[2 * kRows] = {};
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i) {
    const T* bias = static_cast<const T*>(p.bias) + (output + 8 * i) * p.bias_stride;
    if (p.bias && 8 * i < outputs) biases[i] = widen(*bias);
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const Pixel pixel = t.pixel(tile, 8 * n + lane % 4 * 2);
    T* to = p.out.template at<T>(sample, output, pixel.y, pixel.x);
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i, to += 8 * p.out.channel) {
      const float (&four)[4] = sums[i / 2][n];
      const float values[2] = {four[i % 2 * 2] + biases[i], four[i % 2 * 2 + 1] + biases[i]};
      const Vector<T, 2> pair = narrow<T>(values);
      const bool wanted = pixel.valid & (8 * i < outputs);
      if (args.in_pairs) {
        if (wanted) store_global(to, pair);
      } else {
        ptx::store_if(wanted, to, pair.value[0]);
        ptx::store_if(wanted & (pixel.x + 1 < t.width), to + p.out.x, pair.value[1]);
      }
    }
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(128 * kRows, 4 / kRows)
    forward_kernel(const __grid_constant__ ForwardArgs<T> args) {
  const ForwardParams& p = args.p;
  const Tiling& t = args.t;
  auto& columns = *reinterpret_cast<Columns<T>*>(ptx::shared_memory());
  const int row_groups = args.output_blocks.value * (blockDim.x / 32) * kRows;
  const Waves::Piece piece = args.waves.of(blockIdx.x, t.group_chunks.value);
  const WarpJob job(args, piece.job, ptx::warp_index(), kRows);
  const int sample = job.sample, tile = job.tile, first = job.group * t.group_chunks.value;
  const int begin = first + piece.begin, end = first + piece.end;
  const T* images = images_of<T>(t, args.images, sample);
  ptx::await_previous_kernel();

  Points<T, 4> points;
  const auto slabs = [&](int chunk) { return args.images.slabs + chunk * t.slots(); };
  points.fetch(p, t, sample, tile, slabs(begin));
  float sums[kRows][8][4] = {};
#pragma unroll 1
  for (int chunk = begin; chunk < end; ++chunk) {
    points.publish(p, t, slabs(chunk), columns.records);
    __syncthreads();
    columns.template sample<4 / kRows>(t, images);
    Rows<T, kRows> weight(args.weight + (int64_t{chunk} * row_groups + job.row_group));
    points.fetch(p, t, sample, tile, slabs(min(chunk + 1, end - 1)));
    __syncthreads();
    weight.template multiply<false>(sums, columns.matrix);
  }
  if (piece.job < args.waves.whole) return write(args, sums, job);
  auto* to = args.parts + (blockIdx.x - args.waves.whole) * (8 * kRows * blockDim.x) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < 8 * kRows; ++i) {
    const float (&four)[4] = sums[i / 8][i % 8];
    store_global(to[i * blockDim.x].value, Vector<float, 4>{four[0], four[1], four[2], four[3]});
  }
}

// Adds the pieces of a job in their order. Jobs can be few, so each of their warps is a block.
template <class T, int kRows>
__global__ void __launch_bounds__(32) join_kernel(const __grid_constant__ ForwardArgs<T> args) {
  const int job = blockIdx.x / args.warps, warp = blockIdx.x % args.warps;
  const int threads = 32 * args.warps, vectors = 8 * kRows * threads;
  const auto* from = args.parts + job * vectors + 32 * warp + threadIdx.x;
  ptx::await_previous_kernel();
  float sums[kRows][8][4] = {};
#pragma unroll 2
  for (int piece = 0; piece < args.waves.pieces; ++piece, from += args.waves.cut * vectors) {
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) {
      const Vector<float, 4> four = from[i * threads];
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[i / 8][i % 8][c] += four.value[c];
    }
  }
  write(args, sums, WarpJob(args, args.waves.whole + job, warp, kRows));
}

}  // namespace

void forward(const Context& context, const ForwardParams& p, const Tiling& t,
             const Images& images) {
  dispatch_rows(p, t, [&](auto type, auto rows) {
    using T = decltype(type);
    const int chunks = p.weight_groups * t.group_chunks.value;
    constexpr int kLeastChunks = 4;  // of a piece, or passing on its sums costs more than it saves
    const int threads = 32 * t.warps();
    const Waves waves(p.batch * t.tiles.value * p.weight_groups * t.output_blocks(),
                      cuda::device_info(context.device).multiprocessors * 16 / t.warps(),
                      std::min(t.group_chunks.value / kLeastChunks, 8));
    const int vectors = waves.cut * waves.pieces * 8 * rows * threads;
    const ForwardArgs<T> args{p,
                              t,
                              images,
                              pack<T>(context, chunks, t.padded_outputs(), WeightSource<T>{p, t}),
                              Divisor(t.output_blocks()),
                              Divisor(p.weight_groups),
                              t.warps(),
                              waves,
                              vectors ? context.scratch<Vector<float, 4>>(vectors) : nullptr,
                              t.width % 2 == 0 && p.out.pixel_vectors(2)};
    cuda::launch(context, "deform_conv.forward", forward_kernel<T, rows>,
                 {waves.blocks(), threads, Columns<T>::bytes(t), true}, args);
    if (!waves.cut) return;
    cuda::launch(context, "deform_conv.join", join_kernel<T, rows>, {waves.cut * t.warps(), 32},
                 args);
  });
}

}  // namespace matchops::deform_conv
