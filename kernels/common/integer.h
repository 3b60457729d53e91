// Integer arithmetic for indices.
#pragma once

#include <cstdint>

#include "common/scalar.h"

namespace matchops {

// For a >= 0 and b > 0.
template <class A, class B>
MATCHOPS_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
MATCHOPS_INLINE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// The least n with 2^n >= a.
MATCHOPS_INLINE constexpr int ceil_log2(int64_t a) {
  int n = 0;
  while ((int64_t{1} << n) < a) ++n;
  return n;
}

// The remainder in [0, b), for a of either sign.
MATCHOPS_INLINE constexpr int64_t floor_mod(int64_t a, int64_t b) { return (a % b + b) % b; }

// 0 <= index < size, in one comparison.
template <class Index>
MATCHOPS_INLINE constexpr bool inside(Index index, Index size) {
  return std::make_unsigned_t<Index>(index) < std::make_unsigned_t<Index>(size);
}

// data + index * pitch, for an index >= 0 and a pitch of under 4 GiB. A GPU takes one instruction.
template <class T>
MATCHOPS_INLINE T* stepped(T* data, int index, int pitch) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  const uint64_t bytes = uint64_t{uint32_t(index)} * (uint32_t(pitch) * uint32_t{sizeof(T)});
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + bytes);
}

// A divisor prepared on the host, so that the device divides numbers in [0, 2^31) by multiplying
// (Granlund and Montgomery, "Division by invariant integers using multiplication", 1994).
struct Divisor {
  int value = 1;
  uint32_t magic = 0;
  int shift = 0;

  constexpr Divisor() = default;

  MATCHOPS_INLINE constexpr explicit Divisor(int64_t divisor)
      : value(int(divisor)), shift(ceil_log2(divisor)) {
    magic = uint32_t((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  MATCHOPS_INLINE int divide(int n) const {
    return int((uint32_t(uint64_t{uint32_t(n)} * magic >> 32) + uint32_t(n)) >> shift);
  }

  // Returns n % value and leaves n / value in n: takes the fastest coordinate off a flat index.
  MATCHOPS_INLINE int peel(int& n) const {
    const int quotient = divide(n), remainder = n - quotient * value;
    n = quotient;
    return remainder;
  }
};

// The same for an index that may not fit 32 bits.
MATCHOPS_INLINE int64_t peel(int64_t& n, int64_t size) {
  const int64_t quotient = (n | size) >> 32 ? n / size : uint32_t(n) / uint32_t(size);
  const int64_t remainder = n - quotient * size;
  n = quotient;
  return remainder;
}

}  // namespace matchops
