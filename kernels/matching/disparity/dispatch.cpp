// Chooses among the CUDA strategies.
#include <algorithm>

#include "common/device.h"
#include "common/integer.h"
#include "matching/disparity/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::disparity {
namespace {

template <class Params>
void choose(const Context& context, const Params& p, const Volume& volume,
            std::initializer_list<Map> maps) {
  const auto all_maps = [&](auto holds) {
    return std::all_of(maps.begin(), maps.end(),
                       [&](const Map& map) { return !map.data || holds(map); });
  };
  const auto evenly_spaced = [&](const Map& map) {
    return p.height == 1 || map.y == p.width * map.x;
  };
  const int64_t pixels = int64_t{p.height} * p.width;
  const auto in_runs_of = [&](int count) {
    const auto holds = [&](Map map) { return map.y = 0, map.pixel_vectors(count); };
    return pixels % count == 0 && volume.disparity % count == 0 && holds(volume.groups) &&
           all_maps(holds);
  };
  // No strategy has more blocks or warps than this.
  const double tasks = double(p.batch * p.groups) * ceil_div(pixels, 128) *
                       std::max(2 * ceil_div(p.group_channels, 12), ceil_div(p.disparities, 64));
  const bool narrow = p.left.dtype != DType::float64;

  if (!narrow || pixels >= 1 << 29 || tasks >= limits().indices || p.left.channels_last() ||
      !evenly_spaced(volume.groups) || !all_maps(evenly_spaced)) {
    const bool vectors = all_maps([](const Map& map) { return map.channel_vectors(kRun); });
    general(context, p, narrow && p.group_channels % kRun == 0 && vectors);
  } else if (size_of(p.left.dtype) == 2 && p.group_channels <= kBandChannels && p.width % 8 == 0 &&
             in_runs_of(8) && cuda::device_info(context.device).arch >= 80) {
    banded(context, p);
  } else {
    planar(context, p, in_runs_of(kRun));
  }
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) {
  choose(context, p, p.out, {p.left, p.right});
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  choose(context, p, p.grad_out, {p.left, p.right, p.grad_left, p.grad_right});
}

}  // namespace matchops::disparity
#endif
