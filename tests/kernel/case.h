// A seeded draw of inputs and options for an attention kernel.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "kernel/problem.h"

namespace headwise::kernel::test {

using Sizes = std::array<std::int64_t, 4>;

inline Strides dense(const Sizes& n) { return {n[1] * n[2] * n[3], n[2] * n[3], n[3], 1}; }
inline std::int64_t count(const Sizes& n) { return n[0] * n[1] * n[2] * n[3]; }

inline Strides broadcasting(const Sizes& n) {
  const Strides s = dense(n);
  return {n[0] == 1 ? 0 : s.batch, n[1] == 1 ? 0 : s.head, n[2] == 1 ? 0 : s.row,
          n[3] == 1 ? 0 : 1};
}

/// A problem and the memory that it points to.
class Case {
 public:
  Problem p;
  Input grad_out;
  const float* grad_lse = nullptr;  // [B,H,L]
  Sizes bias_sizes{1, 1, 1, 1};

  explicit Case(unsigned seed) : random_(seed) {}

  Sizes q_sizes() const { return {p.batch, p.heads, p.queries, p.key_width}; }
  Sizes k_sizes() const { return {p.batch, p.kv_heads, p.keys, p.key_width}; }
  Sizes v_sizes() const { return {p.batch, p.kv_heads, p.keys, p.value_width}; }
  Sizes out_sizes() const { return {p.batch, p.heads, p.queries, p.value_width}; }

  /// With just the features that it uses, so that it can take a fast path.
  Problem problem() const {
    using enum Feature;
    Problem exact = p;
    exact.features = {};
    for (const auto& [feature, is_used] : {std::pair{Mask, static_cast<bool>(p.mask)},
                                           {KeyMask, p.key_mask != nullptr},
                                           {Segments, p.segments != nullptr},
                                           {KeyRanges, static_cast<bool>(p.key_ranges)},
                                           {RelativeBias, static_cast<bool>(p.relative_bias)},
                                           {Lse, grad_lse != nullptr},
                                           {Bias, static_cast<bool>(p.bias)},
                                           {Alibi, p.alibi != nullptr},
                                           {Softcap, p.softcap != 0},
                                           {Sinks, p.sinks != nullptr},
                                           {Dropout, static_cast<bool>(p.dropout)}}) {
      if (is_used) {
        exact.features.add(feature);
      }
    }
    return exact;
  }

  std::int64_t draw(std::int64_t least, std::int64_t most) {
    return std::uniform_int_distribution<std::int64_t>(least, most)(random_);
  }
  bool one_in(std::int64_t n) { return draw(1, n) == 1; }

  void draw_inputs(Element type = Element::Float32) {
    p.scale = 1 / std::sqrt(static_cast<float>(p.key_width));
    p.q = array(q_sizes(), type);
    p.k = array(k_sizes(), type);
    p.v = array(v_sizes(), type);
    grad_out = array(out_sizes(), type);
  }

  void draw_options() {
    p.query_offset = one_in(3) ? draw(-p.queries, p.keys) : p.keys - p.queries;
    p.reach_back = p.reach_ahead = one_in(3) ? draw(0, 100) : kUnlimited;
    p.reach_ahead = one_in(2) ? 0 : p.reach_ahead;
    p.softcap = one_in(4) ? 1.5F : 0;
    p.dropout = {one_in(4) ? 0.3 : 0, random_()};
    p.alibi = one_in(4) ? uniform(p.heads, 0, 0.05F) : nullptr;
    p.sinks = one_in(4) ? uniform(p.heads, -2, 4) : nullptr;
    if (one_in(4)) {
      p.mask = array(score_sizes(), Element::Bool);
    }
    if (one_in(3)) {
      bias_sizes = score_sizes();
      p.bias = array(bias_sizes, static_cast<Element>(draw(0, 2)));
    }
    if (one_in(4)) {
      key_mask_ = runs<std::uint8_t>(p.batch * p.keys, 1);
      p.key_mask = key_mask_.data();
    }
    if (one_in(4)) {
      segments_ = runs<std::int64_t>(p.batch * (p.keys + p.queries), 3);
      p.segments = segments_.data();
      p.query_segments = p.segments + (p.queries == p.keys && one_in(2) ? 0 : p.batch * p.keys);
    }
    if (one_in(3)) {
      draw_ranges();
    }
    if (one_in(4)) {
      const std::int64_t entries = draw(1, one_in(2) ? 9 : 300);
      p.relative_bias = {uniform(p.heads * entries, -2, 2), entries, draw(-20, entries + 20)};
    }
    grad_lse = one_in(4) ? uniform(p.batch * p.heads * p.queries, -1, 1) : nullptr;
  }

