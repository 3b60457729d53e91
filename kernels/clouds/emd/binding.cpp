#include "clouds/emd/params.h"
#include "clouds/shared/binding.h"

namespace matchops::emd {
namespace {

void run(const Context& context, Tensor x, Tensor y, Tensor lengths, Tensor cost, Tensor match,
         bool on_host, bool squared, double tolerance) {
  const Cloud first = clouds::cloud_of(context, x, lengths, on_host);
  const ForwardParams p{{x.size[0], {first, Cloud::of(y, first.lengths)}, squared},
                        tolerance,
                        cost.data,
                        static_cast<int64_t*>(match.data)};
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) { bind(module, "emd", run); }

}  // namespace
}  // namespace matchops::emd
