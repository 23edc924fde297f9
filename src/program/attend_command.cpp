#include <ATen/ATen.h>

#include <iostream>
#include <regex>

#include "arrays/read_array.h"
#include "headwise/io/safetensors.h"
#include "os/memory.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/matrices.h"

namespace headwise::program {
namespace {

class AttendCommand {
 public:
  void declare(CLI::App& parser) {
    const auto add_array = [&](const std::string& name, const char* help) {
      const auto keep = [this, name](const std::string& argument) { arguments_[name] = argument; };
      return parser.add_option_function<std::string>("--" + name, keep, help)->type_name("MATRIX");
    };
    const auto add_number = [&]<class T>(const char* name, std::optional<T>& into,
                                         const char* help) {
      parser.add_option_function<T>(name, [&into](T value) { into = value; }, help);
    };
    CLI::Option* x = add_array("x", "Tokens, for multi-head attention over them in place of --q");
    add_array("q", "Queries: a file, FILE:NAME, or rows such as \"1,0;0,1\"")->excludes(x);
    add_array("k", "Keys; by default the queries")->excludes(x);
    add_array("v", "Values; by default the keys")->excludes(x);
    for (const char* name : {"wq", "wk", "wv"}) {
      x->needs(add_array(name, "As in X W: the heads' columns side by side, or a matrix for each")
                   ->needs(x));
    }
    add_array("wo", "Multiplies the concatenated heads")->needs(x);
    add_count(parser, "--heads", heads_, "By default 1, or as many as the matrices have")->needs(x);
    add_number("--scale", options_.scale(),
               "By default 1/sqrt(D); 1 is plain dot-product attention");
    parser.add_flag("--causal", options_.causal(), "Hides later keys");
    add_number("--query-offset", options_.query_offset(),
               "The first query's position; by default S - L");
    add_number("--window", options_.window(), "Hides keys this far away or more");
    add_array("mask", "1 where a query may attend to a key, else 0");
    add_array("key-mask", "1 for each real key, and 0 for padding");
    add_array("segments", "A whole number for each token, which sees only its equals");
    add_array("query-segments", "The queries' own numbers, beside the keys' --segments");
    add_array("key-ranges", "A row for each query: the begin and the end of each range it sees");
    add_array("relative-bias", "A row for each head, added by distance from -N to N");
    add_array("bias", "Added to the scores; -inf hides");
    add_array("alibi", "A slope for each head");
    add_number("--softcap", options_.softcap(), "Bounds the scores");
    add_array("sinks", "A logit for each head");
    add_amount(parser, "--dropout", dropout_, "The share of weights dropped");
    add_count(parser, "--seed", seed_, "Chooses which", 0, INT64_MAX)->needs("--dropout");
    parser.add_option("--backend", backend_, "auto, reference, torch, or flash (in float32)")
        ->capture_default_str();
    parser
        .add_option("--vary", changes_,
                    "Replaces a row, counted from 0, and shows before and after")
        ->type_name("q|k|v|x:ROW=NUMBERS");
    add_count(parser, "--decimals", decimals_, "Digits after the point", 0, 17);
    parser.add_flag("--json", json_, "Prints every step as JSON, in full precision")
        ->excludes("--decimals");
    parser.add_option("--out", out_, "Also writes every step as safetensors")->type_name("FILE");
    declare_table_flags(parser);
  }

  void run() {
    options_.backend(parse_backend(backend_)).dropout(dropout_);
    const bool has_heads = arguments_.contains("x");
    TORCH_CHECK(has_heads || arguments_.contains("q"),
                "give the queries with --q, or tokens with --x");
    const StateDict inputs =
        has_heads ? read_tokens_and_matrices() : read_queries_keys_and_values();
    const at::Tensor& q = inputs.at(has_heads ? "x" : "q");
    constexpr std::int64_t kBytesPerScore = 100;  // several steps, as tensors and as text
    const std::int64_t queries =
        q.numel() / std::max<std::int64_t>(q.size(-1), 1) * (has_heads ? heads_ : 1);
    os::check_fits_in_memory(
        static_cast<double>(kBytesPerScore * queries * (has_heads ? q : inputs.at("k")).size(-2)),
        "showing every score", "");
    read_tensor_options(q.dim() == 2);
    for (const CLI::Option* flag : table_flags_) {
      TORCH_CHECK(flag->count() == 0 || has_read_a_table_, flag->get_name(),
                  " is for a table, but no matrix was given as one");
    }
    check_output(out_, "safetensors", files_read_);

    const auto steps_for = [&](const StateDict& given) {
      return has_heads ? experiments::multi_head_steps(given, options_, seed_)
                       : experiments::attention_steps(given, options_, seed_);
    };
    const experiments::AttentionSteps before = steps_for(inputs);
    const auto after = changes_.empty() ? experiments::AttentionSteps() : steps_for(varied(inputs));
    if (!out_.empty()) {
      StateDict tensors;
      for (const auto& [prefix, steps] : {std::pair{"", &before}, {"after.", &after}}) {
        for (const auto& step : *steps) {
          tensors[prefix + step.key] = step.values;
        }
      }
      save_safetensors(out_, tensors);
    }
    json_ ? print_json(before, after)
          : print_steps(before, after, labels_, static_cast<int>(decimals_));
  }

