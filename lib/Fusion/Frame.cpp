//===- Frame.cpp - The iteration space of a fragment ----------------------===//
#include "weft/Fusion/Frame.h"
#include "FrameOfWholeRows.h"
#include "StagedOperands.h"
#include "llvm/ADT/bit.h"

using namespace weft;
using Link = IdModel::Link;

bool weft::hasReaders(const Fragment &F, ValueId V) {
  return llvm::any_of(F.Nodes, [&](const Node &N) {
    return llvm::is_contained(N.Operands, V);
  });
}

int64_t Frame::Access::stride(Factor F) const {
  for (auto [Of, Stride] : Strides)
    if (Of == F)
      return Stride;
  return 0;
}

FactorList Frame::inOrder(FactorList Factors) const {
  std::ranges::stable_sort(Factors, std::greater(), [&](Factor X) {
    return llvm::find(llvm::reverse(Order), X) - Order.rbegin();
  });
  return Factors;
}

bool Frame::conflicts(const Access &A) const {
  return isLarge(A) && !Order.empty() &&
         A.stride(Order.back()) * A.ElementBytes > 4 &&
         A.Strides.back().first != Order.back() && A.Strides.back().second == 1;
}

const Frame::Access *Frame::largeOperand() const {
  using enum Contraction::Role;
  const Access *Found = nullptr;
  for (const Access &A : Accesses)
    if (!A.IsStore && A.movesAlong(Products->Factors[Depth]) &&
        (A.movesAlong(Products->Factors[Columns]) ||
         Products->Factors[Columns].empty()) &&
        !A.movesAlong(Products->Factors[Rows]) &&
        (!Found || A.Bytes > Found->Bytes))
      Found = &A;
  return Found;
}

namespace {
struct Analysis {
  const Fragment &F;
  const Guards &Sizes;
  Frame R;
  std::vector<FactorList> Factors;
  /// Whether a tensor is read at positions other than its own.
  std::vector<bool> Displaced;

  FactorList kept(ValueId V) const {
    return without(Factors[V], R.Ids.factors(V, F[V].Axes));
  }
  Error findDisplacedTensors();
  Error findOuterFactors();
  Error findReferences();
  void assignRoles();
  void findAccesses(StrideLookup StridesOf);
  void orderFactors(const FactorList *Among = nullptr);
  Error findRows();
  bool findMatrices();
  Error findWholeRows(ValueId Main);
  bool prefersContraction() const;
};
} // namespace

/// How far from its own position a tensor is wanted along each root axis, as
/// hashes that add up the way offsets do.
using Shift = SmallVector<uint64_t, 6>;

/// The shift of the operand's axes of \p L, where \p V has the shift \p At.
static uint64_t shiftThrough(const Link &L, ValueId V, const Shift &At) {
  if (L.Kind == Link::Resize)
    return At[L.Axes[0]] * L.Step + L.Offset.constant() +
           (L.Offset - L.Offset.constant()).hash() - Expr().hash() +
           (L.Step - 1) * mixHash(V, 0);
  if (L.Kind == Link::Exact && L.Axes.size() == 1 && L.OperandAxes.size() == 1)
    return At[L.Axes[0]];
  // Offsets on either side of a regrouping or a gather are along different
  // axes, so they must not add up or cancel.
  uint64_t Sum = L.Kind == Link::Unrelated ? mixHash(V, 0) : 0;
  for (auto [Axis, Own] : llvm::enumerate(At))
    if (L.Axes.empty() || llvm::is_contained(L.Axes, int64_t(Axis)))
      Sum += Own * (mixHash(V, Axis + 1) | 1);
  return Sum;
}

