// Launches the CUDA kernels, which serve every problem.
#include "clouds/approx_emd/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::approx_emd {

void run_on_cuda(const Context& context, const ForwardParams& p) {
  const auto solve = [&](const auto& work) {
    launch_sort(context, work);
    launch_sweeps(context, work);
    if (p.plan) launch_plan(context, work);
  };
  p.x.dtype == DType::float64 ? solve(Work<double>(context, p)) : solve(Work<float>(context, p));
}

void run_on_cuda(const Context& context, const BackwardParams& p) { launch_backward(context, p); }

}  // namespace matchops::approx_emd
#endif
