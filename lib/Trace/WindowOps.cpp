//===- WindowOps.cpp - Pooling and convolution ----------------------------===//
#include "OpTable.h"
#include "weft/Support/Limits.h"
#include "weft/Trace/Scalar.h"

using namespace weft;
using namespace weft::trace;
using Padding = std::vector<Shape>;

namespace {
/// The windows along one axis.
struct WindowAxis {
  Expr Extent, Size, Stride, Before, After, Dilation, Count;

  Expr span() const { return (Size - 1) * Dilation + 1; }
  /// From the start of the first window to the end of the last.
  Expr reach() const { return (Count - 1) * Stride + span(); }
  bool isWithin(const Composer &C, const Expr &Low, const Expr &High) const {
    return C.proves(-Before - Low) && C.proves(High + Before - reach());
  }
};

/// The windows over the last axes of a tensor. There are none after a failure.
struct Windows : SmallVector<WindowAxis, 3> {
  Windows(Composer &C, ArrayRef<Expr> Extents, const Shape &Sizes,
          const Shape &Strides, const Padding &Pads, const Shape &Dilations,
          const std::optional<Shape> &Counts);

  /// \p Extents with \p Member of each axis in place of the last ones.
  Shape replace(ArrayRef<Expr> Extents, Expr WindowAxis::*Member) const {
    Shape Result(Extents.drop_back(size()));
    for (const WindowAxis &A : *this)
      Result.push_back(A.*Member);
    return Result;
  }
  /// Whether each element of a window can be a load of its own in the code.
  bool areSmall() const {
    constexpr int64_t MaxElements = 27;
    Expr Elements = 1;
    for (const WindowAxis &A : *this) {
      if (!A.Size.isConstant() || !A.Stride.isConstant())
        return false;
      Elements = Elements * A.Size;
    }
    return !Elements.overflowed() && Elements.constant() <= MaxElements;
  }
};
} // namespace

Windows::Windows(Composer &C, ArrayRef<Expr> Extents, const Shape &Sizes,
                 const Shape &Strides, const Padding &Pads,
                 const Shape &Dilations, const std::optional<Shape> &Counts) {
  size_t Rank = Sizes.size();
  if (!Rank || Rank > Extents.size())
    C.fail("a window needs from 1 to " + Twine(Extents.size()) + " axes");
  for (size_t Given : {Strides.size(), Pads.size(), Dilations.size(),
                       Counts ? Counts->size() : Rank})
    if (Given != 1 && Given != Rank)
      C.fail("each list must have one item, or " + Twine(Rank));
  for (const Shape &Pair : Pads)
    if (Pair.empty() || Pair.size() > 2)
      C.fail("an item of 'padding' is an amount or [before, after]");
  auto RequirePositive = [&](const Expr &E, const char *Otherwise) {
    C.checkSize(E);
    if (!C.failed() && E.min() > limits::Elements)
      C.fail("a window is too large", ErrorCode::LimitExceeded);
    C.require(Condition::less(0, E), [&] { return Otherwise; });
  };
  for (size_t D = 0; D < Rank && !C.failed(); ++D) {
    const Shape &Pair = Pads[D % Pads.size()];
    WindowAxis A{Extents.take_back(Rank)[D],
                 Sizes[D],
                 Strides[D % Strides.size()],
                 Pair.front(),
                 Pair.back(),
                 Dilations[D % Dilations.size()]};
    for (const Expr &E : {A.Size, A.Stride, A.Dilation})
      RequirePositive(E, "sizes, strides and dilations must be positive");
    if (C.failed())
      break;
    A.Count = Counts
                  ? (*Counts)[D % Counts->size()]
                  : (A.Extent + A.Before + A.After - A.span()) / A.Stride + 1;
    RequirePositive(A.Count, "no window fits the padded axis");
    C.checkSize(A.reach() + A.Extent - A.Before + A.After);
    push_back(std::move(A));
  }
  if (C.failed())
    clear();
}

/// \p X, padded or cut to what the windows cover.
static Tensor cover(Composer &C, const Tensor &X, const Windows &W,
                    const Operand &Fill) {
  Node N{Op::Pad, X.Type, X.Extents, {X.Id, C.convert(Fill, X.Type, {}).Id}};
  N.Offsets.resize(X.rank());
  for (auto [D, A] :
       llvm::zip(llvm::seq<size_t>(X.rank() - W.size(), X.rank()), W)) {
    N.Offsets[D] = A.Before;
    N.Extents[D] = A.reach();
  }
  bool Moves = llvm::any_of(N.Offsets, [](const Expr &E) { return E != 0; });
  return Moves || N.Extents != X.Extents ? C.add(std::move(N)) : X;
}

