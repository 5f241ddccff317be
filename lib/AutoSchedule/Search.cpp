//===- Search.cpp - Collects and ranks tilings ----------------------------===//
#include "Search.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;

std::string Estimate::str() const {
  return llvm::formatv(" (r{0} b{1} {2:f1}us)", Registers, BlocksPerSM, Micros);
}

std::string Tiling::str() const {
  static constexpr const char *Keeps[] = {"", " shared", " reread"};
  std::string Text = llvm::formatv("v{0} outer t{1}u{2} inner t{3}u{4}{5}",
                                   Vector, OuterThreads, OuterUnroll,
                                   InnerThreads, InnerUnroll, Keeps[Keep]);
  auto Add = [&](bool Present, StringRef Name, int64_t Value = 0) {
    if (Present)
      Text += " " + Name.str() + (Value ? std::to_string(Value) : "");
  };
  for (auto [I, Threads] : llvm::enumerate(Spread))
    Text += (I ? "x" : " spread") + std::to_string(Threads);
  Add(HeadThreads > 1, "head", HeadThreads);
  Add(CopyWidth, "copy", CopyWidth);
  Add(Cluster > 1, "cluster", Cluster);
  Add(Splits > 1, "splits", Splits);
  Add(Persistent, "resident", Persistent);
  Add(Prefetches, "prefetch");
  Add(Transposes, "tile" + std::to_string(OuterTile) + "x", InnerTile);
  Add(Reuse.has_value(), "reuse", Reuse.value_or(0));
  Add(Pitch.has_value(), "aligned");
  Add(AlignmentClasses > 1, "phases", AlignmentClasses);
  Add(!Staged.empty() && !Transposes, Crosswise ? "turned" : "staged");
  Add(RowGap > 1, "gap", RowGap);
  return Text + Estimate::str();
}

bool Candidates::add(Tiling &C) {
  // An axis that does not exist has no threads.
  if ((C.Outer.empty() && C.OuterThreads * C.OuterUnroll > 1) ||
      (C.Inner.empty() && C.InnerThreads > 1))
    return false;
  int64_t Pieces = Model.extent(C.Pieces);
  int64_t Elements = C.Vector * C.OuterUnroll * C.InnerUnroll * Pieces;
  // This limit on a thread's unrolled instructions keeps the code small.
  constexpr int64_t MaxInstructions = 2560;
  int64_t Work = Model.codeOfElement(C);
  if (C.block() > Target::MaxBlock ||
      Elements >
          std::clamp<int64_t>(MaxInstructions / (Work + 1), Pieces, 128) ||
      !Model.estimate(C))
    return false;
  // A tiling that is this many times slower is of no interest, even to a sweep.
  // Transposes get more room, because rank() favours them.
  constexpr double MaxRatio = 1.5, MaxTransposeRatio = 3;
  Best = std::min(Best, C.Micros);
  if (All || C.Micros <= (C.Transposes ? MaxTransposeRatio : MaxRatio) * Best)
    Found.push_back(C);
  return true;
}

/// Returns a tiling that says only which factors make up its axes.
static Tiling groupFactors(const CostModel &Model) {
  const Fragment &F = Model.F;
  const Frame &Loops = Model.Loops;
  constexpr int64_t MaxPieces = 4, MaxWorkOfPieces = 160, MaxHeadVectors = 8;
  Tiling C{.Persistent = Loops.LateReductions > 0};
  bool Plain = !Loops.Scans && !Loops.LateReductions;
  int64_t Inside = 1;
  for (Factor X : llvm::reverse(Loops.Order)) {
    // Pieces that one vector spans are in one thread without unrolling.
    if (Plain && Loops.Ids.selectsPiece(X) && Inside >= Model.Widest &&
        Loops.Work <= MaxWorkOfPieces &&
        Model.extent(C.Pieces) * Model.extent(X) <= MaxPieces)
      C.Pieces.insert(C.Pieces.begin(), X);
    Inside *= Model.extent(X);
  }
  FactorList Order = without(Loops.Order, C.Pieces);
  C.Outer = common(Order, Loops.Outer);
  C.Inner = without(Order, Loops.Outer);
  for (ValueId V = 0; V < F.size(); ++V)
    if (F[V].Opcode == Op::Scan && Loops.Roles[V].Follows == 0)
      C.Inner = Loops.Ids.factors(V, F[V].Axes);

  FactorList Run = inside(Order, Loops.Outer);
  // A short innermost run of reduced factors becomes the head, if there are
  // more reduced factors beyond the outer ones.
  if (Plain && Run.size() < C.Inner.size() && Loops.References.size() == 1 &&
      Loops.extent(Run).isConstant() &&
      Model.extent(Run) < MaxHeadVectors * Model.Widest) {
    C.Head = Run;
    C.Inner.pop_back_n(Run.size());
  }
  C.AlongInner = !Run.empty() && C.Head.empty();
  return C;
}

