//===- SortingNetwork.cpp - A bitonic network over a group of threads -----===//
// A *run* is the items whose places differ only in some low bits. Sorted runs
// ascend and descend in turn, so two neighbours form a bitonic sequence, which
// one stage for each bit sorts.
#include "SortingNetwork.h"

using namespace weft;
using namespace weft::lower;

Value SortingNetwork::isSet(const Wire &W, unsigned Register) {
  if (W.Register)
    return B.constant(DType::Bool, (Register & W.Register) != 0);
  return B.select(
      only(Condition::equal(W.Bit, 0)),
      [&] { return B.constant(DType::Bool, false); },
      [&] { return B.constant(DType::Bool, true); });
}

/// The direction of the run of so many \p Bits that has this register.
Value SortingNetwork::isDescending(size_t Bits, unsigned Register) {
  return Bits < Wires.size() ? isSet(Wires[Bits], Register)
                             : B.constant(DType::Bool, false);
}

Value SortingNetwork::less(const State &X, const State &Y) {
  Value Less = B.compute(Op::Less, DType::Bool, {X.back(), Y.back()});
  for (size_t I = X.size() - 1; I--;) {
    Value Equal = B.compute(Op::Equal, DType::Bool, {X[I], Y[I]});
    Value Later = B.compute(Op::And, DType::Bool, {Equal, Less});
    Less = B.compute(Op::Or, DType::Bool,
                     {B.compute(Op::Less, DType::Bool, {X[I], Y[I]}), Later});
  }
  return Less;
}

State SortingNetwork::select(Value Test, const State &Then, const State &Else) {
  State Picked;
  for (auto [X, Y] : llvm::zip_equal(Then, Else))
    Picked.push_back(B.compute(Op::Select, B.typeOf(X), {Test, X, Y}));
  return Picked;
}

/// The lesser of two items, or the greater one.
State SortingNetwork::pick(const State &X, const State &Y, Value Greater) {
  return select(B.compute(Op::Xor, DType::Bool, {less(Y, X), Greater}), Y, X);
}

void SortingNetwork::order(State &X, State &Y, Value Descending) {
  DType Type = B.typeOf(X[0]);
  if (Type == DType::F64) {
    // These four exact instructions replace two comparisons and four selects.
    // Twice is two times the difference if the items must swap, and else 0.
    auto Number = [&](double V) {
      return B.constant(Type, encodeFloat(V, Type));
    };
    Value Sign =
        B.compute(Op::Select, Type, {Descending, Number(-1), Number(1)});
    Value Difference = B.compute(Op::Sub, Type, {X[0], Y[0]});
    Value Twice =
        B.compute(Op::Fma, Type,
                  {Sign, B.compute(Op::Abs, Type, Difference), Difference});
    X[0] = B.compute(Op::Fma, Type, {Twice, Number(-0.5), X[0]});
    Y[0] = B.compute(Op::Fma, Type, {Twice, Number(0.5), Y[0]});
    return;
  }
  Value Swaps = B.compute(Op::Xor, DType::Bool, {less(Y, X), Descending});
  std::tie(X, Y) = std::pair{select(Swaps, Y, X), select(Swaps, X, Y)};
}

State SortingNetwork::shuffle(State Item, unsigned Mask) {
  for (Value &Word : Item)
    Word = B.add(ir::ShuffleXor{Mask}, B.typeOf(Word), Word);
  return Item;
}

/// Makes the arrays ready to be written. No later use needs more than the first
/// one's \p Count, or than the result.
void SortingNetwork::prepareArrays(int64_t Count) {
  if (!Arrays.empty())
    return Storage.barrier();
  int64_t Result = Layout.Groups * Kept / Run * (Run + Gap);
  for (Value Word : Held[0])
    Arrays.push_back(Storage.allocate(std::max(Count, Result), B.typeOf(Word)));
}

void SortingNetwork::store(const State &Item, const Expr &Index,
                           const Predicate &When) {
  for (auto [Word, Array] : llvm::zip_equal(Item, Arrays))
    B.storeShared(Array + Index, When, Word);
}

State SortingNetwork::load(const Expr &Index, const Predicate &When) {
  State Item;
  for (auto [Word, Array] : llvm::zip_equal(Held[0], Arrays))
    Item.push_back(B.loadShared(Array + Index, When, B.typeOf(Word)));
  return Item;
}

/// The items of the thread that differs from this one in \p W.
std::vector<State> SortingNetwork::partners(const Wire &W) {
  std::vector<State> Others;
  int64_t InSlot = Layout.Lanes * Layout.Groups, Block = InSlot * Layout.Slots;
  Expr Own = Layout.Slot * InSlot + Layout.Group * Layout.Lanes + Layout.Lane;
  Expr Other = Own + (1 - W.Bit * 2) * (W.Slot * InSlot);
  if (W.Slot) {
    prepareArrays(Block * Held.size());
    for (auto [Register, Item] : llvm::enumerate(Held))
      store(Item, Own + Block * Register, {});
    Storage.barrier();
  }
  for (auto [Register, Item] : llvm::enumerate(Held))
    Others.push_back(W.Slot ? load(Other + Block * Register, {})
                            : shuffle(Item, W.Lane));
  return Others;
}