static Tensor permute(Composer &C, const Tensor &X, const AxisList &Axes) {
  return llvm::is_sorted(Axes) ? X : transpose(C, X, Axes);
}

/// The position on axis \p D of each element of each window.
static Tensor positions(Composer &C, const Windows &W, unsigned D) {
  const WindowAxis &A = W[D];
  unsigned Rank = 2 * W.size();
  return C.apply(
      Op::Add, {C.ramp(A.Count, DType::I64, A.Stride, -A.Before, D, Rank),
                C.ramp(A.Size, DType::I64, A.Dilation, 0, W.size() + D, Rank)});
}

/// \p Terms, with \p Fill for each element of a window that is padding.
static Tensor fillPadding(Composer &C, Tensor Terms, const Windows &W,
                          const Operand &Fill) {
  for (auto [D, A] : llvm::enumerate(W)) {
    if (A.isWithin(C, 0, A.Extent))
      continue;
    Tensor At = positions(C, W, D);
    Tensor Inside = C.apply(Op::And, {C.apply(Op::LessEqual, {0, At}),
                                      C.apply(Op::Less, {At, A.Extent})});
    Terms = C.where(Inside, Terms, C.convert(Fill, Terms.Type, {}));
  }
  return Terms;
}

/// The axes that count the windows, and after them those of one window.
static Tensor unfold(Composer &C, const Tensor &X, const Windows &W,
                     const Operand &Fill) {
  unsigned First = X.rank() - W.size();
  Shape Extents = W.replace(X.Extents, &WindowAxis::Count);
  for (const WindowAxis &A : W)
    Extents.push_back(A.Size);

  // Windows that do not overlap are a view, which fuses with anything.
  auto IsView = [](const WindowAxis &A) {
    return A.Size == 1
               ? A.Stride.isConstant()
               : A.Dilation == 1 && (A.Count == 1 || A.Stride == A.Size);
  };
  if (llvm::all_of(W, IsView)) {
    Tensor Y = cover(C, X, W, Fill);
    Shape Split(Extents.begin(), Extents.begin() + First);
    AxisList Order = axisRange(0, Extents.size());
    for (auto [D, A] : llvm::enumerate(W)) {
      if (A.Size == 1 && A.Stride != 1)
        Y = C.sliceAxis(Y, First + D, 0, A.Count, A.Stride.constant());
      Order[First + D] = Split.size();
      Order[X.rank() + D] = Split.size() + 1;
      Split.append({A.Count, A.Size});
    }
    return permute(C, C.reshape(Y, Split), Order);
  }

  Node N{Op::Gather, X.Type, Extents, {X.Id}, axisRange(0, First)};
  for (unsigned D = 0; D < W.size(); ++D) {
    N.Axes.push_back(-1);
    N.Operands.push_back(C.expand(positions(C, W, D), Extents).Id);
  }
  // A gather reads 0 outside its operand.
  Tensor Terms = C.add(std::move(N));
  bool IsZero = Fill.Kind == Argument::Integer && Fill.Number == 0;
  return IsZero ? Terms : fillPadding(C, Terms, W, Fill);
}

/// Visits each place in a small window, with the element that every window has
/// there. Places count the elements that a window spans, in row-major order.
static void
forEachPlace(Composer &C, const Tensor &X, const Windows &W,
             const Operand &Fill,
             llvm::function_ref<void(const Expr &, const Tensor &)> Visit) {
  Tensor Covered = cover(C, X, W, Fill);
  Shape Sizes = W.replace(Shape(W.size()), &WindowAxis::Size);
  Shape Extents = W.replace(X.Extents, &WindowAxis::Count);
  for (int64_t I = 0; I < product(Sizes).constant(); ++I) {
    Shape Offsets(X.rank() - W.size());
    AxisList Steps(Offsets.size(), 1);
    Expr Place;
    for (auto [A, Digit] : llvm::zip_equal(W, unflatten(I, Sizes))) {
      Offsets.push_back(Digit * A.Dilation);
      Steps.push_back(A.Stride.constant());
      Place = Place * A.span() + Offsets.back();
    }
    Visit(Place, C.slice(Covered, Offsets, Steps, Extents));
  }
}

