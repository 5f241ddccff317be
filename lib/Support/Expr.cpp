//===- Expr.cpp - Integer expressions -------------------------------------===//
#include "weft/Support/Expr.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/xxhash.h"
#include <numeric>

using namespace weft;
using llvm::divideFloorSigned;
using Wide = __int128;
using TermList = SmallVector<Term, 4>;
constexpr int64_t Inf = Expr::Infinity;

/// The terms in order of their hashes. None at all stands for an overflow.
struct Expr::Sum {
  TermList Terms;
  int64_t Lowest = -Inf, Highest = Inf, Divisor = 1;
  uint64_t Hash = 0;
  bool Uniform = true;
};

uint64_t weft::mixHash(uint64_t Seed, uint64_t Value) {
  uint64_t X = (Seed ^ (Seed >> 29)) * 0x9E3779B97F4A7C15 + Value + 1;
  X = (X ^ (X >> 32)) * 0xD6E8FEB86659FD93;
  X = (X ^ (X >> 32)) * 0xD6E8FEB86659FD93;
  return X ^ (X >> 32);
}

size_t ShapeHash::operator()(ArrayRef<Expr> List) const {
  uint64_t Hash = 0;
  for (const Expr &E : List)
    Hash = mixHash(Hash, E.hash());
  return Hash;
}

static bool fits(Wide X) { return X > -Inf && X < Inf; }
static int64_t clampBound(Wide X) { return std::clamp<Wide>(X, -Inf, Inf); }

/// Adds two bounds. If either is \p Unbounded, so is the sum.
static int64_t addBound(int64_t A, int64_t B, int64_t Unbounded) {
  if (A == Unbounded || B == Unbounded)
    return Unbounded;
  return clampBound(Wide(A) + B);
}

static std::pair<int64_t, int64_t> multiplyRanges(Wide Lo, Wide Hi,
                                                  Wide OtherLo, Wide OtherHi) {
  auto [Least, Most] =
      std::minmax({Lo * OtherLo, Lo * OtherHi, Hi * OtherLo, Hi * OtherHi});
  return {clampBound(Least), clampBound(Most)};
}

static bool isLeaf(const Atom &A) { return A.Kind <= Atom::Variable; }

namespace weft {
struct ExprBuilder {
  static Expr overflow() {
    Expr E;
    E.Terms = std::make_shared<Expr::Sum>();
    return E;
  }

  static Expr shifted(Expr E, Wide Constant) {
    E.Constant = Constant;
    return fits(Constant) ? E : overflow();
  }

  static Expr sum(TermList Terms, Wide Constant) {
    constexpr size_t MaxTerms = 1024;
    llvm::sort(Terms, [](const Term &A, const Term &B) {
      return A.Of->Hash < B.Of->Hash;
    });
    auto S = std::make_shared<Expr::Sum>();
    S->Lowest = S->Highest = S->Divisor = 0;
    for (size_t I = 0; I < Terms.size();) {
      Term T = std::move(Terms[I++]);
      Wide Total = T.Coefficient;
      while (I < Terms.size() && Terms[I].Of->Hash == T.Of->Hash)
        Total += Terms[I++].Coefficient;
      if (!fits(Total) || S->Terms.size() == MaxTerms)
        return overflow();
      if (!(T.Coefficient = Total))
        continue;
      auto [Lo, Hi] = multiplyRanges(T.Of->Lowest, T.Of->Highest, Total, Total);
      S->Lowest = addBound(S->Lowest, Lo, -Inf);
      S->Highest = addBound(S->Highest, Hi, Inf);
      S->Divisor = std::gcd(S->Divisor, T.Coefficient);
      S->Hash = mixHash(mixHash(S->Hash, T.Of->Hash), T.Coefficient);
      S->Uniform &= T.Of->Kind != Atom::Variable &&
                    llvm::all_of(T.Of->Operands, std::mem_fn(&Expr::isUniform));
      S->Terms.push_back(std::move(T));
    }
    Expr E;
    if (!S->Terms.empty())
      E.Terms = std::move(S);
    return shifted(std::move(E), Constant);
  }

