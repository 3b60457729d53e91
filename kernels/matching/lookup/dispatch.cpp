// Chooses among the CUDA strategies, and gives them the layouts that they read.
#include <algorithm>

#include "matching/lookup/strategies.h"
#include "matching/shared/repack.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::lookup {
namespace {

// Calls `body` while the pixels of one of the problem's maps are evenly spaced runs of whole
// vectors. If they are not already, the map points at a copy that is held only meanwhile.
template <class Body>
void in_vectors(const Context& context, Problem& p, Map& map, int height, int width, Body body) {
  const int size = 16 / size_of(map.dtype);
  const bool suits = p.channels % size == 0 && map.channel_vectors(size) && map.x < 1 << 28 &&
                     (height == 1 || map.y == width * map.x);
  if (suits || map.dtype == DType::float64) return body();
  const Map original = map;
  cuda::repack_channels_last(context, {&map}, p.batch, p.channels, height, width);
  body();
  context.release(map.data);
  map = original;
}

template <class Body>
void with_first(const Context& context, Problem& p, Body body) {
  in_vectors(context, p, p.first, p.height, p.width, body);
}

template <class Body>
void with_second(const Context& context, Problem& p, Body body) {
  in_vectors(context, p, p.second, 1, p.cells, body);
}

template <class Body>
void with_both(const Context& context, Problem& p, Body body) {
  with_first(context, p, [&] { with_second(context, p, body); });
}

void forward(const Context& context, ForwardParams p) {
  if (suits_tiles(context, p)) return with_second(context, p, [&] { tiled_forward(context, p); });
  with_both(context, p, [&] { general_forward(context, p); });
}

void general_backward(const Context& context, BackwardParams p) {
  with_both(context, p, [&] {
    if (p.grad_coords.data) general_coords_gradient(context, p);
    if (p.grad_first.data) general_first_gradient(context, p);
    if (p.grad_second.data) general_second_gradient(context, p, sort_windows(context, p));
  });
}

// The gradient of `second` needs every window's weights. Taking fewer samples at a time would
// shrink those, but then the coarse levels leave the GPU idle: 13% less memory costs 50% more time.
void tiled_backward(const Context& context, BackwardParams p) {
  const int64_t count = p.batch * p.levels * p.pixels() * p.side() * p.side();
  float* weights = p.grad_second.data ? context.scratch<float>(count) : nullptr;
  const auto from_second = [&] {
    if (p.grad_coords.data) tiled_coords_gradient(context, p);
    if (p.grad_first.data || weights) tiled_first_gradient(context, p, weights);
  };
  p.grad_first.data || p.grad_coords.data ? with_second(context, p, from_second) : from_second();
  if (!weights) return;
  const WindowBins bins = sort_windows(context, p);
  with_first(context, p, [&] { tiled_second_gradient(context, p, bins, weights); });
  context.release(weights);
}

// Runs as many samples at a time as keep the kernels' counts within 32 bits.
template <class Params>
void in_slices(const Context& context, const Params& p, void (*run)(const Context&, Params)) {
  const int64_t largest = std::max<int64_t>(WindowBins(p).per_sample + 1, p.levels * p.pixels());
  const int64_t samples =
      std::max<int64_t>(1, limits().indices / (largest * ceil_div(p.channels, 64)));
  for (int64_t first = 0; first < p.batch; first += samples) {
    Params slice = p;
    slice.batch = std::min(samples, p.batch - first);
    for (Map* map : slice.maps()) *map = map->advanced(first * map->batch);
    run(context, slice);
  }
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) { in_slices(context, p, forward); }

void run_on_cuda(const Context& context, const BackwardParams& p) {
  in_slices(context, p, suits_tiles(context, p) ? tiled_backward : general_backward);
}

void run_on_cuda(const Context& context, const SumParams& p) {
  if (suits_pairs(context, p)) return paired_gradients(context, p);
  for (int k = 0; k < p.lookups.count; ++k) run_on_cuda(context, p.single(k));
}

}  // namespace matchops::lookup
#endif
