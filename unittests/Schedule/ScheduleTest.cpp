//===- ScheduleTest.cpp - Schedules that are written by hand --------------===//
#include "Support/Compiled.h"
#include "gmock/gmock.h"

using namespace weft;
using testing::HasSubstr;

/// Checks the values, and gives the compiled program.
static Compiled checked(StringRef Function, const llvm::Twine &Commands,
                        const RunOptions &Options = {}) {
  std::string Text = scheduled(Function, Commands.str());
  checkRoundTrip(Text, Options);
  return Compiled(Text, Options);
}

static std::string chain() {
  return program("x: f32[8, 6, 4]",
                 "a = exp(x); b = a + 1; y = sqrt(b); return y");
}
static std::string rowNorm(StringRef Shape) {
  return program("x: f32" + Shape.str(),
                 "e = exp(x); s = sum(e, 1, true); y = e / s; return y");
}

TEST(CommandsTest, TransformsKeepTheValues) {
  for (StringRef Commands :
       {"split(y, 1, 4); parallelize(y, 2, thread)",
        "split(y, 0, outer=3); parallelize(y, 0, grid)",
        "split(y, axis=-1, inner=3); split(y, -1, 2); parallelize(y, -1, "
        "vector)",
        "merge(y, 0); merge(y, 0); split(y, 0, 50); parallelize(y, 1, thread)",
        "reorder(y, [2, 0, 1]); merge(y, 0); parallelize(y, 0, grid)",
        "split(y, 0, 3); reverse(y, 0); reverse(y, 1); parallelize(y, 0, grid)",
        "resize(y, 1, 2, 3); parallelize(y, 1, thread)",
        "merge(y, 0); resize(y, 0, 1, 15); parallelize(y, 0, thread)",
        "parallelize(y, 0, cluster); parallelize(y, 1, unroll); min_blocks(4)"})
    for (StringRef Rest : {"; propagate(y)", "; propagate(y); inline_most()"})
      EXPECT_EQ(checkProgram(scheduled(chain(), (Commands + Rest).str()))
                    .BytesWritten,
                8 * 6 * 4 * 4u)
          << Commands.str();
}

TEST(CommandsTest, KindsSetTheLaunch) {
  Compiled C = checked(
      chain(),
      "split(y, 0, 2); parallelize(y, 0, grid); parallelize(y, 1, cluster); "
      "parallelize(y, 2, thread); parallelize(y, 3, thread); propagate(y)");
  EXPECT_EQ(C.report("kernels/0/grid"), "8");
  EXPECT_EQ(C.report("kernels/0/cluster"), "2");
  EXPECT_EQ(C.report("kernels/0/block"), "24");
}

TEST(CommandsTest, CachesAreTensorsOfTheirOwn) {
  std::string Function =
      program("x: f32[64]", "a = exp(x); y = a * 2; return a, y");
  for (StringRef Cache :
       {"cache_after(x)", "cache_after(a)", "cache_before(y)"})
    EXPECT_EQ(checked(Function, "c = " + Cache +
                                    "; parallelize(y, 0, thread); "
                                    "propagate(y); set_memory(c, shared)")
                  .storage("c"),
              "64 in shared");
  // The fork stores from other threads than those that compute.
  Compiled Fork = checked(Function, "c = cache_fork(a); parallelize(y, 0, "
                                    "thread); propagate(y); reverse(c, 0)");
  EXPECT_EQ(Fork.storage("a"), "1 in register");
  EXPECT_EQ(Fork.storage("a.copy"), "64 in shared");
}

TEST(CommandsTest, KernelsReadWhatIsStoredUnlessTheyRecomputeIt) {
  std::string Function =
      program("x: f32[64], w: f32[64]", "a = x * w; y = exp(a); return a, y");
  EXPECT_EQ(checkProgram(scheduled(Function, "kernel(a); kernel(y)")).BytesRead,
            3 * 256u);
  EXPECT_EQ(
      checkProgram(scheduled(Function, "kernel(a); kernel(y, recomputes=[a])"))
          .BytesRead,
      4 * 256u);
}

TEST(CommandsTest, PartsDivideTheGrid) {
  Compiled C =
      checked(program("a: f32[3, 32], b: f32[5, 64]",
                      "p = exp(a); q = sum(b, 1); return p, q"),
              "kernel(p); parallelize(p, 0, grid); parallelize(p, 1, thread); "
              "part(q); parallelize(q, 0, grid); parallelize(q, 1, thread)");
  EXPECT_EQ(C.launches(), 1u);
  EXPECT_EQ(C.report("kernels/0/grid"), "8");
  EXPECT_EQ(C.report("kernels/0/block"), "64");
}

