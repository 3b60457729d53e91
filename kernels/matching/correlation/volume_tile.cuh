// A block's part of the volume in shared memory, which keeps the layout that it has in global
// memory: [plane][row][column] with Tiling::volume_pitch, or [row][column][plane].
#pragma once

#include "common/vector.cuh"
#include "matching/correlation/tile.cuh"

namespace matchops::correlation {

// The strides, for a Band, of a tile of W whose rows have `columns` cells.
template <class W>
struct TileStrides {
  YX by_pixel, by_displacement;

  __device__ TileStrides(const Tiling& t, bool channels_last, int columns) {
    const int cell = channels_last ? t.planes * sizeof(W) : sizeof(W);
    const int plane = channels_last ? sizeof(W) : t.volume_pitch * sizeof(W);
    by_pixel = {columns * cell, cell};
    by_displacement = {t.patch_x.value * plane, plane};
  }
};

// A thread's part of a copy between the tile and the volume: vectors of kWidth elements, of which
// number n, for n = first, first + step, ... below `planes`, lies at `staged + n * staged_pitch` in
// the one and `cell + n * pitch` in the other. `cell` is -1 outside the volume.
struct CopyPart {
  int first, step;
  int staged, staged_pitch;
  int cell, pitch;
};

// Calls body(part) for each of this thread's parts.
template <class F, class W, int kWidth, class Body>
__device__ __forceinline__ void for_each_copy_part(const Block& block, const Operand& volume,
                                                   Body&& body) {
  const Tiling& t = block.t;
  // Lanes take the runs of cells in one plane, or one run's planes, which are all adjacent.
  constexpr unsigned kRuns = kQuad / kWidth, kLanes = kWidth == 1 ? 16 : 8;
  const auto cell_of = [&](unsigned pixel) {
    int row = pixel / F::kWidth;
    const int column = t.tile.columns.peel(row) * F::kWidth + pixel % F::kWidth;
    return block.cell_offset({row, column}, volume);
  };
  if (volume.channels_last) {
    constexpr int kBytes = kWidth * sizeof(W);
    int part = threadIdx.x / 32;
    const int quad = t.tile_quads.peel(part);
#pragma unroll 1
    for (unsigned run = threadIdx.x % 32 / kLanes; run < kRuns; run += 32 / kLanes) {
      const int pixel = quad * kQuad + run * kWidth;
      body(CopyPart{int(part * kLanes + threadIdx.x % kLanes), int(t.parts * kLanes),
                    pixel * t.planes * int(sizeof(W)), kBytes, cell_of(pixel), kBytes});
    }
  } else {
    int plane = threadIdx.x / kRuns;
    const int pixel = t.tile_quads.peel(plane) * kQuad + threadIdx.x % kRuns * kWidth;
    body(CopyPart{plane, int(32 / kRuns * t.parts), pixel * int(sizeof(W)),
                  t.volume_pitch * int(sizeof(W)), cell_of(pixel), volume.channel});
  }
}

}  // namespace matchops::correlation
