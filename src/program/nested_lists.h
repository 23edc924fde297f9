#pragma once

#include <ATen/core/Tensor.h>

#include "io/json.h"

namespace headwise::program {

/// A tensor on the CPU as JSON. A value that JSON cannot hold is written as null.
inline io::Json nested_lists(const at::Tensor& values) {
  if (values.dim() == 1) {
    const at::Tensor row = values.to(at::kDouble).contiguous();
    return std::vector(row.const_data_ptr<double>(), row.const_data_ptr<double>() + row.numel());
  }
  io::Json list = io::Json::array();
  for (const at::Tensor& part : values.unbind()) {
    list.push_back(nested_lists(part));
  }
  return list;
}

}  // namespace headwise::program
