// The gradient of the weight. A block has one chunk, up to 256 outputs and a share of the tiles. It
// samples the columns again, as the forward pass does:
//
//   sums[outputs, chunk] += grad_out[outputs, pixels] * columns[pixels, chunk]
//
// The blocks of all chunks go through the tiles in step, so that L2 serves what they have in
// common. A second kernel adds up the shares in a fixed order.
#include "common/reduce.cuh"
#include "sampling/deform_conv/sampler.cuh"

namespace matchops::deform_conv {
namespace {

// A matrix of grad_out, with a row for each output, for each sample, tile and weight group.
template <class T>
struct GradientSource {
  Map map;
  Tiling t;
  Divisor groups;

  GradientSource(const BackwardParams& p, const Tiling& t)
      : map(p.grad_out), t(t), groups(p.weight_groups) {}

  __device__ __forceinline__ auto matrix(int64_t index) const {
    int sample = int(index);
    const int group = groups.peel(sample), tile = t.tiles.peel(sample);
    const T* first = map.template at<T>(sample, group * t.group_outputs, 0, 0);
    return [this, first, tile](int row, int slot) {
      const Pixel pixel = t.pixel(tile, slot);
      const T value =
          first[min(row, t.group_outputs - 1) * map.channel + pixel.y * map.y + pixel.x * map.x];
      return pixel.valid && row < t.group_outputs ? widen(value) : 0;
    };
  }
};

template <class T>
struct WeightArgs {
  BackwardParams p;
  Tiling t;
  Images images;
  const Fragments<T>* grad;
  Divisor output_blocks, chunks;
  WeightShares shares;
};

template <class T, int kRows>
__global__ void __launch_bounds__(128 * kRows, 4 / kRows)
    weight_kernel(const __grid_constant__ WeightArgs<T> args) {
  const BackwardParams& p = args.p;
  const Tiling& t = args.t;
  auto& columns = *reinterpret_cast<Columns<T>*>(ptx::shared_memory());
  const int lane = threadIdx.x % 32, tiles = int(p.batch) * t.tiles.value;
  int share = blockIdx.x;
  const int row_group =
      (args.output_blocks.peel(share) * (blockDim.x / 32) + ptx::warp_index()) * kRows;
  const int chunk = args.chunks.peel(share), group = t.group_chunks.divide(chunk);
  const SlabPoint* slabs = args.images.slabs + chunk * t.slots();
  Points<T, 4> points;
  const auto fetch = [&](int sample) {
    const int tile = t.tiles.peel(sample);
    points.fetch(p, t, sample, tile, slabs);
  };
  ptx::await_previous_kernel();

  fetch(share);
  float sums[kRows][8][4] = {};
#pragma unroll 1
  for (int index = share; index < tiles; index += args.shares.count) {
    points.publish(p, t, slabs, columns.records);
    __syncthreads();
    columns.template sample<4 / kRows>(t, images_of<T>(t, args.images, t.tiles.divide(index)));
    const int64_t matrix = int64_t{index} * p.weight_groups + group;
    Rows<T, kRows> grad(args.grad + (matrix * (args.shares.outputs / 16) + row_group));
    fetch(index + args.shares.count < tiles ? index + args.shares.count : index);
    __syncthreads();
    grad.template multiply<true>(sums, columns.matrix);
  }

  float* to = args.shares.of(share, chunk) + (16 * row_group + lane / 4) * kChunk + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 16 * kRows; ++i) {
    const int row = i / 8, n = i % 8;
    const float* pair = sums[row / 2][n] + row % 2 * 2;
    store_global(to + 8 * row * kChunk + 8 * n, Vector<float, 2>{pair[0], pair[1]});
  }
}

struct TotalArgs {
  Map grad_weight;
  Tiling t;
  WeightShares shares;
};

// Four lanes share the sums for four elements.
template <class T>
__global__ void total_kernel(const __grid_constant__ TotalArgs args) {
  const WeightShares& shares = args.shares;
  cuda::for_each_item(shares.size(), [&](int64_t index) {
    const int lane = index % 4;
    float sums[4] = {}, sum;
#pragma unroll 4
    for (int share = lane; share < shares.count; share += 4) {
      const Vector<float, 4> four = load<4>(shares.of(share, 0) + (index - lane));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += four.value[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float total = lanes_sum<4>(sums[i]);
      if (i == 0 || i == lane) sum = total;
    }
    int64_t chunk = index / kChunk;
    const int output = int(peel(chunk, shares.outputs));
    T* to = weight_element<T>(args.grad_weight, args.t, int(chunk), output, index % kChunk);
    if (to) *to = narrow<T>(sum);
  });
}

}  // namespace

WeightShares::WeightShares(const Context& context, const Problem& p, const Tiling& t, int64_t tiles,
                           int filling)
    : chunks(p.weight_groups * t.group_chunks.value), outputs(t.padded_outputs()) {
  // Tensor cores truncate as they add, a bias that float32 would see in sums over many more tiles.
  const int most_tiles = p.input.dtype == DType::float32 ? 96 : 512;
  count = int(std::min(tiles, round_up(ceil_div(tiles, most_tiles), std::max(filling, 1))));
  sums = context.scratch<float>(count * size());
}

void sum_weight_shares(const Context& context, const BackwardParams& p, const Tiling& t,
                       const WeightShares& shares) {
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    cuda::launch(context, "deform_conv.weight_total", total_kernel<decltype(type)>,
                 cuda::grid_for(shares.size()), TotalArgs{p.grad_weight, t, shares});
  });
  context.release(shares.sums);
}

void weight_gradient(const Context& context, const BackwardParams& p, const Tiling& t,
                     const Images& images) {
  dispatch_rows(p, t, [&](auto type, auto rows) {
    using T = decltype(type);
    const int64_t tiles = p.batch * t.tiles.value;
    const int chunks = p.weight_groups * t.group_chunks.value, blocks = chunks * t.output_blocks();
    const int resident = cuda::device_info(context.device).multiprocessors * 16 / t.warps();
    const WeightArgs<T> args{
        p,
        t,
        images,
        pack<T>(context, tiles * p.weight_groups, t.padded_outputs(), GradientSource<T>(p, t)),
        Divisor(t.output_blocks()),
        Divisor(chunks),
        WeightShares(context, p, t, tiles, resident / blocks)};
    cuda::launch(context, "deform_conv.weight_gradient", weight_kernel<T, rows>,
                 {int64_t{args.shares.count} * blocks, 32 * t.warps(), Columns<T>::bytes(t), true},
                 args);
    context.release(args.grad);
    sum_weight_shares(context, p, t, args.shares);
  });
}

}  // namespace matchops::deform_conv
