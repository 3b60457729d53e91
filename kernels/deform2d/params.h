// Deformable sampling: out[b, y, x, g] = sum_k weight[k] * sample(value[b, :, :, g], position[k]).
#pragma once

#include "common/bilinear.h"
#include "common/context.h"
#include "common/softmax.h"
#include "common/tensor.h"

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

// The offsets [K, 2] and weights [K] of each output pixel and group, or their gradients. Pixels are
// numbered through the whole batch. Either pointer of a gradient may be null.
struct Points {
  void *offset, *weight;
  DType dtype;                                                 // that of the value, or its Wide
  int offset_pixel, offset_group, weight_pixel, weight_group;  // strides, of at most 2^27 elements

  template <class P>
  MATCHOPS_INLINE P* offsets(int64_t pixel, int group) const {
    return static_cast<P*>(offset) + (pixel * offset_pixel + int64_t{group} * offset_group);
  }

  template <class P>
  MATCHOPS_INLINE P* weights(int64_t pixel, int group) const {
    return static_cast<P*>(weight) + (pixel * weight_pixel + int64_t{group} * weight_group);
  }
};

struct Problem {
  int64_t batch;
  int groups, channels;  // the latter of one group
  Axis y, x;
  int points;  // K
  Divisor kernel_height;
  int skipped;  // the tap that has no point, or K
  double scale;
  float float_scale;
  int exact_scale;  // the same if it is a small power of two, or else 0
  bool softmax;

  DType dtype;
  const void* value;  // [B, H, W, G * channels], dense
  void* out;          // [B, Ho, Wo, G * channels], dense; backward reads the gradient from here
  Points in;

  void* grad_value;  // like `value`, or null
  Points grad;
  int grad_padding;  // zeros to write after the last group's weights
  bool deterministic;

  MATCHOPS_INLINE int pitch() const { return groups * channels; }
  MATCHOPS_INLINE int pixels() const { return y.cells * x.cells; }
  bool wants_point_gradients() const { return grad.offset || grad.weight; }

  // Whether each group's channels are a whole number of aligned vectors of 16 bytes.
  bool in_vectors() const {
    return channels % (16 / size_of(dtype)) == 0 && aligned(value, 16) && aligned(out, 16);
  }

  template <class T>
  MATCHOPS_INLINE Image<const T> image(int64_t sample, int group, int channel = 0) const {
    const int64_t first = sample * (y.size * x.size) * pitch() + group * channels + channel;
    return {static_cast<const T*>(value) + first, y.size, x.size, pitch()};
  }

  template <class T>
  MATCHOPS_INLINE T* out_at(int64_t pixel, int group) const {
    return static_cast<T*>(out) + (pixel * pitch() + group * channels);
  }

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

  // Calls `function` with values of the types of the value and of the points.
  template <class Function>
  void dispatch_types(Function&& function) const {
    dispatch(dtype, [&](auto type) {
      dispatch_same_or_wide<decltype(type)>(in.dtype, [&](auto point) { function(type, point); });
    });
  }
};

// The points of one output pixel and group, read where they lie.
template <class P>
struct Site {
  using W = Wide<P>;

  const Problem& p;
  int64_t pixel;
  int group, anchor_y, anchor_x;
  const P *offsets, *weights;
  Softmax<W> softmax{};

  MATCHOPS_INLINE Site(const Problem& p, int64_t sample, int y, int x, int group)
      : p(p),
        pixel(sample * p.pixels() + (y * p.x.cells + x)),
        group(group),
        anchor_y(p.y.anchor(y)),
        anchor_x(p.x.anchor(x)),
        offsets(p.in.offsets<P>(pixel, group)),
        weights(p.in.weights<P>(pixel, group)) {
    if (p.softmax) softmax = Softmax<W>::of(weights, p.points);
  }

  MATCHOPS_INLINE Position<W> position(int k) const {
    const Tap tap = p.tap(k);
    return {
        coordinate(anchor_y + p.exact_scale * tap.y,
                   p.displacement(tap.y, widen(offsets[2 * k + 1]))),
        coordinate(anchor_x + p.exact_scale * tap.x, p.displacement(tap.x, widen(offsets[2 * k])))};
  }

  MATCHOPS_INLINE W weight(int k) const {
    return p.softmax ? softmax(widen(weights[k])) : widen(weights[k]);
  }

  // Writes the gradients of all points if `writer`. slopes_at(position) gives the product of the
  // output's gradient with a sample, and zeros for a position that does not touch the image.
  template <class SlopesAt>
  MATCHOPS_INLINE void write_gradients(bool writer, SlopesAt&& slopes_at) const {
    W mean = 0;
    if (p.softmax && p.grad.weight) {
      for (int k = 0; k < p.points; ++k) mean += weight(k) * slopes_at(position(k)).value;
    }
    for (int k = 0; k < p.points; ++k) {
      const Position<W> at = position(k);
      const Slopes<W> slopes = slopes_at(at);
      const W w = weight(k), factor = p.touches(at) ? W(p.scale) * w : 0;
      if (writer && p.grad.offset) {
        P* to = p.grad.offsets<P>(pixel, group) + 2 * k;
        to[0] = narrow<P>(factor * slopes.by_x);
        to[1] = narrow<P>(factor * slopes.by_y);
      }
      if (writer && p.grad.weight) {
        p.grad.weights<P>(pixel, group)[k] =
            narrow<P>(p.softmax ? w * (slopes.value - mean) : slopes.value);
      }
    }
    if (writer && group == p.groups - 1) {
      for (int i = 0; i < p.grad_padding; ++i) p.grad.weights<P>(pixel, group)[p.points + i] = P{};
    }
  }
};

void cpu_forward(const Context& context, const Problem& problem);
void cpu_backward(const Context& context, const Problem& problem);

// CUDA, through shared memory. These return false, having done nothing, if the problem or device
// does not suit.
bool windowed_forward(const Context& context, const Problem& problem);
bool windowed_point_gradients(const Context& context, const Problem& problem);

// CUDA, for any problem on any device.
void general_forward(const Context& context, const Problem& problem);
void general_point_gradients(const Context& context, const Problem& problem);
void value_gradient(const Context& context, const Problem& problem);

}  // namespace matchops::deform2d
