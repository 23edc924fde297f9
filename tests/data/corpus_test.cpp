#include "headwise/data/corpus.h"

#include "support/testing.h"
#include "text/unicode.h"

namespace headwise::test {
namespace {

using namespace std::string_literals;

std::string characters_of(const Corpus& corpus) {
  return c10::Join("", dynamic_cast<const PieceTokenizer&>(*corpus.tokenizer).pieces());
}

std::string text_of(const Corpus& corpus) {
  const std::u32string characters = text::from_utf8(characters_of(corpus), "");
  const at::Tensor tokens = corpus.tokens.to(at::kLong);
  std::u32string text;
  for (const std::int64_t token :
       std::span(tokens.const_data_ptr<std::int64_t>(), tokens.numel())) {
    text += characters.at(token);
  }
  return text::to_utf8(text);
}

std::string utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(ReadCorpus, GivesTheSameTextForEveryEncodingAndLineEnd) {
  const ScratchFolder folder;
  const std::string text = "the café\n猫 😀\n\nend\n";
  const Corpus plain = read_corpus({folder.write("plain", text)});
  EXPECT_EQ(characters_of(plain), "\n acdefhnté猫😀");
  const std::u16string windows = u"the café\r\n猫 😀\r\n\r\nend\r\n";
  for (const std::string& bytes :
       {text, "\xEF\xBB\xBF" + text, "the café\r猫 😀\r\r\nend\n"s,
        utf16(u"\uFEFF" + windows, false), utf16(u"\uFEFF" + windows, true)}) {
    const Corpus corpus = read_corpus({folder.write("variant", bytes)});
    EXPECT_EQ(text_of(corpus), text);
    EXPECT_EQ(corpus.fingerprint, plain.fingerprint);
  }
  EXPECT_NE(read_corpus({folder.write("other", "the cafe\n猫 😀\n\nend\n")}).fingerprint,
            plain.fingerprint);
}

TEST(ReadCorpus, ReadsOtherEncodingsOnlyWhereTheyAreNamed) {
  const ScratchFolder folder;
  const std::filesystem::path latin = folder.write("latin", "un caf\xE9 noir");
  EXPECT_EQ(text_of(read_corpus({latin}, "latin-1")), "un café noir");
  EXPECT_EQ(text_of(read_corpus({folder.write("sjis", "\x94\x4C")}, "shift_jis")), "猫");
  EXPECT_TRUE(refuses([&] { read_corpus({latin}, "utf-8"); }, {"latin", "line 1", "--encoding"}));
  const auto stray =
      folder.write("stray", "é\r\né\nun caf\xE9 de la gare, et les enfants de la rue");
  EXPECT_TRUE(refuses([&] { read_corpus({stray}); }, {"line 3", "UTF-8", "--encoding"}));
  const auto unmarked = folder.write("unmarked", utf16(u"café", false));
  EXPECT_TRUE(refuses([&] { read_corpus({unmarked}); }, {"line 1", "--encoding"}));
  EXPECT_EQ(text_of(read_corpus({unmarked}, "utf-16le")), "café");
  EXPECT_TRUE(refuses([&] { read_corpus({latin}, "klingon"); }, {"klingon", "unknown"}));
}

TEST(ReadCorpus, JoinsCharactersAndLineEndsThatItsPiecesCutInTwo) {
  const ScratchFolder folder;
  std::string bytes;
  std::string expected;
  for (int i = 0; i < 300000; ++i) {  // 7 bytes each, so the cuts fall at every place in turn
    bytes += "😀a\r\n";
    expected += "😀a\n";
  }
  EXPECT_TRUE(text_of(read_corpus({folder.write("long", bytes)})) == expected);
  EXPECT_TRUE(
      refuses([&] { read_corpus({folder.write("bad", bytes + "\xFF")}); }, {"line 300001"}));
}

TEST(ReadCorpus, WidensItsTokensAsTheVocabularyGrows) {
  const ScratchFolder folder;
  std::u32string text;
  for (const auto& [distinct, type] :
       {std::pair{200, at::kByte}, {3000, at::kShort}, {40000, at::kInt}}) {
    for (int i = 0; i < 100000; ++i) {
      text += static_cast<char32_t>(0x2A000 - i % distinct);
    }
    const Corpus corpus = read_corpus({folder.write("wide", text::to_utf8(text))});
    EXPECT_EQ(corpus.tokens.scalar_type(), type);
    EXPECT_TRUE(text_of(corpus) == text::to_utf8(text));
  }
}

TEST(ReadCorpus, TakesFoldersInOrderWithoutHiddenFiles) {
  const ScratchFolder folder;
  folder.write("books/b.txt", "two\n");
  folder.write("books/a/first.txt", "one");
  folder.write("books/empty.txt", "");
  folder.write("books/.git/index", "\0\0\0"s);
  EXPECT_EQ(text_of(read_corpus({folder / "books", folder.write("c", "three")})),
            "one\ntwo\nthree");
}

TEST(ReadCorpus, StaysInItsFolderAndLeavesOutWhatIsNoText) {
  const ScratchFolder folder;
  folder.write("books/a.txt", "one");
  folder.write("books/run/metrics.jsonl", "{}");
  folder.write("elsewhere/b.txt", "two");
  std::filesystem::create_directory_symlink(folder / "elsewhere", folder / "books/linked");
  std::filesystem::create_directory_symlink(folder / "books", folder / "elsewhere/back");
  std::filesystem::create_symlink(folder / "elsewhere/b.txt", folder / "books/b.txt");
  std::filesystem::create_directory_symlink(folder / "books", folder / "books/again");
  std::filesystem::create_symlink(folder.write("books/.store/c", "three"), folder / "books/c.txt");
  folder.write("books/Thumbs.db", "\xD0\xCF\x11\xE0");
  folder.write("books/Desktop.ini", "[.ShellClassInfo]");
  const auto is_run = [](const std::filesystem::path& path) { return path.filename() == "run"; };
  const Corpus corpus = read_corpus({folder / "elsewhere/back"}, "", is_run);
  EXPECT_EQ(text_of(corpus), "one\nthree");
  EXPECT_EQ(corpus.files.at(1).path.filename(), "c.txt");
}

TEST(ReadCorpus, SaysWhatIsWrongWithAFile) {
  const ScratchFolder folder;
  const auto refused = [&](const std::string& bytes, std::string_view word) {
    return refuses([&] { read_corpus({folder.write("file.txt", bytes)}); }, {"file.txt", word});
  };
  EXPECT_TRUE(refused("", "empty"));
  EXPECT_TRUE(refused("\xEF\xBB\xBF", "empty"));
  EXPECT_TRUE(refused("\x89PNG\r\n\x1a\n\0\0\0\rIHDR"s, "binary"));
  EXPECT_TRUE(refused("\1\0\2\0\0\0\0\0"s, "binary"));
  EXPECT_TRUE(refused("cut \xE7\x8C", "not valid UTF-8"));
  EXPECT_TRUE(refused("\xED\xA0\x80", "not valid UTF-8"));
  EXPECT_TRUE(refuses([&] { read_corpus({folder / "absent"}); }, {"absent", "No such file"}));
}

TEST(Retokenize, KeepsTheFilesEndsAndANarrowTypeAndCanLeaveOutWhatIsUnseen) {
  const ScratchFolder folder;
  std::string long_file;
  for (int i = 0; i < 100000; ++i) {  // 5 characters each, so a piece ends before an accent
    long_file += "ae\u0301Z ";
  }
  const Corpus corpus = read_corpus({folder.write("a", long_file + "\n"), folder.write("b", "aZ")});
  const auto tokenizer = std::make_shared<PieceTokenizer>("\n aeéZ");
  const Corpus composed = retokenize(corpus, tokenizer);
  EXPECT_EQ(composed.tokens.scalar_type(), at::kByte);
  EXPECT_EQ(composed.files.at(0).end, 400001);
  EXPECT_EQ(composed.files.at(1).end, 400003);

  const auto lacking = std::make_shared<PieceTokenizer>("\n ae\u0301");
  EXPECT_TRUE(refuses([&] { retokenize(corpus, lacking); }, {"\"Z\""}));
  Unseen unseen;
  EXPECT_EQ(retokenize(corpus, lacking, &unseen).tokens.numel(), 400002);
  EXPECT_EQ(unseen, (Unseen{{"Z", 100001}}));
}

TEST(PieceTokenizer, NamesTheCharactersThatItLacks) {
  const PieceTokenizer vocabulary("ab猫");
  EXPECT_EQ(vocabulary.encode("猫a"), (std::vector<std::int64_t>{2, 0}));
  EXPECT_TRUE(refuses([&] { vocabulary.encode("a😀\t"); }, {R"("\t", "😀")"}));
  EXPECT_TRUE(refuses([&] { vocabulary.encode("a\xFF"); }, {"UTF-8", "byte 1"}));
  EXPECT_TRUE(refuses([] { PieceTokenizer("aba"); }, {"twice"}));
}

TEST(PieceTokenizer, TakesOtherSpellingsOfWhatItKnows) {
  using Tokens = std::vector<std::int64_t>;
  EXPECT_EQ(PieceTokenizer("\ne\u0301").encode("é\r\ne\r"), (Tokens{1, 2, 0, 1, 0}));
  EXPECT_EQ(PieceTokenizer("eé").encode("e\u0301e"), (Tokens{1, 0}));
  EXPECT_EQ(PieceTokenizer("\n\reé\u0301").encode("e\u0301é\r\n"), (Tokens{2, 4, 3, 1, 0}));
}

TEST(Utf8Stream, HoldsBackPartsOfCharactersAndReplacesBadBytes) {
  Utf8Stream stream;
  EXPECT_EQ(stream.add("a\xF0\x9F"), "a");
  EXPECT_EQ(stream.add("\x98\x80"), "😀");
  EXPECT_EQ(stream.add("\xE7\x8Cx\x80"), "\uFFFDx\uFFFD");
  EXPECT_EQ(stream.add("\xED\xA0\xE7"), "\uFFFD\uFFFD");
  EXPECT_EQ(stream.finish(), "\uFFFD");
}

}  // namespace
}  // namespace headwise::test
