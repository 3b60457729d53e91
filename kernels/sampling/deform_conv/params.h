// Deformable convolution, with k = i * kernel width + j and g the offset group of channel c:
//   columns[b, c, k, y, x] = mask[b, g, k, y, x] * sample(input[b, c], position)
//   out[b, o, y, x] = bias[o] + sum_{c, k} weight[o, c, k] * columns[b, c, k, y, x]
// The position is tap (i, j) of (y, x) plus its offset, and c runs over the weight group of o.
//
// These kernels sample straight into the tensor cores' operands. They are for CUDA from sm_80 on,
// for all types but float64, and for groups whose channels come in eights, to which Python pads
// them. ops/functions/_deform_conv_taps.py runs every other problem on deform2d's kernels.
#pragma once

#include "common/context.h"
#include "common/tensor.h"

namespace matchops::deform_conv {

// ops/functions/_deform_conv.py keeps these small enough for `coordinate`.
struct Axis {
  int size, cells;  // of the input, and of the output
  int kernel, stride, dilation, padding;

  MATCHOPS_INLINE int anchor(int cell, int tap) const {
    return cell * stride + tap * dilation - padding;
  }
};

// What both directions have.
struct Problem {
  int64_t batch;
  int channels, outputs, weight_groups, offset_groups;
  Axis y, x;
  Map input;   // [batch, channels, y.size, x.size]
  Map offset;  // [batch, offset_groups * taps() * 2, y.cells, x.cells], as (y, x)
  Map weight;  // [outputs, channels / weight_groups, y.kernel, x.kernel]
  Map mask;    // [batch, offset_groups * taps(), y.cells, x.cells], of offset's dtype; may be null

  // The channels of the offset and of the mask must lie under 4 GiB apart.

  MATCHOPS_INLINE int taps() const { return y.kernel * x.kernel; }
  MATCHOPS_INLINE int pixels() const { return y.cells * x.cells; }
};

struct ForwardParams : Problem {
  const void* bias;  // [outputs], or null
  int64_t bias_stride;
  Map out;  // [batch, outputs, y.cells, x.cells]
};

struct BackwardParams : Problem {
  Map grad_out;
  // Like the inputs; null where not wanted. Those of the offset and the mask have one dtype, which
  // must be float32 unless an offset group is a single part (tiling.h). They must be dense.
  Map grad_input, grad_offset, grad_weight, grad_mask;
  bool deterministic;

  MATCHOPS_INLINE bool wants_point_gradients() const { return grad_offset.data || grad_mask.data; }
};

void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);

}  // namespace matchops::deform_conv
