// A tile of as many pixels as a CPU vector has lanes, and its products with the boxes around its
// windows. As on the GPU, pixels whose windows lie close together share a box.
#pragma once

#include "common/cpu.h"
#include "lookup/params.h"

namespace matchops::lookup {

constexpr int kBlock = 8;     // sums that a product keeps in registers
constexpr int kRun = 256;     // cells of a box whose products or weights are held at once
constexpr int kPadding = 16;  // channels are padded to a multiple of it

// sums[i] += the sum over k < depth of vectors[k * pitch] * scalar(i, k).
template <class Vector, class Scalar>
void multiply(Vector (&sums)[kBlock], const Vector* vectors, int pitch, int depth,
              Scalar&& scalar) {
  for (int k = 0; k < depth; ++k) {
    const Vector vector = vectors[k * pitch];
    MATCHOPS_UNROLL
    for (int i = 0; i < kBlock; ++i) sums[i] += vector * scalar(i, k);
  }
}

// The cells of `second`, widened and channels-last.
template <class W>
struct Cells {
  const W* data;
  int64_t batch, pitch;

  const W* at(int64_t sample, int cell) const { return data + sample * batch + cell * pitch; }
};

template <class T, int kBytes>
class Tile {
 public:
  using W = Wide<T>;
  using Vector = typename cpu::Simd<W, kBytes>::Vector;
  static constexpr int kLanes = kBytes / sizeof(W);
  static constexpr int kColumns = kLanes > 4 ? 4 : 2, kRows = kLanes / kColumns;

  // Of a worker's scratch memory, in numbers.
  static int64_t room(const Problem& p) {
    const int64_t vectors = round_up(p.channels, kPadding) + kRun + p.side() * p.side() + p.taps();
    return vectors * cpu::kMaxVectorBytes / sizeof(W);
  }

  Tile(const Problem& p, W* scratch, int64_t sample, int top, int left)
      : features(reinterpret_cast<Vector*>(scratch)),
        p_(p),
        sample_(sample),
        top_(top),
        left_(left),
        run_(features + round_up(p.channels, kPadding)),
        windows_(run_ + kRun),
        taps_(windows_ + p.side() * p.side()) {}

  Vector* const features;  // room for a vector for each channel

  // Calls body(lane, y, x) for the pixels that are there.
  template <class Body>
  void for_each_pixel(Body&& body) const {
    for (int row = 0; row < std::min(kRows, p_.height - top_); ++row) {
      for (int column = 0; column < std::min(kColumns, p_.width - left_); ++column) {
        body(row * kColumns + column, top_ + row, left_ + column);
      }
    }
  }

  // Between a vector for each of `count` channels and a map's channels from `first` on.
  void load(Vector* to, const Map& map, int first, int count) const {
    std::fill_n(to, count, Vector{});
    for_each_number(map, first, count, [&](int c, int lane, T& at) { to[c][lane] = widen(at); });
  }

  void store(const Vector* from, const Map& map, int first, int count) const {
    const W scale = W(p_.scale);
    for_each_number(map, first, count,
                    [&](int c, int lane, T& at) { at = narrow<T>(scale * from[c][lane]); });
  }

  void move_to(int level) {
    level_ = level;
    touching_ = 0;
    for_each_pixel([&](int lane, int y, int x) {
      const Position<W> at = p_.window<W>(sample_, level, y, x);
      y_[lane] = at.y.cell, fraction_y_[lane] = at.y.fraction;
      x_[lane] = at.x.cell, fraction_x_[lane] = at.x.fraction;
      touching_ |= p_.touches(at, level) << lane;
    });
  }

