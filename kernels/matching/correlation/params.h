// Local correlation and its two gradients. Along each axis, with
//
//   pixel(cell, tap) = start + cell * stride + tap * tap_step,   shift(i) = (origin + i) * step,
//
//   volume[b, (i, j), cell] = scale * sum over c and taps of
//                             first[b, c, pixel] * second[b, c, pixel + shift(i, j)]
//
// The kernels compute only the single-tap form. decompose.cpp adds the other taps as a box sum.
#pragma once

#include <array>

#include "common/context.h"
#include "common/integer.h"
#include "common/tensor.h"

namespace matchops::correlation {

struct Axis {
  int64_t size;                  // of the feature maps
  int64_t patch, step, origin;   // the displacements
  int64_t cells, start, stride;  // where the volume's cells lie
  int64_t taps, tap_step;        // the kernel

  // The cell whose first tap is `pixel`, or -1.
  MATCHOPS_INLINE int64_t cell(int64_t pixel) const {
    int64_t index = pixel - start;
    if (index < 0 || (stride > 1 && peel(index, stride) != 0)) return -1;
    return index < cells ? index : -1;
  }

  // How many pixels lie from the first cell to the last.
  int64_t span() const { return (cells - 1) * stride + 1; }
};

// What both directions have. No size is zero.
struct Problem {
  int64_t batch, channels;
  Axis y, x;
  double scale;
  // [batch, channels, y.size, x.size]. Backward needs each only for the other's gradient.
  Map first, second;

  MATCHOPS_INLINE int64_t planes() const { return y.patch * x.patch; }
};

struct ForwardParams : Problem {
  // The volume: [batch, planes(), y.cells, x.cells], in the features' dtype or its Wide type.
  Map out;

  Map& volume() { return out; }
  std::array<Map*, 2> feature_maps() { return {&first, &second}; }
};

struct BackwardParams : Problem {
  Map grad_out;                 // like ForwardParams::out
  Map grad_first, grad_second;  // like the features, and dense; null where not wanted

  Map& volume() { return grad_out; }
  std::array<Map*, 4> feature_maps() { return {&first, &second, &grad_first, &grad_second}; }
};

// Either gradient, as a weighted sum over a window of the other feature map:
//
//   out[c, p] = scale * sum over (i, j) of weight * source[c, p + (origin + (i, j)) * step]
//
// For the gradient of first the weight is grad_out[(i, j), cell(p)]. For that of second, which is
// `mirrored`, it is the opposite displacement's plane at the cell of the source pixel.
struct Gather {
  Map source, out;
  bool mirrored;

  MATCHOPS_INLINE int64_t origin(const Axis& axis) const {
    return mirrored ? 1 - axis.patch - axis.origin : axis.origin;
  }
};

// The gradients that a problem wants.
struct Gathers {
  Gather job[2] = {};
  int count = 0;

  explicit Gathers(const BackwardParams& p) {
    if (p.grad_first.data) job[count++] = {p.second, p.grad_first, false};
    if (p.grad_second.data) job[count++] = {p.first, p.grad_second, true};
  }

  Gather* begin() { return job; }
  Gather* end() { return job + count; }
};

// One axis of out[n] = sum over taps of in[(n * stride + offset + tap * tap_step) / divisor],
// without the terms that do not divide or fall outside.
struct BoxAxis {
  int64_t in_size, out_size, stride, offset, taps, tap_step, divisor;

  // The index into `in` of one term, or -1.
  MATCHOPS_INLINE int64_t source(int64_t n, int64_t tap) const {
    int64_t index = n * stride + offset + tap * tap_step;
    if (index < 0 || (divisor > 1 && peel(index, divisor) != 0)) return -1;
    return index < in_size ? index : -1;
  }
};

// A box sum over each plane of a volume. One of the two dtypes is the other's Wide type.
struct BoxSum {
  int64_t batch, planes;
  BoxAxis y, x;
  Map in, out;
};

// Calls `function` with a value of each of a box sum's two types.
template <class Function>
void dispatch_box(const BoxSum& box, Function&& function) {
  if (box.in.dtype == wide(box.in.dtype)) {
    dispatch(box.out.dtype, [&](auto out) { function(Wide<decltype(out)>{}, out); });
  } else {
    dispatch(box.in.dtype, [&](auto in) { function(in, Wide<decltype(in)>{}); });
  }
}

// The kernels of one kind of device. `forward` and `backward` get single-tap problems.
struct Backend {
  void (*forward)(const Context&, const ForwardParams&);
  void (*backward)(const Context&, const BackwardParams&);
  void (*box)(const Context&, const BoxSum&);
  void (*zero)(const Context&, void* data, int64_t bytes);
  bool any_layout;  // whether a channels-last volume is as fast as a planar one
};

Backend cpu_backend();
Backend cuda_backend();

// These run any problem on the context's device.
void forward(const Context& context, ForwardParams params);
void backward(const Context& context, BackwardParams params);

}  // namespace matchops::correlation
