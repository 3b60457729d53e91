// Functions that are within a few units in the last place, for a scalar on the GPU or a
// Simd::Vector on the CPU. Numbers too small to be normal may count as zero.
#pragma once

#include <cmath>

#if defined(__x86_64__) && !defined(__CUDACC__)
#include <immintrin.h>
#endif

#include "common/scalar.h"

namespace matchops::fast {

#ifdef __CUDACC__

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class W>
__device__ __forceinline__ W min(W a, W b) {
  return fmin(a, b);
}

__device__ __forceinline__ double exp2(double x) { return ::exp2(x); }
__device__ __forceinline__ double sqrt(double x) { return ::sqrt(x); }
__device__ __forceinline__ double rsqrt(double x) { return ::rsqrt(x); }

#else

template <class V>
using Element = std::decay_t<decltype(V{}[0])>;

// The signed integers of the same size.
template <class V>
using Bits = decltype(V{} < V{});

// 2^x, for x <= 100.
template <class V>
inline V exp2(V x) {
  using W = Element<V>;
  constexpr bool kFloat = sizeof(W) == 4;
  constexpr int kFraction = kFloat ? 23 : 52, kBias = kFloat ? 127 : 1023,
                kDegree = kFloat ? 6 : 12;
  // Adding this leaves the nearest integer, as a biased exponent, in the low bits.
  constexpr W kMagic = W(3 * (int64_t{1} << (kFraction - 1)) + kBias);
  x = x > -kBias ? x : V{} - kBias;
  const V rounded = x + kMagic, rest = x - (rounded - kMagic);
  double coefficient = 1;  // of Taylor's series
  for (int n = 1; n <= kDegree; ++n) coefficient *= M_LN2 / n;
  V series = V{} + W(coefficient);
#pragma GCC unroll 12
  for (int n = kDegree; n > 0; --n) series = series * rest + W(coefficient *= n / M_LN2);
  return series * V(Bits<V>(rounded) << kFraction);
}

template <class V>
inline V min(V a, V b) {
  return a < b ? a : b;
}

// The compiler makes one instruction of this.
template <class V>
inline V sqrt(V x) {
  for (unsigned lane = 0; lane < sizeof(x) / sizeof(x[0]); ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// For a normal x > 0: a guess from its bits, and Newton's method.
template <class V>
inline V rsqrt(V x) {
  using W = Element<V>;
  constexpr bool kFloat = sizeof(W) == 4;
  constexpr auto kGuess = Element<Bits<V> >(kFloat ? 0x5f375a86 : 0x5fe6eb50c7b537a9);
  V root = V(kGuess - (Bits<V>(x) >> 1));
  const V half = x * W(0.5);
#pragma GCC unroll 4
  for (int i = 0; i < (kFloat ? 3 : 4); ++i) root *= W(1.5) - half * root * root;
  return root;
}

#ifdef __x86_64__
// AVX-512 has a guess of 14 bits, which leaves one step.
using Floats16 = float __attribute__((vector_size(64)));

__attribute__((target("avx512f"))) inline Floats16 rsqrt(Floats16 x) {
  const Floats16 root = _mm512_maskz_rsqrt14_ps(0xffff, x);
  return root + 0.5f * root * (1 - x * root * root);
}
#endif

#endif

}  // namespace matchops::fast
