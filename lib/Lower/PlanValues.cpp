//===- PlanValues.cpp - Indices and scalar values -------------------------===//
#include "Planner.h"
#include "llvm/ADT/Sequence.h"

using namespace weft;

/// DenseMap reserves the two highest keys.
static uint64_t asKey(uint64_t Hash) { return Hash >> 1; }

uint64_t Step::hash() const {
  uint64_t Hash = mixHash(Kind | unsigned(Type) << 8 | unsigned(Opcode) << 16 |
                              unsigned(Join) << 24 | uint64_t(Buffer) << 32,
                          Bits);
  for (StepId Operand : Operands)
    Hash = mixHash(Hash, Operand);
  for (const Condition &C : When)
    Hash = mixHash(Hash + C.Kind, C.Value.hash());
  return mixHash(Hash, Index.hash());
}

SmallVector<StepId> Step::dependencies() const {
  SmallVector<StepId> Needed(Operands.begin(), Operands.end());
  Needed.append(Positions);
  return Needed;
}

std::optional<Predicate> weft::only(const Condition &C) {
  std::optional<Predicate> When = Predicate();
  require(When, C);
  return When;
}

void weft::require(std::optional<Predicate> &When, const Condition &C) {
  if (!When || llvm::is_contained(*When, C))
    return;
  if (std::optional<bool> Holds = C.decide()) {
    if (!*Holds)
      When.reset();
    return;
  }
  When->push_back(C);
}

void weft::requireBelow(std::optional<Predicate> &When, const Expr &Index,
                        const Expr &Extent) {
  if (Index.min() < 0)
    require(When, Condition::lessEqual(0, Index));
  if (Index.max() >= Extent.min() && !(Extent - Index - 1).isNonNegative())
    require(When, Condition::less(Index, Extent));
}

void Planner::fail(ValueId V, const llvm::Twine &Reason, Location Where) {
  llvm::handleAllErrors(refuseTensor(P, V, Reason, Where),
                        [&](const Diagnostic &D) {
                          if (!Failure)
                            Failure.emplace(D);
                        });
}

StepId Planner::add(Step S) {
  constexpr size_t MaxSteps = 1 << 18;
  std::vector<Step> &Steps = Now.Plan.Steps;
  auto Note = [&](const Atom &A) {
    if (A.Kind == Atom::Variable && A.Id >= Step::FirstPosition &&
        !llvm::is_contained(S.Positions, Now.Binders[A.Id]))
      S.Positions.push_back(Now.Binders[A.Id]);
    return false;
  };
  S.Index.mentions(Note);
  for (const Condition &C : S.When)
    C.Value.mentions(Note);
  if (S.Kind == Step::Get || S.Kind == Step::Set)
    S.Bits =
        Now.Variables.try_emplace(S.Bits, Now.Variables.size()).first->second;
  // Memory that this kernel writes may hold something else the next time.
  bool Pure = S.Kind < Step::Get && !(S.Kind == Step::Load && S.Bits);
  if (Pure) {
    uint64_t Key = asKey(S.hash());
    for (const Scope &Open : Now.Scopes)
      if (auto Found = Open.Steps.find(Key);
          Found != Open.Steps.end() && Steps[Found->second] == S)
        return Found->second;
    Now.Scopes.back().Steps[Key] = Steps.size();
  }
  if (Steps.size() == MaxSteps)
    fail(Now.Current,
         "takes the kernel past " + llvm::Twine(MaxSteps) + " unrolled steps");
  Now.Stretch += S.Kind >= Step::Await;
  Steps.push_back(std::move(S));
  return Steps.size() - 1;
}

StepId Planner::cast(StepId Value, DType To) {
  if (Now.Plan.Steps[Value].Type == To)
    return Value;
  return add({.Kind = Step::Compute,
              .Type = To,
              .Operands = {Value},
              .Opcode = Op::Cast});
}

StepId Planner::choose(const std::optional<Predicate> &When,
                       llvm::function_ref<StepId()> Then,
                       llvm::function_ref<StepId()> Else) {
  if (!When || When->empty())
    return When ? Then() : Else();
  StepId A = Then(), B = Else();
  return A == B ? A
                : add({.Kind = Step::Choose,
                       .Type = Now.Plan.Steps[A].Type,
                       .Operands = {A, B},
                       .When = *When});
}

