//===- Inlining.cpp - Which loops are one loop ----------------------------===//
#include "Inliner.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/SetVector.h"

using namespace weft;
using llvm::Twine;

Shape weft::rootIndex(ArrayRef<Node> Nodes, ValueId V, ArrayRef<Expr> Index) {
  if (Nodes[V].Opcode != Op::Reduce)
    return Shape(Index);
  Shape Root(rootShape(Nodes, V).size());
  for (auto [Axis, I] : llvm::zip_equal(rootAxes(Nodes, V), Index))
    if (Axis >= 0)
      Root[Axis] = I;
  return Root;
}

Error weft::refuseTensor(const Part &P, ValueId V, const Twine &Reason,
                         Location Where) {
  return makeError(ErrorCode::InvalidSchedule,
                   "'" + P.Tensors[V].Name + "' " + Reason,
                   Where.Line ? Where : P.Tensors[V].Where);
}

Error Inliner::findReads(ValueId V) {
  constexpr size_t MaxVisits = 1 << 14;
  SmallVector<std::pair<ValueId, Shape>> Pending = {{V, P.domain(V).index()}};
  llvm::DenseSet<uint64_t> Seen;
  while (!Pending.empty()) {
    auto [At, Root] = Pending.pop_back_val();
    const Node &N = F[At];
    for (unsigned I = N.Opcode == Op::Scatter; I < N.Operands.size(); ++I) {
      ValueId Operand = N.Operands[I];
      if (F[Operand].Operands.empty() && G.Tensors[Operand].Transparent)
        continue;
      Shape Index =
          isElementwise(N.Opcode)
              ? Root
              : operandIndex(F.Nodes, At, I, Root, [](unsigned, const Expr &) {
                  return Expr::unknown(~0u);
                });
      uint64_t Key = mixHash(0, Operand);
      int Budget = 4096;
      for (const Expr &E : Index) {
        Key = mixHash(Key, E.hash());
        E.mentions([&](const Atom &) { return --Budget < 0; });
      }
      if (!Seen.insert(Key >> 1).second)
        continue;
      if (Seen.size() > MaxVisits || Budget < 0)
        return refuseTensor(P, V, "would recompute too much");
      if (G.Tensors[Operand].Transparent) {
        Pending.push_back({Operand, std::move(Index)});
        continue;
      }
      ValueId Leader = P.leader(Operand);
      G.Tensors[V].Reads.push_back(
          {Leader, rootIndex(F.Nodes, Operand, Index)});
      if (!llvm::is_contained(G.Tensors[Leader].Readers, V))
        G.Tensors[Leader].Readers.push_back(V);
    }
  }
  return Error::success();
}

/// How many outer loops of \p Reader are Exact with the producer's: of the same
/// kind and extent, and moving the wanted and the produced elements alike.
unsigned Inliner::matchDepth(ValueId Reader, const LoopGraph::Read &R) {
  const LoopDomain &From = P.domain(R.Of), &To = P.domain(Reader);
  auto Alike = [](const Nest::Loop &A, const Nest::Loop &B) {
    return A.Kind == B.Kind && A.Extent == B.Extent;
  };
  unsigned Depth = std::ranges::mismatch(From.loops(), To.loops(), Alike).in1 -
                   From.loops().begin();
  // Equal coordinates decide it even where the reader's inner loops overhang.
  unsigned Sure = 0;
  if (std::optional<Shape> Point = From.coordinatesOf(
          R.Index, rootShape(F.Nodes, R.Of),
          F[R.Of].Opcode == Op::Reduce ? F[R.Of].Axes : AxisList(), To.nest()))
    while (Sure < Depth &&
           To.nest().hasCoordinate(To.loops()[Sure], (*Point)[Sure]) &&
           (!(*Point)[Sure].isConstant() || To.loops()[Sure].Extent == 1))
      ++Sure;
  auto PositionIn = [](const LoopDomain &D, const Atom &A) -> size_t {
    return llvm::find_if(D.loops(),
                         [&](const Nest::Loop &L) {
                           return A.Kind == Atom::Variable && L.Id == A.Id;
                         }) -
           D.loops().begin();
  };
  for (auto [Axis, Own] : llvm::enumerate(From.index())) {
    if ((F[R.Of].Opcode == Op::Reduce &&
         llvm::is_contained(F[R.Of].Axes, int64_t(Axis))) ||
        (&From.nest() == &To.nest() && Own == R.Index[Axis]))
      continue;
    Expr Wanted = To.inLoops(R.Index[Axis]);
    Expr Made =
        From.inLoops(Own).substitute([&](const Atom &A) -> std::optional<Expr> {
          size_t At = PositionIn(From, A);
          if (At == From.loops().size())
            return std::nullopt;
          bool Paired =
              At < To.loops().size() && Alike(From.loops()[At], To.loops()[At]);
          return Paired ? To.loops()[At].variable()
                        : Expr::variable(~A.Id - 1, From.loops()[At].Extent);
        });
    for (; Depth > Sure && Made != Wanted; --Depth) {
      auto IsOuter = [&](const Atom &A) { return PositionIn(To, A) < Depth; };
      auto Inner = [&](const Expr &E) {
        return E.substitute([&](const Atom &A) {
          return IsOuter(A) ? std::optional(Expr(0)) : std::nullopt;
        });
      };
      Expr Tile = Inner(Made), Part = Inner(Wanted), Corner = Made - Tile;
      bool Slides = Corner.mentions([&](const Atom &A) {
        return A.Kind == Atom::Variable && !IsOuter(A);
      });
      if (Corner == 0 || (Corner == Wanted - Part && !Slides &&
                          Tile.min() <= Part.min() && Part.max() <= Tile.max()))
        break;
    }
  }
  return Depth;
}

