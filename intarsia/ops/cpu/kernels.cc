// Matmul on packed weights and ragged paged attention, as XLA FFI handlers.
//
// Both are built on one register tile, `accumulate`, written with the compiler's vector types.
// Each output is summed in an order that does not depend on the batch or the thread count.

#include <algorithm>
#include <atomic>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// ---- Vectors: everything that differs between instruction sets ----

// A tile is kTileRows x kTileVecs accumulators: as many as the register file holds.
#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kLanes = 16, kTileRows = 6;
#define WIDEN_BYTES(p) _mm512_cvtepi8_epi32(load<__m128i>(p))
#define WIDEN_HALVES(p) _mm512_cvtph_ps(load<__m256i>(p))
#define NARROW_HALF(x) _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
constexpr int kLanes = 8, kTileRows = 3;
#define WIDEN_BYTES(p) _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)))
#define WIDEN_HALVES(p) _mm256_cvtph_ps(load<__m128i>(p))
#define NARROW_HALF(x) _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int kLanes = 4, kTileRows = 5;
#define WIDEN_BYTES(p) vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p)))))
#define WIDEN_HALVES(p) vcvt_f32_f16(load<float16x4_t>(p))
#define NARROW_HALF(x) cast<uint16_t>(static_cast<__fp16>(x))
#else
#error "the cpu back end needs AVX2, AVX-512 or NEON"
#endif
#ifdef __AVX512BF16__
#define ADD_PAIR_PRODUCTS(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#else
#define ADD_PAIR_PRODUCTS(sum, a, b) (sum)  // never instantiated
#endif

