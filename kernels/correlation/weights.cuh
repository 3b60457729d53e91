// The weights of a gather as tensor-core operands: the band of each quad's matrix, and zero off it.
//
// They go through shared memory, since a planar volume scatters a quad's band over as many planes
// as it has elements. A mirrored gather takes each plane from its own place, and in a channels-last
// volume those places do not make rows; but there a band lies close together, so lanes read it
// straight from global memory.
#pragma once

#include "correlation/volume_tile.cuh"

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
    dispatch_width<kRun>(has_runs(), [&](auto width) {
      mirrored ? copy_mirrored<width>() : copy_own<width>();
    });
  }

  __device__ __forceinline__ void read(StripWeights<T> (&weights)[kWarpStrips],
                                       const Warp<F>& warp) const {
    direct() ? read_direct(weights, warp) : read_staged(weights, warp);
  }

 private:
  template <int kWidth>
  static constexpr int kBatch = sizeof(W) * kWidth < 4 ? 14 : 2;  // copies that start together

  __device__ bool strided() const { return block.t.y.stride.value * block.t.x.stride.value > 1; }
  __device__ bool direct() const {
    return volume.channels_last && !strided() && (mirrored || !volume.runs);
  }
  __device__ bool has_runs() const { return volume.runs && !(mirrored && volume.channels_last); }

  // Mirrored rows start anywhere, so the aligned runs that cover one are a run longer.
  __device__ bool padded() const { return mirrored && has_runs(); }
  __device__ int columns() const { return block.t.tile.width + (padded() ? kRun : 0); }

  // Of the first displacement.
  __device__ Point first_shift() const { return {origin.y, origin.x + origin.slack}; }

  template <int kWidth>
  __device__ __forceinline__ void copy_own() const {
    const int planes = block.t.planes;
    for_each_share<F, W, kWidth>(block, volume, [&](const Share& share) {
      const char* cell = volume.at(block.sample) + share.cell;
#pragma unroll 1
      for (int first = share.first; first < planes; first += kBatch<kWidth> * share.step) {
        start_copies<sizeof(W) * kWidth, kBatch<kWidth>>([&](int i) {
          const int n = first + i * share.step;
          return Copy{staged + share.staged + n * share.staged_pitch,
                      cell + int64_t{n} * share.pitch, share.cell >= 0, n < planes};
        });
      }
    });
  }

  // Into a planar tile, with the planes reversed. A thread takes one run, in every so many planes.
  template <int kWidth>
  __device__ __forceinline__ void copy_mirrored() const {
    const Tiling& t = block.t;
    const unsigned row_runs = columns() / kWidth, plane_runs = row_runs * t.tile.height;
    const int step = blockDim.x / plane_runs, start = threadIdx.x / plane_runs;
    const unsigned run = threadIdx.x - start * plane_runs;
    if (start >= step) return;
    const Point base = first_shift() + Point{int(run / row_runs), int(run % row_runs * kWidth)};
    const char* last_plane = volume.at(block.sample, t.planes - 1);
    const auto copy_planes = [&](auto batch, auto&& locate) {
#pragma unroll 1
      for (int first = start; first < t.planes; first += batch * step) {
        start_copies<sizeof(W) * kWidth, batch>([&](int i) {
          const int plane = first + i * step;
          Point d{plane, 0};
          d.x = t.x.patch.peel(d.y);
          int cell;
          const bool valid = locate(Point{base.y + d.y, (base.x + d.x) & -kWidth}, cell);
          return Copy{staged + run * kWidth * sizeof(W) + plane * t.volume_pitch,
                      last_plane + (int64_t{plane} * -volume.channel + cell), valid,
                      plane < t.planes};
        });
      }
    };
    if (kWidth == 1 && strided()) {
      copy_planes(std::integral_constant<int, 4>{}, [&](Point steps, int& cell) {
        return (cell = block.cell_offset(steps, volume)) >= 0;
      });
    } else {
      const Point corner = block.corner - Point{t.y.start, t.x.start};
      copy_planes(std::integral_constant<int, kBatch<kWidth>>{}, [&](Point steps, int& cell) {
        const Point at = corner + Point{steps.y * t.y.step, steps.x * t.x.step};
        cell = at.dot({volume.y, volume.x});
        return inside(at.y, t.y.cells) & inside(at.x, t.x.cells);
      });
    }
  }

  __device__ __forceinline__ void read_staged(StripWeights<T> (&weights)[kWarpStrips],
                                              const Warp<F>& warp) const {
    const TileStrides<W> strides(block.t, volume.channels_last && !mirrored, columns());
    Band<F> band(warp, origin.slack, strides.by_pixel, strides.by_displacement);
    const int skip = padded() ? kRun - 1 : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      band.offset[i / 4][i % 4] += ((band.shift[0][i % 2].x + first_shift().x) & skip) * sizeof(W);
    }
    fill(weights, band, [&](int, int offset, Point, bool in_patch) {
      return ptx::load_shared_if<W>(in_patch, staged + offset);
    });
  }

  __device__ __forceinline__ void read_direct(StripWeights<T> (&weights)[kWarpStrips],
                                              const Warp<F>& warp) const {
    // The cell moves with the pixel and, if mirrored, with the displacement.
    const Tiling& t = block.t;
    const Point moves{mirrored ? t.y.step : 0, mirrored ? t.x.step : 0};
    const Point corner = block.pixel(mirrored ? first_shift() : Point{0, 0}) - Point{t.y.start, t.x.start};
    const int plane = mirrored ? -int(sizeof(W)) : int(sizeof(W));
    Band<F> band(warp, origin.slack, {t.y.step * volume.y, t.x.step * volume.x},
                 {moves.y * volume.y + t.x.patch.value * plane, moves.x * volume.x + plane});
    const int start = corner.dot({volume.y, volume.x}) + (mirrored ? (1 - t.planes) * plane : 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) band.offset[i / 4][i % 4] += start;
    const char* sample = volume.at(block.sample);
    fill(weights, band, [&](int k, int offset, Point d, bool in_patch) {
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
    uint32_t bits[kWarpStrips][kStrip][2][4];
#pragma unroll
    for (int n = 0; n < kWarpStrips; ++n) {
      if (!band.warp.has_strip(n)) break;
      band.for_each(n, [&](int quad, int half, int k, int offset, Point d, bool in_patch) {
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
        weights[n][quad][0][2 * half + row] = ptx::pack<T>(bit_cast<float>(low), bit_cast<float>(high));
      } else {
        weights[n][quad][0][2 * half + row] = low + (high << 16);
      }
    }
  }
};

}  // namespace matchops::correlation
