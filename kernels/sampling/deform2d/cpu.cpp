#include "sampling/deform2d/params.h"
#include "sampling/shared/cpu.h"

namespace matchops::deform2d {

void run_on_cpu(const Context& context, const ForwardParams& p) {
  sampling::cpu_forward(context, p);
  record("deform2d.cpu_forward");
}

void run_on_cpu(const Context& context, const BackwardParams& p) {
  sampling::cpu_backward(context, p);
  record("deform2d.cpu_backward");
}

}  // namespace matchops::deform2d