static Tensor windows(Composer &C, Tensor X, Shape Sizes, Shape Strides,
                      Padding Pads, Shape Dilations,
                      std::optional<Shape> Counts, Operand Fill) {
  if (Fill.Kind == Argument::Tensor && C[Fill.Value].rank())
    C.fail("'fill_value' must have rank 0");
  Windows W(C, X.Extents, Sizes, Strides, Pads, Dilations, Counts);
  return C.failed() ? X : unfold(C, X, W, Fill);
}

static Tensor sumPool(Composer &C, Tensor X, Shape Sizes, Shape Strides,
                      Padding Pads, Shape Dilations,
                      std::optional<Shape> Counts,
                      std::optional<DType> Wanted) {
  DType Type = Wanted.value_or(X.Type);
  if (!isFloat(X.Type) || !isFloat(Type))
    C.fail("only floats can be pooled by their sum");
  Windows W(C, X.Extents, Sizes, Strides, Pads, Dilations, Counts);
  if (C.failed())
    return X;
  if (!W.areSmall()) {
    Tensor Terms = C.cast(unfold(C, X, W, 0), computeType(Type));
    return C.reduce(Combiner::Sum, Terms, axisRange(X.rank(), Terms.rank()),
                    /*KeepDims=*/false, Type);
  }
  std::optional<Tensor> Sum;
  forEachPlace(C, X, W, 0, [&](const Expr &, const Tensor &Element) {
    Tensor Term = C.cast(Element, computeType(Type));
    Sum = Sum ? C.apply(Op::Add, {*Sum, Term}) : Term;
  });
  return C.cast(*Sum, Type);
}

/// How many of each window's elements lie before \p Position, along axis \p D.
static Tensor countBefore(Composer &C, const Windows &W, unsigned D,
                          const Expr &Position, DType Type) {
  const WindowAxis &A = W[D];
  Tensor Count = C.ramp(A.Count, Type, -A.Stride,
                        Position + A.Before + A.Dilation - 1, D, W.size());
  Count = C.apply(Op::Maximum, {Count, 0});
  if (A.Dilation != 1)
    Count = C.apply(Op::FloorDiv, {Count, A.Dilation});
  return C.apply(Op::Minimum, {Count, A.Size});
}

static Operand maxPool(Composer &C, Tensor X, Shape Sizes, Shape Strides,
                       Padding Pads, Shape Dilations,
                       std::optional<Shape> Counts) {
  Windows W(C, X.Extents, Sizes, Strides, Pads, Dilations, Counts);
  if (C.failed())
    return {};
  Tensor Best = C.constant(identityBits(Combiner::Max, 0, X.Type), X.Type);
  Tensor Place = C.convert(0, DType::I32, {});
  auto AppendDigit = [&](const WindowAxis &A, const Tensor &Digit) {
    Place = C.apply(Op::Add, {C.apply(Op::Mul, {Place, A.span()}),
                              C.apply(Op::Mul, {Digit, A.Dilation})});
  };

  if (!W.areSmall()) {
    Tensor Terms = unfold(C, X, W, Best);
    for (auto [D, A] : llvm::enumerate(W))
      AppendDigit(A, C.iota(A.Size, DType::I32, D, W.size()));
    // Padding loses a tie, as the lowest index wins.
    Tensor Places =
        C.expand(fillPadding(C, Place, W, INT32_MAX), Terms.Extents);
    AxisList Over = axisRange(X.rank(), Terms.rank());
    return listOf({C.reduce(Combiner::Max, Terms, Over, false, X.Type),
                   C.reduce(Combiner::ArgMax, {Terms, Places}, Over, false,
                            DType::I32, 1)});
  }

  // Until a greater one comes, the maximum is the first that is not padding.
  for (auto [D, A] : llvm::enumerate(W))
    AppendDigit(A, countBefore(C, W, D, 0, DType::I32));
  forEachPlace(C, X, W, Operand(Best), [&](const Expr &Here, const Tensor &Y) {
    Tensor Wins = C.apply(
        Op::Or, {C.apply(Op::Less, {Best, Y}), C.apply(Op::NotEqual, {Y, Y})});
    Place = C.where(Wins, C.convert(Here, DType::I32, {}), Place);
    Best = C.apply(Op::Maximum, {Best, Y});
  });
  return listOf({Best, Place});
}