  /// Each range stays or slides along with its query, and now and then jumps anywhere.
  void draw_ranges() {
    const Sizes n{one_in(2) ? 1 : p.batch, one_in(2) ? 1 : p.heads, one_in(8) ? 1 : p.queries,
                  draw(1, 3)};
    const std::int64_t steady = std::array{1, 40, 20000}[draw(0, 2)];
    const std::int64_t slide = draw(0, 1);
    const auto extreme = [&] { return one_in(2) ? INT64_MIN : INT64_MAX; };
    const auto edge = [&] { return one_in(20) ? extreme() : draw(-9, p.keys + 9); };
    const auto slid = [&](std::int64_t x) { return x == INT64_MAX ? x : x + slide; };
    ranges_.resize(count(n));
    for (std::int64_t i = 0; i < count(n); ++i) {
      Range& range = ranges_[i];
      if (i / n[3] % n[2] > 0 && !one_in(steady)) {
        range = {slid(ranges_[i - n[3]].begin), slid(ranges_[i - n[3]].end)};
      } else if (range = {edge(), edge()}; range.empty() && !one_in(4)) {
        std::swap(range.begin, range.end);
      }
    }
    p.key_ranges = {ranges_.data(), broadcasting(n), n[3]};
  }

 private:
  Sizes score_sizes() {
    return {one_in(2) ? 1 : p.batch, one_in(2) ? 1 : p.heads, one_in(5) ? 1 : p.queries,
            one_in(8) ? 1 : p.keys};
  }

  /// Values from 0 to `most`, in runs that are sometimes longer than a tile.
  template <class T>
  std::vector<T> runs(std::int64_t size, std::int64_t most) {
    const std::int64_t length = std::array{2, 50, 20000}[draw(0, 2)];
    std::vector<T> values(size, static_cast<T>(draw(0, most)));
    for (std::int64_t i = 1; i < size; ++i) {
      values[i] = one_in(length) ? static_cast<T>(draw(0, most)) : values[i - 1];
    }
    return values;
  }

  const float* uniform(std::int64_t size, float least, float most) {
    auto& values = floats_.emplace_back(size);
    for (float& value : values) {
      value = std::uniform_real_distribution<float>(least, most)(random_);
    }
    return values.data();
  }

  Input array(const Sizes& n, Element type) {
    auto& bytes = bytes_.emplace_back(type == Element::Bool
                                          ? runs<std::uint8_t>(count(n), 1)
                                          : std::vector<std::uint8_t>(count(n) * size_of(type)));
    for (std::int64_t i = 0; type != Element::Bool && i < count(n); ++i) {
      auto bits = std::bit_cast<std::uint32_t>(std::normal_distribution<float>()(random_));
      if (type == Element::BFloat16) {
        bits >>= 16;
      } else if (type == Element::Float16) {  // any value below 2, subnormal ones included
        bits = draw(0, 0xffff) & 0xbfff;
      }
      std::memcpy(&bytes[i * size_of(type)], &bits, size_of(type));
    }
    Strides strides = broadcasting(n);
    if (one_in(5) && n[2] > 1 && n[3] > 1) {
      strides.row = 1;
      strides.column = n[2];
    }
    return {bytes.data(), type, strides};
  }

  std::mt19937_64 random_;
  std::deque<std::vector<std::uint8_t>> bytes_;
  std::deque<std::vector<float>> floats_;
  std::vector<std::uint8_t> key_mask_;
  std::vector<std::int64_t> segments_;
  std::vector<Range> ranges_;
};

}  // namespace headwise::kernel::test
