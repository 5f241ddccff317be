//===- Inlining.cpp - Which loops are one loop ----------------------------===//
#include "Inliner.h"
#include "llvm/ADT/SetVector.h"
#include <unordered_set>

using namespace weft;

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
  return invalidSchedule("'" + P.Tensors[V].Name + "' " + Reason,
                         Where.Line ? Where : P.Tensors[V].Where);
}

Error Inliner::findReads(ValueId V) {
  constexpr size_t MaxVisits = 1 << 14;
  SmallVector<std::pair<ValueId, Shape>> Pending = {{V, P.domain(V).index()}};
  std::unordered_set<Shape, ShapeHash> Seen;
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
      // A piece is read only where it exists, which for equal pieces is at the
      // remainder. Its plain index would seem to reach into other tiles.
      if (N.Opcode == Op::Concatenate)
        if (const Expr &Piece = F[Operand].Extents[N.Axes[0]];
            Piece.isConstant() && Piece != 0 &&
            N.Extents[N.Axes[0]] == Piece * N.Operands.size())
          Index[N.Axes[0]] = Index[N.Axes[0]] % Piece;
      int Budget = 4096;
      for (const Expr &E : Index)
        E.fitsBudget(Budget);
      Shape Element = Index;
      Element.push_back(Operand);
      if (!Seen.insert(std::move(Element)).second)
        continue;
      if (Seen.size() > MaxVisits || Budget < 0)
        return refuseTensor(P, V, "would recompute too much");
      if (G.Tensors[Operand].Transparent) {
        Pending.push_back({Operand, std::move(Index)});
        continue;
      }
      ValueId Leader = P.leader(Operand);
      G.Tensors[V].Reads.push_back(
          {V, Leader, rootIndex(F.Nodes, Operand, Index)});
      if (!llvm::is_contained(G.Tensors[Leader].Readers, V))
        G.Tensors[Leader].Readers.push_back(V);
    }
  }
  return Error::success();
}

/// Builds the loop classes. The loops must be final by now.
void Inliner::relateReads() {
  for (ValueId V : Order)
    G.Ids.addTensor(V, P.domain(V), G.Tensors[V].Varies);
  std::vector<LoopClasses::Read *> All;
  ReadsOf.resize(F.size());
  for (ValueId V : Order)
    for (LoopClasses::Read &R : G.Tensors[V].Reads) {
      R = G.Ids.relate(V, R.Producer, R.Index);
      ReadsOf[R.Producer].push_back(All.emplace_back(&R));
    }
  G.Ids.unify(All);
}

/// Whether sharing this loop with all of \p V's readers would put two tensors
/// into one loop, although one of them needs the other's loop to have ended.
bool Inliner::wouldCycle(ValueId V, unsigned Level) {
  auto ClassOf = [&](ValueId X) {
    return G.Ids.classOf(
        LoopClasses::Loop,
        G.Ids.axis(X, std::min<size_t>(Level, loops(X).size())));
  };
  llvm::SmallSetVector<unsigned, 8> Reached;
  for (ValueId Reader : G.Tensors[V].Readers)
    Reached.insert(ClassOf(Reader));
  size_t Merged = Reached.size();
  if (Merged == 1)
    return false;
  llvm::DenseMap<unsigned, SmallVector<unsigned, 2>> Later;
  for (ValueId X : Order)
    if (X > V && G.Tensors[X].Position <= Level)
      for (ValueId Reader : G.Tensors[X].Readers)
        Later[ClassOf(X)].push_back(ClassOf(Reader));
  for (size_t I = 0; I < Reached.size(); ++I)
    for (unsigned Next : Later.lookup(Reached[I])) {
      if (llvm::is_contained(Reached.getArrayRef().take_front(Merged), Next))
        return true;
      Reached.insert(Next);
    }
  return false;
}

/// A broadcast axis can share a loop with the reader's axis that expands it. So
/// a tensor that is to be inlined takes its reader's loops, if they differ from
/// its own only on broadcast axes.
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
    Asked.adopt(Like);
    Changed = true;
  }
  return Changed;
}

Error Inliner::inlineAll() {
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
      bool Buffered = Asked.Prefetched || Asked.isInMemory();
      std::string Obstacle;
      if (Level >= loops(V).size())
        Obstacle = "it has only " + std::to_string(Level) + " axes";
      else if (F[V].Opcode == Op::Reduce && T.Reduced.IsReduced[Level])
        Obstacle = "is reduced";
      else if (T.Readers.empty() || (Buffered && Goal < 0 &&
                                     loops(V)[Level].Kind >= LoopKind::Unroll))
        Obstacle = T.Readers.empty() && Goal > 0 ? "" : "has no reader";
      else if (auto *Other =
                   llvm::find_if_not(ReadsOf[V],
                                     [&](auto *R) {
                                       return G.Ids.mayInline(*R, Level) &&
                                              !tileLoop(R->Reader, Level);
                                     });
               Other != ReadsOf[V].end())
        Obstacle = "is not the same loop in its reader '" +
                   P.Tensors[(*Other)->Reader].Name + "'";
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
      for (const LoopClasses::Read *R : ReadsOf[V])
        G.Ids.inlineLoop(*R, Level);
      T.Position = Level + 1;
      Active.push_back(V);
    }
  }
  return Error::success();
}

Expected<LoopGraph> LoopGraph::build(Part &P) {
  Inliner I{P, P.Values, {LoopClasses(P.Values.Nodes)}};
  I.G.Tensors.resize(P.Values.size());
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
    if (!T.HasLoops)
      continue;
    I.Order.push_back(V);
    if (Error Err = I.classifyLoops(V))
      return Err;
    if (Error Err = I.checkInstruction(V))
      return Err;
    if (Error Err = I.findReads(V))
      return Err;
    I.findDistinctLoops(V);
  }
  if (I.resolveBroadcasts())
    return build(P);
  I.relateReads();
  if (Error Err = I.inlineAll())
    return Err;
  if (Error Err = I.chooseModes())
    return Err;
  return std::move(I.G);
}
