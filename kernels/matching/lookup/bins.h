// The windows, sorted by their first cell, so that a cell can gather from those that cover it.
//
// Window (sample * levels + level) * H * W + pixel is in bin (row, column) of its level if it
// begins at cell (row, column) - (side - 1). So cell (y, x) is covered by the `side` bins from
// column x on, in each of the `side` rows from y on. Within a bin the windows are in the order of
// their numbers.
#pragma once

#include "matching/lookup/params.h"

namespace matchops::lookup {

struct WindowBins {
  int first_of[kMaxLevels];  // within a sample
  int per_sample;
  const int* begins;  // of each bin in the next two
  const int* windows;
  const int* labels;  // one more than the bin

  explicit WindowBins(const Problem& p) : per_sample(0) {
    for (int l = 0; l < p.levels; ++l) {
      first_of[l] = per_sample;
      if (p.level[l].height) per_sample += rows(p, l) * columns(p, l);
    }
  }

  static MATCHOPS_INLINE int rows(const Problem& p, int l) {
    return p.level[l].height + p.across();
  }

  static MATCHOPS_INLINE int columns(const Problem& p, int l) {
    return p.level[l].width + p.across();
  }

  MATCHOPS_INLINE int at(const Problem& p, int sample, int l, int row, int column) const {
    return sample * per_sample + first_of[l] + row * columns(p, l) + column;
  }
};

WindowBins sort_windows(const Context& context, const Problem& problem);

}  // namespace matchops::lookup
