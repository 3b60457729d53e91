// Nearest points on the CPU: all pairs, with a lane for each point that searches.
#include <numeric>

#include "clouds/nearest/params.h"
#include "common/cpu.h"
#include "common/integer.h"

namespace matchops::nearest {
namespace {

constexpr int kVectors = 4;  // that search together
constexpr int kTask = 256;   // points

template <class W, int kBytes>
void search(const ForwardParams& p, int64_t sample, int way, const Point<W>* const (&points)[2],
            int first, int last) {
  using Simd = cpu::Simd<W, kBytes>;
  using Vector = typename Simd::Vector;
  using Indices = decltype(Vector{} < Vector{});
  const int others = p.side[!way].length(sample);
  for (; first < last; first += kVectors * Simd::kLanes) {
    W axes[3][kVectors * Simd::kLanes];
    for (int i = 0; i < kVectors * Simd::kLanes; ++i) {
      const Point<W>& point = points[way][std::min(first + i, last - 1)];
      axes[0][i] = point.x, axes[1][i] = point.y, axes[2][i] = point.z;
    }
    Point<Vector> mine[kVectors];
    Vector least[kVectors];
    Indices found[kVectors] = {}, index{};
    for (int v = 0; v < kVectors; ++v) {
      const auto axis = [&](int i) { return Simd::load(axes[i] + v * Simd::kLanes); };
      mine[v] = {axis(0), axis(1), axis(2)};
      least[v] = Vector{} + W(INFINITY);
    }
    for (int j = 0; j < others; ++j, index += 1) {
      const Point<W> other = points[!way][j];
      MATCHOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Point<Vector> apart{mine[v].x - other.x, mine[v].y - other.y, mine[v].z - other.z};
        const Vector square = apart.dot(apart);
        found[v] = square < least[v] ? index : found[v];
        least[v] = square < least[v] ? square : least[v];
      }
    }
    W squares[kVectors * Simd::kLanes];
    std::decay_t<decltype(index[0])> indices[kVectors * Simd::kLanes];
    for (int v = 0; v < kVectors; ++v) {
      Simd::store(squares + v * Simd::kLanes, least[v]);
      memcpy(indices + v * Simd::kLanes, &found[v], kBytes);
    }
    for (int i = 0; i < std::min(kVectors * Simd::kLanes, last - first); ++i) {
      p.write(sample, way, first + i, squares[i], int(indices[i]));
    }
  }
}

template <class W>
void run(const Context& context, ForwardParams p) {
  const int64_t both = p.side[0].size + p.side[1].size;
  Point<W>* all = context.scratch<Point<W>>(p.batch * both);
  State* states = context.scratch<State>(p.batch);
  if (p.cost) p.distance = context.scratch<W>(p.batch * both);
  const auto points = [&](int64_t sample, int side) {
    return all + sample * both + side * p.side[0].size;
  };
  cpu::parallel_for(context, p.batch, [&](auto, int64_t sample, int) {
    bool usable = true;
    for (int side = 0; side < 2; ++side) {
      for (int i = 0; i < p.side[side].length(sample); ++i) {
        usable &= (points(sample, side)[i] = p.side[side].point<W>(sample, i)).usable();
      }
    }
    states[sample] = p.state(sample, usable);
  });
  const int x_tasks = ceil_div(p.side[0].size, kTask);
  const int tasks = x_tasks + (p.ways - 1) * ceil_div(p.side[1].size, kTask);
  cpu::parallel_for(context, p.batch * tasks, [&](auto bytes, int64_t sample, int) {
    const int task = int(peel(sample, tasks)), way = task >= x_tasks;
    const int first = (task - way * x_tasks) * kTask,
              end = std::min(first + kTask, p.side[way].size);
    const int length = states[sample] == State::valid ? p.side[way].length(sample) : 0;
    const int last = std::clamp(length, first, end);
    search<W, bytes>(p, sample, way, {points(sample, 0), points(sample, 1)}, first, last);
    for (int i = last; i < end; ++i) p.write_none<W>(sample, way, i, states[sample]);
  });
  cpu::parallel_for(context, p.cost ? p.batch : 0, [&](auto, int64_t sample, int) {
    static_cast<W*>(p.cost)[sample] = p.chamfer<W>(sample, states[sample], [&](int way) {
      const W* distances = static_cast<W*>(p.distance) + p.place(sample, way, 0);
      return std::accumulate(distances, distances + p.side[way].size, 0.0);
    });
  });
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
  record("nearest.cpu");
}

}  // namespace matchops::nearest
