//===- ImageOps.cpp - Convolution, pooling and resampling -----------------===//
#include "OpTable.h"
#include <bit>
#include <cmath>

using namespace weft;
using namespace weft::onnx;

namespace {
/// A node's windows over the axes of input 0 from the third on.
struct Windows {
  Shape Sizes, Counts;
  Integers Strides, Dilations;
  std::vector<Shape> Padding;

  Windows(Tracer &T, Shape Kernel);
  /// Those of a pooling op.
  explicit Windows(Tracer &T)
      : Windows(T, Value(T->integers("kernel_shape")).items()) {}
  Size span(size_t D) const { return (Sizes[D] - 1) * Dilations.at(D) + 1; }
  Value apply(const char *Name, const Value &X) const {
    return Value::op(Name, {X, Sizes, Strides, Padding, Dilations, Counts});
  }
};
} // namespace

Windows::Windows(Tracer &T, Shape Kernel)
    : Sizes(std::move(Kernel)),
      Strides(T->integers("strides", Integers(Sizes.size(), 1))),
      Dilations(T->integers("dilations", Integers(Sizes.size(), 1))) {
  Shape Extents = T.shape(T[0]);
  size_t Rank = Sizes.size();
  if (Extents.size() != Rank + 2)
    throw Failure("the window does not have the rank of the image");
  std::string Mode = T->text("auto_pad", "NOTSET");
  Integers Pads(2 * Rank, 0);
  if (Mode == "NOTSET")
    Pads = T->integers("pads", Pads);
  for (size_t D = 0; D < Rank; ++D) {
    Size Extent = Extents[D + 2], Before = Pads.at(D),
         After = Pads.at(Rank + D);
    int64_t Stride = Strides.at(D);
    if (Mode.starts_with("SAME")) {
      Size Last = (ceilDivide(Extent, Stride) - 1) * Stride;
      Size Total = maximum(Last + span(D) - Extent, 0);
      Before = floorDivide(Total + int(Mode == "SAME_LOWER"), 2);
      After = Total - Before;
    }
    Size Slack = Extent + Before + After - span(D);
    // Even when rounding up, no window starts in the padding at the end.
    Counts.push_back(T->integer("ceil_mode", 0)
                         ? minimum(ceilDivide(Slack, Stride) + 1,
                                   ceilDivide(Extent + Before, Stride))
                         : floorDivide(Slack, Stride) + 1);
    Padding.push_back({Before, After});
  }
}

static Windows windowsOfWeights(Tracer &T) {
  Shape Extents = T.shape(T[1]);
  if (Extents.size() < 3)
    throw Failure("the weights have no window");
  return Windows(T, {Extents.begin() + 2, Extents.end()});
}

static Tensor withBias(Tracer &T, const Tensor &Y) {
  return T.has(2) ? Y + along(T[2], 1, T.rank(Y)) : Y;
}

static Value conv(Tracer &T) {
  Windows W = windowsOfWeights(T);
  return withBias(T, convolution(T[0], T[1], W.Strides, W.Padding, W.Dilations,
                                 T->integer("group", 1)));
}

static Value convInteger(Tracer &T) {
  Windows W = windowsOfWeights(T);
  auto Centered = [&](size_t I) {
    Tensor X = astype(T[I], DType::I32);
    return T.has(I + 2) ? X - along(astype(T[I + 2], DType::I32), 0, T.rank(X))
                        : X;
  };
  return convolution(Centered(0), Centered(1), W.Strides, W.Padding,
                     W.Dilations, T->integer("group", 1));
}

