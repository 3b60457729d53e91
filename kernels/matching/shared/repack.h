// Copies of feature maps in the layout that tiled kernels read best.
#pragma once

#include <vector>

#include "common/context.h"
#include "common/tensor.h"

namespace matchops::cuda {

// Points up to two [batch, channels, height, width] maps of one dtype, which is not float64, at
// channels-last copies in scratch memory. Each pixel there is padded with zeros to 16-byte vectors.
void repack_channels_last(const Context& context, const std::vector<Map*>& maps, int64_t batch,
                          int64_t channels, int64_t height, int64_t width);

// The same into a dense channels-last tensor, whose pixels must be whole vectors.
void copy_channels_last(const Context& context, Tensor from, Tensor to);

}  // namespace matchops::cuda
