// A seeded draw of shapes, strides, types and options, and its check against float64.
#pragma once

#include <random>

#include "support/testing.h"

namespace headwise::test {

class RandomCase {
 public:
  using Attend = std::function<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&,
                                          const AttentionOptions&)>;
  struct Sizes {
    std::int64_t batch = 1, heads = 1, kv_heads = 1, queries, keys, key_width, value_width;
  };

  /// Random sizes up to `longest`, with a random mix of options.
  RandomCase(unsigned seed, at::Device device, std::int64_t longest, at::ScalarType type);
  /// The given sizes, with no option.
  RandomCase(const Sizes& sizes, at::Device device, at::ScalarType type = at::kFloat);

  /// The inputs that get a gradient: q, k, v, and perhaps the biases and sinks.
  std::vector<at::Tensor> trainables() const;
  /// Runs `attend` with the same dropout seed each time.
  at::Tensor run(const Attend& attend) const;
  /// Holds the output and every gradient of `attend` to the float64 reference.
  void check(const Attend& attend) const;

  at::Tensor q, k, v, grad_out;
  AttentionOptions options;

 private:
  std::int64_t draw(std::int64_t least, std::int64_t most);
  bool one_in(std::int64_t n) { return draw(1, n) == 1; }
  at::Tensor strided(std::vector<std::int64_t> sizes, at::ScalarType type);
  void draw_inputs(const Sizes& n, at::ScalarType type);
  void draw_options(const Sizes& n, at::ScalarType type);

  std::mt19937_64 random_;
  at::Device device_;
};

/// The output plus the sine of each query's log-sum-exp, so that both count in every check.
at::Tensor attention_and_lse(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const AttentionOptions& options);

/// The tangent of `attention`, or of that, as each trainable input moves along its own cosine.
at::Tensor tangent_of_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                AttentionOptions options);
at::Tensor tangent_with_lse(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            AttentionOptions options);

}  // namespace headwise::test
