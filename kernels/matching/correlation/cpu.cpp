// Single-tap correlation and its gathers on the CPU.
//
// Tiling: a task owns 8x32 pixels of one lattice (pixels a whole number of patch steps apart, on
// which the patch is dense). It copies them and their halo, 32 channels at a time, into Wide
// buffers with zeros outside the image, and runs vectors along x over those.
// Why: the inner loops see one layout and one dtype, need no bounds test and stay in cache. Each
// output has one writer and a fixed order of summation, whatever the number of threads.
#include "common/cpu.h"
#include "matching/correlation/params.h"

namespace matchops::correlation {
namespace {

constexpr int64_t kRows = 8, kColumns = 32, kChannels = 32;
constexpr int kGroup = 8;  // channels that a gather sums at once

// The points first, first + step, ... of one axis. Those in [begin, end) exist.
struct Line {
  int64_t first, step, count, begin, end;

  Line(int64_t first, int64_t step, int64_t count, int64_t size)
      : first(first),
        step(step),
        count(count),
        begin(std::min(count, first < 0 ? ceil_div(-first, step) : 0)),
        end(std::clamp(first < size ? ceil_div(size - first, step) : 0, begin, count)) {}

  int64_t operator[](int64_t n) const { return first + n * step; }
  bool has(int64_t n) const { return n >= begin && n < end; }
};

// The division of `count` pixels of an axis, from `begin` on, into tiles.
struct AxisTiles {
  const Axis& axis;
  int64_t begin, count, extent;

  int64_t phases() const { return std::min(axis.step, count); }
  int64_t total() const { return phases() * ceil_div(count, axis.step * extent); }

  Line line(int64_t index) const {
    const int64_t offset = index % phases() + index / phases() * extent * axis.step;
    const int64_t left = offset < count ? ceil_div(count - offset, axis.step) : 0;
    return {begin + offset, axis.step, std::min(extent, left), axis.size};
  }
};

Line halo_of(const Line& tile, const Axis& axis, int64_t origin) {
  return {tile[origin], axis.step, tile.count + axis.patch - 1, axis.size};
}

template <class To, class From>
void convert(To* to, int64_t to_step, const From* from, int64_t from_step, int64_t count,
             Wide<To> scale = 1) {
  const auto one = [&](const From& value) { return narrow<To>(Wide<To>(widen(value)) * scale); };
  if (to_step == 1 && from_step == 1) {
    for (int64_t n = 0; n < count; ++n) to[n] = one(from[n]);
  } else {
    for (int64_t n = 0; n < count; ++n) to[n * to_step] = one(from[n * from_step]);
  }
}

// Fills to[row][kChannels][pitch] with the channels from `c` on, for the rows that exist.
template <class T>
void pack(Wide<T>* to, int64_t pitch, const Map& map, int64_t b, int64_t c, int64_t channels,
          const Line& rows, const Line& columns) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Wide<T>* line = to + row * kChannels * pitch;
    std::fill_n(line, round_up(channels, kGroup) * pitch, Wide<T>{});
    for (int64_t n = 0; n < channels; ++n) {
      convert(line + n * pitch + columns.begin, 1,
              map.at<T>(b, c + n, rows[row], columns[columns.begin]), columns.step * map.x,
              columns.end - columns.begin);
    }
  }
}

// Calls body(point, cell, cell step, count) for runs of the points of `line` that have a cell.
template <class Body>
void for_cells(const Axis& axis, const Line& line, Body&& body) {
  if (axis.stride == 1) {
    const Line cells(line.first - axis.start, line.step, line.count, axis.cells);
    return body(cells.begin, cells[cells.begin], line.step, cells.end - cells.begin);
  }
  for (int64_t n = 0; n < line.count; ++n) {
    if (const int64_t cell = axis.cell(line[n]); cell >= 0) body(n, cell, 1, 1);
  }
}

// A worker's buffers.
template <class W>
struct WorkerBuffers {
  W* volume;  // [row][plane][kColumns]
  W* tile;    // [row][kChannels][kColumns]
  W* halo;    // [row][kChannels][pitch]
  int64_t pitch;
};

// Calls body(vector_bytes, buffers, job, b, rows, columns) for each tile of each job.
template <class W, class Body>
void for_each_tile(const Context& context, const Problem& p, const AxisTiles& y, const AxisTiles& x,
                   int jobs, Body&& body) {
  const int64_t tasks = p.batch * y.total() * x.total() * jobs;
  const int64_t pitch = round_up(kColumns + p.x.patch - 1, 8);
  const int64_t height = y.line(0).count;  // no tile is taller than the first
  const int64_t volume = height * p.planes() * kColumns, tile = height * kChannels * kColumns;
  const int64_t each = volume + tile + (height + p.y.patch - 1) * kChannels * pitch;
  const cpu::PerWorker<W> scratch(context, tasks, each);
  cpu::parallel_for(context, tasks, [&](auto bytes, int64_t task, int worker) {
    W* mine = scratch[worker];
    const Line columns = x.line(peel(task, x.total())), rows = y.line(peel(task, y.total()));
    const int job = int(peel(task, jobs));
    body(bytes, WorkerBuffers<W>{mine, mine + volume, mine + volume + tile, pitch}, job, task, rows,
         columns);
  });
}

