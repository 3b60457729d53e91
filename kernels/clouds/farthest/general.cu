// Farthest points in any number of dimensions. Every step passes over the whole cloud, with a
// thread for each point. The block first copies its cloud, scaled and with a row for each axis, so
// that those passes are coalesced.
#include "clouds/farthest/round.cuh"
#include "clouds/farthest/strategies.h"
#include "common/arena.h"
#include "common/launch.cuh"

namespace matchops::farthest {
namespace {

constexpr int kMaxThreads = 1024;

template <class W>
struct GeneralArgs {
  ForwardParams p;
  W* rows;              // [B, D, N]
  Bits<W>* clearances;  // [B, N]
};

template <class W>
__global__ void __launch_bounds__(kMaxThreads)
    general_kernel(const __grid_constant__ GeneralArgs<W> args) {
  __shared__ Bits<W> shared_scratch[kMaxThreads / 32];
  __shared__ int lowest_scratch[kMaxThreads / 32];
  const ForwardParams& p = args.p;
  const int64_t sample = blockIdx.x, size = p.cloud.size;
  W* rows = args.rows + sample * p.cloud.dims * size;
  Bits<W>* clearances = args.clearances + sample * size;
  const auto larger = [](auto a, auto b) { return max(a, b); };
  ptx::await_previous_kernel();

  const int length = p.cloud.length(sample);
  Bits<W> reach = 0;
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    for (int axis = 0; axis < p.cloud.dims; ++axis) {
      reach = max(reach, clouds::magnitude_bits(p.cloud.coordinate<W>(sample, i, axis)));
    }
  }
  const Scale<W> scale = Scale<W>::of(block_reduce(reach, shared_scratch, larger));
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    clearances[i] = clouds::kInfinityBits<W>;
    for (int axis = 0; axis < p.cloud.dims; ++axis) {
      rows[axis * size + i] = p.cloud.coordinate<W>(sample, i, axis) * scale.factor;
    }
  }
  const int picks = p.picks(sample, scale.finite);
  fill_unused(p, sample, picks);
  __syncthreads();

  int taken = int(p.start_of(sample));
  for (int done = 0; done < picks; ++done) {
    if (threadIdx.x == 0) p.index[sample * p.count + done] = taken;
    Bits<W> best = kTaken;
    int lowest = INT_MAX;
    for (int i = threadIdx.x; i < length; i += blockDim.x) {
      W square = 0;
#pragma unroll 4
      for (int axis = 0; axis < p.cloud.dims; ++axis) {
        const W apart = rows[axis * size + i] - rows[axis * size + taken];
        square = fma(apart, apart, square);
      }
      const Bits<W> clearance = i == taken ? kTaken : min(clearances[i], bits_of(square));
      clearances[i] = clearance;
      if (clearance > best) best = clearance, lowest = i;
    }
    const bool farthest = best == block_reduce(best, shared_scratch, larger);
    taken = block_reduce(farthest ? lowest : INT_MAX, lowest_scratch,
                         [](int a, int b) { return min(a, b); });
  }
}

template <class W>
void run(const Context& context, const ForwardParams& p) {
  GeneralArgs<W> args{p};
  Arena::allocate(context, [&](Arena& arena) {
    arena.take(args.rows, p.batch * p.cloud.dims * p.cloud.size);
    arena.take(args.clearances, p.batch * p.cloud.size);
  });
  cuda::launch(context, "farthest.general", general_kernel<W>,
               {p.batch, std::clamp(round_up(p.cloud.size, 32), 32, kMaxThreads)}, args);
}

}  // namespace

void sample_generally(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::farthest
