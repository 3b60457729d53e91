// The CUDA strategy of the matches' gradients.
#pragma once

#include "clouds/match_gradient/params.h"

namespace matchops::match_gradient {

constexpr int kMaxThreads = 1024, kMaxParts = 32;

// With `parts` blocks for each cloud. A single one takes one launch, and several take three.
void scatter_matches(const Context& context, const BackwardParams& params, int parts);

}  // namespace matchops::match_gradient
