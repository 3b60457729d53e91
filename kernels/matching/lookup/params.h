// Correlation around given coordinates, in one map or in each level of a pyramid.
//
// All taps of a pixel share one fraction. So its (2r + 1)^2 results are interpolated from its dot
// products with a window of (2r + 2)^2 cells, and its gradients are sums over that window, weighted
// by the results' gradients spread back over it.
#pragma once

#include <array>

#include "common/bilinear.h"
#include "common/context.h"
#include "matching/lookup/levels.h"
#include "matching/shared/lookups.h"

namespace matchops::lookup {

// Cells [top, bottom) x [left, right).
struct Box {
  int top, bottom, left, right;

  MATCHOPS_INLINE int width() const { return right - left; }
  MATCHOPS_INLINE int count() const { return (bottom - top) * width(); }

  // The box around the windows whose first cells are from (top, left) to (last_y, last_x).
  static MATCHOPS_INLINE Box around(int top, int left, int last_y, int last_x, int side,
                                    const Level& level) {
    const auto least = [](int a, int b) { return a < b ? a : b; };
    return {-least(-top, 0), least(last_y + side, level.height), -least(-left, 0),
            least(last_x + side, level.width)};
  }
};

// What both directions have. ops/functions/_lookup.py keeps all counts within a sample under 2^30.
struct Problem : Levels {
  int64_t batch;
  int channels, height, width;
  int radius;
  bool x_major;  // whether dx is the slow index of the taps
  double scale;

  Map first;   // [batch, channels, height, width]
  Map second;  // [batch, channels, 1, cells]: the cells of the levels, one after another
  Map coords;  // [batch, 2, height, width]: x and y in the finest level

  MATCHOPS_INLINE int pixels() const { return height * width; }
  MATCHOPS_INLINE int across() const { return 2 * radius + 1; }  // taps
  MATCHOPS_INLINE int side() const { return 2 * radius + 2; }    // of a window
  MATCHOPS_INLINE int taps() const { return across() * across(); }

  // Pixels whose windows begin at most so far from that of one of them are multiplied together.
  MATCHOPS_INLINE int reach() const { return radius + 7; }

  // The channel of the volume that holds tap (i, j) of level l.
  MATCHOPS_INLINE int tap(int l, int i, int j) const {
    return l * taps() + (x_major ? j * across() + i : i * across() + j);
  }

  // The first cell of a pixel's window in level l, and the fraction of all its taps.
  template <class W>
  MATCHOPS_INLINE Position<W> window(int64_t sample, int l, int y, int x) const {
    W at[2];
    dispatch_narrower<W>(coords.dtype, [&](auto type) {
      for (int i = 0; i < 2; ++i) at[i] = widen(*coords.at<decltype(type)>(sample, i, y, x));
    });
    return window_around(at, l);
  }

  template <class W>
  MATCHOPS_INLINE Position<W> window_around(const W (&at)[2], int l) const {
    const W shrink = bit_cast<float>((127 - l) << 23);
    return {coordinate(-radius, at[1] * shrink), coordinate(-radius, at[0] * shrink)};
  }

  // Whether a window has a cell in its level.
  template <class W>
  MATCHOPS_INLINE bool touches(const Position<W>& window, int l) const {
    return (level[l].height > 0) & inside(window.y.cell + across(), level[l].height + across()) &
           inside(window.x.cell + across(), level[l].width + across());
  }
};

struct ForwardParams : Problem {
  Map out;  // the volume: [batch, levels * taps(), height, width]

  MATCHOPS_INLINE const Map& volume() const { return out; }
  std::array<Map*, 4> maps() { return {&first, &second, &coords, &out}; }
};

struct BackwardParams : Problem {
  Map grad_out;                              // like ForwardParams::out
  Map grad_first, grad_second, grad_coords;  // like those inputs; null where not wanted
  bool add;                                  // whether the first two hold sums to add to

  MATCHOPS_INLINE const Map& volume() const { return grad_out; }

  std::array<Map*, 7> maps() {
    return {&first, &second, &coords, &grad_out, &grad_first, &grad_second, &grad_coords};
  }

  // The weight of cell (i, j) of a pixel's window, without the scale.
  template <class T>
  MATCHOPS_INLINE Wide<T> spread(int64_t sample, int l, int y, int x,
                                 const Position<Wide<T>>& window, int i, int j) const {
    Wide<T> shares[4], sum = 0;
    window.share(1, shares);
    for (int corner = 0; corner < 4; ++corner) {
      const int row = i - corner / 2, column = j - corner % 2;
      if (inside(row, across()) && inside(column, across())) {
        sum += shares[corner] * widen(*grad_out.at<T>(sample, tap(l, row, column), y, x));
      }
    }
    return sum;
  }

  // Takes the sums over all levels of 2^-l * gradient * slope, without the scale.
  template <class W>
  MATCHOPS_INLINE void write_coords_gradient(int64_t sample, int y, int x, W by_y, W by_x) const {
    dispatch_narrower<W>(grad_coords.dtype, [&](auto type) {
      using P = decltype(type);
      *grad_coords.at<P>(sample, 0, y, x) = narrow<P>(W(scale) * by_x);
      *grad_coords.at<P>(sample, 1, y, x) = narrow<P>(W(scale) * by_y);
    });
  }
};

// The maps' gradients from several lookups, which have their own coordinates.
struct SumParams : Problem {
  Lookups lookups;
  Map grad_first, grad_second;  // null where not wanted
  bool add;                     // whether they hold sums to add to

  // Reads a pixel's coordinates in the lookups first, first + step, ..., all at once. Past the last
  // lookup they repeat it.
  template <int kCount>
  MATCHOPS_INLINE void read_coords(float (&at)[kCount][2], int first, int step, int64_t sample,
                                   int y, int x) const {
    dispatch_narrower<float>(lookups.position_dtype(), [&](auto type) {
      for (int i = 0; i < kCount; ++i) {
        const int k = first + i * step < lookups.count ? first + i * step : lookups.count - 1;
        const Map& of = lookups.each[k].position;
        const auto* pair = of.at<decltype(type)>(sample, 0, y, x);
        at[i][0] = widen(pair[0]), at[i][1] = widen(pair[of.channel]);
      }
    });
  }

  // One of them, to be run after those before it.
  BackwardParams single(int k) const {
    BackwardParams one{*this, lookups.each[k].grad_out, grad_first, grad_second};
    one.coords = lookups.each[k].position;
    one.add = add || k > 0;
    return one;
  }
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const SumParams& params);

inline void run_on_cpu(const Context& context, const SumParams& p) {
  for (int k = 0; k < p.lookups.count; ++k) run_on_cpu(context, p.single(k));
}

}  // namespace matchops::lookup