  static Expr atom(Atom A) {
    A.Hash = mixHash(A.Kind,
                     A.Kind == Atom::Symbol ? llvm::xxh3_64bits(A.Name) : A.Id);
    if (!isLeaf(A))
      for (const Expr &E : A.Operands)
        A.Hash = mixHash(A.Hash, E.hash());
    if (A.Lowest == A.Highest && fits(A.Lowest))
      return A.Lowest;
    return sum({{1, std::make_shared<Atom>(std::move(A))}}, 0);
  }

  static Expr atom(Atom::KindTy Kind, ArrayRef<Expr> Operands, int64_t Lowest,
                   int64_t Highest) {
    return atom({Kind, 0, {}, SmallVector<Expr, 2>(Operands), Lowest, Highest});
  }
};
} // namespace weft

Expr Expr::symbol(StringRef Name, int64_t Min, int64_t Max) {
  return ExprBuilder::atom({Atom::Symbol, 0, Name.str(), {}, Min, Max});
}

Expr Expr::variable(unsigned Id, const Expr &Extent) {
  int64_t Highest = addBound(std::max<int64_t>(Extent.max(), 1), -1, Inf);
  return ExprBuilder::atom({Atom::Variable, Id, {}, {Extent}, 0, Highest});
}

Expr Expr::unknown(unsigned Id) {
  return ExprBuilder::atom({Atom::Variable, Id, {}, {}, -Inf, Inf});
}

Expr Expr::of(const Term &T) { return ExprBuilder::sum({T}, 0); }

ArrayRef<Term> Expr::terms() const {
  return Terms ? ArrayRef<Term>(Terms->Terms) : ArrayRef<Term>();
}

const Atom *Expr::asAtom() const {
  bool Alone = !Constant && terms().size() == 1 && terms()[0].Coefficient == 1;
  return Alone ? terms()[0].Of.get() : nullptr;
}

bool Expr::overflowed() const {
  return Terms ? Terms->Terms.empty() : !fits(Constant);
}
bool Expr::isUniform() const { return !Terms || Terms->Uniform; }
int64_t Expr::min() const {
  return Terms ? addBound(Terms->Lowest, Constant, -Inf) : Constant;
}
int64_t Expr::max() const {
  return Terms ? addBound(Terms->Highest, Constant, Inf) : Constant;
}
int64_t Expr::divisor() const {
  return std::gcd(Terms ? Terms->Divisor : 0, Constant);
}
uint64_t Expr::hash() const {
  return mixHash(Terms ? Terms->Hash : 1, Constant);
}

bool weft::operator==(const Expr &A, const Expr &B) {
  return A.Constant == B.Constant && A.isConstant() == B.isConstant() &&
         A.terms() == B.terms();
}

Expr weft::operator+(const Expr &A, const Expr &B) {
  if (A.overflowed() || B.overflowed())
    return ExprBuilder::overflow();
  Wide Constant = Wide(A.Constant) + B.Constant;
  if (A.isConstant() || B.isConstant())
    return ExprBuilder::shifted(A.isConstant() ? B : A, Constant);
  TermList Terms(A.terms());
  llvm::append_range(Terms, B.terms());
  return ExprBuilder::sum(std::move(Terms), Constant);
}

/// The atoms whose product \p T's atom is.
static SmallVector<Expr, 2> factorsOf(const Term &T) {
  if (T.Of->Kind == Atom::Product)
    return T.Of->Operands;
  return {Expr::of({1, T.Of})};
}

