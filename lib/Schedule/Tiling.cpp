//===- Tiling.cpp - Points in the schedule template -----------------------===//
#include "CostModel.h"
#include "llvm/ADT/bit.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"
#include <cmath>

using namespace weft;
using llvm::divideCeil;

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
  Add(Cluster > 1, "cluster", Cluster);
  Add(Splits > 1, "splits", Splits);
  Add(Resident, "resident", Resident);
  Add(Transposes, "tile" + std::to_string(OuterTile) + "x", InnerTile);
  Add(Reuse.has_value(), "reuse", Reuse.value_or(0));
  Add(Pitch.has_value(), "aligned");
  Add(!Staged.empty() && !Transposes, "staged");
  return Text +
         llvm::formatv(" (r{0} b{1} {2:f1}us)", Registers, BlocksPerSM, Micros)
             .str();
}

static SmallVector<int64_t> powersOfTwo(int64_t Least, int64_t Most) {
  SmallVector<int64_t> List;
  for (int64_t N = Least; N <= Most; N *= 2)
    List.push_back(N);
  return List;
}

static int64_t roundUp(int64_t N) { return llvm::bit_ceil(uint64_t(N)); }

namespace {
class Enumerator {
public:
  Enumerator(const Fragment &F, const Frame &Loops, const Target &T,
             const Guards &Sizes, const TilingOptions &Options)
      : F(F), Loops(Loops), T(T), Sizes(Sizes), Options(Options),
        Model(F, Loops, T, Sizes, Options) {}
  std::vector<Tiling> run();

private:
  const Fragment &F;
  const Frame &Loops;
  const Target &T;
  const Guards &Sizes;
  const TilingOptions &Options;
  CostModel Model;
  std::vector<Tiling> Found;
  double Best = INFINITY;
  SmallVector<int64_t> Vectors;
  /// Elements a thread, so that the code stays small.
  int64_t MaxElements = 1;
  bool InPlace = false;

  bool add(Tiling &C);
  Tiling groupFactors();
  SmallVector<Factor> sharingFactors(const Tiling &C);
  bool canStage(const Frame::Access &A) const;
  void stage(Tiling &C, const Frame::Access &A, int64_t Width) const;
  void pointwise(Tiling C);
  void transposes(Tiling C);
  void streamed(Tiling C);
  void kept(Tiling C);
  void resident(Tiling C);
  void reductions(Tiling C);
  void shortRows(Tiling C);
};
} // namespace

bool Enumerator::add(Tiling &C) {
  // An axis that does not exist has no threads.
  if ((C.Outer.empty() && C.OuterThreads * C.OuterUnroll > 1) ||
      (C.Inner.empty() && C.InnerThreads > 1))
    return false;
  int64_t Elements =
      C.Vector * C.OuterUnroll * C.InnerUnroll * Model.extent(C.Pieces);
  if (C.block() > Target::MaxBlock || Elements > MaxElements ||
      !Model.estimate(C))
    return false;
  // What is far behind the best so far is of no interest, even to a sweep.
  if (C.Micros <= (C.Transposes ? 3 : 1.5) * (Best = std::min(Best, C.Micros)))
    Found.push_back(C);
  return true;
}

