// k points for each query on the CPU: from a k-d tree, or from all pairs where that does not serve.
//
// Either way vectors compare a query with a block of 64 points, and only those that are as near as
// its k-th so far are then inserted into its sorted list.
#include <optional>

#include "clouds/neighbours/params.h"
#include "clouds/shared/cpu_blocks.h"

namespace matchops::neighbours {
namespace {

using clouds::Blocks;
using clouds::KdTree;
using clouds::kLeafPoints;

constexpr int kTask = 64, kTogether = 4;  // queries

template <class W, class Goal, int kBytes>
class List {
  using Simd = cpu::Simd<W, kBytes>;
  using Entry = typename Goal::Entry;

 public:
  void start(const Goal& goal, Entry* entries) {
    goal_ = &goal, entries_ = entries, count_ = 0, worst = Entry::none();
  }

  // `squares` are those of a block, whose point i has index_of(i).
  template <class IndexOf>
  void offer(const W* squares, int count, IndexOf&& index_of) {
    const auto limit = typename Simd::Vector{} + reach();
    uint64_t near = 0;
    MATCHOPS_UNROLL
    for (int i = 0; i < kLeafPoints; i += Simd::kLanes) {
      near |= uint64_t{cpu::lanes_at_most(Simd::load(squares + i), limit)} << i;
    }
    for (near &= ~uint64_t{0} >> (kLeafPoints - count); near; near &= near - 1) {
      const int i = __builtin_ctzll(near);
      if (const Entry entry = goal_->entry(squares[i], index_of(i)); entry < worst) insert(entry);
    }
  }

  void write(int64_t place) const {
    for (int slot = 0; slot < goal_->p.k; ++slot) {
      goal_->write(place + slot, slot < count_ ? entries_[slot] : Entry::none());
    }
  }

  Entry worst;  // the k-th

 private:
  // The largest square that may still count.
  W reach() const {
    if constexpr (std::is_same_v<Entry, Hit>) {
      return goal_->limit;
    } else {
      return bit_cast<W>(worst.square);
    }
  }

  void insert(const Entry& entry) {
    const int k = goal_->p.k;
    int slot = std::min(count_, k - 1);
    for (; slot > 0 && entry < entries_[slot - 1]; --slot) entries_[slot] = entries_[slot - 1];
    entries_[slot] = entry;
    count_ += count_ < k;
    if (count_ == k) worst = entries_[k - 1];
  }

