// Runs the kernels on five threads and without XLA, so that an emulator can, and prints each one's largest error against plain loops.

#include <array>
#include <csignal>
#include <cstdio>
#include <random>

#include "convolution.h"
#include "dispatch.h"
#include "recurrent.h"
#include "tokenwise.h"

std::mt19937 generator(0);

template <class T> T narrowed(float x) {
  T lanes[kLanes];
  narrow(splat(x), lanes);
  return lanes[0];
}

template <> int8_t narrowed(float x) { return 64 * x; }

// Sixty-fourths below 2 are exact in every type, so the references need no conversions.
std::vector<float> random_values(int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(generator() % 255) - 127) / 64.f;
  return values;
}

double worse(double error, double difference) { return std::abs(difference) <= error || error != error ? error : std::abs(difference); }

// Gives the inputs the mean magnitude at which their scale is 1/64. One or two of them do not fit a byte.
void make_exact_in_bytes(float* x, int depth) {
  float left = ByteMath::kMeanMagnitude * depth / 64;
  for (int k = 0; k < depth; ++k) x[k] = std::trunc(x[k] * 16) / 64, left -= std::abs(x[k]);
  for (float share : {left - 2, 2.f}) {
    float& outlier = x[generator() % depth];
    outlier += std::copysign(share, outlier);
  }
}

// `spread` is how many powers of two the weights of some outputs are scaled down by, so that 12 bits do not hold them.
template <TypeCode type> double matmul_error(int tokens, int spread = 1) {
  using T = ElementOf<type>;
  using Panel = PanelOf<type>;
  int depth = 39, width = 9 * kPanel + 3;
  std::vector<float> x = random_values(tokens * depth), w = random_values(width * depth), out(tokens * width);
  for (int i = 0; i < width * depth; ++i)
    if (i < kPanel * depth || i % 997 == 0) w[i] = std::ldexp(w[i], -(i % spread));
  std::vector<T> matrix(w.size());
  std::transform(w.begin(), w.end(), matrix.begin(), narrowed<T>);
  int slices = ceil_div(depth, Panel::kDepths);
  std::vector<uint8_t> panels(10 * Panel::bytes(slices)), sides(10 * Panel::side_bytes(slices));
  if (type == kInt8) std::fill_n(reinterpret_cast<float*>(sides.data()), 10 * kPanel, 1 / 64.f);
  pack<Panel>(matrix.data(), width, depth, panels.data(), sides.data());
  Stack<Panel> weights{panels.data(), sides.data(), depth, width};
  for (int token = 0; token < tokens && type == kInt8; ++token) {
    if (std::is_same_v<Panel, BytePanel>) make_exact_in_bytes(&x[token * depth], depth);
    else x[token * depth] = IntegerMath::kLargest / 16384.f;  // With this as the largest, 16-bit integers are exact.
  }
  multiply(weights, /*may_round=*/true, x.data(), {0, &tokens, 1}, out.data());

  double error = 0;
  for (int i = 0; i < tokens * width; ++i) {
    double sum = 0;
    for (int k = 0; k < depth; ++k) sum += double(x[i / width * depth + k]) * w[i % width * depth + k];
    error = worse(error, out[i] - sum);
  }
  std::vector<float> row(depth);
  for (int32_t id : {0, kPanel + 1, width - 1}) {
    take_rows(weights, &id, 1, row.data());
    for (int k = 0; k < depth; ++k) error = worse(error, row[k] != w[id * depth + k]);
  }
  return error;
}

double value_of(int32_t type, uint8_t code) {
  if (type == kInt4) return code;
  int mantissa_bits = type == kFp8 ? 3 : 1, bias = type == kFp8 ? 7 : 1, sign = type == kFp8 ? 128 : 8;
  int exponent = code % sign >> mantissa_bits, mantissa = code % (1 << mantissa_bits);
  if (exponent) mantissa += 1 << mantissa_bits;
  return (code & sign ? -1 : 1) * std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
}

