//===- EmitKernel.cpp - From a plan to LLVM IR ----------------------------===//
#include "weft/NVPTXGen/EmitKernel.h"
#include "KernelEmitter.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/IR/Module.h"

using namespace weft;
using llvm::BasicBlock;
using llvm::Value;

ValueList KernelEmitter::when(Value *Holds,
                              llvm::function_ref<ValueList()> Body,
                              ArrayRef<Value *> Otherwise) {
  if (auto *Known = llvm::dyn_cast<llvm::ConstantInt>(Holds))
    return Known->isOne() ? Body() : ValueList(Otherwise);
  BasicBlock *Before = B.GetInsertBlock();
  BasicBlock *Then =
      BasicBlock::Create(B.getContext(), "then", Before->getParent());
  BasicBlock *After = BasicBlock::Create(B.getContext(), "after");
  B.CreateCondBr(Holds, Then, After);
  B.SetInsertPoint(Then);
  ValueList Results = Body();
  Then = B.CreateBr(After)->getParent();
  After->insertInto(Before->getParent());
  B.SetInsertPoint(After);
  for (auto [Result, Default] : llvm::zip_equal(Results, Otherwise)) {
    llvm::PHINode *Either = B.CreatePHI(Result->getType(), 2);
    Either->addIncoming(Result, Then);
    Either->addIncoming(Default, Before);
    Result = Either;
  }
  return Results;
}

Value *KernelEmitter::isFirstThread() {
  return B.CreateIsNull(gpu::threadId(B));
}

void KernelEmitter::ensure(StepId Id) {
  if (Values[Id])
    return;
  for (StepId Needed : dependencies(Id))
    ensure(Needed);
  Values[Id] = emitValue(Id);
}

void KernelEmitter::emitStretch(StepId First, StepId End) {
  size_t FirstRun = Runs.size();
  findRuns(First, End);
  // A load's level counts the loads that its address waits for.
  std::vector<unsigned> Level(End - First);
  std::map<unsigned, SmallVector<unsigned>> Early;
  SmallVector<unsigned> Copies;
  for (StepId Id = First; Id < End; ++Id)
    for (StepId Needed : Live[Id] ? dependencies(Id) : SmallVector<StepId>())
      if (Needed >= First)
        Level[Id - First] =
            std::max(Level[Id - First], Level[Needed - First] +
                                            (Steps[Needed].Kind == Step::Load));
  for (unsigned Id = FirstRun; Id < Runs.size(); ++Id)
    if (const Step &S = Steps[Runs[Id][0]]; S.Kind == Step::Copy)
      Copies.push_back(Id);
    else if (S.Kind == Step::Load && S.Buffer != Step::Shared)
      Early[Level[Runs[Id][0] - First]].push_back(Id);
  emitCopies(Copies);
  for (auto &[Depth, Loads] : Early) {
    for (unsigned Id : Loads)
      for (StepId Needed : dependencies(Runs[Id][0]))
        ensure(Needed);
    emitLoads(Loads);
    packHeld(Loads, End);
  }

  for (StepId Id = First; Id < End; ++Id) {
    const Step &S = Steps[Id];
    if (!Live[Id])
      continue;
    if (S.Kind < Step::Set) {
      ensure(Id);
    } else if (S.Kind == Step::Set) {
      Variables[S.Bits] = Values[S.Operands[0]];
    } else if (S.Kind == Step::Store &&
               Id == *llvm::max_element(Runs[RunOf[Id]])) {
      emitStore(Runs[RunOf[Id]], First);
    } else if (S.Kind == Step::Send) {
      if (!std::exchange(MailboxesReady, true))
        gpu::clusterWait(B);
      Value *Data = B.CreateBitCast(Values[S.Operands[0]],
                                    B.getIntNTy(sizeOf(S.Type) * 8));
      Value *To = address(Step::Shared, S.Index, S.Type),
            *Mailbox = address(Step::Shared, S.Mailbox, DType::U8);
      Value *Rank = B.CreateTrunc(Index.emit(S.Other), B.getInt32Ty());
      when(Index.emit(S.When), [&] {
        gpu::send(B, Data, To, Mailbox, Rank);
        return ValueList();
      });
    }
  }
  if (BadIndex)
    when(std::exchange(BadIndex, nullptr), [&] {
      Value *Tag = argument(ErrorFlag + 1);
      B.CreateAlignedStore(Tag, argument(ErrorFlag), llvm::Align(8));
      return when(B.CreateTrunc(Tag, B.getInt1Ty()), [&] {
        gpu::trap(B);
        return ValueList();
      });
    });
}

