// Chooses where a block keeps its cloud.
#include "clouds/farthest/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::farthest {

void run_on_cuda(const Context& context, const ForwardParams& p) {
  if (p.cloud.dims > 3) return sample_generally(context, p);
  const bool fits = p.cloud.size <= kResidentBytes / size_of(wide(p.cloud.dtype));
  fits ? sample_in_registers(context, p) : sample_with_index(context, p);
}

}  // namespace matchops::farthest
#endif
