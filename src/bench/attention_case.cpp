#include "bench/attention_case.h"

#include <c10/util/StringUtil.h>

#include "io/json.h"
#include "kernel/range.h"
#include "train/precision.h"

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

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(AttentionCase, name, batch, heads, kv_heads,
                                                queries, keys, width, value_width, causal, window,
                                                segments, padded, bias, dropout, backward)

std::vector<AttentionCase> attention_suite() {
  const io::Json shapes = io::Json::parse(
#include "shapes.inc"
  );
  std::vector<AttentionCase> suite;
  for (const io::Json& row : shapes.at("bench")) {
    suite.emplace_back(row.get<AttentionCase>()).type =
        train::kTypes.at(row.value("type", "float32"));
  }
  return suite;
}

}  // namespace headwise::bench
