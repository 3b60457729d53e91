// gather_points in any layout. A thread has a column of a row: 16 bytes of channels, which it moves
// with one instruction where they lie together. For the gradient of the features the sources are
// sorted by their point, and a thread has a column of a point.
#include "clouds/gather/strategies.h"
#include "clouds/shared/sum_by_bin.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

namespace matchops::gather {
namespace {

template <class T, bool kVector>
struct Column {
  using W = Wide<T>;
  static constexpr int kWidth = 16 / sizeof(T);

  // body(i, value) for each of its channels.
  template <class Body>
  static __device__ __forceinline__ void read(const Problem& p, const Rows& rows, int64_t sample,
                                              int row, int column, Body&& body) {
    const T* from = rows.at<T>(sample, row, column * kWidth);
    Packed<T, kWidth> vector;
    if constexpr (kVector) vector = vector.load(from);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (kVector) {
        body(i, vector[i]);
      } else if (column * kWidth + i < p.channels) {
        body(i, widen(from[i * rows.channel]));
      }
    }
  }

  static __device__ __forceinline__ void write(const Problem& p, const Rows& rows, int64_t sample,
                                               int row, int column, const W (&values)[kWidth]) {
    T* to = rows.at<T>(sample, row, column * kWidth);
    if constexpr (kVector) {
      store_global(to, narrow<T>(values));
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (column * kWidth + i < p.channels) to[i * rows.channel] = narrow<T>(values[i]);
      }
    }
  }

  static MATCHOPS_INLINE int count(const Problem& p) { return ceil_div(p.channels, kWidth); }
};

// Calls `function` with the Column that serves both tensors.
template <class Function>
void dispatch_column(const Problem& p, const Rows& a, const Rows& b, Function&& function) {
  const int width = 16 / size_of(p.dtype);
  const auto has_vectors = [&](const Rows& rows) {
    return rows.channel == 1 && rows.row % width == 0 && rows.batch % width == 0 &&
           aligned(rows.data, 16);
  };
  const bool vectors = p.channels % width == 0 && has_vectors(a) && has_vectors(b);
  dispatch(p.dtype, [&](auto type) {
    vectors ? function(Column<decltype(type), true>{}) : function(Column<decltype(type), false>{});
  });
}

template <class C>
__global__ void forward_kernel(const __grid_constant__ ForwardParams p) {
  using W = typename C::W;
  const int columns = C::count(p);
  cuda::for_each_item(p.batch * p.rows * columns, [&](int64_t sample) {
    const bool planar = p.out.planar();
    const int fast = int(peel(sample, planar ? p.rows : columns));
    const int slow = int(peel(sample, planar ? columns : p.rows));
    const int row = planar ? fast : slow, column = planar ? slow : fast;
    W sums[C::kWidth] = {};
    for (int slot = 0; slot < p.slots; ++slot) {
      const int64_t source = (sample * p.rows + row) * p.slots + slot;
      const int point = p.point_of(source);
      const W weight = p.weight_of<W>(source);
      if (point >= 0) {
        C::read(p, p.features, sample, point, column,
                [&](int i, W value) { sums[i] = p.weight ? sums[i] + weight * value : value; });
      } else if (point == p.kSpoiled) {
        for (W& sum : sums) sum = NAN;
      }
    }
    C::write(p, p.out, sample, row, column, sums);
  });
}

template <class C>
struct PointTerms {
  using Sum = typename C::W;
  static constexpr int kWidth = C::kWidth;

  BackwardParams p;
  int64_t first_sample;
  Divisor sources, slots, points;

  __device__ __forceinline__ int operator()(int source) const {
    const int point = p.point_of(first_sample * sources.value + source);
    return point < 0 ? -1 : sources.divide(source) * p.points + point;
  }

  __device__ __forceinline__ void add(Sum (&sums)[kWidth], int source, int, int column) const {
    const Sum weight = p.weight_of<Sum>(first_sample * sources.value + source);
    const int row = slots.divide(sources.peel(source));
    C::read(p, p.grad, first_sample + source, row, column,
            [&](int i, Sum value) { sums[i] += weight * value; });
  }

  __device__ __forceinline__ void write(const Sum (&sums)[kWidth], int bin, int column) const {
    const int point = points.peel(bin);
    C::write(p, p.grad_features, first_sample + bin, point, column, sums);
  }
};

// kLanes threads share a source: several where a row's channels lie together, and otherwise one.
template <class C, int kLanes>
__global__ void weight_kernel(const __grid_constant__ BackwardParams p) {
  using W = typename C::W;
  const int64_t sources = p.batch * p.sources();
  cuda::for_each_item(round_up(sources * kLanes, 32), [&](int64_t item) {
    const int64_t source = item / kLanes;
    const int point = source < sources ? p.point_of(source) : p.kUnused;
    int64_t sample = source;
    const int row = int(peel(sample, p.sources())) / p.slots;
    W sum = point == p.kSpoiled ? NAN : 0;
    for (int column = item % kLanes; column < C::count(p) && point >= 0; column += kLanes) {
      W grads[C::kWidth] = {};
      C::read(p, p.grad, sample, row, column, [&](int i, W value) { grads[i] = value; });
      C::read(p, p.features, sample, point, column,
              [&](int i, W value) { sum += grads[i] * value; });
    }
    sum = lanes_sum<kLanes>(sum);
    if (source < sources && item % kLanes == 0)
      store_as(p.grad_weight, p.weight_dtype, source, sum);
  });
}

}  // namespace

void gather_generally(const Context& context, const ForwardParams& p) {
  dispatch_column(p, p.features, p.out, [&](auto column) {
    cuda::launch(context, "gather.general", forward_kernel<decltype(column)>,
                 cuda::grid_for(p.batch * p.rows * column.count(p)), p);
  });
}

void sum_by_point(const Context& context, const BackwardParams& p) {
  dispatch_column(p, p.grad, p.grad_features, [&](auto column) {
    clouds::sum_by_bin(context, p.batch, p.sources(), p.points, column.count(p),
                       [&](int64_t first) {
                         return PointTerms<decltype(column)>{p, first, Divisor(p.sources()),
                                                             Divisor(p.slots), Divisor(p.points)};
                       });
  });
}

void find_weight_gradient(const Context& context, const BackwardParams& p) {
  dispatch_column(p, p.grad, p.features, [&](auto column) {
    using C = decltype(column);
    const bool shares = !p.grad.planar() && column.count(p) >= 4;
    cuda::launch(context, "gather.weight_gradient",
                 shares ? weight_kernel<C, 8> : weight_kernel<C, 1>,
                 cuda::grid_for(p.batch * p.sources() * (shares ? 8 : 1)), p);
  });
}

}  // namespace matchops::gather
