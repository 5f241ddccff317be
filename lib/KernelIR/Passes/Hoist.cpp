//===- Hoist.cpp - Steps that can run earlier -----------------------------===//
// Inlining puts a value next to its readers. Without this pass, a value that
// all iterations share is computed in each, and a load that follows a barrier
// starts only after it.
#include "weft/KernelIR/Passes.h"
#include "weft/Target/Target.h"
#include "llvm/ADT/BitVector.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::ir;

/// The buffer that the global load \p S reads.
static const Parameter &sourceOf(const Step &S, const Kernel &K) {
  return K.Parameters[S.as<Load>()->From.Buffer];
}

/// Which of \p Steps could run before all of them, and do not use \p Variable.
static llvm::BitVector findMovable(const Part &P, const Kernel &K,
                                   ArrayRef<StepId> Steps,
                                   const Expr &Variable = 0) {
  llvm::BitVector Movable(P.Steps.size()), Stays(P.Steps.size());
  const Atom *Varying = Variable.asAtom();
  for (StepId Id : Steps) {
    const Step &S = P[Id];
    bool Changes = S.as<Load>() && (!S.loadsGlobal() || sourceOf(S, K).Written);
    Movable[Id] = S.has(Hoistable) && !Changes &&
                  !(Varying && S.mentions([&](const Atom &A) {
                    return A.Hash == Varying->Hash;
                  })) &&
                  llvm::none_of(S.uses(), [&](Value V) { return Stays[V.Of]; });
    if (!Movable[Id])
      P.walk(Id, [&](StepId Inner) { Stays.set(Inner); });
  }
  return Movable;
}

/// Computes once what all iterations of a loop in \p Within have in common, if
/// the loop then keeps only a few more values live. Gives the steps it moved.
static size_t hoistInvariants(Part &P, const Kernel &K, Block &Within) {
  constexpr size_t MaxLive = 12;
  size_t Moved = 0;
  for (StepId Id : Block(Within)) {
    auto *L = P[Id].as<Loop>();
    if (!L)
      continue;
    Moved += hoistInvariants(P, K, L->Body);
    llvm::BitVector Invariant = findMovable(P, K, L->Body, L->Variable),
                    Live(P.Steps.size());
    P.walk(P.Body, [&](StepId User) {
      for (Value V : P[User].uses())
        if (!Invariant[User] && Invariant[V.Of] && !P[V.Of].as<Constant>())
          Live.set(V.Of);
    });
    if (Live.none() || Live.count() > MaxLive)
      continue;
    auto Rest = std::stable_partition(L->Body.begin(), L->Body.end(),
                                      [&](StepId S) { return Invariant[S]; });
    Within.insert(llvm::find(Within, Id), L->Body.begin(), Rest);
    L->Body.erase(L->Body.begin(), Rest);
    Moved += Invariant.count();
  }
  return Moved;
}

/// Starts the later loads of the smallest inputs before the first wait, which
/// then hides their latency. Gives their bytes.
static unsigned loadBeforeWait(Part &P, const Kernel &K) {
  constexpr unsigned MaxBytes = 32;
  auto First =
      llvm::find_if(P.Body, [&](StepId Id) { return P[Id].has(Wait); });
  ArrayRef<StepId> Later = ArrayRef(P.Body).drop_front(First - P.Body.begin());
  llvm::BitVector Movable = findMovable(P, K, Later);
  llvm::MapVector<unsigned, Block> LoadsOf;
  for (StepId Id : Later)
    if (auto *L = P[Id].as<Load>(); L && Movable[Id])
      LoadsOf[L->From.Buffer].push_back(Id);
  auto BytesOf = [&](const Block &Loads) {
    return Loads.size() * sizeOf(P[Loads[0]].Results[0].Element);
  };
  auto Inputs = llvm::to_vector(llvm::make_second_range(LoadsOf));
  std::ranges::stable_sort(Inputs, {}, BytesOf);
  Block Early;
  unsigned Total = 0;
  for (const Block &Loads : Inputs)
    if (Total + BytesOf(Loads) <= MaxBytes) {
      llvm::append_range(Early, Loads);
      Total += BytesOf(Loads);
    }
  if (!Total)
    return 0;

  std::vector<bool> Chosen = findNeededSteps(P, Later, Early);
  bool AwaitsCopies = P[*First].as<AwaitCopies>();
  std::stable_partition(First, P.Body.end(),
                        [&](StepId Id) { return Chosen[Id]; });
  // The fence makes the copies start first, because the moved loads may have to
  // wait for other loads.
  if (AwaitsCopies)
    P.Body.insert(First, P.add({Fence()}));
  return Total;
}

