// GPT-2 and Llama checkpoints, as options and names of headwise's one transformer.
#pragma once

#include <string>

#include "headwise/model/transformer_options.h"
#include "headwise/nn/projections.h"
#include "io/json.h"

namespace headwise::tasks {

/// From a `config.json`. Throws, naming the setting, if the transformer cannot follow it.
TransformerOptions hugging_face_options(const io::Json& config, const std::string& source);

/// The same tensors under the transformer's names. One that is not known keeps its name, and so
/// is reported when the result is loaded. A head that should be tied is kept only if it differs
/// from the embedding, which `transformers` then takes to mean that it is not tied.
StateDict from_hugging_face(const StateDict& state, const TransformerOptions& options);

}  // namespace headwise::tasks
