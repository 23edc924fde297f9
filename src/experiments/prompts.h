// What a model makes of a prompt. A piece that it never saw is left out, with a warning.
#pragma once

#include "experiments/data_source.h"
#include "page/heads.h"

namespace headwise::experiments {

struct SampleRequest {
  std::string prompt;
  std::optional<std::int64_t> tokens;  // by default 200, or all of an answer
  std::string stop;                    // it ends just before this text
  SamplingOptions sampling;
  bool asks_to_sample = false;  // otherwise an answer is greedy
  std::int64_t beams = 0;       // with any, it searches and does not sample
};

/// Throws if the model cannot write, or not as its `generation_config.json` asks.
void check_can_write(const LanguageModel& model);

/// Makes `prompt` what the model is given. Returns the most tokens that it may write to that.
std::int64_t prepare_prompt(const LanguageModel& model, std::string& prompt);

/// A text with its continuation, a question with its answer, an answer alone, or a label with its
/// probability. It comes piece by piece, until `on_text` returns false.
void write_sample(const LanguageModel& model, SampleRequest request,
                  const std::function<bool(const std::string&)>& on_text);

/// The prompt as a batch of one row on the CPU, with its own next tokens or the model's answer as
/// the targets. An empty one is a held-out example of a task, or of a table if the model's `folder`
/// has any. For a text it is a row of `probe_tokens`.
Batch example_for(const LanguageModel& model, const std::string& prompt,
                  const std::filesystem::path& folder, const Say& say);

/// int64 [B,L] on the CPU, on which heads are scored: held-out sequences of the induction task, and
/// for other models random tokens that come twice. Undefined if the model cannot take such a row.
at::Tensor probe_tokens(const LanguageModel& model);

/// Multiplies a head's gate by 0. `layer` counts as `Transformer::attention` does.
void switch_off(const Transformer& model, std::int64_t layer, std::int64_t head);

/// What each head does with an example of one row, and the loss with each switched off. A decoder
/// gives three parts: the cross-attention, the encoder and the decoder. Throws if the example has
/// nothing to predict, or is too long for a page.
std::vector<page::Heads> inspect(const LanguageModel& model, const Batch& example,
                                 const OnProgress& on_progress);

/// W_Q, W_K, W_V and W_O: for each, those of all layers in one flat tensor.
std::vector<at::Tensor> attention_matrices(const Transformer& transformer);

/// Lines that show something of what the model has learned from `data`.
std::string examples_of(const LanguageModel& model, const Dataset& data);

}  // namespace headwise::experiments
