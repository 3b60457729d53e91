// Chooses among the CUDA strategies.
#include "common/device.h"
#include "matching/correlation/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::correlation {

Backend cuda_backend() {
  const auto forward = [](const Context& context, const ForwardParams& p) {
    if (!banded_forward(context, p)) general_forward(context, p);
  };
  const auto backward = [](const Context& context, const BackwardParams& p) {
    if (!banded_backward(context, p)) general_backward(context, p);
  };
  return {forward, backward, box_sum, cuda::zero, true};
}

}  // namespace matchops::correlation
#endif
