// Any strides to channels-last.
//
// Tiling: a block moves 64 pixels by 128 bytes of channels. It reads with lanes along the pixels,
// gathers 16 bytes of channels in each thread, and writes with lanes along the channels. Shared
// memory, padded by one vector a pixel, turns the one order into the other.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "matching/shared/repack.h"

namespace matchops::cuda {
namespace {

constexpr int kPixels = 64, kVectors = 8, kThreads = 128;
constexpr int kPerThread = kPixels * kVectors / kThreads;

struct RepackArgs {
  Map from[2], to[2];
  int channels, pixels;
  Divisor width, pixel_tiles, channel_tiles, maps;
};

template <class T>
__global__ void __launch_bounds__(kThreads) repack_kernel(const __grid_constant__ RepackArgs args) {
  constexpr int kSize = 16 / sizeof(T);
  using Channels = Vector<uint32_t, 4>;
  auto* tile = reinterpret_cast<Channels(*)[kVectors + 1]>(ptx::shared_memory());

  int b = blockIdx.x;
  const int first_pixel = args.pixel_tiles.peel(b) * kPixels;
  const int first_channel = args.channel_tiles.peel(b) * kVectors * kSize;
  const int map = args.maps.peel(b);
  const Map &from = args.from[map], &to = args.to[map];

  ptx::await_previous_kernel();
  const int pixel = threadIdx.x % kPixels, first_vector = threadIdx.x / kPixels * kPerThread;
  if (int y = first_pixel + pixel; y < args.pixels) {
    const int x = args.width.peel(y), channel = first_channel + first_vector * kSize;
    const char* source = reinterpret_cast<const char*>(from.at<T>(b, channel, y, x));
    const int64_t pitch = from.channel * sizeof(T);
    const int channels = args.channels - channel;
    uint32_t bits[kPerThread * kSize];
#pragma unroll
    for (int c = 0; c < kPerThread * kSize; ++c, source += pitch) {
      bits[c] = ptx::load_if<T>(c < channels, source);
    }
    Channels held[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread * 4; ++i) {
      if constexpr (sizeof(T) == 4) {
        held[i / 4].value[i % 4] = bits[i];
      } else {
        held[i / 4].value[i % 4] = bits[2 * i] + (bits[2 * i + 1] << 16);
      }
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) tile[pixel][first_vector + i] = held[i];
  }
  __syncthreads();

  const int vector = threadIdx.x % kVectors, channel = first_channel + vector * kSize;
  constexpr int kRows = kThreads / kVectors;
  const int row = threadIdx.x / kVectors;
  const int rows = channel < args.channels ? args.pixels - first_pixel - row : 0;
  T* target = to.at<T>(b, channel, 0, first_pixel + row);
#pragma unroll
  for (int i = 0; i < kPixels; i += kRows, target += kRows * to.x) {
    if (i < rows) store(reinterpret_cast<uint32_t*>(target), tile[row + i][vector]);
  }
}

// The maps of `args` are set.
void run(const Context& context, RepackArgs args, int64_t count, int64_t batch, int64_t channels,
         int64_t height, int64_t width) {
  const DType dtype = args.from[0].dtype;
  const int64_t vector = 16 / size_of(dtype);
  args.channels = int(channels);
  args.pixels = int(height * width);
  args.width = Divisor(width);
  args.pixel_tiles = Divisor(ceil_div(args.pixels, kPixels));
  args.channel_tiles = Divisor(ceil_div(channels, kVectors * vector));
  args.maps = Divisor(count);
  const Grid grid{batch * count * args.pixel_tiles.value * args.channel_tiles.value, kThreads,
                  kPixels * (kVectors + 1) * 16};
  // The copy moves bits, so one kernel serves both half types.
  const auto kernel = dtype == DType::float32 ? repack_kernel<float> : repack_kernel<Half>;
  launch(context, "repack", kernel, grid, args);
}

}  // namespace

void repack_channels_last(const Context& context, const std::vector<Map*>& maps, int64_t batch,
                          int64_t channels, int64_t height, int64_t width) {
  if (maps.empty()) return;
  const DType dtype = maps[0]->dtype;
  const int64_t count = maps.size(), padded = round_up(channels, 16 / size_of(dtype));
  const int64_t elements = batch * padded * height * width;
  const Map packed = Map::dense(context.scratch(count * elements * size_of(dtype)), dtype, padded,
                                height, width, true);
  RepackArgs args;
  for (int i = 0; i < count; ++i) {
    args.from[i] = *maps[i];
    args.to[i] = *maps[i] = packed.advanced(i * elements);
  }
  run(context, args, count, batch, channels, height, width);
}

void copy_channels_last(const Context& context, Tensor from, Tensor to) {
  const auto [batch, channels, height, width] =
      std::tie(to.size[0], to.size[1], to.size[2], to.size[3]);
  const Map dense = Map::dense(to.data, to.dtype, channels, height, width, true);
  run(context, {{Map::of(from)}, {dense}}, 1, batch, channels, height, width);
}

}  // namespace matchops::cuda
