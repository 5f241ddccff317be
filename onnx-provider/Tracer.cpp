//===- Tracer.cpp - From ONNX nodes to a Weft graph -----------------------===//
#include "OpTable.h"
#include <bit>
#include <numeric>

using namespace weft;
using namespace weft::onnx;

/// Declares the bytes of a tensor of 4-bit integers, and gives its elements.
static Tensor addPackedInput(Graph &G, DType Type, const Shape &Extents) {
  Size Count = productOf(Extents);
  Tensor Bytes = G.input(nullptr, Type == I4 ? DType::I8 : DType::U8,
                         Shape(1, ceilDivide(Count, 2)));
  Tensor Nibbles = ravel(stack({(Bytes << 4) >> 4, Bytes >> 4}, -1));
  return reshape(Nibbles[{range(0, Count)}], Extents);
}

void Tracer::addInput(const Variable &V, const Shape &Extents,
                      const std::optional<Shape> &Elements) {
  Item New{isPacked(V.Type) ? addPackedInput(G, V.Type, Extents)
                            : G.input(nullptr, V.Type, Extents)};
  Parameters.push_back(New.Of);
  if (Elements)
    New.Elements = {*Elements, Extents.size(), /*Varies=*/true};
  if (V.Elements)
    New.Elements = {{V.Elements->begin(), V.Elements->end()}, Extents.size()};
  // A lone constant goes into the code.
  if (V.Elements && V.Elements->size() == 1) {
    int64_t Bits = V.Elements->front();
    Value Number = isFloat(V.Type) ? Value(std::bit_cast<double>(Bits)) : Bits;
    New.Of = G.add(full(Extents, Number, V.Type));
  }
  check(G.error());
  Items.emplace(&V, std::move(New));
}

std::optional<Known> Tracer::fold() {
  auto HoldsSizes = [](const Variable *V) {
    return V->Type == DType::I64 || V->Type == DType::I32 ||
           V->Type == DType::Bool;
  };
  if (!Current->Info->Fold || !Current->output(0) ||
      !HoldsSizes(Current->output(0)))
    return std::nullopt;
  // Shape and Size have no rule, and need no elements.
  bool ReadsElements = Current->Info->Rule, Varies = false;
  for (size_t I = 0; ReadsElements && I < Current->Inputs.size(); ++I) {
    if (!has(I))
      continue;
    if (!HoldsSizes(Current->input(I)) || !known(I) || known(I)->Rank > 1)
      return std::nullopt;
    Varies |= known(I)->Varies;
  }
  std::optional<Known> Result = Current->Info->Fold(*this);
  if (Result)
    Result->Varies |= Varies;
  return Result;
}

void Tracer::trace(const Node &N) try {
  Current = &N;
  if (std::optional<Known> Folded = fold()) {
    DType Type = N.Outputs[0]->Type;
    std::vector<Tensor> Scalars;
    for (const Size &S : Folded->Items)
      Scalars.push_back(full(Shape(), S, Type));
    Tensor Result = Scalars.empty() ? zeros({0}, Type)
                    : Folded->Rank  ? stack(Scalars)
                                    : Scalars[0];
    Items.emplace(N.Outputs[0], Item{G.add(Result), std::move(Folded)});
    return check(G.error());
  }
  Value Result = G.add(N.Info->Rule(*this));
  check(G.error());
  std::vector<Tensor> Results = Result.items();
  if (Results.empty())
    Results.push_back(Result);
  for (size_t I = 0; I < N.Outputs.size(); ++I)
    if (const Variable *V = N.Outputs[I]) {
      const Tensor &X = Results.at(I);
      Items.emplace(
          V, Item{X.dtype() == V->Type ? X : astype(X, V->Type), {}, &N});
    }
} catch (const std::exception &Cause) {
  // After a failure ops give nothing, which a rule may have tripped over.
  throw Failure(N.Label + ": " +
                (G.error() ? G.error().message() : Cause.what()));
}

const Tracer::Item &Tracer::input(size_t I) const {
  if (!has(I))
    throw Failure("input " + std::to_string(I) + " is missing");
  return Items.at(Current->input(I));
}

