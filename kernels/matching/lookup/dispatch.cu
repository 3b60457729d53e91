// Chooses the strategies, and gives them the layouts that they read.
#include "matching/lookup/bins.cuh"
#include "matching/lookup/strategies.h"
#include "matching/shared/repack.h"

namespace matchops::lookup {
namespace {

// Whether the pixels of a map are evenly spaced runs of whole vectors.
bool in_vectors(const Map& map, const Problem& p, int height, int width) {
  const int size = 16 / size_of(map.dtype);
  return p.channels % size == 0 && map.channel_vectors(size) && map.x < 1 << 28 &&
         (height == 1 || map.y == width * map.x);
}

// Calls `body` with one of the problem's maps in vectors. A copy is held only meanwhile.
template <class Body>
void with_vectors(const Context& context, Problem& p, Map& map, int height, int width, Body body) {
  if (map.dtype == DType::float64 || in_vectors(map, p, height, width)) return body();
  const Map original = map;
  cuda::repack_channels_last(context, {&map}, p.batch, p.channels, height, width);
  body();
  context.release(map.data);
  map = original;
}

void run_samples(const Context& context, Problem p, bool tiled) {
  const auto with_first = [&](auto body) {
    with_vectors(context, p, p.first, p.height, p.width, body);
  };
  const auto with_second = [&](auto body) { with_vectors(context, p, p.second, 1, p.cells, body); };
  if (!tiled) {
    return with_first([&] {
      with_second([&] {
        if (!p.backward()) general_forward(context, p);
        if (p.grad_coords.data) general_coords_gradient(context, p);
        if (p.grad_first.data) general_first_gradient(context, p);
        if (p.grad_second.data) general_second_gradient(context, p, sort_windows(context, p));
      });
    });
  }
  if (!p.backward()) return with_second([&] { tiled_forward(context, p); });
  const int64_t bytes = p.batch * p.levels * p.pixels() * p.side() * p.side() * sizeof(float);
  float* weights = p.grad_second.data ? static_cast<float*>(context.scratch(bytes)) : nullptr;
  const auto from_second = [&] {
    if (p.grad_coords.data) tiled_coords_gradient(context, p);
    if (p.grad_first.data || weights) tiled_first_gradient(context, p, weights);
  };
  p.grad_first.data || p.grad_coords.data ? with_second(from_second) : from_second();
  if (weights) {
    const WindowBins bins = sort_windows(context, p);
    with_first([&] { tiled_second_gradient(context, p, bins, weights); });
    context.release(weights);
  }
}

}  // namespace

void run_on_cuda(const Context& context, const Problem& p) {
  const int64_t largest = std::max<int64_t>(WindowBins(p).per_sample + 1, p.levels * p.pixels());
  const int64_t samples =
      std::max<int64_t>(1, limits().indices / (largest * ceil_div(p.channels, 64)));
  const bool tiled = suits_tiles(context, p);
  for (int64_t first = 0; first < p.batch; first += samples) {
    run_samples(context, p.samples(first, std::min(samples, p.batch - first)), tiled);
  }
}

}  // namespace matchops::lookup
