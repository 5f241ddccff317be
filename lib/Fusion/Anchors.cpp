//===- Anchors.cpp - The values that segments are made of -----------------===//
#include "Anchors.h"
#include "weft/Fusion/Simplify.h"
#include "weft/IdModel/Boxes.h"
#include "llvm/ADT/SetVector.h"

using namespace weft;

/// These limits, in the unit of Frame::Work, keep code size and compile time
/// linear. The first bounds a value that several readers each recompute, and
/// the second the work behind any one value.
constexpr unsigned MaxRecomputed = 48, MaxCone = 256;

/// Whether \p V is a reshape that does more than add and drop axes of extent 1.
static bool regroups(ArrayRef<Node> Nodes, ValueId V) {
  if (Nodes[V].Opcode != Op::Reshape)
    return false;
  Shape To = Nodes[V].Extents, From = Nodes[Nodes[V].Operands[0]].Extents;
  llvm::erase(To, 1);
  llvm::erase(From, 1);
  return To != From;
}

namespace {
/// The ops that compute a value from the values that are loaded from memory.
struct Cone {
  unsigned Work = 0;
  /// The longest chain of reshapes that regroup axes.
  unsigned NestedReshapes = 0;
  SmallVector<ValueId, 2> Leaves;
  /// Whether it has a reduction with no broadcast after it.
  bool Reduces = false;
  /// Whether that reduction is a matmul, and no value between the two is read.
  bool FollowsMatmul = false;
};

struct AnchorFinder : SegmentProblem {
  std::vector<Anchoring> Values = std::vector<Anchoring>(G.size());
  std::vector<Cone> Cones = std::vector<Cone>(G.size());
  std::vector<unsigned> Uses = countUses(G);
  /// How often each element is wanted. Slices may divide one use among them.
  std::vector<double> Reads = std::vector<double>(Uses.begin(), Uses.end());
  /// Whether a value's memory gets other content, so that none may read it.
  std::vector<bool> Overwritten = std::vector<bool>(G.size());
  /// When a scatter overwrites the memory that a reader would get it from, in
  /// the time of findLastUses().
  std::vector<uint64_t> Expires = std::vector<uint64_t>(G.size(), UINT64_MAX);
  std::vector<uint64_t> LastUses = findLastUses(G);
  /// Whether a broadcast repeats it.
  std::vector<bool> Expanded = std::vector<bool>(G.size());

  void store(ValueId V) {
    Values[V].IsAnchor = Values[V].MustStore = G[V].Opcode != Op::Input;
  }
  unsigned workOf(ValueId V) const {
    return Values[V].IsRead ? 1 : Cones[V].Work;
  }
  /// The \p Usual limit on the work behind \p V, or a refusal's if that is
  /// lower.
  size_t limitOf(ValueId V, size_t Usual) const {
    const Refusals::Limit *Lower = Refused.find(V);
    return Lower ? std::min(Lower->Nodes, Usual) : Usual;
  }
  bool needsMemory(const Node &N, size_t Operand) const;
  ValueId behindCopies(ValueId V) const;
  void storeOutput(const Output &O);
  void noteOperands(ValueId V);
  void capWork(ValueId V);
  void capParameters(ValueId V);
  void growCone(ValueId V);
  void storeBeforeExpiry(ValueId V);
  bool isShared(ValueId V) const { return Reads[V] > 1 + 1e-9; }
  bool followsItsOperand(ValueId V) const;
  bool isBetterRead(ValueId V) const;
  bool savesLoads(ValueId V) const;
  void findSources(ValueId Anchor);
};
} // namespace

/// A scatter works in its target's memory, and the library reads from memory.
bool AnchorFinder::needsMemory(const Node &N, size_t Operand) const {
  return (N.Opcode == Op::Scatter && Operand == 0) ||
         (N.Opcode == Op::Matmul && !asMatrix(G, N.Operands[Operand]));
}

/// A value that may be overwritten is recomputed from its operand.
ValueId AnchorFinder::behindCopies(ValueId V) const {
  while (Overwritten[V] && G[V].Opcode == Op::Copy && !Values[V].IsRead)
    V = G[V].Operands[0];
  return V;
}

void AnchorFinder::storeOutput(const Output &O) {
  store(O.Value);
  if (!O.Updates || G[O.Value].Opcode != Op::Copy)
    return;
  Values[O.Value].Updates = G.Inputs[*O.Updates].Value;
  Overwritten[O.Value] = true;
  Values[G[O.Value].Operands[0]].IsRead = true;
}

