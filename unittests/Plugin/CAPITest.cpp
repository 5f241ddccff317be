//===- CAPITest.cpp - What a host can ask of a call -----------------------===//
#include "Plugin/RandomCalls.h"
#include "weft/Weft.h"
#include "gmock/gmock.h"
#include <random>

using namespace weft;
using testing::ElementsAre;
using testing::HasSubstr;

namespace {
Context uncached() { return *Context::create({{"cache_dir", ""}}); }

Function parse(const char *Text, const Options &Given = {}) {
  return exitOnError(Function::parse(uncached(), Text, Given));
}

Array strided(Array Tensor, std::vector<int64_t> Strides) {
  DLTensor View = Tensor;
  View.strides = Strides.data();
  return Array(View);
}

constexpr char Doubles[] = "func f(x: f32[N, 2]) { return x * 2 }";
/// The sum goes through the workspace.
constexpr char TwoKernels[] = R"(func f(x: f32[4194304]) { return sum(x) })";

TEST(CAPITest, ErrorsCarryCodeAndPlace) {
  Error Err =
      Function::parse(uncached(), "func f(x: f32[2]) {\n  return y\n}").error();
  EXPECT_EQ(Err.code(), WeftErrorInvalidProgram);
  EXPECT_EQ(Err.line(), 2u);
  EXPECT_EQ(Err.column(), 10u);
  EXPECT_THAT(Context::create({{"cache", ""}}).error().message(),
              HasSubstr("cache_dir"));
  EXPECT_EQ(Context::create({{"debug", "-1"}}).error().code(),
            WeftErrorInvalidArgument);
  EXPECT_FALSE(Function::parse(uncached(), Doubles, {{"arch", "sm_1"}}));
  EXPECT_EQ(uncached().describe(gpu(999)).error().code(), WeftErrorUnsupported);
}

TEST(CAPITest, WritesAStridedOutputAndNothingBetween) {
  float X[] = {9, 1, 2, 3, 4}, Y[8] = {};
  Array In(DType::F32, {2, 2}, X);
  In.byte_offset = 4;
  ASSERT_FALSE(parse(Doubles).call(
      {{In}, {strided(Array(DType::F32, {2, 2}, Y), {1, 4})}}));
  EXPECT_THAT(Y, ElementsAre(2, 6, 0, 0, 4, 8, 0, 0));
}

TEST(CAPITest, RefusesCallsThatDoNotFit) {
  Function F = parse(Doubles);
  float X[6] = {}, Y[4];
  Array In(DType::F32, {2, 2}, X), Out(DType::F32, {2, 2}, Y);
  EXPECT_THAT(F.call({{In, In}, {Out}}).message(),
              HasSubstr("the call gives 2"));
  EXPECT_THAT(F.call(Call({In})).message(), HasSubstr("neither outputs nor"));
  EXPECT_EQ(F.call({{Array(DType::I32, {2, 2}, X)}, {Out}}).code(),
            WeftErrorInvalidArgument);
  EXPECT_THAT(F.call({{In}, {Array(DType::F32, {2, 2}, Y, gpu())}}).message(),
              HasSubstr("device"));
  EXPECT_EQ(F.call({{In}, {Array(DType::F32, {2, 2}, X + 1)}}).code(),
            WeftErrorOverlap);
  DLTensor Inputs[] = {In};
  Call NoMemory(Inputs);
  NoMemory.AllocateOutput = [](void *, size_t, const WeftOutput *) -> void * {
    return nullptr;
  };
  EXPECT_EQ(F.call(NoMemory).code(), WeftErrorOutOfMemory);
}

TEST(CAPITest, CompilesAheadAndThenForbidsCompiling) {
  Function F = parse(Doubles);
  alignas(16) float X[16] = {}, Y[16];
  Array In(DType::F32, {8, 2}, X), Out(DType::F32, {8, 2}, Y);
  DLTensor Inputs[] = {In}, Outputs[] = {Out};
  Call C(Inputs, Outputs);
  C.Flags = WeftCallNoCompile;
  EXPECT_EQ(F.call(C).code(), WeftErrorNotCompiled);
  Function::Plan Plan = exitOnError(F.prepare(Call().with({{"N", 8}})));
  EXPECT_THAT(Plan.Outputs[0].extents(), ElementsAre(8, 2));
  EXPECT_EQ(F.call(C).message(), "");
  EXPECT_EQ(F.context().cache().Compiled, 1u);
}

TEST(CAPITest, UsesTheHostsAllocatorAndShowsItsLaunches) {
  Function F = parse(TwoKernels);
  size_t Needed = exitOnError(F.prepare({})).WorkspaceBytes;
  ASSERT_GT(Needed, 0u);
  struct Host {
    std::vector<std::string> Events;
    void *Memory;
  } Seen = {{}, std::aligned_alloc(256, (Needed + 255) / 256 * 256)};
  std::vector<Array> X = exitOnError(F.createInputs({}));
  float Total;
  Array Out(DType::F32, {}, &Total);
  DLTensor Inputs[] = {X[0]}, Outputs[] = {Out};
  Call C(Inputs, Outputs);
  C.User = &Seen;
  C.Allocate = [](void *User, size_t) {
    static_cast<Host *>(User)->Events.push_back("allocate");
    return static_cast<Host *>(User)->Memory;
  };
  C.Free = [](void *User, void *) {
    static_cast<Host *>(User)->Events.push_back("free");
  };
  EXPECT_EQ(Error(api().Check(F.get(), &C, nullptr)).message(), "");

  C.Workspace = Seen.Memory;
  C.WorkspaceBytes = Needed;
  C.Intercept = [](void *User, const WeftLaunch *Launch) {
    EXPECT_GT(Launch->Grid * Launch->Block * Launch->NumArguments, 0u);
    static_cast<Host *>(User)->Events.push_back("launch");
  };
  Total = -1;
  EXPECT_EQ(F.call(C).message(), "");
  EXPECT_EQ(Total, -1);
  EXPECT_THAT(Seen.Events, ElementsAre("allocate", "free", "launch", "launch"));
  std::free(Seen.Memory);
}

TEST(CAPITest, TellsOfOutputsThatLieInInputs) {
  Function F =
      parse("func f(x: f32[4], y: f32[4]) { return x[1:], update(y, y + x) }",
            {{"alias_views", "1"}});
  float X[] = {1, 2, 3, 4}, Y[] = {1, 1, 1, 1};
  std::vector<Array> Outputs = exitOnError(
      F.check(Call({Array(DType::F32, {4}, X), Array(DType::F32, {4}, Y)})));
  EXPECT_EQ(Outputs[0].data, X + 1);
  EXPECT_EQ(Outputs[1].data, Y);
  EXPECT_THAT(Y, ElementsAre(2, 3, 4, 5));
}

TEST(CAPITest, TakesSizesThatNoShapeGives) {
  Function F = parse("func f(M: size) { return arange(M) }");
  EXPECT_THAT(F.run({}).error().message(), HasSubstr("'M'"));
  Array Result = exitOnError(F.check(Call().with({{"M", 3}})))[0];
  EXPECT_THAT(
      std::vector(Result.as<int64_t>(), Result.as<int64_t>() + Result.size()),
      ElementsAre(0, 1, 2));
  EXPECT_THAT(F.emit("ptx", Call().with({{"K", 3}})).error().message(),
              HasSubstr("it has M"));
}

TEST(CAPITest, KnowsASizeThatOnlyARequirementHas) {
  Function F =
      parse("func f(x: f32[N], M: size) { require(N <= M); return x * 2 }");
  EXPECT_EQ(F.prepare(Call().with({{"N", 4}, {"M", 8}})).error().message(), "");
  EXPECT_THAT(F.prepare(Call().with({{"N", 4}, {"M", 3}})).error().message(),
              HasSubstr("needs"));
}

TEST(CAPITest, ChecksWithASizeThatAStrideGives) {
  Function F = parse("func f(x: f32[2, 2] strides [S, 1]) { return x * S }");
  float X[] = {1, 2, 0, 3, 4};
  Array In = strided(Array(DType::F32, {2, 2}, X), {3, 1});
  EXPECT_EQ(F.check(Call({In})).error().message(), "");
  EXPECT_EQ(F.emit("counters", Call({In})).error().message(), "");
  EXPECT_EQ(exitOnError(F.createInputs(Call({In})))[0].strides[0], 3);
}

TEST(CAPITest, AllocatesNoOutputWhoseElementsOverlap) {
  Function F =
      parse("func f(S: size) { return layout(ones([4, 4]), strides=[S, 1]) }");
  EXPECT_EQ(F.check(Call().with({{"S", 5}})).error().message(), "");
  for (int64_t Stride : {0, 2})
    EXPECT_EQ(F.run(Call().with({{"S", Stride}})).error().code(),
              WeftErrorOverlap);
}

TEST(CAPITest, ChecksOutputsThatNeedNoMemory) {
  float X[] = {1, 2, 3, 4};
  Array In(DType::F32, {4}, X);
  std::vector<DLTensor> Inputs = {In};
  Call Bare(Inputs);
  auto Check = [&](const char *Text) {
    Function F = parse(Text, {{"alias_views", "1"}});
    return Error(api().Check(F.get(), &Bare, nullptr)).message();
  };
  EXPECT_EQ(Check("func f(x: f32[4]) { return x[1::2] }"), "");
  EXPECT_EQ(Check("func f(x: f32[4]) { return update(x, -x) }"), "");
  EXPECT_THAT(X, ElementsAre(-1, -2, -3, -4));
  EXPECT_THAT(Check("func f(x: f32[4]) { return -x }"),
              HasSubstr("neither outputs nor"));
  DLTensor Placeholder = {};
  Placeholder.device = Host;
  Placeholder.dtype = In.dtype;
  Bare.Outputs = &Placeholder;
  Bare.NumOutputs = 1;
  EXPECT_EQ(Check("func f(x: f32[4]) { return update(x, -x) }"), "");
}

TEST(CAPITest, TimingCallsNoneOfTheHostsCallbacks) {
  float X[] = {1, 2};
  Array In(DType::F32, {1, 2}, X);
  std::vector<DLTensor> Inputs = {In};
  Call Intercepted(Inputs);
  Intercepted.Intercept = [](void *, const WeftLaunch *) { ADD_FAILURE(); };
  EXPECT_EQ(parse(Doubles).time(Intercepted).error().message(), "");
}

TEST(CAPITest, RefusedSizesPointToTheOpThatNeedsOthers) {
  Function F = parse("func f(x: f32[4], P: size) {\n  return x[P]\n}");
  float X[4] = {};
  Error Err = F.run(Call({Array(DType::F32, {4}, X)}).with({{"P", 4}})).error();
  EXPECT_EQ(Err.code(), WeftErrorInvalidArgument);
  EXPECT_EQ(Err.line(), 2u);
  EXPECT_EQ(Err.message(),
            "subscript: index P is out of range for an axis of 4; "
            "'f' needs P <= 3, which is false with P = 4");
}

TEST(CAPITest, ReportsAnIndexOutOfRange) {
  float Table[] = {1, 2};
  int32_t Index = 2;
  EXPECT_EQ(parse("func f(t: f32[2], i: i32[1]) { return take(t, i) }")
                .run(Call({Array(DType::F32, {2}, Table),
                           Array(DType::I32, {1}, &Index)}))
                .error()
                .code(),
            WeftErrorIndexOutOfRange);
}

TEST(CAPITest, LogsToTheHost) {
  std::string Log;
  Context Owner = *Context::create(
      {{"cache_dir", ""}, {"debug", "1"}},
      [](void *User, uint32_t, const char *Message) {
        *static_cast<std::string *>(User) += Message;
      },
      &Log);
  Function F = exitOnError(
      Function::parse(Owner, "func logged(x: f32[2]) { return -x }"));
  ASSERT_TRUE(F.prepare({}));
  EXPECT_THAT(Log, HasSubstr("logged"));
}

TEST(CAPITest, CopiesBetweenLayouts) {
  Context Owner = uncached();
  for (DLDevice Device : {Host, Owner.bestDevice()}) {
    int16_t Values[] = {1, 2, 3, 4, 5, 6}, Back[12] = {};
    Array Reversed = exitOnError(Owner.allocate(
        strided(Array(DType::I16, {2, 3}, nullptr, Device), {-1, -2})));
    Array From(DType::I16, {2, 3}, Values),
        To = strided(Array(DType::I16, {2, 3}, Back), {6, 2});
    ASSERT_FALSE(
        Error(api().CopyTensor(Owner.get(), &Reversed, &From, nullptr)));
    ASSERT_FALSE(Error(api().CopyTensor(Owner.get(), &To, &Reversed, nullptr)));
    EXPECT_THAT(Back, ElementsAre(1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6, 0));
  }
  EXPECT_EQ(
      Owner.allocate(Array(DType::F32, {1LL << 40, 1LL << 40})).error().code(),
      WeftErrorLimitExceeded);
}

TEST(CAPITest, LargeRandomInputsAreFullAndInRange) {
  Function F =
      parse("func f(t: f32[7], i: i32[1000, 1000]) { return take(t, i) }");
  Array Indices = exitOnError(F.createInputs({}))[1];
  std::set<int32_t> AtTheEnd(Indices.as<int32_t>() + 999'000,
                             Indices.as<int32_t>() + 1'000'000);
  EXPECT_GE(AtTheEnd.size(), 7u);
  EXPECT_GE(*AtTheEnd.begin(), -7);
  EXPECT_LT(*AtTheEnd.rbegin(), 7);
}

TEST(CAPITest, ArbitraryArgumentsWorkOrAreRefused) {
  std::mt19937 Random(1);
  unsigned Refused = 0, Ran = 0;
  for (int Round = 0; Round < 600; ++Round) {
    std::vector<uint8_t> Bytes(1024);
    std::generate(Bytes.begin(), Bytes.end(), std::ref(Random));
    test::RandomCalls Calls(Bytes.data(), Bytes.size());
    Refused += Calls.Refused;
    Ran += Calls.Ran;
  }
  EXPECT_GT(Refused, 600u);
  EXPECT_GT(Ran, 60u);
}
} // namespace
