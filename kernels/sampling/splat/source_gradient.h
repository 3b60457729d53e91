// The gradients of one source, which it gathers from its corners, on the GPU.
//
// With g the gradient of a cell, the derivative for the weight that a source gives that cell is
// g . (value - out) / divisor. The part g . out is the same for all sources, and is computed once
// for each cell: `grad_dot_out`.
#pragma once

#include "sampling/splat/landing.h"

namespace matchops::splat {

template <class W, int kDims>
struct SourceGradient {
  static constexpr int kCorners = 1 << kDims;

  Shares<W, kDims> shares;
  bool lands;
  int cells[kCorners];  // safe to read, even for a corner that is outside
  W parts[kCorners];    // of the value in each cell's result
  W gains[kCorners];    // the factor of each of `dots` in that derivative, without the share
  W dots[kCorners];     // the caller adds each cell's gradient times the value

  SourceGradient() = default;

  // `grad_dot_out` are the whole batch's, or null to leave them out.
  MATCHOPS_INLINE SourceGradient(const BackwardParams& p, int64_t sample, int source,
                                 const W* grad_dot_out) {
    W flow[kDims];
    p.flow.from(sample).read(flow, source);
    const TargetCell<kDims> landing(p, source, flow);
    for (W& moved : flow) moved = landing.touches ? moved : 0;
    shares = Shares<W, kDims>::of(p, flow, p.weight_of<W>(sample, source));
    const bool softmax = p.softmax;
    lands = landing.touches & !(softmax & (shares.weight == -INFINITY));
    if (p.nearest) lands &= landing.has(p, 0);
    Totals<W> totals[kCorners] = {};
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      cells[corner] = landing.index(p, corner);
      dots[corner] = 0;
    }
    if (p.nearest) {
      MATCHOPS_UNROLL
      for (int& cell : cells) cell = cells[0];
    }
    if (p.totals) {
      MATCHOPS_UNROLL
      for (int i = 0; i < kCorners; ++i) totals[i] = *stepped(p.totals_of<W>(sample), cells[i], 1);
    }
    if (grad_dot_out) {
      MATCHOPS_UNROLL
      for (int i = 0; i < kCorners; ++i)
        dots[i] = -*stepped(grad_dot_out + sample * p.cells, cells[i], 1);
    }
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const auto [total, top] = totals[corner];
      const Normaliser<W> normaliser = p.normaliser<W>().of_cell(top);
      const W share = shares.share(corner), divisor = normaliser.divisor(total);
      const W inverse = reciprocal(divisor), mass = softmax ? total : top;
      const W excess = shares.weight - top, most = normaliser.largest_excess;
      const W weight = softmax ? exponential(excess > most ? most : excess) : shares.weight;
      const bool valid = lands & landing.has(p, corner) & !(p.nearest & (corner > 0));
      // A source that is alone in a cell cannot change it. Its rounding errors over a small divisor
      // would say otherwise.
      const bool alone = (divisor == total) & (std::abs(share * weight) >= mass * kNearlyAll<W>);
      const bool empty = (p.mode != Mode::sum) & (mass == 0) & (share == 0);
      parts[corner] = valid & (share > 0) ? (alone ? 1 : share * weight * inverse) : 0;
      gains[corner] = valid & !alone & !empty ? (softmax ? weight * inverse : inverse) : 0;
      if (divisor != total + normaliser.added) dots[corner] = 0;
    }
  }

  // Writes the gradients of the flow and the weight.
  MATCHOPS_INLINE void finish(const BackwardParams& p, int64_t sample, int source) const {
    W by_flow[kDims] = {}, by_weight[1] = {};
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const W gain = gains[corner] == 0 ? 0 : gains[corner] * dots[corner];
      by_weight[0] += shares.share(corner) * gain;
      MATCHOPS_UNROLL
      for (int axis = 0; axis < kDims; ++axis) {
        by_flow[axis] +=
            shares.share(corner, axis) * (is_upper<kDims>(corner, axis) ? gain : -gain);
      }
    }
    const W factor = p.softmax ? 1 : shares.weight;
    for (W& slope : by_flow) slope = lands & !p.nearest & (factor != 0) ? factor * slope : 0;
    if (p.grad_flow.data) p.grad_flow.from(sample).write(by_flow, source);
    if (p.grad_weight.data) p.grad_weight.from(sample).write(by_weight, source);
  }
};

}  // namespace matchops::splat
