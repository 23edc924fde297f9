#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "headwise/model/transformer.h"

namespace headwise {

struct SamplingOptions {
  double temperature = 1;  ///< 0 always takes the likeliest token.
  std::int64_t top_k = 0;  ///< Keeps the k likeliest tokens; 0 keeps all.
  double top_p = 1;        ///< Keeps the fewest likeliest tokens whose chances add up to p.
  std::uint64_t seed = 0;

  /// Throws c10::Error, naming the field, if one is out of range.
  void check() const;
};

/// The float64 chances [V] that tokens are drawn with, from logits [V].
at::Tensor sampling_probabilities(const at::Tensor& logits, const SamplingOptions& options);

/// Continues `prompt` by `count` tokens through a key/value cache, calling `on_token` with each
/// until it returns false. The model sees as much of the prompt's end as its context holds, and
/// whenever that is full, its later half becomes the prompt. A decoder answers the prompt instead,
/// within its context, and a label is one token. Throws c10::Error for an empty prompt or a
/// bidirectional model of next tokens.
void generate(Transformer model, std::vector<std::int64_t> prompt, std::int64_t count,
              const SamplingOptions& options, const std::function<bool(std::int64_t)>& on_token);

struct BeamOptions {
  std::int64_t beams = 4;
  std::int64_t tokens = 200;  ///< The most to write.
  std::vector<std::int64_t> end_tokens;
};

/// For each prompt, the continuation with the highest mean log-probability that beam search finds,
/// with its end token if it has one. A search stops when no beam is as good as the `beams` best
/// that have ended, as in `transformers`. The context is used as in `generate`. Throws c10::Error
/// as that does, and for a model of labels.
std::vector<std::vector<std::int64_t>> beam_search(
    Transformer model, const std::vector<std::vector<std::int64_t>>& prompts,
    const BeamOptions& options);

}  // namespace headwise
