#include <algorithm>
#include <cstring>
#include <map>

#include "matching/correlation/choose_tiling.h"

namespace matchops::correlation {
namespace {

Lattice lattice(const Axis& axis, bool forward, int tile) {
  const int64_t begin = forward ? axis.start : 0, count = forward ? axis.span() : axis.size;
  Lattice l;
  l.size = int(axis.size);
  l.step = int(axis.step);
  l.start = int(axis.start);
  l.cells = int(axis.cells);

  l.stride = Divisor(axis.stride);
  l.begin = int(begin);
  l.end = int(begin + count);
  l.tile_step = tile * l.step;
  l.phases = Divisor(std::min(axis.step, count));
  l.tiles = Divisor(ceil_div(count, l.tile_step));
  return l;
}

Geometry geometry(const Request& r, Shape shape) {
  return {int(r.y.patch), int(r.x.patch), int(r.slack), shape, r.layout, r.element, r.gathers == 0};
}

int preset_for(const Request& r, Shape shape) {
  if (r.slack || r.volume_element != r.element || r.y.stride * r.x.stride > 1) return -1;

  for (int i = 0; i < kPresetCount; ++i) {
    const auto& [name, patch, layout, its_shape] = kPresets[i];
    if (patch == r.y.patch && patch == r.x.patch && layout == r.layout && its_shape == shape)
      return i;
  }
  return -1;
}

// Whether planar rows can be copied in runs.
bool has_long_rows(const Request& r) {
  return r.layout == Layout::planar && r.x.step == 1 && r.x.size % kRun == 0;
}

// Fills in all of a tiling except the layout of its shared memory.
Tiling divide(const Request& r, Shape shape, int splits) {
  const int chunks = int(ceil_div(r.channels * r.element, kChunkBytes));
  Tiling t{};
  static_cast<Geometry&>(t) = geometry(r, shape);
  t.y = lattice(r.y, r.gathers == 0, t.tile.height);
  t.x = lattice(r.x, r.gathers == 0, t.tile.width);
  t.preset = preset_for(r, shape);
  t.staggered = r.layout == Layout::channels_last || has_long_rows(r);
  t.channels = int(r.channels);
  t.chunks = ceil_div(chunks, splits);
  t.splits = Divisor(ceil_div(chunks, t.chunks));
  t.blocks = r.batch * t.y.phases.value * t.y.tiles.value * t.x.phases.value * t.x.tiles.value *
             t.splits.value * std::max(1, r.gathers);
  return t;
}

// The shared memory that a block can have without keeping others off its multiprocessor.
int fair_share(const Tiling& t, const cuda::DeviceInfo& device) {
  const int64_t blocks =
      std::min<int64_t>(kMaxWarps / t.warps, ceil_div(t.blocks, device.multiprocessors));
  return int((device.shared_memory + cuda::kReservedSharedMemory) / blocks -
             cuda::kReservedSharedMemory);
}

// Lays out shared memory for `ahead` chunks in flight.
void allot(Tiling& t, const Request& r, int ahead) {
  const bool forward = r.gathers == 0;
  const int volume = t.planes * t.volume_pitch * r.volume_element;
  t.ahead = std::min(ahead, t.chunks);
  t.stages = std::min(t.ahead + forward, t.chunks);
  const int streaming = t.stages * t.stage_bytes + (forward ? 0 : t.warps * sums_bytes(r.element));
  const int budget = std::max(streaming, fair_share(t, r.device) - t.table_bytes) - volume;
  t.early = forward ? 0 : std::clamp(budget / t.stage_bytes, 0, t.stages);
  t.shared_memory = t.table_bytes + std::max(streaming, t.early * t.stage_bytes + volume);
}

std::optional<Tiling> tiling_of(const Request& r, Shape shape, int splits) {
  Tiling t = divide(r, shape, splits);
  if (t.warps > kMaxWarps || t.blocks >= kMaxIndex) return {};
  // Planar copies pass through L1, which gets what shared memory leaves. A deeper pipeline that
  // takes more than half of that space costs them more than it gains, unless no other block is
  // resident to hide the latency.
  const bool alone = r.gathers == 0 && t.warps == kMaxWarps && t.staggered;
  const int budget = fair_share(t, r.device) / (r.layout == Layout::planar && !alone ? 2 : 1);
  for (int ahead = kMaxAhead; ahead > 1; --ahead) {
    allot(t, r, ahead);
    if (t.shared_memory <= budget) return t;
  }
  allot(t, r, 1);
  if (t.shared_memory > r.device.shared_memory) return {};
  return t;
}

// Nanoseconds on an H100, roughly: fitted to some 2,500 timed tilings of 112 problems without
// presets, which take about a fifth off.
double cost(const Tiling& t, const Request& r) {
  const bool forward = r.gathers == 0;
  const double strip = r.element == 2 ? 33 : forward ? 48 : 58;  // to multiply one, for a chunk
  const int quads = t.halo.quads + (forward ? t.tile.quads : 0);
  const int rows = t.halo.height + (forward ? t.tile.height : 0);
  // Each row of each channel of a planar map is a request of its own.
  const double copies = quads + (r.layout == Layout::planar ? rows * 8.0 / r.element : 0);
  // Time that the blocks of a multiprocessor spend one after another, and latency that they
  // overlap.
  const double busy = t.chunks * (6 * copies + t.warps * t.part_strips * strip) +
                      t.warps * t.part_strips * (forward ? 5 : 27);
  const double waiting =
      1830 + 73 * t.warps + t.chunks * (3.7 * t.part_strips * strip + 51 * copies / t.warps);
  const int resident = std::clamp(r.device.blocks_with(t.shared_memory), 1, kMaxWarps / t.warps);
  const int64_t rounds = ceil_div(t.blocks, r.device.multiprocessors);
  return (rounds * busy + ceil_div(rounds, resident) * waiting) * (t.preset < 0 ? 1 : 0.8);
}

// Leaves out tiles whose cost the model underestimates: those of few warps, and very oblong ones.
bool promising(const Tiling& t, const Request& r) {
  const int columns = t.tile.columns.value, rows = t.tile.quads / columns;
  if (t.warps < 4) return false;
  if (t.flat) return rows == 1;
  return (rows > 1 || t.parts > 1) && (columns <= 4 || has_long_rows(r));
}

std::optional<Tiling> search(const Request& r) {
  std::optional<Tiling> best;
  const auto rank = [&](const Tiling& t) { return std::pair(!promising(t, r), cost(t, r)); };
  const auto strips = [&](bool flat) { return geometry(r, {flat, 1, 1, 1}).strips; };
  const bool flat = r.y.patch == 1 || strips(true) < strips(false);
  for (int part_strips = kWarpStrips; part_strips > 0; --part_strips) {
    for (const int rows : {1, 2}) {
      for (const int columns : {8, 4, 2, 1}) {
        for (int splits = 1; splits <= (r.gathers ? 8 : 1); splits *= 2) {
          const auto tiling = tiling_of(r, {flat, rows, columns, part_strips}, splits);
          if (tiling && (!best || rank(*tiling) < rank(*best))) best = tiling;
        }
      }
    }
  }
  return best;
}

struct ByBytes {
  static_assert(std::has_unique_object_representations_v<Request>);
  bool operator()(const Request& a, const Request& b) const {
    return memcmp(&a, &b, sizeof(Request)) < 0;
  }
};

}  // namespace

std::optional<Tiling> choose_tiling(const Request& request) {
  thread_local std::map<Request, std::optional<Tiling>, ByBytes> known;
  if (const auto found = known.find(request); found != known.end()) return found->second;
  if (known.size() >= 1024) known.clear();
  return known[request] = search(request);
}

}  // namespace matchops::correlation
