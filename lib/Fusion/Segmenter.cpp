//===- Segmenter.cpp - Cut a graph into kernels ---------------------------===//
#include "weft/Fusion/Segmenter.h"
#include "Anchors.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

using namespace weft;

/// These limits on a kernel keep code size and compile time linear.
constexpr unsigned MaxWork = 640;
constexpr size_t MaxNodes = 600, MaxBuffers = 96;
/// These bound the search for the anchors that nest around a matmul.
constexpr unsigned MaxNestDepth = 7, MaxNestSources = 4;

/// Whether \p V adds up terms that each have a maximum of their own.
static bool totalsChunks(const Graph &G, ValueId V) {
  return G[V].Opcode == Op::Reduce && G[V].Combine == Combiner::MaxSumExp &&
         G[G[V].Operands[1]].Opcode != Op::Constant;
}

namespace {
using GroupSet = llvm::SmallSetVector<unsigned, 8>;

struct Segmenter : SegmentProblem {
  struct Value : Anchoring {
    unsigned Group = ~0u;
    /// The readers that have a group so far.
    SmallVector<ValueId, 2> Placed;
    /// Why a reader could not be merged into its group.
    std::string Refusal;
    /// The input that a copy of it will overwrite, if its own kernel could do
    /// that. No merge may then make that unsafe.
    ValueId Replaces = NoValue;
    /// Whether it lies on the way from a matmul to a total of softmax chunks.
    bool InChain = false;
  };
  struct Group {
    SmallVector<ValueId> Members;
    /// A member of each group that must run later.
    llvm::SmallSetVector<ValueId, 4> After;
  };
  std::vector<Value> Values;
  std::vector<Group> Groups;
  /// Pairs of anchors, of which one is in a chain. They may merge only once the
  /// chains are whole, since an early guest could keep a chain apart.
  std::vector<std::pair<ValueId, ValueId>> Postponed;

  unsigned groupOf(ValueId V) const { return Values[V].Group; }
  GroupSet otherReaders(ValueId V) const;
  SmallVector<ValueId> resultsOf(ArrayRef<ValueId> Members) const;
  Fragment fragmentOf(ArrayRef<ValueId> Members) const;
  bool hasDetour(ArrayRef<unsigned> Among) const;
  Error checkUpdates(const Fragment &F, const Frame &Loops) const;
  Error checkEmptiness(const Fragment &F, const Frame &Loops) const;
  Error check(ArrayRef<ValueId> Members, bool AsContraction,
              PieceLookup Pieces) const;
  Error merge(ArrayRef<unsigned> Which, bool AsContraction = false);
  void reserveUpdate(ValueId Copy);
  bool visitWays(ValueId V, unsigned Depth, bool PassesMatmul,
                 llvm::function_ref<void(ValueId)> Visit) const;
  void markChain(ValueId Total);
  bool normalizesRows(ValueId V, unsigned Id) const;
  void tryMerge(unsigned Other, ValueId Anchor);
  void place(ValueId Anchor);
  bool hasMatmul(unsigned Id) const {
    return llvm::any_of(Groups[Id].Members, [&](ValueId V) {
      return looksLikeMatmul(G.nodes(), V);
    });
  }
  void mergeNest(ValueId Outermost);
  void closeChain(ValueId Total);
  void recomputeInMatmuls(unsigned Id);
  Segmentation run();
  bool isStoredForLoads(ValueId V) const;
  bool isStoredInVain(ValueId V) const;
};
} // namespace

/// The groups that read \p V, without its own.
GroupSet Segmenter::otherReaders(ValueId V) const {
  GroupSet Others;
  for (ValueId Reader : Values[V].Readers)
    if (groupOf(Reader) != groupOf(V))
      Others.insert(groupOf(Reader));
  return Others;
}

SmallVector<ValueId> Segmenter::resultsOf(ArrayRef<ValueId> Members) const {
  llvm::DenseSet<ValueId> Inside(Members.begin(), Members.end());
  SmallVector<ValueId> Results;
  for (ValueId V : Members)
    if (Values[V].MustStore || llvm::any_of(Values[V].Readers, [&](ValueId R) {
          return !Inside.contains(R);
        }))
      Results.push_back(V);
  llvm::sort(Results);
  return Results;
}

