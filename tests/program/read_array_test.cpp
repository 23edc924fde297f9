#include "program/arrays/read_array.h"

#include "support/testing.h"

namespace headwise::test {
namespace {

at::Tensor table(std::string_view text) { return arrays::parse_table(text, "t.csv"); }

TEST(Tables, AreReadAsPeopleSaveThem) {
  const at::Tensor expected = at::tensor({1.5, -2.0, 0.0, 30.0, 4.0, 0.25}).view({3, 2});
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
       }) {
    EXPECT_TRUE(close(table(text), expected, 0)) << text;
  }
  EXPECT_TRUE(close(table("1,0\n0,1\n"), at::eye(2), 0));
  EXPECT_TRUE(holds(table("1,234;0,5"), {1.234, 0.5}, 0));
}

TEST(Tables, ThatCouldBeMisreadAreRefusedWithThePlace) {
  const auto refused = [](const char* text, std::string_view place, std::string_view words) {
    return refuses([&] { table(text); }, {"t.csv", place, words});
  };
  EXPECT_TRUE(refused("1,2\n\n3\n4,5", "line 3, column 2", "ragged"));
  EXPECT_TRUE(refused("1,2\n3,4,5", "line 2, column 3", "ragged"));
  EXPECT_TRUE(refused("1,,2\n3,4,5", "line 1, column 2", "not a number"));
  EXPECT_TRUE(refused("1,x\n3,4", "line 1, column 2", "not a number"));
  EXPECT_TRUE(refused("l,0\n3,4", "line 1, column 1", "not a number"));
  EXPECT_TRUE(refused("#N/A,0\n3,4", "line 1, column 1", "not a number"));
  EXPECT_TRUE(refused("1,2\n3,4\ntotal,6", "line 3, column 1", "not a number"));
  EXPECT_TRUE(refused("a,1\nb,2\nTotal,3", "line 3, column 1", "totals"));
  EXPECT_TRUE(refused("1;2\n3,4", "line 1, column 1", "not a number"));
  EXPECT_TRUE(refused("1;1,234\n2;3", "line 1, column 2", "thousands"));
  EXPECT_TRUE(refused("1.5;2\n3;4,5", "line 2, column 2", "decimal point"));
  EXPECT_TRUE(refused("1,05\n2,50", "line 1, column 2", "semicolons"));
  EXPECT_TRUE(refused("id,x\n7,1\n9,2", "line 2, column 1", "labels or numbers"));
  EXPECT_TRUE(refused("\n\n", "", "no numbers"));
}

TEST(Arrays, AreTypedInlineOrChosenFromAFile) {
  const ScratchFolder folder;
  for (const char* typed : {"1,0;0,1", "1 0; 0 1", "[1 0; 0 1]", "[[1, 0], [0, true]]"}) {
    EXPECT_TRUE(close(arrays::read_array(typed, "q"), at::eye(2), 0)) << typed;
  }
  const std::string file = folder.write("both.json", R"({"q": [1], "other": [[2], [3, 4]]})");
  EXPECT_TRUE(holds(arrays::read_array(file, "q"), {1}));
  EXPECT_TRUE(holds(arrays::read_array(file + ":q", "k"), {1}));
  EXPECT_TRUE(refuses([&] { arrays::read_array(file, "k"); }, {"no array named k", "other"}));
  EXPECT_TRUE(refuses([&] { arrays::read_array(file, "other"); }, {"[1] must be a list of 1"}));
  EXPECT_TRUE(refuses([] { arrays::read_array("1,0;1", "q"); }, {"row 2, column 2"}));
  EXPECT_TRUE(refuses([] { arrays::read_array("absent.csv", "q"); }, {"neither a file"}));
}

TEST(JsonArray, TakesTheWordsThatPythonWritesForNonFiniteNumbers) {
  const ScratchFolder folder;
  const std::string file =
      folder.write("bias.json", R"({"NaN \"Infinity": [0, -Infinity, Infinity, NaN]})");
  const at::Tensor values = arrays::read_array(file + R"(:NaN "Infinity)", "bias");
  EXPECT_TRUE(holds(values.nan_to_num(3, 2, -1), {0, -1, 2, 3}));
  EXPECT_TRUE(holds(arrays::read_array("[[0, -Infinity]]", "bias").exp(), {1, 0}));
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
