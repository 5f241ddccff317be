//===- SafetensorsTest.cpp - The tensor file reader and writer ------------===//
#include "weft/Embed/Safetensors.h"
#include "llvm/ADT/SmallString.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "gmock/gmock.h"
#include <random>

using namespace weft;
using testing::ElementsAre;
using testing::HasSubstr;

namespace {
std::string fileOf(const std::string &Header, size_t Bytes) {
  uint64_t Length = Header.size();
  return std::string(reinterpret_cast<char *>(&Length), 8) + Header +
         std::string(Bytes, '\2');
}

Expected<Array> find(const std::string &Contents, const char *Name) {
  Expected<Safetensors> File = Safetensors::parse(Contents);
  return File ? File->find(Name) : File.error();
}

std::string refusal(const std::string &Entry, size_t Bytes = 8) {
  return find(fileOf("{\"x\":" + Entry + "}", Bytes), "x").error().message();
}

std::string sample() {
  int8_t Small[] = {1, 2, 3};
  double Wide = 0.25;
  std::string File;
  exitOnError(
      Safetensors::write(Context(),
                         {{"0", Array(DType::I8, {3, 1}, Small)},
                          {"1", Array(DType::F64, {}, &Wide)},
                          {"2", Array(DType::BF16, {0, 5})}},
                         [&](std::string_view Bytes) { File += Bytes; }));
  return File;
}

TEST(SafetensorsTest, ReadsBackAlignedWhatItWrites) {
  std::string File = sample();
  Array Small = exitOnError(find(File, "0")),
        Wide = exitOnError(find(File, "1"));
  EXPECT_THAT(Small.extents(), ElementsAre(3, 1));
  EXPECT_EQ(Small.as<int8_t>()[2], 3);
  ASSERT_EQ((Wide.as<char>() - File.data()) % 8, 0);
  EXPECT_EQ(*Wide.as<double>(), 0.25);
  EXPECT_EQ(fromDLPack(exitOnError(find(File, "2")).dtype), DType::BF16);
}

TEST(SafetensorsTest, ListsAllTensorsButChecksOnlyThoseAskedFor) {
  std::string Contents = fileOf(R"({"y":{"dtype":"C64"},"__metadata__":{},
      "x":{"dtype":"U8","shape":[8],"data_offsets":[0,8]}})",
                                8);
  Safetensors File = exitOnError(Safetensors::parse(Contents));
  EXPECT_THAT(File.names(), ElementsAre("x", "y"));
  EXPECT_TRUE(File.find("x"));
  EXPECT_FALSE(File.find("y"));
}

TEST(SafetensorsTest, ATensorOutlivesItsFileAndDoesNotChangeIt) {
  llvm::SmallString<64> Temporary;
  ASSERT_FALSE(llvm::sys::fs::createTemporaryFile("weft", "", Temporary));
  llvm::FileRemover Remover(Temporary);
  std::string Path(Temporary);
  // The file is large enough to be mapped, and is written from a broadcast.
  float Row[] = {1, 2};
  int64_t Shape[] = {1 << 14, 2}, Strides[] = {0, 1};
  Array Rows({Row, Host, 2, toDLPack(DType::F32), Shape, Strides, 0});
  ASSERT_FALSE(Safetensors::save(Context(), {{"x", Rows}}, Path));
  for (int Round = 0; Round < 2; ++Round) {
    Array X = exitOnError(exitOnError(Safetensors::open(Path)).find("x"));
    EXPECT_EQ(std::exchange(X.as<float>()[X.size() - 1], 7), 2);
  }
  EXPECT_EQ(exitOnError(Safetensors::open(Path)).find("y").error().message(),
            Path + ": the file has no tensor 'y'");

  EXPECT_THAT(Safetensors::open(Path + ".absent").error().message(),
              HasSubstr(".absent: cannot read the file"));
  EXPECT_THAT(Safetensors::open(".").error().message(),
              HasSubstr("not a regular file"));
  EXPECT_THAT(
      Safetensors::save(Context(), {{"x", Rows}}, Path + "/x").message(),
      HasSubstr("/x: cannot write the file"));
  EXPECT_THAT(
      Safetensors::save(Context(), {{"x", Rows}, {"x", Rows}}, Path).message(),
      HasSubstr("given twice"));
  // A refusal leaves the file as it was.
  EXPECT_THAT(exitOnError(Safetensors::open(Path)).names(),
              testing::ElementsAre("x"));
}

TEST(SafetensorsTest, NamesWhatIsWrong) {
  EXPECT_EQ(refusal(R"({"dtype":"F32","shape":[2],"data_offsets":[0,8]})"), "");
  EXPECT_THAT(refusal(R"({"dtype":"F32","shape":[2],"data_offsets":[0,8]})", 7),
              HasSubstr("cut off"));
  EXPECT_THAT(refusal(R"({"dtype":"C64","shape":[1],"data_offsets":[0,8]})"),
              HasSubstr("C64"));
  EXPECT_THAT(refusal(R"({"dtype":"F32","shape":[2],"data_offsets":[8,0]})"),
              HasSubstr("data_offsets"));
  EXPECT_THAT(refusal(R"({"dtype":"F32","data_offsets":[0,8]})"),
              HasSubstr("shape"));
  EXPECT_THAT(refusal(R"({"dtype":"BOOL","shape":[8],"data_offsets":[0,8]})"),
              HasSubstr("neither 0 nor 1"));
  for (std::string Shape : {"3", "-1,-2", "4611686018427387906", "0,-1"})
    EXPECT_THAT(refusal(R"({"dtype":"F32","shape":[)" + Shape +
                        R"(],"data_offsets":[0,8]})"),
                HasSubstr("does not fit"));
  EXPECT_THAT(refusal(std::string(1'000'000, '[')), HasSubstr("levels deep"));
}

TEST(SafetensorsTest, DamagedFilesAreRefusedOrStayInBounds) {
  std::mt19937 Random(7);
  const std::string Clean = sample();
  for (size_t Size = 0; Size < Clean.size(); ++Size)
    EXPECT_FALSE(find(Clean.substr(0, Size), "0"));
  for (int Round = 0; Round < 20'000; ++Round) {
    std::string File = Clean;
    for (int Edits = 1 + Random() % 3; Edits--;)
      File[Random() % File.size()] = "0129-,[]{}\"\\e\xff"[Random() % 15];
    Expected<Array> Found = find(File, "0");
    if (!Found) {
      ASSERT_NE(Found.error().message(), "");
      continue;
    }
    const Array &T = *Found;
    ASSERT_GE(T.as<char>(), File.data());
    ASSERT_LE(T.as<char>() + T.bytes(), File.data() + File.size());
  }
}
} // namespace
