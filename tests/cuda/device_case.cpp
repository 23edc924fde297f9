#include "cuda/device_case.h"

#include <gtest/gtest.h>

#include <numeric>
#include <utility>

namespace headwise::kernel::test {
namespace {

constexpr std::uint16_t kNaNBits = 0xffff;
/// Where a query sees one key, the formula's gradient is exactly 0. The kernel's is the difference
/// of two float32 sums.
constexpr double kFloat32Rounding = 64 * 0x1p-23;

/// As a projection leaves them, with a token's heads side by side.
Strides by_token(const Sizes& n) { return {n[1] * n[2] * n[3], n[3], n[1] * n[3], 1}; }

template <class Body>
void for_each_index(const Sizes& n, const Body& body) {
  for (std::int64_t flat = 0; flat < count(n); ++flat) {
    body(flat / n[3] / n[2] / n[1], flat / n[3] / n[2] % n[1], flat / n[3] % n[2], flat % n[3]);
  }
}

double rms_of(const std::vector<double>& values, const std::vector<double>& less) {
  const double squares = std::transform_reduce(
      values.begin(), values.end(), less.begin(), 0.0, std::plus(),
      [](double value, double other) { return (value - other) * (value - other); });
  return std::sqrt(squares / static_cast<double>(values.size()));
}

}  // namespace

DeviceCase::DeviceCase(Case& drawn, Element type, int capability, std::int64_t token_step)
    : drawn_(drawn), type_(type), token_step_(token_step) {
  const Problem host = drawn.problem();
  if (token_step > 0) {
    unused_gap_ = memory_.unfilled<std::uint16_t>(host.batch * std::max(host.queries, host.keys) *
                                                  token_step);
  }
  const std::int64_t rows = host.batch * host.heads * host.queries;
  Problem& p = arguments_.problem = host;
  p.q = rounded_copy(host.q, drawn.q_sizes(), false);
  p.k = rounded_copy(host.k, drawn.k_sizes(), true);
  p.v = rounded_copy(host.v, drawn.v_sizes(), true);
  p.mask = copy_of_scores(host.mask);
  p.bias = copy_of_scores(host.bias);
  p.key_mask = memory_.copy_of(host.key_mask, p.batch * p.keys);
  p.segments = memory_.copy_of(host.segments, p.batch * p.keys);
  p.query_segments = memory_.copy_of(host.query_segments, p.batch * p.queries);
  const KeyRanges& ranges = host.key_ranges;
  p.key_ranges.data = memory_.copy_of(
      ranges.data,
      ranges.strides.offset(p.batch - 1, p.heads - 1, p.queries - 1, 0) + ranges.count);
  const std::int64_t entries = p.heads * p.relative_bias.entries;
  p.relative_bias.table = memory_.copy_of(host.relative_bias.table, entries);
  arguments_.range_tiles =
      ranges ? memory_.filled(cuda::RangeTiles(p).size(), Visibility::Full) : nullptr;
  arguments_.grad_relative_bias = p.relative_bias ? memory_.filled(entries, 0.0F) : nullptr;
  arguments_.grad_lse = memory_.copy_of(drawn.grad_lse, rows);
  p.alibi = memory_.copy_of(host.alibi, p.heads);
  p.sinks = memory_.copy_of(host.sinks, p.heads);
  p.dropout.seed = 0;
  arguments_.capability = capability;
  arguments_.seed = memory_.filled(1, static_cast<std::int64_t>(host.dropout.seed));
  arguments_.out = unwritten(drawn.out_sizes());
  arguments_.normalizers = memory_.filled(rows, Normalizer{NAN, NAN});
  arguments_.grad_out = rounded_copy(drawn.grad_out, drawn.out_sizes(), false);
  arguments_.grad_q = unwritten(drawn.q_sizes());
  arguments_.grad_k = unwritten(drawn.k_sizes());
  arguments_.grad_v = unwritten(drawn.v_sizes());
  arguments_.grad_bias = {p.bias ? memory_.filled(count(drawn.bias_sizes), 0.0F) : nullptr,
                          broadcasting(drawn.bias_sizes)};
  arguments_.grad_sinks = p.sinks != nullptr ? memory_.filled(rows, NAN) : nullptr;
  arguments_.scratch = memory_.filled(rows, cuda::QueryTerms{NAN, NAN, NAN});
}

Input DeviceCase::rounded_copy(const Input& x, const Sizes& n, bool is_padded) {
  const std::uint8_t* real = is_padded ? drawn_.p.key_mask : nullptr;
  std::vector<std::uint16_t> bits(count(n));
  for_each_index(n, [&](std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t c) {
    float& value = *const_cast<float*>(static_cast<const float*>(x.at(b, h, i, c)));
    value = static_cast<float>(rounded(type_, value));
    const bool is_padding = real != nullptr && real[b * n[2] + i] == 0;
    bits[by_token(n).offset(b, h, i, c)] = is_padding ? kNaNBits : emulator::narrow(type_, value);
  });
  const auto [data, strides] = placed(bits, n);
  return {data, type_, strides};
}

Input DeviceCase::copy_of_scores(const Input& x) {
  const Problem& p = drawn_.p;
  const std::int64_t last = x.strides.offset(p.batch - 1, p.heads - 1, p.queries - 1, p.keys - 1);
  return {memory_.copy_of(static_cast<const char*>(x.data), (last + 1) * size_of(x.type)), x.type,
          x.strides};
}

/// `bits` are `by_token`. Arrays whose tokens lie far apart fill one another's gaps.
cuda::Rows DeviceCase::placed(const std::vector<std::uint16_t>& bits, const Sizes& n) {
  if (token_step_ == 0) {
    return {memory_.copy_of(bits.data(), bits.size()), by_token(n)};
  }
  const std::int64_t token = by_token(n).row;
  std::uint16_t* first = std::exchange(unused_gap_, unused_gap_ + token);
  device::copy(first, 2 * token_step_, bits.data(), 2 * token, 2 * token, n[0] * n[2]);
  return {first, {n[2] * token_step_, n[3], token_step_, 1}};
}

cuda::Rows DeviceCase::unwritten(const Sizes& n) {
  return placed(std::vector(count(n), kNaNBits), n);
}

std::vector<double> DeviceCase::read(const cuda::Rows& rows, const Sizes& n) const {
  std::vector<std::uint16_t> bits(count(n));
  const std::int64_t token = by_token(n).row;
  device::copy(bits.data(), 2 * token, rows.data, 2 * rows.strides.row, 2 * token, n[0] * n[2]);
  std::vector<double> values;
  for_each_index(n, [&](auto... index) {
    values.push_back(value_at({bits.data(), type_, by_token(n)}, index...));
  });
  return values;
}

Expected DeviceCase::run() const {
  const auto floats = [](const float* source, std::int64_t size) {
    const auto values =
        source != nullptr ? device::read<float>(source, size) : std::vector<float>();
    return std::vector<double>(values.begin(), values.end());
  };
  forward();
  cuda::backward(arguments_, nullptr);
  const Problem& p = arguments_.problem;
  std::vector<double> lse;
  for (const auto [max, sum] :
       device::read<Normalizer>(arguments_.normalizers, p.row_index(p.batch, 0, 0))) {
    lse.push_back(comparable(double{max} * cuda::scale_of_maxima(p) + std::log(sum)));
  }
  return {read(arguments_.out, drawn_.out_sizes()),
          read(arguments_.grad_q, drawn_.q_sizes()),
          read(arguments_.grad_k, drawn_.k_sizes()),
          read(arguments_.grad_v, drawn_.v_sizes()),
          floats(arguments_.grad_sinks, count(drawn_.q_sizes()) / drawn_.p.key_width),
          floats(arguments_.grad_bias.data, count(drawn_.bias_sizes)),
          floats(arguments_.grad_relative_bias, p.heads * p.relative_bias.entries),
          lse};
}

void DeviceCase::check() const {
  const Expected actual = run();
  const Expected exact = solve(drawn_);
  const Expected formula = solve(drawn_, type_);
  for (const auto& [name, result] : {std::pair{"out", &Expected::out},
                                     {"grad_q", &Expected::grad_q},
                                     {"grad_k", &Expected::grad_k},
                                     {"grad_v", &Expected::grad_v},
                                     {"grad_sinks", &Expected::grad_sinks},
                                     {"grad_bias", &Expected::grad_bias},
                                     {"grad_relative_bias", &Expected::grad_relative_bias},
                                     {"lse", &Expected::lse}}) {
    if (!(actual.*result).empty()) {
      EXPECT_LE(rms_of(actual.*result, exact.*result),
                std::max(2 * rms_of(formula.*result, exact.*result), kFloat32Rounding))
          << name;
    }
  }
}

}  // namespace headwise::kernel::test
