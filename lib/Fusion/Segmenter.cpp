//===- Segmenter.cpp - Cut a graph into kernels ---------------------------===//
#include "weft/Fusion/Segmenter.h"
#include "weft/Fusion/Simplify.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

using namespace weft;

/// Caps, in Frame::Work's unit, which keep code size and compile time linear:
/// on what several readers each recompute, on one value's own operands, and on
/// a kernel.
constexpr unsigned MaxRecomputed = 48, MaxCone = 256, MaxWork = 640;
constexpr size_t MaxNodes = 600, MaxBuffers = 96;
/// A launch takes about as long as moving this much.
constexpr double LaunchBytes = 4e6;

namespace {
class Segmenter {
public:
  Segmenter(const Graph &G, llvm::function_ref<Shape(ValueId)> StridesOf,
            const Guards &Sizes, FrameCheck Check)
      : G(G), StridesOf(StridesOf), Sizes(Sizes), Check(Check),
        Values(G.size()) {}
  void chooseAnchors(llvm::function_ref<bool(ValueId)> IsWindow);
  void place(ValueId Anchor);
  Segmentation run();

private:
  struct Value {
    bool IsAnchor = false; ///< It starts in a segment of its own.
    bool IsRead = false;   ///< Readers stop at it.
    bool MustStore = false;
    unsigned Group = ~0u;
    ValueId Updates = NoValue; ///< The input that it overwrites.
    /// For an anchor: the anchors and inputs that it reads.
    SmallVector<ValueId, 2> Sources;
    /// The anchors that read it, and those of them that have a group so far.
    SmallVector<ValueId, 2> Readers, Placed;
    std::string Refusal;
  };
  struct Group {
    SmallVector<ValueId> Members;
    /// A member of each group that must run later.
    llvm::SmallSetVector<ValueId, 4> After;
  };
  const Graph &G;
  llvm::function_ref<Shape(ValueId)> StridesOf;
  const Guards &Sizes;
  FrameCheck Check;
  std::vector<Value> Values;
  std::vector<Group> Groups;

  double bytes(ValueId V) const {
    return double(Sizes.hint(product(G[V].Extents))) * sizeOf(G[V].Type);
  }
  unsigned groupOf(ValueId V) const { return Values[V].Group; }
  SmallVector<ValueId> resultsOf(ArrayRef<ValueId> Members) const;
  bool hasDetour(unsigned From, unsigned To) const;
  Error checkUpdates(const Fragment &F, const Frame &Loops) const;
  Error merge(unsigned A, unsigned B);
};
} // namespace

/// Whether a reshape does more than add and drop axes of one element.
static bool regroups(Shape To, Shape From) {
  llvm::erase(To, 1);
  llvm::erase(From, 1);
  return To != From;
}