Planner::IndexId Planner::intern(Shape Index, Shape Extents) {
  uint64_t Hash = 0;
  for (const Expr &E : llvm::concat<Expr>(Index, Extents))
    Hash = mixHash(Hash, E.hash());
  auto [Entry, New] = IndexIds.try_emplace(asKey(Hash), Indices.size());
  if (New)
    Indices.push_back({std::move(Index), std::move(Extents)});
  return Entry->second;
}

Planner::IndexId Planner::ownIndex(ValueId V, bool Kept) {
  auto [Entry, New] = Mapped.try_emplace(asKey(mixHash(~uint64_t(V), Kept)));
  if (New) {
    Shape Index = P.domain(V).index();
    if (Kept && F[V].Opcode == Op::Reduce)
      for (int64_t Axis : F[V].Axes)
        Index[Axis] = 0;
    Entry->second = intern(Index, rootShape(F.Nodes, V));
  }
  return Entry->second;
}

Expr Planner::Point::evaluate(const Expr &E) const {
  auto With = [&](const Atom &A) -> std::optional<Expr> {
    if (A.Kind != Atom::Variable)
      return std::nullopt;
    for (auto [Base, Value] : llvm::zip(Of->Bases, Bases))
      if (Base.Id == A.Id)
        return Value;
    for (auto [Loop, Value] : llvm::zip(Of->Loops, Loops))
      if (Loop.Id == A.Id)
        return Value;
    return std::nullopt;
  };
  const Atom *Alone = E.asAtom();
  return Alone && Alone->Kind == Atom::Variable ? With(*Alone).value_or(E)
                                                : E.substitute(With);
}

Condition Planner::Point::evaluate(const Condition &C) const {
  Expr Value = evaluate(C.Value);
  return C.Kind == Condition::NonNegative ? Condition::lessEqual(0, Value)
                                          : Condition{C.Kind, Value};
}

const Planner::Element &Planner::element(IndexId Index, PointId At) {
  auto [Entry, New] = Elements.try_emplace(uint64_t(Index) << 32 | At);
  Element &E = Entry->second;
  if (!New)
    return E;
  const SymbolicIndex &Symbolic = Indices[Index];
  const Point &Here = Points[At];
  E.Exists.emplace();
  for (auto [I, Extent] : llvm::zip_equal(Symbolic.Index, Symbolic.Extents)) {
    E.Index.push_back(Here.evaluate(I));
    E.Key = mixHash(E.Key, E.Index.back().hash());
    requireBelow(E.Exists, E.Index.back(), Extent);
    // A remainder counts as below its divisor, which is false for 0.
    if (K.S.sizes().mayBeEmpty(Extent) && !llvm::is_contained(Gates, Extent))
      require(E.Exists, Condition::less(0, Extent));
  }
  for (auto [Base, Value] : llvm::zip_equal(Here.Of->Bases, Here.Bases)) {
    if (Value.min() >= 0 && Value.max() < Base.Extent.min())
      continue;
    Expr Variable = Base.variable();
    bool Used = false, IsWholeAxis = false;
    for (auto [I, Extent] : llvm::zip_equal(Symbolic.Index, Symbolic.Extents)) {
      Used |= I.mentions(Variable);
      IsWholeAxis |= I == Variable && Extent == Base.Extent;
    }
    if (Used && !IsWholeAxis &&
        !(Value.min() >= 0 && (Base.Extent - Value - 1).isNonNegative()))
      E.Proviso += mixHash(Value.hash(), Base.Extent.hash());
  }
  return E;
}

