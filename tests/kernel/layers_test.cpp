// The kernels of the layers around attention, against float64 on every SIMD target.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernel/case.h"
#include "kernel/cpu/activation/activation.h"
#include "kernel/cpu/loss/cross_entropy.h"
#include "kernel/cpu/norm/norm.h"
#include "kernel/cpu/product/product.h"
#include "kernel/targets.h"
#include "support/sample.h"

namespace headwise::kernel::test {
namespace {

using Floats = std::vector<float>;

Floats drawn(Case& c, std::int64_t length, float step, float centre = 0) {
  Floats values(length);
  std::ranges::generate(values, [&] { return centre + step * static_cast<float>(c.draw(-9, 9)); });
  return values;
}

float element_of(const Factor& f, std::int64_t i, std::int64_t j) {
  return f.data[f.transposed ? j * f.stride + i : i * f.stride + j];
}

/// Any side may be the long one, and a long depth is summed in parts.
MatrixProduct product_of_any_shape(Case& c, unsigned seed) {
  const auto size = [&](unsigned turn) { return c.draw(1, seed % 4 == turn ? 700 : 70); };
  MatrixProduct product{seed % 3 == 1 ? c.draw(1, 5) : size(0), size(1), size(2)};
  product.a = c.one_in(2) ? Factor{{}, product.depth, false} : Factor{{}, product.rows, true};
  product.b = c.one_in(2) ? Factor{{}, product.columns, false} : Factor{{}, product.depth, true};
  return product;
}

TEST_P(Kernel, MultipliesMatricesOfAnySizeAndOrder) {
  for (const unsigned seed : sampled_seeds(100)) {
    Case c(seed);
    MatrixProduct product = product_of_any_shape(c, seed);
    const std::int64_t columns = product.columns;
    const Floats a = drawn(c, product.rows * product.depth, 1);  // integers, whose sums are exact
    const Floats b = drawn(c, product.depth * columns, 1);
    const Floats bias = drawn(c, columns, 1);
    const Floats addend = drawn(c, product.rows * columns, 1);
    Floats out(addend.size(), kNaN);
    product.a.data = a.data();
    product.b.data = b.data();
    product.bias = c.one_in(2) ? bias.data() : nullptr;
    product.addend = c.one_in(2) ? addend.data() : nullptr;
    product.c = out.data();
    product.finish = [&](Range run) {
      std::for_each_n(&out[run.begin], run.size(), [](float& value) { value = 2 * value + 1; });
    };
    multiply(product, c.one_in(2) ? threads(c.draw(1, 4)) : backwards(c.draw(1, 4)));

    for (std::int64_t i = 0; i < std::ssize(out); ++i) {
      float expected = (product.bias != nullptr ? bias[i % columns] : 0) +
                       (product.addend != nullptr ? addend[i] : 0);
      for (std::int64_t k = 0; k < product.depth; ++k) {
        expected += element_of(product.a, i / columns, k) * element_of(product.b, k, i % columns);
      }
      ASSERT_EQ(out[i], 2 * expected + 1) << "seed " << seed << ", element " << i;
    }
  }
}

TEST_P(Kernel, RoundsAProductAlikeWhoeverTakesItsTasks) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    Case c(seed);
    MatrixProduct product = product_of_any_shape(c, seed);
    const Floats a = drawn(c, product.rows * product.depth, 0.1F);
    const Floats b = drawn(c, product.depth * product.columns, 0.1F);
    product.a.data = a.data();
    product.b.data = b.data();
    const auto result_with = [&](const Workers& workers) {
      Floats out(product.rows * product.columns);
      product.c = out.data();
      multiply(product, workers);
      return out;
    };
    EXPECT_EQ(result_with(threads(3)), result_with(backwards(3))) << "seed " << seed;
  }
}

