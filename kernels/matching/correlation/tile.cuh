// A block's, a warp's and a lane's place in a Tiling.
//
// With few channels these kernels are bound by the instructions that find addresses, so all that
// can be is a compile-time constant, or one addition to a value that is computed once.
#pragma once

#include "common/launch.cuh"
#include "matching/correlation/tiling.h"

namespace matchops::correlation {

// A pixel, a displacement or a pair of strides.
struct YX {
  int y, x;

  __device__ YX operator+(YX other) const { return {y + other.y, x + other.x}; }
  __device__ YX operator-(YX other) const { return {y - other.y, x - other.x}; }
  __device__ int dot(YX strides) const { return y * strides.y + x * strides.x; }
};

// Calls body(i) for i = first, first + step, ... below count, where first < step. Where step and
// count are constants it can be unrolled, and only the last turn has a test.
template <int kUnroll, class Body>
__device__ __forceinline__ void for_each_turn(unsigned first, int step, int count, Body&& body) {
#pragma unroll kUnroll
  for (int base = 0; base < count; base += step) {
    if ((kUnroll == 1 || base + step > count) && int(base + first) >= count) break;
    body(base + first);
  }
}

// What a banded kernel is compiled for. `kPreset` is an index into kPresets, or -1.
template <class Element, Layout kFeatureLayout, bool kFlat, int kPreset = -1>
struct Form {
  using T = Element;
  static constexpr Layout kLayout = kFeatureLayout;
  static constexpr int kChunk = kChunkBytes / sizeof(T);                   // channels
  static constexpr int kHeight = kFlat ? 1 : 4, kWidth = kQuad / kHeight;  // of a quad
  static constexpr int kOctetBytes = octet_bytes(kLayout, kFlat, sizeof(T));
  static constexpr int kQuadBytes = quad_bytes(kLayout, kFlat, sizeof(T));

  static constexpr Preset kFixed = kPresets[kPreset < 0 ? 0 : kPreset];
  static constexpr int kPatch = kPreset < 0 ? 0 : kFixed.patch;
  static constexpr int kStrips = kPreset < 0 ? kWarpStrips : kFixed.shape.part_strips;
  static constexpr int kUnroll = kPreset < 0 ? 1 : 32;  // for loops whose count the Geometry gives

  // A kernel's tiling, with all that a preset fixes as constants.
  template <bool kForward>
  __device__ static Tiling tiling(const Tiling& given) {
    Tiling t = given;
    if constexpr (kPreset >= 0) {
      constexpr Geometry fixed(kPatch, kPatch, 0, kFixed.shape, kLayout, sizeof(T), kForward);
      static_cast<Geometry&>(t) = fixed;
      __builtin_assume(threadIdx.x < fixed.warps * 32);
    }
    return t;
  }

  // Calls function(type) with a value of the type that the volume holds.
  template <class Function>
  __device__ __forceinline__ static void with_volume_type(DType dtype, Function&& function) {
    if constexpr (kPreset < 0) {
      dispatch_same_or_wide<T>(dtype, function);
    } else {
      function(T{});
    }
  }

  // Calls function(flag), where a preset has a copy of the code for either value.
  template <class Function>
  __device__ __forceinline__ static void specialise(bool flag, Function&& function) {
    if constexpr (kPreset < 0) {
      function(flag);
    } else {
      flag ? function(std::true_type{}) : function(std::false_type{});
    }
  }

  // The bytes from one chunk of a feature map to the next.
  __device__ static int64_t chunk_stride(const Operand& map) {
    return kLayout == Layout::planar ? int64_t{kChunk} * map.channel : kChunkBytes;
  }

  __device__ static Origin origin(Origin given) {
    return kPreset < 0 ? given : Origin{-kPatch / 2, -kPatch / 2, 0};
  }

  // Pixel n of a quad.
  __device__ static YX pixel(unsigned n) { return {int(n / kWidth), int(n % kWidth)}; }

