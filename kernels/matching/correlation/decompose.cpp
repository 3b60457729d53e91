// Reduces any correlation to the single-tap problems that the kernels take.
//
// A kernel of several taps is a box sum over the single-tap volume of every pixel, and its
// gradient is the single-tap gradient of the transposed box sum. That volume is held in Wide
// scratch memory, for as many samples at a time as one Wide copy of the results has room for.
#include <algorithm>
#include <numeric>

#include "matching/correlation/params.h"

namespace matchops::correlation {
namespace {

Backend backend_for([[maybe_unused]] const Context& context) {
#ifdef MATCHOPS_WITH_CUDA
  if (context.on_cuda()) return cuda_backend();
#endif
  return cpu_backend();
}

bool single_tap(const Problem& p) { return p.y.taps == 1 && p.x.taps == 1; }

// Single-tap forward kernels visit every pixel from the first cell to the last, and a stride can
// put those far out in the padding.
bool strides_over_padding(const Axis& a) { return a.stride > 1 && a.span() > 4 * a.size + 64; }

// Where cells, displacements and taps all move in multiples of n, only every nth pixel is ever
// read: views the feature maps so. Returns whether any pixel was dropped.
template <class Params>
bool drop_unused_pixels(Params& p, Axis& axis, int64_t Map::* stride) {
  int64_t n = axis.stride;
  if (axis.patch > 1) n = std::gcd(n, axis.step);
  if (axis.taps > 1) n = std::gcd(n, axis.tap_step);
  if (axis.patch == 1) axis.step = n;
  if (axis.taps == 1) axis.tap_step = n;
  const int64_t first = floor_mod(axis.start, n);
  if (n == 1 || first >= axis.size) return false;
  axis.size = ceil_div(axis.size - first, n);
  axis.start = (axis.start - first) / n;
  axis.stride /= n;
  axis.step /= n;
  axis.tap_step /= n;
  for (Map* map : p.feature_maps()) {
    *map = map->advanced(first * (map->*stride));
    map->*stride *= n;
  }
  return true;
}

template <class Params>
bool drop_unused_pixels(Params& p) {
  const bool rows = drop_unused_pixels(p, p.y, &Map::y);
  return drop_unused_pixels(p, p.x, &Map::x) || rows;
}

Axis every_pixel(const Axis& a) { return {a.size, a.patch, a.step, a.origin, a.size, 0, 1, 1, 1}; }

BoxAxis pixels_to_cells(const Axis& a) {
  return {a.size, a.cells, a.stride, a.start, a.taps, a.tap_step, 1};
}

BoxAxis cells_to_pixels(const Axis& a) {
  return {a.cells, a.size, 1, -a.start - (a.taps - 1) * a.tap_step, a.taps, a.tap_step, a.stride};
}

// Calls body(single, volume) for each slice of the batch: its single-tap problem, whose volume is
// scratch, and its part of the real volume. `results` is the elements returned for a sample.
template <class Params, class Body>
void for_each_slice(const Context& context, Params p, int64_t results, Body&& body) {
  const int64_t elements = p.planes() * p.y.size * p.x.size;
  const int64_t fitting = std::clamp<int64_t>(p.batch * results / elements, 1, p.batch);
  const int64_t samples = ceil_div(p.batch, ceil_div(p.batch, fitting));
  const DType dtype = wide(p.volume().dtype);
  const bool channels_last = backend_for(context).any_layout && p.volume().channels_last();
  const Map scratch = Map::dense(context.scratch(samples * elements * size_of(dtype)), dtype,
                                 p.planes(), p.y.size, p.x.size, channels_last);
  for (int64_t b = 0; b < p.batch; b += samples) {
    Params single = p;
    single.batch = std::min(samples, p.batch - b);
    single.y = every_pixel(p.y);
    single.x = every_pixel(p.x);
    single.volume() = scratch;
    for (Map* map : single.feature_maps()) {
      *map = map->advanced(b * map->batch);
    }
    body(single, p.volume().advanced(b * p.volume().batch));
  }
}

}  // namespace

void forward(const Context& context, ForwardParams p) {
  const Backend backend = backend_for(context);
  drop_unused_pixels(p);
  if (single_tap(p) && !strides_over_padding(p.y) && !strides_over_padding(p.x)) {
    return backend.forward(context, p);
  }
  const int64_t results = p.planes() * p.y.cells * p.x.cells;
  for_each_slice(context, p, results, [&](const ForwardParams& single, const Map& out) {
    backend.forward(context, single);
    backend.box(context, {single.batch, p.planes(), pixels_to_cells(p.y), pixels_to_cells(p.x),
                          single.out, out});
  });
}

void backward(const Context& context, BackwardParams p) {
  const Backend backend = backend_for(context);
  const int64_t features = p.channels * p.y.size * p.x.size;
  Gathers gathers(p);
  if (drop_unused_pixels(p)) {
    for (const Gather& gather : gathers) {
      backend.zero(context, gather.out.data, p.batch * features * size_of(gather.out.dtype));
    }
  }
  if (single_tap(p)) return backend.backward(context, p);
  const int64_t results = p.planes() * p.y.cells * p.x.cells + gathers.count * features;
  for_each_slice(context, p, results, [&](const BackwardParams& single, const Map& grad_out) {
    backend.box(context, {single.batch, p.planes(), cells_to_pixels(p.y), cells_to_pixels(p.x),
                          grad_out, single.grad_out});
    backend.backward(context, single);
  });
}

}  // namespace matchops::correlation
