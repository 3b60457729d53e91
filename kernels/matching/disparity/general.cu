// For channels-last maps, float64 and any strides. A thread keeps a small tile of results in
// registers, for four neighbouring pixels.
//
//   forward:   4 pixels x 8 disparities, summed over a group's channels
//   backward:  4 pixels x 4 channels of each gradient, summed over the disparities, 4 at a time
//
//   right  | . . . . | . . . . | . . . . |     Between them the 32 results read only 11 pixels of
//   left                       | a b c d |     `right`, which lie in three aligned runs.
//
// The threads of one row are neighbours, so the L1 cache serves what they share. Its bandwidth is
// what limits both directions.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "matching/disparity/strategies.h"

namespace matchops::disparity {
namespace {

constexpr int kThreads = 128, kDisparities = 2 * kRun;

// One row of some channels of a map, or of some disparities of a volume.
template <class T>
struct Rows {
  T* data;
  int64_t pitch, step;  // between rows, and between pixels
  int width;

  static __device__ __forceinline__ Rows of(const Map& map, int64_t sample, int c, int y,
                                            int width) {
    return {map.at<T>(sample, c, y, 0), map.channel, map.x, width};
  }

  // A run of pixels from x on in each of the first `count` rows. All else is zero. With kVectors
  // there are four rows, which lie side by side.
  template <bool kVectors, int kRows>
  __device__ __forceinline__ void read(Wide<T> (&to)[kRows][kRun], int x, int count = kRows) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const T* pixel = data + (x + i) * step;
      Packed<T, kRun> run{};
      if (kVectors && inside(x + i, width)) run = run.load(pixel);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const bool there = row < count && inside(x + i, width);
        to[row][i] = kVectors ? run[row] : there ? widen(pixel[row * pitch]) : 0;
      }
    }
  }

  template <bool kVectors, int kRows>
  __device__ __forceinline__ void write(const Wide<T> (&from)[kRows][kRun], int x,
                                        int count) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (x + i >= width) break;
      T* pixel = data + (x + i) * step;
      if constexpr (kVectors) {
        const Wide<T> run[kRun] = {from[0][i], from[1][i], from[2][i], from[3][i]};
        store_global(pixel, narrow<T>(run));
      } else {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          if (row < count) pixel[row * pitch] = narrow<T>(from[row][i]);
        }
      }
    }
  }

  __device__ __forceinline__ Rows from(int row) const {
    return {data + row * pitch, pitch, step, width};
  }
};

// A thread's share: a run of pixels, and one of the parts of a group's disparities or channels.
struct Item {
  int64_t sample;
  int group, y, x, part;

  // Neighbouring threads get what lies side by side in memory.
  static __device__ __forceinline__ Item of(int64_t index, const Problem& p, int parts) {
    const bool channels_last = p.left.channels_last();
    Item item;
    if (channels_last) item.group = int(peel(index, p.groups));
    item.x = kRun * int(peel(index, ceil_div(p.width, kRun)));
    item.part = int(peel(index, parts));
    item.y = int(peel(index, p.height));
    if (!channels_last) item.group = int(peel(index, p.groups));
    item.sample = index;
    return item;
  }

  static MATCHOPS_INLINE int64_t count(const Problem& p, int parts) {
    return p.batch * p.groups * p.height * ceil_div(p.width, kRun) * parts;
  }

  template <class T>
  __device__ __forceinline__ Rows<T> rows(const Problem& p, const Map& map, int channel) const {
    return Rows<T>::of(map, sample, group * p.group_channels + channel, y, p.width);
  }

  template <class T>
  __device__ __forceinline__ Rows<T> rows(const Problem& p, const Volume& volume) const {
    return {volume.row<T>(sample, group, y), volume.disparity, volume.groups.x, p.width};
  }
};

template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ ForwardParams p) {
  using W = Wide<T>;
  constexpr int kChannels = kVectors ? kRun : 1;
  const int parts = ceil_div(p.disparities, kDisparities);
  cuda::for_each_item(Item::count(p, parts), [&](int64_t index) {
    const Item item = Item::of(index, p, parts);
    const int first = item.part * kDisparities, shifted = item.x - first;
    Rows<T> left = item.rows<T>(p, p.left, 0), right = item.rows<T>(p, p.right, 0);
    W sums[kDisparities][kRun] = {};
#pragma unroll(kRun / kChannels)
    for (int c = 0; c < (shifted < 0 ? 0 : p.group_channels); c += kChannels) {
      W ours[kChannels][kRun], theirs[3][kChannels][kRun];
      left.template read<kVectors>(ours, item.x);
#pragma unroll
      for (int run = 0; run < 3; ++run) {
        right.template read<kVectors>(theirs[run], shifted - kDisparities + kRun * run);
      }
      left = left.from(kChannels), right = right.from(kChannels);
#pragma unroll
      for (int n = 0; n < kChannels * kDisparities * kRun; ++n) {
        const int k = n / (kDisparities * kRun), d = n / kRun % kDisparities, i = n % kRun;
        const int at = kDisparities + i - d;
        sums[d][i] += ours[k][i] * theirs[at / kRun][k][at % kRun];
      }
    }
#pragma unroll
    for (int n = 0; n < kDisparities * kRun; ++n) {
      W& sum = sums[n / kRun][n % kRun];
      sum = shifted + n % kRun >= n / kRun ? W(p.scale) * sum : 0;
    }
    item.rows<T>(p, p.out).from(first).template write<false>(sums, item.x, p.disparities - first);
  });
}

