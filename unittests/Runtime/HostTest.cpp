//===- HostTest.cpp - Threads, cache files, drivers and bad indices -------===//
#include "../../lib/Runtime/DiskCache.h"
#include "Support/Compiled.h"
#include "Support/Testing.h"
#include "weft/Interpreter/Interpreter.h"
#include "weft/Support/Parallel.h"
#include "llvm/Support/FileSystem.h"
#include "gmock/gmock.h"
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

using namespace weft;
using testing::HasSubstr;
namespace fs = llvm::sys::fs;

// The sanitizers bring their own pthread_create.
#if defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define WEFT_SANITIZED
#endif
#endif
#ifndef WEFT_SANITIZED
static std::atomic<int64_t> ThreadsLeft = INT64_MAX;
extern "C" int pthread_create(pthread_t *Thread,
                              const pthread_attr_t *Attributes,
                              void *(*Start)(void *), void *Argument) noexcept {
  auto *Real = reinterpret_cast<decltype(&pthread_create)>(
      dlsym(RTLD_NEXT, "pthread_create"));
  return ThreadsLeft-- > 0 ? Real(Thread, Attributes, Start, Argument) : EAGAIN;
}

namespace {
class ThreadTest : public testing::Test {
  void TearDown() override { ThreadsLeft = INT64_MAX; }
};

TEST_F(ThreadTest, OneThreadDoesTheWorkOfThoseThatCannotStart) {
  ThreadsLeft = 1;
  std::atomic<size_t> Sum = 0;
  EXPECT_TRUE(succeeds(inParallel(100, [&](size_t Index) {
    Sum += Index;
    return Error::success();
  })));
  EXPECT_EQ(Sum, 4950U);
}

TEST_F(ThreadTest, ACallWithoutThreadsFailsAndTheNextIsServed) {
  auto Owner = std::make_shared<Context>(ContextOptions());
  Device &On = cantFail(Owner->simulator());
  Function F(Owner, parsed(program("x: f32[9]", "return x * 2")));
  auto In = cantFail(randomInputs(F.source().Function, {}, 1));
  // The planner and the compiler each start one.
  for (int Left : {0, 1}) {
    ThreadsLeft = Left;
    EXPECT_TRUE(failsWith(runFunction(F, On, In).takeError(),
                          ErrorCode::OutOfMemory, "cannot start a thread"));
  }
  ThreadsLeft = INT64_MAX;
  auto Out = cantFail(runFunction(F, On, In));
  EXPECT_TRUE(
      cantFail(compareWithInterpreter(F.source().Function, In, Out)).matches());
}

TEST_F(ThreadTest, LargeHostTensorsNeedNoThread) {
  Module M = parsed(program("x: f32[1048576]", "return x"));
  auto Wanted = cantFail(randomInputs(M.Function, {}, 1));
  ThreadsLeft = 0;
  EXPECT_TRUE(cantFail(randomInputs(M.Function, {}, 1))[0].Bytes ==
              Wanted[0].Bytes);
}
} // namespace
#endif

namespace {
class CacheTrustTest : public testing::Test {
protected:
  static constexpr uid_t Stranger = 54321, Reader = 54322;
  llvm::SmallString<64> Directory;
  std::string Entry;

