// All of backward in one kernel, where there is a query for each cell.
//
// A block has one head and 32 channels of a region's queries (region.cuh), and keeps their output's
// gradient in shared memory. It goes through their points in rounds of up to four a query, all of
// one level: it sorts them there by where they land, and multiplies them with those cells on the
// tensor cores (common/scatter/patch_products.cuh). Regions overlap at their edges, so the value's
// gradient is added atomically, but about once for each three points and not four times for each.
//
// No record goes through global memory. The kernel needs the vector atomics of sm_90. Older GPUs,
// deterministic mode and decoders, whose points are too sparse, use value_gradient.cu instead.
#include "common/launch.cuh"
#include "common/scatter/patch_products.cuh"
#include "sampling/attention/lanes.cuh"
#include "sampling/attention/region.cuh"

namespace matchops::attention {
namespace {

constexpr int kMaxRounds = 8;  // of a query
constexpr int kResident = 2;

struct Round {
  int level, first, count;  // its points of a query
};

struct RegionArgs {
  BackwardParams p;
  float* sums;  // like the value, and zero at first
  Divisor chunks, heads, regions;
  int rounds;
  Round round[kMaxRounds];
};

template <class T, int kRounds>
class RegionBackward {
 public:
  // More warps would spill. A thread has a point of kEach queries in a round.
  static constexpr int kThreads = sizeof(T) == 4 ? 320 : 384, kEach = 4;
  static constexpr int kQueries = kThreads / kLanes * kEach;
  using Sorted = scatter::SortedPoints<kThreads, kEach>;
  using Staged = scatter::StagedSources<T, kQueries, kChunk>;
  using Products = scatter::PatchProducts<T, Sorted, Staged>;

  struct Shared {
    Staged grads;
    Sorted sorted;
    alignas(16) scatter::Patch patches[kRounds];  // of the levels
    Region<kRounds> region;
    int queries[kQueries];  // -1 past the last
    Softmax<float> softmax[kQueries];
  };

  __device__ __forceinline__ explicit RegionBackward(const RegionArgs& args)
      : args_(args), p_(args.p), shared_(*reinterpret_cast<Shared*>(ptx::shared_memory())) {
    sample_ = blockIdx.x;
    channel_ = args.chunks.peel(sample_) * kChunk;
    head_ = args.heads.peel(sample_);
    region_ = args.regions.peel(sample_);
  }

