// The CUDA strategies of deformable attention.
#pragma once

#include "sampling/attention/params.h"

namespace matchops::attention {

// For most problems whose channels are in vectors. The second also fills in `softmax`, as
// sampling::find_softmax would, unless that is null.
bool suits_records(const Context& context, const Problem& problem);
void records_forward(const Context& context, const ForwardParams& params);
void records_point_gradients(const Context& context, const BackwardParams& params, void* softmax);

// For the backward pass of most encoders that suit the records too, where the order of the sums may
// change. It computes the value's gradient, and for up to kChunk channels the points' as well.
constexpr int kChunk = 32;
bool suits_regions(const Context& context, const BackwardParams& params);
void regions_backward(const Context& context, const BackwardParams& params);

// For any problem on any device. The first two need Problem::levels, which find_levels gives.
void general_forward(const Context& context, const ForwardParams& params);
void general_point_gradients(const Context& context, const BackwardParams& params);
// `sizes` is as run_on_cuda takes it, and `softmax` as sampling::find_softmax leaves it.
void value_gradient(const Context& context, const BackwardParams& params,
                    const std::vector<int64_t>& sizes, const void* softmax);

// A table of the levels in scratch memory.
const Level* find_levels(const Context& context, const Problem& problem);

// These fill the results with NaN if the shapes, which the host could not check, are not valid.
void fill_nan_if_invalid(const Context& context, const ForwardParams& params);
void fill_nan_if_invalid(const Context& context, const BackwardParams& params);

}  // namespace matchops::attention
