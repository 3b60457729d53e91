// What the GPU keeps of a sample, in shared or global memory.
#pragma once

#include "clouds/emd/planes.h"
#include "common/integer.h"

namespace matchops::emd {

constexpr int kTile = 32;   // points
constexpr int kGroup = 32;  // tiles

template <class W>
struct alignas(16) PricedPoint {
  Point<W> at;
  Price<W> price;
};

// A tile or a group.
template <class W>
struct alignas(16) PricedBox {
  Box<W> box;
  Price<W> price;  // the least within it
  int note;        // for the step at hand
};

// A bidder that has work to do in the next step.
template <class W>
struct alignas(2 * sizeof(W)) Listed {
  int bidder;
  Price<W> offset;  // in a search: what turns an object's value into its distance
};

// The shortest path to an object that a search has found so far.
template <class W>
struct alignas(2 * sizeof(W)) Label {
  Price<W> distance;
  unsigned from : 31;    // the last bidder on the path
  unsigned pending : 1;  // whether the object's owner has yet to go on from that distance
};

// One cloud, padded to whole tiles and in the order of a k-d tree.
template <class W>
struct Side {
  PricedPoint<W>* points;
  PricedBox<W>*tiles, *groups;
  PricePlane<W>* planes;  // of the tiles
  Regression<W>* regressions;
  int* mates;    // places in the other cloud, or -1
  int* indices;  // in the cloud as it was given, for all its points
};

// Every array has a fixed size for each tile, so a kernel finds it with one multiplication.
template <class W>
class Memory {
  struct SideOfTile {
    PricedPoint<W> points[kTile];
    PricedBox<W> tile, group;
    PricePlane<W> plane;
    Regression<W> regression;
    int mates[kTile], indices[kTile];
  };

  struct OfTile {
    SideOfTile sides[2];
    Listed<W> lists[2][kTile];
    Label<W> labels[kTile];
    unsigned claims[kTile];
    double sum;
  };

 public:
  static MATCHOPS_INLINE int bytes_for(int points) {
    return round_up(ceil_div(points, kTile) * int(sizeof(OfTile)), 128);
  }

  MATCHOPS_INLINE Memory(char* base, int size) : base_(base), size_(size), count_(size) {}

  // From now on each side holds one in so many of its cloud's points.
  MATCHOPS_INLINE void thin_out(int stride) { count_ = ceil_div(size_, stride); }

  MATCHOPS_INLINE int size() const { return size_; }  // of a whole cloud
  MATCHOPS_INLINE int count() const { return count_; }
  MATCHOPS_INLINE int tiles() const { return ceil_div(unsigned(count_), kTile); }
  MATCHOPS_INLINE int groups() const { return ceil_div(unsigned(count_), kTile * kGroup); }

  MATCHOPS_INLINE Side<W> side(int which) const {
    const int first = which * sizeof(SideOfTile);
    return {at<PricedPoint<W>>(first),
            at<PricedBox<W>>(first + offsetof(SideOfTile, tile)),
            at<PricedBox<W>>(first + offsetof(SideOfTile, group)),
            at<PricePlane<W>>(first + offsetof(SideOfTile, plane)),
            at<Regression<W>>(first + offsetof(SideOfTile, regression)),
            at<int>(first + offsetof(SideOfTile, mates)),
            at<int>(first + offsetof(SideOfTile, indices))};
  }

  MATCHOPS_INLINE Listed<W>* list(int which) const {
    return at<Listed<W>>(offsetof(OfTile, lists) + which * kTile * sizeof(Listed<W>));
  }
  MATCHOPS_INLINE Label<W>* labels() const { return at<Label<W>>(offsetof(OfTile, labels)); }
  // The strongest claim on each point in the step at hand, and otherwise zero.
  MATCHOPS_INLINE unsigned* claims() const { return at<unsigned>(offsetof(OfTile, claims)); }
  MATCHOPS_INLINE double* sums() const { return at<double>(offsetof(OfTile, sum)); }

 private:
  template <class T>
  MATCHOPS_INLINE T* at(unsigned offset) const {
    return reinterpret_cast<T*>(base_ + offset * ceil_div(unsigned(size_), kTile));
  }

  char* base_;
  int size_, count_;
};

}  // namespace matchops::emd
