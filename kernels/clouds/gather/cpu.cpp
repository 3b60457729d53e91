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

// Calls body(stride), with a stride of 1 known to the compiler if it is that.
template <class Body>
void with_stride(int64_t stride, Body&& body) {
  stride == 1 ? body(std::integral_constant<int, 1>{}) : body(stride);
}

template <class T>
void forward(const Context& context, const ForwardParams& p, const int* points) {
  using W = Wide<T>;
  const int width = p.out.planar() ? 1 : p.channels, columns = p.channels / width;
  const int parts = ceil_div(p.rows, kRows);
  const cpu::PerWorker<W> scratch(context, p.batch * columns * parts, width);
  cpu::parallel_for(context, p.batch * columns * parts, [&](auto, int64_t sample, int worker) {
    const int begin = int(peel(sample, parts)) * kRows, end = std::min(begin + kRows, p.rows);
    const int channel = int(peel(sample, columns));
    const T* features = p.features.at<T>(sample, 0, channel);
    T* out = p.out.at<T>(sample, 0, channel);
    const int64_t first = sample * p.sources(), pitch = p.features.row, out_pitch = p.out.row;
    const auto gather = [&](auto count, auto stride) {
      for (int row = begin; row < end && !p.weight; ++row) {
        const int point = points[first + row];
        for (int c = 0; c < count; ++c) {
          out[row * out_pitch + c] = point < 0 ? T{} : features[point * pitch + c * stride];
        }
      }
      W* __restrict sums = scratch[worker];
      for (int row = begin; row < end && p.weight; ++row) {
        std::fill_n(sums, int{count}, W(0));
        for (int64_t source = first + row * p.slots, last = source + p.slots; source < last;
             ++source) {
          if (points[source] < 0) continue;
          const W weight = p.weight_of<W>(source);
          const T* from = features + points[source] * pitch;
          for (int c = 0; c < count; ++c) sums[c] += weight * widen(from[c * stride]);
        }
        for (int c = 0; c < count; ++c) out[row * out_pitch + c] = narrow<T>(sums[c]);
      }
    };
    if (width == 1) return gather(std::integral_constant<int, 1>{}, 0);
    with_stride(p.features.channel, [&](auto stride) { gather(width, stride); });
  });
}

template <class T>
void features_gradient(const Context& context, const BackwardParams& p, const int* points) {
  const int width = p.grad.planar() ? 1 : std::min(kChannels, p.channels);
  const int columns = ceil_div(p.channels, width);
  const cpu::PerWorker<double> scratch(context, p.batch * columns, int64_t{p.points} * width);
  cpu::parallel_for(context, p.batch * columns, [&](auto, int64_t sample, int worker) {
    const int channel = int(peel(sample, columns)) * width;
    const auto add = [&](auto count, auto stride) {
      double* __restrict sums = scratch[worker];
      std::fill_n(sums, int64_t{p.points} * count, 0.0);
      const T* grad = p.grad.at<T>(sample, 0, channel);
      int64_t source = sample * p.sources();
      for (int row = 0; row < p.rows; ++row, grad += p.grad.row) {
        for (int slot = 0; slot < p.slots; ++slot, ++source) {
          if (points[source] < 0) continue;
          const double weight = p.weight_of<Wide<T>>(source);
          double* sum = sums + int64_t{points[source]} * count;
          for (int c = 0; c < count; ++c) sum[c] += weight * widen(grad[c * stride]);
        }
      }
      for (int point = 0; point < p.points; ++point) {
        for (int c = 0; c < count; ++c) {
          *p.grad_features.at<T>(sample, point, channel + c) = narrow<T>(*sums++);
        }
      }
    };
    if (width == 1) return add(std::integral_constant<int, 1>{}, 0);
    with_stride(p.grad.channel,
                [&](auto stride) { add(std::min(width, p.channels - channel), stride); });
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