Tiling Enumerator::groupFactors() {
  Tiling C;
  int64_t Inside = 1;
  for (Factor X : llvm::reverse(Loops.Order)) {
    // Pieces that one vector spans are in one thread as it is.
    if (Loops.Ids.selectsPiece(X) && Inside >= Vectors[0] && !Loops.Scans &&
        !Loops.LateReductions &&
        Model.extent(C.Pieces) * Model.extent(X) <= 4 && Loops.Work <= 160)
      C.Pieces.insert(C.Pieces.begin(), X);
    Inside *= Model.extent(X);
  }
  FactorList Order;
  llvm::copy_if(Loops.Order, std::back_inserter(Order),
                [&](Factor X) { return !llvm::is_contained(C.Pieces, X); });
  for (Factor X : Order)
    (Loops.isOuter(X) ? C.Outer : C.Inner).push_back(X);
  C.AlongInner = !Order.empty() && !Loops.isOuter(Order.back());
  for (ValueId V = 0; V < F.size(); ++V)
    if (F[V].Opcode == Op::Scan && Loops.Roles[V].Follows == 0)
      C.Inner = Loops.Ids.factors(V, F[V].Axes);

  // A short inner run, with more inner factors beyond the outer ones.
  FactorList Run;
  for (; C.AlongInner && !Order.empty() && !Loops.isOuter(Order.back());
       Order.pop_back())
    Run.insert(Run.begin(), Order.back());
  if (!Run.empty() && Run.size() < C.Inner.size() &&
      Loops.extent(Run).isConstant() && Model.extent(Run) < 8 * Vectors[0] &&
      !Loops.Scans && !Loops.LateReductions && Loops.References.size() == 1) {
    C.Head = Run;
    C.Inner.pop_back_n(Run.size());
    C.AlongInner = false;
  }
  return C;
}

/// The outer factors along which a thread could use an operand again: those
/// that it lacks, and those along which it is read at shifted positions.
SmallVector<Factor> Enumerator::sharingFactors(const Tiling &C) {
  SmallVector<Factor> Result;
  for (Factor X :
       ArrayRef(C.Outer).drop_back(!C.AlongInner && !C.Outer.empty()))
    if (llvm::any_of(Loops.Accesses, [&](const Frame::Access &A) {
          if (A.IsStore || A.Strides.empty() || !A.stride(X))
            return !A.IsStore && A.stride(Loops.Order.back());
          return llvm::any_of(Loops.Accesses, [&](const Frame::Access &B) {
            return B.Tensor == A.Tensor && B.Address - A.Address == A.stride(X);
          });
        }))
      Result.push_back(X);
  return SmallVector<Factor>(ArrayRef(Result).take_back(3));
}

void Enumerator::pointwise(Tiling C) {
  SmallVector<Factor> Sharing = sharingFactors(C);
  // Taking a factor out must not leave rows that start off a vector.
  llvm::erase_if(Sharing, [&](Factor X) {
    return Loops
               .extent(ArrayRef(C.Outer)
                           .drop_until([&](Factor Y) { return Y == X; })
                           .drop_front())
               .divisor() %
           Model.Widest;
  });
  for (int64_t Vector : Vectors)
    for (int64_t Threads : {128, 256, 64})
      for (int64_t Unroll : powersOfTwo(1, 16)) {
        C.Vector = Vector;
        C.OuterThreads = C.Outer.empty() ? 1 : Threads;
        C.OuterUnroll = Unroll;
        C.Reuse.reset();
        add(C);
        for (Factor X : Sharing)
          if (C.Reuse = X;
              Unroll > 1 && Unroll <= Model.extent(X) && Threads != 64)
            add(C);
      }
}

bool Enumerator::canStage(const Frame::Access &A) const {
  const Frame::Role &Role = Loops.Roles[A.Holder];
  return Model.isLarge(A) && !Options.IsInPlace(F.Origin[A.Tensor]) &&
         !Role.Recomputed && Role.Follows == 0 && !isCollective(F[A.Holder]) &&
         (A.IsStore || !F.IsResult[A.Holder]);
}

void Enumerator::stage(Tiling &C, const Frame::Access &A, int64_t Width) const {
  if (llvm::none_of(C.Staged, [&](auto &Entry) {
        return Loops.Accesses[Entry.first].Holder == A.Holder;
      }))
    C.Staged.push_back({&A - Loops.Accesses.data(), Width});
}

