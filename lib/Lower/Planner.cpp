//===- Planner.cpp - Statements and their order ---------------------------===//
#include "Planner.h"
#include "llvm/ADT/MapVector.h"

using namespace weft;
using Class = LoopGraph::Class;

Expr weft::extentOf(const LoopDomain &Domain, LoopKind Kind) {
  Expr Total = 1;
  for (const Nest::Loop &L : Domain.loops())
    if (L.Kind == Kind)
      Total = Total * L.Extent;
  return Total;
}

Planner::Planner(KernelContext &K, Part &P, const LoopGraph &Loops)
    : K(K), P(P), F(P.Values), Loops(Loops),
      Thread(Expr::variable(Step::ThreadId, K.Kernel.Block)),
      Rank(Expr::variable(Step::RankId, K.Kernel.Cluster)) {}

void Planner::requireNoSurplus(std::optional<Predicate> &When, ValueId V,
                               LoopKind Kind) {
  // A symbolic grid's range may not show that it has a block at all.
  if (Kind == LoopKind::Grid &&
      extentOf(P.domain(V), Kind) == Now.Plan.Clusters)
    return;
  requireBelow(When,
               Kind == LoopKind::Thread ? Thread
               : Kind == LoopKind::Grid ? Cluster
                                        : Rank,
               extentOf(P.domain(V), Kind));
}

void Planner::store(ValueId V, PointId At, StepId Value) {
  const Node &N = F[V];
  const LoopDomain &Domain = P.domain(V);
  const ReducedLoops &Reduced = Loops.Tensors[P.leader(V)].Reduced;
  const Element &E = element(ownIndex(V), At);
  const Point &Here = Points[At];

  // Of the points that have this element, one stores it.
  std::optional<Predicate> When = Predicate();
  for (const Condition &C :
       N.Opcode == Op::Reduce ? Reduced.Rest : Domain.uniqueness())
    if (C.Kind == Condition::Zero)
      require(When, Here.evaluate(C));
  for (auto [I, L] : llvm::enumerate(Domain.loops()))
    if (N.Opcode == Op::Reduce && Reduced.IsReduced[I] &&
        (L.Kind == LoopKind::Thread || L.Kind == LoopKind::Cluster))
      require(When, Condition::equal(Here.Loops[I], 0));
  for (LoopKind Kind : {LoopKind::Grid, LoopKind::Cluster, LoopKind::Thread})
    requireNoSurplus(When, V, Kind);
  if (!When)
    return;
  bool Repeated = !When->empty();
  for (const Condition &C :
       N.Opcode == Op::Reduce ? Reduced.Rest : Domain.uniqueness())
    require(When, Here.evaluate(C));
  for (const Condition &C : *E.Exists)
    require(When, C);

  Shape Index = resultIndex(F.Nodes, V, E.Index);
  if (N.Opcode == Op::Scatter) {
    IndexId Target = mapIndex(V, 0, ownIndex(V), At);
    Index = element(Target, At).Index;
    for (auto [I, Extent] : llvm::zip_equal(Index, N.Extents))
      requireBelow(When, I, Extent);
  }
  if (!When)
    return;
  Step S = globalAccess(Step::Store, V, Index, *When);
  S.Operands = {Value};
  if (N.Opcode == Op::Scatter)
    S.Join = N.Join;
  else if (K.Buffers[K.BufferOf[F.Origin[V]]].Place == Buffer::Input)
    Now.Updates.push_back({S.Buffer, S.Index, Now.Stretch, V, Repeated});
  add(std::move(S));
}

/// Hands \p V's element at \p At to its readers, and to memory.
void Planner::publish(ValueId V, PointId At, StepId Value) {
  if (hasStorage(V))
    write(V, At, Value);
  if (F.IsResult[V])
    store(V, At, Value);
  remember(V, element(ownIndex(V), At), Value);
}

