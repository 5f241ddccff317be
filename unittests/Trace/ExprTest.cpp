//===- ExprTest.cpp - Integer expressions and guards ----------------------===//
#include "weft/Support/Guards.h"
#include "weft/Trace/Module.h"
#include "llvm/Support/MathExtras.h"
#include "gtest/gtest.h"
#include <random>

using namespace weft;

namespace {
/// An expression, and what plain arithmetic gives for it at some points.
struct Sampled {
  Expr E;
  std::vector<int64_t> Values;
  std::string Text;
};

/// Draws expressions over the symbols N >= 1 and M in [2, 9], and the variables
/// 0 in [0, 4), 1 in [0, 32) and 2 in [0, N).
class Sampler {
public:
  static constexpr size_t Points = 24;

  Sampler(uint64_t Seed, bool Variables) : Random(Seed) {
    Expr N = Expr::symbol("N", 1);
    Leaves = {{N, {}, "N"}, {Expr::symbol("M", 2, 9), {}, "M"}};
    if (Variables)
      Leaves.insert(Leaves.end(), {{Expr::variable(0, 4), {}, "i"},
                                   {Expr::variable(1, 32), {}, "j"},
                                   {Expr::variable(2, N), {}, "k"}});
    for (size_t At = 0; At < Points; ++At) {
      int64_t Size = edgy(1, 40);
      int64_t Values[] = {Size, edgy(2, 9), edgy(0, 3), edgy(0, 31),
                          edgy(0, Size - 1)};
      for (size_t I = 0; I < Leaves.size(); ++I)
        Leaves[I].Values.push_back(Values[I]);
    }
  }

  int64_t between(int64_t Low, int64_t High) {
    return Low + Random() % (High - Low + 1);
  }
  static Sampled constant(int64_t Value) {
    return {Value, std::vector(Points, Value), std::to_string(Value)};
  }
  const Sampled &leaf(size_t I) const { return Leaves[I]; }

  Sampled draw(unsigned Depth) {
    if (!Depth)
      return Random() % 4 ? Leaves[Random() % Leaves.size()]
                          : constant(between(-9, 33));
    Sampled A = draw(Depth - 1);
    switch (Random() % 10) {
    case 0:
    case 1:
      return apply('+', A, draw(between(0, Depth - 1)));
    case 2:
      return apply('-', A, draw(between(0, Depth - 1)));
    case 3:
      return apply('*', A, Random() % 2 ? draw(0) : divisor());
    case 4:
      return apply('/', A, divisor());
    case 5:
      return apply('%', A, divisor());
    case 6:
      return apply(Random() % 2 ? '<' : '>', A, draw(between(0, Depth - 1)));
    case 7: { // An index in a tile.
      Sampled Scaled = apply('*', A, divisor());
      return apply('+', Scaled, draw(0));
    }
    default: { // A split that is merged again, perhaps with another extent.
      Sampled By = divisor(), Again = Random() % 3 ? By : divisor();
      return apply('+', apply('*', apply('/', A, By), Again),
                   apply('%', A, By));
    }
    }
  }

  Sampled divisor() {
    constexpr int64_t Constants[] = {1, 2, 3, 4, 4, 6, 8, 32, 128};
    Sampled Constant = constant(Constants[Random() % std::size(Constants)]);
    if (Random() % 3)
      return Constant;
    const Sampled &Symbol = Leaves[Random() % 2];
    return Random() % 2 ? Symbol
                        : apply(Random() % 2 ? '*' : '+', Symbol, Constant);
  }

  /// '<' is the minimum and '>' the maximum.
  static Sampled apply(char Operator, const Sampled &A, const Sampled &B) {
    Sampled Result{Operator == '+'   ? A.E + B.E
                   : Operator == '-' ? A.E - B.E
                   : Operator == '*' ? A.E * B.E
                   : Operator == '/' ? A.E / B.E
                   : Operator == '%' ? A.E % B.E
                   : Operator == '<' ? minimum(A.E, B.E)
                                     : maximum(A.E, B.E),
                   {},
                   "(" + A.Text + ' ' + Operator + ' ' + B.Text + ")"};
    for (size_t At = 0; At < Points; ++At)
      Result.Values.push_back(compute(Operator, A.Values[At], B.Values[At]));
    return Result;
  }

