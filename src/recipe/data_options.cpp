#include <c10/util/Exception.h>

#include "headwise/recipe/recipe.h"

namespace headwise {

Head DataOptions::head() const {
  const Head unless_pairs = task == Task::Labels ? Head::Label : Head::NextToken;
  return task == Task::Pairs ? Head::Decoder : unless_pairs;
}

void DataOptions::check() const {
  const DataOptions unset;
  TORCH_CHECK(held_out > 0 && held_out < 1, "data.held_out must be in (0, 1), but is ", held_out);
  TORCH_CHECK(!is_generated() || held_out == unset.held_out,
              "data.held_out is for a text or a table; a generated task holds out a fixed share");
  TORCH_CHECK(is_generated() || symbols == unset.symbols, "data.symbols is for generated tasks");
  TORCH_CHECK(!is_table() || length == 0, "data.length is not for a table, whose rows give it");
  TORCH_CHECK(is_table() || input_tokens == Tokens::Auto, "data.input_tokens is for a table");
  TORCH_CHECK(task == Task::Pairs || answer_tokens == Tokens::Auto,
              "data.answer_tokens is for pairs");
}

}  // namespace headwise