void Planner::emitStatement(ValueId V) {
  Now.Current = V;
  if (F[V].Opcode == Op::Reduce)
    return accumulate(V);
  if (F[V].Opcode == Op::Scan)
    return scan(V);
  if (isFetched(V)) {
    const Scope &Loop = Now.Scopes.back();
    if (!P.Tensors[V].Prefetched)
      return fetch(V, nullptr, 0);
    // A batch of their own spares this iteration's copies the wait for the
    // next's.
    if (hasStorage(V) && llvm::any_of(Now.Storages, [&](auto &Entry) {
          return Entry.second.Copying && Entry.second.Batch == Now.Batches &&
                 !P.Tensors[Entry.first].Prefetched;
        }))
      await(2);
    return fetch(V, &Loop, Loop.Variable + 1);
  }
  if (isLazy(V))
    return;
  IndexId Own = ownIndex(V);
  for (PointId At : points(V)) {
    const Element &E = element(Own, At);
    // Idle points of a reader may read the slots of idle points.
    if (!E.Exists && hasStorage(V))
      write(V, At, constant(F[V].Type, 0));
    if (!E.Exists)
      continue;
    std::optional<StepId> Value = recall(V, E);
    if (!Value)
      Value = F[V].Opcode == Op::Scatter ? operand(V, 1, Own, At)
                                         : compute(V, Own, At);
    publish(V, At, *Value);
  }
}

void Planner::emitLoop(ArrayRef<const Item *> Items, size_t Depth) {
  const Nest::Loop &L = Loops.Classes[Items[0]->Loops[Depth]].Loop;
  Scope Body{Now.NextScope++, L.variable(), L.Extent};
  bool Copies = false;
  for (const Item *I : Items) {
    Now.Current = I->V;
    for (const LoopGraph::Read &R : Loops.Tensors[I->V].Reads)
      for (auto &[V, Held] : Now.Storages)
        if (P.leader(V) == R.Of)
          settle(V);
    if (P.Tensors[I->V].Prefetched && I->Loops.size() == Depth + 1) {
      fetch(I->V, &Body, 0);
      Copies |= hasStorage(I->V);
    }
    if (!I->Finish && carries(I->V, Depth)) {
      State Start = identity(I->V);
      for (size_t Group = groupPoints(I->V).size(); Group--;)
        carried(I->V, Group, &Start);
    }
  }
  if (Copies)
    await(1);

  add({.Kind = Step::Begin, .Index = L.variable(), .Other = L.Extent});
  Now.Scopes.push_back(std::move(Body));
  emitLevel(Items, Depth + 1);
  awaitUnread(Depth + 1);
  // The next iteration overwrites what other threads may still be reading.
  if (llvm::any_of(Now.Storages, [&](auto &Entry) {
        return Entry.second.InUse && Entry.second.Depth > Depth;
      }))
    barrier();
  Now.Scopes.pop_back();
  add({Step::End});
}

/// Emits items that share their first \p Depth loops. Whatever can run does so
/// before the threads exchange anything, so that reductions share exchanges.
void Planner::emitLevel(ArrayRef<const Item *> Items, size_t Depth) {
  constexpr unsigned NoLoop = INT32_MAX;
  llvm::DenseMap<ValueId, unsigned> Unfinished;
  for (const Item *I : Items)
    ++Unfinished[I->V];
  SmallVector<const Item *> Left(Items);
  auto Loop = [&](const Item *I) {
    return I->Loops.size() > Depth ? I->Loops[Depth] : NoLoop;
  };
  auto IsReady = [&](const Item *I) {
    return I->Finish ? Unfinished[I->V] == 1
                     : llvm::none_of(Loops.Tensors[I->V].Reads,
                                     [&](const LoopGraph::Read &R) {
                                       return Unfinished.lookup(R.Of);
                                     });
  };
  auto EmitPlain = [&](auto Wanted) {
    size_t Before = Left.size();
    llvm::erase_if(Left, [&](const Item *I) {
      if (Loop(I) != NoLoop || I->Finish || !Wanted(I->V) || !IsReady(I))
        return false;
      emitStatement(I->V);
      --Unfinished[I->V];
      return true;
    });
    return Left.size() < Before;
  };
  auto Take = [&](auto Wanted) {
    SmallVector<const Item *> Taken;
    llvm::copy_if(Left, std::back_inserter(Taken), Wanted);
    llvm::erase_if(Left,
                   [&](const Item *I) { return llvm::is_contained(Taken, I); });
    for (const Item *I : Taken)
      --Unfinished[I->V];
    return Taken;
  };
  auto IsUpdate = [&](ValueId V) {
    return F.IsResult[V] &&
           K.Buffers[K.BufferOf[F.Origin[V]]].Place == Buffer::Input;
  };

  EmitPlain(
      [&](ValueId V) { return isFetched(V) && !P.Tensors[V].Prefetched; });
  EmitPlain([&](ValueId V) { return isFetched(V) || hasStorage(V); });
  while (!Left.empty() && !Failure) {
    if (EmitPlain([&](ValueId V) { return !IsUpdate(V); }))
      continue;
    // Loops that wait for nothing and have the same variable run as one.
    llvm::DenseMap<ValueId, unsigned> LastLoop;
    llvm::MapVector<unsigned, bool> Ready;
    for (const Item *I : Left)
      LastLoop[I->V] = Loop(I);
    for (const Item *I : Left) {
      bool &Free = Ready.try_emplace(Loop(I), Loop(I) != NoLoop).first->second;
      for (const LoopGraph::Read &R : Loops.Tensors[I->V].Reads)
        Free &= LastLoop.lookup_or(R.Of, Loop(I)) == Loop(I);
    }
    if (auto *First =
            llvm::find_if(Ready, [](auto &Entry) { return Entry.second; });
        First != Ready.end()) {
      emitLoop(Take([&](const Item *I) {
                 return Ready.lookup(Loop(I)) &&
                        Loops.Classes[Loop(I)].Loop.Id ==
                            Loops.Classes[First->first].Loop.Id;
               }),
               Depth);
      continue;
    }
    SmallVector<ValueId> Reductions;
    for (const Item *I : Take([&](const Item *I) {
           return I->Finish && Loop(I) == NoLoop && IsReady(I);
         }))
      Reductions.push_back(I->V);
    if (!Reductions.empty())
      exchange(Reductions);
    else if (!EmitPlain(IsUpdate))
      fail(Left[0]->V, "waits for a loop that it is inlined in");
  }
}