/// Whether joining the loops of \p V's readers would put into one loop two
/// tensors of which one needs the other's loop to have ended.
bool Inliner::wouldCycle(ValueId V, unsigned Level) {
  auto ClassOf = [&](ValueId X) {
    return Level < loops(X).size() ? Same.findLeader(FirstLoop[X] + Level)
                                   : FirstLoop[X + 1] - 1;
  };
  llvm::SmallSetVector<unsigned, 8> Reached;
  for (ValueId Reader : G.Tensors[V].Readers)
    Reached.insert(ClassOf(Reader));
  size_t Joined = Reached.size();
  if (Joined == 1)
    return false;
  llvm::DenseMap<unsigned, SmallVector<unsigned, 2>> Later;
  for (ValueId X : Order)
    if (X > V && G.Tensors[X].Position <= Level)
      for (ValueId Reader : G.Tensors[X].Readers)
        Later[ClassOf(X)].push_back(ClassOf(Reader));
  for (size_t I = 0; I < Reached.size(); ++I)
    for (unsigned Next : Later.lookup(Reached[I])) {
      if (llvm::is_contained(Reached.getArrayRef().take_front(Joined), Next))
        return true;
      Reached.insert(Next);
    }
  return false;
}

/// A broadcast axis is one loop with the axis that resolves it. So a tensor
/// that is to be inlined, and has its reader's loops but for that, takes those.
bool Inliner::resolveBroadcasts() {
  bool Changed = false;
  for (ValueId V : llvm::reverse(Order)) {
    ScheduledTensor &Asked = P.Tensors[V];
    if (!Asked.History || !Asked.Position.value_or(P.InlineMost) ||
        G.Tensors[V].Readers.empty() || F.IsResult[V] || isCollective(F[V]))
      continue;
    ValueId Reader = G.Tensors[V].Readers[0];
    auto Alike = [](const Nest::Loop &Own, const Nest::Loop &Other) {
      return Own.Kind == Other.Kind || Own.Extent == 1;
    };
    if (!llvm::equal(loops(V), loops(Reader), Alike) ||
        P.domain(V).axes().size() != P.domain(Reader).axes().size())
      continue;
    std::optional<LoopDomain> Like =
        Propagator(F, P.ids(), Reader, P.domain(Reader), P.NextId).domainFor(V);
    if (!Like || Like->loops().size() != loops(V).size() ||
        llvm::none_of(Like->uniqueness(), [](const Condition &C) {
          return C.Kind == Condition::Zero;
        }))
      continue;
    Asked.Domain = Like;
    Asked.History.reset();
    Changed = true;
  }
  return Changed;
}

