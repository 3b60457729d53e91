// One wrapper for each PTX instruction in use. Those in MATCHOPS_SM80 and MATCHOPS_SM90 trap in
// code for older architectures, so launchers must check DeviceInfo::arch.
#pragma once

#include <cstdint>

#include "common/scalar.h"

#if __CUDA_ARCH__ >= 800
#define MATCHOPS_SM80(...) asm volatile(__VA_ARGS__)
#else
#define MATCHOPS_SM80(...) __trap()
#endif
#if __CUDA_ARCH__ >= 900
#define MATCHOPS_SM90(...) asm volatile(__VA_ARGS__)
#else
#define MATCHOPS_SM90(...) __trap()
#endif

// Opens a scope whose one instruction runs only if the operand is not zero.
#define MATCHOPS_IF(operand) "{ .reg .pred p; setp.ne.u32 p, " operand ", 0; @p "

namespace matchops::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ char* shared_pointer(uint32_t address) {
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// Makes a value stay in a register. The assembler would rather compute it again at each use, even
// in an inner loop and from slow special registers. The whole warp must call this. A pointer must
// be to global memory.
template <class T>
__device__ __forceinline__ T pinned(T value) {
  if constexpr (std::is_pointer_v<T>) {
    value = reinterpret_cast<T>(pinned(reinterpret_cast<unsigned long long>(value)));
    __builtin_assume(__isGlobal(value));
    return value;
  } else {
    return __shfl_sync(~0u, value, threadIdx.x % 32);
  }
}

// A number that all lanes of the warp have, in a form that the assembler knows to be the same.
__device__ __forceinline__ int uniform(int number) { return __shfl_sync(~0u, number, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / 32); }

// The block's dynamic shared memory. The whole warp must call this, and best only once.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return shared_pointer(__shfl_sync(~0u, shared_address(memory), 0));
}

// Starts to fill kBytes of shared memory from global memory, or with zeros if not `valid`.
// Only 16 bytes can bypass L1, which is slow unless neighbouring copies land side by side.
template <int kBytes, bool kBypass = false>
__device__ __forceinline__ void copy_async(void* to, const void* from, bool valid, bool wanted) {
#define MATCHOPS_COPY(cache)                                                        \
  MATCHOPS_SM80(                                                                    \
      "{ .reg .pred zeros, p; setp.eq.u32 zeros, %3, 0; setp.ne.u32 p, %4, 0; "     \
      "@p cp.async." cache                                                          \
      ".shared.global.L2::128B [%0], [%1], %2, zeros; }" ::"r"(shared_address(to)), \
      "l"(from), "n"(kBytes), "r"(int{valid}), "r"(int{wanted}))
  if constexpr (kBypass) {
    MATCHOPS_COPY("cg");
  } else {
    MATCHOPS_COPY("ca");
  }
#undef MATCHOPS_COPY
}

// The bits of a T in global memory, or zero if not `wanted`. Written in C++, a run of these becomes
// a run of branches.
template <class T>
__device__ __forceinline__ uint32_t load_if(bool wanted, const void* from) {
  uint32_t bits = 0;
#define MATCHOPS_LOAD(type)                                       \
  asm volatile(MATCHOPS_IF("%2") "ld.global." type " %0, [%1]; }" \
               : "+r"(bits)                                       \
               : "l"(from), "r"(int{wanted}))
  if constexpr (sizeof(T) == 2) {
    MATCHOPS_LOAD("u16");
  } else {
    MATCHOPS_LOAD("u32");
  }
#undef MATCHOPS_LOAD
  return bits;
}

// Loads 16 bytes of global memory if `wanted`, and otherwise leaves `to` as it is.
__device__ __forceinline__ void load_words_if(bool wanted, uint32_t (&to)[4], const void* from) {
  asm volatile(MATCHOPS_IF("%5") "ld.global.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
               : "l"(from), "r"(int{wanted}));
}

__device__ __forceinline__ void load_words(uint32_t (&to)[4], const void* from) {
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

// Prefetches an address into L2.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// As load_if, from shared memory.
template <class T>
__device__ __forceinline__ uint32_t load_shared_if(bool wanted, const void* from) {
  uint32_t bits = 0;
#define MATCHOPS_LOAD(type)                                       \
  asm volatile(MATCHOPS_IF("%2") "ld.shared." type " %0, [%1]; }" \
               : "+r"(bits)                                       \
               : "r"(shared_address(from)), "r"(int{wanted}))
  if constexpr (sizeof(T) == 2) {
    MATCHOPS_LOAD("u16");
  } else {
    MATCHOPS_LOAD("u32");
  }
#undef MATCHOPS_LOAD
  return bits;
}

// Stores the low bits of a register as a T in shared memory, if `wanted`.
template <class T>
__device__ __forceinline__ void store_shared_if(bool wanted, void* to, uint32_t bits) {
#define MATCHOPS_STORE(type)                                                                 \
  asm volatile(MATCHOPS_IF("%2") "st.shared." type " [%0], %1; }" ::"r"(shared_address(to)), \
               "r"(bits), "r"(int{wanted}))
  if constexpr (sizeof(T) == 2) {
    MATCHOPS_STORE("u16");
  } else {
    MATCHOPS_STORE("u32");
  }
#undef MATCHOPS_STORE
}

// The same in global memory.
template <class T>
__device__ __forceinline__ void store_if(bool wanted, T* to, T value) {
  if constexpr (sizeof(T) == 2) {
    asm volatile(MATCHOPS_IF("%2") "st.global.u16 [%0], %1; }" ::"l"(to),
                 "h"(bit_cast<uint16_t>(value)), "r"(int{wanted}));
  } else {
    asm volatile(MATCHOPS_IF("%2") "st.global.u32 [%0], %1; }" ::"l"(to),
                 "r"(bit_cast<uint32_t>(value)), "r"(int{wanted}));
  }
}

template <int kCount>
__device__ __forceinline__ void store_words(void* global, const uint32_t (&words)[kCount]) {
  if constexpr (kCount == 4) {
    asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(global), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3]));
  } else if constexpr (kCount == 2) {
    asm volatile("st.global.v2.u32 [%0], {%1,%2};" ::"l"(global), "r"(words[0]), "r"(words[1]));
  } else {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(global), "r"(words[0]));
  }
}

