// The GPU's spatial index: a k-d tree for each cloud of a batch, stored with up to 32 children a
// node so that a warp tests them at once. Its splits are medians, so it follows the density of a
// cloud, and neither outliers nor duplicates make it deeper.
//
//   root
//   ...           nodes over 32 nodes each, as many levels as it takes
//   groups        the two halves of each bucket
//   tiles         32 points that lie close together
//
// The whole GPU first deals a large cloud into buckets of about a thousand points (buckets.cu), and
// a block then splits each bucket into tiles (tiles.cu). Which points share a tile may change from
// run to run, but no result depends on it.
#pragma once

#include "clouds/shared/distance.h"
#include "common/arena.h"

namespace matchops::clouds {

constexpr int kTile = 32;

// The most points that a block splits at a time, in 32 KB of shared memory.
template <class W>
constexpr int kBlockPoints = 8192 / sizeof(W);

template <class W>
struct alignas(16) Node {
  Box<W> box;
  int lowest_index;  // among its points, so that a search can skip ties
  int count;         // of a tile's points

  static MATCHOPS_INLINE Node empty() { return {Box<W>::empty(), INT_MAX, 0}; }
};

// The tree of one sample. Nodes are numbered level by level, from the tiles up.
template <class W>
struct Tree {
  IndexedPoint<W>* points;  // kTile for each tile; past its count they are infinitely far
  Node<W>* nodes;
  Range* links;  // the children of each node above the tiles
  int tiles;     // of which some are empty
  Range top;     // the children of the root

  MATCHOPS_INLINE Range& children(int node) const { return links[node - tiles]; }
};

template <class W>
struct Index {
  Cloud cloud;
  int buckets, tiles, node_count;  // of a sample
  Range top;
  IndexedPoint<W>* points;
  Node<W>* nodes;
  Range* links;
  Bits<W>* reach;  // [B], for Scale::of
  // For building it. Buckets are dealt in rounds, each of which splits all parts of the one before.
  int rounds;
  IndexedPoint<W>* dealt;  // [B, tiles * kTile]: the points, bucket by bucket
  Range* parts[2];         // [B, buckets]: their places, after even and odd rounds from the last
  char* splits;            // [B, buckets] of buckets.cu's Split
  int* counters;           // [B, 2 * buckets]

  // Sizes the index of a cloud in up to three dimensions, and takes its memory.
  void take(Arena& arena, int64_t batch, const Cloud& of);

  MATCHOPS_INLINE Tree<W> tree(int64_t sample) const {
    return {points + sample * tiles * kTile, nodes + sample * node_count,
            links + sample * (node_count - tiles), tiles, top};
  }
};

// The indices of one or two clouds of each sample, which are built by the same launches.
template <class W>
struct Indices {
  int64_t batch;
  int count;
  Index<W> side[2];
  int* counters = nullptr;  // [batch], if the search that follows needs them set to zero
};

template <class W>
void build(const Context& context, const Indices<W>& indices);

// The steps of that.

constexpr int kSplitBytes = 16;
constexpr int kMinSamples = 16;  // for each of the parts into which a round splits one

template <class W>
void deal_into_buckets(const Context& context, const Indices<W>& indices);

template <class W>
void split_into_tiles(const Context& context, const Indices<W>& indices);

// For clouds that get no index: their reach as [2, B], in scratch memory.
template <class W>
const Bits<W>* measure_reach(const Context& context, const Clouds& clouds);

}  // namespace matchops::clouds
