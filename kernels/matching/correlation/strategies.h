// The CUDA strategies of correlation. All but the box sum take single-tap problems.
#pragma once

#include "matching/correlation/params.h"

namespace matchops::correlation {

// Tensor cores. These return false, having done nothing, if the problem or device does not suit.
bool banded_forward(const Context& context, const ForwardParams& params);
bool banded_backward(const Context& context, const BackwardParams& params);

// Any problem on any device.
void general_forward(const Context& context, const ForwardParams& params);
void general_backward(const Context& context, const BackwardParams& params);

void box_sum(const Context& context, const BoxSum& box);

}  // namespace matchops::correlation
