// Ragged paged attention.

#pragma once

#include <algorithm>
#include <climits>
#include <cmath>
#include <vector>

#include "threads.h"
#include "vectors.h"

namespace {

// One layer of one step. A page holds, for each KV head, keys as [padded_dim, slots] and then
// values as [slots, padded_dim]; both sizes are padded to whole vectors.
template <class T> struct Attention {
  static constexpr int kKeys = 128;     // keys per round of the online softmax
  static constexpr int kQueries = 48;   // tokens per task
  static constexpr int kShare = 512;    // slots per task of a long decode, so that any number of threads has work
  const float *q, *k, *v;
  const int32_t *page_table, *kv_lens, *query_starts, *last_visible;
  T* cache;
  float* out;
  int64_t seqs, max_pages, heads, kv_heads, dim, padded_dim, page_size, slots, window;
  float scale, soft_cap;

  // Tokens first..first+count against the slots of one share, or of all if `part` is null. A share leaves, for each
  // query head, its result and then the log of its softmax total.
  struct Task { int64_t seq, first, count, share; float* part; };
  struct KeyBlock {
    const T* keys[kKeys / kLanes];
    const T* values[kKeys];
    const T* ahead[kKeys / kLanes];  // the keys of the next block
    int32_t positions[kKeys];
    int count;
  };
  struct Row { Vec total; float peak; int32_t first, last; };

  int64_t position(int64_t seq, int64_t token) const { return kv_lens[seq] - (query_starts[seq + 1] - token); }
  int64_t slot_of(int64_t position) const { return position / page_size * slots + position % page_size; }
  T* page(int64_t seq, int64_t index, int64_t head) const {
    return cache + (page_table[seq * max_pages + index] * kv_heads + head) * 2 * slots * padded_dim;
  }

  void write(Task task, int64_t head) const {
    for (int64_t token = task.first; token < task.first + task.count; ++token) {
      int64_t at = position(task.seq, token), slot = at % page_size, source = (token * kv_heads + head) * dim;
      T *keys = page(task.seq, at / page_size, head), *values = keys + (slots + slot) * padded_dim;
      for (int64_t d = 0; d < dim; ++d) narrow(k[source + d], keys + d * slots + slot);
      for (int64_t d = 0; d < dim; ++d) narrow(v[source + d], values + d);
    }
  }

  // Slots outside positions first..last may hold anything: they get no position, and zeros as values.
  void locate(KeyBlock& block, int64_t seq, int64_t head, int64_t begin, int64_t first, int64_t last,
              const T* zeros) const {
    block.count = std::min<int64_t>(kKeys, slot_of(last) + 1 - begin);
    for (int i = 0; i < ceil_div(block.count, kPanel) * kPanel; i += kLanes) {
      int64_t index = (begin + i) / slots, slot = (begin + i) % slots, at = index * page_size + slot;
      const T* keys = page(seq, std::clamp(index, first / page_size, last / page_size), head);
      block.keys[i / kLanes] = keys + slot;
      block.ahead[i / kLanes] = page(seq, std::clamp((begin + i + kKeys) / slots, first / page_size, last / page_size), head) + slot;
      for (int lane = 0; lane < kLanes; ++lane) {
        bool live = slot + lane < page_size && at + lane >= first && at + lane <= last;
        block.positions[i + lane] = live ? at + lane : INT_MAX;
        block.values[i + lane] = live ? keys + (slots + slot + lane) * padded_dim : zeros;
      }
    }
  }

  // Turns a row's scores into weights; returns the factor by which its earlier sums shrink.
  INLINE float weigh(float* scores, const KeyBlock& block, Row& row) const {
    Vec peaks = splat(row.peak);
    for (int i = 0; i < block.count; i += kLanes) {
      Vec score = load<Vec>(scores + i);
      if (soft_cap) score = soft_cap * hyperbolic_tangent(score / soft_cap);
      Ints at = load<Ints>(block.positions + i);
      score = (Words)(at - row.first) <= uint32_t(row.last - row.first) ? score : splat(-INFINITY);
      peaks = score > peaks ? score : peaks;
      store(scores + i, score);
    }
    float peak = reduce(peaks, [](float a, float b) { return a > b ? a : b; });
    Vec shrink = exponential(splat(row.peak - peak)), total = row.total * shrink;
    for (int i = 0; i < block.count; i += kLanes) {
      Vec weight = exponential(load<Vec>(scores + i) - peak);
      total += weight;
      store(scores + i, weight);
    }
    row.peak = peak, row.total = total;
    return shrink[0];
  }

  template <int R> __attribute__((noinline))
  void attend_tile(const KeyBlock& block, const float* queries, Row* rows, float* sums) const {
    alignas(64) float scores[R][kKeys];
    float shrink[R];
    for (int i = 0; i < block.count; i += kPanel) {
      Vec acc[R][kTileVecs] = {};
      const T* const* keys = block.keys + i / kLanes;
      const T* const* ahead = block.ahead + i / kLanes;
      accumulate(acc, queries, dim, dim, [&](int64_t d, int v) {
        // Pages lie anywhere, so the processor cannot foresee them. A decode has no other tile to wait behind.
        if (R < kTileRows) __builtin_prefetch(ahead[v] + d * slots, 0, 2);
        return widen(keys[v] + d * slots);
      });
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < kTileVecs; ++v) store(scores[r] + i + v * kLanes, acc[r][v]);
    }
    for (int r = 0; r < R; ++r) shrink[r] = weigh(scores[r], block, rows[r]);
    auto add_values = [&](auto vecs, int64_t d) {
      Vec acc[R][vecs.value];
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < vecs.value; ++v) acc[r][v] = shrink[r] * load<Vec>(sums + r * padded_dim + d + v * kLanes);
      accumulate(acc, scores[0], kKeys, block.count, [&](int64_t i, int v) {
        const T* ahead = block.ahead[i / kLanes] + (slots + i % kLanes) * padded_dim;
        if (R < kTileRows && v % 2 == 0) __builtin_prefetch(ahead + d + v * kLanes, 0, 2);
        return widen(block.values[i] + d + v * kLanes);
      });
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < vecs.value; ++v) store(sums + r * padded_dim + d + v * kLanes, acc[r][v]);
    };
    int64_t d = 0;
    for (; d + kPanel <= padded_dim; d += kPanel) add_values(std::integral_constant<int, kTileVecs>{}, d);
    for (; d < padded_dim; d += kLanes) add_values(std::integral_constant<int, 1>{}, d);
  }

  // The rows of a task are its tokens times the query heads that share this KV head.
  void attend(Task task, int64_t head) const {
    int64_t group = heads / kv_heads, count = task.count * group, first = INT_MAX, last = 0;
    auto offset = [&](int64_t r) { return ((task.first + r / group) * heads + head * group + r % group) * dim; };
    std::vector<float> queries(count * dim), sums(count * padded_dim);
    std::vector<Row> rows(count);
    std::vector<T> zeros(padded_dim);
    for (int64_t r = 0; r < count; ++r) {
      int64_t token = task.first + r / group;
      rows[r] = {Vec{}, -1e30f, int32_t(std::max<int64_t>(0, position(task.seq, token) - window + 1)), last_visible[token]};
      first = std::min<int64_t>(first, rows[r].first), last = std::max<int64_t>(last, rows[r].last);
      std::transform(q + offset(r), q + offset(r) + dim, &queries[r * dim], [&](float x) { return x * scale; });
    }
    KeyBlock block;
    int64_t from = task.part ? task.share * kShare : 0, to = task.part ? from + kShare : INT_MAX;
    from = std::max(from, slot_of(first) / kKeys * kKeys), to = std::min(to, slot_of(last) + 1);
    for (int64_t begin = from; begin < to; begin += kKeys) {
      locate(block, task.seq, head, begin, first, last, zeros.data());
      for (int64_t r = 0; r < count; r += kTileRows)
        with_constant<kTileRows>(count - r, [&](auto n) {
          attend_tile<n.value>(block, &queries[r * dim], &rows[r], &sums[r * padded_dim]);
        });
    }
    for (int64_t r = 0; r < count; ++r) {
      float total = reduce(rows[r].total, [](float a, float b) { return a + b; }), inverse = 1 / total;
      float* result = task.part ? task.part + (head * group + r) * (dim + 1) : out + offset(r);
      std::transform(&sums[r * padded_dim], &sums[r * padded_dim] + dim, result, [=](float x) { return x * inverse; });
      if (task.part) result[dim] = rows[r].peak + std::log(total);
    }
  }

  // Weighs the shares of one decode, which lie end to end, by their totals.
  void merge(const float* parts, int64_t shares, int64_t token) const {
    for (int64_t head = 0; head < heads; ++head) {
      auto part = [&](int64_t share) { return parts + (share * heads + head) * (dim + 1); };
      float peak = -INFINITY, total = 0, *result = out + (token * heads + head) * dim;
      for (int64_t share = 0; share < shares; ++share) peak = std::max(peak, part(share)[dim]);
      std::fill_n(result, dim, 0.f);
      for (int64_t share = 0; share < shares; ++share) {
        float weight = std::exp(part(share)[dim] - peak);
        total += weight;
        for (int64_t d = 0; d < dim; ++d) result[d] += weight * part(share)[d];
      }
      for (int64_t d = 0; d < dim; ++d) result[d] /= total;
    }
  }

  void run(ffi::ThreadPool* pool) const {
    std::vector<Task> tasks, shared_writes;
    std::vector<std::vector<float>> parts(seqs);
    for (int64_t seq = 0; seq < seqs; ++seq) {
      int64_t start = query_starts[seq], end = query_starts[seq + 1];
      int64_t first = slot_of(std::max<int64_t>(kv_lens[seq] - window, 0)) / kShare;
      int64_t shares = end - start == 1 ? slot_of(kv_lens[seq] - 1) / kShare + 1 - first : 1;
      if (shares > 1) {
        parts[seq].resize(shares * heads * (dim + 1));
        for (int64_t i = 0; i < shares; ++i) tasks.push_back({seq, start, 1, first + i, &parts[seq][i * heads * (dim + 1)]});
      } else for (int64_t token = start; token < end; token += kQueries) {
        tasks.push_back({seq, token, std::min<int64_t>(kQueries, end - token), 0, nullptr});
        if (end - start > kQueries) shared_writes.push_back(tasks.back());
      }
    }
    // A task reads what its sequence's other tasks write, so those writes come first.
    int64_t n = shared_writes.size();
    parallel_for(pool, n * kv_heads, [&](int64_t i) { write(shared_writes[i % n], i / n); });
    n = tasks.size();
    parallel_for(pool, n * kv_heads, [&](int64_t i) {
      Task task = tasks[i % n];
      bool is_whole = task.count == query_starts[task.seq + 1] - query_starts[task.seq];
      if (task.part ? task.share == slot_of(kv_lens[task.seq] - 1) / kShare : is_whole) write(task, i / n);
      attend(task, i / n);
    });
    for (int64_t seq = 0; seq < seqs; ++seq)
      if (int64_t shares = parts[seq].size() / (heads * (dim + 1))) merge(parts[seq].data(), shares, query_starts[seq]);
  }
};

}  // namespace
