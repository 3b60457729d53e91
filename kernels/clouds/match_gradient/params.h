// The gradients of distances from each point to one of the other cloud, which an index names.
#pragma once

#include "clouds/shared/cloud.h"
#include "common/context.h"
#include "common/integer.h"

namespace matchops::match_gradient {

using clouds::Cloud;
using clouds::Point;
using clouds::State;

// What a match adds to the gradient of its own point, and takes from that of the other.
template <class W>
struct Term {
  Point<W> slope;
  int other;  // or -1
};

struct BackwardParams : clouds::Clouds {
  bool both;  // whether y has matches too, after those of x, and each cloud's are averaged
  const int64_t* index;  // dense, and unchecked
  const void* grad;      // of the distances, in the clouds' Wide type
  int64_t grad_stride[2];
  void* result[2];  // dense, and like the clouds; either may be null

  MATCHOPS_INLINE bool has_matches(int way) const { return way == 0 || both; }

  // A point that counts and has no match is one of an invalid sample, and gives NaN.
  template <class W>
  MATCHOPS_INLINE Term<W> term(int64_t sample, int way, int point) const {
    const int length = side[way].length(sample);
    if (!has_matches(way) || point >= length || state(sample) == State::empty) return {{}, -1};
    const int64_t other =
        index[sample * (side[0].size + both * side[1].size) + way * side[0].size + point];
    if (!inside<int64_t>(other, side[!way].length(sample))) return {{NAN, NAN, NAN}, -1};
    const W upstream =
        static_cast<const W*>(grad)[sample * grad_stride[0] + point * grad_stride[1]];
    const W factor = both ? upstream / length : upstream;
    const Point<W> apart =
        side[way].point<W>(sample, point) - side[!way].point<W>(sample, int(other));
    if (squared) return {apart * (2 * factor), int(other)};
    // The difference is scaled first, as its square could underflow.
    const W most = reach(apart);
    if (most == 0) return {{}, int(other)};
    const Point<W> direction{apart.x / most, apart.y / most, apart.z / most};
    return {direction * (factor / std::sqrt(direction.dot(direction))), int(other)};
  }

  // `taken` is the sum of the slopes of the matches that end at the point.
  template <class W>
  MATCHOPS_INLINE void write(int64_t sample, int way, int point, const Point<W>& taken) const {
    const Cloud& cloud = side[way];
    const Point<W> sum =
        point < cloud.length(sample) ? term<W>(sample, way, point).slope - taken : Point<W>{};
    dispatch_narrower<W>(cloud.dtype, [&](auto type) {
      using T = decltype(type);
      T* to = static_cast<T*>(result[way]) + (sample * cloud.size + point) * cloud.dims;
      to[0] = narrow<T>(sum.x);
      if (cloud.dims > 1) to[1] = narrow<T>(sum.y);
      if (cloud.dims > 2) to[2] = narrow<T>(sum.z);
    });
  }
};

void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);

}  // namespace matchops::match_gradient