void Segmenter::chooseAnchors(llvm::function_ref<bool(ValueId)> IsWindow) {
  std::vector<unsigned> Uses = countUses(G), Cone(G.size()), Tangles(G.size());
  std::vector<SmallVector<ValueId, 2>> Leaves(G.size());
  std::vector<bool> Reduced(G.size()), Overwritten(G.size()),
      Expanded(G.size());
  auto Store = [&](ValueId V) {
    Values[V].IsAnchor = Values[V].MustStore = G[V].Opcode != Op::Input;
  };
  for (const Output &O : G.Outputs) {
    if (isEmpty(G[O.Value]) || IsWindow(O.Value))
      continue;
    Store(O.Value);
    if (O.Updates && G[O.Value].Opcode == Op::Copy) {
      Values[O.Value].Updates = G.Inputs[*O.Updates].Value;
      Overwritten[O.Value] = Values[G[O.Value].Operands[0]].IsRead = true;
    }
  }
  for (ValueId V = G.size(); V--;) {
    const Node &N = G[V];
    if (N.Opcode == Op::Scatter) {
      Store(N.Operands[0]);
      Store(V);
      Overwritten[N.Operands[0]] = true;
    }
    for (ValueId Operand : N.Operands) {
      if (N.Opcode == Op::Matmul && !asMatrix(G, Operand))
        Store(Operand);
      Expanded[Operand] = Expanded[Operand] || N.Opcode == Op::Broadcast ||
                          (N.Opcode == Op::Reshape && Expanded[V]);
    }
  }

  for (ValueId V = 0; V < G.size(); ++V) {
    const Node &N = G[V];
    Value &Info = Values[V];
    // A value that may be overwritten is recomputed from its operand.
    auto Behind = [&](ValueId Operand) {
      while (Overwritten[Operand] && G[Operand].Opcode == Op::Copy &&
             !Values[Operand].IsRead)
        Operand = G[Operand].Operands[0];
      return Operand;
    };
    auto Size = [&](ValueId Operand) {
      return Values[Operand].IsRead ? 1 : Cone[Operand];
    };
    for (;;) {
      Cone[V] = N.Opcode == Op::Reshape    ? 4
                : N.Opcode == Op::Constant ? 0
                                           : std::max(costOf(N.Opcode), 1u);
      ValueId Largest = NoValue;
      for (auto [I, Operand] : llvm::enumerate(N.Operands)) {
        if (!llvm::is_contained(ArrayRef(N.Operands).take_front(I), Operand) ||
            N.Opcode == Op::Concatenate)
          Cone[V] += Size(Operand);
        if (Largest == NoValue || Size(Behind(Operand)) > Size(Largest))
          Largest = Behind(Operand);
      }
      if (Cone[V] <= MaxCone || Largest == NoValue || Size(Largest) < 8 ||
          Overwritten[Largest])
        break;
      Values[Largest].IsRead = true;
      for (ValueId Operand : N.Operands)
        Cone[Operand] = Behind(Operand) == Largest && Operand != Largest
                            ? 2
                            : Cone[Operand];
    }
    for (ValueId Operand : N.Operands)
      if (!Values[Operand].IsRead)
        Tangles[V] = std::max(Tangles[V], Tangles[Operand]);
    Tangles[V] += N.Opcode == Op::Reshape &&
                  regroups(N.Extents, G[N.Operands[0]].Extents);
    Info.IsRead |= Tangles[V] >= Frame::MaxTangles && !Overwritten[V];
    for (ValueId Operand : N.Operands) {
      Reduced[V] = Reduced[V] || Reduced[Operand];
      for (ValueId Leaf : Values[Operand].IsRead ? ArrayRef(Operand)
                                                 : ArrayRef(Leaves[Operand]))
        if (!llvm::is_contained(Leaves[V], Leaf))
          Leaves[V].push_back(Leaf);
    }
    double Reread = 0;
    for (ValueId Leaf : Leaves[V])
      Reread += std::min(bytes(Leaf), double(Sizes.hint(product(N.Extents))) *
                                          sizeOf(G[Leaf].Type));
    bool Dear =
        Cone[V] > MaxRecomputed || Reread > 1.5 * bytes(V) + LaunchBytes;
    // What follows a reduction is finished before a broadcast repeats it.
    bool Finishes = Expanded[V] && (Reduced[V] || Cone[V] > MaxRecomputed) &&
                    !isView(N.Opcode);
    Info.IsRead |= N.Opcode == Op::Input || isCollective(N) ||
                   (!Overwritten[V] && !isView(N.Opcode) &&
                    ((Uses[V] > 1 && Dear) || Finishes));
    Info.IsRead |=
        !Overwritten[V] && Uses[V] > 1 && Cone[V] > 2 * MaxRecomputed;
    Reduced[V] =
        N.Opcode == Op::Reduce || (Reduced[V] && N.Opcode != Op::Broadcast);
  }

  for (ValueId V = G.size(); V--;) {
    const Node &N = G[V];
    if (!Values[V].IsAnchor)
      continue;
    llvm::SmallSetVector<ValueId, 16> Seen;
    for (auto [I, Operand] : llvm::enumerate(N.Operands))
      if ((N.Opcode == Op::Scatter && I == 0) ||
          (N.Opcode == Op::Matmul && !asMatrix(G, Operand)))
        Values[V].Sources.push_back(Operand);
      else
        Seen.insert(Operand);
    for (size_t I = 0; I < Seen.size(); ++I)
      if (ValueId At = Seen[I]; Values[At].IsRead)
        Values[V].Sources.push_back(At);
      else
        Seen.insert_range(G[At].Operands);
    for (ValueId Source : Values[V].Sources) {
      Values[Source].Readers.push_back(V);
      Values[Source].IsAnchor = G[Source].Opcode != Op::Input;
    }
    Values[V].MustStore |= N.Opcode == Op::Matmul;
  }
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

static Error refuse(const llvm::Twine &Reason) {
  return makeError(ErrorCode::InvalidSchedule, Reason);
}

/// An input can be overwritten where it is read only if each element matters
/// to no thread but the one that writes it.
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
      return refuse("other threads still read the input that it overwrites");
  }
  return Error::success();
}

Error Segmenter::merge(unsigned A, unsigned B) {
  SmallVector<ValueId> Members = Groups[A].Members;
  Members.append(Groups[B].Members);
  auto Inside = [&](ValueId V) { return groupOf(V) == A || groupOf(V) == B; };
  for (ValueId V : Members) {
    if (G[V].Opcode == Op::Matmul)
      return refuse("a matmul is a library call");
    if (G[V].Opcode == Op::Scatter &&
        (Inside(G[V].Operands[0]) || llvm::any_of(Values[V].Readers, Inside)))
      return refuse("any block may write any element of a scatter");
  }
  if (hasDetour(A, B) || hasDetour(B, A))
    return refuse("another kernel must run in between");

  Fragment F = extractFragment(G.nodes(), resultsOf(Members), [&](ValueId V) {
    return Values[V].IsRead && !Inside(V);
  });
  size_t Buffers = llvm::count(F.IsResult, true) +
                   llvm::count_if(F.Nodes, [](const Node &N) {
                     return N.Opcode == Op::Input;
                   });
  if (F.size() > MaxNodes || Buffers > MaxBuffers)
    return refuse("the kernel would grow too large");
  Expected<Frame> Loops = Frame::analyse(F, StridesOf, Sizes);
  if (!Loops)
    return Loops.takeError();
  if (Loops->Work > MaxWork)
    return refuse("the kernel would grow too large");
  if (Error Err = checkUpdates(F, *Loops))
    return Err;
  if (Error Err = Check(F, *Loops))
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

  // The producers of what it reads, and the latest others that read the same.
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

Segmentation weft::segment(const Graph &G,
                           llvm::function_ref<Shape(ValueId)> StridesOf,
                           llvm::function_ref<bool(ValueId)> IsWindow,
                           const Guards &Sizes, FrameCheck Check) {
  Segmenter S(G, StridesOf, Sizes, Check);
  S.chooseAnchors(IsWindow);
  return S.run();
}
