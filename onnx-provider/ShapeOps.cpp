//===- ShapeOps.cpp - Ops that make or move elements ----------------------===//
#include "OpTable.h"
#include <bit>
#include <cmath>

using namespace weft;
using namespace weft::onnx;

/// A longer vector is not worth knowing on the host.
constexpr int64_t MaxKnown = 64;

static std::optional<Known> foldShape(Tracer &T) {
  Shape Extents = T.shape(T[0]);
  auto Rank = int64_t(Extents.size());
  auto Position = [&](int64_t Axis) {
    return std::clamp<int64_t>(Axis < 0 ? Axis + Rank : Axis, 0, Rank);
  };
  int64_t Begin = Position(T->integer("start", 0));
  int64_t End = std::max(Begin, Position(T->integer("end", Rank)));
  return Known{
      {Extents.begin() + Begin, Extents.begin() + End}, 1, !T.known(0)};
}

static std::optional<Known> foldSize(Tracer &T) {
  return Known{Shape(1, productOf(T.shape(T[0]))), 0, !T.known(0)};
}

static Value fillValue(Tracer &T) {
  const Attribute *A = T->attribute("value");
  int64_t Bits = A ? A->Numbers.at(0) : 0;
  return A && isFloat(A->Type) ? Value(std::bit_cast<double>(Bits)) : Bits;
}

static Value constantOfShape(Tracer &T) {
  return full(T.sizes(0), fillValue(T), T->output(0)->Type);
}

/// \p Element in the shape that \p Extents holds, if that is always short.
static std::optional<Known> filled(Tracer &T, const Known &Extents,
                                   const Size &Element, size_t Rank) {
  if (Extents.Varies || Extents.Items.size() > 1)
    return std::nullopt;
  int64_t Count = T.fix(productOf(Extents.Items));
  if (Count < 0 || Count > MaxKnown)
    return std::nullopt;
  return Known{Shape(Count, Element), std::max(Rank, Extents.Items.size())};
}

static std::optional<Known> foldConstantOfShape(Tracer &T) {
  return filled(T, *T.known(0), fillValue(T), 0);
}

static Value range(Tracer &T) {
  DType Type = T[0].dtype();
  if (T.reals(2).at(0) == 0)
    throw Failure("the step is 0");
  if (isFloat(Type)) {
    double Start = T.reals(0).at(0), Step = T.reals(2)[0];
    double Length = T.reals(1).at(0) - Start;
    double Count =
        std::ceil((Type == DType::F32 ? float(Length) : Length) / Step);
    if (!(Count < 0x1p56))
      throw Failure("the range is not finite");
    Tensor Steps = arange(int64_t(std::max(Count, 0.0)));
    return astype(Steps, DType::F64) * Step + Start;
  }
  Size Start = T.sizes(0).at(0), Stop = T.sizes(1).at(0);
  int64_t Step = T.constants(2)[0];
  bool IsEmpty = Step > 0 ? T.less(Stop, Start) : T.less(Start, Stop);
  return arange(Start, IsEmpty ? Start : Stop, Step);
}

static std::optional<Known> foldRange(Tracer &T) {
  if (T.known(0)->Varies || T.known(1)->Varies || T.known(2)->Varies)
    return std::nullopt;
  int64_t Count = T.fix(T.shape(range(T)).at(0));
  if (Count > MaxKnown)
    return std::nullopt;
  Known Result;
  for (int64_t I = 0; I < Count; ++I)
    Result.Items.push_back(T.sizes(0)[0] + T.sizes(2)[0] * I);
  return Result;
}

static Value eyeLike(Tracer &T) {
  Shape Extents = T.shape(T[0]);
  return expandDims(arange(Extents.at(0)), 1) + T->integer("k", 0) ==
         arange(Extents.at(1));
}

// Views

static Value reshape(Tracer &T) {
  Shape From = T.shape(T[0]), To = T.sizes(1);
  for (size_t D = 0; D < To.size(); ++D)
    if (!T.less(0, To[D])) {
      int64_t Code = T.fix(To[D]);
      To[D] = Code || T->integer("allowzero", 0) ? Size(Code) : From.at(D);
    }
  return reshape(T[0], To);
}

static Value flatten(Tracer &T) {
  Shape Extents = T.shape(T[0]);
  int64_t Given = T->integer("axis", 1);
  size_t Axis = axisIn(Given, Extents.size() + (Given >= 0));
  return reshape(T[0], {productOf(Extents, 0, Axis), productOf(Extents, Axis)});
}

static Value squeeze(Tracer &T) {
  Integers Axes = T.axes();
  Shape Extents = T.shape(T[0]);
  bool All = Axes.empty();
  for (size_t D = 0; All && D < Extents.size(); ++D)
    if (T.equal(Extents[D], 1))
      Axes.push_back(D);
  return squeeze(T[0], Axes);
}

