// The matmul of matmul.h on a quantized checkpoint's weights. It sums each group's products with the bare codes, and
// then scales that sum, so no weight is ever widened or rounded.

#pragma once

#include "matmul.h"
#include "scaled_panels.h"

namespace {

// The matrices of all layers, and of all experts.
struct ScaledStack {
  const uint8_t* panels;
  int64_t depth, width;
  Grouping grouping;
};

template <class Codes, class Math> class ScaledMatmul {
 public:
  ScaledMatmul(ScaledStack stack, const float* x, int64_t tokens, float* out)
      : stack_(stack), inputs_(x, tokens, stack.depth), out_(out), groups_(stack.depth / stack.grouping.size),
        group_rows_(stack.grouping.size / Math::kDepths) {
    thread_local Scratch scratch;
    input_totals_ = scratch.take<float>(tokens * groups_);
    if constexpr (kHasZeroPoints) for_each_line(tokens, stack.depth, [&](int64_t token) { total_inputs(token); });
  }

  void run(const Batch& batch) const {
    auto stream_any = [&](const Block& block, Streams streams) {
      with_constant<kMaxStreamed>(block.tokens, [&](auto lines) { stream<lines.value>(block, streams); });
    };
    if (batch.is_all_streamed()) return batch.for_each_streamed_task(panels_per_matrix(), stream_any);
    batch.for_each_task(panels_per_matrix(), [&](const Block& block, int64_t index) {
      if (block.tokens > kFewTokens) return multiply_unpacked(block, index);
      for (int64_t done = 0; done < block.tokens; done += kMaxStreamed)
        stream_any({block.matrix, block.start + done, block.tokens - done}, {index, 0, 1});
    });
  }

 private:
  using Sum = typename Math::Sum;
  static constexpr bool kHasZeroPoints = Codes::kZeroPoint != 0;
  // Integer sums are exact, so a zero point may be subtracted from a group's sum or from each of its codes.
  static constexpr bool kIsExact = std::is_same_v<Math, IntegerMath>;
  static constexpr int kFewTokens = 4;  // for which reading a panel again is quicker than unpacking it
  // Intel's processors are slow with subnormal numbers, and every tile would meet them again. This makes FP8's normal.
  static constexpr float kLift = std::is_same_v<Codes, Fp8Codes> ? 8 : 1;
  static constexpr int kStreamAheadBytes = std::max(2048, kAheadBytes);

  // Some groups of a panel. A row is a word for each of its outputs.
  struct Chunk {
    Words* rows;
    Factors* factors;
    int64_t first_group, groups;
  };

  int64_t panels_per_matrix() const { return ceil_div(stack_.width, kPanel); }

  INLINE ScaledPanel<Codes> open(int64_t matrix, int64_t index) const {
    int64_t bytes = ScaledPanel<Codes>::bytes(stack_.depth, stack_.grouping);
    return {stack_.panels + (matrix * panels_per_matrix() + index) * bytes, stack_.grouping};
  }

  // A zero point is subtracted once from a group's sum, times the total of the group's inputs.
  void total_inputs(int64_t token) {
    const float* words = reinterpret_cast<const float*>(inputs_.line(token));
    for (int64_t group = 0; group < groups_; ++group, words += group_rows_) {
      Sum sum = {};
      for (int64_t row = 0; row < group_rows_; row += kLanes)
        sum = Math::add(sum, (Words)load_up_to(words + row, group_rows_ - row), Words{} + Math::kOnes);
      input_totals_[token * groups_ + group] = sum_of(Math::finish(sum));  // exact for integers, which stay below 2^24
    }
  }

  // Adds one group's sums to the totals, from their vector `first_vec` on. A line of totals is as wide as a panel.
  template <bool HasZeroPoints, int Lines, int Vecs>
  INLINE void add_group(const Sum (&tile)[Lines][Vecs], const Factors& factors, int first_vec, int64_t first_token,
                        int64_t group, Vec* totals) const {
    UNROLL for (int line = 0; line < Lines; ++line)
      UNROLL for (int v = 0; v < Vecs; ++v) {
        Vec sum = Math::finish(tile[line][v]);
        if constexpr (HasZeroPoints) {
          Vec input_total = splat(input_totals_[(first_token + line) * groups_ + group]);
          Vec zero_points = factors.zero_points[first_vec + v];
          if constexpr (kIsExact) {
            sum = Math::finish(tile[line][v] - (Words)to_nearest(zero_points) * (Words)to_nearest(input_total));
          } else {
            sum = multiply_add(-zero_points, input_total, sum);
          }
        }
        Vec& total = totals[line * kPanelVecs + first_vec + v];
        total = multiply_add(sum, factors.scales[first_vec + v], total);
      }
  }

  // A few tokens wait for memory, so each slice is used as it arrives.
  template <int Lines> NOINLINE void stream(const Block& block, Streams streams) const {
    auto panels = streams.open_all([&](int64_t index) INLINED { return open(block.matrix, index); });
    Vec totals[kStreams][Lines * kPanelVecs] = {};
    int64_t stretch = ceil_div(2 * kStretchSlices, stack_.grouping.size / 2);  // in groups
    for (int64_t first = 0; first < groups_; first += stretch)
      for (int i = 0; i < streams.count; ++i)
        stream_groups<Lines>(panels[i], block.start, first, std::min(first + stretch, groups_), totals[i]);
    for (int i = 0; i < streams.count; ++i) write(panels[i], streams.panel(i), block.start, Lines, totals[i]);
  }

  template <int Lines>
  INLINE void stream_groups(ScaledPanel<Codes>& from, int64_t token, int64_t first, int64_t end, Vec* totals) const {
    ScaledPanel<Codes> panel = from;  // in registers
    panel.ahead_bytes = kStreamAheadBytes;
    const uint32_t* words = inputs_.line(token) + first * group_rows_;
    int64_t stride = inputs_.stride;
    for (int64_t group = first; group < end; ++group) {
      Sum tile[Lines][kPanelVecs] = {};
      int64_t left = stack_.grouping.size / 2;
      do read_slice<Math>(panel, [&](auto row) INLINED { add_row<Math>(tile, words++, stride, row); });
      while (--left);
      add_group<kHasZeroPoints>(tile, panel.next_factors(), 0, token, group, totals);
    }
    from.position = panel.position;
  }

  // More tokens wait for arithmetic, so each chunk of the panel is unpacked once for all their tiles.
  NOINLINE void multiply_unpacked(const Block& block, int64_t index) const {
    thread_local Scratch for_rows, for_factors, for_totals;
    int64_t chunk_groups = ceil_div(groups_, ceil_div(groups_ * group_rows_, kChunkRows));
    Words* rows = for_rows.take<Words>(chunk_groups * group_rows_ * kPanelVecs);
    Factors* factors = for_factors.take<Factors>(chunk_groups);
    Vec* totals = for_totals.take<Vec>(block.tokens * kPanelVecs);
    std::fill_n(totals, block.tokens * kPanelVecs, Vec{});

    ScaledPanel<Codes> panel = open(block.matrix, index);
    int64_t tiles = ceil_div(block.tokens, kTileLines);
    for (int64_t first = 0; first < groups_; first += chunk_groups) {
      Chunk chunk{rows, factors, first, std::min(chunk_groups, groups_ - first)};
      unpack(panel, chunk);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        int64_t start = block.tokens * tile / tiles;
        int64_t end = block.tokens * (tile + 1) / tiles;
        for (int v = 0; v < kPanelVecs; v += kTileVecs)
          with_constant<kTileLines>(end - start, [&](auto lines) {
            multiply_tile<lines.value>(chunk, v, block.start + start, totals + start * kPanelVecs);
          });
      }
    }
    write(panel, index, block.start, block.tokens, totals);
  }

