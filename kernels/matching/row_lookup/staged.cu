// A block takes 32 pixels and a few channels. Rows lie along D and the result along x, so it turns
// from one to the other in shared memory, and both sides move whole sectors whatever the positions.
//
//              rows: threads along the spans           result: a lane for each pixel, and a warp
//                                                      for each window of a level and channel
//   forward    copy the spans to shared memory    ->   pool and interpolate
//   backward   add each entry's gradient          <-   put the gradients of the windows' cells
//   there
//
// What limits both is the traffic of the spans.
#include "common/launch.cuh"
#include "matching/row_lookup/strategies.h"

namespace matchops::row_lookup {
namespace {

constexpr int kThreads = 128, kPixels = 32, kInFlight = 5;  // the last are a thread's loads

// What the threads along a span need to know of its pixel.
struct alignas(16) Span {
  int64_t offset;  // of its first row
  int cell, begin;
};

// The numbers that a block keeps for one row. An odd pitch spreads the lanes over the banks.
MATCHOPS_INLINE int pitch_of(const ForwardParams& p) { return p.span() | 1; }
MATCHOPS_INLINE int pitch_of(const BackwardParams& p) { return p.levels * (p.taps() + 1) | 1; }

template <class Params>
int64_t bytes_for(const Params& p, int channels) {
  return kPixels *
         (sizeof(Span) + int64_t{channels} * pitch_of(p) * size_of(wide(p.rows.map.dtype)));
}

// As many as leave room for several blocks on a multiprocessor, in equal parts.
template <class Params>
int channels_for(const Params& p) {
  if (p.span() > 1024 || bytes_for(p, 1) > cuda::kPlainSharedMemory) return 0;
  const int most = int(std::max<int64_t>(12 * 1024 / (bytes_for(p, 1) - bytes_for(p, 0)), 1));
  return ceil_div(p.channels, ceil_div(p.channels, most));
}

template <class Params>
struct StagedArgs : Params {
  int block_channels;
  Divisor by_span;
};

template <class T, class Params>
class Block {
  using W = Wide<T>;

 public:
  // Ends with a barrier.
  __device__ __forceinline__ Block(const StagedArgs<Params>& p, const Map& rows, int64_t index)
      : p_(p), rows_(rows), spans_(reinterpret_cast<Span*>(ptx::shared_memory())) {
    first_channel_ = p.block_channels * int(peel(index, ceil_div(p.channels, p.block_channels)));
    channels_ = min(p.block_channels, p.channels - first_channel_);
    const int64_t pixel = index * kPixels + lane();
    present_ = pixel < p.pixels();
    at = p.pixel(present_ ? pixel : 0);
    place = p.template place<W>(at);
    if (threadIdx.x < kPixels) {
      spans_[lane()] = {at.template in<T>(rows, first_channel_) - static_cast<T*>(rows.data),
                        place.cell, present_ ? p.span_begin(place.cell) : p.entries};
    }
    __syncthreads();
  }

  static MATCHOPS_INLINE int64_t count(const StagedArgs<Params>& p) {
    return ceil_div(p.pixels(), kPixels) * ceil_div(p.channels, p.block_channels);
  }

  // Calls visit(level, channel, what is kept of its row) for each window of this lane's pixel.
  template <class Visit>
  __device__ __forceinline__ void for_each_window(Visit&& visit) const {
    if (!present_) return;
#pragma unroll 1
    for (int window = threadIdx.x / 32; window < p_.levels * channels_; window += kThreads / 32) {
      const int c = window % channels_;
      visit(window / channels_, first_channel_ + c, kept(c * kPixels + lane()));
    }
  }

