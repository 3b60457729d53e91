// The state of the algorithm, and what a sweep's sums do to it, for the CPU and the GPU.
//
// Step k is the sweep over x that ends level k - 1 and starts level k. Beside it, the points of y
// that can still take mass are gathered into `open`, which are the rows of level k's sweep over y.
// That writes them back in the same order, as the columns of step k + 1.
#pragma once

#include <algorithm>

#include "clouds/approx_emd/pairs.h"
#include "clouds/approx_emd/scale.h"
#include "common/arena.h"

namespace matchops::approx_emd {

template <class W>
struct alignas(4 * sizeof(W)) Weighted {
  Point<W> at;
  W weight;
};

// Each array has `places` entries for each sample unless it says otherwise.
template <class W>
struct Side {
  int places;
  Weighted<W>* points;  // sorted, with u or v
  W* masses;            // L or R
  int* indices;         // in the cloud
  Box<W>* boxes;        // one for each tile
  W* gradient;          // ForwardParams'
  W* history;           // [B, kLevels, size] in the cloud's order, u or v; only for a plan
};

template <class W>
struct alignas(64) Progress {
  W scale, unscale;         // of the points, and its reciprocal
  int counts[kLevels + 1];  // of the columns of each step
  int done;                 // CUDA: items of work
  bool unusable[2];         // whether x or y has such a point
};

template <class W>
struct Work {
  ForwardParams p;
  Side<W> sides[2];       // x, y
  Weighted<W>* open;      // with R
  W* costs;               // of each point of y, in the cloud's order
  Progress<W>* progress;  // [B]
  uint64_t* next_item;    // CUDA

  Falloff<W> falloffs[kLevels];

  Work(const Context& context, const ForwardParams& p) : p(p) {
    // Beyond this exponent all of a cloud's mass is under 1e-6 (double: 1e-13) of the 1e-9 in u.
    const W vanishing = std::log(std::max(p.x.size, p.y.size) * (sizeof(W) == 4 ? 1e15 : 1e22));
    for (int level = 0; level < kLevels; ++level) {
      falloffs[level] = {rate_of<W>(level), tau(level) ? vanishing / tau(level) : INFINITY};
    }
    Arena::allocate(context, [&](Arena& arena) {
      for (int side = 0; side < 2; ++side) {
        Side<W>& s = sides[side];
        s.places = round_up(cloud(side).size, kTile);
        s.gradient = static_cast<W*>(side ? p.grad_y : p.grad_x);
        arena.take(s.points, p.batch * s.places);
        arena.take(s.masses, p.batch * s.places);
        arena.take(s.indices, p.batch * s.places);
        arena.take(s.boxes, p.batch * s.places / kTile);
        arena.take(s.history, p.plan ? p.batch * kLevels * cloud(side).size : 0);
      }
      arena.take(open, p.batch * sides[1].places);
      arena.take(costs, p.batch * sides[1].places);
      arena.take(progress, p.batch);
      arena.take(next_item, 1);
    });
  }

  MATCHOPS_INLINE const Cloud& cloud(int side) const { return side ? p.y : p.x; }
};

// One sample's part of the Work.
template <class W>
struct SampleWork {
  const Work<W>& work;
  int64_t index;

  MATCHOPS_INLINE int64_t first(int side) const { return index * work.sides[side].places; }
  MATCHOPS_INLINE Weighted<W>* points(int side) const {
    return work.sides[side].points + first(side);
  }
  MATCHOPS_INLINE W* masses(int side) const { return work.sides[side].masses + first(side); }
  MATCHOPS_INLINE int* indices(int side) const { return work.sides[side].indices + first(side); }
  MATCHOPS_INLINE Box<W>* boxes(int side) const {
    return work.sides[side].boxes + uint64_t(first(side)) / kTile;
  }
  MATCHOPS_INLINE Weighted<W>* open() const { return work.open + first(1); }
  MATCHOPS_INLINE W* costs() const { return work.costs + first(1); }
  MATCHOPS_INLINE Progress<W>& progress() const { return work.progress[index]; }
  MATCHOPS_INLINE int length(int side) const { return work.cloud(side).length(index); }

  MATCHOPS_INLINE W* history(int side, int level) const {
    return work.sides[side].history + (index * kLevels + level) * work.cloud(side).size;
  }

  // Whether its results are NaN.
  MATCHOPS_INLINE bool bad() const {
    const bool unusable = progress().unusable[0] | progress().unusable[1];
    return !work.p.x.length_in_range(index) || !work.p.y.length_in_range(index) ||
           (unusable && length(0) && length(1));
  }

  MATCHOPS_INLINE bool may_scale() const { return !work.p.classic && length(0) && length(1); }

  // The scaled coordinates of point i in its cloud's own order, once `begin` has run for both
  // clouds.
  MATCHOPS_INLINE Point<W> scaled_point(int side, int i) const {
    return scaled(work.cloud(side).template point<W>(index, i), progress().scale);
  }