  NOINLINE void unpack(ScaledPanel<Codes>& from, Chunk chunk) const {
    ScaledPanel<Codes> panel = from;  // in registers
    panel.ahead_bytes = kKeepAheadBytes;
    for (int64_t group = 0; group < chunk.groups; ++group) {
      for (int64_t left = stack_.grouping.size / 2; left; --left)
        read_slice<Math>(panel, [&](auto vector_of) INLINED {
          Words row[kPanelVecs];
          UNROLL for (int v = 0; v < kPanelVecs; ++v) row[v] = lifted(vector_of(v));
          UNROLL for (int v = 0; v < kPanelVecs; ++v) *chunk.rows++ = row[v];
        });
      chunk.factors[group] = panel.next_factors();
      for (Vec& scales : chunk.factors[group].scales) scales /= kLift;
      if constexpr (kIsExact) subtract_zero_points(chunk.factors[group], chunk.rows - group_rows_ * kPanelVecs);
    }
    from = panel;
  }

  INLINE void subtract_zero_points(const Factors& factors, Words* rows) const {
    UNROLL for (int v = 0; v < kPanelVecs; ++v) {
      Words zero_points = (Words)to_nearest(factors.zero_points[v]);
      Pairs twice = (Pairs)(zero_points | zero_points << 16);
      for (int64_t row = 0; row < group_rows_; ++row)
        rows[row * kPanelVecs + v] = (Words)((Pairs)rows[row * kPanelVecs + v] - twice);
    }
  }

  static INLINE Words lifted(Words row) { return kLift == 1 ? row : (Words)((Vec)row * kLift); }

  template <int Lines>
  NOINLINE void multiply_tile(const Chunk& chunk, int first_vec, int64_t token, Vec* totals) const {
    const uint32_t* words = inputs_.line(token) + chunk.first_group * group_rows_;
    const Words* rows = chunk.rows + first_vec;
    int64_t stride = inputs_.stride;
    for (int64_t group = 0; group < chunk.groups; ++group) {
      Sum tile[Lines][kTileVecs] = {};
      int64_t left = group_rows_;
      do {
        add_row<Math>(tile, words++, stride, [&](int v) INLINED { return rows[v]; });
        rows += kPanelVecs;
      } while (--left);
      constexpr bool kAreLeftIn = kHasZeroPoints && !kIsExact;
      add_group<kAreLeftIn>(tile, chunk.factors[group], first_vec, token, chunk.first_group + group, totals);
    }
  }

  INLINE void write(const ScaledPanel<Codes>& panel, int64_t index, int64_t first_token, int64_t tokens,
                    const Vec* totals) const {
    for (int64_t token = first_token; token < first_token + tokens; ++token, totals += kPanelVecs) {
      float scale = inputs_.scales[token] * Codes::kUnit;
      auto result = [&](int v) INLINED { return totals[v] * panel.output_scales(v) * scale; };
      store_line(out_ + token * stack_.width, stack_.width, index, result);
    }
  }

  ScaledStack stack_;
  Inputs<Math> inputs_;
  float* out_;
  int64_t groups_, group_rows_;
  float* input_totals_;  // by token and group
};

}  // namespace
