// How the banded kernels cut up a problem.
//
// Pixels that lie a whole number of patch steps apart form a lattice, and only pixels of one
// lattice ever meet, so a block works on one lattice, where the patch is dense. It counts in quads
// of 16 pixels, the height of a tensor-core product: 4x4, or 1x16 for flat patches. The block owns
// a `tile` of quads. All that one of them sees lies in a `window` of quads, and all the windows
// together are the `halo`. A quad against a quad of its window is a 16x16 matrix, of which a band
// belongs to the volume: 56% of a 9x9 patch's window, and 77% of a 21x21 patch's.
//
// A window is made of `strips` of three quads side by side. A warp takes one quad of the tile and
// up to three strips of its window; `parts` warps share a larger window. Channels pass through
// shared memory in chunks of 64 bytes a pixel.
//
//   halo, in quads (9x9 patch)     # the block's tile, which has a warp for each quad
//   +---+---+---+---+---+---+      @ one warp's quad
//   | a | a | a |   |   |   |      a, b, c: the three strips of that quad's window,
//   +---+---+---+---+---+---+               of which b passes through the quad itself
//   | b |b@ |b# | # | # |   |
//   +---+---+---+---+---+---+
//   | c |c# |c# | # | # |   |
//   +---+---+---+---+---+---+
//   |   |   |   |   |   |   |
//   +---+---+---+---+---+---+
//
// Float32 uses the tensor cores too (common/mma.cuh), so one pair of kernels serves three dtypes.
// They are bound by instruction issue more than by memory or the tensor cores, so read the SASS
// after a change. Planar maps are also bound by the number of requests to L2, one for each row of
// each channel, and so favour wide tiles.
#pragma once

#include <optional>

#include "common/device.h"
#include "matching/correlation/params.h"

namespace matchops::correlation {

constexpr int kQuad = 16;        // pixels
constexpr int kOctet = 8;        // pixels: half a quad, the width of a tensor-core product
constexpr int kStrip = 3;        // quads
constexpr int kWarpStrips = 3;   // what a warp's registers hold
constexpr int kMaxWarps = 16;    // of 128 registers a thread
constexpr int kChunkBytes = 64;  // of a pixel's channels
constexpr int kRun = 4;          // pixels that are copied at once where alignment allows
constexpr int kMaxAhead = 2;     // chunks in flight

// How features lie in global memory, and so in shared memory.
enum class Layout { planar, channels_last };

// One quad's chunk in shared memory. Planar ones are padded, so that octets which are side by side
// in the image lie in different banks.
MATCHOPS_INLINE constexpr int octet_bytes(Layout layout, bool flat, int element) {
  return kOctet * (kChunkBytes + (layout == Layout::planar && flat ? element : 0));
}

MATCHOPS_INLINE constexpr int quad_bytes(Layout layout, bool flat, int element) {
  return 2 * octet_bytes(layout, flat, element) +
         (layout == Layout::planar && !flat ? kOctet * element : 0);
}

// One warp's float sums for a chunk of a gather in shared memory, with their padding.
MATCHOPS_INLINE constexpr int sums_bytes(int element) {
  return (kChunkBytes / element * (kQuad + 4) + 72) * 4;
}

// A rectangle of quads.
struct QuadGrid {
  Divisor columns;
  int quads;
  int height, width;  // in lattice steps, of the part that is of any use
};

// How a block's work is shaped.
struct Shape {
  bool flat;
  int rows, columns;  // of the tile, in quads
  int part_strips;    // the most that a warp takes

  constexpr bool operator==(const Shape& other) const {
    return flat == other.flat && rows == other.rows && columns == other.columns &&
           part_strips == other.part_strips;
  }
};

// What follows from a patch and a Shape, whatever the size of the maps.
struct Geometry {
  Divisor patch_x;
  int patch_y = 0, planes = 0;
  bool flat = false;
  QuadGrid tile{}, halo{};
  Divisor tile_quads;
  Divisor strip_columns;  // of a window
  int strips = 0;         // of a window
  int parts = 0, part_strips = 0, warps = 0;
  // Shared memory begins with the tables. The stages follow, and the volume's tile overlays them.
  int table_bytes = 0, stage_bytes = 0;
  int volume_pitch = 0;  // elements between the planes of a planar volume's tile

  constexpr Geometry() = default;

