//===- LoopDomain.cpp - The loops of one tensor ---------------------------===//
#include "weft/IdModel/LoopDomain.h"
#include "llvm/ADT/DenseMap.h"

using namespace weft;

StringRef weft::nameOf(LoopKind Kind) {
  static constexpr const char *Names[] = {"serial", "grid",   "cluster",
                                          "thread", "unroll", "vector"};
  return Names[unsigned(Kind)];
}

bool Nest::Loop::dependsOn(ArrayRef<unsigned> Bases) const {
  return Coordinate.mentions([&](const Atom &A) {
    return A.Kind == Atom::Variable && llvm::is_contained(Bases, A.Id);
  });
}

const Nest::Base *Nest::findBase(unsigned Id) const {
  auto *Found = llvm::find_if(Bases, [&](const Base &B) { return B.Id == Id; });
  return Found == Bases.end() ? nullptr : Found;
}

bool Nest::hasCoordinate(const Loop &L, const Expr &Coordinate) const {
  return L.Coordinate == Coordinate || llvm::any_of(Bases, [&](const Base &B) {
           return B.Repeats == Coordinate && L.Coordinate == B.variable();
         });
}

LoopDomain::LoopDomain(ArrayRef<Expr> Root, unsigned &NextId)
    : Shared(std::make_shared<Nest>()), Axes(Root.size()) {
  for (auto [Axis, Extent] : llvm::enumerate(Root))
    addOwnLoop(Axis, Extent, NextId);
}

Nest &LoopDomain::edit() {
  if (Shared.use_count() > 1)
    Shared = std::make_shared<Nest>(*Shared);
  return const_cast<Nest &>(*Shared);
}

void LoopDomain::addOwnLoop(unsigned Axis, const Expr &Extent,
                            unsigned &NextId) {
  Nest::Base Base{NextId++, Extent};
  Nest::Loop Loop{NextId++, Extent, Base.variable()};
  Base.Value = Loop.variable();
  Axes[Axis] = {};
  if (Extent != 1) {
    Axes[Axis].Bases = {Base.Id};
    edit().Bases.push_back(Base);
  }
  edit().Loops.push_back(Loop);
}

Shape LoopDomain::extentsOf(const AxisMap &Map) const {
  return llvm::map_to_vector<4>(
      Map.Bases, [&](unsigned Id) { return Shared->findBase(Id)->Extent; });
}

Shape LoopDomain::index() const {
  Shape Index;
  for (const AxisMap &Map : Axes) {
    Expr Position;
    for (unsigned Id : Map.Bases) {
      const Nest::Base &B = *Shared->findBase(Id);
      Position = Position * B.Extent + B.variable();
    }
    Index.push_back(Position * Map.Step + Map.Offset);
  }
  return Index;
}

Expr LoopDomain::inLoops(const Expr &E) const {
  return substituteVariables(E, [&](unsigned Id) {
    const Nest::Base *B = Shared->findBase(Id);
    return B ? std::optional(B->Value) : std::nullopt;
  });
}

Expr LoopDomain::inBases(const Expr &E) const {
  return substituteVariables(E, [&](unsigned Id) -> std::optional<Expr> {
    for (const Nest::Loop &L : loops())
      if (L.Id == Id)
        return L.Coordinate;
    return std::nullopt;
  });
}

bool LoopDomain::covers(const AxisMap &Map, const Expr &Extent) const {
  Expr Last = Map.Offset + (product(extentsOf(Map)) - 1) * Map.Step;
  auto [Low, High] =
      Map.Step > 0 ? std::pair(Map.Offset, Last) : std::pair(Last, Map.Offset);
  return std::abs(Map.Step) == 1 && (-Low).isNonNegative() &&
         (High + 1 - Extent).isNonNegative();
}

bool LoopDomain::isClone(unsigned Id) const {
  return llvm::none_of(Axes, [&](const AxisMap &Map) {
    return llvm::is_contained(Map.Bases, Id);
  });
}

SmallVector<Condition> LoopDomain::uniqueness() const {
  SmallVector<Condition> Conditions(Shared->Limits.begin(),
                                    Shared->Limits.end());
  for (const Nest::Base &B : Shared->Bases)
    if (!B.Repeats && isClone(B.Id))
      Conditions.push_back(Condition::equal(B.Value, 0));
  return Conditions;
}