/// A convolution by the mirrored weights, with zeros between the pixels.
static Value convTranspose(Tracer &T) {
  Windows W = windowsOfWeights(T);
  size_t Rank = W.Sizes.size();
  Integers Extra = T->integers("output_padding", Integers(Rank, 0));
  Tensor X = T[0];
  for (size_t D = 0; D < Rank; ++D) {
    Shape Extents = T.shape(X);
    Extents[D + 2] = Extents[D + 2] * W.Strides[D];
    std::vector<Integers> Gaps(Rank + 3, {0, 0});
    Gaps[D + 3][1] = W.Strides[D] - 1;
    X = reshape(pad(expandDims(X, D + 3), Gaps), Extents);
    W.Padding[D] = {W.span(D) - 1 - W.Padding[D][0],
                    W.span(D) - W.Strides[D] - W.Padding[D][1] + Extra.at(D)};
  }
  Shape S = T.shape(T[1]);
  int64_t Groups = T->integer("group", 1);
  Size Inputs = floorDivide(S[0], Groups), Outputs = S[1];
  Tensor Weights = reshape(flip(T[1], axesBetween(2, Rank + 2)),
                           {Groups, Inputs, Outputs, productOf(S, 2)});
  S[0] = Outputs * Groups;
  S[1] = Inputs;
  Weights = reshape(swapaxes(Weights, 1, 2), S);
  return withBias(T,
                  convolution(X, Weights, 1, W.Padding, W.Dilations, Groups));
}

// Pooling

static Value maxPool(Tracer &T) {
  Windows W(T);
  Value Pooled = W.apply("max_pool", T[0]);
  if (!T->output(1))
    return {Pooled.item(0), Pooled.item(1)};
  // ONNX's indices count the elements of the whole input.
  Shape Extents = T.shape(T[0]);
  size_t Rank = Extents.size();
  Tensor Place = astype(Pooled.item(1), DType::I64);
  Value Index = 0;
  for (size_t D = Rank; D--;) {
    Tensor At = along(arange(D < 2 ? Extents[D] : W.Counts[D - 2]), D, Rank);
    if (D >= 2) {
      At = At * W.Strides[D - 2] - W.Padding[D - 2][0] + Place % W.span(D - 2);
      Place = floorDivide(Place, W.span(D - 2));
    }
    Index = Index + At * productOf(Extents, D + 1);
  }
  return {Pooled.item(0), Index};
}

static Value averagePool(Tracer &T) {
  Windows W(T);
  return W.apply("sum_pool", widen(T[0])) /
         windowCounts(T.shape(T[0]), W.Sizes, W.Strides, W.Padding, W.Dilations,
                      W.Counts, bool(T->integer("count_include_pad", 0)));
}

static Value lpPool(Tracer &T) {
  int64_t P = T->integer("p", 2);
  return power(Windows(T).apply("sum_pool", power(abs(widen(T[0])), P)),
               1.0 / P);
}

static const char *declineRoundingUp(const Node &N) {
  return N.integer("ceil_mode", 0) && N.text("auto_pad", "NOTSET") != "NOTSET"
             ? "ONNX and ONNX Runtime differ on 'ceil_mode' with 'auto_pad'"
             : nullptr;
}

static const char *declineAveragePool(const Node &N) {
  if (N.Version < 19 && N.integer("ceil_mode", 0) &&
      N.integer("count_include_pad", 0))
    return "before opset 19, ONNX Runtime counts what lies past the padding";
  return declineRoundingUp(N);
}

template <OpName Name> static Value globalPool(Tracer &T) {
  return Value::op(Name.Text, {T[0], axesBetween(2, T.rank(T[0])), true});
}

static Value localResponseNorm(Tracer &T) {
  int64_t Length = T->integer("size");
  Tensor X = widen(T[0]);
  std::vector<Integers> Padding(1, {(Length - 1) / 2, Length / 2});
  Tensor Sums = sumPool(moveaxis(X * X, 1, -1), Length, 1, Padding);
  return X / power(moveaxis(Sums, -1, 1) * (T->real("alpha", 1e-4f) / Length) +
                       T->real("bias", 1),
                   T->real("beta", 0.75));
}

// Resampling

