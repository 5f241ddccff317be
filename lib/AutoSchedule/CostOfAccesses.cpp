//===- CostOfAccesses.cpp - What a tiling's loads and stores take ---------===//
#include "Search.h"
#include "weft/KernelIR/Passes.h"
#include "llvm/ADT/DenseSet.h"

using namespace weft;

constexpr double SectorBytes = Target::SectorBytes, LineBytes = 128,
                 MinCopyBytes = 4;

int64_t CostModel::width(const Access &A, const FactorList &Factors,
                         int64_t Most) {
  auto [Entry, New] = Widths.try_emplace({&A, Factors, Most}, 1);
  if (!New || Factors.empty())
    return Entry->second;
  Shape Digits = extentsOf(Loops.Ids, Factors);
  // The lowering will ask the same question of the same address.
  auto At = [&](int64_t Width, int64_t Lane) {
    Shape Index = unflatten(
        Expr::variable(~0u, ceilDiv(product(Digits), Width) + 1) * Width + Lane,
        Digits);
    return substituteVariables(A.Address, [&](Factor X) {
      size_t Place = llvm::find(Factors, X) - Factors.begin();
      return Place < Index.size() ? std::optional(Index[Place]) : std::nullopt;
    });
  };
  int64_t Limit =
      std::max<int64_t>(Buffers[A.Tensor].Alignment / A.ElementBytes, 1);
  for (int64_t Width = Most; Width > 1; Width /= 2) {
    Expr First = At(Width, 0), Span = At(Width, Width - 1) - First;
    if (Span == 0 && Width == Most)
      return Entry->second = 0;
    int64_t Step = Span.constant() / (Width - 1);
    // Slices with a step of two fill each other's gaps.
    if (Span != Step * (Width - 1) || !Step || std::abs(Step) > 2)
      continue;
    Expr Lowest = Step < 0 ? First + Span : First - First.constant() % Step;
    if (Width <= Limit && Lowest.divisor() % Width == 0)
      return Entry->second = Width;
  }
  return 1;
}

std::pair<double, double> CostModel::footprint(const Access &A,
                                               const FactorList &Factors,
                                               int64_t Vector) {
  auto [Entry, New] = Footprints.try_emplace({&A, Factors, Vector});
  if (!New)
    return Entry->second;
  llvm::SmallDenseSet<int64_t> Lines, Sectors;
  for (int64_t I = 0; I < Target::WarpSize * Vector; ++I) {
    int64_t Byte = 0, Rest = I;
    for (Factor X : llvm::reverse(Factors)) {
      Byte += Rest % extent(X) * A.stride(X) * A.ElementBytes;
      Rest /= extent(X);
    }
    Sectors.insert(Byte / Target::SectorBytes);
    if (I % Vector == 0)
      Lines.insert(Byte / int64_t(LineBytes));
  }
  return Entry->second = {Lines.size(), Sectors.size()};
}

/// The longest vector and the most unrolled iterations of a pointwise tiling.
constexpr int64_t PathSteps = 16;

ArrayRef<int64_t> CostModel::path(const Access &A, Factor X) {
  auto [Entry, New] = Paths.try_emplace({&A, X});
  if (!New)
    return Entry->second;
  Expr Step = Expr::variable(~0u, PathSteps);
  Expr Address = substituteVariables(A.Address, [&](Factor Y) {
    return Expr(llvm::alignDown(extent(Y) / 2, PathSteps)) +
           (Y == X ? Step : 0);
  });
  for (int64_t I : llvm::seq(PathSteps))
    Entry->second.push_back(Sizes.hint(Address.substitute(Step, I)));
  return Entry->second;
}

