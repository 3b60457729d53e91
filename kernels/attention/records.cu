// The output and the points' gradients, with each position computed once. See site.cuh.
//
// Why not a window in shared memory, as in deform2d: that would take one for each level, sized by
// shapes that the host may not know, and would be of no use to a decoder's scattered queries.
#include <cstdlib>

#include "attention/site.cuh"
#include "common/sampling/general.cuh"

namespace matchops::attention {
namespace {

// Half types are widened by a product with the identity, which does four numbers an instruction.
template <class T, int kSize>
__device__ __forceinline__ void add_corners(float (&sums)[kSize], const Corners<T, kSize>& corners,
                                            const float (&shares)[4], uint32_t identity) {
#ifdef PLAIN
  if constexpr (true) {
#else
  if constexpr (sizeof(T) == 4) {
#endif
    corners.add_to(sums, shares);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t* words = corners.of[i / 2].words.value + i % 2 * 2;
      float wide[4] = {};
      ptx::mma_shallow<T>(wide, words[0], words[1], identity);
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[i % 2 * 4 + c] += shares[i / 2] * wide[c];
    }
  }
}

template <class T, int kPoints>
__global__ void __launch_bounds__(kMostThreads, kResident)
    forward_kernel(const __grid_constant__ Args args) {
  using S = Site<T, kPoints>;
  constexpr int kVectors = S::kVectors;
  const Problem& p = args.p;
  uint32_t identity = 0;
  if constexpr (sizeof(T) == 2) {
    const int column = threadIdx.x % 32 / 4, row = 2 * (threadIdx.x % 4);
    identity = ptx::pinned(ptx::pack<T>(row == column, row + 1 == column));
  }
  S::for_each(args, [&](S& site) {
#pragma unroll 1
    for (int chunk = 0; chunk * kChunk < p.channels; ++chunk) {
      const T* value[kVectors];
      float sums[kVectors][S::kVector];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        value[v] = site.value(site.channel(chunk, v));
        for (float& sum : sums[v]) sum = site.common.valid ? 0 : NAN;
      }
      site.for_each_round([&](const Level& level) {
        const Position<float> at = site.position(level);
        const typename S::Cells cells(at, level);
        Vector<float, 4> shares;
        at.share(site.weight[0], shares.value);
#pragma unroll
        for (int i = 0; i < 4; ++i) shares.value[i] = cells.has[i] ? shares.value[i] : 0;
        site.cells_of(site.lane) = cells.of;
        site.numbers_of(site.lane) = shares;
        site.for_each_step(value, [&](int owner, int v, const auto& corners) {
          if (v == 0) shares = site.numbers_of(owner);
          add_corners(sums[v], corners, shares.value, identity);
        });
      });
      T* out = p.out_at<T>(site.in_batch(), site.head);
      float poison = 0;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int channel = site.channel(chunk, v);
        if (site.there && channel < p.channels) store_global(out + channel, narrow<T>(sums[v]));
        for (const float sum : sums[v]) poison += 0 * sum;
      }
      // A share of zero has passed on any NaN or infinity in the cell that stood in for a corner.
#pragma unroll 1
      for (int v = 0; poison != 0 && site.there && site.common.valid && v < kVectors; ++v) {
        if (site.channel(chunk, v) >= p.channels) continue;
        sampling::general::sum<S::kVector>(
            p, sampling::Site<Problem, T>(p, site.sample, site.query, site.head),
            site.channel(chunk, v));
      }
    }
  });
}

// The dot products of a point's corners with the output's gradient, over a site's lanes.
template <class T>
class Dots {
 public:
  using Grad = Packed<T, 8>;

  // As a left operand: a site's row has its first four channels, and eight rows on the others.
  static __device__ __forceinline__ Grad prepare(const Grad& grad) {
    const uint32_t (&words)[4] = grad.words.value;
    return {{{ptx::pinned(words[0]), ptx::pinned(words[2]), ptx::pinned(words[1]),
              ptx::pinned(words[3])}}};
  }

