//===- WriteTiling.cpp - A tiling as schedule commands --------------------===//
#include "WriteTiling.h"
#include "llvm/ADT/bit.h"

using namespace weft;

namespace {
/// The template's loops, in the order in which they end up.
enum Slot : unsigned {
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
  LowThreads,
  HeadThreads,
  Vector,
  // Not yet divided.
  Outer,
  Inner,
  Head,
  Tile,
  Unit,
  FirstFactor
};

/// Transforms one tensor, and remembers which loop is which.
class LoopWriter {
public:
  LoopWriter(CommandWriter &Out, std::string Name)
      : Name(std::move(Name)), Out(Out) {}
  std::string Name;
  SmallVector<std::pair<unsigned, Expr>, 8> Loops;

  int64_t find(unsigned Which) const {
    return llvm::find_if(Loops, [&](auto &L) { return L.first == Which; }) -
           Loops.begin();
  }
  bool has(unsigned Which) const { return find(Which) < int64_t(Loops.size()); }
  void rename(unsigned From, unsigned To) {
    if (has(From))
      Loops[find(From)].first = To;
  }

  /// Takes a loop \p Low of \p Size out of \p From, unless one part would be
  /// all.
  void split(unsigned From, const Expr &Size, unsigned Low,
             bool KeepOuter = false) {
    if (!has(From) || Size == 1)
      return;
    int64_t At = find(From);
    Expr &Extent = Loops[At].second;
    if (Extent == Size && !KeepOuter)
      return rename(From, Low);
    Out.run("split", Name, At, Size);
    Extent = exactDiv(Extent, Size).value_or(ceilDiv(Extent, Size));
    Loops.insert(Loops.begin() + At + 1, {Low, Size});
  }

  /// Sorts the loops by \p Rank.
  void arrange(llvm::function_ref<size_t(unsigned)> Rank) {
    AxisList Order = axisRange(0, Loops.size());
    llvm::stable_sort(Order, [&](int64_t A, int64_t B) {
      return Rank(Loops[A].first) < Rank(Loops[B].first);
    });
    if (!llvm::is_sorted(Order))
      Out.run("reorder", Name, Order);
    llvm::stable_sort(
        Loops, [&](auto &A, auto &B) { return Rank(A.first) < Rank(B.first); });
  }

  /// Merges neighbours that go by the same name.
  void mergeEquals() {
    for (int64_t At = 0; At + 1 < int64_t(Loops.size());) {
      if (Loops[At].first != Loops[At + 1].first) {
        ++At;
        continue;
      }
      Out.run("merge", Name, At);
      Loops[At].second = Loops[At].second * Loops[At + 1].second;
      Loops.erase(Loops.begin() + At + 1);
    }
  }

  /// Deals the block's tile to its threads as one axis: Outer, Inner, then
  /// Head.
  void flattenTile(int64_t Width, int64_t Threads) {
    arrange([](unsigned L) { return L; });
    for (Slot Part : {Outer, Inner, Head})
      rename(Part, Tile);
    mergeEquals();
    split(Tile, Width, Vector);
    split(Tile, Threads, LowThreads);
    rename(Tile, InnerUnroll);
  }

  void parallelize() {
    arrange([](unsigned L) { return L; });
    for (auto [At, L] : llvm::enumerate(Loops)) {
      unsigned Which = L.first;
      LoopKind Kind = Which == OuterGrid || Which == InnerGrid ? LoopKind::Grid
                      : Which == InnerCluster ? LoopKind::Cluster
                      : Which < ReuseUnroll || Which > Vector ? LoopKind::Serial
                      : Which < HighThreads                   ? LoopKind::Unroll
                      : Which < Vector ? LoopKind::Thread
                                       : LoopKind::Vector;
      if (Kind != LoopKind::Serial && L.second != 1)
        Out.run("parallelize", Name, int64_t(At), nameOf(Kind));
    }
  }

private:
  CommandWriter &Out;
};

struct TilingWriter {
  CommandWriter &Out;
  const Fragment &F;
  const Frame &Loops;
  const Tiling &C;
  bool Backwards;

  const std::string &name(ValueId V) const { return Out.S.name(F.Origin[V]); }
  int64_t vectorOf(bool OnInner) const {
    return OnInner ? C.innerVector() : C.outerVector();
  }
  void groupFactors(LoopWriter &W, const Frame::Reference &Ref, bool IsFirst);
  void divideAmongBlocks(LoopWriter &W, bool IsFirst);
  void divideAmongThreads(LoopWriter &W);
  void defer(const LoopWriter &W);
  void run();
};
} // namespace

