//===- Primitives.cpp - The GPU's own operations --------------------------===//
#include "weft/NVPTXGen/Primitives.h"
#include "weft/Trace/MatrixInstructions.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/Module.h"

using namespace llvm;
using weft::gpu::Builder;

Function *weft::gpu::createKernel(llvm::Module &M, const KernelInfo &Info,
                                  ArrayRef<Type *> Parameters,
                                  unsigned MinBlocks) {
  LLVMContext &Context = M.getContext();
  SmallVector<Type *> All(Parameters);
  if (Info.TensorMaps)
    All.push_back(PointerType::get(Context, 0));
  auto *Signature = FunctionType::get(Type::getVoidTy(Context), All, false);
  auto *F =
      Function::Create(Signature, Function::ExternalLinkage, Info.Name, M);
  F->setCallingConv(CallingConv::PTX_Kernel);
  F->setConvergent();
  F->setDoesNotThrow();
  F->addFnAttr("nvvm.reqntid", std::to_string(Info.Block));
  if (MinBlocks)
    F->addFnAttr("nvvm.minctasm", std::to_string(MinBlocks));
  if (Info.Cluster > 1)
    F->addFnAttr("nvvm.cluster_dim", std::to_string(Info.Cluster) + ",1,1");
  if (Info.TensorMaps) {
    // Unless it is constant, LLVM copies the parameter to local memory.
    AttrBuilder Maps(Context);
    Maps.addByValAttr(ArrayType::get(Type::getInt8Ty(Context),
                                     Info.TensorMaps * sizeof(TensorMap)));
    Maps.addAlignmentAttr(64).addAttribute("nvvm.grid_constant");
    F->addParamAttrs(Parameters.size(), Maps);
  }
  return F;
}

/// The current kernel's last parameter, if that holds tensor maps.
static Argument *tensorMaps(Builder &B) {
  Function *Kernel = B.GetInsertBlock()->getParent();
  return !Kernel->arg_empty() && Kernel->arg_end()[-1].hasByValAttr()
             ? Kernel->arg_end() - 1
             : nullptr;
}

Value *weft::gpu::threadId(Builder &B) {
  return B.CreateIntrinsic(Intrinsic::nvvm_read_ptx_sreg_tid_x, {});
}

Value *weft::gpu::blockId(Builder &B) {
  return B.CreateIntrinsic(Intrinsic::nvvm_read_ptx_sreg_ctaid_x, {});
}

Value *weft::gpu::sharedMemory(Builder &B) {
  // The name has a character that no kernel's name has.
  StringRef Name = tensorMaps(B) ? "weft$tiles" : "weft$shared";
  llvm::Module &M = *B.GetInsertBlock()->getModule();
  if (GlobalVariable *Known = M.getNamedGlobal(Name))
    return Known;
  auto *Memory = new GlobalVariable(
      M, ArrayType::get(B.getInt8Ty(), 0), /*isConstant=*/false,
      GlobalValue::ExternalLinkage, /*Initializer=*/nullptr, Name,
      /*InsertBefore=*/nullptr, GlobalValue::NotThreadLocal, SharedSpace);
  Memory->setAlignment(
      Align(tensorMaps(B) ? MatrixInstruction::BlockBytes : 128));
  return Memory;
}

void weft::gpu::syncWarp(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_bar_warp_sync, {B.getInt32(~0U)});
}

void weft::gpu::barrier(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_barrier_cta_sync_aligned_all,
                    {B.getInt32(0)});
}

/// The instruction moves 32 bits, so others are widened or go in halves.
static Value *shuffle(Builder &B, Intrinsic::ID Mode, Value *V, unsigned Lane,
                      unsigned Clamp) {
  auto Word = [&](Value *Bits) {
    return B.CreateIntrinsic(Mode, {B.getInt32(~0U),
                                    B.CreateZExtOrTrunc(Bits, B.getInt32Ty()),
                                    B.getInt32(Lane), B.getInt32(Clamp)});
  };
  IntegerType *Integer = B.getIntNTy(V->getType()->getPrimitiveSizeInBits());
  Value *Bits = B.CreateBitCast(V, Integer);
  Value *Result = B.CreateZExtOrTrunc(Word(Bits), Integer);
  if (Integer->getBitWidth() > 32) {
    Value *High = B.CreateZExt(Word(B.CreateLShr(Bits, 32)), Integer);
    Result = B.CreateOr(Result, B.CreateShl(High, 32));
  }
  return B.CreateBitCast(Result, V->getType());
}

Value *weft::gpu::shuffleXor(Builder &B, Value *V, unsigned Mask) {
  return shuffle(B, Intrinsic::nvvm_shfl_sync_bfly_i32, V, Mask, /*Clamp=*/31);
}

Value *weft::gpu::shuffleUp(Builder &B, Value *V, unsigned Distance) {
  return shuffle(B, Intrinsic::nvvm_shfl_sync_up_i32, V, Distance, /*Clamp=*/0);
}