  // The first pixel of a region's quad.
  __device__ static YX corner(const QuadGrid& region, int quad) {
    const int column = region.columns.peel(quad);
    return {quad * kHeight, column * kWidth};
  }

  // The slot, 16 * quad + n, of a region's nth pixel in an order that suits planar maps: octet
  // after octet along the rows.
  __device__ static int slot_along_rows(const QuadGrid& region, unsigned n) {
    if (kFlat) return n;
    int row = n / kOctet;
    const int column = region.columns.peel(row);
    return ((row >> 1) * region.columns.value + column) * kQuad + (row & 1) * kOctet + n % kOctet;
  }

  __device__ static YX position(const QuadGrid& region, unsigned slot) {
    return corner(region, slot / kQuad) + pixel(slot % kQuad);
  }
};

// Calls function(Form{}) with the form that a plan needs.
template <class T, int kPreset = kPresetCount - 1, class Function>
void dispatch_form(const Plan& plan, Function&& function) {
  if constexpr (kPreset >= 0) {
    if (plan.tiling.preset != kPreset) return dispatch_form<T, kPreset - 1>(plan, function);
    function(Form<T, kPresets[kPreset].layout, kPresets[kPreset].shape.flat, kPreset>{});
  } else if (plan.layout == Layout::planar) {
    plan.tiling.flat ? function(Form<T, Layout::planar, true>{})
                     : function(Form<T, Layout::planar, false>{});
  } else {
    plan.tiling.flat ? function(Form<T, Layout::channels_last, true>{})
                     : function(Form<T, Layout::channels_last, false>{});
  }
}

struct Block {
  const Tiling& t;
  int sample;
  YX corner;  // the pixel at which its tile begins

  __device__ Block(const Tiling& tiling, int index) : t(tiling) {
    corner.x = peel_corner(t.x, index);
    corner.y = peel_corner(t.y, index);
    sample = index;
  }

  // The pixel so many lattice steps from the corner.
  __device__ YX pixel(YX steps) const {
    return {corner.y + steps.y * t.y.step, corner.x + steps.x * t.x.step};
  }

  // The offset of that pixel in a feature map, or -1.
  __device__ int pixel_offset(YX steps, const Operand& map) const {
    const YX p = pixel(steps);
    return inside(p.y, t.y.size) & inside(p.x, t.x.size) ? p.dot({map.y, map.x}) : -1;
  }

  // The offset of its cell in a volume, or -1.
  __device__ int cell_offset(YX steps, const Operand& volume) const {
    const YX p = pixel(steps), cell{t.y.cell(p.y), t.x.cell(p.x)};
    return (cell.y | cell.x) >= 0 ? cell.dot({volume.y, volume.x}) : -1;
  }

 private:
  __device__ static int peel_corner(const Lattice& axis, int& index) {
    const int phase = axis.phases.peel(index);
    return axis.begin + phase + axis.tiles.peel(index) * axis.tile_step;
  }
};

// The warp's number, in a way that tells the compiler that all lanes agree on it.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// A warp's quad of the tile and its strips of that quad's window.
template <class F>
struct Warp {
  const Tiling& t;
  int index, part, quad;
  YX corner;  // of its quad, in the tile

  __device__ explicit Warp(const Tiling& tiling) : t(tiling), index(warp_index()), part(index) {
    quad = t.tile_quads.peel(part);
    if (F::kPatch && t.parts == 1) part = 0, quad = index;  // which the compiler cannot tell
    corner = F::corner(t.tile, quad);
  }

  __device__ bool has_strip(int n) const {
    return (n < t.part_strips) & (F::kPatch > 0 || part * t.part_strips + n < t.strips);
  }

  // Where strip n begins in the window.
  __device__ YX strip(int n) const {
    int row = part * t.part_strips + n;
    const int column = t.strip_columns.peel(row);
    return {row * F::kHeight, column * kStrip * F::kWidth};
  }

