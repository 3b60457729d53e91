// The CUDA strategies of disparity_volume.
#pragma once

#include "matching/disparity/params.h"

namespace matchops::disparity {

constexpr int kRun = 4;  // pixels or channels

// Not for float64. The pixels of an image must be evenly spaced in every tensor, and with `vectors`
// each run of them an aligned vector. An image has under 2^29, and the grid's counts fit 32 bits.
void planar(const Context& context, const ForwardParams& params, bool vectors);
void planar(const Context& context, const BackwardParams& params, bool vectors);

// The same on tensor cores, for half types from sm_80 on. The width must be a multiple of 8, each
// 8 pixels an aligned vector, and a group have at most kBandChannels.
constexpr int kBandChannels = 16;
void banded(const Context& context, const ForwardParams& params);
void banded(const Context& context, const BackwardParams& params);

// For any problem. With `vectors` each run of a group's channels is an aligned vector in the maps.
void general(const Context& context, const ForwardParams& params, bool vectors);
void general(const Context& context, const BackwardParams& params, bool vectors);

}  // namespace matchops::disparity
