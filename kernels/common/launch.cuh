// Launching kernels on a call's stream.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "common/context.h"
#include "common/device.h"
#include "common/integer.h"
#include "common/ptx.cuh"

namespace matchops::cuda {

// Throws std::runtime_error, with advice where the cause is the installation.
void check(cudaError_t error);

// The shared memory that a block can have on every GPU without opting in to more.
constexpr int kPlainSharedMemory = 48 * 1024;

// Lifts that limit for a kernel that has no static shared memory. Throws if `bytes` is more than
// device_info allows, so that a test's limit refuses what the lesser card would.
void allow_shared_memory(const char* name, const void* kernel, int bytes, int device);

// The most threads that are resident on a multiprocessor of the architecture being compiled.
#if __CUDA_ARCH__ == 750
constexpr int kMultiprocessorThreads = 1024;
#elif __CUDA_ARCH__ == 800 || (__CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100)
constexpr int kMultiprocessorThreads = 2048;
#else
constexpr int kMultiprocessorThreads = 1536;
#endif

struct Grid {
  int64_t blocks;
  int threads;
  int shared_memory = 0;
  // Whether it needs a large L1 cache. A kernel that starts beside the one before it inherits that
  // one's division of memory between the cache and shared memory, so such a kernel waits.
  bool needs_cache = false;
  // Whether its blocks wait for each other. The driver then starts them all at once, or refuses.
  bool cooperative = false;
};

// Launches kernel(args) and records it as the strategy `name`. The kernel must call
// ptx::await_previous_kernel, as for_each_item does.
template <class Args>
void launch(const Context& context, const char* name, void (*kernel)(Args), Grid grid,
            const Args& args) {
  record(name);
  if (limits().dry_run) {
    return note_dry_launch({name, grid.blocks, grid.threads, grid.shared_memory});
  }
  if (grid.shared_memory > kPlainSharedMemory) {
    allow_shared_memory(name, reinterpret_cast<const void*>(kernel), grid.shared_memory,
                        context.device);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_memory;
  config.stream = static_cast<cudaStream_t>(context.stream);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &overlap;
  // Any launch may be captured, and graphs have programmatic dependent launch from CUDA 12.3 on.
  const DeviceInfo device = device_info(context.device);
  config.numAttrs = device.arch >= 90 && device.driver >= 12030 && !grid.needs_cache;
  cudaLaunchAttribute together{};
  together.id = cudaLaunchAttributeCooperative;
  together.val.cooperative = 1;
  if (grid.cooperative) config.attrs = &together, config.numAttrs = 1;
  check(cudaLaunchKernelEx(&config, kernel, args));
}

// The grid for a kernel that goes over `items` with for_each_item.
inline Grid grid_for(int64_t items, int threads = 256) {
  return {std::min<int64_t>(ceil_div(items, threads), 1 << 22), threads};
}

template <class Body>
__device__ __forceinline__ void for_each_item(int64_t items, Body&& body) {
  ptx::await_previous_kernel();
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items; item += step) {
    body(item);
  }
}

}  // namespace matchops::cuda