static Expr monomial(int64_t Coefficient, SmallVector<Expr, 2> Factors) {
  if (Factors.size() < 2)
    return Factors.empty() ? Coefficient : Factors[0] * Coefficient;
  llvm::sort(Factors,
             [](const Expr &A, const Expr &B) { return A.hash() < B.hash(); });
  int64_t Lo = 1, Hi = 1;
  for (const Expr &F : Factors)
    std::tie(Lo, Hi) = multiplyRanges(Lo, Hi, F.min(), F.max());
  return ExprBuilder::atom(Atom::Product, Factors, Lo, Hi) * Coefficient;
}

Expr weft::operator*(const Expr &A, const Expr &B) {
  if (A.overflowed() || B.overflowed())
    return ExprBuilder::overflow();
  if (A.isConstant() && !B.isConstant())
    return B * A;
  if (B == 1 || B == 0)
    return B == 1 ? A : B;
  Wide Constant = Wide(A.Constant) * B.Constant;
  if (A.isConstant())
    return ExprBuilder::shifted(A, Constant);
  TermList Terms;
  auto Scale = [&](const Expr &E, Wide By) {
    for (const Term &T : E.terms())
      Terms.push_back({clampBound(By * T.Coefficient), T.Of});
  };
  Scale(A, B.Constant);
  Scale(B, A.Constant);
  for (const Term &X : A.terms())
    for (const Term &Y : B.terms()) {
      SmallVector<Expr, 2> Factors = factorsOf(X);
      Factors.append(factorsOf(Y));
      Expr Both = monomial(1, std::move(Factors));
      if (Both.isConstant())
        return ExprBuilder::overflow();
      Scale(Both, clampBound(Wide(X.Coefficient) * Y.Coefficient));
    }
  if (llvm::any_of(Terms, [](const Term &T) { return !fits(T.Coefficient); }))
    return ExprBuilder::overflow();
  return ExprBuilder::sum(std::move(Terms), Constant);
}

static std::optional<Expr> divideTerm(const Term &T, const Term &By) {
  if (T.Coefficient % By.Coefficient)
    return std::nullopt;
  SmallVector<Expr, 2> Left = factorsOf(T);
  for (const Expr &F : factorsOf(By)) {
    auto *Found = llvm::find(Left, F);
    if (Found == Left.end())
      return std::nullopt;
    Left.erase(Found);
  }
  return monomial(T.Coefficient / By.Coefficient, std::move(Left));
}

/// Whether \p Whole has every term of \p Part.
static bool contains(const Expr &Whole, const Expr &Part) {
  return llvm::all_of(Part.terms(), [&](const Term &P) {
    return llvm::is_contained(Whole.terms(), P);
  });
}

/// Writes \p A as Quotient * B + Rest, taking out the plain multiples of \p B.
static std::pair<Expr, Expr> takeMultiples(const Expr &A, const Expr &B) {
  if (B.isConstant()) {
    TermList Quotient, Rest;
    for (const Term &T : A.terms())
      if (T.Coefficient % B.constant())
        Rest.push_back(T);
      else
        Quotient.push_back({T.Coefficient / B.constant(), T.Of});
    int64_t Whole = divideFloorSigned(A.constant(), B.constant());
    Wide Left = A.constant() - Wide(Whole) * B.constant();
    if (Quotient.empty())
      return {Whole, ExprBuilder::shifted(A, Left)};
    return {ExprBuilder::sum(std::move(Quotient), Whole),
            ExprBuilder::sum(std::move(Rest), Left)};
  }
  const Term &Leading =
      *llvm::max_element(B.terms(), [](const Term &X, const Term &Y) {
        return factorsOf(X).size() < factorsOf(Y).size();
      });
  Expr Quotient, Rest = A;
  for (const Term &T : A.terms())
    if (auto Q = divideTerm(T, Leading); Q && contains(Rest, *Q * B)) {
      Quotient = Quotient + *Q;
      Rest = Rest - *Q * B;
    }
  return {Quotient, Rest};
}

static bool isBelow(const Expr &A, const Expr &B) {
  return A.isNonNegative() && (B - A - 1).isNonNegative();
}