TEST_P(Kernel, SumsRowsOfAnyNumberAndWidth) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    Case c(seed);
    const std::int64_t rows = c.draw(1, seed % 2 == 0 ? 20 : 900);
    const std::int64_t width = c.draw(1, 70);
    const Floats x = drawn(c, rows * width, 1);
    Floats expected(width);
    for (std::int64_t i = 0; i < rows * width; ++i) {
      expected[i % width] += x[i];
    }
    Floats sums(width, kNaN);
    sum_rows(x.data(), rows, width, sums.data(), threads(2));
    EXPECT_EQ(sums, expected) << "seed " << seed;
  }
}

/// The values and the slopes of a curve at `x`.
std::pair<Floats, Floats> along(Curve curve, const Floats& x) {
  Floats values = x;
  Floats slopes(x.size(), -2);
  activate({curve, values.data(), nullptr, values.data()}, {0, std::ssize(x)});
  activate({curve, x.data(), slopes.data(), slopes.data()}, {0, std::ssize(x)});
  std::ranges::for_each(slopes, [](float& slope) { slope /= -2; });
  return {values, slopes};
}

TEST_P(Kernel, GeluAndItsDerivativeMatchFloat64) {
  Floats x{0, 1e-30F, -1e-30F, 1e19F, -1e19F, 3e38F, -3e38F};
  for (int i = -20'000; i <= 20'000; ++i) {
    x.push_back(static_cast<float>(i) / 1333);
  }
  x.push_back(kNaN);  // in the last, partial vector
  const auto [values, slopes] = along(Curve::Gelu, x);

  constexpr double kRounding = 3 * 0x1p-23;
  for (std::size_t i = 0; i + 1 < x.size(); ++i) {
    const double t = x[i];
    const double distribution = std::erfc(-t / std::numbers::sqrt2) / 2;
    const double density = std::exp(-t * t / 2) / std::sqrt(2 * std::numbers::pi);
    ASSERT_NEAR(values[i], t * distribution, kRounding * std::abs(t)) << t;
    ASSERT_NEAR(slopes[i], distribution + t * density, kRounding) << t;
  }
  EXPECT_TRUE(std::isnan(values.back()) && std::isnan(slopes.back()));
}

TEST_P(Kernel, ReluAndItsSquareAreExactAndKeepNaN) {
  const Floats x{-3, 0, 0.5, 3};
  EXPECT_EQ(along(Curve::Relu, x), std::pair(Floats{0, 0, 0.5, 3}, Floats{0, 0, 1, 1}));
  EXPECT_EQ(along(Curve::SquaredRelu, x), std::pair(Floats{0, 0, 0.25, 9}, Floats{0, 0, 1, 6}));
  for (const Curve curve : {Curve::Relu, Curve::SquaredRelu}) {
    EXPECT_TRUE(std::isnan(along(curve, {kNaN}).first[0]));
  }
}

std::vector<double> normed_in_float64(std::vector<double> row, bool centers, double epsilon) {
  const auto width = static_cast<double>(row.size());
  const double mean = centers ? std::reduce(row.begin(), row.end()) / width : 0;
  std::ranges::for_each(row, [&](double& x) { x -= mean; });
  const double variance = std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / width;
  std::ranges::for_each(row, [&](double& x) { x /= std::sqrt(variance + epsilon); });
  return row;
}

