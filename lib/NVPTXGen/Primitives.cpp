//===- Primitives.cpp - The GPU's own operations --------------------------===//
#include "weft/NVPTXGen/Primitives.h"
#include "weft/Trace/MatrixInstructions.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace weft;
using gpu::Builder;

Function *gpu::createKernel(llvm::Module &M, const KernelInfo &Info,
                            ArrayRef<Type *> Parameters, unsigned MinBlocks) {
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

Value *gpu::threadId(Builder &B) {
  return B.CreateIntrinsic(Intrinsic::nvvm_read_ptx_sreg_tid_x, {});
}

Value *gpu::blockId(Builder &B) {
  return B.CreateIntrinsic(Intrinsic::nvvm_read_ptx_sreg_ctaid_x, {});
}

Value *gpu::sharedMemory(Builder &B) {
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

void gpu::syncWarp(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_bar_warp_sync, {B.getInt32(~0U)});
}

void gpu::barrier(Builder &B) {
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

Value *gpu::shuffleXor(Builder &B, Value *V, unsigned Mask) {
  return shuffle(B, Intrinsic::nvvm_shfl_sync_bfly_i32, V, Mask, /*Clamp=*/31);
}

Value *gpu::shuffleUp(Builder &B, Value *V, unsigned Distance) {
  return shuffle(B, Intrinsic::nvvm_shfl_sync_up_i32, V, Distance, /*Clamp=*/0);
}

Value *gpu::warpId(Builder &B) {
  return shuffle(B, Intrinsic::nvvm_shfl_sync_idx_i32,
                 B.CreateLShr(threadId(B), 5), /*Lane=*/0, /*Clamp=*/31);
}

Value *gpu::anyLane(Builder &B, Value *Holds) {
  return B.CreateIntrinsic(Intrinsic::nvvm_vote_any_sync,
                           {B.getInt32(~0U), Holds});
}

Value *gpu::anyActiveLane(Builder &B, Value *Holds) {
  return B.CreateIntrinsic(
      Intrinsic::nvvm_vote_any_sync,
      {B.CreateIntrinsic(Intrinsic::nvvm_activemask, {}), Holds});
}

Value *gpu::permute(Builder &B, Value *Low, Value *High, unsigned Selector) {
  return B.CreateIntrinsic(Intrinsic::nvvm_prmt,
                           {Low, High, B.getInt32(Selector)});
}

static CallInst *callAssembly(Builder &B, Type *Result, const Twine &Text,
                              const Twine &Constraints,
                              ArrayRef<Value *> Operands,
                              bool HasEffects = true) {
  auto Types = map_to_vector(Operands, [](Value *V) { return V->getType(); });
  return B.CreateCall(InlineAsm::get(FunctionType::get(Result, Types, false),
                                     Text.str(), Constraints.str(), HasEffects),
                      Operands);
}

static SmallVector<Value *, 3> membersOf(Builder &B, Value *Struct) {
  return map_to_vector<3>(
      seq(Struct->getType()->getStructNumElements()),
      [&](unsigned I) { return B.CreateExtractValue(Struct, I); });
}

Value *gpu::vectorOf(Builder &B, ArrayRef<Value *> Lanes) {
  if (Lanes.size() == 1)
    return Lanes[0];
  Value *Vector =
      PoisonValue::get(FixedVectorType::get(Lanes[0]->getType(), Lanes.size()));
  for (auto [Lane, V] : enumerate(Lanes))
    Vector = B.CreateInsertElement(Vector, V, Lane);
  return Vector;
}

Value *gpu::wordOf(Builder &B, Value *Vector, unsigned Index) {
  unsigned Bits = Vector->getType()->getPrimitiveSizeInBits();
  Type *Words = FixedVectorType::get(B.getInt32Ty(), Bits / 32);
  return B.CreateExtractElement(B.CreateBitCast(Vector, Words), Index);
}

Value *gpu::computeInAssembly(Builder &B, Type *Result, StringRef Text,
                              StringRef Constraints,
                              ArrayRef<Value *> Operands) {
  CallInst *Call = callAssembly(B, Result, Text, Constraints, Operands,
                                /*HasEffects=*/false);
  Call->setDoesNotAccessMemory();
  Call->setDoesNotThrow();
  Call->addFnAttr(Attribute::WillReturn);
  return Call;
}

SmallVector<Value *, 3> gpu::multiplyTiles(Builder &B, DType Element,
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
  return membersOf(B, B.CreateIntrinsic(Which, Operands));
}

Value *gpu::loadTiles(Builder &B, Value *Shared, bool Transposed) {
  Value *Words = B.CreateIntrinsic(
      Transposed ? Intrinsic::nvvm_ldmatrix_sync_aligned_m8n8_x4_trans_b16
                 : Intrinsic::nvvm_ldmatrix_sync_aligned_m8n8_x4_b16,
      Shared->getType(), Shared);
  return vectorOf(B, membersOf(B, Words));
}

void gpu::add(Builder &B, Value *Global, ArrayRef<Value *> Terms) {
  if (Terms.size() == 1)
    callAssembly(B, B.getVoidTy(), "red.relaxed.gpu.global.add.f32 [$0], $1;",
                 "l,f,~{memory}", {Global, Terms[0]});
  else
    callAssembly(B, B.getVoidTy(),
                 "red.relaxed.gpu.global.add.v4.f32 [$0], {$1, $2, $3, $4};",
                 "l,f,f,f,f,~{memory}",
                 {Global, Terms[0], Terms[1], Terms[2], Terms[3]});
}

SmallVector<Value *, 3> gpu::fetchAndAdd(Builder &B, Value *Global,
                                         ArrayRef<Value *> Terms) {
  Type *F32 = B.getFloatTy();
  if (Terms.size() == 1)
    return {callAssembly(B, F32,
                         "atom.relaxed.gpu.global.add.f32 $0, [$1], $2;",
                         "=f,l,f,~{memory}", {Global, Terms[0]})};
  return membersOf(
      B, callAssembly(B, StructType::get(F32, F32, F32, F32),
                      "atom.relaxed.gpu.global.add.v4.f32 {$0, $1, $2, $3}, "
                      "[$4], {$5, $6, $7, $8};",
                      "=f,=f,=f,=f,l,f,f,f,f,~{memory}",
                      {Global, Terms[0], Terms[1], Terms[2], Terms[3]}));
}

Value *gpu::loadOnce(Builder &B, Value *Global, bool FetchesAround) {
  Value *Policy = computeInAssembly(
      B, B.getInt64Ty(), "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;",
      "=l");
  Type *I32 = B.getInt32Ty();
  Value *Words = callAssembly(B, StructType::get(I32, I32, I32, I32),
                              "ld.global.L1::no_allocate.L2::cache_hint" +
                                  Twine(FetchesAround ? ".L2::256B" : "") +
                                  ".v4.b32 {$0, $1, $2, $3}, [$4], $5;",
                              "=r,=r,=r,=r,l,l", {Global, Policy});
  return vectorOf(B, membersOf(B, Words));
}

void gpu::prefetch(Builder &B, Value *Global) {
  B.CreateIntrinsic(Intrinsic::nvvm_prefetch_global_L2, {Global});
}

void gpu::copyAsync(Builder &B, Value *Shared, Value *Global, unsigned Bytes,
                    Value *Reads) {
  assert((Bytes == 4 || Bytes == 8 || Bytes == 16) && "no such copy");
  // Only the widest form can bypass L1.
  B.CreateIntrinsic(Bytes == 16 ? Intrinsic::nvvm_cp_async_cg_shared_global_16_s
                    : Bytes == 8
                        ? Intrinsic::nvvm_cp_async_ca_shared_global_8_s
                        : Intrinsic::nvvm_cp_async_ca_shared_global_4_s,
                    {Shared, Global,
                     B.CreateSelect(Reads, B.getInt32(Bytes), B.getInt32(0))});
}

void gpu::commitCopies(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_cp_async_commit_group, {});
}

void gpu::awaitCopies(Builder &B, unsigned Pending) {
  B.CreateIntrinsic(Intrinsic::nvvm_cp_async_wait_group, {B.getInt32(Pending)});
}

void gpu::clusterArrive(Builder &B, bool Relaxed) {
  B.CreateIntrinsic(Relaxed ? Intrinsic::nvvm_barrier_cluster_arrive_relaxed
                            : Intrinsic::nvvm_barrier_cluster_arrive,
                    {});
}

void gpu::clusterWait(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_barrier_cluster_wait, {});
}

