// A small run drafts tokens, and a larger one checks several in each of its calls. The text is just
// what the larger one writes greedily: speculative_decoding SMALL LARGE PROMPT TOKENS
#include <headwise/formats/model_folder.h>
#include <headwise/headwise.h>

#include <iostream>

int main(int argc, char** argv) {
  TORCH_CHECK(argc == 5, "usage: speculative_decoding SMALL LARGE PROMPT TOKENS");
  headwise::LanguageModel small = headwise::load_language_model(argv[1]);
  headwise::LanguageModel large = headwise::load_language_model(argv[2]);  // with the same tokens
  const torch::NoGradGuard no_grad;
  torch::Tensor text = torch::tensor(large.encode_prompt(argv[3])).unsqueeze(0);  // [1,L]
  const std::int64_t end = text.size(1) + std::stoll(argv[4]);

  auto of_small = small.transformer->make_cache(1);
  auto of_large = large.transformer->make_cache(1);
  int calls = 0;
  for (; text.size(1) < end; ++calls) {
    const std::int64_t drafts = std::min<std::int64_t>(4, end - text.size(1) - 1);
    torch::Tensor draft = text;
    while (draft.size(1) < text.size(1) + drafts) {
      const torch::Tensor logits = small.transformer(draft.slice(1, of_small.length()), of_small);
      draft = torch::cat({draft, logits.slice(1, -1).argmax(-1)}, 1);
    }

    // What the larger model would write after the text, and after each of the drafts.
    const torch::Tensor logits = large.transformer(draft.slice(1, of_large.length()), of_large);
    const torch::Tensor wanted = logits.slice(1, -drafts - 1).argmax(-1);
    const torch::Tensor agree = wanted.slice(1, 0, drafts) == draft.slice(1, text.size(1));
    const auto accepted = agree.cumprod(1).sum().item<std::int64_t>();
    text = torch::cat({text, wanted.slice(1, 0, accepted + 1)}, 1);
    of_large.truncate(text.size(1) - 1);
    of_small.truncate(std::min(of_small.length(), text.size(1) - 1));
  }
  std::cout << large.tokenizer->spelled(
                   {text.const_data_ptr<std::int64_t>(), text.const_data_ptr<std::int64_t>() + end})
            << '\n';
  std::cerr << calls << " calls of the larger model\n";
}
