// Chooses the layout and the tiling of the banded kernels.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "common/repack.h"
#include "correlation/tiling.h"

namespace matchops::correlation {
namespace {

constexpr int64_t kMaxIndex = int64_t{1} << 30;  // keeps sums of two indices within an int
constexpr int kMaxStride = 16;                   // pixels a cell, all of which are computed
constexpr int kMaxAhead = 6;

struct Tune {
  int rows = 0, columns = 0, parts = 0, ahead = 0, splits = 0, repack = -1;
};
Tune tune(int gathers) {
  Tune t;
  if (const char* s = getenv(gathers ? "TUNE_B" : "TUNE_F"))
    sscanf(s, "%d,%d,%d,%d,%d,%d", &t.rows, &t.columns, &t.parts, &t.ahead, &t.splits, &t.repack);
  return t;
}

// Everything that a tiling depends on.
struct Request {
  const Problem& problem;
  cuda::DeviceInfo device;
  int gathers;  // 0 for forward
  Layout layout;
  int slack;
};

struct Choice {
  bool flat;
  int rows, columns, parts, splits;
};

int64_t begin_of(const Axis& axis, bool forward) { return forward ? axis.start : 0; }

Lattice lattice(const Axis& axis, bool forward, int quad, int quads) {
  Lattice l;
  const int64_t count = forward ? axis.span() : axis.size;
  l.size = int(axis.size);
  l.step = int(axis.step);
  l.start = int(axis.start);
  l.cells = int(axis.cells);
  l.patch = Divisor(axis.patch);
  l.stride = Divisor(axis.stride);
  l.begin = int(begin_of(axis, forward));
  l.end = int(l.begin + count);
  l.quad = quad;
  l.tile = quad * quads;
  l.phases = Divisor(std::min(axis.step, count));
  l.tiles = Divisor(ceil_div(count, axis.step * l.tile));
  return l;
}

Region window_of(const Request& request, bool flat) {
  const int height = flat ? 1 : 4, width = kQuad / height;
  return {int(ceil_div(request.problem.y.patch + height - 1, height)),
          Divisor(ceil_div(request.problem.x.patch + request.slack + width - 1, width))};
}

// Lays out shared memory with `ahead` chunks in flight.
void allot(Tiling& t, const Request& request, int ahead) {
  const Problem& p = request.problem;
  const int element = size_of(p.second.dtype), pixels = t.tile.pixels();
  const bool forward = request.gathers == 0;
  const int staged = t.halo.pixels() + (forward ? pixels : 0);
  t.ahead = std::min(ahead, t.chunks);
  t.table_bytes = round_up((t.halo.pixels() + 2 * pixels) * 4, 128);
  t.stage_bytes = round_up(staged / kOctet * octet_bytes(request.layout, element), 128);
  t.volume_pitch = pixels + (forward ? 0 : t.y.tile * kRun) + kRun;
  const int volume = t.planes * t.volume_pitch * size_of(p.volume.dtype);
  if (forward) {
    t.stages = std::min(t.ahead + 1, t.chunks);
    t.early = 0;
    t.shared_memory = t.table_bytes + std::max(t.stages * t.stage_bytes, volume);
    return;
  }
  const int chunk = kChunkBytes / element;
  const int sums = t.parts * 4 *
                   std::max(chunk * sums_pitch(Layout::planar, pixels, chunk),
                            pixels * sums_pitch(Layout::channels_last, pixels, chunk));
  t.stages = t.ahead;
  const int streaming = t.stages * t.stage_bytes + sums;
  const int budget = request.device.shared_memory / (kMaxWarps * 32 / t.threads()) - 1024;
  const int room = std::max(streaming, budget - t.table_bytes) - volume;
  t.early = std::clamp(room / t.stage_bytes, 0, t.stages);
  t.shared_memory = t.table_bytes + std::max(streaming, t.early * t.stage_bytes + volume);
}

std::optional<Tiling> tiling_of(const Request& request, const Choice& choice) {
  const Problem& p = request.problem;
  const bool forward = request.gathers == 0;
  Tiling t;
  t.y = lattice(p.y, forward, choice.flat ? 1 : 4, choice.rows);
  t.x = lattice(p.x, forward, choice.flat ? 16 : 4, choice.columns);
  t.channels = int(p.channels);
  t.planes = int(p.planes());
  t.quad_shift = choice.flat ? 4 : 2;
  t.tile = {choice.rows, Divisor(choice.columns)};
  t.window = window_of(request, choice.flat);
  t.halo = {choice.rows + t.window.rows - 1, Divisor(choice.columns + t.window.columns.value - 1)};
  t.tile_quads = Divisor(t.tile.quads());
  t.parts = choice.parts;
  t.part_quads = ceil_div(t.window.quads(), t.parts);
  const int chunks = int(ceil_div(p.channels * size_of(p.second.dtype), kChunkBytes));
  t.chunks = ceil_div(chunks, choice.splits);
  t.splits = Divisor(ceil_div(chunks, t.chunks));
  t.blocks = p.batch * t.y.phases.value * t.y.tiles.value * t.x.phases.value * t.x.tiles.value *
             t.splits.value * std::max(1, request.gathers);
  if (t.blocks >= kMaxIndex || t.part_quads > kWarpQuads) return {};

  if (const int ahead = tune(request.gathers).ahead) {
    allot(t, request, ahead);
    if (t.shared_memory <= request.device.shared_memory) return t;
    return {};
  }
  // As deep a pipeline as leaves room for the blocks that a multiprocessor could hold.
  const int64_t wanted = std::min<int64_t>(kMaxWarps * 32 / t.threads(),
                                           ceil_div(t.blocks, request.device.multiprocessors));
  for (int ahead = std::min(kMaxAhead, t.chunks); ahead > 0; --ahead) {
    allot(t, request, ahead);
    if (ahead > 2 && (t.shared_memory + 1024) * wanted > request.device.shared_memory) continue;
    if (t.shared_memory <= request.device.shared_memory) return t;
  }
  return {};
}

// Clock cycles, roughly.
double cost(const Tiling& t, const Request& request) {
  const bool half = size_of(request.problem.second.dtype) == 2;
  const double load = (t.halo.pixels() + t.tile.pixels()) * 2.0;
  const double products = t.tile.quads() * t.window.quads() * (half ? 8 : 16);
  const double busy = t.chunks * (load + products) + t.tile.quads() * t.window.quads() * 30.0;
  const double waiting = 4000 + t.chunks * t.part_quads * (half ? 40 : 120);
  const int resident =
      std::max(1, std::min(kMaxWarps * 32 / t.threads(),
                           request.device.shared_memory / (t.shared_memory + 1024)));
  const double rounds = double(ceil_div(t.blocks, request.device.multiprocessors));
  return rounds * busy + std::ceil(rounds / resident) * waiting;
}

std::optional<Tiling> best_tiling(const Request& request) {
  if (const Tune u = tune(request.gathers); u.rows) {
    auto t =
        tiling_of(request, {request.problem.y.patch == 1, u.rows, u.columns, u.parts, u.splits});
    if (!t) throw std::runtime_error("does not fit");
    return t;
  }
  std::optional<Tiling> best;
  double least = INFINITY;
  for (const bool flat : {false, true}) {
    const int quads = window_of(request, flat).quads();
    if (flat && quads >= window_of(request, false).quads()) continue;
    for (const int part_quads : {kWarpQuads, kQuadGroup}) {
      const int parts = ceil_div(quads, part_quads);
      for (int rows = 1; rows <= 4; rows *= 2) {
        for (int columns = 1; rows * columns * parts <= kMaxWarps; columns *= 2) {
          for (int splits = 1; splits <= (request.gathers ? 8 : 1); splits *= 2) {
            const auto tiling = tiling_of(request, {flat, rows, columns, parts, splits});
            if (!tiling || cost(*tiling, request) >= least) continue;
            least = cost(*tiling, request);
            best = tiling;
          }
        }
      }
    }
  }
  return best;
}

// Whether the kernels' 32-bit arithmetic holds, and their work is not mostly waste.
bool suits(const Problem& p, const cuda::DeviceInfo& device) {
  if (device.arch < 80 || p.second.dtype == DType::float64) return false;
  for (const Axis& a : {p.y, p.x}) {
    if (a.patch > kMaxWarps * kWarpQuads * kQuad || a.stride > kMaxStride) return false;
    const int64_t reach = (a.patch + 2 * kMaxWarps * kQuad) * a.step;
    if (a.size + std::abs(a.start) + a.span() + reach >= kMaxIndex) return false;
  }
  for (const Map& map : {p.first, p.second, p.grad_first, p.grad_second}) {
    if (p.y.size * map.y + p.x.size * map.x >= kMaxIndex) return false;
  }
  const Map& volume = p.volume;
  return p.y.stride * p.x.stride <= kMaxStride && p.planes() <= kMaxWarps * kWarpQuads * kQuad &&
         p.y.cells * volume.y + p.x.cells * volume.x < kMaxIndex &&
         p.y.size * p.x.size * (p.channels + 8) < kMaxIndex &&
         p.batch * ceil_div(p.y.size * p.x.size, 64) * ceil_div(p.channels, 32) < kMaxIndex;
}

std::optional<Plan> plan(const Context& context, const Problem& p, int gathers,
                         const std::vector<Source>& sources) {
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  if (!suits(p, device)) return {};

  Plan plan;
  // A large dilated patch stages each pixel many times, which is dear an element at a time.
  bool repack = p.x.step > 1 && p.planes() > 81;
  if (tune(gathers).repack >= 0) repack = tune(gathers).repack;
  plan.layout = repack ? Layout::channels_last : Layout::planar;
  for (const Source& source : sources) {
    if (source.map.channels_last()) plan.layout = Layout::channels_last;
  }

  int slack = 0;
  std::vector<Map*> unfit;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Source& source = sources[i];
    const bool runs = plan.layout == Layout::planar &&
                      has_pixel_runs(source.map, p.x, begin_of(p.x, gathers == 0));
    const int own_slack = runs ? int(floor_mod(source.origin_x, kRun)) : 0;
    plan.input[i] = {source.map, runs};
    plan.origin[i] = {int(source.origin_y), int(source.origin_x) - own_slack, own_slack};
    slack = std::max(slack, own_slack);
    if (plan.layout == Layout::channels_last &&
        !source.map.channel_vectors(16 / size_of(source.map.dtype))) {
      unfit.push_back(&plan.input[i].map);
    }
  }

