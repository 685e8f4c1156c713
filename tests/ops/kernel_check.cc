// Runs the kernels without XLA, so that an emulator can, and prints each one's largest error against plain loops.

#include <cstdio>
#include <random>

#include "../../intarsia/ops/cpu/kernels.cc"

std::mt19937 generator(0);

void narrow(float x, int8_t* p) { *p = 64 * x; }

// Sixty-fourths below 2 are exact in every type, so the references need no conversions.
std::vector<float> random_values(int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(generator() % 255) - 127) / 64.f;
  return values;
}

double worse(double error, double difference) { return std::abs(difference) <= error || error != error ? error : std::abs(difference); }

template <class T> double matmul_error(int rows) {
  int depth = 38, width = 9 * kPanel + 3, group = std::is_same_v<T, BFloat> ? 2 : 1;
  std::vector<float> x = random_values(rows * depth), w = random_values(width * depth), out(rows * width);
  std::vector<T> packed(10 * kPanel * depth);
  for (int n = 0; n < width; ++n)
    for (int k = 0; k < depth; ++k)
      narrow(w[n * depth + k], &packed[(n / kPanel * depth + k - k % group) * kPanel + n % kPanel * group + k % group]);
  int32_t group_size = rows;
  multiply(nullptr, x.data(), packed.data(), out.data(), cut_into_blocks(0, &group_size, 1), depth, width);
  double error = 0;
  for (int i = 0; i < rows * width; ++i) {
    double sum = 0;
    for (int k = 0; k < depth; ++k) sum += x[i / width * depth + k] * w[i % width * depth + k];
    error = worse(error, out[i] / (sizeof(T) == 1 ? 64 : 1) - sum);
  }
  return error;
}

// One sequence: a prefill, then a decode, over pages in reverse order that start out as NaN.
template <class T> double attention_error(int page_size, int window, float soft_cap) {
  int tokens = 551, heads = 3, dim = 22, pages = ceil_div(tokens, page_size);
  int slots = ceil_div(page_size, kLanes) * kLanes, padded_dim = ceil_div(dim, kLanes) * kLanes;
  std::vector<float> q = random_values(tokens * heads * dim), out(q.size());
  std::vector<float> k = random_values(tokens * dim), v = random_values(tokens * dim);
  std::vector<T> cache(pages * 2 * slots * padded_dim);
  for (T& entry : cache) narrow(NAN, &entry);
  std::vector<int32_t> table, positions;
  for (int i = 0; i < tokens; ++i) table.push_back(pages - 1 - i), positions.push_back(i);
  for (auto [first, end] : {std::pair{0, tokens - 1}, {tokens - 1, tokens}}) {
    int32_t starts[] = {first, end}, length = end;
    Attention<T>{q.data(), k.data(), v.data(), table.data(), &length, starts, positions.data(), cache.data(), out.data(),
                 1, pages, heads, 1, dim, padded_dim, page_size, slots, window, .2f, soft_cap}.run(nullptr);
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
  return error;
}

// One head of one sequence, from zeros, with a snapshot on the way. Its columns are a whole strip and a narrow one.
double recurrence_error(bool has_delta_rule) {
  int tokens = 9, key_dim = 5, value_dim = kPanel + kLanes;
  std::vector<float> q = random_values(tokens * key_dim), k = random_values(tokens * key_dim);
  std::vector<float> v = random_values(tokens * value_dim), out(v.size());
  std::vector<float> log_decay(tokens, -.5f), beta(tokens, .125f), pool(2 * key_dim * value_dim, NAN);
  std::vector<int32_t> writes(tokens, -1);
  writes[3] = 1;
  writes[tokens - 1] = 0;
  int32_t starts[] = {0, tokens}, read = -1;
  Recurrence{q.data(), k.data(), v.data(), log_decay.data(), has_delta_rule ? beta.data() : nullptr, starts, &read,
             writes.data(), pool.data(), out.data(), 1, 1, 1, key_dim, value_dim}.run(nullptr);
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

int main() {
  for (bool has_delta_rule : {false, true}) std::printf("%g ", recurrence_error(has_delta_rule));
  for (int rows : {1, 101}) std::printf("%g ", matmul_error<int8_t>(rows));
  for (int type = 0; type < 3; ++type)
    with_type(type, [](auto element) {
      using T = decltype(element);
      for (int rows : {1, 2, 3, 4, 5, 6, 101}) std::printf("%g ", matmul_error<T>(rows));
      std::printf("%g %g ", attention_error<T>(16, 1000, 0), attention_error<T>(5, 9, 2));
    });
}