static Value unsqueeze(Tracer &T) { return expandDims(T[0], T.axes()); }

/// For an op that keeps the elements in their order.
template <Value (*Rule)(Tracer &)>
static std::optional<Known> sameElements(Tracer &T) {
  size_t Rank = T.rank(Rule(T));
  return Rank > 1 ? std::nullopt : std::optional(Known{T.sizes(0), Rank});
}

static Value transpose(Tracer &T) {
  return T->attribute("perm") ? transpose(T[0], T->integers("perm"))
                              : transpose(T[0]);
}

/// The operand and the shape broadcast to each other.
static Value expand(Tracer &T) {
  Shape From = T.shape(T[0]), To = T.sizes(1);
  if (To.size() < From.size())
    To.insert(To.begin(), From.size() - To.size(), 1);
  for (int64_t Back = 1; Back <= std::ssize(From); ++Back)
    if (T.equal(To.end()[-Back], 1))
      To.end()[-Back] = From.end()[-Back];
  return broadcastTo(T[0], To);
}

static std::optional<Known> foldExpand(Tracer &T) {
  const Known &X = *T.known(0);
  return X.Items.size() == 1 ? filled(T, *T.known(1), X.Items[0], X.Rank)
                             : std::nullopt;
}

static Value tile(Tracer &T) {
  if (T.sizes(1).size() != T.rank(T[0]))
    throw Failure("there must be a count for each axis");
  return tile(T[0], T.sizes(1));
}

static Value concat(Tracer &T) {
  return concatenate(T.inputs(), T->integer("axis"));
}

static std::optional<Known> foldConcat(Tracer &T) {
  Known Result;
  for (size_t I = 0; I < T->Inputs.size(); ++I)
    for (const Size &S : T.sizes(I))
      Result.Items.push_back(S);
  return Result;
}

// Slices

namespace {
/// The arguments of Weft's `slice`, which start out as all of a tensor.
struct Box {
  Shape Extents, Offsets = Shape(Extents.size(), 0);
  Integers Steps = Integers(Extents.size(), 1);

  Tensor of(const Tensor &X) const { return slice(X, Offsets, Steps, Extents); }
};
} // namespace

/// Weft's own subscripts would clamp with a minimum, which later ops could not
/// see to be equal to the bound.
static Box sliceBox(Tracer &T) {
  Box B{T.shape(T[0])};
  Shape Starts = T.sizes(1), Ends = T.sizes(2);
  Integers Axes = T.has(3) ? T.constants(3) : axesBetween(0, Starts.size());
  Integers Steps = T.has(4) ? T.constants(4) : Integers(Starts.size(), 1);
  for (size_t I = 0; I < Starts.size(); ++I) {
    size_t D = axisIn(Axes.at(I), B.Extents.size());
    constexpr int64_t Longest = int64_t(1) << 40;
    int64_t Step = std::clamp(Steps.at(I), -Longest, Longest);
    if (!Step)
      throw Failure("a step is 0");
    Size Extent = B.Extents[D], Highest = Step > 0 ? Extent : Extent - 1;
    auto Clamp = [&](const Size &Position, int Lowest) -> Size {
      if (T.less(Position, 0))
        return T.less(Position, -Extent) ? Lowest : Position + Extent;
      return T.less(Highest, Position) ? Highest : Position;
    };
    Size Start = Clamp(Starts[I], 0),
         End = Clamp(Ends.at(I), Step > 0 ? 0 : -1);
    Size Distance = Step > 0 ? End - Start : Start - End;
    bool IsEmpty = !T.less(0, Distance) || !T.less(0, Extent);
    B.Extents[D] = IsEmpty ? 0 : ceilDivide(Distance, std::abs(Step));
    B.Offsets[D] = IsEmpty ? 0 : Start;
    B.Steps[D] = Step;
  }
  return B;
}

static Value slice(Tracer &T) { return sliceBox(T).of(T[0]); }

static std::optional<Known> foldSlice(Tracer &T) {
  if (T.known(1)->Varies || T.known(2)->Varies || !T.known(0)->Rank)
    return std::nullopt;
  Box B = sliceBox(T);
  Known Result;
  int64_t At = T.fix(B.Offsets[0]);
  for (int64_t Left = T.fix(B.Extents[0]); Left--; At += B.Steps[0])
    Result.Items.push_back(T.known(0)->Items.at(At));
  return Result;
}

