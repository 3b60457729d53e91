#include "sampling/deform2d/params.h"
#include "sampling/shared/cpu.h"

namespace matchops::deform2d {

void run_on_cpu(const Context& context, const Problem& p) {
  sampling::run_on_cpu(context, p);
  record(p.backward() ? "deform2d.cpu_backward" : "deform2d.cpu_forward");
}

}  // namespace matchops::deform2d
