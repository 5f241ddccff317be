//===- Hoist.cpp - Steps that can run earlier -----------------------------===//
// Inlining puts a value next to its readers. Without this pass, a value that
// all iterations share is computed in each, and a load that follows a barrier
// starts only after it.
#include "Hoist.h"
#include "weft/KernelIR/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::ir;

llvm::BitVector ir::findMovable(const Part &P, const Kernel &K,
                                ArrayRef<StepId> Steps, const Expr &Variable) {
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

/// Starts the later loads of the smallest inputs before the first wait, or the
/// first loop if the kernel streams. That hides their latency. Gives their
/// bytes.
static unsigned loadBeforeWait(Part &P, const Kernel &K) {
  constexpr unsigned MaxBytes = 32;
  auto First = llvm::find_if(P.Body, [&](StepId Id) {
    return P[Id].has(K.streams() ? Boundary : Wait);
  });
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