/// Emits PTX that touches memory. A pointer operand, which must point to shared
/// memory, becomes its 32-bit address. The simulator knows the text by the name
/// of its main instruction.
static void assemble(Builder &B, const Twine &Text,
                     SmallVector<Value *> Operands) {
  std::string Constraints;
  for (Value *&V : Operands) {
    if (V->getType()->isPointerTy())
      V = B.CreatePtrToInt(V, B.getInt32Ty());
    Constraints += V->getType()->isIntegerTy(64) ? "l," : "r,";
  }
  callAssembly(B, B.getVoidTy(), Text, Constraints + "~{memory}", Operands)
      ->setConvergent();
}

void gpu::initMBarrier(Builder &B, Value *MBarrier, unsigned Arrivals) {
  assemble(B,
           "mbarrier.init.shared::cta.b64 [$0], $1;\n\t"
           "fence.mbarrier_init.release.cluster;",
           {MBarrier, B.getInt32(Arrivals)});
}

void gpu::arrive(Builder &B, Value *MBarrier) {
  assemble(B, "mbarrier.arrive.shared::cta.b64 _, [$0];", {MBarrier});
}

void gpu::expectBytes(Builder &B, Value *MBarrier, unsigned Bytes) {
  assemble(B, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
           {MBarrier, B.getInt32(Bytes)});
}

