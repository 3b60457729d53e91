// Chooses between comparing all pairs and the spatial index.
#include "clouds/neighbours/strategies.h"
#include "common/device.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::neighbours {

void run_on_cuda(const Context& context, const ForwardParams& p) {
  if (p.dims() > 3 || p.manhattan) return search_densely(context, p);
  // The index pays off with many points for a query to skip, and with enough queries to make up for
  // building it. All pairs cost far less for a ball, which keeps no list.
  const int size = p.side[1].size, few = p.distance ? 256 : 1024;
  const double pairs = double(p.batch) * p.side[0].size * size;
  const double affordable =
      (p.distance ? 5e4 : 6e5) * cuda::device_info(context.device).multiprocessors;
  if (size > few && (size > 4 * few || pairs > affordable)) return search_index(context, p);
  p.distance ? search_densely(context, p) : search_small_balls(context, p);
}

void run_on_cuda(const Context& context, const BackwardParams& p) { sum_slopes(context, p); }

}  // namespace matchops::neighbours
#endif
