//===- SimplifyIndexing.cpp - Rewrites to and from gathers and scatters ---===//
#include "Simplifier.h"

using namespace weft;

/// A roll reads each element once by a remainder, where its two slices would
/// each load and a select would choose. Equal halves are better as a factor.
std::optional<ValueId> Simplifier::gatherRoll(const Node &N) {
  int64_t Axis = N.Axes[0];
  if (Options.Scheduled || N.Operands.size() != 2 ||
      !N.Extents[Axis].isConstant())
    return std::nullopt;
  Node Tail = G[N.Operands[0]], Head = G[N.Operands[1]];
  if (Tail.Opcode != Op::Slice || Head.Opcode != Op::Slice ||
      Tail.Operands != Head.Operands || Tail.Extents == Head.Extents ||
      G[Tail.Operands[0]].Extents != N.Extents ||
      Tail.Axes != AxisList(N.rank(), 1) || Tail.Axes != Head.Axes ||
      Head.Offsets[Axis] != 0 || Tail.Offsets[Axis] != Head.Extents[Axis] ||
      !Head.Extents[Axis].isConstant())
    return std::nullopt;
  Shape Line = {N.Extents[Axis]};
  auto Number = [&](const Expr &E) {
    return constant(DType::I64, Line, E.constant());
  };
  ValueId Moved =
      map(Op::Add, DType::I64, {iota(Line[0]), Number(Head.Extents[Axis])});
  ValueId From = map(Op::Remainder, DType::I64, {Moved, Number(Line[0])});
  AxisList Axes = axisRange(0, N.rank());
  Axes[Axis] = -1;
  return gather(Tail.Operands[0], spread(From, Axis, N.Extents), Axes);
}

/// An index that counts through its whole axis, as in x[arange(n), labels],
/// picks nothing. That axis of the gather or scatter \p N then follows the
/// index's own, and so can share its loops.
Node Simplifier::followRanges(Node N) const {
  size_t First = N.Opcode == Op::Gather ? 1 : 2, Next = First;
  for (auto [Axis, Extent] :
       llvm::zip_equal(N.Axes, G[N.Operands[0]].Extents)) {
    if (Axis >= 0)
      continue;
    ValueId V = N.Operands[Next];
    Shape Index =
        llvm::map_to_vector<4>(llvm::enumerate(G[V].Extents), [](auto Own) {
          return Expr::variable(Own.index(), Own.value());
        });
    for (; isView(G[V].Opcode) || G[V].Opcode == Op::WrapIndex;
         V = G[V].Operands[0]) {
      if (G[V].Opcode == Op::WrapIndex && G[V].Offsets[0] != Extent)
        break;
      Index = operandIndex(G.nodes(), V, 0, Index, nullptr);
    }
    const Atom *Along = G[V].Opcode == Op::Iota && G[V].Type == DType::I64
                            ? Index[0].asAtom()
                            : nullptr;
    if (Along && Along->Kind == Atom::Variable &&
        G[N.Operands[Next]].Extents[Along->Id] == Extent &&
        !llvm::is_contained(N.Axes, Along->Id) &&
        N.Operands.size() > First + 1) {
      Axis = Along->Id;
      N.Operands.erase(N.Operands.begin() + Next);
    } else {
      ++Next;
    }
  }
  return N;
}

/// Lets each element of the scatter \p N look for its own among the updates of
/// its line, which lie along the \p Free axes. The target need not be stored.
ValueId Simplifier::selectUpdates(const Node &N, ArrayRef<int64_t> Free) {
  AxisList Axes(G[N.Operands[1]].rank(), -1);
  for (auto [D, Axis] : llvm::enumerate(N.Axes))
    if (Axis >= 0)
      Axes[Axis] = D;
  auto Slices =
      llvm::map_to_vector(llvm::drop_begin(N.Operands),
                          [&](ValueId V) { return unstack(V, Free); });
  ValueId Result = N.Operands[0];
  for (auto [I, Update] : llvm::enumerate(Slices[0])) {
    ValueId Before = Result;
    Result = combine(N.Combine, Before, spread(Update, Axes, N.Extents));
    for (unsigned Next = 1; auto [D, Axis] : llvm::enumerate(N.Axes)) {
      if (Axis >= 0)
        continue;
      ValueId Own = spread(iota(N.Extents[D]), int64_t(D), N.Extents);
      ValueId Hit = map(Op::Equal, DType::Bool,
                        {Own, spread(Slices[Next++][I], Axes, N.Extents)});
      Result = map(Op::Select, N.Type, {Hit, Result, Before});
    }
  }
  return Result;
}

