// The causal convolution of ops/recurrent/convolution.py.

#pragma once

#include "threads.h"
#include "vectors.h"

namespace {

// One layer of one step. A task is one strip of one sequence's channels.
struct Convolution {
  static constexpr int64_t kStrip = 512;

  const float *x, *filters;
  const int32_t *query_starts, *reads, *writes;
  float* pool;
  float* out;
  int64_t seqs, width, channels;

  void run_strip(int64_t seq, int64_t first) const {
    int64_t start = query_starts[seq];
    if (start == query_starts[seq + 1]) return;
    int64_t size = std::min(kStrip, channels - first);
    int64_t kept = width - 1;
    auto in_pool = [&](int64_t entry, int64_t i) { return pool + (entry * kept + i) * channels + first; };

    // A copy, since a token may write the entry that the sequence began with.
    thread_local Scratch scratch;
    float* before = scratch.take<float>(kept * kStrip);
    for (int64_t i = 0; i < kept; ++i) {
      if (reads[seq] >= 0) {
        std::copy_n(in_pool(reads[seq], i), size, before + i * kStrip);
      } else {
        std::fill_n(before + i * kStrip, size, 0.f);
      }
    }
    auto input = [&](int64_t token) {
      return token >= start ? x + token * channels + first : before + (token - start + kept) * kStrip;
    };

    for (int64_t token = start; token < query_starts[seq + 1]; ++token) {
      for (int64_t at = 0; at < size; at += kLanes) {
        Vec sum = {};
        for (int64_t tap = 0; tap < width; ++tap) {
          Vec filter = load_up_to(filters + tap * channels + first + at, size - at);
          sum = multiply_add(load_up_to(input(token - kept + tap) + at, size - at), filter, sum);
        }
        store_up_to(out + token * channels + first + at, size - at, sum);
      }
      if (writes[token] < 0) continue;
      for (int64_t i = 0; i < kept; ++i) std::copy_n(input(token + 1 - kept + i), size, in_pool(writes[token], i));
    }
  }

  void run() const {
    int64_t strips = ceil_div(channels, kStrip);
    parallel_for(strips * seqs, [&](int64_t task) { run_strip(task % seqs, task / seqs * kStrip); });
  }
};

}  // namespace
