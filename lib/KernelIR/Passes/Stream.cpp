//===- Stream.cpp - Loads of buffers that are read once -------------------===//
// DRAM bounds a kernel that streams, so it must not idle while the kernel waits
// for the one before it, or computes a norm.
#include "Hoist.h"
#include "weft/KernelIR/Passes.h"
#include "weft/Target/Target.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::ir;

static bool streams(const Step &S, const Kernel &K) {
  return S.loadsGlobal() && sourceOf(S, K).Streamed && !sourceOf(S, K).Written;
}

static ArrayRef<StepId> firstStretch(const Part &P, ArrayRef<StepId> Within) {
  return Within.take_until([&](StepId Id) { return P[Id].has(Boundary); });
}

/// Returns how many loads it has moved, in \p Within and in the blocks there.
static size_t hoistStreamsIn(Part &P, const Kernel &K, Block &Within) {
  auto Later =
      llvm::MutableArrayRef(Within).drop_front(firstStretch(P, Within).size());
  llvm::BitVector Movable = findMovable(P, K, Later);
  auto Loads = llvm::filter_to_vector(
      Later, [&](StepId Id) { return Movable[Id] && streams(P[Id], K); });
  std::vector<bool> Chosen = findNeededSteps(P, Later, Loads);
  std::ranges::stable_partition(Later, [&](StepId Id) { return Chosen[Id]; });
  size_t Moved = Loads.size();
  for (StepId Id : Within)
    for (Block *Inner : P[Id].blocks())
      Moved += hoistStreamsIn(P, K, *Inner);
  return Moved;
}

std::string ir::hoistStreams(Part &P, const Kernel &K) {
  if (!K.streams())
    return "";
  if (size_t Moved = hoistStreamsIn(P, K, P.Body))
    return llvm::formatv("loads {} streamed elements ahead of a wait", Moved);
  return "";
}

/// Rotates the outermost loop \p Id, so that an iteration ends with the
/// streamed loads of the next, into the same registers. Those of the first then
/// stand before the loop, and can start earlier. Returns how many there are.
static size_t rotate(Part &P, const Kernel &K, StepId Id) {
  Loop &L = *P[Id].as<Loop>();
  auto Loads = llvm::filter_to_vector(L.Body, [&](StepId Inner) {
    return streams(P[Inner], K) &&
           llvm::none_of(P[Inner].Bindings, [&](Value V) {
             return llvm::is_contained(L.Body, V.Of);
           });
  });
  if (Loads.empty() || P.contains<Loop>(L.Body))
    return 0;
  unsigned Variable = 0;
  for (const Step &S : P.Steps)
    if (auto *Write = S.as<Set>())
      Variable = std::max(Variable, Write->Variable + 1);
  auto LoadFor = [&](const Expr &Iteration) {
    Block Steps, Writes;
    for (auto [I, Old] : llvm::enumerate(Loads)) {
      Step S = P[Old];
      S.forEachExpr(
          [&](Expr &E, bool) { E = E.substitute(L.Variable, Iteration); });
      S.Bindings.append(P[Id].Bindings);
      Steps.push_back(P.add(std::move(S)));
      Writes.push_back(
          P.add({Set{unsigned(Variable + I)}, {}, {{Steps.back()}}}));
    }
    llvm::append_range(Steps, Writes);
    return Steps;
  };
  Block First = LoadFor(L.Start);
  P.Body.insert(llvm::find(P.Body, Id), First.begin(), First.end());
  StepId Remaining = P.add({IndexValue{maximum(L.Count - 1 - L.Variable, 0)},
                            {{DType::Bool}},
                            {},
                            P[Id].Bindings});
  StepId Next = P.add({If{LoadFor(L.Variable + 1)}, {}, {{Remaining}}});
  L.Body.insert(L.Body.end(), {Remaining, Next});
  for (StepId Old : Loads)
    P[Old] = {Get{Variable++}, P[Old].Results};
  return Loads.size();
}

std::string ir::rotateStreams(Part &P, const Kernel &K) {
  for (StepId Id : P.Body)
    if (size_t Loads = P[Id].as<Loop>() ? rotate(P, K, Id) : 0) {
      hoistStreamsIn(P, K, P.Body);
      return llvm::formatv("starts {} loads an iteration ahead", Loads);
    }
  return "";
}

/// Puts the loads of \p Within's first stretch for which \p IsFirst holds
/// before the other steps, and \p Wait between the two. Returns how many there
/// are.
static size_t loadAhead(Part &P, Block &Within, Step Wait,
                        llvm::function_ref<bool(const Step &)> IsFirst) {
  ArrayRef<StepId> Stretch = firstStretch(P, Within);
  auto Loads = llvm::filter_to_vector(Stretch, [&](StepId Id) {
    return P[Id].loadsGlobal() && IsFirst(P[Id]);
  });
  std::vector<bool> Chosen = findNeededSteps(P, Stretch, Loads);
  // An address may depend on what the steps before it write.
  if (Loads.empty() || llvm::any_of(Stretch, [&](StepId Id) {
        return Chosen[Id] && !P[Id].isPure();
      }))
    return 0;
  Within.insert(std::stable_partition(Within.begin(), Within.end(),
                                      [&](StepId Id) { return Chosen[Id]; }),
                P.add(std::move(Wait)));
  return Loads.size();
}

/// The previous kernel may still write a buffer that is not settled, so its
/// first loads can only be prefetched. Those of a matrix instruction take half
/// lines, which a prefetch would bring from DRAM one by one.
static Block prefetchUnsettled(Part &P, const Kernel &K) {
  Block Steps;
  if (!K.EarlyClusters || P.contains<Mma>(P.Body))
    return Steps;
  // For the blocks of later waves, a prefetch is only one more request.
  Condition IsEarly =
      Condition::less(Expr::variable(ClusterId, P.Clusters), K.EarlyClusters);
  for (StepId Id : firstStretch(P, P.Body)) {
    const Step &S = P[Id];
    if (!streams(S, K) || sourceOf(S, K).Settled || !S.Bindings.empty())
      continue;
    Prefetch Own{S.as<Load>()->From, S.Results[0].Element};
    if (IsEarly.decide() != true)
      for (Predicate &When : Own.From.Lanes)
        When.push_back(IsEarly);
    Steps.push_back(P.add({std::move(Own)}));
  }
  return Steps;
}

std::string ir::pinStreams(Part &P, const Kernel &K) {
  Block Prefetches = prefetchUnsettled(P, K);
  size_t Early = loadAhead(P, P.Body, {AwaitKernel()}, [&](const Step &S) {
    return sourceOf(S, K).Settled && S.Bindings.empty();
  });
  SmallVector<Block *> Blocks;
  if (!Early)
    Blocks.push_back(&P.Body);
  P.walk(P.Body, [&](StepId Id) {
    if (!P[Id].as<Versions>())
      Blocks.append(P[Id].blocks());
  });
  if (K.Threads % Target::WarpSize == 0)
    for (Block *Within : Blocks)
      loadAhead(P, *Within, {SyncWarp()},
                [&](const Step &S) { return streams(S, K); });
  if (!Early && Prefetches.empty())
    return "";
  if (!Early)
    P.Body.insert(P.Body.begin(), P.add({AwaitKernel()}));
  P.Body.insert(P.Body.begin(), Prefetches.begin(), Prefetches.end());
  return llvm::formatv("starts {} loads before the previous kernel has ended",
                       Early + Prefetches.size());
}