/// Atomic sums at one address run one after another. So the updates along the
/// \p Free axes take turns among \p Copies of the table, which are added up.
ValueId Simplifier::scatterToCopies(Node N, ArrayRef<int64_t> Free,
                                    int64_t Copies) {
  Node Target = N;
  Shape All = G[N.Operands[1]].Extents, Lengths = extentsAlong(All, Free);
  ValueId Places = iota(product(Lengths));
  ValueId Turn =
      map(Op::Remainder, DType::I64,
          {Places, constant(DType::I64, {product(Lengths)}, Copies)});
  N.Extents.insert(N.Extents.begin(), Copies);
  N.Axes.insert(N.Axes.begin(), -1);
  N.Operands[0] = isFloat(N.Type) ? number(-0.0, N.Type, N.Extents)
                                  : constant(N.Type, N.Extents);
  N.Operands.insert(N.Operands.begin() + 2,
                    spread(reshape(Turn, Lengths), Free, All));
  ValueId Tables = G.add(N), Before = Target.Operands[0];
  ValueId After =
      combine(Combiner::Sum, Before,
              reduce(Combiner::Sum, N.Type, Target.Extents, {Tables}, {0}));
  if (!isFloat(N.Type))
    return After;
  // A reduction gives 0 for copies that are all still -0, which would replace
  // a -0 in the target. As integers, the bits of -0 are the least.
  DType Bits = sizeOf(N.Type) == 8 ? DType::I64 : DType::I32;
  ValueId Greatest = reduce(Combiner::Max, Bits, Target.Extents,
                            {map(Op::Bitcast, Bits, {Tables})}, {0});
  ValueId Untouched =
      map(Op::Equal, DType::Bool,
          {Greatest, identity(Combiner::Max, Bits, Target.Extents)});
  return map(Op::Select, N.Type, {Untouched, Before, After});
}

/// \p N is the old scatter \p V on its new operands.
std::optional<ValueId> Simplifier::foldScatter(ValueId V, const Node &N) {
  constexpr int64_t FewUpdates = 8, ManyUpdates = 1 << 20,
                    SmallTable = 16 << 10, AllCopies = 256 << 10;
  Node Target = G[N.Operands[0]], Updates = G[N.Operands[1]];
  if (isEmpty(Updates))
    return N.Operands[0];
  AxisList Free;
  for (int64_t D = 0; D < Updates.rank(); ++D)
    if (!llvm::is_contained(N.Axes, D))
      Free.push_back(D);
  Expr Count = product(extentsAlong(Updates.Extents, Free));
  bool IsOutput = std::ranges::count(Old.Outputs, V, &Output::Value);
  // An input is better copied only if the result is stored anyway.
  bool IsStored =
      Target.Opcode == Op::Input
          ? IsOutput || Options.Scheduled || Old.isUpdated(Target.Bits)
          : Target.Opcode == Op::Scatter || Target.Opcode == Op::Copy;
  if (!IsStored && Count.isConstant() &&
      Count.constant() <= (Options.Scheduled ? 1 : FewUpdates))
    return selectUpdates(N, Free);
  Expr Bytes = product(N.Extents) * sizeOf(N.Type);
  if (N.Combine == Combiner::Sum && !Options.Scheduled && Bytes.isConstant() &&
      Bytes.constant() <= SmallTable &&
      Sizes.hint(product(Updates.Extents)) >= ManyUpdates)
    return scatterToCopies(
        N, Free, llvm::bit_floor(uint64_t(AllCopies / Bytes.constant())));
  return std::nullopt;
}

/// An update that keeps an input outside one short slice becomes a scatter,
/// which touches only that slice. \p Content is the new value of \p O.
std::optional<ValueId> Simplifier::overwriteSlice(const Output &O,
                                                  ValueId Content) {
  Node N = G[Content];
  ValueId Kept = Old.Inputs[*O.Updates].Value;
  if (Options.Scheduled || N.Opcode != Op::Select ||
      N.Operands[2] != Map[Kept] || Uses[Kept] > 1 ||
      G[N.Operands[1]].Opcode != Op::Pad)
    return std::nullopt;
  Node Placed = G[N.Operands[1]], New = G[Placed.Operands[0]];
  int64_t Axis =
      llvm::mismatch(New.Extents, N.Extents).first - New.Extents.begin();
  if (Axis == N.rank() ||
      4 * Sizes.hint(New.Extents[Axis]) > Sizes.hint(N.Extents[Axis]))
    return std::nullopt;
  Expr Start = std::exchange(Placed.Offsets[Axis], 0),
       Count = Placed.Extents[Axis] = New.Extents[Axis];
  ValueId Mask = N.Operands[0];
  if (G[Mask].Opcode == Op::Broadcast)
    Mask = G[Mask].Operands[0];
  bool OnAxis = G[Mask].Extents[Axis] == product(G[Mask].Extents);
  if (G[Mask].Opcode == Op::Reshape)
    Mask = G[Mask].Operands[0];
  Node Marks = G[Mask];
  auto IsFull = [&](ValueId V, bool Bit) {
    return G[V].Opcode == Op::Constant && G[V].Bits == Bit;
  };
  if (!OnAxis || Marks.Opcode != Op::Pad ||
      Marks.Extents != Shape{N.Extents[Axis]} || Marks.Offsets[0] != Start ||
      G[Marks.Operands[0]].Extents[0] != Count ||
      !IsFull(Marks.Operands[0], true) || !IsFull(Marks.Operands[1], false) ||
      Placed.Extents != New.Extents ||
      llvm::count(Placed.Offsets, 0) < N.rank())
    return std::nullopt;
  ValueId First = spread(size(Start), {}, {Count});
  ValueId Rows = map(Op::Add, DType::I64, {iota(Count), First});
  AxisList Axes = axisRange(0, N.rank());
  Axes[Axis] = -1;
  return overwrite(Map[Kept], Placed.Operands[0],
                   spread(Rows, Axis, New.Extents), Axes);
}
