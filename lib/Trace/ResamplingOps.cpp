//===- ResamplingOps.cpp - Values between the elements of a tensor --------===//
// A sample is a weighted sum of taps. A tap with a weight of zero still counts,
// so an infinite element spreads as it does in the hosts' own kernels.
#include "OpTable.h"

using namespace weft;
using namespace weft::trace;
using PlaceList = std::vector<std::optional<Tensor>>;

namespace {
// These are in the order of SamplingModes and SamplingEdges.
enum class Mode { Nearest, Linear, Cubic };
enum class Edge { Clamp, Exclude, Zero, Border, Reflect, Symmetric };

/// The elements of one axis that each sample takes.
struct Taps {
  /// A position outside the axis stands for a zero.
  std::vector<Tensor> Positions;
  /// One for each position, or none if the only tap is taken as it is.
  std::vector<Tensor> Weights;
};

/// How a tensor is sampled. It has no taps after a failure.
class Sampling {
public:
  Sampling(Composer &C, DType Elements, ArrayRef<Expr> Source,
           const PlaceList &Places, StringRef ModeName, StringRef EdgeName,
           const std::optional<Operand> &CubicSlope);

  Shape Extents; ///< Of the samples.
  AxisList Axes; ///< As in a Gather node.
  DType Type;    ///< In which taps are weighed and summed.
  std::vector<Taps> Sampled;

private:
  Tensor fold(Tensor Place, const Expr &Extent) const;
  Tensor position(const Tensor &Whole, const Expr &Extent) const;
  std::vector<Tensor> weights(const Tensor &Part) const;
  Taps taps(Tensor Place, const Expr &Extent) const;

  Composer &C;
  Mode Kind;
  Edge Outside;
  double Slope = -0.75;
};
} // namespace

Sampling::Sampling(Composer &C, DType Elements, ArrayRef<Expr> Source,
                   const PlaceList &Places, StringRef ModeName,
                   StringRef EdgeName, const std::optional<Operand> &CubicSlope)
    : Extents(Source.size(), 1), Axes(axisRange(0, Source.size())),
      Type(computeType(Elements)), C(C),
      Kind(Mode(choose(C, "mode", ModeName, SamplingModes))),
      Outside(Edge(choose(C, "edge", EdgeName, SamplingEdges))) {
  if (CubicSlope && !CubicSlope->constant())
    C.fail("'slope' must be a constant");
  else if (CubicSlope)
    Slope = *CubicSlope->constant();
  size_t Count = 0;
  for (const std::optional<Tensor> &Place : Places) {
    if (!Place)
      continue;
    ++Count;
    if (Kind != Mode::Nearest && !(isFloat(Elements) && isFloat(Place->Type)))
      C.fail("only the mode 'nearest' takes other types than floats");
    Extents = C.broadcastShapes(Extents, Place->Extents);
  }
  if (std::max(Places.size(), Extents.size()) > Source.size())
    C.fail("'places' has more items or axes than shape " + shapeText(Source));
  // Each axis multiplies the taps, and each tap is a load in the code.
  constexpr size_t MaxAxes = 6;
  if (Kind != Mode::Nearest && Count > MaxAxes)
    C.fail("at most " + Twine(MaxAxes) + " axes can be blended at once",
           ErrorCode::LimitExceeded);
  if (C.failed())
    return;
  for (auto [D, Extent] : llvm::enumerate(Source))
    if (D < Places.size() && Places[D]) {
      Axes[D] = -1;
      Sampled.push_back(taps(*Places[D], Extent));
    } else {
      Extents[D] = Extent;
    }
}

/// Brings \p Place into the axis, if the edge says so. NaN then becomes 0.
Tensor Sampling::fold(Tensor Place, const Expr &Extent) const {
  if (Outside < Edge::Border)
    return Place;
  if (Outside != Edge::Border) {
    // The mirrors stand on the outer elements, or half an element beyond them.
    bool Beyond = Outside == Edge::Symmetric;
    Expr Period = Extent * 2 - (Beyond ? 0 : 2);
    if (Beyond)
      Place = C.apply(Op::Add, {Place, 0.5});
    Tensor Phase = C.apply(Op::Fmod, {C.apply(Op::Abs, {Place}), Period});
    Place = C.apply(Op::Minimum, {Phase, C.apply(Op::Sub, {Period, Phase})});
    if (Beyond)
      Place = C.apply(Op::Sub, {Place, 0.5});
  }
  Place = C.where(C.apply(Op::Less, {0, Place}), Place, 0);
  return C.apply(Op::Minimum, {Place, Extent - 1});
}

