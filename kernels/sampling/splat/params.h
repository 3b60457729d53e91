// Forward warping: each source gives its value, times its weight, to the cells around where it
// lands.
#pragma once

#include "common/bilinear.h"
#include "common/context.h"
#include "common/fast_math.h"
#include "common/tensor.h"

namespace matchops::splat {

// In the order of _MODES in ops/functions/_splat.py. The last five are softsplat's. They differ
// from a mean or a softmax in their divisor: the total weight plus eps, at least eps, or 1 in place
// of 0.
enum class Mode {
  sum,
  mean,
  softmax,
  mean_plus_eps,
  mean_or_sum,
  exp_plus_eps,
  exp_at_least_eps,
  exp_or_sum
};

// Whether a source counts with the exponential of its weight.
constexpr bool is_exponential(Mode mode) {
  return mode == Mode::softmax || mode >= Mode::exp_plus_eps;
}

// An address in global memory plus count * bytes. The compiler would regroup such sums into several
// instructions for each.
MATCHOPS_INLINE char* advanced(char* address, int count, int bytes) {
#ifdef __CUDA_ARCH__
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(bytes));
  __builtin_assume(__isGlobal(address));
  return address;
#else
  return address + int64_t{count} * bytes;
#endif
}

// A [B, C, ...] tensor whose cells are evenly spaced.
struct Field {
  char* data;
  DType dtype;
  int64_t batch;  // strides, in bytes
  int channel, cell;
  bool quads;  // whether every four channels are an aligned vector

  // One sample's channels from `first` on.
  MATCHOPS_INLINE Field from(int64_t sample, int first = 0) const {
    Field part = *this;
    part.data = advanced(data + sample * batch, first, channel);
    return part;
  }

  // The address of a channel of a cell in the first sample.
  template <class T>
  MATCHOPS_INLINE T* at(int c, int index) const {
    return reinterpret_cast<T*>(advanced(advanced(data, index, cell), c, channel));
  }

  // The first kCount channels of a cell, whatever their type.
  template <class W, int kCount>
  MATCHOPS_INLINE void read(W (&to)[kCount], int index) const {
    dispatch_narrower<W>(dtype, [&](auto type) {
      for (int c = 0; c < kCount; ++c) to[c] = widen(*at<decltype(type)>(c, index));
    });
  }

  template <class W, int kCount>
  MATCHOPS_INLINE void write(const W (&from)[kCount], int index) const {
    dispatch_narrower<W>(dtype, [&](auto type) {
      for (int c = 0; c < kCount; ++c)
        *at<decltype(type)>(c, index) = narrow<decltype(type)>(from[c]);
    });
  }
};

// exp(x), which is exact for x = 0.
template <class W>
MATCHOPS_INLINE W exponential(W x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(W) == 4) return fast::exp2(x * float(M_LOG2E));
#endif
  return std::exp(x);
}

// What a cell's sums are divided by, given its total weight.
template <class W>
struct Normaliser {
  W added, least;
  W for_zero;  // an infinite one makes the result zero
  // Exponential totals are relative to a cell's largest weight, so an eps beside them must be too.
  bool relative;
  // A source with no share in a cell may outweigh all that have one. In the flow's gradient its
  // exponent exceeds the cell's largest by at most this much.
  W largest_excess;

  Normaliser() = default;

  Normaliser(Mode mode, double eps)
      : added(mode == Mode::mean_plus_eps || mode == Mode::exp_plus_eps ? eps : 0),
        least(mode == Mode::mean || mode == Mode::exp_at_least_eps ? eps
              : mode == Mode::sum                                  ? 1
                                                                   : -INFINITY),
        for_zero(mode == Mode::mean_or_sum ? 1 : INFINITY),
        relative(is_exponential(mode) && (added > 0 || least > 0)),
        largest_excess(mode == Mode::softmax ? 0 : 60) {}

  // The normaliser of a cell whose largest weight is `top`.
  MATCHOPS_INLINE Normaliser of_cell(W top) const {
    Normaliser scaled = *this;
    if (relative) {
      const W factor = exponential(-top);
      scaled.added = added > 0 ? added * factor : 0;
      scaled.least = least * (least > 0 ? factor : 1);
    }
    return scaled;
  }

  // In sum mode, `total` must be zero.
  MATCHOPS_INLINE W divisor(W total) const {
    const W divisor = total + added < least ? least : total + added;
    return divisor == 0 ? for_zero : divisor;
  }
};

// What backward needs to know of a cell. With k a source's share and w its weight:
template <class W>
struct alignas(2 * sizeof(W)) Totals {
  W weight;  // the sum of k * w, or for softmax of k * exp(w - top)
  W top;     // the sum of |k * w|, or for softmax the largest w with k > 0
};

// A source with this much of a cell's weight is alone in it.
template <class W>
constexpr W kNearlyAll = sizeof(W) == 4 ? 1 - 0x1p-22 : 1 - 0x1p-51;

// What both directions have.
struct Problem {
  int64_t batch;
  int channels;
  int dims;         // 2 or 3
  Divisor size[3];  // the first `dims` of them, slowest first
  int cells;        // of a sample, at most 2^27
  Mode mode;
  bool softmax;  // whether the mode is exponential
  bool nearest, deterministic;
  Normaliser<float> narrow_normaliser;
  Normaliser<double> wide_normaliser;

  Field value;   // [batch, channels, cells]
  Field weight;  // [batch, 1, cells], or null
  Field flow;    // [batch, dims, cells], with its channels in the order of `size`

  template <class W>
  MATCHOPS_INLINE W weight_of(int64_t sample, int source) const {
    W found[1] = {1};
    if (weight.data) weight.from(sample).read(found, source);
    return found[0];
  }

  template <class W>
  MATCHOPS_INLINE const Normaliser<W>& normaliser() const {
    if constexpr (sizeof(W) == 4) {
      return narrow_normaliser;
    } else {
      return wide_normaliser;
    }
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

struct ForwardParams : Problem {
  Field out;     // like `value`
  void* totals;  // [batch, cells] of Totals; null for a sum

  template <class W>
  MATCHOPS_INLINE Totals<W>* totals_of(int64_t sample) const {
    return static_cast<Totals<W>*>(totals) + sample * cells;
  }
};

// Backward reads what forward wrote. It needs `out` only beside totals, for the gradients of the
// flow and the weight, and in the type of the sums.
struct BackwardParams : ForwardParams {
  Field grad_out;                            // like `value`
  Field grad_value, grad_flow, grad_weight;  // like those inputs; null where not wanted

  MATCHOPS_INLINE bool wants_geometry() const { return grad_flow.data || grad_weight.data; }
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);

}  // namespace matchops::splat
