// How records.cu divides its work: a site is one head of one query, and has a lane for each 16
// bytes of 32 channels.
//
// A block has some queries of as many heads as fill a cache line. Where there is a query for each
// cell, as in an encoder, they are a patch of their level, so that L1 serves most of their corners.
// The lanes of a site take turns with its points: each works out one point's record, and all read
// it.
#pragma once

#include "attention/params.h"
#include "common/launch.cuh"
#include "common/sampling/corners.cuh"

namespace matchops::attention {

constexpr int kMostPoints = 32, kChunk = 32;  // the latter in channels
constexpr int kMostThreads = 1024;
constexpr int kPatchRows = 8;

struct Args {
  Problem p;
  Divisor head_blocks, query_blocks;
  int head_shift;  // a block has 2^head_shift heads
  int queries;     // of a block
};

// What a block knows, at the start of its shared memory.
struct alignas(16) Common {
  Level levels[kMostPoints];
  int valid;

  // The query at a place of the order in which blocks take them: down each column of a band of
  // rows.
  static __device__ __forceinline__ int query_at(const Level& level, int place) {
    const int band = (place - level.first_cell) / (kPatchRows * level.width) * kPatchRows;
    const int first = level.first_cell + band * level.width;
    const int rows = min(kPatchRows, level.height - band), x = (place - first) / rows;
    return first + (place - first - x * rows) * level.width + x;
  }
};

// Which cells a point reads, and what it takes of each. A corner that is outside takes nothing of
// one that is inside.
struct Records {
  static constexpr int kRoom = 40;

  Vector<int, 4> cells[kRoom];
  Vector<float, 4> numbers[kRoom];
};

// What a point reads that has no corner inside.
static __device__ Vector<int, 4> zeros;

template <class T, int kPoints>
class Site {
 public:
  static constexpr int kVector = 16 / sizeof(T), kLanes = kChunk / kVector, kSites = 32 / kLanes;
  static constexpr int kRounds = kPoints / kLanes;

  static int shared_memory(int threads, int queries) {
    return sizeof(Common) + threads / 32 * sizeof(Records) + queries * sizeof(int);
  }

  // Calls body(site) for each of this thread's.
  template <class Body>
  static __device__ __forceinline__ void for_each(const Args& args, Body&& body) {
    const Problem& p = args.p;
    auto& common = *reinterpret_cast<Common*>(ptx::shared_memory());
    auto* records = reinterpret_cast<Records*>(&common + 1);
    int* queries = reinterpret_cast<int*>(records + blockDim.x / 32);
    int sample = blockIdx.x;
    const int first_head = args.head_blocks.peel(sample) << args.head_shift;
    const int first = args.query_blocks.peel(sample) * args.queries;
    const int count = min(args.queries, p.queries - first);
    ptx::await_previous_kernel();
    if (threadIdx.x < max(count, p.shapes.count)) {
      const int place = first + threadIdx.x;
      Level mine{}, home{};
      const bool valid = p.shapes.for_each(p.cells, [&](int l, const Level& level) {
        if (l == threadIdx.x) mine = level;
        if (level.first_cell <= place) home = level;
      });
      if (threadIdx.x < p.shapes.count) common.levels[threadIdx.x] = valid ? mine : Level{};
      if (threadIdx.x == 0) common.valid = valid;
      if (threadIdx.x < count) {
        queries[threadIdx.x] =
            valid && p.queries == p.cells ? Common::query_at(home, place) : place;
      }
    }
    __syncthreads();
    const int warp = ptx::warp_index();
#pragma unroll 1
    for (int base = warp * kSites; base >> args.head_shift < count; base += blockDim.x / kLanes) {
      const int site = base + threadIdx.x % 32 / kLanes, index = site >> args.head_shift;
      const int head = first_head + site - (index << args.head_shift);
      body(Site(p, common, records[warp], sample, queries[min(index, count - 1)],
                min(head, p.groups - 1), index < count && head < p.groups));
    }
  }

  const Problem& p;
  const Common& common;
  const int64_t query;  // in the batch
  const int head;
  const bool there;                               // if not, this repeats a site that is
  const int lane;                                 // in the site
  float x[kRounds], y[kRounds], weight[kRounds];  // of point round * kLanes + lane

  __device__ __forceinline__ int point(int round) const { return round * kLanes + lane; }

  __device__ __forceinline__ Level level(int round) const {
    return common.levels[p.level_points.divide(min(point(round), p.points - 1))];
  }

