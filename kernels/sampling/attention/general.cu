// Attention with the general kernels of sampling/shared/general.cuh.
#include "sampling/attention/strategies.h"
#include "sampling/shared/general.cuh"

namespace matchops::attention {

void general_forward(const Context& context, const ForwardParams& p) {
  sampling::run_general(context, p, "attention.general_forward.vectors",
                        "attention.general_forward.scalars");
}

void general_point_gradients(const Context& context, const BackwardParams& p) {
  sampling::run_general(context, p, "attention.general_backward.vectors",
                        "attention.general_backward.scalars");
}

}  // namespace matchops::attention