  // The warp's sites are the columns of a corner, so each one's products are on the diagonals.
  __device__ __forceinline__ void add(const Corners<T, 8>& corners, const Grad& grad, int mine) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t (&right)[4] = corners.of[i].words.value;
      float first[4] = {}, second[4] = {};
      ptx::mma<T>(first, grad.words.value, right[0], right[1]);
      ptx::mma<T>(second, grad.words.value, right[2], right[3]);
      sums_.value[i] = mine & kLanes ? first[1] + second[3] : first[0] + second[2];
    }
  }

  __device__ __forceinline__ void publish(Vector<float, 4>& to, int mine) const {
    if (mine % kLanes == mine / (2 * kLanes)) store(to.value, sums_);
  }

 private:
  Vector<float, 4> sums_;
};

template <>
class Dots<float> {
 public:
  using Grad = Packed<float, 4>;

  static __device__ __forceinline__ Grad prepare(const Grad& grad) { return grad; }

  __device__ __forceinline__ void add(const Corners<float, 4>& corners, const Grad& grad, int) {
    corners.add_dots(sums_, grad);
  }

  // Each exchange halves what a lane holds.
  __device__ __forceinline__ void publish(Vector<float, 4>& to, int mine) const {
    const auto exchange = [&](float a, float b, int other) {
      const bool second = mine & other;
      return (second ? b : a) + __shfl_xor_sync(~0u, second ? a : b, other);
    };
    to.value[mine % kLanes] =
        exchange(exchange(sums_[0], sums_[1], 1), exchange(sums_[2], sums_[3], 1), 2);
  }

 private:
  float sums_[4] = {};
};

// This lane's part of a chunk of channels in backward.
template <class T, class S>
struct Chunk {
  const T* value[S::kVectors];
  typename Dots<T>::Grad grad[S::kVectors] = {};

  __device__ __forceinline__ Chunk(const S& site, int chunk) {
    const T* out = site.p.template out_at<T>(site.in_batch(), site.head);
#pragma unroll
    for (int v = 0; v < S::kVectors; ++v) {
      const int channel = site.channel(chunk, v);
      value[v] = site.value(channel);
      if (channel < site.p.channels) grad[v] = grad[v].load(out + channel);
      grad[v] = Dots<T>::prepare(grad[v]);
    }
  }

  // For the points whose cells have been published. Those of corners that are outside mean nothing.
  __device__ __forceinline__ Vector<float, 4> dots(const S& site, int in_warp) const {
    Dots<T> dots;
    site.for_each_step(value, [&](int owner, int v, const auto& corners) {
      if (v == 0) dots = {};
      dots.add(corners, grad[v], in_warp);
      if (v == S::kVectors - 1) dots.publish(site.numbers_of(owner), in_warp);
    });
    return site.numbers_of(site.lane);
  }
};

// Writes numbers(round) for each of this lane's points, to the site's gradients of either dtype.
template <class T, class S, class To, class Numbers>
__device__ __forceinline__ void write(const S& site, DType dtype, To&& to, Numbers&& numbers) {
  constexpr int kCount = sizeof(numbers(0)) / sizeof(float);
  dispatch_same_or_wide<T>(dtype, [&](auto type) {
    auto* first = to(type) + kCount * site.lane;
#pragma unroll
    for (int round = 0; round < S::kRounds; ++round) {
      if (site.there && site.point(round) < site.p.points) {
        store_global(first + kCount * kLanes * round, narrow<decltype(type)>(numbers(round).value));
      }
    }
  });
}