/// A / B and A % B.
static std::pair<Expr, Expr> divideWithRemainder(const Expr &A, const Expr &B) {
  if (A.overflowed() || B.overflowed() || B.max() < 1)
    return {ExprBuilder::overflow(), ExprBuilder::overflow()};
  auto [Q, R] = takeMultiples(A, B);
  if (B.isConstant() && fits(R.min()) && fits(R.max()))
    if (int64_t K = divideFloorSigned(R.min(), B.constant());
        K == divideFloorSigned(R.max(), B.constant()))
      return {Q + K, R - B * K};
  if (!B.isConstant() && isBelow(R, B))
    return {Q, R};

  // For G * X + Y with Y in [0, G), a divisor G * C sees only X.
  SmallVector<Expr, 4> Common;
  if (B.terms().size() == 1 && !B.constant() && B.terms()[0].Of->Lowest >= 0)
    Common = factorsOf(B.terms()[0]);
  SmallVector<int64_t, 4> Sizes;
  for (const Term &T : R.terms())
    Sizes.push_back(std::gcd(T.Coefficient, B.divisor()));
  llvm::sort(Sizes, std::greater<>());
  for (int64_t G = 0; int64_t Size : Sizes)
    if (int64_t Next = std::gcd(G, Size); Next > 1 && Next != G)
      Common.push_back(G = Next);
  for (const Expr &G : Common)
    if (auto [X, Y] = takeMultiples(R, G); G != B && isBelow(Y, G)) {
      auto [High, Low] = divideWithRemainder(X, *exactDiv(B, G));
      return {Q + High, Low * G + Y};
    }

  const Atom *Inner =
      (R - R.constant()).asAtom() ? R.terms()[0].Of.get() : nullptr;
  if (Inner && Inner->Kind == Atom::Mod && !R.constant())
    if (auto K = exactDiv(Inner->Operands[1], B)) {
      auto [High, Low] = divideWithRemainder(Inner->Operands[0], B);
      return {Q + High % *K, Low};
    }
  Expr High;
  if (Inner && Inner->Kind == Atom::Div) {
    const Expr &By = Inner->Operands[1];
    High = (Inner->Operands[0] + By * R.constant()) / (By * B);
  } else {
    auto Bound = [&](int64_t X, bool Upper) {
      int64_t By = (X >= 0) == Upper ? std::max<int64_t>(B.min(), 1) : B.max();
      return fits(X) ? divideFloorSigned(X, By) : X;
    };
    High = ExprBuilder::atom(Atom::Div, {R, B}, Bound(R.min(), false),
                             Bound(R.max(), true));
  }
  int64_t Highest = addBound(B.max(), -1, Inf);
  if (R.min() >= 0)
    Highest = std::min(Highest, R.max());
  return {Q + High, ExprBuilder::atom(Atom::Mod, {R, B, High}, 0, Highest)};
}

Expr weft::operator/(const Expr &A, const Expr &B) {
  return B == 1 ? A : divideWithRemainder(A, B).first;
}

Expr weft::operator%(const Expr &A, const Expr &B) {
  return divideWithRemainder(A, B).second;
}

Expr weft::ceilDiv(const Expr &A, const Expr &B) { return (A + B - 1) / B; }

std::optional<Expr> weft::exactDiv(const Expr &A, const Expr &B) {
  if (A.overflowed() || B.overflowed() || B.max() < 1)
    return std::nullopt;
  auto [Quotient, Rest] = takeMultiples(A, B);
  return Rest == 0 ? std::optional(Quotient) : std::nullopt;
}

static Expr extreme(Atom::KindTy Kind, Expr A, Expr B) {
  bool Least = Kind == Atom::Min;
  if (A.overflowed() || B.overflowed())
    return ExprBuilder::overflow();
  if ((B - A).isNonNegative())
    return Least ? A : B;
  if ((A - B).isNonNegative())
    return Least ? B : A;
  if (B.hash() < A.hash())
    std::swap(A, B);
  auto Pick = [&](int64_t X, int64_t Y) { return (X < Y) == Least ? X : Y; };
  return ExprBuilder::atom(Kind, {A, B}, Pick(A.min(), B.min()),
                           Pick(A.max(), B.max()));
}

