// out[tokens, width] = x[tokens, depth] @ weights[width, depth].T, on weights in panels.

#pragma once

#include <array>
#include <numeric>

#include "arithmetic.h"
#include "panels.h"
#include "threads.h"

namespace {

// The matrices of all layers, and of all experts.
template <class Panel> struct Stack {
  const uint8_t *panels, *sides;
  int64_t depth, width;

  int64_t slices() const { return ceil_div(depth, Panel::kDepths); }
  int64_t panels_per_matrix() const { return ceil_div(width, kPanel); }

  INLINE Panel open(int64_t matrix, int64_t panel) const {
    int64_t index = matrix * panels_per_matrix() + panel;
    return Panel(panels + index * Panel::bytes(slices()), sides + index * Panel::side_bytes(slices()), slices());
  }

  // One output's weights, from the first matrix.
  void take(int64_t output, float* row) const {
    Panel panel = open(0, output / kPanel);
    int v = output % kPanel / kLanes;
    for (int64_t k = 0; k < depth; k += Panel::kDepths) {
      auto slice = panel.next();
      for (int64_t i = 0; i < std::min<int64_t>(Panel::kDepths, depth - k); ++i)
        row[k + i] = panel.scaled(slice.floats(i, v), v)[output % kLanes];
    }
  }
};

// Tokens that are all multiplied with one matrix of a stack.
struct Block { int64_t matrix, start, tokens; };

constexpr int kMaxStreamed = kTileVecs;  // tokens, for whose sums the registers have room
// Where a tile is narrower than a panel, as with AVX2, it has room for more tokens if it takes the panel part by part.
constexpr int kParts = kPanelVecs / kTileVecs;
constexpr int kMaxStreamedInParts = kParts > 1 ? kTileLines : 0;
constexpr int64_t kSlicesInL1 = 32;
constexpr int64_t kMinBlock = 24;
constexpr int64_t kMaxBlock = 256;
constexpr int64_t kMinTasksPerThread = 4;
constexpr int64_t kChunkRows = 768;  // which stay in L2 while the tiles pass
constexpr int kKeepAheadBytes = 4096;

// A core reads several runs of addresses at once up to half again as fast as it reads one. So a task that waits for
// memory has several panels, and takes a short stretch of each in turn.
constexpr int kStreams = 4;
constexpr int64_t kStretchSlices = 128 / kLanes;  // about a kilobyte

struct Streams {
  int64_t first, stride;
  int count;

  int64_t panel(int stream) const { return first + std::min(stream, count - 1) * stride; }

  // Returns a reader for each stream. Those past the count are not to be used.
  template <class Open> INLINE auto open_all(Open open) const {
    static_assert(kStreams == 4);
    return std::array{open(panel(0)), open(panel(1)), open(panel(2)), open(panel(3))};
  }
};

// Group g is the next `group_sizes[g]` tokens, and belongs to matrix `first_matrix + g`. A dense layer is one group.
struct Batch {
  int64_t first_matrix;
  const int32_t* group_sizes;
  int64_t groups;

  int64_t tokens() const { return std::accumulate(group_sizes, group_sizes + groups, int64_t{0}); }

  // A task is one block of tokens with one panel. Calls f(block, the panel's index).
  template <class F> void for_each_task(int64_t panels, F f) const {
    int64_t even_share = tokens() * panels / (kMinTasksPerThread * thread_pool->threads());
    std::vector<Block> blocks = cut_into_blocks(std::clamp(even_share, kMinBlock, kMaxBlock));
    parallel_for(blocks.size() * panels, [&](int64_t task) { f(blocks[task / panels], task % panels); });
  }

  bool is_all_streamed() const {
    return std::all_of(group_sizes, group_sizes + groups, [](int32_t size) { return size <= kMaxStreamed; });
  }

  // Calls f(block, streams). Each thread's share of a matrix is cut into runs, which its tasks walk side by side.
  template <class F> void for_each_streamed_task(int64_t panels, F f) const {
    std::vector<Block> blocks = cut_into_blocks(kMaxStreamed);
    int64_t shares = std::min<int64_t>(thread_pool->threads(), panels);
    int64_t stride = ceil_div(ceil_div(panels, shares), kStreams);
    parallel_for(blocks.size() * shares * stride, [&](int64_t task) {
      int64_t share = task / stride % shares;
      int64_t first = panels * share / shares + task % stride;
      int count = ceil_div(panels * (share + 1) / shares - first, stride);
      if (count) f(blocks[task / stride / shares], Streams{first, stride, count});
    });
  }