static Value split(Tracer &T) {
  Box B{T.shape(T[0])};
  size_t D = axisIn(T->integer("axis", 0), B.Extents.size());
  size_t Count = T->Outputs.size();
  Shape Lengths = T.has(1) ? T.sizes(1) : Shape();
  Size Whole = B.Extents[D];
  if (Lengths.empty()) {
    Lengths.assign(Count, ceilDivide(Whole, Count));
    Lengths.back() = Whole - Lengths[0] * (Count - 1);
  }
  std::vector<Tensor> Pieces;
  for (const Size &Length : Lengths) {
    B.Extents[D] = Length;
    Pieces.push_back(B.of(T[0]));
    B.Offsets[D] = B.Offsets[D] + Length;
  }
  if (Pieces.size() != Count || !T.equal(B.Offsets[D], Whole))
    throw Failure("the pieces do not make up the axis");
  return Pieces;
}

static Value pad(Tracer &T) {
  Tensor X = T[0];
  size_t Rank = T.rank(X);
  Shape Amounts = T.sizes(1);
  Integers Axes = T.has(3) ? T.constants(3) : axesBetween(0, Rank);
  if (Amounts.size() != 2 * Axes.size())
    throw Failure("there must be two amounts for each axis");
  std::string Mode = T->text("mode", "constant");
  bool IsConstant = Mode == "constant";
  std::vector<Shape> Widths(Rank, Shape(2, 0)), Copies = Widths;
  for (size_t I = 0; I < Amounts.size(); ++I)
    (IsConstant || T.less(Amounts[I], 0)
         ? Widths
         : Copies)[axisIn(Axes[I % Axes.size()], Rank)][I / Axes.size()] =
        Amounts[I];
  if (Rank)
    X = pad(X, Widths, IsConstant && T.has(2) ? reshape(T[2], Shape()) : 0);

  // The other modes copy from what negative amounts have left.
  for (size_t D = 0; D < Rank; ++D) {
    if (T.equal(Copies[D][0] + Copies[D][1], 0))
      continue;
    Size Extent = T.shape(X)[D];
    Tensor At = arange(-Copies[D][0], Extent + Copies[D][1]);
    if (Mode == "wrap")
      At = At % Extent;
    else if (Mode == "edge" || T.equal(Extent, 1))
      At = clip(At, 0, Extent - 1);
    else
      At = Extent - 1 - abs(At % (2 * Extent - 2) - (Extent - 1));
    X = take(X, At, D);
  }
  return X;
}

static Value trilu(Tracer &T) {
  Size Diagonal = T.has(1) ? T.sizes(1).at(0) : 0;
  return T->integer("upper", 1) ? triu(T[0], Diagonal) : tril(T[0], Diagonal);
}

static Value depthToSpace(Tracer &T) {
  Shape S = T.shape(T[0]);
  int64_t B = T->integer("blocksize");
  Size N = S.at(0), C = floorDivide(S.at(1), B * B), H = S.at(2), W = S.at(3);
  Tensor Y =
      T->text("mode", "DCR") == "DCR"
          ? transpose(reshape(T[0], {N, B, B, C, H, W}), {0, 3, 4, 1, 5, 2})
          : transpose(reshape(T[0], {N, C, B, B, H, W}), {0, 1, 4, 2, 5, 3});
  return reshape(Y, {N, C, H * B, W * B});
}

static Value spaceToDepth(Tracer &T) {
  Shape S = T.shape(T[0]);
  int64_t B = T->integer("blocksize");
  Size N = S.at(0), C = S.at(1), H = floorDivide(S.at(2), B),
       W = floorDivide(S.at(3), B);
  Tensor Y = transpose(reshape(T[0], {N, C, H, B, W, B}), {0, 3, 5, 1, 2, 4});
  return reshape(Y, {N, C * B * B, H, W});
}

static constexpr OpInfo Ops[] = {
    {"Concat", "axis", concat, foldConcat},
    {"ConstantOfShape", "value", constantOfShape, foldConstantOfShape},
    {"DepthToSpace", "blocksize mode=DCR|CRD", depthToSpace},
    {"Expand", "", expand, foldExpand},
    {"EyeLike", "dtype k", eyeLike},
    {"Flatten", "axis", flatten},
    {"Pad", "mode=constant|edge|reflect|wrap", pad},
    {"Range", "", range, foldRange},
    {"Reshape", "allowzero", reshape, sameElements<reshape>},
    {"Shape", "start end", nullptr, foldShape},
    {"Size", "", nullptr, foldSize},
    {"Slice", "", slice, foldSlice},
    {"SpaceToDepth", "blocksize", spaceToDepth},
    {"Split", "axis num_outputs", split},
    {"Squeeze", "", squeeze, sameElements<squeeze>},
    {"Tile", "", tile},
    {"Transpose", "perm", transpose},
    {"Trilu", "upper", trilu},
    {"Unsqueeze", "", unsqueeze, sameElements<unsqueeze>}};

Span<OpInfo> onnx::shapeOps() { return Ops; }
