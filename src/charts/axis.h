// Maps values onto pixels, and finds round ones for the ticks.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "charts/chart.h"

namespace headwise::charts {

class Axis {
 public:
  Axis(double start, double end, Scale scale) : start_(start), end_(end), scale_(scale) {}

  bool shows(double value) const { return std::isfinite(scaled(value)); }
  void include(double value) {
    least_ = std::min(least_, value);
    most_ = std::max(most_, value);
  }
  /// Widens it to the round values beyond both its ends.
  void round_outwards() {
    if (least_ < most_ && scale_ == Scale::Linear) {
      const double step = even_step();
      least_ = std::floor(least_ / step) * step;
      most_ = std::ceil(most_ / step) * step;
    }
  }
  double pixel(double value) const {
    const double whole = scaled(most_) - scaled(least_);
    return start_ + (end_ - start_) * (whole > 0 ? (scaled(value) - scaled(least_)) / whole : 0.5);
  }

  std::vector<double> ticks() const {
    if (!(least_ < most_)) {
      return least_ == most_ ? std::vector{most_} : std::vector<double>{};
    }
    if (scale_ == Scale::Doubling && most_ >= 2 * least_) {
      return powers_of(2, {1});
    }
    if (scale_ == Scale::Log && most_ >= 10 * least_) {
      return powers_of(10, most_ > 1000 * least_ ? std::vector{1.0} : std::vector{1.0, 2.0, 5.0});
    }
    const double step = even_step();
    std::vector<double> values;
    const double first = std::ceil(least_ / step - kSlack);
    for (int i = 0; i < kMostTicks && first + i <= most_ / step + kSlack; ++i) {
      values.push_back((first + i) * step);
    }
    return values;
  }

 private:
  static constexpr int kMostTicks = 10;
  static constexpr double kSlack = 1e-9;

  double scaled(double value) const { return scale_ == Scale::Linear ? value : std::log(value); }

  /// 1, 2 or 5 times a power of ten.
  double even_step() const {
    const double rough = (most_ - least_) / 8;
    const double unit = std::pow(10, std::floor(std::log10(rough)));
    const std::array<double, 4> factors{1, 2, 5, 10};
    return unit * *std::lower_bound(factors.begin(), factors.end() - 1, rough / unit - kSlack);
  }

  std::vector<double> powers_of(double base, const std::vector<double>& factors) const {
    const auto first = static_cast<int>(std::floor(std::log(least_) / std::log(base)));
    const auto last = static_cast<int>(std::ceil(std::log(most_) / std::log(base)));
    std::vector<double> values;
    for (int power = first; power <= last; power += 1 + (last - first - 1) / kMostTicks) {
      for (const double factor : factors) {
        values.push_back(factor * std::pow(base, power));
      }
    }
    std::erase_if(values, [&](double value) { return value < least_ || value > most_; });
    return values;
  }

  double start_;
  double end_;
  Scale scale_;
  double least_ = std::numeric_limits<double>::infinity();
  double most_ = -std::numeric_limits<double>::infinity();
};

}  // namespace headwise::charts
