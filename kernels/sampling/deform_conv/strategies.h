// The steps of both directions.
#pragma once

#include "sampling/deform_conv/tiling.h"

namespace matchops::deform_conv {

// In scratch memory.
Images pack_input(const Context& context, const Problem& problem, const Tiling& tiling);

void forward(const Context& context, const ForwardParams& params, const Tiling& tiling,
             const Images& images);

void weight_gradient(const Context& context, const BackwardParams& params, const Tiling& tiling,
                     const Images& images);

// Returns the weight as column_gradient takes it, in scratch memory.
const void* pack_transposed_weight(const Context& context, const Problem& problem,
                                   const Tiling& tiling);

// The most shared memory that the next needs, for a weight group with so many outputs.
int column_gradient_bytes(DType dtype, int outputs);

// Finds the gradient of a slice's columns, and from it those of its points that are wanted. Unless
// `columns` is null it is written there, as [parts, samples, taps, pixels, a part's channels].
void column_gradient(const Context& context, const BackwardParams& params, const Tiling& tiling,
                     const Slice& slice, const void* weight, const Images& images, void* columns);

// Scatters those columns on chip, where parts are narrow and the order of the sums may change.
// Returns float32 sums [parts, samples, cells, a part's channels] in scratch memory, or null.
const float* scatter_in_patches(const Context& context, const BackwardParams& params,
                                const Tiling& tiling, const Slice& slice, const void* columns);

// Scatters those columns in any case, and writes the slice's channels of grad_input.
void input_gradient(const Context& context, const BackwardParams& params, const Tiling& tiling,
                    const Slice& slice, const void* columns);

}  // namespace matchops::deform_conv