TEST(CommandsTest, AssumedBoundServesEverySizeBelowIt) {
  std::string Text =
      scheduled(rowNorm("[3, N]"),
                "assume(N <= 96); parallelize(y, 0, grid); parallelize(y, 1, "
                "thread); propagate(y); inline_most()");
  for (int64_t N : {1, 33, 96})
    checkProgram(Text, {.Sizes = {{"N", N}}});
  EXPECT_EQ(Compiled(Text).report("kernels/0/block"), "96");
  EXPECT_TRUE(failsWith(tryCompile(Text, {.Sizes = {{"N", 97}}}).takeError(),
                        ErrorCode::InvalidSchedule, "N <= 96"));
}

TEST(CommandsTest, RefusalsNameTheLineAndTheCause) {
  std::string Chain = chain(), Norm = rowNorm("[8, 64]"),
              Wide = rowNorm("[4, 100000]"), Open = rowNorm("[8, N]"),
              Scan = program("x: f32[4, 64]", "y = cumsum(x, 1); return y"),
              Shift =
                  program("x: f32[64]", "a = exp(x); y = flip(a); return y"),
              Apart = program("x: f32[5], w: f32[7]",
                              "a = exp(x); b = exp(w); return a, b"),
              Update =
                  program("x: f32[64]", "y = flip(x); return update(x, y)"),
              Scatter = program(
                  "i: i64[6], v: f32[6]",
                  "z = zeros([9]); s = index_put(z, [i], v, add); return s"),
              Laid = program("x: f32[4, 5]",
                             "y = exp(x); return layout(y, order=[0, 1])");
  // A comment marks the line that is blamed, if that is not the last.
  struct {
    StringRef Function, Commands, Message;
  } Cases[] = {
      {Chain, "spilt(y, 0, 2)", "did you mean 'split'?"},
      {Chain, "split(y)", "split lacks its argument 'axis'"},
      {Chain, "merge(y, 0, axis=1)", "merge takes (t, axis), each once"},
      {Chain, "split(y, 0, 2, outer=2)", "either the inner or the outer"},
      {Chain, "split(z, 0, 2)", "tensor named 'z'"},
      {Chain, "split(y, 3, 2)", "'y' has 3 axes here, so no axis 3"},
      {Chain, "split(y, 0, 0)", "axis 0 of 'y' cannot be split by 0"},
      {Chain, "split(y, 0, K)", "no size named 'K'"},
      {Chain, "c = split(y, 0, 2)", "split gives no tensor"},
      {Chain, "merge(y, 2)", "axis 2 is the last of 'y'"},
      {Chain, "parallelize(y, 0, grid); merge(y, 0)", "are of different kinds"},
      {Chain, "reorder(y, [0, 1, 1])", "each of the 3 axes of 'y' once"},
      {Chain, "parallelize(y, 0, warp)", "must be one of serial, grid"},
      {Chain, "resize(y, 0, -4, -4)", "would be left with no iterations"},
      {Chain, "merge(y, 0); resize(y, 0, -1, 0)",
       "can be narrowed only before"},
      {Chain, "resize(y, 0, -1, 0)", "'y' needs all of its axis 0"},
      {Chain, "align(y, 2, 0)", "'to' must be a positive number"},
      {Chain, "min_blocks(33)", "from 1 to 32"},
      {Chain, "a = cache_after(x)", "there is a tensor named 'a' already"},
      {Chain, "cache_before(x)", "'x' is not computed here"},
      {Chain, "cache_fork(a)", "'a' is not stored by this kernel"},
      {Chain, "prefetch(a)", "'a' is not the cache_after"},
      {Chain, "rfactor(y, [0])", "'y' is not a reduction"},
      {Chain, "part(y)", "part must follow a kernel"},
      {Chain, "kernel(a); kernel(a)", "'a' is in memory already"},
      {Chain, "kernel(a); split(y, 0, 2)", "'y' is not in the current kernel"},
      {Chain, "inline_at(a, 4)", "it has only 3 axes"},
      {Chain, "inline_at(a, 2) // <; reorder(b, [0, 2, 1])",
       "its axis 1 is not the same loop in its reader 'b'"},
      {Chain, "merge(y, 0); parallelize(y, 0, cluster) // <; propagate(y)",
       "48 iterations on its cluster axes"},
      {Norm, "inline_at(e, 2) // <; inline_most()",
       "its axis 1 must stay live"},
      {Norm, "inline_at(s, 2)",
       "'s' cannot be inlined at 2: its axis 1 is reduced"},
      {Norm, "parallelize(s, 1, grid)",
       "'s' cannot combine its axis 1 across blocks"},
      {Norm, "merge(s, 0)", "'s' mixes reduced and kept axes"},
      {Norm, "rfactor(s, [0])", "axis 0 of 's' is not reduced"},
      {Norm, "defer(s)", "'s' has had no rfactor"},
      {Norm, "recompute(s)", "cannot be recomputed"},
      {Wide, "parallelize(y, 1, thread)", "the target allows 1024"},
      {Wide, "recompute(e); parallelize(y, 1, unroll)",
       "unrolled points; the limit is 1024"},
      {Wide, "set_memory(e, shared)", "bytes of shared memory"},
      {Open, "parallelize(y, 1, thread)", "no bound for it; add assume"},
      {Scan, "parallelize(y, 1, grid)",
       "'y' cannot combine its axis 1 across blocks"},
      {Scan, "reverse(y, 1)", "must run along its scanned axis in order"},
      {Shift, "parallelize(y, 0, grid); parallelize(a, 0, grid)",
       "its block does not compute at that point (along its grid axis 0)"},
      {Shift,
       "parallelize(y, 0, thread); parallelize(a, 0, thread); set_memory(a, "
       "register)",
       "'a' is in registers, but 'y' reads"},
      {Apart, "set_loop_domain(a, like=b)",
       "no axis of 'a' connects to one of 'b'"},
      {Update, "parallelize(y, 0, thread)",
       "overwrites 'x' while other threads may read it"},
      {Scatter, "kernel(s)", "add kernel(z)"},
      {Laid, "set_allocation_order(y, [1, 0])", "'y' has a required layout"},
      {Laid, "set_allocation_order(x, [1, 0])", "'x' is in memory already"}};
  for (auto [Function, Commands, Message] : Cases) {
    std::string Text = scheduled(Function, Commands);
    SCOPED_TRACE(Text);
    size_t Line =
        1 + StringRef(Text)
                .take_front(std::min(Text.find("// <"), Text.size() - 4))
                .count('\n');
    Error Err = tryCompile(Text).takeError();
    EXPECT_TRUE(bool(Err));
    llvm::handleAllErrors(std::move(Err), [&](const Diagnostic &D) {
      EXPECT_EQ(D.Code, ErrorCode::InvalidSchedule);
      EXPECT_THAT(D.Message, HasSubstr(Message.str()));
      EXPECT_EQ(D.Where.Line, Line);
    });
  }
}