void check_norm(std::int64_t rows, std::int64_t width, bool centers) {
  Case c(width);
  const Floats x = drawn(c, rows * width, 0.25F, 3);
  const Floats addend = drawn(c, rows * width, 0.125F);
  const Floats grad_out = drawn(c, rows * width, 0.1F);
  const Floats grad_residual = drawn(c, rows * width, 0.1F);
  const Floats weight = drawn(c, width, 0.1F);
  const Floats bias = drawn(c, width, 0.1F);
  Floats sum(x.size(), kNaN);
  Floats out = sum;
  Floats grad_x = sum;
  Floats grad_weight(width, kNaN);
  Floats grad_bias = grad_weight;
  std::vector<Moments> moments(rows);
  const RowNorm norm{rows, width, centers, 0.25F, weight.data(), moments.data()};
  normalize(norm, NormForward{x.data(), addend.data(), bias.data(), sum.data(), out.data()},
            threads(2));
  normalize(norm,
            NormBackward{sum.data(), grad_out.data(), grad_residual.data(), grad_x.data(),
                         grad_weight.data(), grad_bias.data()},
            threads(2));

  std::vector<double> of_weight(width);
  std::vector<double> of_bias(width);
  for (std::int64_t first = 0; first < rows * width; first += width) {
    const std::vector<double> row(sum.begin() + first, sum.begin() + first + width);
    const std::vector<double> y = normed_in_float64(row, centers, norm.epsilon);
    for (std::int64_t j = 0; j < width; ++j) {
      ASSERT_EQ(sum[first + j], x[first + j] + addend[first + j]);
      ASSERT_NEAR(out[first + j], y[j] * weight[j] + bias[j], 2e-6);
      of_weight[j] += grad_out[first + j] * y[j];
      of_bias[j] += grad_out[first + j];
    }
    // One element of each row, by finite differences.
    const std::int64_t moved = c.draw(0, width - 1);
    const auto loss_at = [&](double step) {
      std::vector<double> nearby = row;
      nearby[moved] += step;
      nearby = normed_in_float64(nearby, centers, norm.epsilon);
      std::ranges::transform(nearby, weight, nearby.begin(), std::multiplies());
      return std::inner_product(nearby.begin(), nearby.end(), &grad_out[first], 0.0);
    };
    ASSERT_NEAR(grad_x[first + moved],
                (loss_at(1e-5) - loss_at(-1e-5)) / 2e-5 + grad_residual[first + moved], 2e-6);
  }
  for (std::int64_t j = 0; j < width; ++j) {
    ASSERT_NEAR(grad_weight[j], of_weight[j], 1e-6 * static_cast<double>(rows));
    ASSERT_NEAR(grad_bias[j], of_bias[j], 1e-6 * static_cast<double>(rows));
  }
}

TEST_P(Kernel, NormsMatchFloat64OnBothSidesOfEveryWidthEdge) {
  for (const std::int64_t width : {1, 3, 4, 7, 8, 15, 16, 17, 33, 130}) {
    for (const bool centers : {true, false}) {
      SCOPED_TRACE(testing::Message() << "width " << width << ", centers " << centers);
      check_norm(width > 100 ? 201 : 11, width, centers);
    }
  }
}

TEST_P(Kernel, CrossEntropyMatchesFloat64) {
  for (const std::int64_t classes : {1, 3, 8, 16, 17, 65, 1000}) {
    Case c(classes);
    const std::int64_t rows = 30;
    Floats logits = drawn(c, rows * classes, 0.7F, -200);  // far below an empty lane's 0
    std::vector<std::int64_t> targets(rows);
    std::ranges::generate(targets, [&] { return c.one_in(5) ? -100 : c.draw(0, classes - 1); });
    const CrossEntropy loss{rows, classes, logits.data(), targets.data()};
    Floats gradient(logits.size(), kNaN);
    loss_gradient(loss, 0.5F, gradient.data(), threads(2));

    double expected = 0;
    for (std::int64_t row = 0; row < rows; ++row) {
      const float* own = &logits[row * classes];
      const double sum = std::accumulate(own, own + classes, 0.0,
                                         [](double all, double x) { return all + std::exp(x); });
      expected += targets[row] < 0 ? 0 : std::log(sum) - own[targets[row]];
      for (std::int64_t j = 0; j < classes; ++j) {
        const double slope = std::exp(double{own[j]}) / sum - (j == targets[row] ? 1 : 0);
        ASSERT_NEAR(gradient[row * classes + j], targets[row] < 0 ? 0 : slope / 2, 3e-7);
      }
    }
    EXPECT_NEAR(summed_loss(loss, threads(2)), expected, 1e-6 * rows) << classes;
  }
}

}  // namespace
}  // namespace headwise::kernel::test