Error Analysis::findDisplacedTensors() {
  constexpr size_t MaxPositions = 256;
  std::vector<FactorList> Shifted(F.size());
  std::vector<SmallVector<Shift, 1>> Positions(F.size());
  auto Own = [&](ValueId V) { return Shift(rootShape(F.Nodes, V).size()); };
  auto Want = [&](ValueId V, const Shift &At) {
    if (Positions[V].size() < MaxPositions &&
        !llvm::is_contained(Positions[V], At))
      Positions[V].push_back(At);
  };
  std::vector<unsigned> Nested(F.size());
  Displaced.resize(F.size());
  for (ValueId V = F.size(); V--;) {
    const Node &N = F[V];
    Displaced[V] = !Shifted[V].empty();
    // A collective is computed at its own positions, wherever it is read.
    if (isCollective(N)) {
      Shifted[V].clear();
      Positions[V].clear();
    }
    if (isAnchor(F, V))
      Want(V, Own(V));
    R.Work +=
        Positions[V].size() * (N.Opcode == Op::Constant || isView(N.Opcode)
                                   ? 0
                                   : std::max(costOf(F.Nodes, V), 1u));

    bool Regroups = false;
    for (const Link &L : R.Ids.links(V)) {
      for (Factor X : R.Ids.factors(L.Source, L.OperandAxes))
        if ((L.Kind != Link::Exact || llvm::is_contained(Shifted[V], X)) &&
            !llvm::is_contained(Shifted[L.Source], X))
          Shifted[L.Source].push_back(X);
      Regroups |=
          L.Kind == Link::Unrelated && L.Axes.size() + L.OperandAxes.size() > 2;
    }
    R.Work += 16 * Regroups;
    if (Nested[V] + Regroups > Frame::MaxNestedReshapes + 1)
      return invalidSchedule(
          "too many reshapes without common factors follow one another");
    for (auto [I, Operand] : llvm::enumerate(N.Operands)) {
      Nested[Operand] = std::max(Nested[Operand], Nested[V] + Regroups);
      for (const Shift &At : Positions[V]) {
        Shift There = Own(Operand);
        for (const Link &L : R.Ids.links(V))
          if (L.Operand == I && !L.OperandAxes.empty())
            There[L.OperandAxes.back()] = shiftThrough(L, V, At);
        Want(Operand, There);
      }
    }
  }
  return Error::success();
}

Error Analysis::findOuterFactors() {
  SmallVector<ValueId> Collectives;
  // Whether a later op that is not pointwise needs the value.
  std::vector<bool> Needed(F.size());
  for (ValueId V = F.size(); V--;) {
    const Node &N = F[V];
    if (N.Opcode == Op::Reduce || N.Opcode == Op::Scan)
      Collectives.push_back(V);
    for (ValueId Operand : N.Operands)
      Needed[Operand] = Needed[Operand] || Needed[V] ||
                        !(isElementwise(N.Opcode) || N.Opcode == Op::Reshape ||
                          N.Opcode == Op::Permute);
  }
  if (Collectives.empty()) {
    for (ValueId V = 0; V < F.size(); ++V)
      if (F.IsResult[V] && Factors[V].size() >= R.Outer.size())
        R.Outer = Factors[V];
    return Error::success();
  }
  // The main reduction defines the rows. It is one whose result is needed in
  // this kernel, or else one that runs along contiguous memory.
  auto Priority = [&](ValueId V) {
    return 2 * Needed[V] +
           (!R.Order.empty() && !llvm::is_contained(kept(V), R.Order.back()));
  };
  ValueId Main = std::ranges::max(Collectives, {}, Priority);
  R.Outer = kept(Main);
  bool HasScan = std::ranges::count(F.Nodes, Op::Scan, &Node::Opcode);
  for (ValueId V : Collectives) {
    if (isSameSet(kept(V), R.Outer)) {
      ++(F[V].Opcode == Op::Scan ? R.Scans : R.Reductions);
      continue;
    }
    bool Across = !HasScan && isSameSet(Factors[V], Factors[Main]) &&
                  !R.Outer.empty() &&
                  isSameSet(without(Factors[V], kept(V)), R.Outer);
    if (!Across || Needed[V] || Priority(Main) % 2 == 0)
      return invalidSchedule("the reductions run over different axes");
    R.Roles[V].Late = true;
    ++R.LateReductions;
  }
  return Error::success();
}

