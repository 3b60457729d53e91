#include "clouds/approx_emd/params.h"
#include "clouds/shared/binding.h"

namespace matchops::approx_emd {
namespace {

void run(const Context& context, Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths,
         Tensor cost, Tensor grad_x, Tensor grad_y, Tensor plan, bool x_lengths_on_host,
         bool y_lengths_on_host, bool squared, bool classic, int levels) {
  const ForwardParams p{x.size[0],
                        clouds::cloud_of(context, x, x_lengths, x_lengths_on_host),
                        clouds::cloud_of(context, y, y_lengths, y_lengths_on_host),
                        squared,
                        classic,
                        levels,
                        cost.data,
                        grad_x.data,
                        grad_y.data,
                        plan.data};
  run_on_device(context, p);
}

void run_backward(const Context& context, Tensor grad, Tensor slopes, Tensor out) {
  const BackwardParams p{slopes.size[0], slopes.size[1] * slopes.size[2],
                         grad.data,      grad.stride[0],
                         slopes.data,    out.data,
                         out.dtype};
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) {
  bind(module, "approx_emd", run);
  bind(module, "approx_emd_backward", run_backward);
}

}  // namespace
}  // namespace matchops::approx_emd
