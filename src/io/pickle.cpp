#include "io/pickle.h"

#include <c10/util/Exception.h>
#include <torch/csrc/jit/serialization/pickler_helper.h>

#include <bit>
#include <cstring>
#include <map>

#include "io/json.h"

namespace headwise::io {
namespace {

constexpr std::int64_t kMostInstructions = 1 << 23;
constexpr std::size_t kLongestText = 4096;

/// The pickle machine: a stack of values, marks in that stack, and a memo of values to use again.
class Unpickler {
 public:
  Unpickler(std::string_view bytes, const std::string& source) : rest_(bytes), source_(source) {}

  Pickle run() {
    for (std::int64_t count = 0; pickle_.root == nullptr; ++count) {
      TORCH_CHECK(count < kMostInstructions, source_, " has a pickle of more than ",
                  kMostInstructions, " instructions");
      const auto op = static_cast<Op>(take(1)[0]);
      require(pushes_a_scalar(op) || builds(op) || moves(op),
              "has an instruction that is not known");
    }
    return std::move(pickle_);
  }

 private:
  using Op = torch::jit::PickleOpCode;
  using Kind = PickleValue::Kind;
  using Values = std::vector<const PickleValue*>;

  bool pushes_a_scalar(Op op) {
    switch (op) {
      case Op::NONE:
        push({});
        break;
      case Op::NEWFALSE:
        push_integer(0);
        break;
      case Op::NEWTRUE:
        push_integer(1);
        break;
      case Op::BININT1:
        push_integer(static_cast<std::int64_t>(number(1)));
        break;
      case Op::BININT2:
        push_integer(static_cast<std::int64_t>(number(2)));
        break;
      case Op::BININT:
        push_signed(4);
        break;
      case Op::LONG1:
        push_signed(number(1));
        break;
      case Op::LONG4:
        push_signed(number(4));
        break;
      case Op::SHORT_BINUNICODE:
      case Op::SHORT_BINSTRING:
        push_text(number(1));
        break;
      case Op::BINUNICODE:
      case Op::BINSTRING:
        push_text(number(4));
        break;
      case Op::BINUNICODE8:
        push_text(number(8));
        break;
      case Op::BINFLOAT:  // the one number that is big-endian
        push({.kind = Kind::Float,
              .text = Json(std::bit_cast<double>(__builtin_bswap64(number(8)))).dump()});
        break;
      case Op::SHORT_BINBYTES:
        push_other(number(1));
        break;
      case Op::BINBYTES:
        push_other(number(4));
        break;
      case Op::BINBYTES8:
        push_other(number(8));
        break;
      default:
        if (static_cast<char>(op) != kByteArray) {
          return false;
        }
        push_other(number(8));
    }
    return true;
  }

  bool builds(Op op) {
    switch (op) {
      case Op::EMPTY_TUPLE:
      case Op::EMPTY_LIST:
      case Op::EMPTY_DICT:
      case Op::EMPTY_SET:
        push_collection({});
        break;
      case Op::TUPLE1:
        push_collection(pop(1));
        break;
      case Op::TUPLE2:
        push_collection(pop(2));
        break;
      case Op::TUPLE3:
        push_collection(pop(3));
        break;
      case Op::TUPLE:
      case Op::FROZENSET:
        push_collection(pop_to_mark());
        break;
      case Op::APPEND:
        add(&PickleValue::items, pop(1));
        break;
      case Op::APPENDS:
      case Op::ADDITEMS:
        add(&PickleValue::items, pop_to_mark());
        break;
      case Op::SETITEM:
        add(&PickleValue::keys_and_values, pop(2));
        break;
      case Op::SETITEMS:
        add(&PickleValue::keys_and_values, pop_to_mark());
        break;
      case Op::GLOBAL: {
        const std::string_view module = line();
        push_global(module, line());
        break;
      }
      case Op::STACK_GLOBAL: {
        const Values names = pop(2);
        push_global(names[0]->text, names[1]->text);
        break;
      }
      case Op::REDUCE:
      case Op::NEWOBJ:
        push_call(pop(2));
        break;
      case Op::NEWOBJ_EX:
        push_call(pop(3));
        break;
      case Op::BUILD: {
        const PickleValue* state = pop(1)[0];
        top().state = state;
        break;
      }
      case Op::BINPERSID:
        push({.kind = Kind::Persistent, .items = pop(1)});
        break;
      default:
        return false;
    }
    return true;
  }

