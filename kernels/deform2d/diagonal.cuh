// Half types on tensor cores, with a thread still in charge of each pixel.
//
// Threads spend half their instructions widening the values that they multiply. So instead each
// lane names its corner's vector to ptx::load_matrices, which gives four `blocks` of 8 lanes by 8
// channels. Forward multiplies a block by a diagonal matrix of its lanes' shares. Backward
// multiplies it by their gradients, and uses only the diagonal of the product. Most of the work is
// wasted, which pays only where tensor cores are fast.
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

  // [i][j] is the matrix of the i-th vectors of a corner in block j.
  template <bool kTranspose, class T, int kCellBytes>
  static __device__ __forceinline__ auto load(const NearPoint<T, kCellBytes>& point, int corner) {
    struct {
      uint32_t value[Tile<T, kCellBytes>::kVectors][4];
    } matrices;
#pragma unroll
    for (int i = 0; i < Tile<T, kCellBytes>::kVectors; ++i) {
      ptx::load_matrices<kTranspose>(matrices.value[i], ptx::shared_pointer(point.address(corner, i)));
    }
    return matrices;
  }
};

}  // namespace matchops::deform2d
