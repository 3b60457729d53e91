// The forward pass for rows whose entries lie side by side. The result lies along x, so a block
// turns 32 pixels of one channel from one direction to the other in shared memory, and both sides
// move whole sectors whatever the positions:
//
//   copy the spans to shared memory       ->   pool and interpolate
//   a warp for 8 pixels, lanes along D         a lane for each pixel, a warp for each level
//
// What limits it is the traffic of the spans.
#include "common/launch.cuh"
#include "matching/row_lookup/strategies.h"
#include "matching/row_lookup/window.cuh"

namespace matchops::row_lookup {
namespace {

constexpr int kWarps = 4, kPixels = 32;

// What the lanes along a span need to know of its pixel.
struct alignas(16) Span {
  const void* entries;
  int begin, count;  // of those that lie within the row
};

// An odd pitch spreads the lanes over the banks.
MATCHOPS_INLINE int pitch_of(const Problem& p) { return p.span() | 1; }

MATCHOPS_INLINE int64_t blocks_of(const Problem& p) {
  return ceil_div(p.pixels(), kPixels) * p.channels;
}

int64_t bytes_of(const Problem& p) {
  return kPixels * (sizeof(Span) + int64_t{pitch_of(p)} * size_of(wide(p.rows.map.dtype)));
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    forward_kernel(const __grid_constant__ ForwardParams p) {
  using W = Wide<T>;
  constexpr int kEach = kPixels / kWarps;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index(), pitch = pitch_of(p);
  Span* const spans = reinterpret_cast<Span*>(ptx::shared_memory());
  W* const staged = reinterpret_cast<W*>(spans + kPixels);
  int64_t strip = blockIdx.x;
  const int channel = int(peel(strip, p.channels));
  const bool present = strip * kPixels + lane < p.pixels();
  const Pixel at = p.pixel(present ? strip * kPixels + lane : 0);
  ptx::await_previous_kernel();

  const Place<W> place = p.place<W>(at);
  const int origin = p.span_begin(place.cell), begin = max(-origin, 0);
  if (lane / kEach == warp) {
    spans[lane] = {at.in<T>(p.rows.map, channel) + origin, begin,
                   present ? max(min(p.span(), p.entries - origin) - begin, 0) : 0};
  }
  __syncwarp();
#pragma unroll 1
  for (int offset = lane; offset < p.span(); offset += 32) {
    T values[kEach] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const Span span = spans[warp * kEach + i];
      const T* entries = static_cast<const T*>(span.entries);
      __builtin_assume(__isGlobal(entries));
      if (inside(offset - span.begin, span.count)) values[i] = entries[offset];
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) staged[(warp * kEach + i) * pitch + offset] = widen(values[i]);
  }
  __syncthreads();
#pragma unroll 1
  for (int level = warp; present && level < p.levels; level += kWarps) {
    write_window<T>(p, at, place, level, channel, staged + lane * pitch - origin, 1);
  }
}

}  // namespace

bool suits_staging(const ForwardParams& p) {
  return p.rows.step == 1 && bytes_of(p) <= cuda::kPlainSharedMemory &&
         blocks_of(p) < limits().indices;
}

void staged_forward(const Context& context, const ForwardParams& p) {
  dispatch(p.out.dtype, [&](auto type) {
    cuda::launch(context, "row_lookup.staged_forward", forward_kernel<decltype(type)>,
                 {blocks_of(p), 32 * kWarps, int(bytes_of(p))}, p);
  });
}

}  // namespace matchops::row_lookup
