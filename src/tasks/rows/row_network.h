#pragma once

#include "headwise/model/transformer.h"
#include "model/decoder.h"
#include "tasks/rows/rows.h"

namespace headwise::tasks {

/// An encoder, and after it a decoder that writes the answer or a linear layer that gives a label.
class RowNetwork : public torch::nn::Module {
 public:
  RowNetwork(TransformerOptions options, const Vocabulary& inputs, const Vocabulary& answers);

  model::Memory encode(const RowBatch& batch) const;
  /// [B,L,answer tokens]: for each target, given the right ones before it. A label has L = 1.
  at::Tensor forward(const RowBatch& batch) const;
  /// What the decoder is given: the boundary, and then the targets but the last.
  static at::Tensor decoder_inputs(const RowBatch& batch);

  std::vector<at::Tensor> hidden_matrices() const;
  void set_backend(Backend backend);

  Transformer encoder{nullptr};
  std::shared_ptr<model::Decoder> decoder;  // one of these two
  torch::nn::Linear classifier{nullptr};
};

}  // namespace headwise::tasks
