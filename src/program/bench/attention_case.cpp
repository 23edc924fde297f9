#include "program/bench/attention_case.h"

#include <c10/util/StringUtil.h>

#include "kernel/range.h"

namespace headwise::bench {

AttentionCase AttentionCase::with_defaults() const {
  AttentionCase filled = *this;
  filled.kv_heads = kv_heads > 0 ? kv_heads : heads;
  filled.keys = keys > 0 ? keys : queries;
  filled.value_width = value_width > 0 ? value_width : width;
  return filled;
}

double AttentionCase::forward_operations() const {
  double pairs = 0;
  for (std::int64_t b = 0; b < batch; ++b) {
    for (std::int64_t p = keys - queries; p < keys; ++p) {
      kernel::Range seen = kernel::Range{0, real_keys(b)}.within({0, causal ? p + 1 : keys});
      if (window > 0) {
        seen = seen.within({p - window + 1, p + window});
      }
      if (segments > 0) {
        seen = seen.within(kernel::nth_range(p / segment_length(), segment_length(), keys));
      }
      pairs += static_cast<double>(seen.size());
    }
  }
  return pairs * static_cast<double>(2 * heads * (width + value_width));
}

std::string AttentionCase::description() const {
  const auto pair = [](std::int64_t first, std::int64_t second) {
    return first == second ? c10::str(first) : c10::str(first, "/", second);
  };
  const auto part = [](bool present, const auto&... words) {
    return present ? c10::str(", ", words...) : "";
  };
  return c10::str(batch, " x ", pair(heads, kv_heads), " x ", pair(queries, keys), " x ",
                  pair(width, value_width), part(causal, "causal"),
                  part(window > 0, "window ", window), part(segments > 0, segments, " segments"),
                  part(padded, "padded"), part(bias, "bias"),
                  part(dropout > 0, "dropout ", dropout));
}

std::vector<AttentionCase> attention_suite() {
  return {
      {.name = "by-hand", .heads = 2, .queries = 3, .width = 2, .causal = true},
      {.name = "tiny", .batch = 256, .heads = 8, .queries = 8, .width = 8, .causal = true},
      {.name = "task", .batch = 64, .queries = 20, .width = 16, .causal = true},
      {.name = "narrow", .batch = 16, .queries = 64, .width = 16, .causal = true},
      {.name = "many", .batch = 4096, .heads = 1, .queries = 16, .width = 32, .causal = true},
      {.name = "toy", .batch = 12, .heads = 4, .queries = 64, .width = 32, .causal = true},
      {.name = "char", .batch = 16, .heads = 6, .queries = 256, .causal = true},
      {.name = "encoder", .batch = 4, .heads = 12, .queries = 512},
      {.name = "gpt2", .heads = 12, .queries = 1024, .causal = true},
      {.name = "long", .queries = 4096, .causal = true},
      {.name = "grouped",
       .heads = 16,
       .kv_heads = 4,
       .queries = 1024,
       .width = 128,
       .causal = true},
      {.name = "dropout", .batch = 16, .heads = 6, .queries = 256, .causal = true, .dropout = 0.2},
      {.name = "window", .queries = 4096, .causal = true, .window = 256},
      {.name = "packed", .queries = 4096, .causal = true, .segments = 8},
      {.name = "padded", .batch = 4, .heads = 12, .queries = 512, .padded = true},
      {.name = "bias", .batch = 4, .heads = 8, .queries = 512, .bias = true},
      {.name = "narrow-v", .batch = 4, .heads = 8, .queries = 512, .value_width = 32},
      {.name = "bf16", .heads = 12, .queries = 1024, .causal = true, .type = c10::kBFloat16},
      {.name = "decode", .heads = 12, .queries = 1, .keys = 1024, .backward = false},
      {.name = "decode-grouped",
       .heads = 32,
       .kv_heads = 8,
       .queries = 1,
       .keys = 4096,
       .width = 128,
       .backward = false},
  };
}

}  // namespace headwise::bench
