// The matmul of matmul.h in AMX's registers, on the same panels. A step is 16 rows, which fill a register.

#pragma once

#include "amx.h"
#include "matmul.h"

namespace {

// The lines of each token, and its scale, in memory that the thread's next call takes over.
template <class Math> struct AmxInputs {
  AmxInputs(const float* x, int64_t tokens, int64_t depth) {
    thread_local Scratch for_words, for_scales;
    stride = (ceil_div(depth, Math::kDepths * kAmxSize) | 1) * kAmxSize;
    // The last register may reach past the last line. Nothing reads the sums of what it finds there.
    words = for_words.take<uint32_t>((tokens * Math::kLinesPerToken + 2 * kAmxSize) * stride);
    scales = for_scales.take<float>(tokens);
    for_each_line(tokens, depth, [&](int64_t i) {
      if constexpr (Math::kLinesPerToken == 1) {
        scales[i] = Math::prepare(x + i * depth, depth, line(i));
      } else {
        scales[i] = Math::prepare(x + i * depth, depth, line(i), line(i) + stride);
      }
    });
  }

  INLINE uint32_t* line(int64_t token) const { return words + token * Math::kLinesPerToken * stride; }

  uint32_t* words;
  int64_t stride;
  float* scales;
};

// The right factors of one step, one for each of the panel's vectors.
struct Step { Words rows[kPanelVecs][kAmxSize]; };

// Unpacks the panel's next rows into rows `first` to `end` of a step. Zeros follow the last of the `slices_left`.
template <class Math, class Panel>
INLINE void unpack_rows(Panel& panel, int64_t& slices_left, Step& step, int first = 0, int end = kAmxSize) {
  int row = first;
  for (; row < end && slices_left > 0; ++row, slices_left -= Math::kDepths / 2) {
    auto slice = panel.next();
    if constexpr (Math::kDepths == 2) {
      UNROLL for (int v = 0; v < kPanelVecs; ++v) step.rows[v][row] = slice.pairs(v);
    } else {
      auto second = slices_left > 1 ? panel.next() : slice;  // past the end, the inputs are zeros
      UNROLL for (int v = 0; v < kPanelVecs; ++v) step.rows[v][row] = slice.bytes(v) | second.bytes(v) << 16;
    }
  }
  for (; row < end; ++row)
    UNROLL for (int v = 0; v < kPanelVecs; ++v) step.rows[v][row] = Words{};
}

template <class Panel, class Math> class AmxMatmul {
 public:
  AmxMatmul(Stack<Panel> stack, const float* x, int64_t tokens, float* out)
      : stack_(stack), inputs_(x, tokens, stack.depth), out_(out), steps_(ceil_div(stack.slices(), kStepSlices)) {}

  void run(const Batch& batch) const {
    batch.for_each_task(stack_.panels_per_matrix(), [&](const Block& block, int64_t index) {
      if (block.tokens * Math::kLinesPerToken <= kAmxSize) return stream(block, index);
      multiply_unpacked(block, index);
    });
  }

 private:
  static constexpr int kStepSlices = kAmxSize * Math::kDepths / 2;
  static constexpr int kChunkSteps = kChunkRows / kAmxSize;
  static constexpr int kTileTokens = 2 * kAmxSize / Math::kLinesPerToken;
  static constexpr int64_t kMaxPrefetchLines = 8;

  struct Chunk {
    const Step* steps;
    int64_t count;
    bool is_first;  // of the panel's chunks, so that the sums start at zero
    const uint8_t* prefetch_from;
    int64_t prefetch_lines;  // for each step
  };

  // A few tokens wait for memory, so each step is used as it arrives.
  NOINLINE void stream(const Block& block, int64_t index) const {
    AmxShapes shapes(block.tokens * Math::kLinesPerToken, kAmxSize, /*lefts=*/1);
    Panel panel = stack_.open(block.matrix, index);
    const uint32_t* words = inputs_.line(block.start);
    for_each_sum([](auto v) INLINED { amx_zero<v>(); });

    // The next step is unpacked between this one's products, so that the reads from memory never pause.
    constexpr int kRowsPerProduct = kAmxSize / kAmxSums;
    Step steps[2];
    int64_t slices_left = stack_.slices();
    unpack_rows<Math>(panel, slices_left, steps[0]);
    for (int64_t i = 0; i < steps_; ++i) {
      amx_load<kAmxLeft>(words + i * kAmxSize, inputs_.stride);
      for_each_sum([&](auto v) INLINED {
        if (i + 1 < steps_)
          unpack_rows<Math>(panel, slices_left, steps[(i + 1) % 2], v * kRowsPerProduct, (v + 1) * kRowsPerProduct);
        add_right<Math, v>(steps[i % 2].rows[v], 1);
      });
    }

    Words sums[kAmxSize * kPanelVecs];
    for_each_sum([&](auto v) INLINED { amx_store<v>(sums + v, kPanelVecs); });
    write(panel, index, block.start, block.tokens, sums);
  }

  // More tokens wait for arithmetic, so each chunk of the panel is unpacked once for all their tiles.
  NOINLINE void multiply_unpacked(const Block& block, int64_t index) const {
    thread_local Scratch for_steps, for_sums;
    constexpr int kTileSums = 2 * kAmxSize * kPanelVecs;
    int64_t tiles = ceil_div(block.tokens, kTileTokens);
    int64_t chunk_steps = ceil_div(steps_, ceil_div(steps_, kChunkSteps));
    Step* steps = for_steps.take<Step>(chunk_steps);
    Words* all_sums = for_sums.take<Words>(tiles * kTileSums);
    AmxShapes shapes(kAmxSize, kAmxSize, /*lefts=*/2);
    Panel panel = stack_.open(block.matrix, index);

    for (int64_t first = 0; first < steps_; first += chunk_steps) {
      int64_t count = std::min(chunk_steps, steps_ - first);
      bool is_last = first + count == steps_;
      unpack(panel, first, count, steps);
      // Between them, the passes over one chunk prefetch the next.
      int64_t lines_per_step = ceil_div(kStepSlices * Panel::kSliceBytes, 2 * tiles * kCacheLineBytes);
      Chunk chunk{steps, count, first == 0, panel.position, std::min(lines_per_step, kMaxPrefetchLines)};
      for (int64_t tile = 0; tile < tiles; ++tile) {
        int64_t start = block.start + tile * kTileTokens;
        int64_t tokens = std::min<int64_t>(kTileTokens, block.tokens - tile * kTileTokens);
        Words* sums = all_sums + (count == steps_ ? 0 : tile * kTileSums);  // only a later chunk needs them kept
        if (is_last) prefetch_outputs(out_ + start * stack_.width, stack_.width, tokens, index);
        for (int v = 0; v < kPanelVecs; v += 2) multiply_tile(chunk, v, inputs_.line(start) + first * kAmxSize, sums);
        if (is_last) write(panel, index, start, tokens, sums);
      }
    }
  }

  NOINLINE void unpack(Panel& from, int64_t first, int64_t count, Step* steps) const {
    Panel panel = from;  // in registers
    int64_t slices_left = stack_.slices() - first * kStepSlices;
    for (int64_t i = 0; i < count; ++i) unpack_rows<Math>(panel, slices_left, steps[i]);
    from = panel;
  }

  // Adds the chunk to two registers of lines by two of outputs, from the panel's vector `v` on.
  INLINE void multiply_tile(Chunk& chunk, int v, const uint32_t* words, Words* sums) const {
    auto place_of = [&](int sum) { return sums + sum / 2 * kAmxSize * kPanelVecs + v + sum % 2; };
    for_each_sum([&](auto sum) INLINED {
      if (chunk.is_first) return amx_zero<sum>();
      amx_load<sum>(place_of(sum), kPanelVecs);
    });
    int64_t stride = inputs_.stride;
    for (const Step* step = chunk.steps; step < chunk.steps + chunk.count; ++step, words += kAmxSize) {
      amx_load<4>(words, stride);
      amx_load_past_l1<6>(step->rows[v], 1);
      Math::template add_product<0, 4, 6>();
      amx_load_past_l1<7>(step->rows[v + 1], 1);
      Math::template add_product<1, 4, 7>();
      amx_load<5>(words + kAmxSize * stride, stride);
      Math::template add_product<2, 5, 6>();
      Math::template add_product<3, 5, 7>();
      for (int64_t line = 0; line < chunk.prefetch_lines; ++line, chunk.prefetch_from += kCacheLineBytes)
        prefetch_to_l2(chunk.prefetch_from);
    }
    for_each_sum([&](auto sum) INLINED { amx_store<sum>(place_of(sum), kPanelVecs); });
  }

  INLINE void write(const Panel& panel, int64_t index, int64_t first_token, int64_t tokens, const Words* sums) const {
    for (int64_t token = first_token; token < first_token + tokens; ++token) {
      float scale = inputs_.scales[token];
      store_line(out_ + token * stack_.width, stack_.width, index,
                 [&](int v) INLINED { return panel.scaled(Math::join(sums + v, kPanelVecs) * scale, v); });
      sums += Math::kLinesPerToken * kPanelVecs;
    }
  }

  Stack<Panel> stack_;
  AmxInputs<Math> inputs_;
  float* out_;
  int64_t steps_;
};

}  // namespace
