#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

#include "common/launch.cuh"

namespace matchops::cuda {
namespace {

std::mutex cache_mutex;

// Never launched: its attributes tell which of the compiled architectures a device runs.
__global__ void probe() { ptx::await_previous_kernel(); }

struct Upload {
  static constexpr int kMaxCount = 480;

  int64_t* to;
  int count;
  int64_t values[kMaxCount];
};

__global__ void upload_kernel(const __grid_constant__ Upload args) {
  for_each_item(args.count, [&](int64_t i) { args.to[i] = args.values[i]; });
}

std::string advice(cudaError_t error) {
  const std::string major = std::to_string(CUDART_VERSION / 1000);
  switch (error) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
      return ". The NVIDIA driver is older than CUDA " + major +
             ", which matchops was built with: update the driver, or rebuild with an older toolkit";
    case cudaErrorUnsupportedPtxVersion:
      return ". This GPU runs matchops from PTX, which takes a driver for CUDA " + major + "." +
             std::to_string(CUDART_VERSION % 1000 / 10) +
             ": update the driver, or rebuild matchops on this machine";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return ". This GPU's architecture was not compiled in: rebuild matchops on this machine, or "
             "with its compute capability in TORCH_CUDA_ARCH_LIST";
    default:
      return "";
  }
}

DeviceInfo query(int device) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe));
  DeviceInfo info{attributes.ptxVersion, 0, 0, 0};
  check(cudaDriverGetVersion(&info.driver));
  check(cudaDeviceGetAttribute(&info.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(
      cudaDeviceGetAttribute(&info.shared_memory, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return info;
}

DeviceInfo hardware(int device) {
  if (limits().dry_run) return {INT_MAX, INT_MAX, INT_MAX, 0};
  static std::map<int, DeviceInfo> known;
  const std::lock_guard lock(cache_mutex);
  const auto found = known.find(device);
  return found != known.end() ? found->second : known[device] = query(device);
}

}  // namespace

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("matchops: CUDA error: ") + cudaGetErrorString(error) +
                           advice(error));
}

DeviceInfo device_info(int device) {
  DeviceInfo info = hardware(device);
  info.arch = std::min<int>(info.arch, limits().cuda_arch);
  info.multiprocessors = std::min<int>(info.multiprocessors, limits().multiprocessors);
  info.shared_memory = std::min<int>(info.shared_memory, limits().shared_memory);
  return info;
}

void allow_shared_memory(const char* name, const void* kernel, int bytes, int device) {
  static std::set<std::pair<const void*, int>> allowed;
  const int all = hardware(device).shared_memory;
  if (const int most = std::min<int>(all, limits().shared_memory); bytes > most) {
    throw std::runtime_error(std::string("matchops: the kernel ") + name + " needs " +
                             std::to_string(bytes) + " bytes of shared memory, and this GPU has " +
                             std::to_string(most));
  }
  const std::lock_guard lock(cache_mutex);
  if (allowed.count({kernel, device})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, all));
  allowed.insert({kernel, device});
}

DeviceGuard::DeviceGuard(int device) {
  if (device < 0) return;
  int current;
  check(cudaGetDevice(&current));
  if (current == device) return;
  check(cudaSetDevice(device));
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

int runtime_version() { return CUDART_VERSION; }

const char* architectures() { return MATCHOPS_CUDA_ARCHITECTURES; }

void zero(const Context& context, void* data, int64_t bytes) {
  if (limits().dry_run) return;
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(context.stream)));
}

const int64_t* upload(const Context& context, const int64_t* values, int64_t count) {
  auto* copy = context.scratch<int64_t>(count);
  for (int64_t first = 0; first < count; first += Upload::kMaxCount) {
    Upload args{copy + first, int(std::min<int64_t>(count - first, Upload::kMaxCount))};
    std::copy_n(values + first, args.count, args.values);
    launch(context, "device.upload", upload_kernel, grid_for(args.count), args);
  }
  return copy;
}

}  // namespace matchops::cuda