/// An input is overwritten safely if only the thread that stores an element has
/// a use for the old one, and has loaded it by then.
void Planner::checkUpdates() {
  if (Now.Updates.empty())
    return;
  ArrayRef<Step> Steps = Now.Plan.Steps;
  std::vector<bool> Used(Steps.size());
  llvm::DenseSet<uint64_t> Unused;
  auto Key = [](unsigned Buffer, const Expr &Address) {
    return mixHash(Buffer, Address.hash()) >> 1;
  };
  for (StepId Id = Steps.size(); Id--;)
    if (Used[Id] || Steps[Id].Kind >= Step::Set ||
        Steps[Id].Kind == Step::Position)
      for (StepId Operand : Steps[Id].Operands)
        Used[Operand] = true;
  for (bool IsUsed : {false, true})
    for (auto [Id, S] : llvm::enumerate(Steps))
      if (S.Kind == Step::Load && Used[Id] == IsUsed)
        IsUsed ? void(Unused.erase(Key(S.Buffer, S.Index)))
               : void(Unused.insert(Key(S.Buffer, S.Index)));

  for (const Access &Load : Now.Loads) {
    auto Same = [&](const Access &Store) {
      return Store.Buffer == Load.Buffer;
    };
    auto First = llvm::find_if(Now.Updates, Same);
    if (First == Now.Updates.end() ||
        Unused.contains(Key(Load.Buffer, Load.Address)))
      continue;
    bool Repeated = llvm::any_of(Now.Updates, [&](const Access &Store) {
      return Same(Store) && Store.Repeated;
    });
    bool Safe = llvm::any_of(Now.Updates, [&](const Access &Store) {
      return Same(Store) && Store.Address == Load.Address &&
             Load.Stretch <= Store.Stretch;
    });
    std::vector<bool> Depends(F.size());
    for (ValueId V = Load.V; V < F.size(); ++V) {
      Depends[V] = V == Load.V || llvm::any_of(F[V].Operands, [&](ValueId O) {
                     return Depends[O];
                   });
      bool Escapes = isCollective(F[V]) || hasStorage(V) ||
                     (F.IsResult[V] && V != First->V);
      Safe &= !Depends[V] || (F[V].Opcode != Op::WrapIndex &&
                              !(Repeated && Escapes) && !isRewritten(V));
    }
    if (!Safe)
      return fail(First->V, "overwrites '" + P.Tensors[Load.V].Name +
                                "' while other threads may read it; store the "
                                "new content from an earlier kernel");
  }
}