auto Planner::points(ValueId V) -> llvm::iota_range<PointId> {
  const LoopDomain &Domain = P.domain(V);
  ArrayRef<unsigned> Classes = Loops.Tensors[P.leader(V)].Classes;
  uint64_t Key = reinterpret_cast<uintptr_t>(&Domain.nest());
  for (unsigned Class : Classes)
    Key = mixHash(Key, uint64_t(Loops.Classes[Class].Loop.Id) << 8 |
                           Loops.Classes[Class].Mode);
  bool Wraps =
      Known.Wrapped.contains(extentOf(Domain, LoopKind::Thread).constant());
  auto [Entry, New] = PointRanges.try_emplace(asKey(Key + 2 * Wraps));
  if (!New)
    return llvm::seq(Entry->second.first, Entry->second.second);

  Point First{&Domain.nest(), Shape(Classes.size())};
  for (auto [Kind, Id] : {std::pair(LoopKind::Grid, Cluster),
                          {LoopKind::Cluster, Rank},
                          {LoopKind::Thread, Thread}}) {
    Shape Extents;
    for (const Nest::Loop &L : Domain.loops())
      Extents.push_back(L.Kind == Kind ? L.Extent : 1);
    if (product(Extents) != 1)
      for (auto [Value, Digit] : llvm::zip_equal(
               First.Loops, unflatten(Wraps && Kind == LoopKind::Thread
                                          ? Id % product(Extents)
                                          : Id,
                                      Extents)))
        Value = Value + Digit;
  }
  Shape Unrolled(Classes.size(), 1);
  for (auto [At, Class] : llvm::enumerate(Classes))
    if (const auto &[Loop, Mode] = Loops.Classes[Class];
        Mode == LoopGraph::Class::Looped)
      First.Loops[At] = Loop.variable();
    else if (Mode == LoopGraph::Class::Unrolled)
      Unrolled[At] = Loop.Extent;
  int64_t Count = product(Unrolled).max();
  assert(Count <= LoopGraph::MaxPoints && "the loop graph has checked that");
  PointId Begin = Points.size();
  for (int64_t I = 0; I < Count; ++I) {
    Point &Next = Points.emplace_back(First);
    for (auto [Value, Digit] :
         llvm::zip_equal(Next.Loops, unflatten(I, Unrolled)))
      Value = Value + Digit;
    for (const Nest::Base &B : Domain.nest().Bases)
      Next.Bases.push_back(Next.evaluate(B.Value));
  }
  Entry->second = {Begin, Points.size()};
  return llvm::seq<PointId>(Begin, Points.size());
}

Planner::IndexId Planner::mapIndex(ValueId V, unsigned Operand, IndexId Root,
                                   PointId At) {
  const Node &N = F[V];
  if (isElementwise(N.Opcode))
    return Root;
  bool Gathers =
      !Operand && (N.Opcode == Op::Gather || N.Opcode == Op::Scatter);
  uint64_t Key = asKey(mixHash(uint64_t(V) << 32 | Operand, Root));
  if (auto Found = Mapped.find(Key); Found != Mapped.end())
    return Found->second;
  Shape Index =
      operandIndex(F.Nodes, V, Operand, Indices[Root].Index,
                   [&](unsigned Picker, const Expr &Extent) {
                     return position(operand(V, Picker, Root, At), Extent);
                   });
  IndexId Id = intern(std::move(Index), F[N.Operands[Operand]].Extents);
  if (!Gathers)
    Mapped[Key] = Id;
  return Id;
}

std::optional<StepId> Planner::recall(uint64_t Tensor, const Element &E) const {
  for (uint64_t Proviso : {E.Proviso, uint64_t(0)})
    for (const Scope &Open : Now.Scopes)
      if (auto Found =
              Open.Values.find(asKey(mixHash(Tensor + Proviso, E.Key)));
          Found != Open.Values.end())
        return Found->second;
  return std::nullopt;
}

void Planner::remember(uint64_t Tensor, const Element &E, StepId Value) {
  Now.Scopes.back().Values[asKey(mixHash(Tensor + E.Proviso, E.Key))] = Value;
}

/// A tensor that is inlined past all its loops is computed as it is read.
bool Planner::isLazy(ValueId V) const {
  const LoopGraph::Tensor &T = Loops.Tensors[V];
  return !isCollective(F[V]) && !F.IsResult[V] &&
         T.Position == T.Classes.size() && T.Position && !hasStorage(V) &&
         !P.Tensors[V].Prefetched;
}

StepId Planner::operand(ValueId V, unsigned Operand, IndexId Root, PointId At) {
  return value(F[V].Operands[Operand], mapIndex(V, Operand, Root, At), At);
}

