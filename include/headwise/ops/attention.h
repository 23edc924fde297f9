// Attention as a function. docs/attention.md states the whole contract.
//
// Shape letters: B batch, H query heads, G key/value heads, L queries, S keys, D key width,
// Dv value width. Errors are thrown as c10::Error, and name the rule and the values received.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headwise {

enum class Backend : std::uint8_t {
  Auto,       ///< `Reference` for float64, else `Flash` on a CPU and `Torch` elsewhere. On a CPU
              ///< with AMX, large bfloat16 calls also go to `Torch`. On a GPU, those that
              ///< its profile from `headwise tune` shows to be faster go to `Flash`.
  Reference,  ///< The formula in plain tensor operations; builds the L x S matrix.
  Flash,      ///< headwise's own tiled kernels, for the CPU and for 16 bits on CUDA.
  Torch,      ///< LibTorch's fused kernels for the CPU and CUDA; the reference elsewhere.
};

/// "auto", "reference", "flash" or "torch".
std::string_view backend_name(Backend backend);
/// The reverse of `backend_name`. Throws for any other word.
Backend parse_backend(std::string_view name);

/// All options combine, on every backend, in this order: scale, softcap, add the biases and ALiBi,
/// hide keys, softmax (with the sink), dropout, weighted sum. Query `i` stands at position
/// `p = i + query_offset`.
struct AttentionOptions {
  /// Multiplies the scores. The default is 1 / sqrt(D).
  TORCH_ARG(std::optional<double>, scale);
  /// Key `j` is visible if `j <= p`.
  TORCH_ARG(bool, causal) = false;
  /// The default, S - L, lines the last query up with the last key. PyTorch's `is_causal` uses 0.
  TORCH_ARG(std::optional<std::int64_t>, query_offset);
  /// Key `j` is visible if `abs(p - j) < window`.
  TORCH_ARG(std::optional<std::int64_t>, window);
  /// Bool, true = may attend: [L,S], or 4-D and broadcast to [B,H,L,S]. A 3-D mask is [B,L,S],
  /// and is refused beside 4-D inputs, where it could also mean [H,L,S].
  TORCH_ARG(at::Tensor, mask);
  /// Bool [B,S], true = a real token. What padding holds reaches no output or gradient.
  TORCH_ARG(at::Tensor, key_mask);
  /// Integer [B,S]. A query sees only the keys that have its own number.
  TORCH_ARG(at::Tensor, segments);
  /// Integer [B,L]: the queries' numbers. Without it they are the keys', which needs L = S.
  TORCH_ARG(at::Tensor, query_segments);
  /// Integer [B,H,L,R,2], where B and H may be 1. Query `i` may see key `j` if `begin <= j < end`
  /// in any of its R ranges, which may hold any numbers. patterns.h builds the usual ones.
  TORCH_ARG(at::Tensor, key_ranges);
  /// Integer [B,L] or [L]: the tokens' own rotary positions, in place of counting them. Only a
  /// module that has rotary positions takes them, for self-attention.
  TORCH_ARG(at::Tensor, positions);
  /// Float, shaped like `mask`, added to the scores; -inf hides a key. Gets a gradient.
  TORCH_ARG(at::Tensor, bias);
  /// Float [H,2N+1]; adds the entry `clamp(j - p, -N, N) + N`. Gets a gradient.
  TORCH_ARG(at::Tensor, relative_bias);
  /// Constant slopes [H]; adds `-slope * abs(p - j)`.
  TORCH_ARG(at::Tensor, alibi);
  /// Scores become `softcap * tanh(score / softcap)`.
  TORCH_ARG(std::optional<double>, softcap);
  /// Logits [H] that join only the softmax's denominator. Get a gradient.
  TORCH_ARG(at::Tensor, sinks);
  /// A backend that cannot take the call throws its reason; none ignores an option.
  TORCH_ARG(Backend, backend) = Backend::Auto;

 public:
  /// The share of weights dropped, in [0, 1). Follows `torch::manual_seed`. Once set, even to 0, it
  /// replaces a module's own.
  AttentionOptions& dropout(double share) {
    dropout_ = share;
    return *this;
  }
  double dropout() const { return dropout_.value_or(0); }
  bool has_dropout() const { return dropout_.has_value(); }

 private:
  std::optional<double> dropout_;
};

/// softmax(q k^T * scale) v: [B,H,L,D], [B,G,S,D], [B,G,S,Dv] -> [B,H,L,Dv].
///
/// The inputs may also be [B,L,D] (one head) or [L,D]. H is a multiple of G, and query head
/// `h` uses key/value head `h / (H/G)`. A query that sees no key gives zeros.
at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     const AttentionOptions& options = {});

/// The weights after softmax and before dropout: [B,H,L,S], with as many dimensions as `q`.
/// No fast kernel keeps this matrix, so every backend takes it from the reference.
at::Tensor attention_weights(const at::Tensor& q, const at::Tensor& k,
                             const AttentionOptions& options = {});

struct AttentionWithLse {
  at::Tensor output;  ///< [B,H,L,Dv]
  /// [B,H,L], in float32 or float64: the log of the softmax's denominator, before dropout. A sink
  /// counts as a key. It is -inf where a query sees none.
  at::Tensor lse;
};

/// `attention`, and each query's log-sum-exp. Both are differentiable.
AttentionWithLse attention_with_lse(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                    const AttentionOptions& options = {});

/// From the results of the same queries over disjoint keys to their result over all those keys.
/// Give any `sinks` to just one part.
AttentionWithLse merge_attention(const std::vector<AttentionWithLse>& parts);

struct BackendChoice {
  struct Refusal {
    Backend backend;
    std::string reason;
  };

  Backend backend;
  std::vector<Refusal> declined;  ///< The backends that `Auto` would have preferred.
};

/// The backend that `attention` runs for these arguments. Throws where `attention` would.
BackendChoice choose_backend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const AttentionOptions& options = {});

}  // namespace headwise
