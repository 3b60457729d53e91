// A cell's channels in fours, which are one vector where the layout allows.
#pragma once

#include "common/vector.cuh"
#include "splat/params.h"

namespace matchops::splat {

// `left` is how many channels there are from here on. Those past them are zeros.
template <bool kVector, class T>
__device__ __forceinline__ Vector<Wide<T>, 4> load_quad(const T* from, int64_t stride, int left) {
  Vector<Wide<T>, 4> quad;
  if constexpr (kVector) {
    Packed<T, 4> packed{};
    if (left > 0) packed = packed.load(from);
#pragma unroll
    for (int c = 0; c < 4; ++c) quad.value[c] = packed[c];
  } else {
    T held[4] = {};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (c < left) held[c] = from[c * stride];
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) quad.value[c] = widen(held[c]);
  }
  return quad;
}

template <bool kVector, class T>
__device__ __forceinline__ void store_quad(T* to, int64_t stride, int left, const Vector<Wide<T>, 4>& quad) {
  if constexpr (kVector) {
    if (left > 0) store_global(to, narrow<T>(quad.value));
  } else {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (c < left) to[c * stride] = narrow<T>(quad.value[c]);
    }
  }
}

// kQuads of them from `channel` on, of any type and layout.
template <class W, int kQuads>
__device__ __forceinline__ void load_quads(Vector<W, 4> (&quads)[kQuads], const Problem& p,
                                           int64_t sample, int channel, int source) {
  dispatch_narrower<W>(p.value.dtype, [&](auto type) {
    const auto* from = p.value.at<decltype(type)>(sample, channel, source);
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      quads[q] = load_quad<false>(from + 4 * q * p.value.channel, p.value.channel, p.channels - channel - 4 * q);
    }
  });
}

}  // namespace matchops::splat
