// The CUDA strategies of forward warping.
#pragma once

#include "sampling/splat/params.h"

namespace matchops::splat {

// Sorts the sources, and lets each cell gather. A block takes `block_channels` channels: 4, or for
// float sums also 8, and in 2D then also 3 or 16.
void gather_forward(const Context& context, const ForwardParams& params, int block_channels);

// The first needs Field::quads of the value, the output and their gradients.
void vector_backward(const Context& context, const BackwardParams& params);
void scalar_backward(const Context& context, const BackwardParams& params);

}  // namespace matchops::splat
