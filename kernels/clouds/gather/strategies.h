// The CUDA strategies of gather_points.
#pragma once

#include "clouds/gather/params.h"

namespace matchops::gather {

// A block has `channels` planes of one sample in shared memory, and one of `parts` of its rows.
struct PlaneTiling {
  int channels, parts, threads, shared_memory;
};

// Without weights, and for planar results.
void copy_from_planes(const Context& context, const ForwardParams& params,
                      const PlaneTiling& tiling);

// The gradient of the features, for a planar `grad` and one part. It is not deterministic.
void add_into_planes(const Context& context, const BackwardParams& params,
                     const PlaneTiling& tiling);

// These serve any problem.
void gather_generally(const Context& context, const ForwardParams& params);
void sum_by_point(const Context& context, const BackwardParams& params);
void find_weight_gradient(const Context& context, const BackwardParams& params);

}  // namespace matchops::gather