Error Analysis::findReferences() {
  SmallVector<ValueId> Anchors;
  for (ValueId V = 0; V < F.size(); ++V) {
    Frame::Role &Role = R.Roles[V];
    Role.HasInner = !isSubset(Factors[V], R.Outer);
    for (ValueId Operand : F[V].Operands) {
      Role.Late |= R.Roles[Operand].Late;
      Role.AfterReduction |=
          R.Roles[Operand].AfterReduction || F[Operand].Opcode == Op::Reduce;
    }
    if (Role.Late && F[V].Opcode != Op::Reduce)
      continue;
    // What is only picked from, as by a gather, is not needed along the row.
    R.KeepsRows |= Role.HasInner && Role.AfterReduction &&
                   (isAnchor(F, V) || !Displaced[V]);
    if (isAnchor(F, V))
      Anchors.push_back(V);
  }
  auto Rank = [&](ValueId V) {
    return std::pair(Sizes.extentHint(R.extent(Factors[V])), !R.Roles[V].Late);
  };
  std::ranges::stable_sort(Anchors, std::greater(), Rank);
  for (ValueId V : Anchors) {
    FactorList Inner = without(Factors[V], R.Outer);
    bool Exactly = F[V].Opcode == Op::Reduce || F[V].Opcode == Op::Scan;
    auto Found = llvm::find_if(R.References, [&](const Frame::Reference &Ref) {
      return Exactly ? isSameSet(Inner, Ref.Inner) : isSubset(Inner, Ref.Inner);
    });
    R.Roles[V].Follows = Found - R.References.begin();
    // A result with fewer factors than its reference is computed many times
    // over. That pays only if it has readers here, or follows a reduction.
    bool Unrelated = Found != R.References.end() &&
                     Factors[V].size() < Factors[Found->Tensor].size() &&
                     !R.Roles[V].AfterReduction && !Exactly &&
                     !hasReaders(F, V);
    if (Found != R.References.end() && !Unrelated)
      continue;
    if (Unrelated || !isSubset(R.Outer, Factors[V]) ||
        (!R.References.empty() &&
         (!R.Reductions || R.Scans || R.LateReductions ||
          R.References.size() == 8)))
      return invalidSchedule("the results have no loops in common");
    R.References.push_back({V, Inner});
  }
  size_t Backwards = llvm::count_if(F.Nodes, scansBackwards);
  R.References[0].Backwards = Backwards;
  if (Backwards && Backwards < R.Scans)
    return invalidSchedule("the scans run in opposite directions");
  return Error::success();
}

void Analysis::assignRoles() {
  // The references in whose loops each tensor is wanted.
  std::vector<unsigned> UsedBy(F.size());
  for (ValueId V = F.size(); V--;) {
    Frame::Role &Role = R.Roles[V];
    if (Role.Follows >= 0)
      UsedBy[V] |= 1u << Role.Follows;
    if (!UsedBy[V])
      continue;
    Role.Recomputed =
        !isCollective(F[V]) &&
        (Displaced[V] || (Role.HasInner && !llvm::has_single_bit(UsedBy[V])));
    if (Role.Follows < 0 && !Role.Recomputed)
      Role.Follows = Role.HasInner ? llvm::countr_zero(UsedBy[V]) : 0;
    for (ValueId Operand : readOperands(F[V]))
      UsedBy[Operand] |= Role.Recomputed ? UsedBy[V] : 1u << Role.Follows;
  }
}

