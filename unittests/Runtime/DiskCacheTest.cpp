//===- DiskCacheTest.cpp - Compiled code between processes ----------------===//
#include "FunctionFixture.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include <thread>

using namespace weft;
using namespace weft::fixture;

namespace {
class DiskCacheTest : public FunctionTest {
protected:
  llvm::SmallString<64> Directory;

  void SetUp() override {
    ASSERT_FALSE(llvm::sys::fs::createUniqueDirectory("weft-cache", Directory));
    Options.CacheDirectory = (Directory + "/new").str();
    FunctionTest::SetUp();
  }
  void TearDown() override { llvm::sys::fs::remove_directories(Directory); }

  /// Whether a new process would have to compile.
  bool compiles(const View &In, const CompileOptions &With = {}) {
    restart();
    Function F = make(Double, With);
    expectDoubles(F, In);
    EXPECT_EQ(Owner->statistics().Compiled + Owner->statistics().FromDisk, 1U);
    return Owner->statistics().KernelsCompiled;
  }
  std::map<std::string, std::string> entries() const {
    std::map<std::string, std::string> Files;
    std::error_code Failed;
    for (llvm::sys::fs::directory_iterator I(Options.CacheDirectory, Failed),
         End;
         I != End; I.increment(Failed))
      if (StringRef(I->path()).contains("llvmcache-"))
        Files[I->path()] =
            (*llvm::MemoryBuffer::getFile(I->path()))->getBuffer();
    return Files;
  }
  static void write(StringRef Path, StringRef Data) {
    std::error_code Failed;
    llvm::raw_fd_ostream(Path, Failed) << Data;
  }
};

TEST_F(DiskCacheTest, ServesWhatTheGuardsAdmitAndNothingElse) {
  EXPECT_TRUE(compiles({X, {8, 8}}));
  EXPECT_FALSE(compiles({X, {8, 8}}));
  EXPECT_FALSE(compiles({X, {12, 8}}));
  EXPECT_TRUE(compiles({X, {3, 3}}));
  EXPECT_FALSE(compiles({X, {3, 3}}));
  EXPECT_FALSE(compiles({X, {8, 8}}));
  EXPECT_TRUE(compiles({X, {8, 8}, {1, 8}}));
  EXPECT_TRUE(compiles({X + 1, {8, 8}}));
  EXPECT_TRUE(compiles({X, {8, 8}}, {.Strict = true}));
  On = &cantFail(Owner->simulator("sm_80"));
  Function F = make(Double);
  expectDoubles(F, {X, {8, 8}});
  EXPECT_EQ(Owner->statistics().FromDisk, 0U);
}

TEST_F(DiskCacheTest, ServesCallsThatForbidCompiling) {
  auto Serves = [&](const View &In) {
    restart();
    Function F = make(Double);
    Error Err = call(F, {In}, {View{Y, In.Extents}}, {.MayCompile = false});
    EXPECT_EQ(Owner->statistics().KernelsCompiled, 0U);
    if (Err)
      return !failsWith(std::move(Err), ErrorCode::NotCompiled);
    return testing::AssertionResult(Y[1] == 2 * In.values()[1]);
  };
  View Dense = {X, {8, 8}}, Other = {X, {3, 50}, {1, 7}};
  EXPECT_FALSE(Serves(Dense));
  EXPECT_TRUE(compiles(Dense));
  EXPECT_TRUE(Serves(Dense));
  EXPECT_FALSE(Serves(Other));
  Options.MaxSpecializations = 0;
  EXPECT_TRUE(compiles(Dense));
  Options.MaxSpecializations = 256;
  EXPECT_TRUE(Serves(Other));
  // A call that may compile does not settle for the general code.
  EXPECT_TRUE(compiles(Other));
}

TEST_F(DiskCacheTest, ADamagedEntryCostsARecompile) {
  View In = {X, {8, 8}};
  ASSERT_TRUE(compiles(In));
  auto [Path, Good] = *entries().begin();
  ASSERT_TRUE(compiles({X, {8, 8}, {1, 8}}));
  std::map<std::string, std::string> Others = entries();
  Others.erase(Path);
  std::string Flipped = Good;
  Flipped[Good.size() / 2] ^= 1;
  for (const std::string &Bad : {Flipped, Good.substr(0, Good.size() - 1),
                                 std::string(), Others.begin()->second}) {
    write(Path, Bad);
    EXPECT_TRUE(compiles(In));
    EXPECT_FALSE(compiles(In));
  }
}

TEST_F(DiskCacheTest, AnUnwritableDirectoryCostsARecompile) {
  write(Options.CacheDirectory, "a file in its place");
  EXPECT_TRUE(compiles({X, {8, 8}}));
  EXPECT_TRUE(compiles({X, {8, 8}}));
}

TEST_F(DiskCacheTest, TheDirectoryMayGoWhileItIsPruned) {
  // With so little room, each write prunes.
  Options.CacheBytes = 16;
  std::jthread Cleaner([&](const std::stop_token &Stop) {
    while (!Stop.stop_requested())
      llvm::sys::fs::remove_directories(Options.CacheDirectory);
  });
  for (int Round = 0; Round < 40; ++Round)
    EXPECT_TRUE(compiles({X, {8, 8}}));
}

TEST_F(DiskCacheTest, StaysWithinItsSizeAndSparesOtherFiles) {
  ASSERT_TRUE(compiles({X, {8, 8}}));
  std::string Stranger = Options.CacheDirectory + "/notes.txt";
  write(Stranger, "mine");
  Options.CacheBytes = 3 * entries().begin()->second.size();
  for (unsigned Candidate = 1; Candidate < 8; ++Candidate) {
    EXPECT_TRUE(compiles({X, {8, 8}}, {.Candidate = Candidate}));
    size_t Bytes = 0;
    for (const auto &[Path, Data] : entries())
      Bytes += Data.size();
    EXPECT_LE(Bytes, Options.CacheBytes);
  }
  EXPECT_TRUE(llvm::sys::fs::exists(Stranger));
}

TEST_F(DiskCacheTest, ContextsShareItAtOnce) {
  std::vector<std::jthread> Running;
  for (unsigned Id = 0; Id < 8; ++Id)
    Running.emplace_back([&, Id] {
      auto Own = std::make_shared<Context>(Options);
      Function F(Own, cantFail(parseModule(Double)));
      View In = {X, {8, 8}}, Out = {Y + 64 * Id, {8, 8}};
      EXPECT_TRUE(
          succeeds(F.call(cantFail(Own->simulator()), {{In}, {Out}}, {})));
      EXPECT_EQ(Out.values().back(), 126);
    });
  Running.clear();
  EXPECT_EQ(entries().size(), 1U);
  EXPECT_FALSE(compiles({X, {8, 8}}));
}
} // namespace