double CostModel::bankPasses(const Tiling &C, int64_t ElementBytes) const {
  constexpr int64_t Banks = 32, WordBytes = 4;
  int64_t Apart = C.RowGap * extent(C.Inner);
  double Mean = 0;
  // Every other row of narrow elements starts within a word.
  for (int64_t Start : {0, 1}) {
    std::array<int64_t, Banks> Words = {};
    for (int64_t Lane = 0, Last = -1; Lane < Target::WarpSize; ++Lane) {
      int64_t At =
          Start + Lane / C.InnerThreads * Apart + Lane % C.InnerThreads;
      int64_t Word = At * ElementBytes / WordBytes;
      Words[Word % Banks] += std::exchange(Last, Word) != Word;
    }
    Mean += *llvm::max_element(Words) / 2.0;
  }
  return Mean;
}

/// Adds up the accesses of one thread.
class CostModel::TrafficCounter {
public:
  TrafficCounter(CostModel &Model, const Tiling &C, const Geometry &G);
  void add(const Access &A);
  Traffic Sum;

private:
  CostModel &Model;
  const Coefficients &K;
  const Frame &Loops;
  const Tiling &C;
  const Geometry &G;
  /// The factors that a vector runs along.
  FactorList Along;
  /// The block's threads along those factors. Its strip is the run of
  /// neighbouring elements that it covers in one iteration.
  int64_t Lanes;
  double Strip;
  /// Whether the strip spans the axis, so that it continues into the block's
  /// next strip.
  bool Whole;
  /// The vectors that are counted already: the first access with the same
  /// tensor, direction and variable part of the address, and a position.
  llvm::SmallDenseSet<std::pair<const Access *, int64_t>, 16> Seen;

  /// The accesses that addTogether() has counted.
  llvm::SmallDenseSet<const Access *, 16> Counted;

  bool isCached(const Access &A) const {
    return !A.IsStore && llvm::is_contained(C.Cached, A.Tensor);
  }
  bool isAtomic(const Access &A) const {
    const Node &N = Model.F[A.Tensor];
    return A.IsStore && N.Opcode == Op::Scatter &&
           N.Combine != Combiner::Replace;
  }
  /// Whether the rows of a transpose's tile lie end to end in \p A.
  bool hasWholeSide(const Access &A) const {
    return C.Transposes && A.stride(C.Inner.back()) == C.OuterTile;
  }
  /// How far \p A moves for each element of a vector, which in an enlargement
  /// is less than 1.
  double slope(const Access &A) {
    ArrayRef<int64_t> Path = Model.path(A, Along.back());
    return 2.0 * std::abs(Path[PathSteps / 2] - Path[0]) / PathSteps;
  }
  double countVectors(const Access &A);
  bool isCutOut(const Access &A, int64_t Width) const;
  double splitShare(const Access &A, int64_t Width) const;
  void addStaged(const Access &A, int64_t Width);
  void holdInLoop(double Loads, double Bytes);
  bool addTogether(const Access &First);
  SmallVector<int64_t> elementsOf(ArrayRef<const Access *> Group);
  void addDirect(const Access &A);
  void addVectors(const Access &A, double Vectors, int64_t Width);
};

CostModel::TrafficCounter::TrafficCounter(CostModel &Model, const Tiling &C,
                                          const Geometry &G)
    : Model(Model), K(Model.K), Loops(Model.Loops), C(C), G(G) {
  Along = C.Head.empty() ? C.along() : C.Head;
  // The factors outside the reused one are not contiguous with those inside it.
  if (C.Reuse && !C.AlongInner)
    Along = inside(Along, *C.Reuse);
  Lanes = C.HeadThreads * (C.AlongInner ? C.InnerThreads : C.OuterThreads);
  Strip = C.Transposes ? C.OuterTile : Lanes * C.Vector;
  if (!C.Transposes && C.Head.empty() && !C.Reuse)
    Strip *= C.AlongInner ? C.InnerUnroll : C.OuterUnroll;
  Whole = Strip >= Model.extent(C.along()) * Model.extent(C.Head);
}

void CostModel::TrafficCounter::add(const Access &A) {
  const Frame::Role &Role = Loops.Roles[A.Tensor];
  for (const Tiling::StagedAccess &S : C.Staged)
    if (&Loops.Accesses[S.Access] == &A)
      return addStaged(A, S.Width);
  // A store that happens once for each row or column is negligible.
  if (A.IsStore && (Model.F[A.Tensor].Opcode == Op::Reduce || Role.Late ||
                    (!Role.HasInner && !Loops.References[0].Inner.empty())))
    return;
  if (!Counted.contains(&A) && !addTogether(A))
    addDirect(A);
}