StepId Planner::value(ValueId V, IndexId Index, PointId At) {
  const Node &N = F[V];
  bool OnDemand = Loops.Tensors[V].Transparent || isLazy(V);
  if (Failure || N.Opcode == Op::Constant)
    return constant(N.Type, Failure ? 0 : N.Bits);
  if (OnDemand && isView(N.Opcode))
    return compute(V, Index, At);
  IndexId Root = Index;
  if (N.Opcode == Op::Reduce) {
    auto [Entry, New] =
        Mapped.try_emplace(asKey(mixHash(uint64_t(V) << 32 | ~0u, Index)));
    if (New)
      Entry->second = intern(rootIndex(F.Nodes, V, Indices[Index].Index),
                             rootShape(F.Nodes, V));
    Root = Entry->second;
  }
  const Element &E = element(Root, At);
  if (!E.Exists)
    return constant(N.Type, 0);

  const ScheduledTensor &Asked = P.Tensors[V];
  bool InMemory =
      !OnDemand && Asked.Place.value_or(Memory::Register) != Memory::Register;
  // What is recomputed or read from memory does not stay live across an
  // exchange.
  uint64_t Tensor =
      V | uint64_t(InMemory || (Asked.Recomputed && N.Opcode != Op::Input)
                       ? Now.Exchanges + 1
                       : 0)
              << 32;
  if (std::optional<StepId> Have = recall(Tensor, E))
    return *Have;
  std::optional<StepId> Result = OnDemand ? std::nullopt : read(V, Root, At);
  if (!Result && !OnDemand &&
      (isCollective(N) || !Asked.Propagated ||
       Asked.Place == Memory::Register)) {
    const std::string &Reader = P.Tensors[Now.Current].Name;
    fail(V, Asked.Place == Memory::Register
                ? "is in registers, but '" + Reader +
                      "' reads elements that its thread does not hold" +
                      Now.Obstacle
                : "is read by '" + Reader +
                      "' at elements that its block does not compute at that "
                      "point" +
                      Now.Obstacle +
                      "; recompute it, or store it from a kernel of its own");
    return constant(N.Type, 0);
  }
  // Where one propagated domain cannot serve two readers, each gets a twin.
  StepId Value = Result ? *Result : compute(V, Root, At);
  remember(Tensor, E, Value);
  return Value;
}

Step Planner::globalAccess(Step::KindTy Kind, ValueId V, ArrayRef<Expr> Index,
                           const std::optional<Predicate> &When) {
  ValueId Origin = F.Origin[V];
  Step S{.Kind = Kind,
         .Type = F[V].Type,
         .Index = dot(Index, K.S.strides(Origin)),
         .When = When.value_or(Predicate{Condition::less(0, 0)})};
  S.Buffer = K.parameter({LaunchArgument::Address, K.BufferOf[Origin]},
                         Kind == Step::Store);
  if (When && Kind != Step::Store &&
      K.Buffers[K.BufferOf[Origin]].Place == Buffer::Input)
    Now.Loads.push_back({S.Buffer, S.Index, Now.Stretch, V});
  return S;
}

StepId Planner::computePad(ValueId V, IndexId Root, PointId At) {
  const Node &N = F[V];
  std::optional<Predicate> Inside = Predicate();
  for (auto [I, Before, Extent, Own] :
       llvm::zip_equal(element(Root, At).Index, N.Offsets,
                       F[N.Operands[0]].Extents, N.Extents)) {
    if (!(-Before).isNonNegative())
      require(Inside, Condition::lessEqual(Before, I));
    if (!(Before + Extent - Own).isNonNegative())
      require(Inside, Condition::less(I, Before + Extent));
  }
  return choose(
      Inside, [&] { return operand(V, 0, Root, At); },
      [&] { return operand(V, 1, Root, At); });
}

/// The element of a concatenation, if it lies in \p Piece, which begins at
/// \p Start, or in a later one.
StepId Planner::computePieces(ValueId V, IndexId Root, PointId At,
                              unsigned Piece, const Expr &Start) {
  const Node &N = F[V];
  Expr End = Start + F[N.Operands[Piece]].Extents[N.Axes[0]];
  std::optional<Predicate> Here = Predicate();
  if (Piece + 1 < N.Operands.size())
    require(Here, Condition::less(element(Root, At).Index[N.Axes[0]], End));
  return choose(
      Here, [&] { return operand(V, Piece, Root, At); },
      [&] { return computePieces(V, Root, At, Piece + 1, End); });
}

