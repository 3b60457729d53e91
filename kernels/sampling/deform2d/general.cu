// deform2d with the general kernels of sampling/shared/general.cuh.
#include "sampling/deform2d/strategies.h"
#include "sampling/shared/general.cuh"

namespace matchops::deform2d {

void general_forward(const Context& context, const ForwardParams& p) {
  sampling::run_general(context, p, "deform2d.general_forward.vectors",
                        "deform2d.general_forward.scalars");
}

void general_point_gradients(const Context& context, const BackwardParams& p) {
  sampling::run_general(context, p, "deform2d.general_backward.vectors",
                        "deform2d.general_backward.scalars");
}

}  // namespace matchops::deform2d
