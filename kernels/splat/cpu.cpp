// Forward warping on the CPU.
//
// A forward task owns a band of one sample's cells and some channels. It goes through the sources
// in order, leaving out the runs that land elsewhere, so the sums do not depend on the number of
// threads.
#include "common/cpu.h"
#include "splat/source_gradient.h"

namespace matchops::splat {
namespace {

constexpr int kRun = 256;  // sources

// Calls body(sample, begin, end) for each run of sources or cells.
template <class Body>
void for_each_run(const Context& context, const Problem& p, Body&& body) {
  const int runs = ceil_div(p.cells, kRun);
  cpu::parallel_for(context, p.batch * runs, [&](auto, int64_t sample, int) {
    const int begin = int(peel(sample, runs)) * kRun;
    body(sample, begin, std::min(begin + kRun, p.cells));
  });
}

// Along the slowest axis.
struct Extent {
  int first, last;
};

// The cells that each run of sources may touch.
template <class W>
const Extent* find_extents(const Context& context, const Problem& p) {
  const int runs = ceil_div(p.cells, kRun), slab = p.cells / p.size[0].value;
  auto* extents = static_cast<Extent*>(context.scratch(p.batch * runs * sizeof(Extent)));
  for_each_run(context, p, [&](int64_t sample, int begin, int end) {
    W least = INFINITY, most = -INFINITY;
    for (int source = begin; source < end; ++source) {
      W flow[1];
      p.flow.from(sample).read(flow, source);
      least = flow[0] < least ? flow[0] : least;
      most = flow[0] > most ? flow[0] : most;
    }
    extents[sample * runs + begin / kRun] = {coordinate(begin / slab, least).cell,
                                             coordinate((end - 1) / slab, most).cell + 1};
  });
  return extents;
}

// Adds the sources [begin, end) to the cells from `first` on.
template <class W, int kDims, int kChannels, bool kSoftmax>
void add_run(const Problem& p, int64_t sample, int channel, int begin, int end,
             CellSum<double, kChannels, kSoftmax>* sums, int first, int cells) {
  W values[kRun][kChannels] = {};
  dispatch_narrower<W>(p.value.dtype, [&](auto type) {
    for (int c = 0; c < std::min(kChannels, p.channels - channel); ++c) {
      const Field from = p.value.from(sample, channel + c);
      for (int i = begin; i < end; ++i)
        values[i - begin][c] = widen(*from.at<decltype(type)>(0, i));
    }
  });
  for (int source = begin; source < end; ++source) {
    W flow[kDims];
    p.flow.from(sample).read(flow, source);
    const Landing<kDims> landing(p, source, flow);
    if (!landing.touches) continue;
    const auto shares = Shares<W, kDims>::of(p, flow, p.weight_of<W>(sample, source));
    MATCHOPS_UNROLL
    for (int corner = 0; corner < 1 << kDims; ++corner) {
      const int cell = landing.index(p, corner) - first;
      if (!landing.has(p, corner) || !inside(cell, cells)) continue;
      sums[cell].add(sums->part(shares.share(corner), shares.weight), shares.weight,
                     values[source - begin]);
    }
  }
}

template <class W, class Sum>
void write_cells(const Problem& p, int64_t sample, int channel, Sum* sums, int first, int cells) {
  const int count = std::min<int>(std::size(sums->sums), p.channels - channel);
  for (int begin = 0; begin < cells; begin += kRun) {
    const int end = std::min(begin + kRun, cells);
    for (int i = begin; i < end; ++i) {
      const auto [weight, top] = sums[i].totals;
      if (p.totals && channel == 0) p.totals_of<W>(sample)[first + i] = {W(weight), W(top)};
      sums[i].divide(p);
    }
    dispatch_narrower<W>(p.out.dtype, [&](auto type) {
      using T = decltype(type);
      for (int c = 0; c < count; ++c) {
        const Field to = p.out.from(sample, channel + c);
        for (int i = begin; i < end; ++i) *to.at<T>(0, first + i) = narrow<T>(W(sums[i].sums[c]));
      }
    });
  }
}

// The sums are doubles, as one after another many floats would lose their digits.
template <class W, int kDims, int kChannels, bool kSoftmax>
void forward(const Context& context, const Problem& p) {
  using Sum = CellSum<double, kChannels, kSoftmax>;
  const Extent* extents = find_extents<W>(context, p);
  const int size = p.size[0].value, slab = p.cells / size, runs = ceil_div(p.cells, kRun);
  const int chunks = ceil_div(p.channels, kChannels);
  // With four tasks for each thread, their sums together are smaller than the results.
  const int depth = int(ceil_div(size, ceil_div(4 * context.threads, p.batch * chunks)));
  const int bands = ceil_div(size, depth);
  const int64_t tasks = p.batch * chunks * bands, room = int64_t{depth} * slab;
  auto* memory =
      static_cast<Sum*>(context.scratch(cpu::workers(context, tasks) * room * sizeof(Sum)));
  cpu::parallel_for(context, tasks, [&](auto, int64_t sample, int worker) {
    const int channel = int(peel(sample, chunks)) * kChannels,
              top = int(peel(sample, bands)) * depth;
    const int cells = std::min(depth, size - top) * slab;
    Sum* sums = memory + worker * room;
    std::fill_n(sums, cells, Sum{});
    for (int run = 0; run < runs; ++run) {
      const auto [first, last] = extents[sample * runs + run];
      if (last < top || first >= top + depth) continue;
      add_run<W, kDims>(p, sample, channel, run * kRun, std::min((run + 1) * kRun, p.cells), sums,
                        top * slab, cells);
    }
    write_cells<W>(p, sample, channel, sums, top * slab, cells);
  });
}

template <class T>
const Wide<T>* find_worths(const Context& context, const Problem& p) {
  auto* worths = static_cast<Wide<T>*>(context.scratch(p.batch * p.cells * sizeof(Wide<T>)));
  for_each_run(context, p, [&](int64_t sample, int begin, int end) {
    Wide<T>* to = worths + sample * p.cells;
    std::fill(to + begin, to + end, 0);
    for (int c = 0; c < p.channels; ++c) {
      const Field grad = p.grad.from(sample, c), out = p.out.from(sample, c);
      for (int i = begin; i < end; ++i) to[i] += widen(*grad.at<T>(0, i)) * widen(*out.at<T>(0, i));
    }
  });
  return worths;
}

// Some sources at a time go through the channels together, so that few planes are in use at once.
template <class T, int kDims>
void backward(const Context& context, const Problem& p) {
  using W = Wide<T>;
  using Source = SourceGradient<W, kDims>;
  constexpr int kTogether = 64;
  const W* worths = p.totals && p.wants_geometry() ? find_worths<T>(context, p) : nullptr;
  for_each_run(context, p, [&](int64_t sample, int begin, int end) {
    for (int first = begin; first < end; first += kTogether) {
      const int count = std::min(kTogether, end - first);
      Source sources[kTogether];
      for (int i = 0; i < count; ++i) sources[i] = Source(p, sample, first + i, worths);
      for (int c = 0; c < p.channels; ++c) {
        const Field grad = p.grad.from(sample, c), values = p.value.from(sample, c);
        for (int i = 0; i < count; ++i) {
          Source& source = sources[i];
          const W value = widen(*values.at<T>(0, first + i));
          W sum = 0;
          MATCHOPS_UNROLL
          for (int corner = 0; corner < Source::kCorners; ++corner) {
            const W its = widen(*grad.at<T>(0, source.cells[corner]));
            sum += source.parts[corner] * its;
            source.dots[corner] += value * its;
          }
          if (p.grad_value.data) {
            *p.grad_value.from(sample, c).at<T>(0, first + i) = narrow<T>(source.lands ? sum : 0);
          }
        }
      }
      for (int i = 0; i < count && p.wants_geometry(); ++i) sources[i].finish(p, sample, first + i);
    }
  });
}

}  // namespace

void cpu_forward(const Context& context, const Problem& p) {
  p.dispatch_shape([&](auto type, auto dims) {
    using W = decltype(type);
    const bool softmax = p.mode == Mode::softmax;
    if (p.channels <= 4)
      return (softmax ? forward<W, dims, 4, true> : forward<W, dims, 4, false>)(context, p);
    (softmax ? forward<W, dims, 8, true> : forward<W, dims, 8, false>)(context, p);
  });
  record("splat.cpu_forward");
}

void cpu_backward(const Context& context, const Problem& p) {
  dispatch(p.value.dtype, [&](auto type) {
    (p.dims == 2 ? backward<decltype(type), 2> : backward<decltype(type), 3>)(context, p);
  });
  record("splat.cpu_backward");
}

}  // namespace matchops::splat
