// The steps of both directions.
#pragma once

#include "sampling/deform_conv/tiling.h"

namespace matchops::deform_conv {

// In scratch memory.
Images pack_input(const Context& context, const Problem& problem, const Tiling& tiling);

void forward(const Context& context, const ForwardParams& params, const Tiling& tiling,
             const Images& images);

// Partial sums of the weight's gradient, each over a share of the tiles.
struct WeightShares {
  float* sums;  // [count, chunks, outputs, kChunk], in scratch memory
  int count, chunks, outputs;

  WeightShares() = default;

  // `filling` is the number of shares whose blocks fill the GPU once.
  WeightShares(const Context& context, const Problem& problem, const Tiling& tiling, int64_t tiles,
               int filling);

  MATCHOPS_INLINE int64_t size() const { return int64_t{chunks} * outputs * kChunk; }  // of one
  MATCHOPS_INLINE float* of(int share, int chunk) const {
    return sums + (int64_t{share} * chunks + chunk) * outputs * kChunk;
  }
};

// Adds them up in a fixed order, and releases them.
void sum_weight_shares(const Context& context, const BackwardParams& params, const Tiling& tiling,
                       const WeightShares& shares);

void weight_gradient(const Context& context, const BackwardParams& params, const Tiling& tiling,
                     const Images& images);

// Returns the weight as column_gradient takes it, in scratch memory. A weight group's outputs are
// padded to so many pieces of 64.
const void* pack_transposed_weight(const Context& context, const Problem& problem,
                                   const Tiling& tiling, int pieces);

// The most shared memory that the next needs, for a weight group with so many outputs.
int column_gradient_bytes(DType dtype, int outputs);

// Finds the gradient of a slice's columns, and from it those of its points that are wanted. Unless
// `columns` is null it is written there, as [parts, samples, taps, pixels, a part's channels].
void column_gradient(const Context& context, const BackwardParams& params, const Tiling& tiling,
                     const Slice& slice, const void* weight, const Images& images, void* columns);

// Does the work of weight_gradient and of column_gradient together.
class CombinedGradient {
 public:
  static bool suits(const Context& context, const BackwardParams& params, const Tiling& tiling);

  CombinedGradient(const Context& context, const BackwardParams& params, const Tiling& tiling,
                   const Slice& largest, const Images& images);

  // For each slice: through the samples of some parts, and then on to the next parts.
  void run(const Slice& slice, void* columns) const;

  // Writes the weight's gradient.
  void finish() const;

 private:
  const Context& context_;
  const BackwardParams& p_;
  const Tiling& t_;
  const Images images_;
  const void *weight_, *grad_out_;
  WeightShares shares_;
};

// Scatters those columns on chip, where parts are narrow and the order of the sums may change.
// Returns float32 sums [parts, samples, cells, a part's channels] in scratch memory, or null.
const float* scatter_in_patches(const Context& context, const BackwardParams& params,
                                const Tiling& tiling, const Slice& slice, const void* columns);

// Scatters those columns in any case, and writes the slice's channels of grad_input.
void input_gradient(const Context& context, const BackwardParams& params, const Tiling& tiling,
                    const Slice& slice, const void* columns);

}  // namespace matchops::deform_conv
