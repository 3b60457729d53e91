// The output and the points' gradients, with each position computed once. See site.cuh.
//
// Why not a window in shared memory, as in deform2d: that would take one for each level, sized by
// shapes that the host may not know, and would be of no use to a decoder's scattered queries.
#include <cstdlib>

#include "attention/site.cuh"

namespace matchops::attention {
namespace {

template <class T, int kPoints>
__global__ void __launch_bounds__(kMostThreads) forward_kernel(const __grid_constant__ Args args) {
  using S = Site<T, kPoints>;
  const Problem& p = args.p;
  S::for_each(args, [&](const S& site) {
#pragma unroll 1
    for (int chunk = 0; chunk * kChunk < p.channels; ++chunk) {
      const T* value = site.value(chunk);
      float sums[S::kVector];
#pragma unroll
      for (float& sum : sums) sum = site.common.valid ? 0 : NAN;
#pragma unroll
      for (int round = 0; round < S::kRounds; ++round) {
        if (round * S::kLanes >= p.points) break;
        const Level level = site.level(round);
        const Position<float> at = site.position(round, level);
        Vector<float, 4> shares;
        at.share(site.weight[round], shares.value);
        __syncwarp();
        const unsigned has = site.publish_cells(at, level);
#pragma unroll
        for (int i = 0; i < 4; ++i) shares.value[i] = has >> i & 1 ? shares.value[i] : 0;
        site.records.numbers[site.place(site.lane)] = shares;
        __syncwarp();
#pragma unroll
        for (int owner = 0; owner < S::kLanes; ++owner) {
          const Vector<float, 4> its = site.records.numbers[site.place(owner)];
          site.corners(value, owner).add_to(sums, its.value);
        }
      }
      if (site.there && site.has_channels(chunk)) {
        store_global(p.out_at<T>(site.query, site.head) + site.channel(chunk), narrow<T>(sums));
      }
    }
  });
}

// Leaves in the records the corners' dot products with `grad`, over the site's lanes.
template <class S, class T, int kSize>
__device__ __forceinline__ void publish_dots(const S& site, int owner,
                                             const Corners<T, kSize>& corners,
                                             const Packed<T, kSize>& grad) {
  Vector<float, 4>& to = site.records.numbers[site.place(owner)];
  if constexpr (sizeof(T) == 2) {
    // The warp's eight sites are rows on the left and columns on the right, so each one's products
    // are on the diagonal.
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* upper = corners.of[i / 2 * 2].words.value + i % 2 * 2;
      const uint32_t* lower = corners.of[i / 2 * 2 + 1].words.value + i % 2 * 2;
      ptx::mma<T>(sums[i / 2], {upper[0], lower[0], upper[1], lower[1]},
                  grad.words.value[i % 2 * 2], grad.words.value[i % 2 * 2 + 1]);
    }
    const int row = threadIdx.x % 32 / 4;
    const auto pick = [&](int i) {
      return row % 2 ? sums[i / 2][i % 2 * 2 + 1] : sums[i / 2][i % 2 * 2];
    };
    if (site.lane == row / 2) to = {pick(0), pick(1), pick(2), pick(3)};
  } else {
    // Each exchange halves what a lane holds.
    float dots[4] = {};
    corners.add_dots(dots, grad);
    const auto exchange = [&](float a, float b, int other) {
      const bool second = site.lane & other;
      return (second ? b : a) + __shfl_xor_sync(~0u, second ? a : b, other);
    };
    const float dot = exchange(exchange(dots[0], dots[1], 1), exchange(dots[2], dots[3], 1), 2);
    const float all = dot + __shfl_xor_sync(~0u, dot, 4);
    if (site.lane < 4) to.value[site.lane] = all;
  }
}

template <class T, int kPoints>
__global__ void __launch_bounds__(kMostThreads) backward_kernel(const __grid_constant__ Args args) {
  using S = Site<T, kPoints>;
  const Problem& p = args.p;
  S::for_each(args, [&](const S& site) {
    float values[S::kRounds] = {}, mean = 0;
#pragma unroll
    for (int round = 0; round < S::kRounds; ++round) {
      if (round * S::kLanes >= p.points) break;
      const Level level = site.level(round);
      const Position<float> at = site.position(round, level);
      const unsigned has = site.publish_cells(at, level);
      float dots[4] = {};
#pragma unroll 1
      for (int chunk = 0; chunk * kChunk < p.channels; ++chunk) {
        const T* value = site.value(chunk);
        Packed<T, S::kVector> grad{};
        if (site.has_channels(chunk)) {
          grad = grad.load(p.out_at<T>(site.query, site.head) + site.channel(chunk));
        }
        __syncwarp();
#pragma unroll
        for (int owner = 0; owner < S::kLanes; ++owner) {
          publish_dots(site, owner, site.corners(value, owner), grad);
        }
        __syncwarp();
        const Vector<float, 4> found = site.records.numbers[site.place(site.lane)];
#pragma unroll
        for (int i = 0; i < 4; ++i) dots[i] += has >> i & 1 ? found.value[i] : 0;
      }
      const Slopes<float> slopes = at.interpolate(dots);
      const float weight = has ? site.weight[round] : 0;
      values[round] = slopes.value;
      mean += weight * slopes.value;
      if (!(p.grad.offset && site.there && site.point(round) < p.points)) continue;
      dispatch_same_or_wide<T>(p.in.offset_dtype, [&](auto type) {
        using P = decltype(type);
        const float both[2] = {level.width * weight * slopes.by_x,
                               level.height * weight * slopes.by_y};
        store_global(p.grad.offsets<P>(site.query, site.head) + 2 * site.point(round),
                     narrow<P>(both));
      });
    }
    if (!p.grad.weight) return;
    if (p.softmax) {
      mean = site.sum(mean);
#pragma unroll
      for (int round = 0; round < S::kRounds; ++round)
        values[round] = site.weight[round] * (values[round] - mean);
    }
    dispatch_same_or_wide<T>(p.in.weight_dtype, [&](auto type) {
      using P = decltype(type);
      P* to = p.grad.weights<P>(site.query, site.head) + site.lane;
#pragma unroll
      for (int round = 0; round < S::kRounds; ++round) {
        if (site.there && site.point(round) < p.points)
          to[round * S::kLanes] = narrow<P>(values[round]);
      }
    });
  });
}

int knob(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

template <class T, int kPoints>
void launch(const Context& context, const Problem& p) {
  using S = Site<T, kPoints>;
  Args args{p};
  args.head_shift = knob("HS", p.groups > 1 && p.channels * sizeof(T) < 128);
  const int threads = knob("TH", p.queries == p.cells ? 512 : 128);
  args.queries = (threads / S::kLanes >> args.head_shift) * knob("IT", 1);
  args.head_blocks = Divisor(ceil_div(p.groups, 1 << args.head_shift));
  args.query_blocks = Divisor(ceil_div(p.queries, args.queries));
  const cuda::Grid grid{p.batch * args.head_blocks.value * args.query_blocks.value, threads,
                        S::shared_memory(threads, args.queries), true};
  p.backward()
      ? cuda::launch(context, "attention.records_backward", backward_kernel<T, kPoints>, grid, args)
      : cuda::launch(context, "attention.records_forward", forward_kernel<T, kPoints>, grid, args);
}

}  // namespace

bool suits_records(const Context& context, const Problem& p) {
  // The half types' gradients use the tensor cores.
  const bool tensor_cores = p.backward() && size_of(p.dtype) == 2;
  return p.dtype != DType::float64 && p.in_vectors() && p.points <= kMostPoints &&
         (!tensor_cores || cuda::device_info(context.device).arch >= 80) &&
         p.batch * p.groups * ceil_div(p.queries, 8) < int64_t{1} << 31;
}

void through_records(const Context& context, const Problem& p) {
  dispatch_up_to_float32(p.dtype, [&](auto type) {
    using T = decltype(type);
    p.points <= 16 ? launch<T, 16>(context, p) : launch<T, kMostPoints>(context, p);
  });
}

}  // namespace matchops::attention