static void replaceLoop(Nest &N, const Nest::Loop &Old, const Expr &Value) {
  auto With = [&](const Atom &A) {
    return A.Kind == Atom::Variable && A.Id == Old.Id ? std::optional(Value)
                                                      : std::nullopt;
  };
  for (Nest::Base &B : N.Bases)
    B.Value = B.Value.substitute(With);
  for (Condition &C : N.Limits)
    C = C.substitute(With);
}

static void addLimit(Nest &N, const Condition &C) {
  if (!C.decide().value_or(false))
    N.Limits.push_back(C);
}

void LoopDomain::split(unsigned Axis, const Expr &Outer, const Expr &Inner,
                       unsigned &NextId) {
  Nest &N = edit();
  Nest::Loop Old = N.Loops[Axis];
  Nest::Loop High{NextId++, Outer, Old.Coordinate / Inner, Old.Kind, Old.Where};
  Nest::Loop Low{NextId++, Inner, Old.Coordinate % Inner, Old.Kind, Old.Where};
  Expr Value = High.variable() * Inner + Low.variable();
  replaceLoop(N, Old, Value);
  if (Outer * Inner != Old.Extent)
    addLimit(N, Condition::less(Value, Old.Extent));
  N.Loops[Axis] = Low;
  N.Loops.insert(N.Loops.begin() + Axis, High);
}

void LoopDomain::merge(unsigned Axis, unsigned &NextId) {
  Nest &N = edit();
  Nest::Loop High = N.Loops[Axis], Low = N.Loops[Axis + 1];
  Shape Extents = {High.Extent, Low.Extent};
  Nest::Loop Both{NextId++, product(Extents),
                  flatten({High.Coordinate, Low.Coordinate}, Extents),
                  High.Kind, High.Where};
  Shape Values = unflatten(Both.variable(), Extents);
  replaceLoop(N, High, Values[0]);
  replaceLoop(N, Low, Values[1]);
  N.Loops[Axis] = Both;
  N.Loops.erase(N.Loops.begin() + Axis + 1);
}

void LoopDomain::removeRepeats() {
  if (llvm::none_of(Shared->Bases,
                    [](const Nest::Base &B) { return B.Repeats; }))
    return;
  Nest &N = edit();
  for (const Nest::Base &B : N.Bases)
    for (Nest::Loop &L : N.Loops)
      if (B.Repeats)
        L.Coordinate = L.Coordinate.substitute(B.variable(), *B.Repeats);
  llvm::erase_if(N.Bases, [](const Nest::Base &B) { return B.Repeats; });
}

void LoopDomain::reorder(ArrayRef<int64_t> Order) {
  auto Loops = llvm::map_to_vector<6>(
      Order, [&](int64_t Axis) { return Shared->Loops[Axis]; });
  edit().Loops = Loops;
}

void LoopDomain::reverse(unsigned Axis) {
  Nest &N = edit();
  Nest::Loop &L = N.Loops[Axis];
  replaceLoop(N, L, L.Extent - 1 - L.variable());
  L.Coordinate = L.Extent - 1 - L.Coordinate;
}

void LoopDomain::setKind(unsigned Axis, LoopKind Kind, Location Where) {
  edit().Loops[Axis].Kind = Kind;
  edit().Loops[Axis].Where = Where;
}

void LoopDomain::widen(unsigned Axis, const Expr &Shift, const Expr &Before,
                       const Expr &Extent, unsigned &NextId) {
  Nest &N = edit();
  Nest::Loop Old = N.Loops[Axis];
  N.Loops[Axis] = {NextId++, Extent, Old.Coordinate + Before, Old.Kind,
                   Old.Where};
  Expr Value = N.Loops[Axis].variable() - Shift;
  replaceLoop(N, Old, Value);
  addLimit(N, Condition::lessEqual(0, Value));
  addLimit(N, Condition::less(Value, Old.Extent));
}

