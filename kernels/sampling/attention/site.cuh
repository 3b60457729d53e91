// How records.cu divides its work: a site is one head of one query, and has four lanes, each with
// eight of 32 channels.
//
// A block has some queries of as many heads as fill a cache line. Where there is a query for each
// cell, as in an encoder, they are a region of the image, so that L1 serves most of their corners.
// The lanes of a site take turns with its points: each works out one point's record, and all read
// it.
//
//   a warp:   | site 0  | site 1  | ... | site 7  |
//   lanes       0 1 2 3   0 1 2 3         0 1 2 3
//   round r:  lane i writes the record of point 4 r + i to shared memory; then each lane reads
//             all four records, and their corners in its own eight channels
#pragma once

#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "sampling/attention/lanes.cuh"
#include "sampling/attention/region.cuh"
#include "sampling/shared/corners.cuh"

namespace matchops::attention {

constexpr int kMaxPoints = 32;
constexpr int kSites = 32 / kLanes;  // of a warp
// More warps would hide more latency, but leave too few registers.
constexpr int kMaxThreads = 448, kResident = 2;

// How the heads and queries are divided among blocks.
struct RecordBlocks {
  Divisor head_blocks, query_blocks;
  int head_shift;  // a block has 2^head_shift heads
  int queries;     // of a block, or zero if it has a region
};

// What a block's threads share, at the start of its shared memory.
struct BlockState : Region<kMaxPoints> {
  Level point_levels[kMaxPoints];
  Vector<int, kLanes> widths[kMaxPoints / kLanes];  // of those, for short records
};

// A point's record is a number for each of the four cells that it reads, and unless it is short,
// those cells. A warp has a row of each for each lane of a site, padded for the banks.
constexpr int kRowBytes = (kSites + 2) * 16;

template <class T, int kPoints, bool kShortRecords = false>
class QueryHead {
 public:
  static constexpr int kVector = 16 / sizeof(T), kVectors = kChunk / kLanes / kVector;  // of a lane
  static constexpr int kRounds = kPoints / kLanes;
  // float32 is bound by L1, so it spends extra instructions to avoid bank conflicts. The half types
  // are bound by instruction issue, and do not.
  static constexpr bool kBoundByL1 = sizeof(T) == 4;

  static constexpr int kRecordBytes = (kShortRecords ? 1 : 2) * kLanes * kRowBytes;  // of a warp

  static int shared_memory(int threads) { return sizeof(BlockState) + threads / 32 * kRecordBytes; }

  // Calls body(site) for each site that this thread works on.
  template <class Body>
  static __device__ __forceinline__ void for_each(const Problem& p, const RecordBlocks& blocks,
                                                  Body&& body) {
    auto& common = *reinterpret_cast<BlockState*>(ptx::shared_memory());
    char* records = reinterpret_cast<char*>(&common + 1);
    int sample = blockIdx.x;
    const int first_head = blocks.head_blocks.peel(sample) << blocks.head_shift;
    const int part = blocks.query_blocks.peel(sample), first = part * blocks.queries;
    ptx::await_previous_kernel();
    if (threadIdx.x < 32) {
      blocks.queries
          ? common.find_run(p, first, min(blocks.queries, p.queries - first))
          : common.find(p, blocks.query_blocks.value, part, [](const Level&, int, int) {});
      __syncwarp();
      const Level level = common.levels[p.level_points.level_of(min(threadIdx.x, p.points - 1))];
      common.point_levels[threadIdx.x] = level;
      common.widths[threadIdx.x / kLanes].value[threadIdx.x % kLanes] = level.width;
    }
    __syncthreads();
    const int warp = ptx::warp_index(), lane = ptx::pinned(int(threadIdx.x % kLanes));
    records = ptx::shared_pointer(ptx::pinned(
        ptx::shared_address(records + warp * kRecordBytes + threadIdx.x % 32 / kLanes * 16)));
    const auto query_of = [&](int site) {
      return common.query(min(site >> blocks.head_shift, common.size - 1));
    };
    int base = warp * kSites;
    if (base >> blocks.head_shift >= common.size) return;
    int query = query_of(base + threadIdx.x % 32 / kLanes);
#pragma unroll 1
    for (; base >> blocks.head_shift < common.size; base += blockDim.x / kLanes) {
      const int site = base + threadIdx.x % 32 / kLanes, index = site >> blocks.head_shift;
      const int head = first_head + site - (index << blocks.head_shift);
      QueryHead mine(p, common, records, lane, sample, query, min(head, p.groups - 1),
                     index < common.size && head < p.groups);
      if ((base + blockDim.x / kLanes) >> blocks.head_shift < common.size) {
        query = query_of(site + blockDim.x / kLanes);
        mine.prefetch_points(query);
      }
      body(mine);
    }
  }

  const Problem& p;
  const BlockState& common;
  const int sample, query, head;
  const bool valid;  // false for padding lanes, which duplicate a valid (query, head)
  const int lane;    // in the site
  float x[kRounds], y[kRounds], weight[kRounds];  // of point round * kLanes + lane
  float product[kRounds] = {};                    // of its sample with the gradient
  Softmax<float> softmax;

  __device__ __forceinline__ int64_t in_batch() const {
    return int64_t{sample} * p.queries + query;
  }

  __device__ __forceinline__ int point(int round) const { return round * kLanes + lane; }

  __device__ __forceinline__ Position<float> position(const Level& level) const {
    return {scaled(y[0], level.height), scaled(x[0], level.width)};
  }

