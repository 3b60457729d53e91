// The windows of 2 x 2 pixels in one level, and their products with the boxes around them. As on
// the GPU, pixels whose windows lie close together share a box.
#pragma once

#include "matching/lookup/cpu_products.h"
#include "matching/lookup/params.h"

namespace matchops::lookup {

constexpr int kRun = 240;  // cells of a box whose products or weights are held at once

// The cells of a sample, widened and channels-last.
template <class W>
struct WideCells {
  W* data;
  int64_t pitch;
  int first = 0;  // the number of the cell at `data`
};

template <class T, int kBytes>
class Quad {
 public:
  using W = Wide<T>;
  using Multiplier = Products<W, kBytes>;
  static_assert(kRun % Multiplier::kCellsAtOnce == 0);

  // The scratch memory that it needs, in elements.
  static int64_t scratch_size(const Problem& p) {
    return kQuad * (kRun + p.side() * p.side() + p.taps());
  }

  Quad(const Problem& p, const Map& volume, W* scratch, const Multiplier& products, int64_t sample,
       int level, int top, int left)
      : p_(p),
        volume_(volume),
        products_(products),
        level_(level),
        run_(reinterpret_cast<PerPixel<W>*>(scratch)),
        windows_(run_ + kRun),
        taps_(windows_ + p.side() * p.side()) {
    for (int lane = 0; lane < kQuad; ++lane) {
      const int y = top + lane / 2, x = left + lane % 2;
      if (y >= p.height || x >= p.width) continue;
      const Position<W> at = p.window<W>(sample, level, y, x);
      y_[lane] = at.y.cell, position_.y.fraction[lane] = at.y.fraction;
      x_[lane] = at.x.cell, position_.x.fraction[lane] = at.x.fraction;
      touching_ |= p.touches(at, level) << lane;
      first_taps_[lane] = volume.at<T>(sample, level * p.taps(), y, x);
    }
  }

  // Fills the windows with their dot products with the pixels.
  void find_dots(const WideCells<const W>& cells) {
    std::fill_n(windows_, p_.side() * p_.side(), PerPixel<W>{});
    for_each_run(cells, [&](int64_t* offsets, int count, auto&& for_each_cover) {
      const int padded = round_up(count, Multiplier::kCellsAtOnce);
      std::fill(offsets + count, offsets + padded, offsets[0]);
      products_.dots(cells.data, offsets, padded, run_);
      for_each_cover([](auto& in_window, auto in_run, Mask has) { add(in_window, in_run, has); });
    });
  }

  // Needs the dot products of find_dots.
  void write_volume() {
    const W scale = W(p_.scale);
    for_each_tap(
        [&](int tap, const Slopes<PerPixel<W>>& slopes) { taps_[tap] = scale * slopes.value; });
    if (in_pairs()) {
      for_each_pair([](T* in_volume, const W* taps) { memcpy(in_volume, taps, 2 * sizeof(T)); });
    } else {
      for_each_in_volume([](T& in_volume, const W& tap) { in_volume = narrow<T>(tap); });
    }
  }

  // Needs the dot products of find_dots.
  void add_slopes(PerPixel<W>& by_y, PerPixel<W>& by_x) {
    read_volume();
    PerPixel<W> y{}, x{};
    for_each_tap([&](int tap, const Slopes<PerPixel<W>>& slopes) {
      y += taps_[tap] * slopes.by_y;
      x += taps_[tap] * slopes.by_x;
    });
    const W shrink = W(1) / (1 << level_);
    for (int lane = 0; lane < kQuad; ++lane) {
      if (touching_ >> lane & 1) by_y[lane] += shrink * y[lane], by_x[lane] += shrink * x[lane];
    }
  }

  // Adds the weighted cells to the pixels.
  void gather(const WideCells<const W>& cells) {
    for_each_weighted_run(cells, [&](const int64_t* offsets, int count) {
      products_.gather(cells.data, offsets, count, run_);
    });
  }

  // Adds the weighted pixels to the cells.
  void scatter(const WideCells<W>& cells) {
    for_each_weighted_run(cells, [&](const int64_t* offsets, int count) {
      products_.scatter(cells.data, offsets, count, run_);
    });
  }

