// Threads and vectors for CPU kernels.
//
// A kernel is a generic lambda over a vector width. `parallel_for` compiles it once for each
// instruction set and picks one at run time, so the library needs no -march flag.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef _OPENMP
#include <omp.h>
#endif

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "common/context.h"
#include "common/scalar.h"

namespace matchops::cpu {

constexpr int kMaxVectorBytes = 64;

// The widest vector that this processor has: 64 with AVX-512, 32 with AVX2, or else 16.
inline int vector_bytes() {
  int bytes = 16;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) bytes = 32;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) bytes = 64;
#endif
  return std::clamp<int>(limits().cpu_vector, 16, bytes);
}

template <class T, int kBytes>
struct Simd {
  static constexpr int kLanes = kBytes / sizeof(T);
  typedef T Vector __attribute__((vector_size(kBytes)));

  static Vector load(const T* from) {
    Vector vector;
    memcpy(&vector, from, kBytes);
    return vector;
  }

  static void store(T* to, const Vector& vector) { memcpy(to, &vector, kBytes); }
};

// A bit for each lane in which a <= b. Pass a common limit as a scalar: GCC would fill a vector
// argument with it one lane at a time.
template <class Vector, class Limit>
uint32_t lanes_at_most(const Vector& a, const Limit& b) {
  constexpr int kLanes = sizeof(a) / sizeof(a[0]);
  const auto holds = a <= b;
  uint32_t bits = 0;
#ifdef __x86_64__
  // The compiler does not find these instructions by itself.
  constexpr int kPartLanes = 16 / sizeof(a[0]);
  __m128 parts[kLanes / kPartLanes];
  memcpy(parts, &holds, sizeof(parts));
  MATCHOPS_UNROLL
  for (int i = 0; i < kLanes / kPartLanes; ++i) {
    bits |= (kPartLanes == 4 ? _mm_movemask_ps(parts[i]) : _mm_movemask_pd(__m128d(parts[i])))
            << i * kPartLanes;
  }
#else
  for (int lane = 0; lane < kLanes; ++lane) bits |= uint32_t(holds[lane] & 1) << lane;
#endif
  return bits;
}

// Combines a vector's lanes, by calling combine(a, b) on its two halves until one lane is left.
template <class Vector, class Combine>
auto fold(const Vector& vector, const Combine& combine) {
  if constexpr (sizeof(vector) == sizeof(vector[0])) {
    return vector[0];
  } else if constexpr (sizeof(vector) == 2 * sizeof(vector[0])) {
    return combine(vector[0], vector[1]);
  } else {
    typename Simd<std::decay_t<decltype(vector[0])>, sizeof(vector) / 2>::Vector halves[2];
    memcpy(halves, &vector, sizeof(vector));
    return fold(combine(halves[0], halves[1]), combine);
  }
}

template <class Vector>
auto sum(const Vector& vector) {
  return fold(vector, [](auto a, auto b) { return a + b; });
}

// For a scope, lets this thread treat numbers too small to be normal as zero. Some x86 processors
// take a hundred times as long over them.
class FlushToZero {
#ifdef __x86_64__
  static constexpr unsigned kFlags = 0x8040;
  const unsigned before_ = _mm_getcsr();

 public:
  FlushToZero() { _mm_setcsr(before_ | kFlags); }
  ~FlushToZero() { _mm_setcsr(before_); }
#else
 public:
  FlushToZero() {}
#endif
};

namespace detail {

// `flatten` inlines all that the body calls, which is what compiles it for the target.
#define MATCHOPS_RUN_WITH(bytes, ...)                                                     \
  template <class Body>                                                                   \
  __attribute__((__VA_ARGS__)) void run_##bytes(const Body& body, int64_t task, int id) { \
    body(std::integral_constant<int, bytes>{}, task, id);                                 \
  }

MATCHOPS_RUN_WITH(16, noinline, flatten)
#ifdef __x86_64__
MATCHOPS_RUN_WITH(32, noinline, flatten, target("avx2,fma"))
MATCHOPS_RUN_WITH(64, noinline, flatten, target("avx2,fma,avx512f,avx512bw,avx512vl"))
#endif
#undef MATCHOPS_RUN_WITH

// The one of those that suits this processor.
template <class Body>
auto widest() {
#ifdef __x86_64__
  if (vector_bytes() >= 64) return run_64<Body>;
  if (vector_bytes() >= 32) return run_32<Body>;
#endif
  return run_16<Body>;
}

}  // namespace detail

// Within a kernel for that vector width, calls body() without inlining it. A long step that is used
// in several places is then compiled once.
template <int kBytes, class Body>
void out_of_line(const Body& body) {
  const auto task = [&](auto, int64_t, int) { body(); };
#ifdef __x86_64__
  if constexpr (kBytes == 64) detail::run_64(task, 0, 0);
  if constexpr (kBytes == 32) detail::run_32(task, 0, 0);
#endif
  if constexpr (kBytes == 16) detail::run_16(task, 0, 0);
}

// How many threads `parallel_for` gives to so many tasks.
inline int workers(const Context& context, int64_t tasks) {
  return int(std::clamp<int64_t>(tasks, 1, context.threads));
}

// `count` uninitialised elements of scratch memory for each worker of so many tasks.
template <class T>
class PerWorker {
 public:
  PerWorker(const Context& context, int64_t tasks, int64_t count)
      : count_(count), data_(context.scratch<T>(workers(context, tasks) * count)) {}

  T* operator[](int worker) const { return data_ + worker * count_; }

 private:
  int64_t count_;
  T* data_;
};

// Calls body(vector_bytes, task, worker) for each task, where vector_bytes is an integral_constant
// and worker is below workers(). The body must not throw.
template <class Body>
void parallel_for(const Context& context, int64_t tasks, const Body& body) {
  const auto run = detail::widest<Body>();
#ifdef _OPENMP
  const int threads = workers(context, tasks);
  const int64_t batch = std::max<int64_t>(1, tasks / (16 * threads));
#pragma omp parallel for num_threads(threads) schedule(dynamic, batch)
  for (int64_t task = 0; task < tasks; ++task) run(body, task, omp_get_thread_num());
#else
  for (int64_t task = 0; task < tasks; ++task) run(body, task, 0);
#endif
}

}  // namespace matchops::cpu
