// The code of docs/tutorial.md: from dot-product attention to training the four matrices.
#include <headwise/headwise.h>
#include <torch/optim/adam.h>

#include <cmath>
#include <iostream>

namespace {

using headwise::Projection;

/// Prints `found`, and throws unless it is within 0.001 of `expected`.
void expect(const torch::Tensor& found, const torch::Tensor& expected) {
  std::cout << found << "\n\n";
  TORCH_CHECK(found.sizes() == expected.sizes() && found.allclose(expected, 0, 1e-3),
              "the result should be\n", expected);
}

void dot_product() {
  const torch::Tensor q = torch::tensor({{1., 0., 1.}});
  const torch::Tensor k = torch::tensor({{1., 0., 1.}, {0., 1., 0.}, {1., 1., 0.}});
  const torch::Tensor& v = k;
  headwise::DotProductAttention dot_product;
  expect(dot_product->weights(q, k), torch::tensor({{0.665, 0.090, 0.245}}));
  expect(dot_product(q, k, v), torch::tensor({{0.910, 0.335, 0.665}}));

  expect(dot_product->weights(8 * q, k), torch::tensor({{1.000, 0.000, 0.000}}));

  headwise::ScaledDotProductAttention scaled;
  expect(scaled->weights(q, k), torch::tensor({{0.533, 0.168, 0.299}}));
  expect(scaled(q, k, v), (q.mm(k.t()) / std::sqrt(k.size(1))).softmax(-1).mm(v));
}

void one_head() {
  const torch::Tensor x = torch::tensor({{1., 0.}, {0., 1.}, {1., 1.}});
  headwise::AttentionHead head(/*d_k=*/2, /*d_v=*/2, /*d_model=*/2);
  for (const Projection each : {Projection::Query, Projection::Key, Projection::Value}) {
    head->set_weight(each, torch::eye(2));
    head->set_bias(each, torch::zeros(2));
  }
  expect(head(x), torch::tensor({{0.802, 0.599}, {0.599, 0.802}, {0.752, 0.752}}));
}

void two_heads() {
  const torch::Tensor w_q = torch::tensor({{0.1257, -0.1321, -0.7037, -1.2654},
                                           {0.6404, 0.1049, -0.6233, 0.0413},
                                           {-0.5357, 0.3616, -2.3250, -0.2188},
                                           {1.3040, 0.9471, -1.2459, -0.7323}});
  const torch::Tensor w_k = torch::tensor({{-0.5443, -0.3163, 0.9035, 0.0940},
                                           {0.4116, 1.0425, -0.7435, -0.9217},
                                           {-0.1285, 1.3665, -0.4577, 0.2202},
                                           {-0.6652, 0.3515, -1.0096, -0.2092}});
  const torch::Tensor w_v = torch::tensor({{-0.1592, 0.5408, -1.2591, 1.5139},
                                           {0.2147, 0.3554, 1.3459, 0.7813},
                                           {-0.6538, -0.1296, 0.2645, -0.3139},
                                           {0.7840, 1.4934, 1.4580, 1.9603}});
  const torch::Tensor w_o = torch::tensor({{1.8016, 1.3151, 0.3574, -1.2083},
                                           {-0.0045, 0.6565, -1.2884, 0.3951},
                                           {0.4299, 0.6960, -1.1841, -0.6617},
                                           {-0.4364, -1.1698, 1.7394, -0.4959}});

  headwise::PerHeadMultiHeadAttention per_head(/*n_heads=*/2, /*d_k=*/2, /*d_v=*/2, /*d_model=*/4);
  for (const auto& [each, matrix] : {std::pair{Projection::Query, w_q},
                                     {Projection::Key, w_k},
                                     {Projection::Value, w_v},
                                     {Projection::Output, w_o}}) {
    per_head->set_weight(each, matrix.t());
    per_head->set_bias(each, torch::zeros(4));
  }
  const torch::Tensor x = torch::tensor({{1., 0., 1., 0.}, {0., 1., 0., 1.}, {1., 1., 0., 0.}});
  expect(per_head(x), torch::tensor({{0.100, -0.508, 0.157, -2.845},
                                     {0.491, -0.130, 0.162, -2.901},
                                     {0.121, -0.530, 0.417, -2.630}}));

  headwise::MultiHeadAttention fused = headwise::to_fused(per_head);
  expect(fused(x), per_head(x));

  per_head(x).sum().backward();
  fused(x).sum().backward();
  expect(fused->weight_grad(Projection::Query, /*head=*/1),
         per_head->weight_grad(Projection::Query, /*head=*/1));
}

template <class Attention>
torch::Tensor train(Attention attention) {
  torch::manual_seed(1);  // so that both forms see the same batches
  torch::optim::Adam optimizer(attention->parameters(), /*lr=*/0.01);
  torch::Tensor loss;
  for (int step = 0; step < 200; ++step) {
    const torch::Tensor x = torch::randn({32, 10, 16});  // [batch, length, d_model]
    loss = torch::mse_loss(attention(x), x.mean(1, /*keepdim=*/true).expand_as(x));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
  }
  return loss.detach();
}

void training() {
  torch::manual_seed(0);
  const headwise::PerHeadMultiHeadAttention per_head(/*d_model=*/16, /*num_heads=*/4);
  const headwise::MultiHeadAttention fused = headwise::to_fused(per_head);
  expect(train(per_head), torch::tensor(0.));
  expect(train(fused), torch::tensor(0.));

  for (const Projection each :
       {Projection::Query, Projection::Key, Projection::Value, Projection::Output}) {
    expect(fused->weight(each), per_head->weight(each));
  }
}

}  // namespace

int main() {
  dot_product();
  one_head();
  two_heads();
  training();
}
