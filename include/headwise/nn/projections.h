// Reading and setting W_Q, W_K, W_V and W_O, in the same way for every module that has them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "headwise/nn/weight_copy.h"

namespace headwise {

enum class Projection : std::uint8_t { Query, Key, Value, Output };

/// Tensors by name, like Python's `state_dict`.
using StateDict = std::map<std::string, at::Tensor>;

/// A weight is [out, in], as in `torch::nn::Linear`: the transpose of the textbook's W in `x W`.
///
///     Projection   whole              one head
///     Query        [H * d_k, E]       [d_k, E]
///     Key          [G * d_k, kdim]    [d_k, kdim]     `head` counts key/value heads
///     Value        [G * d_v, vdim]    [d_v, vdim]     `head` counts key/value heads
///     Output       [E, H * d_v]       [E, d_v]        its bias, [E], belongs to no head
///
/// Getters return copies. Setters copy values of any float type and device into the parameters,
/// so an optimizer that holds them carries on. All throw on a wrong shape or head, or if the
/// module lacks that projection or bias.
class Projections {
 public:
  WeightCopy weight(Projection projection, std::optional<std::int64_t> head = {}) const;
  void set_weight(Projection projection, const at::Tensor& weight);
  void set_weight(Projection projection, std::int64_t head, const at::Tensor& weight);

  WeightCopy bias(Projection projection, std::optional<std::int64_t> head = {}) const;
  void set_bias(Projection projection, const at::Tensor& bias);
  void set_bias(Projection projection, std::int64_t head, const at::Tensor& bias);

  /// Copies of the gradients, in the same shapes. They throw before the first backward pass.
  at::Tensor weight_grad(Projection projection, std::optional<std::int64_t> head = {}) const;
  at::Tensor bias_grad(Projection projection, std::optional<std::int64_t> head = {}) const;

  virtual ~Projections() = default;

 protected:
  /// The parameters that make up a weight or a bias: stacked, they give the whole.
  struct Stored {
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> biases;  // empty without biases
    std::int64_t heads = 1;
  };
  virtual Stored stored(Projection projection) const = 0;
};

}  // namespace headwise
