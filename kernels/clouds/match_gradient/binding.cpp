#include "clouds/match_gradient/params.h"
#include "clouds/shared/binding.h"

namespace matchops::match_gradient {
namespace {

// `grad` is [B, N], or [B] if it is the same for all points.
void run(const Context& context, Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths,
         Tensor grad, Tensor index, Tensor grad_x, Tensor grad_y, bool x_on_host, bool y_on_host,
         bool squared, bool both) {
  const BackwardParams p{
      clouds::clouds_of(context, x, y, x_lengths, y_lengths, x_on_host, y_on_host, squared),
      both,
      static_cast<const int64_t*>(index.data),
      grad.data,
      {grad.stride[0], grad.stride[1]},
      {grad_x.data, grad_y.data}};
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) { bind(module, "match_gradient", run); }

}  // namespace
}  // namespace matchops::match_gradient
