// Chooses among the CUDA strategies.
#include "matching/row_lookup/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::row_lookup {

void run_on_cuda(const Context& context, const ForwardParams& p) {
  suits_staging(p) ? staged_forward(context, p) : general_forward(context, p);
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  if (p.grad_position.data) position_gradient(context, p);
  if (!p.grad_rows.map.data) return;
  rows_gradient(context, {p, {1, {{p.position, p.grad_out}}}, p.grad_rows, p.add});
}

void run_on_cuda(const Context& context, const SumParams& p) { rows_gradient(context, p); }

}  // namespace matchops::row_lookup
#endif
