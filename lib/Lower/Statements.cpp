//===- Statements.cpp - The order of statements and loops -----------------===//
#include "Collectives.h"
#include "MaskBounds.h"
#include "llvm/ADT/MapVector.h"

using namespace weft;
using namespace weft::lower;

namespace {
/// A tensor's statement, or the end of a reduction.
struct Item {
  ValueId V;
  bool Finishes;
  SmallVector<unsigned, 4> Loops; ///< The classes that really loop.
};
using ItemList = SmallVector<const Item *>;

/// One attempt at the steps of a part.
class Attempt : AttemptContext {
public:
  explicit Attempt(const AttemptContext &Context) : AttemptContext(Context) {}
  /// Gives the needs that it has found.
  const StorageNeeds &run(const ItemList &Items) {
    emitLevel(Items, 0);
    Tiles.finishBody();
    Storage.finishBody(0);
    return Storage.Found;
  }
  /// Adds the steps to the kernel.
  Error commit();

private:
  GlobalMemory Global{*this};
  SharedStorage Storage{*this};
  Evaluator Values{*this, Storage, Global};
  TileRings Tiles{*this, Storage, Global};
  Collectives Combines{*this, Storage, Values, Tiles};
  bool Bounded = false; ///< Whether a mask has shortened a loop.

  void emitStatement(const Item &I);
  void emitLoop(const ItemList &Items, size_t Depth);
  ItemList findReadyLoop(const ItemList &Left, size_t Depth) const;
  void emitLevel(ItemList Left, size_t Depth);
  void describe(ValueId V);
};
} // namespace

void Attempt::emitStatement(const Item &I) {
  ValueId V = B.Current = I.V;
  if (F[V].Opcode == Op::Reduce) {
    Combines.accumulate(V);
  } else if (F[V].Opcode == Op::Scan) {
    Combines.scan(V);
  } else if (F[V].Opcode == Op::Sort) {
    Combines.sort(V);
  } else if (isPrefetched(V)) {
    if (hasStorage(V))
      Storage.closeCurrentCopies();
    const Nest::Loop &Innermost = Loops.Classes[I.Loops.back()].Loop;
    Values.fetch(V, &Innermost, Innermost.variable() + 1);
  } else if (isFetched(V)) {
    Values.fetch(V, nullptr, 0);
  } else {
    Values.evaluate(V);
  }
}

void Attempt::emitLoop(const ItemList &Items, size_t Depth) {
  const Nest::Loop &L = Loops.Classes[Items[0]->Loops[Depth]].Loop;
  bool Copies = false;
  for (const Item *I : Items) {
    B.Current = I->V;
    // One wait before the loop saves a wait in each iteration.
    for (const LoopClasses::Read &R : Loops.Tensors[I->V].Reads)
      Storage.makeTupleReadable(R.Producer);
    if (isPrefetched(I->V) && I->Loops.size() == Depth + 1) {
      Values.fetch(I->V, &L, 0);
      Copies |= hasStorage(I->V);
    }
    if (!I->Finishes)
      Combines.initialize(I->V, Depth);
  }
  if (Copies)
    Storage.awaitCopies(1);

  std::pair<Expr, Expr> Range(0, L.Extent);
  auto Inside = llvm::map_to_vector(Items, [](const Item *I) { return I->V; });
  // An exchange within the cluster counts its rounds from 0.
  auto Exchanges = [&](const Item *I) {
    for (auto [At, Own] : llvm::enumerate(P.domain(I->V).loops()))
      if (Own.Kind == LoopKind::Cluster && loopsOf(I->V).Reduced.IsReduced[At])
        return I->Finishes;
    return false;
  };
  if (!Depth && K.Code.runs(ir::Pass::Skip) && llvm::none_of(Items, Exchanges))
    Range = boundByMasks(*this, Values, Items[0]->Loops[0], Inside);
  Bounded |= Range != std::pair<Expr, Expr>(0, L.Extent);
  B.beginLoop(L.variable(), Range.first, Range.second);
  Values.enterLoop();
  emitLevel(Items, Depth + 1);
  Tiles.finishBody();
  Storage.finishBody(Depth + 1);
  Values.leaveLoop();
  B.endLoop();
}

