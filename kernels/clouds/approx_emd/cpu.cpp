// The approximate matching on the CPU. A task is one tile of rows, which lie along the vectors.
#include "clouds/approx_emd/work.h"
#include "clouds/shared/curve.h"
#include "common/cpu.h"

namespace matchops::approx_emd {
namespace {

template <class W>
Box<W> bounds_of(const Weighted<W>* points, int count) {
  Box<W> box = Box<W>::empty();
  for (int i = 0; i < count; ++i) box.include(Box<W>::of(points[i].at));
  return box;
}

template <class W>
void sort(const SampleWork<W>& sample, int side) {
  const Cloud& cloud = sample.work.cloud(side);
  const int length = sample.length(side);
  for (int i = 0; i < cloud.size; ++i) sample.clear(side, i);
  Box<W> bounds = Box<W>::empty();
  bool usable = true;
  for (int i = 0; i < length; ++i) {
    const Point<W> point = cloud.point<W>(sample.index, i);
    usable &= point.usable();
    bounds.include(Box<W>::of(point));
  }
  W scale = 1;
  if (sample.may_scale()) {
    const Moments moments = Moments::of<W>(sample.work.p, sample.index, 0, 1);
    scale = moments.scale<W>(length + sample.length(!side));
  }
  sample.begin(side, !usable, scale);
  if (!usable) return;

  // The keys borrow the memory of the sorted points.
  using Key __attribute__((may_alias)) = uint64_t;
  Key* keys = reinterpret_cast<Key*>(sample.points(side));
  for (int i = 0; i < length; ++i) keys[i] = curve_key(cloud.point<W>(sample.index, i), bounds, i);
  std::sort(keys, keys + length);
  for (int i = 0; i < length; ++i) sample.indices(side)[i] = int(keys[i] & 0xffffffff);
  for (int i = 0; i < length; ++i) sample.place(side, i, scale);
  for (int i = 0; i < length; i += kTile) {
    sample.boxes(side)[i / kTile] = bounds_of(sample.points(side) + i, std::min(kTile, length - i));
  }
}

template <class W>
void gather_open(const SampleWork<W>& sample, int step) {
  int count = 0;
  for (int i = 0; i < sample.progress().counts[step]; ++i) {
    if (!(sample.masses(1)[i] > 0)) continue;
    sample.open()[count] = {sample.points(1)[i].at, sample.masses(1)[i]};
    sample.indices(1)[count++] = sample.indices(1)[i];
  }
  sample.progress().counts[step + 1] = count;
}

template <class W, int kBytes>
struct RowTile {
  static constexpr int kLanes = cpu::Simd<W, kBytes>::kLanes, kVectors = kTile / kLanes;
  using V = typename cpu::Simd<W, kBytes>::Vector;

  Point<V> rows[kVectors];
  int count;
  Box<W> box;

  RowTile(const Weighted<W>* points, int count) : count(count), box(bounds_of(points, count)) {
    for (int i = 0; i < kTile; ++i) {
      const Point<W> at = points[std::min(i, count - 1)].at;
      Point<V>& to = rows[i / kLanes];
      to.x[i % kLanes] = at.x, to.y[i % kLanes] = at.y, to.z[i % kLanes] = at.z;
    }
  }

  // Pass::reaches for each column, in a form that has no branches and so becomes vector code.
  template <class K>
  void find_reaching(int* wanted, const Weighted<W>* points, const W* masses, int columns,
                     const Pass<W>& pass) const {
    const auto beyond = [](W at, W low, W high) { return at - std::min(std::max(at, low), high); };
#pragma omp simd
    for (int i = 0; i < columns; ++i) {
      const W x = beyond(points[i].at.x, box.low.x, box.high.x),
              y = beyond(points[i].at.y, box.low.y, box.high.y),
              z = beyond(points[i].at.z, box.low.z, box.high.z);
      const W gap = x * x + y * y + z * z;
      wanted[i] = ((points[i].weight > 0) & (gap <= pass.weight.reach)) |
                  (K::kOverX & (masses[i] > 0) & (gap <= pass.mass.reach));
    }
  }

