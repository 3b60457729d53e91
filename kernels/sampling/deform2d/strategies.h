// The CUDA strategies of deform2d.
#pragma once

#include "sampling/deform2d/params.h"

namespace matchops::deform2d {

// Through shared memory. These return false, having done nothing, if the problem or device does not
// suit.
bool windowed_forward(const Context& context, const ForwardParams& params);
bool windowed_point_gradients(const Context& context, const BackwardParams& params);

// For any problem on any device.
void general_forward(const Context& context, const ForwardParams& params);
void general_point_gradients(const Context& context, const BackwardParams& params);
void value_gradient(const Context& context, const BackwardParams& params);

}  // namespace matchops::deform2d
