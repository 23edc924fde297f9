#include "kernel/oracle.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace headwise::kernel::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double from_float16(std::uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  double magnitude =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) {
    magnitude = fraction == 0 ? kInfinity : std::nan("");
  }
  return bits >> 15 == 0 ? magnitude : -magnitude;
}

/// One query's part of the answer.
struct Query {
  const Problem& p;
  std::int64_t b, h, i;
  Element type;

  double stored(double value) const { return rounded(type, value); }
  std::int64_t g() const { return h / p.group_size(); }

  bool sees(std::int64_t j) const {
    const std::int64_t ahead = j - (i + p.query_offset);
    return ahead <= p.reach_ahead && -ahead <= p.reach_back &&
           (!p.mask || value_at(p.mask, b, h, i, j) != 0) &&
           (p.key_mask == nullptr || p.key_mask[b * p.keys + j] != 0) &&
           (p.segments == nullptr ||
            p.query_segments[b * p.queries + i] == p.segments[b * p.keys + j]) &&
           (!p.key_ranges ||
            std::any_of(p.key_ranges.at(b, h, i, 0), p.key_ranges.at(b, h, i, p.key_ranges.count),
                        [&](Range range) { return range.has(j); }));
  }

  std::int64_t relative_entry(std::int64_t j) const {
    const auto [table, entries, origin] = p.relative_bias;
    return h * entries + std::max<std::int64_t>(0, std::min(origin + j - i, entries - 1));
  }

  double capped_score(std::int64_t j) const {
    double score = 0;
    for (std::int64_t c = 0; c < p.key_width; ++c) {
      score += value_at(p.q, b, h, i, c) * value_at(p.k, b, g(), j, c);
    }
    score = stored(stored(score) * p.scale);
    return p.softcap == 0 ? score : stored(p.softcap * std::tanh(score / p.softcap));
  }

  /// The keys' weights, then the sink's.
  std::vector<double> weights(double& lse) const {
    std::vector<double> scores(p.keys + 1, -kInfinity);
    for (std::int64_t j = 0; j < p.keys; ++j) {
      if (sees(j)) {
        const auto distance = static_cast<double>(std::abs(i + p.query_offset - j));
        scores[j] = stored(capped_score(j) + (p.bias ? value_at(p.bias, b, h, i, j) : 0) +
                           (p.relative_bias ? p.relative_bias.table[relative_entry(j)] : 0) -
                           (p.alibi != nullptr ? p.alibi[h] * distance : 0));
      }
    }
    scores.back() = p.sinks != nullptr ? p.sinks[h] : -kInfinity;
    const double max = *std::max_element(scores.begin(), scores.end());
    double sum = 0;
    for (double& score : scores) {
      sum += score = score == -kInfinity ? 0 : std::exp(score - max);
    }
    lse = comparable(max + std::log(sum));
    for (double& score : scores) {
      score = sum == 0 ? 0 : stored(score / sum);
    }
    return scores;
  }

  double dropout_factor(std::int64_t j) const {
    std::uint32_t x = p.dropout.row_code(p.row_index(b, h, i)) ^ p.dropout.key_code(j);
    x *= Dropout::kFirstFactor;
    x = (x ^ (x >> Dropout::kShift)) * Dropout::kSecondFactor;
    return static_cast<std::int32_t>(x) < p.dropout.threshold() ? 0 : 1 / (1 - p.dropout.rate);
  }

  void add_to(Expected& e, const Case& drawn) const {
    const Input& grad_out = drawn.grad_out;
    const std::int64_t row = p.row_index(b, h, i);
    const std::int64_t first_key = (b * p.kv_heads + g()) * p.keys;
    const std::vector<double> weight = weights(e.lse[row]);
    std::vector<double> grad_weight(p.keys);
    double delta = drawn.grad_lse != nullptr ? -drawn.grad_lse[row] : 0;
    for (std::int64_t j = 0; j < p.keys; ++j) {
      const double kept = dropout_factor(j);
      for (std::int64_t c = 0; weight[j] != 0 && c < p.value_width; ++c) {
        const double value = value_at(p.v, b, g(), j, c);
        const double grad = value_at(grad_out, b, h, i, c);
        e.out[row * p.value_width + c] += kept * weight[j] * value;
        e.grad_v[(first_key + j) * p.value_width + c] += kept * weight[j] * grad;
        grad_weight[j] += kept * value * grad;
      }
      grad_weight[j] = stored(grad_weight[j]);
      delta += weight[j] * grad_weight[j];
    }
    e.grad_sinks[row] = stored(-weight.back() * delta);
    for (std::int64_t j = 0; j < p.keys; ++j) {
      if (weight[j] == 0) {
        continue;
      }
      double grad = stored(weight[j] * (grad_weight[j] - delta));
      e.grad_bias[broadcasting(drawn.bias_sizes).offset(b, h, i, j)] += grad;
      if (p.relative_bias) {
        e.grad_relative_bias[relative_entry(j)] += grad;
      }
      grad *= p.scale * (p.softcap == 0 ? 1 : 1 - std::pow(capped_score(j) / p.softcap, 2));
      for (std::int64_t c = 0; c < p.key_width; ++c) {
        e.grad_q[row * p.key_width + c] += grad * value_at(p.k, b, g(), j, c);
        e.grad_k[(first_key + j) * p.key_width + c] += grad * value_at(p.q, b, h, i, c);
      }
    }
  }
};

}  // namespace

double value_at(const Input& array, std::int64_t b, std::int64_t h, std::int64_t i,
                std::int64_t j) {
  const void* element = array.at(b, h, i, j);
  switch (array.type) {
    case Element::Float32:
      return *static_cast<const float*>(element);
    case Element::BFloat16:
      return std::bit_cast<float>(std::uint32_t{*static_cast<const std::uint16_t*>(element)} << 16);
    case Element::Float16:
      return from_float16(*static_cast<const std::uint16_t*>(element));
    case Element::Bool:
      break;
  }
  return *static_cast<const std::uint8_t*>(element);
}

double rounded(Element type, double value) {
  if (type == Element::Float32 || !std::isnormal(value)) {
    return value;
  }
  const int last_place =
      type == Element::BFloat16 ? std::ilogb(value) - 7 : std::max(std::ilogb(value), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
}

Expected solve(const Case& drawn, Element type) {
  const Problem& problem = drawn.p;
  const std::int64_t rows = problem.batch * problem.heads * problem.queries;
  const std::int64_t keys = problem.batch * problem.kv_heads * problem.keys;
  Expected expected;
  expected.out.resize(rows * problem.value_width);
  expected.grad_q.resize(rows * problem.key_width);
  expected.grad_k.resize(keys * problem.key_width);
  expected.grad_v.resize(keys * problem.value_width);
  expected.grad_sinks.resize(rows);
  expected.grad_bias.resize(count(drawn.bias_sizes));
  expected.grad_relative_bias.resize(problem.heads * problem.relative_bias.entries);
  expected.lse.resize(rows);
  for (std::int64_t b = 0; b < problem.batch; ++b) {
    for (std::int64_t h = 0; h < problem.heads; ++h) {
      for (std::int64_t i = 0; i < problem.queries; ++i) {
        Query{problem, b, h, i, type}.add_to(expected, drawn);
      }
    }
  }
  for (auto* values : {&expected.out, &expected.grad_q, &expected.grad_k, &expected.grad_v}) {
    std::ranges::transform(*values, values->begin(), [&](double x) { return rounded(type, x); });
  }
  return expected;
}

}  // namespace headwise::kernel::test
