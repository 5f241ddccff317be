//===- IdModel.cpp - Which axis is which ----------------------------------===//
#include "weft/IdModel/IdModel.h"
#include "llvm/Support/raw_ostream.h"

using namespace weft;
using Link = IdModel::Link;

static void linkReshape(const Node &N, ArrayRef<Expr> From,
                        SmallVector<Link, 0> &Links) {
  ArrayRef<Expr> To = N.Extents;
  for (size_t I = 0, J = 0; I < To.size() || J < From.size();) {
    auto [Own, Other] = firstRegrouping(To.drop_front(I), From.drop_front(J));
    Links.push_back(
        {Link::Exact, 0, axisRange(I, I + Own), axisRange(J, J + Other)});
    I += Own;
    J += Other;
  }
}

/// The links of \p V, read off the op's own index map.
static SmallVector<Link, 0> findLinks(ArrayRef<Node> Nodes, ValueId V) {
  const Node &N = Nodes[V];
  SmallVector<Link, 0> Links;
  if (N.Opcode == Op::Matmul)
    return Links;
  for (unsigned I = N.Opcode == Op::Scatter; I < N.Operands.size(); ++I) {
    const Shape &From = Nodes[N.Operands[I]].Extents;
    size_t First = Links.size();
    if (N.Opcode == Op::Reshape) {
      linkReshape(N, From, Links);
    } else if (isElementwise(N.Opcode) || N.Opcode == Op::Broadcast) {
      for (int64_t D = 0; D < N.rank(); ++D)
        if (From[D] != 1)
          Links.push_back({Link::Exact, I, {D}, {D}});
    } else {
      Shape Root = rootShape(Nodes, V), Probe;
      for (unsigned D = 0; D < Root.size(); ++D)
        Probe.push_back(Expr::unknown(D));
      Shape Index = operandIndex(Nodes, V, I, Probe,
                                 [](unsigned, const Expr &) { return 0; });
      for (auto [D, E] : llvm::enumerate(Index)) {
        Link L{Link::Unrelated, I, {}, {int64_t(D)}, E};
        for (const Term &T : E.terms())
          if (T.Of->Kind == Atom::Variable) {
            L.Axes = {T.Of->Id};
            L.Step = T.Coefficient;
            L.Offset = E - Expr::of(T);
            L.Kind = E.asAtom() && Root[T.Of->Id] == From[D] ? Link::Exact
                                                             : Link::Resize;
          }
        if (From[D] != 1)
          Links.push_back(L);
      }
    }
    AxisList Roots = rootAxes(Nodes, N.Operands[I]);
    for (Link &L : llvm::drop_begin(Links, First)) {
      L.Source = N.Operands[I];
      for (int64_t &Axis : L.OperandAxes)
        Axis = Roots[Axis];
      llvm::erase(L.OperandAxes, -1);
    }
  }
  return Links;
}

IdModel::IdModel(ArrayRef<Node> Nodes, bool MaySelfMap) {
  for (ValueId V = 0; V < Nodes.size(); ++V) {
    FirstAxis.push_back(Classes.size());
    for (const Expr &Extent : rootShape(Nodes, V)) {
      Classes.push_back({Extent, Factor(Classes.size())});
      if (!MaySelfMap) {
        Classes.back().Owners.resize(Nodes.size());
        Classes.back().Owners.set(V);
      }
    }
    Links.push_back(findLinks(Nodes, V));
  }
  FirstAxis.push_back(Classes.size());

  // Readers go first, so a conflict lands on the value that is read two ways.
  for (ValueId V = Nodes.size(); V--;)
    for (Link &L : Links[V])
      if (L.Kind == Link::Exact && !unify(V, L.Axes, L.Source, L.OperandAxes))
        L.Kind = Link::Unrelated;
  composeResizes();

  for (ValueId V = 0; V < Nodes.size(); ++V)
    for (const Link &L : Links[V]) {
      const Node &N = Nodes[V];
      if (L.Kind != Link::Resize || L.OperandAxes.empty())
        continue;
      Expr Own = extent(FirstAxis[V] + L.Axes[0]),
           Other = extent(FirstAxis[L.Source] + L.OperandAxes[0]);
      if (N.Opcode != Op::Slice && exactDiv(L.Offset, Other))
        refineRegularSlice(V, L.Axes[0], Other, false);
      else if (N.Opcode == Op::Slice &&
               (L.Step == 1 ? exactDiv(L.Offset, Own).has_value()
                            : Own * L.Step == Other))
        refineRegularSlice(L.Source, L.OperandAxes[0], Own, L.Step > 1);
    }
}

void IdModel::addLeaves(Factor F, FactorList &List) const {
  while (Classes[F].Parent != F)
    F = Classes[F].Parent;
  for (Factor Part : Classes[F].Parts)
    addLeaves(Part, List);
  if (Classes[F].Parts.empty() && extent(F) != 1)
    List.push_back(F);
}

FactorList IdModel::factors(ValueId V, ArrayRef<int64_t> RootAxes) const {
  FactorList List;
  for (int64_t Axis : RootAxes)
    addLeaves(FirstAxis[V] + Axis, List);
  return List;
}

