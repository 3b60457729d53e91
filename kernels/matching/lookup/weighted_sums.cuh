// What both maps' gradients are: for each pixel of a tile, a weighted sum of the other map's
// pixels.
#pragma once

#include "common/bfloat16_split.cuh"
#include "matching/lookup/strip.cuh"

namespace matchops::lookup {

constexpr int kLineBytes = 128;

// A tile's sums, for kLines lines of channels. Lane l reads vector l / 4 of each line, and ends up
// with vectors 2 * (l % 4) and the next, of pixels l / 4 and l / 4 + 8.
template <class T, int kLines>
class WeightedSums {
 public:
  static constexpr int kLineChannels = kLineBytes / sizeof(T), kChannels = kLines * kLineChannels;
  static constexpr int kStagePitch = kLineBytes + 16;  // from a slot to the next
  static constexpr int kWarpBytes = kTilePixels * kStagePitch;

  // For the channels from `first` on. `from` is pixel 0 of the other map.
  __device__ __forceinline__ WeightedSums(const T* from, int pitch, int first, int channels)
      : pitch_(pitch), first_(first), channels_(channels - first) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      // A vector past the last channel reads the first again, and is never written.
      const int channel = line * kLineChannels + threadIdx.x % 32 / 4 * kVector<T>;
      from_[line] = ptx::pinned(from + (channel < channels_ ? first + channel : 0));
    }
  }

  // Adds 16 pixels of the other map. This lane names number 4 * i + lane % 4 of them in pixels[i],
  // and weights(of), which runs while they load, sets of[half][i] for its two pixels of the tile.
  template <class Weights>
  __device__ __forceinline__ void add(const int (&pixels)[4], Weights&& weights) {
    constexpr int kAhead = kLines < 2 ? kLines : 2;
    Words words[kLines][4];
    const auto fetch = [&](int line) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_words(words[line][i].value, stepped(from_[line], pixels[i], pitch_));
      }
    };
#pragma unroll
    for (int line = 0; line < kAhead; ++line) fetch(line);
    float of[2][4];
    weights(of);
    SplitLeft<T> left;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      left.part[i] = PackedPair<T>::rounded(of[i % 2][i / 2 * 2], of[i % 2][i / 2 * 2 + 1]);
    }
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const Words(&b)[4] = words[line];
#pragma unroll
      for (int c = 0; c < kVector<T>; ++c) {
        float (&sum)[4] = sums_[line * kVector<T> + c];
        left.multiply(sum, sum, PackedPair<T>::of(b[0], c, b[1], c),
                      PackedPair<T>::of(b[2], c, b[3], c));
      }
      if (line + kAhead < kLines) fetch(line + kAhead);
    }
  }

  // Leaves in the first `tiles` warps the sums of every tiles-th warp, in a fixed order. The whole
  // block must call this, with kWarpBytes of shared memory for each warp.
  __device__ __forceinline__ void merge(char* memory, int tiles) {
    auto* stage = reinterpret_cast<Vector<float, 4>(*)[4][32]>(memory);
    const int warp = ptx::warp_index(), lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < kLines * kVector<T>; first += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) stage[warp][i][lane] = four(first + i);
      __syncthreads();
#pragma unroll 1
      for (int other = warp + tiles; warp < tiles && other < blockDim.x / 32; other += tiles) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Vector<float, 4> its = stage[other][i][lane];
#pragma unroll
          for (int j = 0; j < 4; ++j) sums_[first + i][j] += its.value[j];
        }
      }
      __syncthreads();
    }
  }

  // A weight of zero carries a NaN or an infinity to pixels of the tile that do not depend on it.
  // Replaces each sum that is not finite by direct(pixel, channel). The whole warp must call this.
  template <class Direct>
  __device__ __forceinline__ void recompute_non_finite(const Strips& strips, int strip,
                                                       Direct&& direct) {
    constexpr int kCount = 4 * kLines * kVector<T>;
    static_assert(kCount <= 64);
    float finite_check[4] = {};  // sums 0 * x, which is NaN if any x is not finite
#pragma unroll
    for (int i = 0; i < kCount; ++i) finite_check[i % 4] += 0 * sums_[i / 4][i % 4];
    if (__all_sync(~0u, finite_check[0] + finite_check[1] + finite_check[2] + finite_check[3] == 0))
      return;

    uint64_t pending = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) pending |= uint64_t{!isfinite(sums_[i / 4][i % 4])} << i;
    const int lane = threadIdx.x % 32, tile = threadIdx.x / 32 & ((1 << strips.shift) - 1);