  template <class K>
  void sweep(const SampleWork<W>& sample, int columns, const Pass<W>& pass,
             Sums<V> (&sums)[kVectors]) const {
    constexpr int kCloud = K::kOverX, kQueue = 8 * kTile;
    const Weighted<W>* points = sample.points(kCloud);
    const W* masses = sample.masses(kCloud);
    int queue[kQueue + kTile], queued = 0;
    for (int first = 0; first < columns; first += kTile) {
      const int end = std::min(first + kTile, columns);
      if (pass.reaches(box.gap(sample.boxes(kCloud)[first / kTile]), 1, K::kOverX)) {
        int wanted[kTile];
        find_reaching<K>(wanted, points + first, masses + first, end - first, pass);
        for (int i = first; i < end; ++i) {
          queue[queued] = i;
          queued += wanted[i - first];
        }
      }
      if (queued < kQueue && end < columns) continue;
      for (int v = 0; v * kLanes < count; ++v) {
        Sums<V> part{};
        for (int q = 0; q < queued; ++q) {
          const Weighted<W>& column = points[queue[q]];
          part.template add<K>(rows[v], column.at, column.weight, masses[queue[q]], pass);
        }
        sums[v].template zip<K>(part, [](V& sum, const V& more) { sum += more; });
      }
      queued = 0;
    }
  }
};

template <class K, int kBytes, class W>
void sweep_tile(const SampleWork<W>& sample, int step, int index) {
  using T = RowTile<W, kBytes>;
  const int first = index * kTile, count = std::min(kTile, sample.rows(K::kOverX, step) - first);
  if (count <= 0) return;
  const Weighted<W>* rows = (K::kOverX ? sample.points(0) : sample.open()) + first;
  const T tile(rows, count);
  if (!K::kOverX) sample.boxes(1)[index] = tile.box;
  const int columns = sample.columns(K::kOverX, step);
  Sums<typename T::V> sums[T::kVectors] = {};
  tile.template sweep<K>(sample, columns, sample.pass(K::kOverX, step), sums);
  for (int i = 0; i < count; ++i) {
    Sums<W> mine{};
    mine.template zip<K>(sums[i / T::kLanes],
                         [&](W& to, const auto& all) { to = all[i % T::kLanes]; });
    sample.template update<K>(step, first + i, Weighted<W>(rows[i]), mine);
  }
}

template <bool kOverX, class W>
void sweep(const Context& context, const Work<W>& work, int step) {
  const Side<W>& side = work.sides[!kOverX];
  const int tiles = side.places / kTile, items = tiles + (kOverX && step < kLevels);
  cpu::parallel_for(context, work.p.batch * items, [&](auto bytes, int64_t index, int) {
    const int item = int(peel(index, items));
    const SampleWork<W> sample{work, index};
    if (item == tiles) return gather_open(sample, step);
    const cpu::FlushToZero guard;
    dispatch_kind<kOverX>(work.p.squared, side.gradient, [&](auto kind) {
      sweep_tile<decltype(kind), bytes>(sample, step, item);
    });
  });
}

template <class W>
void write_cost(const SampleWork<W>& sample) {
  double cost = 0;
  for (int i = 0; i < sample.length(1); ++i) cost += sample.costs()[i];
  sample.write_cost(cost);
  for (int side = 0; side < 2 && sample.bad(); ++side) {
    for (int i = 0; i < sample.length(side); ++i) sample.fill_gradient(side, i, NAN);
  }
}

// A tile of the plan's rows.
template <int kBytes, class W>
void write_plan(const SampleWork<W>& sample, int first) {
  using Simd = cpu::Simd<W, kBytes>;
  using V = typename Simd::Vector;
  const ForwardParams& p = sample.work.p;
  W* plan = static_cast<W*>(p.plan) + (sample.index * p.x.size + first) * p.y.size;
  std::fill_n(plan, int64_t{std::min(kTile, p.x.size - first)} * p.y.size, W(0));
  const int rows = std::min(kTile, sample.length(0) - first), columns = sample.length(1);
  const bool bad = sample.bad();
  const cpu::FlushToZero guard;
  for (int j = 0; j < columns && rows > 0; j += Simd::kLanes) {
    const int count = std::min(Simd::kLanes, columns - j);
    Point<V> y{};
    V v[kLevels] = {};
    for (int lane = 0; lane < count; ++lane) {
      const Point<W> at = sample.scaled_point(1, j + lane);
      y.x[lane] = at.x, y.y[lane] = at.y, y.z[lane] = at.z;
      for (int level = 0; level < kLevels; ++level)
        v[level][lane] = sample.history(1, level)[j + lane];
    }
    for (int i = 0; i < rows; ++i) {
      W u[kLevels];
      for (int level = 0; level < kLevels; ++level) u[level] = sample.history(0, level)[first + i];
      const V entries = bad ? V{} + W(NAN) : plan_entry(y, v, sample.scaled_point(0, first + i), u);
      memcpy(plan + int64_t{i} * p.y.size + j, &entries, count * sizeof(W));
    }
  }
}

template <class W>
void solve(const Context& context, const ForwardParams& p) {
  const Work<W> work(context, p);
  cpu::parallel_for(context, 2 * p.batch, [&](auto, int64_t task, int) {
    sort(SampleWork<W>{work, task / 2}, task % 2);
  });
  for (int step = 0; step <= kLevels; ++step) {
    sweep<true>(context, work, step);
    if (step < kLevels) sweep<false>(context, work, step);
  }
  record("approx_emd.cpu");
  if (p.cost) {
    cpu::parallel_for(context, p.batch,
                      [&](auto, int64_t index, int) { write_cost(SampleWork<W>{work, index}); });
  }
  if (p.plan) {
    const int tiles = ceil_div(p.x.size, kTile);
    cpu::parallel_for(context, p.batch * tiles, [&](auto bytes, int64_t index, int) {
      const int first = int(peel(index, tiles)) * kTile;
      write_plan<bytes>(SampleWork<W>{work, index}, first);
    });
  }
}

}  // namespace

void run_on_cpu(const Context& context, const BackwardParams& p) {
  dispatch(p.dtype, [&](auto type) {
    cpu::parallel_for(context, p.batch, [&](auto, int64_t sample, int) {
      for (int64_t number = 0; number < p.numbers; ++number)
        p.write<decltype(type)>(sample, number);
    });
  });
}

void run_on_cpu(const Context& context, const ForwardParams& p) {
  p.x.dtype == DType::float64 ? solve<double>(context, p) : solve<float>(context, p);
}

}  // namespace matchops::approx_emd