// sums[j][x] += sum_c first[c][x] * second[c][x + j], for `count` values of j.
template <class W, int kBytes, int kCount = 9>
void add_products(W* sums, const W* first, const W* second, int64_t pitch, int64_t channels,
                  int64_t count) {
  using S = cpu::Simd<W, kBytes>;
  for (; count >= kCount; count -= kCount, sums += kCount * kColumns, second += kCount) {
    typename S::Vector sum[kCount] = {};
    for (int64_t c = 0; c < channels; ++c) {
      const auto value = S::load(first + c * kColumns);
      for (int j = 0; j < kCount; ++j) sum[j] += value * S::load(second + c * pitch + j);
    }
    for (int j = 0; j < kCount; ++j) {
      S::store(sums + j * kColumns, S::load(sums + j * kColumns) + sum[j]);
    }
  }
  if constexpr (kCount > 1) {
    add_products<W, kBytes, kCount - 2>(sums, first, second, pitch, channels, count);
  }
}

template <class T, int kBytes>
void forward_tile(const ForwardParams& p, const WorkerBuffers<Wide<T>>& buffers, int64_t b,
                  const Line& rows, const Line& columns) {
  using W = Wide<T>;
  const Line halo_rows = halo_of(rows, p.y, p.y.origin);
  const Line halo_columns = halo_of(columns, p.x, p.x.origin);
  const int64_t row_pitch = p.planes() * kColumns;
  std::fill_n(buffers.volume, rows.count * row_pitch, W{});
  for (int64_t c = 0; c < p.channels; c += kChannels) {
    const int64_t channels = std::min(kChannels, p.channels - c);
    pack<T>(buffers.tile, kColumns, p.first, b, c, channels, rows, columns);
    pack<T>(buffers.halo, buffers.pitch, p.second, b, c, channels, halo_rows, halo_columns);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (p.y.cell(rows[row]) < 0) continue;
      for (int64_t i = 0; i < p.y.patch; ++i) {
        if (!halo_rows.has(row + i)) continue;
        for (int64_t x = 0; x < columns.count; x += cpu::Simd<W, kBytes>::kLanes) {
          add_products<W, kBytes>(buffers.volume + row * row_pitch + i * p.x.patch * kColumns + x,
                                  buffers.tile + row * kChannels * kColumns + x,
                                  buffers.halo + (row + i) * kChannels * buffers.pitch + x,
                                  buffers.pitch, channels, p.x.patch);
        }
      }
    }
  }
  dispatch_same_or_wide<T>(p.out.dtype, [&](auto type) {
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t y = p.y.cell(rows[row]);
      if (y < 0) continue;
      for_cells(p.x, columns, [&](int64_t n, int64_t x, int64_t step, int64_t count) {
        for (int64_t plane = 0; plane < p.planes(); ++plane) {
          convert(p.out.at<decltype(type)>(b, plane, y, x), step * p.out.x,
                  buffers.volume + row * row_pitch + plane * kColumns + n, 1, count, W(p.scale));
        }
      });
    }
  });
}

// Fills to[row][displacement][kColumns] with a gather's weights.
template <class Weight>
void pack_weights(Wide<Weight>* to, const BackwardParams& p, const Gather& gather, int64_t b,
                  const Line& rows, const Line& columns) {
  std::fill_n(to, rows.count * p.planes() * kColumns, Wide<Weight>{});
  for (int64_t j = 0; j < p.x.patch; ++j) {
    Line shifted = columns;
    shifted.first = columns[gather.mirrored ? gather.origin(p.x) + j : 0];
    for_cells(p.x, shifted, [&](int64_t n, int64_t x, int64_t step, int64_t count) {
      for (int64_t i = 0; i < p.y.patch; ++i) {
        const int64_t displacement = i * p.x.patch + j;
        const int64_t plane = gather.mirrored ? p.planes() - 1 - displacement : displacement;
        for (int64_t row = 0; row < rows.count; ++row) {
          const int64_t y = p.y.cell(rows[row + (gather.mirrored ? gather.origin(p.y) + i : 0)]);
          if (y < 0) continue;
          convert(to + (row * p.planes() + displacement) * kColumns + n, 1,
                  p.grad_out.at<Weight>(b, plane, y, x), step * p.grad_out.x, count);
        }
      }
    });
  }
}