  constexpr Geometry(int patch_height, int patch_width, int slack, Shape shape, Layout layout,
                     int element, bool forward)
      : patch_x(patch_width),
        patch_y(patch_height),
        planes(patch_height * patch_width),
        flat(shape.flat) {
    const int height = flat ? 1 : 4, width = kQuad / height;
    const int reach_y = patch_height - 1, reach_x = patch_width - 1 + slack;
    const int window_rows = ceil_div(height + reach_y, height);
    strip_columns = Divisor(ceil_div(width + reach_x, width * kStrip));
    const int halo_columns = shape.columns + strip_columns.value * kStrip - 1;
    tile = {Divisor(shape.columns), shape.rows * shape.columns, shape.rows * height,
            shape.columns * width};
    halo = {Divisor(halo_columns), (shape.rows + window_rows - 1) * halo_columns,
            tile.height + reach_y, tile.width + reach_x};
    tile_quads = Divisor(tile.quads);
    strips = window_rows * strip_columns.value;
    parts = ceil_div(strips, shape.part_strips);
    part_strips = ceil_div(strips, parts);
    warps = tile.quads * parts;

    const int quads = halo.quads + (forward ? tile.quads : 0);
    table_bytes = round_up(quads * kQuad * (layout == Layout::planar ? 8 : 4), 128);
    stage_bytes = round_up(quads * quad_bytes(layout, flat, element), 128);
    // A mirrored gather's rows are a run longer. One more run spreads the planes over the banks.
    volume_pitch = tile.height * (tile.width + (forward ? 0 : kRun)) + kRun;
  }

  MATCHOPS_INLINE int threads() const { return warps * 32; }
};

// The commonest patches have kernels in which their Geometry is a constant. It is the same code,
// with most of its index arithmetic gone.
struct Preset {
  const char* name;
  int patch;
  Layout layout;
  Shape shape;
};

constexpr Preset kPresets[] = {
    {"correlation.preset.9_planar", 9, Layout::planar, {false, 2, 4, 3}},
    {"correlation.preset.9_planar_wide", 9, Layout::planar, {false, 2, 8, 3}},
    {"correlation.preset.9_planar_small", 9, Layout::planar, {false, 1, 4, 1}},
    {"correlation.preset.9_last", 9, Layout::channels_last, {false, 2, 2, 3}},
    {"correlation.preset.9_last_wide", 9, Layout::channels_last, {false, 2, 4, 3}},
    {"correlation.preset.9_last_small", 9, Layout::channels_last, {false, 1, 4, 1}},
    {"correlation.preset.21_last", 21, Layout::channels_last, {false, 1, 4, 3}},
};
constexpr int kPresetCount = sizeof(kPresets) / sizeof(Preset);

// An Axis in 32 bits, with its division among blocks.
struct Lattice {
  int size, step, start, cells;
  Divisor stride;
  int begin, end;  // the pixels that tiles cover
  int tile_step;   // pixels from one tile to the next
  Divisor phases, tiles;

  MATCHOPS_INLINE int cell(int pixel) const {
    int index = pixel - start;
    const bool after = index >= 0, on_grid = stride.peel(index) == 0;
    return after & on_grid & (index < cells) ? index : -1;
  }
};

struct Tiling : Geometry {
  Lattice y, x;
  int preset;  // its index, or -1
  int channels;
  int chunks;      // of channels, for one block
  Divisor splits;  // backward: blocks that share a tile's channels
  int64_t blocks;
  int stages;
  int ahead;       // chunks in flight
  bool staggered;  // forward: whether half of the warps may fetch after they multiply
  int early;       // backward: the stages that the volume's tile leaves free
  int shared_memory;
};

// A Map with strides in bytes, which within a sample fit 32 bits.
struct Operand {
  char* data;
  int64_t batch;
  int channel, y, x;
  bool channels_last;
  bool runs;  // whether it can be accessed in aligned vectors along its fastest dimension

  Operand() = default;
  Operand(const Map& map, bool runs);

  MATCHOPS_INLINE char* at(int sample, int c = 0) const {
    return data + sample * batch + int64_t{c} * channel;
  }
};

// Where the halo starts, in lattice steps from the tile. Planar runs must start at a multiple of
// kRun, so the patch may begin `slack` columns into the window.
struct Origin {
  int y, x, slack;
};

// A feature map that passes through shared memory.
struct Source {
  Operand map;
  Origin origin;
};

struct Plan {
  Tiling tiling;
  Layout layout;
  Source source[2];  // forward: second, then first; backward: each gather's
  Operand volume;
  Operand out[2];  // backward: each gather's
  float scale;
};

// Nothing, if the banded kernels cannot run the problem or would waste too much. May launch a copy
// of the inputs into a better layout.
std::optional<Plan> plan_forward(const Context& context, const ForwardParams& params);
std::optional<Plan> plan_backward(const Context& context, const BackwardParams& params);

}  // namespace matchops::correlation
