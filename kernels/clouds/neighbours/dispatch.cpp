// Chooses between comparing all pairs and the spatial index.
#include "clouds/neighbours/strategies.h"
#include "common/device.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::neighbours {

void run_on_cuda(const Context& context, const ForwardParams& p) {
  // The index pays off with many points for a query to skip, and with enough queries to make up for
  // building it. All pairs are cheaper for a ball, whose hits then come in order.
  const int size = p.side[1].size, few = p.distance ? 256 : 1024;
  const double pairs = double(p.batch) * p.side[0].size * size;
  const int multiprocessors = cuda::device_info(context.device).multiprocessors;
  const bool small = size <= few || (size <= 4 * few && pairs <= 256.0 * few * multiprocessors);
  if (p.dims() > 3 || p.manhattan || small) return search_densely(context, p);
  search_index(context, p);
}

void run_on_cuda(const Context& context, const BackwardParams& p) { sum_slopes(context, p); }

}  // namespace matchops::neighbours
#endif
