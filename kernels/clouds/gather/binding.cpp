#include "clouds/gather/params.h"
#include "common/binding.h"

namespace matchops::gather {
namespace {

// [B, N, C], or [B, N, k, C] whose middle dimensions could be viewed as one.
Rows rows_of(const Tensor& t) {
  if (t.size[3] == 0) return {t.data, t.stride[0], t.stride[1], t.stride[2]};
  return {t.data, t.stride[0], t.stride[t.size[2] > 1 ? 2 : 1], t.stride[3]};
}

// `index` is [B, N] or [B, N, k].
Problem problem_of(const Tensor& features, const Tensor& index, const Tensor& weight, bool narrow) {
  const int k = int(std::max<int64_t>(index.size[2], 1)), slots = weight.data ? k : 1;
  return {features.size[0],
          int(features.size[1]),
          int(index.size[1]) * k / slots,
          slots,
          int(features.size[2]),
          features.dtype,
          weight.dtype,
          rows_of(features),
          index.data,
          narrow,
          weight.data};
}

void forward(const Context& context, Tensor features, Tensor index, Tensor weight, Tensor out,
             bool narrow) {
  run_on_device(context, ForwardParams{problem_of(features, index, weight, narrow), rows_of(out)});
}

void backward(const Context& context, Tensor grad, Tensor features, Tensor index, Tensor weight,
              Tensor grad_features, Tensor grad_weight, bool narrow, bool deterministic) {
  run_on_device(context, BackwardParams{problem_of(features, index, weight, narrow), rows_of(grad),
                                        rows_of(grad_features), grad_weight.data, deterministic});
}

MATCHOPS_BINDINGS(module) {
  bind(module, "gather_points", forward);
  bind(module, "gather_points_backward", backward);
}

}  // namespace
}  // namespace matchops::gather
