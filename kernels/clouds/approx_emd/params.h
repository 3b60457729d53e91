// The approximate matching of Fan, Su and Guibas (2017), without its plan in memory.
//
// Each point of x has mass L to send, and each of y can take R. At each of ten levels, with
// E = exp(-tau * d^2), three sums over all pairs move what they can:
//   u = L / (1e-9 + E R);   s = R * (E' u);   v = R * min(1, R / (s + 1e-9));
//   plan += diag(u) E diag(v);   L -= u * (E v);   R -= s.
// A sweep over x ends one level (E v) and starts the next (E R), and a sweep over y lies between
// two of those. The cost and the gradients are summed on the way. Most pairs are never visited:
// both clouds are sorted into compact tiles, a tile leaves out the points for which E vanishes, and
// points of y drop out as they fill up.
//
// The levels are fixed lengths, which suit clouds of about unit size. Others are scaled (scale.h).
#pragma once

#include "clouds/shared/cloud.h"
#include "common/context.h"

namespace matchops::approx_emd {

using clouds::Box;
using clouds::Cloud;
using clouds::Point;

constexpr int kLevels = 10;
constexpr int kTile = 32;  // points

// The tau of a level: 4^7 down to 4^-1, and then 0.
MATCHOPS_INLINE float tau(int level) {
  return level < kLevels - 1 ? float(1 << 2 * (8 - level)) / 4 : 0;
}

// E = 2^(rate * d^2).
template <class W>
MATCHOPS_INLINE W rate_of(int level) {
  return W(-1.4426950408889634) * tau(level);
}

// All results are dense and of the Wide type of the clouds, and any of them may be null.
struct ForwardParams {
  int64_t batch;
  Cloud x, y;
  bool squared;
  bool classic;  // as Fan's code: masses are rounded down to whole numbers, and nothing is scaled
  int levels;    // how many of them move mass
  void* cost;    // [B]
  void *grad_x, *grad_y;  // of the cost, shaped as the clouds
  void* plan;             // [B, N, M]
};

// One cloud's gradient, from the slopes that forward has found: out[b] = grad[b] * slopes[b].
struct BackwardParams {
  int64_t batch, numbers;  // `numbers` is per sample: N * D
  const void* grad;        // [B], of the Wide type of `dtype`
  int64_t grad_stride;
  const void* slopes;  // [B, numbers], dense, of that type too
  void* out;           // [B, numbers], dense
  DType dtype;         // of `out`

  // A slope of zero, as for padding and beside an empty cloud, stays zero whatever `grad` is.
  template <class T>
  MATCHOPS_INLINE void write(int64_t sample, int64_t number) const {
    const Wide<T> factor = static_cast<const Wide<T>*>(grad)[sample * grad_stride];
    const Wide<T> slope = static_cast<const Wide<T>*>(slopes)[sample * numbers + number];
    static_cast<T*>(out)[sample * numbers + number] = narrow<T>(slope == 0 ? 0 : factor * slope);
  }
};

void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);
void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);

}  // namespace matchops::approx_emd
