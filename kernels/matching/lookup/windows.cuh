// The windows of a strip's pixels in one level: a float for each of their cells in shared memory,
// and the boxes of cells that a tile has to be multiplied with.
//
//   +--------------+                  A level of `second`. Windows that lie close together form
//   | +------+     |                  a cluster, and the tile is multiplied with every cell of
//   | |  a +-|----+|    +------+      the box around it. Window c is far from a and b, and so
//   | +----|-+ b  ||    |  c   |      is a cluster of its own.
//   |      +------+|    +------+
//   +--------------+
#pragma once

#include "common/reduce.cuh"
#include "matching/lookup/strip.cuh"

namespace matchops::lookup {

struct alignas(16) Slot {
  char* taps;  // the pixel's first in the volume, or null if it is not there
  float fraction_y, fraction_x;
};

// How a block's windows lie in shared memory.
struct WindowLayout {
  Strips strips;
  Divisor across, taps;
  int pitch;                 // floats from a slot's window to the next: odd, for the banks
  int step_slow, step_fast;  // floats in a window for a step of each index of the taps
  float scale;

  WindowLayout(const Problem& p, int shift)
      : strips(p.batch, p.height, p.width, shift),
        across(p.across()),
        taps(p.taps()),
        pitch(p.side() * p.side() + 1),
        step_slow(p.x_major ? 1 : p.side()),
        step_fast(p.x_major ? p.side() : 1),
        scale(float(p.scale)) {}

  // The longest strips, of up to 2^most tiles, of which `resident` fit a multiprocessor.
  static int shift_that_fits(const Context& context, const Problem& p, int most, int resident) {
    const int budget = cuda::device_info(context.device).shared_memory / resident;
    while (most > 0 && tile_bytes(p) << most > budget) --most;
    return most;
  }

  static int tile_bytes(const Problem& p) {
    return kTilePixels * (sizeof(Slot) + (p.side() * p.side() + 1) * sizeof(float));
  }

  // The first of the four cells of a tap, in its window.
  __device__ __forceinline__ int first_cell(int tap) const {
    const int fast = across.peel(tap);
    return tap * step_slow + fast * step_fast;
  }
};

// Some pixels of a tile whose windows lie close together, and the box around those.
class Cluster {
 public:
  __device__ __forceinline__ Cluster(const Box& box, const Level& level, int top, int left,
                                     int window, int side)
      : count(box.count()),
        width_(box.width()),
        first_(level.first_cell + box.top * level.width + box.left),
        gap_(level.width - width_),
        side_(side) {
    inverse_ = __float2int_ru(__fdividef(1 << 20, width_)) + 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int owner = threadIdx.x % 32 / 4 + 8 * half;
      down_[half] = box.top - __shfl_sync(~0u, top, owner);
      right_[half] = box.left - __shfl_sync(~0u, left, owner);
      origin_[half] = __shfl_sync(~0u, window, owner) + down_[half] * side + right_[half];
    }
  }

  int count;  // of the box's cells, which are numbered along its rows

  // The index in `second` of one of the box's cells. An index past the end gives the last.
  __device__ __forceinline__ int cell(int index) const {
    index = min(index, count - 1);
    return first_ + index + row_of(index) * gap_;
  }

  // Calls body(half, covered, place) for pixel lane / 4 + 8 * half: whether a cell is in its
  // window, and if so where its float is.
  template <class Body>
  __device__ __forceinline__ void find(int index, Body&& body) const {
    const int row = row_of(index), column = index - row * width_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      body(
          half,
          (index < count) & inside(row + down_[half], side_) & inside(column + right_[half], side_),
          origin_[half] + row * side_ + column);
    }
  }

 private:
  // The row of a cell. This is exact in boxes of up to 70 x 70, which is what limits the radius.
  __device__ __forceinline__ int row_of(int index) const {
    return unsigned(index * inverse_) >> 20;
  }

  int width_, inverse_, first_, gap_, side_;
  int down_[2], right_[2], origin_[2];
};

constexpr int kMaxTiledRadius = 13;

// One warp's view. Lane l looks after pixel l % 16 of its tile. It is made from a kernel's
// arguments, which are a WindowLayout with the params as `p`.
class Windows {
 public:
  template <class Args>
  __device__ __forceinline__ Windows(const Args& args, int strip, int tile)
      : slot(args.strips.slot(tile, threadIdx.x % kTilePixels)),
        pixel(args.strips.pixel(strip, slot)),
        slots(reinterpret_cast<Slot*>(ptx::shared_memory())),
        floats(reinterpret_cast<float*>(slots + args.strips.slots())),
        p_(args.p),
        volume_(args.p.volume()),
        layout_(args) {}

  const int slot;
  const Pixel pixel;
  Slot* const slots;
  float* const floats;
  Position<float> at;
  bool touches;

  __device__ __forceinline__ void move_to(int level) {
    level_ = level;
    at = p_.window<float>(pixel.sample, level, pixel.y, pixel.x);
    touches = pixel.valid && p_.touches(at, level);
  }

  // Fills in the tile's slots.
  template <class T>
  __device__ __forceinline__ void publish() const {
    T* taps = volume_.at<T>(pixel.sample, level_ * p_.taps(), pixel.y, pixel.x);
    if (threadIdx.x % 32 < kTilePixels) {
      slots[slot] = {pixel.valid ? reinterpret_cast<char*>(taps) : nullptr, at.y.fraction,
                     at.x.fraction};
    }
  }

  // Splits `item`, below slots * taps, so that neighbours are side by side in the volume.
  __device__ __forceinline__ void split(int item, int& its_slot, int& tap) const {
    if (volume_.channel == 1) {
      tap = layout_.taps.peel(item), its_slot = item;
    } else {
      its_slot = item & (layout_.strips.slots() - 1),
      tap = item / kTilePixels >> layout_.strips.shift;
    }
  }

  // A smooth field gives one cluster, a motion edge two, and a random one as many as it has pixels.
  template <class Body>
  __device__ __forceinline__ void for_each_cluster(Body&& body) const {
    const Problem& p = p_;
    constexpr int kAway = 1 << 28;
    const int y = at.y.cell, x = at.x.cell;
#pragma unroll 1
    for (unsigned left = __ballot_sync(~0u, touches); left;) {
      const int seed = __ffs(left) - 1;
      const bool member = (left >> threadIdx.x % 32 & 1) &
                          (abs(y - __shfl_sync(~0u, y, seed)) <= p.reach()) &
                          (abs(x - __shfl_sync(~0u, x, seed)) <= p.reach());
      left &= ~__ballot_sync(~0u, member);
      const auto least = [&](int value) { return warp_min(member ? value : kAway); };
      const Box box =
          Box::around(least(y), least(x), -least(-y), -least(-x), p.side(), p.level[level_]);
      body(Cluster(box, p.level[level_], member ? y : box.top - p.side(), member ? x : box.left,
                   slot * layout_.pitch, p.side()));
    }
  }

 private:
  const Problem& p_;
  const Map& volume_;
  const WindowLayout& layout_;
  int level_;
};

}  // namespace matchops::lookup