/// Records which operands of \p V must be in memory, are overwritten or are
/// broadcast. The readers of \p V must have been visited already.
void AnchorFinder::noteOperands(ValueId V) {
  const Node &N = G[V];
  if (N.Opcode == Op::Scatter) {
    store(V);
    if (N.Bits)
      Expires[N.Operands[0]] = 2 * uint64_t(V);
    else
      Overwritten[N.Operands[0]] = true;
  }
  if (N.Opcode == Op::Slice && Uses[V] == 1 && !isEmpty(N))
    Reads[N.Operands[0]] -= 1 - bytes(V) / bytes(N.Operands[0]);
  for (auto [I, Operand] : llvm::enumerate(N.Operands)) {
    if (needsMemory(N, I))
      store(Operand);
    if (ValueId Source = N.Opcode == Op::Mul && N.Bits & stagedBit(I)
                             ? sourceOf(G.nodes(), Operand)
                             : NoValue;
        Source != NoValue && !Overwritten[Source]) {
      store(Source);
      Values[Source].IsRead = true;
    }
    bool Passes = N.Opcode == Op::Reshape || N.Opcode == Op::Permute ||
                  widens(G.nodes(), V);
    if (N.Opcode == Op::Broadcast || (Passes && Expanded[V]))
      Expanded[Operand] = true;
  }
}

/// Makes \p V load its most expensive operands from memory, until the remaining
/// work is within the limit.
void AnchorFinder::capWork(ValueId V) {
  constexpr unsigned ReshapeWork = 4;
  size_t Cap = limitOf(V, MaxCone),
         MinSaved = std::clamp<size_t>(Cap / 2, 2, 8);
  const Node &N = G[V];
  unsigned &Work = Cones[V].Work;
  for (;;) {
    Work = N.Opcode == Op::Reshape    ? ReshapeWork
           : N.Opcode == Op::Constant ? 0
                                      : std::max(costOf(G.nodes(), V), 1u);
    ValueId Costliest = NoValue;
    for (auto [I, Operand] : llvm::enumerate(N.Operands)) {
      // The pieces of a concatenation are at other positions even if equal.
      if (!llvm::is_contained(ArrayRef(N.Operands).take_front(I), Operand) ||
          N.Opcode == Op::Concatenate)
        Work += workOf(Operand);
      // After a refusal the limit can be so low that a matmul's terms or a
      // broadcast would be stored. Those are far larger than their sources,
      // which isBetterRead() stores instead.
      if (Refused.find(V) &&
          (looksLikeMatmul(G.nodes(), V) || Expanded[Operand] ||
           G[Operand].Opcode == Op::Broadcast))
        continue;
      if (Costliest == NoValue ||
          workOf(behindCopies(Operand)) > workOf(Costliest))
        Costliest = behindCopies(Operand);
    }
    if (Work <= Cap || Costliest == NoValue || workOf(Costliest) < MinSaved ||
        Overwritten[Costliest])
      return;
    Values[Costliest].IsRead = true;
    // A copy of that operand now costs only a load and a move.
    for (ValueId Operand : N.Operands)
      if (Operand != Costliest && behindCopies(Operand) == Costliest)
        Cones[Operand].Work = 2;
  }
}

/// Collects the values that \p V's cone loads. While a kernel would have too
/// many parameters for them, the operand with the most is loaded instead.
void AnchorFinder::capParameters(ValueId V) {
  for (;;) {
    llvm::SmallSetVector<ValueId, 8> Leaves;
    ValueId Widest = NoValue;
    size_t Most = 1;
    for (ValueId Operand : G[V].Operands) {
      ValueId Source = behindCopies(Operand);
      if (Values[Operand].IsRead || Values[Source].IsRead) {
        Leaves.insert(Values[Operand].IsRead ? Operand : Source);
        continue;
      }
      Leaves.insert_range(Cones[Operand].Leaves);
      if (Cones[Operand].Leaves.size() > Most && !Overwritten[Source])
        Most = Cones[Widest = Source].Leaves.size();
    }
    ParameterCount Parameters;
    for (ValueId Leaf : llvm::concat<const ValueId>(Leaves, ArrayRef(V)))
      if (Leaves.size() > 2)
        Parameters.add(G[Leaf].Extents, StridesOf(Leaf));
    Cones[V].Leaves.assign(Leaves.begin(), Leaves.end());
    if (Parameters.fit() || Widest == NoValue)
      return;
    Values[Widest].IsRead = true;
  }
}

void AnchorFinder::growCone(ValueId V) {
  const Node &N = G[V];
  Cone &Own = Cones[V];
  capWork(V);
  capParameters(V);
  for (ValueId Operand : N.Operands) {
    const Cone &Below = Cones[Operand];
    Own.Reduces |= Below.Reduces && N.Opcode != Op::Broadcast;
    Own.FollowsMatmul |=
        N.Opcode != Op::Broadcast &&
        (Values[Operand].IsRead ? looksLikeMatmul(G.nodes(), Operand)
                                : Below.FollowsMatmul);
    if (!Values[Operand].IsRead)
      Own.NestedReshapes = std::max(Own.NestedReshapes, Below.NestedReshapes);
  }
  Own.Reduces |= N.Opcode == Op::Reduce;
  Own.NestedReshapes += regroups(G.nodes(), V);
}