namespace {

constexpr int kTileVecs = 4, kPanel = kTileVecs * kLanes;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

template <class T> INLINE T load(const void* p) { T v; std::memcpy(&v, p, sizeof v); return v; }
template <class T, class S> INLINE T cast(S s) { return load<T>(&s); }
INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Vec widen(const float* p) { return load<Vec>(p); }
INLINE Vec widen(const Half* p) { return (Vec)WIDEN_HALVES(p); }
INLINE Vec widen(const BFloat* p) { return (Vec)(__builtin_convertvector(load<Shorts>(p), Words) << 16); }
INLINE Vec widen(const int8_t* p) { return __builtin_convertvector((Ints)WIDEN_BYTES(p), Vec); }
INLINE void narrow(float x, float* p) { *p = x; }
INLINE void narrow(float x, Half* p) { p->bits = NARROW_HALF(x); }
INLINE void narrow(float x, BFloat* p) {
  uint32_t bits = cast<uint32_t>(x);
  p->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// e^x for x < 88, to 2 ulp. Exactly 0 below -87, and NaN stays NaN.
INLINE Vec exponential(Vec x) {
  Vec shifted = x * 1.44269504f + 12582912.f;  // 1.5 * 2^23 leaves the nearest integer in the low bits
  Vec n = shifted - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f, sum = splat(1.f / 5040);
  UNROLL for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) sum = sum * r + c;
  return x < -87.f ? Vec{} : sum * (Vec)(((Words)shifted + 127) << 23);
}

INLINE Vec hyperbolic_tangent(Vec x) { return 1.f - 2.f / (exponential(x > 40.f ? splat(80.f) : x + x) + 1.f); }

template <class Op> INLINE float reduce(Vec v, Op op) {
  float lanes[kLanes];
  store(lanes, v);
  UNROLL for (int half = kLanes / 2; half; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) lanes[i] = op(lanes[i], lanes[i + half]);
  return lanes[0];
}

// acc[r][v] += sum over k of a[r][k] * b(k, v)
template <int R, int V, class B>
INLINE void accumulate(Vec (&acc)[R][V], const float* a, int64_t stride, int64_t depth, B b) {
  for (int64_t k = 0; k < depth; ++k)
    UNROLL for (int v = 0; v < V; ++v) {
      Vec column = b(k, v);
      UNROLL for (int r = 0; r < R; ++r) acc[r][v] += a[r * stride + k] * column;
    }
}

// Calls f with `n`, from 1 to Max, as a compile-time constant.
template <int Max, class F> INLINE void with_constant(int64_t n, F f) {
  if constexpr (Max > 1) if (n < Max) return with_constant<Max - 1>(n, f);
  f(std::integral_constant<int, Max>{});
}

// 16-bit arrays arrive as uint16, so that XLA never widens them; `type` says what they hold.
template <class F> void with_type(int32_t type, F f) { type == 0 ? f(float{}) : type == 1 ? f(Half{}) : f(BFloat{}); }

// ---- Threads ----

// Runs task(0) to task(count - 1). Each thread walks its own stretch in order, which keeps memory
// reads sequential, then helps with the others'. The caller never waits for a helper to start.
template <class Task> void parallel_for(ffi::ThreadPool* pool, int64_t count, const Task& task) {
  int64_t threads = pool ? std::min(pool->num_threads(), count) : 1;
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  struct alignas(64) Counter { std::atomic<int64_t> value{0}; };
  std::shared_ptr<Counter[]> counters(new Counter[threads + 1]);  // a late helper outlives this call
  auto work = [counters, threads, count, &task](int64_t self) {
    int64_t done = 0;
    for (int64_t turn = 0; turn < threads; ++turn) {
      int64_t owner = (self + turn) % threads, begin = count * owner / threads, end = count * (owner + 1) / threads;
      for (int64_t i; (i = begin + counters[owner].value++) < end; ++done) task(i);
    }
    counters[threads].value += done;
  };
  for (int64_t self = 1; self < threads; ++self) pool->Schedule([work, self] { work(self); });
  work(0);
  for (int spins = 0; counters[threads].value < count; ++spins)
    if (spins > 20000) std::this_thread::yield();
}

// ---- Matmul: out[rows, width] = x[rows, depth] @ weights[panels, depth, kPanel] ----

// For bfloat16, a 32-bit word holds a column's weights at two depths. Either is one instruction away,
// and both together are what the processor's dot product takes, beside a `Pair` of rounded inputs.
struct Pair { BFloat first, second; };

// One tile over one panel, fetching `step` bytes from `ahead` into the cache for each depth that it reads.
template <int R, class X, class T> __attribute__((noinline))
void multiply_tile(const X* x, const T* panel, float* out, int64_t depth, int64_t width, int64_t columns,
                   const char* ahead, int64_t step) {
  Vec acc[R][kTileVecs] = {};
  auto fetch = [=](int64_t k, int v) {
    if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(ahead + k * step + v * step / kTileVecs, 0, 2);
  };
  if constexpr (!std::is_same_v<T, BFloat>) {
    accumulate(acc, x, depth, depth, [=](int64_t k, int v) { return fetch(k, v), widen(panel + k * kPanel + v * kLanes); });
  } else for (int64_t k = 0; k < depth; k += 2) {
    auto pairs = [=](int v) { return load<Words>(panel + k * kPanel + 2 * v * kLanes); };
    if constexpr (std::is_same_v<X, Pair>) {
      UNROLL for (int v = 0; v < kTileVecs; ++v) {
        fetch(k, v), fetch(k + 1, v);
        Words column = pairs(v);
        UNROLL for (int r = 0; r < R; ++r)
          acc[r][v] = ADD_PAIR_PRODUCTS(acc[r][v], column, Words{} + load<uint32_t>(x + r * (depth / 2) + k / 2));
      }
    } else {
      accumulate(acc, x + k, depth, 1, [=](int64_t, int v) { return fetch(k, v), (Vec)(pairs(v) << 16); });
      accumulate(acc, x + k + 1, depth, 1, [=](int64_t, int v) { return fetch(k + 1, v), (Vec)(pairs(v) & 0xffff0000u); });
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    float row[kPanel];
    UNROLL for (int v = 0; v < kTileVecs; ++v) store((columns >= kPanel ? out + r * width : row) + v * kLanes, acc[r][v]);
    if (columns < kPanel) std::memcpy(out + r * width, row, columns * sizeof(float));
  }
}

template <class X, class T>
void multiply(ffi::ThreadPool* pool, const X* x, const T* weights, float* out, int64_t rows, int64_t depth,
              int64_t width) {
  constexpr int64_t kBlockRows = 96;  // a block of x stays in L2 while the panels pass
  constexpr int64_t kRowBytes = kPanel * sizeof(T), kStreamAhead = 4096;
  int64_t panels = ceil_div(width, kPanel), blocks = ceil_div(rows, kBlockRows);
  int64_t stride = std::is_same_v<X, Pair> ? depth / 2 : depth;
  parallel_for(pool, blocks * panels, [=](int64_t task) {
    int64_t block = task / panels, column = task % panels * kPanel;
    int64_t first = rows * block / blocks, count = rows * (block + 1) / blocks - first;
    int64_t tiles = ceil_div(count, kTileRows), step = ceil_div(kRowBytes, tiles);
    const T* panel = weights + column * depth;
    // A lone tile streams; several share the fetching of the next panel between them.
    const char* ahead = reinterpret_cast<const char*>(panel) + (tiles == 1 ? kStreamAhead : depth * kRowBytes);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      int64_t row = first + count * tile / tiles, end = first + count * (tile + 1) / tiles;
      with_constant<kTileRows>(end - row, [&](auto r) {
        multiply_tile<r.value>(x + row * stride, panel, out + row * width + column, depth, width, width - column,
                               ahead + tile * depth * step, step);
      });
    }
  });
}

// Twice as fast where the processor has bfloat16 dot products. Elsewhere, x is not rounded.
void multiply_rounded(ffi::ThreadPool* pool, const float* x, const BFloat* weights, float* out, int64_t rows,
                      int64_t depth, int64_t width) {
#ifdef __AVX512BF16__
  std::unique_ptr<Pair[]> rounded(new Pair[rows * depth / 2]);
  BFloat* each = &rounded[0].first;
  parallel_for(rows > 64 ? pool : nullptr, rows, [&](int64_t row) {
    for (int64_t i = row * depth; i < (row + 1) * depth; ++i) narrow(x[i], each + i);
  });
  multiply(pool, rounded.get(), weights, out, rows, depth, width);
#else
  multiply(pool, x, weights, out, rows, depth, width);
#endif
}

// ---- Attention ----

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

// ---- Handlers ----

using Floats = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;

ffi::Error matmul(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer weights, Indices layer, Indices live,
                  ffi::Result<Floats> out, int32_t type, bool may_round) {
  int64_t rows = *live.typed_data(), depth = x.dimensions()[1], width = out->dimensions()[1];
  auto run = [&](auto element) {
    auto* stack = static_cast<const decltype(element)*>(weights.untyped_data());
    int64_t matrix = ceil_div(width, kPanel) * kPanel * depth;
    auto* own = stack + *layer.typed_data() * matrix;
    if constexpr (std::is_same_v<decltype(element), BFloat>)
      if (may_round) return multiply_rounded(&pool, x.typed_data(), own, out->typed_data(), rows, depth, width);
    multiply(&pool, x.typed_data(), own, out->typed_data(), rows, depth, width);
  };
  type == 3 ? run(int8_t{}) : with_type(type, run);
  std::fill(out->typed_data() + rows * width, out->typed_data() + out->element_count(), 0.f);
  return ffi::Error::Success();
}

ffi::Error attention(ffi::ThreadPool pool, Floats q, Floats k, Floats v, ffi::AnyBuffer, Indices page_table,
                     Indices kv_lens, Indices query_starts, Indices last_visible, Indices layer, Indices window,
                     ffi::Result<Floats> out, ffi::Result<ffi::AnyBuffer> cache, int32_t type, int32_t page_size,
                     float scale, float soft_cap) {
  auto shape = cache->dimensions();  // layers, pages, KV heads, 2, slots, padded_dim
  int64_t seqs = kv_lens.element_count(), heads = q.dimensions()[1], dim = q.dimensions()[2];
  with_type(type, [&](auto element) {
    using T = decltype(element);
    T* pages = static_cast<T*>(cache->untyped_data()) + *layer.typed_data() * (cache->element_count() / shape[0]);
    Attention<T>{q.typed_data(), k.typed_data(), v.typed_data(), page_table.typed_data(), kv_lens.typed_data(),
                 query_starts.typed_data(), last_visible.typed_data(), pages, out->typed_data(), seqs,
                 page_table.dimensions()[1], heads, shape[2], dim, shape[5], page_size, shape[4],
                 *window.typed_data(), scale, soft_cap}.run(&pool);
  });
  float* padding = out->typed_data() + query_starts.typed_data()[seqs] * heads * dim;
  std::fill(padding, out->typed_data() + out->element_count(), 0.f);
  return ffi::Error::Success();
}

// Leaves its result unwritten, so the system backs a page of the cache only once it is used.
ffi::Error reserve(ffi::Result<ffi::AnyBuffer>) { return ffi::Error::Success(); }

}  // namespace

extern "C" int intarsia_lanes() { return kLanes; }
extern "C" int intarsia_panel_width() { return kPanel; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_matmul, matmul,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Indices>().Arg<Indices>()
        .Ret<Floats>().Attr<int32_t>("type").Attr<bool>("may_round"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_attention, attention,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<ffi::AnyBuffer>()
        .Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>()
        .Ret<Floats>().Ret<ffi::AnyBuffer>()
        .Attr<int32_t>("type").Attr<int32_t>("page_size").Attr<float>("scale").Attr<float>("soft_cap"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_reserve, reserve, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());
