// The gradient of the rows from many lookups, summed on chip and written once.
//
// A block has 32 pixels of one channel, and a chunk of 512 bytes of their rows. Shared memory holds
// each pixel's sums for that chunk, level by level:
//
//   | level 0: 128 cells | level 1: 64 | 32 | 16 |     a lane for each pixel, a warp for each level
//
// So each sum has one writer. An entry's gradient is then the sum of its cells in all levels.
// What limits it is reading the lookups' gradients and writing the rows.
#include "common/launch.cuh"
#include "matching/row_lookup/strategies.h"
#include "matching/row_lookup/window.cuh"

namespace matchops::row_lookup {
namespace {

constexpr int kMostWarps = 4, kPixels = 32, kChunkBytes = 512;

struct RowsArgs : SumParams {
  int chunk;  // entries
  int pitch;  // of a pixel's sums: odd, for the banks
  int64_t blocks;
  int first_cell[kMaxLevels];  // of each level among those
};

// Ten cells of one window, and the gradients of the taps on either side of them.
template <class T>
struct Piece {
  int cell, count;  // the first of them in the chunk, and how many are in the window
  Wide<T> fraction;
  T taps[kCells + 1];
};

// Adds the gradients of a pixel's windows in one level to `count` cells, of which the first is cell
// `first` of that level. Each lookup's loads are in flight while the one before it is added.
template <class T>
__device__ __forceinline__ void add_windows(const RowsArgs& p, const Pixel& at,
                                            const Wide<T>* positions, int level, int channel,
                                            Wide<T>* cells, int first, int count) {
  const auto fetch = [&](int k, int tap) {
    const Place<Wide<T>> place = Place<Wide<T>>::of(positions[k * kPixels]);
    Piece<T> piece{place.first_cell(level, p.radius) + tap - first, p.taps() + 1 - tap,
                   place.fraction(level)};
    const Map& map = p.lookups.each[k].grad_out;
    const T* grad = p.first_tap<T>(map, at, level, channel) + (tap - 1) * map.channel;
    const int taps = inside(piece.cell + kCells - 1, count + kCells - 1) ? p.taps() : 0;
#pragma unroll
    for (int i = 0; i <= kCells; ++i, grad += map.channel) {
      if (inside(tap - 1 + i, taps)) piece.taps[i] = *grad;
    }
    return piece;
  };
#pragma unroll 1
  for (int tap = 0; tap <= p.taps(); tap += kCells) {
    Piece<T> next = fetch(0, tap);
#pragma unroll 1
    for (int k = 1; k <= p.lookups.count; ++k) {
      const Piece<T> piece = next;
      if (k < p.lookups.count) next = fetch(k, tap);
#pragma unroll
      for (int i = 0; i < kCells; ++i) {
        if (i >= piece.count || !inside(piece.cell + i, count)) continue;
        cells[piece.cell + i] +=
            piece.fraction * widen(piece.taps[i]) + (1 - piece.fraction) * widen(piece.taps[i + 1]);
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kMostWarps, 6)
    rows_kernel(const __grid_constant__ RowsArgs p) {
  using W = Wide<T>;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index(), warps = blockDim.x / 32;
  int64_t* const offsets = reinterpret_cast<int64_t*>(ptx::shared_memory());  // of the pixels' rows
  W* const positions = reinterpret_cast<W*>(offsets + kPixels);
  W* const sums = positions + p.lookups.count * kPixels;
  T* const rows = static_cast<T*>(p.grad_rows.map.data);
  ptx::await_previous_kernel();
#pragma unroll 1
  for (int64_t block = blockIdx.x; block < p.blocks; block += gridDim.x) {
    int64_t strip = block;
    const int begin = p.chunk * int(peel(strip, ceil_div(p.entries, p.chunk)));
    const int entries = min(p.chunk, p.entries - begin), channel = int(peel(strip, p.channels));
    const int pixels = int(min(int64_t{kPixels}, p.pixels() - strip * kPixels));
    const Pixel at = p.pixel(strip * kPixels + min(lane, pixels - 1));
    if (warp == 0) offsets[lane] = at.in<T>(p.grad_rows.map, channel) - rows;
    bool touched = false;
    dispatch_same_or_wide<T>(p.lookups.position_dtype(), [&](auto type) {
      constexpr int kTogether = 6;
#pragma unroll 1
      for (int first = warp; first < p.lookups.count; first += kTogether * warps) {
        const auto lookup = [&](int i) { return min(first + i * warps, p.lookups.count - 1); };
        decltype(type) values[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          values[i] = *at.in<decltype(type)>(p.lookups.each[lookup(i)].position, 0);
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (first + i * warps < p.lookups.count) {
            positions[lookup(i) * kPixels + lane] = widen(values[i]);
          }
          const int span_end = p.span_begin(Place<W>::of(widen(values[i])).cell) + p.span();
          touched |= inside(span_end - 1 - begin, entries + p.span() - 1);
        }
      }
    });
    touched = __syncthreads_or(touched);

#pragma unroll 1
    for (int level = warp; touched && level < p.levels; level += warps) {
      W* cells = sums + lane * p.pitch + p.first_cell[level];
      const int first = begin >> level, count = ((begin + entries - 1) >> level) + 1 - first;
      for (int i = 0; i < count; ++i) cells[i] = 0;
      const int whole = min(count, (p.entries >> level) - first);  // without an odd last one
      if (whole > 0) add_windows<T>(p, at, positions + lane, level, channel, cells, first, whole);
    }
    __syncthreads();

    const auto write = [&](int pixel, int entry) {
      T& to = rows[offsets[pixel] + (begin + entry) * p.grad_rows.step];
      W sum = 0;
#pragma unroll 1
      for (int level = touched ? p.levels - 1 : -1; level >= 0; --level) {
        sum = sum / 2 + sums[pixel * p.pitch + p.first_cell[level] + (entry >> level)];
      }
      to = narrow<T>((touched ? W(p.scale) * sum : 0) + (p.add ? widen(to) : 0));
    };
    if (p.add && !touched) continue;
    if (p.grad_rows.step == 1) {
      for (int pixel = warp; pixel < pixels; pixel += warps) {
        for (int entry = lane; entry < entries; entry += 32) write(pixel, entry);
      }
    } else if (lane < pixels) {
      for (int entry = warp; entry < entries; entry += warps) write(lane, entry);
    }
    __syncthreads();
  }
}

}  // namespace

void rows_gradient(const Context& context, const SumParams& p) {
  const int size = size_of(wide(p.grad_rows.map.dtype));
  RowsArgs args{p, std::min(p.entries, kChunkBytes / size)};
  for (int level = 0; level < p.levels; ++level) {
    args.first_cell[level] = args.pitch;
    args.pitch += ceil_div(args.chunk, 1 << level);
  }
  args.pitch |= 1;
  args.blocks = ceil_div(p.pixels(), kPixels) * p.channels * ceil_div(p.entries, args.chunk);
  const int threads = 32 * std::min(p.levels, kMostWarps);
  cuda::Grid grid = cuda::grid_for(args.blocks * threads, threads);
  grid.shared_memory = kPixels * (int{sizeof(int64_t)} + (p.lookups.count + args.pitch) * size);
  dispatch(p.grad_rows.map.dtype, [&](auto type) {
    cuda::launch(context, "row_lookup.rows", rows_kernel<decltype(type)>, grid, args);
  });
}

}  // namespace matchops::row_lookup
