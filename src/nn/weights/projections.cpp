#include "headwise/nn/projections.h"

#include <ATen/ops/cat.h>

#include <array>

#include "nn/weights/state.h"

namespace headwise {
namespace {

/// Views of the parameters behind a weight or bias, or behind one head's part of it.
class Pieces {
 public:
  Pieces(Projection projection, bool is_bias, const std::vector<at::Tensor>& parameters,
         std::int64_t heads, std::optional<std::int64_t> head) {
    constexpr std::array kNames{"W_Q", "W_K", "W_V", "W_O"};
    name_ = c10::str(is_bias ? "the bias of " : "", kNames.at(static_cast<int>(projection)));
    TORCH_CHECK(!parameters.empty(), "headwise: this module does not have ", name_);
    for (const at::Tensor& parameter : parameters) {
      views_.push_back(parameter.detach());
    }
    if (!head) {
      return;
    }
    const bool is_output = projection == Projection::Output;
    TORCH_CHECK(!(is_output && is_bias), "headwise: ", name_, " belongs to no head");
    TORCH_CHECK(*head >= 0 && *head < heads, "headwise: ", name_, " has heads 0 to ", heads - 1,
                ", but head ", *head, " was asked for");
    const bool apart = std::ssize(views_) == heads;
    views_ = {apart ? views_[*head] : views_[0].chunk(heads, is_output ? 1 : 0)[*head]};
    name_ += c10::str(" of head ", *head);
  }

  at::Tensor get() const { return at::cat(views_); }

  void set(const at::Tensor& value) const {
    nn::check_state("headwise", {{name_, get()}}, {{name_, value}});
    const auto parts = value.detach().chunk(std::ssize(views_));
    for (std::size_t i = 0; i < views_.size(); ++i) {
      views_[i].copy_(parts[i]);
    }
  }

 private:
  std::string name_;
  std::vector<at::Tensor> views_;
};

template <class Stored>
Pieces weights_of(Projection projection, const Stored& stored, std::optional<std::int64_t> head) {
  return {projection, false, stored.weights, stored.heads, head};
}

template <class Stored>
Pieces biases_of(Projection projection, const Stored& stored, std::optional<std::int64_t> head) {
  return {projection, true, stored.biases, stored.heads, head};
}

}  // namespace

at::Tensor Projections::weight(Projection projection, std::optional<std::int64_t> head) const {
  return weights_of(projection, stored(projection), head).get();
}

void Projections::set_weight(Projection projection, const at::Tensor& weight) {
  weights_of(projection, stored(projection), {}).set(weight);
}

void Projections::set_weight(Projection projection, std::int64_t head, const at::Tensor& weight) {
  weights_of(projection, stored(projection), head).set(weight);
}

at::Tensor Projections::bias(Projection projection, std::optional<std::int64_t> head) const {
  return biases_of(projection, stored(projection), head).get();
}

void Projections::set_bias(Projection projection, const at::Tensor& bias) {
  biases_of(projection, stored(projection), {}).set(bias);
}

void Projections::set_bias(Projection projection, std::int64_t head, const at::Tensor& bias) {
  biases_of(projection, stored(projection), head).set(bias);
}

}  // namespace headwise