  __device__ __forceinline__ void run() {
    shared_.sorted.prepare();
    ptx::await_previous_kernel();
    if (threadIdx.x < 32) {
      shared_.region.find(p_, args_.regions.value, region_, [&](const Level& level, int y, int x) {
        shared_.patches[threadIdx.x] = scatter::Patch::around(y, x, level.height, level.width);
      });
    }
    __syncthreads();
#pragma unroll 1
    for (int done = 0;; done += kQueries) {
      for (int at = threadIdx.x; at < kQueries; at += kThreads) {
        shared_.queries[at] =
            done + at < shared_.region.size ? shared_.region.query(done + at) : -1;
      }
      __syncthreads();
      const bool non_finite = __syncthreads_or(stage());
      Vector<float, kEach> products[kMaxRounds];  // too many for registers, so local
#pragma unroll 1
      for (int r = 0; r < args_.rounds; ++r) products[r] = do_round(args_.round[r], non_finite);
      if (p_.grad.weight) write_weights(products);
      if (done + kQueries >= shared_.region.size) return;
      __syncthreads();
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kLanes; }
  static __device__ __forceinline__ int slot(int i) {
    return i * kThreads / kLanes + threadIdx.x / kLanes;
  }

  __device__ __forceinline__ int64_t first_query() const { return int64_t{sample_} * p_.queries; }

  // Calls body(i, weights) with this lane's weight in each round, or -infinity.
  template <class Body>
  __device__ __forceinline__ void with_logits(Body&& body) const {
    float logits[kEach][kRounds];
    dispatch_same_or_wide<T>(p_.in.weight_dtype, [&](auto type) {
      using P = decltype(type);
      const P* first = p_.in.weights<P>(first_query(), head_) + lane();
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const P* its = stepped(first, max(shared_.queries[slot(i)], 0), p_.in.weight_query);
#pragma unroll
        for (int r = 0; r < kRounds; ++r) {
          const Round& round = args_.round[r];
          logits[i][r] = lane() < round.count ? widen(its[round.first]) : -INFINITY;
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kEach; ++i) body(i, logits[i]);
  }

  // Loads the output's gradient and finds the softmax. Returns whether the gradient has a
  // value that is not finite.
  __device__ __forceinline__ bool stage() const {
    constexpr int kVector = 16 / sizeof(T), kVectors = kChunk / kLanes / kVector;  // of a lane
    const T* grad_out = p_.grad_out_at<T>(first_query(), head_) + channel_;
    const int bytes = size_of(p_.in.offset_dtype);
    const char* pairs = p_.in.offsets<char>(first_query() * bytes, head_ * bytes) +
                        lane() * p_.points / kLanes * 2 * bytes;
    Packed<T, kVector> grads[kEach][kVectors] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int query = shared_.queries[slot(i)];
      if (query < 0) continue;
      ptx::prefetch(stepped(pairs, query, p_.in.offset_query * bytes));
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int channel = (v * kLanes + lane()) * kVector;
        if (channel_ + channel < p_.channels)
          grads[i][v] = grads[i][v].load(stepped(grad_out + channel, query, p_.pitch()));
      }
    }
    if (p_.softmax) {
      with_logits([&](int i, float (&logits)[kRounds]) {
        const Softmax<float> softmax = normalise(logits);
        if (lane() == 0) shared_.softmax[slot(i)] = softmax;
      });
    }
    float size = 0;
#pragma unroll
    for (int i = 0; i < kEach * kVectors; ++i) {
      const auto& grad = grads[i / kVectors][i % kVectors];
      shared_.grads.template at<kVector>(Staged::source(slot(i / kVectors)),
                                         (i % kVectors * kLanes + lane()) * 16) = grad;
#pragma unroll
      for (int c = 0; c < kVector; ++c) size += fabsf(grad[c]);
    }
    return scatter::is_non_finite(size);
  }

  // Returns the products of this thread's samples with the output's gradient.
  __device__ __forceinline__ Vector<float, kEach> do_round(const Round& round,
                                                           bool non_finite) const {
    const scatter::Patch patch = shared_.patches[round.level];
    const int k = round.first + lane();
    const auto query_of = [&](int i) {
      return lane() < round.count ? shared_.queries[slot(i)] : -1;
    };
    float x[kEach], y[kEach], weight[kEach];
    dispatch_same_or_wide<T>(p_.in.offset_dtype, [&](auto type) {
      using P = decltype(type);
      const P* pairs = p_.in.offsets<P>(first_query(), head_) + 2 * min(k, p_.points - 1);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const auto pair =
            Packed<P, 2>::load(stepped(pairs, max(query_of(i), 0), p_.in.offset_query));
        x[i] = query_of(i) < 0 ? -4 : pair[0], y[i] = pair[1];
      }
    });
    dispatch_same_or_wide<T>(p_.in.weight_dtype, [&](auto type) {
      const auto* weights =
          p_.in.weights<decltype(type)>(first_query(), head_) + min(k, p_.points - 1);
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        weight[i] = widen(*stepped(weights, max(query_of(i), 0), p_.in.weight_query));
    });
    typename Sorted::Unsorted points[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (p_.softmax) {
        const Softmax<float> softmax = shared_.softmax[slot(i)];
        weight[i] = exponential(weight[i], softmax.largest) * softmax.inverse_sum;
      }
      points[i] = {{scaled(y[i], patch.height), scaled(x[i], patch.width)},
                   weight[i],
                   Staged::source(slot(i)),
                   non_finite || scatter::is_non_finite(weight[i])};
    }
    int places[kEach];
    const auto share = shared_.sorted.sort(patch, points, scatter::kRounding<T>, places);

    // Idle lanes read the level's first, which for an empty last level is past the end.
    const int first_cell = min(shared_.region.levels[round.level].first_cell, p_.cells - 1);
    const int64_t image =
        (int64_t{sample_} * p_.cells + first_cell) * p_.pitch() + head_ * p_.channels + channel_;
    const bool for_points = p_.grad.offset || p_.grad.weight;
    Products::run(shared_.sorted, shared_.grads, patch, share, args_.sums + image,
                  for_points ? static_cast<const T*>(p_.value) + image : nullptr, p_.pitch(),
                  p_.channels - channel_);
    __syncthreads();

    Vector<float, kEach> found{};
    if (!for_points) return found;
    Vector<float, 2> moves[kEach] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (places[i] == Sorted::kOutside) continue;
      const Slopes<float> slopes =
          points[i].at.interpolate(Products::dots_of(shared_.sorted, places[i]).value);
      moves[i] = {patch.width * weight[i] * slopes.by_x, patch.height * weight[i] * slopes.by_y};
      found.value[i] = slopes.value;
    }
    if (!p_.grad.offset) return found;
    dispatch_same_or_wide<T>(p_.in.offset_dtype, [&](auto type) {
      using P = decltype(type);
      P* pairs = p_.grad.offsets<P>(first_query(), head_) + 2 * k;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (const int query = query_of(i); query >= 0)
          store_global(stepped(pairs, query, p_.grad.offset_query), narrow<P>(moves[i].value));
      }
    });
    return found;
  }

