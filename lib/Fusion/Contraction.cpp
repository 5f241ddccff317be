//===- Contraction.cpp - The roles in sums of products --------------------===//
#include "weft/Fusion/Contraction.h"
#include "weft/IdModel/Boxes.h"

using namespace weft;
using Reduction = Contraction::Reduction;

/// A thread unrolls at most this many pieces.
constexpr int64_t MaxPieces = 4;

bool weft::looksLikeMatmul(ArrayRef<Node> Nodes, ValueId V) {
  ValueId Product = summedProduct(Nodes, V);
  return Product != NoValue &&
         (Nodes[Product].Bits ||
          llvm::any_of(Nodes[Product].Operands, [&](ValueId Operand) {
            return Nodes[Operand].Opcode == Op::Broadcast;
          }));
}

FactorList Contraction::factors(std::initializer_list<Role> Roles) const {
  FactorList List;
  for (Role R : Roles)
    List.append(Factors[R]);
  return List;
}

namespace {
/// Tries one product as the main one. Each step says whether it fits.
struct Matcher {
  const Fragment &F;
  const IdModel &Ids;
  const VaryingFactors &Varying;
  const std::vector<bool> &Displaced;
  const Guards &Sizes;
  bool FixedOrder;
  Contraction C;
  /// For each tensor, a bit for each kind of reduction that it is or follows.
  std::vector<unsigned> After = std::vector<unsigned>(F.size());

  FactorList reduced(ValueId V) const { return Ids.factors(V, F[V].Axes); }
  FactorList kept(ValueId V) const {
    return without(Ids.factors(V), reduced(V));
  }
  Expr extent(const FactorList &List) const {
    return product(extentsOf(Ids, List));
  }
  bool isShort(const FactorList &List) const {
    return extent(List).isConstant() && extent(List).constant() <= MaxPieces;
  }
  bool isStaged() const { return isStagedProduct(F[F[C.Main].Operands[0]]); }
  bool follows(ValueId V, Reduction::KindTy Kind) const {
    return After[V] >> Kind & 1;
  }

  bool assignRoles();
  bool reducesResults(ValueId V) const;
  std::optional<Reduction::KindTy> kindOf(ValueId V) const;
  bool classifyReductions();
  bool pairFactors(ValueId V, ArrayRef<Expr> Index, const FactorList &Own,
                   std::map<Factor, Factor> &StandsFor);
  bool followReads(ValueId V, const Shape &Root, const FactorList &Own,
                   std::map<Factor, Factor> &StandsFor, int &Budget);
  bool matchDisplaced(Contraction::Result &R);
  bool matchResults();
};
} // namespace

bool Matcher::assignRoles() {
  ValueId Product = summedProduct(F.Nodes, C.Main);
  FactorList Kept = kept(C.Main), Depth = reduced(C.Main), Later;
  std::array<FactorList, 2> Moves = {Varying[F[Product].Operands[0]],
                                     Varying[F[Product].Operands[1]]};
  if (Displaced[Product] || llvm::any_of(F[Product].Operands, [&](ValueId V) {
        return !isSameSet(Ids.factors(V), Ids.factors(C.Main));
      }))
    return false;
  for (ValueId V = C.Main + 1; V < F.size(); ++V)
    if (F[V].Opcode == Op::Reduce)
      Later.append(reduced(V));
  // An operand that an earlier product gives is the small one at any size.
  std::vector<bool> Fed = findDependents(F.Nodes, [&](ValueId V) {
    return V < C.Main && looksLikeMatmul(F.Nodes, V) &&
           isSubset(Depth, kept(V));
  });
  auto Weight = [&](unsigned Side) {
    return std::pair(
        !Fed[F[Product].Operands[Side]],
        FixedOrder || isStaged() ? 0 : Sizes.extentHint(extent(Moves[Side])));
  };
  C.Large = Weight(1) >= Weight(0);
  const FactorList &Large = Moves[C.Large], &Small = Moves[!C.Large];

  C.Factors[Contraction::Depth] = Depth;
  C.Factors[Contraction::Rows] = without(common(Kept, Small), Large);
  C.Factors[Contraction::Columns] = without(common(Kept, Large), Small);
  FactorList Unshared = C.factors({Contraction::Rows, Contraction::Columns}),
             Shared = without(Kept, Unshared);
  C.Factors[Contraction::Groups] = common(Shared, Later);
  C.Factors[Contraction::Batch] = without(Shared, Later);
  // A box lies in one matrix, also where a batch shares the other operand.
  if (unsigned Rank = F[Product].rank(); isStaged())
    for (auto [Role, Axis] : {std::pair(Contraction::Rows, Rank - 3),
                              {Contraction::Columns, Rank - 1}}) {
      FactorList &Own = C.Factors[Role], Matrix = Ids.factors(C.Main, Axis);
      C.Factors[Contraction::Batch].append(without(Own, Matrix));
      Own = common(Own, Matrix);
    }
  if (!C.Factors[Contraction::Groups].empty() && !extent(Depth).isConstant())
    return false;
  if (FixedOrder)
    return F[Product].Bits && !Depth.empty();
  return !Unshared.empty() && !common(common(Depth, Small), Large).empty();
}

