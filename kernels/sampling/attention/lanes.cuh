// Four lanes share one head of one query: its points, and 32 channels at a time.
#pragma once

#include "common/fast_math.h"
#include "common/reduce.cuh"
#include "sampling/attention/strategies.h"

namespace matchops::attention {

constexpr int kLanes = 4;

// A point's weight before the softmax divides it.
__device__ __forceinline__ float exponential(float logit, float largest) {
  return fast::exp2((logit - largest) * float(M_LOG2E));
}

// Turns the lanes' logits into weights.
template <int kRounds>
__device__ __forceinline__ Softmax<float> normalise(float (&logits)[kRounds]) {
  float largest = logits[0], total = 0;
#pragma unroll
  for (const float logit : logits) largest = fmaxf(largest, logit);
  largest = lanes_reduce<kLanes>(largest, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (float& logit : logits) total += logit = exponential(logit, largest);
  const Softmax<float> softmax{largest, fast::reciprocal(lanes_sum<kLanes>(total))};
#pragma unroll
  for (float& share : logits) share *= softmax.inverse_sum;
  return softmax;
}

}  // namespace matchops::attention