TEST(InliningTest, StorageIsWhatLiesInsideThePosition) {
  const char *Expected[] = {"192 in register", "24 in register",
                            "4 in register", "1 in register"};
  for (int Position = 0; Position < 4; ++Position)
    EXPECT_EQ(checked(chain(), "inline_at(a, " + llvm::Twine(Position) +
                                   "); inline_most()")
                  .storage("a"),
              Expected[Position]);
}

TEST(InliningTest, StopsWhereLoopsDifferOrARowStaysLive) {
  EXPECT_EQ(
      checked(chain(), "reorder(y, [0, 2, 1]); inline_most()").storage("b"),
      "24 in register");
  EXPECT_EQ(checked(rowNorm("[8, 64]"), "inline_most()").storage("e"),
            "64 in register");
  EXPECT_EQ(checked(rowNorm("[8, 64]"), "recompute(e); inline_most()")
                .report("kernels/0/tensors/e/recomputed"),
            "true");
}

TEST(InliningTest, BroadcastOperandSharesAMergedLoop) {
  Compiled C = checked(program("w: f32[50, 1], x: f32[50, 37]",
                               "a = exp(w); y = a + x; return y"),
                       "merge(y, 0); split(y, 0, 64); parallelize(y, 1, "
                       "thread); propagate(y); inline_most()");
  EXPECT_EQ(C.storage("a"), "1 in register");
  EXPECT_EQ(C.report("kernels/0/shared_bytes"), "0");
}

TEST(InliningTest, BroadcastAxisInlinesAgainstTheOneThatResolvesIt) {
  std::string Function = program("x: f32[8, 1, 6], b: f32[8, 5, 6]",
                                 "t = exp(x); y = t + b; return y");
  EXPECT_EQ(checked(Function, "inline_at(t, 2)").storage("t"), "6 in register");
  EXPECT_EQ(checked(Function, "inline_most()").storage("t"), "1 in register");
}

