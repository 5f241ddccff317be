//===- EmitKernel.cpp - From kernel IR to LLVM IR -------------------------===//
#include "weft/NVPTXGen/EmitKernel.h"
#include "KernelEmitter.h"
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

void KernelEmitter::onlyIf(Value *Holds, llvm::function_ref<void()> Body) {
  when(Holds, [&] {
    Body();
    return ValueList();
  });
}

/// Reports the bad indices of a whole stretch with one branch.
void KernelEmitter::reportBadIndex() {
  if (!BadIndex)
    return;
  onlyIf(std::exchange(BadIndex, nullptr), [&] {
    Value *Tag = argument(ErrorFlag + 1);
    B.CreateAlignedStore(Tag, argument(ErrorFlag), llvm::Align(8));
    onlyIf(B.CreateTrunc(Tag, B.getInt1Ty()), [&] { gpu::trap(B); });
  });
}

void KernelEmitter::emitBlock(ArrayRef<ir::StepId> Steps) {
  while (!Steps.empty()) {
    ir::StepId Id = Current = Steps[0];
    const ir::Step &S = Part[Id];
    if (S.has(ir::Boundary))
      reportBadIndex();
    In = llvm::map_to_vector<3>(S.Operands,
                                [&](ir::Value V) { return valueOf(V); });
    ArrayRef<ir::StepId> Batch = Steps.take_while([&](ir::StepId Next) {
      return Next == Id ||
             (S.loadsGlobal() ? Part[Next].loadsGlobal()
                              : S.as<ir::Copy>() && Part[Next].as<ir::Copy>());
    });
    Steps = Steps.drop_front(Batch.size());
    std::visit(
        [&]<typename T>(const T &Fields) {
          if constexpr (std::is_same_v<T, ir::Load>)
            emitLoads(Batch);
          else if constexpr (std::is_same_v<T, ir::Copy>)
            emitCopies(Batch);
          else if constexpr (std::is_same_v<T, std::monostate>)
            llvm_unreachable("the step has no kind");
          else if constexpr (std::is_void_v<decltype(emit(Fields))>)
            emit(Fields);
          else
            Values[Id] = {emit(Fields)};
        },
        S.Fields);
  }
  reportBadIndex();
}

/// Nothing is sent before every block has initialised its mbarriers.
void KernelEmitter::awaitMBarriers() {
  if (!std::exchange(MBarriersReady, true))
    gpu::clusterWait(B);
}

/// The variables that \p Steps set, with their current values where they have
/// one.
std::map<unsigned, Value *>
KernelEmitter::variablesSetIn(const ir::Block &Steps) {
  std::map<unsigned, Value *> Found;
  Part.walk(Steps, [&](ir::StepId Id) {
    if (auto *S = Part[Id].as<ir::Set>(); S && Variables.contains(S->Variable))
      Found[S->Variable] = Variables[S->Variable];
  });
  return Found;
}

ValueList KernelEmitter::emit(const ir::Versions &S) {
  Value *Inside = Index.emit(S.Interior);
  llvm::Function *Kernel = B.GetInsertBlock()->getParent();
  BasicBlock *Fast = BasicBlock::Create(B.getContext(), "interior"),
             *Edge = BasicBlock::Create(B.getContext(), "edge"),
             *After = BasicBlock::Create(B.getContext(), "after");
  B.CreateCondBr(Inside, Fast, Edge);
  std::map<unsigned, Value *> Before = Variables;
  ValueList Phis;
  for (auto [Entry, Version] : {std::pair(Fast, &S.Inside), {Edge, &S.Edge}}) {
    Entry->insertInto(Kernel);
    B.SetInsertPoint(Entry);
    auto Scope = Index.enterScope();
    Index.Assumed = Entry == Fast ? S.Interior : ir::Predicate();
    Index.OwnComparisons = Entry == Edge;
    Variables = Before;
    emitBlock(Version->Body);
    RandomBlocks.clear();

    size_t Next = 0;
    auto Merge = [&](Value *V) {
      if (Entry == Fast)
        Phis.push_back(llvm::PHINode::Create(V->getType(), 2, "", After));
      llvm::cast<llvm::PHINode>(Phis[Next])->addIncoming(V, B.GetInsertBlock());
      return Phis[Next++];
    };
    for (ir::Value V : Version->Yields)
      Merge(valueOf(V));
    for (auto [Variable, V] : variablesSetIn(Version->Body))
      Variables[Variable] = Merge(V);
    B.CreateBr(After);
  }
  Index.OwnComparisons = false;
  After->insertInto(Kernel);
  B.SetInsertPoint(After);
  Phis.truncate(S.Edge.Yields.size());
  return Phis;
}