// `scales` stand for 2^-9, 2^-8 and 2^-7.
template <TypeCode type, class Scale> double scaled_error(int32_t scale_type, std::array<Scale, 3> scales, int tokens) {
  int group_size = 10, groups = 3, depth = groups * group_size, width = 2 * kPanel + 3;
  std::vector<float> x = random_values(tokens * depth), out(tokens * width);
  for (int token = 0; token < tokens && type != kFp8; ++token) x[token * depth] = IntegerMath::kLargest / 16384.f;
  std::vector<uint8_t> codes(width * depth), zero_points(width * groups);
  std::vector<Scale> stored_scales(width * groups);
  for (uint8_t& code : codes) code = type == kFp8 ? generator() % 127 + generator() % 2 * 128 : generator() % 16;
  for (int i = 0; i < width * groups; ++i)
    stored_scales[i] = scales[i % 7 % 3], zero_points[i] = type == kInt4 ? i % 16 : 0;
  Grouping grouping{group_size, scale_type, type == kInt4, scale_type == kFp8};
  std::vector<float> output_scales(width, 1);
  if (grouping.has_output_scales) output_scales = random_values(width);
  std::vector<uint8_t> panels(3 * ScaledPanel<CodesOf<type>>::bytes(depth, grouping));
  pack_scaled<CodesOf<type>>({codes.data(), width, depth}, grouping, reinterpret_cast<uint8_t*>(stored_scales.data()),
              zero_points.data(), output_scales.data(), panels.data());
  multiply_scaled<CodesOf<type>>({panels.data(), depth, width, grouping}, /*may_round=*/true, x.data(), {0, &tokens, 1},
                  out.data());

  double error = 0;
  for (int i = 0; i < tokens * width; ++i) {
    double sum = 0;
    for (int k = 0; k < depth; ++k) {
      int factor = i % width * groups + k / group_size;
      double weight = value_of(type, codes[i % width * depth + k]) - zero_points[factor];
      sum += x[i / width * depth + k] * std::ldexp(weight, factor % 7 % 3 - 9) * output_scales[i % width];
    }
    error = worse(error, out[i] - sum);
  }
  return error;
}

// Every finite value comes back, and what lies between two goes to the nearer, or to the even one.
double fp8_error() {
  double error = narrowed<Fp8>(1e9f).bits != 126;
  for (int code = 0; code < 126; ++code) {
    float value = value_of(kFp8, code), next = value_of(kFp8, code + 1);
    std::vector<Fp8> lanes(kLanes, narrowed<Fp8>(-value));
    error = worse(error, widen(lanes.data())[kLanes - 1] + value);
    error = worse(error, narrowed<Fp8>((value + next) / 2).bits - (code + code % 2));
    error = worse(error, narrowed<Fp8>(.49f * value + .51f * next).bits - (code + 1));
  }
  return error;
}

// One sequence: a prefill, then a decode, over pages in reverse order that start out as NaN.
template <TypeCode type> double attention_error(int page_size, int window, float soft_cap) {
  using T = ElementOf<type>;
  int tokens = 551, heads = 3, dim = 22, pages = ceil_div(tokens, page_size);
  int slots = ceil_div(page_size, kLanes) * kLanes, padded_dim = ceil_div(dim, kLanes) * kLanes;
  std::vector<float> q = random_values(tokens * heads * dim), out(q.size());
  std::vector<float> k = random_values(tokens * dim), v = random_values(tokens * dim);
  std::vector<T> cache(pages * 2 * slots * padded_dim);
  for (T& entry : cache) entry = narrowed<T>(NAN);
  std::vector<int32_t> table, positions;
  for (int i = 0; i < tokens; ++i) table.push_back(pages - 1 - i), positions.push_back(i);
  for (auto [first, end] : {std::pair{0, tokens - 1}, {tokens - 1, tokens}}) {
    int32_t starts[] = {first, end}, length = end;
    attend<type>({q.data(), k.data(), v.data(), table.data(), &length, starts, positions.data(), cache.data(),
                  out.data(), 1, pages, heads, 1, dim, padded_dim, page_size, slots, window, .2f, soft_cap});
  }
  double error = 0;
  for (int row = 0; row < tokens * heads; ++row) {
    std::vector<double> sums(dim);
    double total = 0;
    for (int key = std::max(0, row / heads - window + 1); key <= row / heads; ++key) {
      double score = 0;
      for (int d = 0; d < dim; ++d) score += .2 * q[row * dim + d] * k[key * dim + d];
      double weight = std::exp(soft_cap ? soft_cap * std::tanh(score / soft_cap) : score);
      total += weight;
      for (int d = 0; d < dim; ++d) sums[d] += weight * v[key * dim + d];
    }
    for (int d = 0; d < dim; ++d) error = worse(error, out[row * dim + d] - sums[d] / total);
  }
  // Dot products round each softmax weight by up to 2^-8, and the values reach 2.
  return type == kBFloat16 && kHasBFloatDots && error < 2. / 256 ? 0 : error;
}

