// The auction on the CPU: a thread for each sample, one bid at a time, and a lane for each object.
#include "clouds/emd/auction.h"
#include "common/cpu.h"
#include "common/fast_math.h"
#include "common/integer.h"

namespace matchops::emd {
namespace {

constexpr int kArrays = 9, kPadding = 16;

template <class W, int kBytes, bool kSquared>
class Market {
  using P = Price<W>;
  using Floats = cpu::Simd<W, kBytes>;
  using Prices = cpu::Simd<P, kBytes>;
  using Vector = typename Prices::Vector;
  using Bits = typename cpu::Simd<typename TieBreak<W>::Bits, kBytes>::Vector;
  static constexpr int kLanes = Floats::kLanes;

 public:
  // `memory` has kArrays arrays of `pitch` numbers.
  Market(const ForwardParams& p, int64_t sample, W scale, W* memory, int pitch)
      : count_(p.side[0].length(sample)),
        pitch_(pitch),
        points_(memory),
        prices_(reinterpret_cast<P*>(memory + 6 * pitch)),
        zeros_(prices_ + pitch),
        owners_(zeros_ + pitch) {
    for (int i = 0; i < round_up(count_, kLanes); ++i) {
      for (int side = 0; side < 2; ++side) {
        const Point<W> point = p.side[side].point<W>(sample, std::min(i, count_ - 1)) * scale;
        axis(side, 0)[i] = point.x, axis(side, 1)[i] = point.y, axis(side, 2)[i] = point.z;
      }
      // Padding has a higher price than any object, and still cannot overflow with a cost and a tie
      // break added.
      prices_[i] = zeros_[i] = i < count_ ? 0 : 13 * (kCap<W> / 2);
      owners_[i] = i;
    }
  }

  int owner(int object) const { return int(owners_[object]); }

  double total() const {
    double sum = 0;
    for (int j = 0; j < count_; ++j) {
      const Point<W> apart = point(0, owner(j)) - point(1, j);
      sum += kSquared ? apart.dot(apart) : std::sqrt(apart.dot(apart));
    }
    return sum;
  }

  void open(W per_cost) {
    per_cost_ = per_cost;
    for (int j = 0; j < count_; ++j) prices_[j] = kCap<W> - scan(1, j, zeros_, {0, 0}).best;
  }

  double bound() {
    const P least = *std::min_element(prices_, prices_ + count_);
    int64_t sum = 0;
    for (int j = 0; j < count_; ++j) sum -= prices_[j] -= least;
    for (int i = 0; i < count_; ++i) sum += scan(0, i, prices_, {0, 0}).best;
    return double(sum);
  }

  void run_phase(P epsilon, int bits) {
    std::fill_n(owners_, count_, -1);
    for (int first = 0; first < count_; ++first) {
      for (P bidder = first; bidder >= 0;) {
        const Bid<W> bid = scan(0, int(bidder), prices_, {int(bidder), bits});
        prices_[bid.object] += bid.second - bid.best + epsilon;
        std::swap(bidder, owners_[bid.object]);
      }
    }
  }

 private:
  W* axis(int side, int index) const { return points_ + (3 * side + index) * pitch_; }
  Point<W> point(int side, int i) const {
    return {axis(side, 0)[i], axis(side, 1)[i], axis(side, 2)[i]};
  }

  // One point's best and second best among all points of the other side.
  Bid<W> scan(int side, int index, const P* prices, const TieBreak<W>& tie_break) const {
    const Point<W> mine = point(side, index);
    const W *xs = axis(!side, 0), *ys = axis(!side, 1), *zs = axis(!side, 2);
    Vector best = Vector{} + kNever<W>, second = best, found{}, objects;
    for (int lane = 0; lane < kLanes; ++lane) objects[lane] = lane;
    Bits tie_breaks = Bits(objects) * tie_break.factor;
    for (int j = 0; j < count_;
         j += kLanes, objects += kLanes, tie_breaks += kLanes * tie_break.factor) {
      const Point<typename Floats::Vector> apart{Floats::load(xs + j) - mine.x,
                                                 Floats::load(ys + j) - mine.y,
                                                 Floats::load(zs + j) - mine.z};
      auto cost = apart.dot(apart);
      if constexpr (!kSquared) cost *= fast::rsqrt(cost + std::numeric_limits<W>::min());
      cost *= per_cost_;
      cost = cost < W(kCap<W>) ? cost : W(kCap<W>);
      const Vector value = __builtin_convertvector(cost, Vector) + Prices::load(prices + j) +
                           Vector(tie_breaks >> tie_break.shift);
      const Vector loser = value < best ? best : value;
      second = loser < second ? loser : second;
      found = value < best ? objects : found;
      best = value < best ? value : best;
    }
    Bid<W> bid;
    for (int lane = 0; lane < kLanes; ++lane)
      bid.merge({best[lane], second[lane], int(found[lane])});
    return bid;
  }

  const int count_, pitch_;
  W* const points_;
  P *const prices_, *const zeros_, *const owners_;
  W per_cost_ = 0;
};

template <class W, bool kSquared>
void run(const Context& context, const ForwardParams& p) {
  const int size = p.side[0].size, pitch = round_up(size, kPadding) + kPadding;
  const cpu::PerWorker<W> scratch(context, p.batch, int64_t{kArrays} * pitch);
  cpu::parallel_for(context, p.batch, [&](auto bytes, int64_t sample, int worker) {
    const int count = p.side[0].length(sample);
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
    W cost = state == State::empty ? 0 : NAN;
    if (state == State::valid) {
      const UnitScale<W> scale(bounds);
      Market<W, bytes, kSquared> market(p, sample, scale.factor(), scratch[worker], pitch);
      const double total =
          solve<W>(market, count, longest_in(bounds, scale.factor(), kSquared), p.tolerance);
      cost = scale.undo(total, kSquared);
      for (int j = 0; j < count && !std::isnan(total); ++j) match[market.owner(j)] = j;
    }
    if (p.cost) static_cast<W*>(p.cost)[sample] = cost;
  });
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) {
    p.squared ? run<decltype(type), true>(context, p) : run<decltype(type), false>(context, p);
  });
  record("emd.cpu");
}

}  // namespace matchops::emd
