// The output and the points' gradients, with each position computed once. See site.cuh.
//
// Why not a window in shared memory, as in deform2d: it is refilled for each level, and so is at
// best as fast. Points that miss it make it much slower, and a decoder's all would.
//
// Float32 keeps L1's data path busy three quarters of the time, and waits for its misses. The half
// types are bound by instruction issue. Prefetching into L2 does not help.
#include "sampling/attention/site.cuh"
#include "sampling/shared/general.cuh"

namespace matchops::attention {
namespace {

struct RecordForwardArgs {
  ForwardParams p;
  RecordBlocks blocks;
};

struct RecordBackwardArgs {
  BackwardParams p;
  RecordBlocks blocks;
  Softmax<float>* softmax;  // [batch, heads, queries], if it is to be kept for the scatter
};

// A record of the forward pass, packed into half the bytes.
struct ShortRecord {
  uint32_t first;  // cell * 4, + 1 if the right corners are other cells, + 2 if the lower ones are
  float right;     // the right corners' part of each row's share
  float top, bottom;

  static __device__ __forceinline__ ShortRecord of(const Vector<int, 4>& cells,
                                                   const Position<float>& at,
                                                   const float (&shares)[4]) {
    const uint32_t first = cells.value[0], across = cells.value[1] - first;
    return {4 * first + across + 2 * (cells.value[2] != first), across ? at.x.fraction : 0,
            shares[0] + shares[1], shares[2] + shares[3]};
  }

  __device__ __forceinline__ Vector<int, 4> cells(int width) const {
    const int upper = first / 4, lower = first & 2 ? upper + width : upper, across = first & 1;
    return {upper, upper + across, lower, lower + across};
  }

