// The CUDA strategies of the lookup along rows.
#pragma once

#include "matching/row_lookup/params.h"

namespace matchops::row_lookup {

// For rows whose entries lie side by side, and spans that fit shared memory.
bool suits_staging(const ForwardParams& params);
void staged_forward(const Context& context, const ForwardParams& params);

// For any problem.
void general_forward(const Context& context, const ForwardParams& params);
void rows_gradient(const Context& context, const SumParams& params);
void position_gradient(const Context& context, const BackwardParams& params);

}  // namespace matchops::row_lookup