TEST(PlacementTest, BarriersAreOnlyWhereThreadsExchange) {
  auto Barriers = [](StringRef Result, StringRef More) {
    return checked(program("x: f32[4, 64]",
                           "a = exp(x); y = " + Result.str() + "; return y"),
                   "parallelize(a, 1, thread); parallelize(y, 1, thread)" +
                       More)
        .report("kernels/0/barriers");
  };
  EXPECT_EQ(Barriers("a * 2", ""), "0");
  EXPECT_EQ(Barriers("a * 2", "; set_memory(a, shared)"), "0");
  EXPECT_EQ(Barriers("flip(a, 0)", ""), "0");
  EXPECT_EQ(Barriers("flip(a, 1)", ""), "1");
  EXPECT_EQ(Barriers("flip(a, 1)", "; set_memory(a, global)"), "1");
  // In a loop, the next row must also wait for the readers of this one.
  EXPECT_EQ(Barriers("flip(a, 1)", "; inline_at(a, 1)"), "2");
}

TEST(PlacementTest, RowsGoToTheCheapestMemoryThatHoldsThem) {
  auto Place = [](StringRef Shape, StringRef Tensor) {
    return checked(rowNorm(Shape),
                   "split(y, 1, 32); parallelize(y, 0, grid); parallelize(y, "
                   "2, thread); propagate(y); inline_most()")
        .storage(Tensor);
  };
  EXPECT_EQ(Place("[2, 256]", "e"), "8 in register");
  EXPECT_EQ(Place("[2, 16384]", "e.copy"), "16384 in shared");
  EXPECT_EQ(Place("[2, 65536]", "e.copy"), "65536 in global");
}

