// float32 products on tensor cores, with the correction of common/mma.cuh.
//
//   +----+----+----+----+     A block has 128 x 128 results, and each of its eight warps 64 x 32.
//   | 0  | 1  | 2  | 3  |     The operands pass through shared memory in slices 16 deep, each
//   +----+----+----+----+     laid out as it is in global memory, with two slices in flight.
//   | 4  | 5  | 6  | 7  |
//   +----+----+----+----+     The tensor cores are what limits it.
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "common/vector.cuh"
#include "matching/products/params.h"

namespace matchops::products {
namespace {

constexpr int kLines = 128, kDepth = 16, kStages = 3, kThreads = 256;

struct TiledArgs : Params {
  bool first_in_vectors, second_in_vectors;
};

// A slice of an operand in shared memory. kDeep is whether its floats follow each other along the
// depth. Of each 32 lines, lane l multiplies those from l / 4 * 4 on, so that its results are
// vectors. The order of the lines and the pitches keep its loads free of bank conflicts.
template <bool kDeep>
class Slice {
  static constexpr int kLinePitch = kDeep ? kDepth + 4 : 1, kDepthPitch = kDeep ? 1 : kLines + 8;

 public:
  static constexpr int kFloats = kDeep ? kLines * kLinePitch : kDepth * kDepthPitch;

  // Starts to fill it with `lines` by `depth` floats from `from` on, and with zeros beyond those.
  template <int kSize>
  static __device__ __forceinline__ void fetch(float* to, const float* from, const Operand& operand,
                                               int lines, int depth) {
    constexpr int kAcross = (kDeep ? kDepth : kLines) / kSize, kDown = kThreads / kAcross;
    const int fast = threadIdx.x % kAcross * kSize;
#pragma unroll 2
    for (int i = 0; i < (kDeep ? kLines : kDepth); i += kDown) {
      const int slow = threadIdx.x / kAcross + i, k = kDeep ? fast : slow;
      const int line = kDeep ? slow / 32 * 32 + slow % 8 * 4 + slow / 8 % 4 : fast;
      const bool valid = (line < lines) & (k < depth);
      const float* source = kSize == 1 ? from + line * operand.line + k * operand.depth
                            : kDeep    ? stepped(from + k, line, int(operand.line))
                                       : stepped(from + line, k, int(operand.depth));
      ptx::copy_async<4 * kSize, kSize == 4>(to + slow * (kDeep ? kLinePitch : kDepthPitch) + fast,
                                             valid ? source : from, valid, true);
    }
  }

  // Where this lane reads the 32 lines from `line` on.
  static __device__ __forceinline__ int offset(int line) {
    const int lane = threadIdx.x % 32;
    return kDeep ? (line + lane) * kLinePitch : line + lane / 4 * 4 + lane % 4 * kDepthPitch;
  }

  // This lane's four lines, `line` further on and at depth k + lane % 4.
  static __device__ __forceinline__ void read(uint32_t (&bits)[4], const float* from, int line,
                                              int k) {
    from += line * kLinePitch + k * kDepthPitch;
    if constexpr (kDeep) {
      ptx::load_matrices<false>(bits, from);
    } else {
      const auto vector = load<4>(from);
      memcpy(bits, &vector, sizeof(bits));
    }
  }
};

// Adds the depth from k to k + 8, for the first `rows` of the warp's or a few more.
template <class A, class B>
__device__ __forceinline__ void add_products(float (&sums)[4][4][4], const float* a, const float* b,
                                             int k, int rows) {
  uint32_t right[2][4], right_parts[2][4];  // for each half of the depth and each line
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    B::read(right[i], b, 0, k + 4 * i);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const mma::Split split(right[i][n]);
      right_parts[i][n] = ptx::pack_saturated(split.low, split.whole);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half && rows <= 32) break;
    uint32_t bits[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) A::read(bits[i], a, 32 * half, k + 4 * i);
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const mma::Left<float> left(
          {bits[0][2 * m], bits[0][2 * m + 1], bits[1][2 * m], bits[1][2 * m + 1]});
      auto& row = sums[2 * half + m];
#pragma unroll
      for (int n = 0; n < 4; ++n) left.multiply(row[n], right[0][n], right[1][n]);
      // Left::correct, with the right operand split only once.
#pragma unroll
      for (int n = 0; n < 4; ++n)
        ptx::mma<BFloat16>(row[n], left.parts, right_parts[0][n], right_parts[1][n]);
    }
  }
}