  // Writes the sample's cost from the sum of `costs`. An empty cloud is infinitely far from one
  // that is not.
  MATCHOPS_INLINE void write_cost(double sum) const {
    const double unscale = progress().unscale;
    W cost = W(sum * unscale * (work.p.squared ? unscale : 1));
    if (!length(0) != !length(1)) cost = INFINITY;
    static_cast<W*>(work.p.cost)[index] = bad() ? NAN : cost;
  }

  // Sets all that is kept for point i of a cloud in its own order. That goes for padding too.
  MATCHOPS_INLINE void clear(int side, int i) const {
    fill_gradient(side, i, 0);
    if (side) costs()[i] = 0;
    for (int level = 0; work.p.plan && level < kLevels; ++level) history(side, level)[i] = 0;
  }

  MATCHOPS_INLINE void fill_gradient(int side, int i, W value) const {
    if (!work.sides[side].gradient) return;
    for (int axis = 0; axis < work.cloud(side).dims; ++axis) gradient(side, i)[axis] = value;
  }

  // Notes what sorting found. An unusable cloud is not sorted.
  MATCHOPS_INLINE void begin(int side, bool unusable, W scale) const {
    if (side) progress().scale = scale, progress().unscale = 1 / scale;
    progress().unusable[side] = unusable;
    if (side) progress().counts[0] = length(0) && !unusable ? length(1) : 0;
  }

  // Fills in sorted point i from its index.
  MATCHOPS_INLINE Point<W> place(int side, int i, W scale) const {
    const Point<W> at = scaled(work.cloud(side).template point<W>(index, indices(side)[i]), scale);
    points(side)[i] = {at, 0};
    const int mine = length(side), other = length(!side);
    masses(side)[i] = other <= mine ? 1 : work.p.classic ? W(other / mine) : W(other) / W(mine);
    return at;
  }

  // How many rows a sweep has. `step` is the level for one over y.
  MATCHOPS_INLINE int rows(bool over_x, int step) const {
    if (progress().unusable[0]) return 0;
    if (!over_x) return progress().counts[step + 1];
    return progress().counts[step] && (step < kLevels || work.sides[0].gradient) ? length(0) : 0;
  }

  MATCHOPS_INLINE int columns(bool over_x, int step) const {
    return over_x ? progress().counts[step] : length(0);
  }

  MATCHOPS_INLINE Pass<W> pass(bool over_x, int step) const {
    return {work.falloffs[step - (over_x && step > 0)], work.falloffs[step - (step == kLevels)]};
  }

  template <class K>
  MATCHOPS_INLINE void update(int step, int i, const Weighted<W>& row, const Sums<W>& sums) const {
    using clouds::larger, clouds::smaller;
    constexpr int kCloud = !K::kOverX;
    constexpr W kEpsilon = 1e-9;
    const int original = indices(kCloud)[i];
    W weight, mass;
    if constexpr (K::kOverX) {
      mass = larger(masses(0)[i] - rounded_product(row.weight, sums.weight), W(0));
      weight = step < work.p.levels ? mass / (kEpsilon + sums.other) : 0;
    } else {
      const W offered = row.weight * sums.weight;
      mass = larger(row.weight - offered, W(0));
      weight = row.weight * smaller(row.weight / (offered + kEpsilon), W(1));
      accumulate(costs() + original, weight * sums.other);
    }
    points(kCloud)[i] = {row.at, weight};
    masses(kCloud)[i] = mass;
    if (work.p.plan && step < kLevels) history(kCloud, step)[original] = weight;
    if constexpr (K::kGradient) {
      const W factor =
          (K::kOverX ? row.weight : weight) * (K::kSquared ? 2 * progress().unscale : 1);
      W* to = gradient(kCloud, original);
      accumulate(to, factor * sums.pull.x);
      accumulate(to + 1, factor * sums.pull.y);
      if (work.cloud(kCloud).dims > 2) accumulate(to + 2, factor * sums.pull.z);
    }
  }

 private:
  MATCHOPS_INLINE W* gradient(int side, int i) const {
    const Cloud& cloud = work.cloud(side);
    return work.sides[side].gradient + (index * cloud.size + i) * cloud.dims;
  }

  // Fused with the subtraction, a point that has sent all its mass would keep the rounding error of
  // its u, which the algorithm magnifies.
  static MATCHOPS_INLINE W rounded_product(W a, W b) {
#ifdef __CUDA_ARCH__
    return sizeof(W) == 4 ? __fmul_rn(a, b) : __dmul_rn(a, b);
#else
    const volatile W product = a * b;
    return product;
#endif
  }

  // A number has one writer at a time. The atomic only saves waiting for a load.
  static MATCHOPS_INLINE void accumulate(W* sum, W term) {
#ifdef __CUDA_ARCH__
    atomicAdd(sum, term);
#else
    *sum += term;
#endif
  }
};

}  // namespace matchops::approx_emd
