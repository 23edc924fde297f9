#include "headwise/nn/projections.h"

#include <ATen/ops/cat.h>

#include "nn/weights/parts.h"

namespace headwise {
namespace {

using nn::Term;
using Head = std::optional<std::int64_t>;

std::string name_of(Projection projection, Term term, Head head = {}) {
  return c10::str(term == Term::Bias ? "the bias of W_" : "W_",
                  "QKVO"[static_cast<int>(projection)], head ? c10::str(" of head ", *head) : "");
}

WeightCopy copy_of(const Projections& module, Projection projection, Term term, Head head) {
  return WeightCopy(at::cat(nn::parts_of(module, projection, term, head)).detach());
}

void set(const Projections& module, Projection projection, Term term, Head head,
         const at::Tensor& value) {
  const std::string name = name_of(projection, term, head);
  nn::load_parts("headwise", {{name, nn::parts_of(module, projection, term, head)}},
                 {{name, value}});
}

/// A part is a parameter or a view of one, and its gradient is the same view of the parameter's.
at::Tensor gradient_of(const Projections& module, Projection projection, Term term, Head head) {
  nn::Parts parts = nn::parts_of(module, projection, term, head);
  for (at::Tensor& part : parts) {
    const at::Tensor parameter(part.is_view() ? part._base() : part);
    TORCH_CHECK(parameter.grad().defined(), "headwise: ", name_of(projection, term),
                " has no gradient; read it after backward() and before zero_grad()");
    part = parameter.new_empty_strided(parameter.sizes(), parameter.strides())
               .copy_(parameter.grad().detach())
               .as_strided(part.sizes(), part.strides(),
                           part.storage_offset() - parameter.storage_offset());
  }
  return at::cat(parts);
}

}  // namespace

nn::Parts nn::parts_of(const Projections& module, Projection projection, Term term, Head head) {
  const auto [weights, biases, heads] = Storage::of(module, projection);
  const Parts& whole = term == Term::Bias ? biases : weights;
  const std::string name = name_of(projection, term);
  TORCH_CHECK(!whole.empty(), "headwise: this module does not have ", name);
  if (!head) {
    return whole;
  }
  const bool is_output = projection == Projection::Output;
  TORCH_CHECK(!is_output || term != Term::Bias, "headwise: ", name, " belongs to no head");
  TORCH_CHECK(*head >= 0 && *head < heads, "headwise: ", name, " has heads 0 to ", heads - 1,
              ", but head ", *head, " was asked for");
  return {std::ssize(whole) == heads ? whole[*head]
                                     : whole[0].chunk(heads, is_output ? 1 : 0)[*head]};
}

WeightCopy Projections::weight(Projection projection, Head head) const {
  return copy_of(*this, projection, Term::Weight, head);
}

at::Tensor Projections::weight_grad(Projection projection, Head head) const {
  return gradient_of(*this, projection, Term::Weight, head);
}

void Projections::set_weight(Projection projection, const at::Tensor& weight) {
  set(*this, projection, Term::Weight, {}, weight);
}

void Projections::set_weight(Projection projection, std::int64_t head, const at::Tensor& weight) {
  set(*this, projection, Term::Weight, head, weight);
}

WeightCopy Projections::bias(Projection projection, Head head) const {
  return copy_of(*this, projection, Term::Bias, head);
}

at::Tensor Projections::bias_grad(Projection projection, Head head) const {
  return gradient_of(*this, projection, Term::Bias, head);
}

void Projections::set_bias(Projection projection, const at::Tensor& bias) {
  set(*this, projection, Term::Bias, {}, bias);
}

void Projections::set_bias(Projection projection, std::int64_t head, const at::Tensor& bias) {
  set(*this, projection, Term::Bias, head, bias);
}

}  // namespace headwise