Fragment Segmenter::fragmentOf(ArrayRef<ValueId> Members) const {
  llvm::DenseSet<ValueId> Inside(Members.begin(), Members.end());
  return extractFragment(G.nodes(), resultsOf(Members), [&](ValueId V) {
    return Values[V].IsRead && !Inside.contains(V);
  });
}

/// Whether one of the groups \p Among depends on another through a third.
bool Segmenter::hasDetour(ArrayRef<unsigned> Among) const {
  // A longer search would cost more than the merge can give.
  constexpr size_t MaxSearch = 512;
  llvm::SmallSetVector<unsigned, 16> Seen(Among.begin(), Among.end());
  for (size_t I = 0; I < Seen.size(); ++I)
    for (ValueId Later : Groups[Seen[I]].After) {
      if (llvm::is_contained(Among, groupOf(Later)) ? I >= Among.size()
                                                    : Seen.size() > MaxSearch)
        return true;
      Seen.insert(groupOf(Later));
    }
  return false;
}

/// A kernel may read and overwrite the same input only if no thread but the one
/// that writes an element depends on that element.
Error Segmenter::checkUpdates(const Fragment &F, const Frame &Loops) const {
  for (ValueId U = 0; U < F.size(); ++U) {
    const Value &Info = Values[F.Origin[U]];
    ValueId X = llvm::find(F.Origin, Info.Updates != NoValue ? Info.Updates
                                                             : Info.Replaces) -
                F.Origin.begin();
    if (!F.IsResult[U] || X == F.size())
      continue;
    bool Safe = !Loops.Products && !Loops.Roles[X].Recomputed &&
                !Loops.Roles[U].Late &&
                Loops.Ids.index(X) == Loops.Ids.index(U) &&
                Loops.Roles[X].Follows == Loops.Roles[U].Follows;
    bool Repeated = Loops.References.size() > 1 ||
                    Loops.Ids.factors(U).size() < Loops.Order.size();
    std::vector<bool> Depends =
        findDependents(F.Nodes, [&](ValueId V) { return V == X; });
    for (ValueId V = X; V < F.size(); ++V) {
      // An idle thread would report an index that is being overwritten.
      Safe &= !(Depends[V] && F[V].Opcode == Op::WrapIndex);
      bool Escapes = V == U ? Info.Updates == NoValue && Info.Readers.size() > 1
                            : isAnchor(F, V);
      Safe &= !(Depends[V] && Repeated && Escapes);
    }
    if (!Safe)
      return invalidSchedule(
          "other threads still read the input that it overwrites");
  }
  return Error::success();
}

/// A loop nest does not run if one of its extents is 0, so each result must
/// then be empty too.
Error Segmenter::checkEmptiness(const Fragment &F, const Frame &Loops) const {
  for (const Frame::Reference &Ref : Loops.References)
    for (Factor X : Loops.Ids.factors(Ref.Tensor))
      if (Sizes.mayBeEmpty(Loops.Ids.extent(X)))
        for (ValueId V = 0; V < F.size(); ++V)
          if (F.IsResult[V] && !llvm::is_contained(Loops.Ids.factors(V), X))
            return invalidSchedule(
                "one result may be empty where another is not");
  return Error::success();
}

