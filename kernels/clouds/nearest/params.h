// For each point of x the nearest of y, and for the Chamfer distance the other way round too.
// The clouds have up to three dimensions; ../neighbours serves the others.
#pragma once

#include "clouds/shared/cloud.h"
#include "common/context.h"

namespace matchops::nearest {

using clouds::Box;
using clouds::Cloud;
using clouds::IndexedPoint;
using clouds::Point;
using clouds::State;

// Results are dense and of the clouds' Wide type. With both ways, those of y follow those of x.
struct ForwardParams : clouds::Clouds {
  int ways;        // 1 or 2
  int64_t* index;  // [B, N] or [B, N + M]
  void* distance;  // the same; with both ways it is scratch memory
  void* cost;      // [B], with both ways

  MATCHOPS_INLINE int row() const { return side[0].size + (ways - 1) * side[1].size; }

  MATCHOPS_INLINE int larger_size() const {
    return side[0].size > side[1].size ? side[0].size : side[1].size;
  }

  MATCHOPS_INLINE int64_t place(int64_t sample, int way, int point) const {
    return sample * row() + way * side[0].size + point;
  }

  template <class W>
  MATCHOPS_INLINE void write(int64_t sample, int way, int point, W apart, int other) const {
    index[place(sample, way, point)] = other;
    static_cast<W*>(distance)[place(sample, way, point)] = apart;
  }

  // For padding, and for all of a sample that is not valid. An empty cloud is infinitely far.
  template <class W>
  MATCHOPS_INLINE void write_none(int64_t sample, int way, int point, State state) const {
    const W unmatched = state == State::invalid ? NAN : INFINITY;
    write<W>(sample, way, point, point < side[way].length(sample) ? unmatched : 0, -1);
  }

  // sum(way) adds up that way's distances.
  template <class W, class Sum>
  MATCHOPS_INLINE W chamfer(int64_t sample, State state, Sum&& sum) const {
    if (state == State::invalid) return NAN;
    if (state == State::empty)
      return side[0].length(sample) || side[1].length(sample) ? INFINITY : 0;
    const double there = sum(0) / side[0].length(sample);
    return W(there + sum(1) / side[1].length(sample));
  }
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);

}  // namespace matchops::nearest
