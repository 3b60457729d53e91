// Farthest point sampling: from a start, always the point that is farthest from all those taken.
//
// Each point keeps its clearance, the scaled square to the nearest point taken, as Bits. Of equal
// clearances the lowest index wins.
#pragma once

#include "clouds/shared/distance.h"
#include "common/context.h"
#include "common/integer.h"

namespace matchops::farthest {

using clouds::Bits;
using clouds::bits_of;
using clouds::Cloud;
using clouds::IndexedPoint;
using clouds::Point;
using clouds::Scale;

// The clearance of padding, and of a point that has been taken.
constexpr int kTaken = -1;

struct ForwardParams {
  int64_t batch;
  Cloud cloud;
  int count;
  const int64_t* starts;  // [B], on the cloud's device and unchecked; null if all are `start`
  int64_t start;
  int64_t* index;  // [B, count], dense

  MATCHOPS_INLINE int64_t start_of(int64_t sample) const { return starts ? starts[sample] : start; }

  // How many points a sample gives. The rest of its indices are -1.
  MATCHOPS_INLINE int picks(int64_t sample, bool finite) const {
    const int length = cloud.length(sample);
    if (!finite || !cloud.length_in_range(sample) || !inside<int64_t>(start_of(sample), length)) {
      return 0;
    }
    return length < count ? length : count;
  }

  // The start's is above infinity, so that it is taken first.
  template <class W>
  MATCHOPS_INLINE Bits<W> first_clearance(int64_t sample, int point) const {
    if (point >= cloud.length(sample)) return kTaken;
    return clouds::kInfinityBits<W> + (point == start_of(sample));
  }

  template <class Function>
  void dispatch(Function&& function) const {
    cloud.dtype == DType::float64 ? function(double{}) : function(float{});
  }
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);

}  // namespace matchops::farthest