  // `gather` and `scatter` multiply every pixel with its whole cluster's box, where a weight of
  // zero passes on a NaN or an infinity. These slower versions keep each pixel to its own window.
  void gather_singly(const WideCells<const W>& cells) {
    for_each_weight(cells, [&](W* pixel, const W* cell, W weight) {
      for (int c = 0; c < products_.channels; ++c) pixel[c] += weight * cell[c];
    });
  }

  void scatter_singly(const WideCells<W>& cells) {
    for_each_weight(cells, [&](const W* pixel, W* cell, W weight) {
      for (int c = 0; c < products_.channels; ++c) cell[c] += weight * pixel[c];
    });
  }

 private:
  using Mask = decltype(PerPixel<W>{} == PerPixel<W>{});

  // Adds `from` to the given lanes of `to`, which must still be zero.
  static void add(PerPixel<W>& to, const PerPixel<W>& from, const Mask& lanes) {
    to = PerPixel<W>(Mask(to) | (Mask(from) & lanes));
  }

  // Calls move(in_volume, in_taps) for each tap of each pixel that is there.
  template <class Move>
  void for_each_in_volume(Move&& move) {
    const int64_t pitch = volume_.channel;
    const int count = p_.taps();
    for (int lane = 0; lane < kQuad; ++lane) {
      T* volume = first_taps_[lane];
      W* taps = reinterpret_cast<W*>(taps_) + lane;
      if (!volume) continue;
      for (int tap = 0; tap < count; ++tap) move(volume[tap * pitch], taps[tap * kQuad]);
    }
  }

  // Whether the two pixels of a row are adjacent in the volume, and need no conversion.
  bool in_pairs() const { return std::is_same_v<T, W> && volume_.x == 1 && first_taps_[kQuad - 1]; }

  // Calls move(in_volume, in_taps) with the addresses of each such pair.
  template <class Move>
  void for_each_pair(Move&& move) {
    const int64_t pitch = volume_.channel;
    T *upper = first_taps_[0], *lower = first_taps_[2];
    W *taps = reinterpret_cast<W*>(taps_), *const end = taps + p_.taps() * kQuad;
    for (; taps < end; taps += kQuad, upper += pitch, lower += pitch) {
      move(upper, taps), move(lower, taps + 2);
    }
  }

  void read_volume() {
    if (in_pairs()) {
      return for_each_pair([](const T* pair, W* taps) { memcpy(taps, pair, 2 * sizeof(T)); });
    }
    if (!first_taps_[kQuad - 1]) std::fill_n(taps_, p_.taps(), PerPixel<W>{});
    for_each_in_volume([](const T& in_volume, W& tap) { tap = widen(in_volume); });
  }

  template <class Body>
  void for_each_tap(Body&& body) const {
    for (int i = 0; i < p_.across(); ++i) {
      for (int j = 0; j < p_.across(); ++j) {
        const PerPixel<W>*upper = windows_ + i * p_.side() + j, *lower = upper + p_.side();
        body(p_.tap(0, i, j), position_.interpolate({upper[0], upper[1], lower[0], lower[1]}));
      }
    }
  }

  // Fills the windows with their weights in backward.
  void find_weights() {
    read_volume();
    const int across = p_.across(), side = p_.side();
    std::fill_n(windows_, side, PerPixel<W>{});
    PerPixel<W> shares[4];
    position_.share(PerPixel<W>{} + 1, shares);
    for (int i = 0; i < across; ++i) {
      PerPixel<W>*upper = windows_ + i * side, *lower = upper + side, before{};
      for (int j = 0; j < side; ++j) {
        const PerPixel<W> tap = j < across ? taps_[p_.tap(0, i, j)] : PerPixel<W>{};
        upper[j] += shares[0] * tap + shares[1] * before;
        lower[j] = shares[2] * tap + shares[3] * before;
        before = tap;
      }
    }
  }

  // Takes from `left` the first pixel and those whose windows overlap its own by half each way.
  Box take_cluster(unsigned& left, unsigned& members) const {
    const int seed = __builtin_ctz(left), reach = p_.side() / 2;
    int top = y_[seed], last_y = top, first_x = x_[seed], last_x = first_x;
    members = 0;
    for (int lane = seed; lane < kQuad; ++lane) {
      if (!(left >> lane & 1) || std::abs(y_[lane] - y_[seed]) > reach ||
          std::abs(x_[lane] - x_[seed]) > reach) {
        continue;
      }
      members |= 1u << lane;
      top = std::min(top, y_[lane]), last_y = std::max(last_y, y_[lane]);
      first_x = std::min(first_x, x_[lane]), last_x = std::max(last_x, x_[lane]);
    }
    left &= ~members;
    return Box::around(top, first_x, last_y, last_x, p_.side(), p_.level[level_]);
  }