void Enumerator::transposes(Tiling C) {
  Factor Innermost = Loops.Order.back();
  auto Conflicts = [&](const Frame::Access &A) {
    return canStage(A) && A.stride(Innermost) * A.ElementBytes > 4 &&
           A.Strides.back().first != Innermost && A.Strides.back().second == 1;
  };
  auto Lead = llvm::find_if(Loops.Accesses, Conflicts);
  if (Lead == Loops.Accesses.end())
    return;
  C = {};
  C.Transposes = true;
  int64_t Contiguous = 1;
  for (auto [X, Stride] : llvm::reverse(Lead->Strides)) {
    if (X == Innermost || Stride != Contiguous || Contiguous >= 64)
      break;
    C.Inner.insert(C.Inner.begin(), X);
    Contiguous *= Model.extent(X);
  }
  // Whatever continues the run in both layouts saves a ragged tile.
  for (auto [X, Stride] : llvm::reverse(Lead->Strides))
    if (Stride == Contiguous && X != Innermost && Contiguous % 64 &&
        X == *std::prev(llvm::find(Loops.Order, C.Inner[0]),
                        C.Inner[0] != Loops.Order[0]) &&
        X != C.Inner[0]) {
      C.Inner.insert(C.Inner.begin(), X);
      Contiguous *= Model.extent(X);
    }
  llvm::copy_if(Loops.Order, std::back_inserter(C.Outer),
                [&](Factor X) { return !llvm::is_contained(C.Inner, X); });
  FactorList Run;
  for (Factor X : llvm::reverse(Loops.Order)) {
    if (llvm::is_contained(C.Inner, X))
      break;
    Run.insert(Run.begin(), X);
  }
  // A short side is taken whole, and then continues into the other in memory.
  auto Sides = [&](const FactorList &Side) {
    Expr Extent = Loops.extent(Side);
    return Extent.isConstant() && Extent.constant() <= 48
               ? SmallVector<int64_t>{Extent.constant()}
               : powersOfTwo(32, std::min<int64_t>(roundUp(std::max<int64_t>(
                                                       Model.extent(Side), 32)),
                                                   2048));
  };
  auto Both = [](FactorList First, const FactorList &Second) {
    return First.append(Second), First;
  };
  for (int64_t OuterTile : Sides(Run))
    for (int64_t InnerTile : Sides(C.Inner))
      for (int64_t Threads : {256, 128}) {
        int64_t Elements = OuterTile * InnerTile;
        if (Elements > 64 * Threads ||
            (Elements < 4 * Threads && Elements < Model.extent(Loops.Order) &&
             (OuterTile > 48 || InnerTile > 48) && Elements < 1024))
          continue;
        C.OuterTile = OuterTile;
        C.InnerTile = InnerTile;
        C.OuterThreads = Threads;
        C.Staged.clear();
        C.Vector = Vectors[0];
        for (const Frame::Access &A : Loops.Accesses) {
          int64_t Most = Target::VectorBytes / A.ElementBytes;
          if (Conflicts(A) && A.Strides.back().first == C.Inner.back()) {
            stage(
                C, A,
                std::max<int64_t>(Model.width(A,
                                              InnerTile == Model.extent(C.Inner)
                                                  ? Both(C.Outer, C.Inner)
                                                  : C.Inner,
                                              Most),
                                  1));
          } else if (int64_t Width = Model.width(A,
                                                 OuterTile == Model.extent(Run)
                                                     ? Both(C.Inner, Run)
                                                     : C.Outer,
                                                 Most);
                     Model.isLarge(A) && Width && Width < Most) {
            C.Vector = std::min(C.Vector, Width);
          }
        }
        // A line of 128 bytes lets padding of one vector put all lanes in
        // different banks. The copies must not be wider than that padding.
        int64_t Size = Lead->ElementBytes,
                Lanes = std::clamp<int64_t>(128 / (C.Vector * Size), 8,
                                            Target::WarpSize);
        C.Line = OuterTile % (Lanes * C.Vector) ? OuterTile : Lanes * C.Vector;
        for (auto &[Which, Width] : C.Staged)
          if (const Frame::Access *A = &Loops.Accesses[Which];
              !A->IsStore && C.Line == Lanes * C.Vector &&
              InnerTile * A->ElementBytes * C.Vector % 64 == 0)
            Width =
                std::clamp<int64_t>(128 / Lanes / A->ElementBytes, 1, Width);
        C.OuterUnroll = divideCeil(Elements, Threads * C.Vector);
        add(C);
      }
}

