//===- WriteTiling.cpp - A tiling as schedule commands --------------------===//
#include "WriteTiling.h"
#include "weft/AutoSchedule/CostModel.h"
#include "llvm/ADT/DenseSet.h"

using namespace weft;

namespace {
/// The template's loops, in the order in which they end up.
enum Slot : unsigned {
  /// The alignment class comes first, so that a row's shift depends on no other
  /// loop.
  ClassGrid,
  OuterGrid,
  OuterSerial,
  InnerGrid,
  InnerCluster,
  InnerSerial,
  ReuseUnroll,
  OuterUnroll,
  OuterPieces,
  InnerPieces,
  InnerUnroll,
  HighThreads,
  RowsOfWarp,
  LowThreads,
  HeadThreads,
  ScanUnroll,
  Vector,
  // The remaining slots are axes and factors that are not yet divided.
  Outer,
  Inner,
  Head,
  Tile,
  Unit,
  FirstFactor
};
} // namespace

static LoopKind kindOf(unsigned L) {
  if (L == OuterGrid || L == ClassGrid || L == InnerGrid)
    return LoopKind::Grid;
  if (L == InnerCluster)
    return LoopKind::Cluster;
  if (L < ReuseUnroll || L > Vector)
    return LoopKind::Serial;
  if (L < HighThreads || L == ScanUnroll)
    return LoopKind::Unroll;
  return L < Vector ? LoopKind::Thread : LoopKind::Vector;
}

/// Deals the block's tile to its threads as one axis: \p First, the other of
/// Outer and Inner, then Head.
static void flattenTile(LoopWriter &W, int64_t Width, int64_t Threads,
                        Slot First = Outer) {
  W.arrange(
      [&](unsigned L) { return 2 * (L == First ? Outer : L) + (L != First); });
  for (Slot Part : {Outer, Inner, Head})
    W.rename(Part, Tile);
  W.mergeEquals();
  W.split(Tile, Width, Vector);
  W.split(Tile, Threads, LowThreads);
  W.rename(Tile, InnerUnroll);
}

namespace {
struct TilingWriter {
  CommandWriter &Out;
  const Fragment &F;
  const Frame &Loops;
  const Tiling &C;
  bool Backwards;

  /// The tensors that take each reference's loops.
  std::vector<SmallVector<std::string>> Followers;
  SmallVector<std::string> Recomputed;
  /// Tensors with loops of their own, and the width of their vectors.
  SmallVector<std::pair<std::string, int64_t>> Staged;
  /// The values that are staged loads, or are read through one.
  llvm::SmallDenseSet<ValueId> IsStaged;
  /// The copies of inputs that are in shared memory, that are loaded once
  /// before a serial loop, and that are prefetched in each round.
  SmallVector<std::string> InShared, Hoisted, EachRound;

  const std::string &name(ValueId V) const { return Out.S.name(F.Origin[V]); }
  void groupFactors(LoopWriter &W, const Frame::Reference &Ref, bool IsFirst);
  void alignRows(LoopWriter &W);
  void divideAmongBlocks(LoopWriter &W);
  void spreadRows(LoopWriter &W);
  void divideAmongThreads(LoopWriter &W);
  void divideStaged(LoopWriter W, int64_t Width);
  void defer(const LoopWriter &W);
  void addStagedAccesses();
  void addCache(ValueId Input);
  void assignTensor(ValueId V, bool Kept);
  void placeCaches(const LoopWriter &W);
  void run();
};
} // namespace