void Analysis::findAccesses(StrideLookup StridesOf) {
  constexpr size_t MaxReads = 8;
  // A gathered position that depends on data is modelled as a large stride
  // along each factor of the index tensor.
  auto Scattered = [&](ValueId V, const Shape &Root) {
    return [&, V](unsigned Operand, const Expr &) {
      if (auto Known = estimatePosition(F.Nodes, F[V].Operands[Operand], Root))
        return *Known;
      Shape Index = Root;
      for (ValueId At = F[V].Operands[Operand]; isView(F[At].Opcode);
           At = F[At].Operands[0])
        Index = operandIndex(F.Nodes, At, 0, Index, nullptr);
      return dot(Index, Shape(Index.size(), 1009));
    };
  };
  auto Add = [&](ValueId V, ValueId Holder, const Shape &Index, bool IsStore) {
    unsigned Size = sizeOf(F[V].Type);
    Frame::Access A{
        V,    Holder, {}, dot(Index, StridesOf(F.Origin[V])), double(Size),
        Size, IsStore};
    FactorList Used;
    A.Address.mentions([&](const Atom &Leaf) {
      if (Leaf.Kind == Atom::Variable && !llvm::is_contained(Used, Leaf.Id))
        Used.push_back(Leaf.Id);
      return false;
    });
    A.Middle = Sizes.hint(substituteVariables(
        A.Address, [&](Factor X) { return Sizes.hint(R.Ids.extent(X)) / 2; }));
    for (Factor X : Used) {
      auto At = [&](int64_t I) {
        return Sizes.hint(A.Address.substitute(R.Ids.variable(X), I));
      };
      // The first step of a roll may wrap around.
      int64_t Step = std::abs(At(1) - At(0));
      if (At(1) < At(0) && At(2) > At(1))
        Step = At(2) - At(1);
      // Several steps of an enlargement read the same element.
      for (int64_t Far = 2; !Step && Far <= FixedOne; Far *= 2)
        Step = std::abs(At(Far) - At(0));
      A.Strides.push_back({X, std::max<int64_t>(Step, 1)});
      A.Bytes *= Sizes.extentHint(R.Ids.extent(X));
    }
    llvm::stable_sort(A.Strides,
                      [](auto &X, auto &Y) { return X.second > Y.second; });
    A.Bytes = std::min(A.Bytes,
                       double(Size) * Sizes.extentHint(product(F[V].Extents)));
    R.Largest = std::max(R.Largest, A.Bytes / Size * std::max(Size, 2u));
    R.Accesses.push_back(std::move(A));
  };

  std::vector<SmallVector<std::pair<Shape, ValueId>, 1>> Reads(F.size());
  for (ValueId V = F.size(); V--;) {
    const Node &N = F[V];
    bool Own = isAnchor(F, V) && !(R.Roles[V].Late && N.Opcode != Op::Reduce);
    if (Own || (!Displaced[V] && !Reads[V].empty())) {
      if (!Displaced[V] || isCollective(N))
        Reads[V].clear();
      Reads[V].push_back({R.Ids.index(V), V});
    }
    if (Own && F.IsResult[V]) {
      const Shape &Root = Reads[V].back().first;
      Add(V, V,
          N.Opcode == Op::Scatter
              ? operandIndex(F.Nodes, V, 0, Root, Scattered(V, Root))
              : resultIndex(F.Nodes, V, Root),
          true);
    }
    for (const auto &[Root, Holder] : Reads[V]) {
      if (N.Opcode == Op::Input)
        Add(V, Holder, Root, false);
      for (unsigned I = N.Opcode == Op::Scatter; I < N.Operands.size(); ++I) {
        auto &Known = Reads[N.Operands[I]];
        Shape Index =
            Displaced[N.Operands[I]]
                ? operandIndex(F.Nodes, V, I, Root, Scattered(V, Root))
                : Shape();
        if (Known.size() < MaxReads && llvm::none_of(Known, [&](auto &Read) {
              return Read.first == Index;
            }))
          Known.push_back({Index, Holder});
      }
    }
  }
}

