// The gradients of forward warping on the CPU: source_gradient.h for a vector of sources.
#include "sampling/splat/cpu_sources.h"

namespace matchops::splat {
namespace {

template <class W>
const W* find_grad_dot_out(const Context& context, const BackwardParams& p) {
  W* grad_dot_out = context.scratch<W>(p.batch * p.cells);
  for_each_run(context, p, [&](auto, int64_t sample, int begin, int end) {
    W grad[kRun], out[kRun], sums[kRun] = {};
    for (int c = 0; c < p.channels; ++c) {
      read_cells(grad, p.grad_out.from(sample, c), begin, end - begin);
      read_cells(out, p.out.from(sample, c), begin, end - begin);
      for (int i = 0; i < end - begin; ++i) sums[i] += grad[i] * out[i];
    }
    std::copy_n(sums, end - begin, grad_dot_out + sample * p.cells + begin);
  });
  return grad_dot_out;
}

// The members mean what SourceGradient's do.
template <class W, int kDims, int kBytes>
struct Gradients {
  using S = SourceVector<W, kDims, kBytes>;
  using V = typename S::V;
  static constexpr int kCorners = S::kCorners;

  S sources;
  V parts[kCorners], gains[kCorners], dots[kCorners];

  void weigh(const BackwardParams& p, int64_t sample, const W* grad_dot_out) {
    const auto magnitude = [](const V& x) { return x < 0 ? -x : x; };
    const Normaliser<W> normaliser = p.normaliser<W>();
    const bool softmax = p.softmax;
    for (int corner = 0; corner < kCorners; ++corner) {
      V total{}, top{}, dot{};
      if (p.totals) {
        const Totals<W>* totals = p.totals_of<W>(sample);
        total = sources.gather(corner, [&](int cell) { return totals[cell].weight; });
        top = sources.gather(corner, [&](int cell) { return totals[cell].top; });
      }
      if (grad_dot_out) {
        dot =
            sources.gather(corner, [&](int cell) { return grad_dot_out[sample * p.cells + cell]; });
      }
      V added = V{} + normaliser.added, least = V{} + normaliser.least;
      for (int lane = 0; normaliser.relative && lane < S::kLanes; ++lane) {
        const Normaliser<W> of_cell = normaliser.of_cell(top[lane]);
        added[lane] = of_cell.added, least[lane] = of_cell.least;
      }
      const V padded = total + added;
      V divisor = padded < least ? least : padded;
      divisor = divisor == 0 ? normaliser.for_zero : divisor;
      const V share = sources.share(corner), inverse = 1 / divisor, mass = softmax ? total : top;
      const V weight =
          softmax ? sources.weight_under(top, normaliser.largest_excess) : sources.weight;
      const auto alone = (divisor == total) & (magnitude(share * weight) >= mass * kNearlyAll<W>);
      auto counts = sources.valid[corner] & ~alone;
      if (p.mode != Mode::sum) counts &= (mass != 0) | (share != 0);
      const V part = alone ? 1 : share * weight * inverse;
      parts[corner] = sources.valid[corner] & (share > 0) ? part : 0;
      gains[corner] = counts ? (softmax ? weight * inverse : inverse) : 0;
      dots[corner] = divisor == padded ? -dot : 0;
    }
  }

  // Takes in one channel, and returns its values' gradient.
  template <class T>
  V add_channel(const Field& grad, const V& value) {
    V sum{};
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      V its = sources.gather(corner, [&](int cell) { return widen(*grad.at<T>(0, cell)); });
      its = sources.valid[corner] ? its : 0;
      sum += parts[corner] * its;
      dots[corner] += value * its;
    }
    return sum;
  }

  // Gives the gradients of the flow's axes, and then the weight's.
  void finish(const BackwardParams& p, W (&to)[kDims + 1][kRun], int first) const {
    V by_flow[kDims] = {}, by_weight{};
    typename S::Integers lands{};
    MATCHOPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const V gain = gains[corner] == 0 ? 0 : gains[corner] * dots[corner];
      by_weight += sources.share(corner) * gain;
      lands |= sources.valid[corner];
      MATCHOPS_UNROLL
      for (int axis = 0; axis < kDims; ++axis) {
        by_flow[axis] +=
            sources.share(corner, axis) * (is_upper<kDims>(corner, axis) ? gain : -gain);
      }
    }
    const V factor = p.softmax ? V{} + 1 : sources.weight;
    for (int axis = 0; axis < kDims; ++axis) {
      const V slope = lands & (factor != 0) ? factor * by_flow[axis] : 0;
      Lanes<W, kBytes>::store(to[axis] + first, p.nearest ? V{} : slope);
    }
    Lanes<W, kBytes>::store(to[kDims] + first, by_weight);
  }
};

// A run of sources goes through the channels together, so that few planes are in use at once.
template <class W, int kDims, int kBytes>
void run_backward(const BackwardParams& p, int64_t sample, int begin, int end,
                  const W* grad_dot_out) {
  using L = Lanes<W, kBytes>;
  const int count = end - begin, vectors = ceil_div(count, L::kLanes);
  const SourceRun<W, kDims> run(p, sample, begin, end);
  Gradients<W, kDims, kBytes> gradients[kRun / L::kLanes];
  for (int v = 0; v < vectors; ++v) {
    gradients[v].sources = {p, run, v * L::kLanes};
    gradients[v].weigh(p, sample, grad_dot_out);
  }
  W plane[kRun] = {};  // the values, and then their gradient
  for (int c = 0; c < p.channels; ++c) {
    read_cells(plane, p.value.from(sample, c), begin, count);
    const Field grad = p.grad_out.from(sample, c);
    dispatch_narrower<W>(grad.dtype, [&](auto type) {
      for (int v = 0; v < vectors; ++v) {
        W* at = plane + v * L::kLanes;
        L::store(at, gradients[v].template add_channel<decltype(type)>(grad, L::load(at)));
      }
    });
    if (p.grad_value.data) write_cells(p.grad_value.from(sample, c), plane, begin, count);
  }
  if (!p.wants_geometry()) return;
  W slopes[kDims + 1][kRun];
  for (int v = 0; v < vectors; ++v) gradients[v].finish(p, slopes, v * L::kLanes);
  for (int axis = 0; axis < kDims && p.grad_flow.data; ++axis) {
    write_cells(p.grad_flow.from(sample, axis), slopes[axis], begin, count);
  }
  if (p.grad_weight.data) write_cells(p.grad_weight.from(sample), slopes[kDims], begin, count);
}

}  // namespace

void run_on_cpu(const Context& context, const BackwardParams& p) {
  p.dispatch_shape([&](auto type, auto dims) {
    using W = decltype(type);
    const W* grad_dot_out =
        p.totals && p.wants_geometry() ? find_grad_dot_out<W>(context, p) : nullptr;
    for_each_run(context, p, [&](auto bytes, int64_t sample, int begin, int end) {
      run_backward<W, decltype(dims)::value, bytes>(p, sample, begin, end, grad_dot_out);
    });
  });
  record("splat.cpu_backward");
}

}  // namespace matchops::splat