/// Splits the axes into their factors, and merges those into the template's.
void TilingWriter::groupFactors(LoopWriter &W, const Frame::Reference &Ref,
                                bool IsFirst) {
  Shape Root = rootShape(F.Nodes, Ref.Tensor);
  for (auto [Axis, Extent] : llvm::enumerate(Root)) {
    W.Loops.push_back({Unit, Extent});
    FactorList Factors = Loops.Ids.factors(Ref.Tensor, Axis);
    if (!Factors.empty())
      W.Loops.back().first = FirstFactor + Factors[0];
    for (Factor X :
         llvm::reverse(ArrayRef(Factors).drop_front(!Factors.empty())))
      W.split(FirstFactor + Factors[0], Loops.Ids.extent(X), FirstFactor + X);
  }
  if (C.Reuse)
    W.split(FirstFactor + *C.Reuse, C.OuterUnroll, ReuseUnroll);
  SmallVector<std::pair<unsigned, Slot>> Order = {
      {Unit, C.Outer.empty() ? Unit : Outer}};
  auto Add = [&](ArrayRef<Factor> Factors, Slot To) {
    for (Factor X : Factors)
      Order.push_back({FirstFactor + X, To});
  };
  Add(C.Outer, Outer);
  for (bool IsOuter : {true, false})
    for (Factor X : C.Pieces)
      if (Loops.isOuter(X) == IsOuter && (IsOuter || IsFirst))
        Add(X, IsOuter ? OuterPieces : InnerPieces);
  // Another reference unrolls a like factor, so that its threads want the
  // elements that they have loaded for the first.
  FactorList Own = IsFirst ? C.Inner : Ref.Inner;
  for (Factor X : IsFirst ? FactorList() : C.Pieces)
    if (auto *Like = llvm::find_if(Own,
                                   [&](Factor Y) {
                                     return Loops.Ids.selectsPiece(Y) &&
                                            Loops.Ids.extent(Y) ==
                                                Loops.Ids.extent(X);
                                   });
        !Loops.isOuter(X) && Like != Own.end() && *Like != Own.back()) {
      Add(*Like, InnerPieces);
      Own.erase(Like);
    }
  Add(Own, Inner);
  Add(C.Head, Head);
  auto Rank = [&](unsigned L) -> size_t {
    return llvm::find_if(Order, [&](auto &Entry) { return Entry.first == L; }) -
           Order.begin();
  };
  W.arrange(Rank);
  for (auto &[L, Extent] : W.Loops)
    L = L == ReuseUnroll ? L : Order[Rank(L)].second;
  W.mergeEquals();
}

/// Leaves Outer and Inner as what one block has in one iteration.
void TilingWriter::divideAmongBlocks(LoopWriter &W, bool IsFirst) {
  if (int64_t At = W.find(Inner); W.has(Inner)) {
    Expr &Extent = W.Loops[At].second;
    if (IsFirst && C.Pitch) {
      Out.run("align", W.Name, At, C.Vector, *C.Pitch);
      Extent = Extent + C.slack();
    }
    if (C.Bound && !Extent.isConstant() &&
        Out.S.sizes().implies(Condition::lessEqual(Extent, C.Bound)))
      Out.run("resize", W.Name, At, Expr(0),
              C.Bound - std::exchange(Extent, C.Bound));
  }
  auto Divide = [&](Slot Axis, int64_t Size, Slot Rest, int64_t Ways,
                    Slot Among) {
    if (!W.has(Axis) ||
        (Ways == 1 && W.Loops[W.find(Axis)].second.isConstant() &&
         W.Loops[W.find(Axis)].second.constant() <= Size))
      return;
    W.rename(Axis, Rest);
    W.split(Rest, Size, Axis, /*KeepOuter=*/Ways > 1);
    W.split(Rest, Ways, Among);
  };
  int64_t OuterTile =
      vectorOf(false) * C.OuterThreads * (C.Reuse ? 1 : C.OuterUnroll);
  Divide(Outer, C.Transposes ? C.OuterTile : OuterTile,
         C.Resident ? OuterSerial : OuterGrid, std::max<int64_t>(C.Resident, 1),
         OuterGrid);
  Divide(Inner, C.Transposes ? C.InnerTile : C.innerStep(),
         C.Transposes ? InnerGrid : InnerSerial, C.Cluster * C.Splits,
         C.Splits > 1 ? InnerGrid : InnerCluster);
  // With the side that has fewer tiles fastest, neighbours along both sides run
  // close in time, and L2 joins the sectors that they share.
  if (C.Transposes && W.has(OuterGrid) && W.has(InnerGrid) &&
      Out.S.sizes().hint(W.Loops[W.find(OuterGrid)].second -
                         W.Loops[W.find(InnerGrid)].second) < 0)
    std::swap(W.Loops[W.find(OuterGrid)].first,
              W.Loops[W.find(InnerGrid)].first);
  if (Backwards && W.has(OuterGrid) && !C.Resident)
    Out.run("reverse", W.Name, W.find(OuterGrid));
}

