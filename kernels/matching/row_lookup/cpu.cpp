// A task is a run of pixels, short enough that its part of the result stays in the cache. It pools
// each span level by level in scratch memory, and backward takes the same steps the other way.
#include "common/cpu.h"
#include "matching/row_lookup/params.h"

namespace matchops::row_lookup {
namespace {

constexpr int kPixels = 64, kAhead = 4;  // the last are the pixels whose spans are prefetched

// The part of a pixel's span that lies within its rows.
template <class W>
struct Span {
  Pixel at;
  Place<W> place;
  int begin, end;

  int cells(int level) const { return (end >> level) - (begin >> level); }
  // The first cell of the window, counted from the first of those.
  int window(int level, int radius) const {
    return place.first_cell(level, radius) - (begin >> level);
  }
};

// Calls visit(span, one, other) for all pixels, with two arrays that can each hold a span.
template <class T, class Visit>
void for_each_pixel(const Context& context, const Problem& p, const Rows& read,
                    const Visit& visit) {
  using W = Wide<T>;
  const int64_t tasks = ceil_div(p.pixels(), kPixels);
  const int room = std::min(p.span(), p.entries) + 32;
  const cpu::PerWorker<W> scratch(context, tasks, 2 * room);
  cpu::parallel_for(context, tasks, [&](auto, int64_t task, int worker) {
    const int count = int(std::min<int64_t>(kPixels, p.pixels() - task * kPixels));
    Span<W> spans[kPixels];
    for (int i = 0; i < count + kAhead; ++i) {
      if (i < count) {
        const Pixel at = p.pixel(task * kPixels + i);
        const Place<W> place = p.place<W>(at);
        const int begin = p.span_begin(place.cell);
        spans[i] = {at, place, std::clamp(begin, 0, p.entries),
                    std::clamp(begin + p.span(), 0, p.entries)};
        for (int c = 0; c < p.channels && read.map.data; ++c) {
          for (int entry = spans[i].begin; entry < spans[i].end; entry += 64 / sizeof(T)) {
            __builtin_prefetch(at.in<T>(read.map, c) + entry * read.step);
          }
        }
      }
      if (i >= kAhead) visit(spans[i - kAhead], scratch[worker], scratch[worker] + room);
    }
  });
}

template <class T>
void forward(const Context& context, const ForwardParams& p) {
  using W = Wide<T>;
  for_each_pixel<T>(context, p, p.rows, [&](const Span<W>& span, W* cells, W* coarser) {
    const int taps = p.taps();
    const int64_t step = p.rows.step, pitch = p.out.channel;
    for (int c = 0; c < p.channels; ++c) {
      const T* row = span.at.template in<T>(p.rows.map, c) + span.begin * step;
      for (int i = 0, count = span.cells(0); i < count; ++i) cells[i] = widen(row[i * step]);
      for (int level = 0;;) {
        const int count = span.cells(level), first = span.window(level, p.radius);
        const auto cell = [&](int k) { return inside(first + k, count) ? cells[first + k] : 0; };
        const W fraction = span.place.fraction(level), scale = W(p.scale);
        T* out = p.first_tap<T>(p.out, span.at, level, c);
        W before = cell(0);
        for (int j = 0; j < taps; ++j) {
          const W after = cell(j + 1);
          out[j * pitch] = narrow<T>(scale * ((1 - fraction) * before + fraction * after));
          before = after;
        }
        if (++level == p.levels) break;
        for (int i = 0; i < count / 2; ++i) coarser[i] = cells[2 * i] / 2 + cells[2 * i + 1] / 2;
        std::swap(cells, coarser);
      }
    }
  });
}

template <class T>
void backward(const Context& context, const BackwardParams& p) {
  using W = Wide<T>;
  for_each_pixel<T>(context, p, p.grad_rows, [&](const Span<W>& span, W* cells, W* finer) {
    if (p.grad_position.data) p.write_position_gradient<T>(span.at);
    const int64_t pitch = p.grad_out.channel;
    for (int c = 0; c < p.channels && p.grad_rows.map.data; ++c) {
      std::fill_n(cells, span.cells(p.levels - 1), 0);
      for (int level = p.levels - 1;; --level) {
        const int count = span.cells(level), first = span.window(level, p.radius), taps = p.taps();
        const W fraction = span.place.fraction(level),
                scale = W(p.scale) * span.place.shrink(level);
        const T* grad = p.first_tap<T>(p.grad_out, span.at, level, c);
        W before = 0;
        for (int k = 0; k <= taps; ++k) {
          const W after = k < taps ? widen(grad[k * pitch]) : 0;
          if (inside(first + k, count)) {
            cells[first + k] += scale * (fraction * before + (1 - fraction) * after);
          }
          before = after;
        }
        if (level == 0) break;
        for (int i = 0; i < count; ++i) finer[2 * i] = finer[2 * i + 1] = cells[i];
        finer[2 * count] = 0;  // an odd last cell, if there is one
        std::swap(cells, finer);
      }
      T* row = span.at.template in<T>(p.grad_rows.map, c);
      if (!p.add) std::fill_n(row, p.entries, T{});
      row += span.begin;
      for (int i = 0, count = span.cells(0); i < count; ++i) {
        row[i] = narrow<T>(widen(row[i]) + cells[i]);
      }
    }
  });
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  dispatch(p.out.dtype, [&](auto type) { forward<decltype(type)>(context, p); });
  record("row_lookup.cpu_forward");
}

void run_on_cpu(const Context& context, const BackwardParams& p) {
  dispatch(p.grad_out.dtype, [&](auto type) { backward<decltype(type)>(context, p); });
  record("row_lookup.cpu_backward");
}

void run_on_cpu(const Context& context, const SumParams& p) {
  for (int k = 0; k < p.lookups.count; ++k) {
    BackwardParams one{p, p.lookups.each[k].grad_out, p.grad_rows, {}, p.add || k > 0};
    one.position = p.lookups.each[k].position;
    run_on_cpu(context, one);
  }
}

}  // namespace matchops::row_lookup
