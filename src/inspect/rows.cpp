#include <ATen/ATen.h>
#include <torch/utils.h>

#include "inspect/inspection.h"

namespace headwise::inspect {
namespace {

std::vector<std::string> labels_of(const tasks::Vocabulary& vocabulary, const at::Tensor& tokens,
                                   const char* boundary) {
  std::vector<std::string> labels;
  for (const at::Tensor& token : tokens[0].cpu().unbind()) {
    const std::string piece = vocabulary.piece(token.item<std::int64_t>());
    labels.push_back(piece.empty() ? boundary : piece);
  }
  return labels;
}

}  // namespace

std::vector<page::Heads> inspect_prompt(const tasks::RowModel& model, const tasks::Answer& answer,
                                        const OnProgress& on_progress) {
  const torch::NoGradGuard no_grad;
  const tasks::RowNetwork& network = *model.network;
  const tasks::RowBatch batch = tasks::batch_of(model, answer);
  check_page_limits(model.recipe.model, std::max(batch.inputs.numel(), batch.targets.numel()),
                    /*parts=*/network.decoder ? 3 : 1);
  const auto loss = [&] {
    return at::cross_entropy_loss(network.forward(batch)[0], batch.targets[0]).item<double>();
  };
  const std::vector<std::string> inputs = labels_of(model.inputs, batch.inputs, "▷");
  page::Heads encoder =
      measured(network.encoder.ptr()->attention_weights(batch.inputs), loss, on_progress,
               [&](std::int64_t layer) -> auto& { return network.encoder->attention(layer); });
  encoder.part = "encoder";
  encoder.queries = inputs;
  if (!network.decoder) {
    return {encoder};
  }

  const at::Tensor given = tasks::RowNetwork::decoder_inputs(batch);
  const auto weights = network.decoder->attention_weights(given, network.encode(batch));
  page::Heads decoder = measured(weights[0], loss, on_progress, [&](std::int64_t layer) -> auto& {
    return network.decoder->block(layer).self_attention();
  });
  decoder.part = "decoder";
  decoder.queries = labels_of(model.answers, given, "▷");
  page::Heads cross = measured(weights[1], loss, on_progress, [&](std::int64_t layer) -> auto& {
    return network.decoder->block(layer).cross_attention();
  });
  cross.part = "cross";
  cross.queries =
      labels_of(model.answers, batch.targets, "◁");  // what each query is about to write
  cross.keys = inputs;
  return {cross, encoder, decoder};
}

}  // namespace headwise::inspect