/// The position that a tap at the whole number \p Whole reads.
Tensor Sampling::position(const Tensor &Whole, const Expr &Extent) const {
  // A cast alone would turn NaN into 0, which is inside.
  if (Outside == Edge::Zero)
    return C.cast(C.where(C.apply(Op::LessEqual, {0, Whole}), Whole, -1),
                  DType::I64);
  Tensor At = C.cast(Whole, DType::I64);
  if (Outside > Edge::Zero)
    return At;
  // A clamp of integers proves to the lowering that the load needs no check.
  return C.apply(Op::Minimum, {C.apply(Op::Maximum, {At, 0}), Extent - 1});
}

/// The weights for a place that lies \p Part past an element.
std::vector<Tensor> Sampling::weights(const Tensor &Part) const {
  Tensor Rest = C.apply(Op::Sub, {1, Part});
  if (Kind == Mode::Linear)
    return {Rest, Part};
  // These are the two pieces of Keys's kernel, as functions of the distance.
  auto Horner = [&](const Tensor &Sum, const Tensor &Distance, double Next) {
    return C.apply(Op::Add, {C.apply(Op::Mul, {Sum, Distance}), Next});
  };
  auto Near = [&](const Tensor &Distance) {
    Tensor Sum = C.apply(Op::Fma, {Distance, Slope + 2, -Slope - 3});
    return Horner(C.apply(Op::Mul, {Sum, Distance}), Distance, 1);
  };
  auto Far = [&](const Tensor &Distance) {
    Tensor Sum = C.apply(Op::Fma, {Distance, Slope, -5 * Slope});
    return Horner(Horner(Sum, Distance, 8 * Slope), Distance, -4 * Slope);
  };
  return {Far(C.apply(Op::Add, {Part, 1})), Near(Part), Near(Rest),
          Far(C.apply(Op::Sub, {2, Part}))};
}

Taps Sampling::taps(Tensor Place, const Expr &Extent) const {
  Place =
      C.cast(Place, isFloat(Place.Type) ? computeType(Place.Type) : DType::I64);
  // A cubic sample near the edge has taps outside it even if its place has not.
  bool FoldsTaps = Kind == Mode::Cubic;
  if (!FoldsTaps)
    Place = fold(Place, Extent);
  if (Kind == Mode::Nearest)
    return {{position(C.apply(Op::Rint, {Place}), Extent)}};

  Tensor Floor = C.apply(Op::Floor, {Place});
  Taps T{{}, weights(C.cast(C.apply(Op::Sub, {Place, Floor}), Type))};
  int Step = Kind == Mode::Cubic ? -1 : 0;
  std::optional<Tensor> Mass;
  for (Tensor &Weight : T.Weights) {
    Tensor Whole = Step ? C.apply(Op::Add, {Floor, Step}) : Floor;
    ++Step;
    Tensor At = position(FoldsTaps ? fold(Whole, Extent) : Whole, Extent);
    T.Positions.push_back(At);
    if (Outside == Edge::Exclude) {
      Weight = C.where(C.apply(Op::Equal, {At, C.cast(Whole, DType::I64)}),
                       Weight, 0);
      Mass = Mass ? C.apply(Op::Add, {*Mass, Weight}) : Weight;
    }
  }
  if (Mass)
    for (Tensor &Weight : T.Weights)
      Weight = C.apply(Op::Mul, {Weight, C.apply(Op::Div, {1, *Mass})});
  return T;
}

