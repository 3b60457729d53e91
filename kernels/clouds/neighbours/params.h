// For each point of x, k points of y: the nearest ones, or the first ones within a radius.
//
// Both are the k least entries of all points, so they share their searches. An entry is a point's
// distance and index for the nearest, and its index alone, if it is near enough, for a ball.
#pragma once

#include "clouds/shared/distance.h"
#include "common/context.h"
#include "common/integer.h"

namespace matchops::neighbours {

using clouds::Bits;
using clouds::bits_of;
using clouds::Cloud;
using clouds::IndexedPoint;
using clouds::Neighbour;
using clouds::Point;
using clouds::Scale;
using clouds::State;

struct Problem : clouds::Clouds {
  int k;
  bool manhattan;  // whether a distance is the sum of the magnitudes along the axes

  MATCHOPS_INLINE int dims() const { return side[0].dims; }

  // That of a query's first slot in a dense [B, N, k].
  MATCHOPS_INLINE int64_t place(int64_t sample, int query) const {
    return (sample * side[0].size + query) * k;
  }
};

struct ForwardParams : Problem {
  double radius, min_radius;  // of a ball, and of the part that it leaves out
  int64_t* index;             // [B, N, k], dense
  void* distance;             // the same, in the clouds' Wide type; null for a ball

  // For padding, and for all of a sample that is not valid.
  template <class W>
  MATCHOPS_INLINE void write_none(int64_t sample, int query, int slot, State state) const {
    index[place(sample, query) + slot] = -1;
    if (!distance) return;
    const W unmatched = state == State::invalid ? NAN : INFINITY;
    static_cast<W*>(distance)[place(sample, query) + slot] =
        query < side[0].length(sample) ? unmatched : 0;
  }
};

// What a search looks for in one sample. `entry` takes a scaled square, or a scaled sum if
// `manhattan`. `bound` takes the least of a box, and is at most any entry in it. Before `write`
// puts an entry's result in a slot, a search may `keep` entries there.

template <class W>
struct Nearest {
  using Entry = Neighbour<W>;

  const ForwardParams& p;
  Scale<W> scale;

  MATCHOPS_INLINE Nearest(const ForwardParams& p, const Scale<W>& scale) : p(p), scale(scale) {}

  MATCHOPS_INLINE Entry entry(W square, int index) const { return {bits_of(square), index}; }
  MATCHOPS_INLINE Entry bound(W square, int index) const { return entry(square, index); }

  MATCHOPS_INLINE void keep(int64_t slot, const Entry& entry) const {
    static_cast<W*>(p.distance)[slot] = bit_cast<W>(entry.square);
    p.index[slot] = entry.index;
  }

  MATCHOPS_INLINE Entry kept(int64_t slot) const {
    return entry(static_cast<W*>(p.distance)[slot], int(p.index[slot]));
  }

  MATCHOPS_INLINE void write(int64_t slot, const Entry& entry) const {
    const W scaled = bit_cast<W>(entry.square);
    static_cast<W*>(p.distance)[slot] =
        p.manhattan ? scaled * scale.inverse : scale.distance(scaled, p.squared);
    p.index[slot] = entry.index == INT_MAX ? -1 : entry.index;
  }
};

struct Hit {
  int index;

  static MATCHOPS_INLINE Hit none() { return {INT_MAX}; }
  MATCHOPS_INLINE bool operator<(const Hit& other) const { return index < other.index; }
  MATCHOPS_INLINE int rank() const { return index; }
};

template <class W>
struct Ball {
  using Entry = Hit;

  const ForwardParams& p;
  W limit, inner;  // the squares of both radii

  // The square of a radius that is not zero must not be, or a point would miss itself.
  MATCHOPS_INLINE Ball(const ForwardParams& p, const Scale<W>& scale) : p(p) {
    const W radius = W(p.radius * scale.factor), min_radius = W(p.min_radius * scale.factor);
    inner = min_radius * min_radius;
    limit = clouds::larger(radius * radius, bit_cast<W>(Bits<W>(p.radius > 0)));
  }

  MATCHOPS_INLINE bool is_too_near(W square) const { return (square > 0) & (square < inner); }

