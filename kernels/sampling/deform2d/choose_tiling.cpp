// The search for the windowed kernels' fastest tiling.
#include <algorithm>

#include "sampling/deform2d/tiling.h"

namespace matchops::deform2d {
namespace {

// The window for offsets of up to `margin` pixels. It ends at the image's border of zeros.
Window window(const Axis& axis, int tile, double scale, int margin) {
  const int before = int(std::ceil(std::abs(scale) * axis.reach)) + margin;
  const int64_t cells = int64_t{std::min(tile, axis.cells) - 1} * axis.stride + 2 * before + 1;
  return {before, int(round_up(std::min<int64_t>({cells, axis.size + 2, 1024}), 2))};
}

Tiling divide(const Problem& p, int point_floats, int cell_bytes, int rows, int runs, int margin) {
  Tiling t{};
  t.cell_bytes = cell_bytes;
  t.margin = margin;
  t.middle = rows / 2 * runs * kRun + std::min(runs * kRun, p.x.cells) / 2;
  t.rows = rows;
  t.runs.value = runs;
  t.y = window(p.y, rows, p.scale, margin);
  t.x = window(p.x, runs * kRun, p.scale, margin);
  const int lanes = ceil_div(cell_bytes, kThreadBytes);
  t.threads = round_up(rows * runs * kRun * lanes, 32);
  t.window_bytes = t.y.cells * t.x.cells * cell_bytes;
  // Forward puts its float sums where the window was.
  const int sums = t.threads / lanes * cell_bytes * (4 / size_of(p.dtype));
  t.points = std::max(t.window_bytes, sums);
  t.pixel_floats = point_floats * p.points | 1;  // an odd number spreads the pixels over the banks
  t.shared_memory = t.points + t.threads / lanes * t.pixel_floats * 4 + 8;
  t.parts.value = ceil_div(p.channels * size_of(p.dtype), cell_bytes);
  t.blocks = p.batch * p.groups * t.parts.value * ceil_div(p.y.cells, rows) *
             ceil_div(p.x.cells, runs * kRun);
  return t;
}

// An estimate of the time, in cycles of one multiprocessor.
double cost(const Tiling& t, const Problem& p, const cuda::DeviceInfo& device) {
  const int resident =
      std::min(device.blocks_with(t.shared_memory), kResident * kMaxThreads / t.threads);
  const double busy = t.threads * (4 + p.points * std::min(t.cell_bytes, kThreadBytes) / 28.0) +
                      t.window_bytes / 48.0;
  const double waiting = 4000 + 400 * p.points;
  const int64_t rounds = ceil_div(t.blocks, device.multiprocessors);
  return rounds * busy + ceil_div(rounds, resident) * waiting;
}

std::optional<Tiling> search(const Problem& p, int point_floats, int cell_bytes,
                             const cuda::DeviceInfo& device) {
  std::optional<Tiling> best;
  double least = 0;
  // The widest margin whose copying takes little time beside the products.
  const int margin = cell_bytes == 128 ? 3 : p.dtype == DType::float32 ? 5 : 4;
  for (int runs = 1; runs <= std::min(4, ceil_div(p.x.cells, kRun)); ++runs) {
    for (const int most : {4, 8, 12, 16, 24, 32}) {
      const int rows = ceil_div(p.y.cells, ceil_div(p.y.cells, most));
      const Tiling t = divide(p, point_floats, cell_bytes, rows, runs, margin);
      if (t.threads > kMaxThreads || t.shared_memory > device.shared_memory) break;
      // A window with more cells than half the corners that are read from it saves nothing.
      if (t.y.cells * t.x.cells > 2 * p.points * rows * runs * kRun || t.blocks >> 31) continue;
      if (const double its = cost(t, p, device); !best || its < least) best = t, least = its;
    }
  }
  return best;
}

// `point_floats` is the shared memory that each point takes.
std::optional<Tiling> choose(const cuda::DeviceInfo& device, const Problem& p, int point_floats) {
  // The kernels count cells in floats.
  const auto small = [&](const Axis& a) {
    return a.size + std::abs(a.origin) + std::max(1.0, std::abs(p.scale)) * a.reach < 1 << 20;
  };
  const int64_t bytes = int64_t{p.channels} * size_of(p.dtype);
  if (device.arch < 80 || p.dtype == DType::float64 || p.points > kMaxPoints || !small(p.y) ||
      !small(p.x)) {
    return {};
  }
  std::optional<Tiling> t =
      search(p, point_floats, 1 << std::clamp(ceil_log2(bytes), 5, 7), device);
  if (!t) return {};
  t->tiles_x = Divisor(ceil_div(p.x.cells, t->runs.value * kRun));
  t->tiles_y = Divisor(ceil_div(p.y.cells, t->rows));
  t->runs = Divisor(t->runs.value);
  t->parts = Divisor(t->parts.value);
  t->groups = Divisor(p.groups);
  t->pairs_x = Divisor(t->x.cells / 2);
  for (int k = 0; k < p.points; ++k) {
    t->taps[k] = {float(p.exact_scale * p.tap(k).y), float(p.exact_scale * p.tap(k).x)};
  }
  return t;
}

}  // namespace

std::optional<Tiling> choose_tiling(const cuda::DeviceInfo& device, const ForwardParams& p) {
  if (!p.in_vectors()) return {};
  return choose(device, p, 3);
}

std::optional<Tiling> choose_tiling(const cuda::DeviceInfo& device, const BackwardParams& p) {
  // A point's gradients are sums over all the group's channels, which one block must therefore
  // have.
  if (!p.in_vectors() || int64_t{p.channels} * size_of(p.dtype) > 128) return {};
  // A softmax's weights are kept beside the gradients that replace the points.
  return choose(device, p, p.softmax && p.grad.weight ? 4 : 3);
}

}  // namespace matchops::deform2d
