// The group-wise cost volume of stereo networks:
//   out[b, g, d, y, x] = scale * sum_{c in group g} left[b, c, y, x] * right[b, c, y, x - d],
// and 0 where x < d. Both gradients are sums over d within one row, so nothing needs atomics.
#pragma once

#include "common/context.h"
#include "common/tensor.h"

namespace matchops::disparity {

// [B, G, D, H, W] of any layout.
struct Volume {
  Map groups;         // at disparity 0
  int64_t disparity;  // the stride

  static Volume of(const Tensor& t) {
    return {{t.data, t.dtype, t.stride[0], t.stride[1], t.stride[3], t.stride[4]}, t.stride[2]};
  }

  // The start of a row at disparity 0.
  template <class T>
  MATCHOPS_INLINE T* row(int64_t sample, int group, int y) const {
    return groups.at<T>(sample, group, y, 0);
  }
};

// What both directions have.
struct Problem {
  int64_t batch;
  int groups, group_channels, disparities, height, width;
  double scale;
  Map left, right;  // [batch, groups * group_channels, height, width]
};

struct ForwardParams : Problem {
  Volume out;
};

struct BackwardParams : Problem {
  Volume grad_out;
  Map grad_left, grad_right;  // like the inputs; null where not wanted
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);

}  // namespace matchops::disparity
