// out[rows, width] = x[rows, depth] @ weights[panels, depth, kPanel]

#pragma once

#include <algorithm>
#include <memory>

#include "threads.h"
#include "vectors.h"

namespace {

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

}  // namespace
