#include "arrays/read_array.h"

#include <fstream>

#include "support/testing.h"

namespace headwise::test {
namespace {

arrays::Array saved_as(std::string_view text, const arrays::TableOptions& options = {}) {
  const ScratchFolder folder;
  return arrays::read_array(folder.write("t.csv", text), "q", options);
}

at::Tensor table(std::string_view text) { return saved_as(text).values; }

at::Tensor given(const std::string& argument, const std::string& role = "q") {
  return arrays::read_array(argument, role).values;
}

testing::AssertionResult refused(const char* text, std::string_view place, std::string_view words) {
  return refuses([&] { table(text); }, {"t.csv", place, words}) << "\n" << text;
}

at::Tensor three_rows() { return at::tensor({1.5, -2.0, 0.0, 30.0, 4.0, 0.25}).view({3, 2}); }

TEST(Tables, AreReadAsPeopleSaveThem) {
  for (const char* text : {
           "1.5,-2\n0,30\n4,0.25",
           "1.5, -2,\n\n0, 3e1,\n,,\n+4, .25,\n",
           "1,5;-2\n0;30\n4;0,25\n",
           "sep=;\n1.5;-2\n0;30\n4;0.25\n",
           "1,5\t\u22122\n0\t30\n4\t0,25\n",
           "  1.5   -2\n  0     30\n  4   0.25\n",
           "1,5 -2\n0 30\n4 0,25\n",
           "\"1,5\",-2\n0,30\n4,\"0,25\"\n",
           "# saved by numpy\n1.5 -2\n0 30\n4 0.25\n",
           "Queries, run 3 of 5\n\nx,y\n1.5,-2\n0,30\n4,0.25\n",
           "Layer 1 queries\n1.5 -2\n0 30\n4 0.25\n",
           "token,d0,d1\nthe,1.5,-2\n\"big, red\",0,30\n猫,4,0.25\n",
           "x,y,token,note\n1.5,-2,the,ok\n0,30,big,ok\n4,0.25,cat,ok\n",
           "q1 1.5 -2\nq2 0 30\nq3 4 0.25\n",
           ",0,1\n0,1.5,-2\n1,0,30\n2,4,0.25\n",
           "\"V1\" \"V2\"\n\"1\" 1.5 -2\n\"2\" 0 30\n\"3\" 4 0.25\n",
           "id;x;y\n1;1,5;-2\n2;0;30\n3;4;0,25\n",
           ",,\n,1.5,-2\n,0,30\n,4,0.25\n",
           "```csv\n1.5,-2\n0,30\n4,0.25\n```\n",
           "1.5,–2\n0,30\n4,0.25\n",
           "1.5\u00a0—2\n0\u00a030\n4\u00a00.25\n",
           "piece,x,y\nwalk,1.5,-2\n##ed,0,30\n!,4,0.25\n",
           "#tag 1.5 -2\n##s 0 30\n[SEP] 4 0.25\n",
           "token,x,y\n\",\",1.5,-2\n1984,0,30\n-,4,0.25\n",
           "| x | y |\n|--:|:-:|\n| 1.5 | -2 |\n| 0 | 30 |\n| 4 | 0.25 |\n",
           "| | 1 | 2 |\n|-|-|-|\n| the | 1.5 | -2 |\n| old | 0 | 30 |\n| cat | 4 | 0.25 |\n",
           "x | y\n--- | ---\n1.5 | -2\n0 | 30\n4 | 0.25\n",
           "     0      1\n0  1.5  -2.00\n1  0.0  30.00\n2  4.0   0.25\n",
           "     [,1]  [,2]\n[1,]  1.5 -2.00\n[2,]  0.0 30.00\n[3,]  4.0  0.25\n",
           "\"\",\"V1\",\"V2\"\n\"1\",1.5,-2\n\"2\",0,30\n\"3\",4,0.25\n",
           " 1.5000 -2.0000\n 0.0000 30.0000\n 4.0000  0.2500\n[ CPUFloatType{3,2} ]\n",
           "idx,x,y\n0,1.5,-2\n1,0,30\n2,4,0.25\n",
           "１．５，－２\n０，３０\n４，０．２５\n",
       }) {
    EXPECT_TRUE(close(table(text), three_rows(), 0)) << text;
  }
  EXPECT_TRUE(close(table("1,0\n0,1\n"), at::eye(2), 0));
  EXPECT_TRUE(holds(table("1,234;0,5"), {1.234, 0.5}, 0));
}

TEST(Tables, ThatCouldBeMisreadAreRefusedWithThePlace) {
  EXPECT_TRUE(refused("1,2\n\n3\n4,5", "line 3, column 2", "ragged"));
  EXPECT_TRUE(refused("1,2\n3,4,5", "line 2, column 3", "ragged"));
  EXPECT_TRUE(refused("1,,2\n3,4,5", "line 1, column 2", "not a number"));
  EXPECT_TRUE(refused("1,x\n3,4", "line 1, column 2", "not a number"));
  EXPECT_TRUE(refused("l,7\n3,4", "line 1, column 1", "not a number"));
  EXPECT_TRUE(refused("#N/A,0\n3,4", "line 1, column 1", "not a number"));
  EXPECT_TRUE(refused("1,2\n3,4\ntotal,6", "line 3, column 1", "not a number"));
  EXPECT_TRUE(refused("a,1\nb,2\nTotal,3", "line 3, column 1", "totals"));
  EXPECT_TRUE(refused("1;2\n3,4", "by semicolons", "--separator"));
  EXPECT_TRUE(refused("1;1,234\n2;3", "line 1, column 2", "thousands"));
  EXPECT_TRUE(refused("1.5;2\n3;4,5", "line 2, column 2", "decimal point"));
  for (const char* one_column : {"1,05\n2,50", "x\n1,5\n2,5", "1,5\n2,25", "1,5\n-0,5"}) {
    EXPECT_TRUE(refused(one_column, "decimals", "--separator"));
  }
  EXPECT_TRUE(refused("0,1,2\n1.5,2,3\n", "numbers or headings", "--skip"));
  EXPECT_TRUE(refused("0\n1.5\n2.5\n", "numbers or headings", "--skip"));
  EXPECT_TRUE(refused("name,0,1\nthe,1.5,2\n", "numbers or headings", "--skip"));
  EXPECT_TRUE(refused("token,1,2\nthe,1.5,2\n", "numbers or headings", "--skip"));
  EXPECT_TRUE(refused("\"A title\"\n1.5,2\n3,4\n", "labels or numbers", "--labels"));
  EXPECT_TRUE(refused("step,x\n0,1.5\n1,2.5\n", "labels or numbers", "--labels"));
  EXPECT_TRUE(refused("1,2\n3,4\n\nSource: a book\n", "line 4", ""));
  EXPECT_TRUE(refused("id,x\n7,1\n9,2", "line 2, column 1", "labels or numbers"));
  EXPECT_TRUE(refused("\n\n", "", "no numbers"));
}

TEST(Tables, NeverLoseWhatCouldBeANumberOrAMissingOne) {
  for (const std::string cell : {"NA", "n/a", "null", "#DIV/0!", "####", "¾", "5%", "$3", "2kg"}) {
    const std::string pair = c10::str(cell, ',', cell);
    for (const std::string& text :
         {pair + "\n1,2\n3,4\n", "1,2\n" + pair + "\n3,4\n", "1,2\n3,4\n\n" + pair,
          c10::str("1,2,", cell, "\n3,4,", cell), c10::str(cell, ",1,2\n", cell, ",3,4"),
          "word,x,y\nthe," + pair + "\nold,1,2\ncat,3,4"}) {
      EXPECT_TRUE(refused(text.c_str(), "line ", "not a number"));
    }
  }
  EXPECT_TRUE(refused("1,2 metres\n3,4 metres\n", "line 1, column 2", "not a number"));
  EXPECT_TRUE(refused("| 5 | 6 |\n|---|---|\n| 3 | 4 |\n", "line 2", "not a number"));
  EXPECT_TRUE(refused(",x,y,z\n0,1,2,\n1,3,4,\n", "line 2, column 4", "not a number"));
  EXPECT_TRUE(refused("word,x,y\nthe,,\nold,1,2\n", "line 2, column 2", "not a number"));
}

TEST(Tables, NameWhatTheyLeaveOutAndTakeFlagsForTheRest) {
  const arrays::Array read = saved_as("Keys\n\nword,x,note\nthe,1,ok\ncat,2,new\n");
  EXPECT_EQ(c10::Join("; ", read.notes),
            R"(left out line 1: "Keys"; left out line 3: "word,x,note"; )"
            R"(left out column 1: ["the","cat"]; left out column 3: ["ok","new"])");
  EXPECT_EQ(read.labels, (std::vector<std::string>{"the", "cat"}));
  EXPECT_TRUE(saved_as("1,2\n\n3,4\n").notes.empty());

  EXPECT_TRUE(holds(saved_as("id,x\n7,1\n9,2", {.labels = 1}).values, {1, 2}));
  EXPECT_TRUE(holds(saved_as("id,x\n7,1\n9,2", {.labels = 0}).values, {7, 1, 9, 2}));
  EXPECT_TRUE(holds(saved_as("2023,2024\n1,2", {.skip = 1}).values, {1, 2}));
  EXPECT_TRUE(holds(saved_as("1,5\n2,5", {.separator = ';'}).values, {1.5, 2.5}));
  EXPECT_EQ(saved_as("caf\xE9,1\nth\xE9,2", {.encoding = "latin1"}).labels[0], "café");
  EXPECT_TRUE(refused("the,1\ncaf\xE9,2", "line 2", "--encoding"));
  EXPECT_TRUE(holds(saved_as("0,1\n1,0", {.skip = 0}).values, {0, 1, 1, 0}));
  EXPECT_TRUE(holds(saved_as("1,5\n2,25", {.separator = ','}).values, {1, 5, 2, 25}));
}

TEST(Tables, ThatPeopleSavedComeOutRight) {
  const io::Json cases = io::Json::parse(std::ifstream(HEADWISE_TESTS "/arrays/matrices.json"));
  ASSERT_FALSE(cases.empty());
  for (const io::Json& each : cases) {
    const std::string text = each["text"];
    EXPECT_TRUE(each["right"] == "refused" ? refused(text.c_str(), "line ", "")
                                           : close(table(text), given(each["right"].dump()), 0))
        << text;
  }
}

TEST(Arrays, AreReadAsLibTorchPrintsThem) {
  torch::manual_seed(0);
  for (const std::vector<std::int64_t>& shape : std::vector<std::vector<std::int64_t>>{
           {}, {5}, {3, 1}, {1, 30}, {3, 25}, {2, 3, 4}, {2, 1, 2, 21}}) {
    for (const double scale : {1.0, 1e-3, 1e3, 1e-9}) {
      for (const at::Tensor& x :
           {at::randn(shape) * scale, at::randint(-9, 200, shape, at::kLong)}) {
        const std::string text = c10::str(x);
        EXPECT_TRUE(close(table(text), x.to(at::kDouble), x.is_floating_point() ? 1e-3 * scale : 0))
            << text;
        EXPECT_TRUE(given(text).equal(table(text)));
      }
    }
  }
  EXPECT_TRUE(refused(" 1 2\n[ CPUFloatType{2,2} ]", "", "not the whole print"));
}

TEST(Arrays, AreReadAsPythonPrintsThemAndAsPeopleWriteThem) {
  for (const char* text : {
           "[[ 1.5  -2.  ]\n [ 0.   30.  ]\n [ 4.    0.25]]",
           "array([[ 1.5 , -2.  ],\n       [ 0.  , 30.  ],\n       [ 4.  ,  0.25]], dtype=float32)",
           "tensor([[1.5, -2.], [0., 3.0e+01], [4., .25]], device='cuda:0', grad_fn=<MmBackward0>)",
           "Parameter containing:\ntensor([[1.5, -2], [0, 30], [4, 0.25]], requires_grad=True)",
           "np.array([[1.5, -2], [0, 30], [4, .25]], dtype=np.float64)",
           "import torch\nQ = torch.tensor([\n  [1.5, -2],  # the\n  [0, 30],\n  [4, 0.25],\n])",
           "K = np.array([[9]])\nQ = np.array(((1.5, -2), (0, 30), (4, 0.25)))\nprint(Q)",
           "[1.5 -2; 0 30; 4 0.25]",
       }) {
    EXPECT_TRUE(close(table(text), three_rows(), 0)) << text;
    EXPECT_TRUE(close(given(text), three_rows(), 0)) << text;
  }
  EXPECT_TRUE(holds(given("np.array([0, -np.inf, -float('inf')])").exp(), {1, 0, 0}));
  EXPECT_TRUE(holds(given("[[ True False]]"), {1, 0}));
  EXPECT_TRUE(refused("[[1 2 ... 9]\n [1 2 ... 9]]", "line 1", "leaves numbers out"));
  for (const char* changed : {"np.array([[1, 2]]).T", "np.array([[1, 2]]) / 2", "[[1 - 2, 3]]",
                              "[[1, 2 -3]]", "-np.array([[1, 2]])", "[[1, 2]] * 2"}) {
    EXPECT_TRUE(refused(changed, "line 1", ""));
  }
}

TEST(Arrays, AreTypedInlineOrChosenFromAFile) {
  const ScratchFolder folder;
  for (const char* typed : {"1,0;0,1", "1 0; 0 1", "[1 0; 0 1]", "[[1, 0], [0, true]]"}) {
    EXPECT_TRUE(close(given(typed), at::eye(2), 0)) << typed;
  }
  const std::string file = folder.write("both.json", R"({"q": [1], "other": [[2], [3, 4]]})");
  EXPECT_TRUE(holds(given(file), {1}));
  EXPECT_TRUE(holds(given(file + ":q", "k"), {1}));
  EXPECT_TRUE(refuses([&] { arrays::read_array(file, "k"); }, {"no array named k", "other"}));
  EXPECT_TRUE(refuses([&] { arrays::read_array(file, "other"); }, {"[1] must be a list of 1"}));
  EXPECT_TRUE(refuses([] { arrays::read_array("1,0;1", "q"); }, {"line 2, column 2"}));
  EXPECT_TRUE(refuses([] { arrays::read_array("absent.csv", "q"); }, {"neither a file"}));
}

TEST(JsonArray, TakesTheWordsThatPythonWritesForNonFiniteNumbers) {
  const ScratchFolder folder;
  const std::string file =
      folder.write("bias.json", R"({"NaN \"Infinity": [0, -Infinity, Infinity, NaN]})");
  const at::Tensor values = given(file + R"(:NaN "Infinity)", "bias");
  EXPECT_TRUE(holds(values.nan_to_num(3, 2, -1), {0, -1, 2, 3}));
  EXPECT_TRUE(holds(given("[[0, -Infinity]]", "bias").exp(), {1, 0}));
}

TEST(Npy, TrustsNothingInAFile) {
  const auto refused = [](const std::string& type, const std::string& shape,
                          std::string_view words) {
    const std::string header =
        "{'descr': " + type + ", 'fortran_order': False, 'shape': " + shape + "}";
    const std::string bytes =
        c10::str("\x93NUMPY\1", '\0', static_cast<char>(header.size()), '\0', header, "12345678");
    return refuses([&] { arrays::parse_npy(bytes, "a.npy"); }, {"a.npy", words});
  };
  EXPECT_TRUE(refused("'<f4'", "(3,)", "needs 12 bytes"));
  EXPECT_TRUE(refused("'<f4'", "(4611686018427387904, 8)", "impossibly large"));
  EXPECT_TRUE(refused("'<f4'", "(99999999999999999999,)", "impossibly large"));
  EXPECT_TRUE(refused("'<f4'", "(-2,)", "lacks a shape"));
  EXPECT_TRUE(refused("'|O'", "(1,)", "not a real number"));
  EXPECT_TRUE(refused("[('a', '<f4')]", "(2,)", "plain type"));
}

}  // namespace
}  // namespace headwise::test
