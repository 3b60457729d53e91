// The windows' dot products on tensor cores, and from them the result or the coordinates' gradient.
//
// Tiling: see strip.cuh. A warp holds up to 512 bytes of each of its pixels' channels in registers,
// and multiplies them with eight cells of a cluster's box at a time. A product does not depend on
// the order of the channels, so each lane's 16 bytes are its part of the operand as they are.
// Why: the boxes differ from tile to tile, so staging them would take a worst case of shared memory
// and make every warp wait for the slowest.
#include "common/bfloat16_split.cuh"
#include "matching/lookup/strategies.h"
#include "matching/lookup/windows.cuh"

namespace matchops::lookup {
namespace {

constexpr int kMaxShift = 2, kResident = 3;

template <class Params>
struct DotArgs : WindowLayout {
  Params p;
  Divisor levels;  // that have blocks of their own
  int vectors;     // of a pixel
  bool first_in_vectors;
};

// kSteps * 64 bytes of the channels of a tile's pixels.
template <class T, int kSteps>
class Features {
 public:
  // This lane has every fourth vector from `vector` on, of two pixels.
  template <class Params>
  __device__ __forceinline__ Features(const DotArgs<Params>& args, const T* const (&pixels)[2],
                                      int vector) {
    Words words[kSteps][2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (args.first_in_vectors) {
        const auto* from = reinterpret_cast<const Words*>(pixels[half]) + vector;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          ptx::load_words_if(vector + 4 * step < args.vectors, words[step][half].value,
                             from + 4 * step);
        }
      } else {
        const int64_t pitch = args.p.first.channel;
        const int channels = args.p.channels - vector * kVector<T>;
        const T* from = pixels[half] + vector * kVector<T> * pitch;
#pragma unroll
        for (int step = 0; step < kSteps; ++step, from += 3 * kVector<T> * pitch) {
#pragma unroll
          for (int c = 0; c < kVector<T>; ++c, from += pitch) {
            const uint32_t bits = ptx::load_if<T>(4 * kVector<T> * step + c < channels, from);
            words[step][half].value[c * sizeof(T) / 4] += bits << c * sizeof(T) % 4 * 8;
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kSteps * kParts; ++i) {
      const int part = i / 4 % kParts, k = i / 2 % 2;
      const uint32_t* from = words[i / 4 / kParts][i % 2].value;
      PackedPair<T>& to = left_[i / 4].part[i % 4];
      if constexpr (kSplit<T>) {
        to = PackedPair<T>::rounded(bit_cast<float>(from[2 * k]), bit_cast<float>(from[2 * k + 1]));
      } else {
        to = {from[2 * part + k]};
      }
    }
  }

  // Alternates between two accumulators, as each product has to wait for the one before it.
  template <bool kRefined>
  __device__ __forceinline__ void multiply(float (&sums)[2][4], int step, const Words& b) const {
    if constexpr (kSplit<T>) {
      const PackedPair<T> b0 = PackedPair<T>::of(b, 0, b, 1), b1 = PackedPair<T>::of(b, 2, b, 3);
      // Tensor cores truncate as they add, so refined small terms keep apart from the large ones.
      const int large = kRefined ? 0 : step % 2;
      left_[step].multiply(sums[large], sums[1 - large], b0, b1);
      if constexpr (kRefined) left_[step].refine(sums[1], b0, b1, b);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        left_[2 * step + i].multiply(sums[i], sums[i], {b.value[2 * i]}, {b.value[2 * i + 1]});
      }
    }
  }

 private:
  static constexpr int kParts = kSplit<T> ? 1 : 2;

  SplitLeft<T> left_[kSteps * kParts];
};

// Leaves the dot products of a tile's pixels in their windows.
template <class T, int kSteps, bool kRefined, class Params>
__device__ __forceinline__ void fill(const DotArgs<Params>& args, const Windows& windows) {
  const Problem& p = args.p;
  const int lane = threadIdx.x % 32;
#pragma unroll 4
  for (int i = lane / kTilePixels; i < args.pitch; i += 2) {
    windows.floats[windows.slot * args.pitch + i] = 0;
  }
  if (!__any_sync(~0u, windows.touches)) return;
  const Pixel& mine = windows.pixel;
  const T* pixels[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto its = [&](int number) { return __shfl_sync(~0u, number, lane / 4 + 8 * half); };
    pixels[half] = p.first.at<T>(mine.sample, 0, its(mine.y), its(mine.x));
  }
#pragma unroll 1
  for (int chunk = 0; chunk < args.vectors; chunk += 4 * kSteps) {
    const int vector = chunk + lane % 4;
    const Features<T, kSteps> features(args, pixels, vector);
    const T* second = ptx::pinned(p.second.at<T>(mine.sample, 0, 0, 0) + vector * kVector<T>);
    Words words[kSteps] = {};
    windows.for_each_cluster([&](const Cluster& cluster) {
      const auto fetch = [&](int step, const T* cell, int vectors) {
        ptx::load_words_if(4 * step < vectors, words[step].value, cell + 4 * step * kVector<T>);
      };
      const auto cell = [&](int first) {
        return stepped(second, cluster.cell(first + lane / 4), int(p.second.x));
      };
      const T* from = cell(0);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) fetch(step, from, args.vectors - vector);
      __syncwarp();
#pragma unroll 1
      for (int first = 0; first < cluster.count; first += 8) {
        from = cell(first + 8);
        const int vectors = first + 8 < cluster.count ? args.vectors - vector : 0;
        float sums[2][4] = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          features.template multiply<kRefined>(sums, step, words[step]);
          fetch(step, from, vectors);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          cluster.find(first + 2 * (lane % 4) + i, [&](int half, bool covered, int place) {
            float* dot = windows.floats + place;
            const float sum =
                sums[0][2 * half + i] + sums[1][2 * half + i] +
                bit_cast<float>(ptx::load_shared_if<float>(covered & (chunk > 0), dot));
            ptx::store_shared_if<float>(covered, dot, bit_cast<uint32_t>(sum));
          });
        }
      }
    });
  }
}

template <class Params>
__device__ __forceinline__ Slopes<float> interpolate(const DotArgs<Params>& args,
                                                     const float* window, int tap, float fraction_y,
                                                     float fraction_x) {
  const float* upper = window + args.first_cell(tap);
  const float* lower = upper + args.p.side();
  return Position<float>{{0, fraction_y}, {0, fraction_x}}.interpolate(
      {upper[0], upper[1], lower[0], lower[1]});
}

template <class T, int kSteps>
__global__ void __launch_bounds__(32 << kMaxShift, kResident)
    forward_kernel(const __grid_constant__ DotArgs<ForwardParams> args) {
  int strip = blockIdx.x;
  const int level = args.levels.peel(strip);
  Windows windows(args, strip, ptx::warp_index());
  ptx::await_previous_kernel();
  windows.move_to(level);
  windows.publish<T>();
  fill<T, kSteps, false>(args, windows);
  __syncthreads();
#pragma unroll 4
  for (int item = threadIdx.x; item < args.strips.slots() * args.taps.value; item += blockDim.x) {
    int slot, tap;
    windows.split(item, slot, tap);
    const Slot its = windows.slots[slot];
    const float* window = windows.floats + slot * args.pitch;
    const float value = interpolate(args, window, tap, its.fraction_y, its.fraction_x).value;
    ptx::store_if(its.taps, reinterpret_cast<T*>(its.taps) + tap * args.p.out.channel,
                  narrow<T>(args.scale * value));
  }
}

// Two lanes share a pixel's taps.
template <class T, int kSteps>
__global__ void __launch_bounds__(32 << kMaxShift, kResident)
    coords_gradient_kernel(const __grid_constant__ DotArgs<BackwardParams> args) {
  const BackwardParams& p = args.p;
  const int lane = threadIdx.x % 32;
  Windows windows(args, blockIdx.x, ptx::warp_index());
  const Pixel& mine = windows.pixel;
  ptx::await_previous_kernel();
  float by_y = 0, by_x = 0;
#pragma unroll 1
  for (int level = p.levels - 1; level >= 0; --level) {
    windows.move_to(level);
    fill<T, kSteps, true>(args, windows);
    __syncwarp();
    by_y /= 2, by_x /= 2;
    const T* grads = p.grad_out.at<T>(mine.sample, level * p.taps(), mine.y, mine.x);
#pragma unroll 8
    for (int tap = lane / kTilePixels; tap < (windows.touches ? p.taps() : 0); tap += 2) {
      const auto slopes = interpolate(args, windows.floats + windows.slot * args.pitch, tap,
                                      windows.at.y.fraction, windows.at.x.fraction);
      const float grad = widen(grads[tap * p.grad_out.channel]);
      by_y += grad * slopes.by_y;
      by_x += grad * slopes.by_x;
    }
    __syncwarp();
  }
  by_y += __shfl_xor_sync(~0u, by_y, kTilePixels);
  by_x += __shfl_xor_sync(~0u, by_x, kTilePixels);
  if (mine.valid && lane < kTilePixels)
    p.write_coords_gradient(mine.sample, mine.y, mine.x, by_y, by_x);
}

template <class Params, class Kernel>
void launch(const Context& context, const char* name, const Params& p, int levels,
            Kernel&& kernel) {
  const int shift = WindowLayout::shift_that_fits(context, p, kMaxShift, 2);
  const int size = 16 / size_of(p.first.dtype);
  const DotArgs<Params> args{WindowLayout(p, shift), p, Divisor(levels), ceil_div(p.channels, size),
                             p.channels % size == 0 && p.first.channel_vectors(size)};
  const cuda::Grid grid{int64_t{args.strips.count()} * levels, 32 << shift,
                        WindowLayout::tile_bytes(p) << shift, true};
  dispatch_up_to_float32(p.first.dtype, [&](auto type) {
    cuda::launch(context, name,
                 args.vectors > 16 ? kernel(type, std::integral_constant<int, 8>{})
                                   : kernel(type, std::integral_constant<int, 4>{}),
                 grid, args);
  });
}

}  // namespace

bool suits_tiles(const Context& context, const Problem& p) {
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  return device.arch >= 80 && p.first.dtype != DType::float64 && p.radius <= kMaxTiledRadius &&
         WindowLayout::tile_bytes(p) <= device.shared_memory;
}

void tiled_forward(const Context& context, const ForwardParams& p) {
  launch(context, "lookup.tiled_forward", p, p.levels,
         [](auto type, auto steps) { return forward_kernel<decltype(type), steps>; });
}

void tiled_coords_gradient(const Context& context, const BackwardParams& p) {
  launch(context, "lookup.tiled_coords", p, 1,
         [](auto type, auto steps) { return coords_gradient_kernel<decltype(type), steps>; });
}

}  // namespace matchops::lookup
