// Chooses among the CUDA strategies.
#include "common/device.h"
#include "matching/row_lookup/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::row_lookup {

void run_on_cuda(const Context& context, const ForwardParams& p) {
  p.rows.step == 1 && staged_channels(p) ? staged_forward(context, p) : general_forward(context, p);
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  if (p.grad_position.data) position_gradient(context, p);
  const Map& grad = p.grad_rows.map;
  if (!grad.data) return;
  if (!p.add) {
    cuda::zero(context, grad.data, p.pixels() * p.channels * p.entries * size_of(grad.dtype));
  }
  staged_channels(p) ? staged_rows_gradient(context, p) : general_rows_gradient(context, p);
}

}  // namespace matchops::row_lookup
#endif