// One head of one sequence, from zeros, with a snapshot on the way. Its columns are a wide strip, a vector and a rest.
double recurrence_error(bool has_delta_rule) {
  int tokens = 9, key_dim = 5, value_dim = kPanel + kLanes + 3;
  std::vector<float> q = random_values(tokens * key_dim), k = random_values(tokens * key_dim);
  std::vector<float> v = random_values(tokens * value_dim), out(v.size());
  std::vector<float> log_decay(tokens, -.5f), beta(tokens, .125f), pool(2 * key_dim * value_dim, NAN);
  std::vector<int32_t> writes(tokens, -1);
  writes[3] = 1;
  writes[tokens - 1] = 0;
  int32_t starts[] = {0, tokens}, read = -1;
  Recurrence{q.data(), k.data(), v.data(), log_decay.data(), has_delta_rule ? beta.data() : nullptr, starts, &read,
             writes.data(), pool.data(), out.data(), 1, 1, 1, key_dim, value_dim}.run();
  double error = 0;
  for (int column = 0; column < value_dim; ++column) {
    std::vector<double> state(key_dim);
    for (int token = 0; token < tokens; ++token) {
      double recalled = 0, sum = 0;
      for (int d = 0; d < key_dim; ++d) recalled += k[token * key_dim + d] * (state[d] *= std::exp(-.5));
      double update = v[token * value_dim + column];
      if (has_delta_rule) update = .125 * (update - recalled);
      for (int d = 0; d < key_dim; ++d) {
        sum += q[token * key_dim + d] * (state[d] += k[token * key_dim + d] * update);
        if (writes[token] >= 0) error = worse(error, pool[(writes[token] * key_dim + d) * value_dim + column] - state[d]);
      }
      error = worse(error, out[token * value_dim + column] - sum);
    }
  }
  return error;
}

double tokenwise_error() {
  int size = 2 * kLanes + 6, pairs = kLanes + 1;
  std::vector<float> x = random_values(size), y = random_values(size), normed(size), gated(size), turned(size);
  std::vector<float> adapted = y;
  rms_norm_line(x.data(), size, .5f, y.data(), normed.data());
  activate_line(x.data(), y.data(), size, Activation::kSilu, gated.data());
  rotate_line(x.data(), size, y.data(), y.data() + pairs, pairs, turned.data());
  add_lora_line<1>(x.data(), size, y.data(), x.data(), size, adapted.data());
  double squares = 0, dot = 0, error = 0;
  for (int i = 0; i < size; ++i) squares += x[i] * x[i], dot += x[i] * y[i];
  for (int i = 0; i < size; ++i) {
    error = worse(error, normed[i] - x[i] * y[i] / std::sqrt(squares / size + .5));
    error = worse(error, gated[i] - x[i] * y[i] / (1 + std::exp(-x[i])));
    error = worse(error, adapted[i] - y[i] - dot * x[i]);
    double partner = i < pairs ? -x[i + pairs] : x[i - pairs];
    error = worse(error, turned[i] - (i < 2 * pairs ? x[i] * y[i % pairs] + partner * y[pairs + i % pairs] : x[i]));
  }
  return error;
}

template <TypeCode type> void print_errors() {
  for (int tokens : {1, 2, 3, 4, 5, 6, 101}) std::printf("%g ", matmul_error<type>(tokens));
  if constexpr (type != kInt8)
    std::printf("%g %g ", attention_error<type>(16, 1000, 0), attention_error<type>(5, 9, 2));
}

// With any argument, it sets a signal stack so small that Linux refuses AMX.
int main(int arguments, char**) {
  if (kIsBuiltForAmx && arguments > 1) {
    static char memory[4096];
    stack_t stack{memory, 0, sizeof memory};
    if (sigaltstack(&stack, nullptr) || may_use_amx()) return 1;
  }
  thread_pool = new ThreadPool(5);
  for (bool has_delta_rule : {false, true}) std::printf("%g ", recurrence_error(has_delta_rule));
  print_errors<kFloat32>();
  print_errors<kFloat16>();
  print_errors<kBFloat16>();
  print_errors<kInt8>();
  for (int tokens : {1, 2, 11}) {
    std::printf("%g ", scaled_error<kFp8, float>(kFloat32, {0x1p-9f, 0x1p-8f, 0x1p-7f}, tokens));
    std::printf("%g ", scaled_error<kInt4, uint16_t>(kFloat16, {6 << 10, 7 << 10, 8 << 10}, tokens));
    std::printf("%g ", scaled_error<kInt4, uint16_t>(kBFloat16, {118 << 7, 119 << 7, 120 << 7}, tokens));
    std::printf("%g ", scaled_error<kFp4, uint8_t>(kPowerOfTwo, {118, 119, 120}, tokens));
    std::printf("%g ", scaled_error<kFp4, uint8_t>(kFp8, {1, 2, 4}, tokens));
  }
  std::printf("%g ", fp8_error());
  std::printf("%g %g %g", matmul_error<kBFloat16>(1, 50), matmul_error<kBFloat16>(9, 50), tokenwise_error());
}