/// Refuses \p Members as one kernel, with the reason. They would replace the
/// \p Pieces.
Error Segmenter::check(ArrayRef<ValueId> Members, bool AsContraction,
                       PieceLookup Pieces) const {
  Fragment F = fragmentOf(Members);
  ParameterCount Parameters;
  Parameters.add(F, StridesOf);
  if (F.size() > MaxNodes || Parameters.tensors() > MaxBuffers ||
      !Parameters.fit())
    return invalidSchedule("the kernel would grow too large");
  for (ValueId V : Members)
    if (const Refusals::Limit *L = Refused.find(V); L && F.size() > L->Nodes)
      return invalidSchedule(L->Reason);
  for (ValueId V = 0; V < F.size(); ++V)
    if (F[V].Opcode == Op::Input && llvm::any_of(Members, [&](ValueId M) {
          return G[M].Opcode == Op::Scatter && G[M].Operands[0] == F.Origin[V];
        }))
      return invalidSchedule(
          "other threads still read what a scatter overwrites");
  Expected<Frame> Loops = Frame::analyse(F, StridesOf, Sizes, FixedOrder);
  if (!Loops)
    return Loops.takeError();
  if (Loops->Work > MaxWork)
    return invalidSchedule("the kernel would grow too large");
  if (Error Err = checkUpdates(F, *Loops))
    return Err;
  if (Error Err = checkEmptiness(F, *Loops))
    return Err;
  if (AsContraction && !Loops->Products)
    return invalidSchedule("its reductions do not nest around a product");
  return Check(F, *Loops, Pieces);
}

/// Merges the other groups of \p Which into the first.
Error Segmenter::merge(ArrayRef<unsigned> Which, bool AsContraction) {
  SmallVector<ValueId> Members;
  for (unsigned Id : Which)
    Members.append(Groups[Id].Members);
  auto Inside = [&](ValueId V) {
    return llvm::is_contained(Which, groupOf(V));
  };
  for (ValueId V : Members) {
    if (G[V].Opcode == Op::Matmul)
      return invalidSchedule("a matmul is a library call");
    if (G[V].Opcode == Op::Scatter &&
        (Inside(G[V].Operands[0]) || llvm::any_of(Values[V].Readers, Inside)))
      return invalidSchedule("any block may write any element of a scatter");
  }
  if (hasDetour(Which))
    return invalidSchedule("another kernel must run in between");
  if (Error Err = check(Members, AsContraction, [&] {
        std::vector<Fragment> Pieces;
        for (unsigned Id : Which)
          Pieces.push_back(fragmentOf(Groups[Id].Members));
        return Pieces;
      }))
    return Err;

  Group &Merged = Groups[Which[0]];
  for (ValueId V : Members)
    Values[V].Group = Which[0];
  for (unsigned Id : Which.drop_front())
    Merged.After.insert_range(std::exchange(Groups[Id], {}).After);
  Merged.Members = std::move(Members);
  Merged.After.remove_if([&](ValueId V) { return groupOf(V) == Which[0]; });
  return Error::success();
}

/// Keeps the content of the update \p Copy out of kernels that could not write
/// it in place, since copying it back takes another pass.
void Segmenter::reserveUpdate(ValueId Copy) {
  ValueId Content = G[Copy].Operands[0];
  if (!Values[Content].IsAnchor || G[Content].Opcode == Op::Matmul)
    return;
  Values[Content].Replaces = Values[Copy].Updates;
  Fragment F = fragmentOf(Content);
  Expected<Frame> Alone = Frame::analyse(F, StridesOf, Sizes, FixedOrder);
  if (llvm::errorToBool(Alone ? checkUpdates(F, *Alone) : Alone.takeError()))
    Values[Content].Replaces = NoValue;
}

/// Visits the anchors on the ways from \p V back to the nearest matmuls, and
/// returns whether there is such a way. If \p PassesMatmul, the ways go on
/// behind \p V although it is one.
bool Segmenter::visitWays(ValueId V, unsigned Depth, bool PassesMatmul,
                          llvm::function_ref<void(ValueId)> Visit) const {
  if (!Values[V].IsAnchor || Values[V].MustStore || !Depth)
    return false;
  bool Found = looksLikeMatmul(G.nodes(), V);
  if (!Found || PassesMatmul)
    for (ValueId Source :
         ArrayRef(Values[V].Sources).take_front(MaxNestSources))
      Found |= visitWays(Source, Depth - 1, /*PassesMatmul=*/false, Visit);
  if (Found)
    Visit(V);
  return Found;
}

/// Marks the anchors on the ways from \p Total back to the matmuls.
void Segmenter::markChain(ValueId Total) {
  auto Mark = [&](ValueId V) { Values[V].InChain = true; };
  // A product of chunks has its weights from the chain.
  for (ValueId Source :
       ArrayRef(Values[Total].Sources).take_front(MaxNestSources))
    if (visitWays(Source, MaxNestDepth - 1, /*PassesMatmul=*/true, Mark))
      Mark(Total);
}

