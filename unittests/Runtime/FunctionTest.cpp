//===- FunctionTest.cpp - Calls, specialisations and caches ---------------===//
#include "FunctionFixture.h"
#include "weft/Interpreter/Interpreter.h"
#include "llvm/Support/FormatVariadic.h"
#include "gmock/gmock.h"
#include <barrier>
#include <malloc.h>
#include <numeric>
#include <random>
#include <thread>

using namespace weft;
using namespace weft::fixture;
using testing::ElementsAre;
using testing::HasSubstr;

// The sanitizers bring their own malloc.
#if defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define WEFT_SANITIZED
#endif
#endif
static thread_local size_t Allocations = 0;
#ifndef WEFT_SANITIZED
extern "C" void *realMalloc(size_t) __asm__("__libc_malloc");
extern "C" void *malloc(size_t Bytes) {
  ++Allocations;
  return realMalloc(Bytes);
}
#endif

namespace {
constexpr StringRef Norm = "func norm(x: f32[M, 64]) {\n"
                           " return x / sum(abs(x), axis=1, keepdims=true)\n}";
/// Too large for any one kernel, so it needs a workspace.
constexpr StringRef TwoPasses =
    "func centre(x: f32[2048, 1024]) {\n return x - mean(x)\n}";

TEST_F(FunctionTest, RefusesTensorsThatDoNotFit) {
  Function F = make("func f(a: f32[N, 4], b: f32[2 * N + 1]) {\n"
                    " require(N % 2 == 0)\n return a * 2, b * 2\n}");
  auto Refuses = [&](ArrayRef<TensorRef> In, StringRef Cause) {
    return failsWith(F.prepare(*On, {In}).takeError(),
                     ErrorCode::InvalidArgument, Cause);
  };
  View A = {X, {2, 4}}, B = {X, {5}};
  EXPECT_TRUE(succeeds(F.prepare(*On, {{A, B}}).takeError()));
  EXPECT_TRUE(Refuses({A}, "takes 2 inputs, not 1"));
  EXPECT_TRUE(
      Refuses({A, View{X, {5}, {}, DType::I32}}, "must be f32, not i32"));
  EXPECT_TRUE(Refuses({A, A}, "input 'b' must have rank 1, not 2"));
  EXPECT_TRUE(Refuses({A, View{X, {6}}},
                      "input 'b' has the shape [6], but must "
                      "have [2 * N + 1] with N = 2"));
  EXPECT_TRUE(Refuses({View{X, {-2, 4}}, B}, "has the shape [-2, 4]"));
  EXPECT_TRUE(Refuses({View{X, {1, 4}}, View{X, {3}}},
                      "needs N % 2 == 0, which is false with N = 1"));
  EXPECT_TRUE(failsWith(call(F, {A, B}, {View{Y, {2, 4}}, View{Y + 8, {4}}}),
                        ErrorCode::InvalidArgument, "output 1 has the shape"));
  EXPECT_TRUE(failsWith(call(F, {A, B}, {View{Y, {2, 4}}, View{nullptr, {5}}}),
                        ErrorCode::InvalidArgument, "output 1 has no data"));
  EXPECT_TRUE(failsWith(call(F, {A, B}, {}), ErrorCode::InvalidArgument,
                        "neither outputs"));
  EXPECT_TRUE(
      failsWith(F.call(cantFail(testContext()->simulator()), {{A, B}}, {}),
                ErrorCode::InvalidArgument, "another context"));
}

TEST_F(FunctionTest, RefusesSizesThatOverflow) {
  Function F = make(Double);
  expectDoubles(F, {X, {4, 4}, {0, 0}});
  int64_t Huge = int64_t(1) << 40;
  EXPECT_TRUE(
      failsWith(F.prepare(*On, {{View{X, {Huge, Huge}, {0, 0}}}}).takeError(),
                ErrorCode::LimitExceeded));
  EXPECT_TRUE(
      failsWith(F.prepare(*On, {{View{X, {4, 4}, {INT64_MIN, 1}}}}).takeError(),
                ErrorCode::LimitExceeded));
}

TEST_F(FunctionTest, SolvesForSymbolsAndTakesTheRest) {
  Function F = make("func f(a: f32[K + 2 * N], b: f32[N + 1], M: size) {\n"
                    " return arange(M + K, dtype=f32) + N\n}");
  EXPECT_THAT(F.freeSymbols(), ElementsAre("M"));
  View A = {X, {7}}, B = {X, {4}}, Out = {Y, {3}};
  ASSERT_TRUE(succeeds(F.call(*On, {{A, B}, {Out}, {2}}, {})));
  EXPECT_THAT(Out.values(), ElementsAre(3, 4, 5));
  EXPECT_TRUE(
      failsWith(call(F, {A, B}, {Out}), ErrorCode::InvalidArgument, "[M]"));
  EXPECT_TRUE(failsWith(F.call(*On, {{View{X, {5}}, B}, {Out}, {4}}, {}),
                        ErrorCode::InvalidArgument, "K = -1"));
}

TEST_F(FunctionTest, HostScalarsDoNotRecompile) {
  Function F = make("func f(x: f32[2], s: f64[] host) {\n return x * s\n}");
  for (double Scale : {3.0, -0.5}) {
    View Out = {Y, {2}};
    ASSERT_TRUE(succeeds(
        call(F, {View{X + 4, {2}}, View{&Scale, {}, {}, DType::F64}}, {Out})));
    EXPECT_THAT(Out.values(), ElementsAre(4 * Scale, 5 * Scale));
  }
  EXPECT_EQ(F.numSpecializations(), 1U);
}

TEST_F(FunctionTest, TakesAnyLayout) {
  Function F = make(Double);
  char *Odd = reinterpret_cast<char *>(X + 4096) + 1;
  std::memcpy(Odd, X, 1024);
  for (const View &In : std::vector<View>{{X, {6, 8}},
                                          {X, {6, 8}, {1, 6}},
                                          {X, {6, 8}, {20, 1}},
                                          {X, {6, 8}, {40, 3}},
                                          {X + 100, {6, 8}, {-8, -1}},
                                          {X + 100, {6, 8}, {-11, 1}},
                                          {X, {6, 8}, {0, 1}},
                                          {X, {6, 8}, {1, 1}},
                                          {X + 1, {6, 8}},
                                          {Odd, {6, 8}},
                                          {X, {1, 8}, {-77, 1}},
                                          {X, {6, 1}, {1, 0}},
                                          {nullptr, {0, 8}, {5, 5}}})
    expectDoubles(F, In);
  for (const View &Out : std::vector<View>{{Y, {6, 8}, {1, 6}},
                                           {Y + 3, {6, 8}, {30, 2}},
                                           {Y + 100, {6, 8}, {-8, 1}}})
    expectDoubles(F, {X, {6, 8}}, Out);
}

TEST_F(FunctionTest, DescribesLayoutsThroughTheExtents) {
  Function F = make("func f(x: f32[A, B, C]) {\n return -x\n}");
  EXPECT_THAT(layoutOf(F, {X, {2, 3, 4}, {12, 1, 3}}),
              testing::AnyOf(HasSubstr("order [0, 2, 1]"),
                             HasSubstr("strides [B * C, 1, B]"),
                             HasSubstr("strides [C * B, 1, B]")));
  EXPECT_THAT(layoutOf(F, {X, {2, 3, 4}, {100, 4, 1}}),
              HasSubstr("strides [in0_stride0, C, 1]"));
  EXPECT_EQ(layoutOf(F, {X, {1, 3, 1}, {9, 1, 9}}),
            layoutOf(F, {X, {2, 3, 4}}));
  Function Static = make("func f(x: f32[3, 4]) {\n return -x\n}");
  EXPECT_THAT(layoutOf(Static, {X + 2, {3, 4}, {10, 1}}),
              HasSubstr("strides [10, 1] align 8"));
}

TEST_F(FunctionTest, DeclaredStridesMayBindSymbols) {
  Function F = make("func f(x: f32[3, 4] strides [S, 1]) {\n return x * 2\n}");
  EXPECT_TRUE(F.freeSymbols().empty());
  expectDoubles(F, {X, {3, 4}, {8, 1}});
  expectDoubles(F, {X, {3, 4}, {5, 1}});
  EXPECT_TRUE(failsWith(call(F, {View{X, {3, 4}, {1, 3}}}, {View{Y, {3, 4}}}),
                        ErrorCode::InvalidArgument, "strides [S, 1]"));
}

TEST_F(FunctionTest, ADeclaredStrideHasItsValueWhereItAddressesNothing) {
  Function F = make("func f(x: f32[1, 2] strides [S, 1]) {\n return x * S\n}");
  View Out = {Y, {1, 2}};
  for (int64_t Stride : {40, 48, 56}) {
    ASSERT_TRUE(succeeds(call(F, {View{X, {1, 2}, {Stride, 1}}}, {Out})));
    EXPECT_THAT(Out.values(), ElementsAre(0, Stride));
  }
}

TEST_F(FunctionTest, ChangingSizesAndStridesCompileLittle) {
  Function Rows = make("func f(x: f32[M, 8]) {\n return x * 2\n}");
  for (int64_t M = 0; M < 64; ++M)
    expectDoubles(Rows, {X, {M, 8}, {8 * (M + 2), 1}});
  EXPECT_LE(Rows.numSpecializations(), 4U);
  Function Static = make("func f(x: f32[3, 8]) {\n return x * 2\n}");
  for (int64_t Stride = 16; Stride < 512; Stride += 8)
    expectDoubles(Static, {X, {3, 8}, {Stride, 1}});
  EXPECT_LE(Static.numSpecializations(), 5U);
}

TEST_F(FunctionTest, ASlowLayoutDoesNotCaptureFastCalls) {
  for (const View &Slow : {View{X + 1, {8, 8}}, View{X, {8, 8}, {64, 2}}}) {
    Function F = make(Double);
    expectDoubles(F, Slow);
    expectDoubles(F, {X, {8, 8}});
    EXPECT_EQ(F.numSpecializations(), 2U);
  }
}

TEST_F(FunctionTest, PreparesFromShapesAlone) {
  Function F = make(Double);
  View Shape = {nullptr, {6, 8}, {1, 6}}, In = {X, {6, 8}, {1, 6}};
  View Out = {Y, {6, 8}, {1, 6}};
  EXPECT_TRUE(failsWith(call(F, {In}, {Out}, {.MayCompile = false}),
                        ErrorCode::NotCompiled));
  Prepared P = cantFail(F.prepare(*On, {{Shape}}));
  ASSERT_EQ(P.Outputs.size(), 1U);
  EXPECT_THAT(P.Outputs[0].Extents, ElementsAre(6, 8));
  EXPECT_THAT(P.Outputs[0].Strides, ElementsAre(1, 6));
  EXPECT_EQ(P.Outputs[0].Bytes, 6 * 8 * 4U);
  EXPECT_EQ(P.WorkspaceBytes, 0U);
  EXPECT_EQ(P.Kernels.size(), 1U);
  EXPECT_TRUE(succeeds(call(F, {In}, {Out}, {.MayCompile = false})));
  EXPECT_EQ(Y[47], 94);
}

TEST_F(FunctionTest, ViewsCostNoKernelUnlessTheyHaveMemoryOfTheirOwn) {
  Function F =
      make("func f(x: f32[8]) {\n return x[2::2]\n}", {.AliasViews = true});
  View In = {X, {8}};
  Prepared P = cantFail(F.prepare(*On, {{In}}));
  EXPECT_EQ(P.Outputs[0].Input, 0U);
  EXPECT_EQ(P.Outputs[0].Offset, 8);
  Counters Count;
  EXPECT_TRUE(
      succeeds(call(F, {In}, {View{X + 2, {3}, {2}}}, {.Count = &Count})));
  EXPECT_EQ(Count.Launches, 0U);
  View Own = {Y, {3}, {2}};
  EXPECT_TRUE(succeeds(call(F, {In}, {Own})));
  EXPECT_THAT(Own.values(), ElementsAre(2, 4, 6));
}

TEST_F(FunctionTest, UpdatesInPlace) {
  Function F = make("func f(x: f32[4], y: f32[4]) {\n"
                    " return update(x, flip(x) + y)\n}");
  View A = {X, {4}, {2}}, B = {X + 1, {4}, {2}};
  ASSERT_TRUE(succeeds(call(F, {A, B}, {})));
  EXPECT_THAT(A.values(), ElementsAre(7, 7, 7, 7));
  EXPECT_THAT(B.values(), ElementsAre(1, 3, 5, 7));
  EXPECT_TRUE(failsWith(call(F, {A, A}, {}), ErrorCode::Overlap));
  EXPECT_TRUE(failsWith(call(F, {A, B}, {B}), ErrorCode::InvalidArgument,
                        "must be that tensor"));
}

TEST_F(FunctionTest, RefusesExactlyTheOverlapsThatShareAnElement) {
  Options.MaxSpecializations = 1000;
  restart();
  Function F = make(Double);
  EXPECT_TRUE(failsWith(call(F, {View{X, {4, 4}}}, {View{Y, {4, 4}, {0, 1}}}),
                        ErrorCode::Overlap, "its elements overlap"));
  EXPECT_TRUE(failsWith(call(F, {View{X, {4, 4}}}, {View{X + 12, {4, 4}}}),
                        ErrorCode::Overlap,
                        "output 0 is written, but overlaps input 'x'"));
  // Each element holds its own position, so the values tell what is shared.
  std::mt19937 Random(1);
  auto Pick = [&](int Low, int High) {
    return Low + int(Random() % (High - Low + 1));
  };
  unsigned Shared = 0;
  for (unsigned Round = 0; Round < 300; ++Round) {
    std::iota(X, X + 1024, 0.0F);
    View In = {X + 101 + 2 * Pick(0, 10), {3, 3}, {-Pick(14, 20), Pick(2, 4)}};
    View Out = {X + 61 + 2 * Pick(0, 20), {3, 3}, {Pick(14, 20), Pick(2, 4)}};
    if (llvm::any_of(In.values(), [&](double Position) {
          return llvm::is_contained(Out.values(), Position);
        })) {
      ++Shared;
      EXPECT_TRUE(failsWith(call(F, {In}, {Out}), ErrorCode::Overlap));
    } else {
      expectDoubles(F, In, Out);
    }
  }
  EXPECT_THAT(Shared, testing::AllOf(testing::Gt(50U), testing::Lt(250U)));
}

TEST_F(FunctionTest, TheWorkspaceIsTheHostsWhereItOffersOne) {
  Function F = make(TwoPasses);
  std::fill(X, Y, 3.0F);
  View In = {X, {2048, 1024}}, Out = {Y, {2048, 1024}};
  size_t Bytes = cantFail(F.prepare(*On, {{In}})).WorkspaceBytes;
  ASSERT_GT(Bytes, 0U);
  DeviceTensor Scratch(*On, HostTensor(DType::U8, {int64_t(Bytes) + 4}));
  char *Start = static_cast<char *>(Scratch.ref().Data);
  auto With = [&](void *At, size_t Size) {
    return call(F, {In}, {Out}, {.Workspace = At, .WorkspaceBytes = Size});
  };
  EXPECT_TRUE(
      failsWith(With(Start, Bytes - 1), ErrorCode::InvalidArgument, "needs"));
  EXPECT_TRUE(
      failsWith(With(Start + 4, Bytes), ErrorCode::InvalidArgument, "align"));
  EXPECT_TRUE(failsWith(With(X, Bytes), ErrorCode::Overlap, "workspace"));

  void *Offered = nullptr, *Freed = nullptr;
  auto Allocate = [&](size_t Size) {
    return Size == Bytes ? Offered : nullptr;
  };
  auto Free = [&](void *Old) { Freed = Old; };
  CallOptions Allocator = {.Allocate = Allocate, .Free = Free};
  EXPECT_TRUE(
      failsWith(call(F, {In}, {Out}, Allocator), ErrorCode::OutOfMemory));
  Offered = Start;
  Y[7] = 1;
  EXPECT_TRUE(succeeds(call(F, {In}, {Out}, Allocator)));
  EXPECT_EQ(Freed, Start);
  EXPECT_EQ(Y[7], 0);
  EXPECT_GT(llvm::count_if(Scratch.read().Bytes, [](uint8_t B) { return B; }),
            0);
}

TEST_F(FunctionTest, HandsOverItsLaunches) {
  Function F = make(Double);
  unsigned Launches = 0;
  auto Take = [&](const LoadedKernel &K, const Dispatch &D) {
    ++Launches;
    EXPECT_THAT(D.Arguments, testing::IsSupersetOf({uint64_t(X), uint64_t(Y)}));
    EXPECT_EQ(Y[1], 0) << "nothing has run";
    return K.launch(D);
  };
  EXPECT_TRUE(succeeds(
      call(F, {View{X, {4, 4}}}, {View{Y, {4, 4}}}, {.Intercept = Take})));
  EXPECT_EQ(Launches, 1U);
  EXPECT_EQ(Y[1], 2);
}

TEST_F(FunctionTest, ReportsAnIndexOutOfRangeAndGoesOn) {
  Function F = make("func f(x: f32[4], i: i32[2]) {\n return take(x, i)\n}");
  int32_t Indices[] = {-1, 4};
  View In = {X, {4}}, I = {Indices, {2}, {}, DType::I32}, Out = {Y, {2}};
  EXPECT_TRUE(failsWith(call(F, {In, I}, {Out}), ErrorCode::IndexOutOfRange));
  EXPECT_THAT(Out.values(), ElementsAre(3, testing::IsNan()));
  Indices[1] = 2;
  EXPECT_TRUE(succeeds(call(F, {In, I}, {Out})));
}

TEST_F(FunctionTest, NoIndexIntoAnEmptyAxisIsInRange) {
  int32_t Indices[] = {0, 0};
  auto Some = [&](int64_t Count) {
    return View{Indices, {Count}, {}, DType::I32};
  };
  for (unsigned Specializations : {0, 8}) {
    Options.MaxSpecializations = Specializations;
    restart();
    for (bool Writes : {false, true}) {
      Function F = make(Writes ? "func f(x: f32[N], i: i32[K]) {\n"
                                 " return index_put(x, [i], 7)\n}"
                               : "func f(x: f32[N], i: i32[K]) {\n"
                                 " return take(x, i)\n}");
      auto Call = [&](int64_t N, int64_t K) {
        return call(F, {View{X, {N}}, Some(K)}, {View{Y, {Writes ? N : K}}});
      };
      EXPECT_TRUE(succeeds(Call(3, 2)));
      EXPECT_TRUE(succeeds(Call(0, 0)));
      EXPECT_TRUE(failsWith(Call(0, 2), ErrorCode::IndexOutOfRange,
                            "an empty axis with K = 2, N = 0"));
    }
  }
  Function Fixed =
      make("func f(x: f32[0], i: i32[2]) {\n return take(x, i)\n}");
  EXPECT_TRUE(failsWith(call(Fixed, {View{X, {0}}, Some(2)}, {View{Y, {2}}}),
                        ErrorCode::IndexOutOfRange));
}

TEST_F(FunctionTest, RefusesSizesThatItsScheduleRulesOut) {
  Function F = make("func f(x: f32[M, N]) {\n y = x * 2\n return y\n}\n"
                    "schedule {\n assume(N <= 8)\n}");
  expectDoubles(F, {X, {2, 8}});
  EXPECT_TRUE(failsWith(call(F, {View{X, {2, 9}}}, {View{Y, {2, 9}}}),
                        ErrorCode::InvalidSchedule, "N <= 8"));
}

TEST_F(FunctionTest, CallsProgramsOfManyTensorsAndKernels) {
  constexpr int64_t Tensors = 300;
  std::string Parameters, Results;
  std::vector<View> In, Out;
  for (int64_t I = 0; I < Tensors; ++I) {
    Parameters += llvm::formatv("x{0}: f32[N, {1}], ", I, 1 + I % 5);
    Results += llvm::formatv("{0}sum(x{1})", I ? ", " : "", I);
    In.push_back({X + 16 * I, {3, 1 + I % 5}});
    Out.push_back({Y + I, {}});
  }
  Function F = make("func f(" + Parameters + ") {\n return " + Results + "\n}");
  ASSERT_TRUE(succeeds(call(F, SmallVector<TensorRef>(ArrayRef(In)),
                            SmallVector<TensorRef>(ArrayRef(Out)))));
  for (int64_t I = 0; I < Tensors; ++I)
    EXPECT_EQ(Y[I], llvm::sum_of(In[I].values())) << I;
}

TEST_F(FunctionTest, TheLastSpecializationServesEveryCall) {
  Options.MaxSpecializations = 3;
  restart();
  Function F = make(Double);
  std::mt19937 Random(1);
  for (unsigned Round = 0; Round < 100; ++Round) {
    auto Pick = [&](int Low, int High) {
      return Low + int64_t(Random() % (High - Low + 1));
    };
    int64_t Rows = Pick(0, 9), Columns = Pick(0, 40), Gap = Pick(1, 3);
    expectDoubles(
        F,
        {X + 4096 + Pick(0, 3), {Rows, Columns}, {Pick(-50, 50), Pick(-2, 2)}},
        {Y + Pick(0, 3), {Rows, Columns}, {Gap, Gap * Rows}});
  }
  EXPECT_EQ(F.numSpecializations(), 3U);
}

TEST_F(FunctionTest, GeneralCodeReducesOverNoElements) {
  Options.MaxSpecializations = 0;
  restart();
  Function F =
      make("func f(x: f32[M, K], w: f32[K, N]) {\n"
           " return sum(x, axis=1) + 1, prod(w, axis=0), x * 2, x @ w\n}");
  for (int64_t Bits = 0; Bits < 8; ++Bits) {
    SymbolValues At = {{"M", Bits & 1 ? 5 : 0},
                       {"K", Bits & 2 ? 70 : 0},
                       {"N", Bits & 4 ? 3 : 0}};
    const Graph &G = F.source().Function;
    std::vector<HostTensor> In = cantFail(randomInputs(G, At, 1));
    std::vector<HostTensor> Out = cantFail(runFunction(F, *On, In, At));
    EXPECT_EQ(cantFail(compareWithInterpreter(G, In, Out, {At})).Mismatch, "");
  }
  EXPECT_EQ(F.numSpecializations(), 1U);
}

TEST_F(FunctionTest, GeneralCodeKeepsTheAssumptionsOfASchedule) {
  Options.MaxSpecializations = 0;
  restart();
  Function F =
      make("func f(x: f32[N]) {\n y = x * 2\n return y\n}\n"
           "schedule {\n assume(N <= 64)\n parallelize(y, 0, thread)\n}");
  for (int64_t N : {64, 0, 3})
    expectDoubles(F, {X, {N}});
  EXPECT_TRUE(failsWith(call(F, {View{X, {65}}}, {View{Y, {65}}}),
                        ErrorCode::InvalidSchedule, "N <= 64"));
  EXPECT_EQ(F.numSpecializations(), 1U);
}

TEST_F(FunctionTest, AnEmptyPieceDoesNotPinASize) {
  Function F =
      make("func f(x: f32[N]) {\n return x[-40:] * 2, sum(x[:-40])\n}");
  for (int64_t N = 1; N < 60; ++N) {
    int64_t Old = std::max<int64_t>(N - 40, 0);
    View Kept = {Y, {N - Old}}, Evicted = {Y + 64, {}};
    ASSERT_TRUE(succeeds(call(F, {View{X, {N}}}, {Kept, Evicted})));
    EXPECT_EQ(Kept.values().front(), 2 * Old);
    EXPECT_EQ(Kept.values().back(), 2 * (N - 1));
    EXPECT_THAT(Evicted.values(), ElementsAre(Old * (Old - 1) / 2));
  }
  EXPECT_LE(F.numSpecializations(), 6U);
}

TEST_F(FunctionTest, CompilingDiesDownForManyChangingLengths) {
  Function F =
      make("func f(a: f32[A], b: f32[B], c: f32[C], d: f32[D], e: f32[E], "
           "g: f32[G]) {\n return concatenate([a, b, c, d, e, g])\n}");
  std::mt19937 Random(1);
  for (unsigned Round = 0; Round < 300; ++Round) {
    std::vector<View> Pieces;
    std::vector<double> Wanted;
    while (Pieces.size() < 6) {
      Pieces.push_back(
          {X + Random() % 8 * 4, {Random() % 3 ? int64_t(Random() % 700) : 0}});
      llvm::append_range(Wanted, Pieces.back().values());
    }
    View Out = {Y, {int64_t(Wanted.size())}};
    ASSERT_TRUE(succeeds(
        call(F, std::vector<TensorRef>(Pieces.begin(), Pieces.end()), {Out})));
    ASSERT_EQ(Out.values(), Wanted);
  }
  EXPECT_LE(F.numSpecializations(), 25U);
}

TEST_F(FunctionTest, CompilingDiesDownForChangingLayouts) {
  Function F = make("func f(x: f32[2, 3, 4, 5]) {\n return x * 2\n}");
  std::mt19937 Random(1);
  for (unsigned Round = 0; Round < 100; ++Round) {
    View In = {X + 4096, {2, 3, 4, 5}};
    while (In.Strides.size() < 4)
      In.Strides.push_back(int64_t(Random() % 41) - 20);
    expectDoubles(F, In);
  }
  EXPECT_LE(F.numSpecializations(), 16U);
}

TEST_F(FunctionTest, LogsMoreAtEachLevel) {
  std::map<unsigned, std::string> Log;
  Options.Log = [&](unsigned Level, StringRef Text) { Log[Level] += Text; };
  for (Options.DebugLevel = 0; Options.DebugLevel < 4; ++Options.DebugLevel) {
    Log.clear();
    restart();
    Function F = make(Double);
    expectDoubles(F, {X, {4, 4}});
    EXPECT_EQ(Log.size(), Options.DebugLevel);
  }
  EXPECT_THAT(Log[1], HasSubstr("twice compiled"));
  EXPECT_THAT(Log[2], HasSubstr("schedule {"));
  EXPECT_THAT(Log[3], HasSubstr("ptx_kernel"));
}

TEST_F(FunctionTest, EqualFunctionsShareWhatIsCompiled) {
  for (unsigned Round = 0; Round < 3; ++Round) {
    Function F = make(Double);
    expectDoubles(F, {X, {4, 4}});
  }
  EXPECT_EQ(Owner->statistics().Compiled, 1U);
  // An option that leaves the kernel as it is.
  Function Other = make(Double, {.Strict = true});
  expectDoubles(Other, {X, {4, 4}});
  EXPECT_EQ(Owner->statistics().Compiled, 2U);
  EXPECT_EQ(Owner->statistics().KernelsCompiled, 1U);
}

TEST_F(FunctionTest, ThreadsCallAndCompileAtOnce) {
  constexpr unsigned Threads = 8;
  Function Common = make(Norm);
  std::barrier Start(Threads);
  std::vector<std::jthread> Running;
  for (unsigned Id = 0; Id < Threads; ++Id)
    Running.emplace_back([&, Id] {
      Function Equal = make(Norm);
      Function Own =
          make("func f(x: f32[M, 64]) {\n return x - max(x, axis=0) * " +
               std::to_string(Id + 2) + "\n}");
      Start.arrive_and_wait();
      for (unsigned Round = 0; Round < 4; ++Round)
        for (Function *F : {&Common, &Equal, &Own}) {
          const Graph &G = F->source().Function;
          auto In = cantFail(randomInputs(G, {{"M", 40}}, Id + Round));
          auto Out = runFunction(*F, cantFail(Owner->simulator()), In);
          ASSERT_TRUE(succeeds(Out.takeError()));
          EXPECT_EQ(cantFail(compareWithInterpreter(G, In, *Out)).Mismatch, "");
        }
    });
  Running.clear();
  EXPECT_EQ(Common.numSpecializations(), 1U);
  EXPECT_EQ(Owner->statistics().Compiled, 1 + Threads);
}

#ifndef WEFT_SANITIZED
TEST_F(FunctionTest, AWarmCallLeavesTheHeapAlone) {
  Function F = make(Norm);
  View In = {X, {40, 64}}, Out = {Y, {40, 64}};
  size_t Before = Allocations;
  ASSERT_TRUE(succeeds(call(F, {In}, {Out})));
  ASSERT_GT(Allocations, Before);
  In.Extents[0] = Out.Extents[0] = 39;
  Before = Allocations;
  Error Err = call(F, {In}, {Out});
  EXPECT_EQ(Allocations, Before);
  EXPECT_TRUE(succeeds(std::move(Err)));
}

TEST_F(FunctionTest, CompilingAndReleasingLeavesMemoryFlat) {
  auto Cycle = [&, Step = 1000](unsigned Count) mutable {
    while (Count--) {
      Function F = make("func f(x: f32[4]) {\n return x + " +
                        std::to_string(++Step) + "\n}");
      EXPECT_TRUE(succeeds(call(F, {View{X, {4}}}, {View{Y, {4}}})));
      EXPECT_EQ(Y[0], Step);
    }
    return mallinfo2().uordblks;
  };
  size_t Full = Cycle(150);
  EXPECT_LT(Cycle(300), Full + 100 * 1024);
}
#endif
} // namespace
