// The three products between the 2 x 2 pixels of a quad and a run of cells.
//
// A vector holds adjacent channels, and each one that is loaded serves all four pixels. Why so few:
// their windows' box is hardly larger than one window, so that little of a product is wasted, where
// with a lane for each of 8 or 16 pixels half of it is.
#pragma once

#include "common/cpu.h"
#include "common/integer.h"

namespace matchops::lookup {

constexpr int kQuad = 4;
constexpr int kPadding = 16;  // channels are padded with zeros to a multiple of it

// A number for each pixel of a quad.
template <class W>
using PerPixel = typename cpu::Simd<W, kQuad * sizeof(W)>::Vector;

template <class W, int kBytes>
class Products {
  using Simd = cpu::Simd<W, std::max<int>(kBytes, sizeof(PerPixel<W>))>;
  using Vector = typename Simd::Vector;
  static constexpr int kLanes = Simd::kLanes;
  // Sums that each pixel keeps in registers.
  static constexpr int kSums = kBytes == 64 ? 4 : sizeof(Vector) > kBytes ? 1 : 3;

 public:
  static constexpr int kCellsAtOnce = kSums;

  W* pixels[kQuad];  // their channels
  int channels;      // padded

  // Cell k of a run begins at cells + offsets[k]. Here `count` is a multiple of kCellsAtOnce.
  void dots(const W* cells, const int64_t* offsets, int count, PerPixel<W>* to) const {
    for (int first = 0; first < count; first += kSums) {
      Vector sums[kSums][kQuad] = {};
      for (int64_t c = 0; c < channels; c += kLanes) {
        Vector of_cells[kSums];
        each<kSums>([&](int k) { of_cells[k] = Simd::load(cells + offsets[first + k] + c); });
        each<kQuad>([&](int i) {
          const Vector of_pixel = Simd::load(pixels[i] + c);
          each<kSums>([&](int k) { sums[k][i] += of_pixel * of_cells[k]; });
        });
      }
      each<kSums>([&](int k) { to[first + k] = totals(sums[k]); });
    }
  }

  // Adds the weighted cells to the pixels.
  void gather(const W* cells, const int64_t* offsets, int count, const PerPixel<W>* weights) const {
    for_each_block([&](int c, auto vectors) {
      Vector sums[kQuad][vectors];
      each<kQuad, vectors>([&](int i, int v) { sums[i][v] = load(pixels[i] + c, v); });
      for (int k = 0; k < count; ++k) {
        const W *cell = cells + c + offsets[k], *weight = reinterpret_cast<const W*>(weights + k);
        each<kQuad, vectors>([&](int i, int v) { sums[i][v] += weight[i] * load(cell, v); });
      }
      each<kQuad, vectors>([&](int i, int v) { store(pixels[i] + c, v, sums[i][v]); });
    });
  }

  // Adds the weighted pixels to the cells.
  void scatter(W* cells, const int64_t* offsets, int count, const PerPixel<W>* weights) const {
    for_each_block([&](int c, auto vectors) {
      Vector of_pixels[kQuad][vectors];
      each<kQuad, vectors>([&](int i, int v) { of_pixels[i][v] = load(pixels[i] + c, v); });
      for (int k = 0; k < count; ++k) {
        W* cell = cells + c + offsets[k];
        const W* weight = reinterpret_cast<const W*>(weights + k);
        Vector sums[vectors];
        each<vectors>([&](int v) { sums[v] = load(cell, v); });
        each<kQuad, vectors>([&](int i, int v) { sums[v] += weight[i] * of_pixels[i][v]; });
        each<vectors>([&](int v) { store(cell, v, sums[v]); });
      }
    });
  }

 private:
  static Vector load(const W* from, int v) { return Simd::load(from + v * kLanes); }
  static void store(W* to, int v, const Vector& vector) { Simd::store(to + v * kLanes, vector); }

  template <int kCount, class Body>
  static void each(Body&& body) {
    MATCHOPS_UNROLL
    for (int i = 0; i < kCount; ++i) body(i);
  }

  template <int kOuter, int kInner, class Body>
  static void each(Body&& body) {
    each<kOuter>([&](int i) { each<kInner>([&](int j) { body(i, j); }); });
  }

  // Calls body(first channel, vectors), the second being an integral_constant.
  template <int kVectors = kSums, class Body>
  void for_each_block(Body&& body, int c = 0) const {
    for (; c + kVectors * kLanes <= channels; c += kVectors * kLanes) {
      body(c, std::integral_constant<int, kVectors>{});
    }
    if constexpr (kVectors > 1) for_each_block<(kVectors + 1) / 2>(body, c);
  }

  // The sum of each vector's lanes.
  static PerPixel<W> totals(const Vector (&vectors)[kQuad]) {
    PerPixel<W> s[kQuad];
    each<kQuad>([&](int i) {
      const Vector& v = vectors[i];
      s[i] = PerPixel<W>{v[0], v[1], v[2], v[3]};
      each<kLanes / 4 - 1>([&](int part) {
        const int at = 4 * part + 4;
        s[i] += PerPixel<W>{v[at], v[at + 1], v[at + 2], v[at + 3]};
      });
    });
    const auto pairs = [](const PerPixel<W>& a, const PerPixel<W>& b) {
      return PerPixel<W>{a[0], a[2], b[0], b[2]} + PerPixel<W>{a[1], a[3], b[1], b[3]};
    };
    return pairs(pairs(s[0], s[1]), pairs(s[2], s[3]));
  }
};

}  // namespace matchops::lookup