  bool moves(Op op) {
    switch (op) {
      case Op::PROTO:
        take(1);
        break;
      case Op::FRAME:
        take(8);
        break;
      case Op::MARK:
        marks_.push_back(stack_.size());
        break;
      case Op::POP:
        pop(1);
        break;
      case Op::POP_MARK:
        pop_to_mark();
        break;
      case Op::BINPUT:
        remember(number(1));
        break;
      case Op::LONG_BINPUT:
        remember(number(4));
        break;
      case Op::MEMOIZE:
        remember(memo_.size());
        break;
      case Op::BINGET:
        recall(number(1));
        break;
      case Op::LONG_BINGET:
        recall(number(4));
        break;
      case Op::STOP:
        pickle_.root = &top();
        break;
      default:
        return false;
    }
    return true;
  }

  void require(bool holds, const char* fault) const {
    TORCH_CHECK(holds, source_, " is damaged: its pickle ", fault);
  }

  std::string_view take(std::uint64_t count) {
    require(count <= rest_.size(), "ends too early");
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }

  /// Little-endian, of up to 8 bytes.
  std::uint64_t number(std::size_t bytes) {
    std::uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }

  void push(PickleValue value) { stack_.push_back(&pickle_.values.emplace_back(std::move(value))); }
  void push_integer(std::int64_t value) { push({.kind = Kind::Integer, .integer = value}); }
  void push_collection(Values items) {
    push({.kind = Kind::Collection, .items = std::move(items)});
  }

  void push_other(std::uint64_t bytes) {
    take(bytes);
    push({});
  }

  void push_signed(std::uint64_t bytes) {
    if (bytes > sizeof(std::int64_t)) {
      push_other(bytes);
      return;
    }
    const std::uint64_t unused_bits = (64 - 8 * bytes) % 64;
    push_integer(static_cast<std::int64_t>(number(bytes) << unused_bits) >> unused_bits);
  }

  void push_text(std::uint64_t bytes) {
    if (bytes > kLongestText) {
      push_other(bytes);
    } else {
      push({.kind = Kind::Text, .text = std::string(take(bytes))});
    }
  }

  void push_global(std::string_view module, std::string_view name) {
    constexpr std::size_t kLongestName = 100;  // or repeating one would fill the memory
    push({.kind = Kind::Global,
          .text = c10::str(module.substr(0, kLongestName), ".", name.substr(0, kLongestName))});
  }

  void push_call(const Values& parts) {
    push({.kind = Kind::Call, .callable = parts[0], .arguments = parts[1]});
  }

  PickleValue& top() {
    require(!stack_.empty(), "uses a value that it does not have");
    return *stack_.back();
  }

  Values pop(std::size_t count) {
    require(count <= stack_.size(), "uses a value that it does not have");
    Values values(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  Values pop_to_mark() {
    require(!marks_.empty(), "uses a mark that it does not have");
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  void add(Values PickleValue::* list, const Values& values) {
    Values& target = top().*list;
    target.insert(target.end(), values.begin(), values.end());
    require(top().keys_and_values.size() % 2 == 0, "has a key without a value");
  }

  void remember(std::uint64_t index) { memo_[index] = &top(); }

  void recall(std::uint64_t index) {
    require(memo_.contains(index), "uses a value that it does not have");
    stack_.push_back(memo_[index]);
  }

  static constexpr char kByteArray = '\x96';  // of protocol 5, which LibTorch does not list

  std::string_view rest_;
  const std::string& source_;
  Pickle pickle_;
  std::vector<PickleValue*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::uint64_t, PickleValue*> memo_;
};

}  // namespace

Pickle parse_pickle(std::string_view bytes, const std::string& source) {
  return Unpickler(bytes, source).run();
}

}  // namespace headwise::io
