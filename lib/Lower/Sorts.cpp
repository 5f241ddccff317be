//===- Sorts.cpp - Sorts --------------------------------------------------===//
// Each element becomes an item that has its key above its position. No two are
// equal, so the order is stable, and it does not matter which thread starts
// with which element.
#include "SortingNetwork.h"
#include "weft/Trace/SortKeys.h"
#include "llvm/ADT/bit.h"

using namespace weft;
using namespace weft::lower;

namespace {
/// Packs the elements of one sort into the narrowest words that hold them.
class ItemFormat {
public:
  /// \p PositionBits is 0 if nothing needs the positions.
  ItemFormat(StepBuilder &B, const Target &T, DType Element, bool Descending,
             unsigned PositionBits);

  State pack(Value X, const Expr &Position, const MaybePredicate &Real);
  /// An item that follows those of all elements.
  State last();
  Value position(const State &Item);
  /// The element, which must be no float. Their keys lack the sign of a zero.
  Value element(const State &Item);

private:
  /// With these bits, an integer below 2^52 is a double that is 2^52 more.
  static constexpr uint64_t Exponent = uint64_t(0x433) << 52;
  StepBuilder &B;
  DType Element;
  bool Descending;
  unsigned PositionBits;
  /// The type of the word that has the key, and the bits below the key in it.
  DType Word;
  unsigned Shift;
  bool AsDouble;

  bool hasSecondWord() const { return Shift < PositionBits; }
  Value with(Op Opcode, Value X, uint64_t Bits) {
    return B.compute(Opcode, B.typeOf(X), {X, B.constant(B.typeOf(X), Bits)});
  }
  Value bitcast(Value X, DType To) {
    return B.typeOf(X) == To ? X : B.compute(Op::Bitcast, To, X);
  }
};
} // namespace

ItemFormat::ItemFormat(StepBuilder &B, const Target &T, DType Element,
                       bool Descending, unsigned PositionBits)
    : B(B), Element(Element), Descending(Descending),
      PositionBits(PositionBits) {
  unsigned Bits = keyBitsOf(Element) + PositionBits;
  Word = Bits <= 32 ? DType::U32 : DType::U64;
  Shift = Bits <= 64 ? PositionBits : 0;
  AsDouble = Bits > 32 && Bits <= 52 && T.hasFastDoubles();
}

State ItemFormat::last() {
  if (AsDouble)
    return {B.constant(DType::F64, Exponent | llvm::maxUIntN(52))};
  State Item = {B.constant(Word, llvm::maxUIntN(keyBitsOf(Word)))};
  if (hasSecondWord())
    Item.push_back(B.constant(DType::U32, UINT32_MAX));
  return Item;
}

State ItemFormat::pack(Value X, const Expr &Position,
                       const MaybePredicate &Real) {
  Value Key = buildSortKey(
      X, Element, Descending,
      [&](Op Opcode, DType To, auto... In) {
        return B.compute(Opcode, To, {In...});
      },
      [&](DType Of, uint64_t Bits) { return B.constant(Of, Bits); });
  State Item = {B.cast(Key, Word)};
  Value Place = B.add(ir::IndexValue{Position}, DType::U32);
  if (hasSecondWord())
    Item.push_back(Place);
  else if (Shift)
    Item[0] =
        B.compute(Op::Or, Word,
                  {with(Op::ShiftLeft, Item[0], Shift), B.cast(Place, Word)});
  if (AsDouble)
    Item[0] = bitcast(with(Op::Or, Item[0], Exponent), DType::F64);
  return B.select(Real, Item, last());
}

Value ItemFormat::position(const State &Item) {
  Value Low = hasSecondWord() ? Item[1] : bitcast(Item[0], Word);
  return B.cast(
      with(Op::And, B.cast(Low, DType::U32), (uint64_t(1) << PositionBits) - 1),
      DType::I64);
}