/// Splits the axes into their factors, and merges those into the template's.
void TilingWriter::groupFactors(LoopWriter &W, const Frame::Reference &Ref,
                                bool IsFirst) {
  W.splitIntoFactors(F, Loops.Ids, Ref.Tensor, FirstFactor, Unit);
  if (C.Reuse)
    W.split(FirstFactor + *C.Reuse, C.OuterUnroll, ReuseUnroll);
  SmallVector<std::pair<unsigned, Slot>> Order = {
      {Unit, C.Outer.empty() ? Unit : Outer}};
  auto Add = [&](ArrayRef<Factor> Factors, Slot To) {
    for (Factor X : Factors)
      Order.push_back({FirstFactor + X, To});
  };
  Add(C.Outer, Outer);
  Add(common(C.Pieces, Loops.Outer), OuterPieces);
  FactorList Own = IsFirst ? C.Inner : Ref.Inner;
  for (Factor X : without(C.Pieces, Loops.Outer)) {
    // Another reference unrolls a matching factor, so that each thread needs
    // the elements that it has loaded for the first reference.
    auto *Like = llvm::find_if(Own, [&](Factor Y) {
      return Loops.Ids.selectsPiece(Y) &&
             Loops.Ids.extent(Y) == Loops.Ids.extent(X);
    });
    if (IsFirst) {
      Add(X, InnerPieces);
    } else if (Like != Own.end() && *Like != Own.back()) {
      Add(*Like, InnerPieces);
      Own.erase(Like);
    }
  }
  for (Factor X : Own)
    Add(X, C.Spread.empty() ? Inner : Slot(FirstFactor + X));
  Add(C.Head, Head);
  auto Rank = [&](unsigned L) -> size_t {
    return llvm::find_if(Order, [&](auto &Entry) { return Entry.first == L; }) -
           Order.begin();
  };
  W.arrange(Rank);
  for (auto &[L, Extent] : W.Loops)
    L = L == ReuseUnroll ? L : Order[Rank(L)].second;
  W.mergeEquals();
  if (Ref.Backwards && W.has(Inner))
    Out.run("reverse", W.Name, W.find(Inner));
}

void TilingWriter::alignRows(LoopWriter &W) {
  Slot Along = C.AlongInner ? Inner : Outer,
       Across = C.AlongInner ? Outer : Inner;
  if (!W.has(Along))
    return;
  if (!C.AlongInner)
    W.arrange([&](unsigned L) { return L == Along ? Unit : L; });
  W.align(Along, C.Alignment, *C.Pitch);
  W.split(Across, C.AlignmentClasses, ClassGrid);
}

/// Leaves Outer and Inner as what one block has in one iteration.
void TilingWriter::divideAmongBlocks(LoopWriter &W) {
  if (int64_t At = W.find(Inner); W.has(Inner)) {
    Expr &Extent = W.Loops[At].second;
    // Whole rows may differ in length, and each has its own bound.
    int64_t Bound =
        Loops.HoldsWholeRows ? Out.S.sizes().boundOf(Extent) : C.Bound;
    if (Bound && !Extent.isConstant() &&
        Out.S.sizes().implies(Condition::lessEqual(Extent, Bound)))
      Out.run("resize", W.Name, At, Expr(0),
              Bound - std::exchange(Extent, Bound));
  }
  auto Divide = [&](Slot Axis, int64_t Size, Slot Rest, int64_t Ways,
                    Slot Among) {
    if (!W.has(Axis) || (Ways == 1 && W.extent(Axis).isConstant() &&
                         W.extent(Axis).constant() <= Size))
      return;
    W.rename(Axis, Rest);
    W.split(Rest, Size, Axis, /*KeepOuter=*/Ways > 1);
    W.split(Rest, Ways, Among);
  };
  Divide(Outer, C.outerStep(), C.Persistent ? OuterSerial : OuterGrid,
         std::max<int64_t>(C.Persistent, 1), OuterGrid);
  Divide(Inner, C.innerStep(), C.Transposes ? InnerGrid : InnerSerial,
         C.Splits > 1 ? C.Splits / C.AlignmentClasses : C.Cluster,
         C.Splits > 1 ? InnerGrid : InnerCluster);
  // If the side with fewer tiles varies fastest, neighbours along both sides
  // run close in time, and L2 merges the sectors that they share.
  if (C.Transposes && W.has(OuterGrid) && W.has(InnerGrid) &&
      Out.S.sizes().hint(W.extent(OuterGrid) - W.extent(InnerGrid)) < 0)
    std::swap(W.Loops[W.find(OuterGrid)].first,
              W.Loops[W.find(InnerGrid)].first);
  if (Backwards && W.has(OuterGrid) && !C.Persistent)
    Out.run("reverse", W.Name, W.find(OuterGrid));
}

/// Puts RowGap rows between those of one warp. The gap holds the rows of other
/// warps, and then the warp's own later rows.
void TilingWriter::spreadRows(LoopWriter &W) {
  int64_t Warps = C.block() / Target::WarpSize,
          Between = std::min(C.RowGap, Warps);
  W.split(Outer, Between, HighThreads);
  W.split(Outer, C.RowGap / Between, OuterUnroll);
  W.split(Outer, Target::WarpSize / C.InnerThreads, RowsOfWarp);
  W.split(Outer, Warps / Between, HighThreads);
  W.rename(Outer, OuterUnroll);
}