  __device__ __forceinline__ void write_weights(
      const Vector<float, kEach> (&products)[kMaxRounds]) const {
    float grads[kEach][kRounds];
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      const Vector<float, kEach> its = r < args_.rounds ? products[r] : Vector<float, kEach>{};
#pragma unroll
      for (int i = 0; i < kEach; ++i) grads[i][r] = its.value[i];
    }
    if (p_.softmax) {
      with_logits([&](int i, float (&weights)[kRounds]) {
        const Softmax<float> softmax = shared_.softmax[slot(i)];
        float mean = 0;
#pragma unroll
        for (int r = 0; r < kRounds; ++r) {
          weights[r] = exponential(weights[r], softmax.largest) * softmax.inverse_sum;
          mean += weights[r] * grads[i][r];
        }
        mean = lanes_sum<kLanes>(mean);
#pragma unroll
        for (int r = 0; r < kRounds; ++r) grads[i][r] = weights[r] * (grads[i][r] - mean);
      });
    }
    dispatch_same_or_wide<T>(p_.in.weight_dtype, [&](auto type) {
      using P = decltype(type);
      P* first = p_.grad.weights<P>(first_query(), head_) + lane();
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int query = shared_.queries[slot(i)];
        P* its = stepped(first, query, p_.grad.weight_query);
#pragma unroll
        for (int r = 0; r < kRounds; ++r) {
          const Round& round = args_.round[r];
          ptx::store_if(query >= 0 && lane() < round.count, its + round.first,
                        narrow<P>(grads[i][r]));
        }
      }
    });
  }

  const RegionArgs& args_;
  const BackwardParams& p_;
  Shared& shared_;
  int sample_, region_, head_, channel_;
};

template <class T, int kRounds>
__global__ void __launch_bounds__(RegionBackward<T, kRounds>::kThreads, kResident)
    backward_kernel(const __grid_constant__ RegionArgs args) {
#if __CUDA_ARCH__ >= 900
  RegionBackward<T, kRounds>(args).run();
#else
  __trap();
#endif
}

struct Narrowing {
  const float* from;
  void* to;
  int64_t vectors;
};

template <class T>
__global__ void narrow_kernel(const __grid_constant__ Narrowing args) {
  cuda::for_each_item(args.vectors, [&](int64_t i) {
    const Vector<float, 4> halves[2] = {load<4>(args.from + 8 * i), load<4>(args.from + 8 * i + 4)};
    store_global(static_cast<T*>(args.to) + 8 * i, narrow<T>(flatten(halves).value));
  });
}

int count_rounds(const Problem& p) {
  int rounds = 0;
  for (int l = 0; l < p.shapes.count; ++l)
    rounds += ceil_div(p.level_points.count(l).value, kLanes);
  return rounds;
}

template <class T, int kRounds>
void launch(const Context& context, const BackwardParams& p) {
  using B = RegionBackward<T, kRounds>;
  const int64_t numbers = p.batch * p.cells * p.pitch();
  RegionArgs args{
      p, sizeof(T) == 4 ? static_cast<float*>(p.grad_value) : context.scratch<float>(numbers)};
  for (int l = 0; l < p.shapes.count; ++l) {
    const int first = p.level_points.first(l), points = p.level_points.count(l).value;
    for (int k = 0; k < points; k += kLanes)
      args.round[args.rounds++] = {l, first + k, std::min(kLanes, points - k)};
  }
  args.chunks = Divisor(ceil_div(p.channels, kChunk));
  args.heads = Divisor(p.groups);
  const int64_t blocks_each = p.batch * p.groups * args.chunks.value;
  const int resident = kResident * cuda::device_info(context.device).multiprocessors;
  // Regions are not quite equal, and one that is too large takes a second pass.
  args.regions = Divisor(count_regions(p.queries, B::kQueries * 91 / 100, blocks_each, resident));
  cuda::zero(context, args.sums, 4 * numbers);
  cuda::launch(context, "attention.regions_backward", backward_kernel<T, kRounds>,
               {blocks_each * args.regions.value, B::kThreads, sizeof(typename B::Shared)}, args);
  if constexpr (sizeof(T) == 2) {
    cuda::launch(context, "attention.regions_backward", narrow_kernel<T>,
                 cuda::grid_for(numbers / 8), Narrowing{args.sums, p.grad_value, numbers / 8});
  }
}

}  // namespace

bool suits_regions(const Context& context, const BackwardParams& p) {
  constexpr int kMaxBytes = sizeof(RegionBackward<float, kMaxRounds>::Shared);
  static_assert(kMaxBytes >= sizeof(RegionBackward<Half, kMaxRounds>::Shared));
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  return p.grad_value && !p.deterministic && p.queries == p.cells && device.arch >= 90 &&
         device.shared_memory >= kMaxBytes && count_rounds(p) <= kMaxRounds;
}

void regions_backward(const Context& context, const BackwardParams& p) {
  dispatch_up_to_float32(p.dtype, [&](auto type) {
    using T = decltype(type);
    count_rounds(p) <= 4 ? launch<T, 4>(context, p) : launch<T, kMaxRounds>(context, p);
  });
}

}  // namespace matchops::attention
