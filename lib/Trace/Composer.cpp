//===- Composer.cpp - The primitives of one op ----------------------------===//
#include "Composer.h"
#include "Syntax.h"
#include "weft/Support/Limits.h"
#include "weft/Trace/Scalar.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;
using namespace weft::trace;

void Composer::fail(const Twine &Message, ErrorCode Code) {
  if (!Failure)
    Failure = {Code, Message.str()};
}

static void forEachTensor(Argument &A, llvm::function_ref<void(ValueId &)> F) {
  if (A.Kind == Argument::Tensor)
    F(A.Value);
  for (Argument &Item : A.Items)
    forEachTensor(Item, F);
}

Expected<Argument> Composer::commit(Argument Result, StringRef Subject) {
  ValueId First = G.size();
  if (First + Pending.size() > limits::Nodes)
    fail("the graph has more than " + Twine(limits::Nodes) + " primitives",
         ErrorCode::LimitExceeded);
  if (G.Requirements.size() + Required.size() > limits::Requirements)
    fail("the sizes have more than " + Twine(limits::Requirements) +
             " requirements",
         ErrorCode::LimitExceeded);
  if (Failure)
    return makeError(Failure->first, Subject + ": " + Failure->second);

  std::vector<bool> Used(Pending.size());
  auto Use = [&](ValueId V) {
    if (V >= First)
      Used[V - First] = true;
  };
  forEachTensor(Result, Use);
  for (size_t I = Pending.size(); I--;)
    if (Used[I])
      llvm::for_each(Pending[I].Operands, Use);

  std::vector<ValueId> Ids(Pending.size());
  auto Renumber = [&](ValueId &V) { V = V < First ? V : Ids[V - First]; };
  for (auto [I, N] : llvm::enumerate(Pending))
    if (Used[I]) {
      llvm::for_each(N.Operands, Renumber);
      Ids[I] = G.add(std::move(N));
    }
  forEachTensor(Result, Renumber);
  for (Requirement &R : Required) {
    R.Reason = (Subject + ": " + R.Reason).str();
    G.Requirements.push_back(std::move(R));
  }
  if (NewFacts)
    Facts = std::move(*NewFacts);
  return Result;
}

/// Goes beyond Expr::isNonNegative() by taking the two sides of a minimum or
/// maximum in turn, which clamped slices need.
static bool proveByCases(const Expr &E, int &Budget) {
  if (E.isNonNegative())
    return true;
  if (E.max() < 0 || --Budget < 0)
    return false;
  // Splits that lose nothing come first.
  for (bool Lossless : {true, false})
    for (const Term &T : E.terms()) {
      const Atom &A = *T.Of;
      bool Rising = T.Coefficient > 0;
      auto With = [&](const Expr &Instead) {
        return proveByCases(E - Expr::of(T) + Instead * T.Coefficient, Budget);
      };
      if (Lossless) {
        if (A.Kind == (Rising ? Atom::Min : Atom::Max))
          return llvm::all_of(A.Operands, With);
      } else if (A.Kind == Atom::Min || A.Kind == Atom::Max) {
        return llvm::any_of(A.Operands, With);
      } else if (A.Kind == Atom::Mod && !Rising) {
        return With(A.Operands[1] - 1) ||
               (A.Operands[0].isNonNegative() && With(A.Operands[0]));
      } else if (A.Kind == Atom::Div && A.Operands[1].isConstant()) {
        const Expr &By = A.Operands[1];
        Expr Scaled = Rising ? A.Operands[0] - By + 1 : A.Operands[0];
        return proveByCases(
            (E - Expr::of(T)) * By + Scaled * T.Coefficient + By - 1, Budget);
      }
    }
  return false;
}

bool Composer::proves(const Expr &E) const {
  if (E.overflowed() || E.isConstant())
    return !E.overflowed() && E.constant() >= 0;
  // Facts can also change an expression into one that is harder to prove.
  // Trying both keeps the answer independent of whether a requirement came
  // first.
  auto Proves = [](const Expr &Form) {
    int Budget = 64;
    return proveByCases(Form, Budget);
  };
  if (E.min() >= 0)
    return true;
  Expr Refined = (NewFacts ? *NewFacts : Facts).refine(E);
  return Proves(Refined) || (Refined != E && Proves(E));
}

