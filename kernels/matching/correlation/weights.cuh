// The weights of a gather as tensor-core operands: the band of each quad's matrix, and zero off it.
//
// They go through shared memory, since a planar volume scatters a quad's band over as many planes
// as it has elements. A mirrored gather takes each plane from its own place, and in a channels-last
// volume those places do not make rows; but there a band lies close together, so lanes read it
// straight from global memory.
#pragma once

#include "matching/correlation/volume_tile.cuh"

namespace matchops::correlation {

// The left operands of a strip: [quad][16 pixels of half types, or 8 floats][register].
template <class T>
using StripWeights = uint32_t[kStrip][sizeof(T) / 2][4];

// Reads a volume of W.
template <class F, class W>
struct WeightReader {
  using T = typename F::T;

  const Block& block;
  const Operand& volume;
  Origin origin;
  bool mirrored;
  char* staged;

  // Starts the copies that `read` needs.
  __device__ __forceinline__ void prefetch() const {
    if (direct()) return;
    dispatch_width<kRun>(
        has_runs(), [&](auto width) { mirrored ? copy_mirrored<width>() : copy_own<width>(); });
  }

  // Afterwards `staged` is free. The whole block must call this.
  __device__ __forceinline__ void read(StripWeights<T> (&weights)[kWarpStrips],
                                       const Warp<F>& warp) const {
    if (direct()) return read_direct(weights, warp);
    ptx::wait_copies(0);
    __syncthreads();
    F::specialise(volume.channels_last && !mirrored,
                  [&](auto channels_last) { read_staged(weights, warp, channels_last); });
    __syncthreads();
  }

 private:
  __device__ bool strided() const {
    return !F::kPatch && block.t.y.stride.value * block.t.x.stride.value > 1;
  }
  __device__ bool direct() const {
    return volume.channels_last && !strided() && (mirrored || !volume.runs);
  }
  __device__ bool has_runs() const {
    return volume.runs && !(mirrored && (volume.channels_last || strided()));
  }

  // Mirrored rows start anywhere, so the aligned runs that cover one are a run longer.
  __device__ bool padded() const { return mirrored && has_runs(); }
  __device__ int columns() const { return block.t.tile.width + (padded() ? kRun : 0); }

  // Of the first displacement.
  __device__ YX first_shift() const { return {origin.y, origin.x + origin.slack}; }

  template <int kWidth>
  __device__ __forceinline__ void copy_own() const {
    constexpr int kBytes = sizeof(W) * kWidth;
    // Two-byte copies wait for their loads, so they go in long batches. A preset's batch is all of
    // a thread's planes, or half of them.
    constexpr int kBatch = kBytes < 4 ? (F::kPatch > 9 ? 56 : 21) : F::kPatch ? 14 : 4;
    const int planes = block.t.planes;
    for_each_copy_part<F, W, kWidth>(block, volume, [&](const CopyPart& part) {
      const char* from = volume.at(block.sample) + part.cell + int64_t{part.first} * part.pitch;
      const int64_t step = int64_t{part.step} * part.pitch;
      char* to = staged + part.staged + part.first * part.staged_pitch;
#pragma unroll 1
      for (int base = 0; base < planes; base += kBatch * part.step, from += kBatch * step) {
        const int left = planes - base - part.first;
        start_copies<kBytes, kBatch>([&](int i) {
          return Copy{to + (base + i * part.step) * part.staged_pitch, from + i * step,
                      part.cell >= 0, i * part.step < planes && i * part.step < left};
        });
      }
    });
  }

  // Into a planar tile, with the planes reversed. An item is one run of cells, or one cell, in a
  // segment of a row of the patch.
  template <int kWidth>
  __device__ __forceinline__ void copy_mirrored() const {
    constexpr int kBytes = sizeof(W) * kWidth, kSegment = F::kPatch ? F::kPatch : 9;
    const Tiling& t = block.t;
    const unsigned row_runs = t.tile.width / kWidth + (kWidth > 1),
                   plane_runs = row_runs * t.tile.height;
    const unsigned segments = ceil_div(t.patch_x.value, kSegment);
    const int items = plane_runs * segments * t.patch_y;
    const auto copy_items = [&](auto together, auto&& cell_of) {
#pragma unroll 1
      for (int first = threadIdx.x; first < items; first += together * t.threads()) {
        start_copies<kBytes, together * kSegment>([&](int n) {
          const unsigned item = first + n / kSegment * t.threads(), run = item % plane_runs;
          const YX d{int(item / plane_runs / segments),
                     int(item / plane_runs % segments * kSegment)};
          const int plane = d.y * t.patch_x.value + d.x, j = n % kSegment;
          const int y = first_shift().y + d.y + run / row_runs;
          const int x = ((first_shift().x + d.x + j) & -kWidth) + run % row_runs * kWidth;
          const YX cell{cell_of(t.y, block.corner.y + y * t.y.step),
                        cell_of(t.x, block.corner.x + x * (kWidth > 1 ? 1 : t.x.step))};
          const unsigned offset = cell.dot({volume.y, kWidth > 1 ? int(sizeof(W)) : volume.x});
          const char* first_plane = volume.at(block.sample, t.planes - 1 - plane);
          return Copy{staged + (run * kWidth + (plane + j) * t.volume_pitch) * sizeof(W),
                      first_plane + offset + int64_t{-j} * volume.channel,
                      bool(inside(cell.y, t.y.cells) & inside(cell.x, t.x.cells)),
                      bool((int(item) < items) & (d.x + j < t.patch_x.value))};
        });
      }
    };
    if (kWidth == 1 && strided()) {
      copy_items(std::integral_constant<int, 1>{},
                 [](const Lattice& axis, int pixel) { return axis.cell(pixel); });
    } else {
      constexpr int kTogether = kBytes == 2 ? 3 : 1;  // two-byte copies wait for their loads
      copy_items(std::integral_constant<int, kTogether>{},
                 [](const Lattice& axis, int pixel) { return pixel - axis.start; });
    }
  }

