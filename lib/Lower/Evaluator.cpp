//===- Evaluator.cpp - The value of a tensor at an index ------------------===//
#include "Evaluator.h"

using namespace weft;
using namespace weft::lower;

std::optional<Value> Evaluator::recall(ValueId V, const Element &E,
                                       unsigned Epoch) const {
  for (unsigned Assumption : {E.Assumption, 0u})
    for (const auto &Scope : Registers)
      if (auto Found = Scope.find({V, Epoch, E.Key, Assumption});
          Found != Scope.end())
        return Found->second;
  return std::nullopt;
}

/// A tensor that is inlined past all its loops is computed as it is read.
bool Evaluator::isLazy(ValueId V) const {
  const LoopGraph::Tensor &T = Loops.Tensors[V];
  return !isCollective(F[V]) && !F.IsResult[V] &&
         T.Position == T.Classes.size() && T.Position && !hasStorage(V) &&
         !isPrefetched(V);
}

/// \p V as an index into an axis of \p Extent, or -1 if it is outside. An
/// expression stays one, so that neighbouring elements can share their loads.
static Expr positionAt(StepBuilder &B, const Point &At, Value V,
                       const Expr &Extent) {
  // The point's values will be put into the index, and must leave it alone.
  std::optional<Expr> E = B.asIndex(V);
  return E && B.isWithin(V, Extent) && At.evaluate(*E) == *E
             ? *E
             : B.asPosition(V, Extent);
}

IndexId Evaluator::indexOf(ValueId V, unsigned Operand, IndexId Root,
                           PointId At) {
  return Points.operandOf(V, Operand, Root,
                          [&](unsigned IndexOperand, const Expr &Extent) {
                            Value Index = operand(V, IndexOperand, Root, At);
                            return positionAt(B, Points[At], Index, Extent);
                          });
}

Value Evaluator::operand(ValueId V, unsigned Operand, IndexId Root,
                         PointId At) {
  return value(F[V].Operands[Operand], indexOf(V, Operand, Root, At), At);
}

void Evaluator::refuseRead(ValueId V) {
  const std::string &Reader = P.Tensors[B.Current].Name;
  if (P.Tensors[V].Place == Memory::Register)
    B.fail(V, "is in registers, but '" + Reader +
                  "' reads elements that its thread does not hold" +
                  Storage.Obstacle);
  else
    B.fail(V,
           "is read by '" + Reader +
               "' at elements that its block does not compute at that point" +
               Storage.Obstacle +
               "; recompute it, or store it from a kernel of its own");
}

Value Evaluator::value(ValueId V, IndexId Index, PointId At) {
  const Node &N = F[V];
  bool OnDemand = Loops.Tensors[V].Transparent || isLazy(V);
  if (B.Failure || N.Opcode == Op::Constant)
    return B.constant(N.Type, B.Failure ? 0 : N.Bits);
  if (OnDemand && isView(N.Opcode))
    return compute(V, Index, At);
  IndexId Root = N.Opcode == Op::Reduce ? Points.rootOf(V, Index) : Index;
  const Element &E = Points.element(Root, At);
  if (!E.Exists)
    return B.constant(N.Type, 0);

  const ScheduledTensor &Asked = P.Tensors[V];
  bool InMemory = !OnDemand && Asked.isInMemory();
  unsigned Epoch = InMemory || (Asked.Recomputed && N.Opcode != Op::Input)
                       ? Exchanges + 1
                       : 0;
  if (std::optional<Value> Have = recall(V, E, Epoch))
    return *Have;
  std::optional<Value> Result =
      OnDemand ? std::nullopt : Storage.read(V, Root, At);
  // Where one propagated domain cannot serve two readers, each recomputes.
  if (!Result && !OnDemand &&
      (isCollective(N) || !Asked.Propagated ||
       Asked.Place == Memory::Register)) {
    refuseRead(V);
    return B.constant(N.Type, 0);
  }
  Value Content = Result ? *Result : compute(V, Root, At);
  remember(V, E, Content, Epoch);
  return Content;
}

Value Evaluator::computePad(ValueId V, IndexId Root, PointId At) {
  const Node &N = F[V];
  MaybePredicate Inside = Predicate();
  for (auto [I, Before, Extent, Own] :
       llvm::zip_equal(Points.element(Root, At).Index, N.Offsets,
                       F[N.Operands[0]].Extents, N.Extents)) {
    if (!(-Before).isNonNegative())
      require(Inside, Condition::lessEqual(Before, I));
    if (!(Before + Extent - Own).isNonNegative())
      require(Inside, Condition::less(I, Before + Extent));
  }
  return B.select(
      Inside, [&] { return operand(V, 0, Root, At); },
      [&] { return operand(V, 1, Root, At); });
}

/// The element of a concatenation, if it lies in \p Piece, which begins at
/// \p Start, or in a later one.
Value Evaluator::computePieces(ValueId V, IndexId Root, PointId At,
                               unsigned Piece, const Expr &Start) {
  const Node &N = F[V];
  Expr End = Start + F[N.Operands[Piece]].Extents[N.Axes[0]];
  MaybePredicate Here = Predicate();
  if (Piece + 1 < N.Operands.size())
    require(Here,
            Condition::less(Points.element(Root, At).Index[N.Axes[0]], End));
  return B.select(
      Here, [&] { return operand(V, Piece, Root, At); },
      [&] { return computePieces(V, Root, At, Piece + 1, End); });
}