void TilingWriter::divideAmongThreads(LoopWriter &W) {
  if (C.Transposes) {
    if (C.Pitch)
      alignRows(W);
    Expr Side = W.extent(Outer);
    W.split(Outer, C.Pitch || exactDiv(Side, C.Line) ? C.Line : Side, Head);
    return flattenTile(W, C.Vector, C.block());
  }
  if (C.RowGap > 1)
    spreadRows(W);
  for (auto [X, Threads] : llvm::zip(C.Inner, C.Spread)) {
    W.split(FirstFactor + X, X == C.Inner.back() ? C.Vector : 1, Vector);
    W.split(FirstFactor + X, Threads, LowThreads);
    W.rename(FirstFactor + X, InnerUnroll);
  }
  W.split(Head, C.Vector, Vector);
  W.rename(Head, HeadThreads);
  for (bool OnInner : {false, true}) {
    Slot Axis = OnInner ? Inner : Outer;
    // Where the lanes run across the rows, each thread scans a run of
    // neighbours by itself.
    if (OnInner && Loops.Scans && !C.AlongInner)
      W.split(Axis, C.InnerUnroll, ScanUnroll,
              /*KeepOuter=*/C.InnerThreads > 1);
    // The shorter ones of whole rows are spread over all threads too.
    int64_t Width = OnInner ? C.innerVector() : C.outerVector();
    while (Loops.HoldsWholeRows && Width > 1 && W.has(Axis) &&
           W.extent(Axis).max() <= Width / 2 * C.InnerThreads)
      Width /= 2;
    W.split(Axis, Width, Vector,
            /*KeepOuter=*/(OnInner ? C.InnerThreads : C.OuterThreads) > 1);
    W.split(Axis, OnInner ? C.InnerThreads : C.OuterThreads,
            OnInner == C.AlongInner ? LowThreads : HighThreads);
    W.rename(Axis, OnInner ? InnerUnroll : OuterUnroll);
  }
}

/// Deals a staged tensor's tile to the threads in the order of its own memory.
void TilingWriter::divideStaged(LoopWriter W, int64_t Width) {
  flattenTile(W, Width, C.block(), C.Crosswise == C.AlongInner ? Inner : Outer);
  W.parallelize(kindOf);
}

/// Leaves what is reduced across the grid to a second kernel.
void TilingWriter::defer(const LoopWriter &W) {
  auto IsInner = [&](unsigned L) {
    if (L == HighThreads || L == LowThreads)
      return (L == LowThreads) == C.AlongInner;
    return L == Vector
               ? C.AlongInner || !C.Head.empty()
               : L == InnerCluster || L == InnerSerial || L == InnerPieces ||
                     L == InnerUnroll || L == HeadThreads;
  };
  SmallVector<std::string> Deferred;
  for (ValueId V = 0; V < F.size(); ++V) {
    bool Late = Loops.Roles[V].Late;
    if (F[V].Opcode != Op::Reduce ||
        (!Late && C.Splits == 1 && !C.Transposes) || F.leader(V) != V)
      continue;
    AxisList InBlock;
    for (auto [At, L] : llvm::enumerate(W.Loops))
      if (kindOf(L.first) != LoopKind::Grid && L.first != Unit &&
          (C.Transposes || IsInner(L.first) != Late))
        InBlock.push_back(At);
    Out.make("rfactor", name(V), "_partial", InBlock);
    Deferred.push_back(name(V));
  }
  Out.runOnAll("defer", Deferred);
}

void TilingWriter::addStagedAccesses() {
  for (auto [Which, Width] : C.Staged) {
    const Frame::Access &A = Loops.Accesses[Which];
    if (A.IsStore) {
      Staged.push_back(
          {Out.make("cache_fork", name(A.Holder), "_tile"), Width});
      if (C.Crosswise)
        continue;
      // The rows lie end to end in shared memory, as they do in the result.
      AxisList Order = axisRange(0, F[A.Tensor].rank());
      std::stable_partition(Order.begin(), Order.end(), [&](int64_t Axis) {
        return llvm::any_of(Loops.Ids.factors(A.Tensor, Axis),
                            [&](Factor X) { return Loops.isOuter(X); });
      });
      Out.run("set_allocation_order", name(A.Tensor), Order);
      continue;
    }
    bool IsInput = F[A.Holder].Opcode == Op::Input;
    std::string Name = IsInput
                           ? Out.make("cache_after", name(A.Holder), "_tile")
                           : name(A.Holder);
    IsStaged.insert(A.Holder);
    Staged.push_back({Name, Width});
    InShared.push_back(Name);
    if (IsInput && C.Persistent)
      EachRound.push_back(Name);
  }
}