  void SetUp() override {
    mode_t Mask = umask(002);
    ASSERT_FALSE(fs::createUniqueDirectory("weft-cache", Directory));
    write();
    umask(Mask);
    std::error_code Failed;
    for (fs::directory_iterator I(Directory, Failed), End; I != End;
         I.increment(Failed))
      if (StringRef(I->path()).contains("llvmcache-"))
        Entry = I->path();
  }
  void TearDown() override {
    chmod(Directory.c_str(), 0700);
    fs::remove_directories(Directory);
  }
  void write() { DiskCache(Directory.c_str(), 1 << 20).write("key", "code"); }
  bool isServed() {
    return DiskCache(Directory.c_str(), 1 << 20).read("key") == "code";
  }
  bool isServed(mode_t OfDirectory, mode_t OfEntry) {
    chmod(Directory.c_str(), OfDirectory);
    chmod(Entry.c_str(), OfEntry);
    return isServed();
  }
};

TEST_F(CacheTrustTest, OnlyWhatOthersCannotWriteIsServed) {
  EXPECT_TRUE(isServed());
  EXPECT_TRUE(isServed(0775, 0600));
  EXPECT_TRUE(isServed(0555, 0444));
  EXPECT_TRUE(isServed(01777, 0644));
  EXPECT_FALSE(isServed(0777, 0600));
  EXPECT_FALSE(isServed(0700, 0620));
  EXPECT_FALSE(isServed(0700, 0602));
  write();
  EXPECT_TRUE(isServed());
}

TEST_F(CacheTrustTest, LinksAndPipesAreNoEntries) {
  std::string Moved = Entry + ".moved";
  ASSERT_FALSE(fs::rename(Entry, Moved));
  ASSERT_EQ(symlink(Moved.c_str(), Entry.c_str()), 0);
  EXPECT_FALSE(isServed());
  ASSERT_FALSE(fs::remove(Entry));
  ASSERT_EQ(mkfifo(Entry.c_str(), 0600), 0);
  EXPECT_FALSE(isServed());
}

TEST_F(CacheTrustTest, RootIsTheOnlyOtherOwnerThatIsTrusted) {
  if (geteuid())
    GTEST_SKIP() << "only root can give files away";
  for (const char *Path : {Entry.c_str(), Directory.c_str()}) {
    ASSERT_EQ(chown(Path, Stranger, -1), 0);
    EXPECT_FALSE(isServed());
    ASSERT_EQ(chown(Path, 0, -1), 0);
  }
  ASSERT_TRUE(isServed(0555, 0444));
  ASSERT_EQ(seteuid(Reader), 0);
  EXPECT_TRUE(isServed());
  ASSERT_EQ(seteuid(0), 0);
}

TEST(PrintedPTXTest, IsOneModuleForEveryArchitecture) {
  WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
  // Both kernels use shared memory, and the same functions and tables.
  std::string Text =
      program("x: f64[4096, 512]",
              "return sum(log(x - sum(tan(log(x)), axis=0)), axis=1)");
  for (StringRef Name :
       {"sm_80", "sm_87", "sm_90", "sm_103", "sm_110", "sm_121"}) {
    std::string PTX = Compiled(Text, {.Architecture = Name}).emit("ptx");
    EXPECT_GT(StringRef(PTX).count(".entry"), 1U);
    EXPECT_EQ(StringRef(PTX).count(".version"), 1U);
    EXPECT_TRUE(ptxasAccepts(PTX, Name));
  }
}

TEST(PrintedPTXTest, HasTheOldestVersionThatAllItsKernelsAllow) {
  std::string Plain = program("x: f32[64]", "return x * 2");
  for (StringRef Name : {"sm_89", "sm_90"})
    EXPECT_THAT(Compiled(Plain, {.Architecture = Name}).emit("ptx"),
                HasSubstr(".version 8.0"));
  std::string Mixed =
      Compiled(program("x: f32[8, 262144]",
                       "return softmax(x - mean(x, axis=0), axis=1)"))
          .emit("ptx");
  EXPECT_THAT(Mixed, HasSubstr("st.async"));
  EXPECT_THAT(Mixed, HasSubstr(".version 8.1"));
}

TEST(LibraryMatmulTest, GetsACopyOfAnInputThatIsMisalignedToItsElement) {
  Module M = parsed(program("a: f32[96, 96]", "return a @ a"));
  for (auto [Alignment, Launches] : {std::pair(4U, 1U), {2U, 2U}}) {
    M.Function.Inputs[0].Alignment = Alignment;
    Compilation C =
        cantFail(Compilation::create(M, {}, {}, {.LibraryMatmul = true}));
    EXPECT_EQ(C.launchPlan().Launches.size(), Launches);
  }
}

TEST(BadIndexTest, ShowsOnlyAsANaNThatReachesTheOutputs) {
  auto Shows = [](StringRef Body) {
    return showsBadIndices(
        parsed(program("x: f32[4, 4], k: i32[4], i: i64[4]", Body)).Function);
  };
  for (StringRef Body :
       {"return x[i]", "return softmax(x[i] @ x, axis=1), k", "return x[i][i]",
        "unused = k[i]; return x", "return where(x > 0, mean(x[:, i]), 0)",
        "return update(x, astype(astype(x[i], bf16), f32))"})
    EXPECT_TRUE(Shows(Body)) << Body.str();
  for (StringRef Body :
       {"return k[i]", "return x[k[i]]", "return astype(k[i], f32)",
        "return x[i], x[i] > 0", "return where(x[i] > 0, x, 0)",
        "return argmax(x[i])", "return copysign(x, x[i])",
        "return index_put(x, [i], 1)", "return wrap_index(i, 4)",
        "return gather(k, [wrap_index(i, 4)], [-1]) * x",
        "return gather(x[0], [wrap_index(i, 4)], [-1])"})
    EXPECT_FALSE(Shows(Body)) << Body.str();
}

TEST(BadIndexTest, ReadsNaNUnlessTheGatherIsUnchecked) {
  std::vector<HostTensor> In = {HostTensor(DType::F32, {2}, {5, 6}),
                                HostTensor(DType::I64, {2}, {1, 2})};
  std::string Text = program(
      "x: f32[2], i: i64[2]",
      "return x[i], take_along_axis(astype(x, bf16), i), gather(x, [i], [-1])");
  checkRoundTrip(Text, {.Inputs = In});
  Function F(testContext(), parsed(Text), {}, {.Label = "lookup"});
  Device &On = cantFail(testContext()->simulator());
  EXPECT_TRUE(failsWith(runFunction(F, On, In).takeError(),
                        ErrorCode::IndexOutOfRange, "in 'lookup'"));
  bool Reported = false;
  auto Out = cantFail(runFunction(F, On, In, {}, nullptr, &Reported));
  EXPECT_THAT(Out[0].values(), testing::ElementsAre(6, testing::IsNan()));
  EXPECT_THAT(Out[1].values(), testing::ElementsAre(6, testing::IsNan()));
  EXPECT_THAT(Out[2].values(), testing::ElementsAre(6, 0));
}
} // namespace