FactorList weft::reusableFactors(const Frame &Loops, const Tiling &C) {
  auto IsShared = [&](const Access &A, Factor X) {
    if (A.IsStore || !A.stride(X))
      return !A.IsStore && A.stride(Loops.Order.back());
    return llvm::any_of(Loops.Accesses, [&](const Access &B) {
      return B.isBeside(A) && B.Middle - A.Middle == A.stride(X);
    });
  };
  FactorList Result;
  for (Factor X :
       ArrayRef(C.Outer).drop_back(!C.AlongInner && !C.Outer.empty()))
    if (llvm::any_of(Loops.Accesses,
                     [&](const Access &A) { return IsShared(A, X); }))
      Result.push_back(X);
  return FactorList(ArrayRef(Result).take_back(3));
}

bool weft::isDense(const CostModel &Model, const Access &A,
                   ArrayRef<Factor> Factors) {
  for (auto [High, Low] : llvm::zip(Factors, Factors.drop_front()))
    if (A.stride(High) != A.stride(Low) * Model.extent(Low))
      return false;
  return true;
}

Expr weft::pitchOf(const Frame &Loops, const Access &A, Factor X) {
  Expr Step = Loops.Ids.variable(X);
  return A.Address.substitute(Step, 1) - A.Address.substitute(Step, 0);
}

bool weft::canStage(const TilingProblem &P, const Access &A) {
  const Frame::Role &Role = P.Loops.Roles[A.Holder];
  return P.Loops.isLarge(A) && !P.Buffers[A.Tensor].InPlace &&
         !Role.Recomputed && Role.Follows == 0 &&
         !isCollective(P.F[A.Holder]) && (A.IsStore || !P.F.IsResult[A.Holder]);
}

void weft::stage(const Frame &Loops, Tiling &C, const Access &A,
                 int64_t Width) {
  if (llvm::none_of(C.Staged, [&](const Tiling::StagedAccess &Other) {
        return Loops.Accesses[Other.Access].Holder == A.Holder;
      }))
    C.Staged.push_back({size_t(&A - Loops.Accesses.data()), Width});
}

static void searchPointwise(Candidates &Found, Tiling C) {
  const CostModel &Model = Found.Model;
  const Frame &Loops = Model.Loops;
  FactorList Reusable = reusableFactors(Loops, C);
  // Elements may also share work, such as the weights of a resampling.
  constexpr double WorthSharing = 4;
  for (Factor X : llvm::reverse(ArrayRef(C.Outer).drop_back(!C.Outer.empty())))
    if (Reusable.size() < 3 && !llvm::is_contained(Reusable, X) &&
        Model.workWithout({X}) >= WorthSharing)
      Reusable.push_back(X);
  for (int64_t Vector = Model.Widest; Vector; Vector /= 2)
    for (int64_t Threads : {128, 256, 64})
      for (int64_t Unroll : powersOfTwo(1, 16)) {
        C.Vector = Vector;
        C.OuterThreads = C.Outer.empty() ? 1 : Threads;
        C.OuterUnroll = Unroll;
        C.Reuse.reset();
        Found.add(C);
        // The factors inside a reused one must still divide into whole vectors.
        for (Factor X : Reusable)
          if (Unroll > 1 && Unroll <= Model.extent(X) && Threads != 64 &&
              Loops.extent(inside(C.Outer, X)).divisor() % Vector == 0) {
            C.Reuse = X;
            Found.add(C);
          }
      }
}