void TilingWriter::addCache(ValueId Input) {
  const Frame::Role &Role = Loops.Roles[Input];
  FactorList Own = Loops.Ids.factors(Input);
  bool Plain = !Role.Recomputed && Role.Follows == 0 && !Own.empty();
  bool Shared = llvm::is_contained(C.Cached, Input);
  // Unless they are prefetched too, a row's scalars make each round wait for
  // memory.
  bool Ahead = Plain && !Role.HasInner && C.Persistent &&
               !(C.Cached.empty() && C.Staged.empty());
  Ahead |= Plain && Role.HasInner && C.Prefetches;
  // An operand that all rows share is loaded once, since it may be misaligned
  // and expensive.
  bool Once = Plain && (C.AlignmentClasses > 1 || C.Persistent) &&
              llvm::all_of(Own, [&](Factor X) {
                return Loops.isOuter(X) != C.AlongInner;
              });
  if (!Shared && !Ahead && !Once)
    return;
  std::string Name = Out.make("cache_after", name(Input), "_row");
  if (Shared && C.CopyWidth)
    Staged.push_back({Name, C.CopyWidth});
  else
    Followers[0].push_back(Name);
  // Scalars in registers need no barrier, but in a long loop body ptxas tends
  // to make each round wait for their loads.
  bool TwoRows =
      C.OuterUnroll > 1 && C.OuterThreads == 1 && C.Keep != Tiling::Shared;
  if (Shared || (Ahead && C.Persistent && TwoRows && C.Cluster == 1))
    InShared.push_back(Name);
  (Once ? Hoisted : EachRound).push_back(Name);
}

/// Records whether \p V follows a reference or is recomputed.
void TilingWriter::assignTensor(ValueId V, bool Kept) {
  const Frame::Role &Role = Loops.Roles[V];
  bool Again = Role.Recomputed ||
               (Kept && (C.Keep != Tiling::Computed || Role.Follows > 0));
  // Temporary views and constants are never held anywhere.
  if (name(V).starts_with('_') && !F.IsResult[V] &&
      (isView(F[V].Opcode) || F[V].Operands.empty()))
    return;
  if (Again)
    Recomputed.push_back(name(V));
  if (Role.Follows >= 0 && (!Again || F.IsResult[V]) &&
      V != Loops.References[Role.Follows].Tensor)
    Followers[Role.Follows].push_back(name(V));
}

void TilingWriter::placeCaches(const LoopWriter &W) {
  for (const std::string &Name : InShared)
    Out.run("set_memory", Name, "shared");
  Slot Round = C.Prefetches ? InnerSerial : OuterSerial;
  for (const std::string &Name : EachRound) {
    Out.run("inline_at", Name, W.has(Round) ? W.find(Round) + 1 : 0);
    if (W.has(Round))
      Out.run("prefetch", Name);
  }
  for (const std::string &Name : Hoisted)
    Out.run("inline_at", Name, Expr(0));
}

void TilingWriter::run() {
  Followers.resize(Loops.References.size());
  addStagedAccesses();
  std::vector<bool> Kept = findKeptTensors(F, Loops);
  for (ValueId V = 0; V < F.size(); ++V)
    if (!IsStaged.contains(V))
      F[V].Opcode == Op::Input ? addCache(V) : assignTensor(V, Kept[V]);

  std::vector<LoopWriter> Writers;
  for (auto [I, Ref] : llvm::enumerate(Loops.References)) {
    LoopWriter &W = Writers.emplace_back(Out, name(Ref.Tensor));
    groupFactors(W, Ref, !I);
    if (C.Pitch && !C.Transposes && !I)
      alignRows(W);
    divideAmongBlocks(W);
    if (!I)
      for (auto &[Name, Width] : Staged)
        divideStaged(W.copyTo(Name), Width);
    divideAmongThreads(W);
    W.parallelize(kindOf);
    if (Staged.empty() && Loops.References.size() == 1)
      Out.run("propagate", W.Name);
    else if (!Followers[I].empty())
      Out.run("propagate", W.Name, Out.named("to", Followers[I]));
  }
  Out.runOnAll("recompute", Recomputed);
  placeCaches(Writers[0]);
  defer(Writers[0]);
  Out.run("inline_most");
}

void weft::writeTiling(CommandWriter &Out, const Fragment &F,
                       const Frame &Loops, const Tiling &C, bool Backwards) {
  TilingWriter{Out, F, Loops, C, Backwards}.run();
}