void Segmenter::tryMerge(unsigned Other, ValueId Anchor) {
  if (Other == groupOf(Anchor))
    return;
  if (Error Err = merge({Other, groupOf(Anchor)})) {
    std::string Reason = llvm::toString(std::move(Err));
    for (ValueId Source : Values[Anchor].Sources)
      if (groupOf(Source) == Other)
        Values[Source].Refusal = Reason;
  }
}

/// Whether \p V reduces rows that the group \p Id gives, for a reader that
/// needs those rows too. That reader's kernel gets the reduction at no extra
/// cost.
bool Segmenter::normalizesRows(ValueId V, unsigned Id) const {
  const Node &N = G[V];
  if (N.Opcode != Op::Reduce || N.Axes != AxisList{G[N.Operands[0]].rank() - 1})
    return false;
  llvm::SmallSetVector<ValueId, 8> Later(llvm::from_range, Values[V].Readers);
  // The reader may lie behind a small anchor, such as a reciprocal root.
  for (ValueId Reader : ArrayRef(Values[V].Readers).take_front(MaxNestSources))
    Later.insert_range(
        ArrayRef(Values[Reader].Readers).take_front(MaxNestSources));
  return llvm::any_of(Values[V].Sources, [&](ValueId Source) {
    return groupOf(Source) == Id && bytes(Source) > bytes(V) &&
           llvm::any_of(Later, [&](ValueId Reader) {
             return llvm::is_contained(Values[Reader].Sources, Source);
           });
  });
}

void Segmenter::place(ValueId Anchor) {
  Value &Info = Values[Anchor];
  Info.Group = Groups.size();
  Groups.push_back({{Anchor}});
  const Node &N = G[Anchor];
  if (ValueId Old = N.Opcode == Op::Scatter ? N.Operands[0] : Info.Updates;
      Old != NoValue)
    for (ValueId Reader : Values[Old].Readers)
      if (Reader != Anchor)
        Groups[groupOf(Reader)].After.insert(Anchor);

  // The anchor may merge with the producers of what it reads, and with the
  // latest other readers of the same values.
  constexpr size_t MaxSiblings = 4, MaxTrials = 8;
  llvm::MapVector<unsigned, double> Saved;
  for (ValueId Source : Info.Sources) {
    llvm::SmallSetVector<unsigned, 4> Holders;
    if (Values[Source].IsAnchor) {
      Groups[groupOf(Source)].After.insert(Anchor);
      Holders.insert(groupOf(Source));
      Saved[groupOf(Source)] += bytes(Source) + LaunchBytes;
    }
    for (ValueId Sibling :
         ArrayRef(Values[Source].Placed).take_back(MaxSiblings))
      Holders.insert(groupOf(Sibling));
    for (unsigned Holder : Holders)
      Saved[Holder] += bytes(Source);
    Values[Source].Placed.push_back(Anchor);
  }
  auto Trials = Saved.takeVector();
  llvm::stable_sort(Trials,
                    [](auto &A, auto &B) { return A.second > B.second; });
  SmallVector<unsigned> Blocked;
  for (auto [Other, Bytes] : ArrayRef(Trials).take_front(MaxTrials))
    if (ValueId Member = Groups[Other].Members[0];
        Values[Member].InChain != Info.InChain)
      Postponed.push_back({Member, Anchor});
    else if (Info.InChain || !hasMatmul(Other) ||
             !normalizesRows(Anchor, Other)) {
      if (hasDetour({Other, groupOf(Anchor)}))
        Blocked.push_back(Other);
      tryMerge(Other, Anchor);
    }
  // The group that lay in between may have joined since.
  for (unsigned Other : Blocked)
    tryMerge(Other, Anchor);
}

