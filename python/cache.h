// `KeyValueCache`, as a class that Python can hold.
#pragma once

#include <torch/custom_class.h>

#include "headwise/nn/key_value_cache.h"

namespace headwise::python {

struct Cache : torch::CustomClassHolder {
  using Self = const c10::intrusive_ptr<Cache>&;

  explicit Cache(KeyValueCache cache) : tokens(std::move(cache)) {}

  /// `sizes` are the batch, the capacity, the heads, d_k and d_v.
  static c10::intrusive_ptr<Cache> make(c10::IntArrayRef sizes, std::optional<std::int64_t> window,
                                        bool grow, const at::Tensor& like) {
    return c10::make_intrusive<Cache>(KeyValueCache(
        KeyValueCacheOptions(sizes.at(0), sizes.at(1)).window(window).grow(grow), sizes.at(2),
        sizes.at(3), sizes.at(4), like.options().requires_grad(std::nullopt)));
  }

  static void define_in(torch::Library& library) {
    library.class_<Cache>("Cache")
        .def("length", [](Self self) { return self->tokens.length(); })
        .def("capacity", [](Self self) { return self->tokens.capacity(); })
        .def("real_lengths", [](Self self) { return self->tokens.real_lengths().clone(); })
        .def("keys", [](Self self) { return self->tokens.keys(); })
        .def("values", [](Self self) { return self->tokens.values(); })
        .def("select", [](Self self, const at::Tensor& rows) { self->tokens.select(rows); })
        .def("truncate", [](Self self, std::int64_t length) { self->tokens.truncate(length); })
        .def("truncate_each",
             [](Self self, const at::Tensor& lengths) { self->tokens.truncate(lengths); })
        .def("clone", [](Self self) { return c10::make_intrusive<Cache>(self->tokens.clone()); });
    library.def("_make_cache", &make);
  }

  KeyValueCache tokens;
};

}  // namespace headwise::python
