//===- EmitKernel.cpp - From a plan to LLVM IR ----------------------------===//
#include "weft/NVPTXGen/EmitKernel.h"
#include "KernelEmitter.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/Module.h"
#include <cmath>

using namespace weft;
using llvm::BasicBlock;
using llvm::Value;
using ValueList = SmallVector<Value *>;

Op weft::joinOp(Combiner Join, DType Type) {
  switch (Join) {
  case Combiner::Sum:
    return Type == DType::Bool ? Op::Or : Op::Add;
  case Combiner::Prod:
    return Type == DType::Bool ? Op::And : Op::Mul;
  default:
    return Join == Combiner::Min || Join == Combiner::ArgMin ? Op::Minimum
                                                             : Op::Maximum;
  }
}

SmallVector<StepId> KernelEmitter::dependencies(StepId Id) const {
  const Step &S = Steps[Id];
  SmallVector<StepId> Needed(S.Operands.begin(), S.Operands.end());
  auto Note = [&](const Atom &A) {
    if (A.Kind == Atom::Variable && A.Id >= Step::FirstPosition &&
        !llvm::is_contained(Needed, A.Id - Step::FirstPosition))
      Needed.push_back(A.Id - Step::FirstPosition);
    return false;
  };
  S.Index.mentions(Note);
  S.Other.mentions(Note);
  for (const Condition &C : S.When)
    C.Value.mentions(Note);
  return Needed;
}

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

/// All combiners work on a batch, as sums and extremes over it. So the lanes of
/// a warp get the same bits, and share the dear steps.
SmallVector<Value *, 3> KernelEmitter::emitCombine(const Step &S,
                                                   ArrayRef<Value *> Operands) {
  size_t Width = S.Index.constant();
  SmallVector<ValueList, 3> In(Width);
  for (auto [I, V] : llvm::enumerate(Operands))
    In[I % Width].push_back(V);
  DType Type = Steps[S.Operands[0]].Type;
  auto Is = [](Value *V, double Number) {
    auto *Known = llvm::dyn_cast<llvm::ConstantFP>(V);
    return Known && Known->isExactlyValue(Number);
  };
  auto Number = [&](double V) {
    return Math.constant(Type, encodeFloat(V, Type));
  };
  auto Apply = [&](Op Opcode, ArrayRef<Value *> Of) {
    return Math.emit(Opcode, Type, Type, Of);
  };
  auto Times = [&](Value *Weight, Value *V) {
    return Is(Weight, 1) ? V : B.CreateFMul(Weight, V);
  };
  auto Total = [&](ValueList Of, Op Opcode, DType As) {
    for (size_t I = 0; I + 1 < Of.size(); I += 2)
      Of.push_back(Math.emit(Opcode, As, As, {Of[I], Of[I + 1]}));
    Value *V = Of.back();
    for (unsigned Mask = Target::WarpSize; Mask /= 2;)
      if (S.Bits & Mask)
        V = Math.emit(Opcode, As, As,
                      {V, llvm::isa<llvm::Constant>(V)
                              ? V
                              : gpu::shuffleXor(B, V, Mask)});
    return V;
  };
  auto Each = [&](size_t First, llvm::function_ref<Value *(size_t)> Make) {
    ValueList List;
    for (size_t I = First; I < In[0].size(); ++I)
      List.push_back(Make(I));
    return List;
  };

  switch (S.Join) {
  case Combiner::ArgMin:
  case Combiner::ArgMax: {
    DType IndexType = Steps[S.Operands[1]].Type;
    Value *Best = Total(In[0], joinOp(S.Join, Type), Type);
    return {Best,
            Total(Each(0,
                       [&](size_t I) {
                         Value *V = In[0][I];
                         Value *Wins =
                             isFloat(Type)
                                 ? B.CreateOr(B.CreateFCmpOEQ(V, Best),
                                              B.CreateFCmpUNO(V, V))
                                 : B.CreateICmpEQ(V, Best);
                         return B.CreateSelect(
                             Wins, In[1][I],
                             Math.constant(IndexType,
                                           identityBits(S.Join, 1, IndexType)));
                       }),
                  Op::Minimum, IndexType)};
  }
  case Combiner::MaxSumExp: {
    Value *Top = Total(In[0], Op::Maximum, Type);
    Value *Shift =
        B.CreateSelect(B.CreateFCmpOEQ(Top, Number(-INFINITY)), Number(0), Top);
    return {Top, Total(Each(0,
                            [&](size_t I) {
                              return Times(In[1][I],
                                           Apply(Op::Exp, B.CreateFSub(In[0][I],
                                                                       Shift)));
                            }),
                       Op::Add, Type)};
  }
  case Combiner::Moments: {
    // A loop's mean moves by the batch's difference from it, and so keeps its
    // bits.
    size_t First = S.Buffer && In[0].size() > 1;
    Value *Added =
        Total(ValueList(ArrayRef(In[0]).drop_front(First)), Op::Add, Type);
    Value *Sum =
        Total(Each(First, [&](size_t I) { return Times(In[0][I], In[1][I]); }),
              Op::Add, Type);
    Value *Count = First ? B.CreateFAdd(In[0][0], Added) : Added;
    Value *Divisor =
        B.CreateSelect(B.CreateFCmpOEQ(Count, Number(0)), Number(1), Count);
    Value *Share = llvm::isa<llvm::Constant>(Divisor)
                       ? B.CreateFDiv(Number(1), Divisor)
                       : Apply(Op::Reciprocal, Divisor);
    Value *Mean =
        First ? Apply(Op::Fma,
                      {Apply(Op::Fma, {B.CreateFNeg(Added), In[1][0], Sum}),
                       Share, In[1][0]})
              : B.CreateFMul(Sum, Share);
    ValueList Squares(std::min<size_t>(llvm::divideCeil(In[0].size(), 8), 4),
                      Number(0));
    for (size_t I = 0; I < In[0].size(); ++I) {
      Value *Off = B.CreateFSub(In[1][I], Mean),
            *&Square = Squares[I % Squares.size()];
      if (!Is(In[2][I], 0))
        Square = Is(Square, 0) ? In[2][I] : B.CreateFAdd(Square, In[2][I]);
      Square = Apply(Op::Fma, {Times(In[0][I], Off), Off, Square});
    }
    return {Count, Mean, Total(Squares, Op::Add, Type)};
  }
  default:
    return {Total(In[0], joinOp(S.Join, Type), Type)};
  }
}