void Composer::require(const Condition &C,
                       llvm::function_ref<std::string()> Otherwise) {
  checkSize(C.Value);
  if (failed() || isRecorded(C))
    return;
  auto Holds = [&](const Condition &C) {
    if (C.Kind == Condition::NonZero)
      return proves(C.Value - 1) || proves(-C.Value - 1);
    return proves(C.Value) &&
           (C.Kind == Condition::NonNegative || proves(-C.Value));
  };
  if (Holds(C))
    return;
  if (Holds(!C))
    return fail(Otherwise());
  record(C, Otherwise);
}

bool Composer::isRecorded(const Condition &C) const {
  if (C.Value.isConstant())
    return false;
  Condition Mirror{C.Kind,
                   C.Kind == Condition::NonNegative ? C.Value : -C.Value};
  return llvm::any_of(
      llvm::concat<const Requirement>(G.Requirements, Required),
      [&](const Condition &Known) { return Known == C || Known == Mirror; });
}

void Composer::record(Condition C,
                      llvm::function_ref<std::string()> Otherwise) {
  if (isRecorded(C))
    return;
  // The sign that Condition::str() prints.
  if (C.Kind != Condition::NonNegative &&
      llvm::all_of(C.Value.terms(),
                   [](const Term &T) { return T.Coefficient < 0; }))
    C.Value = -C.Value;
  if (!NewFacts)
    NewFacts = Facts;
  NewFacts->assume(C);
  Required.push_back({std::move(C), Otherwise(), {}});
}

void Composer::requireExtents(ArrayRef<Expr> Extents) {
  for (const Expr &E : Extents)
    require(Condition::lessEqual(0, E),
            [&] { return "the extent " + E.str() + " is negative"; });
}

static bool fitsBudget(const Expr &E, int &Budget) {
  return llvm::all_of(E.terms(), [&](const Term &T) {
    return --Budget >= 0 &&
           llvm::all_of(T.Of->arguments(), [&](const Expr &Inner) {
             return fitsBudget(Inner, Budget);
           });
  });
}

void Composer::checkSize(const Expr &E) {
  int Budget = limits::SizeTerms;
  if (E.overflowed())
    fail("a size overflows", ErrorCode::LimitExceeded);
  else if (!fitsBudget(E, Budget))
    fail("a size has more than " + Twine(limits::SizeTerms) +
             " terms; a require() on its symbols may simplify it",
         ErrorCode::LimitExceeded);
  else if (E.mentions([](const Atom &A) { return isNumbered(A.Name); }))
    fail(NumberedSize);
}

Expr Composer::lesser(const Expr &A, const Expr &B) const {
  return proves(B - A) ? A : proves(A - B) ? B : minimum(A, B);
}

DType Composer::indexType(const Expr &Bound) const {
  return proves(INT32_MAX - Bound) ? DType::I32 : DType::I64;
}

unsigned Composer::axis(int64_t Axis, unsigned Rank) {
  if (Axis >= -int64_t(Rank) && Axis < Rank)
    return Axis < 0 ? Axis + Rank : Axis;
  fail("axis " + Twine(Axis) + " is out of range for rank " + Twine(Rank));
  return 0;
}

AxisList Composer::axes(ArrayRef<int64_t> Axes, unsigned Rank) {
  AxisList Result;
  for (int64_t Axis : Axes) {
    unsigned D = axis(Axis, Rank);
    if (llvm::is_contained(Result, D))
      fail("axis " + Twine(D) + " is given twice");
    if (failed())
      return {};
    Result.push_back(D);
  }
  return Result;
}

AxisList Composer::axisSet(const std::optional<AxisList> &Axes, unsigned Rank) {
  AxisList Result = Axes ? axes(*Axes, Rank) : axisRange(0, Rank);
  llvm::sort(Result);
  return Result;
}

