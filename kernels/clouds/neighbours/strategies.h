// The CUDA strategies of the searches for k points.
#pragma once

#include "clouds/neighbours/params.h"

namespace matchops::neighbours {

// Compares all pairs. It serves any problem.
void search_densely(const Context& context, const ForwardParams& params);

// Compares all pairs for a ball in up to three dimensions.
void search_small_balls(const Context& context, const ForwardParams& params);

// Walks the spatial index. It needs Euclidean distances in up to three dimensions.
void search_index(const Context& context, const ForwardParams& params);

void sum_slopes(const Context& context, const BackwardParams& params);

}  // namespace matchops::neighbours
