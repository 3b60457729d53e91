// How the kernels cut up the columns.
//
// A part is up to 128 bytes of channels that share an offset group and a weight group, and a slab
// is one tap of one part: what a single point samples. A chunk is 64 channels of slabs that follow
// each other, and a tile is 64 output pixels. The kernels hold one chunk of one tile at a time.
//
//   a weight group:  | part 0: tap 0 | tap 1 | ... | tap 8 | part 1: tap 0 | tap 1 | ...
//   for 16 channels: | chunk 0: four slabs          | chunk 1     | chunk 2     ...
//
// Tiles are 8 x 8, so that their points read few cells, and follow each other down strips of the
// output. One may go on from the bottom of a strip to the top of the next.
//
// The input is first copied to [batch, parts, cells, a part's channels], with a border of zeros
// around each image, so that a point's four corners need no tests.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/integer.h"
#include "sampling/deform_conv/params.h"

namespace matchops::deform_conv {

constexpr int kTile = 64, kChunk = 64, kStrip = 8;

struct Pixel {
  int y, x;
  bool valid;  // if not, the other fields duplicate a valid pixel
};

struct Slab {
  int part, tap;
  bool valid;  // if not, it fills up a chunk, and the other fields are those of a valid slab
};

// What the kernels need of a slab, in a table with an entry for each slot of each chunk.
struct alignas(16) SlabPoint {
  int number;      // of its point, counted through the offset groups and taps
  int first_cell;  // of its part within a sample, or -1 if the slab is not valid
  int y, x;        // the anchor of output pixel (0, 0)
};

// The input as the kernels read it.
struct Images {
  const void* data;
  const SlabPoint* slabs;
};

struct Tiling {
  int part_shift;                         // a part has 2^part_shift channels
  int parts, group_parts, group_outputs;  // the last two of a weight group
  int chunk_slabs;                        // that a chunk uses
  Divisor taps, kernel_width, offset_parts, group_chunks, rows, tiles;
  int pitch, cells;  // of an image with its border
  int width;         // of the output

  // From the channels of both kinds of group.
  static int part_channels_of(DType dtype, int of_weight_group, int of_offset_group) {
    return std::gcd(std::gcd(of_weight_group, of_offset_group), 128 / size_of(dtype));
  }

  explicit Tiling(const Problem& p) {
    part_shift = ceil_log2(part_channels_of(p.input.dtype, p.channels / p.weight_groups,
                                            p.channels / p.offset_groups));
    parts = p.channels >> part_shift;
    group_parts = parts / p.weight_groups, group_outputs = p.outputs / p.weight_groups;
    taps = Divisor(p.taps()), kernel_width = Divisor(p.x.kernel);
    offset_parts = Divisor(parts / p.offset_groups);
    // The parts of an offset group add to a point's gradients in turn, so never in one chunk.
    chunk_slabs = offset_parts.value > 1 ? std::min(slots(), p.taps()) : slots();
    group_chunks = Divisor(ceil_div(group_parts * p.taps(), chunk_slabs));
    rows = Divisor(p.y.cells);
    tiles = Divisor(ceil_div(ceil_div(p.x.cells, kStrip) * p.y.cells, kTile / kStrip));
    // One column of zeros lies to the right of a row and to the left of the next.
    pitch = p.x.size + 1, cells = (p.y.size + 3) * pitch;
    width = p.x.cells;
  }

  MATCHOPS_INLINE int part_channels() const { return 1 << part_shift; }
  MATCHOPS_INLINE int slots() const { return kChunk >> part_shift; }  // for slabs, in a chunk

  // A cell whose four corners are all zeros.
  MATCHOPS_INLINE int empty_cell() const { return cells - 2 * pitch; }

  MATCHOPS_INLINE Pixel pixel(int tile, int slot) const {
    int strip = tile * (kTile / kStrip) + slot / kStrip;
    const int y = rows.peel(strip), x = strip * kStrip + slot % kStrip;
    return {y, x < width ? x : width - 1, x < width};
  }

  // Chunks are numbered through all weight groups.
  MATCHOPS_INLINE Slab slab(int chunk, int slot) const {
    int part = group_chunks.peel(chunk) * chunk_slabs + slot;
    const int tap = taps.peel(part);
    const bool valid = slot < chunk_slabs && part < group_parts;
    return {chunk * group_parts + (valid ? part : 0), tap, valid};
  }

  MATCHOPS_INLINE int chunk_of(int part, int tap) const {
    return part / group_parts * group_chunks.value +
           (part % group_parts * taps.value + tap) / chunk_slabs;
  }

  // Whether several parts add to each point's gradients from any blocks, starting from zeros.
  // Otherwise the first part writes them, and any others add in their order.
  MATCHOPS_INLINE bool adds_in_any_order(const BackwardParams& p) const {
    return offset_parts.value > 1 && !p.deterministic;
  }

  // The forward pass and the weight's gradient give a warp 16 or 32 outputs, and a block up to 256.
  int warp_outputs() const { return group_outputs > 64 ? 32 : 16; }
  int warps() const { return group_outputs > 128 ? 8 : 4; }
  int output_blocks() const { return ceil_div(group_outputs, warps() * warp_outputs()); }
  int padded_outputs() const { return output_blocks() * warps() * warp_outputs(); }
};

// Blocks that each go through the same number of chunks run in waves, and a last wave takes as long
// however few it has. So its jobs are cut into pieces of their chunks, with a block for each: equal
// pieces if the wave is at most half full, and otherwise a long one and a short one. The short ones
// then follow each other in the room that the long ones leave.
struct Waves {
  int whole, cut;  // the jobs that come first and are not cut, and the others
  int pieces = 1;  // of each of those
  int longer = 1;  // how many times as long as another its first piece is

  struct Piece {
    int job, begin, end;  // the last two in chunks
  };

  // No piece gets less than 1 / `finest` of the chunks.
  Waves(int64_t jobs, int resident, int finest) : whole(int(jobs)), cut(whole % resident) {
    if (2 * cut > resident) {
      constexpr int kMostLonger = 3;  // beyond which it saves less than it costs
      longer = ceil_div(cut, resident - cut);
      if (longer <= kMostLonger && longer < finest) pieces = 2;
    } else if (cut) {
      pieces = std::min(resident / cut, std::max(finest, 1));
    }
    if (pieces == 1) cut = 0;
    whole -= cut;
  }

  int blocks() const { return whole + cut * pieces; }

  // The first pieces of all jobs come first.
  MATCHOPS_INLINE Piece of(int block, int chunks) const {
    if (block < whole) return {block, 0, chunks};
    const int piece = (block - whole) / cut;
    const auto end = [&](int of) {
      return int(int64_t{chunks} * (longer + of) / (longer + pieces - 1));
    };
    return {block - piece * cut, piece ? end(piece - 1) : 0, end(piece)};
  }
};

// The images whose columns' gradient is held at once: some parts of all samples, or one of some.
struct Slice {
  int first_part, parts;
  int64_t first_sample, samples;

  // The first and the last chunk may have slabs of other parts too.
  int first_chunk(const Tiling& t) const { return t.chunk_of(first_part, 0); }
  int chunks(const Tiling& t) const {
    return t.chunk_of(first_part + parts - 1, t.taps.value - 1) + 1 - first_chunk(t);
  }
};

}  // namespace matchops::deform_conv
