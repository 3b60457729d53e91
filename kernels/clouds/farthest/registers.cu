// Farthest points of a cloud that fits a block's registers: thread t has the points t, t + threads
// and so on, and lowers their clearances by every point taken. Up to about 2,000 points it is
// limited by the latency of a round, and beyond that by this arithmetic.
#include "clouds/farthest/round.cuh"
#include "clouds/farthest/strategies.h"
#include "common/launch.cuh"

namespace matchops::farthest {
namespace {

// More warps would take more points in a round, but make the round longer by as much.
constexpr int kMaxThreads = 512;

template <class W>
constexpr int kMaxEach = kResidentBytes / sizeof(W) / kMaxThreads;

__device__ __forceinline__ int index_of(int slot) { return slot * blockDim.x + threadIdx.x; }

// Returns the nominee's slot in its own thread, and -1 in the others.
template <class W, int kEach>
__device__ __forceinline__ int nominate(const Point<W> (&points)[kEach],
                                        const Bits<W> (&clearances)[kEach], Nominee<W>& nominee) {
  Bits<W> best = kTaken, second = kTaken;
  int slot = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    second = max(second, min(best, clearances[i]));
    if (clearances[i] > best) best = clearances[i], slot = i;
  }
  const bool wins = threadIdx.x % 32 == lowest_lane(best == warp_max(best), index_of(slot));
  const Bits<W> runner_up = warp_max(wins ? second : best);
  if (!wins) return -1;
  nominee.clearance = best, nominee.runner_up = runner_up;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i == slot) nominee.point = {points[i], index_of(slot)};
  }
  return slot;
}

template <class W, int kEach>
__global__ void __launch_bounds__(kMaxThreads)
    registers_kernel(const __grid_constant__ ForwardParams p) {
  __shared__ Round<W> round;
  __shared__ Bits<W> shared_scratch[kMaxThreads / 32];
  const int sample = blockIdx.x, warp = ptx::warp_index();
  ptx::await_previous_kernel();

  Point<W> points[kEach];
  Bits<W> clearances[kEach], reach = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    clearances[i] = p.first_clearance<W>(sample, index_of(i));
    points[i] = clearances[i] == kTaken ? Point<W>{} : p.cloud.point<W>(sample, index_of(i));
    reach = max(reach, magnitude_bits(points[i]));
  }
  const Scale<W> scale =
      Scale<W>::of(block_reduce(reach, shared_scratch, [](auto a, auto b) { return max(a, b); }));
#pragma unroll
  for (Point<W>& point : points) point = point * scale.factor;
  const int picks = p.picks(sample, scale.finite);
  fill_unused(p, sample, picks);
  int64_t* index = p.index + int64_t{sample} * p.count;

  int slot = 0;  // of this thread's point that the warp has nominated, or -1
  bool outdated = true;
#pragma unroll 1
  for (int done = 0; done < picks;) {
    if (outdated) slot = nominate(points, clearances, round.nominees[warp]);
    const auto outcome = round.take(warp, picks - done, index + done);
    const int steps = outcome.steps;
    outdated = outcome.outdated;
    if (outcome.took_own) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (i == slot) clearances[i] = kTaken;
      }
    }
    // Two steps at a time where there are, as Hopper has a minimum of three in one instruction.
    const auto lower = [&](auto... taken) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        ((clearances[i] = min(clearances[i], bits_of(clouds::square_of(points[i] - taken)))), ...);
      }
    };
#pragma unroll 1
    for (int step = 1; step < steps; step += 2)
      lower(round.taken[step - 1].at, round.taken[step].at);
    if (steps % 2) lower(round.taken[steps - 1].at);
    done += steps;
  }
}

template <class W, int kEach = 2>
void run(const Context& context, const ForwardParams& p) {
  if constexpr (kEach < kMaxEach<W>) {
    if (p.cloud.size > kEach * kMaxThreads) return run<W, 2 * kEach>(context, p);
  }
  const int threads = round_up(ceil_div(std::max(p.cloud.size, 1), kEach), 32);
  cuda::launch(context, "farthest.registers", registers_kernel<W, kEach>, {p.batch, threads}, p);
}

}  // namespace

void sample_in_registers(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::farthest
