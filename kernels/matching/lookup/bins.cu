#include "common/scatter/sorting.cuh"
#include "matching/lookup/bins.cuh"

namespace matchops::lookup {
namespace {

struct WindowLabelArgs {
  Problem p;
  WindowBins bins;
  Divisor width, height, levels;
  scatter::SortBuffers buffers;
  int count, no_bin;
};

template <class W>
__global__ void label_kernel(const __grid_constant__ WindowLabelArgs args) {
  const Problem& p = args.p;
  cuda::for_each_item(args.count, [&](int64_t number) {
    int sample = int(number);
    const int x = args.width.peel(sample), y = args.height.peel(sample);
    const int l = args.levels.peel(sample);
    const Position<W> at = p.window<W>(sample, l, y, x);
    args.buffers.points[number] = int(number);
    args.buffers.bins[number] =
        p.touches(at, l)
            ? args.bins.at(p, sample, l, at.y.cell + p.across(), at.x.cell + p.across()) + 1
            : args.no_bin;
  });
}

}  // namespace

WindowBins sort_windows(const Context& context, const Problem& p) {
  WindowLabelArgs args{p, WindowBins(p), Divisor(p.width), Divisor(p.height), Divisor(p.levels)};
  args.count = int(p.batch * p.levels * p.pixels());
  args.no_bin = int(p.batch * args.bins.per_sample + 1);
  const int64_t pitch = round_up(args.count, 64);
  int* words = static_cast<int*>(context.scratch((4 * pitch + args.no_bin) * sizeof(int)));
  args.buffers = {words, words + pitch, words + 2 * pitch, words + 3 * pitch};
  cuda::launch(context, "lookup.label",
               p.first.dtype == DType::float64 ? label_kernel<double> : label_kernel<float>,
               cuda::grid_for(args.count), args);
  WindowBins bins = args.bins;
  bins.begins = words + 4 * pitch;
  bins.windows =
      scatter::sort_points(context, args.buffers, args.count, words + 4 * pitch, args.no_bin);
  bins.labels = bins.windows - 2 * pitch;
  return bins;
}

}  // namespace matchops::lookup