/// The items of the first loop at \p Depth that waits for nothing in \p Left.
/// Other such loops with the same variable run as one with it.
ItemList Attempt::findReadyLoop(const ItemList &Left, size_t Depth) const {
  constexpr unsigned NoLoop = INT32_MAX;
  auto LoopOf = [&](const Item *I) {
    return I->Loops.size() > Depth ? I->Loops[Depth] : NoLoop;
  };
  llvm::DenseMap<ValueId, unsigned> LastLoop;
  llvm::MapVector<unsigned, bool> Ready;
  for (const Item *I : Left)
    LastLoop[I->V] = LoopOf(I);
  for (const Item *I : Left) {
    bool &Free =
        Ready.try_emplace(LoopOf(I), LoopOf(I) != NoLoop).first->second;
    for (const LoopClasses::Read &R : Loops.Tensors[I->V].Reads)
      Free &= LastLoop.lookup_or(R.Producer, LoopOf(I)) == LoopOf(I);
  }
  auto *First = llvm::find_if(Ready, [](auto &Entry) { return Entry.second; });
  return llvm::filter_to_vector(Left, [&](const Item *I) {
    return Ready.lookup(LoopOf(I)) && Loops.Classes[LoopOf(I)].Loop.Id ==
                                          Loops.Classes[First->first].Loop.Id;
  });
}

/// Emits items that share their first \p Depth loops. Whatever can run does so
/// before the threads exchange anything, so that reductions share exchanges.
void Attempt::emitLevel(ItemList Left, size_t Depth) {
  llvm::DenseMap<ValueId, unsigned> Unfinished;
  for (const Item *I : Left)
    ++Unfinished[I->V];
  auto IsReady = [&](const Item *I) {
    if (I->Loops.size() > Depth || I->Finishes)
      return I->Loops.size() <= Depth && Unfinished[I->V] == 1;
    return llvm::none_of(Loops.Tensors[I->V].Reads,
                         [&](const LoopClasses::Read &R) {
                           return Unfinished.lookup(R.Producer);
                         });
  };
  auto EmitStatements = [&](auto Wanted) {
    size_t Before = Left.size();
    llvm::erase_if(Left, [&](const Item *I) {
      if (I->Finishes || !Wanted(I->V) || !IsReady(I))
        return false;
      emitStatement(*I);
      --Unfinished[I->V];
      return true;
    });
    return Left.size() < Before;
  };
  auto Take = [&](const ItemList &Taken) {
    llvm::erase_if(Left,
                   [&](const Item *I) { return llvm::is_contained(Taken, I); });
    for (const Item *I : Taken)
      --Unfinished[I->V];
    return !Taken.empty();
  };

  EmitStatements([&](ValueId V) { return isFetched(V) && !isPrefetched(V); });
  EmitStatements([&](ValueId V) { return isFetched(V) || hasStorage(V); });
  while (!Left.empty() && !B.Failure) {
    // An input is overwritten last, after all that may read it.
    if (EmitStatements([&](ValueId V) { return !overwritesInput(V); }))
      continue;
    if (ItemList InLoop = findReadyLoop(Left, Depth); Take(InLoop))
      emitLoop(InLoop, Depth);
    else if (ItemList Ends = llvm::filter_to_vector(
                 Left,
                 [&](const Item *I) { return I->Finishes && IsReady(I); });
             Take(Ends))
      Combines.exchange(
          llvm::map_to_vector(Ends, [](const Item *I) { return I->V; }));
    else if (!EmitStatements([&](ValueId V) { return overwritesInput(V); }))
      B.fail(Left[0]->V, "waits for a loop that it is inlined in");
  }
}

