// Nearest points on the CPU, in a k-d tree.
//
// Both clouds have a tree. Points that follow each other in their own tree lie close together, so a
// packet of them, with a lane for each, walks the other tree at once. It skips a node if no lane
// can find a better point there.
// Why: a search for one point at a time spends most of its time on mispredicted branches.
#include <numeric>

#include "clouds/nearest/params.h"
#include "clouds/shared/kd_tree.h"

namespace matchops::nearest {
namespace {

using clouds::KdTree;
using clouds::TreeNode;

constexpr int kTask = 256;  // points

template <class W, int kBytes>
class Packet {
  using Simd = cpu::Simd<W, kBytes>;
  using Vector = typename Simd::Vector;
  using Integers = decltype(Vector{} < Vector{});
  static constexpr int kVectors = 2;

 public:
  static constexpr int kPoints = kVectors * Simd::kLanes;

  // Lanes past `count` repeat the last point.
  Packet(const IndexedPoint<W>* points, int count) {
    W axes[3][kPoints];
    for (int i = 0; i < kPoints; ++i) {
      const Point<W>& point = points[std::min(i, count - 1)].at;
      axes[0][i] = point.x, axes[1][i] = point.y, axes[2][i] = point.z;
    }
    for (int v = 0; v < kVectors; ++v) {
      const auto axis = [&](int i) { return Simd::load(axes[i] + v * Simd::kLanes); };
      at_[v] = {axis(0), axis(1), axis(2)};
      squares_[v] = Vector{} + W(INFINITY);
      indices_[v] = Integers{};
    }
  }

  void search(const KdTree<W>& tree) {
    int stack[32] = {1}, pending = 1;  // a tree has fewer levels than an int has bits
    while (pending) {
      const int number = stack[--pending];
      const TreeNode<W>& node = tree.nodes[number];
      Integers needs[kVectors];
      if (!find_lanes_that_need(node, needs)) continue;
      if (tree.is_leaf(node)) {
        scan(tree.points + node.begin, tree.points + node.end);
        continue;
      }
      const int first = 2 * number + nearer_child(tree.nodes + 2 * number, needs);
      stack[pending++] = first ^ 1;
      stack[pending++] = first;
    }
  }

  W square(int lane) const { return squares_[lane / Simd::kLanes][lane % Simd::kLanes]; }
  int index(int lane) const { return int(indices_[lane / Simd::kLanes][lane % Simd::kLanes]); }

 private:
  static int total(const Integers& numbers) { return int(cpu::sum(numbers)); }

  template <class Coordinate>
  Vector square_to(int v, const Point<Coordinate>& point) const {
    const Point<Vector> apart{at_[v].x - point.x, at_[v].y - point.y, at_[v].z - point.z};
    return apart.dot(apart);
  }

  // This is the distance to the box's nearest point, and is rounded like any other. So no point in
  // the box comes out nearer.
  Vector square_to(int v, const Box<W>& box) const {
    const auto clamp = [](const Vector& at, W low, W high) {
      const Vector above = at < low ? Vector{} + low : at;
      return above > high ? Vector{} + high : above;
    };
    return square_to(v, Point<Vector>{clamp(at_[v].x, box.low.x, box.high.x),
                                      clamp(at_[v].y, box.low.y, box.high.y),
                                      clamp(at_[v].z, box.low.z, box.high.z)});
  }

  // -1 in the lanes whose best point so far is farther, or as far and has a higher index. Squares
  // order as their bits do, so one comparison decides both.
  Integers improves(int v, const Vector& square, const Integers& index) const {
    return Integers(square) + (index < indices_[v]) < Integers(squares_[v]);
  }

  // Sets `needs` to -1 in the lanes that a node may improve. Returns whether there are any.
  bool find_lanes_that_need(const TreeNode<W>& node, Integers (&needs)[kVectors]) const {
    Integers all{};
    MATCHOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      all += needs[v] = improves(v, square_to(v, node.box), Integers{} + node.lowest_index);
    }
    return total(all) != 0;
  }

  // 0 or 1, by a vote among the lanes that need the parent. An outlier in the packet therefore
  // steers the search once the others are done. Among duplicates the lowest index comes first,
  // after which all the rest are skipped.
  int nearer_child(const TreeNode<W>* children, const Integers (&needs)[kVectors]) const {
    Integers votes{};
    MATCHOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vector first = square_to(v, children[0].box), second = square_to(v, children[1].box);
      votes += ((first < second) - (second < first)) & needs[v];
    }
    const int lead = total(votes);
    return lead ? lead > 0 : children[1].lowest_index < children[0].lowest_index;
  }

  // A leaf's points are in the order of their indices, so within it the first of equals wins.
  void scan(const IndexedPoint<W>* point, const IndexedPoint<W>* end) {
    Vector least[kVectors];
    Integers found[kVectors] = {};
    for (Vector& square : least) square = Vector{} + W(INFINITY);
    for (; point < end; ++point) {
      MATCHOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vector square = square_to(v, point->at);
        found[v] = square < least[v] ? Integers{} + point->index : found[v];
        least[v] = square < least[v] ? square : least[v];
      }
    }
    MATCHOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      indices_[v] = improves(v, least[v], found[v]) ? found[v] : indices_[v];
      squares_[v] = least[v] < squares_[v] ? least[v] : squares_[v];
    }
  }

  Point<Vector> at_[kVectors];
  Vector squares_[kVectors];  // to the nearest point so far
  Integers indices_[kVectors];
};

template <class W>
void run(const Context& context, ForwardParams p) {
  // Beside a smaller cloud than this, comparing all pairs takes less time than building the trees.
  const int least_points = 128 * (cpu::vector_bytes() / sizeof(W)) / p.ways;
  const clouds::Sample<W>* samples = clouds::measure_samples<W>(context, p);
  const clouds::KdTrees<W> trees(context, p, samples, 0, least_points);
  if (p.cost) p.distance = context.scratch<W>(p.batch * p.row());
  const int x_tasks = ceil_div(p.side[0].size, kTask);
  const int tasks = x_tasks + (p.ways - 1) * ceil_div(p.side[1].size, kTask);
  cpu::parallel_for(context, p.batch * tasks, [&](auto bytes, int64_t sample, int) {
    using Packet = Packet<W, bytes>;
    const int task = int(peel(sample, tasks)), way = task >= x_tasks;
    const KdTree<W> own = trees.tree(sample, way), other = trees.tree(sample, !way);
    const int begin = (task - way * x_tasks) * kTask;
    const int end = std::min(begin + kTask, p.side[way].size);
    const int last = std::clamp(own.count, begin, end);
    for (int first = begin; first < last; first += Packet::kPoints) {
      const int count = std::min(Packet::kPoints, last - first);
      Packet packet(own.points + first, count);
      packet.search(other);
      for (int i = 0; i < count; ++i) {
        const W distance = samples[sample].scale.distance(packet.square(i), p.squared);
        p.write(sample, way, own.points[first + i].index, distance, packet.index(i));
      }
    }
    for (int i = last; i < end; ++i) p.write_none<W>(sample, way, i, samples[sample].state);
  });
  cpu::parallel_for(context, p.cost ? p.batch : 0, [&](auto, int64_t sample, int) {
    static_cast<W*>(p.cost)[sample] = p.chamfer<W>(sample, samples[sample].state, [&](int way) {
      const W* distances = static_cast<W*>(p.distance) + p.place(sample, way, 0);
      return std::accumulate(distances, distances + p.side[way].size, 0.0);
    });
  });
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
  record("nearest.cpu");
}

}  // namespace matchops::nearest
