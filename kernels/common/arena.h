// Several typed arrays in one block of scratch memory.
#pragma once

#include "common/context.h"
#include "common/integer.h"

namespace matchops {

class Arena {
 public:
  // Calls lay_out(arena) twice: to measure the block, and then to hand out its arrays. It must take
  // the same arrays both times, and only store their addresses.
  template <class LayOut>
  static void allocate(const Context& context, LayOut&& lay_out) {
    Arena measuring(nullptr);
    lay_out(measuring);
    Arena arena(context.scratch(measuring.used_));
    lay_out(arena);
  }

  // Points `array` at `count` uninitialised elements.
  template <class T>
  void take(T*& array, int64_t count) {
    array = block_ ? reinterpret_cast<T*>(block_ + used_) : nullptr;
    used_ += round_up(count * int64_t{sizeof(T)}, kAlignment);
  }

 private:
  static constexpr int kAlignment = 128;  // a cache line of the GPU

  explicit Arena(char* block) : block_(block) {}

  char* block_;
  int64_t used_ = 0;
};

}  // namespace matchops
