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

// The same in global memory, where the compiler is apt to split the store into its elements.
template <class T, int kSize>
__device__ __forceinline__ void store_global(T* to, const Vector<T, kSize>& vector) {
  if constexpr (kSize == 1) {
    *to = vector.value[0];
  } else if constexpr (sizeof(vector) > 16) {
    using Halves = Vector<Vector<T, kSize / 2>, 2>;
    store_global(to, bit_cast<Halves>(vector).value[0]);
    store_global(to + kSize / 2, bit_cast<Halves>(vector).value[1]);
  } else {
    ptx::store_words(to, bit_cast<Vector<uint32_t, sizeof(vector) / 4>>(vector).value);
  }
}

template <class T, int kSize, int kCount>
__device__ __forceinline__ auto flatten(const Vector<T, kSize> (&vectors)[kCount]) {
  Vector<T, kSize * kCount> all;
#pragma unroll
  for (int i = 0; i < kSize * kCount; ++i) all.value[i] = vectors[i / kSize].value[i % kSize];
  return all;
}

// A Vector to read from. It keeps half types in pairs, which the compiler would split and rejoin.
template <class T, int kSize>
struct Packed {
  static constexpr bool kPairs = sizeof(T) == 2 && kSize > 1;
  using Words = std::conditional_t<kPairs, Vector<uint32_t, (kSize + 1) / 2>, Vector<T, kSize>>;

  Words words;

  static __device__ __forceinline__ Packed load(const void* from) {
    return {*static_cast<const Words*>(from)};
  }

  __device__ __forceinline__ Wide<T> operator[](int i) const {
    if constexpr (!kPairs) {
      return widen(words.value[i]);
    } else if constexpr (std::is_same_v<T, Half>) {
      const auto pair = bit_cast<__half2>(words.value[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      return bit_cast<float>(i % 2 ? words.value[i / 2] & 0xffff0000u : words.value[i / 2] << 16);
    }
  }
};

// Calls `function` with an integral_constant: kSize if `wide`, or else 1.
template <int kSize, class Function>
__device__ __forceinline__ void dispatch_width(bool wide, Function&& function) {
  if (wide) {
    function(std::integral_constant<int, kSize>{});
  } else {
    function(std::integral_constant<int, 1>{});
  }
}

template <class T, int kSize>
__device__ __forceinline__ Vector<T, kSize> narrow(const Wide<T> (&values)[kSize]) {
  Vector<T, kSize> vector;
  if constexpr (sizeof(T) == 2 && kSize % 2 == 0) {
    uint32_t pairs[kSize / 2];
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) pairs[i] = ptx::pack<T>(values[2 * i], values[2 * i + 1]);
    memcpy(&vector, pairs, sizeof(vector));
  } else {
#pragma unroll
    for (int i = 0; i < kSize; ++i) vector.value[i] = narrow<T>(values[i]);
  }
  return vector;
}

// One copy from global to shared memory: of zeros if not `valid`, and none at all if not `wanted`.
struct Copy {
  char* to;
  const char* from;
  bool valid;
  bool wanted = true;
};

// Starts the copies describe(0) .. describe(kCount - 1), of kBytes each. They are complete after
// ptx::wait_copies. There is no asynchronous copy of two bytes, so those go through registers,
// with all loads ahead of the first store so that their latencies overlap.
template <int kBytes, int kCount, bool kBypass = false, class Describe>
__device__ __forceinline__ void start_copies(Describe&& describe) {
  if constexpr (kBytes >= 4) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Copy copy = describe(i);
      ptx::copy_async<kBytes, kBypass>(copy.to, copy.from, copy.valid, copy.wanted);
    }
  } else {
    uint32_t held[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Copy copy = describe(i);
      held[i] = ptx::load_if<uint16_t>(copy.wanted & copy.valid, copy.from);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Copy copy = describe(i);
      ptx::store_shared_if<uint16_t>(copy.wanted, copy.to, held[i]);
    }
  }
}

}  // namespace matchops
