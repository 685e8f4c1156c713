// out[tokens, width] = x[tokens, depth] @ weights[panels, depth, kPanel]

#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "threads.h"
#include "vectors.h"

namespace {

// In a bfloat16 panel, each 32-bit word holds one column's weights at two depths. A shift or a mask makes either a
// float. The whole word is what the processor's dot product takes, together with a `Pair` of rounded inputs.
struct Pair { BFloat first, second; };

// Unpacking those words takes registers that AVX2 cannot spare, and a tile that spills runs at half the speed.
// So there a tile of more than two tokens is half a panel wide, and has more lines instead.
template <class T> constexpr bool kHalvesPanels = kLanes == 8 && std::is_same_v<T, BFloat>;
template <class T> constexpr int kMaxLines = kHalvesPanels<T> ? 4 : kTileLines;
template <class T> constexpr int parts_of_panel(int64_t lines) { return kHalvesPanels<T> && lines > 2 ? 2 : 1; }

// Multiplies one tile of tokens with `Vecs` vectors of columns: a part of a panel, a panel, or two neighbours.
// `columns` is how many outputs there are from the first of them on.
// For each depth and panel, it also prefetches the next `prefetch_step` bytes from `prefetch_from`.
template <int Lines, int Vecs, class X, class T> __attribute__((noinline))
void multiply_tile(const X* x, const T* panels, float* out, int64_t depth, int64_t width, int64_t columns,
                   const char* prefetch_from, int64_t prefetch_step) {
  constexpr int kColumns = Vecs * kLanes;
  Vec tile[Lines][Vecs] = {};
  auto panel_start = [=](int v) { return v / kTileVecs * depth * kPanel; };
  auto prefetch = [=](int64_t k, int v) {
    bool starts_cache_line = v * kLanes * sizeof(T) % kCacheLineBytes == 0;
    int64_t within_panel = k * prefetch_step + v % kTileVecs * prefetch_step / kTileVecs;
    if (starts_cache_line) prefetch_to_l2(prefetch_from + panel_start(v) * sizeof(T) + within_panel);
  };

  if constexpr (!std::is_same_v<T, BFloat>) {
    accumulate(tile, x, depth, depth, [=](int64_t k, int v) {
      prefetch(k, v);
      return widen(panels + panel_start(v) + k * kPanel + v % kTileVecs * kLanes);
    });
  } else {
    for (int64_t k = 0; k < depth; k += 2) {
      auto load_pairs = [=](int v) {
        return load<Words>(panels + panel_start(v) + k * kPanel + v % kTileVecs * 2 * kLanes);
      };
      if constexpr (std::is_same_v<X, Pair>) {
        UNROLL for (int v = 0; v < Vecs; ++v) {
          prefetch(k, v);
          prefetch(k + 1, v);
          Words weight_pairs = load_pairs(v);
          UNROLL for (int line = 0; line < Lines; ++line) {
            Words input_pair = Words{} + load<uint32_t>(x + line * (depth / 2) + k / 2);  // in every lane
            tile[line][v] = ADD_PAIR_PRODUCTS(tile[line][v], weight_pairs, input_pair);
          }
        }
      } else {
        accumulate(tile, x + k, depth, 1, [=](int64_t, int v) {
          prefetch(k, v);
          return (Vec)(load_pairs(v) << 16);
        });
        accumulate(tile, x + k + 1, depth, 1, [=](int64_t, int v) {
          prefetch(k + 1, v);
          return (Vec)(load_pairs(v) & 0xffff0000u);
        });
      }
    }
  }

  // The last panel may reach past the end of the output, so it goes through a buffer.
  UNROLL for (int line = 0; line < Lines; ++line) {
    float buffer[kColumns];
    UNROLL for (int v = 0; v < Vecs; ++v) {
      float* destination = columns >= kColumns ? out + line * width : buffer;
      store(destination + v * kLanes, tile[line][v]);
    }
    if (columns < kColumns) std::memcpy(out + line * width, buffer, columns * sizeof(float));
  }
}

// Tokens that are all multiplied with one matrix of a stack.
struct Block { int64_t matrix, start, tokens; };

// Group g is the next `group_sizes[g]` tokens, and belongs to matrix `first_matrix + g`. A dense layer is one group.
inline std::vector<Block> cut_into_blocks(int64_t first_matrix, const int32_t* group_sizes, int64_t groups) {
  constexpr int64_t kBlockTokens = 96;  // a block of x stays in L2 while the panels pass
  std::vector<Block> blocks;
  int64_t group_start = 0;
  for (int64_t group = 0; group < groups; ++group) {
    int64_t size = group_sizes[group];
    int64_t count = ceil_div(size, kBlockTokens);
    for (int64_t block = 0; block < count; ++block) {
      int64_t start = size * block / count;
      blocks.push_back({first_matrix + group, group_start + start, size * (block + 1) / count - start});
    }
    group_start += size;
  }
  return blocks;
}

// How far ahead of its own reads a lone pass over a panel prefetches.
constexpr int64_t kStreamAheadBytes = 1024;

// Multiplies a block's tokens with one panel, in a pass for each tile and each part of the panel.
template <class X, class T>
void multiply_panel(const X* x, int64_t tokens, const T* panel, float* out, int64_t depth, int64_t width,
                    int64_t columns) {
  constexpr int64_t kBytesPerDepth = kPanel * sizeof(T);
  constexpr int64_t kWeightsPerColumn = std::is_same_v<T, BFloat> ? 2 : 1;
  int64_t x_stride = std::is_same_v<X, Pair> ? depth / 2 : depth;
  int64_t tiles = ceil_div(tokens, kMaxLines<T>);
  int64_t passes = tiles * parts_of_panel<T>(tokens);

  // Several passes each prefetch a part of the next panel.
  int64_t prefetch_step = ceil_div(kBytesPerDepth, passes);
  int64_t prefetch_distance = passes == 1 ? kStreamAheadBytes : depth * kBytesPerDepth;
  const char* prefetch_from = reinterpret_cast<const char*>(panel) + prefetch_distance;

  for (int64_t tile = 0; tile < tiles; ++tile) {
    int64_t start = tokens * tile / tiles;
    int64_t end = tokens * (tile + 1) / tiles;
    with_constant<kMaxLines<T>>(end - start, [&](auto lines) {
      constexpr int kVecs = kTileVecs / parts_of_panel<T>(lines.value);
      for (int64_t column = 0; column < std::min<int64_t>(kPanel, columns); column += kVecs * kLanes) {
        multiply_tile<lines.value, kVecs>(x + start * x_stride, panel + column * kWeightsPerColumn,
                                          out + start * width + column, depth, width, columns - column,
                                          prefetch_from, prefetch_step);
        prefetch_from += depth * prefetch_step;
      }
    });
  }
}

// One task multiplies one block of tokens with one panel, or a single token with two.
template <class X, class T>
void multiply(ffi::ThreadPool* pool, const X* x, const T* stack, float* out, const std::vector<Block>& blocks,
              int64_t depth, int64_t width) {
  constexpr int64_t kMinPanelsPerThread = 8;  // with fewer, pairs would share out unevenly
  int64_t panels = ceil_div(width, kPanel);
  int64_t x_stride = std::is_same_v<X, Pair> ? depth / 2 : depth;

  // Single tokens wait for memory, which is faster when a thread reads two stretches at once.
  bool has_single_tokens = std::all_of(blocks.begin(), blocks.end(), [](const Block& one) { return one.tokens == 1; });
  bool has_many_panels = panels * int64_t(blocks.size()) >= kMinPanelsPerThread * (pool ? pool->num_threads() : 1);
  int64_t panels_per_task = has_single_tokens && has_many_panels ? 2 : 1;
  int64_t tasks_per_block = ceil_div(panels, panels_per_task);

  parallel_for(pool, blocks.size() * tasks_per_block, [=, &blocks](int64_t task) {
    const Block& block = blocks[task / tasks_per_block];
    int64_t column = task % tasks_per_block * panels_per_task * kPanel;
    int64_t columns = width - column;
    const T* panel = stack + (block.matrix * panels * kPanel + column) * depth;
    const X* block_x = x + block.start * x_stride;
    float* block_out = out + block.start * width + column;
    if (panels_per_task == 2 && columns > kPanel) {
      const char* ahead = reinterpret_cast<const char*>(panel) + kStreamAheadBytes;
      multiply_tile<1, 2 * kTileVecs>(block_x, panel, block_out, depth, width, columns, ahead, kPanel * sizeof(T));
    } else {
      multiply_panel(block_x, block.tokens, panel, block_out, depth, width, columns);
    }
  });
}

// Rounds x to bfloat16 if the processor has dot products for that type, which are twice as fast.
void multiply_rounded(ffi::ThreadPool* pool, const float* x, const BFloat* stack, float* out,
                      const std::vector<Block>& blocks, int64_t tokens, int64_t depth, int64_t width) {
#ifdef __AVX512BF16__
  constexpr int64_t kMaxTokensOnOneThread = 64;
  std::unique_ptr<Pair[]> rounded(new Pair[tokens * depth / 2]);
  BFloat* elements = &rounded[0].first;
  parallel_for(tokens > kMaxTokensOnOneThread ? pool : nullptr, tokens, [&](int64_t token) {
    for (int64_t i = token * depth; i < (token + 1) * depth; ++i) narrow(x[i], elements + i);
  });
  multiply(pool, rounded.get(), stack, out, blocks, depth, width);
#else
  multiply(pool, x, stack, out, blocks, depth, width);
#endif
}

}  // namespace