  /// Walks the atoms, so it does not rely on the simplifier.
  int64_t evaluate(const Expr &E, size_t At) const {
    int64_t Sum = E.constant();
    for (const Term &T : E.terms())
      Sum += T.Coefficient * evaluate(*T.Of, At);
    return Sum;
  }
  bool holds(const Condition &C, size_t At) const {
    int64_t Value = evaluate(C.Value, At);
    return C.Kind == Condition::NonNegative
               ? Value >= 0
               : (Value == 0) == (C.Kind == Condition::Zero);
  }
  const Sampled &leafOf(const Atom &A) const {
    return Leaves[A.Kind == Atom::Symbol ? A.Name == "M" : 2 + A.Id];
  }

private:
  std::mt19937_64 Random;
  std::vector<Sampled> Leaves;

  int64_t edgy(int64_t Low, int64_t High) {
    return Random() % 2 ? between(Low, High) : Random() % 2 ? Low : High;
  }
  static int64_t compute(char Operator, int64_t A, int64_t B) {
    switch (Operator) {
    case '+':
      return A + B;
    case '-':
      return A - B;
    case '*':
      return A * B;
    case '/':
      return llvm::divideFloorSigned(A, B);
    case '%':
      return A - llvm::divideFloorSigned(A, B) * B;
    default:
      return Operator == '<' ? std::min(A, B) : std::max(A, B);
    }
  }
  int64_t evaluate(const Atom &A, size_t At) const {
    if (A.Kind == Atom::Symbol || A.Kind == Atom::Variable)
      return leafOf(A).Values[At];
    char Operator = A.Kind == Atom::Product ? '*'
                    : A.Kind == Atom::Div   ? '/'
                    : A.Kind == Atom::Mod   ? '%'
                    : A.Kind == Atom::Min   ? '<'
                                            : '>';
    int64_t Value = evaluate(A.Operands[0], At);
    for (size_t I = 1; I < (Operator == '*' ? A.Operands.size() : 2); ++I)
      Value = compute(Operator, Value, evaluate(A.Operands[I], At));
    return Value;
  }
};
} // namespace

TEST(ExprTest, FormsRangesAndDivisorsAgreeWithArithmetic) {
  for (uint64_t Seed = 0; Seed < 20000; ++Seed) {
    Sampler S(Seed, true);
    Sampled X = S.draw(1 + Seed % 5), By = S.divisor();
    SCOPED_TRACE(X.Text + " became " + X.E.str());
    ASSERT_FALSE(X.E.overflowed());
    std::optional<Expr> Quotient = exactDiv(X.E, By.E);
    Expr Ceiling = ceilDiv(X.E, By.E);
    for (size_t At = 0; At < Sampler::Points; ++At) {
      int64_t Value = X.Values[At], Divisor = X.E.divisor();
      ASSERT_EQ(S.evaluate(X.E, At), Value);
      ASSERT_LE(X.E.min(), Value);
      ASSERT_GE(X.E.max(), Value);
      ASSERT_EQ(Divisor ? Value % Divisor : Value, 0) << Divisor;
      ASSERT_TRUE(Value >= 0 || !X.E.isNonNegative());
      ASSERT_EQ(S.evaluate(Ceiling, At),
                llvm::divideCeilSigned(Value, By.Values[At]));
      if (Quotient)
        ASSERT_EQ(S.evaluate(*Quotient, At) * By.Values[At], Value) << By.Text;
    }
    for (unsigned Kept = 0; Kept < 5; ++Kept) {
      // The extent of k is N, so N stays as long as k does.
      Expr Part = X.E.substitute([&](const Atom &A) -> std::optional<Expr> {
        const Sampled &Leaf = S.leafOf(A);
        if (&Leaf == &S.leaf(Kept) || (Kept == 4 && A.Name == "N"))
          return std::nullopt;
        return Leaf.Values[Kept];
      });
      ASSERT_EQ(S.evaluate(Part, Kept), X.Values[Kept]) << Part.str();
    }
  }
}