/// The bounds that hold for whole blocks or iterations away from a tensor's
/// edges, if there are enough of them to be worth a version of the code
/// without.
Predicate KernelEmitter::interiorOf(StepId First, StepId End) const {
  constexpr size_t MinSaved = 16, MaxSteps = 2000;
  auto IsThread = [](const Atom &A) {
    return A.Kind == Atom::Variable && A.Id == Step::ThreadId;
  };
  auto IsOuter = [&](const Atom &A) {
    return A.Kind == Atom::Variable && !IsThread(A);
  };
  auto HoldsInside = [&](const Condition &C) {
    bool Sized = false;
    Expr Middle = C.Value.substitute([&](const Atom &A) -> std::optional<Expr> {
      Sized |= A.Kind == Atom::Symbol ||
               (A.Kind == Atom::Variable && !A.Operands[0].isConstant());
      return IsOuter(A)
                 ? std::optional(Expr(A.Highest / 7 * 3 + A.Highest % 7 / 2))
                 : std::nullopt;
    });
    return C.Kind == Condition::NonNegative && C.Value.mentions(IsOuter) &&
           (Sized || Middle.min() >= 0) &&
           llvm::none_of(C.Value.terms(), [&](const Term &T) {
             Expr E = Expr::of(T);
             return E.mentions(IsOuter) && E.mentions([&](const Atom &A) {
               return IsThread(A) || A.Id >= Step::FirstPosition;
             });
           });
  };
  Predicate Interior;
  llvm::DenseMap<uint64_t, bool> Seen;
  size_t Saved = 0, Count = 0;
  for (StepId Id = First; Id < End; ++Id) {
    const Step &S = Steps[Id];
    Count += Live[Id] && S.Kind != Step::Component;
    // Lanes exchange only where all of them are, and a join costs a phi.
    bool Exchanges = S.Kind == Step::ShuffleUp || S.Kind == Step::Send ||
                     (S.Kind == Step::Combine && S.Bits);
    bool Escapes =
        LastUse[Id] > End && (S.Kind == Step::Position ||
                              S.Kind == Step::Combine || S.Kind == Step::Load);
    if (Live[Id] && (Exchanges || Escapes))
      return {};
    for (const Condition &C : Live[Id] ? S.When : Predicate()) {
      auto [Entry, New] =
          Seen.try_emplace(mixHash(C.Kind, C.Value.hash()) >> 1);
      if (New && (Entry->second = HoldsInside(C)))
        tighten(Interior, C);
      Saved += Entry->second * (2 * New + (S.Kind == Step::Choose));
    }
  }
  return Count <= MaxSteps && Saved >= MinSaved ? Interior : Predicate();
}

/// Emits a stretch once without the checks that the interior passes, and once
/// with them.
void KernelEmitter::emitVersions(StepId First, StepId End) {
  // A warp at an edge runs both, and each round of a cluster would wait for it.
  bool InStep = llvm::any_of(Loops, std::mem_fn(&OpenLoop::Sends));
  Predicate Interior = InStep ? Predicate() : interiorOf(First, End);
  if (Interior.empty())
    return emitStretch(First, End);
  Value *Inside = Index.emit(Interior);
  llvm::Function *Kernel = B.GetInsertBlock()->getParent();
  BasicBlock *Edge = BasicBlock::Create(B.getContext(), "edge"),
             *After = BasicBlock::Create(B.getContext(), "after");
  BasicBlock *Fast = BasicBlock::Create(B.getContext(), "interior");
  B.CreateCondBr(Inside, Fast, Edge);
  std::map<uint64_t, Value *> Before = Variables;
  SmallVector<llvm::PHINode *> Joined;
  for (BasicBlock *Version : {Fast, Edge}) {
    Version->insertInto(Kernel);
    B.SetInsertPoint(Version);
    Index.enterScope();
    if (Version == Edge)
      Index.compareAnew();
    else
      for (const Condition &C : Interior)
        Index.assume(C);
    Variables = Before;
    for (StepId Id = First; Id < End; ++Id)
      Values[Id] = nullptr, Vectors.erase(Id);
    emitStretch(First, End);
    Index.leaveScope();
    RandomBlocks.clear();

    SmallVector<Value **> Results;
    for (StepId Id = First; Id < End; ++Id)
      if (LastUse[Id] > End && Steps[Id].Kind != Step::Constant)
        Results.push_back(&Values[Id]);
    for (auto &[Name, V] : Variables)
      if (llvm::any_of(Steps.slice(First, End - First), [&](const Step &S) {
            return S.Kind == Step::Set && S.Bits == Name;
          }))
        Results.push_back(&V);
    for (auto [I, Result] : llvm::enumerate(Results)) {
      if (Version == Fast)
        Joined.push_back(
            llvm::PHINode::Create((*Result)->getType(), 2, "", After));
      Joined[I]->addIncoming(std::exchange(*Result, Joined[I]),
                             B.GetInsertBlock());
    }
    B.CreateBr(After);
  }
  After->insertInto(Kernel);
  B.SetInsertPoint(After);
}

