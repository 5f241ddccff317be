//===- JitTest.cpp - Tracing C++ functions --------------------------------===//
#include "weft/Weft.h"
#include "llvm/Support/thread.h"
#include "gmock/gmock.h"
#include <numeric>
#include <thread>

using namespace weft;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

namespace {
JitOptions uncached() { return {*Context::create({{"cache_dir", ""}})}; }

/// 0, 1, 2, ... in row-major order.
Array counting(std::vector<int64_t> Shape) {
  Array Result = exitOnError(Context().allocate(Array(DType::F32, Shape)));
  std::iota(Result.as<float>(), Result.as<float>() + Result.size(), 0.f);
  return Result;
}

std::vector<float> valuesOf(Expected<std::vector<Array>> Outputs,
                            size_t Index = 0) {
  EXPECT_EQ(Outputs.error().message(), "");
  if (!Outputs)
    return {};
  Array Dense = exitOnError(Context().copy((*Outputs)[Index], Host));
  return {Dense.as<float>(), Dense.as<float>() + Dense.size()};
}

TEST(JitTest, StartsStaticAndTurnsChangedExtentsSymbolic) {
  std::vector<std::string> Traces;
  Jit F = jit(
      [&](Tensor X, Tensor Y) {
        Traces.emplace_back();
        for (const Size &Extent : X.shape().items())
          Traces.back() +=
              Extent.constant() ? std::to_string(*Extent.constant()) : "?";
        return sum(X + Y, 0);
      },
      uncached());
  EXPECT_THAT(valuesOf(F(counting({2, 2}), counting({2, 2}))),
              ElementsAre(4, 8));
  EXPECT_THAT(valuesOf(F(counting({2, 2}), counting({2, 2}))),
              ElementsAre(4, 8));
  EXPECT_THAT(valuesOf(F(counting({3, 2}), counting({3, 2}))),
              ElementsAre(12, 18));
  EXPECT_THAT(valuesOf(F(counting({4, 2}), counting({4, 2}))),
              ElementsAre(24, 32));
  EXPECT_THAT(Traces, ElementsAre("22", "?2"));
  // An extent of 1 broadcasts, which no symbol does.
  EXPECT_THAT(valuesOf(F(counting({4, 2}), counting({1, 2}))),
              ElementsAre(12, 20));
  EXPECT_EQ(F(counting({4, 2}), counting({3, 2})).error().code(),
            WeftErrorInvalidArgument);
}

TEST(JitTest, BatchSizesUpTo4096CompileARowNormAtMostFourTimes) {
  Jit F = jit([](Tensor X) { return X * rsqrt(mean(X * X, -1, true)); },
              uncached());
  for (int64_t Batch = 1; Batch <= 4096; ++Batch) {
    Array X(DType::BF16, {Batch, 4096});
    exitOnError(exitOnError(F.trace({X})).prepare(Call({X})));
  }
  EXPECT_LE(F.context().cache().Compiled, 4u);
}

TEST(JitTest, ExtentsAreSymbolicWhenToldTo) {
  JitOptions Options = uncached();
  Options.Symbolic = {{0, -1, "N"}, {1, 0, "N"}};
  int Traces = 0;
  Jit F = jit([&](Tensor X, Tensor Y) { return ++Traces, X * Y / X.shape(0); },
              Options);
  EXPECT_THAT(valuesOf(F(counting({1}), counting({1}))), ElementsAre(0));
  EXPECT_THAT(valuesOf(F(counting({4}), counting({4}))),
              ElementsAre(0, 0.25, 1, 2.25));
  EXPECT_EQ(Traces, 1);
  EXPECT_THAT(F(counting({4}), counting({3})).error().message(),
              HasSubstr("'N' differ"));
}

TEST(JitTest, ChangedExtentsTakeNoneOfTheBodysSymbols) {
  Jit F =
      jit([](Tensor X) { return sum(X) + Graph(X).add(Size::symbol("S0")); },
          uncached());
  EXPECT_THAT(valuesOf(F({counting({2})}, {{"S0", 10}})), ElementsAre(11));
  EXPECT_THAT(valuesOf(F({counting({3})}, {{"S0", 10}})), ElementsAre(13));
}

TEST(JitTest, RefusesATensorWithoutAShape) {
  Jit F = jit([](Tensor X) { return X + 1; }, uncached());
  Array X = counting({2});
  DLTensor Shapeless = X;
  Shapeless.shape = nullptr;
  for (int Round = 0; Round < 2; ++Round) {
    EXPECT_THAT(F(Shapeless).error().message(), HasSubstr("no shape"));
    EXPECT_THAT(valuesOf(F(X)), ElementsAre(1, 2));
  }
}

TEST(JitTest, StaysStaticWhereTheBodyNeedsAConstant) {
  Jit F =
      jit([](Tensor X) { return X[{range(0, std::nullopt, X.shape(0) - 1)}]; },
          uncached());
  EXPECT_THAT(valuesOf(F(counting({3}))), ElementsAre(0, 2));
  EXPECT_THAT(valuesOf(F(counting({5}))), ElementsAre(0, 4));
}

TEST(JitTest, HostScalarsCompileNothingNew) {
  Jit F = jit([](Tensor X, Tensor Scale) { return X * Scale; }, uncached());
  for (float Scale : {2.f, 3.f})
    EXPECT_THAT(valuesOf(F(counting({2}), Array(DType::F32, {}, &Scale))),
                ElementsAre(0, Scale));
  EXPECT_EQ(F.context().cache().Compiled, 1u);
}

TEST(JitTest, OpsWithoutInputsJoinTheTrace) {
  Jit F = jit(
      [](Tensor X) -> Value {
        Tensor Odd = split(arange(4), 2).item(1);
        EXPECT_EQ(Odd.dtype(), DType::I64);
        EXPECT_EQ(Odd.shape(0).constant(), 2);
        return {X + Odd, sum(X, Value(true).as("keepdims"))};
      },
      uncached());
  EXPECT_THAT(valuesOf(F(counting({2})), 0), ElementsAre(2, 4));
  EXPECT_THAT(valuesOf(F(counting({2})), 1), ElementsAre(1));
}

TEST(JitTest, ReportsTheFirstErrorOfATrace) {
  Jit F = jit([](Tensor X) { return exp(reshape(X, {7}) + X.shape(5)); },
              uncached());
  EXPECT_EQ(F(counting({2})).error().code(), WeftErrorInvalidProgram);
  EXPECT_THAT(F(counting({7})).error().message(), HasSubstr("axis 5"));
  EXPECT_THAT(F().error().message(), HasSubstr("the call gives 0"));

  Graph First, Second;
  Second.output(Second.input("x", DType::F32, {2}) +
                First.input("y", DType::F32, {2}));
  EXPECT_THAT(Second.compile(Context()).error().message(),
              HasSubstr("does not belong"));
}

std::string lineOf(int Line) {
  return __FILE__ ":" + std::to_string(Line) + ": ";
}

TEST(JitTest, ErrorsNameTheLineAndTheTensors) {
  JitOptions Options = uncached();
  Options.InputNames = {"x"};
  auto Refusal = [&](auto Body) {
    return jit(Body, Options)(counting({2, 3}), counting({4}))
        .error()
        .message();
  };
  int Line = __LINE__ + 2;
  auto Function = [](Tensor X, Tensor) {
    return matmul(exp(X).named("e"), -X);
  };
  EXPECT_EQ(Refusal(Function),
            lineOf(Line) + "matmul: shapes [2, 3] and [2, 3] do not multiply "
                           "(given 'e' f32[2, 3] and f32[2, 3] from 'x')");

  Line = __LINE__;
  auto Binary = [](Tensor X, Tensor Y) { return X == Y.named("y"); };
  auto Unary = [](Tensor, Tensor Y) { return ~Y; };
  auto Subscript = [](Tensor X, Tensor) { return X[{5}]; };
  auto Deferred = [](Tensor, Tensor) { return reshape(arange(3), 2); };
  auto Axis = [](Tensor X, Tensor) { return X.shape(2); };
  EXPECT_THAT(Refusal(Binary),
              AllOf(StartsWith(lineOf(Line + 1)),
                    HasSubstr("'x' f32[2, 3] and 'y' f32[4]")));
  EXPECT_THAT(Refusal(Unary),
              AllOf(StartsWith(lineOf(Line + 2)), HasSubstr("'in1' f32[4]")));
  EXPECT_THAT(Refusal(Subscript), StartsWith(lineOf(Line + 3)));
  EXPECT_THAT(Refusal(Deferred), StartsWith(lineOf(Line + 4) + "reshape"));
  EXPECT_THAT(Refusal(Axis), StartsWith(lineOf(Line + 5)));
}

TEST(JitTest, TakesVectorsAndSizes) {
  Jit F = jit([](Tensor X, Tensor Y) { return X + Y * Size::symbol("N"); },
              uncached());
  std::vector<Array> Inputs = {counting({2}), counting({2})};
  std::vector<WeftSize> Sizes = {{"N", 4}};
  EXPECT_THAT(valuesOf(F(Inputs, {{"N", 2}})), ElementsAre(0, 3));
  EXPECT_THAT(valuesOf(F({Inputs[0], Inputs[1]}, {{"N", 3}})),
              ElementsAre(0, 4));
  EXPECT_THAT(valuesOf(F(views(Inputs), Sizes)), ElementsAre(0, 5));
  EXPECT_THAT(valuesOf(F.run(Call(views(Inputs)).with(Sizes))),
              ElementsAre(0, 5));
  EXPECT_THAT(F(Inputs).error().message(), HasSubstr("'N' has no value"));
}

TEST(JitTest, AFullCacheNamesTheOpThatOverflowsIt) {
  JitOptions Options = uncached();
  Options.InputNames = {"cache", "fresh"};
  int Line = __LINE__ + 3;
  auto Append = [](Tensor Cache, Tensor New) {
    Size Used = Size::symbol("Used"), End = Used + New.shape(0);
    return update(Cache, sliceScatter(Cache, New, 0, Used, End));
  };
  Jit F = jit(Append, Options);
  std::vector<Array> Inputs = {counting({4}), counting({2})};
  EXPECT_THAT(valuesOf(F(Inputs, {{"Used", 2}})), ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(
      F(Inputs, {{"Used", 3}}).error().message(),
      AllOf(StartsWith(
                lineOf(Line) +
                "slice_scatter: 2 values do not fit the slice of axis 0, "
                "whose extent is 4 (given 'cache' f32[4] and 'fresh' f32[2])"),
            HasSubstr("false with Used = 3")));
}

TEST(JitTest, ACaptureRunsOnlyWhenItIsReplayed) {
  Jit F = jit([](Tensor X) { return update(X, X + 1); }, uncached());
  const Context &Owner = F.context();
  DLDevice Device = Owner.bestDevice();
  Array X = exitOnError(Owner.copy(counting({2}), Device));
  Capture Twice = exitOnError(Capture::create(Owner, Device, [&](void *Stream) {
    Error Err = F.call({{X}, {X}, Stream});
    return Err ? Err : F.call({{X}, {X}, Stream});
  }));
  EXPECT_THAT(valuesOf(std::vector{X}), ElementsAre(0, 1));
  for (int I = 0; I < 3; ++I)
    ASSERT_FALSE(Twice.replay());
  EXPECT_THAT(valuesOf(std::vector{X}), ElementsAre(6, 7));

  // A GPU meets the failure as it captures, and the simulator as it replays.
  Expected<Capture> Failing = Capture::create(
      Owner, Device, [](void *) { return Error(WeftErrorIO, "the host's"); });
  EXPECT_EQ((Failing ? Failing->replay() : Failing.error()).message(),
            "the host's");
}

TEST(JitTest, CallsRunOnAStreamOfTheContext) {
  Jit F = jit([](Tensor X) { return update(X, X + 1); }, uncached());
  const Context &Owner = F.context();
  DLDevice Device = Owner.bestDevice();
  EXPECT_EQ(api().CountGPUs() > 0, Device.device_type == kDLCUDA);
  std::shared_ptr<void> Stream = exitOnError(Owner.createStream(Device));
  Array X = exitOnError(Owner.copy(counting({2}), Device));
  ASSERT_FALSE(F.call({{X}, {X}, Stream.get()}));
  ASSERT_FALSE(Owner.wait(Device, Stream.get()));
  EXPECT_THAT(valuesOf(std::vector{X}), ElementsAre(1, 2));
  EXPECT_EQ(Owner.createStream(gpu(api().CountGPUs())).error().code(),
            WeftErrorUnsupported);
}

TEST(JitTest, EveryOpFunctionNamesAnOp) {
  Graph Unknown;
  Unknown.output(Value::op("nonsense", {}));
  std::string Refusal = Unknown.compile(Context()).error().message();
  ASSERT_THAT(Refusal, HasSubstr("unknown op"));
#define WEFT_OP(Name) {#Name, [](const Value &X) { return weft::Name(X); }},
  std::pair<const char *, Value (*)(const Value &)> Ops[] = {
#include "weft/Embed/Ops.def"
  };
  for (auto [Name, Apply] : Ops) {
    Graph G;
    G.output(Apply(G.input("x", DType::F32, {2})));
    EXPECT_THAT(G.compile(Context()).error().message(),
                testing::Not(HasSubstr("unknown op")))
        << Name;
  }
}

TEST(JitTest, ChecksCustomOps) {
  Jit F = jit(
      [](Tensor X) {
        Graph(X).defineOp("half",
                          "define float @half(float %x) {\n"
                          "  %y = fmul float %x, 0.5\n  ret float %y\n}");
        return custom("half", {X + 1});
      },
      uncached());
  Array X = counting({2});
  EXPECT_THAT(valuesOf(exitOnError(F.trace({X})).check(Call({X}))),
              ElementsAre(0.5, 1));
}

TEST(JitTest, RefusesCustomOpsThatCannotBeLowered) {
  std::pair<const char *, const char *> Cases[] = {
      {"not IR", "custom op 'op': "},
      {"define float @other(float %x) { ret float %x }",
       "no function of that name"},
      {"define double @op(double %x) { ret double %x }", "its use needs"},
      {"declare float @g(float)\n"
       "define float @op(float %x) { %y = call float @g(float %x) ret float %y "
       "}",
       "custom op 'op': "}};
  for (auto [IR, Reason] : Cases) {
    Jit F = jit(
        [IR](Tensor X) {
          Graph(X).defineOp("op", IR);
          return custom("op", {X});
        },
        uncached());
    auto Outputs = F(counting({2}));
    EXPECT_EQ(Outputs.error().code(), WeftErrorInvalidProgram) << IR;
    EXPECT_THAT(Outputs.error().message(), HasSubstr(Reason));
  }
}

TEST(JitTest, SchedulesByHand) {
  Jit F = jit(
      [](Tensor X) {
        Tensor Y = sum((X * X).named("square"), 1);
        Schedule S(Y);
        S.split(Y, 1, 32);
        S.parallelize(Y, 0, Loop::Grid);
        S.parallelize(Y, 2, Loop::Thread);
        Tensor Partial = S.rfactor(Y, {1});
        S.propagate(Partial);
        S.inlineMost();
        return Y;
      },
      uncached());
  Array X = counting({5, 64});
  Function Traced = exitOnError(F.trace({X}));
  EXPECT_EQ(Traced.check(Call({X})).error().message(), "");
  std::string Report = exitOnError(Traced.emit("report"));
  EXPECT_THAT(Report, testing::ContainsRegex("\"block\": ?32"));
  EXPECT_THAT(Report, testing::ContainsRegex("\"grid\": ?5"));
  EXPECT_THAT(Report, HasSubstr("\"square\""));
  Function Reread = exitOnError(
      Function::parse(F.context(), exitOnError(Traced.emit("schedule"))));
  EXPECT_EQ(exitOnError(Reread.emit("ptx")), exitOnError(Traced.emit("ptx")));
}

TEST(JitTest, EveryScheduleCallSpellsItsCommand) {
  Graph G;
  Tensor X = G.input("x", DType::F32, {8, 8}, {Value({1, 0}).as("order")});
  Tensor T = exp(X).named("t"), Y = (-T).named("y");
  G.output(Y);
  Schedule S(Y);
  Tensor Loaded = S.cacheAfter(X);
  S.cacheBefore(Y);
  G.output(T);
  S.cacheFork(T);
  S.reorder(Y, {1, 0});
  S.resize(Y, 1, 0, 8);
  S.merge(Y, 0);
  S.setLoopDomain(T, Y);
  S.inlineAt(Loaded, 0);
  S.setMemory(Loaded, Memory::Shared);
  S.setAllocationOrder(Loaded, {1, 0});
  Function F = exitOnError(G.compile(uncached().Owner));
  std::vector<Array> Inputs = exitOnError(F.createInputs({}));
  EXPECT_EQ(Inputs[0].strides[1], 8);
  EXPECT_EQ(F.check(Call(views(Inputs))).error().message(), "");

  S.split(Y, 9, 2);
  EXPECT_EQ(exitOnError(G.compile(Context())).emit("ptx").error().code(),
            WeftErrorInvalidSchedule);
}

TEST(JitTest, ScheduleSpreadsAReductionOverKernels) {
  Graph G;
  Tensor X = G.input("x", DType::F32, {8, 9});
  Tensor T = exp(X).named("t"), Y = sum(T, 0).named("y"), Z = (-X).named("z");
  G.output(Y);
  G.output(Z);
  Schedule S(Y);
  S.kernel({Y});
  S.split(Y, 0, 4);
  S.parallelize(Y, 0, Loop::Grid);
  S.recompute({T});
  S.rfactor(Y, {1});
  S.defer({Y});
  S.kernel({Y});
  S.part({Z});
  S.align(Z, 1, 4);
  S.reverse(Z, 0);
  Tensor Row = S.cacheAfter(X);
  S.setLoopDomain(Row, Z);
  S.inlineAt(Row, 2);
  S.prefetch(Row);
  S.minBlocks(2);
  Function F = exitOnError(G.compile(uncached().Owner));
  std::vector<Array> Inputs = exitOnError(F.createInputs({}));
  EXPECT_EQ(F.check(Call(views(Inputs))).error().message(), "");
  EXPECT_THAT(exitOnError(F.emit("segments")), HasSubstr("kernel 1"));
}

TEST(JitTest, TimingLeavesTheInputsAlone) {
  Jit F = jit([](Tensor X) { return update(X, X + 1); }, uncached());
  // Filling L2 would take thousands of copies of a small tensor.
  constexpr int64_t Size = 1 << 20;
  Array X =
      exitOnError(F.context().copy(counting({Size}), F.context().bestDevice()));
  EXPECT_GT(exitOnError(exitOnError(F.trace({X})).time(Call({X}))), 0);
  EXPECT_EQ(valuesOf(std::vector<Array>{X}),
            valuesOf(std::vector<Array>{counting({Size})}));
}

TEST(JitTest, EightThreadsTraceAndCallAtOnce) {
  Jit F = jit([](Tensor X) { return sum(X); }, uncached());
  std::vector<std::thread> Threads;
  for (int Thread = 0; Thread < 8; ++Thread)
    Threads.emplace_back([&, Thread] {
      for (int Size = Thread; Size < 40; Size += 3)
        EXPECT_THAT(valuesOf(F(counting({Size}))),
                    ElementsAre(Size * (Size - 1) / 2));
    });
  for (std::thread &Thread : Threads)
    Thread.join();
}

TEST(JitTest, SmallWindowsOnHugeViewsAreRight) {
  auto Run = [](const std::string &Body, int64_t Size) {
    Function F = exitOnError(
        Function::parse(uncached().Owner, "func f(x: f32[N]) {" + Body + "}"));
    std::vector<Array> Inputs = {counting({Size})};
    return valuesOf(F.run(Call(views(Inputs))));
  };
  // The bounds checks of idle threads would wrap around.
  EXPECT_THAT(Run(R"(
    wide = pad(x, [[58095135, 365803123]])
    rest = concatenate([wide, -wide], 0)[653207830:]
    return pad(rest, [[661565277, 84390859]])[80439199::188116964] + 1)",
                  20000),
              ElementsAre(1, 1, 1, 1, 1));
  // The address is the small difference of two large numbers.
  EXPECT_THAT(Run(R"(
    wide = flip(pad(x[::387][: (N + 386) / 774], [[2, 358895560]]), 0)
    return repeat(wide, 2, 0)[717791125:717791130] + 1)",
                  4097),
              ElementsAre(775, 388, 388, 1, 1));
}

TEST(JitTest, LongFormulaCompilesFromASmallStack) {
  Jit F = jit(
      [](Tensor X) {
        for (int I = 0; I < 1000; ++I)
          X = abs(X + 1);
        return X;
      },
      uncached());
  llvm::thread(std::optional(256U << 10), [&] {
    EXPECT_THAT(valuesOf(F(counting({2}))), ElementsAre(1000, 1001));
  }).join();
}
} // namespace
