#include <torch/library.h>

#include "headwise/page/attention_page.h"

namespace headwise::python {
namespace {

std::string page_operator(const at::Tensor& weights, const std::vector<std::string>& tokens,
                          const std::vector<std::string>& key_tokens, const std::string& title) {
  return attention_page(weights, tokens,
                        AttentionPageOptions().key_tokens(key_tokens).title(title));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(headwise, library) {
  library.def("_attention_page(Tensor weights, str[] tokens, str[] key_tokens, str title) -> str",
              &page_operator);
}

}  // namespace headwise::python
