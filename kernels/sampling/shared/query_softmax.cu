// The kernel behind query_softmax.h.
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "sampling/shared/query_softmax.h"

namespace matchops::sampling {
namespace {

constexpr int kLanes = 4;

struct SoftmaxArgs {
  Problem p;
  void* of_sites;
  int64_t sites;
};

template <class W>
__global__ void softmax_kernel(const __grid_constant__ SoftmaxArgs args) {
  const Problem& p = args.p;
  cuda::for_each_item(round_up(args.sites * kLanes, 32), [&](int64_t thread) {
    const int64_t site = min(thread / kLanes, args.sites - 1);
    int64_t sample = site;
    const int lane = thread % kLanes, query = peel(sample, p.queries),
              group = peel(sample, p.groups);
    dispatch_narrower<W>(p.in.weight_dtype, [&](auto type) {
      const auto* logits = p.in.weights<decltype(type)>(sample * p.queries + query, group);
      const auto over_points = [&](W result, auto&& term, auto&& join) {
#pragma unroll 4
        for (int k = lane; k < p.points; k += kLanes) result = join(result, term(widen(logits[k])));
        return lanes_reduce<kLanes>(result, join);
      };
      const W largest = over_points(
          -INFINITY, [](W logit) { return logit; }, [](W a, W b) { return fmax(a, b); });
      const W sum = over_points(
          0, [&](W logit) { return exp(logit - largest); }, [](W a, W b) { return a + b; });
      if (thread == site * kLanes)
        static_cast<Softmax<W>*>(args.of_sites)[site] = {largest, 1 / sum};
    });
  });
}

}  // namespace

void find_softmax(const Context& context, const Problem& p, void* softmax) {
  const SoftmaxArgs args{p, softmax, p.batch * p.queries * p.groups};
  cuda::launch(context, "sampling.softmax",
               p.dtype == DType::float64 ? softmax_kernel<double> : softmax_kernel<float>,
               cuda::grid_for(args.sites * kLanes), args);
}

}  // namespace matchops::sampling
