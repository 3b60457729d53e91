// The softmax of every query and group on the GPU, for a scatter, which meets their points one by
// one.
#pragma once

#include "sampling/shared/params.h"

namespace matchops::sampling {

// Scratch memory for a Softmax for each of [batch, groups, queries], or null without that option.
inline void* allocate_softmax(const Context& context, const Problem& p) {
  return p.softmax ? context.scratch(p.batch * p.groups * p.queries * 2 * size_of(wide(p.dtype)))
                   : nullptr;
}

void find_softmax(const Context& context, const Problem& problem, void* softmax);

}  // namespace matchops::sampling
