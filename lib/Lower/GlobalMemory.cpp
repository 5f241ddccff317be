//===- GlobalMemory.cpp - Loads of inputs and stores of results -----------===//
#include "GlobalMemory.h"
#include "weft/IdModel/Dependence.h"

using namespace weft;
using namespace weft::lower;

ir::Access GlobalMemory::access(ValueId V, ArrayRef<Expr> Index,
                                const MaybePredicate &When, bool Writes) {
  ValueId Origin = F.Origin[V];
  return {K.parameter({LaunchArgument::Address, K.BufferOf[Origin]}, Writes),
          dot(Index, K.S.strides(Origin)),
          {ir::orNever(When)}};
}

ir::Access GlobalMemory::source(ValueId V, const Element &E) {
  ir::Access From = access(V, E.Index, E.Exists, /*Writes=*/false);
  K.Code.Parameters[From.Buffer].Streamed |= P.Tensors[V].Streamed;
  if (E.Exists && bufferOf(V).Place == Buffer::Input)
    Loads.push_back({From, B.stretch(), V});
  return From;
}

void GlobalMemory::store(ValueId V, PointId At, Value Content,
                         llvm::function_ref<Shape()> Target) {
  const Node &N = F[V];
  const LoopDomain &Domain = P.domain(V);
  const ReducedLoops &Reduced = loopsOf(V).Reduced;
  const Element &E = Points.ownElement(V, At);
  const Point &Here = Points[At];
  SmallVector<Condition> Unique =
      N.Opcode == Op::Reduce ? Reduced.Rest : Domain.uniqueness();

  // Of the points that have this element, one stores it.
  MaybePredicate When = Predicate();
  for (const Condition &C : Unique)
    if (C.Kind == Condition::Zero)
      require(When, Here.evaluate(C));
  for (auto [I, L] : llvm::enumerate(Domain.loops()))
    if (N.Opcode == Op::Reduce && Reduced.IsReduced[I] &&
        (L.Kind == LoopKind::Thread || L.Kind == LoopKind::Cluster))
      require(When, Condition::equal(Here.Loops[I], 0));
  for (LoopKind Kind : {LoopKind::Grid, LoopKind::Cluster, LoopKind::Thread})
    requireNoSurplus(When, V, Kind);
  if (!When || !E.Exists)
    return;
  bool Repeated = !When->empty(), Scatters = N.Opcode == Op::Scatter;
  for (const Condition &C : Unique)
    require(When, Here.evaluate(C));
  for (const Condition &C : *E.Exists)
    require(When, C);

  Shape Index = Scatters ? Target() : resultIndex(F.Nodes, V, E.Index);
  if (Scatters)
    for (auto [I, Extent] : llvm::zip_equal(Index, N.Extents))
      requireBelow(When, I, Extent);
  if (!When)
    return;
  ir::Access To = access(V, Index, When, /*Writes=*/true);
  if (!Scatters && overwritesInput(V))
    Updates.push_back({To, B.stretch(), V, Repeated});
  B.addEffect(ir::Store{To, N.Type, Scatters ? N.Combine : Combiner::Replace},
              Content);
}

/// Whether every iteration of some loop, idle or not, writes the same slots of
/// \p V.
bool GlobalMemory::isRewritten(ValueId V) const {
  const LoopGraph::Tensor &T = loopsOf(V);
  for (auto [At, Id] : llvm::enumerate(T.Classes))
    if (hasStorage(V) && isLooped(Id) && !T.Varies[At] &&
        !T.Reduced.IsReduced[At])
      return true;
  return false;
}

/// An input is overwritten safely if only the thread that stores an element has
/// a use for the old one, and has loaded it by then.
bool GlobalMemory::isSafe(const InputAccess &Load, ValueId Update) const {
  bool Repeated = false, Safe = false;
  for (const InputAccess &Store : Updates)
    if (Store.At.Buffer == Load.At.Buffer) {
      Repeated |= Store.Repeated;
      Safe |= Store.At.Index == Load.At.Index && Load.Stretch <= Store.Stretch;
    }
  std::vector<bool> Depends =
      findDependents(F.Nodes, [&](ValueId V) { return V == Load.V; });
  for (ValueId V = Load.V; V < F.size(); ++V) {
    bool Escapes =
        isCollective(F[V]) || hasStorage(V) || (F.IsResult[V] && V != Update);
    Safe &= !Depends[V] || (F[V].Opcode != Op::WrapIndex &&
                            !(Repeated && Escapes) && !isRewritten(V));
  }
  return Safe;
}

/// isSafe() takes the loads of a stretch to precede its stores. Where no pass
/// puts the loads first, this puts the stores that overwrite inputs last.
void GlobalMemory::delayUpdates() {
  auto IsUpdate = [&](ir::StepId Id) {
    auto *Store = B.Result[Id].as<ir::Store>();
    return Store && llvm::any_of(Updates, [&](const InputAccess &Update) {
             return Update.At.Buffer == Store->To.Buffer;
           });
  };
  B.Result.rewriteStretches(B.Result.Body, [&](ir::Block &Stretch) {
    std::ranges::stable_partition(Stretch, std::not_fn(IsUpdate));
  });
}

void GlobalMemory::checkUpdates() {
  if (Updates.empty())
    return;
  // A load whose value is never used does no harm. Each key is a buffer and an
  // index.
  std::unordered_map<Shape, bool, ShapeHash> IsLive;
  std::vector<bool> Live = ir::findLiveSteps(B.Result);
  for (auto [Id, S] : llvm::enumerate(B.Result.Steps))
    if (auto *L = S.as<ir::Load>())
      IsLive[{L->From.Buffer, L->From.Index}] |= Live[Id];

  for (const InputAccess &Load : Loads) {
    auto Update = llvm::find_if(Updates, [&](const InputAccess &Store) {
      return Store.At.Buffer == Load.At.Buffer;
    });
    if (Update != Updates.end() &&
        IsLive.try_emplace({Load.At.Buffer, Load.At.Index}, true)
            .first->second &&
        !isSafe(Load, Update->V))
      return B.fail(Update->V, "overwrites '" + P.Tensors[Load.V].Name +
                                   "' while other threads may read it; store "
                                   "the new content from an earlier kernel");
  }
  if (!K.Code.runs(ir::Pass::IssueLoads))
    delayUpdates();
}
