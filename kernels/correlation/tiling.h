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
#pragma once

#include <optional>

#include "common/device.h"
#include "correlation/params.h"

namespace matchops::correlation {

constexpr int kQuad = 16;        // pixels
constexpr int kOctet = 8;        // pixels: half a quad, the width of a tensor-core product
constexpr int kStrip = 3;        // quads
constexpr int kWarpStrips = 3;   // what a warp's registers hold
constexpr int kMaxWarps = 16;    // of 128 registers a thread
constexpr int kChunkBytes = 64;  // of a pixel's channels
constexpr int kRun = 4;          // pixels that are copied at once where alignment allows
constexpr int kMaxAhead = 4;     // chunks in flight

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
struct Region {
  Divisor columns;
  int quads;
  int height, width;  // in lattice steps, of the part that is of any use
};

// An Axis in 32 bits, with its division among blocks.
struct Lattice {
  int size, step, start, cells;
  Divisor patch, stride;
  int begin, end;  // the pixels that tiles cover
  int tile_step;   // pixels from one tile to the next
  Divisor phases, tiles;

  MATCHOPS_INLINE int cell(int pixel) const {
    int index = pixel - start;
    const bool after = index >= 0, on_grid = stride.peel(index) == 0;
    return after & on_grid & (index < cells) ? index : -1;
  }
};

struct Tiling {
  Lattice y, x;
  int channels, planes;
  bool flat;
  Region tile, halo;
  Divisor tile_quads;
  Divisor strip_columns;  // of a window
  int strips;             // of a window
  int parts, part_strips;
  int warps;
  int chunks;      // of channels, for one block
  Divisor splits;  // backward: blocks that share a tile's channels
  int64_t blocks;

  // Shared memory begins with the tables. The stages follow, and the volume's tile overlays them.
  int table_bytes, stage_bytes;
  int stages;
  int ahead;         // chunks in flight
  int early;         // backward: the stages that the volume's tile leaves free
  int volume_pitch;  // bytes between the planes of a planar volume's tile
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
std::optional<Plan> plan_forward(const Context& context, const Problem& problem);
std::optional<Plan> plan_backward(const Context& context, const Problem& problem);

}  // namespace matchops::correlation