// grad_left[x] = sum_d grad[d, x] * right[x - d], and
// grad_right[x] = sum_d grad[d, x + d] * left[x + d].
template <bool kLeft, bool kVectors, class T>
__device__ __forceinline__ void gradient(const BackwardParams& p, const Item& item) {
  using W = Wide<T>;
  constexpr int kSign = kLeft ? -1 : 1;
  const int channel = item.part * kRun, channels = p.group_channels - channel;
  const Rows<T> other = item.rows<T>(p, kLeft ? p.right : p.left, channel);
  Rows<T> grad = item.rows<T>(p, p.grad_out);
  // `near` is the other map's run at the first of four disparities, and `far` the next one.
  W sums[kRun][kRun] = {}, near[kRun][kRun], far[kRun][kRun];
  other.template read<kVectors>(near, item.x, channels);
  const int end = min(p.disparities, kLeft ? item.x + kRun : p.width - item.x);
#pragma unroll 2
  for (int first = 0; first < end; first += kRun, grad = grad.from(kRun)) {
    const int x = item.x + kSign * first;
    W weights[2][kRun][kRun];
    other.template read<kVectors>(far, x + kSign * kRun, channels);
    grad.template read<false>(weights[0], kLeft ? item.x : x, end - first);
    if (!kLeft) grad.template read<false>(weights[1], x + kRun, end - first);
#pragma unroll
    for (int d = 0; d < kRun; ++d) {
      // A zero weight would still pass on a NaN of the other map.
      if (first + d >= end) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int at = i + kSign * d;
        // Where x < d the volume is a constant, whatever its gradient.
        const W weight = !kLeft             ? weights[at / kRun][d][at % kRun]
                         : at >= 0 || x > 0 ? weights[0][d][i]
                                            : 0;
#pragma unroll
        for (int k = 0; k < kRun; ++k) {
          sums[k][i] += weight * (inside(at, kRun) ? near : far)[k][at & (kRun - 1)];
        }
      }
    }
    memcpy(near, far, sizeof(near));
  }
#pragma unroll
  for (int n = 0; n < kRun * kRun; ++n) sums[n / kRun][n % kRun] *= W(p.scale);
  item.rows<T>(p, kLeft ? p.grad_left : p.grad_right, channel)
      .template write<kVectors>(sums, item.x, channels);
}

template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ BackwardParams p) {
  const int parts = ceil_div(p.group_channels, kRun);
  cuda::for_each_item(Item::count(p, parts), [&](int64_t index) {
    const Item item = Item::of(index, p, parts);
    if (p.grad_left.data) gradient<true, kVectors, T>(p, item);
    if (p.grad_right.data) gradient<false, kVectors, T>(p, item);
  });
}

// Calls `function` with a value of the element type, `vectors` as a constant, and the strategy's
// name.
template <class Function>
void dispatch_general(const Problem& p, bool vectors, Function&& function) {
  dispatch(p.left.dtype, [&](auto type) {
    if constexpr (sizeof(type) < 8) {
      if (vectors) return function(type, std::true_type{}, "disparity.channels_last");
    }
    function(type, std::false_type{}, "disparity.general");
  });
}

cuda::Grid grid_of(const Problem& p, int parts) {
  cuda::Grid grid = cuda::grid_for(Item::count(p, parts), kThreads);
  grid.needs_cache = true;
  return grid;
}

}  // namespace

void general(const Context& context, const ForwardParams& p, bool vectors) {
  dispatch_general(p, vectors, [&](auto type, auto chosen, const char* name) {
    cuda::launch(context, name, forward_kernel<decltype(type), decltype(chosen)::value>,
                 grid_of(p, ceil_div(p.disparities, kDisparities)), p);
  });
}

void general(const Context& context, const BackwardParams& p, bool vectors) {
  dispatch_general(p, vectors, [&](auto type, auto chosen, const char* name) {
    cuda::launch(context, name, backward_kernel<decltype(type), decltype(chosen)::value>,
                 grid_of(p, ceil_div(p.group_channels, kRun)), p);
  });
}

}  // namespace matchops::disparity
