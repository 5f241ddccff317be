//===- ShapeOps.cpp - Ops that move elements ------------------------------===//
#include "OpTable.h"
#include "weft/Support/Limits.h"

using namespace weft;
using namespace weft::trace;

// An op that is a primitive adds its node even where that changes nothing, so
// that every printed graph reads back.

static Tensor broadcastTo(Composer &C, Tensor X, Shape Extents) {
  return X.Extents == Extents ? C.add({Op::Broadcast, X.Type, Extents, {X.Id}})
                              : C.expand(X, Extents);
}

static Tensor reshape(Composer &C, Tensor X, Shape Extents) {
  auto Misfit = [&, Wanted = Extents] {
    return "cannot turn shape " + shapeText(X.Extents) + " into " +
           shapeText(Wanted);
  };
  Expr Total = product(X.Extents);
  if (auto *Open = llvm::find(Extents, Expr(-1)); Open != Extents.end()) {
    *Open = 1;
    if (llvm::is_contained(Extents, Expr(-1)))
      C.fail("only one extent can be -1");
    Expr Known = product(Extents);
    std::optional<Expr> Rest = exactDiv(Total, Known);
    if (!Rest)
      C.require(Condition::less(0, Known), Misfit);
    *Open = Rest ? *Rest : Total / Known;
  }
  // Extents that are required to be equal leave nothing to require here.
  auto Beyond1 = [&](const Shape &All) {
    return llvm::make_filter_range(All, [&](const Expr &E) {
      return E != 1 && !C.isRecorded(Condition::equal(E, 1));
    });
  };
  if (!llvm::equal(Beyond1(X.Extents), Beyond1(Extents),
                   [&](const Expr &A, const Expr &B) {
                     return A == B || C.isRecorded(Condition::equal(A, B));
                   }))
    C.require(Condition::equal(Total, product(Extents)), Misfit);
  return C.add({Op::Reshape, X.Type, Extents, {X.Id}});
}

static Tensor ravel(Composer &C, Tensor X) { return C.ravel(X); }

static Tensor expandDims(Composer &C, Tensor X, AxisList Axes) {
  Shape Extents = X.Extents;
  for (int64_t D : C.axisSet(Axes, X.rank() + Axes.size()))
    Extents.insert(Extents.begin() + D, 1);
  return C.reshape(X, Extents);
}

Tensor trace::squeeze(Composer &C, Tensor X, std::optional<AxisList> Axes) {
  Shape Extents = X.Extents;
  AxisList Candidates = C.axisSet(Axes, X.rank());
  for (int64_t D : llvm::reverse(Candidates)) {
    if (!Axes && Extents[D] != 1)
      continue;
    C.require(Condition::equal(Extents[D], 1), [&] {
      return "axis " + std::to_string(D) + " of shape " + shapeText(X.Extents) +
             " is not 1";
    });
    Extents.erase(Extents.begin() + D);
  }
  return C.reshape(X, Extents);
}

Tensor trace::transpose(Composer &C, Tensor X, std::optional<AxisList> Axes) {
  Node N{Op::Permute, X.Type, {}, {X.Id}};
  N.Axes =
      Axes ? C.axes(*Axes, X.rank())
           : llvm::to_vector<4>(llvm::reverse(llvm::seq<int64_t>(X.rank())));
  if (N.Axes.size() != X.rank())
    C.fail("'axes' must list each of the " + Twine(X.rank()) + " axes");
  for (int64_t D : N.Axes)
    N.Extents.push_back(X.Extents[D]);
  return C.add(std::move(N));
}

static Tensor swapAxes(Composer &C, Tensor X, int64_t First, int64_t Second) {
  AxisList Axes = axisRange(0, X.rank());
  unsigned A = C.axis(First, X.rank()), B = C.axis(Second, X.rank());
  if (!C.failed())
    std::swap(Axes[A], Axes[B]);
  return transpose(C, X, Axes);
}

