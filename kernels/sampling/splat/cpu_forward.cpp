// Forward warping on the CPU.
//
// A task owns a slab of one sample's cells and some channels. It goes through the sources in order,
// leaving out the runs that land elsewhere, so the sums do not depend on the number of threads.
// Softmax first finds each cell's largest weight in the same way, and is then a mean.
#include "sampling/splat/cpu_sources.h"

namespace matchops::splat {
namespace {

// A range of cells along the slowest axis.
struct Extent {
  int first, last;
};

// The cells that each run of sources may touch.
template <class W>
const Extent* find_extents(const Context& context, const ForwardParams& p) {
  const int runs = ceil_div(p.cells, kRun), slab = p.cells / p.size[0].value;
  Extent* extents = context.scratch<Extent>(p.batch * runs);
  for_each_run(context, p, [&](auto, int64_t sample, int begin, int end) {
    W flows[kRun], least = INFINITY, most = -INFINITY;
    read_cells(flows, p.flow.from(sample), begin, end - begin);
    for (int i = 0; i < end - begin; ++i) {
      least = flows[i] < least ? flows[i] : least;
      most = flows[i] > most ? flows[i] : most;
    }
    extents[sample * runs + begin / kRun] = {coordinate(begin / slab, least).cell,
                                             coordinate((end - 1) / slab, most).cell + 1};
  });
  return extents;
}

// Some adjacent slices of one sample's cells.
struct Slab {
  int64_t sample;
  Extent extent;
  int first, cells;

  // Calls body(begin, end) for each run of sources that may touch it.
  template <class Body>
  void for_each_run(const ForwardParams& p, const Extent* extents, Body&& body) const {
    const int runs = ceil_div(p.cells, kRun);
    for (int run = 0; run < runs; ++run) {
      const Extent its = extents[sample * runs + run];
      if (its.last < extent.first || its.first > extent.last) continue;
      body(run * kRun, std::min((run + 1) * kRun, p.cells));
    }
  }

  // Which of some sources give a cell of it a share at a corner.
  template <class S>
  auto takes(const S& sources, int corner) const {
    const auto cell = sources.cells[corner] - first;
    return sources.valid[corner] & (sources.share(corner) > 0) & (cell >= 0) & (cell < cells);
  }
};

// Divides the batch into slabs, so that each thread has four tasks if a slab is `tasks` of them.
struct Slabs {
  int size, slab, depth;
  int64_t count;

  Slabs(const Context& context, const ForwardParams& p, int tasks)
      : size(p.size[0].value),
        slab(p.cells / size),
        depth(int(ceil_div(size, ceil_div(4 * context.threads, p.batch * tasks)))),
        count(p.batch * ceil_div(size, depth)) {}