  const auto tiling = best_tiling({p, device, gathers, plan.layout, slack});
  if (!tiling) return {};
  plan.tiling = *tiling;
  cuda::repack_channels_last(context, unfit, p.batch, p.channels, p.y.size, p.x.size);
  return plan;
}

}  // namespace

bool has_pixel_runs(const Map& map, const Axis& x, int64_t begin) {
  return x.step == 1 && x.size % kRun == 0 && begin % kRun == 0 && map.pixel_vectors(kRun);
}

bool volume_has_runs(const Problem& p, const Lattice& x) {
  if (x.step != 1 || p.x.stride != 1 || x.cells % kRun || (x.begin - x.start) % kRun) return false;
  const Map& volume = p.volume;
  return volume.channels_last() ? volume.x == p.planes() && volume.rows_aligned(kRun)
                                : volume.pixel_vectors(kRun);
}

std::optional<Plan> plan_forward(const Context& context, const Problem& p) {
  return plan(context, p, 0, {{p.second, p.y.origin, p.x.origin}, {p.first, 0, 0}});
}

std::optional<Plan> plan_backward(const Context& context, const Problem& p) {
  std::vector<Source> sources;
  for (const Gather& gather : Gathers(p)) {
    sources.push_back({gather.source, gather.origin(p.y), gather.origin(p.x)});
  }
  return plan(context, p, int(sources.size()), sources);
}

}  // namespace matchops::correlation