  std::vector<Block> cut_into_blocks(int64_t block_tokens) const {
    std::vector<Block> blocks;
    int64_t group_start = 0;
    for (int64_t group = 0; group < groups; ++group) {
      int64_t size = group_sizes[group];
      int64_t count = ceil_div(size, block_tokens);
      for (int64_t block = 0; block < count; ++block) {
        int64_t start = size * block / count;
        blocks.push_back({first_matrix + group, group_start + start, size * (block + 1) / count - start});
      }
      group_start += size;
    }
    return blocks;
  }
};

// With an odd number of cache lines between them, a tile's lines do not compete for the same sets of the cache.
INLINE int64_t line_stride(int64_t words) {
  constexpr int64_t kLineWords = kCacheLineBytes / sizeof(uint32_t);
  return (ceil_div(words, kLineWords) | 1) * kLineWords;
}

using Products = std::array<Vec, kPanelVecs>;  // of one token with one panel

// A line of words and a scale for each token, in memory that the thread's next call takes over.
template <class Math> class Inputs {
 public:
  Inputs(const float* x, int64_t tokens, int64_t depth) {
    thread_local Scratch for_words, for_scales;
    scales = for_scales.take<float>(tokens);
    // Floats are used where they lie, unless a tile's lines would all compete for the same sets of the cache.
    constexpr int64_t kWordsPerWay = 1024;
    constexpr int64_t kMaxSliceDepths = 4;
    if (std::is_same_v<Math, FloatMath> && depth % kMaxSliceDepths == 0 && depth % kWordsPerWay) {
      words = reinterpret_cast<const uint32_t*>(x);
      stride = depth;
      std::fill_n(scales, tokens, 1.f);
      return;
    }
    stride = line_stride(ceil_div(depth, Math::kDepths));
    uint32_t* room = for_words.take<uint32_t>(tokens * stride);
    for_each_line(tokens, depth,
                  [&](int64_t i) { scales[i] = Math::prepare(x + i * depth, depth, room + i * stride); });
    words = room;
  }

  INLINE const uint32_t* line(int64_t token) const { return words + token * stride; }

  template <class Panel> INLINE Products finish(const Panel&, int64_t token, const typename Math::Sum* sums) const {
    Products products;
    UNROLL for (int v = 0; v < kPanelVecs; ++v) products[v] = Math::finish(sums[v]) * scales[token];
    return products;
  }

  const uint32_t* words;
  int64_t stride;
  float* scales;
};

// Calls `use` with each row of the panel's next slice.
template <class Math, class Panel, class Use> INLINE void read_slice(Panel& panel, Use use) {
  auto slice = panel.next();
  if constexpr (Math::kDepths == 4) {
    use([&](int v) INLINED { return slice.quads(v); });
  } else if constexpr (Math::kDepths == 2) {
    use([&](int v) INLINED { return slice.pairs(v); });
  } else {
    UNROLL for (int depth = 0; depth < Panel::kDepths; ++depth)
      use([&](int v) INLINED { return (Words)slice.floats(depth, v); });
  }
}

// Stores one panel's part of a token's outputs.
template <class Result> INLINE void store_line(float* out, int64_t width, int64_t panel, Result result) {
  int64_t columns = width - panel * kPanel;
  out += panel * kPanel;
  if (columns >= kPanel) {
    UNROLL for (int v = 0; v < kPanelVecs; ++v) store(out + v * kLanes, result(v));
  } else {
    for (int v = 0; v * kLanes < columns; ++v) store_up_to(out + v * kLanes, columns - v * kLanes, result(v));
  }
}

INLINE void prefetch_outputs(float* out, int64_t width, int64_t tokens, int64_t panel) {
  for (int64_t token = 0; token < tokens; ++token)
    UNROLL for (int column = 0; column < kPanel; column += kCacheLineBytes / sizeof(float))
      __builtin_prefetch(out + token * width + panel * kPanel + column, /*for_write=*/1);
}

// One walk along a chunk of a panel. A row is a word for each of the panel's outputs.
struct Pass {
  Words* unpacked;
  int64_t rows;
  bool is_first;  // of the panel's chunks, so that the sums start at zero
  const uint8_t* prefetch_from;
  int64_t prefetch_step;  // in bytes for each row
};

// Outside the registers, a line of sums is as wide as a panel.
template <class Sum, int Lines, int Vecs>
INLINE void load_tile(Sum (&tile)[Lines][Vecs], const Sum* sums, bool as_zeros) {
  UNROLL for (int line = 0; line < Lines; ++line)
    UNROLL for (int v = 0; v < Vecs; ++v) tile[line][v] = as_zeros ? Sum{} : sums[line * kPanelVecs + v];
}

template <class Sum, int Lines, int Vecs> INLINE void store_tile(const Sum (&tile)[Lines][Vecs], Sum* sums) {
  UNROLL for (int line = 0; line < Lines; ++line)
    UNROLL for (int v = 0; v < Vecs; ++v) sums[line * kPanelVecs + v] = tile[line][v];
}

// Adds the unpacked chunk to `Lines` lines of sums, from their vector `first_vec` on.
template <class Math, int Lines, int Vecs> NOINLINE
void multiply_tile(const Pass& pass, int first_vec, const uint32_t* words, int64_t stride, typename Math::Sum* sums) {
  typename Math::Sum tile[Lines][Vecs];
  load_tile(tile, sums + first_vec, pass.is_first);
  const Words* unpacked = pass.unpacked + first_vec;
  int64_t row = 0;
  do {
    prefetch_to_l2(pass.prefetch_from + row * pass.prefetch_step);
    add_row<Math>(tile, words + row, stride, [&](int v) INLINED { return unpacked[row * kPanelVecs + v]; });
  } while (++row < pass.rows);
  store_tile(tile, sums + first_vec);
}

// One call.
template <class Panel, class Math> class Matmul {
 public:
  Matmul(Stack<Panel> stack, const float* x, int64_t tokens, float* out)
      : stack_(stack), inputs_(x, tokens, stack.depth), out_(out) {}

  void run(const Batch& batch) const {
    if (batch.is_all_streamed())
      return batch.for_each_streamed_task(stack_.panels_per_matrix(), [&](const Block& block, Streams streams) {
        with_constant<kMaxStreamed>(block.tokens, [&](auto lines) { stream<lines.value>(block, streams); });
      });
    batch.for_each_task(stack_.panels_per_matrix(), [&](const Block& block, int64_t index) {
      constexpr int kMost = std::max(kMaxStreamed, kMaxStreamedInParts);
      if (block.tokens > kMost) return multiply_unpacked(block, index);
      with_constant<kMost>(block.tokens, [&](auto lines) {
        if constexpr (lines.value > kMaxStreamed) stream_in_parts<lines.value>(block, index);
        else stream<lines.value>(block, {index, 0, 1});
      });
    });
  }

 private:
  using Sum = typename Math::Sum;
  static constexpr int kRowsPerSlice = Panel::kDepths / Math::kDepths;

  // A few tokens wait for memory, so each slice is used as it arrives.
  template <int Lines> NOINLINE void stream(const Block& block, Streams streams) const {
    auto panels = streams.open_all([&](int64_t index) INLINED { return stack_.open(block.matrix, index); });
    Sum sums[kStreams][Lines * kPanelVecs] = {};
    int64_t stride = inputs_.stride;
    for (int64_t first = 0; first < stack_.slices(); first += kStretchSlices)
      for (int i = 0; i < streams.count; ++i) {
        Panel panel = panels[i];  // in registers
        const uint32_t* words = inputs_.line(block.start) + first * kRowsPerSlice;
        Sum tile[Lines][kPanelVecs];
        load_tile(tile, sums[i], /*as_zeros=*/false);
        for (int64_t left = std::min(kStretchSlices, stack_.slices() - first); left; --left)
          read_slice<Math>(panel, [&](auto row) INLINED { add_row<Math>(tile, words++, stride, row); });
        store_tile(tile, sums[i]);
        panels[i] = panel;
      }
    for (int i = 0; i < streams.count; ++i) write(panels[i], streams.panel(i), block.start, Lines, sums[i]);
  }

  // A draft's tokens wait for memory too. Each part of a short stretch is unpacked as it is used, and never stored.
  template <int Lines> NOINLINE void stream_in_parts(const Block& block, int64_t index) const {
    Panel panel = stack_.open(block.matrix, index);
    Sum sums[Lines * kPanelVecs] = {};
    for (int64_t first = 0; first < stack_.slices(); first += kSlicesInL1) {
      int64_t slices = std::min(kSlicesInL1, stack_.slices() - first);
      const uint32_t* words = inputs_.line(block.start) + first * kRowsPerSlice;
      static_assert(Lines <= kMaxStreamedInParts && kParts <= 2);
      stream_part<Lines, 0>(panel, slices, words, sums);
      panel = stream_part<Lines, 1>(panel, slices, words, sums);
    }
    write(panel, index, block.start, Lines, sums);
  }

  // Returns the panel after the stretch. Between them, the parts prefetch at an even pace.
  template <int Lines, int Part>
  INLINE Panel stream_part(Panel panel, int64_t slices, const uint32_t* words, Sum* sums) const {
    int64_t stride = inputs_.stride;
    Sum tile[Lines][kTileVecs];
    load_tile(tile, sums + Part * kTileVecs, /*as_zeros=*/false);
    panel.ahead_bytes = kAheadBytes + (kSlicesInL1 + Part * slices / kParts) * Panel::kSliceBytes;
    for (; slices; --slices, panel.ahead_bytes -= Panel::kSliceBytes / kParts)
      read_slice<Math>(panel, [&](auto row) INLINED {
        add_row<Math>(tile, words++, stride, [&](int v) INLINED { return row(Part * kTileVecs + v); });
      });
    store_tile(tile, sums + Part * kTileVecs);
    return panel;
  }

  // More tokens wait for arithmetic. The first few are streamed, and leave each chunk of the panel unpacked for the
  // tiles of the others.
  NOINLINE void multiply_unpacked(const Block& block, int64_t index) const {
    thread_local Scratch scratch;
    Words* unpacked = scratch.take<Words>((kChunkRows + kMaxBlock) * kPanelVecs);
    Sum* sums = reinterpret_cast<Sum*>(unpacked + kChunkRows * kPanelVecs);
    Panel panel = stack_.open(block.matrix, index);
    int64_t stride = inputs_.stride;
    int64_t tiled = block.tokens - kMaxStreamed;
    // Where whole tiles would leave only a few tokens, those get one tile that is as wide as the panel.
    int64_t left_over = kParts > 1 && tiled % kTileLines <= kMaxStreamed ? tiled % kTileLines : 0;
    tiled -= left_over;
    int64_t tiles = ceil_div(tiled, kTileLines);
    // Between them, the passes over one chunk prefetch the next.
    int64_t passes = 1 + tiles * (kPanelVecs / kTileVecs);
    int64_t step = std::min<int64_t>(ceil_div(Panel::kSliceBytes, kRowsPerSlice * passes), kCacheLineBytes);
    int64_t chunk_slices = ceil_div(stack_.slices(), ceil_div(stack_.slices() * kRowsPerSlice, kChunkRows));

    for (int64_t first = 0; first < stack_.slices(); first += chunk_slices) {
      int64_t slices = std::min(chunk_slices, stack_.slices() - first);
      bool is_last = first + slices == stack_.slices();
      const uint32_t* words = inputs_.line(block.start) + first * kRowsPerSlice;
      Pass pass{unpacked, slices * kRowsPerSlice, first == 0, panel.position + slices * Panel::kSliceBytes, step};
      stream_and_keep(panel, pass, words, sums);
      if (is_last) write(panel, index, block.start, kMaxStreamed, sums);

      for (int64_t tile = 0; tile < tiles; ++tile) {
        int64_t start = kMaxStreamed + tiled * tile / tiles;
        int64_t lines = kMaxStreamed + tiled * (tile + 1) / tiles - start;
        if (is_last) prefetch_outputs(out_ + (block.start + start) * stack_.width, stack_.width, lines, index);
        for (int v = 0; v < kPanelVecs; v += kTileVecs) {
          pass.prefetch_from += pass.rows * step;
          with_constant<kTileLines>(lines, [&](auto lines) {
            multiply_tile<Math, lines.value, kTileVecs>(pass, v, words + start * stride, stride,
                                                        sums + start * kPanelVecs);
          });
        }
        if (is_last) write(panel, index, block.start + start, lines, sums + start * kPanelVecs);
      }
      if (!left_over) continue;
      int64_t start = block.tokens - left_over;
      with_constant<kMaxStreamed>(left_over, [&](auto lines) {
        multiply_tile<Math, lines.value, kPanelVecs>(pass, 0, words + start * stride, stride,
                                                     sums + start * kPanelVecs);
      });
      if (is_last) write(panel, index, block.start + start, left_over, sums + start * kPanelVecs);
    }
  }

  NOINLINE void stream_and_keep(Panel& from, Pass pass, const uint32_t* words, Sum* sums) const {
    Panel panel = from;  // in registers
    panel.ahead_bytes = kKeepAheadBytes;
    int64_t stride = inputs_.stride;
    Sum tile[kMaxStreamed][kPanelVecs];
    load_tile(tile, sums, pass.is_first);
    for (int64_t row = 0; row < pass.rows;)
      read_slice<Math>(panel, [&](auto vector_of) INLINED {
        prefetch_to_l2(pass.prefetch_from + row * pass.prefetch_step);
        add_row<Math>(tile, words + row, stride,
                      [&](int v) INLINED { return pass.unpacked[row * kPanelVecs + v] = vector_of(v); });
        ++row;
      });
    store_tile(tile, sums);
    from = panel;
  }

  INLINE void write(const Panel& panel, int64_t index, int64_t first_token, int64_t tokens, const Sum* sums) const {
    for (int64_t token = first_token; token < first_token + tokens; ++token, sums += kPanelVecs) {
      Products products = inputs_.finish(panel, token, sums);
      store_line(out_ + token * stack_.width, stack_.width, index,
                 [&](int v) INLINED { return panel.scaled(products[v], v); });
    }
  }

  Stack<Panel> stack_;
  Inputs<Math> inputs_;
  float* out_;
};

}  // namespace
