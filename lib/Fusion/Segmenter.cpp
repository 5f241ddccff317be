//===- Segmenter.cpp - Cut a graph into kernels ---------------------------===//
#include "weft/Fusion/Segmenter.h"
#include "Anchors.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

using namespace weft;

/// These limits on a kernel keep code size and compile time linear.
constexpr unsigned MaxWork = 640;
constexpr size_t MaxNodes = 600, MaxBuffers = 96;

namespace {
struct Segmenter {
  struct Value : Anchoring {
    unsigned Group = ~0u;
    /// The readers that have a group so far.
    SmallVector<ValueId, 2> Placed;
    /// Why a reader could not be merged into its group.
    std::string Refusal;
  };
  struct Group {
    SmallVector<ValueId> Members;
    /// A member of each group that must run later.
    llvm::SmallSetVector<ValueId, 4> After;
  };
  const Graph &G;
  StrideLookup StridesOf;
  const Guards &Sizes;
  const Refusals &Refused;
  FrameCheck Check;
  std::vector<Value> Values;
  std::vector<Group> Groups;

  double bytes(ValueId V) const { return bytesOf(G[V], Sizes); }
  unsigned groupOf(ValueId V) const { return Values[V].Group; }
  SmallVector<ValueId> resultsOf(ArrayRef<ValueId> Members) const;
  Fragment fragmentOf(ArrayRef<ValueId> Members) const;
  bool hasDetour(unsigned From, unsigned To) const;
  Error checkUpdates(const Fragment &F, const Frame &Loops) const;
  Error checkEmptiness(const Fragment &F, const Frame &Loops) const;
  Error merge(unsigned A, unsigned B);
  void place(ValueId Anchor);
  Segmentation run();
};
} // namespace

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

/// Whether \p To depends on \p From through a third group.
bool Segmenter::hasDetour(unsigned From, unsigned To) const {
  // A longer search would cost more than the merge can give.
  constexpr size_t MaxSearch = 512;
  llvm::SmallSetVector<unsigned, 16> Seen;
  Seen.insert(From);
  for (size_t I = 0; I < Seen.size(); ++I)
    for (ValueId Later : Groups[Seen[I]].After) {
      if (groupOf(Later) == To ? I > 0 : Seen.size() > MaxSearch)
        return true;
      if (groupOf(Later) != To)
        Seen.insert(groupOf(Later));
    }
  return false;
}

