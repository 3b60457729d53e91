// The lookup on the CPU.
//
// Pixels are taken a tile at a time, widened and channels-last, and each level goes through all the
// tile's quads, so that its cells stay in the cache. All but the gradient of `second` is divided
// among threads by rows of tiles. That is divided by level and channels, and a task goes through
// all tiles in order, so the sums do not depend on the number of threads.
#include "matching/lookup/cpu_quad.h"

namespace matchops::lookup {
namespace {

constexpr int kTileRows = 4, kTileColumns = 16, kTilePixels = kTileRows * kTileColumns;

// Calls move(in_map, in_rows) for `channels` channels of `count` adjacent pixels of a map, from
// `at` on, and of as many channels-last ones. The order suits the cache in either layout.
template <class T, class W, class Move>
void for_each_number(const Map& map, T* at, int count, int channels, W* rows, int64_t pitch,
                     Move&& move) {
  const int64_t channel = map.channel, step = map.x;
  if (channel == 1) {
    for (int i = 0; i < count; ++i) {
      for (int c = 0; c < channels; ++c) move(at[i * step + c], rows[i * pitch + c]);
    }
    return;
  }
  constexpr int kBlock = 16;
  for (int low = 0; low < channels; low += kBlock) {
    const int high = std::min(low + kBlock, channels);
    for (int c = high; c < std::min(high + kBlock, channels); ++c) {
      __builtin_prefetch(at + c * channel);
      __builtin_prefetch(at + c * channel + (count - 1) * step);
    }
    for (int i = 0; i < count; ++i) {
      for (int c = low; c < high; ++c) move(at[i * step + c * channel], rows[i * pitch + c]);
    }
  }
}

// Reads pixels of a map into rows of Wide numbers, which are padded with zeros.
template <class T>
void read(const Map& map, const T* at, int count, int channels, Wide<T>* rows, int64_t pitch) {
  for_each_number(map, at, count, channels, rows, pitch,
                  [](T from, auto& to) { to = widen(from); });
  for (int i = 0; i < count; ++i) std::fill(rows + i * pitch + channels, rows + (i + 1) * pitch, 0);
}

template <class T>
void write(const Map& map, T* at, int count, int channels, const Wide<T>* rows, int64_t pitch,
           Wide<T> scale, bool add) {
  const auto each = [&](auto move) {
    for_each_number(map, at, count, channels, rows, pitch, move);
  };
  if (add) return each([scale](T& to, auto from) { to = narrow<T>(widen(to) + scale * from); });
  each([scale](T& to, auto from) { to = narrow<T>(scale * from); });
}

// `second` in the layout of cpu_products.h: Wide, channels-last and padded.
template <class T>
Map padded_cells(const Context& context, const Problem& p) {
  using W = Wide<T>;
  if (std::is_same_v<T, W> && p.second.channel == 1 && p.channels % kPadding == 0) return p.second;
  const int64_t pitch = round_up(p.channels, kPadding), parts = ceil_div(p.cells, 1024);
  const Map cells = Map::dense(context.scratch<W>(p.batch * p.cells * pitch), wide(p.second.dtype),
                               pitch, 1, p.cells, true);
  cpu::parallel_for(context, p.batch * parts, [&](auto, int64_t sample, int) {
    const int first = int(peel(sample, parts)) * 1024;
    read(p.second, p.second.at<T>(sample, 0, 0, first), std::min(1024, p.cells - first), p.channels,
         cells.at<W>(sample, 0, 0, first), pitch);
  });
  return cells;
}

// Some channels of a tile's pixels, in a worker's scratch memory.
template <class T, int kBytes>
struct PixelTile {
  using W = Wide<T>;

  // The scratch memory that it needs, in elements.
  static int64_t scratch_size(const Problem& p, int channels) {
    return int64_t{kTilePixels} * round_up(channels, kPadding) +
           round_up(Quad<T, kBytes>::scratch_size(p), kPadding);
  }

  const Problem& p;
  const Map& volume;  // or its gradient
  W* scratch;
  int64_t sample;
  int top, left, first_channel, channels;

  int rows() const { return std::min(kTileRows, p.height - top); }
  int columns() const { return std::min(kTileColumns, p.width - left); }
  int pitch() const { return round_up(channels, kPadding); }
  W* pixel(int y, int x) const { return scratch + int64_t{y * kTileColumns + x} * pitch(); }

  void clear() const { std::fill(scratch, pixel(kTileRows, 0), W{}); }

  bool finite() const {
    W finite_check = 0;  // sums 0 * x, which is NaN if any x is not finite
    for (int y = 0; y < rows(); ++y) {
      const W* row = pixel(y, 0);
      const int64_t count = int64_t{columns()} * pitch();
#pragma omp simd reduction(+ : finite_check)
      for (int64_t i = 0; i < count; ++i) finite_check += 0 * row[i];
    }
    return finite_check == 0;
  }

  void load(const Map& map) const {
    if (rows() % 2 || columns() % 2) clear();
    for (int y = 0; y < rows(); ++y) {
      read(map, map.at<T>(sample, first_channel, top + y, left), columns(), channels, pixel(y, 0),
           pitch());
    }
  }

  void store(const Map& map, bool add) const {
    for (int y = 0; y < rows(); ++y) {
      write(map, map.at<T>(sample, first_channel, top + y, left), columns(), channels, pixel(y, 0),
            pitch(), W(p.scale), add);
    }
  }