Value *weft::gpu::anyLane(Builder &B, Value *Holds) {
  return B.CreateIntrinsic(Intrinsic::nvvm_vote_any_sync,
                           {B.getInt32(~0U), Holds});
}

Value *weft::gpu::computeInAssembly(Builder &B, Type *Result, StringRef Text,
                                    StringRef Constraints,
                                    ArrayRef<Value *> Operands) {
  auto Types = map_to_vector(Operands, [](Value *V) { return V->getType(); });
  CallInst *Call = B.CreateCall(
      InlineAsm::get(FunctionType::get(Result, Types, false), Text, Constraints,
                     /*hasSideEffects=*/false),
      Operands);
  Call->setDoesNotAccessMemory();
  Call->setDoesNotThrow();
  Call->addFnAttr(Attribute::WillReturn);
  return Call;
}

SmallVector<Value *, 3> weft::gpu::multiplyTiles(Builder &B, DType Element,
                                                 ArrayRef<Value *> Words,
                                                 ArrayRef<Value *> Sums) {
  bool Short = Words.size() == 3;
  Intrinsic::ID Which =
      Element == DType::F16    ? Intrinsic::nvvm_mma_m16n8k16_row_col_f32_f32
      : Element == DType::BF16 ? Intrinsic::nvvm_mma_m16n8k16_row_col_bf16
      : Short                  ? Intrinsic::nvvm_mma_m16n8k16_row_col_s8
                               : Intrinsic::nvvm_mma_m16n8k32_row_col_s8;
  SmallVector<Value *, 10> Operands(Words);
  // The registers go down the rows first, and then along the depth.
  if (!Short)
    std::swap(Operands[1], Operands[2]);
  for (Value *&Word : Operands)
    Word = Element == DType::F16 ? Word : B.CreateBitCast(Word, B.getInt32Ty());
  append_range(Operands, Sums);
  Value *All = B.CreateIntrinsic(Which, Operands);
  return map_to_vector<3>(seq<unsigned>(Sums.size()), [&](unsigned I) {
    return B.CreateExtractValue(All, I);
  });
}

static Value *vectorOfWords(Builder &B, Value *Words) {
  Value *Vector = PoisonValue::get(FixedVectorType::get(B.getInt32Ty(), 4));
  for (unsigned I = 0; I < 4; ++I)
    Vector = B.CreateInsertElement(Vector, B.CreateExtractValue(Words, I), I);
  return Vector;
}

Value *weft::gpu::loadTiles(Builder &B, Value *Shared, bool Transposed) {
  return vectorOfWords(
      B,
      B.CreateIntrinsic(
          Transposed ? Intrinsic::nvvm_ldmatrix_sync_aligned_m8n8_x4_trans_b16
                     : Intrinsic::nvvm_ldmatrix_sync_aligned_m8n8_x4_b16,
          Shared->getType(), Shared));
}

void weft::gpu::addVector(Builder &B, Value *Global, ArrayRef<Value *> Terms) {
  Type *F32 = B.getFloatTy();
  auto *Signature = FunctionType::get(
      B.getVoidTy(), {Global->getType(), F32, F32, F32, F32}, false);
  B.CreateCall(InlineAsm::get(
                   Signature,
                   "red.relaxed.gpu.global.add.v4.f32 [$0], {$1, $2, $3, $4};",
                   "l,f,f,f,f,~{memory}", /*hasSideEffects=*/true),
               {Global, Terms[0], Terms[1], Terms[2], Terms[3]});
}

Value *weft::gpu::loadOnce(Builder &B, Value *Global, bool FetchesAround) {
  Value *Policy = computeInAssembly(
      B, B.getInt64Ty(), "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;",
      "=l");
  Type *I32 = B.getInt32Ty();
  auto *Signature =
      FunctionType::get(StructType::get(I32, I32, I32, I32),
                        {Global->getType(), B.getInt64Ty()}, false);
  Value *Words = B.CreateCall(
      InlineAsm::get(Signature,
                     std::string("ld.global.L1::no_allocate.L2::cache_hint") +
                         (FetchesAround ? ".L2::256B" : "") +
                         ".v4.b32 "
                         "{$0, $1, $2, $3}, [$4], $5;",
                     "=r,=r,=r,=r,l,l", /*hasSideEffects=*/true),
      {Global, Policy});
  return vectorOfWords(B, Words);
}

void weft::gpu::copyAsync(Builder &B, Value *Shared, Value *Global,
                          unsigned Bytes, Value *Reads) {
  assert((Bytes == 4 || Bytes == 8 || Bytes == 16) && "no such copy");
  // Only the widest form can bypass L1.
  B.CreateIntrinsic(Bytes == 16 ? Intrinsic::nvvm_cp_async_cg_shared_global_16_s
                    : Bytes == 8
                        ? Intrinsic::nvvm_cp_async_ca_shared_global_8_s
                        : Intrinsic::nvvm_cp_async_ca_shared_global_4_s,
                    {Shared, Global,
                     B.CreateSelect(Reads, B.getInt32(Bytes), B.getInt32(0))});
}

