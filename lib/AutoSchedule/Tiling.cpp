//===- Tiling.cpp - Points in the schedule template -----------------------===//
#include "Enumerator.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;

std::string Tiling::str() const {
  static constexpr const char *Keeps[] = {"", " packed", " shared", " reread"};
  std::string Text = llvm::formatv("v{0} outer t{1}u{2} inner t{3}u{4}{5}",
                                   Vector, OuterThreads, OuterUnroll,
                                   InnerThreads, InnerUnroll, Keeps[Keep]);
  auto Add = [&](bool Present, StringRef Name, int64_t Value = 0) {
    if (Present)
      Text += " " + Name.str() + (Value ? std::to_string(Value) : "");
  };
  Add(HeadThreads > 1, "head", HeadThreads);
  Add(CopyWidth, "copy", CopyWidth);
  Add(Unprefetched, "unprefetched", Unprefetched);
  Add(Cluster > 1, "cluster", Cluster);
  Add(Splits > 1, "splits", Splits);
  Add(Resident, "resident", Resident);
  Add(Transposes, "tile" + std::to_string(OuterTile) + "x", InnerTile);
  Add(Reuse.has_value(), "reuse", Reuse.value_or(0));
  Add(Pitch.has_value(), "aligned");
  Add(Phases > 1, "phases", Phases);
  Add(!Staged.empty() && !Transposes, Turns ? "turned" : "staged");
  Add(RowGap > 1, "gap", RowGap);
  return Text +
         llvm::formatv(" (r{0} b{1} {2:f1}us)", Registers, BlocksPerSM, Micros)
             .str();
}

Enumerator::Enumerator(const Fragment &F, const Frame &Loops, const Target &T,
                       const Guards &Sizes, const TilingOptions &Options)
    : F(F), Loops(Loops), T(T), Sizes(Sizes), Options(Options),
      Model(F, Loops, T, Sizes, Options) {}

bool Enumerator::add(Tiling &C) {
  // An axis that does not exist has no threads.
  if ((C.Outer.empty() && C.OuterThreads * C.OuterUnroll > 1) ||
      (C.Inner.empty() && C.InnerThreads > 1))
    return false;
  int64_t Pieces = Model.extent(C.Pieces);
  int64_t Elements = C.Vector * C.OuterUnroll * C.InnerUnroll * Pieces;
  auto Exceeds = [&](int64_t Instructions) {
    return Elements >
           std::clamp<int64_t>(Instructions / (Loops.Work + 1), Pieces, 128);
  };
  // The code stays small. It may be longer for a row that one wave of blocks
  // holds, if their threads are so few that each has all the registers it can.
  constexpr int64_t Short = 2560, Long = 3200, FewThreads = 256;
  if (C.block() > Target::MaxBlock || Exceeds(C.Resident ? Long : Short) ||
      !Model.estimate(C) ||
      (Exceeds(Short) && C.block() * C.BlocksPerSM > FewThreads))
    return false;
  // What is far behind the best so far is of no interest, even to a sweep.
  Best = std::min(Best, C.Micros);
  if (C.Micros <= (C.Transposes ? 3 : 1.5) * Best)
    Found.push_back(C);
  return true;
}

/// A tiling that says only which factors make up its axes.
Tiling Enumerator::groupFactors() const {
  constexpr int64_t MaxPieces = 4, MaxWorkOfPieces = 160, MaxHeadVectors = 8;
  Tiling C{.Resident = Loops.LateReductions > 0};
  bool Plain = !Loops.Scans && !Loops.LateReductions;
  FactorList Order;
  int64_t Inside = 1;
  for (Factor X : llvm::reverse(Loops.Order)) {
    // Pieces that one vector spans are in one thread as it is.
    bool Unrolls = Plain && Loops.Ids.selectsPiece(X) &&
                   Inside >= Model.Widest && Loops.Work <= MaxWorkOfPieces &&
                   Model.extent(C.Pieces) * Model.extent(X) <= MaxPieces;
    FactorList &Group = Unrolls ? C.Pieces : Order;
    Group.insert(Group.begin(), X);
    Inside *= Model.extent(X);
  }
  for (Factor X : Order)
    (Loops.isOuter(X) ? C.Outer : C.Inner).push_back(X);
  for (ValueId V = 0; V < F.size(); ++V)
    if (F[V].Opcode == Op::Scan && Loops.Roles[V].Follows == 0)
      C.Inner = Loops.Ids.factors(V, F[V].Axes);

  FactorList Run;
  while (!Order.empty() && !Loops.isOuter(Order.back()))
    Run.insert(Run.begin(), Order.pop_back_val());
  // A short inner run, with more inner factors beyond the outer ones.
  if (Plain && Run.size() < C.Inner.size() && Loops.References.size() == 1 &&
      Loops.extent(Run).isConstant() &&
      Model.extent(Run) < MaxHeadVectors * Model.Widest) {
    C.Head = Run;
    C.Inner.pop_back_n(Run.size());
  }
  C.AlongInner = !Run.empty() && C.Head.empty();
  return C;
}