static Tensor moveAxis(Composer &C, Tensor X, AxisList From, AxisList To) {
  From = C.axes(From, X.rank());
  To = C.axes(To, X.rank());
  if (From.size() != To.size())
    return C.reject("there must be as many destinations as sources");
  AxisList Axes(X.rank(), -1);
  for (auto [Source, Destination] : llvm::zip_equal(From, To))
    Axes[Destination] = Source;
  for (int64_t D = 0; D < X.rank(); ++D)
    if (!llvm::is_contained(From, D))
      *llvm::find(Axes, -1) = D;
  return transpose(C, X, Axes);
}

static Tensor slice(Composer &C, Tensor X, Shape Offsets, AxisList Steps,
                    Shape Extents) {
  if (Offsets.size() != X.rank() || Steps.size() != X.rank() ||
      Extents.size() != X.rank())
    C.fail("each list must have " + Twine(X.rank()) + " items");
  if (llvm::any_of(
          Steps, [](int64_t Step) { return !Step || Expr(Step).overflowed(); }))
    C.fail("a step is 0 or too large");
  return C.failed() ? X : C.slice(X, Offsets, Steps, Extents);
}

/// Whether \p Position counts from the end, which must not depend on symbols.
static bool countsFromEnd(Composer &C, const Expr &Position) {
  bool Negative = !C.proves(Position) && C.proves(-Position);
  C.require(
      Negative ? Condition::less(Position, 0)
               : Condition::lessEqual(0, Position),
      [&] { return "the position " + Position.str() + " must keep one sign"; });
  return Negative;
}

namespace {
struct Range {
  Expr Offset, Count;
  int64_t Step = 1;
};
} // namespace

/// What start:stop:step takes from an axis of \p Extent.
static Range clampRange(Composer &C, const Expr &Extent, const Argument &Start,
                        const Argument &Stop, const Argument &Stride) {
  std::optional<int64_t> Given;
  read(C, Stride, "step", Given);
  int64_t Step =
      std::clamp(Given.value_or(1), -limits::Elements, limits::Elements);
  if (!Step) {
    C.fail("a step cannot be 0");
    return {};
  }
  // Both directions are worked out forwards: bounds are distances from the end
  // at which the slice starts.
  auto Distance = [&](const Argument &Bound, const Expr &Default) -> Expr {
    if (Bound.Kind == Argument::None)
      return Default;
    Expr Position = Bound.Number;
    if (Bound.Kind == Argument::Integer && Position.isConstant() &&
        (Position.min() >= limits::Elements ||
         Position.max() < -limits::Elements))
      return (Position.min() > 0) == (Step > 0) ? Extent : 0;
    read(C, Bound, "a bound", Position);
    bool FromEnd = countsFromEnd(C, Position);
    if (Step < 0)
      Position = -Position - 1;
    return FromEnd == (Step > 0) ? Extent - C.lesser(-Position, Extent)
                                 : C.lesser(Position, Extent);
  };
  Expr First = Distance(Start, 0), Last = Distance(Stop, Extent);
  Expr Count = ceilDiv(Last - C.lesser(First, Last), std::abs(Step));
  if (Count == 0)
    return {};
  return {Step > 0 ? First : Extent - 1 - First, Count, Step};
}

static Operand listItem(Composer &C, const Argument &List,
                        ArrayRef<Argument> Key) {
  int64_t Length = List.Items.size();
  if (Key.size() == 1 && Key[0].Kind == Argument::List &&
      Key[0].Items.size() == 3) {
    Range R = clampRange(C, Length, Key[0].Items[0], Key[0].Items[1],
                         Key[0].Items[2]);
    Operand Part = listArgument({});
    if (!R.Offset.isConstant() || !R.Count.isConstant())
      C.fail("a list takes constant bounds");
    for (int64_t I = 0; !C.failed() && I < R.Count.constant(); ++I)
      Part.Items.push_back(List.Items[R.Offset.constant() + I * R.Step]);
    return Part;
  }
  int64_t I = 0;
  if (Key.size() != 1)
    C.fail("a list takes one subscript");
  else
    read(C, Key[0], "key", I);
  if (I < -Length || I >= Length)
    C.fail("there is no item " + Twine(I) + " in a list of " + Twine(Length));
  return C.failed() ? Argument() : List.Items[I < 0 ? I + Length : I];
}

