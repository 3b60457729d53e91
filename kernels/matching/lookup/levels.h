// The levels of a pyramid, whose cells lie one after another in a single row.
#pragma once

#include "common/tensor.h"

namespace matchops::lookup {

constexpr int kMaxLevels = 16;

struct Level {
  int height, width;  // both zero if either is
  int first_cell;

  // The level as a map of its own.
  MATCHOPS_INLINE Map in(Map row) const {
    row.data = static_cast<char*>(row.data) + first_cell * row.x * size_of(row.dtype);
    row.y = width * row.x;
    return row;
  }
};

struct Levels {
  int levels;
  Level level[kMaxLevels];
  int cells;  // of all levels

  static Levels of(int64_t finest_height, int64_t finest_width, int count) {
    Levels all{count};
    for (int l = 0; l < count; ++l) {
      const int height = int(finest_height >> l), width = int(finest_width >> l);
      all.level[l] = {width ? height : 0, height ? width : 0, all.cells};
      all.cells += height * width;
    }
    return all;
  }
};

}  // namespace matchops::lookup
