// What each head of a model does with one prompt.
#pragma once

#include <string>
#include <vector>

#include "headwise/train/language_model.h"

namespace headwise::inspect {

/// Beyond these, a page gets too large for a browser.
constexpr std::int64_t kMostTokens = 1024;
constexpr std::int64_t kMostWeights = 64'000'000;

struct HeadSummary {
  std::int64_t layer = 0;
  std::int64_t head = 0;
  double entropy = 0;        // of a query's weights, in nats, averaged over the queries
  double mean_distance = 0;  // in tokens, from a query to what it attends to
  double loss_change = 0;    // when the head is switched off
};

struct Inspection {
  std::vector<std::string> tokens;  // in UTF-8; empty for one that ends inside a character
  at::Tensor weights;               // [layers * H, L, L], on the CPU
  std::vector<HeadSummary> heads;   // in the same order
  std::int64_t heads_per_layer = 0;
  double loss = 0;  // of the prompt's own tokens, or of its answer in a generated task
};

/// For a generated task, an empty prompt is a held-out example, and the model answers one that
/// ends in '>'. Throws if the prompt has nothing to predict, or is over a limit.
Inspection inspect_prompt(const LanguageModel& model, const std::string& prompt);

/// One self-contained HTML page.
std::string to_page(const Inspection& inspection, const std::string& title);

}  // namespace headwise::inspect
