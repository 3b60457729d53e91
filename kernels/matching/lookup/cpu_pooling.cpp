// Pooling on the CPU. A task is a row of blocks, and the channels of one cache line.
#include "common/cpu.h"
#include "matching/lookup/pooling.h"

namespace matchops::lookup {

void run_on_cpu(const Context& context, const Pooling& pooling) {
  constexpr int kLanes = 16;
  const int64_t parts = ceil_div(pooling.channels, kLanes);
  dispatch(pooling.map.dtype, [&](auto type) {
    for_each_pass(pooling, [&](const Pooling& p) {
      const int64_t tasks = p.batch * p.blocks_down() * parts;
      cpu::parallel_for(context, tasks, [&](auto, int64_t sample, int) {
        const int channel = int(peel(sample, parts)) * kLanes;
        const int down = int(peel(sample, p.blocks_down()));
        for (int across = 0; across < p.blocks_across(); ++across) {
          PooledBlock<decltype(type), kLanes> block(p, sample, channel, down, across);
          p.backward ? block.backward() : block.forward();
        }
      });
    });
  });
  record("lookup.cpu_pool");
}

}  // namespace matchops::lookup
