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
constexpr int kResident = 3;  // blocks of that size that a multiprocessor's registers hold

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
  Divisor groups, tiles_x, tiles_y;
  Window y, x;
  Divisor pairs_x;  // x.cells / 2
  int window_bytes;
  int points;        // where the points begin in shared memory, in bytes
  int pixel_floats;  // from one pixel's points to the next
  int threads;
  int shared_memory;  // ends with two ints for window.cuh
  int64_t blocks;
  struct {
    float y, x;
  } taps[kMaxPoints];  // times the exact scale
};

// Nothing, if the windowed kernels cannot run the problem or would gain nothing.
std::optional<Tiling> choose_tiling(const cuda::DeviceInfo& device, const ForwardParams& params);
std::optional<Tiling> choose_tiling(const cuda::DeviceInfo& device, const BackwardParams& params);

}  // namespace matchops::deform2d
