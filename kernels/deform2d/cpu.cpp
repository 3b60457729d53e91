// Deformable sampling on the CPU, with vectors along a group's channels.
//
// The output and the points' gradients are divided among threads by rows of the output. The value's
// gradient is divided by group, and by bands of its rows if there are too few groups: a task goes
// through all the group's points in order and adds those in its band, so the sums do not depend on
// the number of threads.
#include "common/cpu.h"
#include "deform2d/params.h"

namespace matchops::deform2d {
namespace {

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
struct Run {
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

  // Zeros, if the corner is outside.
  static Vector load(const Image<const T>& image, const Position<W>& at, int corner, int channel) {
    return image.has(at, corner) ? load(image.corner(at, corner) + channel) : Vector{};
  }

  static void add(W* to, const Vector& vector) { Simd::store(to, Simd::load(to) + vector); }

  static W sum(const Vector& vector) {
    if constexpr (kLanes == 1) {
      return vector[0];
    } else {
      using Half = Run<W, kLanes / 2>;
      const W* lanes = reinterpret_cast<const W*>(&vector);
      return Half::sum(Half::load(lanes) + Half::load(lanes + kLanes / 2));
    }
  }
};

template <class T>
void narrow_all(T* to, const Wide<T>* from, int count) {
  for (int i = 0; i < count; ++i) to[i] = narrow<T>(from[i]);
}

// Calls body(lanes, site, sample, worker) for each output pixel and group.
template <class P, class Body>
void for_each_site(const Context& context, const Problem& p, Body&& body) {
  cpu::parallel_for(context, p.batch * p.y.cells, [&](auto bytes, int64_t sample, int worker) {
    const std::integral_constant<int, bytes / sizeof(Wide<P>)> lanes;
    const int y = int(peel(sample, p.y.cells));
    for (int x = 0; x < p.x.cells; ++x) {
      for (int g = 0; g < p.groups; ++g) body(lanes, Site<P>(p, sample, y, x, g), sample, worker);
    }
  });
}

template <class T, class P>
void forward(const Context& context, const Problem& p) {
  using W = Wide<T>;
  const int64_t room = round_up(p.channels, 32);  // so that no two threads share a cache line
  const int workers = cpu::workers(context, p.batch * p.y.cells);
  W* scratch = static_cast<W*>(context.scratch(workers * room * sizeof(W)));
  for_each_site<P>(context, p, [&](auto most, const Site<P>& site, int64_t sample, int worker) {
    const Image<const T> image = p.image<T>(sample, site.group);
    W* sums = scratch + worker * room;
    std::fill_n(sums, p.channels, W{});
    for (int k = 0; k < p.points; ++k) {
      const Position<W> at = site.position(k);
      if (!p.touches(at)) continue;
      W shares[4];
      at.share(site.weight(k), shares);
      for_each_run<most>(p.channels, [&](auto lanes, int c) {
        using R = Run<T, lanes>;
        const auto part = [&](int i) { return shares[i] * R::load(image, at, i, c); };
        R::add(sums + c, (part(0) + part(1)) + (part(2) + part(3)));
      });
    }
    narrow_all(p.out_at<T>(site.pixel, site.group), sums, p.channels);
  });
}

template <class T, class P>
void point_gradients(const Context& context, const Problem& p) {
  using W = Wide<T>;
  for_each_site<P>(context, p, [&](auto most, const Site<P>& site, int64_t sample, int) {
    const Image<const T> image = p.image<T>(sample, site.group);
    const T* grad = p.out_at<T>(site.pixel, site.group);
    site.write_gradients(true, [&](const Position<W>& at) {
      if (!p.touches(at)) return Slopes<W>{};
      W dots[4] = {};
      for_each_run<most>(p.channels, [&](auto lanes, int c) {
        using R = Run<T, lanes>;
        const auto g = R::load(grad + c);
        for (int i = 0; i < 4; ++i) dots[i] += R::sum(g * R::load(image, at, i, c));
      });
      return at.interpolate(dots);
    });
  });
}

template <int kLanes, class T, class P>
void add_to_band(const Problem& p, const Site<P>& site, const Image<Wide<T>>& band, int top) {
  const T* grad = p.out_at<T>(site.pixel, site.group);
  for (int k = 0; k < p.points; ++k) {
    auto at = site.position(k);
    at.y.cell -= top;
    if (!at.touches(band.height, band.width)) continue;
    Wide<T> shares[4];
    at.share(site.weight(k), shares);
    for_each_run<kLanes>(p.channels, [&](auto lanes, int c) {
      using R = Run<T, lanes>;
      const auto g = R::load(grad + c);
      for (int i = 0; i < 4; ++i) {
        if (band.has(at, i)) R::add(band.corner(at, i) + c, shares[i] * g);
      }
    });
  }
}

template <class T, class P>
void value_gradient(const Context& context, const Problem& p) {
  using W = Wide<T>;
  const int64_t planes = p.batch * p.groups;
  const int rows = ceil_div(p.y.size, ceil_div(context.threads, planes));
  const int bands = ceil_div(p.y.size, rows);
  const int64_t room = round_up(int64_t{rows} * p.x.size * p.channels, 32);
  const int workers = cpu::workers(context, planes * bands);
  W* scratch = static_cast<W*>(context.scratch(workers * room * sizeof(W)));
  cpu::parallel_for(context, planes * bands, [&](auto bytes, int64_t sample, int worker) {
    const int top = int(peel(sample, bands)) * rows, group = int(peel(sample, p.groups));
    const Image<W> band{scratch + worker * room, std::min(rows, p.y.size - top), p.x.size,
                        p.channels};
    std::fill_n(band.data, room, W{});
    for (int y = 0; y < p.y.cells; ++y) {
      for (int x = 0; x < p.x.cells; ++x) {
        add_to_band<bytes / sizeof(W), T>(p, Site<P>(p, sample, y, x, group), band, top);
      }
    }
    T* to = static_cast<T*>(p.grad_value) + (sample * p.y.size + top) * p.x.size * p.pitch();
    for (int64_t cell = 0; cell < band.height * band.width; ++cell) {
      narrow_all(to + cell * p.pitch() + group * p.channels, band.data + cell * p.channels,
                 p.channels);
    }
  });
}

}  // namespace

void cpu_forward(const Context& context, const Problem& p) {
  p.dispatch_types(
      [&](auto type, auto point) { forward<decltype(type), decltype(point)>(context, p); });
  record("deform2d.cpu_forward");
}

void cpu_backward(const Context& context, const Problem& p) {
  p.dispatch_types([&](auto type, auto point) {
    if (p.wants_point_gradients()) point_gradients<decltype(type), decltype(point)>(context, p);
    if (p.grad_value) value_gradient<decltype(type), decltype(point)>(context, p);
  });
  record("deform2d.cpu_backward");
}

}  // namespace matchops::deform2d