  // Calls visit(span, entry, what is kept of its row, its address, its value) for each entry of the
  // spans that lies within its row.
  template <class Visit>
  __device__ __forceinline__ void for_each_entry(Visit&& visit) const {
    const int count = channels_ * kPixels * p_.span();
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
      int rows[kInFlight], entries[kInFlight];
      T *addresses[kInFlight], values[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        rows[k] = first + k * kThreads;
        const bool wanted = rows[k] < count;
        const int offset = p_.by_span.peel(rows[k]);
        const Span span = spans_[rows[k] % kPixels];
        entries[k] = wanted ? span.begin + offset : -1;
        addresses[k] = static_cast<T*>(rows_.data) +
                       (span.offset + rows[k] / kPixels * rows_.channel + entries[k]);
        if (inside(entries[k], p_.entries)) values[k] = *addresses[k];
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (!inside(entries[k], p_.entries)) continue;
        visit(spans_[rows[k] % kPixels], entries[k], kept(rows[k]), addresses[k], widen(values[k]));
      }
    }
  }

  Pixel at;  // this lane's
  Place<W> place;

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  __device__ __forceinline__ W* kept(int row) const {
    return reinterpret_cast<W*>(spans_ + kPixels) + row * pitch_of(p_);
  }

  const StagedArgs<Params>& p_;
  const Map& rows_;
  Span* spans_;
  int first_channel_, channels_;
  bool present_;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ StagedArgs<ForwardParams> p) {
  using W = Wide<T>;
  using Mine = Block<T, ForwardParams>;
  ptx::await_previous_kernel();
  for (int64_t index = blockIdx.x; index < Mine::count(p); index += gridDim.x) {
    const Mine block(p, p.rows.map, index);
    block.for_each_entry([](const Span& span, int entry, W* kept, T*, W value) {
      kept[entry - span.begin] = value;
    });
    __syncthreads();
    const int begin = p.span_begin(block.place.cell);
    block.for_each_window([&](int level, int channel, const W* kept) {
      p.template write_window<T>(block.at, block.place, level, channel,
                                 [&](int entry) { return kept[entry - begin]; });
    });
    __syncthreads();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    rows_kernel(const __grid_constant__ StagedArgs<BackwardParams> p) {
  using W = Wide<T>;
  using Mine = Block<T, BackwardParams>;
  const int cells = p.taps() + 1;
  ptx::await_previous_kernel();
  for (int64_t index = blockIdx.x; index < Mine::count(p); index += gridDim.x) {
    const Mine block(p, p.grad_rows.map, index);
    block.for_each_window([&](int level, int channel, W* kept) {
      const T* grad = p.template first_tap<T>(p.grad_out, block.at, level, channel);
#pragma unroll 5
      for (int k = 0; k < cells; ++k)
        kept[level * cells + k] = p.weight(grad, block.place, level, k);
    });
    __syncthreads();
    block.for_each_entry([&](const Span& span, int entry, const W* kept, T* address, W sum) {
      const auto weight = [&](int level, int k) { return kept[level * cells + k]; };
      *address = narrow<T>(sum + p.template entry_gradient<W>(span.cell, entry, weight));
    });
    __syncthreads();
  }
}

template <class T, class Params>
void launch(const Context& context, const char* name, void (*kernel)(StagedArgs<Params>),
            const Params& p) {
  const StagedArgs<Params> args{p, channels_for(p), Divisor(p.span())};
  cuda::Grid grid = cuda::grid_for(Block<T, Params>::count(args) * kThreads, kThreads);
  grid.shared_memory = int(bytes_for(p, args.block_channels));
  cuda::launch(context, name, kernel, grid, args);
}

}  // namespace

int staged_channels(const ForwardParams& p) { return channels_for(p); }
int staged_channels(const BackwardParams& p) { return channels_for(p); }

void staged_forward(const Context& context, const ForwardParams& p) {
  dispatch(p.out.dtype, [&](auto type) {
    using T = decltype(type);
    launch<T>(context, "row_lookup.staged_forward", forward_kernel<T>, p);
  });
}

void staged_rows_gradient(const Context& context, const BackwardParams& p) {
  dispatch(p.grad_out.dtype, [&](auto type) {
    using T = decltype(type);
    launch<T>(context, "row_lookup.staged_rows", rows_kernel<T>, p);
  });
}

}  // namespace matchops::row_lookup
