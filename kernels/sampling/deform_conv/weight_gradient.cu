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

// Tensor cores truncate as they add, a bias that float32 would see in sums over many more tiles.
template <class T>
constexpr int kMostTiles = kSplit<T> ? 96 : 512;

// A matrix for each sample, tile and weight group.
template <class T>
struct GradientSource {
  BackwardParams p;
  Tiling t;
  Divisor groups;

  __device__ __forceinline__ auto matrix(int64_t index) const {
    int sample = int(index);
    const int group = groups.peel(sample), tile = t.tiles.peel(sample);
    const T* first = p.grad_out.template at<T>(sample, group * t.group_outputs, 0, 0);
    return [this, first, tile](int row, int slot) {
      const Pixel pixel = t.pixel(tile, slot);
      const Map& map = p.grad_out;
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
  int shares, padded_outputs;
  float* sums;  // [shares, chunks, padded_outputs, kChunk]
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
  for (int index = share; index < tiles; index += args.shares) {
    points.publish(p, t, slabs, columns.records);
    __syncthreads();
    columns.template sample<4 / kRows>(t, images_of<T>(t, args.images, t.tiles.divide(index)));
    const int64_t matrix = int64_t{index} * p.weight_groups + group;
    Rows<T, kRows> grad(args.grad + (matrix * (args.padded_outputs / 16) + row_group));
    fetch(index + args.shares < tiles ? index + args.shares : index);
    __syncthreads();
    grad.template multiply<true>(sums, columns.matrix);
  }

  const int64_t first = (int64_t{share} * args.chunks.value + chunk) * args.padded_outputs;
  float* to = args.sums + (first + 16 * row_group + lane / 4) * kChunk + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 16 * kRows; ++i) {
    const int row = i / 8, n = i % 8;
    const float* pair = sums[row / 2][n] + row % 2 * 2;
    store_global(to + 8 * row * kChunk + 8 * n, Vector<float, 2>{pair[0], pair[1]});
  }
}

// Four lanes share the sum for each element.
template <class T>
__global__ void total_kernel(const __grid_constant__ WeightArgs<T> args) {
  const Tiling& t = args.t;
  const int64_t count = int64_t{args.chunks.value} * args.padded_outputs * kChunk;
  cuda::for_each_item(4 * count, [&](int64_t index) {
    float sum = 0;
#pragma unroll 8
    for (int share = index % 4; share < args.shares; share += 4) {
      sum += args.sums[share * count + index / 4];
    }
    sum = lanes_sum<4>(sum);
    const int place = index / 4 % kChunk;
    int64_t chunk = index / 4 / kChunk;
    const int output = int(peel(chunk, args.padded_outputs));
    T* to = weight_element<T>(args.p.grad_weight, t, int(chunk), output, place);
    if (to && index % 4 == 0) *to = narrow<T>(sum);
  });
}

}  // namespace

void weight_gradient(const Context& context, const BackwardParams& p, const Tiling& t,
                     const Images& images) {
  dispatch_rows(p, t, [&](auto type, auto rows) {
    using T = decltype(type);
    const int64_t tiles = p.batch * t.tiles.value;
    const int chunks = p.weight_groups * t.group_chunks.value, blocks = chunks * t.output_blocks();
    // The shares that fill the GPU once, and then as many times that as keep each short enough.
    const int resident = cuda::device_info(context.device).multiprocessors * 16 / t.warps();
    const int shares = int(
        std::min(tiles, round_up(ceil_div(tiles, kMostTiles<T>), std::max(resident / blocks, 1))));
    const int64_t count = int64_t{chunks} * t.padded_outputs() * kChunk;
    const WeightArgs<T> args{p,
                             t,
                             images,
                             pack<T>(context, tiles * p.weight_groups, t.padded_outputs(),
                                     GradientSource<T>{p, t, Divisor(p.weight_groups)}),
                             Divisor(t.output_blocks()),
                             Divisor(chunks),
                             shares,
                             t.padded_outputs(),
                             context.scratch<float>(shares * count)};
    cuda::launch(context, "deform_conv.weight_gradient", weight_kernel<T, rows>,
                 {int64_t{shares} * blocks, 32 * t.warps(), Columns<T>::bytes(t), true}, args);
    cuda::launch(context, "deform_conv.weight_total", total_kernel<T>, cuda::grid_for(4 * count),
                 args);
    context.release(args.grad);
    context.release(args.sums);
  });
}

}  // namespace matchops::deform_conv
