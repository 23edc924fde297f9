// libFuzzer's entry for each parser, chosen by HEADWISE_FUZZ. A parser may return or throw
// c10::Error; anything else is a finding. scripts/fuzz runs them.
#include <ATen/ops/ones.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <map>

#include "arrays/read_array.h"
#include "headwise/data/corpus.h"
#include "headwise/data/table.h"
#include "headwise/io/safetensors.h"
#include "headwise/recipe/recipe.h"
#include "io/pickled_tensors.h"
#include "text/unicode.h"

namespace {

/// The path of a file in memory that holds `bytes`.
std::string as_file(std::string_view bytes) {
  static const int kFile = memfd_create("input", 0);
  if (ftruncate(kFile, 0) != 0 ||
      pwrite(kFile, bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    std::abort();
  }
  return "/proc/self/fd/" + std::to_string(kFile);
}

void decode_text(std::string_view bytes) {
  headwise::Utf8Stream stream;
  std::string repaired = stream.add(bytes);
  repaired += stream.finish();
  try {
    headwise::text::from_utf8(repaired, "");
  } catch (const c10::Error&) {
    std::abort();  // the stream must give valid UTF-8, whatever it is given
  }
  constexpr std::array kEncodings{"", "", "latin1", "shift_jis", "utf-16", "cp1258"};
  headwise::read_corpus({as_file(bytes)}, kEncodings.at(bytes.size() % kEncodings.size()));
}

/// The zip archive around a pickle is LibTorch's to parse. Each tensor must lie within its storage.
void read_pickle(std::string_view bytes) {
  const auto storage = [](const std::string& /*key*/) { return at::ones({100}, at::kByte); };
  for (const auto& [name, tensor] : headwise::io::pickled_tensors(bytes, storage, "")) {
    std::int64_t last = 0;
    for (std::int64_t dim = 0; tensor.numel() > 0 && dim < tensor.dim(); ++dim) {
      last += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
    if (tensor.numel() > 0 && (tensor.storage_offset() + last + 1) * tensor.element_size() > 100) {
      std::abort();
    }
  }
}

const std::map<std::string, std::function<void(std::string_view)>> kParsers{
    {"safetensors", [](auto bytes) { headwise::load_safetensors(as_file(bytes)); }},
    {"pickle", read_pickle},
    {"npy", [](auto bytes) { headwise::arrays::parse_npy(bytes, ""); }},
    {"table", [](auto bytes) { headwise::arrays::read_array(as_file(bytes), "q"); }},
    {"rows", [](auto bytes) { headwise::read_table(as_file(bytes), headwise::Task::Labels); }},
    {"recipe", [](auto bytes) { headwise::read_recipe(as_file(bytes)); }},
    {"tokenizer",
     [](auto bytes) { headwise::load_tokenizer(as_file(bytes))->encode("ab 12 abab<s>"); }},
    {"text", decode_text}};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const char* const kName = std::getenv("HEADWISE_FUZZ");
  try {
    kParsers.at(kName != nullptr ? kName : "")({data, size});
  } catch (const c10::Error&) {
    return 0;  // a refusal in words
  }
  return 0;
}
