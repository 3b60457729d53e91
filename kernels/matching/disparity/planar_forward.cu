// The volume of planar maps. Tiling: see planes.cuh. A block has one tile of one group, and a warp
// for each 16 of up to 128 disparities. Channels pass through shared memory 16 at a time.
//
// float32 is bound by writing the volume, and the half types by reading shared memory.
#include "matching/disparity/planes.cuh"

namespace matchops::disparity {
namespace {

constexpr int kMostWarps = kTile / kDisparities, kChannels = 16;
constexpr int kTiles = 3;  // of a channel: two of `right`, and one of `left`

struct ForwardArgs : ForwardParams {
  Divisor by_width, by_parts, by_tiles, by_groups;
};

template <class T, bool kVectors>
__global__ void __launch_bounds__(32 * kMostWarps, 2)
    forward_kernel(const __grid_constant__ ForwardArgs p) {
  using Mine = Planes<T, kVectors>;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index(), warps = blockDim.x / 32;
  int sample = blockIdx.x;
  const int block_first = p.by_parts.peel(sample) * warps * kDisparities;
  const int pixel = p.by_tiles.peel(sample) * kTile + lane * kRun;
  const int group = p.by_groups.peel(sample), first = block_first + warp * kDisparities;
  Run* const staged = reinterpret_cast<Run*>(ptx::shared_memory());
  ptx::await_previous_kernel();

  float sums[kDisparities][kRun] = {};
#pragma unroll 1
  for (int done = 0; done < p.group_channels; done += kChannels) {
    const int channel = group * p.group_channels + done;
    const int count = min(kChannels, p.group_channels - done);
    const Mine left = Mine::of(p, p.left, sample, channel);
    const Mine right = Mine::of(p, p.right, sample, channel);
    if (done) __syncthreads();
    stage<kTiles, 2>(staged, warp, warps, count, [&](int c, int tile) {
      if (tile == 2) return left.from(c).read(pixel);
      const bool reached = tile == 0 && kTile - lane * kRun <= warps * kDisparities;
      return right.from(c).read(pixel - block_first - (reached ? kTile : 0));
    });
    __syncthreads();
#pragma unroll 2
    for (int c = 0; c < count; ++c) {
      const Run* runs = staged + c * kTiles * 32 + lane;
      const Run ours = runs[2 * 32];
      float theirs[kWindow];
      read_window(theirs, runs + 32 - (warp + 1) * (kDisparities / kRun));
#pragma unroll
      for (int n = 0; n < kDisparities * kRun; ++n) {
        const int d = n / kRun, i = n % kRun;
        sums[d][i] += ours.value[i] * theirs[kDisparities + i - d];
      }
    }
  }

  Mine out = Mine::of(p, p.out, sample, group).from(first);
  if (pixel >= out.pixels) return;
  const float scale = float(p.scale);
#pragma unroll
  for (int n = 0; n < kDisparities * kRun; ++n) sums[n / kRun][n % kRun] *= scale;
  Reach(p, p.by_width, pixel, true).mask(sums, first);
#pragma unroll
  for (int d = 0; d < kDisparities; ++d, out = out.from(1)) {
    if (d < p.disparities - first) out.write(pixel, sums[d], 1);
  }
}

}  // namespace

void planar(const Context& context, const ForwardParams& p, bool vectors) {
  const int all_warps = ceil_div(p.disparities, kDisparities);
  const int parts = ceil_div(all_warps, kMostWarps), tiles = ceil_div(p.height * p.width, kTile);
  const ForwardArgs args{p, Divisor(p.width), Divisor(parts), Divisor(tiles), Divisor(p.groups)};
  const cuda::Grid grid{p.batch * p.groups * tiles * parts, 32 * ceil_div(all_warps, parts),
                        std::min(kChannels, p.group_channels) * kTiles * 32 * int{sizeof(Run)}};
  dispatch_planar(p, vectors, [&](auto type, auto aligned, const char* name) {
    cuda::launch(context, name, forward_kernel<decltype(type), aligned>, grid, args);
  });
}

}  // namespace matchops::disparity