std::vector<Tensor> Tracer::inputs() const {
  std::vector<Tensor> All;
  for (size_t I = 0; I < Current->Inputs.size(); ++I)
    All.push_back(input(I).Of);
  return All;
}

Shape Tracer::sizes(size_t I) const {
  if (!known(I))
    throw NeedsElements{Current->input(I), Current};
  return known(I)->Items;
}

Integers Tracer::constants(size_t I) {
  Integers Numbers;
  for (const Size &S : sizes(I))
    Numbers.push_back(fix(S));
  return Numbers;
}

std::vector<double> Tracer::reals(size_t I) {
  std::vector<double> Reals;
  for (int64_t Number : constants(I))
    Reals.push_back(isFloat(Current->input(I)->Type)
                        ? std::bit_cast<double>(Number)
                        : double(Number));
  return Reals;
}

Shape Tracer::shape(const Tensor &X) {
  Shape Extents = G.add(X).shape().items();
  check(G.error());
  return Extents;
}

int64_t Tracer::hint(const Size &S) {
  if (IsSecondPass)
    return Hints.at(NextHint++);
  std::optional<int64_t> Number = G.add(S).constant();
  check(G.error());
  return Hints.emplace_back(Number.value());
}

void Tracer::require(const char *Comparison, const Size &A, const Size &B) {
  if (!IsSecondPass)
    return;
  // Bounds such as INT64_MAX stand for "the end". No size reaches them, and
  // arithmetic on them would overflow.
  auto IsHuge = [](std::optional<int64_t> Number) {
    constexpr int64_t Huge = int64_t(1) << 56;
    return Number > Huge || (Number && *Number < -Huge);
  };
  std::optional<int64_t> Left = G.add(A).constant(),
                         Right = G.add(B).constant();
  if (!(Left && Right) && !IsHuge(Left) && !IsHuge(Right))
    G.add(weft::require(Value::op(Comparison, {A, B})));
}

bool Tracer::less(const Size &A, const Size &B) {
  int64_t Left = hint(A), Right = hint(B);
  require(Left < Right ? "less" : "greater_equal", A, B);
  return Left < Right;
}

bool Tracer::equal(const Size &A, const Size &B) {
  int64_t Left = hint(A), Right = hint(B);
  require(Left == Right ? "equal" : "not_equal", A, B);
  return Left == Right;
}

int64_t Tracer::fix(const Size &S) {
  int64_t Number = hint(S);
  require("equal", S, Number);
  return Number;
}

size_t onnx::axisIn(int64_t Axis, size_t Rank) {
  if (Axis < -int64_t(Rank) || Axis >= int64_t(Rank))
    throw Failure("axis " + std::to_string(Axis) +
                  " is out of range for rank " + std::to_string(Rank));
  return Axis < 0 ? Axis + Rank : Axis;
}

Tensor onnx::widen(const Tensor &X) {
  DType Type = X.dtype();
  return isFloat(Type) && toDLPack(Type).bits < 32 ? astype(X, DType::F32) : X;
}

Tensor onnx::asReal(const Tensor &X) {
  return isFloat(X.dtype()) ? widen(X) : astype(X, DType::F64);
}

Tensor onnx::saturate(Tracer &T, const Tensor &X, DType Type) {
  if (!isFP8(Type) || !T->integer("saturate", 1))
    return X;
  double Largest = Type == DType::F8E4M3 ? 448 : 57344;
  return clip(asReal(X), -Largest, Largest);
}

Tensor onnx::along(const Tensor &X, size_t Axis, size_t Rank) {
  Integers Extents(Rank, 1);
  Extents.at(Axis) = -1;
  return reshape(X, Extents);
}

Size onnx::productOf(const Shape &Extents, size_t Begin, size_t End) {
  Size Product = 1;
  for (size_t D = Begin; D < std::min(End, Extents.size()); ++D)
    Product = Product * Extents[D];
  return Product;
}

Size onnx::ceilDivide(const Size &A, const Size &B) {
  return floorDivide(A + B - 1, B);
}

Integers onnx::axesBetween(int64_t Begin, int64_t End) {
  Integers Axes(std::max<int64_t>(End - Begin, 0));
  std::iota(Axes.begin(), Axes.end(), Begin);
  return Axes;
}