/// The weighted sum over the taps of \p Rest. \p Read is a gather that has the
/// positions on the sampled axes before those.
static Tensor blend(Composer &C, const Node &Read, ArrayRef<Taps> Rest) {
  if (Rest.empty())
    return C.add(Read);
  const Taps &T = Rest.front();
  std::optional<Tensor> Sum;
  for (auto [I, Position] : llvm::enumerate(T.Positions)) {
    Node Next = Read;
    Next.Operands.push_back(C.expand(Position, Read.Extents).Id);
    Tensor Term = blend(C, Next, Rest.drop_front());
    if (T.Weights.empty())
      return Term;
    Sum = Sum ? C.apply(Op::Fma, {Term, T.Weights[I], *Sum})
              : C.apply(Op::Mul, {Term, T.Weights[I]});
  }
  return *Sum;
}

static Tensor interpolate(Composer &C, Tensor X, PlaceList Places,
                          std::string ModeName, std::string EdgeName,
                          std::optional<Operand> Slope) {
  Sampling S(C, X.Type, X.Extents, Places, ModeName, EdgeName, Slope);
  if (C.failed() || S.Sampled.empty())
    return X;
  Tensor Source = S.Sampled[0].Weights.empty() ? X : C.cast(X, S.Type);
  Node Read{Op::Gather, Source.Type, S.Extents, {Source.Id}, S.Axes};
  return C.cast(blend(C, Read, S.Sampled), X.Type);
}

/// The transpose of blend(), where \p Write is a scatter without its updates.
///
/// Each tap gets a target of its own, so that one kernel does them all and
/// reads \p Shares once. Scatters into one target would each take a launch.
static Tensor spread(Composer &C, Node Write, const Tensor &Shares,
                     ArrayRef<Taps> Rest) {
  if (Rest.empty()) {
    Write.Operands.insert(Write.Operands.begin() + 1, Shares.Id);
    return C.add(std::move(Write));
  }
  const Taps &T = Rest.front();
  std::optional<Tensor> Sum;
  for (auto [I, Position] : llvm::enumerate(T.Positions)) {
    Node Next = Write;
    Next.Operands.push_back(C.expand(Position, Shares.Extents).Id);
    Tensor Term = spread(
        C, Next,
        T.Weights.empty() ? Shares : C.apply(Op::Mul, {Shares, T.Weights[I]}),
        Rest.drop_front());
    Sum = Sum ? C.apply(Op::Add, {*Sum, Term}) : Term;
  }
  return *Sum;
}

static Tensor splat(Composer &C, Tensor Values, PlaceList Places, Shape Extents,
                    std::string ModeName, std::string EdgeName,
                    std::optional<Operand> Slope) {
  if (!isFloat(Values.Type))
    C.fail("it takes floats, not " + nameOf(Values.Type));
  Sampling S(C, Values.Type, Extents, Places, ModeName, EdgeName, Slope);
  if (C.failed())
    return Values;
  if (S.Sampled.empty())
    return C.expand(Values, Extents);
  Node Write{
      Op::Scatter, S.Type, Extents, {C.convert(0, S.Type, Extents).Id}, S.Axes};
  return C.cast(
      spread(C, Write, C.convert(Values, S.Type, S.Extents), S.Sampled),
      Values.Type);
}

static constexpr OpInfo Ops[] = {
    {"interpolate", "a, places, mode=linear, edge=clamp, slope=none",
     "The values at fractional positions. `places` has a tensor or `none` for "
     "each leading axis. The tensors broadcast to the result, and give it the "
     "extents of their axes. The `mode` is `nearest` with ties to even, "
     "`linear`, or `cubic` with a `slope` of -0.75 by default. By the `edge`, "
     "a neighbour outside is the outer element (`clamp`), is left out of the "
     "mean (`exclude`) or is 0 (`zero`). The other edges first move a place, "
     "or each neighbour of a cubic one, into the axis: to its end (`border`), "
     "or by mirrors on the outer elements (`reflect`) or just past them "
     "(`symmetric`)",
     rule<interpolate>},
    {"splat", "values, places, shape, mode=linear, edge=clamp, slope=none",
     "The gradient of `interpolate` for an `a` of that shape: zeros, to which "
     "each value is added with the weights of its place",
     rule<splat>}};

ArrayRef<OpInfo> trace::resamplingOps() { return Ops; }