  const Goal* goal_;
  Entry* entries_;
  int count_;
};

template <class W, class Goal, int kBytes>
void search_tree(const Goal& goal, const KdTree<W>& tree, const W* blocks, const Point<W>& query,
                 List<W, Goal, kBytes>& list) {
  using Simd = cpu::Simd<W, kBytes>;
  struct Pending {
    typename Goal::Entry bound;
    int number;
  };
  const auto pending = [&](int number) {
    const auto& node = tree.nodes[number];
    return Pending{goal.bound(clouds::square_to(query, node.box), node.lowest_index), number};
  };
  Pending stack[32] = {pending(1)};  // a tree has fewer levels than an int has bits
  for (int depth = 1; depth;) {
    Pending next = stack[--depth];
    while (next.bound < list.worst) {
      const auto& node = tree.nodes[next.number];
      if (tree.is_leaf(node)) {
        W squares[kLeafPoints];
        MATCHOPS_UNROLL
        for (int i = 0; i < kLeafPoints; i += Simd::kLanes) {
          Simd::store(squares + i, clouds::squares_to<Simd>(query, blocks + 3 * node.begin + i));
        }
        list.offer(squares, node.end - node.begin,
                   [&](int i) { return tree.points[node.begin + i].index; });
        break;
      }
      const Pending children[2] = {pending(2 * next.number), pending(2 * next.number + 1)};
      const bool second_first = children[1].bound < children[0].bound;
      next = children[second_first];
      stack[depth++] = children[!second_first];
    }
  }
}

// `queries` is [dims][kTogether], of which the first `count` have lists.
template <bool kManhattan, class W, class Goal, int kBytes>
void search_all(const ForwardParams& p, int64_t sample, const W* blocks, const W* queries,
                List<W, Goal, kBytes>* lists, int count) {
  using Simd = cpu::Simd<W, kBytes>;
  using Vector = typename Simd::Vector;
  constexpr int kVectors = 2;
  const int length = p.side[1].length(sample), dims = p.dims();
  for (int first = 0; first < length; first += kLeafPoints) {
    const W* block = blocks + int64_t{first} * dims;
    W squares[kTogether][kLeafPoints];
    for (int i = 0; i < kLeafPoints; i += kVectors * Simd::kLanes) {
      Vector sums[kTogether * kVectors] = {};
      for (int axis = 0; axis < dims; ++axis) {
        MATCHOPS_UNROLL
        for (int j = 0; j < kTogether * kVectors; ++j) {
          const Vector apart =
              Simd::load(block + axis * kLeafPoints + i + j % kVectors * Simd::kLanes) -
              queries[axis * kTogether + j / kVectors];
          sums[j] += kManhattan ? (apart < 0 ? -apart : apart) : apart * apart;
        }
      }
      MATCHOPS_UNROLL
      for (int j = 0; j < kTogether * kVectors; ++j) {
        Simd::store(squares[j / kVectors] + i + j % kVectors * Simd::kLanes, sums[j]);
      }
    }
    bool done = std::is_same_v<Goal, Ball<W>>;  // once its list is full, as hits come in order
    for (int q = 0; q < count; ++q) {
      lists[q].offer(squares[q], std::min(length - first, kLeafPoints),
                     [&](int i) { return first + i; });
      done &= lists[q].worst < Goal::Entry::none();
    }
    if (done) return;
  }
}

template <class W, class Goal>
void run(const Context& context, const ForwardParams& p) {
  // With fewer points or queries, comparing all pairs takes less time than a tree.
  const bool with_tree = p.dims() <= 3 && !p.manhattan && p.side[0].size >= 64 &&
                         p.side[1].size > (p.distance ? 128 : 2048);
  const clouds::Sample<W>* samples = clouds::measure_samples<W>(context, p);
  std::optional<clouds::KdTrees<W>> trees;
  // A cloud that searches itself goes in the order of its tree, and finds more in the cache.
  const bool in_order = with_tree && p.side[0].same_as(p.side[1]);
  if (with_tree) trees.emplace(context, p, samples, 1);
  const Blocks<W> blocks(context, p, samples, trees ? &*trees : nullptr);

  const int per_sample = ceil_div(p.side[0].size, kTask);
  const int64_t tasks = p.batch * per_sample;
  const cpu::PerWorker<typename Goal::Entry> entries(context, tasks, kTogether * p.k);
  const cpu::PerWorker<W> staged(context, tasks, kTogether * p.dims());
  cpu::parallel_for(context, tasks, [&](auto bytes, int64_t sample, int worker) {
    const int begin = int(peel(sample, per_sample)) * kTask;
    const auto& [state, scale] = samples[sample];
    const int end = std::min(begin + kTask, p.side[0].size);
    const int last = std::clamp(state == State::valid ? p.side[0].length(sample) : 0, begin, end);
    const Goal goal(p, scale);
    List<W, Goal, bytes> lists[kTogether];
    for (int i = begin; i < last && with_tree; ++i) {
      const KdTree<W> tree = trees->tree(sample, 1);
      const IndexedPoint<W> query =
          in_order ? tree.points[i]
                   : IndexedPoint<W>{p.side[0].point<W>(sample, i) * scale.factor, i};
      lists[0].start(goal, entries[worker]);
      search_tree(goal, tree, blocks.at(sample, 0), query.at, lists[0]);
      lists[0].write(p.place(sample, query.index));
    }
    for (int first = begin; first < last && !with_tree; first += kTogether) {
      const int count = std::min(kTogether, last - first);
      for (int q = 0; q < kTogether; ++q) {
        lists[q].start(goal, entries[worker] + q * p.k);
        for (int axis = 0; axis < p.dims(); ++axis) {
          staged[worker][axis * kTogether + q] =
              p.side[0].coordinate<W>(sample, first + std::min(q, count - 1), axis) * scale.factor;
        }
      }
      if (p.manhattan) {
        search_all<true>(p, sample, blocks.at(sample, 0), staged[worker], lists, count);
      } else {
        search_all<false>(p, sample, blocks.at(sample, 0), staged[worker], lists, count);
      }
      for (int q = 0; q < count; ++q) lists[q].write(p.place(sample, first + q));
    }
    for (int query = last; query < end; ++query) {
      for (int slot = 0; slot < p.k; ++slot) p.write_none<W>(sample, query, slot, state);
    }
  });
  record(with_tree ? "neighbours.cpu_tree" : "neighbours.cpu_dense");
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  dispatch_goal(p, [&](auto kind) {
    run<typename decltype(kind)::Wide, typename decltype(kind)::Type>(context, p);
  });
}

}  // namespace matchops::neighbours