/// The distinct addresses at which a thread has the accesses of \p Group, in
/// order.
SmallVector<int64_t>
CostModel::TrafficCounter::elementsOf(ArrayRef<const Access *> Group) {
  SmallVector<std::pair<Factor, int64_t>> Unrolled = {{Along.back(), C.Vector}};
  if (C.Reuse)
    Unrolled.push_back({*C.Reuse, C.OuterUnroll});
  for (Factor X : C.Pieces)
    Unrolled.push_back({X, Model.extent(X)});
  SmallVector<int64_t> All;
  for (const Access *A : Group) {
    SmallVector<int64_t> Own = {Model.path(*A, Along.back())[0]};
    for (auto [X, Count] : Unrolled) {
      ArrayRef<int64_t> Path = Model.path(*A, X);
      for (size_t I : llvm::seq(Own.size()))
        for (int64_t At : Path.slice(1, Count - 1))
          Own.push_back(Own[I] + At - Path[0]);
    }
    All.append(Own);
  }
  llvm::sort(All);
  All.erase(llvm::unique(All), All.end());
  return All;
}

/// Accesses that are no vectors on their own may be so together, as are the
/// taps of a stencil or the components of a point. If \p First leads such a
/// group, this merges its elements as the vectorizer will, and returns true.
bool CostModel::TrafficCounter::addTogether(const Access &First) {
  constexpr double Warp = Target::WarpSize;
  if (Loops.Reductions || Loops.Scans || C.Transposes || Along.empty() ||
      !Model.KnowsAddresses || !Loops.isLarge(First) || isAtomic(First) ||
      Loops.extent(Along.back()).divisor() % C.Vector ||
      Model.extent(Along.back()) < 2 * PathSteps)
    return false;
  int64_t Size = First.ElementBytes;
  // These are the elements between the vectors of neighbouring lanes.
  double Step = C.Vector * slope(First);
  SmallVector<const Access *> Group;
  bool AreVectors = true;
  for (const Access &A : Loops.Accesses)
    if (A.Tensor == First.Tensor && A.IsStore == First.IsStore &&
        llvm::all_of(C.Outer, [&](Factor X) {
          return A.stride(X) == First.stride(X);
        })) {
      Group.push_back(&A);
      int64_t Most = std::min(C.Vector, fullVector(A)),
              Width = Model.width(A, Along, Most);
      if (Step >= C.Vector && isCutOut(A, Width))
        return false;
      AreVectors &= Width == Most;
    }
  bool HasComponents = Model.hasWholePoints(C);
  if (!Step || First.stride(Along.back()) * Size > Target::VectorBytes ||
      (!HasComponents && (AreVectors || Group.size() == 1)))
    return false;
  Counted.insert_range(Group);

  uint64_t Aligned =
      Step < 1 ? 1
               : llvm::MinAlign(
                     Step, std::clamp<int64_t>(
                               Model.Buffers[First.Tensor].Alignment / Size, 1,
                               fullVector(First)));
  for (Factor X : ArrayRef(C.Outer).drop_back())
    Aligned = llvm::MinAlign(Aligned, First.stride(X));
  SmallVector<int64_t> Elements = elementsOf(Group);
  double Times = C.Reuse ? 1 : C.OuterUnroll;
  int64_t InStrip = std::min(Lanes, Model.extent(Along) / C.Vector);
  for (size_t I = 0, Width; I < Elements.size(); I += Width) {
    Width = llvm::MinAlign(Aligned, Elements[I]);
    while (I + Width > Elements.size() ||
           Elements[I + Width - 1] - Elements[I] >= int64_t(Width))
      Width /= 2;
    // Each run of neighbours has an address, and brings a strip from L2.
    double Gap = I ? Elements[I] - Elements[I - 1] : INFINITY;
    Sum.Instructions +=
        Times * (1 + K.AddressInstructions * (Gap > 1 || Width == 1));
    Sum.Wavefronts +=
        Times * std::clamp(Warp * Step * Size / LineBytes, 1.0, Warp);
    // L1 does not merge stores, so each request sends whole sectors to L2.
    Sum.CacheBytes +=
        Times * (First.IsStore ? std::min(Step * Size, SectorBytes)
                               : Size * std::min(Step, Gap / InStrip));
    Sum.HeldBytes +=
        First.IsStore ? 0 : Times * std::max<double>(Width * Size, 4);
  }
  Sum.Stores |= First.IsStore;
  // Unlike other large tiles, those that reuse their taps show no overhead.
  if (!First.IsStore)
    Sum.LoadedBytes +=
        Elements.size() * Size * (C.Reuse ? 1.0 / C.OuterUnroll : Times);
  return true;
}

