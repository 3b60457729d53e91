// Several lookups in one pyramid, whose backward passes one launch serves.
#pragma once

#include <stdexcept>
#include <vector>

#include "common/tensor.h"

namespace matchops {

struct Lookups {
  static constexpr int kMost = 24;  // kernel arguments have room for these; see grad_accumulator.py

  struct Lookup {
    Map position, grad_out;
  };

  int count;
  Lookup each[kMost];  // whose positions have one dtype

  MATCHOPS_INLINE DType position_dtype() const { return each[0].position.dtype; }

  // From the position and the result's gradient of one lookup after another.
  static Lookups of(const std::vector<Tensor>& tensors) {
    Lookups all{int(tensors.size() / 2)};
    if (all.count > kMost) throw std::logic_error("matchops: too many lookups for one launch");
    for (int k = 0; k < all.count; ++k) {
      all.each[k] = {Map::of(tensors[2 * k]), Map::of(tensors[2 * k + 1])};
    }
    return all;
  }
};

}  // namespace matchops
