//===- PartContext.cpp - What the lowering of a part is given -------------===//
#include "PartContext.h"

using namespace weft;
using namespace weft::lower;

Expr PartContext::extentOf(ValueId V, LoopKind Kind) const {
  Expr Total = 1;
  for (const Nest::Loop &L : P.domain(V).loops())
    if (L.Kind == Kind)
      Total = Total * L.Extent;
  return Total;
}

PartContext::PartContext(KernelBuilder &K, Part &P, const LoopGraph &Loops,
                         const StorageNeeds &Needs)
    : K(K), P(P), F(P.Values), Loops(Loops), Needs(Needs), Clusters(1),
      Thread(Expr::variable(ir::ThreadId, K.Code.Threads)),
      Rank(Expr::variable(ir::RankId, K.Code.Cluster)) {
  for (ValueId V = 0; V < F.size(); ++V) {
    if (!Loops.Tensors[V].HasLoops)
      continue;
    Expr Own = extentOf(V, LoopKind::Grid);
    Clusters = Clusters == 1 ? Own : maximum(Clusters, Own);
    if (F.IsResult[V] || isCollective(F[V]))
      for (const Expr &Extent : rootShape(F.Nodes, V))
        if (K.S.sizes().mayBeEmpty(Extent) &&
            !llvm::is_contained(MaybeEmpty, Extent))
          MaybeEmpty.push_back(Extent);
  }
  Cluster = Expr::variable(ir::ClusterId, Clusters);
}

bool PartContext::isOnHost(ValueId V) const {
  return bufferOf(V).Place == Buffer::Input &&
         K.S.graph().Inputs[bufferOf(V).Index].OnHost;
}

bool PartContext::hasStorage(ValueId V) const {
  return !Loops.Tensors[V].Transparent &&
         (Needs.Copied.contains(V) || P.Tensors[V].isInMemory());
}

bool PartContext::canFetch(ValueId V) const {
  return F.copiesInput(V) && !F.IsResult[V] && !isOnHost(F[V].Operands[0]);
}

bool PartContext::isPrefetched(ValueId V) const {
  return P.Tensors[V].Prefetched && canFetch(V) &&
         llvm::any_of(Loops.Tensors[V].Classes,
                      [&](unsigned Id) { return isLooped(Id); });
}

bool PartContext::isFetched(ValueId V) const {
  return isPrefetched(V) ||
         (P.Tensors[V].Place == Memory::Shared && canFetch(V));
}

void PartContext::requireNoSurplus(MaybePredicate &When, ValueId V,
                                   LoopKind Kind) const {
  Expr Extent = extentOf(V, Kind);
  // A symbolic grid's range may not show that it has a block at all.
  if (Kind != LoopKind::Grid || Extent != Clusters)
    requireBelow(When,
                 Kind == LoopKind::Thread ? Thread
                 : Kind == LoopKind::Grid ? Cluster
                                          : Rank,
                 Extent);
}
