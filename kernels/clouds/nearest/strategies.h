// The CUDA kernels of the search, and what they share: both clouds in compact tiles of 32 points,
// each with its box, in scratch memory.
#pragma once

#include "clouds/nearest/params.h"

namespace matchops::nearest {

constexpr int kTile = 32;

struct SampleStatus {
  int usable[2];
  int done;  // blocks of the search
};

template <class W>
struct Tiles {
  ForwardParams p;
  int count[2];              // of a cloud
  IndexedPoint<W>* entries;  // infinitely far, past a cloud's length
  Box<W>* boxes;
  int* keys;  // for the sort
  SampleStatus* progress;

  MATCHOPS_INLINE int64_t first(int64_t sample, int side) const {
    return sample * (count[0] + count[1]) + side * count[0];
  }
};

template <class W>
void sort_into_tiles(const Context& context, const Tiles<W>& tiles);

template <class W>
void search_tiles(const Context& context, const Tiles<W>& tiles);

}  // namespace matchops::nearest
