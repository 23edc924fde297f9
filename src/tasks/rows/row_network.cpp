#include "tasks/rows/row_network.h"

#include <ATen/ATen.h>

#include "nn/linear.h"

namespace headwise::tasks {

RowNetwork::RowNetwork(TransformerOptions options, const Vocabulary& inputs,
                       const Vocabulary& answers) {
  TransformerOptions of_encoder = options;
  of_encoder.vocab_size = inputs.size();
  of_encoder.tied = true;  // and so with no head, which it would not use
  encoder = register_module("encoder", Transformer(of_encoder));
  if (answers.cut() == Cut::Whole) {
    classifier =
        register_module("classifier", nn::make_linear(options.width, answers.size(), true));
  } else {
    options.vocab_size = answers.size();
    decoder = register_module("decoder", std::make_shared<model::Decoder>(options));
  }
}

model::Memory RowNetwork::encode(const RowBatch& batch) const {
  return {encoder->hidden_states(batch.inputs, batch.real).back(), batch.real};
}

at::Tensor RowNetwork::forward(const RowBatch& batch) const {
  const model::Memory memory = encode(batch);
  if (decoder) {
    return decoder->forward(decoder_inputs(batch), memory);
  }
  const at::Tensor real = memory.real.unsqueeze(-1);
  const at::Tensor mean = (memory.states * real).sum(1, /*keepdim=*/true) / real.sum(1, true);
  return nn::project(classifier, mean);
}

at::Tensor RowNetwork::decoder_inputs(const RowBatch& batch) {
  return at::constant_pad_nd(batch.targets.clamp_min(Vocabulary::kBoundary), {1, -1},
                             Vocabulary::kBoundary);
}

std::vector<at::Tensor> RowNetwork::hidden_matrices() const {
  std::vector<at::Tensor> matrices = encoder->hidden_matrices();
  if (decoder) {
    std::ranges::copy(decoder->hidden_matrices(), std::back_inserter(matrices));
  }
  return matrices;
}

void RowNetwork::set_backend(Backend backend) {
  encoder->set_backend(backend);
  if (decoder) {
    decoder->backend = backend;
  }
}

}  // namespace headwise::tasks