static Operand subscript(Composer &C, Argument Of, std::vector<Argument> Key) {
  if (Of.Kind == Argument::List)
    return listItem(C, Of, Key);
  Tensor X;
  read(C, Of, "a", X);
  auto IsEllipsis = [](const Argument &A) {
    return A.Kind == Argument::Word && A.Text == "...";
  };
  if (llvm::none_of(Key, IsEllipsis))
    Key.push_back(wordArgument("..."));
  size_t Named =
      llvm::count_if(
          Key, [&](const Argument &A) { return A.Kind != Argument::None; }) -
      1;
  if (llvm::count_if(Key, IsEllipsis) > 1)
    C.fail("there can be only one '...'");
  if (Named > X.rank())
    C.fail("too many subscripts for shape " + shapeText(X.Extents));

  Shape Offsets(X.rank()), Counts = X.Extents, Extents;
  AxisList Steps(X.rank(), 1);
  std::vector<std::optional<Tensor>> Indices;
  bool Sliced = false;
  unsigned D = 0;
  for (const Argument &Item : Key) {
    if (C.failed())
      return {};
    if (Item.Kind == Argument::None) {
      Extents.push_back(1);
    } else if (IsEllipsis(Item)) {
      for (size_t I = Named; I < X.rank(); ++I)
        Extents.push_back(Counts[D++]);
    } else if (Item.Kind == Argument::Tensor) {
      Indices.resize(Extents.size());
      read(C, Item, "key", Indices.emplace_back());
      Extents.push_back(Counts[D++]);
    } else if (Item.Kind == Argument::List && Item.Items.size() == 3) {
      Range R = clampRange(C, X.Extents[D], Item.Items[0], Item.Items[1],
                           Item.Items[2]);
      Sliced |= R.Offset != 0 || R.Count != Counts[D] || R.Step != 1;
      Offsets[D] = R.Offset;
      Steps[D] = R.Step;
      Extents.push_back(Counts[D++] = R.Count);
    } else {
      Expr Position;
      read(C, Item, "key", Position);
      Offsets[D] =
          countsFromEnd(C, Position) ? Position + X.Extents[D] : Position;
      auto Outside = [&] {
        return "index " + Position.str() + " is out of range for an axis of " +
               X.Extents[D].str();
      };
      C.require(Condition::lessEqual(0, Offsets[D]), Outside);
      C.require(Condition::less(Offsets[D], X.Extents[D]), Outside);
      Sliced |= Counts[D] != 1;
      Counts[D++] = 1;
    }
  }
  if (C.failed())
    return {};
  if (Sliced || (Indices.empty() && Extents == Counts))
    X = C.slice(X, Offsets, Steps, Counts);
  X = C.reshape(X, Extents);
  return Indices.empty() ? X : index(C, X, Indices, /*Wrap=*/true);
}

static Operand split(Composer &C, Tensor X, Argument At, int64_t Axis) {
  unsigned D = C.axis(Axis, X.rank());
  if (C.failed())
    return {};
  const Expr &Extent = X.Extents[D];
  std::vector<Operand> Pieces;
  if (At.Kind == Argument::List) {
    At.Items.emplace_back();
    for (Argument Start; const Argument &Stop : At.Items) {
      Range R = clampRange(C, Extent, std::exchange(Start, Stop), Stop, {});
      Pieces.push_back(C.sliceAxis(X, D, R.Offset, R.Count));
    }
    return listOf(Pieces);
  }
  int64_t Count = 0;
  read(C, At, "indices_or_sections", Count);
  if (Count < 1 || Count > limits::ListItems)
    return C.reject("the number of sections must be from 1 to " +
                    Twine(limits::ListItems));
  C.require(Condition::equal(Extent % Count, 0), [&] {
    return Extent.str() + " is no multiple of " + std::to_string(Count);
  });
  for (int64_t I = 0; I < Count && !C.failed(); ++I)
    Pieces.push_back(C.sliceAxis(X, D, Extent / Count * I, Extent / Count));
  return listOf(Pieces);
}