Value Evaluator::computeGather(ValueId V, IndexId Root, PointId At) {
  const Node &N = F[V];
  MaybePredicate Inside = Predicate();
  unsigned IndexOperand = 0;
  for (auto [Along, Extent] : llvm::zip(N.Axes, F[N.Operands[0]].Extents)) {
    if (Along >= 0)
      continue;
    if (Value Index = operand(V, ++IndexOperand, Root, At);
        !B.isWithin(Index, Extent))
      require(Inside, Condition::lessEqual(0, B.asPosition(Index, Extent)));
  }
  return B.select(
      Inside, [&] { return operand(V, 0, Root, At); },
      [&] { return B.constant(N.Type, N.Bits); });
}

/// The points at which an index out of range is an error. Idle points are
/// excluded, because their indices may be garbage.
Predicate Evaluator::whereIndexCounts(IndexId Root, PointId At) {
  const Element &E = Points.element(Root, At);
  MaybePredicate Real = E.Exists;
  if (E.Assumption)
    for (auto [Base, Value] :
         llvm::zip_equal(Points[At].Of->Bases, Points[At].Bases))
      if (llvm::any_of(Points.index(Root).Index, [&](const Expr &I) {
            return I.mentions(Base.variable());
          }))
        requireBelow(Real, Value, Base.Extent);
  return ir::orNever(Real);
}

Value Evaluator::computeElementwise(ValueId V, IndexId Root, PointId At) {
  const Node &N = F[V];
  State In;
  for (unsigned I = 0; I < N.Operands.size(); ++I)
    In.push_back(operand(V, I, Root, At));
  if (std::optional<Value> Folded = B.foldIndices(N.Opcode, N.Type, In))
    return *Folded;
  if (N.Opcode != Op::WrapIndex) {
    bool Again =
        N.Opcode == Op::Cast && P.Tensors[V].Recomputed && Exchanges % 2;
    return B.add(ir::Compute{N.Opcode, N.Bits, Again}, N.Type, In);
  }
  if (B.isWithin(In[0], N.Offsets[0]))
    return In[0];
  unsigned Flag = K.parameter({LaunchArgument::ErrorFlag}, /*Written=*/true);
  K.parameter({LaunchArgument::ErrorTag});
  return B.add(ir::WrapIndex{N.Offsets[0], N.Bits != 0,
                             whereIndexCounts(Root, At), Flag},
               N.Type, In);
}

Value Evaluator::compute(ValueId V, IndexId Root, PointId At) {
  const Node &N = F[V];
  if (isView(N.Opcode) || N.Opcode == Op::Copy)
    return operand(V, 0, Root, At);
  const Element &E = Points.element(Root, At);
  switch (N.Opcode) {
  case Op::Input:
    if (isOnHost(V))
      return B.add(ir::Argument{K.parameter(
                       {LaunchArgument::HostScalar, bufferOf(V).Index})},
                   N.Type);
    return B.add(ir::Load{Global.source(V, E)}, N.Type);
  case Op::Constant:
    return B.constant(N.Type, N.Bits);
  case Op::Iota:
    return B.add(ir::IndexValue{E.Index[0]}, N.Type);
  case Op::Size:
    return B.add(ir::IndexValue{N.Offsets[0]}, N.Type);
  case Op::Random:
    return B.add(ir::Random{flatten(E.Index, N.Extents), N.Bits}, N.Type,
                 operand(V, 0, Root, At));
  case Op::Pad:
    return computePad(V, Root, At);
  case Op::Concatenate:
    return computePieces(V, Root, At, /*Piece=*/0, /*Start=*/0);
  case Op::Gather:
    return computeGather(V, Root, At);
  case Op::Scatter:
    return operand(V, 1, Root, At);
  default:
    return computeElementwise(V, Root, At);
  }
}

void Evaluator::publish(ValueId V, PointId At, Value Content) {
  if (hasStorage(V))
    Storage.write(V, At, Content);
  if (!Points.ownElement(V, At).Exists)
    return;
  if (F.IsResult[V])
    Global.store(V, At, Content, [&] {
      return Points.element(indexOf(V, 0, Points.ownIndex(V), At), At).Index;
    });
  remember(V, Points.ownElement(V, At), Content);
}

void Evaluator::evaluate(ValueId V) {
  if (isLazy(V))
    return;
  for (PointId At : Points.of(V)) {
    const Element &E = Points.ownElement(V, At);
    if (E.Exists) {
      std::optional<Value> Have = recall(V, E);
      publish(V, At, Have ? *Have : compute(V, Points.ownIndex(V), At));
    } else if (hasStorage(V)) {
      // Idle points of a reader may read the slots of idle points.
      Storage.write(V, At, B.constant(F[V].Type, 0));
    }
  }
}

void Evaluator::fetch(ValueId V, const Nest::Loop *Loop,
                      const Expr &Iteration) {
  DType Type = F[V].Type;
  for (PointId At : Points.of(V)) {
    const Element &E = Points.ownElement(V, At);
    ir::Access Source = Global.source(F[V].Operands[0], E);
    MaybePredicate When = E.Exists;
    if (Loop)
      Source.Index = Source.Index.substitute(Loop->variable(), Iteration);
    if (Loop && When) {
      requireBelow(When = Predicate(), Iteration, Loop->Extent);
      for (auto [I, Extent] : llvm::zip_equal(E.Index, F[V].Extents))
        requireBelow(When, I.substitute(Loop->variable(), Iteration), Extent);
    }
    if (hasStorage(V)) {
      Storage.copy(V, At, Source, When, Loop, Iteration);
    } else if (E.Exists) {
      // Readers get what the iteration before has loaded.
      unsigned Variable = B.variable(V, At, 0);
      if (Iteration != 0 && !recall(V, E))
        remember(V, E, B.add(ir::Get{Variable}, Type));
      Source.Lanes = {ir::orNever(When)};
      B.addEffect(ir::Set{Variable},
                  When ? B.add(ir::Load{Source}, Type) : B.constant(Type, 0));
    }
  }
}
