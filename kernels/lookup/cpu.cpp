// The lookup on the CPU.
//
// All but the gradient of `second` is divided among threads by rows of tiles. That is divided by
// level and channels, and a task goes through all tiles in order, so the sums do not depend on the
// number of threads.
#include "lookup/cpu_tile.h"

namespace matchops::lookup {
namespace {

constexpr int kBand = 4;  // rows of pixels: whole tiles at any vector width

// Moves `channels` channels of `count` cells, in blocks that stay in the cache in either layout.
template <class Move>
void transpose(int count, int channels, Move&& move) {
  for (int first = 0; first < count; first += 64) {
    for (int low = 0; low < channels; low += 8) {
      for (int cell = first; cell < std::min(first + 64, count); ++cell) {
        for (int c = low; c < std::min(low + 8, channels); ++c) move(cell, c);
      }
    }
  }
}

template <class T>
Cells<Wide<T>> cells_of(const Context& context, const Problem& p) {
  using W = Wide<T>;
  if (std::is_same_v<T, W> && p.second.channel == 1 && p.channels % kBlock == 0) {
    return {static_cast<const W*>(p.second.data), p.second.batch, p.second.x};
  }
  const int64_t pitch = round_up(p.channels, kBlock), parts = ceil_div(p.cells, 1024);
  W* data = static_cast<W*>(context.scratch(p.batch * p.cells * pitch * sizeof(W)));
  cpu::parallel_for(context, p.batch * parts, [&](auto, int64_t sample, int) {
    const int first = int(peel(sample, parts)) * 1024;
    const Map from = p.second;
    W* to = data + (sample * p.cells + first) * pitch;
    transpose(std::min(1024, p.cells - first), int(pitch), [&](int cell, int c) {
      to[cell * pitch + c] = c < p.channels ? widen(*from.at<T>(sample, c, 0, first + cell)) : 0;
    });
  });
  return {data, p.cells * pitch, pitch};
}

// Calls body(tile) for the tiles in rows [top, bottom).
template <class Tile, class Body>
void for_each_tile(const Problem& p, typename Tile::W* scratch, int64_t sample, int top, int bottom,
                   Body&& body) {
  for (int y = top; y < std::min(bottom, p.height); y += Tile::kRows) {
    for (int x = 0; x < p.width; x += Tile::kColumns) body(Tile(p, scratch, sample, y, x));
  }
}

template <class Tile>
void forward(const Problem& p, const Cells<typename Tile::W>& cells, Tile& tile) {
  tile.load(tile.features, p.first, 0, p.channels);
  for (int l = 0; l < p.levels; ++l) {
    tile.move_to(l);
    tile.find_dots(cells);
    tile.write_volume();
  }
}

template <class Tile>
void coords_gradient(const Problem& p, const Cells<typename Tile::W>& cells, int64_t sample,
                     Tile& tile) {
  typename Tile::Vector by_y{}, by_x{};
  tile.load(tile.features, p.first, 0, p.channels);
  for (int l = 0; l < p.levels; ++l) {
    tile.move_to(l);
    tile.find_dots(cells);
    tile.add_slopes(by_y, by_x);
  }
  tile.for_each_pixel([&](int lane, int y, int x) {
    p.write_coords_gradient(sample, y, x, by_y[lane], by_x[lane]);
  });
}

template <class Tile>
void first_gradient(const Problem& p, const Cells<typename Tile::W>& cells, Tile& tile) {
  std::fill_n(tile.features, round_up(p.channels, kBlock), typename Tile::Vector{});
  for (int l = 0; l < p.levels; ++l) {
    tile.move_to(l);
    tile.find_weights();
    tile.gather(cells, tile.features);
  }
  tile.store(tile.features, p.grad_first, 0, p.channels);
}

template <class T>
void by_pixels(const Context& context, const Problem& p) {
  using W = Wide<T>;
  const Cells<W> cells = cells_of<T>(context, p);
  const int64_t bands = ceil_div(p.height, kBand), room = Tile<T, 16>::room(p);
  W* scratch =
      static_cast<W*>(context.scratch(cpu::workers(context, p.batch * bands) * room * sizeof(W)));
  cpu::parallel_for(context, p.batch * bands, [&](auto bytes, int64_t sample, int worker) {
    const int top = int(peel(sample, bands)) * kBand;
    for_each_tile<Tile<T, bytes>>(p, scratch + worker * room, sample, top, top + kBand,
                                  [&](auto tile) {
                                    if (!p.backward()) forward(p, cells, tile);
                                    if (p.grad_coords.data) coords_gradient(p, cells, sample, tile);
                                    if (p.grad_first.data) first_gradient(p, cells, tile);
                                  });
  });
}

template <class T>
void second_gradient(const Context& context, const Problem& p) {
  using W = Wide<T>;
  const int64_t planes = p.batch * p.levels;
  const int each =
      round_up(ceil_div(p.channels, ceil_div(2 * context.threads - 1, planes)), kPadding);
  const int64_t parts = ceil_div(p.channels, each);
  const int64_t tile_room = Tile<T, 16>::room(p);
  const int64_t room = tile_room + int64_t{p.level[0].height} * p.level[0].width * each;
  W* scratch =
      static_cast<W*>(context.scratch(cpu::workers(context, planes * parts) * room * sizeof(W)));
  cpu::parallel_for(context, planes * parts, [&](auto bytes, int64_t task, int worker) {
    using Tile = lookup::Tile<T, bytes>;
    using Vector = typename Tile::Vector;
    const int first = int(peel(task, parts)) * each, channels = std::min(each, p.channels - first);
    const int64_t sample = peel(task, p.batch);
    const int l = int(task), cells = p.level[l].height * p.level[l].width;
    W *mine = scratch + worker * room, *sums = mine + tile_room;
    std::fill_n(sums, int64_t{cells} * each, W{});
    for_each_tile<Tile>(p, mine, sample, 0, p.height, [&](Tile tile) {
      W* pixels = reinterpret_cast<W*>(tile.features);
      std::fill_n(pixels, Tile::kLanes * each, W{});
      const int64_t pitch = p.first.channel;
      tile.for_each_pixel([&](int lane, int y, int x) {
        const T* from = p.first.at<T>(sample, first, y, x);
        const auto copy = [to = pixels + lane * each, from, channels](auto step) {
          for (int c = 0; c < channels; ++c) to[c] = widen(from[c * step]);
        };
        pitch == 1 ? copy(std::integral_constant<int, 1>{}) : copy(pitch);
      });
      tile.move_to(l);
      tile.find_weights();
      tile.scatter(tile.features, each / Tile::kLanes, reinterpret_cast<Vector*>(sums));
    });
    const Map to = p.grad_second;
    transpose(cells, channels, [&](int cell, int c) {
      *to.at<T>(sample, first + c, 0, p.level[l].first_cell + cell) =
          narrow<T>(W(p.scale) * sums[int64_t{cell} * each + c]);
    });
  });
}

}  // namespace

void run_on_cpu(const Context& context, const Problem& p) {
  dispatch(p.first.dtype, [&](auto type) {
    using T = decltype(type);
    if (!p.backward() || p.grad_first.data || p.grad_coords.data) by_pixels<T>(context, p);
    if (p.grad_second.data) second_gradient<T>(context, p);
  });
  record("lookup.cpu");
}

}  // namespace matchops::lookup
