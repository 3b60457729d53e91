// Half types on tensor cores. The products of 16 pixels of `left` with the pixels of `right` are a
// band of a matrix product over the group's channels, and a diagonal of that band is a disparity:
//
//          right ->                       The volume is kept in shared memory as it is in global
//   left | 3 2 1 0 . . .                  memory, [disparity][pixel], and the fragments are moved
//     |  | . 3 2 1 0 . .                  to and from it element by element. Rows above and below
//     v  | . . 3 2 1 0 .                  take, or supply as zeros, what lies outside the band.
//
// An image is one long row, as in planes.cuh. A block has 128 pixels of one group and takes 64
// disparities at a time, and a warp has two sets of 16 pixels. The width is a multiple of 8, so
// each 8 x 8 part of the product lies either within a row of the image or wholly outside it.
//
// Both directions are bound by moving the volume.
#include "matching/disparity/planes.cuh"

namespace matchops::disparity {
namespace {

constexpr int kWarps = 4, kChunk = 64, kSteps = kChunk / 16 + 1, kMargin = 16;
// In elements. Odd multiples of 16 bytes keep the rows on different banks.
constexpr int kPitch = kTile + 8, kWidePitch = kTile + kChunk + 8;

template <class T>
struct Shared {
  T volume[kMargin + kChunk + kMargin][kPitch];
  T other[kBandChannels][kWidePitch];  // the pixels that the tile is compared with
};

template <class Params>
struct BandArgs : Params {
  Divisor by_width, by_parts, by_tiles, by_groups;
};

// Starts to copy `vectors` of 8 pixels from `first` on, of 16 channels of which `count` exist.
template <class T, int kRowPitch>
__device__ __forceinline__ void copy_features(T (*to)[kRowPitch], const Planes<T, true>& from,
                                              int count, int first, int vectors) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, pixel = first + 8 * lane;
  const bool there = inside(pixel, from.pixels);
#pragma unroll
  for (int i = 0; i < kBandChannels; i += kWarps) {
    const bool valid = there & (warp + i < count);
    ptx::copy_async<16, true>(&to[warp + i][8 * lane],
                              valid ? from.from(warp + i).at(pixel) : from.data, valid,
                              lane < vectors);
  }
}

// This lane's row for ptx::load_matrices in 16 channels of 16 pixels. kPixelsFirst is whether
// matrix 1 has the second half of the pixels, or else of the channels.
template <bool kPixelsFirst, class T, int kRowPitch>
__device__ __forceinline__ const T* matrix_row(T (*features)[kRowPitch]) {
  const int lane = threadIdx.x % 32, odd = lane / 8 % 2, late = lane / 16;
  return &features[lane % 8 + 8 * (kPixelsFirst ? late : odd)][8 * (kPixelsFirst ? odd : late)];
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    forward_kernel(const __grid_constant__ BandArgs<ForwardParams> p) {
  using Mine = Planes<T, true>;
  auto& shared = *reinterpret_cast<Shared<T>*>(ptx::shared_memory());
  auto* const ours = reinterpret_cast<T(*)[kPitch]>(&shared + 1);
  const int lane = threadIdx.x % 32, warp = ptx::warp_index();
  int sample = blockIdx.x;
  const int first = p.by_parts.peel(sample) * kChunk, count = min(kChunk, p.disparities - first);
  const int tile = p.by_tiles.peel(sample) * kTile;
  const int group = p.by_groups.peel(sample), channel = group * p.group_channels;
  ptx::await_previous_kernel();
  copy_features(ours, Mine::of(p, p.left, sample, channel), p.group_channels, tile, kTile / 8);
  copy_features(shared.other, Mine::of(p, p.right, sample, channel), p.group_channels,
                tile - first - kChunk, (kTile + kChunk) / 8);
  ptx::commit_copies();
  ptx::wait_copies<0>(0);
  __syncthreads();

  const float scale = float(p.scale);
#pragma unroll
  for (int set = 0; set < 2; ++set) {
    const int x = 32 * warp + 16 * set;
    uint32_t a[4];
    ptx::load_matrices<true>(a, matrix_row<true>(ours) + x);
    int room[2];  // how far each half of the set may look to the left, beyond `first`
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int pixel = tile + x + 8 * half;
      room[half] = p.by_width.peel(pixel) - first;
    }
    T* const diagonal = &shared.volume[kMargin + lane / 4 - lane % 4 * 2][x + lane / 4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (16 * step - 15 >= count) break;
      uint32_t b[4];
      ptx::load_matrices<true>(b, matrix_row<false>(shared.other) + kChunk + x - 16 * step);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        float sums[4] = {};
        ptx::mma<T>(sums, a, b[2 * n], b[2 * n + 1]);
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          const int distance = 16 * step + 8 * (m - n);
          if (distance < 0 || distance > kChunk) continue;
          const uint32_t pair = ptx::pack<T>(scale * sums[2 * m], scale * sums[2 * m + 1]);
          const auto both = bit_cast<Vector<T, 2>>(distance <= room[m] ? pair : 0);
          diagonal[distance * kPitch + 8 * m] = both.value[0];
          diagonal[(distance - 1) * kPitch + 8 * m] = both.value[1];
        }
      }
    }
  }
  __syncthreads();

  const int x = threadIdx.x % 16 * 8, row = threadIdx.x / 16;
  Mine out = Mine::of(p, p.out, sample, group).from(first + row);
  if (tile + x >= out.pixels) return;
