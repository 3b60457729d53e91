#include "clouds/nearest/params.h"
#include "clouds/shared/binding.h"

namespace matchops::nearest {
namespace {

// `result` is the cost if `both`, and otherwise the distances.
void run(const Context& context, Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths,
         Tensor result, Tensor index, bool x_on_host, bool y_on_host, bool squared, bool both) {
  const ForwardParams p{
      clouds::clouds_of(context, x, y, x_lengths, y_lengths, x_on_host, y_on_host, squared),
      1 + both, static_cast<int64_t*>(index.data), both ? nullptr : result.data,
      both ? result.data : nullptr};
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) { bind(module, "nearest", run); }

}  // namespace
}  // namespace matchops::nearest