// Adds to 16 bytes of global memory, each number atomically, if `wanted`.
__device__ __forceinline__ void add_if(bool wanted, float* to, float a, float b, float c, float d) {
  MATCHOPS_SM90(MATCHOPS_IF("%5") "red.global.add.v4.f32 [%0], {%1,%2,%3,%4}; }" ::"l"(to), "f"(a),
                "f"(b), "f"(c), "f"(d), "r"(int{wanted}));
}

__device__ __forceinline__ void add_if(bool wanted, float* to, float a, float b) {
  MATCHOPS_SM90(MATCHOPS_IF("%3") "red.global.add.v2.f32 [%0], {%1,%2}; }" ::"l"(to), "f"(a),
                "f"(b), "r"(int{wanted}));
}

// Stores 16 bytes with one instruction. The compiler tends to split such a store in C++.
__device__ __forceinline__ void store_shared_words(void* to, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(to)), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { MATCHOPS_SM80("cp.async.commit_group;"); }

// Waits until no more than the newest min(groups, kMaxGroups) groups are in flight.
template <int kMaxGroups = 1>
__device__ __forceinline__ void wait_copies(int groups) {
  if constexpr (kMaxGroups > 0) {
    if (groups < kMaxGroups) return wait_copies<kMaxGroups - 1>(groups);
  }
  MATCHOPS_SM80("cp.async.wait_group %0;" ::"n"(kMaxGroups) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and gets
// from each the elements (l / 4, 2 * (l % 4) + {0, 1}), of its transpose if so asked.
template <bool kTranspose>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void* row) {
  if constexpr (kTranspose) {
    MATCHOPS_SM80(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(to[0]),
        "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  } else {
    MATCHOPS_SM80("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(to[0]),
                  "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  }
}

// sum[16x8] += a[16xK] * b[Kx8], with K = 16 for half types and 8 for float, which is cut to TF32.
template <class T>
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define MATCHOPS_MMA(kind)                                                                  \
  MATCHOPS_SM80("mma.sync.aligned." kind                                                    \
                " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "                                  \
                "{%0,%1,%2,%3};" : "+f"(sum[0]),                                            \
                "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), \
                "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    MATCHOPS_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    MATCHOPS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    MATCHOPS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
#undef MATCHOPS_MMA
}

// Rounds two floats to a half type and packs them into one register.
template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  static_assert(sizeof(T) == 2);
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    MATCHOPS_SM80("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    MATCHOPS_SM80("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
}

// The same to bfloat16, but a float that would round up to infinity gives the largest finite value.
__device__ __forceinline__ uint32_t pack_saturated(float low, float high) {
  uint32_t pair = 0;
  MATCHOPS_SM80("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// sum + factor * pair, for pairs of a half type. The factor is the low half of `factors`, or with
// `high` the other.
template <class T>
__device__ __forceinline__ uint32_t add_product(uint32_t sum, uint32_t factors, bool high,
                                                uint32_t pair) {
#define MATCHOPS_FMA(type, half)                                                                 \
  MATCHOPS_SM80("{ .reg .b16 l, h; .reg .b32 f; mov.b32 {l, h}, %1; mov.b32 f, {" half ", " half \
                "}; fma.rn." type " %0, f, %2, %0; }" : "+r"(sum) : "r"(factors),                \
                "r"(pair))
  if constexpr (std::is_same_v<T, Half>) {
    if (high) MATCHOPS_FMA("f16x2", "h");
    if (!high) MATCHOPS_FMA("f16x2", "l");
  } else {
    if (high) MATCHOPS_FMA("bf16x2", "h");
    if (!high) MATCHOPS_FMA("bf16x2", "l");
  }
#undef MATCHOPS_FMA
  return sum;
}

// From sm_90 on, cuda::launch lets a kernel start while the one before it in the stream still
// runs. Every kernel must therefore call this before it touches global memory, which
// tests/test_machine_code.py checks.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Adds one to a counter in global memory. A thread that reads the result with load_acquired also
// sees what this thread, or its block before a barrier, has written.
__device__ __forceinline__ void count_released(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ int load_acquired(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Hides a register's value from the optimiser, so that what is computed from it inside a loop
// stays there and does not take registers for the whole loop.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace matchops::ptx

#undef MATCHOPS_IF
#undef MATCHOPS_SM80
#undef MATCHOPS_SM90
