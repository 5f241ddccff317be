//===- LoopPoints.cpp - Indices at the points of unrolled loops -----------===//
#include "LoopPoints.h"

using namespace weft;
using namespace weft::lower;

Expr Point::evaluate(const Expr &E) const {
  auto ValueOf = [&](unsigned Id) -> std::optional<Expr> {
    for (auto [Base, Value] : llvm::zip(Of->Bases, Bases))
      if (Base.Id == Id)
        return Value;
    for (auto [Loop, Value] : llvm::zip(Of->Loops, Loops))
      if (Loop.Id == Id)
        return Value;
    return std::nullopt;
  };
  const Atom *Alone = E.asAtom();
  return Alone && Alone->Kind == Atom::Variable
             ? ValueOf(Alone->Id).value_or(E)
             : substituteVariables(E, ValueOf);
}

Condition Point::evaluate(const Condition &C) const {
  Expr Value = evaluate(C.Value);
  return C.Kind == Condition::NonNegative ? Condition::lessEqual(0, Value)
                                          : Condition{C.Kind, Value};
}

IndexId LoopPoints::intern(Shape Index, Shape Extents) {
  Shape Both = Index;
  Both.append(Extents);
  auto [Entry, New] = IndexIds.try_emplace(std::move(Both), Indices.size());
  if (New)
    Indices.push_back({std::move(Index), std::move(Extents)});
  return Entry->second;
}

IndexId LoopPoints::ownIndex(ValueId V, bool Kept) {
  auto [Entry, New] = Derived.try_emplace({V, Own, Kept});
  if (New) {
    Shape Index = P.domain(V).index();
    if (Kept && F[V].Opcode == Op::Reduce)
      for (int64_t Axis : F[V].Axes)
        Index[Axis] = 0;
    Entry->second = intern(Index, rootShape(F.Nodes, V));
  }
  return Entry->second;
}

IndexId LoopPoints::rootOf(ValueId V, IndexId Index) {
  auto [Entry, New] = Derived.try_emplace({V, Rooted, Index});
  if (New)
    Entry->second = intern(rootIndex(F.Nodes, V, Indices[Index].Index),
                           rootShape(F.Nodes, V));
  return Entry->second;
}

IndexId LoopPoints::operandOf(
    ValueId V, unsigned Operand, IndexId Root,
    llvm::function_ref<Expr(unsigned, const Expr &)> Gathered) {
  const Node &N = F[V];
  if (isElementwise(N.Opcode))
    return Root;
  if (auto Found = Derived.find({V, Operand, Root}); Found != Derived.end())
    return Found->second;
  IndexId Id =
      intern(operandIndex(F.Nodes, V, Operand, Indices[Root].Index, Gathered),
             F[N.Operands[Operand]].Extents);
  // A gathered index differs from point to point.
  if (Operand || (N.Opcode != Op::Gather && N.Opcode != Op::Scatter))
    Derived[{V, Operand, Root}] = Id;
  return Id;
}

const Element &LoopPoints::element(IndexId Index, PointId At) {
  auto [Entry, New] = Elements.try_emplace(uint64_t(Index) << 32 | At);
  Element &E = Entry->second;
  if (!New)
    return E;
  const SymbolicIndex &Symbolic = Indices[Index];
  const Point &Here = Points[At];
  E.Exists.emplace();
  for (auto [I, Extent] : llvm::zip_equal(Symbolic.Index, Symbolic.Extents)) {
    E.Index.push_back(Here.evaluate(I));
    requireBelow(E.Exists, E.Index.back(), Extent);
    // The simplifier takes a remainder to be below its divisor, which is false
    // if that is 0.
    if (K.S.sizes().mayBeEmpty(Extent) &&
        !llvm::is_contained(MaybeEmpty, Extent))
      require(E.Exists, Condition::less(0, Extent));
  }
  E.Key = keyOf(E.Index);

  // The index was simplified with the ranges of the bases, which an idle point
  // may leave. Only a base that is a whole axis is covered by Exists.
  SmallVector<std::pair<Expr, Expr>> Assumed;
  for (auto [Base, Value] : llvm::zip_equal(Here.Of->Bases, Here.Bases)) {
    if (Value.min() >= 0 && Value.max() < Base.Extent.min())
      continue;
    Expr Variable = Base.variable();
    bool Used = false, IsWholeAxis = false;
    for (auto [I, Extent] : llvm::zip_equal(Symbolic.Index, Symbolic.Extents)) {
      Used |= I.mentions(Variable);
      IsWholeAxis |= I == Variable && Extent == Base.Extent;
    }
    if (Used && Value.min() >= Base.Extent.max())
      E.Exists.reset();
    if (Used && !IsWholeAxis &&
        !(Value.min() >= 0 && (Base.Extent - Value - 1).isNonNegative()))
      Assumed.push_back({Value, Base.Extent});
  }
  // Where unrolled loops decide that only idle points have the element, as for
  // the other piece of a concatenation, none needs it.
  if (!Assumed.empty()) {
    Point Unrolled{Here.Of, {}, Here.Bases};
    for (auto [Base, Value] : llvm::zip_equal(Here.Of->Bases, Unrolled.Bases))
      Value = Value.isConstant() ? Value : Base.variable();
    for (auto [I, Extent] : llvm::zip_equal(Symbolic.Index, Symbolic.Extents))
      if (Expr Real = Unrolled.evaluate(I);
          Real.max() < 0 || Real.min() >= Extent.max())
        E.Exists.reset();
  }
  std::ranges::sort(Assumed, {},
                    [](auto &Range) { return Range.first.hash(); });
  for (const auto &[Value, Extent] : Assumed)
    E.Assumption = keyOf({E.Assumption, Value, Extent});
  return E;
}

