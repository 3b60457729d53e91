// How the banded kernels cut up a problem.
//
// Pixels that lie a whole number of patch steps apart form a lattice, and only pixels of one
// lattice ever meet, so a block works on one lattice, where the patch is dense. It counts in quads
// of 16 pixels, the height of a tensor-core product: 4x4, or 1x16 for flat patches. The block owns
// a `tile` of quads. All that one of them sees lies in a `window` of quads, and all the windows
// together are the `halo`. A quad against a quad of its window is a 16x16 matrix, of which a band
// belongs to the volume: 56% of a 9x9 patch's window, and 77% of a 21x21 patch's.
//
// A warp takes one quad of the tile and up to kWarpQuads of its window; `parts` warps share a
// larger window. Channels pass through shared memory in chunks of 64 bytes a pixel.
#pragma once

#include <optional>

#include "common/device.h"
#include "correlation/params.h"

namespace matchops::correlation {

constexpr int kQuad = 16;        // pixels
constexpr int kOctet = 8;        // pixels: half a quad, the width of a tensor-core product
constexpr int kRun = 4;          // elements that are copied at once where alignment allows
constexpr int kWarpQuads = 9;    // what the registers hold
constexpr int kQuadGroup = 3;    // quads that are multiplied, or skipped, together
constexpr int kMaxWarps = 16;    // of 128 registers a thread
constexpr int kChunkBytes = 64;  // of a pixel's channels

// How features lie in global memory, and so in shared memory.
enum class Layout { planar, channels_last };

// An octet's chunk in shared memory. Planar ones are padded to spread a channel over the banks.
MATCHOPS_INLINE constexpr int octet_bytes(Layout layout, int element) {
  return kOctet * (kChunkBytes + (layout == Layout::planar ? element : 0));
}

// A rectangle of quads.
struct Region {
  int rows;
  Divisor columns;

  MATCHOPS_INLINE int quads() const { return rows * columns.value; }
  MATCHOPS_INLINE int pixels() const { return quads() * kQuad; }
};

// An Axis in 32 bits, with its division among blocks.
struct Lattice {
  int size, step, start, cells;
  Divisor patch, stride;
  int begin, end;  // the pixels that tiles cover
  int quad;        // a quad's extent
  int tile;        // a tile's extent
  Divisor phases, tiles;

  MATCHOPS_INLINE int cell(int pixel) const {
    int index = pixel - start;
    if (index < 0 || stride.peel(index) != 0) return -1;
    return index < cells ? index : -1;
  }
};

struct Tiling {
  Lattice y, x;
  int channels, planes;
  int quad_shift;  // log2 of a quad's width
  Region tile, window, halo;
  Divisor tile_quads;
  int parts, part_quads;
  int chunks;         // of channels, for one block
  Divisor splits;     // blocks that share a tile's channels; backward only
  int ahead;          // chunks in flight
  int early;          // backward: how many of them fit beside the weights
  int stages;         // chunks that shared memory holds
  int table_bytes;    // at the start of shared memory; the stages follow
  int stage_bytes;    //
  int volume_pitch;   // elements between the planes of a planar volume tile in shared memory
  int shared_memory;  // bytes in all
  int64_t blocks;

  MATCHOPS_INLINE int threads() const { return tile.quads() * parts * 32; }
};

// Backward collects each part's sums for a chunk in shared memory, in rows of this many floats.
MATCHOPS_INLINE constexpr int sums_pitch(Layout out, int tile_pixels, int chunk_channels) {
  return out == Layout::planar ? tile_pixels + 4 : chunk_channels + 8;
}

// A feature map that a banded kernel reads or writes.
struct Operand {
  Map map;
  bool runs;  // whether it can be accessed kRun elements at a time
};

// Where the halo starts, in lattice steps from the tile. Planar runs must start at a multiple of
// kRun, so the patch may begin `slack` columns into the window.
struct Origin {
  int y, x, slack;
};

// A feature map whose halo is read, and the shift of the first displacement in patch steps.
struct Source {
  Map map;
  int64_t origin_y, origin_x;
};

struct Plan {
  Tiling tiling;
  Layout layout;
  Operand input[2];  // forward: second and first; backward: each gather's source
  Origin origin[2];
};

// Nothing, if the banded kernels cannot run the problem or would waste too much. May launch a copy
// of the inputs into a better layout.
std::optional<Plan> plan_forward(const Context& context, const Problem& problem);
std::optional<Plan> plan_backward(const Context& context, const Problem& problem);

// Whether the cells of a volume come in aligned runs of kRun along x, in either layout.
bool volume_has_runs(const Problem& problem, const Lattice& x);

// Whether the pixels of a planar feature map do.
bool has_pixel_runs(const Map& map, const Axis& x, int64_t begin);

}  // namespace matchops::correlation