 private:
  using Names = std::vector<std::string>;

  void print_json(const experiments::AttentionSteps& before,
                  const experiments::AttentionSteps& after) const {
    io::Json json;
    for (const auto& step : before) {
      json[step.key] = nested_lists(step.values);
    }
    for (const auto& step : after) {
      json["after"][step.key] = nested_lists(step.values);
    }
    for (const auto& [name, list] :
         {std::pair{"query_labels", &labels_.queries}, {"key_labels", &labels_.keys}}) {
      if (!list->empty()) {
        json[name] = *list;
      }
    }
    std::cout << io::printable_json(json) << '\n';
  }

  void declare_table_flags(CLI::App& parser) {
    table_flags_ = {
        add_separator(parser, table_.separator, ",;\t| "),
        add_count(parser, "--skip", table_.skip, "The lines above the first row of numbers", 0),
        add_count(parser, "--labels", table_.labels, "The columns before the first number", 0),
        parser.add_option("--encoding", table_.encoding, "Of a file with no byte order mark")};
    for (CLI::Option* flag : table_flags_) {
      flag->group("For a table that could be read in two ways");
    }
  }

  StateDict read_queries_keys_and_values() {
    StateDict inputs{{"q", at::atleast_2d(array("q", &labels_.queries))}};
    const bool has_keys = arguments_.contains("k");
    labels_.keys = has_keys ? Names() : labels_.queries;
    inputs["k"] = has_keys ? at::atleast_2d(array("k", &labels_.keys)) : inputs["q"];
    Names of_values;
    inputs["v"] = arguments_.contains("v") ? at::atleast_2d(array("v", &of_values)) : inputs["k"];
    labels_.keys = labels_.keys.empty() ? of_values : labels_.keys;
    return inputs;
  }

  /// W_Q, W_K and W_V become [H,E,width].
  StateDict read_tokens_and_matrices() {
    const at::Tensor x = at::atleast_2d(array("x", &labels_.queries));
    TORCH_CHECK(x.dim() == 2, "--x must have a row for each token, but is ", x.sizes());
    labels_.keys = labels_.queries;
    StateDict inputs{{"x", x}};
    for (const char* name : {"wq", "wk", "wv"}) {
      const at::Tensor w = at::atleast_2d(array(name));
      const std::int64_t own_heads = w.dim() == 3 ? std::max<std::int64_t>(w.size(0), 1) : 1;
      heads_ = heads_ > 0 ? heads_ : own_heads;
      const bool divides =
          w.dim() == 2 ? w.size(1) % heads_ == 0 : w.dim() == 3 && w.size(0) == heads_;
      TORCH_CHECK(divides && w.size(-2) == x.size(1), "--", name, " must be [", x.size(1),
                  ", a multiple of ", heads_, "] or [", heads_, ", ", x.size(1),
                  ", any], for this --x and --heads, but is ", w.sizes());
      inputs[name] = w.dim() == 3 ? w : w.unflatten(1, {heads_, -1}).transpose(0, 1);
    }
    if (arguments_.contains("wo")) {
      const at::Tensor w = inputs["wo"] = at::atleast_2d(array("wo"));
      const std::int64_t rows = heads_ * inputs["wv"].size(2);
      TORCH_CHECK(w.dim() == 2 && w.size(0) == rows, "--wo must have ", rows,
                  " rows, one for each column of the concatenated heads, but is ", w.sizes());
    }
    return inputs;
  }

