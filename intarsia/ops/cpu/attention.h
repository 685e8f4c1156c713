// Ragged paged attention, as ops/attention/contract.py defines it. A query is one head of one token.

#pragma once

#include <algorithm>
#include <climits>
#include <cmath>
#include <vector>

#include "threads.h"
#include "vectors.h"

namespace {

// One layer of one step.
//
// For each KV head, a page holds its keys as [padded_dim, page_slots] and then its values as [page_slots, padded_dim].
// Both sizes are padded to whole vectors. So a sequence's slots, unlike its positions, count each page's padding too.
template <class T> struct Attention {
  static constexpr int kBlockKeys = 128;   // slots per iteration of the online softmax
  static constexpr int kTaskTokens = 48;
  static constexpr int kSplitSlots = 512;  // a long decode is split, so that any number of threads has work
  static constexpr float kLowestScore = -1e30f;

  const float *q, *k, *v;
  const int32_t *page_table, *kv_lens, *query_starts, *last_visible;
  T* cache;
  float* out;
  int64_t seqs, max_pages, heads, kv_heads, dim, padded_dim, page_size, page_slots, window;
  float scale, soft_cap;
  const float* sinks = nullptr;  // by head

  // Some tokens of one sequence, against all of its keys or against one split of them.
  struct Task {
    int64_t seq, first_token, tokens, split;
    // Null if the keys are not split. Otherwise it gets each query head's output and then the log of its softmax total.
    float* split_out;
  };

  // Where the keys and values of kBlockKeys slots are. Keys are addressed a vector at a time.
  struct KeyBlock {
    const T* keys[kBlockKeys / kLanes];
    const T* values[kBlockKeys];
    const T* next_keys[kBlockKeys / kLanes];  // those of the next block, to prefetch
    int32_t positions[kBlockKeys];
    int count;
  };

  // The online softmax of one query, and the positions that it sees.
  struct Softmax {
    Vec total;  // by lane
    float peak;
    int32_t first_visible, last_visible;
  };

  int64_t position_of(int64_t seq, int64_t token) const { return kv_lens[seq] - (query_starts[seq + 1] - token); }

  int64_t slot_of(int64_t position) const { return position / page_size * page_slots + position % page_size; }

  T* page(int64_t seq, int64_t index, int64_t kv_head) const {
    return cache + (page_table[seq * max_pages + index] * kv_heads + kv_head) * 2 * page_slots * padded_dim;
  }

  void write_kv(Task task, int64_t kv_head) const {
    for (int64_t token = task.first_token; token < task.first_token + task.tokens; ++token) {
      int64_t position = position_of(task.seq, token);
      int64_t slot = position % page_size;
      int64_t source = (token * kv_heads + kv_head) * dim;
      T* keys = page(task.seq, position / page_size, kv_head);
      T* value = keys + (page_slots + slot) * padded_dim;
      for (int64_t d = 0; d < dim; ++d) narrow(k[source + d], keys + d * page_slots + slot);
      for (int64_t d = 0; d < dim; ++d) narrow(v[source + d], value + d);
    }
  }

  // Fills in the block that starts at `first_slot`. Slots outside the positions from `first_key` to `last_key` may hold
  // anything. So they get a position that no query sees, and `zeros` as their value.
  void locate(KeyBlock& block, int64_t seq, int64_t kv_head, int64_t first_slot, int64_t first_key, int64_t last_key,
              const T* zeros) const {
    block.count = std::min<int64_t>(kBlockKeys, slot_of(last_key) + 1 - first_slot);
    for (int i = 0; i < ceil_div(block.count, kPanel) * kPanel; i += kLanes) {
      int64_t page_index = (first_slot + i) / page_slots;
      int64_t slot = (first_slot + i) % page_slots;
      int64_t position = page_index * page_size + slot;
      // The page table may name no page at all outside this range.
      int64_t first_page = first_key / page_size;
      int64_t last_page = last_key / page_size;
      const T* keys = page(seq, std::clamp(page_index, first_page, last_page), kv_head);
      block.keys[i / kLanes] = keys + slot;
      int64_t next_page_index = (first_slot + i + kBlockKeys) / page_slots;
      block.next_keys[i / kLanes] = page(seq, std::clamp(next_page_index, first_page, last_page), kv_head) + slot;
      for (int lane = 0; lane < kLanes; ++lane) {
        bool is_live = slot + lane < page_size && position + lane >= first_key && position + lane <= last_key;
        block.positions[i + lane] = is_live ? position + lane : INT_MAX;
        block.values[i + lane] = is_live ? keys + (page_slots + slot + lane) * padded_dim : zeros;
      }
    }
  }

  // Turns one query's scores into weights, in place. Returns the factor by which to rescale its earlier sums.
  INLINE float update_softmax(float* scores, const KeyBlock& block, Softmax& softmax) const {
    Vec peaks = splat(softmax.peak);
    for (int i = 0; i < block.count; i += kLanes) {
      Vec score = load<Vec>(scores + i);
      if (soft_cap) score = soft_cap * hyperbolic_tangent(score / soft_cap);
      // One unsigned comparison checks both ends of the range.
      Words distance = (Words)(load<Ints>(block.positions + i) - softmax.first_visible);
      score = distance <= uint32_t(softmax.last_visible - softmax.first_visible) ? score : splat(-INFINITY);
      peaks = score > peaks ? score : peaks;
      store(scores + i, score);
    }
    float peak = reduce(peaks, [](float a, float b) { return a > b ? a : b; });
    Vec rescale = exponential(splat(softmax.peak - peak));
    Vec total = softmax.total * rescale;
    for (int i = 0; i < block.count; i += kLanes) {
      Vec weight = exponential(load<Vec>(scores + i) - peak);
      total += weight;
      store(scores + i, weight);
    }
    softmax.peak = peak;
    softmax.total = total;
    return rescale[0];
  }

  // Adds one block of keys and values to the sums of `Lines` queries.
  template <int Lines> __attribute__((noinline))
  void attend_tile(const KeyBlock& block, const float* queries, Softmax* softmaxes, float* sums) const {
    // Pages can be anywhere, so the processor cannot predict them. A short tile prefetches the next block, because it
    // is usually a decode, which has no other tile's work to hide the wait.
    constexpr bool kPrefetch = Lines < kTileLines;
    alignas(64) float scores[Lines][kBlockKeys];
    float rescale[Lines];

    for (int i = 0; i < block.count; i += kPanel) {
      Vec tile[Lines][kTileVecs] = {};
      const T* const* keys = block.keys + i / kLanes;
      const T* const* next_keys = block.next_keys + i / kLanes;
      accumulate(tile, queries, dim, dim, [&](int64_t d, int v) {
        if (kPrefetch) prefetch_to_l2(next_keys[v] + d * page_slots);
        return widen(keys[v] + d * page_slots);
      });
      UNROLL for (int line = 0; line < Lines; ++line)
        UNROLL for (int v = 0; v < kTileVecs; ++v) store(scores[line] + i + v * kLanes, tile[line][v]);
    }

    for (int line = 0; line < Lines; ++line) rescale[line] = update_softmax(scores[line], block, softmaxes[line]);

    // Adds the weighted values to `vecs` vectors of each sum, from dimension `d` on.
    auto add_values = [&](auto vecs, int64_t d) {
      Vec tile[Lines][vecs.value];
      UNROLL for (int line = 0; line < Lines; ++line)
        UNROLL for (int v = 0; v < vecs.value; ++v)
          tile[line][v] = rescale[line] * load<Vec>(sums + line * padded_dim + d + v * kLanes);
      accumulate(tile, scores[0], kBlockKeys, block.count, [&](int64_t i, int v) {
        const T* next_value = block.next_keys[i / kLanes] + (page_slots + i % kLanes) * padded_dim;
        if (kPrefetch && v % 2 == 0) prefetch_to_l2(next_value + d + v * kLanes);
        return widen(block.values[i] + d + v * kLanes);
      });
      UNROLL for (int line = 0; line < Lines; ++line)
        UNROLL for (int v = 0; v < vecs.value; ++v) store(sums + line * padded_dim + d + v * kLanes, tile[line][v]);
    };
    int64_t d = 0;
    for (; d + kPanel <= padded_dim; d += kPanel) add_values(std::integral_constant<int, kTileVecs>{}, d);
    for (; d < padded_dim; d += kLanes) add_values(std::integral_constant<int, 1>{}, d);
  }

  // The task's queries are its tokens times the query heads that share this KV head.
  void attend(Task task, int64_t kv_head) const {
    int64_t group_size = heads / kv_heads;
    int64_t query_count = task.tokens * group_size;
    auto offset_of = [&](int64_t query) {  // in `q` and in `out`
      int64_t token = task.first_token + query / group_size;
      return (token * heads + kv_head * group_size + query % group_size) * dim;
    };
    std::vector<float> queries(query_count * dim);
    std::vector<float> sums(query_count * padded_dim);
    std::vector<Softmax> softmaxes(query_count);
    std::vector<T> zeros(padded_dim);

    int64_t first_key = INT_MAX;
    int64_t last_key = 0;
    for (int64_t query = 0; query < query_count; ++query) {
      int64_t token = task.first_token + query / group_size;
      int32_t first_visible = std::max<int64_t>(0, position_of(task.seq, token) - window + 1);
      softmaxes[query] = {Vec{}, kLowestScore, first_visible, last_visible[token]};
      first_key = std::min<int64_t>(first_key, softmaxes[query].first_visible);
      last_key = std::max<int64_t>(last_key, softmaxes[query].last_visible);
      const float* source = q + offset_of(query);
      std::transform(source, source + dim, &queries[query * dim], [&](float x) { return x * scale; });
    }

    int64_t start_slot = task.split_out ? task.split * kSplitSlots : 0;
    int64_t end_slot = task.split_out ? start_slot + kSplitSlots : INT_MAX;
    start_slot = std::max(start_slot, slot_of(first_key) / kBlockKeys * kBlockKeys);
    end_slot = std::min(end_slot, slot_of(last_key) + 1);
    KeyBlock block;
    for (int64_t slot = start_slot; slot < end_slot; slot += kBlockKeys) {
      locate(block, task.seq, kv_head, slot, first_key, last_key, zeros.data());
      for (int64_t query = 0; query < query_count; query += kTileLines)
        with_constant<kTileLines>(query_count - query, [&](auto lines) {
          attend_tile<lines.value>(block, &queries[query * dim], &softmaxes[query], &sums[query * padded_dim]);
        });
    }

    for (int64_t query = 0; query < query_count; ++query) {
      float total = reduce(softmaxes[query].total, [](float a, float b) { return a + b; });
      if (sinks && !task.split_out) {
        total += std::exp(sinks[kv_head * group_size + query % group_size] - softmaxes[query].peak);
      }
      float inverse = 1 / total;
      const float* sum = &sums[query * padded_dim];
      float* result = task.split_out ? task.split_out + (kv_head * group_size + query) * (dim + 1)
                                     : out + offset_of(query);
      std::transform(sum, sum + dim, result, [=](float x) { return x * inverse; });
      if (task.split_out) result[dim] = softmaxes[query].peak + std::log(total);
    }
  }

  // Averages the outputs of one decode's splits, weighted by their softmax totals.
  void merge_splits(const float* split_outs, int64_t splits, int64_t token) const {
    for (int64_t head = 0; head < heads; ++head) {
      auto split_out = [&](int64_t split) { return split_outs + (split * heads + head) * (dim + 1); };
      auto log_total = [&](int64_t split) { return split_out(split)[dim]; };
      float* result = out + (token * heads + head) * dim;
      float peak = -INFINITY;
      for (int64_t split = 0; split < splits; ++split) peak = std::max(peak, log_total(split));
      std::fill_n(result, dim, 0.f);
      float total = sinks ? std::exp(sinks[head] - peak) : 0;
      for (int64_t split = 0; split < splits; ++split) {
        float weight = std::exp(log_total(split) - peak);
        total += weight;
        for (int64_t d = 0; d < dim; ++d) result[d] += weight * split_out(split)[d];
      }
      for (int64_t d = 0; d < dim; ++d) result[d] /= total;
    }
  }

  int64_t last_split(int64_t seq) const { return slot_of(kv_lens[seq] - 1) / kSplitSlots; }

  // True if no other task reads this task's new keys and values, so that it can write them just before it attends.
  bool writes_own_kv(Task task) const {
    if (task.split_out) return task.split == last_split(task.seq);
    return task.tokens == query_starts[task.seq + 1] - query_starts[task.seq];
  }

  void run(ffi::ThreadPool* pool) const {
    int64_t floats_per_split = heads * (dim + 1);
    std::vector<Task> tasks;
    std::vector<Task> early_writes;
    std::vector<std::vector<float>> split_outs(seqs);
    for (int64_t seq = 0; seq < seqs; ++seq) {
      int64_t start = query_starts[seq];
      int64_t end = query_starts[seq + 1];
      bool is_decode = end - start == 1;
      int64_t first_split = slot_of(std::max<int64_t>(kv_lens[seq] - window, 0)) / kSplitSlots;
      int64_t splits = is_decode ? last_split(seq) + 1 - first_split : 1;
      if (splits > 1) {
        split_outs[seq].resize(splits * floats_per_split);
        for (int64_t i = 0; i < splits; ++i)
          tasks.push_back({seq, start, 1, first_split + i, &split_outs[seq][i * floats_per_split]});
      } else {
        for (int64_t token = start; token < end; token += kTaskTokens) {
          tasks.push_back({seq, token, std::min<int64_t>(kTaskTokens, end - token), 0, nullptr});
          if (end - start > kTaskTokens) early_writes.push_back(tasks.back());
        }
      }
    }

    // The tasks of a long prefill read each other's keys and values, so those are all written first.
    int64_t write_count = early_writes.size();
    parallel_for(pool, write_count * kv_heads, [&](int64_t i) {
      int64_t kv_head = i / write_count;
      write_kv(early_writes[i % write_count], kv_head);
    });

    int64_t task_count = tasks.size();
    parallel_for(pool, task_count * kv_heads, [&](int64_t i) {
      Task task = tasks[i % task_count];
      int64_t kv_head = i / task_count;
      if (writes_own_kv(task)) write_kv(task, kv_head);
      attend(task, kv_head);
    });

    for (int64_t seq = 0; seq < seqs; ++seq) {
      int64_t splits = split_outs[seq].size() / floats_per_split;
      if (splits) merge_splits(split_outs[seq].data(), splits, query_starts[seq]);
    }
  }
};

}  // namespace
