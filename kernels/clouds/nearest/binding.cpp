#include "clouds/nearest/params.h"
#include "clouds/shared/binding.h"

namespace matchops::nearest {
namespace {

// `result` is the cost if `both`, and otherwise the distances.
void run(const Context& context, Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths,
         Tensor result, Tensor index, bool x_on_host, bool y_on_host, bool squared, bool both) {
  const ForwardParams p{{x.size[0],
                         {clouds::cloud_of(context, x, x_lengths, x_on_host),
                          clouds::cloud_of(context, y, y_lengths, y_on_host)},
                         squared},
                        1 + both,
                        static_cast<int64_t*>(index.data),
                        both ? nullptr : result.data,
                        both ? result.data : nullptr};
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) { bind(module, "nearest", run); }

}  // namespace
}  // namespace matchops::nearest
