// Where sources land, on the CPU: the rules of landing.h for a vector of them.
//
// A lane for each source takes the place of branches on their flow, which nothing could predict.
#pragma once

#include "common/cpu.h"
#include "sampling/splat/landing.h"

namespace matchops::splat {

constexpr int kRun = 256;  // sources

// Calls body(vector_bytes, sample, begin, end) for each run of sources or cells.
template <class Body>
void for_each_run(const Context& context, const Problem& p, Body&& body) {
  const int runs = ceil_div(p.cells, kRun);
  cpu::parallel_for(context, p.batch * runs, [&](auto bytes, int64_t sample, int) {
    const int begin = int(peel(sample, runs)) * kRun;
    body(bytes, sample, begin, std::min(begin + kRun, p.cells));
  });
}

// Calls body(i, the elements from a cell to the i-th next), as vector code if they are adjacent.
template <class T, class Body>
void for_each_step(const Field& field, int count, Body&& body) {
  const int64_t step = field.cell / int{sizeof(T)};
  if (step == 1) {
    for (int i = 0; i < count; ++i) body(i, i);
  } else {
    for (int i = 0; i < count; ++i) body(i, i * step);
  }
}

// `count` cells of a field's first channel, whatever their type.
template <class W>
void read_cells(W* to, const Field& from, int first, int count) {
  dispatch_narrower<W>(from.dtype, [&](auto type) {
    using T = decltype(type);
    const T* cells = from.at<T>(0, first);
    for_each_step<T>(from, count, [&](int i, int64_t at) { to[i] = widen(cells[at]); });
  });
}

template <class W>
void write_cells(const Field& to, const W* from, int first, int count) {
  dispatch_narrower<W>(to.dtype, [&](auto type) {
    using T = decltype(type);
    T* cells = to.at<T>(0, first);
    for_each_step<T>(to, count, [&](int i, int64_t at) { cells[at] = narrow<T>(from[i]); });
  });
}

// At most 32 bytes, as GCC takes wider masks apart when it combines them.
template <class W, int kBytes>
using Lanes = cpu::Simd<W, std::min(kBytes, 32)>;

// The places, flows and weights of a run of sources. It is padded with some that land nowhere.
template <class W, int kDims>
struct SourceRun {
  int anchors[kDims][kRun];
  W flows[kDims][kRun], weights[kRun];

  SourceRun(const Problem& p, int64_t sample, int begin, int end) {
    const int count = end - begin;
    for (int i = 0; i < kRun; ++i) {
      int source = begin + i;
      for (int axis = kDims - 1; axis > 0; --axis) anchors[axis][i] = p.size[axis].peel(source);
      anchors[0][i] = source;
    }
    for (int axis = 0; axis < kDims; ++axis) {
      read_cells(flows[axis], p.flow.from(sample, axis), begin, count);
      std::fill(flows[axis] + count, flows[axis] + kRun, W(NAN));
    }
    if (p.weight.data) read_cells(weights, p.weight.from(sample), begin, count);
    std::fill(weights + (p.weight.data ? count : 0), weights + kRun, W(1));
  }
};

// A vector of sources.
template <class W, int kDims, int kBytes>
struct SourceVector {
  static constexpr int kCorners = 1 << kDims, kLanes = Lanes<W, kBytes>::kLanes;
  using V = typename Lanes<W, kBytes>::Vector;
  using Integers = fast::Bits<V>;  // and masks

  V weight;
  V along[kDims][2];         // the lower and the upper share
  Integers cells[kCorners];  // safe to read, even for a corner that is not there
  Integers valid[kCorners];  // whether the corner is inside, and the source is not dropped

  SourceVector() = default;

  SourceVector(const Problem& p, const SourceRun<W, kDims>& run, int first) {
    constexpr W kFar = 1 << 30;
    weight = Lanes<W, kBytes>::load(run.weights + first);
    Integers sides[kDims][2], within[kDims][2];
    MATCHOPS_UNROLL
    for (int axis = 0; axis < kDims; ++axis) {
      V flow = Lanes<W, kBytes>::load(run.flows[axis] + first);
      flow = (flow > -kFar) & (flow < kFar) ? flow : kFar;
      const Integers whole = __builtin_convertvector(flow, Integers);
      // Exact, and in (-1, 1), which gives both shares to full precision.
      const V rest = flow - __builtin_convertvector(whole, V);
      const Integers back = rest < 0;  // -1 or 0
      const auto anchor = cpu::Simd<int, kLanes * sizeof(int)>::load(run.anchors[axis] + first);
      Integers cell = __builtin_convertvector(anchor, Integers) + whole + back;
      for (int upper = 0; upper < 2; ++upper) along[axis][upper] = share_along(rest, upper);
      if (p.nearest) {
        const V middle = back ? V{} - W(0.5) : V{} + W(0.5);
        cell -= rounds_up(rest, middle, cell);
        along[axis][0] = V{} + 1, along[axis][1] = V{};
      }
      for (int upper = 0; upper < 2; ++upper) {
        const Integers at = cell + upper;
        within[axis][upper] = (at >= 0) & (at < p.size[axis].value);
        sides[axis][upper] = at & within[axis][upper];
      }
      if (p.nearest) sides[axis][1] = sides[axis][0], within[axis][1] = Integers{};
    }
    const Integers kept = p.softmax ? weight != -W(INFINITY) : ~Integers{};
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      cells[corner] = Integers{}, valid[corner] = kept;
      MATCHOPS_UNROLL
      for (int axis = 0; axis < kDims; ++axis) {
        const bool upper = is_upper<kDims>(corner, axis);
        cells[corner] = cells[corner] * p.size[axis].value + sides[axis][upper];
        valid[corner] &= within[axis][upper];
      }
    }
  }

  V share(int corner, int skipped = -1) const {
    return share_of<V, kDims>(corner, skipped,
                              [&](int axis, bool upper) { return along[axis][upper]; });
  }

  // read(cell) for each source's cell at a corner.
  template <class Read>
  V gather(int corner, Read&& read) const {
    V found;
    MATCHOPS_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) found[lane] = read(int(cells[corner][lane]));
    return found;
  }

  // Softmax's exp(weight - top), with an exponent of at most `most`. A NaN stays one.
  V weight_under(const V& top, W most) const {
    const V excess = weight - top, capped = excess > most ? V{} + most : excess;
    return capped <= most ? fast::exp2(capped * W(M_LOG2E)) : capped;
  }
};

}  // namespace matchops::splat
