// gather_points on the CPU. The inner loops follow the layout: over a row's channels, or over the
// rows of one plane. A task of the features' gradient owns some channels, and sums in double.
#include <stdexcept>
#include <string>

#include "clouds/gather/params.h"
#include "common/cpu.h"

namespace matchops::gather {
namespace {

constexpr int kRows = 4096, kChannels = 32;  // of a task

// The indices as int, after checking them.
const int* checked_points(const Context& context, const Problem& p) {
  const int64_t count = p.batch * p.sources();
  int* points = context.scratch<int>(count);
  std::atomic<bool> spoiled{false};
  cpu::parallel_for(context, ceil_div(count, kRows), [&](auto, int64_t task, int) {
    int least = 0;
    for (int64_t i = task * kRows; i < std::min(count, (task + 1) * kRows); ++i) {
      least = std::min(least, points[i] = p.point_of(i));
    }
    if (least == p.kSpoiled) spoiled = true;
  });
  if (!spoiled) return points;
  const int64_t named = p.named(std::find(points, points + count, p.kSpoiled) - points);
  throw std::out_of_range("gather_points: index must be from -1 to " +
                          std::to_string(p.points - 1) + ", got " + std::to_string(named));
}

// Calls body(count, stride), so that the compiler knows if either is 1.
template <class Body>
void with_constants(int count, int64_t stride, Body&& body) {
  constexpr std::integral_constant<int, 1> kOne;
  count == 1 ? body(kOne, kOne) : stride == 1 ? body(count, kOne) : body(count, stride);
}

// The functions below take `count` channels, which lie `stride` apart in what they read. Either may
// be an integral_constant.

template <class T, class Count, class Stride>
void copy_rows(const T* features, int64_t pitch, const int* points, int rows, T* __restrict out,
               Count count, Stride stride) {
  for (int64_t row = 0; row < rows; ++row) {
    const T* from = features + std::max(points[row], 0) * pitch;
    for (int c = 0; c < count; ++c) out[row * count + c] = points[row] < 0 ? T{} : from[c * stride];
  }
}

template <class T, class Count, class Stride>
void sum_rows(const Problem& p, const T* features, const int* points, int64_t source, int rows,
              T* __restrict out, Wide<T>* __restrict sums, Count count, Stride stride) {
  for (int64_t row = 0; row < rows; ++row) {
    std::fill_n(sums, int{count}, 0);
    for (int slot = 0; slot < p.slots; ++slot, ++source) {
      if (points[source] < 0) continue;
      const auto weight = p.weight_of<Wide<T>>(source);
      const T* from = features + points[source] * p.features.row;
      for (int c = 0; c < count; ++c) sums[c] += weight * widen(from[c * stride]);
    }
    for (int c = 0; c < count; ++c) out[row * count + c] = narrow<T>(sums[c]);
  }
}

// `sums` has a row before its first, which takes what has no point.
template <class T, class Count, class Stride>
void add_rows(const BackwardParams& p, const T* grad, const int* points, int64_t source,
              double* __restrict sums, Count count, Stride stride) {
  const auto add = [&](int64_t row, int64_t point, double weight) {
    const T* from = grad + row * p.grad.row;
    for (int c = 0; c < count; ++c) sums[point * count + c] += weight * widen(from[c * stride]);
  };
  if (!p.weight) {
    for (int row = 0; row < p.rows; ++row) add(row, points[source + row], 1);
    return;
  }
  for (int row = 0; row < p.rows; ++row) {
    for (int slot = 0; slot < p.slots; ++slot, ++source) {
      add(row, points[source], p.weight_of<Wide<T>>(source));
    }
  }
}

template <class T>
void forward(const Context& context, const ForwardParams& p, const int* points) {
  const int width = p.out.planar() ? 1 : p.channels, columns = p.channels / width;
  const int parts = ceil_div(p.rows, kRows);
  const cpu::PerWorker<Wide<T>> sums(context, p.batch * columns * parts, width);
  cpu::parallel_for(context, p.batch * columns * parts, [&](auto, int64_t sample, int worker) {
    const int begin = int(peel(sample, parts)) * kRows, rows = std::min(kRows, p.rows - begin);
    const int channel = int(peel(sample, columns));
    const T* features = p.features.at<T>(sample, 0, channel);
    T* out = p.out.at<T>(sample, begin, channel);
    const int64_t source = (sample * p.rows + begin) * p.slots;
    with_constants(width, p.features.channel, [&](auto count, auto stride) {
      if (p.weight)
        return sum_rows(p, features, points, source, rows, out, sums[worker], count, stride);
      if (p.points == 0) return void(std::fill_n(out, int64_t{rows} * count, T{}));
      copy_rows(features, p.features.row, points + source, rows, out, count, stride);
    });
  });
}

template <class T>
void features_gradient(const Context& context, const BackwardParams& p, const int* points) {
  const int width = p.grad.planar() ? 1 : std::min(kChannels, p.channels);
  const int columns = ceil_div(p.channels, width);
  const cpu::PerWorker<double> scratch(context, p.batch * columns, (p.points + int64_t{1}) * width);
  cpu::parallel_for(context, p.batch * columns, [&](auto, int64_t sample, int worker) {
    const int channel = int(peel(sample, columns)) * width;
    with_constants(std::min(width, p.channels - channel), p.grad.channel,
                   [&](auto count, auto stride) {
                     std::fill_n(scratch[worker], (p.points + int64_t{1}) * count, 0.0);
                     double* sums = scratch[worker] + count;
                     add_rows(p, p.grad.at<T>(sample, 0, channel), points, sample * p.sources(),
                              sums, count, stride);
                     for (int point = 0; point < p.points; ++point) {
                       for (int c = 0; c < count; ++c) {
                         *p.grad_features.at<T>(sample, point, channel + c) = narrow<T>(*sums++);
                       }
                     }
                   });
  });
}

template <class T>
void weight_gradient(const Context& context, const BackwardParams& p, const int* points) {
  const int parts = ceil_div(p.sources(), kRows);
  cpu::parallel_for(context, p.batch * parts, [&](auto, int64_t sample, int) {
    const int begin = int(peel(sample, parts)) * kRows;
    for (int i = begin; i < std::min(begin + kRows, p.sources()); ++i) {
      const int64_t source = sample * p.sources() + i;
      Wide<T> sum = 0;
      if (points[source] >= 0) {
        const T* grad = p.grad.at<T>(sample, i / p.slots, 0);
        const T* features = p.features.at<T>(sample, points[source], 0);
#pragma omp simd reduction(+ : sum)
        for (int c = 0; c < p.channels; ++c) {
          sum += widen(grad[c * p.grad.channel]) * widen(features[c * p.features.channel]);
        }
      }
      store_as(p.grad_weight, p.weight_dtype, source, sum);
    }
  });
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  const int* points = checked_points(context, p);
  dispatch(p.dtype, [&](auto type) { forward<decltype(type)>(context, p, points); });
  record("gather.cpu");
}

void run_on_cpu(const Context& context, const BackwardParams& p) {
  const int* points = checked_points(context, p);
  dispatch(p.dtype, [&](auto type) {
    if (p.grad_features.data) features_gradient<decltype(type)>(context, p, points);
    if (p.grad_weight) weight_gradient<decltype(type)>(context, p, points);
  });
  record("gather.cpu_backward");
}

}  // namespace matchops::gather
