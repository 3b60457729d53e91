// Chooses among the CUDA strategies.
#include "common/device.h"
#include "matching/correlation/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::correlation {

Backend cuda_backend() {
  const auto forward = [](const Context& context, const Problem& problem) {
    if (!banded_forward(context, problem)) general_forward(context, problem);
  };
  const auto backward = [](const Context& context, const Problem& problem) {
    if (!banded_backward(context, problem)) general_backward(context, problem);
  };
  return {forward, backward, box_sum, cuda::zero, true};
}

}  // namespace matchops::correlation
#endif
