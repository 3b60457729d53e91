// The softmax of every site, for a scatter, which meets a site's points one by one.
#include "common/sampling/scatter.cuh"

namespace matchops::sampling {
namespace {

constexpr int kLanes = 4;

template <class W>
struct Args {
  Problem p;
  Softmax<W>* of_sites;
  int64_t sites;
};

template <class W>
__global__ void softmax_kernel(const __grid_constant__ Args<W> args) {
  const Problem& p = args.p;
  cuda::for_each_item(round_up(args.sites * kLanes, 32), [&](int64_t thread) {
    const int64_t site = min(thread / kLanes, args.sites - 1);
    int64_t query = site;
    const int lane = thread % kLanes, group = peel(query, p.groups);
    dispatch_narrower<W>(p.in.weight_dtype, [&](auto type) {
      const auto* logits = p.in.weights<decltype(type)>(query, group);
      const auto over_points = [&](W result, auto&& term, auto&& join) {
#pragma unroll 4
        for (int k = lane; k < p.points; k += kLanes) result = join(result, term(widen(logits[k])));
        for (int other = 1; other < kLanes; other *= 2) {
          result = join(result, __shfl_xor_sync(~0u, result, other));
        }
        return result;
      };
      const W largest = over_points(
          -INFINITY, [](W logit) { return logit; }, [](W a, W b) { return fmax(a, b); });
      const W sum = over_points(
          0, [&](W logit) { return exp(logit - largest); }, [](W a, W b) { return a + b; });
      if (thread == site * kLanes) args.of_sites[site] = {largest, 1 / sum};
    });
  });
}

}  // namespace

template <class W>
const Softmax<W>* softmax_of_sites(const Context& context, const Problem& p) {
  if (!p.softmax) return nullptr;
  const int64_t sites = p.batch * p.queries * p.groups;
  auto* all = static_cast<Softmax<W>*>(context.scratch(sites * sizeof(Softmax<W>)));
  cuda::launch(context, "sampling.softmax", softmax_kernel<W>, cuda::grid_for(sites * kLanes),
               Args<W>{p, all, sites});
  return all;
}

template const Softmax<float>* softmax_of_sites(const Context&, const Problem&);
template const Softmax<double>* softmax_of_sites(const Context&, const Problem&);

}  // namespace matchops::sampling