Shape Composer::broadcastShapes(ArrayRef<Expr> A, ArrayRef<Expr> B) {
  bool FirstIsLonger = A.size() >= B.size();
  Shape Result(FirstIsLonger ? A : B);
  for (auto [Into, E] :
       llvm::zip(llvm::reverse(Result), llvm::reverse(FirstIsLonger ? B : A))) {
    if (E == 1 || E == Into)
      continue;
    auto Yields = [&](const Expr &X) {
      return !X.isConstant() && proves(1 - X);
    };
    if (Into != 1 && !isRecorded(Condition::equal(Into, E)) &&
        (Yields(E) || Yields(Into))) {
      // An extent that is 0 or 1, such as that of x[:1], broadcasts to the
      // other extent. expand() checks that it can.
      Into = !Yields(E) ? E : !Yields(Into) ? Into : lesser(Into, E);
      continue;
    }
    if (Into != 1)
      require(Condition::equal(Into, E), [&] {
        return "shapes " + shapeText(A) + " and " + shapeText(B) +
               " do not broadcast";
      });
    if (Into == 1 || E.isConstant())
      Into = E;
  }
  return Result;
}

Tensor Composer::add(Node N) {
  if (N.rank() > limits::Rank)
    fail("rank " + Twine(N.rank()) + " is above the limit of " +
             Twine(limits::Rank),
         ErrorCode::LimitExceeded);
  for (const Expr &E : N.Offsets)
    checkSize(E);
  if (!isElementwise(N.Opcode) && !failed()) {
    requireExtents(N.Extents);
    // An extent of 0 does not count: the others still multiply into strides.
    uint64_t Least = 1;
    for (const Expr &E : N.Extents)
      Least = llvm::SaturatingMultiply<uint64_t>(Least,
                                                 std::max<int64_t>(E.min(), 1));
    if (!failed() &&
        (Least > limits::Elements || product(N.Extents).overflowed()))
      fail("shape " + shapeText(N.Extents) + " has too many elements",
           ErrorCode::LimitExceeded);
  }
  Tensor Result{ValueId(G.size() + Pending.size()), N.Type, N.Extents};
  Pending.push_back(std::move(N));
  return Result;
}

Tensor Composer::tensor(const Operand &X) {
  // Arithmetic on sizes is done in f64, but has the type of a literal.
  if (X.isLiteral())
    return convert(X, promote(X), {});
  return {X.Value, (*this)[X.Value].Type, (*this)[X.Value].Extents};
}

Tensor Composer::convert(const Operand &X, DType Type, ArrayRef<Expr> Extents) {
  if (X.Kind == Argument::Tensor)
    return expand(
        cast({X.Value, (*this)[X.Value].Type, (*this)[X.Value].Extents}, Type),
        Extents);
  if (std::optional<double> Value = X.constant()) {
    bool Whole =
        X.Kind != Argument::Real && X.Kind != Argument::Test && !X.Rounded;
    return constant(
        Whole ? fromWhole(toWhole(X.Number.constant(),
                                  X.Unsigned ? DType::U64 : DType::I64),
                          Type)
              : fromReal(*Value, Type),
        Type, Extents);
  }
  if (X.Rounded)
    fail("the size " + X.Number.str() +
         " serves as a number, where '/' is ambiguous; divide by a float, or "
         "use floor_divide");
  if (X.Kind == Argument::Integer)
    return expand(
        add({.Opcode = Op::Size, .Type = Type, .Offsets = {X.Number}}),
        Extents);
  static constexpr Op Tests[] = {Op::LessEqual, Op::Equal, Op::NotEqual};
  return convert(apply(Tests[X.Holds.Kind], {0, tensor(X.Holds.Value)}), Type,
                 Extents);
}

Tensor Composer::cast(const Tensor &X, DType Type) {
  return X.Type == Type ? X : add({Op::Cast, Type, X.Extents, {X.Id}});
}

Tensor Composer::reshape(const Tensor &X, ArrayRef<Expr> Extents) {
  if (ArrayRef(X.Extents) == Extents)
    return X;
  return add({Op::Reshape, X.Type, Shape(Extents), {X.Id}});
}

Tensor Composer::insertAxis(const Tensor &X, unsigned Axis) {
  Shape Extents = X.Extents;
  Extents.insert(Extents.begin() + Axis, 1);
  return reshape(X, Extents);
}