/// The inner axis goes by in a serial loop, on one block or many.
void Enumerator::streamed(Tiling C) {
  int64_t Vectors =
              divideCeil(Model.extent(C.Inner), C.AlongInner ? C.Vector : 1) +
              C.Pitch.has_value(),
          Each = divideCeil(Vectors, C.InnerThreads);
  int64_t Tiles =
      divideCeil(Model.extent(C.Outer),
                 C.OuterThreads * C.OuterUnroll *
                     (C.AlongInner || !C.Head.empty() ? 1 : C.Vector));
  for (int64_t Unroll : powersOfTwo(
           1, std::min<int64_t>(roundUp(Each), C.Vector > 2 ? 8 : 16))) {
    C.InnerUnroll = std::min(Unroll, Each);
    C.Splits = C.Cluster = 1;
    if (!add(C) || Loops.Scans)
      continue;
    int64_t Slots = C.BlocksPerSM * T.Multiprocessors,
            Steps = divideCeil(Each, C.InnerUnroll), Last = 1;
    if (Tiles >= 4 * Slots || (Unroll == 1 && Each > 8))
      continue;
    // The blocks of a cluster need no second kernel.
    for (int64_t Cluster : powersOfTwo(
             2,
             Tiles * 2 <= Slots ? std::min<int64_t>(T.MaxCluster, Steps) : 1))
      C.Cluster = Cluster, add(C);
    C.Cluster = 1;
    // One wave must fit even if ptxas takes half as many registers again.
    int64_t Wave =
        std::clamp<int64_t>(Target::RegistersPerSM /
                                (C.Registers * 3 / 2 *
                                 llvm::alignTo(C.block(), Target::WarpSize)),
                            1, Slots / T.Multiprocessors) *
        T.Multiprocessors;
    for (int64_t Blocks : {Wave / 2, Wave, 4 * Slots})
      if (C.Splits = std::min(Blocks / Tiles, Steps);
          Options.MaySplit && Loops.canSplit() && C.Splits > Last)
        Last = C.Splits, add(C);
  }
}

/// A block or a cluster holds the inner axis.
void Enumerator::kept(Tiling C) {
  int64_t Length =
      C.Bound ? C.Bound : Model.extent(C.Inner) + (C.Pitch ? C.Vector - 1 : 0);
  int64_t Vectors = divideCeil(Length, C.AlongInner ? C.Vector : 1);
  std::vector<bool> Kept = findKeptTensors(F, Loops);
  SmallVector<ValueId> Cached;
  bool Narrow = false;
  int64_t RowBytes = 0;
  for (const Frame::Access &A : Loops.Accesses) {
    bool Whole = Loops.Ids.factors(A.Tensor).size() == Loops.Order.size() &&
                 llvm::all_of(Loops.Ids.factors(A.Tensor), [&](Factor X) {
                   return llvm::is_contained(Loops.Order, X);
                 });
    if (!A.IsStore && Whole &&
        (Loops.LateReductions ? !Loops.Roles[A.Tensor].Recomputed
                              : Kept[A.Tensor]) &&
        !llvm::is_contained(Cached, A.Tensor)) {
      Cached.push_back(A.Tensor);
      RowBytes += A.ElementBytes * Length * Model.extent(C.Head);
    }
    Narrow |= !A.IsStore && Kept[A.Tensor] && F[A.Tensor].Type == DType::BF16;
  }
  for (int64_t Cluster : powersOfTwo(1, C.block() >= 128 ? T.MaxCluster : 1)) {
    int64_t Each = divideCeil(Vectors, C.InnerThreads * Cluster);
    C.Cluster = divideCeil(Vectors, C.InnerThreads * Each);
    // With rows for every multiprocessor, a cluster is only for what does not
    // fit.
    constexpr int64_t MinShare = 24 * 1024;
    int64_t Rows =
        C.AlongInner ? 1 : C.OuterThreads * (C.Head.empty() ? C.Vector : 1);
    if (C.Cluster < Cluster ||
        (Cluster > 1 && !Loops.LateReductions && RowBytes &&
         RowBytes * Rows < MinShare * Cluster &&
         Model.extent(C.Outer) >= Rows * T.Multiprocessors))
      continue;
    C.InnerUnroll = Each;
    C.Cached.clear();
    C.Keep = Tiling::Computed;
    if (Loops.LateReductions) {
      C.Cached = Cached;
      resident(C);
      continue;
    }
    add(C);
    if (C.Keep = Tiling::Loaded; Narrow && Each * C.Vector >= 24)
      add(C);
    C.Keep = Tiling::Shared;
    C.Cached = Cached;
    for (int64_t Unroll : {2, 4, 8})
      if (C.InnerUnroll = Unroll * (C.Vector > 2 ? 1 : 4);
          !Cached.empty() && Each >= 2 * C.InnerUnroll &&
          C.InnerUnroll * C.Vector <= 32 && C.OuterUnroll == 1)
        add(C);
  }
}

