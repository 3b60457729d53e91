// A task is one row of one group. It copies that row of the maps to the Wide type, where all its
// disparities find it in the cache, and works along x with vectors.
#include "common/cpu.h"
#include "common/integer.h"
#include "matching/disparity/params.h"

namespace matchops::disparity {
namespace {

// The pixels that the forward pass sums in registers, in vectors, and the most that they can be.
constexpr int kVectors = 4, kSlack = kVectors * cpu::kMaxVectorBytes / sizeof(float);

struct Task {
  int64_t sample;
  int group, y;

  static int64_t count(const Problem& p) { return p.batch * p.groups * p.height; }

  // Tasks that follow each other touch the same cache lines.
  static Task of(int64_t index, const Problem& p) {
    const int first = int(peel(index, p.left.channels_last() ? p.groups : p.height));
    const int second = int(peel(index, p.left.channels_last() ? p.height : p.groups));
    return p.left.channels_last() ? Task{index, first, second} : Task{index, second, first};
  }

  template <class T>
  T* row(const Problem& p, const Map& map, int channel) const {
    return map.at<T>(sample, group * p.group_channels + channel, y, 0);
  }
};

// The compiler makes a version of these two loops for a step of 1.

template <class T>
void read(Wide<T>* to, const T* from, int64_t step, int count) {
  for (int x = 0; x < count; ++x) to[x] = widen(from[x * step]);
}

template <class T>
void write(T* to, int64_t step, const Wide<T>* from, Wide<T> scale, int count) {
  for (int x = 0; x < count; ++x) to[x * step] = narrow<T>(scale * from[x]);
}

template <class T>
void read_group(Wide<T>* to, int64_t pitch, const Problem& p, const Map& map, const Task& task) {
  for (int c = 0; c < p.group_channels; ++c, to += pitch) {
    read(to, task.row<T>(p, map, c), map.x, p.width);
    std::fill(to + p.width, to + pitch, 0);
  }
}

template <class T>
void forward(const Context& context, const ForwardParams& p) {
  using W = Wide<T>;
  const int64_t pitch = int64_t{p.width} + kSlack, group = p.group_channels * pitch;
  const cpu::PerWorker<W> scratch(context, Task::count(p), 2 * group + pitch);
  cpu::parallel_for(context, Task::count(p), [&](auto bytes, int64_t index, int worker) {
    using Simd = cpu::Simd<W, bytes>;
    const Task task = Task::of(index, p);
    W *left = scratch[worker], *right = left + group, *row = right + group;
    read_group<T>(left, pitch, p, p.left, task);
    read_group<T>(right, pitch, p, p.right, task);
    T* out = p.out.row<T>(task.sample, task.group, task.y);
    for (int d = 0; d < p.disparities; ++d, out += p.out.disparity) {
      for (int x = d; x < p.width; x += kVectors * Simd::kLanes) {
        typename Simd::Vector sums[kVectors] = {};
        for (int64_t at = x; at < group; at += pitch) {
          MATCHOPS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[v] += Simd::load(left + at + v * Simd::kLanes) *
                       Simd::load(right + at - d + v * Simd::kLanes);
          }
        }
        MATCHOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Simd::store(row + x + v * Simd::kLanes, W(p.scale) * sums[v]);
        }
      }
      if (d > 0 && d <= p.width) row[d - 1] = 0;
      write(out, p.out.groups.x, row, W(1), p.width);
    }
  });
}

template <class W>
void add_products(W* __restrict sums, const W* a, const W* b, int count) {
  for (int x = 0; x < count; ++x) sums[x] += a[x] * b[x];
}

template <class T>
void backward(const Context& context, const BackwardParams& p) {
  using W = Wide<T>;
  const int64_t pitch = p.width, group = p.group_channels * pitch;
  const cpu::PerWorker<W> scratch(context, Task::count(p), 4 * group + pitch);
  cpu::parallel_for(context, Task::count(p), [&](auto, int64_t index, int worker) {
    const Task task = Task::of(index, p);
    W *left = scratch[worker], *right = left + group, *sums = right + group,
      *row = sums + 2 * group;
    read_group<T>(left, pitch, p, p.left, task);
    read_group<T>(right, pitch, p, p.right, task);
    std::fill_n(sums, 2 * group, 0);
    const T* grad = p.grad_out.row<T>(task.sample, task.group, task.y);
    for (int d = 0; d < std::min(p.disparities, p.width); ++d, grad += p.grad_out.disparity) {
      const int count = p.width - d;
      read(row, grad + d * p.grad_out.groups.x, p.grad_out.groups.x, count);
      for (int64_t at = 0; at < group; at += pitch) {
        if (p.grad_left.data) add_products(sums + at + d, row, right + at, count);
        if (p.grad_right.data) add_products(sums + group + at, row, left + at + d, count);
      }
    }
    for (const Map* map : {&p.grad_left, &p.grad_right}) {
      for (int c = 0; c < p.group_channels; ++c, sums += pitch) {
        if (map->data) write(task.row<T>(p, *map, c), map->x, sums, W(p.scale), p.width);
      }
    }
  });
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  dispatch(p.left.dtype, [&](auto type) { forward<decltype(type)>(context, p); });
  record("disparity.cpu_forward");
}

void run_on_cpu(const Context& context, const BackwardParams& p) {
  dispatch(p.left.dtype, [&](auto type) { backward<decltype(type)>(context, p); });
  record("disparity.cpu_backward");
}

}  // namespace matchops::disparity