  // Fills the windows with their dot products with `features`.
  void find_dots(const Cells<W>& cells) {
    std::fill_n(windows_, p_.side() * p_.side(), Vector{});
    for_each_run([&](const int* numbers, int count, auto&& for_each_cover) {
      for (int first = 0; first < count; first += kBlock) {
        const W* from[kBlock];
        for (int i = 0; i < kBlock; ++i) from[i] = cells.at(sample_, numbers[first + i]);
        Vector sums[kBlock] = {};
        multiply(sums, features, 1, p_.channels, [&](int i, int c) { return from[i][c]; });
        std::copy_n(sums, kBlock, run_ + first);
      }
      for_each_cover([](W& in_window, const W& in_run) { in_window = in_run; });
    });
  }

  void write_volume() {
    for_each_tap([&](int tap, const Slopes<Vector>& slopes) { taps_[tap] = slopes.value; });
    store(taps_, p_.volume, level_ * p_.taps(), p_.taps());
  }

  // From the dot products.
  void add_slopes(Vector& by_y, Vector& by_x) const {
    load(taps_, p_.volume, level_ * p_.taps(), p_.taps());
    Vector y{}, x{};
    for_each_tap([&](int tap, const Slopes<Vector>& slopes) {
      y += taps_[tap] * slopes.by_y;
      x += taps_[tap] * slopes.by_x;
    });
    const W shrink = W(1) / (1 << level_);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (touching_ >> lane & 1) by_y[lane] += shrink * y[lane], by_x[lane] += shrink * x[lane];
    }
  }

  // Fills the windows with their weights in backward.
  void find_weights() {
    load(taps_, p_.volume, level_ * p_.taps(), p_.taps());
    std::fill_n(windows_, p_.side() * p_.side(), Vector{});
    Vector shares[4];
    position().share(Vector{} + 1, shares);
    for (int i = 0; i < p_.across(); ++i) {
      for (int j = 0; j < p_.across(); ++j) {
        for (int corner = 0; corner < 4; ++corner) {
          windows_[(i + corner / 2) * p_.side() + j + corner % 2] +=
              shares[corner] * taps_[p_.tap(0, i, j)];
        }
      }
    }
  }

  // Adds the weighted cells to a vector for each channel.
  void gather(const Cells<W>& cells, Vector* to) {
    for_each_weighted_run([&](const int* numbers, int count) {
      const W* from[kRun];
      for (int k = 0; k < count; ++k) from[k] = cells.at(sample_, numbers[k]);
      for (int c = 0; c < p_.channels; c += kBlock) {
        Vector sums[kBlock];
        std::copy_n(to + c, kBlock, sums);
        multiply(sums, run_, 1, count, [&](int i, int k) { return from[k][c + i]; });
        std::copy_n(sums, kBlock, to + c);
      }
    });
  }

  // Adds the weighted pixels to the level's cells in `to`. Both are `pitch` vectors of channels.
  void scatter(const Vector* pixels, int pitch, Vector* to) {
    const int first_cell = p_.level[level_].first_cell;
    for_each_weighted_run([&](const int* numbers, int count) {
      for (int first = 0; first < count; first += kBlock) {
        const W* weights = reinterpret_cast<const W*>(run_ + first);
        for (int v = 0; v < pitch; ++v) {
          Vector sums[kBlock] = {};
          multiply(sums, pixels + v, pitch, kLanes,
                   [&](int i, int lane) { return weights[i * kLanes + lane]; });
          MATCHOPS_UNROLL
          for (int i = 0; i < kBlock; ++i) {
            to[int64_t{numbers[first + i] - first_cell} * pitch + v] += sums[i];
          }
        }
      }
    });
  }

 private:
  template <class Body>
  void for_each_number(const Map& map, int first, int count, Body&& body) const {
    const int64_t pitch = map.channel;
    for (int low = 0; low < count; low += 8) {
      for_each_pixel([&](int lane, int y, int x) {
        T* at = map.at<T>(sample_, first, y, x);
        for (int c = low; c < std::min(low + 8, count); ++c) body(c, lane, at[c * pitch]);
      });
    }
  }

  Position<Vector> position() const { return {{0, fraction_y_}, {0, fraction_x_}}; }