/// One wave of blocks loops over the rows, with the column totals in registers
/// and the next row on its way.
void Enumerator::resident(Tiling C) {
  int64_t Tiles =
      divideCeil(Model.extent(C.Outer), C.OuterThreads * C.OuterUnroll);
  for (Tiling::KeepTy Keep : {Tiling::Computed, Tiling::Shared}) {
    C.Keep = Keep;
    C.Resident = 2;
    if ((Keep == Tiling::Shared && !Loops.Persistent) || !add(C))
      continue;
    int64_t Most = C.BlocksPerSM, Last = 2;
    int64_t Multiprocessors = T.Multiprocessors * (C.Cluster > 8   ? 0.85
                                                   : C.Cluster > 2 ? 0.93
                                                                   : 1);
    for (int64_t Blocks :
         {Multiprocessors / 4, Multiprocessors, Multiprocessors * (Most / 2),
          Multiprocessors * Most})
      if (C.Resident = std::min(Blocks / C.Cluster, Tiles); C.Resident > Last)
        Last = C.Resident, add(C);
  }
}

void Enumerator::reductions(Tiling C) {
  Expr Length = Loops.extent(C.Inner);
  bool Holds = Loops.Persistent || Loops.LateReductions;
  auto Expand = [&](Tiling Shaped) {
    if (Holds) {
      Shaped.Bound = Length.isConstant()
                         ? 0
                         : std::max<int64_t>(
                               roundUp(Sizes.hint(Length) +
                                       (Shaped.Pitch ? Shaped.Vector - 1 : 0)),
                               8);
      kept(Shaped);
    }
    // Reading a row twice would see what an update in place has written.
    Shaped.Bound = 0;
    Shaped.Keep = Holds ? Tiling::Nowhere : Tiling::Computed;
    if (!Holds ||
        (!Loops.LateReductions && !InPlace && Shaped.OuterUnroll == 1 &&
         (Shaped.block() == 512 || Found.empty())))
      streamed(Shaped);
  };
  SmallVector<Factor> Sharing = Holds && !Loops.LateReductions
                                    ? sharingFactors(C)
                                    : SmallVector<Factor>();
  int64_t Outer = Model.extent(C.Outer),
          Inner = Length.isConstant() || !Holds ? Sizes.hint(Length)
                                                : roundUp(Sizes.hint(Length));
  auto Weight = [&](const Frame::Access &A) {
    return std::pair(!Loops.Order.empty() && A.stride(Loops.Order.back()),
                     A.Bytes);
  };
  const Frame::Access &Lead = *llvm::max_element(
      Loops.Accesses, [&](auto &A, auto &B) { return Weight(A) < Weight(B); });
  // Loads can be cut out of aligned vectors, but stores cannot.
  bool ReadsOnly = Lead.ElementBytes <= 2 &&
                   llvm::none_of(Loops.Accesses, [&](const Frame::Access &A) {
                     return A.IsStore && Model.isLarge(A);
                   });
  for (int64_t Vector : Vectors) {
    C.Vector = Vector;
    C.Pitch.reset();
    if (!C.Head.empty()) {
      if (Model.extent(C.Head) % Vector)
        continue;
      C.HeadThreads = Model.extent(C.Head) / Vector;
    } else if (int64_t Most = std::min<int64_t>(Vector, Target::VectorBytes /
                                                            Lead.ElementBytes);
               Vector > 1 &&
               !(ReadsOnly && !C.AlongInner && Vector == Vectors[0]) &&
               Model.width(Lead, C.AlongInner ? C.Inner : C.Outer, Most) <
                   Most) {
      // Rows that start anywhere get vectors from a shift. Column totals need
      // each column in the same thread for every row.
      if (!C.AlongInner || C.Outer.empty() || !C.Pieces.empty() ||
          Loops.Scans || Loops.LateReductions || Vector != Vectors[0] ||
          Inner < 32 * Vector || Model.Bytes < (1 << 20) ||
          Lead.stride(C.Inner.back()) != 1 ||
          Options.AlignmentOf(F.Origin[Lead.Tensor]) < Target::VectorBytes)
        continue;
      Expr Row = Loops.Ids.variable(C.Outer.back());
      C.Pitch =
          Lead.Address.substitute(Row, 1) - Lead.Address.substitute(Row, 0);
      if (!C.Pitch->isUniform())
        continue;
    }
    if (!C.AlongInner) {
      int64_t Across = divideCeil(Outer, C.Head.empty() ? Vector : 1);
      SmallVector<int64_t> Lanes =
          powersOfTwo(1, std::min<int64_t>(roundUp(Across), 256));
      // Exactly the innermost outer factor, so that a warp reads on into the
      // next row.
      if (int64_t Run = C.Outer.empty()
                            ? 1
                            : divideCeil(Model.extent(C.Outer.back()),
                                         C.Head.empty() ? Vector : 1);
          Run < 256 && !llvm::is_contained(Lanes, Run))
        Lanes.push_back(Run);
      for (int64_t Threads : Lanes)
        for (int64_t Block : {128, 256, 512}) {
          C.OuterThreads = Threads;
          C.InnerThreads = std::min<int64_t>(
              {roundUp(divideCeil(Block, Threads * C.HeadThreads) * 3 / 4 + 1) /
                   (Block <= Threads * C.HeadThreads ? 2 : 1),
               roundUp(Inner), Loops.Scans ? 32 : 1024});
          C.InnerThreads = std::max<int64_t>(C.InnerThreads, 1);
          if (C.block() * 3 > Block || Block == 128)
            Expand(C);
        }
      continue;
    }
    int64_t Along = divideCeil(
        Inner + (C.Pitch && Length.isConstant() ? Vector - 1 : 0), Vector);
    SmallVector<int64_t> Lanes = powersOfTwo(
        Along > 1024 ? 64 : std::max<int64_t>(roundUp(Along) / 32, 1),
        std::min<int64_t>(roundUp(Along), Loops.LateReductions ? 1024 : 512));
    // Whole warps that leave few lanes idle.
    for (int64_t Each : {2, 3, 4, 6, 8, 16})
      for (int64_t Blocks : {1, 8})
        if (int64_t Threads =
                llvm::alignTo(divideCeil(Along, Each * Blocks), 32);
            Holds && Threads <= 640 && Threads > (Blocks > 1 ? 128 : 32) &&
            !llvm::is_contained(Lanes, Threads))
          Lanes.push_back(Threads);
    for (int64_t Threads : Lanes)
      for (int64_t Block : {128, 256}) {
        C.InnerThreads = Threads;
        C.OuterThreads = std::clamp<int64_t>(
            Block / Threads, 1,
            C.Outer.empty() ? 1 : std::max(roundUp(Outer), 32 / Threads));
        if (Block > 128 &&
            C.block() == std::max<int64_t>(128 / Threads, 1) * Threads)
          continue;
        for (int64_t Unroll :
             powersOfTwo(1, Along <= 2 * Threads && Outer > 1 ? 8 : 1)) {
          C.OuterUnroll = Unroll;
          C.Reuse.reset();
          Expand(C);
          for (Factor X : Sharing)
            if (C.Reuse = X; Unroll > 1 && Unroll <= Model.extent(X) &&
                             !C.Pitch && X != C.Outer.front())
              Expand(C);
        }
        C.Reuse.reset();
      }
  }
}

