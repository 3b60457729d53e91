// Copies the input to the layout of tiling.h, and fills in the table of slabs.
#include "common/arena.h"
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "sampling/deform_conv/strategies.h"

namespace matchops::deform_conv {
namespace {

struct ImageArgs {
  Problem p;
  Tiling t;
  Divisor pitch, blocks, parts;
  char* to;
  SlabPoint* slabs;
  int slab_count;
};

constexpr int kThreads = 256, kEach = 2;

__device__ __forceinline__ SlabPoint describe(const Problem& p, const Tiling& t, int index) {
  const Slab slab = t.slab(index / t.slots(), index % t.slots());
  int row = slab.tap;
  const int column = t.kernel_width.peel(row);
  return {t.offset_parts.divide(slab.part) * t.taps.value + slab.tap,
          slab.valid ? slab.part * t.cells : -1, p.y.anchor(0, row), p.x.anchor(0, column)};
}

template <class T>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ ImageArgs args) {
  constexpr int kSize = 16 / sizeof(T);
  const Problem& p = args.p;
  const Tiling& t = args.t;
  int image = blockIdx.x;
  const int64_t first = (int64_t{args.blocks.peel(image)} * kEach * kThreads + threadIdx.x) * kSize;
  int sample = image;
  const int channel = (args.parts.peel(sample) << t.part_shift) + (first & (t.part_channels() - 1));
  ptx::await_previous_kernel();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < args.slab_count;
       index += int64_t{gridDim.x} * kThreads) {
    args.slabs[index] = describe(p, t, int(index));
  }
  Vector<T, kSize> vectors[kEach] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    int y = int((first + i * kThreads * kSize) >> t.part_shift);
    const int x = args.pitch.peel(y);
    if (x == 0 || !inside(y - 1, p.y.size)) continue;
    const T* from = p.input.at<T>(sample, channel, y - 1, x - 1);
#pragma unroll
    for (int c = 0; c < kSize; ++c) vectors[i].value[c] = from[c * p.input.channel];
  }
  T* to = reinterpret_cast<T*>(args.to) + (int64_t{image} * t.cells << t.part_shift);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int64_t place = first + i * kThreads * kSize;
    if (place >> t.part_shift < t.cells) store_global(to + place, vectors[i]);
  }
}

}  // namespace

Images pack_input(const Context& context, const Problem& p, const Tiling& t) {
  const int64_t image_bytes = (int64_t{t.cells} << t.part_shift) * size_of(p.input.dtype);
  ImageArgs args{p, t, Divisor(t.pitch), Divisor(ceil_div(image_bytes, 16 * kEach * kThreads)),
                 Divisor(t.parts)};
  args.slab_count = p.weight_groups * t.group_chunks.value * t.slots();
  Arena::allocate(context, [&](Arena& arena) {
    arena.take(args.to, p.batch * t.parts * image_bytes);
    arena.take(args.slabs, args.slab_count);
  });
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    // Only the size of an element matters.
    using Bits = std::conditional_t<sizeof(type) == 2, uint16_t, uint32_t>;
    cuda::launch(context, "deform_conv.pack_input", kernel<Bits>,
                 {p.batch * t.parts * args.blocks.value, kThreads, 0, true}, args);
  });
  return {args.to, args.slabs};
}

}  // namespace matchops::deform_conv