static Tensor flip(Composer &C, Tensor X, std::optional<AxisList> Axes) {
  Shape Offsets(X.rank());
  AxisList Steps(X.rank(), 1);
  for (int64_t D : C.axisSet(Axes, X.rank()))
    if (X.Extents[D] != 0) {
      Offsets[D] = X.Extents[D] - 1;
      Steps[D] = -1;
    }
  return C.slice(X, Offsets, Steps, X.Extents);
}

static Tensor pad(Composer &C, Tensor X, Argument Widths, Operand Fill) {
  std::vector<Shape> Pairs;
  if (!Widths.Items.empty() && Widths.Items[0].Kind != Argument::List)
    Widths = listArgument({Widths});
  read(C, Widths, "pad_width", Pairs);
  if (Pairs.size() == 1)
    Pairs.assign(X.rank(), Shape(Pairs[0]));
  if (Pairs.size() != X.rank() || llvm::any_of(Pairs, [](const Shape &P) {
        return P.empty() || P.size() > 2;
      }))
    return C.reject("'pad_width' needs [before, after] for each of the " +
                    Twine(X.rank()) + " axes");
  if (Fill.Kind == Argument::Tensor && C[Fill.Value].rank())
    C.fail("'constant_values' must have rank 0");
  Node N{Op::Pad, X.Type, {}, {X.Id, C.convert(Fill, X.Type, {}).Id}};
  for (auto [Extent, Pair] : llvm::zip_equal(X.Extents, Pairs)) {
    N.Offsets.push_back(Pair.front());
    N.Extents.push_back(Extent + Pair.front() + Pair.back());
  }
  return C.add(std::move(N));
}

static Tensor padAxis(Composer &C, const Tensor &X, unsigned D,
                      const Expr &Before, const Expr &Extent) {
  Node N{Op::Pad, X.Type, X.Extents, {X.Id, C.convert(0, X.Type, {}).Id}};
  N.Offsets.resize(X.rank());
  N.Offsets[D] = Before;
  N.Extents[D] = Extent;
  return C.add(std::move(N));
}

/// \p X with \p Times copies of each element along axis \p D, or of the axis.
static Tensor replicate(Composer &C, const Tensor &X, unsigned D,
                        const Expr &Times, bool EachElement) {
  C.requireExtents(Times);
  if (Times == 1)
    return X;
  Tensor Y = C.insertAxis(X, D + EachElement);
  Shape Wider = Y.Extents, Extents = X.Extents;
  Wider[D + EachElement] = Times;
  Extents[D] = Extents[D] * Times;
  return C.reshape(C.expand(Y, Wider), Extents);
}