Expr weft::minimum(const Expr &A, const Expr &B) {
  return extreme(Atom::Min, A, B);
}
Expr weft::maximum(const Expr &A, const Expr &B) {
  return extreme(Atom::Max, A, B);
}

Expr weft::product(ArrayRef<Expr> Factors) { return llvm::product_of(Factors); }

/// Expressions that are at least (or at most) \p A, beyond its constant range.
static SmallVector<Expr, 2> boundsOf(const Atom &A, bool Upper) {
  if (A.Kind == (Upper ? Atom::Min : Atom::Max))
    return A.Operands;
  if (Upper && A.Kind == Atom::Variable && !A.Operands.empty())
    return {A.Operands[0] - 1};
  if (Upper && A.Kind == Atom::Mod)
    return {A.Operands[1] - 1};
  return {};
}

/// Replaces one atom at a time by a symbolic bound, until the range decides.
static bool proveNonNegative(const Expr &E, int &Budget) {
  if (E.min() >= 0)
    return true;
  if (E.max() < 0 || --Budget < 0)
    return false;
  for (const Term &T : E.terms()) {
    SmallVector<Expr, 2> Factors = factorsOf(T);
    for (size_t I = 0; I < Factors.size(); ++I) {
      SmallVector<Expr, 2> Bounds =
          boundsOf(*Factors[I].asAtom(), T.Coefficient < 0);
      if (llvm::all_of(Bounds, std::mem_fn(&Expr::isConstant)) &&
          Factors.size() == 1)
        continue;
      SmallVector<Expr, 2> Others = Factors;
      Others.erase(Others.begin() + I);
      Expr Scale = monomial(1, Others);
      if (Bounds.empty() || Scale.min() < 0)
        continue;
      return llvm::any_of(Bounds, [&](const Expr &Bound) {
        return proveNonNegative(
            E + Scale * (Bound - Factors[I]) * T.Coefficient, Budget);
      });
    }
  }
  return false;
}

bool Expr::isNonNegative() const {
  int Budget = 16;
  return proveNonNegative(*this, Budget);
}

static bool isDivision(const Term &T) {
  return T.Of->Kind == Atom::Div || T.Of->Kind == Atom::Mod;
}

static bool isNestedDivision(const Term &T) {
  return isDivision(T) && llvm::any_of(T.Of->Operands[0].terms(), isDivision);
}

/// \p E without remainders, and with (X / M + Y) / B as (X + Y * M) / (M * B).
/// Equal quotients then cancel, in whatever order they were simplified.
static Expr inQuotients(const Expr &E, unsigned Depth) {
  Expr Total = E;
  for (const Term &T : E.terms()) {
    if (!Depth || !isDivision(T) || !T.Of->Operands[1].isConstant())
      continue;
    Expr X = inQuotients(T.Of->Operands[0], Depth - 1), By = T.Of->Operands[1];
    Expr Quotient = X / By;
    if (const Term *Inner = llvm::find_if(X.terms(), isDivision);
        llvm::count_if(X.terms(), isDivision) == 1 &&
        Inner->Of->Kind == Atom::Div && Inner->Coefficient == 1) {
      const Expr &M = Inner->Of->Operands[1];
      Expr Merged = Inner->Of->Operands[0] + (X - Expr::of(*Inner)) * M;
      // A dividend beyond 32 bits would cost more than the division saves.
      if (Merged.min() >= INT32_MIN && Merged.max() <= INT32_MAX)
        Quotient = Merged / (M * By);
    }
    Total = Total - Expr::of(T) +
            (T.Of->Kind == Atom::Div ? Quotient : X - Quotient * By) *
                T.Coefficient;
  }
  return Total;
}

