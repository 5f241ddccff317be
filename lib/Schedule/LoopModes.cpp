//===- LoopModes.cpp - What each loop does, and how it runs ---------------===//
#include "Inliner.h"
#include "llvm/ADT/DenseSet.h"

using namespace weft;

/// The most elements that a thread keeps of a tensor with serial loops.
constexpr int64_t MaxRegisters = 256;

/// Whether rfactor has made \p L an axis of the partial result, or the loop
/// that it was merged from.
static bool isLeftOver(const LoopDomain &Domain, const Nest::Loop &L,
                       ArrayRef<int64_t> Reduced) {
  auto Mentions = [&](bool Repeats) {
    return L.Coordinate.mentions([&](const Atom &A) {
      return A.Kind == Atom::Variable &&
             Domain.nest().findBase(A.Id)->Repeats.has_value() == Repeats;
    });
  };
  auto Reduces = [&](int64_t Axis) {
    return L.dependsOn(Domain.axes()[Axis].Bases);
  };
  return Domain.inLoops(L.Coordinate) == L.variable() &&
         (!Mentions(/*Repeats=*/false) ||
          (Mentions(/*Repeats=*/true) && llvm::none_of(Reduced, Reduces)));
}

/// Finds the loops along which \p V varies, and those that it reduces or scans.
Error Inliner::classifyLoops(ValueId V) {
  const Node &N = F[V];
  LoopGraph::Tensor &T = G.Tensors[V];
  const LoopDomain &Domain = P.domain(V);
  bool Reduces = N.Opcode == Op::Reduce,
       Combines = Reduces || N.Opcode == Op::Scan || N.Opcode == Op::Sort;
  AxisList Combined = Combines ? N.Axes : AxisList();
  Shape Root = rootShape(F.Nodes, V), Index = Domain.index();
  bool Stored = false;
  for (ValueId Other = V; Other < (Combines ? F.size() : V + 1); ++Other)
    Stored |= F.IsResult[Other] && P.leader(Other) == V;
  for (auto [Axis, Map] : llvm::enumerate(Domain.axes()))
    if ((Stored || llvm::is_contained(Combined, int64_t(Axis))) &&
        !Domain.covers(Map, Root[Axis]))
      return refuseTensor(P, V,
                          "needs all of its axis " + Twine(Axis) +
                              ", which its loops do not cover");

  T.Reduced = Combines ? findReducedLoops(Domain, Combined)
                       : ReducedLoops{SmallVector<bool, 8>(loops(V).size())};
  T.Varies.assign(loops(V).size(), false);
  SmallVector<bool, 8> OfReducedAxes = T.Reduced.IsReduced;
  for (auto [Axis, I] : llvm::enumerate(Index)) {
    bool Kept = !llvm::is_contained(Combined, int64_t(Axis));
    Expr Position = Domain.inLoops(I);
    for (auto [At, L] : llvm::enumerate(loops(V))) {
      if ((Reduces && !Kept) || !Position.mentions(L.variable()))
        continue;
      T.Varies[At] = true;
      if (Kept && OfReducedAxes[At] && !isLeftOver(Domain, L, Combined))
        return refuseTensor(
            P, V, "mixes reduced and kept axes in its axis " + Twine(At));
      T.Reduced.IsReduced[At] &= !Kept;
    }
  }

  // Where align has shifted the kept loops, an element's index does not say
  // which thread has it.
  for (int64_t Axis : Combined)
    for (auto [At, L] : llvm::enumerate(loops(V)))
      if (Reduces && !Stored && T.Varies[At] &&
          L.dependsOn(Domain.axes()[Axis].Bases))
        return refuseTensor(P, V,
                            "has its axis " + Twine(At) +
                                " shifted by a reduced one, so only a later "
                                "kernel can read it; rfactor and defer it");
  return checkKinds(V);
}

