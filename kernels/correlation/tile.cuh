// A block's and a warp's place in a Tiling.
//
// Shared memory holds a region's pixels in `slots`: octet after octet in row-major order, where an
// octet is 2x4 pixels (1x8 with flat quads). A table gives each slot's offset in global memory, or
// -1 outside the image, and is all that the copies know of borders, lattices and strides.
#pragma once

#include "correlation/tiling.h"

namespace matchops::correlation {

struct Point {
  int y, x;
};

__device__ __forceinline__ bool is_flat(const Tiling& t) { return t.quad_shift == 4; }

// Pixel n of a quad.
__device__ __forceinline__ Point in_quad(const Tiling& t, int n) {
  return {n >> t.quad_shift, n & (t.x.quad - 1)};
}

// The first octet of a region's quad, and how many octets further on its second lies.
__device__ __forceinline__ int octet_of(const Tiling& t, const Region& region, Point quad) {
  return 2 * quad.y * region.columns.value + (is_flat(t) ? 2 * quad.x : quad.x);
}

__device__ __forceinline__ int octet_gap(const Tiling& t, const Region& region) {
  return is_flat(t) ? 1 : region.columns.value;
}

// A slot's position in its region.
__device__ __forceinline__ Point position_of(const Tiling& t, const Region& region, int slot) {
  int row = slot >> (is_flat(t) ? 4 : 3);
  const int column = region.columns.peel(row);
  if (is_flat(t)) return {row, 16 * column + (slot & 15)};
  return {2 * row + (slot >> 2 & 1), 4 * column + (slot & 3)};
}

struct Block {
  const Tiling& t;
  int sample;
  Point corner;  // the pixel at which its tile begins

  __device__ Block(const Tiling& tiling, int index) : t(tiling) {
    corner.x = peel_corner(t.x, index);
    corner.y = peel_corner(t.y, index);
    sample = index;
  }

  // The pixel so many lattice steps from the corner.
  __device__ Point pixel(Point steps) const {
    return {corner.y + steps.y * t.y.step, corner.x + steps.x * t.x.step};
  }

  __device__ void fill_table(int* table, const Region& region, Origin origin,
                             const Map& map) const {
    for (int slot = threadIdx.x; slot < region.pixels(); slot += blockDim.x) {
      const Point position = position_of(t, region, slot);
      const Point p = pixel({position.y + origin.y, position.x + origin.x});
      const bool valid = inside(p.y, t.y.size) && inside(p.x, t.x.size);
      table[slot] = valid ? p.y * int(map.y) + p.x * int(map.x) : -1;
    }
  }

  // The offset in a volume of the cell at a pixel, or -1.
  __device__ int cell_offset(Point p, const Map& volume) const {
    const int y = t.y.cell(p.y), x = t.x.cell(p.x);
    return (y | x) >= 0 ? y * int(volume.y) + x * int(volume.x) : -1;
  }

 private:
  __device__ static int peel_corner(const Lattice& axis, int& index) {
    const int phase = axis.phases.peel(index);
    return axis.begin + phase + axis.tiles.peel(index) * axis.tile * axis.step;
  }
};

// A warp's quad of the tile and its share of that quad's window.
struct Warp {
  const Tiling& t;
  int part;
  Point quad;
  int count;              // quads in its share
  unsigned live;          // bit n: whether quad n of the share touches the image
  int octet[kWarpQuads];  // in the halo; past `count`, any valid one

  __device__ Warp(const Block& block, Origin origin) : t(block.t) {
    part = __shfl_sync(~0u, threadIdx.x / 32, 0);
    quad.y = t.tile_quads.peel(part);
    quad.x = t.tile.columns.peel(quad.y);
    count = min(t.part_quads, t.window.quads() - part * t.part_quads);

    const int lane = threadIdx.x % 32;
    const Point in_window = window_quad(lane < count ? lane : -part * t.part_quads);
    const Point in_halo{quad.y + in_window.y, quad.x + in_window.x};
    const Point own = block.pixel(steps(quad)), from = steps(in_halo);
    const Point low = block.pixel({from.y + origin.y, from.x + origin.x});
    live = __ballot_sync(~0u, lane < count && own.y < t.y.end && own.x < t.x.end &&
                                  touches(t.y, low.y) && touches(t.x, low.x));
    const int own_octet = octet_of(t, t.halo, in_halo);
#pragma unroll
    for (int n = 0; n < kWarpQuads; ++n) octet[n] = __shfl_sync(~0u, own_octet, n);
  }

  // Where quad n of the share lies in the window.
  __device__ Point window_quad(int n) const {
    int row = part * t.part_quads + n;
    const int column = t.window.columns.peel(row);
    return {row, column};
  }

  __device__ Point steps(Point quads) const { return {quads.y * t.y.quad, quads.x * t.x.quad}; }

  // Calls body(n) for the quads of each group that has a live one. Skipping them singly would put
  // a branch between products that should overlap.
  template <class Body>
  __device__ __forceinline__ void for_each_live(Body&& body) const {
#pragma unroll
    for (int group = 0; group < kWarpQuads; group += kQuadGroup) {
      if (!(live >> group & ((1 << kQuadGroup) - 1))) continue;
#pragma unroll
      for (int n = group; n < group + kQuadGroup; ++n) body(n);
    }
  }

 private:
  __device__ static bool touches(const Lattice& axis, int low) {
    return low < axis.size && low + (axis.quad - 1) * axis.step >= 0;
  }
};

// A lane's eight elements of the 16x16 matrix of a warp's quad against a quad of its window.
// Element (half, k), for k < 4, pairs pixel lane / 4 + 8 * (k / 2) of the first with pixel
// 2 * (lane % 4) + k % 2 + 8 * half of the second, as the tensor cores lay out their sums.
struct Band {
  const Warp& warp;
  Point own;    // of element (0, 0), in the tile
  Point shift;  // its displacement, in the window's first quad
  Point gap;    // from a quad's first octet to its second

  __device__ Band(const Warp& w, Origin origin) : warp(w), gap(in_quad(w.t, kOctet)) {
    const int lane = threadIdx.x % 32;
    const Point mine = in_quad(w.t, lane / 4), other = in_quad(w.t, lane % 4 * 2);
    const Point corner = w.steps(w.quad);
    own = {corner.y + mine.y, corner.x + mine.x};
    shift = {other.y - mine.y, other.x - mine.x - origin.slack};
  }

  // Calls body(half, k, pixel of the tile, displacement, whether the patch has it) for quad n.
  template <class Body>
  __device__ __forceinline__ void for_each(int n, Body&& body) const {
    const Point base = warp.steps(warp.window_quad(n));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int gaps = half - k / 2;
        const Point pixel{own.y + k / 2 * gap.y, own.x + k / 2 * gap.x};
        const Point d{base.y + shift.y + gaps * gap.y, base.x + shift.x + gaps * gap.x + k % 2};
        body(half, k, pixel, d,
             inside(d.y, warp.t.y.patch.value) && inside(d.x, warp.t.x.patch.value));
      }
    }
  }
};

}  // namespace matchops::correlation