/// Recombines one remainder in \p E with its quotient or its dividend.
static std::optional<Expr> recombineOnce(const Expr &E) {
  for (const Term &T : E.terms()) {
    if (T.Of->Kind != Atom::Mod && T.Of->Kind != Atom::Product)
      continue;
    for (const Expr &Low : factorsOf(T)) {
      if (Low.asAtom()->Kind != Atom::Mod)
        continue;
      ArrayRef<Expr> Parts = Low.asAtom()->Operands;
      const Expr &X = Parts[0], &M = Parts[1], &Q = Parts[2];
      Expr Scale = *divideTerm(T, Low.terms()[0]), Step = Scale * M;
      if ((!Q.isConstant() && contains(E, Step * Q)) || contains(E, -Scale * X))
        return E + Scale * (X - Low) - Step * Q;
      // X % M + ((X / M + D) % K) * M is (X + D * M) % (M * K).
      for (const Term &Other : E.terms())
        for (const Expr &High : factorsOf(Other))
          if (const Atom *H = High.asAtom();
              H->Kind == Atom::Mod && !Q.isConstant() &&
              contains(H->Operands[0], Q) && contains(E, Step * High)) {
            Expr Whole = X + (H->Operands[0] - Q) * M;
            return E + Scale * (Whole % (M * H->Operands[1]) - Low) -
                   Step * High;
          }
    }
  }
  return std::nullopt;
}

static Expr recombine(Expr E) {
  for (unsigned Round = 0; Round < 16 && E.terms().size() > 1; ++Round) {
    std::optional<Expr> Simpler = recombineOnce(E);
    if (!Simpler)
      break;
    E = *Simpler;
  }
  auto Divisions = llvm::count_if(E.terms(), isDivision);
  if (Divisions < 2 || llvm::none_of(E.terms(), isNestedDivision))
    return E;
  // A remainder has a known range, which the equal difference may lack, so the
  // new form is kept only if its range is no wider.
  Expr Plain = inQuotients(E, /*Depth=*/3);
  bool Simpler = llvm::count_if(Plain.terms(), isDivision) < Divisions &&
                 Plain.min() >= E.min() && Plain.max() <= E.max();
  return Simpler && !Plain.overflowed() ? Plain : E;
}

Expr weft::dot(ArrayRef<Expr> Index, ArrayRef<Expr> Strides) {
  Expr Total;
  for (auto [I, Stride] : llvm::zip_equal(Index, Strides))
    Total = Total + I * Stride;
  return recombine(Total);
}

Expr weft::flatten(ArrayRef<Expr> Index, ArrayRef<Expr> Extents) {
  Expr Position;
  for (auto [I, Extent] : llvm::zip_equal(Index, Extents))
    Position = recombine(Position * Extent + I);
  return Position;
}

Shape weft::unflatten(Expr Position, ArrayRef<Expr> Extents) {
  Shape Index(Extents.size());
  // Leading axes of one element take no part, unless there are no others.
  size_t First = 0;
  while (First + 1 < Extents.size() && Extents[First] == 1)
    ++First;
  for (size_t D = Extents.size(); D-- > First + 1;)
    if (Extents[D] != 1)
      std::tie(Position, Index[D]) = divideWithRemainder(Position, Extents[D]);
  if (!Index.empty())
    Index[First] = Position;
  return Index;
}

bool Expr::mentions(llvm::function_ref<bool(const Atom &)> Test) const {
  return llvm::any_of(terms(), [&](const Term &T) {
    if (isLeaf(*T.Of))
      return Test(*T.Of);
    return llvm::any_of(T.Of->arguments(),
                        [&](const Expr &E) { return E.mentions(Test); });
  });
}

bool Expr::mentions(const Expr &Variable) const {
  const Atom *V = Variable.asAtom();
  return V && mentions([&](const Atom &A) { return A.Hash == V->Hash; });
}

void Expr::forEachSymbol(llvm::function_ref<void(const Atom &)> Visit) const {
  mentions([&](const Atom &A) {
    if (A.Kind == Atom::Symbol)
      Visit(A);
    return false;
  });
}