void KernelEmitter::emit(const ir::Loop &S) {
  if (Part.contains<ir::Send>(S.Body))
    awaitMBarriers();
  llvm::LLVMContext &Context = B.getContext();
  Value *First = Index.emit(S.Start), *Count = Index.emit(S.Count);
  BasicBlock *Before = B.GetInsertBlock(),
             *Body = BasicBlock::Create(Context, "loop", Before->getParent());
  B.CreateBr(Body);
  B.SetInsertPoint(Body);
  auto Carry = [&](Value *Start) {
    llvm::PHINode *Phi = B.CreatePHI(Start->getType(), 2);
    Phi->addIncoming(Start, Before);
    return Phi;
  };
  llvm::PHINode *Counter = Carry(First);
  SmallVector<std::pair<unsigned, llvm::PHINode *>> Carried;
  for (auto [Variable, Start] : variablesSetIn(S.Body))
    Variables[Variable] = Carried.emplace_back(Variable, Carry(Start)).second;
  auto Scope = Index.enterScope();
  Index.bind(S.Variable, Counter);
  emitBlock(S.Body);

  BasicBlock *Last = B.GetInsertBlock(),
             *After = BasicBlock::Create(Context, "done", Last->getParent());
  Value *Next = B.CreateAdd(Counter, Index.emit(Expr(1)));
  Counter->addIncoming(Next, Last);
  for (auto [Variable, Phi] : Carried)
    Phi->addIncoming(Variables[Variable], Last);
  // The schedule has said what to unroll, so ptxas must not.
  llvm::MDNode *Properties = llvm::MDNode::getDistinct(
      Context,
      {nullptr,
       llvm::MDNode::get(
           Context, llvm::MDString::get(Context, "llvm.loop.unroll.disable"))});
  Properties->replaceOperandWith(0, Properties);
  B.CreateCondBr(B.CreateICmpULT(Next, Count), Body, After)
      ->setMetadata(llvm::LLVMContext::MD_loop, Properties);
  B.SetInsertPoint(After);
}

void KernelEmitter::emit(const ir::If &S) {
  std::map<unsigned, Value *> Changed = variablesSetIn(S.Body);
  ValueList After = when(
      In[0],
      [&] {
        auto Scope = Index.enterScope();
        emitBlock(S.Body);
        RandomBlocks.clear();
        return llvm::map_to_vector<3>(
            Changed, [&](auto &Entry) { return Variables[Entry.first]; });
      },
      llvm::to_vector(llvm::make_second_range(Changed)));
  for (auto [Entry, V] : llvm::zip_equal(Changed, After))
    Variables[Entry.first] = V;
}

void KernelEmitter::emit(const ir::Send &S) {
  awaitMBarriers();
  Value *Data = B.CreateBitCast(In[0], B.getIntNTy(sizeOf(operandType(0)) * 8));
  Value *To = address(ir::SharedBuffer, S.To.Index, operandType(0)),
        *MBarrier = sharedByte(S.MBarrier);
  Value *Rank = narrowIndex(S.Rank);
  onlyIf(Index.emit(S.To.Lanes[0]),
         [&] { gpu::send(B, Data, To, MBarrier, Rank); });
}

static void awaitKernel(llvm::IRBuilder<> &B, const ir::Kernel &Code) {
  gpu::awaitPreviousKernel(B);
  if (Code.Next == ir::Handover::AfterWait)
    gpu::releaseNextKernel(B);
}

void KernelEmitter::emit(const ir::AwaitKernel &) { awaitKernel(B, Code); }

void KernelEmitter::emit(const ir::AwaitCopies &S) {
  gpu::commitCopies(B);
  gpu::awaitCopies(B, S.Pending);
}

void KernelEmitter::emit(const ir::Receive &S) {
  Value *MBarrier = sharedByte(S.MBarrier);
  onlyIf(B.CreateIsNull(gpu::threadId(B)),
         [&] { gpu::expectBytes(B, MBarrier, S.Bytes); });
  gpu::awaitMBarrier(B, MBarrier, narrowIndex(S.Parity));
}