StepId Planner::computeGather(ValueId V, IndexId Root, PointId At) {
  const Node &N = F[V];
  std::optional<Predicate> Inside = Predicate();
  unsigned Picker = 0;
  for (auto [Along, Extent] : llvm::zip(N.Axes, F[N.Operands[0]].Extents)) {
    if (Along >= 0)
      continue;
    require(Inside, Condition::lessEqual(
                        0, position(operand(V, ++Picker, Root, At), Extent)));
  }
  return choose(
      Inside, [&] { return operand(V, 0, Root, At); },
      [&] { return constant(N.Type, N.Bits); });
}

/// Where an index out of range is an error: not at a point that is not real,
/// where it may be garbage.
Predicate Planner::whereIndexCounts(IndexId Root, PointId At) {
  const Element &E = element(Root, At);
  std::optional<Predicate> Real = E.Exists;
  if (E.Proviso)
    for (auto [Base, Value] :
         llvm::zip_equal(Points[At].Of->Bases, Points[At].Bases))
      if (llvm::any_of(Indices[Root].Index, [&](const Expr &I) {
            return I.mentions(Base.variable());
          }))
        requireBelow(Real, Value, Base.Extent);
  return Real.value_or(Predicate{Condition::less(0, 0)});
}

StepId Planner::computeElementwise(ValueId V, IndexId Root, PointId At) {
  const Node &N = F[V];
  Step S{.Kind = Step::Compute,
         .Type = N.Type,
         .Bits = N.Bits,
         .Opcode = N.Opcode};
  for (unsigned I = 0; I < N.Operands.size(); ++I)
    S.Operands.push_back(operand(V, I, Root, At));
  if (std::optional<StepId> Folded = foldIndices(S))
    return *Folded;
  if (N.Opcode == Op::Cast && P.Tensors[V].Recomputed)
    S.Bits = Now.Exchanges % 2;
  if (N.Opcode == Op::WrapIndex) {
    if (isWithin(S.Operands[0], N.Offsets[0]))
      return S.Operands[0];
    S.Kind = Step::Wrap;
    S.Index = N.Offsets[0];
    S.When = whereIndexCounts(Root, At);
    S.Buffer = K.parameter({LaunchArgument::ErrorFlag}, true);
    K.parameter({LaunchArgument::ErrorTag});
  }
  return add(std::move(S));
}

StepId Planner::compute(ValueId V, IndexId Root, PointId At) {
  const Node &N = F[V];
  if (isView(N.Opcode) || N.Opcode == Op::Copy)
    return operand(V, 0, Root, At);
  const Element &E = element(Root, At);
  switch (N.Opcode) {
  case Op::Input: {
    const Buffer &From = K.Buffers[K.BufferOf[F.Origin[V]]];
    if (From.Place == Buffer::Input && K.S.graph().Inputs[From.Index].OnHost)
      return add(
          {.Kind = Step::Scalar,
           .Type = N.Type,
           .Buffer = K.parameter({LaunchArgument::HostScalar, From.Index})});
    return add(globalAccess(Step::Load, V, E.Index, E.Exists));
  }
  case Op::Constant:
    return constant(N.Type, N.Bits);
  case Op::Iota:
    return add({Step::Number, N.Type, {}, E.Index[0]});
  case Op::Size:
    return add({Step::Number, N.Type, {}, N.Offsets[0]});
  case Op::Random:
    return add({Step::Random,
                N.Type,
                {operand(V, 0, Root, At)},
                flatten(E.Index, N.Extents),
                N.Bits});
  case Op::Pad:
    return computePad(V, Root, At);
  case Op::Concatenate:
    return computePieces(V, Root, At, /*Piece=*/0, /*Start=*/0);
  case Op::Gather:
    return computeGather(V, Root, At);
  default:
    return computeElementwise(V, Root, At);
  }
}
