//===- EmitCombine.cpp - IR that combines the states of a reduction -------===//
// Every combiner is expressed as sums and extremes over a batch of states. So
// all lanes of a warp get the same bits, and expensive steps run once a batch.
#include "KernelEmitter.h"
#include "Math.h"
#include "llvm/IR/PatternMatch.h"
#include <cmath>

using namespace llvm::PatternMatch;
using namespace weft;
using llvm::Value;
using State = ValueList;

static bool isNumber(Value *V, double Number) {
  auto *Known = llvm::dyn_cast<llvm::ConstantFP>(V);
  return Known && Known->isExactlyValue(Number);
}

namespace {
/// Combines a thread's batch of states with those of the lanes in LaneMask.
/// Each list has one component of the batch.
struct BatchCombiner {
  llvm::IRBuilder<> &B;
  ElementwiseEmitter &Math;
  DType Type; ///< Of the first component.
  uint64_t LaneMask;

  Value *number(double V) { return Math.constant(Type, encodeFloat(V, Type)); }
  Value *apply(Op Opcode, ArrayRef<Value *> Of) {
    return Math.emit(Opcode, Type, Type, Of);
  }
  Value *times(Value *Weight, Value *V) {
    return isNumber(Weight, 1) ? V : B.CreateFMul(Weight, V);
  }
  Value *total(ArrayRef<Value *> Batch, Op Opcode, DType As);
  Value *sum(ArrayRef<Value *> Batch) { return total(Batch, Op::Add, Type); }
  Value *addProducts(Value *Sum, ArrayRef<Value *> Terms);
  ValueList chainProducts(ArrayRef<Value *> Terms,
                          llvm::function_ref<bool(size_t)> IsShared);
  ValueList chainMasked(ArrayRef<Value *> Terms);
  State extremeAndIndex(Combiner Combine, ArrayRef<Value *> Values,
                        ArrayRef<Value *> Indices, DType IndexType);
  State maxAndSumExp(ArrayRef<Value *> Maxima, ArrayRef<Value *> Sums);
  Value *pivot(ArrayRef<Value *> Counts, ArrayRef<Value *> Means);
  State moments(ArrayRef<Value *> Counts, ArrayRef<Value *> Means,
                ArrayRef<Value *> Squares, bool Running);
};
} // namespace

/// Applies \p Opcode in a tree over the batch, and then across the lanes.
Value *BatchCombiner::total(ArrayRef<Value *> Batch, Op Opcode, DType As) {
  ValueList Of(Batch);
  for (size_t I = 0; I + 1 < Of.size(); I += 2)
    Of.push_back(Math.emit(Opcode, As, As, {Of[I], Of[I + 1]}));
  Value *V = Of.back();
  if (As == DType::Bool && LaneMask == Target::WarpSize - 1 &&
      (Opcode == Op::Or || Opcode == Op::Maximum))
    return gpu::anyLane(B, V);
  for (unsigned Mask = Target::WarpSize / 2; Mask; Mask /= 2) {
    if (!(LaneMask & Mask))
      continue;
    Value *Other =
        llvm::isa<llvm::Constant>(V) ? V : gpu::shuffleXor(B, V, Mask);
    V = Math.emit(Opcode, As, As, {V, Other});
  }
  return V;
}

/// Adds the \p Terms to \p Sum with one fma each, even where they are masked.
/// Returns null unless all are products that may be contracted.
Value *BatchCombiner::addProducts(Value *Sum, ArrayRef<Value *> Terms) {
  for (Value *Term : Terms) {
    Value *Real = B.getTrue(), *X, *Y;
    auto Product = m_FMul(m_Value(X), m_Value(Y));
    if (!Math.contracts() ||
        !match(Term, m_CombineOr(Product, m_Select(m_Value(Real), Product,
                                                   m_AnyZeroFP()))))
      return nullptr;
    Sum = apply(Op::Select, {Real, apply(Op::Fma, {X, Y, Sum}), Sum});
  }
  return Sum;
}

/// Adds up each run of products among \p Terms in a chain of fmas. That saves
/// nothing on a product that has other uses.
ValueList
BatchCombiner::chainProducts(ArrayRef<Value *> Terms,
                             llvm::function_ref<bool(size_t)> IsShared) {
  constexpr size_t Longest = 8;
  ValueList Result;
  size_t Length = 0;
  for (auto [I, Term] : llvm::enumerate(Terms)) {
    if (!Math.contracts() || !match(Term, m_FMul(m_Value(), m_Value())) ||
        IsShared(I))
      Length = 0;
    else if (Length++ % Longest) {
      Result.back() = addProducts(Result.back(), Term);
      continue;
    }
    Result.push_back(Term);
  }
  return Result;
}