/// Adds to the report where \p V lives.
void Attempt::describe(ValueId V) {
  const LoopGraph::Tensor &T = loopsOf(V);
  const ScheduledTensor &Asked = P.Tensors[V];
  if (Asked.Interchanged)
    K.Notes.Remarks.push_back(
        {ir::Pass::Interchange,
         "'" + Asked.Name + "' has its reduced loops moved inside the others"});
  if (F[V].Opcode == Op::Input || (T.Transparent && !Asked.Recomputed) ||
      (F.IsResult[V] && T.Readers.empty() && F[V].Opcode != Op::Reduce))
    return;
  std::optional<Placement> InMemory = Storage.placementOf(V);
  bool IsCopy = InMemory && !Asked.Place && !T.Readers.empty();
  if (InMemory)
    K.Notes.Placements.emplace_back(*InMemory).Name += IsCopy ? ".copy" : "";
  if (InMemory && !IsCopy)
    return;
  Expr Elements = 1;
  for (auto [At, Id] : llvm::enumerate(T.Classes))
    if (const LoopGraph::Class &C = Loops.Classes[Id];
        At >= T.Position && T.Varies[At] && C.Mode != C.Parallel)
      Elements = Elements * C.Loop.Extent;
  K.Notes.Placements.push_back(
      {Asked.Name, Memory::Register, Elements, T.Transparent});
}

Error Attempt::commit() {
  Global.checkUpdates();
  Storage.commit();
  if (B.Failure)
    return refuseTensor(P, B.Failure->first, B.Failure->second);
  for (ValueId V = 0; V < F.size(); ++V) {
    describe(V);
    K.Prefetches |= isPrefetched(V);
  }
  if (Tiles.TookTurns)
    K.Notes.Remarks.push_back(
        {ir::Pass::TakeTurns,
         "one warpgroup at a time does the work between two products"});
  if (Bounded)
    K.Notes.Remarks.push_back(
        {ir::Pass::Skip,
         "a block runs only the iterations that its mask leaves"});
  B.Result.Clusters = Clusters;
  for (const Expr &Extent : MaybeEmpty)
    B.Result.Clusters = B.Result.Clusters * minimum(Extent, 1);
  K.Code.Parts.push_back(std::move(B.Result));
  return Error::success();
}

/// Repeats the checks of `prefetch`, which later commands may have invalidated.
/// A copy that is a result, or that reads a host scalar, is never fetched and
/// so passes.
static Error checkPrefetch(const PartContext &C, ValueId V,
                           unsigned LoopedAxis) {
  if (LoopedAxis >= C.Loops.Tensors[V].Position)
    return refuseTensor(
        C.P, V,
        "can be prefetched only if it is inlined in its serial axis " +
            Twine(LoopedAxis));
  if (!C.F.copiesInput(V))
    return refuseTensor(
        C.P, V,
        "is prefetched, but a later command made it the copy of another cache");
  if (C.P.Tensors[V].Place == Memory::Global)
    return refuseTensor(
        C.P, V, "can be prefetched only into registers or shared memory");
  return Error::success();
}

Error lower::lowerPart(KernelBuilder &K, Part &P, const LoopGraph &Loops) {
  StorageNeeds Needs;
  PartContext Context(K, P, Loops, Needs);
  std::deque<Item> Items;
  for (auto [V, T] : llvm::enumerate(Loops.Tensors)) {
    if (!T.HasLoops)
      continue;
    Item &Statement = Items.emplace_back(V, false), Finish{ValueId(V), true};
    for (auto [At, Id] : llvm::enumerate(T.Classes)) {
      if (!Context.isLooped(Id))
        continue;
      // A reduction ends outside its first reduced loop.
      if (!T.Reduced.IsReduced[At] &&
          Finish.Loops.size() == Statement.Loops.size())
        Finish.Loops.push_back(Id);
      Statement.Loops.push_back(Id);
      if (Error Err = P.Tensors[V].Prefetched ? checkPrefetch(Context, V, At)
                                              : Error::success())
        return Err;
    }
    if (P.Values[V].Opcode == Op::Reduce)
      Items.push_back(Finish);
  }

  LoopPoints Points(Context);
  for (size_t Parameters = K.Arguments.size(), Scratch = K.Scratch.size();;) {
    StepBuilder B;
    Attempt Next({Context, Points, B});
    const StorageNeeds &Found =
        Next.run(ItemList(llvm::make_pointer_range(Items)));
    if (Found == Needs)
      return Next.commit();
    Needs = Found;
    K.Arguments.resize(Parameters);
    K.Code.Parameters.resize(Parameters);
    K.Scratch.resize(Scratch);
  }
}
