// The gradients of forward warping, which each source gathers from its corners.
//
// A thread takes a source and goes through the channels in fours. If those are vectors, up to eight
// lanes share a source, so that a warp reads whole cache lines.
#include "common/launch.cuh"
#include "common/tune.h"
#include "splat/channels.cuh"
#include "splat/source_gradient.h"

namespace matchops::splat {
namespace {

constexpr int kThreads = 256;

struct Args {
  Problem p;
  int shift;  // 2^shift lanes share a source or a cell
  int blocks;  // for each sample
  void* worths;
};

struct Item {
  int64_t sample;
  int index;  // of a source or a cell; the last one's again if not `valid`
  bool valid;
  int lane, lanes;
};

template <bool kVectors, class Body>
__device__ __forceinline__ void for_each_item(const Args& args, Body&& body) {
  const int shift = kVectors ? args.shift : 0;
  ptx::await_previous_kernel();
#pragma unroll 1
  for (int64_t block = blockIdx.x; block < args.p.batch * args.blocks; block += gridDim.x) {
    int64_t sample = block;
    const int index = int(peel(sample, args.blocks)) * (kThreads >> shift) + (threadIdx.x >> shift);
    body(Item{sample, min(index, args.p.cells - 1), index < args.p.cells,
              int(threadIdx.x) & ((1 << shift) - 1), 1 << shift});
  }
}

template <class W>
__device__ __forceinline__ W sum_over_lanes(W sum, int lanes) {
  for (int other = 1; other < lanes; other *= 2) sum += __shfl_xor_sync(~0u, sum, other);
  return sum;
}

template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads) worth_kernel(const __grid_constant__ Args args) {
  using W = Wide<T>;
  const Problem& p = args.p;
  for_each_item<kVectors>(args, [&](const Item& item) {
    W worth = 0;
#pragma unroll 2
    for (int c = 4 * item.lane; c < p.channels; c += 4 * item.lanes) {
      const auto of = [&](const Field& field) {
        return load_quad<kVectors>(field.at<T>(item.sample, c, item.index), field.channel, p.channels - c);
      };
      const Vector<W, 4> grad = of(p.grad), out = of(p.out);
#pragma unroll
      for (int i = 0; i < 4; ++i) worth += grad.value[i] * out.value[i];
    }
    worth = sum_over_lanes(worth, item.lanes);
    if (item.valid && item.lane == 0) static_cast<W*>(args.worths)[item.sample * p.cells + item.index] = worth;
  });
}

template <class T, int kDims, bool kVectors>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : kDims == 2 ? 4 : 3)
    backward_kernel(const __grid_constant__ Args args) {
  using W = Wide<T>;
  const Problem& p = args.p;
  for_each_item<kVectors>(args, [&](const Item& item) {
    SourceGradient<W, kDims> source(p, item.sample, item.index);
#pragma unroll 1
    for (int c = 4 * item.lane; c < p.channels; c += 4 * item.lanes) {
      const int left = p.channels - c;
      const T* grads = p.grad.at<T>(item.sample, c, 0);
      Vector<W, 4> value = load_quad<kVectors>(p.value.at<T>(item.sample, c, item.index), p.value.channel,
                                               p.wants_geometry() ? left : 0);
      Vector<W, 4> sum{};
#pragma unroll
      for (int corner = 0; corner < source.kCorners; ++corner) {
        const int cell = source.cells[corner];
        const Vector<W, 4> grad =
            load_quad<kVectors>(stepped(grads, cell, p.grad.cell), p.grad.channel, cell < 0 ? 0 : left);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sum.value[i] += source.parts[corner] * grad.value[i];
          source.dots[corner] += value.value[i] * grad.value[i];
        }
      }
      if (item.valid && p.grad_value.data) {
        store_quad<kVectors>(p.grad_value.at<T>(item.sample, c, item.index), p.grad_value.channel, left, sum);
      }
    }
    if (!p.wants_geometry()) return;
#pragma unroll
    for (W& dot : source.dots) dot = sum_over_lanes(dot, item.lanes);
    const W* worths = static_cast<const W*>(args.worths);
    if (item.valid && item.lane == 0) {
      source.finish(p, item.sample, item.index, worths ? worths + item.sample * p.cells : nullptr);
    }
  });
}

template <class T, bool kVectors>
void launch(const Context& context, const char* name, const Problem& p) {
  Args args{p, kVectors ? std::min(ceil_log2(ceil_div(p.channels, tune("PER", 16))), 3) : 0};
  args.blocks = ceil_div(p.cells, kThreads >> args.shift);
  const cuda::Grid grid = cuda::grid_for(p.batch * args.blocks * kThreads, kThreads);
  if (p.totals && p.wants_geometry()) {
    args.worths = context.scratch(p.batch * p.cells * sizeof(Wide<T>));
    cuda::launch(context, "splat.worths", worth_kernel<T, kVectors>, grid, args);
  }
  cuda::launch(context, name, p.dims == 2 ? backward_kernel<T, 2, kVectors> : backward_kernel<T, 3, kVectors>, grid, args);
}

}  // namespace

void cuda_backward(const Context& context, const Problem& p) {
  const auto suits = [](const Field& field) { return !field.data || field.quads; };
  dispatch(p.value.dtype, [&](auto type) {
    using T = decltype(type);
    if (suits(p.value) && suits(p.grad) && suits(p.out) && suits(p.grad_value)) {
      return launch<T, true>(context, "splat.backward.vectors", p);
    }
    launch<T, false>(context, "splat.backward.scalars", p);
  });
}

}  // namespace matchops::splat
