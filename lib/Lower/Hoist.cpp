//===- Hoist.cpp - Steps that can run earlier -----------------------------===//
// Inlining puts a value beside its readers, so what a whole row shares is
// computed in each iteration, and loaded only once the threads have met. ptxas
// mends neither. Both moves cost registers, and so have a budget. A third, of
// the joins of reductions, saves registers.
#include "Planner.h"
#include "llvm/ADT/BitVector.h"
#include "llvm/ADT/MapVector.h"

using namespace weft;

namespace {
class Hoister {
public:
  Hoister(const KernelPlan &Kernel, std::vector<Step> &Steps)
      : Kernel(Kernel), Steps(Steps) {}
  void leaveLoop(StepId Begin, StepId End);
  void loadBefore(StepId Wait);
  void joinEarly();

private:
  const KernelPlan &Kernel;
  std::vector<Step> &Steps;

  llvm::BitVector findMovable(StepId Point, StepId End,
                              const Expr *Variable) const;
  void reorder(ArrayRef<StepId> Order);
  void moveBefore(StepId Point, const llvm::BitVector &Chosen);
};
} // namespace

/// The steps after \p Point and before \p End that could come before it, and
/// do not use \p Variable. Those in further loops stay.
llvm::BitVector Hoister::findMovable(StepId Point, StepId End,
                                     const Expr *Variable) const {
  llvm::BitVector Movable(Steps.size());
  auto Varies = [&](const Expr &E) {
    return Variable && E.mentions(*Variable);
  };
  for (StepId Id = Point + 1, Depth = 0; Id < End; ++Id) {
    const Step &S = Steps[Id];
    Depth += (S.Kind == Step::Begin) - (S.Kind == Step::End);
    bool Changes =
        S.Kind == Step::Load &&
        (S.Buffer == Step::Shared || Kernel.Parameters[S.Buffer].Written);
    Movable[Id] =
        !Depth && S.Kind <= Step::Load && !Changes && !Varies(S.Index) &&
        llvm::none_of(S.When,
                      [&](const Condition &C) { return Varies(C.Value); }) &&
        llvm::all_of(S.dependencies(), [&](StepId Needed) {
          return Needed < Point || Movable[Needed];
        });
  }
  return Movable;
}

void Hoister::reorder(ArrayRef<StepId> Order) {
  std::vector<StepId> NewId(Steps.size());
  for (auto [New, Old] : llvm::enumerate(Order))
    NewId[Old] = New;
  std::vector<Step> Before = std::exchange(Steps, {});
  for (StepId Old : Order) {
    Step &S = Steps.emplace_back(std::move(Before[Old]));
    for (StepId &Used : llvm::concat<StepId>(S.Operands, S.Positions))
      Used = NewId[Used];
  }
}

void Hoister::moveBefore(StepId Point, const llvm::BitVector &Chosen) {
  auto Order = llvm::to_vector(llvm::seq<StepId>(Steps.size()));
  std::stable_partition(Order.begin() + Point, Order.end(),
                        [&](StepId Id) { return Chosen[Id]; });
  reorder(Order);
}

/// Computes once what all iterations of a loop have in common.
void Hoister::leaveLoop(StepId Begin, StepId End) {
  constexpr size_t MaxValues = 12;
  llvm::BitVector Invariant = findMovable(Begin, End, &Steps[Begin].Index);
  llvm::BitVector Held(Steps.size());
  for (StepId Id = Begin + 1; Id < Steps.size(); ++Id)
    if (!Invariant[Id])
      for (StepId Needed : Steps[Id].dependencies())
        Held[Needed] =
            Invariant[Needed] && Steps[Needed].Kind != Step::Constant;
  if (Held.any() && Held.count() <= MaxValues)
    moveBefore(Begin, Invariant);
}

