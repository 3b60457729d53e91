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
#include "matching/shared/lookups.h"

namespace matchops::row_lookup {

constexpr int kMaxLevels = 16;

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

  static MATCHOPS_INLINE Place of(W position) {
    constexpr W kFar = 1 << 29;
    if (!(std::abs(position) < kFar)) position = kFar;
    return {int(std::floor(position)), position};
  }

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
    return Place<W>::of(
        load_as<W>(position.data, position.dtype,
                   at.sample * position.batch + at.y * position.y + at.x * position.x));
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
};

struct ForwardParams : Problem {
  Map out;  // [batch, levels * channels * taps(), height, width]
};

struct BackwardParams : Problem {
  Map grad_out;       // like ForwardParams::out
  Rows grad_rows;     // null if not wanted; on the CPU its entries lie side by side
  Map grad_position;  // null if not wanted
  bool add;           // whether grad_rows holds a sum to add to

  template <class T>
  MATCHOPS_INLINE void write_position_gradient(const Pixel& at) const {
    using W = Wide<T>;
    const Place<W> where = place<W>(at);
    W sum = 0;
    for (int level = 0; level < levels; ++level) {
      const int first = where.first_cell(level, radius), cells = entries >> level;
      for (int c = 0; c < channels; ++c) {
        const T* grad = first_tap<T>(grad_out, at, level, c);
        const T* row = at.in<T>(rows.map, c);
        const auto mean = [&](int cell) {
          W total = 0;
          for (int i = 0; inside(cell, cells) && i < 1 << level; ++i) {
            total += where.shrink(level) * widen(row[((cell << level) + i) * rows.step]);
          }
          return total;
        };
        W before = mean(first);
        for (int j = 0; j < taps(); ++j) {
          const W after = mean(first + j + 1);
          if (cells && inside(first + j + 1, cells + 1)) {
            sum += where.shrink(level) * widen(grad[j * grad_out.channel]) * (after - before);
          }
          before = after;
        }
      }
    }
    const Map& to = grad_position;
    store_as(to.data, to.dtype, at.sample * to.batch + at.y * to.y + at.x * to.x, W(scale) * sum);
  }
};

// The gradient of the rows from several lookups. The problem's own tensors are not read.
struct SumParams : Problem {
  Lookups lookups;
  Rows grad_rows;
  bool add;  // whether that holds a sum to add to
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cpu(const Context& context, const SumParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const SumParams& params);

}  // namespace matchops::row_lookup