/// Adds up each run of masked \p Terms in a chain, where a mask is the
/// addition's predicate. In a tree it would cost a select.
ValueList BatchCombiner::chainMasked(ArrayRef<Value *> Terms) {
  constexpr size_t Shortest = 4, Longest = 8;
  auto IsMasked = [](Value *Term) {
    return match(Term, m_Select(m_Value(), m_Value(), m_AnyZeroFP()));
  };
  ValueList Result;
  while (!Terms.empty()) {
    ArrayRef<Value *> Run = Terms.take_front(Longest).take_while(IsMasked);
    if (Run.size() < Shortest) {
      Result.push_back(Terms.consume_front());
      continue;
    }
    Value *Sum = number(0);
    for (Value *Term : Run) {
      if (Value *Fused = addProducts(Sum, Term)) {
        Sum = Fused;
        continue;
      }
      auto *Masked = llvm::cast<llvm::SelectInst>(Term);
      Value *More = apply(Op::Add, {Sum, Masked->getTrueValue()});
      Sum = apply(Op::Select, {Masked->getCondition(), More, Sum});
    }
    Result.push_back(Sum);
    Terms = Terms.drop_front(Run.size());
  }
  return Result;
}

/// Of equal values the lowest index wins, and a NaN beats any number.
State BatchCombiner::extremeAndIndex(Combiner Combine, ArrayRef<Value *> Values,
                                     ArrayRef<Value *> Indices,
                                     DType IndexType) {
  Value *Best = total(Values, scalarOpOf(Combine, Type), Type);
  Value *None = Math.constant(IndexType, identityBits(Combine, 1, IndexType));
  ValueList Winners;
  for (auto [V, Index] : llvm::zip_equal(Values, Indices)) {
    Value *Wins =
        isFloat(Type) ? B.CreateFCmpOEQ(V, Best) : B.CreateICmpEQ(V, Best);
    if (isFloat(Type))
      Wins = B.CreateOr(Wins, B.CreateFCmpUNO(V, V));
    Winners.push_back(B.CreateSelect(Wins, Index, None));
  }
  return {Best, total(Winners, Op::Minimum, IndexType)};
}

State BatchCombiner::maxAndSumExp(ArrayRef<Value *> Maxima,
                                  ArrayRef<Value *> Sums) {
  Value *Top = total(Maxima, Op::Maximum, Type);
  Value *Shift =
      B.CreateSelect(B.CreateFCmpOEQ(Top, number(-INFINITY)), number(0), Top);
  ValueList Scaled;
  for (auto [Own, Sum] : llvm::zip_equal(Maxima, Sums)) {
    Value *Gap = B.CreateFSub(Own, Shift);
    // If the terms have weight 1, the total is at least 1, so subnormal terms
    // can be flushed to 0.
    bool Flushes = isNumber(Sum, 1) && Type == DType::F32 && !Math.isStrict();
    Scaled.push_back(Flushes ? emitFlushedExp(B, Gap)
                             : times(Sum, apply(Op::Exp, Gap)));
  }
  return {Top, sum(chainProducts(
                   Scaled, [&](size_t I) { return !Scaled[I]->use_empty(); }))};
}

/// Returns the value that moments() subtracts from all means: the finite mean
/// of least magnitude among the states that are not empty, or else 0.
/// Subtracting it at most doubles the others. Among states of one element, a
/// sample suffices, but a fixed order cannot rely on knowing which those are.
Value *BatchCombiner::pivot(ArrayRef<Value *> Counts, ArrayRef<Value *> Means) {
  constexpr size_t Sample = 2;
  DType KeyType = Type == DType::F64 ? DType::U64 : DType::U32;
  llvm::Type *Bits = Math.typeOf(KeyType);
  auto Rotate = [&](llvm::Intrinsic::ID Way, Value *V) {
    return B.CreateIntrinsic(Bits, Way, {V, V, Math.constant(KeyType, 1)});
  };
  ValueList Keys;
  size_t Singles = 0;
  for (auto [Count, Mean] : llvm::zip_equal(Counts, Means)) {
    if (isNumber(Count, 1) && ++Singles > Sample && !Math.hasFixedOrder())
      continue;
    // With the sign last, the bits order floats by magnitude.
    Value *Key = Rotate(llvm::Intrinsic::fshl, B.CreateBitCast(Mean, Bits));
    Keys.push_back(B.CreateSelect(B.CreateFCmpOEQ(Count, number(0)),
                                  Math.constant(KeyType, -1), Key));
  }
  Value *Least = B.CreateBitCast(
      Rotate(llvm::Intrinsic::fshr, total(Keys, Op::Minimum, KeyType)),
      Math.typeOf(Type));
  return B.CreateSelect(
      B.CreateFCmpOLT(apply(Op::Abs, Least), number(INFINITY)), Least,
      number(0));
}

