//===- Steps.cpp - What one thread does -----------------------------------===//
#include "weft/KernelIR/Steps.h"

using namespace weft;
using namespace weft::ir;

static constexpr std::pair<llvm::StringLiteral, unsigned> Table[] = {
#define STEP(Name, Mnemonic, Traits) {Mnemonic, Traits},
#include "weft/KernelIR/Steps.def"
};

bool Step::has(Trait T) const { return Table[Fields.index()].second & T; }
StringRef Step::mnemonic() const { return Table[Fields.index()].first; }

SmallVector<Block *, 2> Step::blocks() {
  if (auto *L = as<Loop>())
    return {&L->Body};
  if (auto *Guarded = as<If>())
    return {&Guarded->Body};
  if (auto *V = as<Versions>())
    return {&V->Inside.Body, &V->Edge.Body};
  return {};
}

SmallVector<const Block *, 2> Step::blocks() const {
  return SmallVector<const Block *, 2>(
      ArrayRef(const_cast<Step *>(this)->blocks()));
}

ArrayRef<Predicate> Step::predicates() const {
  return std::visit(
      [](const auto &Own) -> ArrayRef<Predicate> {
        if constexpr (requires { Own.When; })
          return Own.When;
        else if constexpr (requires { Own.From.Lanes; })
          return Own.From.Lanes;
        else if constexpr (requires { Own.To.Lanes; })
          return Own.To.Lanes;
        return {};
      },
      Fields);
}

bool Step::loadsGlobal() const {
  return as<Load>() && as<Load>()->From.Buffer != SharedBuffer;
}

/// References to the fields of a step that hold expressions.
static auto exprsOf(IndexValue &S) { return std::tie(S.Of); }
static auto exprsOf(WrapIndex &S) { return std::tie(S.Extent, S.When); }
static auto exprsOf(BindIndex &S) { return std::tie(S.Extent); }
static auto exprsOf(Random &S) { return std::tie(S.Element); }
static auto exprsOf(Select &S) { return std::tie(S.When); }
static auto exprsOf(Load &S) { return std::tie(S.From); }
static auto exprsOf(Prefetch &S) { return std::tie(S.From); }
static auto exprsOf(LoadTiles &S) { return std::tie(S.From); }
static auto exprsOf(Store &S) { return std::tie(S.To); }
static auto exprsOf(Copy &S) { return std::tie(S.To, S.From, S.Fills); }
static auto exprsOf(Send &S) { return std::tie(S.To, S.Rank, S.MBarrier); }
static auto exprsOf(Receive &S) { return std::tie(S.Parity, S.MBarrier); }
static auto exprsOf(Loop &S) { return std::tie(S.Variable, S.Count, S.Start); }
static auto exprsOf(Wgmma &S) { return std::tie(S.Left, S.Right.Start); }
static auto exprsOf(Fetch &S) {
  return std::tie(S.When, S.Empty, S.Parity, S.Full, S.Boxes);
}
static auto exprsOf(AwaitRound &S) { return std::tie(S.MBarrier, S.Parity); }
static auto exprsOf(Release &S) { return std::tie(S.MBarrier, S.When); }
static auto exprsOf(Versions &S) { return std::tie(S.Interior); }
static auto exprsOf(auto &) { return std::tie(); }

namespace {
struct ExprVisitor {
  llvm::function_ref<void(Expr &, bool)> Visit;

  void operator()(Expr &E) const { Visit(E, false); }
  void operator()(Predicate &When) const {
    for (Condition &C : When)
      Visit(C.Value, false);
  }
  void operator()(Access &A) const {
    Visit(A.Index, true);
    llvm::for_each(A.Lanes, *this);
  }
  void operator()(std::optional<SharedTile> &Tile) const {
    if (Tile)
      Visit(Tile->Start, false);
  }
  void operator()(std::vector<Fetch::Box> &Boxes) const {
    for (Fetch::Box &One : Boxes) {
      llvm::for_each(One.Corner, *this);
      (*this)(One.Inside);
      Visit(One.To, false);
    }
  }
};
} // namespace

void Step::forEachExpr(llvm::function_ref<void(Expr &, bool)> Visit) {
  auto Each = [&](auto &...Field) { (ExprVisitor{Visit}(Field), ...); };
  std::visit([&](auto &Own) { std::apply(Each, exprsOf(Own)); }, Fields);
}

bool Step::mentions(llvm::function_ref<bool(const Atom &)> Test) const {
  bool Found = false;
  const_cast<Step *>(this)->forEachExpr(
      [&](Expr &E, bool) { Found = Found || E.mentions(Test); });
  return Found;
}

uint64_t Step::hash() const {
  uint64_t Hash = Fields.index();
  for (Type T : Results)
    Hash = mixHash(Hash, unsigned(T.Element));
  for (Value V : Operands)
    Hash = mixHash(Hash, V.Of * 4 + V.Result);
  const_cast<Step *>(this)->forEachExpr(
      [&](Expr &E, bool) { Hash = mixHash(Hash, E.hash()); });
  return mixHash(Hash, as<Constant>()  ? as<Constant>()->Bits
                       : as<Compute>() ? unsigned(as<Compute>()->Opcode)
                       : as<Load>()    ? as<Load>()->From.Buffer
                                       : 0);
}

std::optional<Predicate> ir::only(const Condition &C) {
  std::optional<Predicate> When = Predicate();
  require(When, C);
  return When;
}

void ir::require(std::optional<Predicate> &When, const Condition &C) {
  if (!When || llvm::is_contained(*When, C))
    return;
  if (std::optional<bool> Holds = C.decide(); !Holds)
    When->push_back(C);
  else if (!*Holds)
    When.reset();
}

void ir::requireBelow(std::optional<Predicate> &When, const Expr &Index,
                      const Expr &Extent) {
  if (Index.min() < 0)
    require(When, Condition::lessEqual(0, Index));
  if (Index.max() >= Extent.min() && !(Extent - Index - 1).isNonNegative())
    require(When, Condition::less(Index, Extent));
}

Predicate ir::orNever(const std::optional<Predicate> &When) {
  return When.value_or(Predicate{Condition::less(0, 0)});
}

const Condition *ir::findLike(ArrayRef<Condition> Among, const Condition &C) {
  auto *Like = llvm::find_if(Among, [&](const Condition &Have) {
    return Have == C ||
           (C.Kind == Condition::NonNegative && Have.Kind == C.Kind &&
            Have.Value - Have.Value.constant() == C.Value - C.Value.constant());
  });
  return Like == Among.end() ? nullptr : Like;
}

void ir::tighten(Predicate &All, const Condition &C) {
  const Condition *Like = findLike(All, C);
  if (!Like)
    All.push_back(C);
  else if (C.Value.constant() < Like->Value.constant())
    All[Like - All.begin()] = C;
}