template <class T, int kBytes>
void backward_tile(const BackwardParams& p, const Gather& gather,
                   const WorkerBuffers<Wide<T>>& buffers, int64_t b, const Line& rows,
                   const Line& columns) {
  using S = cpu::Simd<Wide<T>, kBytes>;
  const Line halo_rows = halo_of(rows, p.y, gather.origin(p.y));
  const Line halo_columns = halo_of(columns, p.x, gather.origin(p.x));
  dispatch_same_or_wide<T>(p.grad_out.dtype, [&](auto type) {
    pack_weights<decltype(type)>(buffers.volume, p, gather, b, rows, columns);
  });
  for (int64_t c = 0; c < p.channels; c += kChannels) {
    const int64_t channels = std::min(kChannels, p.channels - c);
    pack<T>(buffers.halo, buffers.pitch, gather.source, b, c, channels, halo_rows, halo_columns);
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t group = 0; group < channels; group += kGroup) {
        for (int64_t x = 0; x < columns.count; x += S::kLanes) {
          typename S::Vector sum[kGroup] = {};
          for (int64_t i = 0; i < p.y.patch; ++i) {
            if (!halo_rows.has(row + i)) continue;
            const auto* weights =
                buffers.volume + (row * p.planes() + i * p.x.patch) * kColumns + x;
            const auto* source = buffers.halo + ((row + i) * kChannels + group) * buffers.pitch + x;
            for (int64_t j = 0; j < p.x.patch; ++j) {
              const auto weight = S::load(weights + j * kColumns);
              for (int n = 0; n < kGroup; ++n) {
                sum[n] += weight * S::load(source + n * buffers.pitch + j);
              }
            }
          }
          for (int n = 0; n < kGroup; ++n)
            S::store(buffers.tile + (group + n) * kColumns + x, sum[n]);
        }
      }
      for (int64_t n = 0; n < channels; ++n) {
        convert(gather.out.at<T>(b, c + n, rows[row], columns.first), columns.step * gather.out.x,
                buffers.tile + n * kColumns, 1, columns.count, Wide<T>(p.scale));
      }
    }
  }
}

void cpu_forward(const Context& context, const ForwardParams& p) {
  record("correlation.cpu_forward");
  const AxisTiles y{p.y, p.y.start, p.y.span(), kRows}, x{p.x, p.x.start, p.x.span(), kColumns};
  dispatch(p.second.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_tile<Wide<T>>(context, p, y, x, 1, [&](auto bytes, auto buffers, int, auto... tile) {
      forward_tile<T, bytes>(p, buffers, tile...);
    });
  });
}

void cpu_backward(const Context& context, const BackwardParams& p) {
  record("correlation.cpu_backward");
  const AxisTiles y{p.y, 0, p.y.size, kRows}, x{p.x, 0, p.x.size, kColumns};
  const Gathers gathers(p);
  dispatch(p.second.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_tile<Wide<T>>(context, p, y, x, gathers.count,
                           [&](auto bytes, auto buffers, int job, auto... tile) {
                             backward_tile<T, bytes>(p, gathers.job[job], buffers, tile...);
                           });
  });
}

// Sums the box's rows into `column`, one value for each input column, and then its columns.
template <class In, class Out>
void box_row(const BoxSum& box, Wide<In>* column, Wide<In>* sum, int64_t b, int64_t plane,
             int64_t y) {
  const BoxAxis& x = box.x;
  std::fill_n(column, x.in_size, Wide<In>{});
  std::fill_n(sum, x.out_size, Wide<In>{});
  for (int64_t tap = 0; tap < box.y.taps; ++tap) {
    const int64_t row = box.y.source(y, tap);
    if (row < 0) continue;
    const In* in = box.in.at<In>(b, plane, row, 0);
    for (int64_t n = 0; n < x.in_size; ++n) column[n] += widen(in[n * box.in.x]);
  }
  for (int64_t tap = 0; tap < x.taps; ++tap) {
    const int64_t offset = x.offset + tap * x.tap_step;
    if (x.divisor == 1) {
      const Line from(offset, x.stride, x.out_size, x.in_size);
      for (int64_t n = from.begin; n < from.end; ++n) sum[n] += column[from[n]];
    } else {
      const Line to(-offset, x.divisor, x.in_size, x.out_size);
      for (int64_t n = to.begin; n < to.end; ++n) sum[to[n]] += column[n];
    }
  }
  convert(box.out.at<Out>(b, plane, y, 0), box.out.x, sum, 1, x.out_size);
}

void cpu_box(const Context& context, const BoxSum& box) {
  record("correlation.cpu_box");
  dispatch_box(box, [&](auto in, auto out) {
    using W = Wide<decltype(in)>;
    const int64_t tasks = box.batch * ceil_div(box.y.out_size, kRows);
    const int64_t each = round_up(box.x.in_size + box.x.out_size, cpu::kMaxVectorBytes);
    const cpu::PerWorker<W> scratch(context, tasks, each);
    cpu::parallel_for(context, tasks, [&](auto, int64_t task, int worker) {
      W* column = scratch[worker];
      const int64_t top = peel(task, ceil_div(box.y.out_size, kRows)) * kRows;
      for (int64_t plane = 0; plane < box.planes; ++plane) {
        for (int64_t y = top; y < std::min(top + kRows, box.y.out_size); ++y) {
          box_row<decltype(in), decltype(out)>(box, column, column + box.x.in_size, task, plane, y);
        }
      }
    });
  });
}

void cpu_zero(const Context&, void* data, int64_t bytes) { memset(data, 0, bytes); }

}  // namespace

Backend cpu_backend() { return {cpu_forward, cpu_backward, cpu_box, cpu_zero, false}; }

}  // namespace matchops::correlation