  // Calls body(offsets, count, for_each_cover) for blocks of up to kRun cells of each cluster's
  // box. for_each_cover(move) calls move(in_window, in_run, pixels) for each of them and the
  // pixels whose windows have it.
  template <class Number, class Body>
  void for_each_run(const WideCells<Number>& cells, Body&& body) {
    const Level& level = p_.level[level_];
    for (unsigned left = touching_, members; left;) {
      const Box box = take_cluster(left, members);
      const int columns = std::min(box.width(), kRun), rows = kRun / columns;
      for (int top = box.top; top < box.bottom; top += rows) {
        for (int x = box.left; x < box.right; x += columns) {
          const Box run{top, std::min(top + rows, box.bottom), x, std::min(x + columns, box.right)};
          int64_t offsets[kRun];
          int count = 0;
          for (int row = run.top; row < run.bottom; ++row) {
            const int start = level.first_cell - cells.first + row * level.width;
            for (int column = run.left; column < run.right; ++column) {
              offsets[count++] = (start + column) * cells.pitch;
            }
          }
          body(offsets, count, [&](auto&& move) { cover(run, members, move); });
        }
      }
    }
  }

  // Pixels whose windows are the same cells, as most are in coarse levels, are taken together.
  template <class Move>
  void cover(const Box& run, unsigned members, Move&& move) {
    const int side = p_.side();
    while (members) {
      const int seed = __builtin_ctz(members), y = y_[seed], x = x_[seed];
      Mask same{};
      for (int lane = 0; lane < kQuad; ++lane) {
        const bool taken = (members >> lane & 1) & (y_[lane] == y) & (x_[lane] == x);
        same[lane] = -taken, members ^= taken << lane;
      }
      const int left = std::max(x, run.left), count = std::min(x + side, run.right) - left;
      for (int row = std::max(y, run.top); row < std::min(y + side, run.bottom); ++row) {
        PerPixel<W>* window = windows_ + (row - y) * side + left - x;
        PerPixel<W>* cell = run_ + (row - run.top) * run.width() + left - run.left;
        for (int i = 0; i < count; ++i) move(window[i], cell[i], same);
      }
    }
  }

  // The same with the cells' weights in run_.
  template <class Number, class Body>
  void for_each_weighted_run(const WideCells<Number>& cells, Body&& body) {
    if (touching_) find_weights();
    for_each_run(cells, [&](const int64_t* offsets, int count, auto&& for_each_cover) {
      std::fill_n(run_, count, PerPixel<W>{});
      for_each_cover([](auto in_window, auto& in_run, Mask has) { add(in_run, in_window, has); });
      body(offsets, count);
    });
  }

  // Calls body(pixel's channels, cell's channels, weight) for each cell of each pixel's window.
  template <class Number, class Body>
  void for_each_weight(const WideCells<Number>& cells, Body&& body) {
    if (touching_) find_weights();
    const Level& level = p_.level[level_];
    for (int lane = 0; lane < kQuad; ++lane) {
      if (!(touching_ >> lane & 1)) continue;
      const int y = y_[lane], x = x_[lane];
      const Box box = Box::around(y, x, y, x, p_.side(), level);
      for (int row = box.top; row < box.bottom; ++row) {
        for (int column = box.left; column < box.right; ++column) {
          const int cell = level.first_cell - cells.first + row * level.width + column;
          body(products_.pixels[lane], cells.data + cell * cells.pitch,
               windows_[(row - y) * p_.side() + column - x][lane]);
        }
      }
    }
  }

  const Problem& p_;
  const Map& volume_;
  const Multiplier products_;
  const int level_;
  PerPixel<W>*const run_, *const windows_, *const taps_;
  T* first_taps_[kQuad] =
      {};  // each pixel's first tap in this level; null if the pixel is not there
  unsigned touching_ = 0;
  int y_[kQuad], x_[kQuad];
  Position<PerPixel<W>> position_{};  // only the fractions
};

}  // namespace matchops::lookup
