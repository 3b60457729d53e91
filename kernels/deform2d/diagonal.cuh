// Half types on tensor cores, with a thread still in charge of each pixel.
//
// Threads spend half their instructions widening the values that they multiply. So instead each
// lane names its corner's vector to ptx::load_matrices, which gives four matrices of 8 lanes by 8
// channels. Two such matrices are the right operand of a product. The left one is zero but for a
// block for each: a diagonal of weights, or the lanes' gradients, of whose products only the
// diagonal is of use. Seven eighths of the work are wasted, which pays only where tensor cores are
// fast.
//
// Row r of block j belongs to lane 8 * j + (r + 2 * j) % 8. That twist puts the 32 diagonal
// elements into the registers of 32 different lanes, so that one shuffle moves them all.
#pragma once

#include "deform2d/window.cuh"

namespace matchops::deform2d {

struct Diagonal {
  int row, quarter;  // of this lane's elements in a left operand or a product

  __device__ __forceinline__ explicit Diagonal(int lane) : row(lane / 4), quarter(lane % 4) {}

  // The lane that this lane's row of a block belongs to.
  __device__ __forceinline__ int owner(int block) const {
    return 8 * block + (row + 2 * block) % 8;
  }

  // The block in which this lane has a diagonal element. It is the first or second of a pair.
  __device__ __forceinline__ int block() const { return (quarter - row / 2) & 3; }
  __device__ __forceinline__ bool second() const { return row % 2; }

  // The lane that has the diagonal element of `lane`.
  static __device__ __forceinline__ int holder(int lane) {
    return 4 * ((lane - 2 * (lane / 8)) & 7) + lane % 8 / 2;
  }

  // products[n] += diag(blocks[2 * n], blocks[2 * n + 1]) * the matrices of those lanes' vectors.
  template <class T, bool kTranspose>
  static __device__ __forceinline__ void multiply(float (&products)[2][4],
                                                  const uint32_t (&blocks)[4], uint32_t address) {
    uint32_t vectors[4];
    ptx::load_matrices<kTranspose>(vectors, ptx::shared_pointer(address));
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      ptx::mma<T>(products[n], {blocks[2 * n], 0, 0, blocks[2 * n + 1]}, vectors[2 * n],
                  vectors[2 * n + 1]);
    }
  }
};

}  // namespace matchops::deform2d
