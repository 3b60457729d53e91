// Which tiles of `first` have windows over which tiles of `second`, as a bit for each pair.
//
// A tile is 8 x 8 pixels, or cells of one level. A sample's tiles are numbered with the cells
// first, from the coarsest level to the finest, and then the pixels. Each has a row of bits, one
// for each tile of the other map.
#pragma once

#include "matching/lookup/params.h"

namespace matchops::lookup {

constexpr int kPairSide = 8, kPairTile = kPairSide * kPairSide;

struct Corner {
  int level;  // -1 for a tile of pixels
  int y, x;
};

struct TilePairs {
  int first_tile[kMaxLevels];  // of each level
  int cell_tiles, pixel_tiles;
  uint32_t* bits;

  explicit TilePairs(const Problem& p)
      : cell_tiles(0), pixel_tiles(tiles_in(p.height) * tiles_in(p.width)), bits(nullptr) {
    for (int l = p.levels - 1; l >= 0; --l) {
      first_tile[l] = cell_tiles;
      cell_tiles += tiles_in(p.level[l].height) * tiles_in(p.level[l].width);
    }
  }

  static MATCHOPS_INLINE int tiles_in(int length) { return ceil_div(length, kPairSide); }

  MATCHOPS_INLINE int tiles() const { return cell_tiles + pixel_tiles; }

  MATCHOPS_INLINE int words(int tile) const {
    return ceil_div(tile < cell_tiles ? pixel_tiles : cell_tiles, 32);
  }

  // The words in the rows before a tile's, for any tile up to tiles().
  MATCHOPS_INLINE int64_t words_before(int tile) const {
    const int cells = tile < cell_tiles ? tile : cell_tiles;
    return int64_t{cells} * words(0) + int64_t{tile - cells} * words(cell_tiles);
  }

  MATCHOPS_INLINE uint32_t* row(int64_t sample, int tile) const {
    return bits + sample * words_before(tiles()) + words_before(tile);
  }

  MATCHOPS_INLINE Corner corner(const Problem& p, int tile) const {
    int level = tile < cell_tiles ? 0 : -1;
    while (level >= 0 && tile < first_tile[level]) ++level;
    tile -= level < 0 ? cell_tiles : first_tile[level];
    const int across = tiles_in(level < 0 ? p.width : p.level[level].width);
    return {level, tile / across * kPairSide, tile % across * kPairSide};
  }
};

// Sets the bits, which must be zero.
void mark_pairs(const Context& context, const SumParams& params, const TilePairs& pairs);

}  // namespace matchops::lookup
