// The CUDA strategies of disparity_volume: one tiling, with three ways to move its tiles.
#pragma once

#include "matching/disparity/params.h"

namespace matchops::disparity {

constexpr int kRun = 4;  // pixels or channels

enum class Access {
  pixels,    // in every tensor, each run of pixels is an aligned vector
  channels,  // in the maps, each run of a group's channels is
  elements,  // any strides
};

void tiled_forward(const Context& context, const ForwardParams& params, Access access);
void tiled_backward(const Context& context, const BackwardParams& params, Access access);

}  // namespace matchops::disparity
