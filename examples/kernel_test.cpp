//===- kernel_test.cpp - Testing the kernels of your own programs ---------===//
// Shapes and an architecture are enough, so these tests need no GPU.
#include <gmock/gmock.h>
#include <weft/Weft.h>

using testing::HasSubstr;
using testing::Not;

/// One stage of SwiGLU on the two halves of an f32[64, 2048].
static std::string emitSwiGLU(const char *Stage, const char *Architecture) {
  weft::JitOptions Options;
  Options.Compile = {{"arch", Architecture}};
  auto SwiGLU = weft::jit(
      [](weft::Tensor X) {
        weft::Value Halves = split(X, 2, -1);
        return silu(Halves.item(0)) * Halves.item(1);
      },
      Options);
  weft::Array X(weft::DType::F32, {64, 2048}); // It has no memory.
  weft::Function Traced = weft::exitOnError(SwiGLU.trace({X}));
  return weft::exitOnError(Traced.emit(Stage, weft::Call({X})));
}

TEST(SwiGLUTest, NeedsNoExchangeBetweenThreads) {
  std::string IR = emitSwiGLU("llvm", "sm_90");
  EXPECT_THAT(IR, HasSubstr("ptx_kernel"));
  EXPECT_THAT(IR, Not(HasSubstr("barrier")));
  EXPECT_THAT(IR, Not(HasSubstr("shfl")));
}

TEST(SwiGLUTest, CompilesForAnOlderGPU) {
  EXPECT_THAT(emitSwiGLU("ptx", "sm_80"), HasSubstr(".target sm_80"));
}

TEST(SwiGLUTest, MovesEachByteOnce) {
  std::string Counters = emitSwiGLU("counters", "sm_90");
  EXPECT_THAT(Counters, HasSubstr("\"launches\": 1,"));
  EXPECT_THAT(Counters, HasSubstr("\"bytes_read\": 524288,"));
  EXPECT_THAT(Counters, HasSubstr("\"bytes_written\": 262144,"));
  EXPECT_THAT(Counters, HasSubstr("\"sectors_read\": 16384,"));
}