Value *KernelEmitter::emitCompute(const Step &S, ArrayRef<Value *> Operands) {
  if (S.Opcode == Op::Custom)
    return Math.call(CustomOps[S.Bits], Operands);
  DType From = Steps[S.Operands.back()].Type;
  // Taking a truth value off is one predicated instruction.
  if (auto *Flag = llvm::dyn_cast<llvm::UIToFPInst>(Operands.back());
      S.Opcode == Op::Sub && S.Type == DType::F32 && Flag &&
      Flag->getSrcTy()->isIntegerTy(1))
    return B.CreateSelect(
        Flag->getOperand(0),
        B.CreateFSub(Operands[0], llvm::ConstantFP::get(Flag->getType(), 1)),
        Operands[0]);
  if (S.Opcode != Op::Cast)
    return Math.emit(S.Opcode, From, S.Type, Operands);
  // ptxas would merge two equal widenings, and keep the wide value in between.
  auto [Vector, Lane] = Vectors.lookup(S.Operands[0]);
  if (!S.Bits || From != DType::BF16 || S.Type != DType::F32 || !Vector ||
      !Vector->getType()->isVectorTy())
    return Math.cast(Operands[0], From, S.Type);
  auto *Words = llvm::FixedVectorType::get(
      B.getInt32Ty(), Vector->getType()->getPrimitiveSizeInBits() / 32);
  Value *Word =
      B.CreateExtractElement(B.CreateBitCast(Vector, Words), Lane / 2);
  return B.CreateBitCast(
      B.CreateIntrinsic(
          llvm::Intrinsic::nvvm_prmt,
          {Word, B.getInt32(0), B.getInt32(Lane % 2 ? 0x3244 : 0x1044)}),
      B.getFloatTy());
}