/// Reductions that nest around matmuls may fit one kernel although no two of
/// them do. This tries all that lead to \p Outermost at once.
void Segmenter::mergeNest(ValueId Outermost) {
  constexpr unsigned MaxGroups = 10;
  GroupSet Nest;
  auto Add = [&](ValueId V) { Nest.insert(groupOf(V)); };
  Add(Outermost);
  for (ValueId Source : Values[Outermost].Sources)
    visitWays(Source, MaxNestDepth, /*PassesMatmul=*/false, Add);
  // Groups that lie between two of the nest belong to it, and so do further
  // totals over its chunks.
  auto Inside = [&](ValueId V) { return Nest.contains(groupOf(V)); };
  for (size_t I = 0; I < Nest.size() && Nest.size() <= MaxGroups; ++I)
    for (ValueId Later : Groups[Nest[I]].After)
      if (llvm::any_of(Groups[groupOf(Later)].After, Inside) ||
          (I && totalsChunks(G, Later)))
        Add(Later);
  if (Nest.size() > 1 && Nest.size() <= MaxGroups)
    llvm::consumeError(merge(Nest.getArrayRef(), /*AsContraction=*/true));
}

/// Merges the chain that ends in \p Total, and then lets its neighbours in.
void Segmenter::closeChain(ValueId Total) {
  mergeNest(Total);
  for (ValueId V : Groups[groupOf(Total)].Members)
    Values[V].InChain = false;
  for (auto [Member, Anchor] : std::exchange(Postponed, {}))
    if (Values[Member].InChain == Values[Anchor].InChain)
      tryMerge(groupOf(Member), Anchor);
    else
      Postponed.push_back({Member, Anchor});
}

/// Dissolves the group \p Id, if only matmuls read it and each gains by
/// computing it again. Such is a norm that several projections share.
void Segmenter::recomputeInMatmuls(unsigned Id) {
  constexpr size_t MaxReaders = 4;
  SmallVector<ValueId> Members = Groups[Id].Members;
  GroupSet Readers;
  for (ValueId V : Members) {
    if (Values[V].MustStore)
      return;
    Readers.insert_range(otherReaders(V));
  }
  if (hasMatmul(Id) || Readers.empty() || Readers.size() > MaxReaders ||
      !llvm::all_of(Readers, [&](unsigned R) { return hasMatmul(R); }) ||
      !llvm::all_of(Groups[Id].After,
                    [&](ValueId V) { return Readers.contains(groupOf(V)); }))
    return;

  Fragment Own = fragmentOf(Members);
  auto SetRead = [&](bool IsRead) {
    for (ValueId V : Members)
      Values[V].IsRead = IsRead;
  };
  for (unsigned Reader : Readers) {
    Fragment Before = fragmentOf(Groups[Reader].Members);
    SetRead(false);
    bool Fails =
        llvm::errorToBool(check(Groups[Reader].Members, /*AsContraction=*/true,
                                [&] { return std::vector{Own, Before}; }));
    SetRead(true);
    if (Fails)
      return;
  }

  // What the group had to wait for, or keep stored, its readers now must.
  SetRead(false);
  auto IsMember = [&](ValueId V) { return groupOf(V) == Id; };
  for (ValueId V : Members)
    for (ValueId Source : Values[V].Sources) {
      if (IsMember(Source))
        continue;
      llvm::erase_if(Values[Source].Readers, IsMember);
      for (unsigned Reader : Readers) {
        Values[Source].Readers.push_back(Groups[Reader].Members[0]);
        if (Values[Source].IsAnchor)
          Groups[groupOf(Source)].After.insert(Groups[Reader].Members[0]);
      }
      if (Values[Source].IsAnchor)
        Groups[groupOf(Source)].After.remove_if(IsMember);
    }
  for (ValueId V : Members)
    Values[V].IsAnchor = false;
  Groups[Id] = {};
}

