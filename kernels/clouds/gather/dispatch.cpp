// Keeps planes in shared memory where they fit and are used enough to pay for that.
#include <algorithm>
#include <optional>

#include "clouds/gather/strategies.h"
#include "common/device.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::gather {
namespace {

std::optional<PlaneTiling> tiling_for(const cuda::DeviceInfo& device, const Problem& p,
                                      int64_t plane_bytes) {
  if (plane_bytes > device.shared_memory) return {};
  // More planes in a block read the indices less often, but the GPU must stay full.
  const int64_t planes = p.batch * p.channels;
  int channels = 8;
  while (channels > 1 && (channels * plane_bytes > device.shared_memory / 4 ||
                          planes < 3 * channels * device.multiprocessors)) {
    channels /= 2;
  }
  const int bytes = int(channels * plane_bytes),
            most = bytes > device.shared_memory / 4 ? 1024 : 512;
  return PlaneTiling{channels, 1, std::min(round_up(ceil_div(p.sources(), 4), 32), most), bytes};
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) {
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  auto tiling = tiling_for(device, p, (p.points + int64_t{2}) * size_of(p.dtype));
  if (!tiling || p.weight || !p.out.planar() || p.rows < p.points) {
    return gather_generally(context, p);
  }
  const int64_t blocks = p.batch * ceil_div(p.channels, tiling->channels);
  tiling->parts = int(std::clamp<int64_t>(2 * device.multiprocessors / blocks, 1,
                                          std::max(p.rows / std::max(p.points, 4096), 1)));
  copy_from_planes(context, p, *tiling);
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  if (p.grad_weight) find_weight_gradient(context, p);
  if (!p.grad_features.data) return;
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  const auto tiling = tiling_for(device, p, int64_t{p.points} * size_of(wide(p.dtype)));
  // A block for each of a few long planes would leave the GPU idle for longer than a sort takes.
  const bool busy = p.sources() <= 65536 || 4 * p.batch * p.channels >= device.multiprocessors;
  if (tiling && busy && p.grad.planar() && !p.deterministic) {
    return add_into_planes(context, p, *tiling);
  }
  sum_by_point(context, p);
}

}  // namespace matchops::gather
#endif