/// Where in an axis of \p From pixels each of \p To new ones lies. The last bit
/// can choose the pixel, so this rounds where ONNX Runtime's kernel does.
static Tensor sourcePlaces(Tracer &T, const Size &From, const Size &To,
                           const Value &Scale) {
  std::string Mode = T->text("coordinate_transformation_mode", "half_pixel");
  Tensor X = astype(arange(To), DType::F32);
  if (Mode == "asymmetric")
    return X / Scale;
  if (Mode != "half_pixel" && T.equal(To, 1))
    return X;
  if (Mode == "align_corners")
    return X * size(From - 1, DType::F32) / size(To - 1, DType::F32);
  return (X + 0.5) / Scale - 0.5;
}

/// The pixel that the attribute `nearest_mode` picks for each of \p Places.
static Tensor nearestPixels(Tracer &T, const Tensor &Places) {
  std::string Rounding = T->text("nearest_mode", "round_prefer_floor");
  Tensor Below = floor(Places), Part = Places - Below;
  Tensor At = Rounding == "floor"               ? Below
              : Rounding == "ceil"              ? ceil(Places)
              : Rounding == "round_prefer_ceil" ? Below + (Part >= 0.5)
                                                : Below + (Part > 0.5);
  return astype(At, DType::I64);
}

static Tensor resizeAxis(Tracer &T, const Tensor &X, size_t Axis,
                         const Tensor &Places) {
  std::string Mode = T->text("mode", "nearest");
  bool Picks = Mode == "nearest";
  std::vector<Value> List(Axis, std::nullopt);
  List.push_back(
      along(Picks ? nearestPixels(T, Places) : Places, Axis, T.rank(X)));
  return interpolate(Picks ? X : widen(X), List, Mode.c_str(),
                     T->integer("exclude_outside", 0) ? "exclude" : "clamp",
                     T->real("cubic_coeff_a", -0.75));
}

static Value resize(Tracer &T) {
  enum { Scales = 2, Sizes };
  Tensor X = T[0];
  Shape Extents = T.shape(X);
  Integers Axes = T->integers("axes", axesBetween(0, Extents.size()));
  bool BySize = T.has(Sizes) && !T.sizes(Sizes).empty();
  if (T.sizes(BySize ? Sizes : Scales).size() != Axes.size())
    throw Failure("there must be a size or a scale for each axis");
  for (size_t I = 0; I < Axes.size(); ++I) {
    size_t Axis = axisIn(Axes[I], Extents.size());
    Size From = Extents[Axis];
    if (BySize) {
      Size To = T.sizes(Sizes)[I];
      Tensor Scale = size(To, DType::F32) / size(From, DType::F32);
      if (!T.equal(From, To))
        X = resizeAxis(T, X, Axis, sourcePlaces(T, From, To, Scale));
      continue;
    }
    double Scale = T.reals(Scales)[I];
    if (!(Scale > 0 && Scale < 0x1p24))
      throw Failure("a scale is not positive, or is too large");
    // Scales such as 2 and 0.5 keep the extent symbolic.
    constexpr int Fraction = 16;
    Size To = Scale * Fraction == std::floor(Scale * Fraction)
                  ? floorDivide(From * int64_t(Scale * Fraction), Fraction)
                  : int64_t(float(Scale) * float(T.fix(From)));
    if (Scale != 1)
      X = resizeAxis(T, X, Axis, sourcePlaces(T, From, To, Scale));
  }
  return X;
}

static const char *declineResize(const Node &N) {
  if (N.text("mode", "nearest") != "nearest" && !isFloat(N.input(0)->Type))
    return "it interpolates integers";
  if (N.text("coordinate_transformation_mode", "") != "align_corners" ||
      N.input(3))
    return nullptr;
  auto IsWhole = [](int64_t Bits) {
    return std::fmod(std::bit_cast<double>(Bits), 1) == 0;
  };
  const Variable *Scales = N.input(2);
  return Scales && Scales->Elements &&
                 std::ranges::all_of(*Scales->Elements, IsWhole)
             ? nullptr
             : "ONNX and ONNX Runtime align corners differently under a "
               "fractional scale";
}