  __device__ __forceinline__ Position<float> position(int round, const Level& level) const {
    return {scaled(y[round], level.height), scaled(x[round], level.width)};
  }

  // Over the site's lanes.
  __device__ __forceinline__ float sum(float value) const {
#pragma unroll
    for (int other = 1; other < kLanes; other *= 2) value += __shfl_xor_sync(~0u, value, other);
    return value;
  }

  // Where the record of the site's lane `owner` is. The padding avoids bank conflicts.
  __device__ __forceinline__ int place(int owner) const {
    return owner * (kSites + kSites / 4) + threadIdx.x % 32 / kLanes;
  }

  // Publishes the cells of this lane's point, and returns a bit for each corner that is inside.
  __device__ __forceinline__ unsigned publish_cells(const Position<float>& at,
                                                    const Level& level) const {
    const Image<const T> image{nullptr, level.height, level.width};
    const int top = max(at.y.cell, 0), left = max(at.x.cell, 0);
    const int below = (min(at.y.cell + 1, level.height - 1) - top) * level.width;
    const int right = min(at.x.cell + 1, level.width - 1) - left;
    const int first = level.first_cell + top * level.width + left;
    unsigned has = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) has |= image.has(at, i) << i;
    const auto cell = [&](int step) { return has ? first + step : 0; };
    records.cells[place(lane)] = {has ? first : -1, cell(right), cell(below), cell(below + right)};
    return has;
  }

  // The corners of the point of lane `owner`. `from` is this lane's channels of cell 0.
  __device__ __forceinline__ Corners<T, kVector> corners(const T* from, int owner) const {
    const Vector<int, 4> cells = records.cells[place(owner)];
    const bool touches = cells.value[0] >= 0;
    if (!touches) from = reinterpret_cast<const T*>(&zeros);
    Corners<T, kVector> all;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      all.of[i] = Packed<T, kVector>::load(
          stepped(from, i ? cells.value[i] : max(cells.value[0], 0), p.pitch()));
    }
    return all;
  }

  // This lane's first channel of a chunk. Past the last it is 0, and `has_channels` false.
  __device__ __forceinline__ int channel(int chunk) const {
    return has_channels(chunk) ? first_channel(chunk) : 0;
  }
  __device__ __forceinline__ bool has_channels(int chunk) const {
    return first_channel(chunk) < p.channels;
  }

  __device__ __forceinline__ const T* value(int chunk) const {
    return ptx::pinned(p.image<T>({}, sample_, head, channel(chunk)).data);
  }

  Records& records;

 private:
  __device__ __forceinline__ Site(const Problem& p, const Common& common, Records& records,
                                  int sample, int in_sample, int head, bool there)
      : p(p),
        common(common),
        query(int64_t{sample} * p.queries + in_sample),
        head(head),
        there(there),
        lane(threadIdx.x % kLanes),
        records(records),
        sample_(sample) {
    // A point past the last is outside, and has no part in a softmax.
    dispatch_same_or_wide<T>(p.in.offset_dtype, [&](auto type) {
      using P = decltype(type);
      const P* pairs = p.in.offsets<P>(query, head) + 2 * lane;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        x[round] = y[round] = -4;
        if (point(round) >= p.points) continue;
        const auto pair = Packed<P, 2>::load(pairs + 2 * round * kLanes);
        x[round] = pair[0], y[round] = pair[1];
      }
    });
    dispatch_same_or_wide<T>(p.in.weight_dtype, [&](auto type) {
      const auto* weights = p.in.weights<decltype(type)>(query, head) + lane;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        weight[round] = point(round) < p.points ? widen(weights[round * kLanes]) : -INFINITY;
      }
    });
    if (p.softmax) normalise();
  }

  __device__ __forceinline__ void normalise() {
    float largest = weight[0], total = 0;
#pragma unroll
    for (const float logit : weight) largest = fmaxf(largest, logit);
#pragma unroll
    for (int other = 1; other < kLanes; other *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, other));
    }
#pragma unroll
    for (float& logit : weight) total += logit = __expf(logit - largest);
    const float inverse = __fdividef(1, sum(total));
#pragma unroll
    for (float& share : weight) share *= inverse;
  }

  __device__ __forceinline__ int first_channel(int chunk) const {
    return chunk * kChunk + lane * kVector;
  }

  const int sample_;
};

}  // namespace matchops::attention
