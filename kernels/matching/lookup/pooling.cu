// A thread has one channel of a block. A planar map is read a sector at a time, through L1.
#include "common/launch.cuh"
#include "matching/lookup/pooling.h"

namespace matchops::lookup {
namespace {

MATCHOPS_INLINE int64_t threads_for(const Pooling& p) {
  return p.batch * p.blocks_down() * p.blocks_across() * p.channels;
}

template <class T, bool kBackward>
__global__ void kernel(const __grid_constant__ Pooling p) {
  cuda::for_each_item(threads_for(p), [&](int64_t sample) {
    const int channel = peel(sample, p.channels);
    const int across = peel(sample, p.blocks_across()), down = peel(sample, p.blocks_down());
    PooledBlock<T, 1> block(p, sample, channel, down, across);
    kBackward ? block.backward() : block.forward();
  });
}

}  // namespace

void run_on_cuda(const Context& context, const Pooling& pooling) {
  dispatch(pooling.map.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_pass(pooling, [&](const Pooling& p) {
      cuda::Grid grid = cuda::grid_for(threads_for(p), 128);
      grid.needs_cache = true;
      cuda::launch(context, "lookup.pool", p.backward ? kernel<T, true> : kernel<T, false>, grid,
                   p);
    });
  });
}

}  // namespace matchops::lookup