bool Matcher::reducesResults(ValueId V) const {
  using enum Contraction::Role;
  FactorList Over = reduced(V);
  return isStaged() && follows(V, Reduction::Product) &&
         isSameSet(Ids.factors(V), C.factors({Batch, Rows, Columns})) &&
         llvm::all_of(std::array{Batch, Rows, Columns}, [&](auto Role) {
           return isSubset(C.Factors[Role], Over) ||
                  common(C.Factors[Role], Over).empty();
         });
}

std::optional<Reduction::KindTy> Matcher::kindOf(ValueId V) const {
  using enum Contraction::Role;
  FactorList Kept = kept(V), Over = reduced(V);
  auto Is = [&](const FactorList &List,
                std::initializer_list<Contraction::Role> Roles) {
    return isSameSet(List, C.factors(Roles));
  };
  if (Is(Over, {Depth}) && Is(Kept, {Batch, Rows, Columns, Groups}))
    return Reduction::Product;
  if (Is(Over, {Groups, Depth}) && isSubset(Kept, C.factors({Batch, Rows})))
    return FixedOrder ? std::nullopt : std::optional(Reduction::OfRows);
  if (C.Factors[Groups].empty())
    return reducesResults(V) ? std::optional(Reduction::OfResults)
                             : std::nullopt;
  if (Is(Over, {Depth}) && Is(Kept, {Batch, Rows, Groups}))
    return Reduction::OfGroup;
  if (Is(Over, {Groups}) &&
      (Is(Kept, {Batch, Rows, Columns}) ||
       (Is(Kept, {Batch, Rows}) && F[V].Combine == Combiner::MaxSumExp)))
    return Reduction::Total;
  // A warp that computes a feeder must have a use for it in all columns.
  constexpr int64_t MaxColumns = 256;
  if (summedProduct(F.Nodes, V) != NoValue && !Over.empty() &&
      Is(Kept, {Batch, Rows, Groups, Depth}) &&
      extent(C.Factors[Columns]).isConstant() &&
      extent(C.Factors[Columns]).constant() <= MaxColumns)
    return Reduction::Feeder;
  return std::nullopt;
}

bool Matcher::classifyReductions() {
  constexpr size_t MaxReductions = 8;
  for (auto [V, N] : llvm::enumerate(F.Nodes)) {
    for (ValueId Operand : N.Operands)
      After[V] |= After[Operand];
    if (N.Opcode != Op::Reduce) {
      if (isCollective(N) && N.Opcode != Op::Scatter)
        return false;
      continue;
    }
    std::optional<Reduction::KindTy> Kind = kindOf(V);
    if (!Kind || (Displaced[V] && *Kind != C.lastKind()))
      return false;
    // The kinds run in their order. Only those over the small operand are
    // complete soon enough for another of their kind.
    bool Repeats = *Kind == Reduction::OfRows || *Kind == Reduction::OfGroup;
    if (After[V] >> (*Kind + Repeats))
      return false;
    After[V] |= 1u << *Kind;
    if (F.leader(V) == V)
      C.Reductions.push_back({ValueId(V), *Kind});
  }
  return C.Reductions.size() <= MaxReductions &&
         !(C.has(Reduction::Feeder) && C.has(Reduction::OfRows));
}

/// Notes which of a result's \p Own factors select the element \p Index of the
/// last reduction \p V. Those of its factors that none does become pieces.
bool Matcher::pairFactors(ValueId V, ArrayRef<Expr> Index,
                          const FactorList &Own,
                          std::map<Factor, Factor> &StandsFor) {
  for (auto [Axis, I] : llvm::zip_equal(rootAxes(F.Nodes, V), Index)) {
    if (Axis < 0)
      continue;
    FactorList List = Ids.factors(V, Axis);
    Shape Extents = extentsOf(Ids, List);
    for (auto [X, Digit] : llvm::zip_equal(List, unflatten(I, Extents))) {
      FactorList &Pieces = C.Factors[Contraction::Pieces];
      if (Digit.isConstant()) {
        if (!llvm::is_contained(Pieces, X))
          Pieces.push_back(X);
        continue;
      }
      const Factor *Same = llvm::find_if(Own, [&](Factor Y) {
        return Ids.variable(Y) == Digit && Ids.extent(Y) == Ids.extent(X);
      });
      if (Same == Own.end() ||
          StandsFor.try_emplace(*Same, X).first->second != X)
        return false;
    }
  }
  return true;
}

