// Moving several elements with one instruction.
#pragma once

#include "common/ptx.cuh"

namespace matchops {

template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Vector {
  T value[kSize];
};

template <int kSize, class T>
__device__ __forceinline__ Vector<T, kSize> load(const T* from) {
  return *reinterpret_cast<const Vector<T, kSize>*>(from);
}

template <class T, int kSize>
__device__ __forceinline__ void store(T* to, const Vector<T, kSize>& vector) {
  *reinterpret_cast<Vector<T, kSize>*>(to) = vector;
}

// Calls `function` with an integral_constant: kSize if `wide`, or else 1.
template <int kSize, class Function>
__device__ __forceinline__ void dispatch_width(bool wide, Function&& function) {
  if (wide) {
    function(std::integral_constant<int, kSize>{});
  } else {
    function(std::integral_constant<int, 1>{});
  }
}

// One copy from global to shared memory: of zeros if not `valid`, and none at all if not `wanted`.
template <class T>
struct Copy {
  T* to;
  const T* from;
  bool valid;
  bool wanted = true;
};

// Starts the copies describe(0) .. describe(kCount - 1), of kSize elements each. They are complete
// after ptx::wait_copies. There is no asynchronous copy of two bytes, so those go through
// registers, with all loads ahead of the first store so that their latencies overlap.
template <class T, int kSize, int kCount, class Describe>
__device__ __forceinline__ void start_copies(Describe&& describe) {
  constexpr int kBytes = sizeof(T) * kSize;
  if constexpr (kBytes >= 4) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Copy<T> copy = describe(i);
      if (copy.wanted) ptx::copy_async<kBytes>(copy.to, copy.from, copy.valid ? kBytes : 0);
    }
  } else {
    uint16_t held[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Copy<T> copy = describe(i);
      held[i] = copy.wanted && copy.valid ? __ldg(&copy.from->bits) : 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Copy<T> copy = describe(i);
      if (copy.wanted) copy.to->bits = held[i];
    }
  }
}

}  // namespace matchops