/// Sorts runs within a thread by Batcher's odd-even network, which is smaller
/// than the bitonic one.
void SortingNetwork::sortRegisters(size_t Bits) {
  unsigned Length = 1 << Bits;
  for (unsigned Start = 0; Start < Held.size(); Start += Length) {
    Value Descending = isDescending(Bits, Start);
    for (unsigned Half = 1; Half < Length; Half *= 2)
      for (unsigned Step = Half; Step; Step /= 2)
        for (unsigned I = 0; I + Step < Length; ++I)
          if (((I & Step) == 0) == (Step == Half) &&
              I / (2 * Half) == (I + Step) / (2 * Half))
            order(Held[Start + I], Held[Start + I + Step], Descending);
  }
}

/// Sorts runs of so many \p Bits, each of which is bitonic.
void SortingNetwork::merge(size_t Bits) {
  for (const Wire &W : llvm::reverse(ArrayRef(Wires).take_front(Bits))) {
    std::vector<State> Others;
    if (!W.Register)
      Others = partners(W);
    for (auto [Register, Item] : llvm::enumerate(Held)) {
      Value Descending = isDescending(Bits, Register);
      if (!W.Register)
        Item = pick(
            Item, Others[Register],
            B.compute(Op::Xor, DType::Bool, {isSet(W, Register), Descending}));
      else if (!(Register & W.Register))
        order(Item, Held[Register | W.Register], Descending);
    }
  }
}

/// Replaces each pair of sorted runs by its lesser half, which is bitonic.
void SortingNetwork::dropGreaterHalf(size_t Bits) {
  Wire W = Wires[Bits];
  Wires.erase(Wires.begin() + Bits);
  Value Lesser = B.constant(DType::Bool, false);
  if (W.Slot || Held.size() == 1) {
    // Both threads go on with the same items.
    for (auto [Item, Other] : llvm::zip_equal(Held, partners(W)))
      Item = pick(Item, Other, Lesser);
    require(Writes, Condition::equal(W.Bit, 0));
    return;
  }
  // Two lanes divide the remaining items between them, so the lanes' bit takes
  // the place of the registers' highest one. Either way a thread is left with
  // half its registers, which are numbered anew.
  unsigned Half = W.Register ? 1 << Bits : Held.size() / 2;
  std::vector<State> Left;
  for (unsigned I = 0; I < Held.size() / 2; ++I) {
    unsigned Register = I / Half * 2 * Half + I % Half;
    State Own = Held[Register], Other = Held[Register + Half];
    if (W.Lane) {
      State Sent = select(isSet(W, 0), Own, Other);
      Own = select(isSet(W, 0), Other, Own);
      Other = shuffle(Sent, W.Lane);
    }
    Left.push_back(pick(Own, Other, Lesser));
  }
  Held = std::move(Left);
  if (W.Lane)
    Wires[llvm::Log2_32(Half)] = W;
  for (Wire &Higher : llvm::drop_begin(Wires, Bits))
    Higher.Register /= 2;
}

Expr SortingNetwork::addressOf(const Expr &Rank) const {
  return Layout.Group * (Kept / Run * (Run + Gap)) + Rank + Rank / Run * Gap;
}

void SortingNetwork::run(ArrayRef<State> Items, int64_t Count) {
  Held = Items.vec();
  for (unsigned Bit = 1; Bit < Items.size(); Bit *= 2)
    Wires.push_back({.Register = Bit});
  for (unsigned Bit = 1, Weight = 1; Bit <= Layout.LaneMask; Bit *= 2)
    if (Layout.LaneMask & Bit) {
      Wires.push_back({.Lane = Bit, .Bit = Layout.Lane / Weight % 2});
      Weight *= 2;
    }
  int64_t InWarp = int64_t(1) << Wires.size();
  for (unsigned Bit = 1; Bit < Layout.Slots; Bit *= 2)
    Wires.push_back({.Slot = Bit, .Bit = Layout.Slot / Bit % 2});

  // A warp shares its part of the result evenly among its lanes. Threads that
  // store more than a vector each would meet in the same banks without a gap.
  Kept = Count;
  Run = std::max<int64_t>(std::min(Count, InWarp) * Items.size() / InWarp, 1);
  int64_t Vector = Target::VectorBytes / sizeOf(B.typeOf(Items[0][0]));
  Gap = Run > Vector ? Vector : 0;

  size_t Bits = llvm::Log2_64(Count),
         Sorted = std::min<size_t>(Bits, llvm::Log2_64(Items.size()));
  sortRegisters(Sorted);
  while (Sorted < Bits)
    merge(++Sorted);
  while (Wires.size() > Bits) {
    dropGreaterHalf(Bits);
    merge(Bits);
  }

  assert(int64_t(Held.size()) == Run && "the result is laid out for this many");
  Expr First;
  for (auto [Bit, W] : llvm::enumerate(Wires))
    First = First + W.Bit * (int64_t(1) << Bit);
  prepareArrays(0);
  for (auto [Register, Item] : llvm::enumerate(Held))
    store(Item, addressOf(First) + Register, *Writes);
  Storage.barrier();
}

State SortingNetwork::read(const Expr &Rank, const Predicate &When) {
  return load(addressOf(Rank), When);
}
