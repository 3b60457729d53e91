// The window of the value in shared memory: how it is copied, and how a thread finds its points.
//
// Threads read it at random places, 16 bytes each, and yet without bank conflicts. It is stored in
// squares of 2x2 cells, so the parities of a cell's row and column decide its banks, and the four
// corners of any point have all four pairs of parities. Each of the eight lanes that are served
// together starts with other parities or another vector of the channels, and all move on in step.
#pragma once

#include "sampling/deform2d/tile.cuh"

namespace matchops::deform2d {

template <class T, int kCellBytes>
__device__ __forceinline__ void start_window(const Tile<T, kCellBytes>& tile) {
  constexpr int kCellVectors = kCellBytes / 16, kSquare = 4 * kCellVectors;
  const Tiling& t = tile.t;
  const int vector = tile.lane % kCellVectors, cell = tile.lane / kCellVectors % 4;
  const Image<const T> image = tile.image(vector);
  const int height = tile.has_vector(vector) ? image.height : 0;
  const int top = tile.top + cell / 2, left = tile.left + cell % 2;
  // The block takes so many squares at a time.
  const int squares = blockDim.x / kSquare, down = t.pairs_x.divide(squares);
  const int along = 2 * squares - down * t.x.cells;
  int y = threadIdx.x / kSquare;
  int x = left + 2 * t.pairs_x.peel(y);
  y = top + 2 * y;
#pragma unroll 2
  for (char* to = tile.memory + 16 * threadIdx.x; to < tile.memory + t.window_bytes;
       to += 16 * blockDim.x) {
    const bool valid = inside(y, height) & inside(x, image.width);
    ptx::copy_async<16, true>(to, image.cell(y, x), valid, true);
    x += along, y += 2 * down;
    if (x >= left + t.x.cells) x -= t.x.cells, y += 2;
  }
  ptx::commit_copies();
}

// Where points agree on a displacement that takes them out of the window, as they do when they
// follow a flow: how far to move it. Otherwise zeros.
__device__ __forceinline__ Vector<int, 2> common_shift(const float* points, int count, int margin) {
  const int lane = threadIdx.x % 32;
  const float* mine = points + 2 * min(lane, count - 1);
  float mean[2] = {lane < count ? mine[0] : 0, lane < count ? mine[1] : 0};
  for (float& sum : mean) {
    for (int other = 1; other < 32; other *= 2) sum += __shfl_xor_sync(~0u, sum, other);
    sum = __fdividef(sum, float(count));
  }
  const float size = fmaxf(fabsf(mean[0]), fabsf(mean[1]));
  const bool agrees =
      fabsf(mine[0] - mean[0]) <= margin + 1 && fabsf(mine[1] - mean[1]) <= margin + 1;
  if (!__all_sync(~0u, agrees) || size < margin - 0.5f || size > 1 << 22) return {};
  return {__float2int_rn(mean[0]), __float2int_rn(mean[1])};
}

// Loads the points and waits for the window. If the points of a pixel in the middle of the tile
// show that it is in the wrong place, it is moved and copied again.
template <class T, int kCellBytes>
__device__ __forceinline__ void finish_loading(Tile<T, kCellBytes>& tile) {
  const Tiling& t = tile.t;
  int* shift = reinterpret_cast<int*>(tile.memory + t.shared_memory) - 2;
  tile.load_points();
  __syncwarp();
  if (ptx::warp_index() == t.middle / tile.kPixels) {
    const auto found = common_shift(tile.points(t.middle % tile.kPixels), tile.p.points, t.margin);
    if (tile.lane == 0) store(shift, found);
  }
  ptx::wait_copies<0>(0);
  __syncthreads();
  const int shift_x = shift[0], shift_y = shift[1];
  if (!__any_sync(~0u, shift_x | shift_y)) return;
  tile.place_window(shift_y, shift_x);
  start_window(tile);
  ptx::wait_copies<0>(0);
  __syncthreads();
}

template <class T, int kCellBytes>
struct NearPoint {
  static constexpr int kSize = Tile<T, kCellBytes>::kSize;

  float *offset, *weight;  // in shared memory
  bool in_window;
  bool far;  // whether it touches the image outside the window
  // Outside the window the rest is arbitrary but safe to read. This thread's first corner may be a
  // lower or a right one, and the fractions count from there.
  bool flip_y, flip_x;
  Position<float> at;
  uint32_t corners[4];  // addresses

