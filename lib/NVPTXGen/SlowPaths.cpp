//===- SlowPaths.cpp - Branches around what is rarely needed --------------===//
// ptxas overlaps no instructions across a branch, so a branch for each element
// would run a thread's elements one after another. Instead a group of elements
// takes its fast paths together, and if one fails, all take their slow paths.

#include "SlowPaths.h"
#include "llvm/ADT/SmallPtrSet.h"
#include "llvm/Transforms/Utils/BasicBlockUtils.h"

using namespace llvm;

static constexpr StringLiteral Marker = "weft.slow_path";

Value *weft::withSlowPath(IRBuilder<> &B, Value *Rare, Value *Slow,
                          Value *Fast) {
  Value *Either = B.CreateSelect(Rare, Slow, Fast);
  if (auto *Select = dyn_cast<SelectInst>(Either))
    Select->setMetadata(Marker, MDNode::get(B.getContext(), {}));
  return Either;
}

/// The select that \p I is, if its slow value serves nothing else.
static SelectInst *asChoice(Instruction &I) {
  auto *Select = dyn_cast<SelectInst>(&I);
  if (!Select || !Select->hasMetadata(Marker))
    return nullptr;
  auto *Slow = dyn_cast<Instruction>(Select->getTrueValue());
  return Slow && Slow->hasOneUse() ? Select : nullptr;
}

namespace {
/// Choices that do not depend on each other.
struct Group {
  SmallVector<SelectInst *> Choices;
  /// What lies between them and needs their results.
  SmallVector<Instruction *> Dependents;
};
} // namespace

static Group firstGroup(BasicBlock &Block) {
  // The operands of a whole group stay in registers until its branch.
  constexpr unsigned MaxChoices = 4, MaxGap = 96;
  Group G;
  SmallPtrSet<Value *, 32> Late;
  unsigned Gap = 0;
  for (Instruction &I : Block) {
    bool Depends =
        any_of(I.operands(), [&](Value *V) { return Late.contains(V); });
    if (!G.Choices.empty() &&
        (G.Choices.size() == MaxChoices || ++Gap > MaxGap ||
         I.mayHaveSideEffects() || (Depends && I.mayReadFromMemory())))
      break;
    if (Depends) {
      G.Dependents.push_back(&I);
      Late.insert(&I);
    } else if (SelectInst *Choice = asChoice(I)) {
      G.Choices.push_back(Choice);
      Late.insert(&I);
      Gap = 0;
    }
  }
  erase_if(G.Dependents,
           [&](Instruction *I) { return G.Choices.back()->comesBefore(I); });
  return G;
}

/// Moves \p Slow to the top of \p Into, along with the arithmetic of its block
/// that then has no use elsewhere.
static void sink(Instruction &Slow, BasicBlock &Into) {
  BasicBlock *From = Slow.getParent();
  Slow.moveBefore(Into.begin());
  for (Value *V : Slow.operands())
    if (auto *Operand = dyn_cast<Instruction>(V);
        Operand && Operand->getParent() == From && !isa<PHINode>(Operand) &&
        !Operand->mayReadOrWriteMemory() &&
        all_of(Operand->users(), [&](User *U) {
          return cast<Instruction>(U)->getParent() == &Into;
        }))
      sink(*Operand, Into);
}

void weft::branchToSlowPaths(Function &F) {
  // The rest of a block that is split comes up later in this loop.
  for (BasicBlock &Block : F) {
    Group G = firstGroup(Block);
    if (G.Choices.empty())
      continue;
    BasicBlock::iterator Rest = std::next(G.Choices.back()->getIterator());
    IRBuilder<> B(&*Rest);
    Value *Any = B.getFalse();
    for (SelectInst *Choice : G.Choices)
      Any = B.CreateOr(Choice->getCondition(), Any);
    Instruction *Leave =
        SplitBlockAndInsertIfThen(Any, Rest, /*Unreachable=*/false);
    Leave->getParent()->setName("slow");
    B.SetInsertPoint(Rest->getParent(), Rest);
    for (SelectInst *Choice : reverse(G.Choices)) {
      auto *Slow = cast<Instruction>(Choice->getTrueValue());
      sink(*Slow, *Leave->getParent());
      PHINode *Either = B.CreatePHI(Choice->getType(), 2);
      Either->addIncoming(Choice->getFalseValue(), &Block);
      Either->addIncoming(Slow, Leave->getParent());
      Choice->replaceAllUsesWith(Either);
      Choice->eraseFromParent();
    }
    for (Instruction *I : G.Dependents)
      I->moveBefore(Rest);
  }
}
