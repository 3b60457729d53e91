// Chooses among the CUDA strategies.
#include "sampling/splat/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::splat {
namespace {

int block_channels(const Problem& p) {
  if (p.value.dtype == DType::float64) return 4;
  // In 3D more than 8 would leave L1 too little beside the shared memory.
  if (p.dims == 2 && p.channels > 8) return 16;
  if (p.dims == 2 && p.channels <= 3) return 3;
  return p.channels > 4 ? 8 : 4;
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) {
  gather_forward(context, p, block_channels(p));
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  const auto suits = [](const Field& field) { return !field.data || field.quads; };
  const bool vectors = suits(p.value) && suits(p.grad_out) && suits(p.out) && suits(p.grad_value);
  vectors ? vector_backward(context, p) : scalar_backward(context, p);
}

}  // namespace matchops::splat
#endif
