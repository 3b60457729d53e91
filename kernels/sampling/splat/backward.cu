// The gradients of forward warping, which each source gathers from its corners.
//
// A thread takes a source and goes through the channels in fours. If those are vectors, up to eight
// lanes share a source, so that a warp reads whole cache lines.
#include "common/launch.cuh"
#include "sampling/splat/channels.cuh"
#include "sampling/splat/source_gradient.h"
#include "sampling/splat/strategies.h"

namespace matchops::splat {
namespace {

constexpr int kThreads = 256;

struct SplatBackwardArgs {
  BackwardParams p;
  int shift;       // 2^shift lanes share a source or a cell
  Divisor blocks;  // for each sample
  void* grad_dot_out;
};

// A thread's source or cell.
struct Item {
  int sample, lane, lanes;
  int index;  // the last one's again if not `valid`
  bool valid;

  __device__ __forceinline__ Item(const SplatBackwardArgs& args, int shift)
      : sample(blockIdx.x), lane(threadIdx.x & ((1 << shift) - 1)), lanes(1 << shift) {
    index = args.blocks.peel(sample) * (kThreads >> shift) + (threadIdx.x >> shift);
    valid = index < args.p.cells;
    index = min(index, args.p.cells - 1);
  }
};

template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    grad_dot_out_kernel(const __grid_constant__ SplatBackwardArgs args) {
  using W = Wide<T>;
  const BackwardParams& p = args.p;
  const Item item(args, kVectors ? args.shift : 0);
  ptx::await_previous_kernel();
  const Field grads = p.grad_out.from(item.sample), outs = p.out.from(item.sample);
  const int last = p.channels - 1;
  W dot = 0;
#pragma unroll 2
  for (int c = 4 * item.lane; c <= last; c += 4 * item.lanes) {
    const auto grad = load_quad<kVectors, T>(grads, c, last, item.index);
    const auto out = load_quad<kVectors, W>(outs, c, last, item.index);
#pragma unroll
    for (int i = 0; i < 4; ++i) dot += kVectors || c + i <= last ? grad.value[i] * out.value[i] : 0;
  }
  for (int other = 1; other < item.lanes; other *= 2) dot += __shfl_xor_sync(~0u, dot, other);
  if (item.valid && item.lane == 0)
    static_cast<W*>(args.grad_dot_out)[int64_t{item.sample} * p.cells + item.index] = dot;
}

// load_quad for each corner, with one instruction for each address.
template <bool kVectors, class T, int kCorners>
__device__ __forceinline__ void load_corners(Vector<Wide<T>, 4> (&quads)[kCorners],
                                             const Field& field, int c, int last,
                                             const int (&cells)[kCorners]) {
  if constexpr (kVectors) {
#pragma unroll
    for (int k = 0; k < kCorners; ++k) quads[k] = load_quad<true, T>(field, c, last, cells[k]);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Field plane = field.from(0, min(c + i, last));
#pragma unroll
      for (int k = 0; k < kCorners; ++k) quads[k].value[i] = widen(*plane.at<T>(0, cells[k]));
    }
  }
}

template <class T, int kDims, bool kVectors>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1
                                            : kDims == 2   ? 4
                                                           : 3)
    backward_kernel(const __grid_constant__ SplatBackwardArgs args) {
  using W = Wide<T>;
  const BackwardParams& p = args.p;
  const Item item(args, kVectors ? args.shift : 0);
  ptx::await_previous_kernel();
  const W* grad_dot_out = item.lane == 0 ? static_cast<const W*>(args.grad_dot_out) : nullptr;
  SourceGradient<W, kDims> source(p, item.sample, item.index, grad_dot_out);
  const int last = p.channels - 1;
#pragma unroll 1
  for (int c = 4 * item.lane; c <= last; c += 4 * item.lanes) {
    Vector<W, 4> value{}, sum{}, grads[source.kCorners];
    if (p.wants_geometry())
      value = load_quad<kVectors, T>(p.value.from(item.sample), c, last, item.index);
    load_corners<kVectors, T>(grads, p.grad_out.from(item.sample), c, last, source.cells);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!kVectors && c + i > last) value.value[i] = 0;
#pragma unroll
      for (int corner = 0; corner < source.kCorners; ++corner) {
        sum.value[i] += source.parts[corner] * grads[corner].value[i];
        source.dots[corner] += value.value[i] * grads[corner].value[i];
      }
    }
    if (!source.lands) sum = {};
    if (item.valid && p.grad_value.data) {
      store_quad<kVectors, T>(p.grad_value.from(item.sample), c, last, item.index, sum);
    }
  }
  if (!p.wants_geometry()) return;
  for (int other = 1; other < item.lanes; other *= 2) {
#pragma unroll
    for (W& dot : source.dots) dot += __shfl_xor_sync(~0u, dot, other);
  }
  if (item.valid && item.lane == 0) source.finish(p, item.sample, item.index);
}

template <class T, bool kVectors>
void launch(const Context& context, const char* name, const BackwardParams& p) {
  SplatBackwardArgs args{p, kVectors ? std::min(ceil_log2(ceil_div(p.channels, 8)), 3) : 0};
  args.blocks = Divisor(ceil_div(p.cells, kThreads >> args.shift));
  const cuda::Grid grid{p.batch * args.blocks.value, kThreads, 0, true};
  if (p.totals && p.wants_geometry()) {
    args.grad_dot_out = context.scratch<Wide<T>>(p.batch * p.cells);
    cuda::launch(context, "splat.grad_dot_out", grad_dot_out_kernel<T, kVectors>, grid, args);
  }
  cuda::launch(context, name,
               p.dims == 2 ? backward_kernel<T, 2, kVectors> : backward_kernel<T, 3, kVectors>,
               grid, args);
}

}  // namespace

void vector_backward(const Context& context, const BackwardParams& p) {
  dispatch(p.value.dtype,
           [&](auto type) { launch<decltype(type), true>(context, "splat.backward.vectors", p); });
}

void scalar_backward(const Context& context, const BackwardParams& p) {
  dispatch(p.value.dtype,
           [&](auto type) { launch<decltype(type), false>(context, "splat.backward.scalars", p); });
}

}  // namespace matchops::splat
