// How the tensor-core kernels divide a map: a warp has a tile of 4 x 4 pixels, and a block a strip
// of tiles that follow each other in a row. Their windows overlap, which L1 serves.
//
// A slot is a pixel of a strip, numbered along its rows, so that lanes along the slots read and
// write a planar tensor in long runs.
//
//     warp 0        warp 1
//   +-------------+-------------+      A strip of two tiles, with the number of each slot.
//   |  0  1  2  3 |  4  5  6  7 |
//   |  8  9 10 11 | 12 13 14 15 |
//   | 16 17 18 19 | 20 21 22 23 |
//   | 24 25 26 27 | 28 29 30 31 |
//   +-------------+-------------+
//
// All three kernels that use this division are bound by the bandwidth of L1.
#pragma once

#include "common/launch.cuh"
#include "matching/lookup/params.h"

namespace matchops::lookup {

constexpr int kTile = 4, kTilePixels = kTile * kTile;

struct Pixel {
  int sample, y, x;
  bool valid;  // if not, the other fields duplicate a valid pixel
};

struct Strips {
  int height, width;
  Divisor across, down;  // tiles
  int tiles;             // of all samples
  int shift;             // a strip has 2^shift of them

  Strips() = default;

  Strips(int64_t samples, int height, int width, int shift)
      : height(height),
        width(width),
        across(ceil_div(width, kTile)),
        down(ceil_div(height, kTile)),
        tiles(int(samples * across.value * down.value)),
        shift(shift) {}

  MATCHOPS_INLINE int count() const { return ceil_div(tiles, 1 << shift); }
  MATCHOPS_INLINE int slots() const { return kTilePixels << shift; }

  // The slot of a tile's pixel. Pixels are numbered along the tile's rows.
  MATCHOPS_INLINE int slot(int tile, int pixel) const {
    return ((pixel / kTile << shift) + tile) * kTile + pixel % kTile;
  }

  __device__ __forceinline__ Pixel pixel(int strip, int slot) const {
    const int tile = (strip << shift) + (slot / kTile & ((1 << shift) - 1));
    int sample = min(tile, tiles - 1);
    const int x = across.peel(sample) * kTile + slot % kTile;
    const int y = down.peel(sample) * kTile + (slot / kTile >> shift);
    return {sample, min(y, height - 1), min(x, width - 1), tile < tiles && y < height && x < width};
  }
};

}  // namespace matchops::lookup
