// Where a source lands and what it adds to a cell.
//
// Bit kDims - 1 - axis of a corner says whether it is on the upper side along that axis.
#pragma once

#include "sampling/splat/params.h"

namespace matchops::splat {

template <int kDims>
MATCHOPS_INLINE constexpr bool is_upper(int corner, int axis) {
  return corner >> (kDims - 1 - axis) & 1;
}

// The three rules below take one source's numbers, or the vectors of cpu_sources.h.

// The share of the lower or upper cell along an axis. `rest` is the displacement less an integer
// next to it.
template <class V>
MATCHOPS_INLINE V share_along(const V& rest, bool upper) {
  const V share = upper ? rest : -rest;
  return (upper ? rest < 0 : !(rest < 0)) ? 1 + share : share;
}

// A corner's share: the product of along(axis, upper) over all axes but `skipped`.
template <class V, int kDims, class Along>
MATCHOPS_INLINE V share_of(int corner, int skipped, Along&& along) {
  V product = V{} + 1;
  MATCHOPS_UNROLL
  for (int axis = 0; axis < kDims; ++axis) {
    if (axis != skipped) product *= along(axis, is_upper<kDims>(corner, axis));
  }
  return product;
}

// Whether the cell after `cell` is the nearest, given the middle between them. Ties go away from
// zero.
template <class V, class Integer>
MATCHOPS_INLINE auto rounds_up(const V& position, const V& middle, const Integer& cell) {
  return (position > middle) | ((position == middle) & (cell >= 0));
}

// A source without its place. Each of `rest` is its displacement less the nearest integer, which is
// exact and gives both shares to full precision: a mean can depend on a share of 1e-9.
template <class W, int kDims>
struct alignas(4 * sizeof(W)) Shares {
  W rest[kDims];
  W weight;

  static MATCHOPS_INLINE Shares of(const Problem& p, const W (&flow)[kDims], W weight) {
    Shares shares;
    for (int axis = 0; axis < kDims; ++axis) {
      shares.rest[axis] = p.nearest ? 0 : flow[axis] - std::rint(flow[axis]);
    }
    shares.weight = weight;
    return shares;
  }

  static MATCHOPS_INLINE Shares read(const Problem& p, int64_t sample, int source) {
    W flow[kDims];
    p.flow.from(sample).read(flow, source);
    return of(p, flow, p.weight_of<W>(sample, source));
  }

  MATCHOPS_INLINE W along(int axis, bool upper) const { return share_along(rest[axis], upper); }

  MATCHOPS_INLINE W share(int corner, int skipped = -1) const {
    return share_of<W, kDims>(corner, skipped,
                              [&](int axis, bool upper) { return along(axis, upper); });
  }
};

// The cell of a source's corner 0.
template <int kDims>
struct TargetCell {
  int cell[kDims];
  bool touches = true;  // whether any corner is inside

  template <class W>
  MATCHOPS_INLINE TargetCell(const Problem& p, int source, const W (&flow)[kDims]) {
    for (int axis = kDims - 1; axis >= 0; --axis) {
      const int anchor = axis ? p.size[axis].peel(source) : source;
      cell[axis] = coordinate(anchor, flow[axis]).cell;
      if (p.nearest) {
        const W below = std::floor(flow[axis]);
        cell[axis] += flow[axis] > below && rounds_up(flow[axis], below + W(0.5), cell[axis]);
      }
      touches &= inside(cell[axis] + 1, p.size[axis].value + 1);
    }
  }

  MATCHOPS_INLINE bool has(const Problem& p, int corner) const {
    bool valid = true;
    for (int axis = 0; axis < kDims; ++axis) {
      valid &= inside(cell[axis] + is_upper<kDims>(corner, axis), p.size[axis].value);
    }
    return valid;
  }

  // The index of a corner in its sample. A corner that is outside gives the nearest cell.
  MATCHOPS_INLINE int index(const Problem& p, int corner) const {
    int index = 0;
    for (int axis = 0; axis < kDims; ++axis) {
      const int at = cell[axis] + is_upper<kDims>(corner, axis), size = p.size[axis].value;
      index = index * size + (at < 0 ? 0 : at < size ? at : size - 1);
    }
    return index;
  }
};

// 1 / x, which is exact for x = 1.
template <class W>
MATCHOPS_INLINE W reciprocal(W x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(W) == 4) return fast::reciprocal(x);
#endif
  return 1 / x;
}

// What one cell has received of kChannels channels. Softmax keeps it relative to the largest weight
// so far.
template <class W, int kChannels, bool kSoftmax>
struct CellSum {
  Totals<W> totals{0, kSoftmax ? -INFINITY : 0};
  W sums[kChannels] = {};

  // A source's share times its weight, or for softmax the share alone.
  template <class V>
  static MATCHOPS_INLINE V part(V share, V weight) {
    if constexpr (kSoftmax) return weight == -INFINITY ? 0 : share;
    return share > 0 ? share * weight : 0;
  }

  // With no part, even a NaN among the values stays out.
  template <class V>
  MATCHOPS_INLINE void add(V part, V weight, const V* values) {
    if (part == 0) return;
    if constexpr (kSoftmax) {
      add_scaled(weight, part, part, values);
    } else {
      totals.weight += part;
      totals.top += std::abs(part);
      for (int c = 0; c < kChannels; ++c) sums[c] += W(part) * values[c];
    }
  }

  MATCHOPS_INLINE void merge(const CellSum& other) {
    if constexpr (kSoftmax) {
      if (other.totals.weight != 0)
        add_scaled(other.totals.top, other.totals.weight, W(1), other.sums);
    } else {
      totals.weight += other.totals.weight;
      totals.top += other.totals.top;
      for (int c = 0; c < kChannels; ++c) sums[c] += other.sums[c];
    }
  }

  // `top` is the cell's largest weight, which only exponential modes read.
  MATCHOPS_INLINE void divide(const Problem& p, W top) {
    if (p.mode == Mode::sum) return;
    const W divisor = p.normaliser<W>().of_cell(top).divisor(totals.weight);
    // The reciprocal of a divisor that is too small to be normal would overflow.
    const W scale = std::abs(divisor) < W(1e-30) ? W(0x1p60) : 1;
    const W inverse = reciprocal(divisor * scale);
    for (W& sum : sums) sum = sum * scale * inverse;
  }

 private:
  template <class V>
  MATCHOPS_INLINE void add_scaled(V top, V weight, V factor, const V* values) {
    const bool larger = top > totals.top;
    const W ratio = exponential(-std::abs(top - V(totals.top)));
    const W old = larger ? ratio : 1, part = larger ? 1 : ratio;
    totals = {totals.weight * old + weight * part, larger ? top : totals.top};
    for (int c = 0; c < kChannels; ++c) sums[c] = sums[c] * old + factor * part * values[c];
  }
};

}  // namespace matchops::splat