/// Starts the later loads of the smallest inputs before \p Wait, which then
/// hides their latency.
void Hoister::loadBefore(StepId Wait) {
  constexpr unsigned MaxBytes = 32;
  llvm::BitVector Movable = findMovable(Wait, Steps.size(), nullptr);
  auto IsLoad = [&](StepId Id) {
    return Movable[Id] && Steps[Id].Kind == Step::Load;
  };
  llvm::MapVector<unsigned, unsigned> BytesOf;
  for (StepId Id : Movable.set_bits())
    if (IsLoad(Id))
      BytesOf[Steps[Id].Buffer] += sizeOf(Steps[Id].Type);
  auto Inputs = BytesOf.takeVector();
  llvm::stable_sort(Inputs, llvm::less_second());
  llvm::SmallDenseSet<unsigned> Early;
  for (unsigned Total = 0; auto [Buffer, Bytes] : Inputs)
    if ((Total += Bytes) <= MaxBytes)
      Early.insert(Buffer);
  if (Early.empty())
    return;

  llvm::BitVector Chosen(Steps.size());
  for (StepId Id = Steps.size(); --Id > Wait;) {
    if (IsLoad(Id) && Early.contains(Steps[Id].Buffer))
      Chosen.set(Id);
    if (Chosen[Id])
      for (StepId Needed : Steps[Id].dependencies())
        Chosen[Needed] = Movable[Needed];
  }
  // The copies that are awaited go first, as these loads may wait for others.
  if (Steps[Wait].Kind != Step::Await)
    return moveBefore(Wait, Chosen);
  Steps.push_back({Step::Fence});
  llvm::BitVector Last(Steps.size());
  Chosen.push_back(false);
  moveBefore(Wait, Chosen);
  moveBefore(Wait, Last.set(Steps.size() - 1));
}

/// A thread's joins follow the loop that gives their operands, which all stay
/// live until then. If they are many, ptxas spills them rather than join
/// sooner, so each join moves up to its last operand.
void Hoister::joinEarly() {
  std::vector<StepId> Place(Steps.size());
  // Nothing passes a boundary, and no variable is read before it is set.
  StepId Earliest = 0;
  std::map<uint64_t, StepId> SetAt;
  for (auto [Id, S] : llvm::enumerate(Steps)) {
    if (S.Kind >= Step::Await)
      Earliest = Id;
    if (S.Kind == Step::Set)
      SetAt[S.Bits] = Id;
    bool Moves = S.Kind == Step::Constant || S.Kind == Step::Get ||
                 S.Kind == Step::Choose || S.Kind == Step::Component ||
                 (S.Kind == Step::Combine && !S.Bits);
    Place[Id] = Moves ? Earliest : Id;
    if (S.Kind == Step::Get)
      Place[Id] = std::max(Earliest, SetAt[S.Bits]);
    for (StepId Needed : Moves ? S.dependencies() : SmallVector<StepId>())
      Place[Id] = std::max(Place[Id], Place[Needed]);
  }
  auto Order = llvm::to_vector(llvm::seq<StepId>(Steps.size()));
  std::ranges::stable_sort(Order, {}, [&](StepId Id) { return Place[Id]; });
  reorder(Order);
}

void weft::hoistSteps(KernelPlan &Kernel) {
  for (PartPlan &Part : Kernel.Parts) {
    std::vector<Step> &Steps = Part.Steps;
    Hoister H(Kernel, Steps);
    SmallVector<StepId> Open;
    for (StepId Id = 0; Id < Steps.size(); ++Id)
      if (Steps[Id].Kind == Step::Begin)
        Open.push_back(Id);
      else if (Steps[Id].Kind == Step::End)
        H.leaveLoop(Open.pop_back_val(), Id);
    for (StepId Id = 0, Depth = 0; Id < Steps.size(); ++Id) {
      Step::KindTy Kind = Steps[Id].Kind;
      Depth += (Kind == Step::Begin) - (Kind == Step::End);
      if (!Depth && Kind >= Step::Await && Kind <= Step::Fence) {
        H.loadBefore(Id);
        break;
      }
    }
    if (Part.JoinsInParts)
      H.joinEarly();
  }
}