TEST(PlacementTest, TiledTransposeIsCoalescedWithoutBankConflicts) {
  for (auto [Type, Bytes] : {std::pair("f32", 4u), {"bf16", 2u}, {"f64", 8u}}) {
    Counters C = checkRoundTrip(
        scheduled(program(std::string("x: ") + Type + "[64, 96]",
                          "y = transpose(x); return layout(y, order=[0, 1])"),
                  R"(
      tile = cache_after(x); set_memory(tile, shared)
      split(y, 1, 32); split(y, 0, 32); reorder(y, [0, 2, 1, 3])
      parallelize(y, 0, grid); parallelize(y, 1, grid)
      set_loop_domain(tile, like=y); reorder(tile, [0, 1, 3, 2])
      split(tile, 2, 8); parallelize(tile, 3, thread); parallelize(tile, 4, thread)
      split(y, 2, 8); parallelize(y, 3, thread); parallelize(y, 4, thread))"));
    EXPECT_EQ(C.BankConflicts, 0u) << Type;
    EXPECT_EQ(C.SectorsRead * 32, 64 * 96 * Bytes) << Type;
    EXPECT_EQ(C.SectorsWritten, C.SectorsRead) << Type;
  }
}

TEST(PlacementTest, AutomaticTransposeHasNoBankConflicts) {
  for (auto [Type, Bytes] : {std::pair("f32", 4u), {"bf16", 2u}}) {
    Counters C =
        checkProgram(program(std::string("x: ") + Type + "[1024, 1024]",
                             "return layout(transpose(x), order=[0, 1])"));
    EXPECT_EQ(C.BankConflicts, 0u) << Type;
    EXPECT_EQ(C.SectorsRead * 32, 1024 * 1024 * Bytes) << Type;
    EXPECT_EQ(C.SectorsWritten, C.SectorsRead) << Type;
  }
}

TEST(PlacementTest, IdlePointsDoNotDisturbRealOnes) {
  checked(
      program("x: f32[3, 2]",
              "t = reshape(x, [3, 1, 2, 1]); y = tile(t, [2, 1]); return y"),
      "parallelize(x, 1, thread); split(x, 0, 2); split(x, 1, 8); "
      "propagate(x); split(t, 2, 4)");
  checked(program("x: f32[4]", "t = tile(x, 2); y = t[::2]; return y"),
          "split(y, 0, 3); split(y, 1, 2); propagate(y); align(y, 0, 4); "
          "parallelize(y, 1, thread)");
  checked(program("x: f32[13]", "y = exp(x); return y"),
          "split(y, 0, outer=4); split(y, 1, 3); align(y, 1, 4)");
  checked(program("x: f32[3, 1]", "y = exp(x); return y"),
          "align(y, 1, 4); resize(y, 0, 1, 1)");
}

TEST(CollectivesTest, AlignedColumnsAreSummedByPhase) {
  Compiled Phased =
      checked(program("x: f32[24, 61]", "y = sum(x, 0); return y"),
              "align(y, 1, 4); split(y, 1, 4); split(y, 0, 4); "
              "parallelize(y, 1, grid); parallelize(y, 2, thread); "
              "parallelize(y, 3, vector); rfactor(y, [0]); defer(y)");
  EXPECT_THAT(Phased.emit("llvm"), HasSubstr("load <4 x float>"));
}

TEST(CollectivesTest, IdleIterationsNeverStoreAResult) {
  std::tuple<StringRef, StringRef, StringRef> Cases[] = {
      // The shift of idle rows would leave columns out.
      {"[2, 2]",
       "align(y, 1, 8); split(y, 0, outer=8); rfactor(y, [1]); defer(y)",
       "mixes reduced and kept axes"},
      // A kept loop takes in one that only idle rows reach.
      {"[3, 9]",
       "reorder(y, [1, 0]); align(y, 1, 3, 9); split(y, 1, 4); merge(y, 0); "
       "rfactor(y, []); defer(y)",
       "mixes reduced and kept axes"},
      {"[24, 3]",
       "align(y, 1, 3); split(y, 1, 3); merge(y, 0); rfactor(y, []); defer(y)",
       "mixes reduced and kept axes"},
      // One loop has both what is reduced now and what is left over.
      {"[2, 2]",
       "reorder(y, [1, 0]); align(y, 1, 8); split(y, 1, 8); p = rfactor(y, "
       "[1]); merge(p, 1); defer(y)",
       "mixes reduced and kept axes"},
      {"[8, 7]", "align(y, 1, 4); rfactor(y, [])",
       "only a later kernel can read it"}};
  for (auto [Shape, Commands, Reason] : Cases)
    EXPECT_TRUE(
        failsWith(tryCompile(scheduled(program("x: f32" + Shape.str(),
                                               "y = sum(x, 0); return y"),
                                       Commands))
                      .takeError(),
                  ErrorCode::InvalidSchedule, Reason))
        << Commands.str();
}

TEST(CollectivesTest, PartialResultsPropagateTheirLoops) {
  checked(
      program("x: f32[40]", "z = exp(x); y = sum(z, 0); return y, z"),
      "split(y, 0, 8); resize(y, 1, 1, 0); p = rfactor(y, [0]); propagate(p)");
  checked(program("x: f32[40, 1]", "z = exp(x); y = argmax(z, 0); return y, z"),
          "align(y, 1, 8, 1); p = rfactor(y, [0]); propagate(p)");
  checked(
      program("x: f32[32]", "z = exp(x); y = sum(z, 0); return y, flip(z, 0)"),
      "split(y, 0, 8); parallelize(y, 1, thread); p = rfactor(y, [0]); "
      "propagate(p); set_memory(z, shared)");
}

TEST(PlacementTest, UnrollingForRegistersStaysWithinTheLimit) {
  std::string Outer =
      program("x: f32[24, 4]",
              "t = exp(x); u = expand_dims(t, 1); y = u + t; return y");
  checked(Outer, "merge(y, 1); parallelize(t, 1, thread); inline_most()");
  // The planner starts over to give `t` a shared copy, and must still refuse.
  EXPECT_TRUE(failsWith(
      tryCompile(
          scheduled(Outer,
                    "merge(y, 1); parallelize(t, 1, thread); parallelize(y, 0, "
                    "unroll); parallelize(y, 1, unroll)"))
          .takeError(),
      ErrorCode::InvalidSchedule, "2304 unrolled points"));
}

TEST(PlacementTest, IdleIterationsLeaveSharedCopiesAlone) {
  // Only the first iteration of the outer half of the split is real.
  checked(program("x: f32[2, 2], i: u8[1]",
                  "t = view(x, i16); y = index(t, [none, i]); return y"),
          "align(x, 1, 2); split(x, 1, 2); propagate(x); merge(y, 0); "
          "inline_most()");
  checked(program("x: f32[2, 2, 2]",
                  "y = pad(x, [[0, 0], [3, -2], [0, 0]], 0); return y"),
          "split(y, 0, 4); split(y, 2, 2); split(y, 3, 3); propagate(y); c = "
          "cache_after(x); set_memory(c, shared)");
}

TEST(PlacementTest, UpdateMustNotBeCopiedAgainByALaterIteration) {
  EXPECT_TRUE(failsWith(
      tryCompile(scheduled(program("x: f32[2, 2]",
                                   "t = reshape(x, [2, 1, 2, 1, 1]); y = "
                                   "signbit(t); return update(x, x - 2), y"),
                           "align(y, 3, 4); propagate(y); inline_at(t, 3); "
                           "inline_most()"))
          .takeError(),
      ErrorCode::InvalidSchedule, "overwrites 'x'"));
}

TEST(PlacementTest, AlignShiftsWithinATile) {
  Counters C = checkRoundTrip(scheduled(
      program("x: f32[9, 101]", "y = -x; return y"),
      "split(y, 1, 24); reorder(y, [1, 0, 2]); align(y, 2, 8, 101); split(y, "
      "2, "
      "4); parallelize(y, 0, grid); parallelize(y, 2, thread); parallelize(y, "
      "3, vector); propagate(y); inline_most()"));
  EXPECT_EQ(C.BytesWritten, 9 * 101 * 4u);
}

TEST(PlacementTest, PrefetchFillsSlotsThatNeverHaveAnElement) {
  checked(rowNorm("[5, 100]"),
          "row = cache_after(x); split(y, 1, 16); split(y, 1, 8); "
          "parallelize(y, 2, unroll); parallelize(y, 3, thread); propagate(y); "
          "set_memory(row, shared); inline_at(row, 1); prefetch(row); "
          "inline_most()");
}

TEST(PlacementTest, LaterCommandsCannotBreakAPrefetch) {
  std::string Double = program("x: f32[4, 40]", "y = x * 2; return y");
  for (auto [Later, Reason] :
       {std::pair("d = cache_after(x)", "the copy of another cache"),
        {"d = cache_before(c)", "the copy of another cache"},
        {"set_memory(c, global)", "registers or shared memory"}})
    EXPECT_TRUE(failsWith(
        tryCompile(
            scheduled(Double,
                      "c = cache_after(x); prefetch(c); inline_most(); " +
                          std::string(Later)))
            .takeError(),
        ErrorCode::InvalidSchedule, Reason));
}

TEST(PlacementTest, EveryAsynchronousCopyIsAwaited) {
  // Other threads read a prefetched tensor that has no set_memory.
  checked(program("x: f32[100, 32]",
                  "e = x + 1; y = e[:, 1:] - e[:, :-1]; return y"),
          "r = cache_after(x); prefetch(r); inline_at(r, 1); parallelize(r, 1, "
          "thread)");
  // Its readers recompute it, so none of them waits.
  checked(
      program("x: i64[3, 13]", "e = x + 1; c = cumsum(e, axis=1); y = c[:, 1:] "
                               "+ e[:, :-1]; return y"),
      "r = cache_after(x); set_memory(r, shared); inline_most(); propagate(e); "
      "parallelize(r, 1, grid)");
}

TEST(PlacementTest, NarrowPrefetchStopsAtTheEndOfItsTensor) {
  checked(program("x: bf16[2, 2, 2]", "y = expand_dims(x, 1); return y"),
          "split(y, 3, 8); propagate(y); inline_most(); c = cache_after(x); "
          "prefetch(c); "
          "set_memory(c, shared)");
}

TEST(PlacementTest, IdlePointsOfACopyServeNoRealOnes) {
  checked(program("x: f32[2, 63]",
                  "s = sum(x, 0); y = reshape(s[1:], [2, 31]); return y"),
          "c = cache_after(x); set_memory(c, shared); split(y, 1, outer=8); "
          "propagate(y)");
  checked(
      program(
          "x: i8[2, 2], z: i8[2, 2]",
          "y = concatenate([z, x], axis=1); s = sum(x, 1) + 1; return y, s"),
      "parallelize(s, 0, thread); propagate(s); c = cache_after(z); "
      "set_memory(c, shared)");
}

TEST(PlacementTest, AnInnerLoopDoesNotHideAnOuterOne) {
  checked(
      program("x: f32[4, 2, B]",
              "t = x + 1; total = sum(t, 0); return t, total + 1"),
      "split(total, 0, 3); split(total, 2, 2); partial = rfactor(total, []); "
      "reorder(partial, [3, 4, 2, 1, 0]); propagate(total); inline_most()",
      {.Sizes = {{"B", 2}}});
}

TEST(PlacementTest, IdleThreadMayCopyWhatARowShares) {
  // The shift leaves thread 0 without a column in most rows.
  checked(
      program("x: f32[8, 61], r: f32[8, 1]", "y = x * r; return y"),
      "s = cache_after(r); align(y, 1, 4); parallelize(y, 1, thread); "
      "propagate(y); set_memory(s, shared); inline_at(s, 1); inline_most()");
}

TEST(PlacementTest, OverhangOfATileIsNotCopied) {
  Counters C = checkProgram(scheduled(
      program("x: f32[400]", "y = -x; return y"),
      "tile = cache_after(x); split(y, 0, 40); split(y, 1, 32); parallelize(y, "
      "0, grid); "
      "parallelize(y, 1, unroll); parallelize(y, 2, thread); propagate(y); "
      "set_memory(tile, shared); inline_most()"));
  EXPECT_EQ(C.BytesRead, 400 * 4u);
}

TEST(PlacementTest, PrefetchedRowsAreReadOnce) {
  for (StringRef Memory : {"register", "shared"})
    for (StringRef Architecture : {"sm_80", "sm_90"})
      for (int64_t Rows : {1, 2, 11}) {
        Counters C = checkProgram(
            scheduled(rowNorm("[B, 500]"), R"(
          row = cache_after(x); split(y, 1, 4); split(y, 0, 2)
          parallelize(y, 1, grid); parallelize(y, 2, thread); parallelize(y, 3, vector)
          propagate(y); inline_at(row, 2); prefetch(row); inline_most()
          set_memory(row, )" + Memory.str() + ")"),
            {.Sizes = {{"B", Rows}}, .Architecture = Architecture});
        EXPECT_EQ(C.BytesRead, Rows * 500 * 4u) << Memory.str();
      }
}

TEST(CollectivesTest, ReductionsJoinAcrossEveryKindOfLoop) {
  for (StringRef Reduction :
       {"sum(x, 1)", "argmax(x, 1)",
        "reduce(moments, [ones_like(x), x, zeros_like(x)], 1, component=2)",
        "any(x > 2, 1)", "sum(astype(x, f64), 1)"})
    for (StringRef Commands :
         {"split(y, 1, 16); parallelize(y, 0, thread); parallelize(y, 2, "
          "thread)",
          "split(y, 1, 96); parallelize(y, 0, grid); parallelize(y, 2, thread)",
          "split(y, 1, 7); reorder(y, [1, 2, 0]); parallelize(y, 1, thread); "
          "parallelize(y, 2, thread)",
          "split(y, 1, 64); split(y, 1, 4); parallelize(y, 0, grid); "
          "parallelize(y, 2, cluster); parallelize(y, 3, thread)",
          // The cluster exchanges once for each row of a serial loop.
          "split(y, 1, 64); split(y, 1, 3); parallelize(y, 2, cluster); "
          "parallelize(y, 3, thread)"}) {
      std::string Text = scheduled(
          program("x: f32[6, 1001]", "y = " + Reduction.str() + "; return y"),
          Commands.str() + "; propagate(y); inline_most()");
      EXPECT_EQ(checkProgram(Text).BytesRead, 6 * 1001 * 4u) << Text;
    }
}

TEST(CollectivesTest, LongBatchIsJoinedInPartsAsItIsComputed) {
  const char *Commands = "split(s, 1, 32); parallelize(s, 0, grid); "
                         "parallelize(s, 1, unroll); parallelize(s, 2, "
                         "thread); propagate(s); inline_most()";
  // The last part has one element, or one that not all threads have.
  for (std::string Length : {"1568", "1565", "2048"})
    for (std::string Reduction :
         {"sum(y, 1)", "max(y, 1)", "argmax(y, 1)",
          "reduce(moments, [ones_like(y), y, zeros_like(y)], 1, component=2)"})
      checked(program("x: f32[3, " + Length + "]",
                      "y = floor(x * 3); s = " + Reduction + "; return s"),
              Commands);
}

TEST(CollectivesTest, ClusterKeepsItsRowOnChip) {
  for (StringRef Rows : {"parallelize(y, 0, grid); ", ""})
    for (StringRef Memory : {"", "; set_memory(e, shared)"}) {
      std::string Text = scheduled(
          rowNorm("[5, 4000]"),
          Rows.str() +
              "split(y, 1, 4); split(y, 1, 64); split(y, 1, 8); parallelize(y, "
              "2, cluster); parallelize(y, 3, thread); parallelize(y, 4, "
              "vector); propagate(y); inline_most()" +
              Memory.str());
      EXPECT_EQ(checkRoundTrip(Text).BytesRead, 5 * 4000 * 4u) << Text;
      EXPECT_TRUE(
          failsWith(tryCompile(Text, {.Architecture = "sm_80"}).takeError(),
                    ErrorCode::InvalidSchedule, "the target allows 1"));
    }
}

TEST(CollectivesTest, DeferLeavesPartialResultsToASecondKernel) {
  std::pair<StringRef, unsigned> Cases[] = {
      {"sum(x, 0)", 4},
      {"argmin(x, 0)", 12},
      {"reduce(moments, [ones_like(x), x, zeros_like(x)], 0, component=2)",
       12}};
  for (auto [Reduction, StateBytes] : Cases) {
    Counters C = checkRoundTrip(scheduled(
        program("x: f32[203, 32]", "r = " + Reduction.str() + "; return r * 2"),
        "split(r, 0, outer=8); parallelize(r, 0, grid); parallelize(r, 2, "
        "thread); rfactor(r, [1]); defer(r); inline_most()"));
    EXPECT_EQ(C.Launches, 2u);
    EXPECT_LE(C.BytesWritten, 8 * 32 * StateBytes + 32 * 8);
  }
}

TEST(CollectivesTest, RfactorMasksTheOverhangOfNestedSplits) {
  checkProgram(scheduled(
      program("x: f32[4]", "y = sum(x, none, true); return y"),
      "split(x, 0, 3); split(x, 1, 2); propagate(x); rfactor(y, [0])"));
}

TEST(CollectivesTest, ResultsInOtherBlocksAreOutOfReach) {
  std::string Text = scheduled(
      program(
          "x: f32[3, 3], w: f32[3]",
          "a = any(x, -1); b = fma(a, w, 7); y = max(b, [0], true); return y"),
      "split(w, 0, 2); propagate(w); parallelize(b, 0, thread); parallelize(a, "
      "1, grid)");
  EXPECT_TRUE(failsWith(tryCompile(Text).takeError(),
                        ErrorCode::InvalidSchedule, "'a'"));
}

TEST(CollectivesTest, ScansCarryAcrossThreadsAndLoops) {
  for (StringRef Scan : {"cumsum(x, 1)", "cummax(x, 1)"})
    for (StringRef Commands :
         {"parallelize(y, 0, thread)",
          "split(y, 1, 32); parallelize(y, 2, thread)",
          "split(y, 1, 16); parallelize(y, 0, thread); parallelize(y, 2, "
          "thread)",
          "split(y, 1, 4); split(y, 1, 96); split(y, 1, 2); parallelize(y, 0, "
          "grid); parallelize(y, 2, unroll); parallelize(y, 3, thread); "
          "parallelize(y, 4, vector)"})
      checkProgram(scheduled(
          program("x: i32[4, 2003]", "y = " + Scan.str() + "; return y"),
          Commands.str() + "; propagate(y); inline_most()"));
}

TEST(ResizeTest, SliceAndRestoringPadAreOneAxis) {
  Compiled C = checked(
      program("x: f32[100]",
              "a = exp(x); y = pad(a[10:90] * 2, [[10, 10]]) + a; return y"),
      "parallelize(y, 0, thread); propagate(y); inline_most()");
  EXPECT_EQ(C.report("kernels/0/block"), "100");
  EXPECT_EQ(C.report("kernels/0/shared_bytes"), "0");
}

TEST(ResizeTest, OneLoopCoversAWiderResult) {
  Compiled C =
      checked(program("x: f32[100]",
                      "a = exp(x); y = pad(a[10:], [[15, 7]]); return a, y"),
              "parallelize(a, 0, thread); propagate(a); inline_most()");
  EXPECT_EQ(C.report("kernels/0/block"), "112");
  EXPECT_EQ(C.report("kernels/0/shared_bytes"), "0");
}

TEST(AllocationTest, OutputsFollowTheirReference) {
  StringRef Image = "x: f32[2, 6, 4, 5] order [0, 2, 3, 1]";
  struct {
    StringRef Inputs, Result, Strides;
  } Cases[] = {
      {Image, "exp(x)", "[120,1,30,6]"},
      {Image, "reshape(exp(x), [2, 6, 20])", "[120,1,6]"},
      {Image, "reshape(exp(x), [2, 120])", "[120,1]"},
      {Image, "sum(x, 2)", "[30,1,6]"},
      {Image, "pad(x[:, ::2], [[0, 0], [0, 0], [1, 1], [0, 0]])",
       "[90,1,15,3]"},
      {Image, "layout(exp(x), order=[0, 1, 2, 3])", "[120,20,5,1]"},
      {"x: f32[4, 5]", "exp(transpose(x))", "[1,5]"},
      {"x: f32[4, 5] strides [-1, 8]", "exp(x)", "[1,4]"},
      {"x: f32[5, 5] order [1, 0]", "x + transpose(x)", "[1,5]"},
      {"a: f32[4, 5] order [1, 0], b: f32[4, 5]", "b + a", "[1,4]"},
      {"a: f16[4, 5] order [1, 0], b: f32[4, 5]", "a + b", "[5,1]"},
      {"a: f32[4, 5] strides [0, 1], b: f16[4, 5] order [1, 0]", "a + b",
       "[1,4]"},
      {"a: f32[4, 5, 1] order [2, 1, 0], b: f32[3]", "a + b", "[1,4,20]"}};
  for (auto [Inputs, Result, Strides] : Cases) {
    std::string Text = program(Inputs, "return " + Result.str());
    EXPECT_EQ(Compiled(Text).report("outputs/0/strides"), Strides.str())
        << Text;
    checkProgram(Text);
  }
  EXPECT_EQ(checked(chain(), "set_allocation_order(y, [2, 0, 1])")
                .report("outputs/0/strides"),
            "[6,1,48]");
}
