// The matrix products behind a stereo pyramid, one for each row of an image:
//   out[b, y, m, n] = sum_k first[b, y, m, k] * second[b, y, k, n]
//
// Both gradients are such products too. The kernel is for float32 from sm_80 on and a long sum, and
// ops/functions/_products.py leaves everything else to torch's matmul.
#pragma once

#include "common/context.h"
#include "common/tensor.h"

namespace matchops::products {

// [B, H, lines, depth]: the rows of `first`, or the columns of `second`.
struct Operand {
  const float* data;
  int64_t batch, y, line, depth;  // strides
  int lines;
};

struct Params {
  int64_t batch;
  int height, depth;
  Operand first, second;
  float* out;  // [batch, height, first.lines, second.lines], contiguous
};

void multiply(const Context& context, const Params& params);

}  // namespace matchops::products
