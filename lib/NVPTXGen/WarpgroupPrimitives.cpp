//===- WarpgroupPrimitives.cpp - The instructions wgmma -------------------===//
#include "weft/NVPTXGen/Primitives.h"
#include "weft/Trace/MatrixInstructions.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace weft;
using gpu::Builder;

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
  Operands.append(Others.begin(), Others.end());
  auto *Signature = FunctionType::get(
      StructType::get(B.getContext(),
                      SmallVector<Type *>(Sums.size(), Sums[0]->getType())),
      map_to_vector(Operands, [](Value *V) { return V->getType(); }), false);
  CallInst *Call = B.CreateCall(
      InlineAsm::get(Signature, Text.str(),
                     join(Constraints, ",") + OtherConstraints.str(),
                     /*hasSideEffects=*/true),
      Operands);
  Call->setConvergent();
  return map_to_vector<3>(seq<unsigned>(Sums.size()), [&](unsigned I) {
    return B.CreateExtractValue(Call, I);
  });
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