static std::optional<Expr> substituteAtom(const Atom &A, Expr::Replacer With);

/// Nothing if nothing was replaced.
static std::optional<Expr> substituteSum(const Expr &E, Expr::Replacer With) {
  TermList Kept;
  std::optional<Expr> Added;
  for (const Term &T : E.terms())
    if (std::optional<Expr> New = substituteAtom(*T.Of, With))
      Added = Added.value_or(0) + *New * T.Coefficient;
    else
      Kept.push_back(T);
  if (!Added)
    return std::nullopt;
  return recombine(ExprBuilder::sum(std::move(Kept), E.constant()) + *Added);
}

Expr Atom::apply(ArrayRef<Expr> Arguments) const {
  switch (Kind) {
  case Product:
    return product(Arguments);
  case Div:
    return Arguments[0] / Arguments[1];
  case Mod:
    return Arguments[0] % Arguments[1];
  default:
    return extreme(Kind, Arguments[0], Arguments[1]);
  }
}

static std::optional<Expr> substituteAtom(const Atom &A, Expr::Replacer With) {
  if (std::optional<Expr> Whole = With(A); Whole || isLeaf(A))
    return Whole;
  SmallVector<Expr, 2> New(A.arguments());
  bool Changed = false;
  for (Expr &E : New)
    if (std::optional<Expr> Replaced = substituteSum(E, With)) {
      E = *Replaced;
      Changed = true;
    }
  return Changed ? std::optional(A.apply(New)) : std::nullopt;
}

Expr Expr::substituteAtoms(Replacer With) const {
  return substituteSum(*this, With).value_or(*this);
}

Expr Expr::substitute(Replacer With) const {
  return substituteAtoms(
      [&](const Atom &A) { return isLeaf(A) ? With(A) : std::nullopt; });
}

Expr Expr::substitute(const Expr &Variable, const Expr &Value) const {
  const Atom *V = Variable.asAtom();
  return substitute([&](const Atom &A) {
    return V && A.Hash == V->Hash ? std::optional(Value) : std::nullopt;
  });
}

Condition Condition::lessEqual(const Expr &A, const Expr &B) {
  Expr V = B - A;
  if (V.terms().empty())
    return {NonNegative, V};
  if (int64_t G = (V - V.constant()).divisor(); G > 1)
    V = takeMultiples(V, G).first;
  // Compare the dividend rather than divide: X / M < N is X < N * M.
  for (const Term &T : V.terms()) {
    if (T.Of->Kind != Atom::Div || std::abs(T.Coefficient) != 1)
      continue;
    const Expr &X = T.Of->Operands[0], &M = T.Of->Operands[1];
    if (X.isUniform())
      continue;
    Expr Rest = V - Expr::of(T), Scaled = Rest * M;
    bool StaysSmall = Scaled.min() > -(1 << 30) && Scaled.max() < 1 << 30;
    if (Rest.isUniform() || StaysSmall)
      return T.Coefficient > 0 ? lessEqual(-Rest * M, X)
                               : less(X, (Rest + 1) * M);
  }
  return {NonNegative, V};
}

Condition Condition::operator!() const {
  if (Kind == NonNegative)
    return less(Value, 0);
  return {Kind == Zero ? NonZero : Zero, Value};
}

std::optional<bool> Condition::decide() const {
  bool Negative = (-Value - 1).isNonNegative();
  if (Kind == NonNegative)
    return Negative                ? false
           : Value.isNonNegative() ? std::optional(true)
                                   : std::nullopt;
  if (Value == 0 || Negative || (Value - 1).isNonNegative())
    return (Value == 0) == (Kind == Zero);
  return std::nullopt;
}

Condition Condition::substitute(Expr::Replacer With) const {
  Expr New = Value.substitute(With);
  return Kind == NonNegative ? lessEqual(0, New) : Condition{Kind, New};
}
