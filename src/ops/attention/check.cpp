// Every rule that the arguments of an attention call must follow.
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/attention/call.h"
#include "ops/attention/expanded.h"

namespace headwise::ops {
namespace {

constexpr std::int64_t kLargestOffset = std::int64_t{1} << 48;
constexpr const char* kAdviceForFlags = "; if it holds 1 and 0, convert it to bool, as with x != 0";

bool is_supported_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kBFloat16 || type == at::kHalf;
}

at::Tensor with_four_dimensions(const at::Tensor& x) {
  if (!x.defined() || x.dim() == 4) {
    return x;
  }
  return x.dim() == 3 ? x.unsqueeze(1) : x.unsqueeze(0).unsqueeze(0);
}

class Checker {
 public:
  Checker(const char* function, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v)
      : function_(function), q_(q), k_(k), v_(v) {}

  const Call& check_tensors(const AttentionOptions& options) {
    check_inputs();
    require(!options.positions().defined(), "positions are for a module that has rotary positions");
    check_masks(options);
    check_segments(options.segments(), options.query_segments());
    check_key_ranges(options.key_ranges());
    check_score_terms(options);
    return call_;
  }

  const Call& check_unplaced(const AttentionOptions& options) {
    check_tensors(options);
    check_numbers(options);
    return call_;
  }

  Call check_all(const AttentionOptions& options) {
    check_unplaced(options);
    call_.all_queries = call_.queries();
    call_.query_offset = options.query_offset().value_or(call_.keys() - call_.queries());
    require(call_.query_offset >= -kLargestOffset && call_.query_offset <= kLargestOffset,
            "query_offset must be within 2^48 of 0, but is ", call_.query_offset);
    if (call_.alibi.defined()) {
      move_queries_next_to_keys();
    }
    return std::move(call_);
  }

 private:
  template <class... Parts>
  void require(bool holds, const Parts&... message) const {
    TORCH_CHECK(holds, "headwise::", function_, ": ", message...);
  }

  void require_of_shapes(bool holds, const char* rule) const {
    TORCH_CHECK(holds, "headwise::", function_, ": ", rule, ", but got q ", q_.sym_sizes(), ", k ",
                k_.sym_sizes(), v_.defined() ? c10::str(", v ", v_.sym_sizes()) : "");
  }

  /// Whether the tensor was given; if so, it must be dense and on the queries' device.
  bool given(const char* name, const at::Tensor& tensor) const {
    if (!tensor.defined()) {
      return false;
    }
    require(tensor.layout() == at::kStrided && !tensor.is_nested(), name,
            " must be a dense tensor, but is sparse or nested");
    require(tensor.device() == q_.device(), name, " must be on q's device, ", q_.device(),
            ", but is on ", tensor.device());
    return true;
  }

  /// An option's tensor gives the call its feature.
  bool uses(Feature feature, const char* name, const at::Tensor& tensor) {
    if (tensor.defined()) {
      call_.features.add(feature);
    }
    return given(name, tensor);
  }

  void check_inputs() {
    require(given("q", q_), "q must be a defined tensor");
    require(given("k", k_), "k must be a defined tensor");
    const at::Tensor& v = given("v", v_) ? v_ : k_;
    require(is_supported_float(q_.scalar_type()),
            "q must be float32, float64, bfloat16 or float16, but is ", q_.scalar_type());
    require(k_.scalar_type() == q_.scalar_type(), "k must have q's type, ", q_.scalar_type(),
            ", but is ", k_.scalar_type());
    require(v.scalar_type() == q_.scalar_type(), "v must have q's type, ", q_.scalar_type(),
            ", but is ", v.scalar_type());
    require_of_shapes(q_.dim() >= 2 && q_.dim() <= 4 && k_.dim() == q_.dim() && v.dim() == q_.dim(),
                      "the inputs must all be [B,H,L,D], all [B,L,D] or all [L,D]");
    require_of_shapes(q_.sym_size(-1) == k_.sym_size(-1), "q and k must have the same width");
    require_of_shapes(q_.sym_size(-1) > 0 && v.sym_size(-1) > 0, "the widths must be at least 1");
    require_of_shapes(k_.sym_sizes().slice(0, k_.dim() - 1) == v.sym_sizes().slice(0, v.dim() - 1),
                      "k and v must have the same batch size, heads and length");

    call_.q = with_four_dimensions(q_);
    call_.k = with_four_dimensions(k_);
    call_.v = with_four_dimensions(v_);
    require_of_shapes(call_.k.sym_size(0) == call_.q.sym_size(0),
                      "q and k must have the same batch size");
    const c10::SymInt heads = call_.q.sym_size(1);
    const c10::SymInt kv_heads = call_.k.sym_size(1);
    require_of_shapes(heads > 0 && kv_heads > 0 && heads % kv_heads == 0,
                      "the query heads must be a positive multiple of the key/value heads");
  }

