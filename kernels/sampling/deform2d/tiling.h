// How the windowed kernels cut up a problem.
//
// A block owns a tile of output pixels of one group. It copies into shared memory the `window` of
// the value that their points reach with offsets of a few pixels, and the points themselves. A
// thread takes up to 64 bytes of one pixel's channels, so two share a group of 128 bytes.
//
//   +-------------------------+
//   | window                  |      A point inside the window is near, and is read from shared
//   |    +---------------+    |      memory. Any other point that touches the image is far, and
//   |    | tile: rows of |    |      is read from global memory afterwards.
//   |    | 8-pixel runs  |    |
//   |    +---------------+    |      The border is the reach of the kernel's grid plus `margin`.
//   +-------------------------+
//
// If the points are scattered and an image is small, a window holds all of it (whole_image.cuh).
//
// Float32 is bound by the bandwidth of shared memory. The half types are bound by instruction
// issue, even with their corners interpolated in pairs (Blend in shared/corners.cuh). Feeding
// gathered rows to the tensor cores instead is no faster, because seven eighths of each product are
// wasted.
#pragma once

#include <optional>

#include "common/device.h"
#include "sampling/deform2d/params.h"

namespace matchops::deform2d {

constexpr int kRun = 8;           // pixels: a tile's rows are made of these
constexpr int kMaxPoints = 32;    // a bit for each in a register
constexpr int kThreadBytes = 64;  // of channels
constexpr int kMaxThreads = 256;
constexpr int kResident = 3;           // blocks of that size that a multiprocessor's registers hold
constexpr int kMaxWholeThreads = 512;  // with a whole image
constexpr int kZeroBytes = 128;        // after a whole image, for the corners outside it

struct Window {
  int before;  // pixels from its first cell to the tile's first anchor, away from the borders
  int cells;   // an even number
};

struct Tiling {
  int cell_bytes;  // a group's channels, padded to 32, 64 or 128
  int margin;      // the offsets, in pixels, that the window allows for
  int middle;      // a pixel of the tile
  int rows;
  Divisor runs;   // in a row
  Divisor parts;  // of a group: forward cuts one of over 128 bytes into several
  Divisor tiles_x, tiles_y;
  // Blocks go through the parts, the groups of a bunch, the tiles of a sample and then its bunches.
  Divisor bunch, bunches;
  Window y, x;
  Divisor pairs_x;  // x.cells / 2
  int window_bytes;
  int points;        // where the points begin in shared memory, in bytes
  int pixel_floats;  // from one pixel's points to the next
  int threads;
  int shared_memory;     // with ordinary windows it ends in two ints for finish_loading
  int64_t tiles;         // of all parts, groups and samples
  int64_t blocks;        // one for each tile, or with whole images for each multiprocessor
  float scattered_from;  // the distance from which whole images are faster, for is_scattered
  struct {
    float y, x;
  } taps[kMaxPoints];  // times the exact scale
};

struct Tilings {
  Tiling windows;
  // Nothing, if an image does not fit shared memory or it would gain too little.
  std::optional<Tiling> whole;
};

// Nothing, if the windowed kernels cannot run the problem or would gain nothing.
std::optional<Tilings> choose_tilings(const cuda::DeviceInfo& device, const ForwardParams& params);
std::optional<Tilings> choose_tilings(const cuda::DeviceInfo& device, const BackwardParams& params);

}  // namespace matchops::deform2d