/// Lowering emits a thread's combines after all their operands, which stay live
/// until then. If there are many, ptxas spills them rather than combining
/// sooner, so this moves each combine up to its last operand.
static void combineEarly(const Part &P, Block &Stretch) {
  llvm::DenseMap<StepId, unsigned> Place, SetAt;
  for (unsigned Next = 0; StepId Id : Stretch) {
    const Step &S = P[Id];
    unsigned Own = ++Next;
    if (auto *Write = S.as<Set>())
      SetAt[Write->Variable] = Own;
    if (auto *Read = S.as<Get>()) {
      Own = SetAt.lookup(Read->Variable);
    } else if (S.as<Constant>() || S.as<Select>() ||
               (S.as<Combine>() && !S.as<Combine>()->LaneMask)) {
      Own = 0;
      for (Value V : S.uses())
        Own = std::max(Own, Place.lookup(V.Of));
    }
    Place[Id] = Own;
  }
  std::ranges::stable_sort(Stretch, {}, [&](StepId Id) { return Place[Id]; });
}

std::string ir::hoist(Part &P, const Kernel &K) {
  SmallVector<std::string> Changes;
  if (size_t Steps = hoistInvariants(P, K, P.Body))
    Changes.push_back(llvm::formatv("moved {} steps out of loops", Steps));
  if (unsigned Bytes = loadBeforeWait(P, K))
    Changes.push_back(
        llvm::formatv("loads {} bytes before the first wait", Bytes));
  if (P.HasLongCombines) {
    P.rewriteStretches(P.Body,
                       [&](Block &Stretch) { combineEarly(P, Stretch); });
    Changes.push_back("combines states as they are computed");
  }
  return llvm::join(Changes, "; ");
}

/// Returns how many loads it has moved, in \p Within and in the blocks there.
static size_t hoistStreamsIn(Part &P, const Kernel &K, Block &Within) {
  auto First =
      llvm::find_if(Within, [&](StepId Id) { return P[Id].has(Boundary); });
  ArrayRef<StepId> Later = ArrayRef(Within).drop_front(First - Within.begin());
  llvm::BitVector Movable = findMovable(P, K, Later);
  auto Loads = llvm::filter_to_vector(Later, [&](StepId Id) {
    return Movable[Id] && P[Id].loadsGlobal() && sourceOf(P[Id], K).Streamed;
  });
  std::vector<bool> Chosen = findNeededSteps(P, Later, Loads);
  std::stable_partition(First, Within.end(),
                        [&](StepId Id) { return Chosen[Id]; });
  size_t Moved = Loads.size();
  for (StepId Id : Within)
    for (Block *Inner : P[Id].blocks())
      Moved += hoistStreamsIn(P, K, *Inner);
  return Moved;
}

std::string ir::hoistStreams(Part &P, const Kernel &K) {
  if (llvm::none_of(K.Parameters, std::mem_fn(&Parameter::Streamed)))
    return "";
  if (size_t Moved = hoistStreamsIn(P, K, P.Body))
    return llvm::formatv("loads {} streamed elements ahead of a wait", Moved);
  return "";
}

/// Puts the loads of \p Within's first stretch for which \p IsFirst holds
/// before the other steps, and \p Wait between the two. Returns how many there
/// are.
static size_t loadAhead(Part &P, Block &Within, Step Wait,
                        llvm::function_ref<bool(const Step &)> IsFirst) {
  auto Stretch = ArrayRef(Within).take_until(
      [&](StepId Id) { return P[Id].has(Boundary); });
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

std::string ir::pinStreams(Part &P, const Kernel &K) {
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
      loadAhead(P, *Within, {SyncWarp()}, [&](const Step &S) {
        return sourceOf(S, K).Streamed && !sourceOf(S, K).Written;
      });
  if (!Early)
    return "";
  return llvm::formatv("starts {} loads before the previous kernel has ended",
                       Early);
}