Tensor Composer::expand(const Tensor &X, ArrayRef<Expr> Extents) {
  auto Misfit = [&] {
    return "shape " + shapeText(X.Extents) + " does not broadcast to " +
           shapeText(Extents);
  };
  if (X.rank() > Extents.size())
    fail(Misfit());
  Shape Padded = X.Extents, Aligned(Extents.size(), 1);
  for (auto [Into, From, To] :
       llvm::zip(llvm::reverse(Aligned), llvm::reverse(Padded),
                 llvm::reverse(Extents))) {
    if (From != 1 && From != To && !isRecorded(Condition::equal(From, To))) {
      // An extent of 0 or 1 is padded to 1. Where it is 0, so is the result's.
      bool Grows = !From.isConstant() && proves(1 - From);
      require(Grows ? Condition::lessEqual(lesser(To, 1), From)
                    : Condition::equal(From, To),
              Misfit);
      if (Grows)
        From = 1;
    }
    Into = From == 1 ? From : To;
  }
  Tensor Y = X;
  if (Padded != X.Extents) {
    Node N{Op::Pad, X.Type, Padded, {X.Id, convert(0, X.Type, {}).Id}};
    N.Offsets.resize(X.rank());
    Y = add(std::move(N));
  }
  Y = reshape(Y, Aligned);
  if (ArrayRef(Aligned) == Extents)
    return Y;
  return add({Op::Broadcast, X.Type, Shape(Extents), {Y.Id}});
}

Tensor Composer::iota(const Expr &Extent, DType Type, unsigned Axis,
                      unsigned Rank) {
  Shape Extents(Rank, 1);
  Extents[Axis] = Extent;
  return reshape(add({Op::Iota, Type, {Extent}}), Extents);
}

Tensor Composer::ramp(const Expr &Extent, DType Type, const Operand &Scale,
                      const Operand &Offset, unsigned Axis, unsigned Rank) {
  Tensor X = iota(Extent, Type, Axis, Rank);
  if (Scale.constant() != 1)
    X = apply(Op::Mul, {X, Scale});
  return Offset.constant() == 0 ? X : apply(Op::Add, {X, Offset});
}

Tensor Composer::slice(const Tensor &X, ArrayRef<Expr> Offsets,
                       ArrayRef<int64_t> Steps, ArrayRef<Expr> Extents) {
  for (size_t D = 0; D < X.rank(); ++D) {
    if (Extents[D] == 0)
      continue;
    Expr First = Offsets[D], Last = First + (Extents[D] - 1) * Steps[D];
    if (Steps[D] < 0)
      std::swap(First, Last);
    auto Outside = [&] {
      return "the slice leaves axis " + std::to_string(D) + " of shape " +
             shapeText(X.Extents);
    };
    require(Condition::lessEqual(0, First), Outside);
    require(Condition::less(Last, X.Extents[D]), Outside);
  }
  Node N{Op::Slice, X.Type, Shape(Extents), {X.Id}, AxisList(Steps)};
  N.Offsets.assign(Offsets);
  return add(std::move(N));
}

Tensor Composer::sliceAxis(const Tensor &X, unsigned Axis, const Expr &Offset,
                           const Expr &Count, int64_t Step) {
  Shape Offsets(X.rank()), Extents = X.Extents;
  AxisList Steps(X.rank(), 1);
  Offsets[Axis] = Offset;
  Extents[Axis] = Count;
  Steps[Axis] = Step;
  return slice(X, Offsets, Steps, Extents);
}

Tensor Composer::reduce(Combiner Combine, ArrayRef<Tensor> State, AxisList Axes,
                        bool KeepDims, DType Type, unsigned Component) {
  Node N{.Opcode = Op::Reduce,
         .Type = Type,
         .Bits = Component,
         .Combine = Combine};
  for (auto [D, Extent] : llvm::enumerate(State[0].Extents))
    if (!llvm::is_contained(Axes, int64_t(D)))
      N.Extents.push_back(Extent);
    else if (KeepDims)
      N.Extents.push_back(1);
  for (const Tensor &X : State)
    N.Operands.push_back(X.Id);
  N.Axes = std::move(Axes);
  return add(std::move(N));
}