/// The mean is a pivot plus the mean difference from it, so equal values of any
/// size have themselves as their mean, and no variance. If \p Running, the
/// first state is a loop's. Its mean is then the pivot, and so keeps its bits.
State BatchCombiner::moments(ArrayRef<Value *> Counts, ArrayRef<Value *> Means,
                             ArrayRef<Value *> Squares, bool Running) {
  size_t First = Running && Counts.size() > 1;
  Value *Count = sum(Counts.drop_front(First));
  Value *Pivot = pivot(Counts.drop_front(First), Means.drop_front(First));
  if (First) {
    Count = B.CreateFAdd(Counts[0], Count);
    Pivot =
        B.CreateSelect(B.CreateFCmpOEQ(Counts[0], number(0)), Pivot, Means[0]);
  }
  ValueList Weighted;
  for (size_t I = First; I < Counts.size(); ++I)
    Weighted.push_back(times(Counts[I], B.CreateFSub(Means[I], Pivot)));
  Value *Sum = sum(Weighted);
  Value *Divisor =
      B.CreateSelect(B.CreateFCmpOEQ(Count, number(0)), number(1), Count);
  Value *Mean = B.CreateFAdd(
      Pivot, Math.isStrict() ? B.CreateFDiv(Sum, Divisor)
                             : emitFaithfulQuotient(B, Sum, Divisor));
  // A few chains of sums hide each other's latency.
  ValueList Chains(std::min<size_t>(llvm::divideCeil(Counts.size(), 8), 4),
                   number(0));
  for (size_t I = 0; I < Counts.size(); ++I) {
    Value *Off = B.CreateFSub(Means[I], Mean);
    Value *&Chain = Chains[I % Chains.size()];
    if (!isNumber(Squares[I], 0))
      Chain = isNumber(Chain, 0) ? Squares[I] : B.CreateFAdd(Chain, Squares[I]);
    Chain = apply(Op::Fma, {times(Counts[I], Off), Off, Chain});
  }
  return {Count, Mean, sum(Chains)};
}

ValueList KernelEmitter::emit(const ir::Combine &S) {
  SmallVector<ValueList, 3> Batch(componentsOf(S.By));
  for (auto [I, V] : llvm::enumerate(In))
    Batch[I % Batch.size()].push_back(V);
  DType Type = operandType(0);
  BatchCombiner Emitter{B, Math, Type, S.LaneMask};
  switch (S.By) {
  case Combiner::ArgMin:
  case Combiner::ArgMax:
    return Emitter.extremeAndIndex(S.By, Batch[0], Batch[1], operandType(1));
  case Combiner::MaxSumExp:
    return Emitter.maxAndSumExp(Batch[0], Batch[1]);
  case Combiner::Moments:
    return Emitter.moments(Batch[0], Batch[1], Batch[2], S.Running);
  default:
    // The state that a loop carries is combined last. The next iteration then
    // depends on only one instruction, and moments of the same elements can
    // share the rest of the sum.
    Op Opcode = scalarOpOf(S.By, Type);
    if (S.Running && Opcode == Op::Add && Batch[0].size() <= 3)
      if (Value *Sum =
              Emitter.addProducts(Batch[0][0], ArrayRef(Batch[0]).drop_front()))
        return {Sum};
    auto IsShared = [&](size_t I) {
      return !Batch[0][I]->use_empty() ||
             Ranges.LastUse[Part[Current].Operands[I].Of] >
                 Ranges.Position[Current];
    };
    if (Opcode == Op::Add && !Math.hasFixedOrder())
      Batch[0] = Emitter.chainMasked(Emitter.chainProducts(Batch[0], IsShared));
    if (S.Running && Batch[0].size() > 1)
      Batch[0] = {Batch[0][0],
                  Emitter.total(ArrayRef(Batch[0]).drop_front(), Opcode, Type)};
    return {Emitter.total(Batch[0], Opcode, Type)};
  }
}
