//===- SplitSorts.cpp - Sorts of rows that no block can hold --------------===//
// Each rewrite finds the positions of the first elements from their unsigned
// keys, and the elements are then gathered. None depends on the data, so no row
// is slower than another. Tensors here have the shape [rows, length], unless a
// comment says otherwise.
#include "weft/Fusion/GraphRewriter.h"
#include "weft/Support/Limits.h"
#include "weft/Trace/SortKeys.h"
#include "llvm/ADT/bit.h"

using namespace weft;
using llvm::divideCeil;

namespace {
struct SortSplitter : GraphRewriter {
  SortSplitter(const Graph &Old, Guards &Sizes)
      : GraphRewriter(Old), Sizes(Sizes) {}
  Guards &Sizes;

  Expr rowsOf(ValueId V) const { return G[V].Extents[0]; }
  int64_t lengthOf(ValueId V) const { return G[V].Extents[1].constant(); }
  /// Applies a binary op to \p V and a number.
  ValueId with(Op Opcode, ValueId V, uint64_t Bits) {
    Node Own = G[V];
    return map(Opcode, Own.Type, {V, constant(Own.Type, Own.Extents, Bits)});
  }
  /// Reshapes \p V to \p Small, and broadcasts that.
  ValueId spread(ValueId V, const Shape &Small, const Shape &Extents) {
    return broadcast(reshape(V, Small), Extents);
  }
  ValueId slice(ValueId V, const Expr &Start, const Expr &Length) {
    return G.add(
        {Op::Slice, G[V].Type, {rowsOf(V), Length}, {V}, {1, 1}, {0, Start}});
  }
  /// Takes the elements at \p Places from each row.
  ValueId pick(ValueId V, ValueId Places) { return gather(V, Places, {0, -1}); }
  ValueId positions(const Shape &Extents, unsigned Axis);
  ValueId extend(ValueId V, int64_t Before, int64_t Length);
  ValueId sortInBlock(ValueId Keys, int64_t Count, bool Positions);

  int64_t assumeBound(const Expr &Size);
  ValueId sortWords(ValueId Words);
  ValueId orderByWords(ValueId Keys, unsigned Bits);
  ValueId selectBySegments(ValueId Keys, unsigned Bits, int64_t Count);
  ValueId firstPositions(ValueId Keys, unsigned Bits, int64_t Count);
  ValueId orderByCounting(ValueId Keys, unsigned Bits);
  std::optional<ValueId> split(const Node &N);
};
} // namespace

ValueId SortSplitter::positions(const Shape &Extents, unsigned Axis) {
  Shape Small(Extents.size(), 1);
  Small[Axis] = Extents[Axis];
  return spread(iota(Extents[Axis]), Small, Extents);
}

/// Extends the rows to \p Length without changing their order: by the least
/// word in front if \p Before is positive, and otherwise by the greatest
/// behind.
ValueId SortSplitter::extend(ValueId V, int64_t Before, int64_t Length) {
  DType Type = G[V].Type;
  ValueId Fill =
      constant(Type, {}, Before ? 0 : llvm::maxUIntN(keyBitsOf(Type)));
  return pad(V, Fill, {rowsOf(V), Length}, /*Axis=*/1, Before);
}

ValueId SortSplitter::sortInBlock(ValueId Keys, int64_t Count, bool Positions) {
  return slice(G.add({Op::Sort,
                      Positions ? DType::I64 : G[Keys].Type,
                      G[Keys].Extents,
                      {Keys},
                      {1},
                      {Count},
                      Positions,
                      Combiner::Min}),
               0, Count);
}

/// Leighton's columnsort. A row is a matrix whose columns are at least twice as
/// high as the square of their number. Sorting the columns of four of its views
/// sorts the row.
ValueId SortSplitter::sortWords(ValueId Words) {
  int64_t Length = lengthOf(Words), Height = 1, Columns = Length;
  if (Length <= limits::BlockSort)
    return sortInBlock(Words, Length, /*Positions=*/false);
  while (Height / 2 / Columns < Columns)
    Columns = divideCeil(Length, Height *= 2);
  Expr Rows = rowsOf(Words);
  auto SortColumns = [&](ValueId V) {
    int64_t Count = lengthOf(V) / Height;
    return reshape(sortWords(reshape(V, {Rows * Count, Height})),
                   {Rows, Count * Height});
  };
  auto Transpose = [&](ValueId V, int64_t Outer, int64_t Inner) {
    return reshape(transpose(reshape(V, {Rows, Outer, Inner}), 1, 2),
                   {Rows, Outer * Inner});
  };
  int64_t Whole = Columns * Height, Half = Height / 2;
  ValueId V = SortColumns(extend(Words, 0, Whole));
  V = SortColumns(Transpose(V, Height, Columns));
  V = SortColumns(Transpose(V, Columns, Height));
  // Now no word is more than half a column from its place.
  V = SortColumns(extend(extend(V, Half, Whole + Half), 0, Whole + Height));
  return slice(V, Half, Length);
}

