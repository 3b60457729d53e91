// What deform2d and deform_attention share: each query and group sums weighted bilinear samples of
// the group's channels.
//
// An operator derives from Problem and says where its points land:
//   anchor(query): whatever the next needs to know of a query;
//   locate(anchor, k, x, y): the Sample of point k, from its two numbers.
#pragma once

#include "common/bilinear.h"
#include "common/context.h"
#include "common/tensor.h"
#include "sampling/shared/softmax.h"

namespace matchops::sampling {

// One of the images that lie one after another in a sample of the value.
struct Level {
  int height, width, first_cell;
};

template <class W>
struct Sample {
  Position<W> at;
  Level level;
  W per_y, per_x;  // pixels that it moves for a unit of its numbers

  MATCHOPS_INLINE bool touches() const { return at.touches(level.height, level.width); }
};

// The offsets [K, 2] and weights [K] of each query and group, or their gradients. Queries are
// numbered through the whole batch. Either pointer of a gradient may be null.
struct Points {
  void *offset, *weight;
  DType offset_dtype, weight_dtype;                            // that of the value, or its Wide
  int offset_query, offset_group, weight_query, weight_group;  // strides, of at most 2^27 elements

  template <class P>
  MATCHOPS_INLINE P* offsets(int64_t query, int group) const {
    return static_cast<P*>(offset) + (query * offset_query + int64_t{group} * offset_group);
  }

  template <class P>
  MATCHOPS_INLINE P* weights(int64_t query, int group) const {
    return static_cast<P*>(weight) + (query * weight_query + int64_t{group} * weight_group);
  }
};

// What both directions have.
struct Problem {
  int64_t batch;
  int groups, channels;  // `channels` is per group
  int queries, cells;    // of a sample
  int points;            // K
  bool softmax;

  DType dtype;
  const void* value;  // [batch, cells, groups, channels], dense
  Points in;

  MATCHOPS_INLINE int pitch() const { return groups * channels; }

  template <class T>
  MATCHOPS_INLINE Image<const T> image(const Level& level, int64_t sample, int group,
                                       int channel = 0) const {
    const int64_t first =
        (sample * cells + level.first_cell) * pitch() + group * channels + channel;
    return {static_cast<const T*>(value) + first, level.height, level.width, pitch()};
  }

  // Whether each group's channels are a whole number of aligned vectors of 16 bytes, in the value
  // and in `other`.
  bool in_vectors_with(const void* other) const {
    return channels % (16 / size_of(dtype)) == 0 && aligned(value, 16) && aligned(other, 16);
  }
};

// `Operator` is an operator's own Problem.
template <class Operator>
struct Forward : Operator {
  void* out;  // [batch, queries, groups, channels], dense

  bool in_vectors() const { return this->in_vectors_with(out); }

  template <class T>
  MATCHOPS_INLINE T* out_at(int64_t query, int group) const {
    return static_cast<T*>(out) + (query * this->pitch() + group * this->channels);
  }
};

template <class Operator>
struct Backward : Operator {
  const void* grad_out;  // like Forward::out
  void* grad_value;      // like `value`, or null
  Points grad;           // like `in`
  int grad_padding;      // zeros to write after the last group's weights
  bool deterministic;

  bool in_vectors() const { return this->in_vectors_with(grad_out); }
  bool wants_point_gradients() const { return grad.offset || grad.weight; }

  template <class T>
  MATCHOPS_INLINE const T* grad_out_at(int64_t query, int group) const {
    return static_cast<const T*>(grad_out) + (query * this->pitch() + group * this->channels);
  }
};

// The points of one query and group, read where they lie. `Params` is a Forward or a Backward.
template <class Params, class T>
class QueryPoints {
 public:
  using W = Wide<T>;

  MATCHOPS_INLINE QueryPoints(const Params& p, int64_t sample, int query, int group)
      : sample(sample),
        group(group),
        p_(p),
        query_(sample * p.queries + query),
        anchor_(p.anchor(query)) {
    if (p.softmax) softmax_ = Softmax<W>::of([&](int k) { return given_weight(k); }, p.points);
  }

  const int64_t sample;
  const int group;

  MATCHOPS_INLINE T* out() const { return p_.template out_at<T>(query_, group); }
  MATCHOPS_INLINE const T* grad_out() const { return p_.template grad_out_at<T>(query_, group); }

  MATCHOPS_INLINE Image<const T> image(const Sample<W>& point, int channel = 0) const {
    return p_.template image<T>(point.level, sample, group, channel);
  }

  MATCHOPS_INLINE Sample<W> point(int k) const {
    W x, y;
    dispatch_same_or_wide<T>(p_.in.offset_dtype, [&](auto type) {
      const auto* pair = p_.in.template offsets<decltype(type)>(query_, group) + 2 * k;
      x = widen(pair[0]), y = widen(pair[1]);
    });
    return p_.locate(anchor_, k, x, y);
  }

  MATCHOPS_INLINE W weight(int k) const {
    return p_.softmax ? softmax_(given_weight(k)) : given_weight(k);
  }

  // Writes the gradients of all points if `writer`. slopes_at(point) gives the product of the
  // output's gradient with a sample, and zeros for a point that does not touch its image.
  template <class SlopesAt>
  MATCHOPS_INLINE void write_gradients(bool writer, SlopesAt&& slopes_at) const {
    // A softmax needs the mean first. Up to so many samples are kept from finding it.
    constexpr int kKept = 32;
    const int kept = p_.softmax && p_.grad.weight ? (p_.points < kKept ? p_.points : kKept) : 0;
    Slopes<W> known[kKept];
    W mean = 0;
    for (int k = 0; k < (kept ? p_.points : 0); ++k) {
      const Slopes<W> slopes = slopes_at(point(k));
      if (k < kept) known[k] = slopes;
      mean += weight(k) * slopes.value;
    }
    for (int k = 0; k < p_.points; ++k) {
      const Sample<W> its = point(k);
      const Slopes<W> slopes = k < kept ? known[k] : slopes_at(its);
      const W w = weight(k), factor = its.touches() ? w : 0;
      if (writer && p_.grad.offset) {
        dispatch_same_or_wide<T>(p_.in.offset_dtype, [&](auto type) {
          using P = decltype(type);
          P* to = p_.grad.template offsets<P>(query_, group) + 2 * k;
          to[0] = narrow<P>(its.per_x * factor * slopes.by_x);
          to[1] = narrow<P>(its.per_y * factor * slopes.by_y);
        });
      }
      if (writer && p_.grad.weight) {
        write_weight(k, p_.softmax ? w * (slopes.value - mean) : slopes.value);
      }
    }
    if (writer && group == p_.groups - 1) {
      for (int i = 0; i < p_.grad_padding; ++i) write_weight(p_.points + i, 0);
    }
  }

 private:
  MATCHOPS_INLINE W given_weight(int k) const {
    W weight;
    dispatch_same_or_wide<T>(p_.in.weight_dtype, [&](auto type) {
      weight = widen(p_.in.template weights<decltype(type)>(query_, group)[k]);
    });
    return weight;
  }

  MATCHOPS_INLINE void write_weight(int k, W gradient) const {
    dispatch_same_or_wide<T>(p_.in.weight_dtype, [&](auto type) {
      using P = decltype(type);
      p_.grad.template weights<P>(query_, group)[k] = narrow<P>(gradient);
    });
  }

  const Params& p_;
  const int64_t query_;
  const typename Params::Anchor anchor_;
  Softmax<W> softmax_{};
};

}  // namespace matchops::sampling
