// Deformable sampling on the CPU, with vectors along a group's channels.
//
// The output and the points' gradients are divided among threads by runs of queries. The value's
// gradient is divided by group, and by bands of its cells if there are too few groups: a task goes
// through all the group's points in order and adds those in its band, so the sums do not depend on
// the number of threads.
#pragma once

#include "common/cpu.h"
#include "sampling/shared/params.h"

namespace matchops::sampling {
namespace on_cpu {

constexpr int kQueries = 64;  // of a task

// Calls body(lanes, channel) for runs that cover the channels, the longest that fit first.
template <int kLanes, class Body>
void for_each_run(int channels, Body&& body, int channel = 0) {
  for (; channel + kLanes <= channels; channel += kLanes) {
    body(std::integral_constant<int, kLanes>{}, channel);
  }
  if constexpr (kLanes > 1) for_each_run<kLanes / 2>(channels, body, channel);
}

// kLanes channels of T, widened.
template <class T, int kLanes>
struct ChannelRun {
  using W = Wide<T>;
  using Simd = cpu::Simd<W, kLanes * sizeof(W)>;
  using Vector = typename Simd::Vector;

  static Vector load(const T* from) {
    if constexpr (std::is_same_v<T, W>) {
      return Simd::load(from);
    } else {
      W wide[kLanes];
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) wide[i] = widen(from[i]);
      return Simd::load(wide);
    }
  }

  // Loads one corner, or gives zeros if it is outside the image.
  static Vector load(const Image<const T>& image, const Position<W>& at, int corner, int channel) {
    return image.has(at, corner) ? load(image.corner(at, corner) + channel) : Vector{};
  }

  static void add(W* to, const Vector& vector) { Simd::store(to, Simd::load(to) + vector); }
};

template <class T>
void narrow_all(T* to, const Wide<T>* from, int count) {
  for (int i = 0; i < count; ++i) to[i] = narrow<T>(from[i]);
}

inline int64_t tasks(const Problem& p) { return p.batch * ceil_div(p.queries, kQueries); }

// Calls body(lanes, site, worker) for each query and group.
template <class T, class Params, class Body>
void for_each_site(const Context& context, const Params& p, Body&& body) {
  cpu::parallel_for(context, tasks(p), [&](auto bytes, int64_t sample, int worker) {
    const std::integral_constant<int, bytes / sizeof(Wide<T>)> lanes;
    const int first = int(peel(sample, ceil_div(p.queries, kQueries))) * kQueries;
    for (int query = first; query < std::min(first + kQueries, p.queries); ++query) {
      for (int g = 0; g < p.groups; ++g)
        body(lanes, QueryPoints<Params, T>(p, sample, query, g), worker);
    }
  });
}

template <class T, class Params>
void forward(const Context& context, const Params& p) {
  using W = Wide<T>;
  // Rounded up, so that no two threads share a cache line.
  const cpu::PerWorker<W> scratch(context, tasks(p), round_up(p.channels, 32));
  for_each_site<T>(context, p, [&](auto most, const QueryPoints<Params, T>& site, int worker) {
    W* sums = scratch[worker];
    std::fill_n(sums, p.channels, W{});
    for (int k = 0; k < p.points; ++k) {
      const Sample<W> point = site.point(k);
      if (!point.touches()) continue;
      const Image<const T> image = site.image(point);
      W shares[4];
      point.at.share(site.weight(k), shares);
      for_each_run<most>(p.channels, [&](auto lanes, int c) {
        using R = ChannelRun<T, lanes>;
        const auto part = [&](int i) { return shares[i] * R::load(image, point.at, i, c); };
        R::add(sums + c, (part(0) + part(1)) + (part(2) + part(3)));
      });
    }
    narrow_all(site.out(), sums, p.channels);
  });
}

template <class T, class Params>
void point_gradients(const Context& context, const Params& p) {
  using W = Wide<T>;
  for_each_site<T>(context, p, [&](auto most, const QueryPoints<Params, T>& site, int) {
    const T* grad = site.grad_out();
    site.write_gradients(true, [&](const Sample<W>& point) {
      if (!point.touches()) return Slopes<W>{};
      const Image<const T> image = site.image(point);
      W dots[4] = {};
      for_each_run<most>(p.channels, [&](auto lanes, int c) {
        using R = ChannelRun<T, lanes>;
        const auto g = R::load(grad + c);
        for (int i = 0; i < 4; ++i) dots[i] += cpu::sum(g * R::load(image, point.at, i, c));
      });
      return point.at.interpolate(dots);
    });
  });
}

// `band` has the sums of `count` cells from `first` on.
template <int kLanes, class Params, class T>
void add_to_band(const Params& p, const QueryPoints<Params, T>& site, Wide<T>* band, int first,
                 int count) {
  const T* grad = site.grad_out();
  for (int k = 0; k < p.points; ++k) {
    const Sample<Wide<T>> point = site.point(k);
    if (!point.touches()) continue;
    const Image<const T> image = site.image(point);
    const int cell =
        point.level.first_cell - first + point.at.y.cell * image.width + point.at.x.cell;
    if (cell >= count || cell + image.width + 1 < 0) continue;
    Wide<T> shares[4];
    point.at.share(site.weight(k), shares);
    for (int i = 0; i < 4; ++i) {
      const int corner = cell + i / 2 * image.width + i % 2;
      if (!(image.has(point.at, i) & inside(corner, count))) continue;
      Wide<T>* sums = stepped(band, corner, p.channels);
      for_each_run<kLanes>(p.channels, [&](auto lanes, int c) {
        ChannelRun<T, lanes>::add(sums + c, shares[i] * ChannelRun<T, lanes>::load(grad + c));
      });
    }
  }
}

template <class T, class Params>
void value_gradient(const Context& context, const Params& p) {
  using W = Wide<T>;
  const int64_t planes = p.batch * p.groups;
  const int each = ceil_div(p.cells, ceil_div(context.threads, planes));
  const int bands = ceil_div(p.cells, each);
  const int64_t worker_size = round_up(int64_t{each} * p.channels, 32);
  const cpu::PerWorker<W> scratch(context, planes * bands, worker_size);
  cpu::parallel_for(context, planes * bands, [&](auto bytes, int64_t sample, int worker) {
    const int first = int(peel(sample, bands)) * each, group = int(peel(sample, p.groups));
    const int count = std::min(each, p.cells - first);
    W* band = scratch[worker];
    std::fill_n(band, worker_size, W{});
    for (int query = 0; query < p.queries; ++query) {
      add_to_band<bytes / sizeof(W)>(p, QueryPoints<Params, T>(p, sample, query, group), band,
                                     first, count);
    }
    T* to = static_cast<T*>(p.grad_value) + (sample * p.cells + first) * p.pitch();
    for (int64_t cell = 0; cell < count; ++cell) {
      narrow_all(to + cell * p.pitch() + group * p.channels, band + cell * p.channels, p.channels);
    }
  });
}

}  // namespace on_cpu

template <class Operator>
void cpu_forward(const Context& context, const Forward<Operator>& p) {
  dispatch(p.dtype, [&](auto type) { on_cpu::forward<decltype(type)>(context, p); });
}

template <class Operator>
void cpu_backward(const Context& context, const Backward<Operator>& p) {
  dispatch(p.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.wants_point_gradients()) on_cpu::point_gradients<T>(context, p);
    if (p.grad_value) on_cpu::value_gradient<T>(context, p);
  });
}

}  // namespace matchops::sampling
