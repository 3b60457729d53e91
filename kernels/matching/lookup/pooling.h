// A pyramid's levels from a map of any layout, and the map's gradient from theirs.
//
// 8 x 8 cells hold all that three coarser levels need of them, so one pass makes four levels.
#pragma once

#include "common/context.h"
#include "common/integer.h"
#include "matching/lookup/levels.h"

// A GPU keeps a block in registers. A CPU gains nothing, and its compiler would take minutes.
#ifdef __CUDACC__
#define MATCHOPS_EACH_CELL _Pragma("unroll")
#else
#define MATCHOPS_EACH_CELL _Pragma("GCC unroll 1")
#endif

namespace matchops::lookup {

constexpr int kHalvings = 3, kBlockSide = 1 << kHalvings;

struct Pooling : Levels {
  int64_t batch;
  int channels;
  bool backward;  // whether `map` is written from `row`, both being gradients
  Map map, row;
  int finest;  // the level that `map` is

  MATCHOPS_INLINE int blocks_down() const { return ceil_div(level[finest].height, kBlockSide); }
  MATCHOPS_INLINE int blocks_across() const { return ceil_div(level[finest].width, kBlockSide); }
  MATCHOPS_INLINE bool has(int l) const { return l < levels && level[l].height > 0; }
};

// Forward, each further pass starts from the coarsest level of the one before.
template <class Body>
void for_each_pass(Pooling p, Body&& body) {
  body(p);
  while (!p.backward && p.has(p.finest + kHalvings + 1)) {
    p.finest += kHalvings;
    p.map = p.level[p.finest].in(p.row);
    body(p);
  }
}

// One block's share of a pass, for up to kLanes channels from `channel` on.
template <class T, int kLanes>
class PooledBlock {
 public:
  MATCHOPS_LOCAL PooledBlock(const Pooling& p, int64_t sample, int channel, int down, int across)
      : p_(p), sample_(sample), channel_(channel), down_(down), across_(across) {}

  MATCHOPS_LOCAL void forward() {
    read<0>(p_.map, [&](int i, int j, int c, W value) { values_[i][j][c] = value; });
    if (p_.finest == 0) write<0>(level(0).in(p_.row));
    halve<1>();
  }

  // A cell's gradient is its own and a quarter of its parent's.
  MATCHOPS_LOCAL void backward() {
    for (int c = 0; c < kLanes; ++c) values_[0][0][c] = 0;
    for (int l = p_.levels - 1; l > kHalvings; --l) {
      const int y = down_ >> (l - kHalvings), x = across_ >> (l - kHalvings);
      if (y >= level(l).height || x >= level(l).width) continue;
      const T* cell = level(l).in(p_.row).template at<T>(sample_, channel_, y, x);
      for (int c = 0; c < lanes(); ++c) {
        values_[0][0][c] = widen(cell[c * p_.row.channel]) + values_[0][0][c] / 4;
      }
    }
    descend<kHalvings>();
    write<0>(p_.map);
  }

 private:
  using W = Wide<T>;

  static MATCHOPS_LOCAL int least(int a, int b) { return a < b ? a : b; }
  MATCHOPS_LOCAL int lanes() const {
    return kLanes > 1 ? least(kLanes, p_.channels - channel_) : 1;
  }
  MATCHOPS_LOCAL const Level& level(int up) const { return p_.level[p_.finest + up]; }

  // Calls take(i, j, c, value) from the block's last cell to its first, with zero outside the
  // level. Every load is of some cell, so that a GPU needs no branches and has them all under way
  // at once.
  template <int kUp, class Take>
  MATCHOPS_LOCAL void read(const Map& map, Take&& take) const {
    constexpr int kSide = kBlockSide >> kUp;
    const int last_y = level(kUp).height - 1, last_x = level(kUp).width - 1;
    MATCHOPS_EACH_CELL
    for (int i = kSide - 1; i >= 0; --i) {
      MATCHOPS_EACH_CELL
      for (int j = kSide - 1; j >= 0; --j) {
        const int y = down_ * kSide + i, x = across_ * kSide + j;
        const T* cell = map.at<T>(sample_, channel_, least(y, last_y), least(x, last_x));
        for (int c = 0; c < lanes(); ++c) {
          const W value = widen(cell[c * map.channel]);
          take(i, j, c, (y <= last_y) & (x <= last_x) ? value : 0);
        }
      }
    }
  }

  // The map is channels-last.
  template <int kUp>
  MATCHOPS_LOCAL void write(const Map& map) const {
    constexpr int kSide = kBlockSide >> kUp;
    MATCHOPS_EACH_CELL
    for (int i = 0; i < kSide; ++i) {
      MATCHOPS_EACH_CELL
      for (int j = 0; j < kSide; ++j) {
        const int y = down_ * kSide + i, x = across_ * kSide + j;
        if (y >= level(kUp).height || x >= level(kUp).width) continue;
        T* cell = map.at<T>(sample_, channel_, y, x);
        for (int c = 0; c < lanes(); ++c) cell[c] = narrow<T>(values_[i][j][c]);
      }
    }
  }

  template <int kUp>
  MATCHOPS_LOCAL void halve() {
    if (!p_.has(p_.finest + kUp)) return;
    MATCHOPS_EACH_CELL
    for (int i = 0; i < kBlockSide >> kUp; ++i) {
      MATCHOPS_EACH_CELL
      for (int j = 0; j < kBlockSide >> kUp; ++j) {
        const auto &upper = values_[2 * i], &lower = values_[2 * i + 1];
        for (int c = 0; c < lanes(); ++c) {
          values_[i][j][c] =
              (upper[2 * j][c] + upper[2 * j + 1][c] + lower[2 * j][c] + lower[2 * j + 1][c]) / 4;
        }
      }
    }
    write<kUp>(level(kUp).in(p_.row));
    if constexpr (kUp < kHalvings) halve<kUp + 1>();
  }

  template <int kUp>
  MATCHOPS_LOCAL void descend() {
    if (p_.has(kUp)) {
      const bool parent = p_.has(kUp + 1);
      read<kUp>(level(kUp).in(p_.row), [&](int i, int j, int c, W own) {
        values_[i][j][c] = own + (parent ? values_[i / 2][j / 2][c] / 4 : 0);
      });
    }
    if constexpr (kUp > 0) descend<kUp - 1>();
  }

  const Pooling& p_;
  int64_t sample_;
  int channel_, down_, across_;
  W values_[kBlockSide][kBlockSide][kLanes];
};

void run_on_cpu(const Context& context, const Pooling& pooling);
void run_on_cuda(const Context& context, const Pooling& pooling);

}  // namespace matchops::lookup
