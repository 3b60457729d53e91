// Farthest points on the CPU, with a task for each cloud.
//
// A step updates the clearances a block of 64 points at a time. In a large cloud the blocks are the
// leaves of a k-d tree whose nodes keep their farthest point, and a step skips every node whose box
// is no nearer than that point's clearance.
#include <optional>

#include "clouds/farthest/params.h"
#include "clouds/shared/cpu_blocks.h"

namespace matchops::farthest {
namespace {

using clouds::KdTree;
using clouds::kLeafPoints;

// Clearances are numbers here, with kTaken below all others.
template <class W>
struct Farthest {
  W clearance;
  int index, place;

  bool beats(const Farthest& other) const {
    return clearance > other.clearance || (clearance == other.clearance && index < other.index);
  }
};

// Lowers a block's clearances to squares(i) of each vector, and raises `most` to them.
template <class Simd, class W, class Squares>
void lower(W* clearances, typename Simd::Vector& most, Squares&& squares) {
  MATCHOPS_UNROLL
  for (int i = 0; i < kLeafPoints; i += Simd::kLanes) {
    const auto square = squares(i), before = Simd::load(clearances + i);
    const auto after = square < before ? square : before;
    Simd::store(clearances + i, after);
    most = after > most ? after : most;
  }
}

// The first place whose clearance is the largest of the lanes of `most`.
template <class Simd, class W>
int first_largest(const W* clearances, const typename Simd::Vector& most) {
  const W largest = cpu::fold(most, [](auto a, auto b) { return clouds::larger(a, b); });
  for (int i = 0;; i += Simd::kLanes) {
    const uint32_t found = cpu::lanes_at_most(-Simd::load(clearances + i), -largest);
    if (found) return i + __builtin_ctz(found);
  }
}

template <class Simd, class W>
void sample_all(const ForwardParams& p, int64_t sample, int picks, const W* blocks, W* clearances) {
  using Vector = typename Simd::Vector;
  const int length = p.cloud.length(sample), dims = p.cloud.dims;
  int taken = int(p.start_of(sample));
  for (int done = 0; done < picks; ++done) {
    p.index[sample * p.count + done] = taken;
    clearances[taken] = kTaken;
    const W* point =
        blocks + int64_t{taken / kLeafPoints} * kLeafPoints * dims + taken % kLeafPoints;
    const auto pass = [&](auto&& squares) {
      Vector most = Vector{} + W(kTaken);
      for (int first = 0; first < length; first += kLeafPoints) {
        const W* block = blocks + int64_t{first} * dims;
        lower<Simd>(clearances + first, most, [&](int i) { return squares(block + i); });
      }
      return first_largest<Simd>(clearances, most);
    };
    if (dims == 3) {
      const Point<W> at{point[0], point[kLeafPoints], point[2 * kLeafPoints]};
      taken = pass([&](const W* points) { return clouds::squares_to<Simd>(at, points); });
      continue;
    }
    taken = pass([&](const W* points) {
      Vector square{};
      for (int axis = 0; axis < dims; ++axis) {
        const Vector apart = Simd::load(points + axis * kLeafPoints) - point[axis * kLeafPoints];
        square += apart * apart;
      }
      return square;
    });
  }
}

template <class Simd, class W>
void sample_in_tree(const ForwardParams& p, int64_t sample, int picks, const KdTree<W>& tree,
                    const W* blocks, W* clearances, Farthest<W>* of_nodes) {
  std::fill_n(of_nodes, KdTree<W>::node_count(tree.count), Farthest<W>{INFINITY});
  int place = 0;
  while (tree.points[place].index != p.start_of(sample)) ++place;
  for (int done = 0; done < picks; ++done, place = of_nodes[1].place) {
    const IndexedPoint<W> taken = tree.points[place];
    p.index[sample * p.count + done] = taken.index;
    clearances[place] = kTaken;
    // Depth first. The way from node n leads down to 2 n, across to n + 1, or up to n / 2.
    for (int number = 1;;) {
      const auto& node = tree.nodes[number];
      if (inside(place - node.begin, node.end - node.begin) ||
          clouds::square_to(taken.at, node.box) < of_nodes[number].clearance) {
        if (!tree.is_leaf(node)) {
          number *= 2;
          continue;
        }
        auto most = typename Simd::Vector{} + W(kTaken);
        lower<Simd>(clearances + node.begin, most, [&](int i) {
          return clouds::squares_to<Simd>(taken.at, blocks + 3 * node.begin + i);
        });
        const int best = node.begin + first_largest<Simd>(clearances + node.begin, most);
        of_nodes[number] = {clearances[best], tree.points[best].index, best};
      }
      for (; number % 2 && number > 1; number /= 2) {
        of_nodes[number / 2] = of_nodes[number - of_nodes[number - 1].beats(of_nodes[number])];
      }
      if (number == 1) break;
      ++number;
    }
  }
}

template <class W>
void run(const Context& context, const ForwardParams& p) {
  // Building the tree takes about as long as 500 passes over the cloud.
  const bool with_tree = p.cloud.dims <= 3 && p.cloud.size > 4096 && p.count > 512;
  const clouds::Clouds twice{p.batch, {p.cloud, p.cloud}};
  const clouds::Sample<W>* samples = clouds::measure_samples<W>(context, twice);
  std::optional<clouds::KdTrees<W>> trees;
  if (with_tree) trees.emplace(context, twice, samples, 1);
  const clouds::Blocks<W> blocks(context, twice, samples, trees ? &*trees : nullptr);
  const int padded = round_up(p.cloud.size, kLeafPoints);
  const cpu::PerWorker<W> clearances(context, p.batch, padded);
  const cpu::PerWorker<Farthest<W>> of_nodes(context, p.batch,
                                             with_tree ? KdTree<W>::node_count(p.cloud.size) : 0);
  cpu::parallel_for(context, p.batch, [&](auto bytes, int64_t sample, int worker) {
    using Simd = cpu::Simd<W, bytes>;
    const int picks = p.picks(sample, samples[sample].scale.finite);
    std::fill_n(p.index + sample * p.count + picks, p.count - picks, -1);
    if (picks == 0) return;
    W* mine = clearances[worker];
    std::fill(std::fill_n(mine, p.cloud.length(sample), W(INFINITY)), mine + padded, W(kTaken));
    if (with_tree) {
      sample_in_tree<Simd>(p, sample, picks, trees->tree(sample, 1), blocks.at(sample, 0), mine,
                           of_nodes[worker]);
    } else {
      sample_all<Simd>(p, sample, picks, blocks.at(sample, 0), mine);
    }
  });
  record(with_tree ? "farthest.cpu_tree" : "farthest.cpu_dense");
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::farthest
