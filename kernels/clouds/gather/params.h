// out[b, r, c] = sum_s weight[b, r, s] * features[b, index[b, r, s], c]
//
// Without weights a row has one slot, and is a copy. An index of -1 adds nothing. Any other that is
// out of range makes its row NaN on the GPU; the CPU has checked that there is none.
#pragma once

#include <cmath>

#include "common/context.h"
#include "common/integer.h"
#include "common/tensor.h"

namespace matchops::gather {

// [B, rows, C] with any strides.
struct Rows {
  void* data;
  int64_t batch, row, channel;  // strides

  // Whether a channel's rows lie closer together than a row's channels, as in [B, C, rows].
  MATCHOPS_INLINE bool planar() const { return row < channel; }

  template <class T>
  MATCHOPS_INLINE T* at(int64_t sample, int64_t r, int64_t c) const {
    return static_cast<T*>(data) + (sample * batch + r * row + c * channel);
  }
};

struct Problem {
  static constexpr int kUnused = -1, kSpoiled = -2;

  int64_t batch;
  int points, rows, slots, channels;
  DType dtype, weight_dtype;
  Rows features;       // [B, points, C]
  const void* index;   // [B, rows, slots], dense
  bool narrow_index;   // int32, and otherwise int64
  const void* weight;  // like the index, or null

  MATCHOPS_INLINE int sources() const { return rows * slots; }

  MATCHOPS_INLINE int64_t named(int64_t source) const {
    return narrow_index ? static_cast<const int*>(index)[source]
                        : static_cast<const int64_t*>(index)[source];
  }

  // The point that a source names, or kUnused or kSpoiled. Sources are numbered through the batch.
  MATCHOPS_INLINE int point_of(int64_t source) const {
    const int64_t point = named(source);
    return inside<int64_t>(point + 1, points + 1) ? int(point) : kSpoiled;
  }

  template <class W>
  MATCHOPS_INLINE W weight_of(int64_t source) const {
    return weight ? load_as<W>(weight, weight_dtype, source) : W(1);
  }
};

struct ForwardParams : Problem {
  Rows out;  // dense, in either layout
};

struct BackwardParams : Problem {
  Rows grad;           // like `out`
  Rows grad_features;  // dense, in either layout; its data may be null
  void* grad_weight;   // like the weights, or null
  bool deterministic;
};

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cuda(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
void run_on_cuda(const Context& context, const BackwardParams& params);

}  // namespace matchops::gather
