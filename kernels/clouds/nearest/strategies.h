// The CUDA kernels of the search for clouds in up to three dimensions.
#pragma once

#include "clouds/nearest/params.h"
#include "clouds/shared/index.h"

namespace matchops::nearest {

constexpr int kAveragedTogether = 2048;  // the points of each cloud that a block sums at once
constexpr int kMaxParts = 128;           // the blocks that sum a sample's distances

template <class W>
struct SearchArgs {
  ForwardParams p;
  clouds::Indices<W> indices;
  // For the Chamfer distance.
  bool small;    // whether the search's last block for a sample averages it, which saves a launch
  double* sums;  // otherwise [B, kMaxParts, 2]

  MATCHOPS_INLINE clouds::Scale<W> scale(int64_t sample) const {
    const auto x = indices.side[0].reach[sample], y = indices.side[1].reach[sample];
    return clouds::Scale<W>::of(x > y ? x : y);
  }
};

template <class W>
void search_in_packets(const Context& context, const SearchArgs<W>& args);

// After that search, turns large clouds' distances into the Chamfer distance.
template <class W>
void average_distances(const Context& context, const SearchArgs<W>& args);

}  // namespace matchops::nearest
