// Chooses among the CUDA strategies.
#include <algorithm>

#include "clouds/emd/strategies.h"
#include "common/device.h"
#include "common/integer.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::emd {

void run_on_cuda(const Context& context, const ForwardParams& p) {
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  const int size = p.side[0].size;
  // Small samples share a multiprocessor if there are enough of them.
  const int most = p.batch > 2 * device.multiprocessors && size <= 1024 ? 128 : kMaxThreads;
  const int threads = std::clamp(1 << ceil_log2(size), 32, most);
  // More blocks than one for so many points would gain nothing, and lengthen the barriers.
  const auto blocks = [&](int points) {
    return int(
        std::clamp<int64_t>(device.multiprocessors / p.batch, 1, std::max(size / points, 1)));
  };
  if (shared_auction_bytes(p) <= device.shared_memory) {
    auction_in_shared_memory(context, p, threads, blocks(64));
  } else {
    auction_in_global_memory(context, p, threads, blocks(256));
  }
}

}  // namespace matchops::emd
#endif
