// One chunk of a region's channels in shared memory: how it gets there, and how it is read as
// tensor-core operands. Either layout is kept as it comes, so that copies are asynchronous and
// only the operand loads differ. Neither copies nor loads have bank conflicts.
//
//   fill_table(table, block, region, map, origin)
//       Notes where each pixel is in global memory, or that it is outside. This is all that the
//       copies know of borders, lattices and strides.
//   copy(stage, table, region, map, from, channels, warp, warps)
//       Starts to copy the chunk at `from`, of which `channels` exist, with zeros for the rest.
//   left(to, base, quad, step), right(to, octet)
//       For sums over channels: a quad's left operand for one half of the chunk, and an octet's
//       right operands for both halves.
//   across(to, base, quad, pair)
//       For sums over a quad's pixels: to[n] is the right operand for channel 8 * (2 * pair + n) +
//       lane / 4. It holds pixels 2 * (lane % 4) + {0, 1} of the first octet, then of the second.
//
// Operand loads take a `quad` offset from `base`, or an `octet`, to which the lane has added
// left_lane(), right_lane() or across_lane(), so that a kernel can do that once.
#pragma once

#include "common/vector.cuh"
#include "matching/correlation/tile.cuh"

namespace matchops::correlation {

// Four elements in registers.
template <class T>
using Quartet = uint32_t[sizeof(T)];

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

template <class F>
__device__ __forceinline__ int source_offset(const Block& block, const QuadGrid& region,
                                             const Operand& map, Origin origin, int slot) {
  const YX at = F::position(region, slot);
  const int offset = block.pixel_offset(at + YX{origin.y, origin.x}, map);
  return (at.y < region.height) & (at.x < region.width) ? offset : -1;
}

template <class F, Layout kLayout = F::kLayout>
struct Stage;

// [quad][octet][channel][8 pixels]
template <class F>
struct Stage<F, Layout::planar> {
  using T = typename F::T;
  static constexpr int kRowBytes = kOctet * sizeof(T);

  // Where a run of pixels, or a single one, is in global memory.
  struct alignas(8) PixelSource {
    int from, to;
  };

  __device__ static void fill_table(PixelSource* table, const Block& block, const QuadGrid& region,
                                    const Operand& map, Origin origin) {
    const int shift = map.runs ? 2 : 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < region.quads * kQuad >> shift; i += block.t.threads()) {
      const unsigned slot = F::slot_along_rows(region, i << shift);
      const int to = slot / kQuad * F::kQuadBytes + slot / kOctet % 2 * F::kOctetBytes +
                     slot % kOctet * sizeof(T);
      table[i] = {source_offset<F>(block, region, map, origin, slot), to};
    }
  }

  __device__ static void copy(char* stage, const PixelSource* table, const QuadGrid& region,
                              const Operand& map, const char* from, int channels, int warp,
                              int warps) {
    dispatch_width<kRun>(map.runs, [&](auto width) {
      // A warp takes 32 entries in one group of channels.
      constexpr int kGroups = width == 1 ? 1 : 4, kCount = F::kChunk / kGroups;
      const int entries = region.quads * (kQuad / width);
      const auto copy_item = [&](unsigned item) {
        const int index = item / kGroups * 32 + threadIdx.x % 32, first = item % kGroups * kCount;
        if (index >= entries) return;
        const PixelSource entry = table[index];
        const int valid = entry.from < 0 ? 0 : channels - first;
        char* to = stage + entry.to + first * kRowBytes;
        const unsigned pitch = ptx::opaque(map.channel);
        const char* source = from + uint64_t(first) * pitch + unsigned(entry.from);
        start_copies<sizeof(T) * width, kCount>([&](int c) {
          return Copy{to + c * kRowBytes, source + uint64_t(c) * pitch, c < valid};
        });
      };
      for_each_turn<width == 1 ? 1 : F::kUnroll>(warp, warps, ceil_div(entries, 32) * kGroups,
                                                 copy_item);
    });
  }

  __device__ static int left_lane() { return sizeof(T) == 2 ? two_octets() : by_pixel(); }
  __device__ static int right_lane() { return sizeof(T) == 2 ? threadIdx.x % 32 * 16 : by_pixel(); }
  __device__ static int across_lane() {
    return sizeof(T) == 2 ? two_octets() : threadIdx.x % 32 * 8;
  }

