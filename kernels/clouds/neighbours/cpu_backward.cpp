// The gradients of the distances to the k nearest points. A task has a cloud, and sums in double.
#include "clouds/neighbours/params.h"
#include "common/cpu.h"

namespace matchops::neighbours {
namespace {

template <class W>
void run(const Context& context, const BackwardParams& p) {
  const int dims = p.dims();
  const int64_t most = int64_t{std::max(p.side[0].size, p.side[1].size)} * dims;
  const cpu::PerWorker<double> scratch(context, 2 * p.batch, most);
  cpu::parallel_for(context, 2 * p.batch, [&](auto, int64_t sample, int worker) {
    const int way = int(peel(sample, 2)), size = p.side[way].size;
    if (!p.result[way]) return;
    double* sums = scratch[worker];
    std::fill_n(sums, int64_t{size} * dims, 0.0);
    for (int query = 0; query < p.side[0].size; ++query) {
      for (int slot = 0; slot < p.k; ++slot) {
        const int other = p.partner(sample, query, slot);
        if (other == p.kSpoiled && way == 0) std::fill_n(sums + int64_t{query} * dims, dims, NAN);
        if (other < 0) continue;
        const W upstream =
            way ? -p.upstream<W>(sample, query, slot) : p.upstream<W>(sample, query, slot);
        const W length = p.needs_lengths() ? p.length_of<W>(sample, query, other) : 0;
        double* sum = sums + int64_t{way ? other : query} * dims;
        for (int axis = 0; axis < dims; ++axis) {
          sum[axis] += p.slope(upstream, p.apart<W>(sample, query, other, axis), length);
        }
      }
    }
    for (int point = 0; point < size; ++point) {
      for (int axis = 0; axis < dims; ++axis) p.write(way, sample, point, axis, W(*sums++));
    }
  });
}

}  // namespace

void run_on_cpu(const Context& context, const BackwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
  record("neighbours.cpu_backward");
}

}  // namespace matchops::neighbours