void CostModel::TrafficCounter::addStaged(const Access &A, int64_t Width) {
  double Size = A.ElementBytes, Moved = G.Elements * Size;
  Sum.Instructions += G.Elements * (K.StagedElementInstructions +
                                    K.StagedVectorInstructions / Width);
  double Passes = C.Crosswise ? 1 + Size / 2
                              : Model.bankPasses(C, A.ElementBytes) + Size / 4;
  Sum.Wavefronts += G.Elements * (Passes + 1.0 / Width);
  Sum.SharedBytes += Moved;
  Sum.LoadedBytes += A.IsStore ? 0 : Moved;
  Sum.HeldBytes += Width * Size < MinCopyBytes ? 4 * G.Elements : 0;
  Sum.CopiesAhead |= !A.IsStore && Width * Size >= MinCopyBytes;
  Sum.CacheBytes += Moved;
  auto [Side, All] = C.AlongInner ? std::pair(C.outerStep(), G.Outer)
                                  : std::pair(C.innerStep(), G.Inner);
  bool Continues = !C.Transposes && A.stride(Along.back()) <= Side;
  if (C.Crosswise && Side < All && !Continues)
    Sum.WastedBytes += Moved * std::pow(K.StagedStripBytes / (Side * Size), 2);
}

/// Counts the vectors of one thread, less those that it shares with earlier
/// accesses.
double CostModel::TrafficCounter::countVectors(const Access &A) {
  const Access *First = &*llvm::find_if(
      Loops.Accesses, [&](const Access &B) { return B.isBeside(A); });
  int64_t Constant = A.Middle - First->Middle;
  double Vectors = 0;
  for (int64_t I = 0; I < C.OuterUnroll; ++I) {
    int64_t Position =
        C.Reuse ? Constant + I * A.stride(*C.Reuse)
                : Constant * C.OuterUnroll + (A.movesAlong(C.Outer) ? I : 0);
    Vectors += Seen.insert({First, Position}).second;
  }
  if (A.movesAlong(C.Inner))
    Vectors *= C.InnerUnroll;
  if (!A.movesAlong(C.Pieces))
    return Vectors;
  if (A.IsStore || !Loops.Roles[A.Tensor].Recomputed)
    return Vectors * G.Pieces;
  // Each slice of a few has an access of its own.
  if (Loops.Ids.selectsPiece(C.Pieces.back()))
    return Vectors;
  // An operand of a concatenation has only some of the pieces, and each other
  // access of the tensor has counted one.
  int64_t Own = std::ceil(
      A.Bytes / A.ElementBytes * G.Pieces /
      Model.extent(llvm::to_vector(llvm::make_first_range(A.Strides))));
  int64_t Others = llvm::count_if(Loops.Accesses, [&](const Access &B) {
    return &B != &A && B.Tensor == A.Tensor;
  });
  return Vectors * std::max<int64_t>(Own - Others, 1);
}

