// A cell's channels in fours, which are one vector where the layout allows.
#pragma once

#include "common/vector.cuh"
#include "sampling/splat/params.h"

namespace matchops::splat {

// Channels c to c + 3. Those past `last` repeat it, or with vectors the last four.
template <bool kVector, class T>
__device__ __forceinline__ Vector<Wide<T>, 4> load_quad(const Field& field, int c, int last,
                                                        int index) {
  Vector<Wide<T>, 4> quad;
  if constexpr (kVector) {
    const auto packed = Packed<T, 4>::load(field.at<T>(0, index) + min(c, last - 3));
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.value[i] = packed[i];
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.value[i] = widen(*field.at<T>(min(c + i, last), index));
  }
  return quad;
}

template <bool kVector, class T>
__device__ __forceinline__ void store_quad(const Field& field, int c, int last, int index,
                                           const Vector<Wide<T>, 4>& quad) {
  if constexpr (kVector) {
    if (c <= last) store_global(field.at<T>(0, index) + c, narrow<T>(quad.value));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (c + i <= last) *field.at<T>(c + i, index) = narrow<T>(quad.value[i]);
    }
  }
}

}  // namespace matchops::splat
