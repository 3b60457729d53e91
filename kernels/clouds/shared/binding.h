// What the bindings of the point-cloud operators share.
#pragma once

#include "clouds/shared/cloud.h"
#include "common/binding.h"

namespace matchops::clouds {

// A dense int64 for each sample, which comes on the device or on the host. Null stays null.
inline const int64_t* on_device(const Context& context, const Tensor& values, bool on_host) {
  const auto* data = static_cast<const int64_t*>(values.data);
#ifdef MATCHOPS_WITH_CUDA
  if (data && on_host && context.on_cuda()) return cuda::upload(context, data, values.size[0]);
#endif
  return data;
}

inline Cloud cloud_of(const Context& context, const Tensor& points, const Tensor& lengths,
                      bool on_host) {
  return Cloud::of(points, on_device(context, lengths, on_host));
}

inline Clouds clouds_of(const Context& context, const Tensor& x, const Tensor& y,
                        const Tensor& x_lengths, const Tensor& y_lengths, bool x_on_host,
                        bool y_on_host, bool squared) {
  return {x.size[0],
          {cloud_of(context, x, x_lengths, x_on_host), cloud_of(context, y, y_lengths, y_on_host)},
          squared};
}

}  // namespace matchops::clouds
