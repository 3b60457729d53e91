// The CUDA strategies of emd: one auction, with a sample in either kind of memory.
#pragma once

#include "clouds/emd/params.h"

namespace matchops::emd {

constexpr int kMaxThreads = 1024;

// The bytes of shared memory that a block needs for the first.
int shared_auction_bytes(const ForwardParams& params);

// `threads` is a power of two.
void auction_in_shared_memory(const Context& context, const ForwardParams& params, int threads);

// With so many blocks for each sample. If they are several, the GPU must hold all samples' at once.
void auction_in_global_memory(const Context& context, const ForwardParams& params, int threads,
                              int blocks);

}  // namespace matchops::emd