#pragma unroll
  for (int d = 0; d < kChunk; d += 2 * kWarps, out = out.from(2 * kWarps)) {
    const auto vector = load<8>(&shared.volume[kMargin + row + d][x]);
    if (row + d < count) store_global(out.at(tile + x), vector);
  }
}

// Starts to copy the gradient of a chunk of disparities. For `right`, disparity d is needed from d
// pixels further on, so its row begins at the vector that holds that pixel, and is one longer.
template <class T>
__device__ __forceinline__ void copy_gradient(Shared<T>& shared, const Planes<T, true>& grad,
                                              int tile, int first, int count, bool left) {
  const auto copy = [&](const Planes<T, true>& plane, int d, int x, int shift, bool wanted) {
    const int pixel = tile + x + (left ? 0 : first + shift);
    const bool valid = (d < count) & (pixel < grad.pixels);
    ptx::copy_async<16, true>(&shared.volume[kMargin + d][x], valid ? plane.at(pixel) : grad.data,
                              valid, wanted);
  };
  Planes<T, true> plane = grad.from(first + threadIdx.x / 16);
#pragma unroll
  for (int d = 0; d < kChunk; d += 8, plane = plane.from(8)) {
    copy(plane, d + threadIdx.x / 16, threadIdx.x % 16 * 8, d, true);
  }
  const int d = threadIdx.x % kChunk;
  copy(grad.from(first + d), d, kTile, d / 8 * 8, !left && threadIdx.x < kChunk);
}

// A block has one gradient, as channels times pixels, summed over the other map's pixels.
template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    backward_kernel(const __grid_constant__ BandArgs<BackwardParams> p) {
  auto& shared = *reinterpret_cast<Shared<T>*>(ptx::shared_memory());
  const int lane = threadIdx.x % 32, x = 32 * ptx::warp_index();
  int sample = blockIdx.x;
  const bool left = p.by_parts.peel(sample) == 0 && p.grad_left.data;
  const int tile = p.by_tiles.peel(sample) * kTile, sign = left ? 1 : -1;
  const int group = p.by_groups.peel(sample), channel = group * p.group_channels;
  const Gradient<T, true> gradient(p, left, sample, group, channel);
  for (int i = threadIdx.x; i < 2 * kMargin * kPitch / 8; i += 32 * kWarps) {
    const int skipped = i < kMargin * kPitch / 8 ? 0 : kChunk;
    store(shared.volume[skipped] + 8 * i, Vector<T, 8>{});
  }
  int room[4];  // how far each 8 of the warp's pixels may look
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    int pixel = tile + x + 8 * n;
    const int column = p.by_width.peel(pixel);
    room[n] = left ? column : p.width - 8 - column;
  }
  const T* diagonals[2];  // of this lane's two elements in each 8 x 8 part
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int d = sign * (lane / 4 - lane % 4 * 2 - i);
    diagonals[i] = &shared.volume[kMargin + d][x + lane / 4 + (left ? 0 : d & 7)];
  }
  const T* features = matrix_row<false>(shared.other) + x + (left ? kChunk : 0);
  ptx::await_previous_kernel();

  float sums[4][4] = {};