void gpu::send(Builder &B, Value *V, Value *Shared, Value *MBarrier,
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

void gpu::awaitMBarrier(Builder &B, Value *MBarrier, Value *Parity,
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

Value *gpu::electLane(Builder &B) {
  return B.CreateExtractValue(
      B.CreateIntrinsic(Intrinsic::nvvm_elect_sync, {B.getInt32(~0U)}), 1);
}

void gpu::fenceBoxes(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_fence_proxy_async_shared_cta, {});
}

void gpu::copyBox(Builder &B, Value *Shared, unsigned Map,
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

void gpu::releaseNextKernel(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_griddepcontrol_launch_dependents, {});
}

void gpu::awaitPreviousKernel(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_griddepcontrol_wait, {});
}

void gpu::trap(Builder &B) {
  B.CreateFence(AtomicOrdering::SequentiallyConsistent);
  B.CreateIntrinsic(Intrinsic::trap, {});
}

//===----------------------------------------------------------------------===//
// The instructions wgmma
//===----------------------------------------------------------------------===//

/// Runs assembly in which each of the \p Sums keeps its register. They take the
/// first numbers twice, as results and as operands.
static SmallVector<Value *, 3> updateInPlace(Builder &B, const Twine &Text,
                                             ArrayRef<Value *> Sums,
                                             ArrayRef<Value *> Others = {},
                                             StringRef OtherConstraints = "") {
  SmallVector<std::string> Constraints(
      Sums.size(), Sums[0]->getType()->isFloatTy() ? "=f" : "=r");
  for (size_t I = 0; I < Sums.size(); ++I)
    Constraints.push_back(utostr(I));
  SmallVector<Value *> Operands(Sums);
  append_range(Operands, Others);
  SmallVector<Type *> Results(Sums.size(), Sums[0]->getType());
  CallInst *Call =
      callAssembly(B, StructType::get(B.getContext(), Results), Text,
                   join(Constraints, ",") + OtherConstraints, Operands);
  Call->setConvergent();
  return membersOf(B, Call);
}

/// The PTX manual's matrix descriptor, with the swizzle of 128 bytes. Its
/// fields count 16 bytes.
static Value *describe(Builder &B, const gpu::TileSlice &Slice) {
  constexpr uint64_t Swizzle = uint64_t(1) << 62,
                     BlockStride = MatrixInstruction::BlockBytes >> 4 << 32;
  // In a cluster, the upper bits of an address hold the block's rank.
  Value *Start = B.CreateAnd(
      B.CreateLShr(B.CreatePtrToInt(Slice.Start, B.getInt32Ty()), 4), 0x3fff);
  Value *Low = B.CreateAdd(
      Start, B.getInt32((Slice.Offset >> 4) + (Slice.SlabBytes >> 4 << 16)));
  return B.CreateOr(B.CreateZExt(Low, B.getInt64Ty()), Swizzle | BlockStride);
}

void gpu::openProducts(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_wgmma_fence_sync_aligned, {});
}

SmallVector<Value *, 3>
gpu::startProduct(Builder &B, DType Element,
                  const std::variant<TileSlice, ArrayRef<Value *>> &Left,
                  const TileSlice &Right, ArrayRef<Value *> Sums, bool Adds) {
  size_t Next = 0;
  auto Take = [&](size_t Count) {
    Next += Count;
    return join(map_range(seq(Next - Count, Next),
                          [](size_t I) { return "$" + utostr(I); }),
                ", ");
  };
  std::string Text =
      formatv("wgmma.mma_async.sync.aligned.m64n{0}{1}.{2}.{2} {{{3}}, ",
              2 * Sums.size(), isFloat(Element) ? "k16.f32" : "k32.s32",
              isFloat(Element) ? nameOf(Element) : "s8", Take(Sums.size()));
  Next *= 2;
  const auto *Shared = std::get_if<TileSlice>(&Left);
  SmallVector<Value *> Others;
  if (Shared)
    Others.push_back(describe(B, *Shared));
  else
    for (Value *Word : std::get<1>(Left))
      Others.push_back(B.CreateBitCast(Word, B.getInt32Ty()));
  Text += Shared ? Take(1) : "{" + Take(Others.size()) + "}";
  Others.append({describe(B, Right), B.getInt1(Adds)});
  if (Shared)
    Others.push_back(B.getInt32(Shared->Transposed));
  Others.push_back(B.getInt32(Right.Transposed));
  Text += ", " + Take(2);
  // The form for integers neither negates nor transposes.
  if (isFloat(Element))
    Text += ", 1, 1, " + Take(Shared ? 2 : 1);
  return updateInPlace(B, Text + ";", Sums, Others,
                       Shared ? ",l,l,b,n,n" : ",r,r,r,r,l,b,n");
}

void gpu::commitProducts(Builder &B) {
  B.CreateIntrinsic(Intrinsic::nvvm_wgmma_commit_group_sync_aligned, {});
}

SmallVector<Value *, 3> gpu::awaitProducts(Builder &B, unsigned Pending,
                                           ArrayRef<Value *> Sums) {
  B.CreateIntrinsic(Intrinsic::nvvm_wgmma_wait_group_sync_aligned,
                    {B.getInt64(Pending)});
  // The wait does not mention the sums, so this keeps their readers behind it.
  return Sums.empty() ? SmallVector<Value *, 3>()
                      : updateInPlace(B, "// The sums have arrived.", Sums);
}