Segmentation Segmenter::run() {
  for (ValueId V = 0; V < G.size(); ++V)
    if (Values[V].Updates != NoValue)
      reserveUpdate(V);
    else if (totalsChunks(G, V))
      markChain(V);
  // Updates come last, as they wait for every reader of the old content.
  for (ValueId V = 0; V < G.size(); ++V)
    if (Values[V].IsAnchor && Values[V].Updates == NoValue) {
      place(V);
      if (totalsChunks(G, V) && looksLikeMatmul(G.nodes(), G[V].Operands[1]))
        closeChain(V);
    }
  for (ValueId V = 0; V < G.size(); ++V)
    if (Values[V].IsAnchor && Values[V].Updates != NoValue) {
      Values[G[V].Operands[0]].Replaces = NoValue;
      place(V);
    }
  for (ValueId V = G.size(); V--;)
    if (Values[V].IsAnchor && G[V].Opcode == Op::Reduce &&
        !looksLikeMatmul(G.nodes(), V))
      mergeNest(V);
  for (auto [Member, Anchor] : Postponed)
    tryMerge(groupOf(Member), Anchor);
  for (unsigned Id = 0; Id < Groups.size(); ++Id)
    recomputeInMatmuls(Id);

  std::vector<unsigned> Waiting(Groups.size()), Level(Groups.size()), Order;
  for (const Group &Earlier : Groups)
    for (ValueId V : Earlier.After)
      ++Waiting[groupOf(V)];
  for (unsigned Id = 0; Id < Groups.size(); ++Id)
    if (!Waiting[Id] && !Groups[Id].Members.empty())
      Order.push_back(Id);
  Segmentation Result;
  for (size_t I = 0; I < Order.size(); ++I) {
    const Group &Next = Groups[Order[I]];
    Result.Segments.push_back({resultsOf(Next.Members), Level[Order[I]]});
    for (ValueId V : Next.After) {
      Level[groupOf(V)] = Level[Order[I]] + 1;
      if (!--Waiting[groupOf(V)])
        Order.push_back(groupOf(V));
    }
  }
  for (auto [V, Info] : llvm::enumerate(Values)) {
    Result.IsRead.push_back(Info.IsRead);
    if (Info.IsAnchor && !otherReaders(V).empty())
      Result.Cuts.push_back(
          {ValueId(V), Info.Refusal.empty()
                           ? "its readers fuse better elsewhere"
                           : Info.Refusal});
  }
  return Result;
}

/// Whether \p V is cheap, and is stored only to save another kernel loads.
bool Segmenter::isStoredForLoads(ValueId V) const {
  const Value &Info = Values[V];
  return Info.SavesLoads && !Info.MustStore && !otherReaders(V).empty();
}

/// Whether the kernels that load \p V would move fewer bytes if they computed
/// it. They may load some of its sources anyway, or for other such values too.
bool Segmenter::isStoredInVain(ValueId V) const {
  const Value &Info = Values[V];
  if (!isStoredForLoads(V) || hasMatmul(Info.Group))
    return false;
  GroupSet Others = otherReaders(V);
  if (llvm::any_of(Others, [&](unsigned Id) { return hasMatmul(Id); }))
    return false;
  double Added = 0;
  for (ValueId Source : Info.Sources) {
    ArrayRef<ValueId> Readers = Values[Source].Readers;
    size_t Loading = llvm::count_if(Others, [&](unsigned Id) {
      return llvm::any_of(Readers, [&](ValueId R) { return groupOf(R) == Id; });
    });
    double Bytes = bytesFor(V, Source) * (Others.size() - Loading);
    if (groupOf(Source) == Info.Group && !Values[Source].MustStore && !Loading)
      Bytes += bytes(Source);
    Added += Bytes / llvm::count_if(Groups[Info.Group].Members, [&](ValueId M) {
               return llvm::is_contained(Values[M].Sources, Source) &&
                      isStoredForLoads(M);
             });
  }
  return Added < bytes(V) * (1 + Others.size());
}

Segmentation weft::segment(const SegmentProblem &P) {
  // Only the segments show which stores do not pay, so a second round does
  // without those.
  llvm::DenseSet<ValueId> Reloaded;
  for (;;) {
    Segmenter S{P};
    for (Anchoring &One : findAnchors(P, Reloaded))
      S.Values.push_back({std::move(One)});
    Segmentation Result = S.run();
    if (!Reloaded.empty())
      return Result;
    for (ValueId V = 0; V < P.G.size(); ++V)
      if (S.isStoredInVain(V))
        Reloaded.insert(V);
    if (Reloaded.empty())
      return Result;
  }
}
