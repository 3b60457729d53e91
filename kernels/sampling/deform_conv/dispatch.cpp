// Puts the steps together, and bounds the memory of the columns' gradient.
#include "sampling/deform_conv/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::deform_conv {
namespace {

// The size of a slice: a quarter of all columns, or half or all of them while that is little
// memory. Each slice ends in a few short launches, so slices that fit L2 make a step a third
// slower.
Slice largest_slice(const BackwardParams& p, const Tiling& t) {
  const int64_t image_bytes =
      int64_t{p.taps()} * p.pixels() * t.part_channels() * size_of(p.input.dtype);
  const auto within = [&](int64_t bytes) {
    return std::min<int64_t>(bytes, limits().indices) / image_bytes;
  };
  const int64_t all = p.batch * t.parts;
  const int64_t images =
      std::max({ceil_div(all, 4), std::min(ceil_div(all, 2), within(160 << 20)), within(48 << 20)});
  const auto equal = [](int64_t total, int64_t most) {
    return ceil_div(total, ceil_div(total, most));
  };
  if (images < p.batch) return {0, 1, 0, equal(p.batch, images)};
  return {0, int(equal(t.parts, images / p.batch)), 0, p.batch};
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) {
  const Tiling t(p);
  forward(context, p, t, pack_input(context, p, t));
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  const Tiling t(p);
  const Images images = pack_input(context, p, t);
  if (p.grad_weight.data) weight_gradient(context, p, t, images);
  if (!p.grad_input.data && !p.wants_point_gradients()) return;

  const void* weight = pack_transposed_weight(context, p, t);
  if (!p.grad_input.data) {
    return column_gradient(context, p, t, {0, t.parts, 0, p.batch}, weight, images, nullptr);
  }
  const Slice most = largest_slice(p, t);
  void* columns = context.scratch(most.parts * most.samples * p.taps() * p.pixels() *
                                  t.part_channels() * size_of(p.input.dtype));
  for (int part = 0; part < t.parts; part += most.parts) {
    for (int64_t sample = 0; sample < p.batch; sample += most.samples) {
      const Slice slice{part, std::min(most.parts, t.parts - part), sample,
                        std::min(most.samples, p.batch - sample)};
      column_gradient(context, p, t, slice, weight, images, columns);
      input_gradient(context, p, t, slice, columns);
    }
  }
}

}  // namespace matchops::deform_conv
#endif
