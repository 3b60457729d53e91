// Writes out one chunk of a gather. Each warp puts its float sums into shared memory in the
// output's layout, [channel][pixel] or [pixel][channel]. Each thread then takes one run of pixels,
// or one pixel, in every nth channel: it adds the parts in a fixed order, scales and writes.
#pragma once

#include "common/vector.cuh"
#include "matching/correlation/tile.cuh"

namespace matchops::correlation {

template <class F>
using ChunkSums = float[F::kChunk / 8][4];  // [8 channels][the tensor cores' four sums]

template <class F>
class Collector {
  using T = typename F::T;
  static constexpr int kWarpBytes = sums_bytes(sizeof(T));
  static constexpr int kPlanePitch = kQuad + 4, kPixelPitch = F::kChunk + 8;  // floats
  static constexpr int kPiece = 16 / sizeof(T);  // channels in a vector
  static_assert(kQuad * kPixelPitch * 4 <= kWarpBytes && F::kChunk * kPlanePitch * 4 <= kWarpBytes);

 public:
  __device__ Collector(char* memory, const Block& block, const Warp<F>& warp, const Operand& out,
                       int first_channel)
      : t_(block.t),
        memory_(memory),
        pitch_(out.channel),
        channels_last_(out.channels_last),
        runs_(out.runs) {
    const unsigned lane = threadIdx.x % 32;
    unsigned slot;
    if (out.channels_last) {
      put_ = (lane / 4 * kPixelPitch + lane % 4 * 2) * 4;
      slot = warp.quad * kQuad + lane / 2;
      channel_ = (warp.part * 2 + lane % 2) * (out.runs ? kPiece : 1);
      take_ = (slot % kQuad * kPixelPitch + channel_) * 4;
    } else {
      put_ = (lane % 4 * 2 * kPlanePitch + lane / 4) * 4;
      const unsigned pixel = threadIdx.x * (out.runs ? kRun : 1);
      channel_ = pixel / kQuad;
      slot = F::slot_along_rows(t_.tile, t_.tile_quads.peel(channel_) * kQuad + pixel % kQuad);
      take_ = (channel_ * kPlanePitch + slot % kQuad) * 4;
    }
    put_ = ptx::pinned(put_ + warp.index * kWarpBytes);
    take_ = ptx::pinned(take_ + slot / kQuad * kWarpBytes);
    const int pixel = block.pixel_offset(F::position(t_.tile, slot), out);
    to_ = out.at(block.sample, first_channel + channel_) + pixel;
    channel_ = ptx::pinned(pixel < 0 ? F::kChunk : channel_);
  }

  __device__ __forceinline__ void put(const ChunkSums<F>& sums) const {
    float* to = reinterpret_cast<float*>(memory_ + put_);
    if (channels_last_) {
#pragma unroll
      for (int i = 0; i < F::kChunk / 4; ++i) {
        const int n = i / 2, half = i % 2;
        store(to + half * kOctet * kPixelPitch + 8 * n,
              Vector<float, 2>{sums[n][2 * half], sums[n][2 * half + 1]});
      }
    } else {
#pragma unroll
      for (int i = 0; i < F::kChunk / 2; ++i) {
        const int n = i / 4, k = i % 4;
        to[(8 * n + k % 2) * kPlanePitch + k / 2 * kOctet] = sums[n][k];
      }
    }
  }

  // Writes the next chunk, of which `channels` exist.
  __device__ __forceinline__ void write(int channels, float scale) {
    channels = min(channels, F::kChunk) - channel_;
    if (!runs_) {
      write_vectors<1>(channels, scale, 2, channels_last_ ? 1 : kPlanePitch);
    } else if (channels_last_) {
      write_vectors<kPiece>(channels, scale, 2 * kPiece, 1);
    } else {
      write_vectors<kRun>(channels, scale, 2 * kRun, kPlanePitch);
    }
    to_ += int64_t{F::kChunk} * pitch_;
  }

  // Whether all sums that this thread has written were finite.
  __device__ bool finite() const { return finite_check_ == 0; }

 private:
  // Each part's warps take `channels_a_part` channels at a time.
  template <int kWidth>
  __device__ __forceinline__ void write_vectors(int channels, float scale, int channels_a_part,
                                                int pitch) {
    constexpr int kLoad = kWidth < 4 ? kWidth : 4;
    const int step = channels_a_part * t_.parts;
    const char* from = memory_ + take_;
    char* to = to_;
#pragma unroll(F::kPatch ? 4 : 1)
    for (int c = 0; c < F::kChunk;
         c += step, from += step * pitch * 4, to += int64_t{step} * pitch_) {
      if (c >= channels) break;
      float sum[kWidth];
      const auto take = [&](const char* part, bool add) {
#pragma unroll
        for (int i = 0; i < kWidth; i += kLoad) {
          const auto values = load<kLoad>(reinterpret_cast<const float*>(part) + i);
#pragma unroll
          for (int j = 0; j < kLoad; ++j)
            sum[i + j] = add ? sum[i + j] + values.value[j] : values.value[j];
        }
      };
      take(from, false);
#pragma unroll F::kUnroll
      for (int warp = t_.tile.quads; warp < t_.warps; warp += t_.tile.quads) {
        take(from + warp * kWarpBytes, true);
      }
#pragma unroll
      for (float& value : sum) {
        finite_check_ += 0 * value;
        value *= scale;
      }
      store(reinterpret_cast<T*>(to), narrow<T>(sum));
    }
  }

  const Tiling& t_;
  char* memory_;
  int pitch_;  // of the output's channels
  bool channels_last_, runs_;
  int put_, take_;          // this thread's offsets in `memory_`
  int channel_;             // its first in a chunk; past the chunk if its pixel is outside
  char* to_;                // that channel of the next chunk
  float finite_check_ = 0;  // sums 0 * x, which is NaN if any x is not finite
};

}  // namespace matchops::correlation
