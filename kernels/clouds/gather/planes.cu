// gather_points for [B, C, M] features, whose random accesses go to shared memory.
//
//   shared memory   channel c      | point 0 | 1 | 2 | ... | M - 1 |     a few planes of one sample
//                   channel c + 1  | ...
//   threads         | 0 | 1 | 2 | ...     neighbouring rows, so that global memory is streamed
//
// Forward copies from the planes, and backward adds into them with atomics. Both are limited by the
// bandwidth of the [B, C, rows] tensor.
#include "clouds/gather/strategies.h"
#include "common/launch.cuh"
#include "common/vector.cuh"

namespace matchops::gather {
namespace {

constexpr int kMaxThreads = 1024, kEach = 4;

template <class Params>
struct PlaneArgs {
  Params p;
  PlaneTiling tiling;

  int64_t blocks() const { return p.batch * ceil_div(p.channels, tiling.channels) * tiling.parts; }
};

struct Slab {
  template <class Params>
  __device__ __forceinline__ explicit Slab(const PlaneArgs<Params>& args) : sample(blockIdx.x) {
    part = int(peel(sample, args.tiling.parts));
    first =
        int(peel(sample, ceil_div(args.p.channels, args.tiling.channels))) * args.tiling.channels;
    count = min(args.p.channels - first, args.tiling.channels);
  }

  int64_t sample;
  int part, first, count;  // the last two of its channels
};

// A thread has kWidth rows at a time. Two cells before each plane hold what kSpoiled and kUnused
// give, so the inner loop has no test.
template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxThreads)
    copy_kernel(const __grid_constant__ PlaneArgs<ForwardParams> args) {
  const ForwardParams& p = args.p;
  const Slab slab(args);
  T* planes = reinterpret_cast<T*>(ptx::shared_memory()) + 2;
  const int pitch = p.points + 2;
  ptx::await_previous_kernel();
  for (int c = 0; c < slab.count; ++c) {
#pragma unroll 4
    for (int i = threadIdx.x; i < p.points; i += blockDim.x) {
      planes[c * pitch + i] = *p.features.at<T>(slab.sample, i, slab.first + c);
    }
    if (threadIdx.x > 0) continue;
    planes[c * pitch + p.kUnused] = narrow<T>(0), planes[c * pitch + p.kSpoiled] = narrow<T>(NAN);
  }
  __syncthreads();

  const int step = args.tiling.parts * blockDim.x * kWidth;
  const auto read = [&](int row, int (&points)[kWidth]) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) points[i] = p.point_of(slab.sample * p.rows + row + i);
  };
  int row = (slab.part * blockDim.x + threadIdx.x) * kWidth, next[kWidth];
  if (row < p.rows) read(row, next);
  for (; row < p.rows; row += step) {
    int points[kWidth];
    memcpy(points, next, sizeof(points));
    if (row + step < p.rows) read(row + step, next);
#pragma unroll 2
    for (int c = 0; c < slab.count; ++c) {
      Vector<T, kWidth> values;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values.value[i] = planes[c * pitch + points[i]];
      store_global(p.out.at<T>(slab.sample, row, slab.first + c), values);
    }
  }
}

// A float atomic in shared memory is a loop that repeats for each lane with the same address, and
// padding makes long runs of those. So a warp first sums each run of equal indices.
template <class T, bool kWeighted>
__global__ void __launch_bounds__(kMaxThreads)
    add_kernel(const __grid_constant__ PlaneArgs<BackwardParams> args) {
  using W = Wide<T>;
  const BackwardParams& p = args.p;
  const Slab slab(args);
  W* planes = reinterpret_cast<W*>(ptx::shared_memory());
  const int lane = threadIdx.x % 32, sources = p.sources();
  for (int i = threadIdx.x; i < slab.count * p.points; i += blockDim.x) planes[i] = 0;
  __syncthreads();
  ptx::await_previous_kernel();

#pragma unroll 1
  for (int first = ptx::warp_index() * 32 * kEach; first < sources; first += blockDim.x * kEach) {
    const T* grads[kEach];
    int points[kEach], runs[kEach];  // how many lanes from this one on have its point
    W weights[kEach], next[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int source = min(first + 32 * i + lane, sources - 1);
      grads[i] = p.grad.at<T>(slab.sample, kWeighted ? source / p.slots : source, slab.first);
      next[i] = widen(*grads[i]);
      points[i] = p.point_of(slab.sample * sources + source);
      if (kWeighted) weights[i] = p.weight_of<W>(slab.sample * sources + source);
    }
    unsigned all_begin = ~0u;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + 32 * i + lane >= sources) points[i] = p.kUnused;
      const bool begins = __shfl_up_sync(~0u, points[i], 1) != points[i] || lane == 0;
      const unsigned beginnings = __ballot_sync(~0u, begins || points[i] < 0);
      runs[i] = __ffs((beginnings >> 1 | 1u << 31) >> lane);
      if (!begins) points[i] = p.kUnused;
      all_begin &= beginnings;
    }
#pragma unroll 1
    for (int c = 0; c < slab.count; ++c) {
      W terms[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        terms[i] = kWeighted ? next[i] * weights[i] : next[i];
        if (c + 1 < slab.count) next[i] = widen(*(grads[i] += p.grad.channel));
      }
      if (all_begin != ~0u) {
#pragma unroll
        for (int i = 0; i < 5 * kEach; ++i) {
          const W later = __shfl_down_sync(~0u, terms[i % kEach], 1 << i / kEach);
          if ((1 << i / kEach) < runs[i % kEach]) terms[i % kEach] += later;
        }
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (points[i] >= 0) atomicAdd(planes + c * p.points + points[i], terms[i]);
      }
    }
  }
  __syncthreads();
  for (int c = 0; c < slab.count; ++c) {
    for (int i = threadIdx.x; i < p.points; i += blockDim.x) {
      *p.grad_features.at<T>(slab.sample, i, slab.first + c) = narrow<T>(planes[c * p.points + i]);
    }
  }
}

}  // namespace

void copy_from_planes(const Context& context, const ForwardParams& p, const PlaneTiling& tiling) {
  const PlaneArgs<ForwardParams> args{p, tiling};
  dispatch(p.dtype, [&](auto type) {
    using T = decltype(type);
    cuda::launch(context, "gather.copy_from_planes",
                 p.rows % kEach ? copy_kernel<T, 1> : copy_kernel<T, kEach>,
                 {args.blocks(), tiling.threads, tiling.shared_memory}, args);
  });
}

void add_into_planes(const Context& context, const BackwardParams& p, const PlaneTiling& tiling) {
  const PlaneArgs<BackwardParams> args{p, tiling};
  dispatch(p.dtype, [&](auto type) {
    using T = decltype(type);
    cuda::launch(context, "gather.add_into_planes",
                 p.weight ? add_kernel<T, true> : add_kernel<T, false>,
                 {args.blocks(), tiling.threads, tiling.shared_memory}, args);
  });
}

}  // namespace matchops::gather