/// Follows the reads of \p V at \p Root down to the last reductions.
bool Matcher::followReads(ValueId V, const Shape &Root, const FactorList &Own,
                          std::map<Factor, Factor> &StandsFor, int &Budget) {
  const Node &N = F[V];
  for (unsigned I = N.Opcode == Op::Scatter; I < N.Operands.size(); ++I) {
    ValueId Operand = N.Operands[I];
    if (!After[Operand])
      continue;
    if (--Budget < 0 || N.Opcode == Op::Gather ||
        !follows(Operand, C.lastKind()))
      return false;
    Shape Index = operandIndex(F.Nodes, V, I, Root, nullptr);
    bool Exists = true;
    for (auto [At, Extent] : llvm::zip_equal(Index, F[Operand].Extents))
      Exists &= At.max() >= 0 && At.min() < Extent.max();
    if (Exists && !(F[Operand].Opcode == Op::Reduce
                        ? pairFactors(Operand, Index, Own, StandsFor)
                        : followReads(Operand, Index, Own, StandsFor, Budget)))
      return false;
  }
  return true;
}

/// Compares indices at each point of the result's short factors, where the
/// slices and concatenations on the way are decided.
bool Matcher::matchDisplaced(Contraction::Result &R) {
  FactorList Own = Ids.factors(R.V), Short = Own;
  llvm::erase_if(Short, [&](Factor X) { return !Ids.selectsPiece(X); });
  if (Own.empty() || !isShort(Short))
    return false;
  Own = without(Own, Short);
  Shape Extents = extentsOf(Ids, Short);
  R.StandsFor.emplace();
  int Budget = 1024;
  for (int64_t Point : llvm::seq(extent(Short).constant())) {
    Shape Root = Ids.index(R.V);
    for (auto [X, Digit] : llvm::zip_equal(Short, unflatten(Point, Extents)))
      for (Expr &I : Root)
        I = I.substitute(Ids.variable(X), Digit);
    if (!followReads(R.V, Root, Own, *R.StandsFor, Budget))
      return false;
  }
  // A stack has a factor that no sum has. Each thread computes all of it.
  for (Factor X : Own)
    if (!R.StandsFor->contains(X))
      Short.push_back(X);
  return isShort(Short);
}

bool Matcher::matchResults() {
  using enum Contraction::Role;
  FactorList Out = C.factors({Batch, Rows, Columns});
  bool AnyDisplaced = llvm::any_of(
      C.Reductions, [&](const Reduction &R) { return Displaced[R.V]; });
  if (AnyDisplaced && C.has(Reduction::OfResults))
    return false;
  // A later kernel has only what a reduction of the results leaves of them.
  std::vector<bool> NeedsSums(F.size());
  for (ValueId V = 0; V < F.size(); ++V) {
    bool Late = follows(V, Reduction::OfResults);
    NeedsSums[V] = F[V].Opcode == Op::Reduce
                       ? !Late
                       : llvm::any_of(F[V].Operands,
                                      [&](ValueId O) { return NeedsSums[O]; });
    if (!F.IsResult[V])
      continue;
    Contraction::Result &R = C.Results.emplace_back(V, std::nullopt, Late);
    if (!follows(V, C.lastKind()) || (Late && NeedsSums[V]))
      return false;
    if (F[V].Opcode == Op::Reduce || Late)
      continue;
    bool OfRow = C.has(Reduction::Feeder) &&
                 isSameSet(Ids.factors(V), C.factors({Batch, Rows}));
    if (AnyDisplaced ? !matchDisplaced(R)
                     : !OfRow && !isSameSet(Ids.factors(V), Out))
      return false;
  }
  const FactorList &Unrolled = C.Factors[Pieces];
  if (!isShort(Unrolled) || !isSubset(Unrolled, C.Factors[Columns]))
    return false;
  C.Factors[Columns] = without(C.Factors[Columns], Unrolled);
  return llvm::all_of(C.Results, [&](const Contraction::Result &R) {
    return !R.StandsFor ||
           isSameSet(llvm::to_vector<4>(llvm::make_second_range(*R.StandsFor)),
                     without(Out, Unrolled));
  });
}

std::optional<Contraction> Contraction::find(
    const Fragment &F, const IdModel &Ids, const VaryingFactors &Varying,
    const std::vector<bool> &Displaced, const Guards &Sizes, bool FixedOrder) {
  constexpr unsigned MaxTrials = 3;
  unsigned Trials = 0;
  for (ValueId V = F.size(); V-- && Trials < MaxTrials;) {
    if (!looksLikeMatmul(F.Nodes, V))
      continue;
    ++Trials;
    Matcher M{F, Ids, Varying, Displaced, Sizes, FixedOrder, {V}};
    if (M.assignRoles() && M.classifyReductions() && M.matchResults())
      return std::move(M.C);
  }
  return std::nullopt;
}