  // Notes where the strips begin in a stage, with `lane` added, and which touch the image.
  __device__ void find_strips(const Block& block, Origin origin, int lane) {
    const int n = threadIdx.x % 32;  // a lane for each strip
    const YX in_halo = corner + strip(n);
    const YX own = block.pixel(corner), low = block.pixel(in_halo + YX{origin.y, origin.x});
    live_ = __ballot_sync(~0u, has_strip(n) & (own.y < t.y.end) & (own.x < t.x.end) &
                                   touches(t.y, low.y, F::kHeight) &
                                   touches(t.x, low.x, kStrip * F::kWidth));
    const int quads =
        unsigned(in_halo.y) / F::kHeight * t.halo.columns.value + unsigned(in_halo.x) / F::kWidth;
#pragma unroll
    for (int i = 0; i < F::kStrips; ++i) {
      offsets_[i] = ptx::pinned(__shfl_sync(~0u, quads * F::kQuadBytes, i) + lane);
    }
  }

  // Calls body(n, offset) for each strip that touches the image.
  template <class Body>
  __device__ __forceinline__ void for_each_strip(Body&& body) const {
#pragma unroll
    for (int n = 0; n < F::kStrips; ++n) {
      if (live_ >> n & 1) body(n, offsets_[n]);
    }
  }

 private:
  int offsets_[kWarpStrips];
  unsigned live_;

  __device__ static bool touches(const Lattice& axis, int low, int steps) {
    return (low < axis.size) & (low + (steps - 1) * axis.step >= 0);
  }
};

// A lane's eight elements of the 16x16 matrix of the warp's quad against a quad of its window.
// Element (half, k), for k < 4, pairs pixel lane / 4 + 8 * (k / 2) of the first with pixel
// 2 * (lane % 4) + k % 2 + 8 * half of the second, as the tensor cores lay out their sums.
template <class F>
struct Band {
  const Warp<F>& warp;
  YX own[2];         // by k / 2: the pixel, in the tile
  YX shift[2][4];    // the displacement, in the window's first quad
  int offset[2][4];  // of that pixel and displacement

  // An element lies at pixel.dot(by_pixel) + displacement.dot(by_displacement).
  YX by_displacement;

  __device__ Band(const Warp<F>& w, int slack, YX by_pixel, YX by_displacement)
      : warp(w), by_displacement(by_displacement) {
    const unsigned lane = threadIdx.x % 32;
    const YX mine = F::pixel(lane / 4), gap = F::pixel(kOctet);
    own[0] = w.corner + mine;
    own[1] = own[0] + gap;
    shift[0][0] = F::pixel(lane % 4 * 2) - mine - YX{0, slack};
    offset[0][0] = own[0].dot(by_pixel) + shift[0][0].dot(by_displacement);
#pragma unroll
    for (int i = 1; i < 8; ++i) {
      const int half = i / 4, k = i % 4, gaps = half - k / 2;
      const YX more{gaps * gap.y, gaps * gap.x + k % 2};
      shift[half][k] = shift[0][0] + more;
      offset[half][k] = offset[0][0] + k / 2 * gap.dot(by_pixel) + more.dot(by_displacement);
    }
  }

  // Calls body(quad, half, k, offset, displacement, whether the patch has it) for strip n.
  template <class Body>
  __device__ __forceinline__ void for_each(int n, Body&& body) const {
    const YX strip = warp.strip(n);
    const int start = strip.dot(by_displacement);
#pragma unroll
    for (int quad = 0; quad < kStrip; ++quad) {
      int base = start + quad * F::kWidth * by_displacement.x;
      if (!F::kPatch) base = ptx::opaque(base);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 4, k = i % 4;
        const YX d = strip + shift[half][k] + YX{0, quad * F::kWidth};
        const bool in_patch = inside(d.y, warp.t.patch_y) & inside(d.x, warp.t.patch_x.value);
        body(quad, half, k, base + offset[half][k], d, in_patch);
      }
    }
  }
};

}  // namespace matchops::correlation