/// Before opset 20, the modes were called bilinear and bicubic.
static std::string gridMode(const std::string &Mode) {
  return Mode.substr(Mode.starts_with("bi") ? 2 : 0);
}

static Value gridSample(Tracer &T) {
  Shape Extents = T.shape(T[0]), Grid = T.shape(T[1]);
  size_t Rank = Extents.size();
  if (Rank < 3 || Grid.size() != Rank || !T.equal(Grid[0], Extents[0]) ||
      !T.equal(Grid.back(), Rank - 2))
    throw Failure("the grid does not fit the image");
  std::string Mode = gridMode(T->text("mode", "linear")),
              Padding = T->text("padding_mode", "zeros");
  bool Corners = T->integer("align_corners", 0);
  // The grid lists a point's coordinates from the last axis to the first.
  Value Coordinates = split(moveaxis(widen(T[1]), -1, 1), Rank - 2, 1);
  std::vector<Value> Places(2, std::nullopt);
  for (size_t D = 2; D < Rank; ++D) {
    Tensor Shifted = Coordinates.item(Rank - 1 - D) + 1;
    Tensor Place = Corners ? Shifted * 0.5 * (Extents[D] - 1)
                           : (Shifted * Extents[D] - 1) * 0.5;
    // ONNX breaks a tie before it reflects the place.
    Places.push_back(Mode == "nearest" ? rint(Place) : Place);
  }
  return interpolate(T[0], Places, Mode.c_str(),
                     Padding == "zeros"    ? "zero"
                     : Padding == "border" ? "border"
                     : Corners             ? "reflect"
                                           : "symmetric");
}

static const char *declineGridSample(const Node &N) {
  std::string Mode = gridMode(N.text("mode", "linear"));
  if (Mode != "nearest" && !isFloat(N.input(0)->Type))
    return "it interpolates integers";
  return Mode == "cubic" && N.text("padding_mode", "zeros") == "border"
             ? "ONNX and ONNX Runtime differ on cubic samples past the border"
             : nullptr;
}

#define WEFT_WINDOWS                                                           \
  "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads "   \
  "strides "

static constexpr OpInfo Ops[] = {
    {"AveragePool", WEFT_WINDOWS "ceil_mode count_include_pad", averagePool,
     nullptr, declineAveragePool},
    {"Conv", WEFT_WINDOWS "group", conv},
    {"ConvInteger", WEFT_WINDOWS "group", convInteger},
    {"ConvTranspose",
     "auto_pad=NOTSET|VALID dilations group kernel_shape output_padding pads "
     "strides",
     convTranspose},
    {"GlobalAveragePool", "", globalPool<"mean">},
    {"GlobalMaxPool", "", globalPool<"max">},
    {"GridSample",
     "align_corners mode=nearest|linear|cubic|bilinear|bicubic "
     "padding_mode=zeros|border|reflection",
     gridSample, nullptr, declineGridSample},
    {"LpPool", WEFT_WINDOWS "ceil_mode p", lpPool, nullptr, declineRoundingUp},
    {"LRN", "alpha beta bias size", localResponseNorm},
    {"MaxPool", WEFT_WINDOWS "ceil_mode storage_order=0", maxPool, nullptr,
     declineRoundingUp},
    {"Resize",
     "antialias=0 axes coordinate_transformation_mode=half_pixel|"
     "pytorch_half_pixel|align_corners|asymmetric cubic_coeff_a "
     "exclude_outside extrapolation_value keep_aspect_ratio_policy=stretch "
     "mode=nearest|linear|cubic "
     "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil",
     resize, nullptr, declineResize}};

Span<OpInfo> onnx::imageOps() { return Ops; }
