// The largest magnitude among the coordinates of each cloud, in any number of dimensions.
#include "clouds/shared/index.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::clouds {
namespace {

constexpr int kThreads = 512, kEach = 8, kBlockElements = 4 * kEach * kThreads, kMaxParts = 256;

template <class W>
struct ReachArgs {
  Clouds clouds;
  Bits<W>* reach;
  int parts;  // the blocks of a cloud
};

template <class W>
__global__ void __launch_bounds__(kThreads)
    reach_kernel(const __grid_constant__ ReachArgs<W> args) {
  __shared__ Bits<W> shared_scratch[kThreads / 32];
  int64_t side = blockIdx.x;
  const int64_t part = peel(side, args.parts), number = side;
  const int64_t sample = peel(side, args.clouds.batch);
  const Cloud& cloud = args.clouds.side[side];
  ptx::await_previous_kernel();
  const int length = cloud.length(sample);
  // Memory is read in its own order: as lines of `inner` elements, often just one line.
  const bool by_point = cloud.stride[2] < cloud.stride[1];
  const int64_t step = cloud.stride[1 + by_point], pitch = cloud.stride[2 - by_point];
  const int64_t count = int64_t{length} * cloud.dims, inner = by_point ? cloud.dims : length;
  Bits<W> reach = 0;
  dispatch_narrower<W>(cloud.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(cloud.data) + sample * cloud.stride[0];
    const auto read = [&](auto&& offset_of) {
#pragma unroll 1
      for (int64_t first = part * kEach * kThreads; first < count;
           first += args.parts * kEach * kThreads) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          const int64_t element = min(first + i * kThreads + threadIdx.x, count - 1);
          reach = max(reach, magnitude_bits(widen(data[offset_of(element)])));
        }
      }
    };
    if (pitch == inner * step) return read([&](int64_t element) { return element * step; });
    read([&](int64_t line) {
      const int64_t within = peel(line, inner);
      return line * pitch + within * step;
    });
  });
  reach = block_reduce(reach, shared_scratch, [](auto a, auto b) { return max(a, b); });
  if (threadIdx.x == 0 && args.parts > 1) atomicMax(args.reach + number, reach);
  if (threadIdx.x == 0 && args.parts == 1) args.reach[number] = reach;
}

}  // namespace

template <class W>
const Bits<W>* measure_reach(const Context& context, const Clouds& clouds) {
  const int size = std::max(clouds.side[0].size, clouds.side[1].size);
  const int64_t wanted = ceil_div(int64_t{size} * clouds.side[0].dims, kBlockElements);
  const int parts = int(std::clamp<int64_t>(wanted, 1, kMaxParts));
  Bits<W>* reach = context.scratch<Bits<W>>(2 * clouds.batch);
  if (parts > 1) cuda::zero(context, reach, 2 * clouds.batch * sizeof(*reach));
  cuda::launch(context, "index.reach", reach_kernel<W>, {2 * clouds.batch * parts, kThreads},
               ReachArgs<W>{clouds, reach, parts});
  return reach;
}

template const Bits<float>* measure_reach<float>(const Context&, const Clouds&);
template const Bits<double>* measure_reach<double>(const Context&, const Clouds&);

}  // namespace matchops::clouds