/// A value that is wanted after a scatter has overwritten its sources must be
/// computed before.
void AnchorFinder::storeBeforeExpiry(ValueId V) {
  if (G[V].Opcode == Op::Scatter || G[V].Opcode == Op::Input)
    return;
  uint64_t First = UINT64_MAX;
  for (ValueId Operand : G[V].Operands)
    First = std::min(First, Expires[Operand]);
  if (LastUses[V] > First && !Overwritten[V]) {
    store(V);
    Values[V].IsRead = true;
  }
  Expires[V] = Values[V].IsRead ? UINT64_MAX : First;
}

/// Whether \p V's operand is better stored than \p V. A narrow value takes less
/// memory, and a matrix instruction can use it.
bool AnchorFinder::followsItsOperand(ValueId V) const {
  return isView(G[V].Opcode) ||
         ((Expanded[V] || Cones[V].FollowsMatmul) && widens(G.nodes(), V));
}

/// Whether \p V's readers should not compute it themselves.
bool AnchorFinder::isBetterRead(ValueId V) const {
  const Node &N = G[V];
  const Cone &Own = Cones[V];
  if (N.Opcode == Op::Input || isCollective(N))
    return true;
  if (Overwritten[V])
    return false;
  // A kernel stores the part of a sort that is wanted, and not whole rows.
  if (N.Opcode == Op::Slice && G[N.Operands[0]].Opcode == Op::Sort)
    return true;
  if (Own.NestedReshapes >= Frame::MaxNestedReshapes ||
      (Uses[V] > 1 && Own.Work > 2 * MaxRecomputed))
    return true;
  if (followsItsOperand(V))
    return false;
  // A matmul's epilogue costs nothing, while each reader would load all that
  // went into it.
  if (Own.FollowsMatmul && Uses[V] > 1)
    return true;
  // What follows a reduction is finished before a broadcast repeats it.
  if (Expanded[V] &&
      (Own.Reduces ||
       Own.Work > std::max<size_t>(limitOf(V, MaxRecomputed), 1)))
    return true;
  return isShared(V) && Own.Work > MaxRecomputed;
}

/// Whether \p V's readers would each load much more to compute it.
bool AnchorFinder::savesLoads(ValueId V) const {
  if (!isShared(V) || Overwritten[V] || followsItsOperand(V))
    return false;
  double Reread = 0;
  for (ValueId Leaf : Cones[V].Leaves)
    Reread += bytesFor(V, Leaf);
  return Reread > 1.5 * bytes(V) + LaunchBytes;
}

/// What \p Anchor reads becomes an anchor in turn.
void AnchorFinder::findSources(ValueId Anchor) {
  const Node &N = G[Anchor];
  Anchoring &Own = Values[Anchor];
  llvm::SmallSetVector<ValueId, 16> Seen;
  for (auto [I, Operand] : llvm::enumerate(N.Operands))
    if (needsMemory(N, I))
      Own.Sources.push_back(Operand);
    else
      Seen.insert(Operand);
  // The library reads through a window, even if the window is stored too.
  for (ValueId Operand : N.Operands)
    if (auto W = N.Opcode == Op::Matmul ? asMatrix(G, Operand) : std::nullopt)
      Seen.insert(W->Base);
  for (size_t I = 0; I < Seen.size(); ++I)
    if (ValueId At = Seen[I]; Values[At].IsRead)
      Own.Sources.push_back(At);
    else
      Seen.insert_range(G[At].Operands);
  for (ValueId Source : Own.Sources) {
    Values[Source].Readers.push_back(Anchor);
    Values[Source].IsAnchor = G[Source].Opcode != Op::Input;
  }
  Own.MustStore |= N.Opcode == Op::Matmul;
}

std::vector<Anchoring>
weft::findAnchors(const SegmentProblem &P,
                  const llvm::DenseSet<ValueId> &Reloaded) {
  const Graph &G = P.G;
  AnchorFinder Finder{P};
  for (const Output &O : G.Outputs)
    if (!isEmpty(G[O.Value]) && !P.IsWindow(O.Value))
      Finder.storeOutput(O);
  for (ValueId V = G.size(); V--;)
    Finder.noteOperands(V);
  for (ValueId V = 0; V < G.size(); ++V) {
    Finder.growCone(V);
    Anchoring &Own = Finder.Values[V];
    Own.IsRead |= Finder.isBetterRead(V);
    if (!Own.IsRead && !Reloaded.contains(V))
      Own.IsRead = Own.SavesLoads = Finder.savesLoads(V);
    Finder.storeBeforeExpiry(V);
  }
  for (ValueId V = G.size(); V--;)
    if (Finder.Values[V].IsAnchor)
      Finder.findSources(V);
  return std::move(Finder.Values);
}
