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
  t.blocks = t.tiles = p.batch * p.groups * t.parts.value * ceil_div(p.y.cells, rows) *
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

// The warps get what shared memory the image leaves.
std::optional<Tiling> whole_image(const Problem& p, int point_floats, int cell_bytes,
                                  const cuda::DeviceInfo& device) {
  Tiling t{};
  t.cell_bytes = cell_bytes;
  t.runs.value = ceil_div(p.x.cells, kRun);
  t.y.cells = round_up(p.y.size, 2), t.x.cells = round_up(p.x.size, 2);
  if (int64_t{t.y.cells} * t.x.cells * cell_bytes > device.shared_memory) return {};
  t.window_bytes = t.y.cells * t.x.cells * cell_bytes;
  t.points = t.window_bytes + kZeroBytes;
  // Forward puts a pixel's output where its points were.
  t.pixel_floats = std::max(point_floats * p.points, cell_bytes / 4) | 1;
  const int room = (device.shared_memory - t.points) / (4 * t.pixel_floats);
  t.threads = std::min(room / 128 * 128, kMaxWholeThreads);  // equally many for each scheduler
  if (t.threads < 256) return {};
  t.shared_memory = t.points + t.threads * t.pixel_floats * 4;
  t.parts.value = ceil_div(p.channels * size_of(p.dtype), cell_bytes);
  // More tiles fill the last round of blocks better. But each copies its image, which takes about a
  // tenth as long as all of the image's output.
  double least = INFINITY;
  for (int pieces = 1; pieces <= 16; ++pieces) {
    const int rows = ceil_div(p.y.cells, pieces);
    const int64_t tiles = p.batch * p.groups * t.parts.value * ceil_div(p.y.cells, rows);
    const double time = ceil_div(tiles, device.multiprocessors) * (rows + 0.1 * p.y.cells);
    if (time < least) least = time, t.rows = rows, t.tiles = tiles;
  }
  if (t.tiles >> 30) return {};
  t.blocks = std::min<int64_t>(t.tiles, device.multiprocessors);
  // Narrow parts repeat the work on the points more often.
  t.scattered_from = cell_bytes == 32 && t.parts.value > 1 ? 11 : 7;
  return t;
}

// Whether to look for scattered points, which takes about 4 us even if there are none.
bool worth_a_look(const Problem& p, const cuda::DeviceInfo& device) {
  constexpr int kLeastCells = 32 * 32;  // in a smaller image most points are near anyway
  constexpr double kLeastBytes = 6e6;  // of corners for each multiprocessor, which take about 50 us
  const double bytes = 4.0 * p.batch * p.queries * p.points * p.pitch() * size_of(p.dtype);
  return p.cells >= kLeastCells && bytes >= kLeastBytes * device.multiprocessors;
}

// Groups that run together share the cache lines of the value and of the points. But far points are
// only fast while the images of all those groups stay in L2.
int groups_in_a_bunch(const Problem& p) {
  constexpr int kCacheLine = 128, kMostBytes = 8 << 20;
  const auto cell_bytes = [&](int groups) {
    return int64_t{groups} * p.channels * size_of(p.dtype);
  };
  int bunch = p.groups;
  while (bunch % 2 == 0 && cell_bytes(bunch / 2) >= kCacheLine &&
         cell_bytes(bunch) * p.cells > kMostBytes) {
    bunch /= 2;
  }
  return bunch;
}

void complete(Tiling& t, const Problem& p, int bunch) {
  t.tiles_x = Divisor(ceil_div(p.x.cells, t.runs.value * kRun));
  t.tiles_y = Divisor(ceil_div(p.y.cells, t.rows));
  t.runs = Divisor(t.runs.value);
  t.parts = Divisor(t.parts.value);
  t.bunch = Divisor(bunch);
  t.bunches = Divisor(p.groups / bunch);
  t.pairs_x = Divisor(t.x.cells / 2);
  for (int k = 0; k < p.points; ++k) {
    t.taps[k] = {float(p.exact_scale * p.tap(k).y), float(p.exact_scale * p.tap(k).x)};
  }
}

// How the forward and the backward kernels differ.
struct Direction {
  int point_floats;  // the shared memory that each point takes
  bool in_parts;     // whether several blocks may share a group's channels
  int bunch;
};

std::optional<Tilings> choose(const cuda::DeviceInfo& device, const Problem& p,
                              const Direction& direction) {
  const auto [point_floats, in_parts, bunch] = direction;
  // The kernels count cells in floats.
  const auto small = [&](const Axis& a) {
    return a.size + std::abs(a.origin) + std::max(1.0, std::abs(p.scale)) * a.reach < 1 << 20;
  };
  const int64_t bytes = int64_t{p.channels} * size_of(p.dtype);
  if (device.arch < 80 || p.dtype == DType::float64 || p.points > kMaxPoints || !small(p.y) ||
      !small(p.x)) {
    return {};
  }
  if (bytes > 128 && !in_parts) return {};
  const int cell_bytes = 1 << std::clamp(ceil_log2(bytes), 5, 7);
  const std::optional<Tiling> windows = search(p, point_floats, cell_bytes, device);
  if (!windows) return {};
  Tilings tilings{*windows};
  complete(tilings.windows, p, bunch);
  if (!worth_a_look(p, device)) return tilings;
  for (int part = std::min(cell_bytes, kThreadBytes); part >= 32 && !tilings.whole; part /= 2) {
    if (in_parts || part == cell_bytes) tilings.whole = whole_image(p, point_floats, part, device);
  }
  if (tilings.whole) complete(*tilings.whole, p, bunch);
  return tilings;
}

}  // namespace

std::optional<Tilings> choose_tilings(const cuda::DeviceInfo& device, const ForwardParams& p) {
  if (!p.in_vectors()) return {};
  return choose(device, p, {3, true, groups_in_a_bunch(p)});
}

std::optional<Tilings> choose_tilings(const cuda::DeviceInfo& device, const BackwardParams& p) {
  if (!p.in_vectors()) return {};
  // A softmax's weights are kept beside the gradients that replace the points. Those are sums over
  // all the group's channels, which one block must therefore have. Writing them is a tenth slower
  // unless all groups run together.
  return choose(device, p, {p.softmax && p.grad.weight ? 4 : 3, false, p.groups});
}

}  // namespace matchops::deform2d