/// Whether the vectorizer will cut \p A's vectors, which are aligned only to
/// \p Width, out of two aligned ones.
bool CostModel::TrafficCounter::isCutOut(const Access &A, int64_t Width) const {
  int64_t Size = A.ElementBytes;
  return !A.IsStore && !isCached(A) && !C.Transposes && Width &&
         C.Vector * Size == Target::VectorBytes &&
         ir::shiftsVector(Size, Width * Size, A.Bytes / Size,
                          Model.MostElements) &&
         !Along.empty() && A.stride(Along.back()) == 1 &&
         (Along.size() == 1 || Model.extent(Along.back()) % C.Vector == 0);
}

/// So many \p Loads of \p Bytes each stay in registers while a loop runs.
void CostModel::TrafficCounter::holdInLoop(double Loads, double Bytes) {
  Sum.HeldBytes += Loads * std::max(Bytes, 4.0);
  if (ir::packsInPairs(Bytes, Loads))
    Sum.PackedBytes += Loads * Bytes;
}

void CostModel::TrafficCounter::addDirect(const Access &A) {
  double Vectors = countVectors(A);
  int64_t Most = std::min(C.Vector, fullVector(A));
  int64_t Width = Model.width(A, Along, Most);
  // Shifting aligns the large tensors, but misaligns operands that all rows
  // share.
  if (C.Pitch && A.movesAlong(Along)) {
    bool InEachRow = A.movesAlong(C.across());
    Width = InEachRow ? Most : std::min<int64_t>(Width, 1);
    // If all of a block's rows have the same shift, it loads such an operand
    // once.
    if (!InEachRow && C.AlignmentClasses > 1)
      return holdInLoop(Vectors * C.Vector, A.ElementBytes);
  }
  if (const Node &N = Model.F[A.Tensor];
      isAtomic(A) &&
      (Width * A.ElementBytes < Target::VectorBytes ||
       !ir::storesVectors(N.Combine, N.Type, Model.T.addsVectors())))
    Width = 1;
  if (C.CopyWidth && isCached(A))
    Width = C.CopyWidth;
  if (isCutOut(A, Width)) {
    Width = Most;
    Sum.Instructions += K.CutOutInstructions * Vectors;
    Sum.HeldBytes += K.CutOutVectors * Target::VectorBytes * Vectors;
  }
  if (C.Transposes && C.OuterTile % Most)
    Width = Loops.isLarge(A) ? Most : 1;
  if (Width && A.movesAlong(Along))
    return addVectors(A, Vectors, Width);
  // One element serves a whole vector.
  Sum.Instructions += K.ScalarInstructions * Vectors;
  Sum.Wavefronts += Vectors;
  Sum.HeldBytes += A.IsStore ? 0 : 4 * Vectors;
}

/// The share of a tile's stored sectors that several requests fill. If rows
/// start within a sector, each request of a warp has one such sector. Shifted
/// rows have them only at their ends, which are stored one element at a time.
double CostModel::TrafficCounter::splitShare(const Access &A,
                                             int64_t Width) const {
  int64_t Step = hasWholeSide(A) ? Width : A.stride(C.Inner.back());
  double Even = llvm::MinAlign(Step * A.ElementBytes, Target::SectorBytes);
  double Run =
      C.Pitch ? Strip / std::max(C.Vector * A.ElementBytes / Even, 1.0)
              : std::min<double>(Strip, Target::WarpSize *
                                            (hasWholeSide(A) ? C.Vector : 1));
  return (SectorBytes - Even) / (Run * A.ElementBytes);
}