Error Inliner::checkKinds(ValueId V) {
  bool Reduces = F[V].Opcode == Op::Reduce;
  for (auto [At, L] : llvm::enumerate(loops(V))) {
    if (L.Kind >= LoopKind::Cluster && !L.Extent.isConstant())
      return refuseTensor(P, V,
                          "has the extent " + L.Extent.str() + " on its " +
                              nameOf(L.Kind) + " axis " + Twine(At) +
                              ", and no bound for it; add assume(... <= n)",
                          L.Where);
    if (G.Tensors[V].Reduced.IsReduced[At] &&
        (L.Kind == LoopKind::Grid || (!Reduces && L.Kind == LoopKind::Cluster)))
      return refuseTensor(
          P, V,
          "cannot combine its axis " + Twine(At) + " across blocks" +
              (Reduces
                   ? "; rfactor the other axes and defer it to a second kernel"
                   : ""),
          L.Where);
    // A sorting network has no loop, and holds its items in registers.
    if (F[V].Opcode == Op::Sort && G.Tensors[V].Reduced.IsReduced[At] &&
        L.Kind == LoopKind::Serial && !L.Extent.isConstant())
      return refuseTensor(P, V,
                          "sorts along its serial axis " + Twine(At) +
                              ", whose extent " + L.Extent.str() +
                              " is no constant; bound it and parallelize it");
  }
  return interchange(V);
}

/// This is the pass `interchange`. Accumulators live in registers, so the kept
/// loops inside a reduced loop must be unrolled. If they are too long for that,
/// they move outside it.
Error Inliner::interchange(ValueId V) {
  constexpr int64_t MaxAccumulators = 32;
  ArrayRef<bool> IsReduced = G.Tensors[V].Reduced.IsReduced;
  bool Inside = false;
  Expr Accumulators = 1;
  SmallVector<unsigned> Inner;
  for (auto [At, L] : llvm::enumerate(loops(V))) {
    if (L.Kind != LoopKind::Serial)
      continue;
    Inside |= IsReduced[At];
    if (Inside && !IsReduced[At] && L.Extent != 1) {
      Inner.push_back(At);
      Accumulators = Accumulators * L.Extent;
    }
  }
  bool Disabled =
      llvm::is_contained(llvm::make_first_range(P.Disabled), "interchange");
  if (Disabled && !Accumulators.isConstant())
    return refuseTensor(P, V,
                        "would need " + Accumulators.str() +
                            " accumulators without the pass interchange");
  if (Disabled || (Accumulators.isConstant() &&
                   Accumulators.constant() <= MaxAccumulators)) {
    for (unsigned At : Inner)
      ToUnroll.push_back({V, At});
    return Error::success();
  }
  AxisList Moved = axisRange(0, loops(V).size());
  std::stable_partition(Moved.begin(), Moved.end(),
                        [&](int64_t At) { return !IsReduced[At]; });
  P.domain(V).reorder(Moved);
  P.Tensors[V].Interchanged = true;
  return classifyLoops(V);
}

/// Whether \p V must run all iterations of its loop \p At.
bool Inliner::needsLoop(ValueId V, unsigned At) {
  // A matrix instruction gives all four sums, and runs over the depth itself.
  if (unsigned Which = tileLoop(V, At))
    return Which != LoopGraph::Depth;
  // A dropped loop runs iteration 0, which must be the one that stores.
  Expr First = loops(V)[At].Coordinate.substitute([&](const Atom &A) {
    bool IsClone = A.Kind == Atom::Variable && P.domain(V).isClone(A.Id);
    return IsClone ? std::optional(Expr(0)) : std::nullopt;
  });
  return G.Tensors[V].Varies[At] || G.Tensors[V].Reduced.IsReduced[At] ||
         First != 0;
}

/// The unrolled points of \p V, if the classes \p Also were unrolled too.
int64_t Inliner::countPoints(ValueId V, ArrayRef<unsigned> Also) {
  Expr Points = 1;
  for (unsigned Id : G.Tensors[V].Classes)
    if (G.Classes[Id].Mode == Class::Unrolled || llvm::is_contained(Also, Id))
      Points = Points * G.Classes[Id].Loop.Extent;
  return Points.isConstant() ? Points.constant() : Expr::Infinity;
}