/// Rows too short or too odd for vectors of their own pass through shared
/// memory, to and from vectors that run across them.
void Enumerator::shortRows(Tiling C) {
  Expr Length = Loops.extent(C.Inner);
  if (!C.AlongInner || !C.Pieces.empty() || !Length.isConstant() ||
      Length.constant() > 512 || Length.constant() % Vectors[0] == 0 ||
      C.Outer.empty() || Loops.References.size() > 1 || Loops.Scans ||
      Model.Bytes < (1 << 20))
    return;
  FactorList All = C.Outer;
  All.append(C.Inner);
  for (const Frame::Access &A : Loops.Accesses)
    if (int64_t Most = Target::VectorBytes / A.ElementBytes;
        canStage(A) && A.Strides.size() == All.size() &&
        Model.width(A, All, Most) == Most)
      stage(C, A, Most);
  for (int64_t Threads : powersOfTwo(1, C.Staged.empty() ? 0 : 16))
    for (int64_t Block : {128, 256})
      for (int64_t Unroll : powersOfTwo(1, 8)) {
        C.InnerThreads = Threads;
        C.InnerUnroll = divideCeil(Length.constant(), Threads);
        C.OuterThreads = Block / Threads;
        C.OuterUnroll = Unroll;
        if (C.OuterThreads * Unroll % Vectors[0] == 0)
          Loops.LateReductions ? resident(C) : void(add(C));
      }
}

