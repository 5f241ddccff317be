//===- KernelTest.cpp - Whole kernels -------------------------------------===//
// tests/lit checks the instructions of kernels. These tests give the same
// programs to ptxas and to a GPU, which a lit test cannot count on.
#include "Support/Compiled.h"
#include "Support/Testing.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace weft;

/// Visits the text of each lit test that runs on the simulator at fixed sizes.
static void forEachLitProgram(llvm::function_ref<void(StringRef)> Visit) {
  unsigned Count = 0;
  std::error_code Failure;
  for (llvm::sys::fs::recursive_directory_iterator File("tests/lit", Failure),
       End;
       File != End && !Failure; File.increment(Failure)) {
    if (!StringRef(File->path()).ends_with(".weft"))
      continue;
    SCOPED_TRACE(File->path());
    auto Contents = llvm::MemoryBuffer::getFile(File->path());
    ASSERT_TRUE(Contents);
    StringRef Text = (*Contents)->getBuffer();
    if (Text.contains("RUN: weft-run %s") && !Text.contains("--dim")) {
      Visit(Text);
      ++Count;
    }
  }
  EXPECT_FALSE(Failure) << Failure.message();
  EXPECT_GT(Count, 0u);
}

TEST(KernelTest, PtxasAcceptsTheLitPrograms) {
  WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
  forEachLitProgram([](StringRef Text) {
    StringRef Architecture = Text.contains("--arch=sm_80") ? "sm_80" : "sm_90";
    Compiled C(Text, {.Architecture = Architecture});
    EXPECT_TRUE(ptxasAccepts(C.emit("ptx"), Architecture));
  });
}

TEST(KernelTest, LitProgramsRunOnTheGPU) {
  WEFT_REQUIRE_GPU();
  forEachLitProgram([](StringRef Text) { checkProgram(Text); });
}

TEST(KernelTest, BlockWithPartOfAWarpJoinsInTwoSteps) {
  std::string Text = scheduled(
      program("x: f32[3, 49]", "y = sum(x, 1); return y"),
      "parallelize(y, 0, thread); parallelize(y, 1, thread); propagate(y)");
  checkProgram(Text);
  EXPECT_LT(StringRef(Compiled(Text).emit("ptx")).count("ld.shared"), 20u);
}

TEST(KernelTest, NestedDivisionsDoNotOverflow) {
  // Each value is small, but as one division this would not fit 32 bits.
  checkProgram(program("x: i64[2000]",
                       "return x + floor_divide(floor_divide(arange(2000) * "
                       "1024, 1000) - 5, 4194304)"));
}
