// CUDA devices, for host code that is compiled without the CUDA headers.
#pragma once

#include <cstdint>

#include "common/context.h"

namespace matchops::cuda {

// The bytes of shared memory that the system takes for each block, beside the block's own.
constexpr int kReservedSharedMemory = 1024;

// What a launcher may count on, after the test limits of context.h.
struct DeviceInfo {
  int arch;  // of the code that runs there, which may be older than the device: 80 for sm_80
  int multiprocessors;
  int shared_memory;  // the most that one block can have, in bytes
  int driver;         // the newest CUDA that it supports: 12030 for 12.3

  // How many blocks with so many bytes each fit the shared memory of a multiprocessor.
  int blocks_with(int bytes) const {
    return int((int64_t{shared_memory} + kReservedSharedMemory) / (bytes + kReservedSharedMemory));
  }
};

// `device` must be current. Throws, with advice, if the driver or the compiled code cannot serve
// it.
DeviceInfo device_info(int device);

// Makes a device current for a scope. Does nothing for the CPU's -1.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;
};

// Of the statically linked runtime: 12080 for 12.8.
int runtime_version();

// What the build compiled for, as in TORCH_CUDA_ARCH_LIST.
const char* architectures();

void zero(const Context& context, void* data, int64_t bytes);

// A copy of some integers in scratch memory. They travel as kernel arguments, so the host does not
// wait, and a captured graph keeps them.
const int64_t* upload(const Context& context, const int64_t* values, int64_t count);

}  // namespace matchops::cuda
