// The search for a problem's fastest tiling.
#pragma once

#include "matching/correlation/tiling.h"

namespace matchops::correlation {

constexpr int64_t kMaxIndex = int64_t{1} << 30;  // keeps the sum of two indices within an int

// All that a tiling depends on. Only integers, so that it can be compared as bytes.
struct Request {
  int64_t batch, channels;
  Axis y, x;
  int element, volume_element;  // bytes
  int gathers;                  // 0 for forward
  Layout layout;
  int64_t slack;  // the most of any source
  cuda::DeviceInfo device;
};

// The fastest tiling, or nothing if none fits the device. Results are cached.
std::optional<Tiling> choose_tiling(const Request& request);

}  // namespace matchops::correlation