void KernelEmitter::run() {
  if (Code.SharedBytes)
    Shared = gpu::sharedMemory(B);
  if (!Part.MBarriers.empty()) {
    onlyIf(B.CreateIsNull(gpu::threadId(B)), [&] {
      for (auto [Offset, Arrivals] : Part.MBarriers)
        gpu::initMBarrier(B, sharedByte(Offset), Arrivals);
    });
  }
  if (Part.contains<ir::Receive>(Part.Body)) {
    gpu::clusterArrive(B, /*Relaxed=*/true);
    MBarriersReady = false;
  }
  if (Part.contains<ir::Fetch>(Part.Body)) {
    gpu::barrier(B);
    // Boxes and descriptors take their operands from uniform registers.
    Warp = gpu::warpId(B);
    Expr Thread = Expr::variable(ir::ThreadId, Code.Threads);
    Index.bind(Thread / (4 * Target::WarpSize), B.CreateLShr(Warp, 2));
  }
  emitBlock(Part.Body);
  B.CreateRetVoid();
}

void weft::emitKernel(llvm::Module &M, const ir::Kernel &Code,
                      const KernelInfo &Info, ArrayRef<CustomOp> CustomOps,
                      const Target &T, bool Strict, bool FixedOrder) {
  llvm::IRBuilder<> B(M.getContext());
  SmallVector<llvm::Type *> Types(Code.Parameters.size(), B.getInt64Ty());
  for (auto [P, Type] : llvm::zip_equal(Code.Parameters, Types))
    if (P.Kind == LaunchArgument::Address ||
        P.Kind == LaunchArgument::ErrorFlag)
      Type = B.getPtrTy(gpu::GlobalSpace);
  llvm::Function *Kernel = gpu::createKernel(M, Info, Types, Code.MinBlocks);
  B.SetInsertPoint(BasicBlock::Create(M.getContext(), "entry", Kernel));
  auto WaitsItself = [](const ir::Part &P) {
    return P.contains<ir::AwaitKernel>(P.Body);
  };
  bool WaitsLater = llvm::any_of(Code.Parts, WaitsItself);
  if (Info.EarlyLaunch && Code.Next == ir::Handover::AtStart)
    gpu::releaseNextKernel(B);
  if (Info.EarlyLaunch && !WaitsLater)
    awaitKernel(B, Code);
  ElementwiseEmitter Math(B, T, Strict, FixedOrder);
  IndexEmitter Index(B, B.getIntNTy(Code.WideIndices ? 64 : 32));
  for (auto [P, Argument] : llvm::zip_first(Code.Parameters, Kernel->args()))
    if (P.Kind == LaunchArgument::Size)
      Index.bind(P.Size, &Argument);
  Index.bind(Expr::unknown(ir::ThreadId), gpu::threadId(B));
  Value *Cluster = gpu::blockId(B);
  if (Code.Cluster > 1) {
    Index.bind(Expr::unknown(ir::RankId),
               B.CreateURem(Cluster, B.getInt32(Code.Cluster)));
    Cluster = B.CreateUDiv(Cluster, B.getInt32(Code.Cluster));
  }
  for (const ir::Part &Part : Code.Parts) {
    Index.bind(Expr::unknown(ir::ClusterId), Cluster);
    BasicBlock *Others = nullptr;
    Value *Share = nullptr;
    if (&Part != &Code.Parts.back()) {
      BasicBlock *Own = BasicBlock::Create(M.getContext(), "part", Kernel);
      Others = BasicBlock::Create(M.getContext(), "others");
      Share = B.CreateTrunc(Index.emit(Part.Clusters), B.getInt32Ty());
      B.CreateCondBr(B.CreateICmpULT(Cluster, Share), Own, Others);
      B.SetInsertPoint(Own);
    }
    if (WaitsLater && !WaitsItself(Part))
      awaitKernel(B, Code);
    KernelEmitter{B, Index, Math, Code, Part, CustomOps}.run();
    if (Others) {
      Others->insertInto(Kernel);
      B.SetInsertPoint(Others);
      Cluster = B.CreateSub(Cluster, Share);
    }
  }
}