TEST(ExprTest, ConditionsAgreeWithArithmetic) {
  for (uint64_t Seed = 0; Seed < 10000; ++Seed) {
    Sampler S(Seed, true);
    Sampled A = S.draw(1 + Seed % 4), B = S.draw(Seed % 3);
    Condition Tests[] = {Condition::lessEqual(A.E, B.E),
                         Condition::less(A.E, B.E), Condition::equal(A.E, B.E)};
    for (unsigned Kind = 0; Kind < 3; ++Kind) {
      const Condition &C = Tests[Kind], Opposite = !C;
      SCOPED_TRACE(A.Text + " against " + B.Text + " became " + C.str());
      std::optional<bool> Decided = C.decide(), Denied = Opposite.decide();
      for (size_t At = 0; At < Sampler::Points; ++At) {
        int64_t X = A.Values[At], Y = B.Values[At];
        bool Holds = Kind == 0 ? X <= Y : Kind == 1 ? X < Y : X == Y;
        ASSERT_EQ(S.holds(C, At), Holds);
        ASSERT_EQ(S.holds(Opposite, At), !Holds);
        ASSERT_EQ(Decided.value_or(Holds), Holds);
        ASSERT_EQ(Denied.value_or(!Holds), !Holds);
      }
    }
  }
}

TEST(ExprTest, AddressesAgreeWithArithmetic) {
  for (uint64_t Seed = 0; Seed < 4000; ++Seed) {
    Sampler S(Seed, true);
    Sampled Position = S.draw(1 + Seed % 2), Middle = S.divisor(),
            Last = S.divisor();
    Sampled Strides[] = {Sampler::apply('*', Middle, Last), Last,
                         Sampler::constant(1)};
    if (Seed % 4)
      Strides[Seed % 4 - 1] = S.draw(0);
    Shape Extents = {7, Middle.E, Last.E},
          Index = unflatten(Position.E, Extents);
    Expr Address = dot(Index, {Strides[0].E, Strides[1].E, Strides[2].E}),
         Flat = flatten(Index, Extents);
    SCOPED_TRACE(Position.Text + " in rows of " + Middle.Text + " by " +
                 Last.Text);
    for (size_t At = 0; At < Sampler::Points; ++At) {
      int64_t Sum = 0;
      for (unsigned D = 0; D < 3; ++D)
        Sum += S.evaluate(Index[D], At) * Strides[D].Values[At];
      ASSERT_EQ(S.evaluate(Address, At), Sum);
      ASSERT_EQ(S.evaluate(Flat, At), Position.Values[At]);
    }
  }
}

TEST(ExprTest, TextReadsBackToTheSameValues) {
  for (uint64_t Seed = 0; Seed < 2000; ++Seed) {
    Sampler S(Seed, false);
    Sampled X = S.draw(1 + Seed % 4);
    // A stride may be any size expression.
    Module M = cantFail(parseModule("func f(x: f32[1] strides [" + X.E.str() +
                                    "]) { return x }"));
    Expr Read = M.Function.Inputs[0].Strides->front();
    for (size_t At = 0; At < Sampler::Points; ++At)
      ASSERT_EQ(S.evaluate(Read, At), X.Values[At]) << X.E.str();
  }
}

TEST(ExprTest, TiledIndicesLoseTheirDivisions) {
  Expr N = Expr::symbol("N", 1), Row = Expr::variable(0, 100),
       Lane = Expr::variable(1, 4), Column = Expr::variable(2, N);
  EXPECT_TRUE((Row * 4 + Lane) / 4 == Row);
  EXPECT_TRUE((Row * 4 + Lane) % 4 == Lane);
  EXPECT_TRUE((Row * N + Column) / N == Row);
  EXPECT_TRUE((Row * N + Column) % N == Column);
  EXPECT_TRUE(flatten(unflatten(Row, {5, 4, 5}), {5, 4, 5}) == Row);
  EXPECT_EQ((Row * 8 + N * 12).divisor(), 4);
  EXPECT_EQ(Condition::less(Column, N).decide(), true);
  EXPECT_EQ(Condition::less(Row, 99).decide(), std::nullopt);
  // The lanes of a vector share a bound that is a multiple of its width.
  EXPECT_TRUE(Condition::less(Row * 4 + 3, 200) ==
              Condition::less(Row * 4, 200));
}

TEST(ExprTest, DenseAxesRejoinAtAnyOffset) {
  Expr Thread = Expr::variable(0, 256);
  for (int64_t Offset : {0, 3, 1024, 5123}) {
    Expr At = Thread * 4 + Offset;
    EXPECT_EQ(dot(unflatten(At, {64, 14, 14}), {50176, 14, 1}).str(),
              (At / 196 * 50176 + At % 196).str());
    // Each coordinate is simplified on its own, and they still add up.
    Expr Open = Expr::variable(1, 100352),
         Far = At + Expr::variable(2, 7) * 14336;
    Shape Index = unflatten(Open, {128, 28, 28});
    for (Expr &Coordinate : Index)
      Coordinate = Coordinate.substitute(Open, Far);
    EXPECT_EQ(flatten(Index, {128, 28, 28}).str(), Far.str());
  }
}