bool LoopDomain::resizeBase(unsigned Axis, const Expr &Before,
                            const Expr &After, unsigned &NextId) {
  Nest::Loop Old = Shared->Loops[Axis];
  Shape Index = index();
  auto *Map = llvm::find_if(Axes, [&](const AxisMap &M) {
    return !M.Bases.empty() && product(extentsOf(M)) == Old.Extent &&
           Index[&M - Axes.begin()] == Old.Coordinate * M.Step + M.Offset;
  });
  auto IsOwn = [&](const Nest::Base &B) {
    return llvm::is_contained(Map->Bases, B.Id);
  };
  if (Map == Axes.end() ||
      llvm::any_of(Shared->Bases,
                   [&](const Nest::Base &B) {
                     auto Needs = [&](const Nest::Loop &L) {
                       return L.Id != Old.Id &&
                              L.Coordinate.mentions(B.variable());
                     };
                     return IsOwn(B) ? B.Repeats || llvm::any_of(loops(), Needs)
                                     : B.Value.mentions(Old.variable());
                   }) ||
      llvm::any_of(Shared->Limits, [&](const Condition &C) {
        return C.Value.mentions(Old.variable());
      }))
    return false;
  Nest &N = edit();
  Nest::Base Base{NextId++, Old.Extent + Before + After};
  N.Loops[Axis] = {NextId++, Base.Extent, Base.variable(), Old.Kind, Old.Where};
  Base.Value = N.Loops[Axis].variable();
  llvm::erase_if(N.Bases, IsOwn);
  N.Bases.push_back(Base);
  *Map = {{Base.Id}, Map->Offset - Before * Map->Step, Map->Step};
  return true;
}

std::optional<SmallVector<SmallVector<unsigned, 2>>>
LoopDomain::refine(unsigned Axis, ArrayRef<Expr> Extents, unsigned &NextId) {
  SmallVector<SmallVector<unsigned, 2>> Runs(Extents.size());
  SmallVector<unsigned, 2> &Ids = Axes[Axis].Bases;
  size_t Next = Ids.size();
  for (size_t I = Extents.size(); I--;)
    for (Expr Left = Extents[I]; Left != 1;) {
      if (!Next)
        return std::nullopt;
      Nest::Base Old = *Shared->findBase(Ids[Next - 1]);
      if (std::optional<Expr> Rest = exactDiv(Left, Old.Extent)) {
        Runs[I].insert(Runs[I].begin(), Ids[--Next]);
        Left = *Rest;
        continue;
      }
      std::optional<Expr> Outer = exactDiv(Old.Extent, Left);
      if (!Outer)
        return std::nullopt;
      Nest &N = edit();
      Nest::Base High{NextId++, *Outer, Old.Value / Left},
          Low{NextId++, Left, Old.Value % Left};
      for (Nest::Loop &L : N.Loops)
        L.Coordinate = L.Coordinate.substitute(
            Old.variable(), High.variable() * Left + Low.variable());
      N.Bases[N.findBase(Old.Id) - N.Bases.begin()] = High;
      N.Bases.push_back(Low);
      Ids[Next - 1] = High.Id;
      Ids.insert(Ids.begin() + Next++, Low.Id);
    }
  return Runs;
}

std::optional<Shape> LoopDomain::coordinatesOf(ArrayRef<Expr> Index,
                                               ArrayRef<Expr> Extents,
                                               ArrayRef<int64_t> Reduced,
                                               const Nest &Reader) const {
  llvm::SmallDenseMap<unsigned, Expr> Bases;
  for (const Nest::Base &B : nest().Bases)
    Bases[B.Id] = Reader.findBase(B.Id) ? B.variable() : 0;
  for (auto [Axis, Map] : llvm::enumerate(Axes)) {
    if (llvm::is_contained(Reduced, int64_t(Axis)))
      continue;
    Shape Digits = extentsOf(Map);
    std::optional<Expr> Position =
        exactDiv((Index[Axis] - Map.Offset) * (Map.Step < 0 ? -1 : 1),
                 std::abs(Map.Step));
    if (!Position || !(covers(Map, Extents[Axis]) ||
                       (Position->isNonNegative() &&
                        (product(Digits) - *Position - 1).isNonNegative())))
      return std::nullopt;
    for (auto [Id, Digit] :
         llvm::zip_equal(Map.Bases, unflatten(*Position, Digits)))
      Bases[Id] = Digit;
  }
  return llvm::map_to_vector<4>(loops(), [&](const Nest::Loop &L) {
    return substituteVariables(L.Coordinate,
                               [&](unsigned Id) { return Bases.lookup(Id); });
  });
}
