// What a sweep adds up for each pair of points, for the CPU and the GPU.
//
// The points that a sweep updates are its rows, and those of the other cloud its columns.
#pragma once

#include "clouds/approx_emd/params.h"
#include "common/fast_math.h"

namespace matchops::approx_emd {

// A level's E = 2^(rate * d^2).
template <class W>
struct Falloff {
  W rate;
  W reach;  // the squared distance beyond which E counts for nothing
};

// A column has a weight, u or v. One of y also has its mass, which counts at the next level.
template <class W>
struct Pass {
  Falloff<W> weight, mass;

  MATCHOPS_INLINE bool reaches(W gap, W its_weight, W its_mass) const {
    return (its_weight > 0 && gap <= weight.reach) || (its_mass > 0 && gap <= mass.reach);
  }
};

// Which sums a sweep takes.
template <bool kOverX_, bool kSquared_, bool kGradient_>
struct Kind {
  static constexpr bool kOverX = kOverX_, kSquared = kSquared_, kGradient = kGradient_;
};

// Calls `function` with a Kind.
template <bool kOverX, class Function>
MATCHOPS_LOCAL void dispatch_kind(bool squared, bool gradient, Function&& function) {
  if (gradient) {
    squared ? function(Kind<kOverX, true, true>{}) : function(Kind<kOverX, false, true>{});
  } else if (kOverX || squared) {
    function(Kind<kOverX, true, false>{});
  } else {
    function(Kind<kOverX, kOverX, false>{});
  }
}

// The sums of one row, or of a vector V of rows.
template <class V>
struct Sums {
  V weight;  // of E times the column's weight: E v over x, and E' u over y
  // Over x, that of the next level's E times the column's mass. Over y, `weight` with each term
  // times its cost.
  V other;
  Point<V> pull;  // `weight` with each term times its cost's gradient, or half that if squared

  template <class K, class W>
  MATCHOPS_LOCAL void add(const Point<V>& row, const Point<W>& column, W its_weight, W its_mass,
                          const Pass<W>& pass) {
    const Point<V> apart{row.x - column.x, row.y - column.y, row.z - column.z};
    const V square = apart.dot(apart);
    // One E is the other to the fourth power, but only the same bits in every sweep conserve mass
    // well enough: the powers make the gradients of sparse clouds six times less accurate.
    if constexpr (K::kOverX) other += fast::exp2(square * pass.mass.rate) * its_mass;
    V term = fast::exp2(square * pass.weight.rate) * its_weight;
    weight += term;
    if constexpr (!K::kSquared) term *= fast::rsqrt(clouds::larger(square, V{} + kTiny<W>));
    if constexpr (!K::kOverX) other += term * square;
    if constexpr (K::kGradient) {
      pull.x += term * apart.x;
      pull.y += term * apart.y;
      pull.z += term * apart.z;
    }
  }

  // Calls body(a sum of these, the same of the others) for each that a sweep of kind K takes.
  template <class K, class Others, class Body>
  MATCHOPS_LOCAL void zip(Others& others, Body&& body) {
    body(weight, others.weight);
    body(other, others.other);
    if constexpr (K::kGradient) {
      body(pull.x, others.pull.x);
      body(pull.y, others.pull.y);
      body(pull.z, others.pull.z);
    }
  }

 private:
  // Keeps the reciprocal distance of coincident points finite, so that their terms are zero.
  template <class W>
  static constexpr W kTiny = sizeof(W) == 4 ? 1e-36 : 1e-300;
};

// The plan's entry for a point of y, or a vector of them, and a point of x.
template <class V, class W>
MATCHOPS_LOCAL V plan_entry(const Point<V>& y, const V (&v)[kLevels], const Point<W>& x,
                            const W (&u)[kLevels]) {
  const Point<V> apart{y.x - x.x, y.y - x.y, y.z - x.z};
  const V square = apart.dot(apart);
  V entry = v[kLevels - 1] * u[kLevels - 1], e{};
  for (int level = kLevels - 2; level >= 0; --level) {
    e = level % 2 ? (e * e) * (e * e) : fast::exp2(square * rate_of<W>(level));
    entry += e * u[level] * v[level];
  }
  return entry;
}

}  // namespace matchops::approx_emd
