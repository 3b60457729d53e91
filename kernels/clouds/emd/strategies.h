// The CUDA strategies of emd: one auction, with a sample in either kind of memory.
#pragma once

#include "clouds/emd/params.h"

namespace matchops::emd {

// With twice as many and half the registers, the kernel spills and takes up to a quarter longer.
constexpr int kMaxThreads = 512;

// The bytes of shared memory that a block needs for the first.
int shared_auction_bytes(const ForwardParams& params);

// With so many blocks for each sample, of so many threads, a power of two. If the blocks are
// several, the GPU must hold all samples' at once.
void auction_in_shared_memory(const Context& context, const ForwardParams& params, int threads,
                              int blocks);
void auction_in_global_memory(const Context& context, const ForwardParams& params, int threads,
                              int blocks);

}  // namespace matchops::emd
