// Ragged paged attention, as ops/attention/contract.py defines it. A query is one head of one token.
//
// A sequence's keys are cut into blocks at fixed places. Each block gives a query a softmax of its own, and those are
// folded together in order. So a query gets the same bits in a prefill of any length and in a decode, whose blocks may
// run on different threads.

#pragma once

#include <climits>
#include <cmath>

#include "amx_attention.h"
#include "arithmetic.h"
#include "threads.h"

namespace {

typedef uint32_t HalfVector __attribute__((vector_size(kVecBytes / 2)));
typedef uint32_t QuarterVector __attribute__((vector_size(kVecBytes / 4)));

// One layer of one step.
struct AttentionCall {
  const float *q, *k, *v;
  const int32_t *page_table, *kv_lens, *query_starts, *last_visible;
  void* cache;
  float* out;
  int64_t seqs, max_pages, heads, kv_heads, dim, padded_dim, page_size, page_slots, window;
  float scale, soft_cap;
  const float* sinks = nullptr;  // by head
  int64_t first_key = 0;
  bool is_latent = false;  // `k` and `v` are half as wide as `dim`, and together they are both the key and the value
};

// For each KV head, a page holds its keys as [padded_dim, page_slots] and then its values as [page_slots, padded_dim].
// With dot products of pairs, each two neighbours on the first axis lie side by side.
// Both sizes are padded to whole vectors. So a sequence's slots, unlike its positions, count each page's padding too.
template <class T, class Math> class Attention : AttentionCall {
 public:
  explicit Attention(const AttentionCall& call) : AttentionCall(call) {}

  void run() const {
    // A decode's blocks are separate tasks, so that any number of threads has work. Their softmaxes wait here.
    int64_t softmaxes_per_task = heads * softmax_vecs();
    std::vector<Task> tasks, early_writes, split_decodes;
    int64_t split_blocks = 0;
    for (int64_t seq = 0; seq < seqs; ++seq) {
      int64_t start = query_starts[seq];
      int64_t end = query_starts[seq + 1];
      if (start == end) continue;
      Task whole = task_of(seq, start, end);
      if (end - start == 1 && whole.first_block < whole.last_block) {
        whole.waits_at = split_blocks;
        split_decodes.push_back(whole);
        for (int64_t block = whole.first_block; block <= whole.last_block; ++block)
          tasks.push_back({seq, start, 1, block, block, split_blocks++});
        continue;
      }
      // The last tokens see the most keys, so they go first.
      for (int64_t last = end; last > start; last -= kTaskTokens) {
        tasks.push_back(task_of(seq, std::max(start, last - kTaskTokens), last));
        if (!writes_own_kv(tasks.back())) early_writes.push_back(tasks.back());
      }
    }
    thread_local Scratch scratch;
    Vec* waiting = scratch.take<Vec>(split_blocks * softmaxes_per_task);
    auto waiting_at = [&](int64_t place, int64_t kv_head) {
      return waiting + place * softmaxes_per_task + kv_head * group_size() * softmax_vecs();
    };

    // The tasks of a long prefill read each other's keys and values, so those are all written first.
    for_each_head(early_writes, [&](const Task& task, int64_t kv_head) { write_kv(task, kv_head); });
    for_each_head(tasks, [&](const Task& task, int64_t kv_head) {
      if (writes_own_kv(task)) write_kv(task, kv_head);
      Vec* softmaxes = attend(task, kv_head);
      if (task.waits_at == kNotSplit) return finish(task, kv_head, softmaxes);
      std::copy_n(softmaxes, group_size() * softmax_vecs(), waiting_at(task.waits_at, kv_head));
    });
    for_each_head(split_decodes, [&](const Task& task, int64_t kv_head) {
      Vec* softmaxes = waiting_at(task.waits_at, kv_head);
      for (int64_t block = 1; block <= task.last_block - task.first_block; ++block)
        fold(softmaxes, waiting_at(task.waits_at + block, kv_head), group_size());
      finish(task, kv_head, softmaxes);
    });
  }

 private:
  static constexpr int kBlockSlots = 256;
  static constexpr int kBlockGroups = kBlockSlots / kLanes;  // a group is a vector of slots, and lies in one page
  static constexpr int kDepths = Math::kDepths;
  static constexpr bool kUsesAmx = std::is_same_v<Math, AmxBFloatMath>;
  static constexpr int kMaxLines = kUsesAmx ? kAmxSize : kTileLines;  // of a tile
  static constexpr int64_t kTaskTokens = 32;
  static constexpr int64_t kNotSplit = -1;
  static constexpr float kLowestScore = -1e30f;

  // Some tokens of one sequence, against some blocks of its keys.
  struct Task {
    int64_t seq, first_token, tokens, first_block, last_block;
    int64_t waits_at = kNotSplit;  // for a decode's block, its place among those that wait to be folded
  };

  // The positions that a query sees.
  struct Span { int32_t first, last; };

  struct KeyBlock {
    const T* keys[kBlockGroups];
    const T* values[kBlockGroups];
    const T* next_keys[kBlockGroups];  // those of the next block, to prefetch
    Ints positions[kBlockGroups];
    int groups;
    int64_t first_slot;
    bool is_full;  // every slot is live
  };

  // A softmax over some keys is a few vectors: the weighted sum of the values, the total of the weights by lane, and
  // in every lane the peak score, whose weight is 1.
  int64_t total_vec() const { return padded_dim / kLanes; }
  int64_t peak_vec() const { return total_vec() + 1; }
  int64_t softmax_vecs() const { return total_vec() + 2; }

  // The width of what the cache holds as a key or as a value.
  int64_t held_dim() const { return is_latent ? dim / 2 : dim; }
  int64_t padded_held_dim() const { return round_up(held_dim(), kLanes); }
  // How far apart a group's keys have their neighbouring dimensions.
  int64_t key_stride() const { return is_latent ? kLanes : page_slots; }

  int64_t group_size() const { return heads / kv_heads; }
  int64_t position_of(int64_t seq, int64_t token) const { return kv_lens[seq] - (query_starts[seq + 1] - token); }
  int64_t slot_of(uint32_t position) const {
    return position / uint32_t(page_size) * page_slots + position % uint32_t(page_size);
  }

  Span span_of(int64_t seq, int64_t token) const {
    return {int32_t(std::max<int64_t>(first_key, position_of(seq, token) - window + 1)), last_visible[token]};
  }

  Span span_of(const Task& task) const {
    return {span_of(task.seq, task.first_token).first, last_visible[task.first_token + task.tokens - 1]};
  }

  Task task_of(int64_t seq, int64_t start, int64_t end) const {
    Task task = {seq, start, end - start};
    task.first_block = slot_of(span_of(task).first) / kBlockSlots;
    task.last_block = slot_of(span_of(task).last) / kBlockSlots;
    return task;
  }

  // In `q` and in `out`. A task's queries are its tokens times the query heads that share the KV head.
  int64_t offset_of(const Task& task, int64_t kv_head, int64_t token, int64_t head) const {
    return ((task.first_token + token) * heads + kv_head * group_size() + head) * dim;
  }

  T* page(int64_t seq, int64_t index, int64_t kv_head) const {
    int64_t place = page_table[seq * max_pages + index] * kv_heads + kv_head;
    return static_cast<T*>(cache) + place * 2 * page_slots * padded_held_dim();
  }

  template <class F> void for_each_head(const std::vector<Task>& tasks, F f) const {
    parallel_for(tasks.size() * kv_heads, [&](int64_t i) { f(tasks[i % tasks.size()], i / tasks.size()); });
  }

  // True if no other task reads this task's new keys and values, so that it can write them just before it attends.
  bool writes_own_kv(const Task& task) const {
    if (task.waits_at != kNotSplit) return task.last_block == slot_of(kv_lens[task.seq] - 1) / kBlockSlots;
    return task.tokens == query_starts[task.seq + 1] - query_starts[task.seq];
  }

  NOINLINE void write_kv(const Task& task, int64_t kv_head) const {
    int64_t width = held_dim();
    for (int64_t token = task.first_token; token < task.first_token + task.tokens; ++token) {
      int64_t position = position_of(task.seq, token);
      int64_t slot = position % page_size;
      int64_t source = (token * kv_heads + kv_head) * width;
      T* keys = page(task.seq, position / page_size, kv_head);
      T* value = keys + (page_slots + slot - slot % kDepths) * padded_held_dim() + slot % kDepths;
      for (int64_t d = 0; d < width; d += kLanes) {
        T part[kLanes];
        narrow(load_up_to(k + source + d, width - d), part);
        UNROLL for (int i = 0; i < kLanes; i += kDepths)
          std::memcpy(keys + (d + i) * page_slots + slot * kDepths, part + i, kDepths * sizeof(T));
        narrow(load_up_to(v + source + d, width - d), part);
        UNROLL for (int i = 0; i < kLanes; ++i) value[(d + i) * kDepths] = part[i];
      }
    }
  }

  // Slots outside `live` may hold anything. So they get a position that no query sees, and their group's values are
  // copied to `cleaned` without them.
  NOINLINE void locate(KeyBlock& block, int64_t seq, int64_t kv_head, int64_t index, Span live, T* cleaned) const {
    block.first_slot = index * kBlockSlots;
    block.groups = std::min<int64_t>(kBlockGroups, (slot_of(live.last) - block.first_slot) / kLanes + 1);
    block.is_full = true;
    // The page table may name no page at all outside this range.
    uint32_t first_page = live.first / page_size;
    uint32_t last_page = live.last / page_size;
    auto page_at = [&](uint32_t slot) {
      return page(seq, std::clamp(slot / uint32_t(page_slots), first_page, last_page), kv_head);
    };
    Ints lanes;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;

    for (int group = 0; group < round_up(block.groups, kTileVecs); ++group) {
      uint32_t slot = block.first_slot + group * kLanes;
      int32_t in_page = slot % uint32_t(page_slots);
      block.keys[group] = page_at(slot) + in_page * kDepths;
      block.values[group] = page_at(slot) + (page_slots + in_page) * padded_held_dim();
      block.next_keys[group] = page_at(slot + kBlockSlots) + in_page * padded_held_dim();

      int32_t position = slot / uint32_t(page_slots) * page_size + in_page;
      int first_live = live.first - position;
      int last_live = std::min<int>(live.last - position, page_size - 1 - in_page);
      block.positions[group] = (lanes >= first_live) & (lanes <= last_live) ? lanes + position : Ints{} + INT_MAX;
      bool has_dead_slots = group < block.groups && (first_live > 0 || last_live < kLanes - 1);
      if (has_dead_slots) block.is_full = false;
      if (is_latent) {
        join_halves(block, group, first_live, last_live, cleaned + 2 * group * kLanes * padded_dim);
      } else if (has_dead_slots) {
        T* copy = cleaned + group * kLanes * padded_dim;
        copy_live_values(block.values[group], first_live, last_live, copy);
        block.values[group] = copy;
      }
    }
  }

  // Lays a group's latents out in `room`, once as keys and once as values. All heads then share that work.
  void join_halves(KeyBlock& block, int group, int first_live, int last_live, T* room) const {
    auto in_pairs = [](int64_t line, int64_t place, int64_t stride) INLINED {
      return (line - line % kDepths) * stride + place * kDepths + line % kDepths;
    };
    const T* first_halves = block.keys[group];
    const T* second_halves = block.values[group];
    T* keys = room;
    T* values = room + kLanes * padded_dim;
    int64_t half = held_dim();
    int64_t padded_half = padded_held_dim();
    std::memset(static_cast<void*>(room), 0, 2 * kLanes * padded_dim * sizeof(T));
    for (int slot = std::max(first_live, 0); slot <= std::min(last_live, kLanes - 1); ++slot)
      for (int64_t d = 0; d < half; ++d) {
        T first = first_halves[in_pairs(d, slot, page_slots)];
        T second = second_halves[in_pairs(slot, d, padded_half)];
        keys[in_pairs(d, slot, kLanes)] = values[in_pairs(slot, d, padded_dim)] = first;
        keys[in_pairs(half + d, slot, kLanes)] = values[in_pairs(slot, half + d, padded_dim)] = second;
      }
    block.keys[group] = keys;
    block.values[group] = values;
  }

  void copy_live_values(const T* values, int first_live, int last_live, T* copy) const {
    using Piece = std::conditional_t<sizeof(T) == 1, QuarterVector, HalfVector>;
    auto is_live = [=](int slot) { return slot >= first_live && slot <= last_live; };
    int64_t row_bytes = kDepths * padded_dim * sizeof(T);
    for (int slot = 0; slot < kLanes; slot += kDepths) {
      uint32_t mask = (is_live(slot) ? 0xffffu : 0) | (is_live(slot + kDepths - 1) ? 0xffff0000u : 0);
      const char* from = reinterpret_cast<const char*>(values + slot * padded_dim);
      char* to = reinterpret_cast<char*>(copy + slot * padded_dim);
      for (int64_t at = 0; at < row_bytes; at += sizeof(Piece)) store(to + at, load<Piece>(from + at) & mask);
    }
  }

  static INLINE Words load_words(const T* p) { return kDepths == 2 ? load<Words>(p) : (Words)widen(p); }

  // Masks and caps one query's products with the keys, in place. Returns the largest.
  INLINE float find_peak(Vec* scores, const KeyBlock& block, int groups, Span span) const {
    Vec peaks = splat(kLowestScore);
    if (soft_cap) {
      float cap = soft_cap / scale;
      for (int group = 0; group < groups; ++group) scores[group] = cap * hyperbolic_tangent(scores[group] / cap);
    }
    if (block.is_full && span.first <= block.positions[0][0] && span.last >= block.positions[groups - 1][kLanes - 1]) {
      for (int group = 0; group < groups; ++group) peaks = larger(peaks, scores[group]);
      return largest_of(peaks);
    }
    for (int group = 0; group < groups; ++group) {
      // One unsigned comparison checks both ends of the span.
      Words distance = (Words)(block.positions[group] - span.first);
      scores[group] = distance <= uint32_t(span.last - span.first) ? scores[group] : splat(-INFINITY);
      peaks = larger(peaks, scores[group]);
    }
    return largest_of(peaks);
  }

  // Writes one query's weights as words, and returns their total by lane.
  INLINE Vec weigh(const Vec* scores, int groups, float peak, Words* weights) const {
    constexpr int kDegree = kDepths == 2 ? 4 : 7;  // bfloat16 would round more terms away
    float to_exponent = scale * kLog2E;
    Vec total = {};
    auto weight_of = [&](int group) INLINED {
      Vec weight = power_of_two<kDegree>((scores[group] - peak) * to_exponent);
      total += weight;
      return weight;
    };
    for (int group = 0; group < groups; group += kDepths) {
      Vec first = weight_of(group);
      if constexpr (kDepths == 2) {
        *weights++ = to_bfloat_pairs(first, group + 1 < groups ? weight_of(group + 1) : Vec{});
      } else {
        *weights++ = (Words)first;
      }
    }
    return total;
  }

  // Pages can be anywhere, so the processor cannot predict them. While it reads the keys, a tile prefetches their
  // values, and while it reads those, the next block's keys.
  template <int Lines>
  INLINE void score(const KeyBlock& block, int groups, const uint32_t* queries, Vec* scores) const {
    int64_t stride = key_stride();
    for (int group = 0; group < groups; group += kTileVecs) {
      Vec tile[Lines][kTileVecs] = {};
      const T* const* keys = block.keys + group;
      const T* const* values = block.values + group;
      for (int64_t d = 0; d < dim; d += kDepths)
        add_row<Math>(tile, queries + d / kDepths, query_words(), [&](int v) INLINED {
          if (Lines < kTileLines) prefetch_to_l2(values[v] + d * kLanes);
          return load_words(keys[v] + d * stride);
        });
      UNROLL for (int line = 0; line < Lines; ++line)
        UNROLL for (int v = 0; v < kTileVecs; ++v) scores[line * kBlockGroups + group + v] = tile[line][v];
    }
  }

  // The weighted sums of `Vecs` vectors of the values, from dimension `d` on.
  template <int Lines, int Vecs>
  INLINE void sum_values(const KeyBlock& block, int groups, const uint32_t* weights, int64_t d, Vec* softmaxes) const {
    Vec tile[Lines][Vecs] = {};
    for (int group = 0; group < groups; ++group) {
      const T* values = block.values[group];
      const T* next_keys = block.next_keys[group];
      _Pragma("GCC unroll 1") for (int64_t slot = 0; slot < kLanes; slot += kDepths)
        add_row<Math>(tile, weights++, kBlockSlots / kDepths, [&](int v) INLINED {
          int64_t at = slot * padded_dim + (d + v * kLanes) * kDepths;
          if (Lines < kTileLines) prefetch_to_l2(next_keys + at);
          return load_words(values + at);
        });
    }
    UNROLL for (int line = 0; line < Lines; ++line)
      UNROLL for (int v = 0; v < Vecs; ++v) softmaxes[line * softmax_vecs() + d / kLanes + v] = tile[line][v];
  }

  // The softmaxes of `Lines` queries over the first `groups` of one block.
  template <int Lines> NOINLINE
  void attend_tile(const KeyBlock& block, int groups, const uint32_t* queries, const Span* spans,
                   Vec* softmaxes) const {
    Vec scores[Lines * kBlockGroups];
    Words weights[Lines * kBlockGroups / kDepths];
    score<Lines>(block, groups, queries, scores);
    weigh_lines(block, groups, Lines, spans, scores, weights, softmaxes);
    const uint32_t* words = reinterpret_cast<const uint32_t*>(weights);
    int64_t d = 0;
    for (; d + kTileWidth <= padded_dim; d += kTileWidth)
      sum_values<Lines, kTileVecs>(block, groups, words, d, softmaxes);
    for (; d < padded_dim; d += kLanes) sum_values<Lines, 1>(block, groups, words, d, softmaxes);
  }

  NOINLINE void attend_with_amx(const KeyBlock& block, int groups, int lines, const uint32_t* queries,
                                const Span* spans, Vec* softmaxes) const {
    AmxProducts<kBlockSlots> products{lines, groups, padded_dim, key_stride()};
    Vec scores[kMaxLines * kBlockGroups];
    Words weights[kMaxLines * kBlockGroups / kDepths];
    products.score(block, queries, query_words(), scores);
    weigh_lines(block, groups, lines, spans, scores, weights, softmaxes);
    products.sum_values(block, reinterpret_cast<const uint32_t*>(weights), softmaxes, softmax_vecs());
  }

  NOINLINE void weigh_lines(const KeyBlock& block, int groups, int lines, const Span* spans, Vec* scores,
                            Words* weights, Vec* softmaxes) const {
    float peaks[kMaxLines];
    for (int line = 0; line < lines; ++line)
      peaks[line] = find_peak(scores + line * kBlockGroups, block, groups, spans[line]);
    for (int line = 0; line < lines; ++line, softmaxes += softmax_vecs()) {
      Words* own_weights = weights + line * kBlockGroups / kDepths;
      softmaxes[total_vec()] = weigh(scores + line * kBlockGroups, groups, peaks[line], own_weights);
      softmaxes[peak_vec()] = splat(peaks[line]);
    }
  }

  // Adds each of `count` softmaxes to the one over the earlier keys. One that saw no key changes nothing.
  NOINLINE void fold(Vec* earlier, const Vec* later, int64_t count) const {
    for (; count; --count, earlier += softmax_vecs(), later += softmax_vecs()) {
      Vec peak = larger(earlier[peak_vec()], later[peak_vec()]);
      Vec earlier_factor = power_of_two((earlier[peak_vec()] - peak) * (scale * kLog2E));
      Vec later_factor = power_of_two((later[peak_vec()] - peak) * (scale * kLog2E));
      for (int64_t i = 0; i <= total_vec(); ++i)
        earlier[i] = multiply_add(earlier[i], earlier_factor, later[i] * later_factor);
      earlier[peak_vec()] = peak;
    }
  }

  int64_t query_words() const { return round_up(padded_dim / kDepths, kLanes); }

  // Returns the softmax of each of the task's queries, in memory that the thread's next task takes over.
  NOINLINE Vec* attend(const Task& task, int64_t kv_head) const {
    thread_local Scratch for_queries, for_spans, for_softmaxes, for_values;
    int64_t count = task.tokens * group_size();
    uint32_t* queries = for_queries.take<uint32_t>(count * query_words());
    Span* spans = for_spans.take<Span>(count);
    Vec* softmaxes = for_softmaxes.take<Vec>((count + kMaxLines) * softmax_vecs());
    Vec* of_block = softmaxes + count * softmax_vecs();
    T* cleaned = for_values.take<T>((is_latent ? 2 : 1) * kBlockSlots * padded_dim);
    for (int64_t token = 0, query = 0; token < task.tokens; ++token)
      for (int64_t head = 0; head < group_size(); ++head, ++query) {
        spans[query] = span_of(task.seq, task.first_token + token);
        Math::prepare(q + offset_of(task, kv_head, token, head), dim, queries + query * query_words());
      }

    KeyBlock block;
    int64_t tiles = ceil_div(count, kMaxLines);
    for (int64_t index = task.first_block; index <= task.last_block; ++index) {
      locate(block, task.seq, kv_head, index, span_of(task), cleaned);
      bool is_first = index == task.first_block;
      for (int64_t tile = 0; tile < tiles; ++tile) {
        int64_t start = count * tile / tiles;
        int64_t end = count * (tile + 1) / tiles;
        int64_t slots_seen = slot_of(spans[end - 1].last) + 1 - block.first_slot;
        if (slots_seen <= 0) continue;
        int groups = std::min<int64_t>(block.groups, ceil_div(slots_seen, kLanes));
        Vec* own = softmaxes + start * softmax_vecs();
        Vec* results = is_first ? own : of_block;
        const uint32_t* words = queries + start * query_words();
        if constexpr (kUsesAmx) {
          attend_with_amx(block, groups, end - start, words, spans + start, results);
        } else {
          with_constant<kTileLines>(end - start, [&](auto lines) {
            attend_tile<lines.value>(block, groups, words, spans + start, results);
          });
        }
        if (!is_first) fold(own, of_block, end - start);
      }
    }
    return softmaxes;
  }

  NOINLINE void finish(const Task& task, int64_t kv_head, const Vec* softmax) const {
    for (int64_t token = 0; token < task.tokens; ++token)
      for (int64_t head = 0; head < group_size(); ++head, softmax += softmax_vecs()) {
        float total = sum_of(softmax[total_vec()]);
        if (sinks) total += std::exp(sinks[kv_head * group_size() + head] - softmax[peak_vec()][0] * scale);
        float* result = out + offset_of(task, kv_head, token, head);
        for (int64_t d = 0; d < dim; d += kLanes) store_up_to(result + d, dim - d, softmax[d / kLanes] * (1 / total));
      }
  }
};

}  // namespace