/// A kernel may read and overwrite the same input only if no thread but the one
/// that writes an element depends on that element.
Error Segmenter::checkUpdates(const Fragment &F, const Frame &Loops) const {
  for (ValueId U = 0; U < F.size(); ++U) {
    ValueId X =
        llvm::find(F.Origin, Values[F.Origin[U]].Updates) - F.Origin.begin();
    if (!F.IsResult[U] || X == F.size())
      continue;
    bool Safe = !Loops.Roles[X].Recomputed && !Loops.Roles[U].Late &&
                Loops.Ids.index(X) == Loops.Ids.index(U) &&
                Loops.Roles[X].Follows == Loops.Roles[U].Follows;
    bool Repeated = Loops.References.size() > 1 ||
                    Loops.Ids.factors(U).size() < Loops.Order.size();
    std::vector<bool> Depends(F.size());
    for (ValueId V = X; V < F.size(); ++V) {
      Depends[V] = V == X || llvm::any_of(F[V].Operands, [&](ValueId O) {
                     return Depends[O];
                   });
      // An idle thread would report an index that is being overwritten.
      Safe &= !(Depends[V] && F[V].Opcode == Op::WrapIndex);
      Safe &= !(Depends[V] && Repeated && V != U &&
                (F.IsResult[V] || isCollective(F[V])));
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
  if (!Sizes.hasOpenSymbols())
    return Error::success();
  for (const Frame::Reference &Ref : Loops.References)
    for (Factor X : Loops.Ids.factors(Ref.Tensor))
      if (Sizes.mayBeEmpty(Loops.Ids.extent(X)))
        for (ValueId V = 0; V < F.size(); ++V)
          if (F.IsResult[V] && !llvm::is_contained(Loops.Ids.factors(V), X))
            return invalidSchedule(
                "one result may be empty where another is not");
  return Error::success();
}

Error Segmenter::merge(unsigned A, unsigned B) {
  SmallVector<ValueId> Members = Groups[A].Members;
  Members.append(Groups[B].Members);
  auto Inside = [&](ValueId V) { return groupOf(V) == A || groupOf(V) == B; };
  for (ValueId V : Members) {
    if (G[V].Opcode == Op::Matmul)
      return invalidSchedule("a matmul is a library call");
    if (G[V].Opcode == Op::Scatter &&
        (Inside(G[V].Operands[0]) || llvm::any_of(Values[V].Readers, Inside)))
      return invalidSchedule("any block may write any element of a scatter");
  }
  if (hasDetour(A, B) || hasDetour(B, A))
    return invalidSchedule("another kernel must run in between");

  Fragment F = fragmentOf(Members);
  size_t Buffers = llvm::count(F.IsResult, true) +
                   llvm::count_if(F.Nodes, [](const Node &N) {
                     return N.Opcode == Op::Input;
                   });
  ParameterCount Parameters;
  Parameters.add(F, StridesOf);
  if (F.size() > MaxNodes || Buffers > MaxBuffers || !Parameters.fit())
    return invalidSchedule("the kernel would grow too large");
  for (ValueId V : Members)
    if (const Refusals::Limit *L = Refused.find(V); L && F.size() > L->Nodes)
      return invalidSchedule(L->Reason);
  Expected<Frame> Loops = Frame::analyse(F, StridesOf, Sizes);
  if (!Loops)
    return Loops.takeError();
  if (Loops->Work > MaxWork)
    return invalidSchedule("the kernel would grow too large");
  if (Error Err = checkUpdates(F, *Loops))
    return Err;
  if (Error Err = checkEmptiness(F, *Loops))
    return Err;
  if (Error Err = Check(F, *Loops, [&] {
        return std::array{fragmentOf(Groups[A].Members),
                          fragmentOf(Groups[B].Members)};
      }))
    return Err;

  for (ValueId V : Groups[B].Members)
    Values[V].Group = A;
  Groups[A].Members = std::move(Members);
  Groups[A].After.insert_range(Groups[B].After);
  Groups[A].After.remove_if([&](ValueId V) { return groupOf(V) == A; });
  Groups[B] = {};
  return Error::success();
}

void Segmenter::place(ValueId Anchor) {
  Value &Info = Values[Anchor];
  Info.Group = Groups.size();
  Groups.push_back({{Anchor}});
  if (Info.Updates != NoValue)
    for (ValueId Reader : Values[Info.Updates].Readers)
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
  for (auto [Other, Bytes] : ArrayRef(Trials).take_front(MaxTrials))
    if (Error Err = merge(Other, Info.Group)) {
      std::string Reason = llvm::toString(std::move(Err));
      for (ValueId Source : Info.Sources)
        if (groupOf(Source) == Other)
          Values[Source].Refusal = Reason;
    }
}

Segmentation Segmenter::run() {
  // Updates come last, as they wait for every reader of the old content.
  for (bool Updates : {false, true})
    for (ValueId V = 0; V < G.size(); ++V)
      if (Values[V].IsAnchor && (Values[V].Updates != NoValue) == Updates)
        place(V);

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
    if (Info.IsAnchor && llvm::any_of(Info.Readers, [&](ValueId R) {
          return groupOf(R) != Info.Group;
        }))
      Result.Cuts.push_back(
          {ValueId(V), Info.Refusal.empty()
                           ? "its readers fuse better elsewhere"
                           : Info.Refusal});
  }
  return Result;
}

Segmentation weft::segment(const Graph &G, StrideLookup StridesOf,
                           llvm::function_ref<bool(ValueId)> IsWindow,
                           const Guards &Sizes, const Refusals &Refused,
                           FrameCheck Check) {
  Segmenter S{G, StridesOf, Sizes, Refused, Check};
  for (Anchoring &One : findAnchors(G, StridesOf, IsWindow, Sizes, Refused))
    S.Values.push_back({std::move(One)});
  return S.run();
}
