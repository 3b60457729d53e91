// The matches that end at a point are summed in 64-bit fixed point, whose atomics give the same
// bits in any order. The unit is set by a cloud's largest term, of which 16,384 points keep 46
// bits. Terms are even, which leaves a sum's lowest bit to say that one was not finite.
//
// That takes three steps. A small cloud has one block for them all. A large one has several, and a
// launch for each step.
#include "clouds/match_gradient/strategies.h"
#include "common/arena.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::match_gradient {
namespace {

enum Step { kMeasure = 1, kAdd = 2, kWrite = 4 };

template <class W>
struct MatchScatterArgs {
  BackwardParams p;
  unsigned long long* sums[2];  // [B, 3, size], for a cloud that has matches ending at it
  W* largest;                   // of each block's terms
  int bits;                     // of the largest term
  Divisor parts;
  int steps;
};

template <class W>
__global__ void __launch_bounds__(kMaxThreads)
    scatter_kernel(const __grid_constant__ MatchScatterArgs<W> args) {
  __shared__ W shared_scratch[kMaxThreads / 32];
  const BackwardParams& p = args.p;
  int cloud = blockIdx.x;
  const int first = args.parts.peel(cloud) * blockDim.x + threadIdx.x,
            step = args.parts.value * blockDim.x;
  const int sample = cloud / 2, way = cloud % 2, size = p.side[way].size;
  ptx::await_previous_kernel();
  if (!p.result[way]) return;
  if (!args.sums[way]) {
    for (int i = first; i < size && args.steps & kWrite; i += step) p.write<W>(sample, way, i, {});
    return;
  }

  unsigned long long* sums = args.sums[way] + int64_t{3} * sample * size;
  const auto larger = [](W a, W b) { return fmax(a, b); };
  W largest = p.state(sample) == State::invalid ? INFINITY : 0;
  if (args.steps & kMeasure) {
    for (int i = first; i < 3 * size; i += step) sums[i] = 0;
#pragma unroll 2
    for (int i = first; i < p.side[!way].size; i += step) {
      const auto [slope, other] = p.term<W>(sample, !way, i);
      if (other < 0 && isnan(slope.x)) largest = INFINITY;
      for (const W part : {slope.x, slope.y, slope.z})
        largest = isfinite(part) ? fmax(largest, fabs(part)) : largest;
    }
    largest = block_reduce(largest, shared_scratch, larger);
    if (threadIdx.x == 0) args.largest[blockIdx.x] = largest;
  } else {
    largest = warp_reduce(
        args.largest[cloud * args.parts.value + threadIdx.x % 32 % args.parts.value], larger);
  }
  const bool invalid = isinf(largest);
  int exponent = 0;
  if (!invalid) frexp(largest, &exponent);
  const int shift = args.bits - exponent;

  if (args.steps & kAdd && !invalid) {
#pragma unroll 2
    for (int i = first; i < p.side[!way].size; i += step) {
      const auto [slope, other] = p.term<W>(sample, !way, i);
      const W parts[3] = {slope.x, slope.y, slope.z};
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        if (!isfinite(parts[axis])) {
          atomicOr(sums + axis * size + other, 1ull);
        } else if (const unsigned long long units = 2 * llrint(ldexp(parts[axis], shift - 1))) {
          atomicAdd(sums + axis * size + other, units);
        }
      }
    }
    __syncthreads();
  }
#pragma unroll 2
  for (int i = first; i < size && args.steps & kWrite; i += step) {
    const auto sum = [&](int axis) {
      const long long units = __ldcg(sums + axis * size + i);
      return invalid || units & 1 ? W(NAN) : ldexp(W(units), -shift);
    };
    p.write<W>(sample, way, i, {sum(0), sum(1), sum(2)});
  }
}

template <class W>
void run(const Context& context, const BackwardParams& p, int parts) {
  const int most = std::max({p.side[0].size, p.side[1].size, 32});
  const cuda::Grid grid{2 * p.batch * parts, std::min(round_up(most, 32), kMaxThreads)};
  MatchScatterArgs<W> args{
      p, {}, {}, 62 - ceil_log2(most), Divisor(parts), kMeasure | kAdd | kWrite};
  Arena::allocate(context, [&](Arena& arena) {
    for (int way = 0; way < 2; ++way) {
      const int64_t count = 3 * p.batch * p.side[way].size;
      if (count && p.result[way] && p.has_matches(!way)) arena.take(args.sums[way], count);
    }
    arena.take(args.largest, grid.blocks);
  });
  if (parts == 1)
    return cuda::launch(context, "match_gradient.at_once", scatter_kernel<W>, grid, args);
  for (const Step step : {kMeasure, kAdd, kWrite}) {
    args.steps = step;
    cuda::launch(context, "match_gradient.in_steps", scatter_kernel<W>, grid, args);
  }
}

}  // namespace

void scatter_matches(const Context& context, const BackwardParams& p, int parts) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p, parts); });
}

}  // namespace matchops::match_gradient
