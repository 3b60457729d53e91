// The blocks that work on one sample: one with the sample in its shared memory, or several with it
// in global memory. No result depends on how many blocks or warps there are.
#pragma once

#include "clouds/emd/costs.h"
#include "common/ptx.cuh"

namespace matchops::emd {

// What the threads add up between two barriers. It starts from zero.
template <class W>
struct alignas(16) Tally {
  int listed, reached;
  Price<W> most;
};

// It must be zero at the start.
template <class W>
struct TeamState {
  Tally<W> tallies[3];  // one is being added to, one read, and one cleared
  alignas(128) int arrivals;
};

template <class W>
class Team {
 public:
  __device__ __forceinline__ Team(TeamState<W>* state, int rank, int blocks)
      : state_(state), rank_(rank), blocks_(blocks) {}

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ int rank() const { return rank_; }
  __device__ __forceinline__ int blocks() const { return blocks_; }

  // Calls body(item) with all lanes of a warp. Few items spread over many blocks.
  template <class Body>
  __device__ __forceinline__ void for_each_warp(int items, Body&& body) const {
    const int step = blockDim.x / 32 * blocks_;
#pragma unroll 1
    for (int item = ptx::warp_index() * blocks_ + rank_; item < items; item += step) body(item);
  }

  template <class Body>
  __device__ __forceinline__ void for_each_thread(int items, Body&& body) const {
    const int step = blockDim.x * blocks_;
#pragma unroll 1
    for (int item = rank_ * blockDim.x + threadIdx.x; item < items; item += step) body(item);
  }

  __device__ __forceinline__ void sync() {
    __syncthreads();
    if (blocks_ == 1) return;
    expected_ += blocks_;
    if (threadIdx.x == 0) {
      ptx::count_released(&state_->arrivals);
      while (int(ptx::load_acquired(&state_->arrivals) - expected_) < 0) continue;
    }
    __syncthreads();
  }

  __device__ __forceinline__ Tally<W>& tally() const { return state_->tallies[current_]; }

  // A barrier that returns the tally, and starts a new one.
  __device__ __forceinline__ Tally<W> sync_and_tally() {
    sync();
    const Tally<W> result = tally();
    if (threadIdx.x == 0 && rank_ == 0) state_->tallies[current_ ? current_ - 1 : 2] = {};
    current_ = current_ < 2 ? current_ + 1 : 0;
    return result;
  }

  // Adds the entries of the lanes that have one to a list, in no fixed order.
  template <class Entry>
  __device__ __forceinline__ void append(Entry* list, bool has, const Entry& entry) const {
    const unsigned having = __ballot_sync(~0u, has);
    if (!having) return;
    const int first = ptx::uniform(lane() ? 0 : atomicAdd(&tally().listed, __popc(having)));
    if (has) list[first + __popc(having & ((1u << lane()) - 1))] = entry;
  }

 private:
  TeamState<W>* state_;
  int rank_, blocks_;
  int current_ = 0;
  unsigned expected_ = 0;  // arrivals, after the last barrier
};

}  // namespace matchops::emd