TEST(ExprTest, OverflowSpreads) {
  Expr Huge = Expr(int64_t(1) << 40) * (int64_t(1) << 40);
  for (const Expr &E :
       {Huge, Huge * 0, Huge - Huge, Huge / 2, Huge % 2, minimum(Huge, 1),
        Expr(1) / 0, Expr::symbol("N") * (int64_t(1) << 62) * 4})
    EXPECT_TRUE(E.overflowed()) << E.str();
}

TEST(GuardsTest, OnlyTestsAreRecorded) {
  Expr N = Expr::symbol("N");
  Guards Sizes({{"N", 24}});
  EXPECT_EQ(Sizes.hint(N * 2 + Expr::symbol("Other")),
            48 + Guards::DefaultSize);
  EXPECT_TRUE(Sizes.holds(Condition::less(N, 100)));
  EXPECT_TRUE(Sizes.conditions().empty());

  EXPECT_TRUE(Sizes.test(Condition::equal(N % 8, 0)));
  EXPECT_FALSE(Sizes.test(Condition::less(32, N)));
  EXPECT_TRUE(Sizes.test(Condition::equal(N % 4, 0)));
  EXPECT_TRUE(Sizes.test(Condition::less(N, 100)));
  ASSERT_EQ(Sizes.conditions().size(), 2u);
  EXPECT_EQ(Sizes.conditions()[0].str(), "N % 8 == 0");
  EXPECT_EQ(Sizes.conditions()[1].str(), "N <= 32");
  EXPECT_EQ(Sizes.refine(N).divisor(), 8);
  EXPECT_EQ(Sizes.refine(N).max(), 32);
  EXPECT_FALSE(Sizes.implies(Condition::equal(N % 16, 0)));
}

TEST(GuardsTest, SymbolsWithOneValueFold) {
  Expr N = Expr::symbol("N"), M = Expr::symbol("M");
  Guards Sizes;
  Sizes.assume(Condition::less(2, N));
  EXPECT_TRUE(Sizes.fold(N * M) == N * M);
  Sizes.assume(Condition::less(N, 4));
  EXPECT_TRUE(Sizes.fold(N * M) == M * 3);
}

TEST(GuardsTest, WhatFollowsHoldsForAllAdmittedSizes) {
  for (uint64_t Seed = 0; Seed < 5000; ++Seed) {
    Sampler S(Seed, false);
    Guards Sizes({{"N", S.leaf(0).Values[0]}, {"M", S.leaf(1).Values[0]}});
    auto Draw = [&] {
      Expr A = S.draw(S.between(0, 1)).E;
      int64_t Kind = S.between(0, 3), Number = S.between(1, 8);
      return Kind == 0   ? Condition::equal(A % Number, 0)
             : Kind == 1 ? Condition::equal(A, Number)
                         : Condition::less(A, S.draw(0).E);
    };
    std::vector<Condition> Answers;
    for (int I = 0; I < 3; ++I) {
      Condition C = Draw();
      ASSERT_EQ(Sizes.test(C), S.holds(C, 0)) << C.str();
      Answers.push_back(S.holds(C, 0) ? C : !C);
    }
    if (Condition C = Draw(); Sizes.implies(C))
      Answers.push_back(C);
    Sampled X = S.draw(3);
    Expr Refined = Sizes.refine(X.E), Folded = Sizes.fold(X.E);
    for (size_t At = 0; At < Sampler::Points; ++At) {
      if (!std::ranges::all_of(Sizes.conditions(), [&](const Condition &C) {
            return S.holds(C, At);
          })) {
        ASSERT_NE(At, 0u) << "the guards refuse their own sizes, seed " << Seed;
        continue;
      }
      for (const Condition &C : Answers)
        ASSERT_TRUE(S.holds(C, At)) << C.str() << ", seed " << Seed;
      ASSERT_EQ(S.evaluate(Refined, At), X.Values[At]) << "seed " << Seed;
      ASSERT_EQ(S.evaluate(Folded, At), X.Values[At]) << "seed " << Seed;
    }
  }
}
