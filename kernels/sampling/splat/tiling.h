// How forward.cu cuts a sample into tiles of cells, one for each block.
#pragma once

#include "sampling/splat/params.h"

namespace matchops::splat {

constexpr int kShift = 8, kTileCells = 1 << kShift;
constexpr int kBinsEach = 2, kMaxBins = kBinsEach * kTileCells;  // of a thread, and of a tile

// Each array has an entry for each axis.
struct Tiling {
  int shift[3];      // a tile has 2^shift cells
  Divisor bins[3];   // and a bin more, which along the last axis is rounded up to pairs
  Divisor tiles[3];  // of a sample
  int bin_count;     // of a tile
};

// The shape with the fewest bins and rows of bins in all.
Tiling choose_tiling(const Problem& problem);

}  // namespace matchops::splat