void KernelEmitter::beginLoop(StepId Id) {
  std::map<uint64_t, Value *> Changed;
  bool Sends = false;
  for (StepId Inner = Id + 1, Depth = 1; Depth; ++Inner) {
    const Step &S = Steps[Inner];
    Depth += (S.Kind == Step::Begin) - (S.Kind == Step::End);
    if (auto Outer = Variables.find(S.Bits);
        S.Kind == Step::Set && Outer != Variables.end())
      Changed.insert(*Outer);
    Sends |= S.Kind == Step::Send;
  }
  if (Sends && !std::exchange(MailboxesReady, true))
    gpu::clusterWait(B);
  Value *Count = Index.emit(Steps[Id].Other);
  BasicBlock *Before = B.GetInsertBlock(),
             *Body = BasicBlock::Create(B.getContext(), "loop",
                                        Before->getParent());
  B.CreateBr(Body);
  B.SetInsertPoint(Body);
  auto Carry = [&](Value *Start) {
    llvm::PHINode *Phi = B.CreatePHI(Start->getType(), 2);
    Phi->addIncoming(Start, Before);
    return Phi;
  };
  OpenLoop &Loop = Loops.emplace_back(Count, Carry(Index.emit(Expr(0))), Sends);
  for (auto [Name, Start] : Changed)
    Variables[Name] = Loop.Carried.emplace_back(Name, Carry(Start)).second;
  Index.enterScope();
  Index.bind(Steps[Id].Index, Loop.Counter);
}

/// Every loop runs at least once, so what it computes is there afterwards.
void KernelEmitter::endLoop() {
  OpenLoop Loop = std::move(Loops.back());
  Loops.pop_back();
  Index.leaveScope();
  BasicBlock *Last = B.GetInsertBlock(),
             *After =
                 BasicBlock::Create(B.getContext(), "done", Last->getParent());
  Value *Next = B.CreateAdd(Loop.Counter, Index.emit(Expr(1)));
  Loop.Counter->addIncoming(Next, Last);
  for (auto [Name, Phi] : Loop.Carried)
    Phi->addIncoming(Variables[Name], Last);
  llvm::LLVMContext &Context = B.getContext();
  // The schedule has said what to unroll, so ptxas must not.
  llvm::MDNode *Properties = llvm::MDNode::getDistinct(
      Context,
      {nullptr,
       llvm::MDNode::get(
           Context, llvm::MDString::get(Context, "llvm.loop.unroll.disable"))});
  Properties->replaceOperandWith(0, Properties);
  B.CreateCondBr(B.CreateICmpULT(Next, Loop.Count), Loop.Counter->getParent(),
                 After)
      ->setMetadata(llvm::LLVMContext::MD_loop, Properties);
  B.SetInsertPoint(After);
}

void KernelEmitter::emitBoundary(StepId Id) {
  switch (const Step &S = Steps[Id]; S.Kind) {
  case Step::Await:
    gpu::commitCopies(B);
    return gpu::awaitCopies(B, S.Bits);
  case Step::Receive: {
    Value *Mailbox = address(Step::Shared, S.Mailbox, DType::U8);
    when(isFirstThread(), [&] {
      gpu::expectBytes(B, Mailbox, S.Bits);
      return ValueList();
    });
    return gpu::awaitMailbox(
        B, Mailbox, B.CreateTrunc(Index.emit(S.Other), B.getInt32Ty()));
  }
  case Step::Barrier:
    return gpu::barrier(B);
  case Step::Begin:
    return beginLoop(Id);
  case Step::End:
    return endLoop();
  default:
    return;
  }
}

