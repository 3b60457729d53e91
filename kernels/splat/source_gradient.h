// The gradients of one source, which it gathers from its corners, for the CPU and the GPU.
//
// With g the gradient of a cell, moving weight there is worth g . (value - out) / divisor. The part
// g . out is the same for all sources, and is computed once for each cell: its `worth`.
#pragma once

#include "splat/landing.h"

namespace matchops::splat {

template <class W, int kDims>
struct SourceGradient {
  static constexpr int kCorners = 1 << kDims;

  Shares<W, kDims> shares;
  int cells[kCorners];  // -1 for none
  W parts[kCorners];    // of the value in each cell's result
  W dots[kCorners] = {};  // for the caller to fill: each cell's gradient times the value

  SourceGradient() = default;

  MATCHOPS_INLINE SourceGradient(const Problem& p, int64_t sample, int source) {
    W flow[kDims];
    p.flow.read(flow, sample, source);
    shares = Shares<W, kDims>::of(p, flow, p.weight_of<W>(sample, source));
    const Landing<kDims> landing(p, source, flow);
    const bool lands = landing.touches && (p.mode != Mode::softmax || shares.weight != -INFINITY);
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      cells[corner] = lands && !(p.nearest && corner) ? landing.index(p, corner) : -1;
    }
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const Corner at = look_at(p, sample, corner);
      parts[corner] = cells[corner] >= 0 && at.share > 0 ? at.over_divisor(at.share * at.weight) : 0;
    }
  }

  // Writes the gradients of the flow and the weight. `worths` are the sample's; a sum has none.
  MATCHOPS_INLINE void finish(const Problem& p, int64_t sample, int source, const W* worths) const {
    W by_flow[kDims] = {}, by_weight[1] = {};
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const Corner at = look_at(p, sample, corner);
      const W worth = worths && cells[corner] >= 0 ? worths[cells[corner]] : 0;
      const bool normalised = p.mode != Mode::sum;
      const W mass = p.mode == Mode::softmax ? at.totals.weight : at.totals.top;
      // A source that is alone in a cell cannot change it. Its rounding errors over a small divisor
      // would say otherwise.
      const bool alone = at.divisor == at.totals.weight && std::abs(at.share * at.weight) >= mass * kNearlyAll;
      if (cells[corner] < 0 || (normalised && (alone || (at.share == 0 && mass == 0)))) continue;
      const bool follows = at.divisor == at.totals.weight || p.mode == Mode::mean_plus_eps;
      const W gain = at.over_divisor(dots[corner] - (follows ? worth : 0));
      if (at.share > 0) by_weight[0] += at.share * gain * (p.mode == Mode::softmax ? at.weight : 1);
      if (at.weight == 0 || p.nearest) continue;
      MATCHOPS_UNROLL
      for (int axis = 0; axis < kDims; ++axis) {
        const W slope = shares.share(corner, axis) * at.weight * gain;
        by_flow[axis] += is_upper<kDims>(corner, axis) ? slope : -slope;
      }
    }
    if (p.grad_flow.data) p.grad_flow.write(by_flow, sample, source);
    if (p.grad_weight.data) p.grad_weight.write(by_weight, sample, source);
  }

 private:
  static constexpr W kNearlyAll = sizeof(W) == 4 ? 1 - 0x1p-22 : 1 - 0x1p-51;

  struct Corner {
    Totals<W> totals;
    W share, weight, divisor;  // for softmax the weight is exp(w - top), and at most 1

    MATCHOPS_INLINE W over_divisor(W number) const {
#ifdef __CUDA_ARCH__
      if constexpr (sizeof(W) == 4) return divisor == 0 ? 0 : __fdividef(number, divisor);
#endif
      return divisor == 0 ? 0 : number / divisor;
    }
  };

  MATCHOPS_INLINE Corner look_at(const Problem& p, int64_t sample, int corner) const {
    Corner at{{}, shares.share(corner), shares.weight};
    if (p.totals && cells[corner] >= 0) at.totals = p.totals_of<W>(sample)[cells[corner]];
    if (p.mode == Mode::softmax) {
      at.weight = at.weight > at.totals.top ? 1 : decay(at.weight - at.totals.top);
    }
    at.divisor = p.divisor(at.totals.weight);
    return at;
  }
};

}  // namespace matchops::splat
