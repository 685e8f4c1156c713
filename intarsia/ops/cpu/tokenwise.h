// The operations of ops/tokenwise/xla.py, each on one line of `size` floats.

#pragma once

#include <cmath>

#include "vectors.h"

namespace {

// The sum of `term` over a line. It must give 0 for 0.
template <class Term> INLINE float sum_line(const float* x, int64_t size, Term term) {
  Vec sums = {};
  for (int64_t i = 0; i < size; i += kLanes) sums += term(load_up_to(x + i, size - i));
  return sum_of(sums);
}

// The first of equals. NaN is never the largest.
int32_t argmax_line(const float* x, int64_t size) {
  constexpr int64_t kStretch = 16 * kLanes;
  float best = -INFINITY;
  int64_t best_stretch = 0;
  for (int64_t start = 0; start < size; start += kStretch) {
    int64_t end = std::min(start + kStretch, size);
    Vec peaks = splat(best);
    int64_t i = start;
    for (; i + kLanes <= end; i += kLanes) peaks = load<Vec>(x + i) > peaks ? load<Vec>(x + i) : peaks;
    float peak = largest_of(peaks);
    for (; i < end; ++i) peak = std::max(peak, x[i]);
    if (peak > best) {
      best = peak;
      best_stretch = start;
    }
  }
  return std::find(x + best_stretch, x + size - 1, best) - x;
}

// `scale` may be null.
void rms_norm_line(const float* x, int64_t size, float eps, const float* scale, float* out) {
  float inverse = 1 / std::sqrt(sum_line(x, size, [](Vec v) { return v * v; }) / size + eps);
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec normalized = load_up_to(x + i, size - i) * inverse;
    store_up_to(out + i, size - i, scale ? normalized * load_up_to(scale + i, size - i) : normalized);
  }
}

void rotate_line(const float* x, int64_t size, const float* cosines, const float* sines, int64_t pairs, float* out) {
  for (int64_t i = 0; i < pairs; i += kLanes) {
    Vec first = load_up_to(x + i, pairs - i);
    Vec second = load_up_to(x + pairs + i, pairs - i);
    Vec cosine = load_up_to(cosines + i, pairs - i);
    Vec sine = load_up_to(sines + i, pairs - i);
    store_up_to(out + i, pairs - i, first * cosine - second * sine);
    store_up_to(out + pairs + i, pairs - i, second * cosine + first * sine);
  }
  std::copy(x + 2 * pairs, x + size, out + 2 * pairs);
}

// The normal distribution's, within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
INLINE Vec cumulative_normal(Vec x) {
  constexpr float kSeries[] = {.319381530f, -.356563782f, 1.781477937f, -1.821255978f, 1.330274429f};
  constexpr float kPeakDensity = .398942280f;
  Vec t = 1.f / (1.f + .2316419f * larger(x, -x));
  Vec series = {};
  UNROLL for (int term = 4; term >= 0; --term) series = (series + kSeries[term]) * t;
  Vec tail = kPeakDensity * power_of_two(-.5f * kLog2E * x * x) * series;
  return x < 0.f ? tail : 1.f - tail;
}

// In the order of ops/tokenwise/cpu.py.
enum class Activation : int32_t { kSilu, kTanhGelu, kGelu };

// What the activation multiplies its input by.
INLINE Vec share_let_through(Activation activation, Vec x) {
  if (activation == Activation::kGelu) return cumulative_normal(x);
  return logistic(activation == Activation::kTanhGelu ? 1.59576912f * (x + .044715f * x * x * x) : x);
}

// Unless `ups` is null, they multiply the result.
void activate_line(const float* x, const float* ups, int64_t size, Activation activation, float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec v = load_up_to(x + i, size - i);
    Vec activated = v * share_let_through(activation, v);
    store_up_to(out + i, size - i, ups ? activated * load_up_to(ups + i, size - i) : activated);
  }
}

// Adds (x @ a.T) @ b to y, for `Ranks` lines of each factor.
template <int Ranks>
void add_lora_line(const float* x, int64_t inputs, const float* a, const float* b, int64_t outputs, float* y) {
  Vec inner[Ranks] = {};
  for (int64_t i = 0; i < inputs; i += kLanes) {
    Vec part = load_up_to(x + i, inputs - i);
    UNROLL for (int r = 0; r < Ranks; ++r)
      inner[r] = multiply_add(part, load_up_to(a + r * inputs + i, inputs - i), inner[r]);
  }
  UNROLL for (int r = 0; r < Ranks; ++r) inner[r] = splat(sum_of(inner[r]));
  for (int64_t i = 0; i < outputs; i += kLanes) {
    Vec sum = load_up_to(y + i, outputs - i);
    UNROLL for (int r = 0; r < Ranks; ++r)
      sum = multiply_add(inner[r], load_up_to(b + r * outputs + i, outputs - i), sum);
    store_up_to(y + i, outputs - i, sum);
  }
}

// Adds up the lines of `y` at the places, each times its weight. A negative place stands for no line.
inline void combine_lines(const float* y, int64_t size, const int32_t* places, const float* weights, int64_t count,
                          float* result) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec sum = {};
    for (int64_t k = 0; k < count; ++k)
      if (places[k] >= 0) sum = multiply_add(load_up_to(y + places[k] * size + i, size - i), Vec{} + weights[k], sum);
    store_up_to(result + i, size - i, sum);
  }
}

// Multiplies by 1 plus the gains.
inline void gain_line(const float* gains, int64_t size, float* y) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec before = load_up_to(y + i, size - i);
    store_up_to(y + i, size - i, multiply_add(before, load_up_to(gains + i, size - i), before));
  }
}

}  // namespace
