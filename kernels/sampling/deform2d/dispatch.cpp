// Chooses among the CUDA strategies.
#include "sampling/deform2d/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::deform2d {

void run_on_cuda(const Context& context, const ForwardParams& p) {
  if (!windowed_forward(context, p)) general_forward(context, p);
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  if (p.wants_point_gradients() && !windowed_point_gradients(context, p)) {
    general_point_gradients(context, p);
  }
  if (p.grad_value) value_gradient(context, p);
}

}  // namespace matchops::deform2d
#endif
