// The auction on the CPU: a thread for each sample, and one bid at a time.
#include <vector>

#include "clouds/emd/cpu_side.h"
#include "common/interruptible.h"

namespace matchops::emd {
namespace {

// What a thread needs for a sample of up to `size` points.
template <class W>
struct Memory {
  SideMemory<W> sides[2];
  clouds::IndexedPoint<W>* unsorted;
  clouds::IndexedPoint<W>* in_order[2];  // as the trees have the whole clouds, for coarse stages
  int* unmatched;
  // For a search:
  Price<W>*old_prices, *queue;
  int *from, *ends;

  void take(Arena& arena, int size) {
    for (SideMemory<W>& side : sides) side.take(arena, size);
    arena.take(unsorted, size);
    for (auto*& cloud : in_order) arena.take(cloud, size);
    arena.take(unmatched, size);
    arena.take(old_prices, size);
    arena.take(queue, int64_t{2} << ceil_log2(size));
    arena.take(from, size);
    arena.take(ends, size);
  }
};

// A priority queue of objects, as a tournament tree. A key is positive, and only grows.
template <class P>
class Queue {
 public:
  Queue(P* memory, int count) : keys_(memory), leaves_(1 << ceil_log2(count)) {
    std::fill_n(keys_, 2 * leaves_, 0);
  }

  P greatest() const { return keys_[1]; }  // 0 if it is empty

  void raise(int object, P key) {
    for (int node = leaves_ + object; node && keys_[node] < key; node /= 2) keys_[node] = key;
  }

  int pop() {
    int node = 1;
    while (node < leaves_) node = 2 * node + (keys_[2 * node + 1] > keys_[2 * node]);
    const int object = node - leaves_;
    for (keys_[node] = 0; node /= 2;) keys_[node] = std::max(keys_[2 * node], keys_[2 * node + 1]);
    return object;
  }

 private:
  P* keys_;
  int leaves_;
};

// The Market of auction.h.
template <class W, int kBytes>
class Market {
  using P = Price<W>;

 public:
  Market(const ForwardParams& p, int64_t sample, W factor, const Memory<W>& memory,
         cpu::Interruption& interruption)
      : memory_(memory),
        interruption_(interruption),
        squared_(p.squared),
        size_(p.side[0].length(sample)),
        count_(size_),
        bidders_(read(p.side[0], sample, factor, memory.sides[0])),
        objects_(read(p.side[1], sample, factor, memory.sides[1])),
        along_curves_(bidders_.lies_along_curves() && objects_.lies_along_curves()) {
    for (int i = 0; i < size_ && along_curves_; ++i) {
      memory.in_order[0][i] = {bidders_.point(i), bidders_.indices[i]};
      memory.in_order[1][i] = {objects_.point(i), objects_.indices[i]};
    }
  }

  void open(const Unit<W>& unit, int stride) {
    unit_ = unit;
    if (stride > 1) bidders_ = thinned(swapped_, stride), objects_ = thinned(!swapped_, stride);
    for (auto* side : {&bidders_, &objects_}) side->set_unit(unit);
    for (int* mates : {bidders_.mates, objects_.mates}) std::fill_n(mates, count_, -1);
    std::fill_n(objects_.prices, count_, 0);
    objects_.refresh();
  }

  double price_bidders(int stride) {
    if (stride) {
      bidders_ = thinned(swapped_, stride);
      bidders_.set_unit(unit_);
      std::fill_n(bidders_.mates, count_, -1);
    }
    sum_of_pair_ = objects_.least_price() + kCap<W>;
    int64_t bound = 0;
    cpu::out_of_line<kBytes>([&] {
      P best = 0;
      for (int i = 0; i < count_ && !interrupted(); ++i) {
        // All objects may be equally good for a point with many copies, so it looks only once.
        if (!i || reach(bidders_.point(i) - bidders_.point(i - 1))) best = least_value(i);
        bidders_.prices[i] = sum_of_pair_ - best;
        bound += best - objects_.prices[i];
      }
    });
    bidders_.refresh();
    return double(bound);
  }

  void swap_roles() {
    std::swap(bidders_, objects_);
    swapped_ = !swapped_;
  }

