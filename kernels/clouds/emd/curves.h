// Whether a cloud lies along curves, for which auction.h has a schedule of its own.
//
// In the order of a k-d tree, each of the eight pieces of an aligned stretch of a curve is about an
// eighth as long as the stretch. One of a surface is a third as long, and one of a far cluster much
// shorter. Larger pieces count too, as a line with noise around it is a curve only from afar.
#pragma once

#include "clouds/emd/costs.h"

namespace matchops::emd {

// box_of(tile) is that of 32 points, and sum(count, term) adds up term(0) to term(count - 1).
template <class W, class BoxOfTile, class Sum>
MATCHOPS_LOCAL bool lies_along_curves(int whole_tiles, BoxOfTile&& box_of, Sum&& sum) {
  constexpr int kPieces = 8, kLeastStretches = 4;
  // The first and the last of such a run of tiles are in opposite corners of its box.
  const auto length = [&](int first, int tiles) {
    Box<W> box = box_of(first);
    box.include(box_of(first + tiles - 1));
    return reach(box.high - box.low);
  };
  for (int tiles = 1; kLeastStretches * kPieces * tiles <= whole_tiles; tiles *= 4) {
    const int pieces = whole_tiles / (kPieces * tiles) * kPieces;
    const int on_curves = sum(pieces, [&](int piece) -> int {
      const W own = length(piece * tiles, tiles);
      const W all = length(piece / kPieces * kPieces * tiles, kPieces * tiles);
      return (4 * own < all) & (all < 20 * own);
    });
    if (3 * on_curves > 2 * pieces) return true;
  }
  return false;
}

}  // namespace matchops::emd
