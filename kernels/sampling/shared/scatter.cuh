// The gradient of the value is a scatter of the output's gradient. This is the part of describing
// it that does not depend on where the points land.
#pragma once

#include "common/scatter/scatter.cuh"
#include "sampling/shared/problem.h"

namespace matchops::sampling {

// For a Softmax for each of [B, G, queries]. It is null without that option.
inline void* allocate_softmax(const Context& context, const Problem& p) {
  return p.softmax ? context.scratch(p.batch * p.groups * p.queries * 2 * size_of(wide(p.dtype)))
                   : nullptr;
}

void find_softmax(const Context& context, const Problem& problem, void* softmax);

// Builds the scatter job; the caller sets job.batches.
inline scatter::Job scatter_job(const Problem& p) {
  scatter::Job job{};
  job.samples = p.batch;
  job.groups = p.groups;
  job.channels = p.channels;
  job.sources = p.queries;
  job.cells = p.cells;
  job.points = p.queries * p.points;
  job.dtype = p.dtype;
  job.from = p.out;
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