void weft::gpu::commitCopies(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_cp_async_commit_group, {});
}

void weft::gpu::awaitCopies(Builder &B, unsigned Pending) {
  B.CreateIntrinsic(Intrinsic::nvvm_cp_async_wait_group, {B.getInt32(Pending)});
}

void weft::gpu::clusterArrive(Builder &B, bool Relaxed) {
  B.CreateIntrinsic(Relaxed ? Intrinsic::nvvm_barrier_cluster_arrive_relaxed
                            : Intrinsic::nvvm_barrier_cluster_arrive,
                    {});
}

void weft::gpu::clusterWait(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_barrier_cluster_wait, {});
}

/// Emits PTX that touches memory. A pointer operand, which must point to shared
/// memory, becomes its 32-bit address. The simulator knows the text by the name
/// of its main instruction.
static void assemble(Builder &B, const Twine &Text, ArrayRef<Value *> Given) {
  SmallVector<Value *, 4> Operands;
  SmallVector<Type *, 4> Types;
  std::string Constraints;
  for (Value *V : Given) {
    if (V->getType()->isPointerTy())
      V = B.CreatePtrToInt(V, B.getInt32Ty());
    Operands.push_back(V);
    Types.push_back(V->getType());
    Constraints += V->getType()->isIntegerTy(64) ? "l," : "r,";
  }
  B.CreateCall(InlineAsm::get(FunctionType::get(B.getVoidTy(), Types, false),
                              Text.str(), Constraints + "~{memory}",
                              /*hasSideEffects=*/true),
               Operands)
      ->setConvergent();
}

void weft::gpu::initMBarrier(Builder &B, Value *MBarrier, unsigned Arrivals) {
  assemble(B,
           "mbarrier.init.shared::cta.b64 [$0], $1;\n\t"
           "fence.mbarrier_init.release.cluster;",
           {MBarrier, B.getInt32(Arrivals)});
}

void weft::gpu::arrive(Builder &B, Value *MBarrier) {
  assemble(B, "mbarrier.arrive.shared::cta.b64 _, [$0];", {MBarrier});
}

void weft::gpu::expectBytes(Builder &B, Value *MBarrier, unsigned Bytes) {
  assemble(B, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
           {MBarrier, B.getInt32(Bytes)});
}

void weft::gpu::send(Builder &B, Value *V, Value *Shared, Value *MBarrier,
                     Value *Rank) {
  assemble(B,
           "{\n\t.reg .b32 slot, mailbox;\n\t"
           "mapa.shared::cluster.u32 slot, $1, $3;\n\t"
           "mapa.shared::cluster.u32 mailbox, $2, $3;\n\t"
           "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b" +
               Twine(V->getType()->getIntegerBitWidth()) +
               " [slot], $0, [mailbox];\n\t}",
           {V, Shared, MBarrier, B.CreateZExtOrTrunc(Rank, B.getInt32Ty())});
}

void weft::gpu::awaitMBarrier(Builder &B, Value *MBarrier, Value *Parity,
                              bool FromOtherBlocks) {
  // st.async releases at cluster scope, and a wait acquires only at block scope
  // by default. The braces make the label local.
  assemble(B,
           "{\n\t.reg .pred done;\nretry:\n\t"
           "mbarrier.try_wait.parity" +
               Twine(FromOtherBlocks ? ".acquire.cluster" : "") +
               ".shared::cta.b64 done, [$0], $1;\n\t"
               "@!done bra retry;\n\t}",
           {MBarrier, Parity});
}

Value *weft::gpu::electLane(Builder &B) {
  return B.CreateExtractValue(
      B.CreateIntrinsic(Intrinsic::nvvm_elect_sync, {B.getInt32(~0U)}), 1);
}

void weft::gpu::fenceBoxes(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_fence_proxy_async_shared_cta, {});
}

void weft::gpu::copyBox(Builder &B, Value *Shared, unsigned Map,
                        ArrayRef<Value *> Corner, Value *MBarrier) {
  Value *Own =
      B.CreatePtrToInt(B.CreateConstGEP1_32(B.getInt8Ty(), tensorMaps(B),
                                            Map * sizeof(TensorMap)),
                       B.getInt64Ty());
  assemble(B,
           "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::"
           "complete_tx::bytes [$0], [$1, {$2, $3, $4}], [$5];",
           {Shared, Own, Corner[0], Corner[1], Corner[2], MBarrier});
}

void weft::gpu::releaseNextKernel(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_griddepcontrol_launch_dependents, {});
}

void weft::gpu::awaitPreviousKernel(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_griddepcontrol_wait, {});
}

void weft::gpu::trap(Builder &B) {
  B.CreateFence(AtomicOrdering::SequentiallyConsistent);
  B.CreateIntrinsic(Intrinsic::trap, {});
}
