// What each head of a model does with one prompt.
#pragma once

#include <string>

#include "headwise/train/language_model.h"
#include "page/heads.h"
#include "tasks/rows/row_model.h"

namespace headwise::inspect {

/// Takes the share of a part's heads that has been measured.
using OnProgress = std::function<void(double)>;

/// The loss is that of the prompt's own tokens, or of its answer in a generated task. There, an
/// empty prompt is a held-out example, and the model answers one that ends in '>'. Throws if the
/// prompt has nothing to predict, or is over a limit.
page::Heads inspect_prompt(const LanguageModel& model, const std::string& prompt,
                           const OnProgress& on_progress);

/// The encoder; or the cross-attention, the encoder and the decoder. The loss is that of the
/// model's own answer.
std::vector<page::Heads> inspect_prompt(const tasks::RowModel& model, const tasks::Answer& answer,
                                        const OnProgress& on_progress);

/// Throws unless a page can hold that many tokens, in each of the model's `parts`.
void check_page_limits(const TransformerOptions& options, std::int64_t tokens, std::int64_t parts);

/// The heads with these weights, [1,H,L,S] for each layer, and the loss with each switched off.
page::Heads measured(
    const std::vector<at::Tensor>& weights, const std::function<double()>& loss,
    const OnProgress& on_progress,
    const std::function<MultiHeadAttentionBase&(std::int64_t layer)>& attention_of);

}  // namespace headwise::inspect
