// Scales a cloud's slopes by the gradient of its sample's cost, with a thread for each number.
#include "clouds/approx_emd/strategies.h"
#include "common/launch.cuh"

namespace matchops::approx_emd {
namespace {

template <class T>
__global__ void backward_kernel(const __grid_constant__ BackwardParams p) {
  cuda::for_each_item(p.batch * p.numbers, [&](int64_t sample) {
    const int64_t number = peel(sample, p.numbers);
    p.write<T>(sample, number);
  });
}

}  // namespace

void launch_backward(const Context& context, const BackwardParams& p) {
  dispatch(p.dtype, [&](auto type) {
    cuda::launch(context, "approx_emd.backward", backward_kernel<decltype(type)>,
                 cuda::grid_for(p.batch * p.numbers), p);
  });
}

}  // namespace matchops::approx_emd