  // This thread's i-th vector of each corner.
  __device__ __forceinline__ Corners<T, kSize> read(int i) const {
    Corners<T, kSize> vectors;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      vectors.of[corner] = Packed<T, kSize>::load(ptx::shared_pointer(corners[corner] ^ 16 * i));
    }
    return vectors;
  }
};

// One axis of the window, for one thread.
struct WindowAxis {
  FloatAnchor anchor;  // in the window
  int limit;           // the first corners that are in the window and touch the image

  __device__ __forceinline__ WindowAxis(const Axis& axis, const Window& window, int start, int cell)
      : anchor{ptx::pinned(FloatAnchor::at(axis.anchor(cell) - start).magic)},
        limit(ptx::pinned(min(window.cells - 1, axis.size - start))) {}
};

// Calls body(NearPoint) for each point of this thread's pixel. Returns a bit for each far one.
// With `kWhole` the window is the image, which has no border.
template <bool kWhole, class T, int kCellBytes, class Body>
__device__ __forceinline__ unsigned for_each_near_point(const Tile<T, kCellBytes>& tile,
                                                        Body&& body) {
  const Problem& p = tile.p;
  const Tiling& t = tile.t;
  const WindowAxis rows(p.y, t.y, tile.top, tile.y), columns(p.x, t.x, tile.left, tile.x);
  // The parities of the first corner. Larger cells span enough banks by themselves.
  const int odd_y = kCellBytes == 32 ? ptx::pinned(tile.lane / 2 % 2) : 0,
            odd_x = kCellBytes <= 64 ? ptx::pinned(tile.lane % 2) : 0;
  // Cell (y, x) is at y * pitch_y + x * pitch_x, and so much further on if y or x is odd.
  const int pitch_y = t.x.cells * kCellBytes, pitch_x = 2 * kCellBytes;
  const int if_odd_y = 2 * kCellBytes - pitch_y, if_odd_x = -kCellBytes;
  const uint32_t origin =
      ptx::pinned(ptx::shared_address(tile.memory) + 16 * tile.vector(tile.lane, 0) +
                  odd_y * if_odd_y + odd_x * if_odd_x);
  const int other_y = ptx::pinned((1 - 2 * odd_y) * if_odd_y),
            other_x = ptx::pinned((1 - 2 * odd_x) * if_odd_x);
  const uint32_t zeros = ptx::shared_address(tile.memory) + t.window_bytes;

  NearPoint<T, kCellBytes> point;
  point.offset = tile.points();
  point.weight = point.offset + 2 * p.points;
  unsigned far = 0;
#pragma unroll 1
  for (int k = 0; k < p.points; ++k, point.offset += 2, ++point.weight) {
    auto& [y, x] = point.at;
    y = rows.anchor.locate(t.taps[k].y, point.offset[1]);
    x = columns.anchor.locate(t.taps[k].x, point.offset[0]);
    const bool touches = inside<unsigned>(y.cell + unsigned(tile.top + 1), p.y.size + 1) &
                         inside<unsigned>(x.cell + unsigned(tile.left + 1), p.x.size + 1);
    point.in_window = kWhole ? touches : inside(y.cell, rows.limit) & inside(x.cell, columns.limit);
    point.far = !point.in_window & touches;
    if (point.far) far |= 1u << k;
    if (!point.in_window) y.cell = x.cell = 0;
    point.flip_y = (y.cell ^ odd_y) & 1;
    point.flip_x = (x.cell ^ odd_x) & 1;
    uint32_t first = origin + uint32_t(y.cell) * pitch_y + uint32_t(x.cell) * pitch_x;
    if (point.flip_y) y.fraction = 1 - y.fraction, first += pitch_y;
    if (point.flip_x) x.fraction = 1 - x.fraction, first += pitch_x;
    const int down = other_y + (point.flip_y ? -pitch_y : pitch_y);
    const int along = other_x + (point.flip_x ? -pitch_x : pitch_x);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      point.corners[i] = first + i / 2 * down + i % 2 * along;
      const bool in_image = inside(y.cell + (point.flip_y ^ i / 2), p.y.size) &
                            inside(x.cell + (point.flip_x ^ i % 2), p.x.size);
      // The zeros are read in the banks that the corner would have had.
      if (kWhole && !in_image) point.corners[i] = zeros | point.corners[i] % kZeroBytes;
    }
    body(point);
  }
  return far;
}

}  // namespace matchops::deform2d
