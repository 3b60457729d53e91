// The softmax of a few numbers, for the CPU and the GPU.
#pragma once

#include <cmath>

#include "common/scalar.h"

namespace matchops {

template <class W>
struct alignas(2 * sizeof(W)) Softmax {
  W largest, inverse_sum;

  template <class Logit>
  static MATCHOPS_INLINE Softmax of(Logit&& logit_of, int count) {
    W largest = -INFINITY, sum = 0;
    for (int i = 0; i < count; ++i) {
      const W logit = logit_of(i);
      largest = logit > largest ? logit : largest;
    }
    for (int i = 0; i < count; ++i) sum += std::exp(logit_of(i) - largest);
    return {largest, 1 / sum};
  }

  MATCHOPS_INLINE W operator()(W logit) const { return std::exp(logit - largest) * inverse_sum; }
};

}  // namespace matchops
