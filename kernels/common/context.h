// Where a call runs, and what tests can see and limit of it.
#pragma once

#include <atomic>
#include <climits>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

namespace matchops {

struct Context {
  int device = -1;         // CUDA ordinal, or -1 for the CPU
  void* stream = nullptr;  // cudaStream_t
  int threads = 1;         // CPU threads to use
  // Borrows uninitialised memory on the device, aligned to 64 bytes, from torch's allocator until
  // the call returns. Only the calling thread may ask.
  std::function<void*(int64_t bytes)> borrow;
  // Gives a block back early. Work that is already on the stream may still use it.
  std::function<void(const void* block)> release;
  // Runs Python's signal handlers, and throws what they raise. Only the calling thread may ask.
  void (*check_signals)() = [] {};

  // Borrows one array. Each request calls back into Python, so for several use arena.h.
  template <class T = char>
  T* scratch(int64_t count) const {
    return static_cast<T*>(borrow(count * sizeof(T)));
  }

  bool on_cuda() const { return device >= 0; }
};

// Limits below what the hardware offers, so that one machine can test the code paths of lesser
// ones.
struct Limits {
  std::atomic<int> shared_memory{INT_MAX};  // bytes a block
  std::atomic<int> multiprocessors{INT_MAX};
  std::atomic<int> cuda_arch{INT_MAX};   // 75 for sm_75
  std::atomic<int> cpu_vector{INT_MAX};  // bytes
  std::atomic<int> indices{1 << 30};     // the most that a launch which can be split may count to
  // Whether every call takes the CUDA launchers for a card that has exactly these limits, and only
  // lists its launches. That needs no GPU, and leaves the results unwritten.
  std::atomic<bool> dry_run{false};
};

Limits& limits();

// Counts a run of the kernel strategy `name`, which must be a string literal.
void record(const char* name);

// How often each strategy has run in this process.
std::map<std::string, int64_t> recorded();

// A launch of a dry run: the strategy, the blocks, and a block's threads and shared memory.
using DryLaunch = std::tuple<std::string, int64_t, int, int>;

void note_dry_launch(DryLaunch launch);

// Returns the launches that were noted since the last call.
std::vector<DryLaunch> take_dry_launches();

}  // namespace matchops