std::vector<Tiling> Enumerator::run() {
  constexpr size_t MaxCandidates = 32, MaxOfFamily = 8;
  for (const Frame::Access &A : Loops.Accesses)
    InPlace |=
        Options.IsInPlace(F.Origin[A.Tensor]) && Loops.Roles[A.Tensor].HasInner;
  for (int64_t Vector = Model.Widest; Vector; Vector /= 2)
    Vectors.push_back(Vector);
  Tiling Plain = groupFactors();
  MaxElements = std::clamp<int64_t>(2560 / (Loops.Work + 1),
                                    Model.extent(Plain.Pieces), 128);
  if (Loops.Reductions || Loops.Scans) {
    shortRows(Plain);
    reductions(Plain);
  } else {
    pointwise(Plain);
    if (!Loops.Order.empty())
      transposes(Plain);
  }

  // A short kernel hardly shows a conflict of layouts in the model, but wastes
  // most of each sector all the same.
  constexpr int64_t OneTile = 4096;
  if (Model.extent(Loops.Order) >= OneTile &&
      llvm::any_of(Found, std::mem_fn(&Tiling::Transposes)))
    for (Tiling &C : Found)
      C.Micros *= C.Transposes ? 1 : 2;
  llvm::stable_sort(Found, [](const Tiling &A, const Tiling &B) {
    return A.Micros < B.Micros;
  });
  // A sweep learns more from different kinds of tiling than from neighbours.
  std::map<std::tuple<int64_t, int, bool, bool, bool>, size_t> Families;
  std::vector<Tiling> Result;
  for (Tiling &C : Found)
    if (Result.size() < MaxCandidates &&
        (Result.empty() || C.Micros != Result.back().Micros) &&
        ++Families[{C.Vector, C.Keep, C.Cluster > 1, C.Reuse.has_value(),
                    C.Staged.empty()}] <=
            MaxOfFamily * (C.Vector == Found[0].Vector ? 2 : 1) / 2)
      Result.push_back(std::move(C));
  return Result;
}

std::vector<Tiling> weft::enumerateTilings(const Fragment &F,
                                           const Frame &Loops, const Target &T,
                                           const Guards &Sizes,
                                           const TilingOptions &Options) {
  return Enumerator(F, Loops, T, Sizes, Options).run();
}
