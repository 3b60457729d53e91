#include "common/clouds/binding.h"
#include "emd/params.h"

namespace matchops::emd {
namespace {

void run(const Context& context, Tensor x, Tensor y, Tensor lengths, Tensor cost, Tensor match,
         bool on_host, bool squared, double tolerance) {
  const Cloud first = clouds::cloud_of(context, x, lengths, on_host);
  const Problem p{{x.size[0], {first, Cloud::of(y, first.lengths)}, squared},
                  tolerance,
                  cost.data,
                  static_cast<int64_t*>(match.data)};
  if (!context.on_cuda()) return run_on_cpu(context, p);
#ifdef MATCHOPS_WITH_CUDA
  run_on_cuda(context, p);
#endif
}

MATCHOPS_BINDINGS(module) { bind(module, "emd", run); }

}  // namespace
}  // namespace matchops::emd
