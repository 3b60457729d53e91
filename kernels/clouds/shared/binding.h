// What the bindings of the point-cloud operators share.
#pragma once

#include "clouds/shared/cloud.h"
#include "common/binding.h"

namespace matchops::clouds {

// Lengths are dense int64, on the device or on the host.
inline Cloud cloud_of(const Context& context, const Tensor& points, const Tensor& lengths,
                      bool on_host) {
  const void* data = lengths.data;
#ifdef MATCHOPS_WITH_CUDA
  if (data && on_host && context.on_cuda()) {
    data = cuda::upload(context, static_cast<const int64_t*>(data), points.size[0]);
  }
#endif
  return Cloud::of(points, static_cast<const int64_t*>(data));
}

}  // namespace matchops::clouds