template <class T, int kPoints, bool kOneChunk>
__global__ void __launch_bounds__(kMostThreads, kResident)
    backward_kernel(const __grid_constant__ Args args) {
  using S = Site<T, kPoints>;
  const Problem& p = args.p;
  S::for_each(args, [&](S& site) {
    if (args.softmax && site.there && site.lane == 0) {
      args.softmax[(int64_t{site.sample} * p.groups + site.head) * p.queries + site.query] =
          site.softmax;
    }
    const Chunk<T, S> first(site, 0);
    const int in_warp = ptx::pinned(int(threadIdx.x % 32));
    float mean = 0;
    // A point's gradients take the place of its location.
    site.for_each_round([&](const Level& level) {
      const Position<float> at = site.position(level);
      const typename S::Cells cells(at, level);
      site.cells_of(site.lane) = cells.of;
      Vector<float, 4> dots = first.dots(site, in_warp);
#pragma unroll 1
      for (int chunk = 1; !kOneChunk && chunk * kChunk < p.channels; ++chunk) {
        const Vector<float, 4> more = Chunk<T, S>(site, chunk).dots(site, in_warp);
#pragma unroll
        for (int i = 0; i < 4; ++i) dots.value[i] += more.value[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) dots.value[i] = cells.has[i] ? dots.value[i] : 0;
      const Slopes<float> slopes = at.interpolate(dots.value);
      const float weight = cells.touches ? site.weight[0] : 0;
      site.x[0] = level.width * weight * slopes.by_x;
      site.y[0] = level.height * weight * slopes.by_y;
      site.product[0] = slopes.value;
      mean += weight * slopes.value;
    });
    if (p.grad.offset) {
      write<T>(
          site, p.in.offset_dtype,
          [&](auto type) { return p.grad.offsets<decltype(type)>(site.in_batch(), site.head); },
          [&](int round) { return Vector<float, 2>{site.x[round], site.y[round]}; });
    }
    if (!p.grad.weight) return;
    mean = site.sum(mean);
    write<T>(
        site, p.in.weight_dtype,
        [&](auto type) { return p.grad.weights<decltype(type)>(site.in_batch(), site.head); },
        [&](int round) {
          const float product = site.product[round];
          return Vector<float, 1>{p.softmax ? site.weight[round] * (product - mean) : product};
        });
  });
}

int knob(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

template <class T, int kPoints>
void launch(const Context& context, const Problem& p, void* softmax) {
  using S = Site<T, kPoints>;
  Args args{p};
  args.head_shift = knob("HS", p.groups > 1 && p.channels * sizeof(T) < 128);
  const int threads = knob("TH", p.queries == p.cells ? kMostThreads : 128);
  args.queries = (threads / kLanes >> args.head_shift) * knob("IT", 1);
  args.scattered = knob("PF", p.queries != p.cells);
  args.softmax = static_cast<Softmax<float>*>(softmax);
  args.head_blocks = Divisor(ceil_div(p.groups, 1 << args.head_shift));
  args.query_blocks = Divisor(ceil_div(p.queries, args.queries));
  const cuda::Grid grid{p.batch * args.head_blocks.value * args.query_blocks.value, threads,
                        S::shared_memory(threads, args.queries), true};
  p.backward()
      ? cuda::launch(context, "attention.records_backward",
                     p.channels <= kChunk ? backward_kernel<T, kPoints, true>
                                          : backward_kernel<T, kPoints, false>,
                     grid, args)
      : cuda::launch(context, "attention.records_forward", forward_kernel<T, kPoints>, grid, args);
}

}  // namespace

bool suits_records(const Context& context, const Problem& p) {
  return p.dtype != DType::float64 && p.in_vectors() && p.points <= kMostPoints &&
         cuda::device_info(context.device).arch >= 80 && !knob("GEN", 0) &&
         p.batch * p.groups * ceil_div(p.queries, 8) < int64_t{1} << 31;
}

void through_records(const Context& context, const Problem& p, void* softmax) {
  dispatch_up_to_float32(p.dtype, [&](auto type) {
    using T = decltype(type);
    p.points <= 16 ? launch<T, 16>(context, p, softmax)
                   : launch<T, kMostPoints>(context, p, softmax);
  });
}

}  // namespace matchops::attention