#pragma unroll 1
    for (; pending; pending &= pending - 1) {
      const int index = __ffsll(pending) - 1, line = index / 4 / kVector<T>;
      const int channel =
          line * kLineChannels + (2 * (lane % 4) + index % 2) * kVector<T> + index / 4 % kVector<T>;
      const Pixel pixel = strips.pixel(strip, strips.slot(tile, lane / 4 + index / 2 % 2 * 8));
      if (!pixel.valid || channel >= channels_) continue;
      const float sum = direct(pixel, first_ + channel);
      // Indexing by a variable would move all the sums from registers to local memory.
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums_[i / 4][i % 4] = i == index ? sum : sums_[i / 4][i % 4];
    }
    __syncwarp();
  }

  // Warp w has tile w % 2^shift. The whole block must call this, with shared memory as above.
  __device__ __forceinline__ void write(const Map& to, const Strips& strips, int strip, float scale,
                                        bool add, char* memory, bool writer) const {
    const int warp = ptx::warp_index(), lane = threadIdx.x % 32;
    const int tile = warp & ((1 << strips.shift) - 1);
    const auto address = [&](int slot) {
      const Pixel pixel = strips.pixel(strip, slot);
      return pixel.valid && writer ? to.at<T>(pixel.sample, first_, pixel.y, pixel.x) : nullptr;
    };
    if (to.channel == 1 && channels_ % kVector<T> == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        T* pixel = address(strips.slot(tile, lane / 4 + 8 * half));
        const auto channel = [&](int i) {
          return i / 2 * kLineChannels + (2 * (lane % 4) + i % 2) * kVector<T>;
        };
        Words before[2 * kLines] = {};
#pragma unroll
        for (int i = 0; i < 2 * kLines; ++i) {
          const bool wanted = add & (pixel != nullptr) & (channel(i) < channels_);
          ptx::load_words_if(wanted, before[i].value, pixel + channel(i));
        }
#pragma unroll
        for (int i = 0; i < 2 * kLines; ++i) {
          if (pixel && channel(i) < channels_) {
            store_global(pixel + channel(i), vector(i / 2, half, i % 2, scale, before[i]));
          }
        }
      }
      return;
    }
    // Through shared memory, after which lanes lie along the slots.
    char* stage = memory + (warp - tile) * kWarpBytes;
    const int reader = tile * 32 + lane, slot = reader & (strips.slots() - 1);
    const int first_vector = reader < strips.slots() ? 0 : 4;
    T* pixel = address(slot);
    const int channels = pixel ? channels_ - first_vector * kVector<T> : 0;
    pixel += first_vector * kVector<T> * to.channel;
#pragma unroll
    for (int line = 0; line < kLines; ++line, pixel += kLineChannels / 2 * to.channel) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        char* row = stage + strips.slot(tile, lane / 4 + i / 2 * 8) * kStagePitch;
        store(reinterpret_cast<T*>(row) + (2 * (lane % 4) + i % 2) * kVector<T>,
              vector(line, i / 2, i % 2, scale));
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto its = load<kVector<T>>(reinterpret_cast<T*>(stage + slot * kStagePitch) +
                                    (first_vector + i) * kVector<T>);
        const int left = channels - line * kLineChannels - i * kVector<T>;
        if (add) add_to(its, pixel, to.channel, left);
#pragma unroll
        for (int c = 0; c < kVector<T>; ++c, pixel += to.channel) {
          ptx::store_if(c < left, pixel, its.value[c]);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ Vector<float, 4> four(int i) const {
    return {sums_[i][0], sums_[i][1], sums_[i][2], sums_[i][3]};
  }

  __device__ __forceinline__ auto vector(int line, int half, int next, float scale,
                                         const Words& plus = {}) const {
    using Numbers = Packed<T, kVector<T>>;
    const Numbers numbers{bit_cast<typename Numbers::Words>(plus)};
    float scaled[kVector<T>];
#pragma unroll
    for (int c = 0; c < kVector<T>; ++c) {
      scaled[c] = scale * sums_[line * kVector<T> + c][2 * half + next] + numbers[c];
    }
    return narrow<T>(scaled);
  }

  // Adds the first `count` of some numbers that are `step` apart. Not with ptx::load_if, to which
  // nvcc 13.0 here gives addresses that it never computes.
  static __device__ __forceinline__ void add_to(Vector<T, kVector<T>>& vector, const T* from,
                                                int64_t step, int count) {
    float sums[kVector<T>];
#pragma unroll
    for (int c = 0; c < kVector<T>; ++c, from += step) {
      sums[c] = widen(vector.value[c]) + widen(c < count ? *from : T{});
    }
    vector = narrow<T>(sums);
  }

  const T* from_[kLines];
  int pitch_, first_, channels_;
  float sums_[kLines * kVector<T>][4] = {};
};

// Calls `function` with the type of the sums for a problem: 128 channels, or 64 if it has no more.
template <class Function>
void dispatch_sums(const Problem& p, Function&& function) {
  dispatch_up_to_float32(p.first.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.channels > 64) return function(type, std::integral_constant<int, sizeof(T)>{});
    function(type, std::integral_constant<int, sizeof(T) / 2>{});
  });
}

}  // namespace matchops::lookup