/// Sorts words that have a key above its position, which makes the order
/// stable. Keys that leave no room for it go in pieces, the least significant
/// first.
ValueId SortSplitter::orderByWords(ValueId Keys, unsigned Bits) {
  unsigned Low = llvm::Log2_64_Ceil(lengthOf(Keys));
  ValueId Places = cast(positions(Shape(G[Keys].Extents), 1), DType::U64);
  std::optional<ValueId> Order;
  for (unsigned Done = 0; Done < Bits; Done += 64 - Low) {
    ValueId Piece =
        Order ? with(Op::ShiftRight, pick(Keys, *Order), Done) : Keys;
    ValueId Words =
        map(Op::Or, DType::U64,
            {with(Op::ShiftLeft, cast(Piece, DType::U64), Low), Places});
    ValueId From =
        cast(with(Op::And, sortWords(Words), llvm::maxUIntN(Low)), DType::I64);
    Order = Order ? pick(*Order, From) : From;
  }
  return *Order;
}

/// The first \p Count keys lie in the \p Count segments whose minima come
/// first. So one pass over the row leaves two short lists to sort.
ValueId SortSplitter::selectBySegments(ValueId Keys, unsigned Bits,
                                       int64_t Count) {
  // This width keeps the longer of the two lists as short as it can be.
  int64_t Width = 2, Segments = divideCeil(lengthOf(Keys), Width);
  while (Segments > 2 * Count * Width)
    Segments = divideCeil(lengthOf(Keys), Width *= 2);
  Expr Rows = rowsOf(Keys);
  ValueId Tiled =
      reshape(extend(Keys, 0, Segments * Width), {Rows, Segments, Width});
  ValueId Minima =
      reduce(Combiner::Min, G[Keys].Type, {Rows, Segments}, {Tiled}, {2});
  // The segments keep their order in the row, so that equal keys do.
  ValueId Chosen =
      sortWords(cast(firstPositions(Minima, Bits, Count),
                     Segments <= UINT32_MAX ? DType::U32 : DType::U64));
  Shape Picked = {Rows, Count, Width}, Flat = {Rows, Count * Width};
  Chosen = spread(cast(Chosen, DType::I64), {Rows, Count, 1}, Picked);
  ValueId Candidates = reshape(gather(Tiled, Chosen, {0, -1, 2}), Flat);
  ValueId Places = map(Op::Add, DType::I64,
                       {with(Op::Mul, Chosen, Width), positions(Picked, 2)});
  return pick(reshape(Places, Flat), firstPositions(Candidates, Bits, Count));
}

ValueId SortSplitter::firstPositions(ValueId Keys, unsigned Bits,
                                     int64_t Count) {
  // From this ratio on, both lists of a selection are at most half a row.
  constexpr int64_t FewOfMany = 8;
  if (lengthOf(Keys) <= limits::BlockSort)
    return sortInBlock(Keys, Count, /*Positions=*/true);
  return Count * FewOfMany <= lengthOf(Keys)
             ? selectBySegments(Keys, Bits, Count)
             : slice(orderByWords(Keys, Bits), 0, Count);
}