FactorList IdModel::factors(ValueId V) const {
  return factors(V, axisRange(0, rank(V)));
}

Shape IdModel::index(ValueId V) const {
  Shape Index(rank(V));
  for (auto [Axis, I] : llvm::enumerate(Index))
    for (Factor F : factors(V, Axis))
      I = I * extent(F) + variable(F);
  return Index;
}

void IdModel::refine(Factor F, const Expr &Inner) {
  for (const Expr &Extent : {*exactDiv(extent(F), Inner), Inner}) {
    Classes[F].Parts.push_back(Classes.size());
    Classes.push_back({Extent,
                       Factor(Classes.size()),
                       {},
                       Classes[F].Owners,
                       Classes[F].Selects});
  }
}

/// Follows each axis back through chains of resizes. Where their offsets cancel
/// and the extents agree, as in a slice and the pad that restores it, the two
/// ends are one axis.
void IdModel::composeResizes() {
  constexpr size_t MaxSources = 4;
  struct Source {
    ValueId V;
    int64_t Axis;
    Expr Offset;
    bool operator==(const Source &) const = default;
  };
  std::vector<SmallVector<Source, 0>> Sources(FirstAxis.back());
  for (ValueId V = 0; V < Links.size(); ++V)
    for (const Link &L : Links[V]) {
      if (L.Kind == Link::Unrelated || L.Step != 1 || L.Axes.size() != 1 ||
          L.OperandAxes.size() != 1)
        continue;
      Factor Own = FirstAxis[V] + L.Axes[0];
      auto Found = Sources[FirstAxis[L.Source] + L.OperandAxes[0]];
      if (L.Kind == Link::Resize)
        Found.push_back({L.Source, L.OperandAxes[0], 0});
      for (Source &S : Found) {
        S.Offset = S.Offset + (L.Kind == Link::Resize ? L.Offset : 0);
        if (S.Offset == 0 && extent(Own) == extent(FirstAxis[S.V] + S.Axis))
          unify(V, L.Axes, S.V, S.Axis);
        else if (Sources[Own].size() < MaxSources &&
                 !llvm::is_contained(Sources[Own], S))
          Sources[Own].push_back(S);
      }
    }
}

bool IdModel::unify(ValueId V, ArrayRef<int64_t> Axes, ValueId With,
                    ArrayRef<int64_t> WithAxes) {
  for (;;) {
    FactorList Own = factors(V, Axes), Other = factors(With, WithAxes);
    auto [A, B] =
        std::mismatch(Own.rbegin(), Own.rend(), Other.rbegin(), Other.rend());
    if (A == Own.rend() || B == Other.rend())
      return Own == Other;
    Expr X = extent(*A), Y = extent(*B);
    if (X == Y) {
      if (Classes[*A].Owners.anyCommon(Classes[*B].Owners))
        return false;
      auto [Child, Root] = std::minmax(*A, *B);
      Classes[Child].Parent = Root;
      Classes[Root].Owners |= Classes[Child].Owners;
    } else if (exactDiv(X, Y)) {
      refine(*A, Y);
    } else if (exactDiv(Y, X)) {
      refine(*B, X);
    } else {
      return false;
    }
  }
}

void IdModel::refineRegularSlice(ValueId V, int64_t Axis, const Expr &Piece,
                                 bool Interleaved) {
  constexpr int64_t MaxPieces = 4;
  std::optional<Expr> Count = exactDiv(extent(FirstAxis[V] + Axis), Piece);
  if (!Count || !Count->isConstant() || Count->constant() < 2 ||
      Count->constant() > MaxPieces)
    return;
  FactorList List = factors(V, Axis);
  Factor Selector = Interleaved ? List.back() : List.front();
  std::optional<Expr> Rest = exactDiv(extent(Selector), *Count);
  if (Rest && *Rest != 1) {
    refine(Selector, Interleaved ? *Count : *Rest);
    Selector = Classes[Selector].Parts[Interleaved];
  }
  Classes[Selector].Selects |= Rest.has_value();
}

std::string IdModel::describe(ValueId V) const {
  std::string Text = "[";
  for (unsigned Axis = 0; Axis < rank(V); ++Axis) {
    Text += Axis ? ", " : "";
    FactorList List = factors(V, Axis);
    for (Factor F : List)
      Text += (Text.back() == '}' ? " * f" : "f") + std::to_string(F) + "{" +
              extent(F).str() + "}";
    Text += List.empty() ? "1" : "";
  }
  return Text + "]";
}

void IdModel::print(llvm::raw_ostream &OS, ArrayRef<std::string> Names) const {
  for (ValueId V = 0; V < Links.size(); ++V) {
    OS << Names[V] << ": " << describe(V) << "\n";
    for (const Link &L : Links[V]) {
      if (L.Kind == Link::Exact)
        continue;
      OS << "    reads " << Names[L.Source] << ", axis ";
      llvm::interleaveComma(L.OperandAxes, OS);
      if (L.Kind == Link::Resize)
        OS << ", at " << (Expr::symbol("i") * L.Step + L.Offset).str()
           << " for i on axis " << L.Axes[0] << "\n";
      else
        OS << ", at positions of its own\n";
    }
  }
}
