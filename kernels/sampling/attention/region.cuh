// Which queries a block takes where there is one for each cell, as in an encoder.
//
// Such a query usually looks around its own cell. So the image is cut into regions of equal area,
// and a block takes the queries of one region from all levels, which then share their corners.
//
//   level 0              level 1      level 2
//   +-------+-------+    +---+---+    +-+-+
//   |#######|       |    |###|   |    |#| |       # the queries of one block
//   |#######|       |    +---+---+    +-+-+
//   +-------+-------+    |   |   |    | | |
//   |       |       |    +---+---+    +-+-+
//   |       |       |
//   +-------+-------+
#pragma once

#include <algorithm>

#include "common/reduce.cuh"
#include "sampling/attention/params.h"

namespace matchops::attention {

// A block's queries. It lives in shared memory.
template <int kMaxLevels>
class alignas(16) Region {
 public:
  // Its rectangle of a level, whose queries have the places before `end`, row by row.
  struct alignas(16) Part {
    int end, first, columns, width;
  };

  Part parts[kMaxLevels];
  Level levels[kMaxLevels];  // all empty if the shapes are not valid
  int valid;
  int size;  // in queries, which may be well above an equal share

  // One warp must call either of the next two, and a barrier follow.

  // Some queries that follow each other.
  __device__ __forceinline__ void find_run(const Problem& p, int first, int count) {
    find_levels(p, [](const Level&) {});
    if (threadIdx.x == 0) parts[0] = {count, first, count, count}, size = count;
  }

  // Calls found(level, y, x) in each level's lane, with the region's middle there.
  template <class Found>
  __device__ __forceinline__ void find(const Problem& p, int regions, int index, Found&& found) {
    const int lane = threadIdx.x;
    Level largest{1, 1};
    const Level level = find_levels(p, [&](const Level& its) {
      if (its.height * its.width > largest.height * largest.width) largest = its;
    });
    // Without valid shapes the queries are still shared out, as one row.
    Level home = level;
    if (!__any_sync(~0u, home.width)) largest = {1, p.queries}, home = lane ? home : largest;

    // Bands of rows, the first `fuller` of which have one region more than the others.
    const float square = sqrtf(__fdividef(float(regions) * largest.height, largest.width));
    const int bands = max(min(__float2int_rn(square), min(regions, largest.height)), 1);
    const int fewer = unsigned(regions) / bands, fuller = regions - fewer * bands;
    const int in_fuller = fuller * (fewer + 1), across = fewer + (index < in_fuller);
    const int column = unsigned(index < in_fuller ? index : index - in_fuller) % across;

    const int top = cut(home.height, index - column, regions),
              rows = cut(home.height, index - column + across, regions) - top;
    const int left = cut(home.width, column, across),
              columns = cut(home.width, column + 1, across) - left;
    const int end = warp_prefix(rows * columns);
    if (lane == 31) size = end;
    if (lane >= p.shapes.count) return;
    parts[lane] = {end, home.first_cell + top * home.width + left, columns, home.width};
    found(level, top + rows / 2, left + columns / 2);
  }

  // The query at a place in the region, which must be below `size`.
  __device__ __forceinline__ int query(int place) const {
    int begin = 0;
    const Part* part = parts;
#pragma unroll 1
    while (part->end <= place) begin = part++->end;
    const unsigned at = place - begin;
    return part->first + at / part->columns * (part->width - part->columns) + at;
  }

 private:
  // Calls each(level) for all, and returns this lane's.
  template <class Each>
  __device__ __forceinline__ Level find_levels(const Problem& p, Each&& each) {
    Level mine{};
    const bool all_valid = p.shapes.for_each(p.cells, [&](int l, const Level& level) {
      if (l == threadIdx.x) mine = level;
      each(level);
    });
    if (!all_valid) mine = {};
    if (threadIdx.x < p.shapes.count) levels[threadIdx.x] = mine;
    if (threadIdx.x == 0) valid = all_valid;
    return mine;
  }

  // Where part `index` of so many begins. Neighbours agree, as they round alike.
  static __device__ __forceinline__ int cut(int length, int index, int parts) {
    const float each = __fmul_rn(length, __frcp_rn(parts));
    return index == parts ? length : min(__float2int_rn(__fmul_rn(each, index)), length);
  }
};

// How many regions of up to about `most` queries to cut a sample into, where the batch has so many
// blocks for each. They fill whole waves of `resident` blocks, unless that makes them too small.
inline int count_regions(int queries, int most, int64_t blocks_each, int resident) {
  const int fewest = ceil_div(queries, most);
  const int64_t in_whole_waves = round_up(fewest * blocks_each, resident) / blocks_each;
  return int(std::min<int64_t>(in_whole_waves, ceil_div(queries, most / 4)));
}

}  // namespace matchops::attention