/// Finds a short outer factor that a thread may take whole, because it is read
/// at other positions or counts the pieces of a concatenation. Such are the
/// components of a cross product, the classes of a softmax and a stack. Each
/// element is then loaded and computed once, and its position is a constant.
static std::optional<Factor> findComponents(const CostModel &Model,
                                            const Tiling &C) {
  constexpr int64_t MaxInnermost = 4, MaxComponents = 16;
  const Frame &Loops = Model.Loops;
  if (Loops.Order.size() < 2 || !C.Pieces.empty() || Loops.Scans ||
      Loops.LateReductions || Loops.KeepsRows || Loops.References.size() > 1)
    return std::nullopt;
  FactorList Stacked;
  for (auto [V, N] : llvm::enumerate(Model.F.Nodes))
    if (N.Opcode == Op::Concatenate)
      Stacked.append(Loops.Ids.factors(V, N.Axes));
  for (Factor X : llvm::reverse(C.Outer)) {
    bool Innermost = X == Loops.Order.back();
    if (!Loops.extent(X).isConstant() || (Innermost && Loops.Reductions) ||
        Model.extent(X) > (Innermost ? MaxInnermost : MaxComponents))
      continue;
    auto IsReadElsewhere = [&](const Access &A) {
      if (!Loops.isLarge(A) || !A.stride(X) ||
          !Loops.Roles[A.Tensor].Recomputed)
        return false;
      return Innermost || llvm::any_of(Loops.Accesses, [&](const Access &B) {
               return B.Tensor == A.Tensor && !B.stride(X);
             });
    };
    if (llvm::is_contained(Stacked, X) ||
        llvm::any_of(Loops.Accesses, IsReadElsewhere))
      return X;
  }
  return std::nullopt;
}

std::vector<Tiling> Candidates::rank() {
  if (All)
    return Found;
  constexpr size_t MaxCandidates = 32, MaxOfFamily = 8;
  // The model underrates a conflict of layouts in a short kernel, which still
  // wastes most of each sector. So tilings that do not transpose pay a penalty.
  constexpr int64_t OneTile = 4096;
  constexpr double ShortMicros = 20;
  if (Model.extent(Model.Loops.Order) >= OneTile &&
      llvm::any_of(Found, std::mem_fn(&Tiling::Transposes)))
    for (Tiling &C : Found)
      C.Micros += C.Transposes ? 0 : std::min(C.Micros, ShortMicros);
  std::ranges::stable_sort(Found, {}, &Tiling::Micros);
  // A sweep learns more from different kinds of tiling than from neighbours.
  std::map<std::tuple<int64_t, int, bool, bool, bool, bool>, size_t> Families;
  std::vector<Tiling> Result;
  for (const Tiling &C : Found) {
    if (Result.size() == MaxCandidates)
      break;
    if (!Result.empty() && C.Micros == Result.back().Micros)
      continue;
    size_t &Members =
        Families[{C.Vector, C.Keep, C.Cluster > 1, C.Reuse.has_value(),
                  C.Staged.empty(), C.Pitch.has_value()}];
    if (++Members <= MaxOfFamily / (C.Vector == Found[0].Vector ? 1 : 2))
      Result.push_back(C);
  }
  return Result;
}

std::vector<Tiling> weft::enumerateTilings(const TilingProblem &P,
                                           const Coefficients &K, bool All) {
  if (P.Loops.HoldsWholeRows || P.Loops.HoldsMatrices) {
    constexpr size_t MaxCandidates = 12;
    std::vector<Tiling> Found =
        P.Loops.HoldsWholeRows ? searchWholeRows(P, K) : searchMatrices(P, K);
    std::ranges::stable_sort(Found, {}, &Tiling::Micros);
    Found.resize(std::min(Found.size(), MaxCandidates));
    return Found;
  }
  Candidates Found(P, K, All);
  bool HasRows = P.Loops.Reductions || P.Loops.Scans;
  if (HasRows && P.FixedOrder)
    return tileInFixedOrder(Found.Model);
  auto Search = HasRows ? searchRows : searchPointwise;
  Tiling Axes = groupFactors(Found.Model);
  Search(Found, Axes);
  if (std::optional<Factor> Components = findComponents(Found.Model, Axes)) {
    llvm::erase(Axes.Outer, *Components);
    Axes.Pieces = {*Components};
    Search(Found, Axes);
  }
  // A reduction over all axes can take any tile.
  if (!HasRows || (P.Loops.Outer.empty() && P.Loops.canSplit() && P.MaySplit))
    searchTransposes(Found);
  return Found.rank();
}
