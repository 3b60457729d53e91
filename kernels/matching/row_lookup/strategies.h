// The CUDA strategies of the lookup along rows.
#pragma once

#include "matching/row_lookup/params.h"

namespace matchops::row_lookup {

// How many channels a block of the staged kernels takes, or 0 if not even one fits shared memory.
int staged_channels(const ForwardParams& params);
int staged_channels(const BackwardParams& params);

// These are fast where a row's entries lie side by side.
void staged_forward(const Context& context, const ForwardParams& params);
void staged_rows_gradient(const Context& context, const BackwardParams& params);

void general_forward(const Context& context, const ForwardParams& params);
void general_rows_gradient(const Context& context, const BackwardParams& params);
void position_gradient(const Context& context, const BackwardParams& params);

}  // namespace matchops::row_lookup
