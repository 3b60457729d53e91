// The four element types, their conversions, and dispatch from a run-time DType to a C++ type.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define MATCHOPS_INLINE __host__ __device__ __forceinline__
#define MATCHOPS_LOCAL __device__ __forceinline__  // for the processor that a file is written for
#define MATCHOPS_UNROLL _Pragma("unroll")
#else
#define MATCHOPS_UNROLL _Pragma("GCC unroll 8")
#define MATCHOPS_INLINE inline
#define MATCHOPS_LOCAL inline
#endif

namespace matchops {

// The order is that of DTYPES in ops/_runtime/native.py.
enum class DType { float64, float32, float16, bfloat16 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which sums of T are kept.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr DType wide(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

MATCHOPS_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

template <class To, class From>
MATCHOPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The host conversions have no branches, so that loops over them vectorise on any processor.

MATCHOPS_INLINE double widen(double value) { return value; }
MATCHOPS_INLINE float widen(float value) { return value; }
MATCHOPS_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

MATCHOPS_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t magnitude = value.bits & 0x7fffu;
  const uint32_t rebias = (magnitude >= 0x7c00u ? 224u : 112u) << 23;
  const uint32_t normal = (magnitude << 13) + rebias;
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  const uint32_t is_subnormal = 0u - (magnitude < 0x400u);
  const uint32_t sign = (value.bits & 0x8000u) << 16;
  return bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
#endif
}

// Rounds to nearest, ties to even.
template <class T>
MATCHOPS_INLINE T narrow(Wide<T> value) {
  return value;
}

template <>
MATCHOPS_INLINE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  return {uint16_t((bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : rounded)};
#endif
}

template <>
MATCHOPS_INLINE Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  const uint32_t is_subnormal = 0u - (magnitude < (113u << 23));
  const uint32_t finite = (subnormal & is_subnormal) | (normal & ~is_subnormal);
  const uint32_t limit = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return {uint16_t((bits >> 16 & 0x8000u) | (finite < limit ? finite : limit))};
#endif
}

// Calls `function` with a value of the type that `dtype` names, for all types but float64.
template <class Function>
void dispatch_up_to_float32(DType dtype, Function&& function) {
  switch (dtype) {
    case DType::float32:
      return function(float{});
    case DType::float16:
      return function(Half{});
    case DType::bfloat16:
      return function(BFloat16{});
    default:
      throw std::logic_error("matchops: this kernel has no float64 form");
  }
}

// Calls `function` with a value of the type that `dtype` names.
template <class Function>
void dispatch(DType dtype, Function&& function) {
  if (dtype == DType::float64) return function(double{});
  dispatch_up_to_float32(dtype, function);
}

// For a tensor that holds either T or Wide<T>: calls `function` with a value of the one it holds.
template <class T, class Function>
MATCHOPS_INLINE void dispatch_same_or_wide(DType dtype, Function&& function) {
  if constexpr (sizeof(T) == 2) {
    if (dtype == DType::float32) return function(float{});
  }
  function(T{});
}

// For a tensor whose Wide is W: calls `function` with a value of the type that it holds.
template <class W, class Function>
MATCHOPS_INLINE void dispatch_narrower(DType dtype, Function&& function) {
  if constexpr (sizeof(W) == 4) {
    if (dtype == DType::float16) return function(Half{});
    if (dtype == DType::bfloat16) return function(BFloat16{});
  }
  function(W{});
}

// Element `offset` of such a tensor.
template <class W>
MATCHOPS_INLINE W load_as(const void* data, DType dtype, int64_t offset) {
  W value;
  dispatch_narrower<W>(
      dtype, [&](auto type) { value = widen(static_cast<const decltype(type)*>(data)[offset]); });
  return value;
}

template <class W>
MATCHOPS_INLINE void store_as(void* data, DType dtype, int64_t offset, W value) {
  dispatch_narrower<W>(dtype, [&](auto type) {
    static_cast<decltype(type)*>(data)[offset] = narrow<decltype(type)>(value);
  });
}

}  // namespace matchops