  Slab operator[](int64_t index) const {
    const int first = int(peel(index, ceil_div(size, depth))) * depth;
    const int slices = std::min(depth, size - first);
    return {index, {first, first + slices - 1}, first * slab, slices * slab};
  }
};

// Sets softmax's Totals::top.
template <class W, int kDims>
void find_tops(const Context& context, const ForwardParams& p, const Extent* extents) {
  const Slabs slabs(context, p, 1);
  cpu::parallel_for(context, slabs.count, [&](auto bytes, int64_t index, int) {
    using S = SourceVector<W, kDims, bytes>;
    const Slab slab = slabs[index];
    Totals<W>* totals = p.totals_of<W>(slab.sample);
    std::fill_n(totals + slab.first, slab.cells, Totals<W>{0, -W(INFINITY)});
    slab.for_each_run(p, extents, [&](int begin, int end) {
      const SourceRun<W, kDims> run(p, slab.sample, begin, end);
      for (int first = 0; first < end - begin; first += S::kLanes) {
        const S sources(p, run, first);
        MATCHOPS_UNROLL
        for (int corner = 0; corner < S::kCorners; ++corner) {
          const auto cells = slab.takes(sources, corner) ? sources.cells[corner] : -1;
          for (int lane = 0; lane < S::kLanes; ++lane) {
            if (cells[lane] < 0) continue;
            W& top = totals[cells[lane]].top;
            top = std::max(top, run.weights[first + lane]);
          }
        }
      }
    });
  });
}

// The sums are doubles, as one after another many floats would lose their digits.
template <int kChannels>
using Sum = CellSum<double, kChannels, false>;

template <class W, int kDims, int kBytes, int kChannels>
void add_run(const ForwardParams& p, const Slab& slab, int channel, int begin, int end,
             Sum<kChannels>* sums) {
  using S = SourceVector<W, kDims, kBytes>;
  const SourceRun<W, kDims> run(p, slab.sample, begin, end);
  W planes[kChannels][kRun] = {};
  for (int c = 0; c < std::min(kChannels, p.channels - channel); ++c) {
    read_cells(planes[c], p.value.from(slab.sample, channel + c), begin, end - begin);
  }
  double values[kRun][kChannels];
  for (int i = 0; i < kRun; ++i) {
    for (int c = 0; c < kChannels; ++c) values[i][c] = planes[c][i];
  }
  for (int first = 0; first < end - begin; first += S::kLanes) {
    const S sources(p, run, first);
    typename S::V parts[S::kCorners];
    MATCHOPS_UNROLL
    for (int corner = 0; corner < S::kCorners; ++corner) {
      const auto top = [&](int cell) { return p.totals_of<W>(slab.sample)[cell].top; };
      const auto weight =
          p.softmax ? sources.weight_under(sources.gather(corner, top), 0) : sources.weight;
      parts[corner] = slab.takes(sources, corner) ? sources.share(corner) * weight : 0;
    }
    for (int lane = 0; lane < S::kLanes; ++lane) {
      MATCHOPS_UNROLL
      for (int corner = 0; corner < S::kCorners; ++corner) {
        const double part = parts[corner][lane];
        if (part == 0) continue;
        Sum<kChannels>* sum = sums + (sources.cells[corner][lane] - slab.first);
        sum->add(part, part, values[first + lane]);
        // The last corner is the first to reach a row, and the next sources follow along it.
        if (corner == S::kCorners - 1) __builtin_prefetch(sum + 32, 1);
      }
    }
  }
}

template <class W, int kChannels>
void write_slab(const ForwardParams& p, const Slab& slab, int channel, Sum<kChannels>* sums) {
  for (int begin = 0; begin < slab.cells; begin += kRun) {
    const int count = std::min(kRun, slab.cells - begin), first = slab.first + begin;
    W planes[kChannels][kRun];
    for (int i = 0; i < count; ++i) {
      Sum<kChannels> sum = sums[begin + i];
      if (p.totals && channel == 0) {
        Totals<W>& totals = p.totals_of<W>(slab.sample)[first + i];
        totals.weight = W(sum.totals.weight);
        if (!p.softmax) totals.top = W(sum.totals.top);
      }
      sum.divide(p, p.softmax ? p.totals_of<W>(slab.sample)[first + i].top : 0);
      for (int c = 0; c < kChannels; ++c) planes[c][i] = W(sum.sums[c]);
    }
    for (int c = 0; c < std::min(kChannels, p.channels - channel); ++c) {
      write_cells(p.out.from(slab.sample, channel + c), planes[c], first, count);
    }
  }
}

template <class W, int kDims, int kChannels>
void forward(const Context& context, const ForwardParams& p, const Extent* extents) {
  const int chunks = ceil_div(p.channels, kChannels);
  // With four tasks for each thread, their sums together are smaller than the results.
  const Slabs slabs(context, p, chunks);
  const int64_t tasks = slabs.count * chunks;
  const cpu::PerWorker<Sum<kChannels>> scratch(context, tasks, int64_t{slabs.depth} * slabs.slab);
  cpu::parallel_for(context, tasks, [&](auto bytes, int64_t index, int worker) {
    const int channel = int(peel(index, chunks)) * kChannels;
    const Slab slab = slabs[index];
    Sum<kChannels>* sums = scratch[worker];
    std::fill_n(sums, slab.cells, Sum<kChannels>{});
    slab.for_each_run(p, extents, [&](int begin, int end) {
      add_run<W, kDims, bytes>(p, slab, channel, begin, end, sums);
    });
    write_slab<W>(p, slab, channel, sums);
  });
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  p.dispatch_shape([&](auto type, auto dims) {
    using W = decltype(type);
    const Extent* extents = find_extents<W>(context, p);
    if (p.softmax) find_tops<W, dims>(context, p, extents);
    (p.channels <= 4 ? forward<W, dims, 4> : forward<W, dims, 8>)(context, p, extents);
  });
  record("splat.cpu_forward");
}

}  // namespace matchops::splat
