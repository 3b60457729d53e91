// The gradient of the value is a scatter of the output's gradient. This is the part of describing
// it that does not depend on where the points land.
#pragma once

#include "common/scatter/scatter.cuh"
#include "sampling/shared/query_softmax.h"

namespace matchops::sampling {

// Builds the scatter job; the caller sets job.batches.
template <class Operator>
scatter::Job scatter_job(const Backward<Operator>& p) {
  scatter::Job job{};
  job.samples = p.batch;
  job.groups = p.groups;
  job.channels = p.channels;
  job.sources = p.queries;
  job.cells = p.cells;
  job.points = p.queries * p.points;
  job.dtype = p.dtype;
  job.from = p.grad_out;
  job.to = p.grad_value;
  job.deterministic = p.deterministic;
  // With the softmax, at most a wide copy of the output and the gradients.
  const int64_t numbers = int64_t{p.queries} * (p.channels + 3 * p.points - 2 * p.softmax) +
                          int64_t{p.cells} * p.channels;
  job.scratch_bytes =
      std::max<int64_t>(p.batch * p.groups * numbers * size_of(wide(p.dtype)), 1 << 20);
  return job;
}

}  // namespace matchops::sampling