  __device__ __forceinline__ void read_staged(StripWeights<T> (&weights)[kWarpStrips],
                                              const Warp<F>& warp, bool channels_last) const {
    const TileStrides<W> strides(block.t, channels_last, columns());
    Band<F> band(warp, origin.slack, strides.by_pixel, strides.by_displacement);
    const int skip = padded() ? kRun - 1 : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      band.offset[i / 4][i % 4] += ((band.shift[0][i % 2].x + first_shift().x) & skip) * sizeof(W);
    }
    fill(weights, band, [&](int, int offset, YX, bool in_patch) {
      return ptx::load_shared_if<W>(in_patch, staged + offset);
    });
  }

  __device__ __forceinline__ void read_direct(StripWeights<T> (&weights)[kWarpStrips],
                                              const Warp<F>& warp) const {
    // The cell moves with the pixel and, if mirrored, with the displacement.
    const Tiling& t = block.t;
    const YX moves{mirrored ? t.y.step : 0, mirrored ? t.x.step : 0};
    const YX corner = block.pixel(mirrored ? first_shift() : YX{0, 0}) - YX{t.y.start, t.x.start};
    const int plane = mirrored ? -int(sizeof(W)) : int(sizeof(W));
    Band<F> band(warp, origin.slack, {t.y.step * volume.y, t.x.step * volume.x},
                 {moves.y * volume.y + t.patch_x.value * plane, moves.x * volume.x + plane});
    const int start = corner.dot({volume.y, volume.x}) + (mirrored ? (1 - t.planes) * plane : 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) band.offset[i / 4][i % 4] += start;
    const char* sample = volume.at(block.sample);
    fill(weights, band, [&](int k, int offset, YX d, bool in_patch) {
      const int y = corner.y + band.own[k / 2].y * t.y.step + d.y * moves.y;
      const int x = corner.x + band.own[k / 2].x * t.x.step + d.x * moves.x;
      return ptx::load_if<W>(in_patch & inside(y, t.y.cells) & inside(x, t.x.cells),
                             sample + unsigned(offset));
    });
  }

  // `load(k, offset, displacement, in_patch)` gives the bits of a weight.
  template <class Load>
  __device__ __forceinline__ void fill(StripWeights<T> (&weights)[kWarpStrips], const Band<F>& band,
                                       Load&& load) const {
    uint32_t bits[kWarpStrips][kStrip][2][4] = {};
#pragma unroll
    for (int n = 0; n < kWarpStrips; ++n) {
      if (!band.warp.has_strip(n)) break;
      band.for_each(n, [&](int quad, int half, int k, int offset, YX d, bool in_patch) {
        bits[n][quad][half][k] = load(k, offset, d, in_patch);
      });
    }
#pragma unroll
    for (int i = 0; i < kWarpStrips * kStrip * 4; ++i) {
      const int n = i / 4 / kStrip, quad = i / 4 % kStrip, half = i / 2 % 2, row = i % 2;
      const uint32_t low = bits[n][quad][half][2 * row], high = bits[n][quad][half][2 * row + 1];
      if constexpr (sizeof(T) == 4) {
        weights[n][quad][half][row] = low;
        weights[n][quad][half][row + 2] = high;
      } else if constexpr (sizeof(W) == 4) {
        weights[n][quad][0][2 * half + row] =
            ptx::pack<T>(bit_cast<float>(low), bit_cast<float>(high));
      } else {
        weights[n][quad][0][2 * half + row] = low + (high << 16);
      }
    }
  }
};

}  // namespace matchops::correlation
