// Bilinear scatter without float atomics: to[cell] = sum of share * weight * from[source].
//
// The points (points.cuh) are first sorted into bins by where they land (bins.cuh), and each cell
// then gathers from its bins (sum_bins.cu).
// Why: a point moves 16 bytes once, where atomics would move all its channels four times; every
// cell has one writer, so nothing is zeroed or converted; and it hardly matters where the points
// land.
//
// This suits channels-last groups with many points in a cell. splat has about one source in a cell,
// either layout, three dimensions and a softmax, and so gathers in its own way.
#pragma once

#include "common/scatter/counting_sort.cuh"
#include "common/scatter/stable_sort.cuh"

namespace matchops::scatter {

// W is the type in which job.dtype is summed.
template <class W, class Points, class Layers>
void run(const Context& context, const Job& job, const Points& points, const Layers& layers) {
  Batches<Points, Layers> batches{points, layers, job,
                                  {},     {},     Divisor(ceil_div(job.batches, kThreads))};
  const bool stably = job.deterministic || !counting::fits<W>(context);

  // The planes are done in the fewest equal slices that fit the scratch memory and 32-bit indices.
  const int64_t counters = layers.per_plane + 1, places = round_up(job.points, 4);
  const int64_t record_bytes = places * (sizeof(Record<W>) + stably * sizeof(int));
  const int64_t plane_bytes = record_bytes + counters * sizeof(int);
  const int64_t indexable =
      limits().indices / std::max(places, counters * ceil_div(job.channels, 8));
  const int64_t planes = std::max<int64_t>(1, std::min(job.scratch_bytes / plane_bytes, indexable));
  const auto part = [](int64_t total, int64_t most) {
    return int(ceil_div(total, ceil_div(total, most)));
  };
  const int groups = part(job.groups, planes);
  const int samples = groups < job.groups ? 1 : part(job.samples, planes / groups);
  Arena::allocate(context, [&](Arena& arena) {
    char* records;
    arena.take(records, samples * groups * record_bytes);
    arena.take(batches.bins.ends, samples * groups * counters);
    batches.bins.records = records;
  });

  for (int64_t sample = 0; sample < job.samples; sample += samples) {
    for (int group = 0; group < job.groups; group += groups) {
      batches.slice = {sample, group, int(std::min<int64_t>(samples, job.samples - sample)),
                       Divisor(std::min(groups, job.groups - group))};
      const PointBins bins = stably ? stable::sort_records<W>(context, batches)
                                    : counting::sort_records<W>(context, batches);
      sum_bins(context, job, batches.slice, bins, layers);
    }
  }
}

}  // namespace matchops::scatter