/// The outer factors along which a thread could use an operand again: those
/// that it lacks, and those along which it is read at shifted positions.
SmallVector<Factor> Enumerator::sharingFactors(const Tiling &C) const {
  auto IsShared = [&](const Access &A, Factor X) {
    if (A.IsStore || !A.stride(X))
      return !A.IsStore && A.stride(Loops.Order.back());
    return llvm::any_of(Loops.Accesses, [&](const Access &B) {
      return B.Tensor == A.Tensor && B.Address - A.Address == A.stride(X);
    });
  };
  SmallVector<Factor> Result;
  for (Factor X :
       ArrayRef(C.Outer).drop_back(!C.AlongInner && !C.Outer.empty()))
    if (llvm::any_of(Loops.Accesses,
                     [&](const Access &A) { return IsShared(A, X); }))
      Result.push_back(X);
  return SmallVector<Factor>(ArrayRef(Result).take_back(3));
}

SmallVector<int64_t> Enumerator::vectors() const {
  return llvm::to_vector(llvm::reverse(powersOfTwo(1, Model.Widest)));
}

/// Whether \p Factors merge into one axis with a fixed stride in \p A.
bool Enumerator::isDense(const Access &A, ArrayRef<Factor> Factors) const {
  for (auto [High, Low] : llvm::zip(Factors, Factors.drop_front()))
    if (A.stride(High) != A.stride(Low) * Model.extent(Low))
      return false;
  return true;
}

/// How far \p A moves in one step of \p X, for any sizes.
Expr Enumerator::pitchOf(const Access &A, Factor X) const {
  Expr Step = Loops.Ids.variable(X);
  return A.Address.substitute(Step, 1) - A.Address.substitute(Step, 0);
}

bool Enumerator::canStage(const Access &A) const {
  const Frame::Role &Role = Loops.Roles[A.Holder];
  return Loops.isLarge(A) && !Options.IsInPlace(F.Origin[A.Tensor]) &&
         !Role.Recomputed && Role.Follows == 0 && !isCollective(F[A.Holder]) &&
         (A.IsStore || !F.IsResult[A.Holder]);
}

void Enumerator::stage(Tiling &C, const Access &A, int64_t Width) const {
  if (llvm::none_of(C.Staged, [&](const Tiling::Stage &Other) {
        return Loops.Accesses[Other.Access].Holder == A.Holder;
      }))
    C.Staged.push_back({size_t(&A - Loops.Accesses.data()), Width});
}

void Enumerator::pointwise(Tiling C) {
  SmallVector<Factor> Sharing = sharingFactors(C);
  // Taking a factor out must not leave rows that start off a vector.
  llvm::erase_if(Sharing, [&](Factor X) {
    ArrayRef<Factor> Inside(llvm::find(C.Outer, X) + 1, C.Outer.end());
    return Loops.extent(Inside).divisor() % Model.Widest;
  });
  for (int64_t Vector : vectors())
    for (int64_t Threads : {128, 256, 64})
      for (int64_t Unroll : powersOfTwo(1, 16)) {
        C.Vector = Vector;
        C.OuterThreads = C.Outer.empty() ? 1 : Threads;
        C.OuterUnroll = Unroll;
        C.Reuse.reset();
        add(C);
        for (Factor X : Sharing)
          if (Unroll > 1 && Unroll <= Model.extent(X) && Threads != 64) {
            C.Reuse = X;
            add(C);
          }
      }
}

/// The best of what was found, fastest first.
std::vector<Tiling> Enumerator::rank() {
  constexpr size_t MaxCandidates = 32, MaxOfFamily = 8;
  // A short kernel hardly shows a conflict of layouts in the model, but wastes
  // most of each sector all the same.
  constexpr int64_t OneTile = 4096;
  constexpr double ShortMicros = 20;
  if (Model.extent(Loops.Order) >= OneTile &&
      llvm::any_of(Found, std::mem_fn(&Tiling::Transposes)))
    for (Tiling &C : Found)
      C.Micros += C.Transposes ? 0 : std::min(C.Micros, ShortMicros);
  llvm::stable_sort(Found, [](const Tiling &A, const Tiling &B) {
    return A.Micros < B.Micros;
  });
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

std::vector<Tiling> Enumerator::run() {
  Tiling Plain = groupFactors();
  if (Loops.Reductions || Loops.Scans) {
    shortRows(Plain);
    reductions(Plain);
    turnedRows(Plain);
    holdOperands(Plain);
    if (Loops.Outer.empty() && Loops.canSplit() && Options.MaySplit)
      transposes();
  } else {
    pointwise(Plain);
    transposes();
  }
  return rank();
}

std::vector<Tiling> weft::enumerateTilings(const Fragment &F,
                                           const Frame &Loops, const Target &T,
                                           const Guards &Sizes,
                                           const TilingOptions &Options) {
  return Enumerator(F, Loops, T, Sizes, Options).run();
}