/// A register has no address, so the loops that pick one of \p V's are
/// unrolled, if they are short enough.
void Inliner::unrollForRegisters(ValueId V) {
  const LoopGraph::Tensor &T = G.Tensors[V];
  SmallVector<unsigned> Wanted;
  auto Fits = [&](ValueId Of, auto Picks) {
    size_t Before = Wanted.size();
    for (auto [At, Id] : llvm::enumerate(G.Tensors[Of].Classes))
      if (At >= T.Position && G.Classes[Id].Mode == Class::Looped && Picks(At))
        Wanted.push_back(Id);
    return countPoints(Of, ArrayRef(Wanted).drop_front(Before)) <= MaxRegisters;
  };
  bool Possible = Fits(V, [&](unsigned At) { return T.Varies[At]; });
  for (ValueId Reader : T.Readers)
    Possible &= Fits(Reader, [&](unsigned At) {
      return llvm::any_of(
          G.Tensors[Reader].Reads, [&](const LoopClasses::Read &R) {
            return R.Producer == V && llvm::any_of(R.Index, [&](const Expr &E) {
                     return P.domain(Reader).inLoops(E).mentions(
                         loops(Reader)[At].variable());
                   });
          });
    });
  // Other tensors may be inlined in these loops.
  if (!Possible || Wanted.empty() || llvm::any_of(Order, [&](ValueId Other) {
        return countPoints(Other, Wanted) > LoopGraph::MaxPoints;
      }))
    return;
  for (unsigned Id : Wanted)
    G.Classes[Id].Mode = Class::Unrolled;
}

Error Inliner::chooseModes() {
  G.Classes.resize(G.Ids.size());
  for (ValueId V : Order)
    for (auto [At, L] : llvm::enumerate(loops(V))) {
      G.Tensors[V].Classes.push_back(
          G.Ids.classOf(LoopClasses::Loop, G.Ids.axis(V, At)));
      bool InThread = L.Kind == LoopKind::Serial || L.Kind >= LoopKind::Unroll;
      classOf(V, At) = {L, InThread ? Class::Dropped : Class::Parallel};
    }
  for (ValueId V : Order)
    for (auto [At, L] : llvm::enumerate(loops(V)))
      if (classOf(V, At).Mode == Class::Dropped && L.Extent.max() > 1 &&
          needsLoop(V, At))
        classOf(V, At).Mode =
            L.Kind == LoopKind::Serial ? Class::Looped : Class::Unrolled;
  // A class takes its variable from one member. Where another member has that
  // same variable in an outer class, the inner loop would hide it.
  for (ValueId V : Order) {
    llvm::SmallDenseSet<unsigned> Bound;
    for (unsigned Id : G.Tensors[V].Classes)
      if (Class &C = G.Classes[Id];
          C.Mode == Class::Looped && !Bound.insert(C.Loop.Id).second)
        C.Loop.Id = P.NextId++;
  }
  for (ValueId V : Order)
    for (auto [At, IsSorted] : llvm::enumerate(G.Tensors[V].Reduced.IsReduced))
      if (F[V].Opcode == Op::Sort && IsSorted)
        ToUnroll.push_back({V, At});
  for (auto [V, At] : ToUnroll)
    if (classOf(V, At).Mode == Class::Looped)
      classOf(V, At).Mode = Class::Unrolled;
  for (ValueId V : Order)
    if (!G.Tensors[V].Readers.empty() && !P.Tensors[V].isInMemory())
      unrollForRegisters(V);

  for (ValueId V : Order)
    if (int64_t Points = countPoints(V); Points > LoopGraph::MaxPoints)
      return refuseTensor(P, V,
                          "has " + Twine(Points) +
                              " unrolled points; the limit is " +
                              Twine(LoopGraph::MaxPoints));
  return Error::success();
}