Value ItemFormat::element(const State &Item) {
  Value Key = with(Op::ShiftRight, bitcast(Item[0], Word), Shift);
  Key = with(Op::Xor, Key, keyMaskOf(Element, Descending));
  return B.cast(Element == DType::Bool ? with(Op::And, Key, 1) : Key, Element);
}

/// Sorts the row that these points of \p V are in.
void Collectives::sortRow(ValueId V, const Spread &S,
                          ArrayRef<PointId> Members) {
  const Node &N = F[V];
  DType Type = F[N.Operands[0]].Type;
  SmallVector<ValueId> Components = siblingsOf(V);
  auto Gives = [&](bool Positions) {
    return llvm::any_of(Components,
                        [&](ValueId X) { return F[X].Bits == Positions; });
  };
  size_t Each = llvm::bit_ceil(Members.size());
  int64_t Places = Each * S.Lanes * S.Slots;
  // Floats wait in shared memory, to be picked by their positions.
  bool LooksUp = isFloat(Type) && Gives(false);
  Expr Originals =
      LooksUp ? Storage.allocate(S.Groups * Places, Type) + S.Group * Places
              : 0;
  ItemFormat Format(B, K.T, Type, N.Combine == Combiner::Max,
                    LooksUp || Gives(true) ? llvm::Log2_64(Places) : 0);

  SmallVector<State> Items(Each, Format.last());
  for (auto [Item, At] : llvm::zip(Items, Members)) {
    auto Own = contribution(V, At);
    if (!Own)
      continue;
    const Predicate &Real = Own->second;
    const Expr &Position = Points.ownElement(V, At).Index[N.Axes[0]];
    Value X = Values.operand(V, 0, Points.ownIndex(V, /*Kept=*/false), At);
    Item = Format.pack(X, Position, Real);
    if (LooksUp)
      B.storeShared(Originals + Position, Real, X);
  }
  const Expr &Count = N.Offsets[0];
  SortingNetwork Network(B, Storage, S);
  Network.run(Items, llvm::bit_ceil<uint64_t>(
                         std::min(K.S.sizes().boundOf(Count), Places)));

  for (PointId At : Members) {
    const Element &E = Points.ownElement(V, At);
    if (!E.Exists)
      continue;
    const Expr &Rank = E.Index[N.Axes[0]];
    MaybePredicate IsKept = Predicate(), When = E.Exists;
    if (Count != N.Extents[N.Axes[0]]) {
      require(IsKept, Condition::less(Rank, Count));
      require(When, Condition::less(Rank, Count));
    }
    State Item = When ? Network.read(Rank, *When) : State();
    auto Unpack = [&](bool Position) {
      if (Position || !LooksUp)
        return Position ? Format.position(Item) : Format.element(Item);
      Expr From = B.asPosition(Format.position(Item), Places);
      MaybePredicate Valid = When;
      require(Valid, Condition::lessEqual(0, From));
      return B.loadShared(Originals + From, ir::orNever(Valid), Type);
    };
    for (ValueId X : Components)
      Values.publish(X, At,
                     B.select(
                         IsKept, [&] { return Unpack(F[X].Bits); },
                         [&] { return B.constant(F[X].Type, 0); }));
  }
}

void Collectives::sort(ValueId V) {
  // The network is unrolled, so this bounds the size of the code.
  constexpr size_t MostInThread = 128;
  Spread S = spreadOf(V);
  if (!S.Active->empty() || !llvm::isPowerOf2_64(S.Slots))
    return B.fail(V,
                  "must sort with all threads of the block, and with a power "
                  "of two of them on each row");
  // Other threads may still be reading the arrays of the previous iteration.
  if (B.scopes().size() > 1)
    Storage.barrier();
  for (ArrayRef<PointId> Members : groupPoints(V)) {
    if (Members.size() > MostInThread)
      return B.fail(V, "gives a thread " + Twine(Members.size()) +
                           " elements of a row to sort; the limit is " +
                           Twine(MostInThread));
    sortRow(V, S, Members);
  }
}
