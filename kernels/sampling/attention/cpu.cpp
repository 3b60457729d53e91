#include "sampling/attention/params.h"
#include "sampling/shared/cpu.h"

namespace matchops::attention {

void run_on_cpu(const Context& context, const Problem& p) {
  sampling::run_on_cpu(context, p);
  record(p.backward() ? "attention.cpu_backward" : "attention.cpu_forward");
}

}  // namespace matchops::attention