template <bool kFirstDeep, bool kSecondDeep>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ TiledArgs p) {
  using A = Slice<kFirstDeep>;
  using B = Slice<kSecondDeep>;
  constexpr int kStageFloats = A::kFloats + B::kFloats;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index();
  float* const stages = reinterpret_cast<float*>(ptx::shared_memory());
  int64_t matrix = blockIdx.x;
  const int left = kLines * int(peel(matrix, ceil_div(p.second.lines, kLines)));
  const int top = kLines * int(peel(matrix, ceil_div(p.first.lines, kLines)));
  const int rows = p.first.lines - top, columns = p.second.lines - left;
  int64_t sample = matrix;
  const int64_t y = peel(sample, p.height);
  const auto start = [&](const Operand& of, int line) {
    return of.data + sample * of.batch + y * of.y + line * of.line;
  };
  const float *first = start(p.first, top), *second = start(p.second, left);
  const auto fetch = [&](int slice) {
    float* to = stages + slice % kStages * kStageFloats;
    if (const int depth = p.depth - slice * kDepth; depth > 0) {
      dispatch_width<4>(p.first_in_vectors, [&](auto size) {
        A::template fetch<size>(to, first, p.first, rows, depth);
      });
      dispatch_width<4>(p.second_in_vectors, [&](auto size) {
        B::template fetch<size>(to + A::kFloats, second, p.second, columns, depth);
      });
      first += kDepth * p.first.depth, second += kDepth * p.second.depth;
    }
    ptx::commit_copies();
  };
  const int row = warp / 4 * 64, column = warp % 4 * 32;
  const float *a = stages + A::offset(row), *b = stages + A::kFloats + B::offset(column);
  ptx::await_previous_kernel();

  float sums[4][4][4] = {};
#pragma unroll 1
  for (int slice = 1 - kStages; slice * kDepth < p.depth; ++slice) {
    ptx::wait_copies<kStages - 2>(kStages - 2);
    __syncthreads();
    fetch(slice + kStages - 1);
    if (slice < 0 || column >= columns || row >= rows) continue;
    const int stage = slice % kStages * kStageFloats;
#pragma unroll
    for (int k = 0; k < kDepth; k += 8)
      add_products<A, B>(sums, a + stage, b + stage, k, rows - row);
  }

  const int64_t pitch = p.second.lines;
  float* const out = p.out + (matrix * p.first.lines + top) * pitch + left;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int its_row = row + i / 8 * 32 + lane / 4 * 4 + i / 2 % 4;
    const int x = column + lane % 4 * 8 + i % 2 * 4, count = its_row < rows ? columns - x : 0;
    const auto& of = sums[i / 4];
    const Vector<float, 4> run{of[0][i % 4], of[1][i % 4], of[2][i % 4], of[3][i % 4]};
    if (pitch % 4 == 0) {
      if (count > 0) store_global(out + its_row * pitch + x, run);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        ptx::store_if(j < count, out + its_row * pitch + x + j, run.value[j]);
    }
  }
}

bool is_deep(const Operand& operand) { return operand.depth == 1; }

bool is_in_vectors(const Operand& of, int depth) {
  const bool runs = is_deep(of) ? depth % 4 == 0 && of.line % 4 == 0
                                : of.line == 1 && of.lines % 4 == 0 && of.depth % 4 == 0;
  return runs && std::max(of.line, of.depth) < 1 << 30 && aligned(of.data, 16) &&
         of.batch % 4 == 0 && of.y % 4 == 0;
}

}  // namespace

void multiply(const Context& context, const Params& p) {
  const bool first = is_deep(p.first), second = is_deep(p.second);
  const auto floats = [](bool deep) { return deep ? Slice<true>::kFloats : Slice<false>::kFloats; };
  const int64_t tiles = int64_t{ceil_div(p.first.lines, kLines)} * ceil_div(p.second.lines, kLines);
  cuda::launch(context, "products.tiled",
               first ? (second ? kernel<true, true> : kernel<true, false>)
                     : (second ? kernel<false, true> : kernel<false, false>),
               {p.batch * p.height * tiles, kThreads,
                kStages * (floats(first) + floats(second)) * int{sizeof(float)}},
               TiledArgs{p, is_in_vectors(p.first, p.depth), is_in_vectors(p.second, p.depth)});
}

}  // namespace matchops::products
