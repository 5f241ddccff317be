//===- SafetensorsTest.cpp - The tensor file reader and writer ------------===//
#include "Support/Safetensors.h"
#include "gmock/gmock.h"
#include <random>

using namespace weft;
using namespace weft::tool;
using testing::HasSubstr;

namespace {
std::string fileOf(const std::string &Header, size_t Bytes) {
  uint64_t Length = Header.size();
  return std::string(reinterpret_cast<char *>(&Length), 8) + Header +
         std::string(Bytes, '\2');
}

std::string refusal(const std::string &Entry, size_t Bytes = 8) {
  return readSafetensors(fileOf("{\"x\":" + Entry + "}", Bytes), {"x"})
      .error()
      .message();
}

std::string sample() {
  int8_t Small[] = {1, 2, 3};
  double Wide = 0.25;
  std::string File;
  llvm::raw_string_ostream OS(File);
  writeSafetensors(OS,
                   {Array(DType::I8, {3, 1}, Small),
                    Array(DType::F64, {}, &Wide), Array(DType::BF16, {0, 5})});
  return File;
}

TEST(SafetensorsTest, ReadsBackAlignedWhatItWrites) {
  std::string File = sample();
  auto Tensors = readSafetensors(File, {"0", "1", "2"});
  ASSERT_TRUE(Tensors) << Tensors.error().message();
  EXPECT_THAT((*Tensors)[0].extents(), testing::ElementsAre(3, 1));
  EXPECT_EQ((*Tensors)[0].as<int8_t>()[2], 3);
  ASSERT_EQ(((*Tensors)[1].as<char>() - File.data()) % 8, 0);
  EXPECT_EQ(*(*Tensors)[1].as<double>(), 0.25);
  EXPECT_EQ(fromDLPack((*Tensors)[2].dtype), DType::BF16);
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
    EXPECT_FALSE(readSafetensors(Clean.substr(0, Size), {"0", "1", "2"}));
  for (int Round = 0; Round < 20'000; ++Round) {
    std::string File = Clean;
    for (int Edits = 1 + Random() % 3; Edits--;)
      File[Random() % File.size()] = "0129-,[]{}\"\\e\xff"[Random() % 15];
    auto Tensors = readSafetensors(File, {"0"});
    if (!Tensors) {
      ASSERT_NE(Tensors.error().message(), "");
      continue;
    }
    const Array &T = Tensors->front();
    ASSERT_GE(T.as<char>(), File.data());
    ASSERT_LE(T.as<char>() + T.bytes(), File.data() + File.size());
  }
}
} // namespace
