// Chooses how many blocks share a cloud.
#include <algorithm>

#include "clouds/match_gradient/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::match_gradient {

void run_on_cuda(const Context& context, const BackwardParams& p) {
  const int size = std::max(p.side[0].size, p.side[1].size);
  const int parts = size > 2 * kMaxThreads ? std::min(ceil_div(size, kMaxThreads), kMaxParts) : 1;
  scatter_matches(context, p, parts);
}

}  // namespace matchops::match_gradient
#endif