  void check_numbers(const AttentionOptions& options) {
    constexpr double kLargest = std::numeric_limits<float>::max();
    constexpr double kSmallest = std::numeric_limits<float>::min();
    call_.scale =
        options.scale().value_or(1 / std::sqrt(static_cast<double>(fixed(q_.sym_size(-1)))));
    require(std::abs(call_.scale) <= kLargest, "scale must be finite in float32, but is ",
            call_.scale);
    call_.softcap = options.softcap().value_or(0);
    require(!options.softcap() || (call_.softcap >= kSmallest && call_.softcap <= kLargest),
            "softcap must be positive and finite in float32, but is ", call_.softcap);
    call_.dropout = options.dropout();
    require(call_.dropout >= 0 && call_.dropout < 1, "dropout must be in [0, 1), but is ",
            call_.dropout);
    if (call_.softcap != 0) {
      call_.features.add(Feature::Softcap);
    }
    if (call_.dropout > 0) {
      call_.features.add(Feature::Dropout);
    }
    const std::int64_t window = options.window().value_or(kUnlimited);
    require(window >= 1, "window must be at least 1, but is ", window);
    call_.reach_back = std::min(window, kUnlimited) - 1;
    call_.reach_ahead = options.causal() ? 0 : call_.reach_back;
  }

  /// Softmax ignores what a whole row shares. So where all queries lie to one side of the keys, the
  /// gap is taken out of ALiBi's distances, in which it would round the rest of a score away.
  void move_queries_next_to_keys() {
    const std::int64_t offset =
        std::min(std::max(call_.query_offset, 1 - call_.queries()), call_.keys() - 1);
    const std::int64_t gap = std::abs(call_.query_offset - offset);
    std::int64_t& reach = offset < call_.query_offset ? call_.reach_back : call_.reach_ahead;
    if (gap == 0 || gap > reach) {  // beyond its reach a query sees nothing
      return;
    }
    reach -= gap;
    call_.alibi_gap = call_.query_offset - offset;
    call_.query_offset = offset;
    if (call_.sinks.defined()) {
      call_.sinks = (call_.sinks + call_.alibi.to(at::kDouble) * gap).to(call_.sum_type());
    }
  }

  void check_masks(const AttentionOptions& options) {
    if (const at::Tensor& mask = options.mask(); uses(Feature::Mask, "mask", mask)) {
      require(mask.scalar_type() == at::kBool, "mask must be bool (true = may attend), but is ",
              mask.scalar_type(), kAdviceForFlags,
              mask.is_floating_point() ? "; if it holds 0 and -inf, give it as bias" : "");
      call_.mask = shaped_like_scores("mask", mask);
    }
    if (const at::Tensor& key_mask = options.key_mask();
        uses(Feature::KeyMask, "key_mask", key_mask)) {
      require(key_mask.scalar_type() == at::kBool,
              "key_mask must be bool (true = a real token), but is ", key_mask.scalar_type(),
              kAdviceForFlags);
      call_.key_mask = one_for_each_token("key_mask", key_mask, 'S');
    }
  }

  void check_segments(const at::Tensor& of_keys, const at::Tensor& of_queries) {
    if (uses(Feature::Segments, "segments", of_keys)) {
      require_of_shapes(of_queries.defined() || q_.sym_size(-2) == k_.sym_size(-2),
                        "without query_segments, segments need as many queries as keys");
      call_.key_segments = integers("segments", one_for_each_token("segments", of_keys, 'S'));
    }
    if (uses(Feature::QuerySegments, "query_segments", of_queries)) {
      require(of_keys.defined(), "query_segments need segments, which are the keys' numbers");
      call_.query_segments =
          integers("query_segments", one_for_each_token("query_segments", of_queries, 'L'));
    }
  }

  void check_key_ranges(const at::Tensor& given) {
    if (!uses(Feature::KeyRanges, "key_ranges", given)) {
      return;
    }
    require(given.dim() != 4 || q_.dim() != 4,
            "4-D key_ranges are ambiguous beside 4-D inputs: make them [B,1,L,R,2] or "
            "[1,H,L,R,2], but got ",
            given.sym_sizes());
    at::Tensor ranges = given.dim() == 3 ? given.unsqueeze(0) : given;
    ranges = ranges.dim() == 4 ? ranges.unsqueeze(1) : ranges;
    const c10::SymIntArrayRef queries = call_.q.sym_sizes().slice(0, 3);
    require(ranges.dim() == 5 && ranges.sym_size(4) == 2 &&
                at::is_expandable_to(ranges.sym_sizes().slice(0, 3), queries),
            "key_ranges must be [B,H,L,R,2] for [B,H,L] = ", queries,
            ", where B and H may be 1, but got ", given.sym_sizes());
    ranges = integers("key_ranges", without_repeats(ranges));
    call_.key_ranges = ranges.sym_size(3) == 0 ? ranges.new_zeros({1, 1, 1, 1, 2}) : ranges;
  }