void KernelEmitter::run() {
  for (StepId Id = Steps.size(); Id--;) {
    Live[Id] = Live[Id] || Steps[Id].Kind >= Step::Set;
    for (StepId Needed : Live[Id] ? dependencies(Id) : SmallVector<StepId>()) {
      Live[Needed] = true;
      LastUse[Needed] = std::max(LastUse[Needed], Id);
    }
  }
  if (Code.SharedBytes)
    Shared = gpu::sharedMemory(B);
  if (!Part.Mailboxes.empty()) {
    when(isFirstThread(), [&] {
      for (unsigned Offset : Part.Mailboxes)
        gpu::initMailbox(B, address(Step::Shared, Offset, DType::U8));
      return ValueList();
    });
    gpu::clusterArrive(B, /*Relaxed=*/true);
    MailboxesReady = false;
  }
  for (StepId First = 0, Id = 0; Id <= Steps.size(); ++Id) {
    if (Id < Steps.size() && Steps[Id].Kind < Step::Await)
      continue;
    emitVersions(std::exchange(First, Id + 1), Id);
    if (Id < Steps.size())
      emitBoundary(Id);
  }
  B.CreateRetVoid();
}

void weft::emitKernel(llvm::Module &M, const KernelPlan &Code,
                      const KernelInfo &Info, ArrayRef<CustomOp> CustomOps,
                      const Target &T, bool Strict) {
  llvm::IRBuilder<> B(M.getContext());
  auto Types = llvm::map_to_vector(Code.Parameters,
                                   [&](const Parameter &P) -> llvm::Type * {
                                     if (P.Kind == LaunchArgument::Address ||
                                         P.Kind == LaunchArgument::ErrorFlag)
                                       return B.getPtrTy(gpu::GlobalSpace);
                                     return B.getInt64Ty();
                                   });
  llvm::Function *Kernel = gpu::createKernel(M, Info, Types, Code.MinBlocks);
  B.SetInsertPoint(BasicBlock::Create(M.getContext(), "entry", Kernel));
  if (Info.EarlyLaunch) {
    gpu::awaitPreviousKernel(B);
    gpu::releaseNextKernel(B);
  }
  ElementwiseEmitter Math(B, T, Strict);
  IndexEmitter Index(B, B.getIntNTy(Code.WideIndices ? 64 : 32));
  for (auto [P, Argument] : llvm::zip_equal(Code.Parameters, Kernel->args()))
    if (P.Kind == LaunchArgument::Size)
      Index.bind(P.Size, &Argument);
  Index.bind(Expr::unknown(Step::ThreadId), gpu::threadId(B));
  Value *Cluster = gpu::blockId(B);
  if (Code.Cluster > 1) {
    Index.bind(Expr::unknown(Step::RankId),
               B.CreateURem(Cluster, B.getInt32(Code.Cluster)));
    Cluster = B.CreateUDiv(Cluster, B.getInt32(Code.Cluster));
  }
  for (const PartPlan &Part : Code.Parts) {
    Index.bind(Expr::unknown(Step::ClusterId), Cluster);
    BasicBlock *Others = nullptr;
    Value *Share = nullptr;
    if (&Part != &Code.Parts.back()) {
      BasicBlock *Own = BasicBlock::Create(M.getContext(), "part", Kernel);
      Others = BasicBlock::Create(M.getContext(), "others");
      Share = B.CreateTrunc(Index.emit(Part.Clusters), B.getInt32Ty());
      B.CreateCondBr(B.CreateICmpULT(Cluster, Share), Own, Others);
      B.SetInsertPoint(Own);
    }
    // A kernel that starts early sees its inputs change, until it has waited.
    KernelEmitter(B, Index, Math, Code, Part, CustomOps, !Info.EarlyLaunch)
        .run();
    if (Others) {
      Others->insertInto(Kernel);
      B.SetInsertPoint(Others);
      Cluster = B.CreateSub(Cluster, Share);
    }
  }
}
