// Deformable sampling: out[b, y, x, g] = sum_k weight[k] * sample(value[b, :, :, g], position[k]).
#pragma once

#include "sampling/shared/params.h"

namespace matchops::deform2d {

// ops/functions/_deform2d.py keeps these small enough for `coordinate`.
struct Axis {
  int size;   // of the value
  int cells;  // of the output
  int stride, dilation;
  int centre;  // pixels from the first tap to the anchor
  int reach;   // pixels from the anchor to the last tap
  int origin;  // the anchor of cell 0

  MATCHOPS_INLINE int anchor(int cell) const { return cell * stride + origin; }
};

// Pixels from the anchor to a point of the kernel's grid.
struct Tap {
  int y, x;
};

using sampling::Points;

// The queries are the output's pixels. On the GPU, offsets and weights must have one dtype.
struct Problem : sampling::Problem {
  Axis y, x;
  Divisor columns;  // x.cells
  Divisor kernel_height;
  int skipped;  // the tap that has no point, or K
  double scale;
  float float_scale;
  int exact_scale;  // the same if it is a small power of two, or else 0

  MATCHOPS_INLINE sampling::Level level() const { return {y.size, x.size, 0}; }

  template <class W>
  MATCHOPS_INLINE bool touches(const Position<W>& at) const {
    return at.touches(y.size, x.size);
  }

  MATCHOPS_INLINE Tap tap(int k) const {
    int column = k + (k >= skipped);
    const int row = kernel_height.peel(column);
    return {row * y.dilation - y.centre, column * x.dilation - x.centre};
  }

  // A point lies at anchor + exact_scale * tap + displacement(tap, offset). The side of an integer
  // on which it falls decides its gradient, so a scale that would round is applied in double.
  template <class W>
  MATCHOPS_INLINE W displacement(int tap, W offset) const {
    return exact_scale ? W(exact_scale) * offset : round_down<W>(scale * (tap + double(offset)));
  }

  struct Anchor {
    int y, x;
  };

  MATCHOPS_INLINE Anchor anchor(int query) const {
    const int column = columns.peel(query);
    return {y.anchor(query), x.anchor(column)};
  }

  template <class W>
  MATCHOPS_INLINE sampling::Sample<W> locate(const Anchor& anchor, int k, W by_x, W by_y) const {
    const Tap its = tap(k);
    return {{coordinate(anchor.y + exact_scale * its.y, displacement(its.y, by_y)),
             coordinate(anchor.x + exact_scale * its.x, displacement(its.x, by_x))},
            level(),
            W(scale),
            W(scale)};
  }
};

using ForwardParams = sampling::Forward<Problem>;
using BackwardParams = sampling::Backward<Problem>;

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);

}  // namespace matchops::deform2d