/// Orders the factors by the accesses' strides, and gives priority to the
/// accesses whose innermost factor is contiguous for the most bytes. If \p
/// Among is given, accesses that use only those factors come first.
void Analysis::orderFactors(const FactorList *Among) {
  R.Order.clear();
  auto Weight = [&](const Frame::Access &A) {
    double Agreeing = 0;
    for (const Frame::Access &B : R.Accesses)
      if (!A.Strides.empty() && !B.Strides.empty() &&
          A.Strides.back().first == B.Strides.back().first)
        Agreeing += B.Bytes * (B.IsStore ? 2.5 : 1);
    bool Belongs = !Among || llvm::all_of(A.Strides, [&](auto &Step) {
      return llvm::is_contained(*Among, Step.first);
    });
    return std::tuple(Belongs, Agreeing, A.Strides.size(), A.IsStore, A.Bytes);
  };
  SmallVector<std::pair<decltype(Weight(R.Accesses[0])), const Frame::Access *>>
      Ranked;
  for (const Frame::Access &A : R.Accesses)
    Ranked.push_back({Weight(A), &A});
  llvm::stable_sort(Ranked, [](auto &A, auto &B) { return A.first > B.first; });
  for (auto [Rank, A] : Ranked)
    for (auto [X, Stride] : llvm::reverse(A->Strides))
      if (!llvm::is_contained(R.Order, X))
        R.Order.insert(R.Order.begin(), X);
}

/// Divides the factors into outer and inner ones.
Error Analysis::findRows() {
  for (ValueId V = 0; V < F.size(); ++V)
    if (Displaced[V] && isCollective(F[V]))
      return invalidSchedule(
          "a reduction is read at positions other than its own");
  orderFactors();
  if (Error Err = findOuterFactors())
    return Err;
  if (Error Err = findReferences())
    return Err;
  assignRoles();

  // With several references, each has inner factors of its own in memory.
  if (R.References.size() > 1)
    orderFactors(&Factors[R.References[0].Tensor]);
  R.Outer = R.inOrder(R.Outer);
  for (Frame::Reference &Ref : R.References)
    Ref.Inner = R.inOrder(Ref.Inner);
  R.Order = R.inOrder(Factors[R.References[0].Tensor]);
  return Error::success();
}

/// Reductions along different axes fit one kernel if a block holds all that
/// lies inside the factors that none of them reduces.
bool Analysis::findMatrices() {
  constexpr int64_t MaxElements = 16384;
  constexpr size_t MaxFactors = 3;
  SmallVector<ValueId> Reductions;
  for (ValueId V = 0; V < F.size(); ++V)
    if (isCollective(F[V]) && (F[V].Opcode != Op::Reduce || Displaced[V]))
      return false;
    else if (isCollective(F[V]))
      Reductions.push_back(V);
  if (Reductions.size() < 2 || R.Order.empty())
    return false;
  ValueId Main = std::ranges::max(Reductions, {},
                                  [&](ValueId V) { return Factors[V].size(); });
  FactorList All = common(R.Order, Factors[Main]), Outer = All;
  for (ValueId V : Reductions)
    Outer = common(Outer, kept(V));
  FactorList Inner = without(All, Outer);
  if (All.size() < Factors[Main].size() || Inner.size() < 2 ||
      Inner.size() > MaxFactors || Inner.back() != All.back() ||
      !R.extent(Inner).isConstant() || R.extent(Inner).max() > MaxElements)
    return false;
  // One block would do a whole matmul, which its epilogue could not join.
  if (Outer.empty() && looksLikeMatmul(F.Nodes, Main))
    return false;
  for (ValueId V = 0; V < F.size(); ++V)
    if (isAnchor(F, V) &&
        !(isSubset(Outer, Factors[V]) && isSubset(Factors[V], All)))
      return false;

  R.Outer = Outer;
  R.Order = All;
  R.References = {{Main, Inner}};
  R.Reductions = Reductions.size();
  R.LateReductions = 0;
  R.KeepsRows = R.HoldsMatrices = true;
  for (ValueId V = 0; V < F.size(); ++V)
    R.Roles[V] = {.Follows = isAnchor(F, V) ? 0 : -1,
                  .HasInner = !isSubset(Factors[V], Outer)};
  assignRoles();
  return true;
}