void TilingWriter::divideAmongThreads(LoopWriter &W) {
  if (C.Transposes) {
    Expr Side = W.Loops[W.find(Outer)].second;
    W.split(Outer, exactDiv(Side, C.Line) ? C.Line : Side, Head);
    return W.flattenTile(C.Vector, C.block());
  }
  W.split(Head, C.Vector, Vector);
  W.rename(Head, HeadThreads);
  for (bool OnInner : {false, true}) {
    Slot Axis = OnInner ? Inner : Outer;
    W.split(Axis, vectorOf(OnInner), Vector,
            /*KeepOuter=*/(OnInner ? C.InnerThreads : C.OuterThreads) > 1);
    W.split(Axis, OnInner ? C.InnerThreads : C.OuterThreads,
            OnInner == C.AlongInner ? LowThreads : HighThreads);
    W.rename(Axis, OnInner ? InnerUnroll : OuterUnroll);
  }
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
    if (F[V].Opcode != Op::Reduce || (!Late && C.Splits == 1) ||
        F.leader(V) != V)
      continue;
    AxisList InBlock;
    for (auto [At, L] : llvm::enumerate(W.Loops))
      if (L.first != OuterGrid && L.first != InnerGrid && L.first != Unit &&
          IsInner(L.first) != Late)
        InBlock.push_back(At);
    Out.make("rfactor", name(V), "_partial", InBlock);
    Deferred.push_back(name(V));
  }
  if (!Deferred.empty())
    Out.run("defer", Deferred);
}

void TilingWriter::run() {
  std::vector<SmallVector<std::string>> Followers(Loops.References.size());
  SmallVector<std::string> Recomputed, Caches, Ahead;
  std::vector<bool> Kept = findKeptTensors(F, Loops), IsStaged(F.size());
  SmallVector<std::pair<std::string, int64_t>> Staged;
  for (auto [Which, Width] : C.Staged) {
    const Frame::Access *A = &Loops.Accesses[Which];
    bool IsView = !A->IsStore && F[A->Holder].Opcode != Op::Input;
    IsStaged[A->Holder] = !A->IsStore;
    Staged.push_back({IsView
                          ? name(A->Holder)
                          : Out.make(A->IsStore ? "cache_fork" : "cache_after",
                                     name(A->Holder), "_tile"),
                      Width});
    if (!A->IsStore)
      Out.run("set_memory", Staged.back().first, "shared");
    if (!A->IsStore || C.Transposes)
      continue;
    AxisList Order = axisRange(0, F[A->Tensor].rank());
    std::stable_partition(Order.begin(), Order.end(), [&](int64_t Axis) {
      return llvm::any_of(Loops.Ids.factors(A->Tensor, Axis),
                          [&](Factor X) { return Loops.isOuter(X); });
    });
    Out.run("set_allocation_order", name(A->Tensor), Order);
  }
  for (ValueId V = 0; V < F.size(); ++V) {
    const Frame::Role &Role = Loops.Roles[V];
    if (F[V].Opcode == Op::Input) {
      bool Shared = llvm::is_contained(C.Cached, V);
      bool Scalar = C.Resident && !C.Cached.empty() && !Role.Recomputed &&
                    !Role.HasInner && Role.Follows == 0 &&
                    !Loops.Ids.factors(V).empty();
      if (Shared || Scalar)
        Followers[0].push_back(
            (Shared ? Caches : Ahead)
                .emplace_back(Out.make("cache_after", name(V), "_row")));
      continue;
    }
    if (IsStaged[V])
      continue;
    bool Unbounded = Role.Follows > 0 && Kept[V];
    bool Again =
        Role.Recomputed || (Kept[V] && C.Keep != Tiling::Computed) || Unbounded;
    // Temporary views and constants are never held anywhere.
    bool Free = name(V).starts_with('_') &&
                (isView(F[V].Opcode) || F[V].Operands.empty()) &&
                !F.IsResult[V];
    if (Again && !Free)
      Recomputed.push_back(name(V));
    if (Role.Follows >= 0 && !Free && (!Again || F.IsResult[V]) &&
        V != Loops.References[Role.Follows].Tensor)
      Followers[Role.Follows].push_back(name(V));
  }

  std::vector<LoopWriter> Writers;
  for (auto [I, Ref] : llvm::enumerate(Loops.References)) {
    LoopWriter &W = Writers.emplace_back(Out, name(Ref.Tensor));
    groupFactors(W, Ref, !I);
    divideAmongBlocks(W, !I);
    for (auto &[Name, Width] : Staged) {
      LoopWriter Own = W;
      Out.run("set_loop_domain", Own.Name = Name, Out.named("like", W.Name));
      Own.flattenTile(Width, C.block());
      Own.parallelize();
    }
    divideAmongThreads(W);
    W.parallelize();
    if (Staged.empty() && Loops.References.size() == 1)
      Out.run("propagate", W.Name);
    else if (!Followers[I].empty())
      Out.run("propagate", W.Name, Out.named("to", Followers[I]));
  }
  if (!Recomputed.empty())
    Out.run("recompute", Recomputed);
  for (const std::string &Name : Caches)
    Out.run("set_memory", Name, "shared");
  for (const std::string &Name : llvm::concat<std::string>(Caches, Ahead)) {
    bool Loops = Writers[0].has(OuterSerial);
    Out.run("inline_at", Name, Loops ? Writers[0].find(OuterSerial) + 1 : 0);
    if (Loops)
      Out.run("prefetch", Name);
  }
  defer(Writers[0]);
  Out.run("inline_most");
}

void weft::writeTiling(CommandWriter &Out, const Fragment &F,
                       const Frame &Loops, const Tiling &C, bool Backwards) {
  TilingWriter{Out, F, Loops, C, Backwards}.run();
}
