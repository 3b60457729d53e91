// Puts the steps together, and bounds the memory of the columns' gradient.
#include "common/device.h"
#include "sampling/deform_conv/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::deform_conv {
namespace {

// The size of a slice: a quarter of all columns, or half or all of them while that is little
// memory. Each slice ends in a few short launches, so slices that fit L2 make a step a third
// slower.
Slice largest_slice(const BackwardParams& p, const Tiling& t) {
  if (!p.grad_input.data) return {0, t.parts, 0, p.batch};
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

void zero_point_gradients(const Context& context, const BackwardParams& p) {
  const int64_t bytes = p.batch * p.offset_groups * p.taps() * p.pixels() * sizeof(float);
  if (p.grad_offset.data) cuda::zero(context, p.grad_offset.data, 2 * bytes);
  if (p.grad_mask.data) cuda::zero(context, p.grad_mask.data, bytes);
}

// For each slice calls find_columns(slice, columns), and scatters what that has written there.
// Without a gradient for the input, `columns` is null.
template <class FindColumns>
void in_slices(const Context& context, const BackwardParams& p, const Tiling& t, const Slice& most,
               FindColumns&& find_columns) {
  if (!p.grad_input.data) return find_columns(most, nullptr);
  void* columns = context.scratch(most.parts * most.samples * p.taps() * p.pixels() *
                                  t.part_channels() * size_of(p.input.dtype));
  for (int part = 0; part < t.parts; part += most.parts) {
    for (int64_t sample = 0; sample < p.batch; sample += most.samples) {
      const Slice slice{part, std::min(most.parts, t.parts - part), sample,
                        std::min(most.samples, p.batch - sample)};
      find_columns(slice, columns);
      input_gradient(context, p, t, slice, columns);
    }
  }
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) {
  const Tiling t(p);
  forward(context, p, t, pack_input(context, p, t));
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  const Tiling t(p);
  const Images images = pack_input(context, p, t);
  if (!p.grad_input.data && !p.wants_point_gradients()) {
    return weight_gradient(context, p, t, images);
  }
  if (t.adds_in_any_order(p)) zero_point_gradients(context, p);
  const Slice most = largest_slice(p, t);
  if (p.grad_weight.data && CombinedGradient::suits(context, p, t)) {
    const CombinedGradient combined(context, p, t, most, images);
    in_slices(context, p, t, most,
              [&](const Slice& slice, void* columns) { combined.run(slice, columns); });
    return combined.finish();
  }
  if (p.grad_weight.data) weight_gradient(context, p, t, images);
  const void* weight = pack_transposed_weight(context, p, t, ceil_div(t.group_outputs, 64));
  in_slices(context, p, t, most, [&](const Slice& slice, void* columns) {
    column_gradient(context, p, t, slice, weight, images, columns);
  });
}

}  // namespace matchops::deform_conv
#endif
