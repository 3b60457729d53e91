// The weights of a gather as tensor-core operands: the band of each quad's matrix, and zero off it.
//
// A planar volume scatters a quad's band over as many planes as it has elements, so its rows go
// through shared memory first. In a channels-last volume the band lies close together, and lanes
// read it from global memory.
#pragma once

#include "correlation/stage.cuh"
#include "correlation/tile.cuh"

namespace matchops::correlation {

// [quad][octet of the window's quad][pixels 0 to 7 or 8 to 15 of the warp's][two adjacent weights]
template <class T>
using Weights = uint32_t[kWarpQuads][2][2][kPairWords<T>];

// Reads a volume of W for features of T.
template <class T, class W>
struct WeightReader {
  const Block& block;
  const Map& volume;
  Origin origin;
  bool mirrored;
  bool runs;  // whether a planar volume has them
  W* staged;  // [displacement][row of the tile][column]

  __device__ bool direct() const {
    return volume.channels_last() && block.t.y.stride.value == 1 && block.t.x.stride.value == 1;
  }

  // Starts the copies that `read` needs.
  __device__ __forceinline__ void prefetch() const {
    if (!direct()) dispatch_width<kRun>(runs, [&](auto width) { copy_rows<width>(); });
  }

  __device__ __forceinline__ void read(Weights<T>& weights, const Warp& warp) const {
    const Tiling& t = block.t;
    if (direct()) {
      const W* sample = volume.at<W>(block.sample, mirrored ? t.planes - 1 : 0, 0, 0);
      const int sign = mirrored ? -1 : 1;
      fill(weights, warp, [&](Point pixel, Point d, bool in_patch) {
        const Point p = block.pixel(cell_steps(pixel, d));
        const int y = p.y - t.y.start, x = p.x - t.x.start;
        const int index =
            y * int(volume.y) + x * int(volume.x) + sign * (d.y * t.x.patch.value + d.x);
        return in_patch && inside(y, t.y.cells) && inside(x, t.x.cells) ? sample[index] : W{};
      });
    } else {
      const int columns = staged_columns(), skip = padded() ? kRun - 1 : 0;
      fill(weights, warp, [&](Point pixel, Point d, bool in_patch) {
        const int index = (d.y * t.x.patch.value + d.x) * t.volume_pitch + pixel.y * columns +
                          pixel.x + ((d.x + origin.x + origin.slack) & skip);
        return in_patch ? staged[index] : W{};
      });
    }
  }

 private:
  // Mirrored rows start anywhere, so the aligned runs that cover one are a run longer.
  __device__ bool padded() const { return mirrored && runs; }
  __device__ int staged_columns() const { return block.t.x.tile + (padded() ? kRun : 0); }

  // The pixel whose cell holds the weight for a pixel of the tile and a displacement.
  __device__ Point cell_steps(Point pixel, Point d) const {
    if (!mirrored) return pixel;
    return {pixel.y + d.y + origin.y, pixel.x + d.x + origin.x + origin.slack};
  }

  // A thread takes a run of cells, or one, in every so many planes.
  template <int kWidth>
  __device__ __forceinline__ void copy_rows() const {
    constexpr int kBatch = sizeof(W) * kWidth < 4 ? 14 : 2;
    const Tiling& t = block.t;
    const unsigned row_runs = staged_columns() / kWidth, plane_runs = row_runs * t.y.tile;
    const int step = blockDim.x / plane_runs, first = threadIdx.x / plane_runs;
    const unsigned run = threadIdx.x - first * plane_runs;
    if (first >= step) return;
    const Point pixel{int(run / row_runs), int(run % row_runs * kWidth)};
    const W* sample = volume.at<W>(block.sample, mirrored ? t.planes - 1 : 0, 0, 0);
    const int64_t pitch = mirrored ? -volume.channel : volume.channel;
    const int own_cell = block.cell_offset(block.pixel(pixel), volume);
    const auto copy_planes = [&](auto cell_of) {
#pragma unroll 1
      for (int begin = first; begin < t.planes; begin += kBatch * step) {
        start_copies<W, kWidth, kBatch>([&](int n) {
          const int plane = begin + n * step, cell = cell_of(plane);
          return Copy<W>{staged + plane * t.volume_pitch + run * kWidth,
                         sample + plane * pitch + cell, cell >= 0, plane < t.planes};
        });
      }
    };
    if (!mirrored) return copy_planes([&](int) { return own_cell; });
    copy_planes([&](int plane) {
      const int column = t.x.patch.peel(plane);
      const Point steps = cell_steps(pixel, {plane, column});
      return block.cell_offset(block.pixel({steps.y, steps.x & -kWidth}), volume);
    });
  }

  template <class Weight>
  __device__ __forceinline__ void fill(Weights<T>& weights, const Warp& warp,
                                       Weight&& weight) const {
    const Band band(warp, origin);
#pragma unroll
    for (int n = 0; n < kWarpQuads; ++n) {
      const bool live = warp.live >> n & 1;
      W values[2][4];
      band.for_each(n, [&](int half, int k, Point pixel, Point d, bool in_patch) {
        values[half][k] = weight(pixel, d, live && in_patch);
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const W low = values[i / 2][i % 2 * 2], high = values[i / 2][i % 2 * 2 + 1];
        auto& words = weights[n][i / 2][i % 2];
        if constexpr (sizeof(T) == 4) {
          words[0] = bit_cast<uint32_t>(low);
          words[1] = bit_cast<uint32_t>(high);
        } else if constexpr (sizeof(W) == 4) {
          words[0] = ptx::pack<T>(low, high);
        } else {
          words[0] = low.bits | uint32_t{high.bits} << 16;
        }
      }
    }
  }
};

}  // namespace matchops::correlation
