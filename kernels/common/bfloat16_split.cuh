// Tensor-core operands of 16 bits, for the operators that interpolate.
//
// A float is the sum of two bfloat16s, and a product takes three of the four terms, which is within
// about 6e-6. That is a quarter less work than common/mma.cuh, whose accuracy no interpolated
// result needs. The lookup's gradient for its coordinates is made of differences of such products,
// which on smooth features are much smaller than they are, so it takes two more terms.
#pragma once

#include "common/vector.cuh"

namespace matchops {

using Words = Vector<uint32_t, 4>;

template <class T>
constexpr bool kSplit = std::is_same_v<T, float>;

// The channels in 16 bytes.
template <class T>
constexpr int kVector = 16 / sizeof(T);

// Two 16-bit numbers in one register. For float a second register has their remainders.
template <class T>
struct PackedPair {
  uint32_t high, low;

  static __device__ __forceinline__ PackedPair rounded(float a, float b) {
    if constexpr (!kSplit<T>) {
      return {ptx::pack<T>(a, b)};
    } else {
      const uint32_t high = ptx::pack_saturated(a, b);
      return {high, ptx::pack<BFloat16>(a - bit_cast<float>(high << 16),
                                        b - bit_cast<float>(high & 0xffff0000u))};
    }
  }

  // Element i of one vector and element j of another. Conversions are slow on some devices, so a
  // float is cut; the other operand being rounded keeps the product unbiased.
  static __device__ __forceinline__ PackedPair of(const Words& first, int i, const Words& second,
                                                  int j) {
    if constexpr (!kSplit<T>) {
      const uint32_t selector = (i % 2 ? 0x32 : 0x10) | (j % 2 ? 0x7600 : 0x5400);
      return {__byte_perm(first.value[i / 2], second.value[j / 2], selector)};
    } else {
      const uint32_t a = first.value[i], b = second.value[j];
      return {__byte_perm(a, b, 0x7632), ptx::pack<BFloat16>(rest(a), rest(b))};
    }
  }

  // What these two parts, made by `of`, leave out of the floats a and b.
  __device__ __forceinline__ uint32_t remainder(uint32_t a, uint32_t b) const {
    return ptx::pack<BFloat16>(rest(a) - bit_cast<float>(low << 16),
                               rest(b) - bit_cast<float>(low & 0xffff0000u));
  }

 private:
  static __device__ __forceinline__ float rest(uint32_t bits) {
    return bit_cast<float>(bits) - bit_cast<float>(bits & 0xffff0000u);
  }
};

// A left operand of 16 x 16 numbers, in the register order of ptx::mma.
template <class T>
struct SplitLeft {
  PackedPair<T> part[4];

  // Adds the product of the high parts to `sum`, and the two small terms to `small`.
  __device__ __forceinline__ void multiply(float (&sum)[4], float (&small)[4],
                                           const PackedPair<T>& b0, const PackedPair<T>& b1) const {
    using Element = std::conditional_t<kSplit<T>, BFloat16, T>;
    const uint32_t high[4] = {part[0].high, part[1].high, part[2].high, part[3].high};
    ptx::mma<Element>(sum, high, b0.high, b1.high);
    if constexpr (kSplit<T>) {
      const uint32_t low[4] = {part[0].low, part[1].low, part[2].low, part[3].low};
      ptx::mma<Element>(small, low, b0.high, b1.high);
      ptx::mma<Element>(small, high, b0.low, b1.low);
    }
  }

  // Adds what `multiply` left out of the product with four floats, of which b0 and b1 are made.
  __device__ __forceinline__ void refine(float (&small)[4], const PackedPair<T>& b0,
                                         const PackedPair<T>& b1, const Words& b) const {
    ptx::mma<BFloat16>(small, {part[0].low, part[1].low, part[2].low, part[3].low}, b0.low, b1.low);
    ptx::mma<BFloat16>(small, {part[0].high, part[1].high, part[2].high, part[3].high},
                       b0.remainder(b.value[0], b.value[1]), b1.remainder(b.value[2], b.value[3]));
  }
};

}  // namespace matchops
