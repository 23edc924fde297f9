#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

#include "io/json.h"

namespace headwise::program {

/// A tensor on the CPU as JSON. What is not finite is "Infinity", "-Infinity" or "NaN".
inline io::Json nested_lists(const at::Tensor& values) {
  io::Json list = io::Json::array();
  if (values.dim() == 1) {
    const at::Tensor row = values.to(at::kDouble).contiguous();
    for (const double x : at::ArrayRef(row.const_data_ptr<double>(), row.numel())) {
      const char* infinity = x > 0 ? "Infinity" : "-Infinity";
      list.push_back(std::isfinite(x) ? io::Json(x) : io::Json(std::isnan(x) ? "NaN" : infinity));
    }
    return list;
  }
  for (const at::Tensor& part : values.unbind()) {
    list.push_back(nested_lists(part));
  }
  return list;
}

}  // namespace headwise::program