  __device__ static void left(uint32_t (&to)[4], const char* base, int quad, int step) {
    if constexpr (sizeof(T) == 2) {
      ptx::load_matrices<true>(to, base + quad + step * 256);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        to[i] = word_at(base + quad + i % 2 * F::kOctetBytes + (2 * step + i / 2) * 128);
      }
    }
  }

  __device__ static void right(uint32_t (&to)[4], const char* octet) {
    if constexpr (sizeof(T) == 2) {
      ptx::load_matrices<true>(to, octet);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i] = word_at(octet + i * 128);
    }
  }

  __device__ static void across(Quartet<T> (&to)[2], const char* base, int quad, int pair) {
    if constexpr (sizeof(T) == 2) {
      load_operand_pair<false>(to, base + quad + pair * 256);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* at = base + quad + i % 2 * F::kOctetBytes + i / 2 * 256;
        const auto words = load<2>(reinterpret_cast<const uint32_t*>(at));
        to[i / 2][i % 2 * 2] = words.value[0];
        to[i / 2][i % 2 * 2 + 1] = words.value[1];
      }
    }
  }

 private:
  // The lane's row among matrices that alternate between the octets, over 16 channels.
  __device__ static int two_octets() {
    return threadIdx.x / 8 % 2 * F::kOctetBytes + (threadIdx.x / 16 % 2 * 8 + threadIdx.x % 8) * 16;
  }

  // The float of pixel lane / 4 in channel lane % 4.
  __device__ static int by_pixel() { return threadIdx.x % 4 * 32 + threadIdx.x / 4 % 8 * 4; }
};

// [quad][pixel][channel], with the 16-byte pieces of each two pixels permuted.
template <class F>
struct Stage<F, Layout::channels_last> {
  using T = typename F::T;
  using PixelSource = int;  // a quad's are ordered by pixel of an octet, then by octet

  __device__ static void fill_table(PixelSource* table, const Block& block, const QuadGrid& region,
                                    const Operand& map, Origin origin) {
    for_each_turn<F::kUnroll>(
        threadIdx.x, block.t.threads(), region.quads * kQuad, [&](unsigned slot) {
          table[slot / kQuad * kQuad + slot % kOctet * 2 + slot / kOctet % 2] =
              source_offset<F>(block, region, map, origin, slot);
        });
  }

  __device__ static void copy(char* stage, const PixelSource* table, const QuadGrid& region,
                              const Operand&, const char* from, int channels, int warp, int warps) {
    const unsigned pixel = threadIdx.x / 4 % kOctet, piece = threadIdx.x % 4;
    // Offsets below `least` give zeros, as all do if this piece is past the last channel.
    const int least = piece * int(16 / sizeof(T)) < channels ? 0 : INT_MAX;
    stage += warp * F::kQuadBytes + piece_offset(pixel, piece);
    table += warp * kQuad + pixel * 2;
    from += piece * 16;
    constexpr int kBatch = F::kPatch ? 4 : 2;  // quads whose entries are read together
#pragma unroll F::kUnroll
    for (int base = 0; base < region.quads; base += kBatch * warps) {
      const auto wanted = [&](int n) {
        const int quad = base + n * warps;
        return quad + warps <= region.quads || (quad < region.quads && quad + warp < region.quads);
      };
      Vector<int, 2> offsets[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (wanted(n)) offsets[n] = load<2>(table + (base + n * warps) * kQuad);
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (!wanted(n)) break;
        start_copies<16, 2, true>([&](int octet) {
          const int offset = offsets[n].value[octet];
          return Copy{stage + (base + n * warps) * F::kQuadBytes + octet * F::kOctetBytes,
                      from + unsigned(offset), offset >= least};
        });
      }
    }
  }

  __device__ static int left_lane() { return two_octets(); }
  __device__ static int right_lane() { return piece_offset(threadIdx.x % 8, threadIdx.x / 8 % 4); }
  __device__ static int across_lane() {
    if (sizeof(T) == 2) return two_octets();
    return piece_offset(threadIdx.x % 4 * 2, threadIdx.x / 16 % 2) + threadIdx.x / 4 % 4 * 4;
  }

  __device__ static void left(uint32_t (&to)[4], const char* base, int quad, int step) {
    ptx::load_matrices<false>(to, base + (quad ^ step * 32));
  }

  __device__ static void right(uint32_t (&to)[4], const char* octet) {
    ptx::load_matrices<false>(to, octet);
  }

  __device__ static void across(Quartet<T> (&to)[2], const char* base, int quad, int pair) {
    if constexpr (sizeof(T) == 2) {
      load_operand_pair<true>(to, base + (quad ^ pair * 32));
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        to[i / 4][i % 4] =
            word_at(base + (quad ^ (i % 2 * 64 + i / 4 * 32)) + i / 2 % 2 * F::kOctetBytes);
      }
    }
  }

 private:
  // The masks 0, 3, 5, 6 differ both in their low two bits and in their high two, as loads of one
  // piece of eight pixels, and of two pieces of every other pixel, need.
  __device__ static unsigned mask(unsigned pair) { return 0x6530u >> pair * 4 & 7; }

  __device__ static int piece_offset(unsigned pixel, unsigned piece) {
    return ((pixel * 4 + piece) ^ mask(pixel / 2)) * 16;
  }

  // The lane's row among matrices that alternate between the octets, over half a chunk.
  __device__ static int two_octets() {
    return threadIdx.x / 8 % 2 * F::kOctetBytes +
           piece_offset(threadIdx.x % 8, threadIdx.x / 16 % 2);
  }
};

}  // namespace matchops::correlation
