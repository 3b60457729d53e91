// One chunk of a region's channels in shared memory: how it gets there, and how it is read as
// tensor-core operands. Either layout is kept as it comes, so that copies are asynchronous and
// only the operand loads differ. Neither copies nor loads have bank conflicts.
//
//   copy(stage, table, slots, operand, from, channels, fresh)
//       Starts to copy the chunk at `from`, of which `channels` exist, with zeros for the rest.
//       Slots outside the image are zeroed only if the stage is `fresh`, and stay so after.
//   by_pixel(to, octet)
//       For sums over channels: to[m] is word lane % 4 of the mth 16 bytes of pixel lane / 4.
//   by_channel(to, octet, gap, pair)
//       For sums over a quad's pixels: to[n] is the right operand for channel 8 * (2 * pair + n) +
//       lane / 4. It holds pixels 2 * (lane % 4) + {0, 1} of the octet, then of the one `gap` on.
#pragma once

#include "common/vector.cuh"
#include "correlation/tiling.h"

namespace matchops::correlation {

template <class T>
constexpr int kChunk = kChunkBytes / sizeof(T);  // channels

template <class T>
constexpr int kPairWords = sizeof(T) / 2;  // registers that two elements take

template <class T>
using QuadWords = uint32_t[2 * kPairWords<T>];

__device__ __forceinline__ uint32_t word_at(const char* address) {
  return *reinterpret_cast<const uint32_t*>(address);
}

template <bool kTranspose>
__device__ __forceinline__ void load_operand_pair(uint32_t (&to)[2][2], const char* row) {
  uint32_t words[4];
  ptx::load_matrices<kTranspose>(words, row);
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i / 2][i % 2] = words[i];
}

template <class T, Layout kLayout>
struct Stage;

// [octet][channel][8 pixels]
template <class T>
struct Stage<T, Layout::planar> {
  static constexpr int kOctetBytes = octet_bytes(Layout::planar, sizeof(T));

  __device__ static void copy(char* stage, const int* table, int slots, const Operand& operand,
                              const T* from, int channels, bool fresh) {
    dispatch_width<kRun>(operand.runs, [&](auto width) {
      // A thread takes a run of pixels, or one, in several channels.
      constexpr int kWidth = width, kGroups = kWidth == 1 ? 1 : 4, kCount = kChunk<T> / kGroups;
      constexpr int kLanes = 32 / kGroups;
      const int first = threadIdx.x % 32 / kLanes * kCount;
      const int64_t pitch = operand.map.channel;
      for (int slot = (threadIdx.x / 32 * kLanes + threadIdx.x % kLanes) * kWidth; slot < slots;
           slot += blockDim.x) {
        const int offset = table[slot];
        if (offset < 0 && !fresh) continue;
        const int valid = offset < 0 ? 0 : channels - first;
        T* to = reinterpret_cast<T*>(stage + slot / kOctet * kOctetBytes) + first * kOctet +
                slot % kOctet;
        const T* source = from + first * pitch + offset;
        start_copies<T, kWidth, kCount>(
            [&](int c) { return Copy<T>{to + c * kOctet, source + c * pitch, c < valid}; });
      }
    });
  }

  __device__ static void by_pixel(uint32_t (&to)[4], const char* octet) {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 2) {
      ptx::load_matrices<true>(to, octet + lane * 16);
    } else {
#pragma unroll
      for (int m = 0; m < 4; ++m) to[m] = word_at(octet + lane % 4 * 32 + lane / 4 * 4 + m * 128);
    }
  }

  __device__ static void by_channel(QuadWords<T> (&to)[2], const char* octet, int gap, int pair) {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 2) {
      const int row = lane / 8 % 2 * gap * kOctetBytes + (lane / 16 * 8 + lane % 8) * 16;
      load_operand_pair<false>(to, octet + row + pair * 256);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* at = octet + i % 2 * gap * kOctetBytes + lane * 8 + i / 2 * 256;
        const auto words = load<2>(reinterpret_cast<const uint32_t*>(at));
        to[i / 2][i % 2 * 2] = words.value[0];
        to[i / 2][i % 2 * 2 + 1] = words.value[1];
      }
    }
  }
};

// [octet][pixel][channel], with the 16-byte pieces of each two pixels permuted.
template <class T>
struct Stage<T, Layout::channels_last> {
  static constexpr int kOctetBytes = octet_bytes(Layout::channels_last, sizeof(T));

  // The masks 0, 3, 5, 6 differ both in their low two bits and in their high two, as loads of one
  // piece of eight pixels, and of two pieces of every other pixel, need.
  __device__ static int piece_offset(int pixel, int piece) {
    return ((pixel * 4 + piece) ^ (0x6530 >> pixel / 2 * 4 & 7)) * 16;
  }

  __device__ static void copy(char* stage, const int* table, int slots, const Operand&,
                              const T* from, int channels, bool fresh) {
    constexpr int kPiece = 16 / sizeof(T);
    const int piece = threadIdx.x % 4;
    const int bytes = min(max(channels - piece * kPiece, 0), kPiece) * sizeof(T);
    char* to = stage + threadIdx.x / 32 * kOctetBytes + piece_offset(threadIdx.x % 32 / 4, piece);
    from += piece * kPiece;
#pragma unroll 2
    for (int slot = threadIdx.x / 4; slot < slots; slot += blockDim.x / 4, to += blockDim.x * 16) {
      const int offset = table[slot];
      if (offset >= 0 || fresh)
        ptx::copy_async<16>(to, from + max(offset, 0), offset < 0 ? 0 : bytes);
    }
  }

  __device__ static void by_pixel(uint32_t (&to)[4], const char* octet) {
    const int lane = threadIdx.x % 32;
    ptx::load_matrices<false>(to, octet + piece_offset(lane % 8, lane / 8));
  }

  __device__ static void by_channel(QuadWords<T> (&to)[2], const char* octet, int gap, int pair) {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 2) {
      const int row =
          lane / 8 % 2 * gap * kOctetBytes + piece_offset(lane % 8, 2 * pair + lane / 16);
      load_operand_pair<true>(to, octet + row);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int within =
            piece_offset(lane % 4 * 2 + i % 2, i / 4 * 2 + lane / 16) + lane / 4 % 4 * 4;
        to[i / 4][i % 4] = word_at(octet + i / 2 % 2 * gap * kOctetBytes + within);
      }
    }
  }
};

}  // namespace matchops::correlation
