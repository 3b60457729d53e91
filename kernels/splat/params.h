// Forward warping: each source gives its value, times its weight, to the cells around where it lands.
#pragma once

#include "common/bilinear.h"
#include "common/context.h"
#include "common/tensor.h"

namespace matchops::splat {

// In the order of _MODES in ops/functions/_splat.py. The three means differ in their divisor: the
// total weight, but at least eps; plus eps; or 1 where it is zero.
enum class Mode { sum, mean, softmax, mean_plus_eps, mean_or_sum };

// A [B, C, ...] tensor whose cells are evenly spaced.
struct Field {
  void* data;
  DType dtype;
  int64_t batch, channel;  // strides
  int cell;                // the stride, of at most 2^27
  bool quads;              // whether every four channels are an aligned vector

  template <class T>
  MATCHOPS_INLINE T* at(int64_t sample, int64_t c, int index) const {
    return stepped(static_cast<T*>(data) + (sample * batch + c * channel), index, cell);
  }

  // The first kCount channels of a cell, whatever their type.
  template <class W, int kCount>
  MATCHOPS_INLINE void read(W (&to)[kCount], int64_t sample, int index) const {
    dispatch_narrower<W>(dtype, [&](auto type) {
      const auto* from = at<decltype(type)>(sample, 0, index);
      for (int c = 0; c < kCount; ++c) to[c] = widen(from[c * channel]);
    });
  }

  template <class W, int kCount>
  MATCHOPS_INLINE void write(const W (&from)[kCount], int64_t sample, int index) const {
    dispatch_narrower<W>(dtype, [&](auto type) {
      auto* to = at<decltype(type)>(sample, 0, index);
      for (int c = 0; c < kCount; ++c) to[c * channel] = narrow<decltype(type)>(from[c]);
    });
  }
};

// What backward needs to know of a cell. With k a source's share and w its weight:
template <class W>
struct alignas(2 * sizeof(W)) Totals {
  W weight;  // the sum of k * w, or for softmax of k * exp(w - top)
  W top;     // the sum of |k * w|, or for softmax the largest w with k > 0
};

struct Problem {
  int64_t batch;
  int channels;
  int dims;         // 2 or 3
  Divisor size[3];  // the first `dims` of them, slowest first
  int cells;        // of a sample, at most 2^28
  Mode mode;
  bool nearest, deterministic;
  double eps;

  Field value, weight;  // the latter may be null
  Field flow;           // its channels are in the order of `size`
  Field out;            // forward writes these two; a sum has no totals, and no `out` in backward
  void* totals;         // [B, cells]

  Field grad;
  Field grad_value, grad_flow, grad_weight;  // any may be null

  MATCHOPS_INLINE bool wants_geometry() const { return grad_flow.data || grad_weight.data; }

  template <class W>
  MATCHOPS_INLINE Totals<W>* totals_of(int64_t sample) const {
    return static_cast<Totals<W>*>(totals) + sample * cells;
  }

  template <class W>
  MATCHOPS_INLINE W weight_of(int64_t sample, int source) const {
    W found[1] = {1};
    if (weight.data) weight.read(found, sample, source);
    return found[0];
  }

  // What a cell's sums are divided by. Where that is zero, so is the result.
  template <class W>
  MATCHOPS_INLINE W divisor(W total) const {
    if (mode == Mode::mean) return total < W(eps) ? W(eps) : total;
    if (mode == Mode::mean_plus_eps) return total + W(eps);
    return mode == Mode::sum || (mode == Mode::mean_or_sum && total == 0) ? 1 : total;
  }

  // Calls `function` with a value of the type of the sums, and `dims` as an integral_constant.
  template <class Function>
  void dispatch_shape(Function&& function) const {
    const auto with = [&](auto type) {
      dims == 2 ? function(type, std::integral_constant<int, 2>{})
                : function(type, std::integral_constant<int, 3>{});
    };
    value.dtype == DType::float64 ? with(double{}) : with(float{});
  }
};

void cpu_forward(const Context& context, const Problem& problem);
void cpu_backward(const Context& context, const Problem& problem);
void cuda_forward(const Context& context, const Problem& problem);
void cuda_backward(const Context& context, const Problem& problem);

}  // namespace matchops::splat