/// The point at which all of \p V's unrolled loops are 0. If \p Wraps, surplus
/// threads start over at the first thread's.
Point LoopPoints::firstPoint(ValueId V, bool Wraps) const {
  const LoopDomain &Domain = P.domain(V);
  Point First{&Domain.nest(), Shape(Domain.loops().size())};
  for (auto [Kind, Id] : {std::pair(LoopKind::Grid, Cluster),
                          {LoopKind::Cluster, Rank},
                          {LoopKind::Thread, Thread}}) {
    Shape Extents;
    for (const Nest::Loop &L : Domain.loops())
      Extents.push_back(L.Kind == Kind ? L.Extent : 1);
    if (product(Extents) == 1)
      continue;
    Shape Digits = unflatten(
        Wraps && Kind == LoopKind::Thread ? Id % product(Extents) : Id,
        Extents);
    for (auto [Value, Digit] : llvm::zip_equal(First.Loops, Digits))
      Value = Value + Digit;
  }
  for (auto [Value, Class] : llvm::zip_equal(First.Loops, loopsOf(V).Classes))
    if (isLooped(Class))
      Value = Loops.Classes[Class].Loop.variable();
  return First;
}

llvm::iota_range<PointId> LoopPoints::of(ValueId V) {
  // Tensors that share a nest and run it alike share their points.
  const LoopDomain &Domain = P.domain(V);
  bool Wraps = Needs.Wrapped.contains(extentOf(V, LoopKind::Thread).constant());
  SmallVector<unsigned, 16> Modes = {Wraps};
  for (unsigned Class : loopsOf(V).Classes)
    Modes.push_back(Loops.Classes[Class].Loop.Id * 4 +
                    Loops.Classes[Class].Mode);
  auto [Entry, New] =
      Ranges.try_emplace({&Domain.nest(), Modes}, Points.size(), 0);
  auto &[Begin, End] = Entry->second;
  if (!New)
    return llvm::seq(Begin, End);

  Shape Unrolled;
  for (unsigned Class : loopsOf(V).Classes) {
    const auto &[Loop, Mode] = Loops.Classes[Class];
    Unrolled.push_back(Mode == LoopGraph::Class::Unrolled ? Loop.Extent : 1);
  }
  int64_t Count = product(Unrolled).max();
  assert(Count <= LoopGraph::MaxPoints && "the loop graph has checked that");
  Point First = firstPoint(V, Wraps);
  for (int64_t I = 0; I < Count; ++I) {
    Point &Next = Points.emplace_back(First);
    for (auto [Value, Digit] :
         llvm::zip_equal(Next.Loops, unflatten(I, Unrolled)))
      Value = Value + Digit;
    for (const Nest::Base &B : Domain.nest().Bases)
      Next.Bases.push_back(Next.evaluate(B.Value));
  }
  return llvm::seq(Begin, End = Points.size());
}

PointId LoopPoints::moved(PointId At, ArrayRef<Expr> Last) {
  Shape Key(Last);
  Key.push_back(At);
  auto [Entry, New] = Moved.try_emplace(std::move(Key), Points.size());
  if (New) {
    Point &Next = Points.emplace_back(Points[At].Of, Points[At].Loops);
    llvm::copy(Last, Next.Loops.end() - Last.size());
    for (const Nest::Base &B : Next.Of->Bases)
      Next.Bases.push_back(Next.evaluate(B.Value));
  }
  return Entry->second;
}