static Tensor windowCounts(Composer &C, Shape Extents, Shape Sizes,
                           Shape Strides, Padding Pads, Shape Dilations,
                           std::optional<Shape> Counts, bool Padded) {
  Windows W(C, Extents, Sizes, Strides, Pads, Dilations, Counts);
  Operand Total = 1;
  for (auto [D, A] : llvm::enumerate(W)) {
    Expr Low = Padded ? -A.Before : 0, High = A.Extent + (Padded ? A.After : 0);
    Operand Count = A.Size;
    if (!A.isWithin(C, Low, High))
      Count = C.apply(Op::Sub, {countBefore(C, W, D, High, DType::I64),
                                countBefore(C, W, D, Low, DType::I64)});
    Total = C.evaluate(Op::Mul, {Total, Count});
  }
  return C.convert(Total, DType::I64,
                   W.replace(Shape(W.size()), &WindowAxis::Count));
}

static Tensor convolution(Composer &C, Tensor X, Tensor Weight, Shape Strides,
                          Padding Pads, Shape Dilations, Expr Groups,
                          std::optional<DType> Type) {
  auto Misfit = [&] {
    return "weights of shape " + shapeText(Weight.Extents) + " in " +
           Groups.str() + " groups do not fit shape " + shapeText(X.Extents);
  };
  if (X.rank() < 3 || Weight.rank() != X.rank() || Groups.max() < 1)
    return C.reject(Misfit());
  Expr Batch = X.Extents[0], Outputs = Weight.Extents[0],
       Inputs = Weight.Extents[1];
  C.require(Condition::less(0, Groups), Misfit);
  C.require(Condition::equal(X.Extents[1], Inputs * Groups), Misfit);
  C.require(Condition::equal(Outputs % Groups, 0), Misfit);
  Shape Sizes(ArrayRef(Weight.Extents).drop_front(2));
  Windows W(C, X.Extents, Sizes, Strides, Pads, Dilations, std::nullopt);
  if (C.failed())
    return X;

  // Each window becomes a column, so the product has the channels outermost.
  Tensor Columns = unfold(C, X, W, 0);
  AxisList Order = axisRange(0, Columns.rank());
  std::rotate(Order.begin() + 2, Order.begin() + X.rank(), Order.end());
  Shape Extents = W.replace(X.Extents, &WindowAxis::Count);
  Expr Depth = Inputs * product(Sizes),
       Points = product(ArrayRef(Extents).drop_front(2));
  Columns =
      C.reshape(permute(C, Columns, Order), {Batch, Groups, Depth, Points});
  Weight = C.reshape(Weight, {Groups, Outputs / Groups, Depth});
  Extents[1] = Outputs;
  return C.reshape(matmul(C, Weight, Columns, Type), Extents);
}

static constexpr OpInfo Ops[] = {
    {"windows",
     "a, size, stride=1, padding=0, dilation=1, counts=none, fill_value=0",
     "Windows over as many last axes as `size` has items. Those axes then "
     "count the windows, and a window's own follow. The other lists have one "
     "item, or one for each axis. An item of `padding` may be `[before, "
     "after]`. By default, `counts` is as many as fit",
     rule<windows>},
    {"sum_pool",
     "a, size, stride=1, padding=0, dilation=1, counts=none, dtype=none",
     "The sum of each window of floats", rule<sumPool>},
    {"max_pool", "a, size, stride=1, padding=0, dilation=1, counts=none",
     "The list of each window's maximum and its place, an `i32`. That is the "
     "row-major position, among all that the window spans, of a NaN or else of "
     "the first maximum",
     rule<maxPool>},
    {"window_counts",
     "shape, size, stride=1, padding=0, dilation=1, counts=none, padded=false",
     "How many elements of each window lie within `shape`, or with "
     "`padded=true` within its padding too: the divisor of an average",
     rule<windowCounts>},
    {"convolution",
     "x, weight, stride=1, padding=0, dilation=1, groups=1, dtype=none",
     "A `matmul` of `weight[outputs, channels / groups, size...]` with the "
     "windows of `x[batch, channels, ...]`",
     rule<convolution>}};

ArrayRef<OpInfo> trace::windowOps() { return Ops; }