  int release(P epsilon) {
    for (int i = 0; i < count_; ++i) {
      if (bidders_.mates[i] < 0 || own_value(i) + bidders_.prices[i] <= sum_of_pair_ + epsilon) {
        continue;
      }
      objects_.mates[std::exchange(bidders_.mates[i], -1)] = -1;
    }
    return list_unmatched();
  }

  int bid(P epsilon) {
    int outbid_count = 0;
    cpu::out_of_line<kBytes>([&] {
      for (int slot = 0; slot < unmatched_ && !interrupted(); ++slot) {
        const int bidder = memory_.unmatched[slot];
        const Bid<W> bid = objects_.template best_for<true>(bidders_.point(bidder));
        objects_.prices[bid.object] += bid.second - bid.best + epsilon;
        objects_.refresh(bid.object / kLeaf);
        bidders_.mates[bidder] = bid.object;
        const int outbid = std::exchange(objects_.mates[bid.object], bidder);
        if (outbid >= 0) bidders_.mates[outbid] = -1, memory_.unmatched[outbid_count++] = outbid;
      }
    });
    return unmatched_ = outbid_count;
  }

  // Dijkstra's algorithm. An unmatched bidder raises prices until nothing has less than its least
  // value plus the horizon. Then each owner, from the largest rise down, raises them until nothing
  // is more than epsilon below its own object. An object's distance is the horizon minus its rise.
  Searched<W> search(P epsilon, P horizon) {
    std::copy_n(objects_.prices, count_, memory_.old_prices);
    for (int slot = 0; slot < unmatched_; ++slot) {
      const int root = memory_.unmatched[slot];
      bidders_.prices[root] = least_value(root);
      memory_.ends[root] = -1;
    }
    Queue<P> queue(memory_.queue, count_);
    int reached = 0;
    P depth = horizon;
    for (int roots = 0; (roots < unmatched_ || queue.greatest()) && !interrupted();) {
      int bidder;
      if (roots < unmatched_) {
        bidder = memory_.unmatched[roots++];
      } else {
        const P distance = horizon - queue.greatest();
        const int object = queue.pop();
        if ((bidder = objects_.mates[object]) < 0) {
          if (int& end = memory_.ends[root_of(object)]; end < 0) end = object;
          if (!reached_enough(++reached, unmatched_)) continue;
          depth = distance;
          break;
        }
      }
      const bool is_root = bidders_.mates[bidder] < 0;
      raise_to(is_root ? bidders_.prices[bidder] + horizon : own_value(bidder) - epsilon, bidder,
               queue);
    }
    for (int j = 0; j < count_; ++j) {
      objects_.prices[j] = std::max(objects_.prices[j] - (horizon - depth), memory_.old_prices[j]);
    }
    objects_.refresh();
    if (!reached) return {unmatched_, depth};

    for (int slot = 0; slot < unmatched_; ++slot) augment(memory_.ends[memory_.unmatched[slot]]);
    sum_of_pair_ = objects_.least_price() + kCap<W>;
    for (int i = 0; i < count_; ++i) {
      const P value = bidders_.mates[i] < 0 ? bidders_.prices[i] + depth : own_value(i);
      bidders_.prices[i] = sum_of_pair_ - value;
    }
    bidders_.refresh();
    swap_roles();
    return {list_unmatched(), depth};
  }

  double complete() {
    double total = 0;
    for (int i = 0, free = 0; i < count_; ++i) {
      if (bidders_.mates[i] < 0) {
        while (objects_.mates[free] >= 0) ++free;
        bidders_.mates[i] = free, objects_.mates[free] = i;
      }
      total += true_cost(bidders_.point(i), objects_.point(bidders_.mates[i]), squared_);
    }
    return total;
  }

  // Searching after half a bid for each point was fastest over many kinds of cloud.
  float effort(int unmatched) const { return 2.f * unmatched / count_; }

  bool interrupted() const { return interruption_.requested(); }

  bool along_curves() const { return along_curves_; }

  void write(int64_t* match) const {
    const auto &x = swapped_ ? objects_ : bidders_, &y = swapped_ ? bidders_ : objects_;
    for (int i = 0; i < count_; ++i) match[x.indices[i]] = y.indices[x.mates[i]];
  }

