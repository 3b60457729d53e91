#include "sampling/attention/params.h"
#include "sampling/shared/cpu.h"

namespace matchops::attention {

void run_on_cpu(const Context& context, const ForwardParams& p) {
  sampling::cpu_forward(context, p);
  record("attention.cpu_forward");
}

void run_on_cpu(const Context& context, const BackwardParams& p) {
  sampling::cpu_backward(context, p);
  record("attention.cpu_backward");
}

}  // namespace matchops::attention