/// A radix sort, whose number of kernels does not depend on the length. A key
/// moves behind those that have a lower digit, or the same digit and an earlier
/// place. One scan over [digit, place] counts them.
ValueId SortSplitter::orderByCounting(ValueId Keys, unsigned Bits) {
  constexpr unsigned DigitBits = 2, Digits = 1 << DigitBits;
  Shape Extents = G[Keys].Extents;
  Shape ByDigit = {Extents[0], Digits, Extents[1]},
        Flat = {Extents[0], Extents[1] * Digits};
  ValueId Order = positions(Extents, 1);
  for (unsigned Done = 0; Done < Bits; Done += DigitBits) {
    ValueId Digit = cast(with(Op::And, Keys, Digits - 1), DType::I64);
    ValueId Hits = map(Op::Equal, DType::Bool,
                       {spread(Digit, {Extents[0], 1, Extents[1]}, ByDigit),
                        positions(ByDigit, 1)});
    Hits = reshape(cast(Hits, DType::I64), Flat);
    ValueId Counts = G.add({Op::Scan, DType::I64, Flat, {Hits}, {1}});
    ValueId To =
        with(Op::Sub, gather(reshape(Counts, ByDigit), Digit, {0, -1, 1}), 1);
    auto Move = [&](ValueId V) {
      return overwrite(constant(G[V].Type, Extents), V, To, {0, -1});
    };
    Keys = Move(with(Op::ShiftRight, Keys, DigitBits));
    Order = Move(Order);
  }
  return Order;
}

/// Confines a symbolic \p Size to its power of two if code may depend on it,
/// and returns its bound.
int64_t SortSplitter::assumeBound(const Expr &Size) {
  constexpr int64_t Least = 8;
  if (!Size.isConstant() && !Sizes.isUnconstrained(Size)) {
    int64_t Bound =
        llvm::bit_ceil<uint64_t>(std::max(Sizes.value(Size), Least));
    Sizes.assume(Condition::lessEqual(Size, Bound));
    if (Bound > Least)
      Sizes.assume(Condition::less(Bound / 2, Size));
  }
  return Sizes.boundOf(Size);
}

/// Returns the elements of the sort \p N up to its count, or nothing if a block
/// can compute it as it is.
std::optional<ValueId> SortSplitter::split(const Node &N) {
  int64_t Axis = N.Axes[0];
  const Expr &Length = N.Extents[Axis], &Count = N.Offsets[0];
  if (Length == 1 && Count == 1)
    return N.Bits ? constant(N.Type, N.Extents, 0) : N.Operands[0];
  int64_t Bound = assumeBound(Length),
          Kept = std::min(assumeBound(Count), Bound);
  Shape Extents = N.Extents;
  Extents[Axis] = Count;
  if (Count == 0)
    return constant(N.Type, Extents, 0);
  if (Bound <= limits::BlockSort)
    return std::nullopt;

  ValueId X = transpose(N.Operands[0], Axis, N.rank() - 1);
  Shape Swapped = G[X].Extents,
        Flat = {product(ArrayRef(Swapped).drop_back()), Length};
  X = reshape(X, Flat);
  DType Type = G[X].Type;
  ValueId Keys = buildSortKey(
      X, Type, N.Combine == Combiner::Max,
      [&](Op Opcode, DType To, auto... In) { return map(Opcode, To, {In...}); },
      [&](DType Of, uint64_t Bits) { return constant(Of, Flat, Bits); });
  ValueId Positions =
      Sizes.isUnconstrained(Length)
          ? orderByCounting(Keys, keyBitsOf(Type))
          : firstPositions(extend(Keys, 0, Bound), keyBitsOf(Type), Kept);
  Positions = slice(Positions, 0, Count);
  Swapped.back() = Count;
  X = reshape(N.Bits ? Positions : pick(X, Positions), Swapped);
  return transpose(X, Axis, N.rank() - 1);
}

Graph weft::splitSorts(const Graph &Old, Guards &Sizes) {
  SortSplitter R(Old, Sizes);
  // For a sort that was split, Firsts has its elements without the zeros.
  std::vector<ValueId> Firsts(Old.size(), NoValue);
  return R.rewrite([&](ValueId V, Node N) {
    ValueId First =
        N.Opcode == Op::Slice ? Firsts[Old[V].Operands[0]] : NoValue;
    if (First != NoValue && R.G[First].Extents == N.Extents &&
        llvm::count(N.Offsets, 0) == N.rank() &&
        llvm::count(N.Axes, 1) == N.rank())
      N.Operands[0] = First;
    if (N.Opcode == Op::Sort && R.Uses[V] && !isEmpty(N))
      Firsts[V] = R.split(N).value_or(NoValue);
    return Firsts[V] == NoValue
               ? R.G.add(std::move(N))
               : R.pad(Firsts[V], R.constant(N.Type), N.Extents);
  });
}