Error Inliner::inlineAll() {
  std::vector<unsigned> Depth(F.size(), Schedule::MaxLoops);
  std::vector<ValueId> Mismatch(F.size());
  for (ValueId V : Order)
    for (const LoopGraph::Read &R : G.Tensors[V].Reads)
      if (unsigned Matched = matchDepth(V, R); Matched < Depth[R.Of])
        Depth[R.Of] = Matched, Mismatch[R.Of] = V;

  SmallVector<ValueId> Active(llvm::reverse(Order));
  for (unsigned Level = 0; !Active.empty(); ++Level) {
    for (ValueId V : std::exchange(Active, {})) {
      LoopGraph::Tensor &T = G.Tensors[V];
      const ScheduledTensor &Asked = P.Tensors[V];
      int Goal =
          Asked.Position.value_or(P.InlineMost ? ScheduledTensor::Deepest : 0);
      if (int(Level) == Goal)
        continue;
      // Memory that other threads read must be filled before they start on it.
      bool Buffered =
          Asked.Prefetched ||
          Asked.Place.value_or(Memory::Register) != Memory::Register;
      std::string Obstacle;
      if (Level >= loops(V).size())
        Obstacle = "it has only " + std::to_string(Level) + " axes";
      else if (F[V].Opcode == Op::Reduce && T.Reduced.IsReduced[Level])
        Obstacle = "is reduced";
      else if (T.Readers.empty() || (Buffered && Goal < 0 &&
                                     loops(V)[Level].Kind >= LoopKind::Unroll))
        Obstacle = T.Readers.empty() && Goal > 0 ? "" : "has no reader";
      else if (Level >= Depth[V])
        Obstacle = "is not the same loop in its reader '" +
                   P.Tensors[Mismatch[V]].Name + "'";
      else if (wouldCycle(V, Level))
        Obstacle =
            "must stay live, as one reader waits for another to finish that "
            "loop; inline the tensors between them as far, if they can be";
      if (!Obstacle.empty() && Goal > 0)
        return refuseTensor(P, V,
                            "cannot be inlined at " + Twine(Goal) + ": " +
                                (Level < loops(V).size()
                                     ? "its axis " + std::to_string(Level) + " "
                                     : "") +
                                Obstacle,
                            Asked.InlinedAt);
      if (!Obstacle.empty())
        continue;
      for (ValueId Reader : T.Readers)
        Same.join(FirstLoop[V] + Level, FirstLoop[Reader] + Level);
      T.Position = Level + 1;
      Active.push_back(V);
    }
  }
  return Error::success();
}

Expected<LoopGraph> LoopGraph::build(Part &P) {
  Inliner I{P, P.Values};
  I.G.Tensors.resize(P.Values.size());
  unsigned Loops = 0;
  for (auto [V, T] : llvm::enumerate(I.G.Tensors)) {
    const Node &N = P.Values[V];
    const ScheduledTensor &Asked = P.Tensors[V];
    // A temporary cannot be scheduled by name, so it has loops only if it was
    // given some and computes something.
    bool Anonymous =
        Asked.Name.starts_with('_') && !Asked.Mentioned &&
        (!Asked.Propagated || isView(N.Opcode) || N.Operands.empty());
    bool IsTarget = N.Opcode == Op::Constant && V + 1 < P.Values.size() &&
                    P.Values[V + 1].Opcode == Op::Scatter &&
                    P.Values[V + 1].Operands[0] == V;
    T.Transparent = N.Opcode == Op::Input || IsTarget || Asked.Recomputed ||
                    (Anonymous && !isCollective(N) && !P.Values.IsResult[V]);
    T.HasLoops = P.leader(V) == V && (!T.Transparent || P.Values.IsResult[V]);
    // One more number than loops, which stands for the tensor below them.
    I.FirstLoop.push_back(Loops);
    if (!T.HasLoops)
      continue;
    I.Order.push_back(V);
    Loops += P.domain(V).loops().size() + 1;
    if (Error Err = I.classifyLoops(V))
      return Err;
    if (Error Err = I.findReads(V))
      return Err;
  }
  if (I.resolveBroadcasts())
    return build(P);
  I.FirstLoop.push_back(Loops);
  I.Same.grow(Loops);
  if (Error Err = I.inlineAll())
    return Err;
  if (Error Err = I.chooseModes())
    return Err;
  return std::move(I.G);
}
