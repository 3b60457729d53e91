// The CUDA strategies of farthest point sampling. Each gives a cloud one block.
#pragma once

#include "clouds/farthest/params.h"

namespace matchops::farthest {

// The most bytes of one coordinate of a cloud that a block holds in registers.
constexpr int kResidentBytes = 32 * 1024;

// For up to three dimensions and kResidentBytes.
void sample_in_registers(const Context& context, const ForwardParams& params);

// For up to three dimensions.
void sample_with_index(const Context& context, const ForwardParams& params);

// For any problem.
void sample_generally(const Context& context, const ForwardParams& params);

}  // namespace matchops::farthest