static Tensor sliceScatter(Composer &C, Tensor X, Operand Values, int64_t Axis,
                           Argument Start, Argument Stop, Argument Step) {
  unsigned D = C.axis(Axis, X.rank());
  if (C.failed())
    return X;
  const Expr &Extent = X.Extents[D];
  Range R = clampRange(C, Extent, Start, Stop, Step);
  Shape Extents = X.Extents;
  Extents[D] = R.Count;
  // The slice is clamped to the axis, so values that run past its end would
  // otherwise be refused as a shape that does not broadcast.
  if (int64_t Back = X.rank() - D;
      Values.Kind == Argument::Tensor && C[Values.Value].rank() >= Back)
    if (Expr Given = C[Values.Value].Extents.end()[-Back]; !C.proves(1 - Given))
      C.require(Condition::equal(Given, R.Count), [&] {
        return Given.str() + " values do not fit the slice of axis " +
               std::to_string(D) + ", whose extent is " + Extent.str();
      });
  Tensor New = C.convert(Values, X.Type, Extents);
  if (R.Step < 0) {
    New = flip(C, New, AxisList{D});
    R = {R.Offset + (R.Count - 1) * R.Step, R.Count, -R.Step};
  }
  Tensor Inside = C.convert(1, DType::Bool, R.Count * R.Step);
  if (R.Step > 1) {
    New = replicate(C, New, D, R.Step, /*EachElement=*/true);
    Tensor Position =
        C.iota(Inside.Extents[0], C.indexType(Inside.Extents[0] + R.Step));
    Inside =
        C.apply(Op::Equal, {C.apply(Op::Fmod, {Position, Expr(R.Step)}), 0});
  }
  Shape Aligned(X.rank() - D, 1);
  Aligned[0] = Extent;
  return C.where(C.reshape(padAxis(C, Inside, 0, R.Offset, Extent), Aligned),
                 padAxis(C, New, D, R.Offset, Extent), X);
}

Tensor trace::concatenate(Composer &C, std::vector<Tensor> Arrays,
                          int64_t Axis) {
  if (Arrays.empty())
    return C.reject("there must be a tensor to concatenate");
  const Tensor &First = Arrays[0];
  unsigned D = C.axis(Axis, First.rank());
  Node N{Op::Concatenate,
         C.promote(llvm::to_vector_of<Operand>(Arrays)),
         First.Extents,
         {},
         {D}};
  Expr Total;
  for (const Tensor &X : Arrays) {
    auto Misfit = [&] {
      return "shapes " + shapeText(First.Extents) + " and " +
             shapeText(X.Extents) + " may differ only on axis " +
             std::to_string(D);
    };
    if (X.rank() != First.rank())
      C.fail(Misfit());
    if (C.failed())
      return First;
    N.Extents[D] = X.Extents[D];
    for (auto [Wanted, Extent] : llvm::zip_equal(N.Extents, X.Extents))
      C.require(Condition::equal(Wanted, Extent), Misfit);
    N.Operands.push_back(C.reshape(C.cast(X, N.Type), N.Extents).Id);
    Total = Total + X.Extents[D];
  }
  N.Extents[D] = Total;
  return C.add(std::move(N));
}

static Tensor stack(Composer &C, std::vector<Tensor> Arrays, int64_t Axis) {
  for (Tensor &X : Arrays)
    X = C.insertAxis(X, C.axis(Axis, X.rank() + 1));
  return concatenate(C, std::move(Arrays), Axis);
}

static Tensor roll(Composer &C, Tensor X, Shape Shifts,
                   std::optional<AxisList> Axes) {
  if (!Axes)
    return C.reshape(roll(C, C.ravel(X), Shifts, AxisList{0}), X.Extents);
  if (Shifts.size() != 1 && Shifts.size() != Axes->size())
    C.fail("there must be one shift, or one for each axis");
  for (auto [I, Axis] : llvm::enumerate(*Axes)) {
    unsigned D = C.axis(Axis, X.rank());
    if (C.failed())
      break;
    Expr Extent = X.Extents[D], Shift = Shifts[I % Shifts.size()];
    if (C.proves(-Shift) && C.proves(Shift + Extent))
      Shift = Shift + Extent;
    else if (!C.proves(Shift) || !C.proves(Extent - Shift))
      Shift = Shift % -C.lesser(-Extent, -1);
    if (Shift != 0 && Shift != Extent)
      X = concatenate(C,
                      {C.sliceAxis(X, D, Extent - Shift, Shift),
                       C.sliceAxis(X, D, 0, Extent - Shift)},
                      D);
  }
  return X;
}

static Tensor tile(Composer &C, Tensor X, Shape Times) {
  Shape Extents = X.Extents;
  if (Times.size() > X.rank())
    Extents.insert(Extents.begin(), Times.size() - X.rank(), 1);
  X = C.reshape(X, Extents);
  for (size_t I = 0; I < Times.size() && !C.failed(); ++I)
    X = replicate(C, X, X.rank() - Times.size() + I, Times[I],
                  /*EachElement=*/false);
  return X;
}