void Planner::describePlacements() {
  for (ValueId V = 0; V < F.size(); ++V) {
    const LoopGraph::Tensor &T = Loops.Tensors[P.leader(V)];
    const ScheduledTensor &Asked = P.Tensors[V];
    if (F[V].Opcode == Op::Input || (T.Transparent && !Asked.Recomputed) ||
        (F.IsResult[V] && T.Readers.empty() && F[V].Opcode != Op::Reduce))
      continue;
    Expr Elements = 1;
    for (auto [At, Id] : llvm::enumerate(T.Classes))
      if (const Class &C = Loops.Classes[Id];
          At >= T.Position && T.Varies[At] && C.Mode != Class::Parallel)
        Elements = Elements * C.Loop.Extent;
    auto Held = Now.Storages.find(V);
    bool InMemory = Held != Now.Storages.end();
    bool IsCopy = InMemory && !Asked.Place && !T.Readers.empty();
    if (InMemory)
      K.Placements.push_back({Asked.Name + (IsCopy ? ".copy" : ""),
                              Held->second.Buffer == Step::Shared
                                  ? Memory::Shared
                                  : Memory::Global,
                              Held->second.Size, false});
    if (!InMemory || IsCopy)
      K.Placements.push_back(
          {Asked.Name, Memory::Register, Elements, T.Transparent});
  }
}

Error Planner::run() {
  Expr Clusters = 1;
  std::vector<Item> Items;
  for (ValueId V = 0; V < F.size(); ++V) {
    const LoopGraph::Tensor &T = Loops.Tensors[V];
    if (!T.HasLoops)
      continue;
    Expr Own = extentOf(P.domain(V), LoopKind::Grid);
    Clusters = Clusters == 1 ? Own : maximum(Clusters, Own);
    if (F.IsResult[V] || isCollective(F[V]))
      for (const Expr &Extent : rootShape(F.Nodes, V))
        if (K.S.sizes().mayBeEmpty(Extent) &&
            !llvm::is_contained(Gates, Extent))
          Gates.push_back(Extent);
    Item Statement{V, false}, Finish{V, true};
    for (auto [At, Id] : llvm::enumerate(T.Classes)) {
      if (Loops.Classes[Id].Mode != Class::Looped)
        continue;
      if (!T.Reduced.IsReduced[At] &&
          Finish.Loops.size() == Statement.Loops.size())
        Finish.Loops.push_back(Id);
      Statement.Loops.push_back(Id);
      if (P.Tensors[V].Prefetched && At >= T.Position)
        return refuseTensor(
            P, V,
            "can be prefetched only if it is inlined in its serial axis " +
                llvm::Twine(At));
    }
    if (Statement.Loops.empty())
      P.Tensors[V].Prefetched = false;
    if (Error Err = checkPrefetch(V))
      return Err;
    Items.push_back(Statement);
    if (F[V].Opcode == Op::Reduce)
      Items.push_back(Finish);
  }
  Cluster = Expr::variable(Step::ClusterId, Clusters);

  size_t Parameters = K.Arguments.size(), Scratch = K.Scratch.size();
  do {
    Again = false;
    Failure.reset();
    K.Arguments.resize(Parameters);
    K.Kernel.Parameters.resize(Parameters);
    K.Scratch.resize(Scratch);
    Now = {{Clusters}};
    emitLevel(llvm::to_vector(llvm::make_pointer_range(std::as_const(Items))),
              0);
    awaitUnread(0);
  } while (Again);
  checkUpdates();
  if (Now.SharedBytes > K.T.sharedPerBlock())
    fail(Now.Storages.empty() ? Now.Current : Now.Storages.rbegin()->first,
         "brings the block to " + llvm::Twine(Now.SharedBytes) +
             " bytes of shared memory; the target has " +
             llvm::Twine(K.T.sharedPerBlock()));
  if (Failure)
    return makeError(Failure->Code, Failure->Message, Failure->Where);
  describePlacements();
  K.Kernel.SharedBytes =
      std::max<uint64_t>(K.Kernel.SharedBytes, Now.SharedBytes);
  for (const Expr &Extent : Gates)
    Now.Plan.Clusters = Now.Plan.Clusters * minimum(Extent, 1);
  K.Kernel.Parts.push_back(std::move(Now.Plan));
  return Error::success();
}