  template <class Body>
  void for_each_tap(Body&& body) const {
    for (int i = 0; i < p_.across(); ++i) {
      for (int j = 0; j < p_.across(); ++j) {
        const Vector *upper = windows_ + i * p_.side() + j, *lower = upper + p_.side();
        body(p_.tap(0, i, j), position().interpolate({upper[0], upper[1], lower[0], lower[1]}));
      }
    }
  }

  // Takes from `left` the first pixel and those whose windows are near its own.
  Box take_cluster(unsigned& left, unsigned& members) const {
    const int seed = __builtin_ctz(left);
    int top = y_[seed], last_y = top, first_x = x_[seed], last_x = first_x;
    members = 0;
    for (int lane = seed; lane < kLanes; ++lane) {
      if (!(left >> lane & 1) || std::abs(y_[lane] - y_[seed]) > p_.reach() ||
          std::abs(x_[lane] - x_[seed]) > p_.reach()) {
        continue;
      }
      members |= 1u << lane;
      top = std::min(top, y_[lane]), last_y = std::max(last_y, y_[lane]);
      first_x = std::min(first_x, x_[lane]), last_x = std::max(last_x, x_[lane]);
    }
    left &= ~members;
    return Box::around(top, first_x, last_y, last_x, p_.side(), p_.level[level_]);
  }

  // Calls body(numbers, count, for_each_cover) for blocks of up to kRun cells of each cluster's
  // box. Their numbers are padded with the last to a multiple of kBlock. for_each_cover(move) calls
  // move(in_window, in_run) for each of them and each pixel whose window has it.
  template <class Body>
  void for_each_run(Body&& body) {
    const Level& level = p_.level[level_];
    for (unsigned left = touching_, members; left;) {
      const Box box = take_cluster(left, members);
      const int columns = std::min(box.width(), kRun), rows = kRun / columns;
      for (int top = box.top; top < box.bottom; top += rows) {
        for (int x = box.left; x < box.right; x += columns) {
          const Box run{top, std::min(top + rows, box.bottom), x, std::min(x + columns, box.right)};
          int numbers[kRun], count = 0;
          for (int row = run.top; row < run.bottom; ++row) {
            for (int column = run.left; column < run.right; ++column) {
              numbers[count++] = level.first_cell + row * level.width + column;
            }
          }
          std::fill(numbers + count, numbers + round_up(count, kBlock), numbers[count - 1]);
          body(numbers, count, [&](auto&& move) { cover(run, members, move); });
        }
      }
    }
  }

  template <class Move>
  void cover(const Box& run, unsigned members, Move&& move) {
    for (; members; members &= members - 1) {
      const int lane = __builtin_ctz(members), y = y_[lane], x = x_[lane], side = p_.side();
      const int left = std::max(x, run.left), count = std::min(x + side, run.right) - left;
      for (int row = std::max(y, run.top); row < std::min(y + side, run.bottom); ++row) {
        W* window = reinterpret_cast<W*>(windows_ + (row - y) * side + left - x) + lane;
        W* cell =
            reinterpret_cast<W*>(run_ + (row - run.top) * run.width() + left - run.left) + lane;
        for (int i = 0; i < count; ++i) move(window[i * kLanes], cell[i * kLanes]);
      }
    }
  }

  // The same with the cells' weights in run_.
  template <class Body>
  void for_each_weighted_run(Body&& body) {
    for_each_run([&](const int* numbers, int count, auto&& for_each_cover) {
      std::fill_n(run_, round_up(count, kBlock), Vector{});
      for_each_cover([](const W& in_window, W& in_run) { in_run = in_window; });
      body(numbers, count);
    });
  }

  const Problem& p_;
  const int64_t sample_;
  const int top_, left_;
  Vector *const run_, *const windows_, *const taps_;
  int level_;
  unsigned touching_;
  int y_[kLanes], x_[kLanes];
  Vector fraction_y_{}, fraction_x_{};
};

}  // namespace matchops::lookup
