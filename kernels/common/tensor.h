// Tensors as the kernels see them: a pointer, a dtype and strides, owned by Python.
#pragma once

#include <cstdint>

#include "common/scalar.h"

namespace matchops {

inline bool aligned(const void* data, int bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// What ops/_runtime/native.py passes for a tensor. `data` is null for None.
struct Tensor {
  static constexpr int kMaxDims = 6;

  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t size[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};
};

// A [B, C, H, W] tensor of any layout. Its sizes are kept by whoever holds it.
struct Map {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t batch = 0, channel = 0, y = 0, x = 0;  // strides, in elements

  static Map of(const Tensor& t) {
    return {t.data, t.dtype, t.stride[0], t.stride[1], t.stride[2], t.stride[3]};
  }

  static Map dense(void* data, DType dtype, int64_t c, int64_t h, int64_t w, bool channels_last) {
    if (channels_last) return {data, dtype, c * h * w, 1, w * c, c};
    return {data, dtype, c * h * w, h * w, w, 1};
  }

  MATCHOPS_INLINE bool channels_last() const { return channel == 1 && x != 1; }

  template <class T>
  MATCHOPS_INLINE T* at(int64_t b, int64_t c, int64_t row, int64_t column) const {
    return static_cast<T*>(data) + (b * batch + c * channel + row * y + column * x);
  }

  // The view that begins `elements` further on.
  Map advanced(int64_t elements) const {
    Map view = *this;
    if (data) view.data = static_cast<char*>(data) + elements * size_of(dtype);
    return view;
  }

  // Whether every run of n channels that starts at a multiple of n is an aligned vector.
  bool channel_vectors(int n) const { return channel == 1 && x % n == 0 && rows_aligned(n); }

  // The same for runs of n pixels of a row.
  bool pixel_vectors(int n) const { return x == 1 && channel % n == 0 && rows_aligned(n); }

  bool rows_aligned(int n) const {
    return aligned(data, n * size_of(dtype)) && batch % n == 0 && y % n == 0;
  }
};

}  // namespace matchops
