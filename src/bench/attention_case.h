// The problems that `headwise bench` times.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <vector>

namespace headwise::bench {

/// A size of 0 takes its default: G = H, S = L, Dv = D, or the option unused.
struct AttentionCase {
  std::string name = "custom";
  std::int64_t batch = 1;
  std::int64_t heads = 4;
  std::int64_t kv_heads = 0;
  std::int64_t queries = 1024;
  std::int64_t keys = 0;
  std::int64_t width = 64;
  std::int64_t value_width = 0;
  bool causal = false;
  std::int64_t window = 0;
  std::int64_t segments = 0;  // of equal length
  bool padded = false;        // sequence b has (b + 1) / B of its keys
  bool bias = false;          // trainable, [1,H,L,S]
  double dropout = 0;
  c10::ScalarType type = c10::kFloat;
  bool backward = true;
  double softcap = 0;  // which the peer lacks

  AttentionCase with_defaults() const;
  std::int64_t real_keys(std::int64_t sequence) const {
    return padded ? (keys * (sequence + 1) + batch - 1) / batch : keys;
  }
  std::int64_t segment_length() const { return segments > 0 ? (keys - 1) / segments + 1 : keys; }

  /// 2 (D + Dv) for each visible pair of a query and a key.
  double forward_operations() const;
  std::string description() const;
};

/// From benchmarks/shapes.json.
std::vector<AttentionCase> attention_suite();

}  // namespace headwise::bench
