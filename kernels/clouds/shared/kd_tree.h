// A balanced k-d tree for each cloud of a batch, on the CPU.
//
// A node's points are split at their median along the longest side of their box, so the tree
// follows the density of the cloud, and no outlier or collapsed cloud makes it deeper. Splits fall
// on multiples of kLeafPoints, so every leaf but the last is full.
//
//              1               Node n has the children 2 n and 2 n + 1.
//         2         3          With L leaves, node j of level l has those from j L / 2^l up to
//       4   5     6    7       (j + 1) L / 2^l. A node with one leaf has no children.
//                    14 15
//     | a | b | c | d | e |    the sorted points, here in five leaves
#pragma once

#include <algorithm>
#include <climits>

#include "clouds/shared/cpu_samples.h"
#include "common/arena.h"
#include "common/cpu.h"
#include "common/integer.h"

namespace matchops::clouds {

constexpr int kLeafPoints = 64;

template <class W>
struct TreeNode {
  Box<W> box;
  int begin, end;    // its range of the sorted points
  int lowest_index;  // of those points in their cloud
};

template <class W>
struct KdTree {
  IndexedPoint<W>* points;  // within a leaf, in the order of their indices
  TreeNode<W>* nodes;       // the root is nodes[1]
  int count;                // of points
  bool single_leaf;         // whether the points stay as they are, however many

  static int64_t node_count(int points) { return int64_t{2} << depth_for(points); }

  int depth() const { return single_leaf ? 0 : depth_for(count); }
  bool is_leaf(const TreeNode<W>& node) const {
    return single_leaf || node.end - node.begin <= kLeafPoints;
  }

  // Fills in node j of a level, and orders its points. The level above must be complete.
  void build_node(int level, int j) const {
    TreeNode<W>& node = nodes[(1 << level) + j];
    node = {Box<W>::empty(), boundary(level, j), boundary(level, j + 1), INT_MAX};
    IndexedPoint<W>*first = points + node.begin, *last = points + node.end;
    for (const IndexedPoint<W>* point = first; point < last; ++point) {
      node.box.include(Box<W>::of(point->at));
      node.lowest_index = std::min(node.lowest_index, point->index);
    }
    if (single_leaf) return;
    if (is_leaf(node)) {
      return std::sort(first, last, [](auto& a, auto& b) { return a.index < b.index; });
    }
    constexpr W Point<W>::* kAxes[] = {&Point<W>::x, &Point<W>::y, &Point<W>::z};
    const auto axis = kAxes[node.box.longest_axis()];
    std::nth_element(first, points + boundary(level + 1, 2 * j + 1), last,
                     [axis](auto& a, auto& b) { return a.at.*axis < b.at.*axis; });
  }

 private:
  static int depth_for(int points) { return ceil_log2(ceil_div(points, kLeafPoints)); }

  int boundary(int level, int j) const {
    const int64_t leaf = int64_t{j} * ceil_div(count, kLeafPoints) >> level;
    return int(std::min<int64_t>(leaf * kLeafPoints, count));
  }
};

// The trees of every sample's scaled clouds, in scratch memory.
template <class W>
class KdTrees {
 public:
  // Builds those of both clouds, or with `first_side` 1 only those of y. A sample in which either
  // cloud has fewer than `least_points` gets trees of a single leaf.
  KdTrees(const Context& context, const Clouds& clouds, const Sample<W>* samples, int first_side,
          int least_points = 0)
      : clouds_(clouds), samples_(samples), least_points_(least_points) {
    Arena::allocate(context, [&](Arena& arena) {
      for (int side = first_side; side < 2; ++side) {
        const int size = clouds.side[side].size;
        arena.take(points_[side], clouds.batch * size);
        arena.take(nodes_[side], clouds.batch * KdTree<W>::node_count(size));
      }
    });
    const int sides = 2 - first_side;
    const auto numbered = [&](int64_t n) { return tree(n / sides, first_side + n % sides); };
    cpu::parallel_for(context, sides * clouds.batch,
                      [&](auto, int64_t n, int) { read(n / sides, first_side + n % sides); });
    int depth = 0;
    for (int64_t n = 0; n < sides * clouds.batch; ++n) depth = std::max(depth, numbered(n).depth());
    if (depth > 0) record("clouds.kd_tree");
    for (int level = 0; level <= depth; ++level) {
      cpu::parallel_for(context, sides * clouds.batch << level, [&](auto, int64_t task, int) {
        const KdTree<W> one = numbered(task >> level);
        if (level <= one.depth()) one.build_node(level, int(task & ((1 << level) - 1)));
      });
    }
  }

  // It is empty unless the sample is valid.
  KdTree<W> tree(int64_t sample, int side) const {
    const int size = clouds_.side[side].size;
    const bool valid = samples_[sample].state == State::valid;
    const int fewer = std::min(clouds_.side[0].length(sample), clouds_.side[1].length(sample));
    return {points_[side] + sample * size, nodes_[side] + sample * KdTree<W>::node_count(size),
            valid ? clouds_.side[side].length(sample) : 0, !valid || fewer < least_points_};
  }

 private:
  void read(int64_t sample, int side) const {
    const KdTree<W> one = tree(sample, side);
    for (int i = 0; i < one.count; ++i) {
      one.points[i] = {clouds_.side[side].point<W>(sample, i) * samples_[sample].scale.factor, i};
    }
  }

  const Clouds& clouds_;
  const Sample<W>* samples_;
  int least_points_;
  IndexedPoint<W>* points_[2];
  TreeNode<W>* nodes_[2];
};

}  // namespace matchops::clouds
