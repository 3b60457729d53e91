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
#pragma once

#include "common/clouds/cloud.h"
#include "common/context.h"

namespace matchops::approx_emd {

using clouds::Box;
using clouds::Cloud;
using clouds::Point;

constexpr int kLevels = 10;
constexpr int kTile = 32;  // points

// 4^7 down to 4^-1, and then 0.
MATCHOPS_INLINE float tau(int level) {
  return level < kLevels - 1 ? float(1 << 2 * (8 - level)) / 4 : 0;
}

// E = 2^(rate * d^2).
template <class W>
MATCHOPS_INLINE W rate_of(int level) {
  return W(-1.4426950408889634) * tau(level);
}

// All results are dense and of the Wide type of the clouds, and any of them may be null.
struct Problem {
  int64_t batch;
  Cloud x, y;
  bool squared;
  void* cost;             // [B]
  void *grad_x, *grad_y;  // of the cost, shaped as the clouds
  void* plan;             // [B, N, M]
};

void run_on_cpu(const Context& context, const Problem& problem);
void run_on_cuda(const Context& context, const Problem& problem);

}  // namespace matchops::approx_emd
