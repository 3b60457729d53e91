// Sums and extremes over a warp or a block, in a fixed order. All its threads must call these, and
// all get the result.
#pragma once

#include <type_traits>

namespace matchops {

template <class V, class Join>
__device__ __forceinline__ V warp_reduce(V value, Join&& join) {
#pragma unroll
  for (int other = 16; other > 0; other /= 2)
    value = join(value, __shfl_xor_sync(~0u, value, other));
  return value;
}

template <class V>
__device__ __forceinline__ V warp_sum(V value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<V, int>) return __reduce_add_sync(~0u, value);
#endif
  return warp_reduce(value, [](V a, V b) { return a + b; });
}

template <class V>
__device__ __forceinline__ V warp_min(V value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<V, int>) return __reduce_min_sync(~0u, value);
#endif
  return warp_reduce(value, [](V a, V b) { return a < b ? a : b; });
}

template <class V>
__device__ __forceinline__ V warp_max(V value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<V, int>) return __reduce_max_sync(~0u, value);
#endif
  return warp_reduce(value, [](V a, V b) { return a < b ? b : a; });
}

// The same over each aligned group of kLanes lanes, a power of two.
template <int kLanes, class V, class Join>
__device__ __forceinline__ V lanes_reduce(V value, Join&& join) {
#pragma unroll
  for (int other = 1; other < kLanes; other *= 2) {
    value = join(value, __shfl_xor_sync(~0u, value, other));
  }
  return value;
}

template <int kLanes, class V>
__device__ __forceinline__ V lanes_sum(V value) {
  return lanes_reduce<kLanes>(value, [](V a, V b) { return a + b; });
}

// The sum of this lane's value and those before it.
__device__ __forceinline__ int warp_prefix(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int before = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += before;
  }
  return value;
}

// `shared_scratch` is shared memory for a value for each warp. It is free again afterwards.
template <class V, class Join>
__device__ __forceinline__ V block_reduce(V value, void* shared_scratch, Join&& join) {
  V* of_warps = static_cast<V*>(shared_scratch);
  value = warp_reduce(value, join);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = join(value, of_warps[warp]);
  __syncthreads();
  return value;
}

template <class V>
__device__ __forceinline__ V block_sum(V value, void* shared_scratch) {
  return block_reduce(value, shared_scratch, [](V a, V b) { return a + b; });
}

}  // namespace matchops
