#include "program/flags.h"

#include <ATen/Parallel.h>

#include <cfloat>
#include <charconv>

#include "data/table/records.h"
#include "experiments/training.h"
#include "gpu/runtime.h"
#include "headwise/train/device.h"
#include "io/files.h"
#include "kernel/cpu/machine.h"
#include "program/printing.h"
#include "text/pattern.h"

namespace headwise::program {
namespace {

/// CLI11's own reader would take 010 for an octal number. `rule` completes "must be ...".
template <class Number>
Number decimal_in(const std::string& what, const std::string& text, Number least, Number most,
                  const std::string& rule) {
  Number value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  TORCH_CHECK(error == std::errc() && *end == '\0' && value >= least && value <= most, what,
              " must be ", rule, ", but is '", text, "'");
  return value;
}

}  // namespace

void MachineFlags::declare(CLI::App& parser) {
  parser.add_option("--device", device_, "auto, cpu, cuda or cuda:N")->capture_default_str();
  add_count(parser, "--threads", threads_, "CPU threads; by default, one for each core", 1, 1024);
}

c10::Device MachineFlags::apply() const {
  if (threads_ > 0) {
    at::set_num_threads(static_cast<int>(threads_));
  }
  return select_device(device_);
}

void add_backend(CLI::App& parser, Backend& backend) {
  const auto set = [&backend](const std::string& name) { backend = parse_backend(name); };
  parser.add_option_function<std::string>("--backend", set, "auto, reference, flash or torch")
      ->default_str("auto");
}

void ModelFlags::declare(CLI::App& parser) {
  parser.add_option("model_dir", directory, "A directory from train, or from Hugging Face")
      ->required();
  machine.declare(parser);
  add_backend(parser, backend);
}

LanguageModel ModelFlags::open() const {
  const at::Device device = machine.apply();
  LanguageModel model = load_language_model(directory);
  model.transformer->to(device);
  experiments::use_backend(model, backend);
  return model;
}

void add_data_flags(CLI::App& parser, experiments::DataFiles& files) {
  TableOptions& options = files.options;
  parser.add_option("--text", files.texts, "Text: files, folders, or - for standard input")
      ->type_name("PATH");
  parser.add_option("--encoding", options.encoding,
                    "The encoding of files with no byte order mark");
  CLI::Option* table = parser.add_option("--data", files.table,
                                         "A table in CSV, TSV or JSON, or - for standard input");
  table->type_name("FILE")->excludes("--text");
  const auto set_alike = [&options](const std::string& word) {
    options.alike_labels = word == "merge" ? AlikeLabels::Merged : AlikeLabels::Kept;
  };
  for (CLI::Option* flag :
       {parser
            .add_option("--columns", options.columns,
                        "The input's and the answer's, by heading or from 1")
            ->type_name("A,B")
            ->delimiter(',')
            ->expected(2),
        add_separator(parser, options.separator, ",;\t"),
        add_switch(parser, "headings", options.has_headings,
                   "Whether the first row names the columns"),
        add_count(parser, "--skip", options.skip, "Lines to leave out above the table", 0),
        parser
            .add_option_function<std::string>("--alike-labels", set_alike,
                                              "For labels such as far and Far, or 1 and 1.0")
            ->check(CLI::IsMember({"merge", "keep"}))}) {
    flag->needs(table);
  }
}

CLI::Option* add_separator(CLI::App& parser, char& separator, std::string_view separators) {
  std::map<std::string, char> by_name;
  for (const char each : separators) {
    by_name[data::name_of_separator(each)] = each;
  }
  const auto set = [by_name, &separator](const std::string& name) { separator = by_name.at(name); };
  return parser.add_option_function<std::string>("--separator", set, "Between a table's cells")
      ->check(CLI::IsMember(by_name));
}

CLI::Option* add_type(CLI::App& parser, std::string& name, const std::string& help) {
  return parser.add_option("--dtype", name, help)->check(CLI::IsMember(train::kTypes));
}

CLI::Option* add_switch(CLI::App& parser, const std::string& name, std::optional<bool>& value,
                        const std::string& help) {
  const auto set = [name, &value](std::int64_t count) {
    TORCH_CHECK(count != 0, "give --", name, " or --no-", name, ", not both");
    value = count > 0;
  };
  return parser.add_flag_function(c10::str("--", name, ",!--no-", name), set, help);
}

std::int64_t count_in(const std::string& what, const std::string& text, std::int64_t least,
                      std::int64_t most) {
  return decimal_in(what, text, least, most, c10::str("a whole number from ", least, " to ", most));
}

CLI::Option* add_count(CLI::App& parser, const std::string& name, std::int64_t& value,
                       const std::string& help, std::int64_t least, std::int64_t most) {
  const auto set = [=, &value](const std::string& text) {
    value = count_in(name, text, least, most);
  };
  return parser.add_option_function<std::string>(name, set, help)
      ->type_name("N")
      ->default_str(value >= least ? c10::str(value) : "");
}

CLI::Option* add_amount(CLI::App& parser, const std::string& name, double& value,
                        const std::string& help) {
  const auto set = [=, &value](const std::string& text) {
    value = decimal_in(name, text, 0.0, DBL_MAX, "a number, 0 or more");
  };
  return parser.add_option_function<std::string>(name, set, help)
      ->type_name("X")
      ->default_str(value >= 0 ? c10::str(value) : "");
}

void check_output(const std::filesystem::path& path, const std::string& format,
                  const std::vector<std::string>& inputs) {
  if (path.empty()) {
    return;
  }
  for (const std::string& input : inputs) {
    TORCH_CHECK(!io::is_same_file(path, input), "cannot write ", path.string(),
                ": it is an input of this command");
  }
  const text::Pattern known(
      "(?i)\\.(?:csv|tsv|txt|md|jsonl?|xlsx?|np[yz]|pth?|ckpt|bin|pkl|onnx|gguf|h5|mat|zip|gz|"
      "safetensors|html?|svg|png|jpe?g|gif|webp|bmp|tiff?|eps|pdf)");
  const text::Pattern wanted("(?i)\\." + (format == "html" ? "html?" : format));
  std::error_code reported_below;
  for (const auto& name : {path, std::filesystem::weakly_canonical(path, reported_below)}) {
    const std::string extension = name.extension().string();
    TORCH_CHECK(wanted.matches(extension) || !known.matches(extension), "cannot write ",
                name.string(), ": the output is ", format, ", so give it the extension .", format);
  }
  io::check_writable(path);
}

experiments::Say say_on(std::ostream& stream) {
  return [&stream](const std::string& line) { stream << printable(line) << '\n'; };
}

std::string describe(c10::Device device) {
  if (!device.is_cpu()) {
    return c10::str(device, " (", gpu::properties(device).name, ")");
  }
  const std::string_view target = kernel::simd_target();
  const int threads = at::get_num_threads();
  return c10::str("cpu (", target.starts_with("AVX3") ? "AVX-512" : target, ", ", threads,
                  threads == 1 ? " thread)" : " threads)");
}

}  // namespace headwise::program
