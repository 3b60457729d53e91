// Makes a LayerTable on the device.
//
// Its layers have equally many points and very different sizes, so each is cut into bands of its
// own height, which take about equally long.
#pragma once

#include "common/reduce.cuh"
#include "common/scatter/bins.cuh"

namespace matchops::scatter {

// Sizes has size(layer), something with a height and a width. They must add up to at most
// job.cells.
template <class Sizes>
struct TableArgs {
  Sizes sizes;
  Layer* table;
  int layers, layer_points, band_points;

  __device__ __forceinline__ Layer layer(int height, int width) const {
    // Consecutive queries form a few long rows, so a patch is wide.
    Layer layer(height, width, 127);
    const float spans = float(max(height, 1)) * max(width, kSpan) / kSpan;
    const float points = 1.125f * layer_points / spans;  // in a row of a span
    const float rows = band_points / (points + kRowPoints);
    const float most = points > kMaxWarpPoints * 3 / 4 ? rows * (kDenseBandWarps - 2) : rows;
    const int bands = ceil_div(max(height, 1), min(max(int(most), 3), kMaxBandRows));
    layer.cut_into_bands(ceil_div(max(height, 1), bands));
    return layer;
  }
};

// Fills in the table, with a single warp.
template <class Sizes>
__global__ void table_kernel(const __grid_constant__ TableArgs<Sizes> args) {
  const int lane = threadIdx.x;
  const auto before = [&](int mine, int& total) {
    const int sum = warp_prefix(mine);
    const int found = total + sum - mine;
    total += __shfl_sync(~0u, sum, 31);
    return found;
  };
  int cells = 0, bins = 0, bands = 0;
  ptx::await_previous_kernel();
  for (int index = lane; index - lane <= args.layers; index += 32) {
    const auto size = args.sizes.size(min(index, args.layers - 1));
    Layer layer = index < args.layers ? args.layer(size.height, size.width) : args.layer(0, 0);
    layer.first_cell = before(layer.height * layer.width, cells);
    layer.first_bin = before(layer.bins(), bins);
    layer.first_band = before(layer.bands(), bands);
    if (index <= args.layers) args.table[index] = layer;
  }
}

// `bins` is what the layers have together, or zero if the host does not know.
template <class Sizes>
LayerTable make_table(const Context& context, const Job& job, const Sizes& sizes, int layers,
                      int bins) {
  const int64_t all = effort(job) * job.samples * job.groups * ceil_div(job.channels, 32);
  const int warps = 96 * cuda::device_info(context.device).multiprocessors;
  const TableArgs<Sizes> args{sizes, context.scratch<Layer>(layers + 1), layers,
                              job.points / layers,
                              int(std::clamp<int64_t>(all / warps, 128, 4096))};
  cuda::launch(context, "scatter.table", table_kernel<Sizes>, {1, 32}, args);
  return {args.table, Divisor(layers), bins ? bins : 4 * job.cells + 8 * layers, args.band_points};
}

}  // namespace matchops::scatter