  MATCHOPS_INLINE Entry entry(W square, int index) const {
    return bound(square, is_too_near(square) ? INT_MAX : index);
  }

  MATCHOPS_INLINE Entry bound(W square, int index) const {
    return {square < limit ? index : INT_MAX};
  }

  MATCHOPS_INLINE void keep(int64_t slot, const Entry& entry) const { p.index[slot] = entry.index; }
  MATCHOPS_INLINE Entry kept(int64_t slot) const { return {int(p.index[slot])}; }

  MATCHOPS_INLINE void write(int64_t slot, const Entry& entry) const {
    p.index[slot] = entry.index == INT_MAX ? -1 : entry.index;
  }
};

template <class W, class Goal>
struct Kind {
  using Wide = W;
  using Type = Goal;
};

// Calls `function` with the Kind of the search.
template <class Function>
void dispatch_goal(const ForwardParams& p, Function&& function) {
  p.dispatch([&](auto type) {
    using W = decltype(type);
    p.distance ? function(Kind<W, Nearest<W>>{}) : function(Kind<W, Ball<W>>{});
  });
}

// The gradients of the distances to the nearest points. A pair is a slot of a query.
struct BackwardParams : Problem {
  const int64_t* index;  // [B, N, k], dense and unchecked
  const void* grad;      // [B, N, k], in the clouds' Wide type
  int64_t grad_stride[3];
  void* result[2];  // dense, and like the clouds; either may be null

  // The point of y that a pair names, or else kUnused or kSpoiled.
  static constexpr int kUnused = -1, kSpoiled = -2;

  MATCHOPS_INLINE int partner(int64_t sample, int query, int slot) const {
    const int length = side[1].length(sample);
    if (query >= side[0].length(sample) || slot >= length) return kUnused;
    const int64_t other = index[place(sample, query) + slot];
    return inside<int64_t>(other, length) ? int(other) : kSpoiled;
  }

  // Whether the forward pass gave NaN.
  MATCHOPS_INLINE bool is_spoiled(int64_t sample) const {
    return state(sample) == State::invalid || partner(sample, 0, 0) == kSpoiled;
  }

  MATCHOPS_INLINE bool needs_lengths() const { return !squared && !manhattan; }

  template <class W>
  MATCHOPS_INLINE W apart(int64_t sample, int query, int other, int axis) const {
    return side[0].coordinate<W>(sample, query, axis) - side[1].coordinate<W>(sample, other, axis);
  }

  // A pair's distance. The differences are scaled first, as their squares could underflow.
  template <class W>
  MATCHOPS_INLINE W length_of(int64_t sample, int query, int other) const {
    Bits<W> reach = 0;
    for (int axis = 0; axis < dims(); ++axis) {
      const Bits<W> bits = clouds::magnitude_bits(apart<W>(sample, query, other, axis));
      reach = bits > reach ? bits : reach;
    }
    const Scale<W> scale = Scale<W>::of(reach);
    W square = 0;
    for (int axis = 0; axis < dims(); ++axis) {
      const W scaled = apart<W>(sample, query, other, axis) * scale.factor;
      square += scaled * scaled;
    }
    return scale.distance(square, false);
  }

  template <class W>
  MATCHOPS_INLINE W upstream(int64_t sample, int query, int slot) const {
    return static_cast<const W*>(
        grad)[sample * grad_stride[0] + query * grad_stride[1] + slot * grad_stride[2]];
  }

  // What a pair adds along an axis to the gradient of its query, and takes from that of its
  // partner. `length` counts only if needs_lengths().
  template <class W>
  MATCHOPS_INLINE W slope(W upstream, W apart, W length) const {
    if (squared && !manhattan) return 2 * upstream * apart;
    return apart == 0 ? W(0) : upstream * (manhattan ? W(apart > 0 ? 1 : -1) : apart / length);
  }

  template <class W>
  MATCHOPS_INLINE void write(int way, int64_t sample, int point, int axis, W sum) const {
    const Cloud& cloud = side[way];
    const W value = point >= cloud.length(sample) ? W(0) : is_spoiled(sample) ? W(NAN) : sum;
    store_as(result[way], cloud.dtype, (sample * cloud.size + point) * cloud.dims + axis, value);
  }
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);

}  // namespace matchops::neighbours