Value *KernelEmitter::emitValue(StepId Id) {
  const Step &S = Steps[Id];
  ValueList In = llvm::map_to_vector(
      S.Operands, [&](StepId Operand) { return Values[Operand]; });
  auto Wide = [&](const Expr &E) {
    return B.CreateSExt(Index.emit(E), B.getInt64Ty());
  };
  switch (S.Kind) {
  case Step::Constant:
    return Math.constant(S.Type, S.Bits);
  case Step::Scalar:
    return B.CreateBitCast(
        B.CreateTrunc(
            argument(S.Buffer),
            B.getIntNTy(S.Type == DType::Bool ? 1 : sizeOf(S.Type) * 8)),
        Math.typeOf(S.Type));
  case Step::Number:
    return Math.cast(Index.emit(S.Index),
                     Code.WideIndices ? DType::I64 : DType::I32, S.Type);
  case Step::Compute:
    return emitCompute(S, In);
  case Step::Wrap: {
    DType From = Steps[S.Operands[0]].Type;
    Value *V = Math.cast(In[0], From, DType::I64), *Extent = Wide(S.Index);
    if (S.Bits && isSigned(From))
      V = B.CreateSelect(B.CreateIsNeg(V), B.CreateAdd(V, Extent), V);
    Value *Outside = B.CreateICmpUGE(V, Extent),
          *Bad = B.CreateAnd(Outside, Index.emit(S.When));
    BadIndex = BadIndex ? B.CreateOr(BadIndex, Bad) : Bad;
    ErrorFlag = S.Buffer;
    return B.CreateSelect(Outside, B.getInt64(-1), V);
  }
  case Step::Position: {
    Value *Inside = B.CreateICmpULT(In[0], Wide(S.Index));
    Value *V = B.CreateSelect(
        Inside,
        B.CreateAdd(B.CreateTrunc(In[0], Index.Type), Index.emit(Expr(1))),
        Index.emit(Expr(0)));
    Index.bind(Expr::unknown(Step::FirstPosition + Id), V);
    return V;
  }
  case Step::Random: {
    Value *Block = Index.emit(S.Index / 4);
    auto [Entry, New] = RandomBlocks.try_emplace({In[0], Block, S.Bits});
    if (New)
      Entry->second = Math.philox(In[0], Wide(S.Index / 4), S.Bits);
    Value *Word = Entry->second[0];
    for (int64_t I = 1; I < 4; ++I)
      if (Condition Picked = Condition::equal(S.Index % 4, I);
          Picked.decide() != false)
        Word = Picked.decide()
                   ? Entry->second[I]
                   : B.CreateSelect(Index.emit(Picked), Entry->second[I], Word);
    return Word;
  }
  case Step::Choose:
    if (In[0] == B.getTrue() && In[1] == B.getFalse())
      return Index.emit(S.When);
    return Math.emit(Op::Select, S.Type, S.Type,
                     {Index.emit(S.When), In[0], In[1]});
  case Step::Load: {
    if (!Vectors.contains(Id))
      emitLoads(RunOf[Id]);
    auto [Vector, Lane] = Vectors[Id];
    Value *V = Vector->getType()->isVectorTy()
                   ? B.CreateExtractElement(Vector, Lane)
                   : Vector;
    return S.Type == DType::Bool ? B.CreateIsNotNull(V) : V;
  }
  case Step::Combine:
    return (Tuples[Id] = emitCombine(S, In))[0];
  case Step::Component:
    return Tuples[S.Operands[0]][S.Bits];
  case Step::ShuffleUp:
    return gpu::shuffleUp(B, In[0], S.Bits);
  case Step::Get:
    return Variables[S.Bits];
  default:
    llvm_unreachable("the step has no value");
  }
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
      emitStore(Runs[RunOf[Id]]);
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
      B.CreateAlignedStore(B.getInt32(1), argument(ErrorFlag), llvm::Align(4));
      return ValueList();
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
  size_t Saved = 0;
  for (StepId Id = First; Id < End; ++Id) {
    const Step &S = Steps[Id];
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
  return End - First <= MaxSteps && Saved >= MinSaved ? Interior : Predicate();
}

/// Emits a stretch once without the checks that the interior passes, and once
/// with them.
void KernelEmitter::emitVersions(StepId First, StepId End) {
  Predicate Interior = interiorOf(First, End);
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
    for (const Condition &C : Version == Fast ? Interior : Predicate())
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
  for (StepId Inner = Id + 1, Depth = 1; Depth; ++Inner) {
    const Step &S = Steps[Inner];
    Depth += (S.Kind == Step::Begin) - (S.Kind == Step::End);
    if (auto Outer = Variables.find(S.Bits);
        S.Kind == Step::Set && Outer != Variables.end())
      Changed.insert(*Outer);
    if (S.Kind == Step::Send && !std::exchange(MailboxesReady, true))
      gpu::clusterWait(B);
  }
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
  OpenLoop &Loop = Loops.emplace_back(Count, Carry(Index.emit(Expr(0))));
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
