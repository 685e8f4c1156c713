// The two products of attention.h in AMX's registers, straight from the pages of a bfloat16 cache.
//
// A group is 16 slots of one page. While a decode reads its keys it prefetches their values, and while it reads those,
// the next block's keys.

#pragma once

#include "amx.h"

namespace {

// Up to 16 queries against the first `groups` of a block of `BlockSlots`.
template <int BlockSlots> struct AmxProducts {
  int lines, groups;
  int64_t padded_dim, page_slots;

  // `scores` has a line of `BlockSlots` for each query.
  template <class Block> void score(const Block& block, const uint32_t* queries, int64_t stride, Vec* scores) const {
    int step = padded_dim % (2 * kAmxSize) ? kAmxSize : 2 * kAmxSize;  // dimensions
    AmxShapes shapes(lines, step / 2, /*lefts=*/1);
    for (int group = 0; group < groups; group += kAmxSums) {
      for_each_sum([](auto v) INLINED { amx_zero<v>(); });
      for (int64_t d = 0; d < padded_dim; d += step) {
        amx_load<kAmxLeft>(queries + d / 2, stride);
        for_each_sum([&](auto v) INLINED {
          prefetch(block.values[group + v] + d * kLanes, step * kLanes);
          add_right<AmxBFloatMath, v>(block.keys[group + v] + d * page_slots, 2 * page_slots);
        });
      }
      for_each_sum([&](auto v) INLINED { amx_store<v>(scores + group + v, BlockSlots / kLanes); });
    }
  }

  // The weighted sums of the values. `weights` has a line of `BlockSlots` for each query.
  template <class Block> void sum_values(const Block& block, const uint32_t* weights, Vec* sums, int64_t stride) const {
    AmxShapes shapes(lines, kLanes / 2, /*lefts=*/1);
    for (int64_t first = 0; first < padded_dim / kLanes; first += kAmxSums) {
      int64_t vecs = padded_dim / kLanes - first;
      for_each_sum([](auto v) INLINED { amx_zero<v>(); });
      for (int group = 0; group < groups; ++group) {
        amx_load<kAmxLeft>(weights + group * kLanes / 2, BlockSlots / 2);
        for_each_sum([&](auto v) INLINED {
          if (v >= vecs) return;
          prefetch(block.next_keys[group] + (first + v) * kLanes * kLanes, kLanes * kLanes);
          add_right<AmxBFloatMath, v>(block.values[group] + (first + v) * 2 * kLanes, 2 * padded_dim);
        });
      }
      for_each_sum([&](auto v) INLINED {
        if (v < vecs) amx_store<v>(sums + first + v, stride);
      });
    }
  }

  INLINE void prefetch(const BFloat* from, int count) const {
    if (lines == kAmxSize) return;  // a prefill's tiles read the same block
    for (int at = 0; at < count; at += kCacheLineBytes / sizeof(BFloat)) prefetch_to_l2(from + at);
  }
};

}  // namespace
