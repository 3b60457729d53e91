// Linear samples around a position in each pixel's own rows, at several scales:
//   out[b, (l * C + c) * (2r + 1) + j, y, x] =
//       scale * sample(level l of rows[b, y, x, c], position[b, 0, y, x] / 2^l + j - r)
//
// Level l is the means of 2^l entries. The levels are not stored: the 2r + 2 cells under the
// coarsest window span the entries of all finer windows, and reading that span takes about as many
// sectors of memory as reading one window from each level would.
//
//   level 2   |       |       |       |       |
//   level 1           |   |   |   |   |              r = 1
//   level 0               | | | | |
//
// A pixel owns its rows, so their gradient needs no atomics, and many lookups can add to one.
#pragma once

#include <cmath>

#include "common/context.h"
#include "common/integer.h"
#include "common/tensor.h"

namespace matchops::row_lookup {

// [B, H, W, C, D] of any layout.
struct Rows {
  Map map;       // of each row's first entry
  int64_t step;  // between entries

  static Rows of(const Tensor& t) {
    return {{t.data, t.dtype, t.stride[0], t.stride[3], t.stride[1], t.stride[2]}, t.stride[4]};
  }
};

struct Pixel {
  int64_t sample;
  int y, x;

  template <class T>
  MATCHOPS_INLINE T* in(const Map& map, int64_t channel) const {
    return map.at<T>(sample, channel, y, x);
  }
};

// Where a pixel looks, in the finest level.
template <class W>
struct Place {
  int cell;    // far outside if the position is not finite
  W position;  // that cell, in such a case

  MATCHOPS_INLINE int first_cell(int level, int radius) const { return (cell >> level) - radius; }
  MATCHOPS_INLINE W fraction(int level) const {
    return position * shrink(level) - W(cell >> level);
  }

  static MATCHOPS_INLINE W shrink(int level) { return bit_cast<float>((127 - level) << 23); }
};

// What both directions have. ops/functions/_row_lookup.py keeps D and the span under 2^27.
struct Problem {
  int64_t batch;
  int height, width, channels, entries, levels, radius;
  double scale;
  Rows rows;
  Map position;  // [batch, 1, height, width]

  MATCHOPS_INLINE int64_t pixels() const { return batch * height * width; }
  MATCHOPS_INLINE int taps() const { return 2 * radius + 1; }
  MATCHOPS_INLINE int span() const { return (taps() + 1) << (levels - 1); }

  MATCHOPS_INLINE Pixel pixel(int64_t index) const {
    const int x = int(peel(index, width)), y = int(peel(index, height));
    return {index, y, x};
  }

  template <class W>
  MATCHOPS_INLINE Place<W> place(const Pixel& at) const {
    constexpr W kFar = 1 << 29;
    W value = load_as<W>(position.data, position.dtype,
                         at.sample * position.batch + at.y * position.y + at.x * position.x);
    if (!(std::abs(value) < kFar)) value = kFar;
    return {int(std::floor(value)), value};
  }

  // The entry at which a pixel's span begins. It may lie outside the row.
  MATCHOPS_INLINE int span_begin(int cell) const {
    return ((cell >> (levels - 1)) - radius) * (1 << (levels - 1));
  }

  // The first tap of one window in a tensor like the result.
  template <class T>
  MATCHOPS_INLINE T* first_tap(const Map& map, const Pixel& at, int level, int channel) const {
    return at.in<T>(map, (int64_t{level} * channels + channel) * taps());
  }

  // Calls visit(j, the cell before tap j, the cell after it) along a window. entry(e) reads the
  // row.
  template <class W, class Entry, class Visit>
  MATCHOPS_INLINE void for_each_tap(const Place<W>& place, int level, Entry&& entry,
                                    Visit&& visit) const {
    const auto mean = [&](int cell) {
      W sum = 0;
      if (!inside(cell, entries >> level)) return sum;
      for (int i = 0; i < 1 << level; ++i) sum += place.shrink(level) * entry((cell << level) + i);
      return sum;
    };
    const int first = place.first_cell(level, radius);
    W before = mean(first);
    for (int j = 0; j < taps(); ++j) {
      const W after = mean(first + j + 1);
      visit(j, before, after);
      before = after;
    }
  }

  // For for_each_tap: a row where it is.
  template <class T>
  MATCHOPS_INLINE auto row(const Pixel& at, int channel) const {
    return [first = at.in<T>(rows.map, channel), step = rows.step](int entry) {
      return widen(first[entry * step]);
    };
  }
};

struct ForwardParams : Problem {
  Map out;  // [batch, levels * channels * taps(), height, width]

  template <class T, class Entry>
  MATCHOPS_INLINE void write_window(const Pixel& at, const Place<Wide<T>>& place, int level,
                                    int channel, Entry&& entry) const {
    using W = Wide<T>;
    T* taps = first_tap<T>(out, at, level, channel);
    const W fraction = place.fraction(level);
    for_each_tap(place, level, entry, [&](int j, W before, W after) {
      taps[j * out.channel] = narrow<T>(W(scale) * ((1 - fraction) * before + fraction * after));
    });
  }
};

struct BackwardParams : Problem {
  Map grad_out;       // like ForwardParams::out
  Rows grad_rows;     // dense; null if not wanted
  Map grad_position;  // null if not wanted
  bool add;           // whether grad_rows holds a sum to add to

  // The gradient of each entry in cell k of a window, for k from 0 through taps().
  template <class T>
  MATCHOPS_INLINE Wide<T> weight(const T* taps_grad, const Place<Wide<T>>& place, int level,
                                 int k) const {
    const Wide<T> fraction = place.fraction(level);
    const Wide<T> before = k > 0 ? widen(taps_grad[(k - 1) * grad_out.channel]) : 0;
    const Wide<T> after = k < taps() ? widen(taps_grad[k * grad_out.channel]) : 0;
    return Wide<T>(scale) * place.shrink(level) * (fraction * before + (1 - fraction) * after);
  }

  // The gradient of an entry within its row, from weight_of(level, k).
  template <class W, class WeightOf>
  MATCHOPS_INLINE W entry_gradient(int cell, int entry, WeightOf&& weight_of) const {
    W sum = 0;
    for (int level = 0; level < levels; ++level) {
      const int k = (entry >> level) - (cell >> level) + radius;
      if (inside(k, taps() + 1) && entry >> level < entries >> level) sum += weight_of(level, k);
    }
    return sum;
  }

  template <class T>
  MATCHOPS_INLINE void write_position_gradient(const Pixel& at) const {
    using W = Wide<T>;
    const Place<W> where = place<W>(at);
    W sum = 0;
    for (int level = 0; level < levels; ++level) {
      const int first = where.first_cell(level, radius), cells = entries >> level;
      for (int c = 0; c < channels; ++c) {
        const T* grad = first_tap<T>(grad_out, at, level, c);
        for_each_tap(where, level, row<T>(at, c), [&](int j, W before, W after) {
          if (!cells || !inside(first + j + 1, cells + 1)) return;
          sum += where.shrink(level) * widen(grad[j * grad_out.channel]) * (after - before);
        });
      }
    }
    const Map& to = grad_position;
    store_as(to.data, to.dtype, at.sample * to.batch + at.y * to.y + at.x * to.x, W(scale) * sum);
  }
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);

}  // namespace matchops::row_lookup
