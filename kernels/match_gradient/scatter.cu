// A block for each cloud. It sums the matches that end at its points in 64-bit fixed point, whose
// atomics give the same bits in any order. The unit is set by the largest term, of which a cloud of
// 16,384 points keeps 47 bits.
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "match_gradient/params.h"

namespace matchops::match_gradient {
namespace {

constexpr int kMostThreads = 1024;

struct Args {
  Problem p;
  unsigned long long* sums[2];  // [B, 3, size], for a cloud that has matches ending at it
  int bits;                     // of the largest term
};

template <class W>
__global__ void __launch_bounds__(kMostThreads) scatter_kernel(const __grid_constant__ Args args) {
  __shared__ W room[kMostThreads / 32];
  const Problem& p = args.p;
  const int sample = blockIdx.x / 2, way = blockIdx.x % 2, size = p.side[way].size;
  ptx::await_previous_kernel();
  if (!p.result[way]) return;
  if (!args.sums[way]) {
    for (int i = threadIdx.x; i < size; i += blockDim.x) p.write<W>(sample, way, i, {});
    return;
  }

  unsigned long long* sums = args.sums[way] + int64_t{3} * sample * size;
  for (int i = threadIdx.x; i < 3 * size; i += blockDim.x) sums[i] = 0;
  W largest = p.state(sample) == State::spoiled ? INFINITY : 0;
#pragma unroll 2
  for (int i = threadIdx.x; i < p.side[!way].size; i += blockDim.x) {
    const Point<W> slope = p.term<W>(sample, !way, i).slope;
    largest = isnan(slope.x + slope.y + slope.z) ? INFINITY : fmax(largest, reach(slope));
  }
  largest = block_reduce(largest, room, [](W a, W b) { return fmax(a, b); });
  const bool spoiled = isinf(largest);
  int exponent = 0;
  if (!spoiled) frexp(largest, &exponent);
  const int shift = args.bits - exponent;

#pragma unroll 2
  for (int i = threadIdx.x; i < (spoiled ? 0 : p.side[!way].size); i += blockDim.x) {
    const auto [slope, other] = p.term<W>(sample, !way, i);
    if (other < 0) continue;
    const W parts[3] = {slope.x, slope.y, slope.z};
    for (int axis = 0; axis < p.side[0].dims; ++axis) {
      atomicAdd(sums + axis * size + other,
                static_cast<unsigned long long>(llrint(ldexp(parts[axis], shift))));
    }
  }
  __threadfence();
  __syncthreads();
#pragma unroll 2
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    const auto sum = [&](int axis) {
      return spoiled ? W(NAN)
                     : ldexp(W(static_cast<long long>(__ldcg(sums + axis * size + i))), -shift);
    };
    p.write<W>(sample, way, i, {sum(0), sum(1), sum(2)});
  }
}

}  // namespace

void run_on_cuda(const Context& context, const Problem& p) {
  const int most = std::max({p.side[0].size, p.side[1].size, 32});
  Args args{p, {}, 62 - ceil_log2(most)};
  for (int way = 0; way < 2; ++way) {
    if (!p.result[way] || !p.has_matches(!way)) continue;
    args.sums[way] = static_cast<unsigned long long*>(
        context.scratch(3 * p.batch * p.side[way].size * sizeof(int64_t)));
  }
  p.dispatch([&](auto type) {
    cuda::launch(context, "match_gradient.scatter", scatter_kernel<decltype(type)>,
                 {2 * p.batch, std::min(round_up(most, 32), kMostThreads)}, args);
  });
}

}  // namespace matchops::match_gradient
