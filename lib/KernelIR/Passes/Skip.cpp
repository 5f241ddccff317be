//===- Skip.cpp - Iterations that a mask excludes -------------------------===//
// A score of -inf adds nothing to a sum of exponentials. Where a select gives
// that score, its condition tells so before anything large is loaded. Lengths,
// causal masks, windows and mask tensors are all such conditions.
#include "weft/KernelIR/Passes.h"
#include "weft/Target/Target.h"
#include "llvm/ADT/DenseSet.h"
#include <cmath>

using namespace weft;
using namespace weft::ir;

namespace {
/// A truth value, and which of its two values is meant.
using Literal = std::pair<Value, bool>;
/// A score counts only where all of these hold.
using Mask = SmallVector<Literal, 2>;

struct Skipper {
  Part &P;
  StepId LoopId;
  /// An iteration has an effect only if one of these holds in some lane.
  SmallVector<Mask> Masks;

  std::optional<double> number(Value V) const;
  Mask maskOf(Value Score) const;
  bool addMasks(Value Maximum);
  bool findMasks();
  Value emitVote(Block &Steps);
  bool run();
};
} // namespace

std::optional<double> Skipper::number(Value V) const {
  const Step &S = P[V.Of];
  if (S.computes(Op::Cast) && number(S.Operands[0]) == -INFINITY &&
      S.Results[0].Element >= DType::F16)
    return -INFINITY;
  if (S.as<Constant>() && isFloat(S.Results[0].Element))
    return decodeFloat(S.as<Constant>()->Bits, S.Results[0].Element);
  return std::nullopt;
}

/// Conditions without which \p Score is -inf.
Mask Skipper::maskOf(Value Score) const {
  const Step &S = P[Score.Of];
  if (!S.as<Compute>() || S.Results[0].Element < DType::F16)
    return {};
  Op Opcode = S.as<Compute>()->Opcode;
  auto IsScale = [&](Value V) { return number(V) > 0 && number(V) < INFINITY; };
  if (Opcode == Op::Cast ||
      ((Opcode == Op::Mul || Opcode == Op::Div) && IsScale(S.Operands[1])))
    return maskOf(S.Operands[0]);
  for (unsigned Kept : {1, 2})
    if (Opcode == Op::Select && number(S.Operands[3 - Kept]) == -INFINITY) {
      Mask All = maskOf(S.Operands[Kept]);
      All.push_back({S.Operands[0], Kept == 1});
      return All;
    }
  return {};
}

/// Returns false if one of the scores behind \p Maximum has no mask.
bool Skipper::addMasks(Value Maximum) {
  const Step &S = P[Maximum.Of];
  if (number(Maximum) == -INFINITY)
    return true;
  if (S.as<Select>() ||
      (S.as<Combine>() && S.as<Combine>()->By == Combiner::Max))
    return llvm::all_of(S.Operands, [&](Value V) { return addMasks(V); });
  Mask Own = maskOf(Maximum);
  if (!llvm::is_contained(Masks, Own))
    Masks.push_back(Own);
  return !Own.empty();
}

/// Returns whether all that outlasts an iteration are masked, weighted sums.
bool Skipper::findMasks() {
  const Block &Body = P[LoopId].as<Loop>()->Body;
  llvm::DenseSet<unsigned> Written, Carried;
  llvm::DenseSet<StepId> Inside, Checked;
  bool Possible = true;
  P.walk(Body, [&](StepId Id) {
    const Step &S = P[Id];
    Inside.insert(Id);
    if (auto *Read = S.as<Get>(); Read && !Written.contains(Read->Variable))
      Carried.insert(Read->Variable);
    auto *Write = S.as<Set>();
    Possible &= !S.has(Effect) || Write || S.as<Fence>() || S.as<Loop>();
    if (!Write)
      return;
    Written.insert(Write->Variable);
    if (!Possible || !Carried.contains(Write->Variable))
      return;
    auto [Of, Component] = S.Operands[0];
    const Step &Sum = P[Of];
    auto *Fields = Sum.as<Combine>();
    Possible = Fields && Fields->By == Combiner::MaxSumExp && Fields->Running &&
               !P[Sum.Operands.back().Of].as<Constant>() &&
               P[Sum.Operands[Component].Of].Fields ==
                   Step{Get{Write->Variable}}.Fields;
    if (Possible && Checked.insert(Of).second)
      for (size_t I = 2; I < Sum.Operands.size(); I += 2)
        Possible &= addMasks(Sum.Operands[I]);
  });
  P.walk(P.Body, [&](StepId Id) {
    if (!Inside.contains(Id))
      for (Value V : P[Id].uses())
        Possible &= !Inside.contains(V.Of);
  });
  return Possible && !Masks.empty();
}

/// Appends the steps that tell whether any mask holds in any lane.
Value Skipper::emitVote(Block &Steps) {
  auto Add = [&](decltype(Step::Fields) Fields, SmallVector<Value, 3> In) {
    return Value{Steps.emplace_back(P.add({Fields, {{DType::Bool}}, In}))};
  };
  SmallVector<Value, 3> Any;
  for (const Mask &M : Masks) {
    SmallVector<Value, 3> All;
    for (auto [V, Wanted] : M)
      All.push_back(Wanted ? V : Add(Compute{Op::Not}, {V}));
    Any.push_back(Add(Combine{Combiner::Min}, All));
  }
  return Add(Combine{Combiner::Max, Target::WarpSize - 1}, Any);
}

bool Skipper::run() {
  if (!findMasks())
    return false;
  Block &Body = P[LoopId].as<Loop>()->Body;
  Block Tests;
  for (const Mask &M : Masks)
    for (Value V : llvm::make_first_range(M))
      Tests.push_back(V.Of);
  std::vector<bool> Needed = findNeededSteps(P, Body, Tests);
  for (StepId Id : Body) {
    // A mask that depends on the scores themselves would save nothing.
    bool Blocked = false;
    P.walk(Id, [&](StepId Inner) { Blocked |= Needed[Inner]; });
    if (Blocked && !P[Id].has(Hoistable))
      return false;
  }
  auto Rest = std::stable_partition(Body.begin(), Body.end(),
                                    [&](StepId Id) { return Needed[Id]; });
  If Guarded{Block(Rest, Body.end())};
  Body.erase(Rest, Body.end());
  Value Vote = emitVote(Body);
  Body.push_back(P.add({std::move(Guarded), {}, {Vote}}));
  return true;
}

std::string ir::skipMasked(Part &P, const Kernel &K) {
  Block Loops;
  P.walk(P.Body, [&](StepId Id) {
    if (P[Id].as<Loop>() && K.Threads % Target::WarpSize == 0)
      Loops.push_back(Id);
  });
  bool Changed = false;
  for (StepId Id : Loops)
    Changed |= Skipper{P, Id}.run();
  return Changed ? "a warp skips the iterations that its mask excludes" : "";
}
