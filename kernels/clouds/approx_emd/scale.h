// The power of two by which a sample's clouds are scaled, for the CPU and the GPU.
#pragma once

#include "clouds/approx_emd/params.h"

namespace matchops::approx_emd {

// Sums over the points of both clouds. They are measured from the first point of x, so that the
// variance does not cancel where the clouds lie far from the origin.
struct Moments {
  double x, y, z, squares;

  // The moments of every step-th point from `first` on. Neither cloud may be empty.
  template <class W>
  static MATCHOPS_INLINE Moments of(const ForwardParams& p, int64_t sample, int first, int step) {
    const Point<W> pivot = p.x.point<W>(sample, 0);
    Moments sums{};
    const auto add = [&](const Cloud& cloud) {
      for (int i = first, length = cloud.length(sample); i < length; i += step) {
        const Point<W> at = cloud.point<W>(sample, i);
        const Point<double> apart{double(at.x) - pivot.x, double(at.y) - pivot.y,
                                  double(at.z) - pivot.z};
        sums = {sums.x + apart.x, sums.y + apart.y, sums.z + apart.z,
                sums.squares + apart.dot(apart)};
      }
    };
    add(p.x), add(p.y);
    return sums;
  }

  // 1 if the root-mean-square distance of `count` points from their centre is from 0.1 to 8, or
  // is zero or not finite. Otherwise what brings that distance into [0.5, 1).
  template <class W>
  MATCHOPS_INLINE W scale(int count) const {
    const double share = 1.0 / count;
    const Point<double> centre{x * share, y * share, z * share};
    const double radius = std::sqrt(squares * share - centre.dot(centre));
    if (!(radius > 0 && radius < INFINITY) || (radius >= 0.1 && radius <= 8)) return 1;
    constexpr int kMaxExponent =
        sizeof(W) == 4 ? 126 : 1022;  // so that the reciprocal is exact too
    int exponent;
    frexp(radius, &exponent);
    return W(ldexp(1.0, -exponent < kMaxExponent ? -exponent : kMaxExponent));
  }
};

// Exact, unless a coordinate would overflow. That is then one which all points have in common.
template <class W>
MATCHOPS_INLINE Point<W> scaled(const Point<W>& point, W scale) {
  const W limit = Point<W>::kLimit;
  const auto limited = [&](W at) {
    return clouds::larger(clouds::smaller(at * scale, limit), -limit);
  };
  return {limited(point.x), limited(point.y), limited(point.z)};
}

}  // namespace matchops::approx_emd
