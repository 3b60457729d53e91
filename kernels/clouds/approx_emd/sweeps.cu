// All the sweeps of all samples, in one launch.
//
// Each sweep of each sample is cut into the same number of items. Blocks take them in order from
// one counter, and wait until the sample's earlier sweeps are done. What a block waits for has
// therefore been taken by a block that runs, so this needs no barrier across the grid and no
// guarantee that all blocks are resident. Which block takes an item has no effect on its result.
// Why: 21 launches would cost the host more than a small problem costs the GPU, and one sample's
// last blocks overlap the next sweep of the others.
#include "clouds/approx_emd/tile.cuh"
#include "common/reduce.cuh"

namespace matchops::approx_emd {
namespace {

constexpr int kSweeps = 2 * kLevels + 1;
constexpr int kMaxWarps = 8, kMaxSplit = 2;

// The warps that are resident on a multiprocessor.
template <class W>
constexpr int kResident = sizeof(W) == 4 ? 24 : 8;

template <class W>
struct SweepArgs {
  Work<W> work;
  int items;  // of a sweep over y; one over x has an extra one, for the rest of its step
};

// Collects the points of y that can still take mass.
template <class W>
__device__ void gather_open(const SampleWork<W>& sample, int step, int* of_warp) {
  constexpr int kEach = 4;
  const int count = sample.progress().counts[step];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int total = 0;
  for (int first = 0; first < count; first += kEach * blockDim.x) {
    Weighted<W> points[kEach] = {};
    int indices[kEach], places[kEach], mine = 0;
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      const int i = first + (warp * kEach + k) * 32 + lane;
      if (i < count) {
        points[k] = {sample.points(1)[i].at, sample.masses(1)[i]};
        indices[k] = sample.indices(1)[i];
      }
    }
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      const unsigned open = __ballot_sync(~0u, points[k].weight > 0);
      places[k] = mine + __popc(open & ((1u << lane) - 1));
      mine += __popc(open);
    }
    if (lane == 0) of_warp[warp] = mine;
    __syncthreads();
    int before = 0;
#pragma unroll 1
    for (int other = 0; other < blockDim.x / 32; ++other) {
      if (other == warp) before = total;
      total += of_warp[other];
    }
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      if (!(points[k].weight > 0)) continue;
      sample.open()[before + places[k]] = points[k];
      sample.indices(1)[before + places[k]] = indices[k];
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) sample.progress().counts[step + 1] = total;
}

template <class W>
__device__ void write_cost(const SampleWork<W>& sample, double* of_warp) {
  double cost = 0;
  const int length = sample.length(1);
#pragma unroll 8
  for (int i = threadIdx.x; i < length; i += blockDim.x) cost += sample.costs()[i];
  cost = warp_sum(cost);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = cost;
  __syncthreads();
  const bool bad = sample.bad();
  if (threadIdx.x == 0) {
#pragma unroll 1
    for (int other = 1; other < blockDim.x / 32; ++other) cost += of_warp[other];
    sample.write_cost(cost);
  }
  for (int side = 0; side < 2 && bad; ++side) {
#pragma unroll 1
    for (int i = threadIdx.x; i < sample.length(side); i += blockDim.x)
      sample.fill_gradient(side, i, NAN);
  }
}

// Where there are more items than tiles, several share one.
template <bool kOverX, bool kSquared, class W>
__device__ __forceinline__ void sweep(const SampleWork<W>& sample, WarpMemory<W>* memory, int step,
                                      int item, int items) {
  const int rows = sample.rows(kOverX, step), tiles = ceil_div(rows, kTile);
  int split = 0;
  while (split < kMaxSplit && tiles << (split + 1) <= items) ++split;
  const bool gradient = sample.work.sides[!kOverX].gradient && (step > 0 || !kOverX);
#pragma unroll 1
  for (int index = item; index < tiles << split; index += items) {
    if (index != item) __syncthreads();
    dispatch_kind<kOverX>(kSquared, gradient, [&](auto kind) {
      sweep_tile<decltype(kind)>(sample, memory, step, rows, index, split);
    });
  }
}

template <class W, bool kSquared>
__global__ void __launch_bounds__(kMaxWarps * 32, kResident<W> / kMaxWarps)
    sweeps_kernel(const __grid_constant__ SweepArgs<W> args) {
  __shared__ struct {
    int64_t sample;
    int sweep, item;
  } task;
  const Work<W>& work = args.work;
  auto* memory = reinterpret_cast<WarpMemory<W>*>(ptx::shared_memory());
  const int each = args.items + 1;
  ptx::await_previous_kernel();

  Progress<W>* finished = nullptr;
  while (true) {
    if (threadIdx.x == 0) {
      int64_t index = atomicAdd(reinterpret_cast<unsigned long long*>(work.next_item), 1ull);
      if (finished) ptx::count_released(&finished->done);
      const int item = int(peel(index, each));
      const int64_t sample = peel(index, work.p.batch);
      task = {sample, int(index), item};
      finished = work.progress + sample;
      while (index < kSweeps && ptx::load_acquired(&finished->done) < int(index) * each) continue;
    }
    __syncthreads();
    if (task.sweep >= kSweeps) return;
    const SampleWork<W> sample{work, task.sample};
    const int step = task.sweep / 2, item = task.item - 1;
    if (task.sweep % 2) {
      if (item >= 0) sweep<false, kSquared>(sample, memory, step, item, args.items);
    } else if (item >= 0) {
      sweep<true, kSquared>(sample, memory, step, item, args.items);
    } else if (step < kLevels) {
      gather_open(sample, step, reinterpret_cast<int*>(memory));
    } else if (work.p.cost) {
      write_cost(sample, reinterpret_cast<double*>(memory));
    }
    __syncthreads();
  }
}

}  // namespace

template <class W>
void launch_sweeps(const Context& context, const Work<W>& work) {
  const ForwardParams& p = work.p;
  const int64_t resident_warps = cuda::device_info(context.device).multiprocessors * kResident<W>;
  const int tiles = std::max({work.sides[0].places, work.sides[1].places, kTile}) / kTile;
  // Enough warps to fill the device, and more for long rows, but none with under two tiles of
  // columns.
  int warps = 1;
  while (warps < kMaxWarps && 4 * warps <= tiles &&
         (p.batch * tiles * warps < resident_warps || 32 * warps <= tiles)) {
    warps *= 2;
  }
  // Several waves of items even out their lengths, but each item has a cost.
  const int64_t resident = resident_warps / warps, waves = std::clamp(tiles / 8, 1, 4);
  const int most = 4 * p.batch * tiles * warps <= resident_warps ? 2 * tiles : tiles;
  const int items = int(std::min<int64_t>(ceil_div(waves * resident, p.batch), most));
  const cuda::Grid grid{std::min(resident, p.batch * (items + 1)), 32 * warps,
                        warps * int{sizeof(WarpMemory<W>)}};
  cuda::launch(context, "approx_emd.sweeps",
               p.squared ? sweeps_kernel<W, true> : sweeps_kernel<W, false>, grid,
               SweepArgs<W>{work, items});
}

template void launch_sweeps(const Context&, const Work<float>&);
template void launch_sweeps(const Context&, const Work<double>&);

}  // namespace matchops::approx_emd
