// The CUDA strategies. Each takes a problem whose counts fit 32 bits.
#pragma once

#include "matching/lookup/bins.h"

namespace matchops::lookup {

// On tensor cores, for problems that suit. The map that each gathers from must be in vectors of 16
// bytes, padded with zeros: `first` for the last, and otherwise `second`.
bool suits_tiles(const Context& context, const Problem& problem);
void tiled_forward(const Context& context, const ForwardParams& params);
void tiled_coords_gradient(const Context& context, const BackwardParams& params);
// Writes grad_first and the windows' weights, [B, levels, H * W, side^2], of which one may be null.
void tiled_first_gradient(const Context& context, const BackwardParams& params, float* weights);
void tiled_second_gradient(const Context& context, const BackwardParams& params,
                           const WindowBins& bins, const float* weights);

// Many lookups at once on tensor cores, for channels-last maps.
bool suits_pairs(const Context& context, const SumParams& params);
void paired_gradients(const Context& context, const SumParams& params);

// For any problem on any device.
void general_forward(const Context& context, const ForwardParams& params);
void general_coords_gradient(const Context& context, const BackwardParams& params);
void general_first_gradient(const Context& context, const BackwardParams& params);
void general_second_gradient(const Context& context, const BackwardParams& params,
                             const WindowBins& bins);

}  // namespace matchops::lookup
