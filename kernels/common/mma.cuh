// Tensor-core products that are as accurate as their element type asks.
//
// Half types multiply exactly. TF32 keeps only 11 bits of a float, x = high + low, so float adds
// the missing terms of a * b = a.high * b.high + (a.high * b.low + a.low * b) with one more
// instruction: they are 2^-11 of the product, and bfloat16 with twice the depth holds both well
// enough. The result is within about 2e-6. An infinite operand has no low part and gives NaN.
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
  uint32_t parts[4];  // float only

  __device__ explicit Left(const uint32_t (&a)[4]) : value{a[0], a[1], a[2], a[3]} {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Split split(value[i]);
        parts[i] = ptx::pack_saturated(split.high, split.low);
      }
    }
  }

  // sum += this * b, which for float is only the product of the high parts.
  __device__ void multiply(float (&sum)[4], uint32_t b0, uint32_t b1) const {
    ptx::mma<T>(sum, value, b0, b1);
  }

  // sum += what `multiply` left out.
  __device__ void correct(float (&sum)[4], uint32_t b0, uint32_t b1) const {
    if constexpr (std::is_same_v<T, float>) {
      const Split x(b0), y(b1);
      ptx::mma<BFloat16>(sum, parts, ptx::pack_saturated(x.low, x.whole),
                         ptx::pack_saturated(y.low, y.whole));
    }
  }
};

}  // namespace matchops::mma
