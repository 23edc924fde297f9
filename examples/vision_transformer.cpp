// A small vision transformer learns whether a noisy image has a horizontal or a vertical bar. It is
// then saved, and loaded into a new model.
#include <headwise/headwise.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/adam.h>

#include <iostream>

namespace {

constexpr std::int64_t kSide = 16;
constexpr std::int64_t kPatch = 4;
constexpr std::int64_t kPatches = (kSide / kPatch) * (kSide / kPatch);
constexpr std::int64_t kWidth = 32;

struct VisionTransformer : torch::nn::Module {
  VisionTransformer() {
    const auto options = headwise::TransformerLayerOptions(kWidth, /*num_heads=*/4)
                             .dim_feedforward(4 * kWidth)
                             .activation(headwise::Activation::Gelu)
                             .norm_first(true);
    layers->push_back(headwise::TransformerEncoderLayer(options));
    layers->push_back(headwise::TransformerEncoderLayer(options));
  }

  /// [B,side,side] -> [B,2]
  torch::Tensor forward(const torch::Tensor& images) {
    const torch::Tensor patches = images.unfold(1, kPatch, kPatch).unfold(2, kPatch, kPatch);
    const torch::Tensor tokens = embedding(patches.reshape({-1, kPatches, kPatch * kPatch}));
    return head(layers->forward(tokens + positions).mean(1));
  }

  torch::nn::Linear embedding =
      register_module("embedding", torch::nn::Linear(kPatch* kPatch, kWidth));
  torch::Tensor positions =
      register_parameter("positions", 0.02 * torch::randn({kPatches, kWidth}));
  torch::nn::Sequential layers = register_module("layers", torch::nn::Sequential());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, 2));
};

/// Images, and 1 for each whose bar is vertical.
std::pair<torch::Tensor, torch::Tensor> draw_images(std::int64_t count) {
  const torch::Tensor vertical = torch::randint(2, {count}, torch::kLong);
  const torch::Tensor rows = torch::one_hot(torch::randint(kSide, {count}, torch::kLong), kSide);
  const torch::Tensor bars =
      torch::where(vertical.view({-1, 1, 1}) == 1, rows.unsqueeze(1), rows.unsqueeze(2));
  return {bars + 0.2 * torch::randn({count, kSide, kSide}), vertical};
}

}  // namespace

int main() {
  torch::manual_seed(0);
  VisionTransformer trained;
  torch::optim::Adam optimizer(trained.parameters(), /*lr=*/0.003);
  for (int step = 0; step < 200; ++step) {
    const auto [images, labels] = draw_images(32);
    optimizer.zero_grad();
    torch::cross_entropy_loss(trained.forward(images), labels).backward();
    optimizer.step();
  }

  VisionTransformer model;
  headwise::save_module(trained, "vision.safetensors");
  headwise::load_module(model, "vision.safetensors");

  model.eval();
  const auto [images, labels] = draw_images(500);
  const torch::Tensor right = model.forward(images).argmax(-1) == labels;
  const auto accuracy = right.to(torch::kFloat).mean().item<double>();
  std::cout << "accuracy " << accuracy << '\n';
  return accuracy > 0.95 ? 0 : 1;
}