 private:
  Side<W, kBytes> read(const Cloud& cloud, int64_t sample, W factor, const SideMemory<W>& memory) {
    for (int i = 0; i < count_; ++i) memory_.unsorted[i] = {cloud.point<W>(sample, i) * factor, i};
    return {memory, memory_.unsorted, count_};
  }

  // One in so many points of x or of y.
  Side<W, kBytes> thinned(bool of_y, int stride) {
    count_ = ceil_div(size_, stride);
    for (int i = 0; i < count_; ++i) memory_.unsorted[i] = memory_.in_order[of_y][i * stride];
    return {memory_.sides[of_y], memory_.unsorted, count_};
  }

  P least_value(int bidder) const {
    return objects_.template best_for<false>(bidders_.point(bidder)).best;
  }

  P own_value(int bidder) const {
    return objects_.value(bidders_.mates[bidder], bidders_.point(bidder));
  }

  int list_unmatched() {
    unmatched_ = 0;
    for (int i = 0; i < count_; ++i) {
      if (bidders_.mates[i] < 0) memory_.unmatched[unmatched_++] = i;
    }
    return unmatched_;
  }

  // Raises prices until no object has less than that value to a bidder.
  void raise_to(P least, int bidder, Queue<P>& queue) {
    const auto found = [&](int object, P value) {
      objects_.prices[object] += least - value;
      memory_.from[object] = bidder;
      queue.raise(object, objects_.prices[object] - memory_.old_prices[object]);
    };
    objects_.find(bidders_.point(bidder), least, found, [&](int leaf) { objects_.refresh(leaf); });
  }

  // The unmatched bidder at the start of the path to an object.
  int root_of(int object) const {
    int bidder;
    do object = bidders_.mates[bidder = memory_.from[object]];
    while (object >= 0);
    return bidder;
  }

  // Moves each bidder on the path to a free object one step along it.
  void augment(int object) {
    while (object >= 0) {
      const int bidder = objects_.mates[object] = memory_.from[object];
      std::swap(object, bidders_.mates[bidder]);
    }
  }

  const Memory<W>& memory_;
  cpu::Interruption& interruption_;
  const bool squared_;
  const int size_;  // of a whole cloud
  int count_;       // of the points that a side has now
  Side<W, kBytes> bidders_, objects_;
  const bool along_curves_;
  Unit<W> unit_{};
  bool swapped_ = false;  // whether the bidders are y
  P sum_of_pair_ = 0;     // a bidder's price plus its least value, when it was priced
  int unmatched_ = 0;
};

template <class W, int kBytes>
W solve_sample(const ForwardParams& p, int64_t sample, const Memory<W>& memory,
               cpu::Interruption& interruption) {
  const int size = p.side[0].size, count = p.side[0].length(sample);
  Box<W> bounds = Box<W>::empty();
  bool usable = true;
  for (int i = 0; i < 2 * count; ++i) {
    const Point<W> point = p.side[i % 2].point<W>(sample, i / 2);
    usable &= point.usable();
    bounds.include(Box<W>::of(point));
  }
  int64_t* match = p.match + sample * size;
  std::fill_n(match, size, -1);
  const State state = p.state(sample, usable);
  if (state != State::valid) return state == State::empty ? 0 : NAN;
  const Magnification<W> scale(bounds);
  Market<W, kBytes> market(p, sample, scale.factor(), memory, interruption);
  const double longest = longest_in(bounds, scale.factor(), p.squared);
  const double total = solve<W>(market, count, longest, p.squared, p.tolerance);
  if (!std::isnan(total)) market.write(match);
  return scale.undo(total, p.squared);
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  record("emd.cpu");
  p.dispatch([&](auto type) {
    using W = decltype(type);
    std::vector<Memory<W>> memory(cpu::workers(context, p.batch));
    Arena::allocate(context, [&](Arena& arena) {
      for (Memory<W>& of_worker : memory) of_worker.take(arena, p.side[0].size);
    });
    cpu::interruptible_for(
        context, p.batch, [&](auto bytes, int64_t sample, int worker, auto& interruption) {
          const W cost = solve_sample<W, bytes>(p, sample, memory[worker], interruption);
          if (p.cost) static_cast<W*>(p.cost)[sample] = cost;
        });
  });
}

}  // namespace matchops::emd