  void check_score_terms(const AttentionOptions& options) {
    if (const at::Tensor& bias = options.bias(); uses(Feature::Bias, "bias", bias)) {
      require(is_supported_float(bias.scalar_type()), "bias must be a float tensor, but is ",
              bias.scalar_type(), "; to hide keys, give a bool tensor as mask");
      require(bias.scalar_type() != at::kDouble || q_.scalar_type() == at::kDouble,
              "a float64 bias needs float64 inputs, but q is ", q_.scalar_type());
      call_.bias = shaped_like_scores("bias", bias);
    }
    if (const at::Tensor& table = options.relative_bias();
        uses(Feature::RelativeBias, "relative_bias", table)) {
      require(is_supported_float(table.scalar_type()),
              "relative_bias must be a float tensor, but is ", table.scalar_type());
      const c10::SymInt heads = call_.q.sym_size(1);
      require(table.dim() == 2 && table.sym_size(0) == heads && table.sym_size(1) % 2 == 1,
              "relative_bias must be [H,2N+1] for H = ", heads, ", but got ", table.sym_sizes());
      call_.relative_bias = table.to(call_.sum_type());
    }
    if (const at::Tensor& alibi = options.alibi(); uses(Feature::Alibi, "alibi", alibi)) {
      require(!alibi.requires_grad(),
              "alibi slopes are constants, but these require a gradient; detach them, or train "
              "them through bias");
      call_.alibi = one_for_each_head("alibi", alibi);
    }
    if (uses(Feature::Sinks, "sinks", options.sinks())) {
      call_.sinks = one_for_each_head("sinks", options.sinks());
    }
  }

  at::Tensor shaped_like_scores(const char* name, const at::Tensor& tensor) const {
    require(tensor.dim() != 3 || q_.dim() != 4, "a 3-D ", name,
            " is ambiguous beside 4-D inputs: make it [B,1,L,S] or [1,H,L,S], but got ",
            tensor.sym_sizes());
    require(tensor.dim() >= 2 && tensor.dim() <= 4, name,
            " must be [L,S], [B,L,S] or [B,H,L,S], but got ", tensor.sym_sizes());
    const auto scores = call_.score_sizes();
    at::Tensor shaped = with_four_dimensions(tensor);
    require(at::is_expandable_to(shaped.sym_sizes(), c10::SymIntArrayRef(scores)), name,
            " must broadcast to [B,H,L,S] = ", c10::SymIntArrayRef(scores), ", but got ",
            tensor.sym_sizes());
    return shaped;
  }

  at::Tensor integers(const char* name, const at::Tensor& tensor) const {
    require(at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), name,
            " must be integers, but is ", tensor.scalar_type());
    return tensor.to(at::kLong);
  }

  /// `letter` is L for the queries, or S for the keys.
  at::Tensor one_for_each_token(const char* name, const at::Tensor& tensor, char letter) const {
    at::Tensor shaped = q_.dim() == 2 && tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor;
    const auto [batch, heads, queries, keys] = call_.score_sizes();
    const c10::SymInt tokens = letter == 'L' ? queries : keys;
    require(shaped.sym_sizes() == c10::SymIntArrayRef{batch, tokens}, name, " must be [B,", letter,
            "] = [", batch, ", ", tokens, "], but got ", tensor.sym_sizes());
    return shaped;
  }

  at::Tensor one_for_each_head(const char* name, const at::Tensor& tensor) const {
    require(is_supported_float(tensor.scalar_type()), name, " must be a float tensor, but is ",
            tensor.scalar_type());
    const c10::SymInt heads = call_.q.sym_size(1);
    require(tensor.dim() == 1 && tensor.sym_size(0) == heads, name, " must be [H] = [", heads,
            "], but got ", tensor.sym_sizes());
    return tensor.to(call_.sum_type());
  }

  const char* function_;
  const at::Tensor& q_;
  const at::Tensor& k_;
  const at::Tensor& v_;
  Call call_;
};

}  // namespace

Call checked_call(const char* function, const at::Tensor& q, const at::Tensor& k,
                  const at::Tensor& v, const AttentionOptions& options) {
  return Checker(function, q, k, v).check_all(options);
}

Call checked_unplaced_call(const char* function, const at::Tensor& q, const at::Tensor& k,
                           const at::Tensor& v, const AttentionOptions& options) {
  return Checker(function, q, k, v).check_unplaced(options);
}

CallTensors checked_tensors(const char* function, const at::Tensor& q, const at::Tensor& k,
                            const at::Tensor& v, const AttentionOptions& options) {
  return static_cast<const CallTensors&>(Checker(function, q, k, v).check_tensors(options));
}

}  // namespace headwise::ops
