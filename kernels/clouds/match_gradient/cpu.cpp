// A task for each cloud, which sums in double.
#include "clouds/match_gradient/params.h"
#include "common/cpu.h"

namespace matchops::match_gradient {
namespace {

template <class W>
void run(const Context& context, const BackwardParams& p) {
  const cpu::PerWorker<Point<double>> scratch(context, 2 * p.batch,
                                              std::max(p.side[0].size, p.side[1].size));
  cpu::parallel_for(context, 2 * p.batch, [&](auto, int64_t task, int worker) {
    const int64_t sample = task / 2;
    const int way = task % 2;
    if (!p.result[way]) return;
    Point<double>* sums = scratch[worker];
    std::fill_n(sums, p.side[way].size, Point<double>{});
    bool invalid = p.state(sample) == State::invalid;
    for (int i = 0; i < p.side[!way].size && p.has_matches(!way); ++i) {
      const auto [slope, other] = p.term<W>(sample, !way, i);
      if (other < 0) {
        invalid |= slope.x != 0;
      } else {
        sums[other].x += slope.x, sums[other].y += slope.y, sums[other].z += slope.z;
      }
    }
    for (int i = 0; i < p.side[way].size; ++i) {
      const Point<W> sum{W(sums[i].x), W(sums[i].y), W(sums[i].z)};
      p.write(sample, way, i, invalid ? sum * NAN : sum);
    }
  });
}

}  // namespace

void run_on_cpu(const Context& context, const BackwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
  record("match_gradient.cpu");
}

}  // namespace matchops::match_gradient