  __device__ __forceinline__ Vector<float, 4> shares() const {
    return {top - right * top, right * top, bottom - right * bottom, right * bottom};
  }
};

template <class T, int kPoints>
using ForwardSite = QueryHead<T, kPoints, QueryHead<T, kPoints>::kBoundByL1>;

template <class T, int kPoints>
__global__ void __launch_bounds__(kMaxThreads, kResident)
    forward_kernel(const __grid_constant__ RecordForwardArgs args) {
  using S = ForwardSite<T, kPoints>;
  constexpr int kVectors = S::kVectors;
  const ForwardParams& p = args.p;
  S::for_each(p, args.blocks, [&](S& site) {
#pragma unroll 1
    for (int chunk = 0; chunk * kChunk < p.channels; ++chunk) {
      const T* value[kVectors];
      float sums[kVectors][S::kVector];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        value[v] = site.value(site.channel(chunk, v));
        for (float& sum : sums[v]) sum = site.common.valid ? 0 : NAN;
      }
      site.for_each_round([&](int round, const Level& level) {
        const Position<float> at = site.position(level);
        const typename S::CornerCells cells(at, level);
        const Blend<T> blend(at, cells.touches ? site.weight[0] : 0, cells.has);
        if constexpr (S::kBoundByL1) {
          site.numbers_of(site.lane) =
              bit_cast<Vector<float, 4>>(ShortRecord::of(cells.of, at, blend.shares));
        } else {
          site.cells_of(site.lane) = cells.of;
          site.numbers_of(site.lane) = bit_cast<Vector<float, 4>>(blend);
        }
        Vector<float, 4> shares;
        Vector<int, kLanes> widths{};
        if constexpr (S::kBoundByL1) widths = site.common.widths[round];
        const auto read = [&](int owner) {
          shares = site.numbers_of(owner);
          if constexpr (!S::kBoundByL1) return site.cells_of(owner);
          const ShortRecord record = bit_cast<ShortRecord>(shares);
          shares = record.shares();
          return record.cells(widths.value[owner]);
        };
        site.for_each_step(value, read, [&](int, int v, const auto& corners) {
          corners.add_to(sums[v], bit_cast<Blend<T>>(shares));
        });
      });
      T* out = p.out_at<T>(site.in_batch(), site.head);
      float finite_check = 0;  // sums 0 * x, which is NaN if any x is not finite
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int channel = site.channel(chunk, v);
        if (site.valid && channel < p.channels) store_global(out + channel, narrow<T>(sums[v]));
        for (const float sum : sums[v]) finite_check += 0 * sum;
      }
      // A share of zero has passed on any NaN or infinity in the cell that stood in for a corner.
#pragma unroll 1
      for (int v = 0; finite_check != 0 && site.valid && site.common.valid && v < kVectors; ++v) {
        if (site.channel(chunk, v) >= p.channels) continue;
        sampling::general::sum<S::kVector>(
            p, sampling::QueryPoints<ForwardParams, T>(p, site.sample, site.query, site.head),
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

  // The warp's sites are the rows of the corners and the columns of the gradients, so each one's
  // products are on the diagonals.
  __device__ __forceinline__ void add(const Corners<T, 8>& corners, const Grad& grad, int mine) {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* upper = corners.of[i % 2 * 2].words.value + i / 2 * 2;
      const uint32_t* lower = corners.of[i % 2 * 2 + 1].words.value + i / 2 * 2;
      ptx::mma<T>(sums[i % 2], {upper[0], lower[0], upper[1], lower[1]},
                  grad.words.value[i / 2 * 2], grad.words.value[i / 2 * 2 + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums_.value[i] = mine & kLanes ? sums[i / 2][i % 2 * 2 + 1] : sums[i / 2][i % 2 * 2];
  }

  __device__ __forceinline__ void publish(Vector<float, 4>& to, int mine) const {
    if (mine % kLanes == mine / (2 * kLanes))
      ptx::store_shared_words(&to, bit_cast<Vector<uint32_t, 4>>(sums_).value);
  }

 private:
  Vector<float, 4> sums_;
};

template <>
class Dots<float> {
 public:
  using Grad = Packed<float, 4>;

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
struct ChannelChunk {
  const T* value[S::kVectors];
  typename Dots<T>::Grad grad[S::kVectors] = {};

  __device__ __forceinline__ ChannelChunk(const BackwardParams& p, const S& site, int chunk) {
    const T* grad_out = p.grad_out_at<T>(site.in_batch(), site.head);
#pragma unroll
    for (int v = 0; v < S::kVectors; ++v) {
      const int channel = site.channel(chunk, v);
      value[v] = site.value(channel);
      if (channel < site.p.channels) grad[v] = grad[v].load(grad_out + channel);
    }
  }

  // For the points whose cells have been published. Those of corners that are outside mean nothing.
  __device__ __forceinline__ Vector<float, 4> dots(const S& site, int in_warp) const {
    Dots<T> dots;
    const auto read = [&](int owner) { return site.cells_of(owner); };
    site.for_each_step(value, read, [&](int owner, int v, const auto& corners) {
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
      if (site.valid && site.point(round) < site.p.points) {
        store_global(first + kCount * kLanes * round, narrow<decltype(type)>(numbers(round).value));
      }
    }
  });
}

template <class T, int kPoints, bool kOneChunk>
__global__ void __launch_bounds__(kMaxThreads, kResident)
    backward_kernel(const __grid_constant__ RecordBackwardArgs args) {
  using S = QueryHead<T, kPoints>;
  const BackwardParams& p = args.p;
  S::for_each(p, args.blocks, [&](S& site) {
    if (args.softmax && site.valid && site.lane == 0) {
      args.softmax[(int64_t{site.sample} * p.groups + site.head) * p.queries + site.query] =
          site.softmax;
    }
    const ChannelChunk<T, S> first(p, site, 0);
    const int in_warp = ptx::pinned(int(threadIdx.x % 32));
    float mean = 0;
    // A point's gradients take the place of its location.
    site.for_each_round([&](int, const Level& level) {
      const Position<float> at = site.position(level);
      const typename S::CornerCells cells(at, level);
      site.cells_of(site.lane) = cells.of;
      Vector<float, 4> dots = first.dots(site, in_warp);
#pragma unroll 1
      for (int chunk = 1; !kOneChunk && chunk * kChunk < p.channels; ++chunk) {
        const Vector<float, 4> more = ChannelChunk<T, S>(p, site, chunk).dots(site, in_warp);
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

// Chooses the blocks and the grid of a kernel whose threads see their work as a `Site`.
template <class T, class Site>
std::pair<RecordBlocks, cuda::Grid> divide(const Context& context, const Problem& p) {
  RecordBlocks blocks{};
  blocks.head_shift = p.groups > 1 && p.channels * sizeof(T) < 128;
  blocks.head_blocks = Divisor(ceil_div(p.groups, 1 << blocks.head_shift));
  // Large blocks are for queries that share cells, if there are enough to go round.
  const int resident_threads =
      kResident * kMaxThreads * cuda::device_info(context.device).multiprocessors;
  const bool large = p.queries == p.cells && p.batch * p.queries * p.groups > resident_threads;
  const int threads = large ? kMaxThreads : 128, queries = threads / kLanes >> blocks.head_shift;
  if (p.queries == p.cells) {
    // Small regions stay in L1, and large ones share the cost of finding them.
    const int passes = !large ? 1 : Site::kBoundByL1 ? 2 : 8;
    blocks.query_blocks =
        Divisor(count_regions(p.queries, passes * queries * 31 / 32,
                              p.batch * blocks.head_blocks.value, resident_threads / threads));
  } else {
    blocks.queries = queries;
    blocks.query_blocks = Divisor(ceil_div(p.queries, queries));
  }
  const int64_t count = p.batch * blocks.head_blocks.value * blocks.query_blocks.value;
  return {blocks, {count, threads, Site::shared_memory(threads), true}};
}

// Calls `function` with a value of the features' type, and the most points as an integral_constant.
template <class Function>
void dispatch_points(const Problem& p, Function&& function) {
  dispatch_up_to_float32(p.dtype, [&](auto type) {
    p.points <= 16 ? function(type, std::integral_constant<int, 16>{})
                   : function(type, std::integral_constant<int, kMaxPoints>{});
  });
}

}  // namespace

bool suits_records(const Context& context, const Problem& p) {
  return p.dtype != DType::float64 && p.points <= kMaxPoints &&
         cuda::device_info(context.device).arch >= 80 &&
         p.batch * p.groups * ceil_div(p.queries, 8) < int64_t{1} << 31;
}

void records_forward(const Context& context, const ForwardParams& p) {
  dispatch_points(p, [&](auto type, auto points) {
    using T = decltype(type);
    const auto [blocks, grid] = divide<T, ForwardSite<T, points>>(context, p);
    cuda::launch(context, "attention.records_forward", forward_kernel<T, points>, grid,
                 RecordForwardArgs{p, blocks});
  });
}

void records_point_gradients(const Context& context, const BackwardParams& p, void* softmax) {
  dispatch_points(p, [&](auto type, auto points) {
    using T = decltype(type);
    const auto [blocks, grid] = divide<T, QueryHead<T, points>>(context, p);
    cuda::launch(
        context, "attention.records_backward",
        p.channels <= kChunk ? backward_kernel<T, points, true> : backward_kernel<T, points, false>,
        grid, RecordBackwardArgs{p, blocks, static_cast<Softmax<float>*>(softmax)});
  });
}

}  // namespace matchops::attention