Error Analysis::findWholeRows(ValueId Main) {
  // A search for rows that has failed leaves some of its findings.
  R.Roles.assign(F.size(), {});
  R.References.clear();
  R.Reductions = R.LateReductions = R.Scans = 0;
  orderFactors(&Factors[Main]);
  return frameWholeRows(F, Main, Sizes, R);
}

/// A matrix times a vector is also a plain reduction of rows. The tilings of a
/// contraction are better where they can share the vector among long rows, or
/// unpack the matrix on the tensor cores.
bool Analysis::prefersContraction() const {
  using enum Contraction::Role;
  constexpr int64_t LongRow = 512, ManyRows = 64;
  auto Length = [&](Contraction::Role Which) {
    return Sizes.hint(R.extent(R.Products->Factors[Which]));
  };
  const Frame::Access *Large = R.largeOperand();
  if (Length(Rows) > 1)
    return Length(Depth) >= 8 && Length(Rows) * Length(Columns) >= 16;
  return Large && Length(Depth) >= LongRow && Length(Columns) >= ManyRows &&
         (llvm::is_contained(R.Products->Factors[Depth],
                             Large->Strides.back().first) ||
          Large->Bytes < 2.0 * Length(Batch) * Length(Columns) * Length(Depth));
}

Expected<Frame> Frame::analyse(const Fragment &F, StrideLookup StridesOf,
                               const Guards &Sizes, bool FixedOrder) {
  Analysis A{F, Sizes, Frame{IdModel(F.Nodes)}};
  Frame &R = A.R;
  R.Roles.resize(F.size());
  bool HasProducts = false, HasMatmuls = false;
  for (ValueId V = 0; V < F.size(); ++V) {
    A.Factors.push_back(R.Ids.factors(V));
    if (looksLikeMatmul(F.Nodes, V)) {
      HasProducts = true;
      HasMatmuls |= F[F[V].Operands[0]].Bits;
    }
  }
  if (Error Err = A.findDisplacedTensors())
    return Err;
  A.findAccesses(StridesOf);

  auto First = [&](Op Opcode) -> ValueId {
    return std::ranges::find(F.Nodes, Opcode, &Node::Opcode) - F.Nodes.begin();
  };
  if (ValueId Sort = First(Op::Sort); Sort < F.size()) {
    if (HasMatmuls)
      return invalidSchedule("a sort needs the whole rows of a matmul");
    if (Error Err = A.findWholeRows(Sort))
      return Err;
    return std::move(R);
  }
  if (HasProducts) {
    VaryingFactors Varying(F.Nodes, R.Ids);
    R.Products =
        Contraction::find(F, R.Ids, Varying, A.Displaced, Sizes, FixedOrder);
    if (R.Products && !FixedOrder && !Sizes.hasOpenSymbols())
      R.Products->Staged =
          findStagedOperands(F, R.Ids, Varying, *R.Products, StridesOf);
  }
  if (R.Products && (FixedOrder || A.prefersContraction()))
    return std::move(R);
  // Only a matmul that is no contraction even alone may be a plain reduction.
  if (FixedOrder && HasMatmuls &&
      llvm::count_if(llvm::seq(F.size()),
                     [&](ValueId V) { return isAnchor(F, V); }) > 1)
    return invalidSchedule("a matmul would change the order of its sums");
  if (Error Err = A.findRows()) {
    ValueId Scan = First(Op::Scan);
    auto HoldsMore = [&] {
      return Scan == F.size()
                 ? A.findMatrices()
                 : !HasMatmuls && !llvm::errorToBool(A.findWholeRows(Scan));
    };
    if (!R.Products && (FixedOrder || !HoldsMore()))
      return Err;
    llvm::consumeError(std::move(Err));
  } else {
    R.Products.reset();
  }
  return std::move(R);
}
