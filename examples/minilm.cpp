// all-MiniLM-L6-v2 from headwise's layers, and then a new head on it: minilm FOLDER DATA RUN
// DATA has token ids [B,L] with 0 for padding, the `states` that transformers gives, and `labels`.
#include <headwise/headwise.h>
#include <headwise/train/trainer.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>

#include <iostream>

namespace {
namespace nn = torch::nn;

struct MiniLm : nn::Module {
  MiniLm() {
    auto options = headwise::TransformerLayerOptions(384, 12).dim_feedforward(1536);
    options.activation(torch::kGELU).activation_dropout(0).layer_norm_eps(1e-12);
    while (layers->size() < 6) {
      layers->push_back(headwise::TransformerEncoderLayer(options));
    }
  }

  torch::Tensor states(const torch::Tensor& ids) {
    torch::Tensor x = norm(words(ids) + places->weight.slice(0, 0, ids.size(1)) + types->weight[0]);
    for (const auto& layer : *layers) {
      x = layer->as<headwise::TransformerEncoderLayer>()->forward(
          x, headwise::AttentionOptions().key_mask(ids != 0));
    }
    return x;
  }

  nn::Embedding words = register_module("word_embeddings", nn::Embedding(30522, 384));
  nn::Embedding places = register_module("position_embeddings", nn::Embedding(512, 384));
  nn::Embedding types = register_module("token_type_embeddings", nn::Embedding(2, 384));
  nn::LayerNorm norm =
      register_module("LayerNorm", nn::LayerNorm(nn::LayerNormOptions({384}).eps(1e-12)));
  nn::ModuleList layers = register_module("layer", nn::ModuleList());
  nn::Linear head = register_module("head", nn::Linear(384, 2));
};

std::string from_bert(std::string name) {
  for (const auto& [theirs, ours] : {std::pair{"encoder.", ""},
                                     {"self.query", "W_q"},
                                     {"self.key", "W_k"},
                                     {"self.value", "W_v"},
                                     {"attention.output.dense", "attention.W_o"},
                                     {"attention.output.LayerNorm", "attention_norm"},
                                     {"intermediate.dense", "mlp_in"},
                                     {"output.dense", "mlp_out"},
                                     {"output.LayerNorm", "mlp_norm"}}) {
    c10::ReplaceAll(name, theirs, ours);
  }
  return name.starts_with("embeddings.") ? name.substr(name.find('.') + 1) : name;
}

}  // namespace

int main(int argc, char** argv) {
  TORCH_CHECK(argc == 4, "usage: minilm FOLDER DATA RUN");
  const auto model = std::make_shared<MiniLm>();
  headwise::load_module(*model, argv[1],
                        {.rename = from_bert,
                         .may_be_missing = {"head"},
                         .may_be_unused = {"pooler", "embeddings.position_ids"}});
  model->eval();
  auto data = headwise::load_tensors(argv[2]);
  const torch::Tensor ids = data["ids"];
  const torch::Tensor error = (model->states(ids) - data["states"]).index({ids != 0});
  std::cout << "largest difference: " << error.abs().max().item<float>() << '\n';

  const auto loss = [&](std::int64_t /*batch*/) {
    return torch::cross_entropy_loss(model->head(model->states(ids).select(1, 0)), data["labels"]);
  };
  headwise::Trainer trainer(
      {.model = model, .loss = loss, .groups = {{model->head->parameters(), 1e-2}}},
      {.steps = 20, .learning_rate = 2e-5, .warmup = 2}, {.directory = argv[3]});
  trainer.run();
  std::cout << "last loss: " << trainer.history().back().loss << '\n';
}