  /// Undefined if the flag was not given.
  at::Tensor array(const std::string& flag, Names* labels = nullptr) {
    const auto argument = arguments_.find(flag);
    if (argument == arguments_.end()) {
      return {};
    }
    std::string name = flag;
    std::ranges::replace(name, '-', '_');
    const arrays::Array read = arrays::read_array(argument->second, name, table_);
    for (const std::string& note : read.notes) {
      TORCH_WARN(read.file.empty() ? "--" + flag : read.file, ": ", note);
    }
    files_read_.push_back(read.file);
    has_read_a_table_ = has_read_a_table_ || read.is_table;
    if (labels != nullptr) {
      *labels = read.labels;
    }
    const bool in_float32 =
        options_.backend() == Backend::Flash && !flag.ends_with("segments") && flag != "key-ranges";
    return read.values.to(in_float32 ? at::kFloat : at::kDouble);
  }

  void read_tensor_options(bool one_sequence) {
    const auto as_list = [](const at::Tensor& x, bool wanted) {  // a row or a column of a table
      return x.defined() && wanted &&
                     (x.dim() < 2 || x.numel() == x.size(0) || x.numel() == x.size(1))
                 ? x.flatten()
                 : x;
    };
    const auto as_matrix = [](const at::Tensor& x) { return x.defined() ? at::atleast_2d(x) : x; };
    const auto exactly = [&](const char* flag, at::ScalarType type, const char* rule) {
      const at::Tensor x = array(flag);
      TORCH_CHECK(!x.defined() || x.to(type).eq(x).all().item<bool>(), "--", flag,
                  " must hold only ", rule);
      return x.defined() ? x.to(type) : x;
    };
    at::Tensor ranges = as_matrix(exactly("key-ranges", at::kLong, "whole numbers"));
    if (ranges.defined() && ranges.dim() == 2) {
      TORCH_CHECK(ranges.size(1) % 2 == 0,
                  "--key-ranges needs a begin and an end for each range, but has ", ranges.size(1),
                  " columns");
      ranges = ranges.unflatten(1, {-1, 2});
    }
    options_.key_ranges(ranges)
        .query_segments(
            as_list(exactly("query-segments", at::kLong, "whole numbers"), one_sequence))
        .relative_bias(as_matrix(array("relative-bias")))
        .mask(as_matrix(
            exactly("mask", at::kBool, "0 and 1; numbers to add to the scores go in --bias")))
        .key_mask(as_list(exactly("key-mask", at::kBool, "0 and 1"), one_sequence))
        .segments(as_list(exactly("segments", at::kLong, "whole numbers"), one_sequence))
        .bias(as_matrix(array("bias")))
        .alibi(as_list(array("alibi"), true))
        .sinks(as_list(array("sinks"), true));
  }

  /// Only the named matrix changes, even where another defaulted to it.
  StateDict varied(StateDict inputs) const {
    for (const std::string& change : changes_) {
      const std::string target = change.substr(0, std::min<std::size_t>(change.find('='), 20));
      std::smatch parts;
      TORCH_CHECK(std::regex_match(target, parts, std::regex(R"(([qkvx]):(\d{1,9}))")) &&
                      target != change && inputs.contains(parts[1]),
                  "--vary takes q, k or v, or x if that is given, then a row and its numbers, as "
                  "in q:0=0,1, but got '",
                  change, "'");
      const at::Tensor matrix = inputs[parts[1]] = inputs[parts[1]].clone();
      const std::int64_t row = std::stoi(parts[2]);
      const at::Tensor numbers =
          arrays::parse_inline(change.substr(target.size() + 1), "--vary").values;
      TORCH_CHECK(row < matrix.size(-2) && numbers.sizes() == at::IntArrayRef({1, matrix.size(-1)}),
                  "--vary ", change, ": ", parts[1], " has rows 0 to ", matrix.size(-2) - 1,
                  ", of ", matrix.size(-1), " numbers each");
      matrix.select(-2, row).copy_(numbers[0]);
    }
    return inputs;
  }

  std::map<std::string, std::string> arguments_;
  arrays::TableOptions table_;
  std::vector<CLI::Option*> table_flags_;
  bool has_read_a_table_ = false;
  std::vector<std::string> files_read_;
  Labels labels_;
  std::int64_t heads_ = 0;
  AttentionOptions options_;
  std::string backend_ = "auto";
  double dropout_ = 0;
  std::int64_t seed_ = 0;
  std::vector<std::string> changes_;
  std::int64_t decimals_ = 4;
  bool json_ = false;
  std::string out_;
};

}  // namespace

const Command kAttendCommand{
    declare_and_run<AttendCommand>, "attend",
    "Works attention out step by step, for small matrices",
    "  headwise attend --q \"1,0;0,1;1,1\" --vary q:0=0,1\n"
    "  headwise attend --q q.csv --k k.npy --v all.safetensors:v --causal --json"};

}  // namespace headwise::program