/// Adds \p Vectors of the tiling's vectors, each of which is accessed in
/// requests of \p Width elements.
void CostModel::TrafficCounter::addVectors(const Access &A, double Vectors,
                                           int64_t Width) {
  constexpr double Warp = Target::WarpSize, BytesInL1 = 64 * 1024;
  double Size = A.ElementBytes, Requests = Vectors * C.Vector / Width,
         Moved = Vectors * C.Vector * Size;
  double Held = Requests * std::max(Width * Size, 4.0);
  // A persistent thread loads an operand that all rows share only once. That
  // saves little if L1 would hold the operand.
  if (C.Persistent && !A.IsStore && !A.movesAlong(C.Outer) &&
      A.Bytes >= BytesInL1)
    return holdInLoop(Requests, Width * Size);
  double Gap = std::max<int64_t>(A.stride(Along.back()), 1);
  // These are the bytes between two lanes' requests, and between two strips.
  double Apart = std::min(Gap * C.Vector * Size, LineBytes);
  if (Gap == 1 && !Model.KnowsAddresses &&
      Model.extent(Along.back()) >= 2 * PathSteps)
    Apart *= std::min(slope(A), 1.0);
  double Pitch = LineBytes;
  if (Whole)
    Pitch = Model.extent(Along) * Size * (C.Head.empty() ? 1 : G.Outer);
  // Lanes beyond a strip start on lines of their own.
  double Lines = std::max(
      {1.0, Warp * Apart / LineBytes,
       Lanes < Warp ? Warp / Lanes * std::min(Pitch / LineBytes, 1.0) : 0});
  double Fetched = std::min(Gap, SectorBytes / Size);
  // Lanes that leave a short innermost factor come back to the same lines.
  if (Gap > 1 && !A.IsStore && Lanes >= Warp && !C.Transposes &&
      Model.extent(Along.back()) < Warp &&
      Model.extent(Along) >= Warp * C.Vector) {
    auto [Touched, Sectors] = Model.footprint(A, Along, C.Vector);
    Lines = std::min(Lines, Touched);
    Fetched =
        std::min(Fetched, Sectors * SectorBytes / (Warp * C.Vector * Size));
  }
  Sum.Instructions += Requests + Vectors * K.AddressInstructions;
  Sum.Wavefronts += Requests * Lines;
  if (double Length = Strip * Size;
      Loops.isLarge(A) && !Whole && !hasWholeSide(A))
    Sum.WastedBytes +=
        Moved *
        (std::pow((C.Transposes ? K.TransposeStripBytes : K.StripBytes) /
                      Length,
                  2) +
         (std::fmod(Length, SectorBytes) ? K.RaggedStripBytes / Length : 0));

  if (A.IsStore && C.Transposes && Strip < Model.extent(Along))
    Sum.SplitBytes += Moved * splitShare(A, Width);
  if (A.IsStore) {
    Sum.Stores = true;
    // L1 does not merge stores, so each request sends whole sectors to L2.
    double InLine = std::min<double>(Lanes, Warp) * C.Vector * Size;
    Sum.CacheBytes +=
        Moved * (isAtomic(A) ? K.AtomicByteCost : 1) /
        std::min({1.0, Width * Size / std::min(Apart, SectorBytes),
                  Pitch > InLine ? InLine / SectorBytes : 1});
    return;
  }
  Sum.LoadedBytes += Moved;
  if (isCached(A))
    Sum.CopiesAhead |= Width * Size >= MinCopyBytes;
  else
    Sum.HeldBytes += Held;
  // L1 has what a neighbour of a stencil has brought for the same block.
  for (const Access &B : ArrayRef(Loops.Accesses.data(), &A))
    if (B.isBeside(A) && !isCached(A) && !Loops.Reductions)
      Fetched = std::min(Fetched, std::abs(B.Middle - A.Middle) / Strip);
  Sum.CacheBytes +=
      A.Bytes < BytesInL1 ? Moved * K.SmallTensorMissShare : Moved * Fetched;
}

CostModel::Traffic CostModel::trafficOf(const Tiling &C, const Geometry &G) {
  TrafficCounter Counter(*this, C, G);
  for (const Access &A : Loops.Accesses)
    Counter.add(A);
  // A copy holds the whole tile, however much of it each access reads.
  for (ValueId V : C.Cached)
    if (!C.Crosswise ||
        llvm::none_of(C.Staged, [&](const Tiling::StagedAccess &S) {
          return Loops.Accesses[S.Access].Tensor == V;
        }))
      Counter.Sum.SharedBytes += G.Elements * sizeOf(F[V].Type);
  return Counter.Sum;
}
