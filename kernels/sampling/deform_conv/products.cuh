// The matrix product of all kernels: rows that a warp has to itself, times a matrix of
// 64 x 64 that its block shares.
//
// The rows are packed beforehand as the tensor cores take them, so they go from L2 straight to
// registers. A float is two bfloat16s (common/bfloat16_split.cuh) in both operands.
#pragma once

#include "common/bfloat16_split.cuh"
#include "common/launch.cuh"
#include "sampling/deform_conv/strategies.h"

namespace matchops::deform_conv {

template <class T>
constexpr int kTerms = kSplit<T> ? 2 : 1;

// 16 rows by a depth of 64.
template <class T>
struct Fragments {
  Words of[4][kTerms<T>][32];  // for each 16 of the depth, and each lane
};

template <class T, class Source>
struct PackArgs {
  Source source;
  Fragments<T>* to;
  int64_t count;
  int row_groups;
};

template <class T, class Source>
__global__ void pack_kernel(const __grid_constant__ PackArgs<T, Source> args) {
  cuda::for_each_item(args.count * 128, [&](int64_t index) {
    const int lane = index % 32, step = index / 32 % 4;
    int64_t matrix = index / 128;
    const int row = int(peel(matrix, args.row_groups)) * 16 + lane / 4;
    const auto element = args.source.matrix(matrix);
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = element(row + i / 2 % 2 * 8, 16 * step + lane % 4 * 2 + i % 2 + i / 4 * 8);
    }
    Words terms[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = PackedPair<T>::rounded(values[2 * i], values[2 * i + 1]);
      terms[0].value[i] = pair.high, terms[1].value[i] = pair.low;
    }
#pragma unroll
    for (int i = 0; i < kTerms<T>; ++i) args.to[index / 128].of[step][i][lane] = terms[i];
  });
}

// Packs matrices of `rows` by 64 in scratch memory. source.matrix(index) is a function from a row
// and a column to that element.
template <class T, class Source>
const Fragments<T>* pack(const Context& context, int64_t matrices, int rows, const Source& source) {
  const int64_t count = matrices * (rows / 16);
  const PackArgs<T, Source> args{source, context.scratch<Fragments<T>>(count), count, rows / 16};
  cuda::launch(context, "deform_conv.pack_fragments", pack_kernel<T, Source>,
               cuda::grid_for(count * 128), args);
  return args.to;
}

// An element of the weight or its gradient, by its output within the weight group and its place in
// a chunk. It is null for padding.
template <class T>
__device__ __forceinline__ T* weight_element(const Map& weight, const Tiling& t, int chunk,
                                             int output, int place) {
  const Slab slab = t.slab(chunk, place >> t.part_shift);
  const int group = t.group_chunks.divide(chunk), part = slab.part - group * t.group_parts;
  const int c = (part << t.part_shift) + (place & (t.part_channels() - 1));
  int i = slab.tap;
  const int j = t.kernel_width.peel(i);
  const bool valid = slab.valid && output < t.group_outputs;
  return valid ? weight.at<T>(group * t.group_outputs + output, c, i, j) : nullptr;
}

template <class T>
__device__ __forceinline__ float weight_at(const Problem& p, const Tiling& t, int chunk, int output,
                                           int place) {
  const T* element = weight_element<T>(p.weight, t, chunk, output, place);
  T value{};
  if (element) value = *element;
  return widen(value);
}

// For shared memory. The pitch keeps the rows on different banks.
template <class T>
struct alignas(16) Matrix {
  uint16_t terms[kTerms<T>][64][64 + 8];

  template <int kCount>
  __device__ __forceinline__ void set(int row, int column, const float (&values)[kCount]) {
    Vector<uint32_t, kCount / 2> words[2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const auto pair = PackedPair<T>::rounded(values[2 * i], values[2 * i + 1]);
      words[0].value[i] = pair.high, words[1].value[i] = pair.low;
    }
#pragma unroll
    for (int i = 0; i < kTerms<T>; ++i) {
      store(reinterpret_cast<uint32_t*>(&terms[i][row][column]), words[i]);
    }
  }

  // Loads 16 rows from `first` on as a left operand, for one step of 16 through their length.
  __device__ __forceinline__ void get(Words (&left)[kTerms<T>], int first, int step) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kTerms<T>; ++i) {
      ptx::load_matrices<false>(left[i].value,
                                &terms[i][first + lane % 16][16 * step + lane / 16 * 8]);
    }
  }
};

// One step of 16 through the depth of a product: of kRows times 16 rows, with kColumns times 8
// columns from `first` on. With kDeepRows the depth runs down the matrix, and otherwise along its
// rows.
template <bool kDeepRows, class T, int kRows, int kColumns>
__device__ __forceinline__ void add_step(float (&sums)[kRows][kColumns][4],
                                         const Words (&rows)[kRows][kTerms<T>],
                                         const Matrix<T>& matrix, int step, int first) {
  const int lane = threadIdx.x % 32, k = 16 * step + lane / 8 % 2 * 8;
#pragma unroll
  for (int n = 0; n < kColumns; n += 2) {
    const int column = 8 * n + first + lane / 16 * 8;
    uint32_t right[2][4] = {};
#pragma unroll
    for (int i = 0; i < kTerms<T>; ++i) {
      ptx::load_matrices<kDeepRows>(right[i], kDeepRows ? &matrix.terms[i][k + lane % 8][column]
                                                        : &matrix.terms[i][column + lane % 8][k]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const auto& words = rows[i / 2];
      SplitLeft<T> left;
#pragma unroll
      for (int j = 0; j < 4; ++j) left.part[j] = {words[0].value[j], words[kTerms<T> - 1].value[j]};
      const int b = i % 2 * 2;
      float (&sum)[4] = sums[i / 2][n + i % 2];
      left.multiply(sum, sum, {right[0][b], right[1][b]}, {right[0][b + 1], right[1][b + 1]});
    }
  }
}

// kRows times 16 rows, on their way to registers. Making it starts the loads.
template <class T, int kRows>
class Rows {
 public:
  Rows() = default;

  __device__ __forceinline__ explicit Rows(const Fragments<T>* from) : from_(from) {
#pragma unroll
    for (int step = 0; step < kAhead; ++step) fetch(step);
  }

  // All steps of add_step. A single 16 rows stay in their registers, and can be used again.
  template <bool kDeepRows, int kColumns>
  __device__ __forceinline__ void multiply(float (&sums)[kRows][kColumns][4],
                                           const Matrix<T>& matrix, int first = 0) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      add_step<kDeepRows>(sums, words_[step % kAhead], matrix, step, first);
      if (step + kAhead < 4) fetch(step + kAhead);
    }
  }

 private:
  static constexpr int kAhead = kRows * kTerms<T> < 4 ? 4 : 2;

  __device__ __forceinline__ void fetch(int step) {
#pragma unroll
    for (int i = 0; i < kRows * kTerms<T>; ++i) {
      const int m = i / kTerms<T>, term = i % kTerms<T>;
      ptx::load_words(words_[step % kAhead][m][term].value,
                      &from_[m].of[step][term][threadIdx.x % 32]);
    }
  }

  const Fragments<T>* from_;
  Words words_[kAhead][kRows][kTerms<T>];
};

// Calls `function` with a value of the element type, and a warp's outputs in sixteens.
template <class Function>
void dispatch_rows(const Problem& p, const Tiling& t, Function&& function) {
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    if (t.warp_outputs() > 16) return function(type, std::integral_constant<int, 2>{});
    function(type, std::integral_constant<int, 1>{});
  });
}

}  // namespace matchops::deform_conv