  // Calls body(round, level) for each round, whose point is then first in the arrays. The arrays
  // are rotated, because unrolling the loop would need more registers than a thread has.
  template <class Body>
  __device__ __forceinline__ void for_each_round(Body&& body) {
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      if (round * kLanes < p.points) body(round, Level(common.point_levels[point(round)]));
      turn(x), turn(y), turn(weight), turn(product);
    }
  }

  // The sum over the site's lanes.
  __device__ __forceinline__ float sum(float value) const { return lanes_sum<kLanes>(value); }

  // The record of the point that lane `owner` of the site has in this round.
  __device__ __forceinline__ Vector<int, 4>& cells_of(int owner) const {
    return *reinterpret_cast<Vector<int, 4>*>(records_ + (kLanes + owner) * kRowBytes);
  }

  __device__ __forceinline__ Vector<float, 4>& numbers_of(int owner) const {
    return *reinterpret_cast<Vector<float, 4>*>(records_ + owner * kRowBytes);
  }

  // The cells of a point. A corner that is outside names one that is inside, or if none is cell 0.
  struct CornerCells {
    Vector<int, 4> of;
    bool has[4], touches;

    __device__ __forceinline__ CornerCells(const Position<float>& at, const Level& level) {
      const bool upper = inside(at.y.cell, level.height),
                 lower = inside(at.y.cell + 1, level.height);
      const bool left = inside(at.x.cell, level.width), right = inside(at.x.cell + 1, level.width);
      has[0] = upper & left, has[1] = upper & right, has[2] = lower & left, has[3] = lower & right;
      touches = (upper | lower) & (left | right);
      const int first =
          touches ? level.first_cell + max(at.y.cell, 0) * level.width + max(at.x.cell, 0) : 0;
      const int down = upper & lower & touches ? level.width : 0, across = left & right & touches;
      of = {first, first + across, first + down, first + down + across};
    }
  };

  // The first channel of one of this lane's vectors. With two, neighbouring sites start in
  // different halves of a cache line, which L1 serves together.
  __device__ __forceinline__ int channel(int chunk, int vector) const {
    const int half = (vector + threadIdx.x / kLanes) % kVectors;
    return chunk * kChunk + (half * kLanes + lane) * kVector;
  }

  // The address of a vector of channels in cell 0. A channel past the last gives the first.
  __device__ __forceinline__ const T* value(int channel) const {
    return ptx::pinned(p.image<T>({}, sample, head, channel < p.channels ? channel : 0).data);
  }

  // Calls body(owner, vector, corners) for the records of this round, between two barriers.
  // cells(owner) reads a record's.
  template <class CellsOf, class Body>
  __device__ __forceinline__ void for_each_step(const T* const (&value)[kVectors], CellsOf&& cells,
                                                Body&& body) const {
    __syncwarp();
#pragma unroll
    for (int owner = 0; owner < kLanes; ++owner) {
      const Vector<int, 4> its = cells(owner);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Corners<T, kVector> corners;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          corners.of[i] = Packed<T, kVector>::load(stepped(value[v], its.value[i], p.pitch()));
        body(owner, v, corners);
      }
    }
    __syncwarp();
  }

 private:
  static __device__ __forceinline__ void turn(float (&numbers)[kRounds]) {
    const float first = numbers[0];
#pragma unroll
    for (int i = 1; i < kRounds; ++i) numbers[i - 1] = numbers[i];
    numbers[kRounds - 1] = first;
  }

  // Moves numbers[i] to numbers[i ^ turns].
  static __device__ __forceinline__ void put_in_order(float (&numbers)[kRounds], int turns) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (i & bit) continue;
        const float a = numbers[i], b = numbers[i | bit];
        numbers[i] = turns & bit ? b : a, numbers[i | bit] = turns & bit ? a : b;
      }
    }
  }

  __device__ __forceinline__ void prefetch_points(int other) const {
    const int64_t its = in_batch() - query + other;
    const char* numbers = lane % 2 ? p.in.weights<char>(its * size_of(p.in.weight_dtype),
                                                        head * size_of(p.in.weight_dtype))
                                   : p.in.offsets<char>(its * size_of(p.in.offset_dtype),
                                                        head * size_of(p.in.offset_dtype));
    ptx::prefetch(numbers + (lane == 2) * p.points * size_of(p.in.offset_dtype));
  }

  __device__ __forceinline__ QueryHead(const Problem& p, const BlockState& common, char* records,
                                       int lane, int sample, int query, int head, bool valid)
      : p(p),
        common(common),
        sample(sample),
        query(query),
        head(head),
        valid(valid),
        lane(lane),
        records_(records) {
    // Neighbouring sites read different rounds at a time, which are in different banks of L1.
    const int turns = kBoundByL1 ? threadIdx.x / kLanes % 4 : 0;
    // A point past the last is outside, and has no part in a softmax.
    dispatch_same_or_wide<T>(p.in.offset_dtype, [&](auto type) {
      using P = decltype(type);
      const P* pairs = p.in.offsets<P>(in_batch(), head) + 2 * lane;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        x[round] = y[round] = -4;
        if (point(round ^ turns) >= p.points) continue;
        const auto pair = Packed<P, 2>::load(pairs + 2 * (round ^ turns) * kLanes);
        x[round] = pair[0], y[round] = pair[1];
      }
    });
    dispatch_same_or_wide<T>(p.in.weight_dtype, [&](auto type) {
      const auto* weights = p.in.weights<decltype(type)>(in_batch(), head) + lane;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        weight[round] =
            point(round ^ turns) < p.points ? widen(weights[(round ^ turns) * kLanes]) : -INFINITY;
      }
    });
    put_in_order(x, turns), put_in_order(y, turns), put_in_order(weight, turns);
    if (p.softmax) softmax = normalise(weight);
  }

  char* const records_;
};

}  // namespace matchops::attention
