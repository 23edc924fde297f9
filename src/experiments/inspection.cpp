#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "experiments/prompts.h"
#include "model/head_scores.h"
#include "nn/evaluation_mode.h"

namespace headwise::experiments {
namespace {

void check_page_limits(const TransformerOptions& options, std::int64_t tokens) {
  const auto by_weights = static_cast<std::int64_t>(
      std::sqrt(page::kMostWeights / (options.attention_modules() * options.heads)));
  const std::int64_t most = std::min({options.context, page::kMostTokens, by_weights});
  TORCH_CHECK(tokens <= most, "the prompt has ", tokens,
              " tokens, but the limit for this model is ", most, " (its context is ",
              options.context, "; a page holds up to ", page::kMostTokens, " tokens and ",
              page::kMostWeights, " weights)");
}

std::vector<std::string> labels_of(const at::Tensor& row, const Tokenizer& tokenizer,
                                   const char* boundary) {
  std::vector<std::string> labels;
  for (const at::Tensor& token : row.flatten().unbind()) {
    const std::string piece = tokenizer.decode(token.item<std::int64_t>());
    labels.push_back(piece.empty() ? boundary : piece);
  }
  return labels;
}

/// [modules,H]
at::Tensor losses_with_each_head_off(const Transformer& model, const std::function<double()>& loss,
                                     const OnProgress& on_progress) {
  const std::int64_t heads = model->options.heads;
  at::Tensor losses = at::empty({model->options.attention_modules(), heads}, at::kDouble);
  for (std::int64_t i = 0; i < losses.numel(); ++i) {
    MultiHeadAttentionBase& attention = model->attention(i / heads);
    const at::Tensor own = attention.head_gate();
    switch_off(model, i / heads, i % heads);
    losses.view(-1)[i] = loss();
    attention.set_head_gate(own);
    on_progress(static_cast<double>(i + 1) / static_cast<double>(losses.numel()));
  }
  return losses;
}

}  // namespace

at::Tensor probe_tokens(const LanguageModel& model) {
  constexpr std::int64_t kRandomRows = 4;
  constexpr std::int64_t kLongestSpan = 32;
  const Recipe& recipe = model.recipe;
  if (recipe.data.task == Task::Induction) {
    const std::shared_ptr<Dataset> data = generated_dataset(recipe, at::kCPU);
    const std::int64_t rows = std::min(model::kScoredSequences, data->held_out_sequences);
    return data->held_out(at::arange(rows)).inputs;
  }
  const std::int64_t choices = model.tokenizer->size();
  const std::int64_t span = std::min({kLongestSpan, choices, recipe.model.context / 2});
  if (recipe.data.is_table() || span == 0) {
    return {};
  }
  const at::Generator fixed = at::make_generator<at::CPUGeneratorImpl>(0);
  return at::ones({kRandomRows, choices})
      .multinomial(span, /*replacement=*/false, fixed)
      .repeat({1, 2});
}

void switch_off(const Transformer& model, std::int64_t layer, std::int64_t head) {
  const std::int64_t layers = model->options.attention_modules();
  const std::int64_t heads = model->options.heads;
  TORCH_CHECK(layer < layers && head < heads, "the model has no head ", layer, ".", head,
              ": it has layers 0 to ", layers - 1, " and heads 0 to ", heads - 1);
  MultiHeadAttentionBase& attention = model->attention(layer);
  const at::Tensor own = attention.head_gate();
  attention.set_head_gate((own.defined() ? own.cpu() : at::ones({heads})) *
                          (at::arange(heads) != head));
}

std::vector<page::Heads> inspect(const LanguageModel& model, const Batch& example,
                                 const OnProgress& on_progress) {
  Transformer transformer = model.transformer;
  check_page_limits(transformer->options,
                    std::max(example.inputs.numel(), example.targets.numel()));
  TORCH_CHECK((example.targets != Batch::kNoTarget).any().item<bool>(),
              "the prompt has no answer to score");
  const nn::EvaluationMode evaluating(*transformer);
  const Batch batch =
      example.each([&](const at::Tensor& x) { return x.to(transformer->device()); });
  const auto loss = [&] {
    const at::Tensor logits = transformer(batch.inputs, batch.key_mask, batch.answer);
    return at::cross_entropy_loss(logits[0], batch.targets[0]).item<double>();
  };
  const double whole = loss();
  const at::Tensor changes = losses_with_each_head_off(transformer, loss, on_progress) - whole;
  const auto weights = transformer->attention_weights(batch.inputs, batch.key_mask, batch.answer);
  const std::int64_t layers = transformer->options.layers;
  const auto part = [&](std::int64_t index, const char* name, std::vector<std::string> queries,
                        std::vector<std::string> keys = {}) {
    return page::Heads{at::cat(at::TensorList(weights).slice(index * layers, layers)).cpu(),
                       std::move(queries),
                       std::move(keys),
                       whole,
                       changes.narrow(0, index * layers, layers),
                       name};
  };
  const auto inputs = labels_of(example.inputs, *model.tokenizer, "▷");
  if (!example.answer.defined()) {
    page::Heads heads = part(0, model.answer_tokenizer ? "encoder" : "", inputs);
    heads.probe = probe_tokens(model);
    if (heads.probe.defined()) {
      const model::HeadScores scores = model::head_scores(transformer, heads.probe);
      heads.induction = scores.induction;
      heads.previous_token = scores.previous_token;
    }
    return {heads};
  }
  // A query of cross-attention is named by what it is about to write.
  return {part(2, "cross", labels_of(example.targets, model.written(), "◁"), inputs),
          part(0, "encoder", inputs),
          part(1, "decoder", labels_of(example.answer, model.written(), "▷"))};
}

std::vector<at::Tensor> attention_matrices(const Transformer& transformer) {
  std::vector<at::Tensor> matrices;
  for (const Projection projection :
       {Projection::Query, Projection::Key, Projection::Value, Projection::Output}) {
    std::vector<at::Tensor> all(transformer->options.attention_modules());
    for (std::int64_t i = 0; i < std::ssize(all); ++i) {
      all[i] = transformer->attention(i).weight(projection).cpu().flatten();
    }
    matrices.push_back(at::cat(all));
  }
  return matrices;
}

}  // namespace headwise::experiments