#pragma unroll 1
  for (int first = 0; first < p.disparities; first += kChunk) {
    const int count = min(kChunk, p.disparities - first);
    if (first) __syncthreads();
    copy_gradient(shared, gradient.grad, tile, first, count, left);
    copy_features(shared.other, gradient.other, p.group_channels,
                  left ? tile - first - kChunk : tile + first, (kTile + kChunk) / 8);
    ptx::commit_copies();
    ptx::wait_copies<0>(0);
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (16 * step - 15 >= count) break;
#pragma unroll
      for (int set = 0; set < 2; ++set) {
        uint32_t a[4];
        ptx::load_matrices<false>(a, features + 16 * set - sign * 16 * step);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int n = 2 * set + half;
          uint32_t b[2];
#pragma unroll
          for (int k = 0; k < 2; ++k) {
            const int distance = 16 * step + sign * 8 * (half - k), at = distance * kPitch + 8 * n;
            const uint32_t pair = __byte_perm(diagonals[0][at].bits, diagonals[1][at].bits, 0x5410);
            b[k] = distance <= room[n] - first ? pair : 0;
          }
          ptx::mma<T>(sums[n], a, b[0], b[1]);
        }
      }
    }
  }

  // Neighbouring lanes trade pairs of pixels, so that each writes a run of four.
  const bool odd = lane % 2;
  unsigned not_finite = 0;
  const auto pixel_of = [&](int i) { return tile + x + i / 2 * 16 + odd * 8 + lane % 4 / 2 * 4; };
  const auto channel_of = [&](int i) { return lane / 4 + i % 2 * 8; };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float run[kRun];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float early = sums[i / 2 * 2][i % 2 * 2 + j], late = sums[i / 2 * 2 + 1][i % 2 * 2 + j];
      const float got = __shfl_xor_sync(~0u, odd ? early : late, 1);
      run[j] = odd ? got : early, run[2 + j] = odd ? late : got;
    }
    if (channel_of(i) < p.group_channels && pixel_of(i) < gradient.result.pixels) {
      not_finite |= !gradient.write(p, channel_of(i), pixel_of(i), run) << i;
    }
  }
#pragma unroll 1
  for (; not_finite; not_finite &= not_finite - 1) {
    const int i = __ffs(not_finite) - 1;
    gradient.write_directly(p, p.by_width, channel_of(i), pixel_of(i));
  }
}

template <class Params, class Kernel>
void launch(const Context& context, const Params& p, int parts, int more_bytes, Kernel&& kernel) {
  const int tiles = ceil_div(p.height * p.width, kTile);
  cuda::launch(
      context, "disparity.banded",
      p.left.dtype == DType::float16 ? kernel(Half{}) : kernel(BFloat16{}),
      {p.batch * p.groups * tiles * parts, 32 * kWarps, int{sizeof(Shared<Half>)} + more_bytes},
      BandArgs<Params>{p, Divisor(p.width), Divisor(parts), Divisor(tiles), Divisor(p.groups)});
}

}  // namespace

void banded(const Context& context, const ForwardParams& p) {
  launch(context, p, ceil_div(p.disparities, kChunk), kBandChannels * kPitch * sizeof(Half),
         [](auto type) { return forward_kernel<decltype(type)>; });
}

void banded(const Context& context, const BackwardParams& p) {
  launch(context, p, (p.grad_left.data != nullptr) + (p.grad_right.data != nullptr), 0,
         [](auto type) { return backward_kernel<decltype(type)>; });
}

}  // namespace matchops::disparity