  // Calls body(quad, y, x), with the row and column of its corner in the tile halved.
  template <class Body>
  void for_each_quad(int level, Body&& body) const {
    for (int x = 0; x < columns(); x += 2) {
      for (int y = 0; y < rows(); y += 2) {
        const Products<W, kBytes> products{
            {pixel(y, x), pixel(y, x + 1), pixel(y + 1, x), pixel(y + 1, x + 1)}, pitch()};
        Quad<T, kBytes> quad(p, volume, pixel(kTileRows, 0), products, sample, level, top + y,
                             left + x);
        body(quad, y / 2, x / 2);
      }
    }
  }
};

template <class PixelTile, class W>
void write_volume(const ForwardParams& p, const WideCells<const W>& cells, const PixelTile& tile) {
  tile.load(p.first);
  for (int l = 0; l < p.levels; ++l) {
    tile.for_each_quad(l, [&](auto& quad, int, int) {
      quad.find_dots(cells);
      quad.write_volume();
    });
  }
}

template <class PixelTile, class W>
void coords_gradient(const BackwardParams& p, const WideCells<const W>& cells,
                     const PixelTile& tile) {
  PerPixel<W> by_y[kTileRows / 2][kTileColumns / 2] = {},
                                                 by_x[kTileRows / 2][kTileColumns / 2] = {};
  tile.load(p.first);
  for (int l = 0; l < p.levels; ++l) {
    tile.for_each_quad(l, [&](auto& quad, int y, int x) {
      quad.find_dots(cells);
      quad.add_slopes(by_y[y][x], by_x[y][x]);
    });
  }
  for (int y = 0; y < tile.rows(); ++y) {
    for (int x = 0; x < tile.columns(); ++x) {
      const int lane = y % 2 * 2 + x % 2;
      p.write_coords_gradient<W>(tile.sample, tile.top + y, tile.left + x, by_y[y / 2][x / 2][lane],
                                 by_x[y / 2][x / 2][lane]);
    }
  }
}

template <class PixelTile, class W>
void first_gradient(const BackwardParams& p, const WideCells<const W>& cells,
                    const PixelTile& tile) {
  const auto sum = [&](auto&& gather) {
    tile.clear();
    for (int l = 0; l < p.levels; ++l) tile.for_each_quad(l, gather);
  };
  sum([&](auto& quad, int, int) { quad.gather(cells); });
  if (!tile.finite()) sum([&](auto& quad, int, int) { quad.gather_singly(cells); });
  tile.store(p.grad_first, p.add);
}

// Calls body(cells, tile) for each tile of pixels, with the cells of its sample.
template <class T, class Body>
void for_each_tile(const Context& context, const Problem& p, const Map& volume, Body&& body) {
  using W = Wide<T>;
  const Map second = padded_cells<T>(context, p);
  const int64_t bands = ceil_div(p.height, kTileRows);
  const cpu::PerWorker<W> scratch(context, p.batch * bands,
                                  PixelTile<T, 16>::scratch_size(p, p.channels));
  cpu::parallel_for(context, p.batch * bands, [&](auto bytes, int64_t sample, int worker) {
    const int top = int(peel(sample, bands)) * kTileRows;
    const WideCells<const W> cells{second.at<W>(sample, 0, 0, 0), second.x};
    for (int left = 0; left < p.width; left += kTileColumns) {
      body(cells,
           PixelTile<T, bytes>{p, volume, scratch[worker], sample, top, left, 0, p.channels});
    }
  });
}

template <class T>
void second_gradient(const Context& context, const BackwardParams& p) {
  using W = Wide<T>;
  const int64_t planes = p.batch * p.levels;
  const int each =
      round_up(ceil_div(p.channels, ceil_div(2 * context.threads - 1, planes)), kPadding);
  const int64_t parts = ceil_div(p.channels, each);
  const int64_t tile_size = PixelTile<T, 16>::scratch_size(p, each);
  const int64_t worker_size = tile_size + int64_t{p.level[0].height} * p.level[0].width * each;
  const cpu::PerWorker<W> scratch(context, planes * parts, worker_size);
  cpu::parallel_for(context, planes * parts, [&](auto bytes, int64_t task, int worker) {
    const int first = int(peel(task, parts)) * each, channels = std::min(each, p.channels - first);
    const int64_t sample = peel(task, p.batch);
    const int l = int(task), count = p.level[l].height * p.level[l].width;
    W* mine = scratch[worker];
    const WideCells<W> sums{mine + tile_size, each, p.level[l].first_cell};
    std::fill_n(sums.data, int64_t{count} * each, W{});
    for (int top = 0; top < p.height; top += kTileRows) {
      for (int left = 0; left < p.width; left += kTileColumns) {
        const PixelTile<T, bytes> tile{p, p.grad_out, mine, sample, top, left, first, channels};
        tile.load(p.first);
        const bool finite = tile.finite();
        tile.for_each_quad(l, [&](auto& quad, int, int) {
          finite ? quad.scatter(sums) : quad.scatter_singly(sums);
        });
      }
    }
    write(p.grad_second, p.grad_second.at<T>(sample, first, 0, sums.first), count, channels,
          sums.data, each, W(p.scale), p.add);
  });
}

}  // namespace

void run_on_cpu(const Context& context, const ForwardParams& p) {
  dispatch(p.first.dtype, [&](auto type) {
    for_each_tile<decltype(type)>(context, p, p.out, [&](const auto& cells, const auto& tile) {
      write_volume(p, cells, tile);
    });
  });
  record("lookup.cpu_forward");
}

void run_on_cpu(const Context& context, const BackwardParams& p) {
  dispatch(p.first.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.grad_first.data || p.grad_coords.data) {
      for_each_tile<T>(context, p, p.grad_out, [&](const auto& cells, const auto& tile) {
        if (p.grad_coords.data) coords_gradient(p, cells, tile);
        if (p.grad_first.data) first_gradient(p, cells, tile);
      });
    }
    if (p.grad_second.data) second_gradient<T>(context, p);
  });
  record("lookup.cpu_backward");
}

}  // namespace matchops::lookup