static Tensor repeat(Composer &C, Tensor X, Expr Times,
                     std::optional<int64_t> Axis) {
  unsigned D = Axis ? C.axis(*Axis, X.rank()) : 0;
  return C.failed() ? X
                    : replicate(C, Axis ? X : C.ravel(X), D, Times,
                                /*EachElement=*/true);
}

template <bool Lower>
static Tensor triangle(Composer &C, Tensor X, Expr Diagonal) {
  if (X.rank() < 2)
    return C.reject("shape " + shapeText(X.Extents) +
                    " has no rows and columns");
  const Expr &Rows = X.Extents[X.rank() - 2], &Columns = X.Extents.back();
  DType Type = C.indexType(Rows + Columns + maximum(Diagonal, -Diagonal));
  Tensor Edge = C.iota(Rows, Type, 0, 2), Column = C.iota(Columns, Type, 1, 2);
  if (Diagonal != 0)
    Edge = C.apply(Op::Add, {Edge, Diagonal});
  return C.where(
      C.apply(Op::LessEqual, {Lower ? Column : Edge, Lower ? Edge : Column}), X,
      booleanArgument(false));
}

static constexpr OpInfo Ops[] = {
    {"broadcast_to", "array, shape",
     "Repeats along new axes and those of extent 1", rule<broadcastTo>},
    {"reshape", "a, shape",
     "The elements in row-major order; one extent may be -1", rule<reshape>},
    {"ravel", "a", "`reshape(a, -1)`", rule<ravel>},
    {"expand_dims", "a, axis",
     "New axes of extent 1, at these positions of the result",
     rule<expandDims>},
    {"squeeze", "a, axis=none", "Drops axes of extent 1", rule<squeeze>},
    {"transpose", "a, axes=none",
     "Axis i is the old axis `axes[i]`; by default they are reversed",
     rule<transpose>},
    {"swapaxes", "a, axis1, axis2", "Exchanges two axes", rule<swapAxes>},
    {"moveaxis", "a, source, destination",
     "Moves axes; the others keep their order", rule<moveAxis>},
    {"subscript", "a, key",
     "[`a[...]`](#subscripts), also of a list. The key lists sizes, tensors, "
     "`none`, the word `...` and `[start, stop, step]`",
     rule<subscript>},
    {"slice", "a, offsets, steps, shape",
     "Element `offsets + steps * i` on each axis, which must exist",
     rule<slice>},
    {"split", "ary, indices_or_sections, axis=0",
     "A list: that many equal pieces, or those between the listed positions",
     rule<split>},
    {"flip", "m, axis=none", "Reverses axes", rule<flip>},
    {"pad", "array, pad_width, constant_values=0",
     "Adds `[before, after]` elements to each axis; negative amounts remove "
     "them",
     rule<pad>},
    {"slice_scatter", "a, values, axis=0, start=none, stop=none, step=1",
     "`a`, with `values` in place of that slice of the axis",
     rule<sliceScatter>},
    {"concatenate", "arrays, axis=0", "Concatenates along an axis",
     rule<concatenate>},
    {"stack", "arrays, axis=0", "Concatenates along a new axis", rule<stack>},
    {"roll", "a, shift, axis=none",
     "Shifts cyclically; without an axis, in row-major order", rule<roll>},
    {"tile", "a, reps", "Repeats the last axes as a whole", rule<tile>},
    {"repeat", "a, repeats, axis=none",
     "Repeats each element; without an axis, of `ravel(a)`", rule<repeat>},
    {"tril", "m, k=0", "Zero above diagonal `k` of the last two axes",
     rule<triangle<true>>},
    {"triu", "m, k=0", "Zero below it", rule<triangle<false>>}};

ArrayRef<OpInfo> trace::shapeOps() { return Ops; }
