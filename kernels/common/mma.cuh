// Tensor-core products that are as accurate as their element type asks.
//
// Half types multiply exactly. TF32 keeps only 11 bits of a float, x = high + low, so float adds
// the missing terms of a * b = a.high * b.high + (a.high * b.low + a.low * b) with one more
// instruction: they are 2^-11 of the product, and bfloat16 with twice the depth holds both well
// enough. The result is within about 1e-6. An infinite operand has no low part and gives NaN.
#pragma once

#include "common/ptx.cuh"

namespace matchops::mma {

struct Split {
  float whole, high, low;

  __device__ explicit Split(uint32_t bits)
      : whole(bit_cast<float>(bits)),
        high(bit_cast<float>(bits & 0xffffe000u)),
        low(whole - high) {}
};

// A left operand of 16 rows by 32 bytes, in the register order of ptx::mma.
template <class T>
struct Left {
  uint32_t value[4];

  __device__ Left(uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3) : value{a0, a1, a2, a3} {}

  __device__ void multiply_into(float (&sum)[4], uint32_t b0, uint32_t b1) const {
    ptx::mma<T>(sum, value, b0, b1);
  }
};

template <>
struct Left<float> {
  uint32_t value[4], parts[4];

  __device__ Left(uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3) : value{a0, a1, a2, a3} {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Split a(value[i]);
      parts[i] = ptx::pack<BFloat16>(a.high, a.low);
    }
  }

  __device__ void multiply_into(float (&sum)[4], uint32_t b0, uint32_t b1) const {
    const Split x(b0), y(b1);
    ptx::mma<float>(sum, value, b0, b1);
    ptx::mma<BFloat16>(sum, parts, ptx::pack<BFloat16>(x.low, x.whole),
                       ptx::pack<BFloat16>(y.low, y.whole));
  }
};

// sum += a0 * b[0:2] + a1 * b[2:4]: a product 64 bytes deep.
template <class T>
__device__ __forceinline__ void multiply(float (&sum)[4], const Left<T>& a0, const Left<T>& a1,
                                         const uint32_t (&b)[4]) {
  if constexpr (std::is_same_v<T, float>) {
    // Tensor cores truncate as they add, a bias that would grow with depth: add outside them.
    float product[4] = {};
    a0.multiply_into(product, b[0], b[1]);
    a1.multiply_into(product, b[2], b[3]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += product[i];
  } else {
    a0.multiply_into(sum, b[0], b[1]);
    a1.multiply_into(sum, b[2], b[3]);
  }
}

}  // namespace matchops::mma
