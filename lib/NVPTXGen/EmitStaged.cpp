//===- EmitStaged.cpp - Boxes and staged instructions ---------------------===//
#include "KernelEmitter.h"
#include "weft/Trace/MatrixInstructions.h"

using namespace weft;
using llvm::Value;
using Tile = MatrixInstruction;

Value *KernelEmitter::emit(const ir::LoadTiles &S) {
  return B.CreateBitCast(
      gpu::loadTiles(B, sharedByte(S.From), S.Transposed),
      memoryType(resultType(), Part[Current].Results[0].Lanes));
}

void KernelEmitter::emit(const ir::Fetch &S) {
  Value *First = B.CreateIsNull(Warp);
  onlyIf(B.CreateAnd(First, Index.emit(S.When)), [&] {
    auto Scope = Index.enterScope();
    // The addresses are ready by the time that the stage is.
    Value *Full = sharedByte(S.Full);
    SmallVector<ValueList> Boxes;
    for (const ir::Fetch::Box &One : S.Boxes) {
      ValueList &Own = Boxes.emplace_back();
      for (const Expr &Coordinate : One.Corner)
        Own.push_back(narrowIndex(Coordinate));
      Own[2] = B.CreateSelect(Index.emit(One.Inside), Own[2], B.getInt32(-1));
      Own.push_back(sharedByte(One.To));
    }
    emit(ir::AwaitRound{S.Empty, S.Parity});
    onlyIf(gpu::electLane(B), [&] {
      gpu::expectBytes(B, Full, S.Bytes);
      for (auto [One, Own] : llvm::zip_equal(S.Boxes, Boxes))
        gpu::copyBox(B, Own.back(), One.Map, Own, Full);
    });
  });
}

void KernelEmitter::emit(const ir::AwaitRound &S) {
  Value *MBarrier = sharedByte(S.MBarrier);
  gpu::awaitMBarrier(B, MBarrier, narrowIndex(S.Parity),
                     /*FromOtherBlocks=*/false);
}

void KernelEmitter::emit(const ir::Release &S) {
  Value *MBarrier = sharedByte(S.MBarrier),
        *Lane = B.CreateAnd(gpu::threadId(B), Target::WarpSize - 1);
  Value *First = B.CreateIsNull(Lane);
  onlyIf(B.CreateAnd(First, Index.emit(S.When)),
         [&] { gpu::arrive(B, MBarrier); });
}

ValueList KernelEmitter::emit(const ir::Wgmma &S) {
  const ir::Step &Own = Part[Current];
  size_t Count = Own.Results.size(), Elements = S.Left ? 0 : S.Depth / 2;
  bool Adds = In.size() > Elements;
  ValueList Sums(Count, llvm::UndefValue::get(memoryType(resultType(), 1))),
      Words = wordsOf(ArrayRef(Own.Operands).take_back(Elements), S.Element);
  if (Adds)
    Sums.assign(In.begin(), In.begin() + Count);

  auto Slice = [&](const ir::SharedTile &Of, unsigned Width, unsigned Depth) {
    unsigned Bytes = Depth * sizeOf(S.Element),
             Slab = (Of.Transposed ? S.Depth : Width) * Tile::LineBytes;
    unsigned Offset = Of.Transposed ? Depth * Tile::LineBytes
                                    : Bytes / Tile::LineBytes * Slab +
                                          Bytes % Tile::LineBytes;
    return gpu::TileSlice{sharedByte(Of.Start), Offset, Slab, Of.Transposed};
  };
  gpu::openProducts(B);
  unsigned Each = Tile::SliceBytes / sizeOf(S.Element);
  for (unsigned Depth = 0; Depth < S.Depth; Depth += Each) {
    std::variant<gpu::TileSlice, ArrayRef<Value *>> Left;
    if (S.Left)
      Left = Slice(*S.Left, 4 * Tile::Rows, Depth);
    else
      Left = ArrayRef(Words).slice(Depth / Each * 4, 4);
    Sums =
        gpu::startProduct(B, S.Element, Left, Slice(S.Right, 2 * Count, Depth),
                          Sums, Adds || Depth);
  }
  gpu::commitProducts(B);
  return Sums;
}

/// In each of two rounds, lanes that differ in one bit swap the words whose
/// number has the other lane's value of that bit.
ValueList KernelEmitter::emit(const ir::TransposePairs &) {
  ArrayRef<ir::Value> Operands = Part[Current].Operands;
  DType Type = resultType();
  ValueList Words;
  for (size_t I = 0; sizeOf(Type) == 2 && I < In.size(); I += 2)
    Words.push_back(B.CreateBitCast(pairOf(Operands[I], Operands[I + 1], Type),
                                    B.getInt32Ty()));
  if (Words.empty())
    Words = In;
  size_t Each = Words.size() / Tile::ColumnLanes;
  for (unsigned Bit : {1, 2}) {
    Value *Upper = B.CreateIsNotNull(B.CreateAnd(gpu::threadId(B), Bit));
    for (size_t I = 0; I < Words.size(); ++I) {
      if (I / Each & Bit)
        continue;
      Value *&Low = Words[I], *&High = Words[I + Bit * Each];
      Value *Other = gpu::shuffleXor(B, B.CreateSelect(Upper, Low, High), Bit);
      Low = B.CreateSelect(Upper, Other, Low);
      High = B.CreateSelect(Upper, High, Other);
    }
  }
  if (Each > 1)
    return Words;
  ValueList Results;
  for (Value *Word : Words)
    for (Value *Pair = B.CreateBitCast(Word, memoryType(Type, 2));
         unsigned Lane : {0, 1})
      Results.push_back(B.CreateExtractElement(Pair, Lane));
  return Results;
}
