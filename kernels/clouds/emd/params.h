// The Earth Mover's Distance between clouds of equal size, within a tolerance: see auction.h.
#pragma once

#include "clouds/shared/cloud.h"
#include "common/context.h"

namespace matchops::emd {

using clouds::Box;
using clouds::Cloud;
using clouds::Point;
using clouds::State;

constexpr int kIndexBits = 18;  // a cloud has at most 2^18 points

// Both clouds have the same lengths. The results are dense.
struct ForwardParams : clouds::Clouds {
  double tolerance;
  void* cost;      // [B], of the clouds' Wide type, or null
  int64_t* match;  // [B, N]: for each point of x its point of y
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);

}  // namespace matchops::emd
