// Decides whether the banded kernels take a problem, and in which layout they read it.
#include <algorithm>
#include <cstdlib>
#include <vector>

#include "matching/correlation/choose_tiling.h"
#include "matching/shared/repack.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::correlation {
namespace {

constexpr int kMaxStride = 16;  // pixels a cell, all of which are computed
constexpr int kMaxPlanes = kMaxWarps * kWarpStrips * kStrip * kQuad;

// A feature map to read, and the shift of its first displacement in patch steps.
struct Input {
  Map map;
  int64_t origin_y, origin_x;
};

bool offsets_fit(const Map& map, int64_t height, int64_t width, int64_t channels) {
  return (height * map.y + width * map.x + channels * map.channel) * size_of(map.dtype) <
         2 * kMaxIndex;
}

// Whether the kernels' 32-bit arithmetic holds, and their work is not mostly waste.
template <class Params>
bool suits(Params p, const cuda::DeviceInfo& device) {
  if (device.arch < 80 || p.second.dtype == DType::float64) return false;
  if (p.planes() > kMaxPlanes || p.y.stride * p.x.stride > kMaxStride) return false;
  for (const Axis& a : {p.y, p.x}) {
    const int64_t reach = (a.patch + 2 * kMaxWarps * kQuad) * a.step;
    if (a.size + std::abs(a.start) + a.span() + reach >= kMaxIndex) return false;
  }
  // The channels of planar maps are stepped through in 64 bits.
  for (const Map* map : p.feature_maps()) {
    if (!offsets_fit(*map, p.y.size, p.x.size, map->channels_last() ? p.channels : 1)) return false;
  }
  const int64_t pixels = p.y.size * p.x.size;
  const Map& volume = p.volume();
  return offsets_fit(volume, p.y.cells, p.x.cells, volume.channels_last() ? p.planes() : 1) &&
         p.channels < kMaxIndex &&
         p.batch * ceil_div(pixels, 64) * ceil_div(p.channels, 32) < kMaxIndex;  // repack's blocks
}

bool has_pixel_runs(const Map& map, const Axis& x, int64_t begin) {
  return x.step == 1 && x.size % kRun == 0 && begin % kRun == 0 && map.pixel_vectors(kRun);
}

bool has_channel_runs(const Map& map, int64_t channels) {
  const int vector = 16 / size_of(map.dtype);
  return channels % vector == 0 && map.channel_vectors(vector);
}

// In a channels-last volume, all planes of kRun cells side by side are `planes` aligned runs.
bool has_cell_runs(const Problem& p, const Map& volume, int64_t begin) {
  const Axis& x = p.x;
  if (x.step != 1 || x.stride != 1 || x.cells % kRun || (begin - x.start) % kRun) return false;
  return volume.channels_last() ? volume.x == p.planes() && volume.rows_aligned(kRun)
                                : volume.pixel_vectors(kRun);
}

Layout layout_for(const Problem& p, const std::vector<Input>& inputs) {
  for (const Input& input : inputs) {
    if (input.map.channels_last()) return Layout::channels_last;
  }
  // A large patch stages each pixel many times, in short rows: it pays to repack them first.
  return p.y.patch > 9 && p.x.patch > 9 ? Layout::channels_last : Layout::planar;
}

std::optional<Plan> make_plan(const Context& context, const Problem& p, const Map& volume,
                              int gathers, std::vector<Input> inputs) {
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  const int element = size_of(p.second.dtype);
  const int64_t begin = gathers ? 0 : p.x.start;
  const Layout layout = layout_for(p, inputs);
  const auto has_runs = [&](const Input& input) {
    return layout == Layout::planar && has_pixel_runs(input.map, p.x, begin);
  };
  const auto slack_of = [&](const Input& input) {
    return has_runs(input) ? int(floor_mod(input.origin_x, kRun)) : 0;
  };

  int slack = 0;
  std::vector<Map*> unfit;
  for (Input& input : inputs) {
    slack = std::max(slack, slack_of(input));
    if (layout == Layout::channels_last && !has_channel_runs(input.map, p.channels)) {
      unfit.push_back(&input.map);
    }
  }
  const int64_t packed_bytes = p.y.size * p.x.size * round_up(p.channels * element, 16);
  if (!unfit.empty() && packed_bytes >= kMaxIndex) return {};
  const auto tiling = choose_tiling({p.batch, p.channels, p.y, p.x, element, size_of(volume.dtype),
                                     gathers, layout, slack, device});
  if (!tiling) return {};
  if (tiling->preset >= 0) record(kPresets[tiling->preset].name);
  cuda::repack_channels_last(context, unfit, p.batch, p.channels, p.y.size, p.x.size);

  Plan plan{*tiling, layout, {}, {volume, has_cell_runs(p, volume, begin)}, {}, float(p.scale)};
  Source* source = plan.source;
  for (const Input& input : inputs) {
    const Origin origin{int(input.origin_y), int(input.origin_x) - slack_of(input),
                        slack_of(input)};
    *source++ = {{input.map, has_runs(input)}, origin};
  }
  return plan;
}

}  // namespace

Operand::Operand(const Map& map, bool runs)
    : data(static_cast<char*>(map.data)),
      batch(map.batch * size_of(map.dtype)),
      channel(int(map.channel * size_of(map.dtype))),
      y(int(map.y * size_of(map.dtype))),
      x(int(map.x * size_of(map.dtype))),
      channels_last(map.channels_last()),
      runs(runs) {}

std::optional<Plan> plan_forward(const Context& context, const ForwardParams& p) {
  if (!suits(p, cuda::device_info(context.device))) return {};
  return make_plan(context, p, p.out, 0, {{p.second, p.y.origin, p.x.origin}, {p.first, 0, 0}});
}

std::optional<Plan> plan_backward(const Context& context, const BackwardParams& p) {
  if (!suits(p, cuda::device_info(context.device))) return {};
  Gathers gathers(p);
  std::vector<Input> inputs;
  for (const Gather& gather : gathers) {
    inputs.push_back({gather.source, gather.origin(p.y), gather.origin(p.x)});
  }
  std::optional<Plan> plan = make_plan(context, p, p.grad_out, gathers.count, std::move(inputs));
  for (int i = 0; plan && i < gathers.count; ++i) {
    const Map& out = gathers.job[i].out;
    plan->out[i] = {
        out, out.channels_last() ? has_channel_runs(out, p.channels) : has_pixel_runs(out, p.x, 0)};
  }
  return plan;
}

}  // namespace matchops::correlation
#endif
