#include "clouds/neighbours/params.h"
#include "clouds/shared/binding.h"

namespace matchops::neighbours {
namespace {

void knn(const Context& context, Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths,
         Tensor distance, Tensor index, bool x_on_host, bool y_on_host, int k, bool squared,
         bool manhattan) {
  const auto both =
      clouds::clouds_of(context, x, y, x_lengths, y_lengths, x_on_host, y_on_host, squared);
  run_on_device(
      context,
      ForwardParams{{both, k, manhattan}, 0, 0, static_cast<int64_t*>(index.data), distance.data});
}

void ball_query(const Context& context, Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths,
                Tensor index, bool x_on_host, bool y_on_host, double radius, int k,
                double min_radius) {
  const auto both =
      clouds::clouds_of(context, x, y, x_lengths, y_lengths, x_on_host, y_on_host, true);
  run_on_device(
      context,
      ForwardParams{
          {both, k, false}, radius, min_radius, static_cast<int64_t*>(index.data), nullptr});
}

void knn_backward(const Context& context, Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths,
                  Tensor grad, Tensor index, Tensor grad_x, Tensor grad_y, bool x_on_host,
                  bool y_on_host, int k, bool squared, bool manhattan) {
  const auto both =
      clouds::clouds_of(context, x, y, x_lengths, y_lengths, x_on_host, y_on_host, squared);
  const BackwardParams p{{both, k, manhattan},
                         static_cast<const int64_t*>(index.data),
                         grad.data,
                         {grad.stride[0], grad.stride[1], grad.stride[2]},
                         {grad_x.data, grad_y.data}};
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) {
  bind(module, "knn", knn);
  bind(module, "ball_query", ball_query);
  bind(module, "knn_backward", knn_backward);
}

}  // namespace
}  // namespace matchops::neighbours
