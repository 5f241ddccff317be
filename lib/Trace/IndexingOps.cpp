//===- IndexingOps.cpp - Gathers and scatters -----------------------------===//
#include "OpTable.h"
#include <cmath>

using namespace weft;
using namespace weft::trace;
using IndexList = std::vector<std::optional<Tensor>>;

namespace {
/// Which elements of a tensor a gather reads, or a scatter writes.
struct Selection {
  Shape Extents;
  AxisList Axes; ///< As in a Gather node.
  /// They broadcast to Extents.
  std::vector<Tensor> Indices;
  /// Only positions that differ on these axes of Extents can select one
  /// element.
  unsigned First = 0, End = 0;
};
} // namespace

static Tensor wrapIndex(Composer &C, Tensor Index, Expr Extent, bool Wrap) {
  if (!isInteger(Index.Type))
    C.fail("indices must be integers, not " + nameOf(Index.Type) +
           (Index.Type == DType::Bool ? "; apply a mask with where" : ""));
  C.requireExtents(Extent);
  Node N{Op::WrapIndex, DType::I64, Index.Extents, {Index.Id}};
  N.Offsets = {Extent};
  N.Bits = Wrap;
  return C.add(std::move(N));
}

static Node indexedNode(Composer &C, Node N, const Selection &S) {
  for (const Tensor &Index : S.Indices)
    N.Operands.push_back(C.expand(Index, S.Extents).Id);
  N.Axes = S.Axes;
  return N;
}

/// An index outside its axis reads 0, or with \p NaN that, if the type has it.
static Tensor gather(Composer &C, const Tensor &X, const Selection &S,
                     bool NaN = false) {
  Node N{Op::Gather, X.Type, S.Extents, {X.Id}};
  N.Bits = NaN && isFloat(X.Type) ? encodeFloat(NAN, X.Type) : 0;
  return C.add(indexedNode(C, std::move(N), S));
}

static Tensor scatter(Composer &C, const Tensor &X, const Tensor &Updates,
                      const Selection &S, Combiner Combine,
                      bool InPlace = false) {
  Node N{
      Op::Scatter, X.Type, X.Extents, {X.Id, C.expand(Updates, S.Extents).Id}};
  N.Combine = Combine;
  N.Bits = InPlace;
  return C.add(indexedNode(C, std::move(N), S));
}

/// NumPy's advanced indexing: the indices' common shape replaces the indexed
/// axes if those are adjacent, and otherwise comes first.
static Selection select(Composer &C, const Tensor &X, IndexList Indices,
                        bool Wrap) {
  Selection S;
  if (Indices.size() > X.rank())
    C.fail("too many indices for shape " + shapeText(X.Extents));
  Indices.resize(X.rank());
  Shape Common;
  AxisList Indexed;
  for (auto [D, Index] : llvm::enumerate(Indices))
    if (Index) {
      Common = C.broadcastShapes(Common, Index->Extents);
      Indexed.push_back(D);
    }
  if (Indexed.empty()) {
    C.fail("there must be an index");
    return S;
  }
  bool Adjacent = size_t(Indexed.back() - Indexed.front()) < Indexed.size();
  S.First = Adjacent ? Indexed.front() : 0;
  S.End = S.First + Common.size();
  for (auto [D, Index] : llvm::enumerate(Indices)) {
    if (D == S.First)
      S.Extents.append(Common);
    S.Axes.push_back(Index ? -1 : int64_t(S.Extents.size()));
    if (!Index)
      S.Extents.push_back(X.Extents[D]);
  }
  for (int64_t D : Indexed) {
    Tensor Index = wrapIndex(C, *Indices[D], X.Extents[D], Wrap);
    Shape Aligned(S.Extents.size(), 1);
    llvm::copy(Index.Extents, Aligned.begin() + (S.End - Index.rank()));
    S.Indices.push_back(C.reshape(Index, Aligned));
  }
  return S;
}

static Selection selectAlong(Composer &C, const Tensor &X, const Tensor &Index,
                             int64_t Axis, bool Wrap) {
  unsigned D = C.axis(Axis, X.rank());
  if (Index.rank() != X.rank())
    C.fail("the indices " + shapeText(Index.Extents) +
           " must have the rank of " + shapeText(X.Extents));
  if (C.failed())
    return {};
  Tensor Checked = wrapIndex(C, Index, X.Extents[D], Wrap);
  Selection S{X.Extents, axisRange(0, X.rank()), {Checked}, D, D + 1};
  S.Extents[D] = Index.Extents[D];
  S.Axes[D] = -1;
  return S;
}

Tensor trace::index(Composer &C, Tensor X, IndexList Indices, bool Wrap) {
  return gather(C, X, select(C, X, std::move(Indices), Wrap), /*NaN=*/true);
}

static Tensor take(Composer &C, Tensor X, Tensor Index,
                   std::optional<int64_t> Axis, bool Wrap) {
  IndexList Indices(Axis ? C.axis(*Axis, X.rank()) : 0);
  Indices.push_back(Index);
  return index(C, Axis ? X : C.ravel(X), Indices, Wrap);
}

static Tensor embedding(Composer &C, Tensor Table, Tensor Index, bool Wrap) {
  return take(C, Table, Index, 0, Wrap);
}

static Tensor takeAlongAxis(Composer &C, Tensor X, Tensor Index,
                            std::optional<int64_t> Axis, bool Wrap) {
  if (!Axis)
    X = C.ravel(X);
  Selection S = selectAlong(C, X, Index, Axis.value_or(0), Wrap);
  if (C.failed())
    return X;
  S.Extents = C.broadcastShapes(S.Extents, Index.Extents);
  Shape Source = S.Extents;
  Source[S.First] = X.Extents[S.First];
  return gather(C, C.expand(X, Source), S, /*NaN=*/true);
}

static Tensor diagonal(Composer &C, Tensor X, Expr Offset, int64_t RowAxis,
                       int64_t ColumnAxis) {
  AxisList Pair = C.axes({RowAxis, ColumnAxis}, X.rank());
  if (C.failed())
    return X;
  Shape Starts(X.rank());
  Starts[Pair[0]] = -C.lesser(Offset, 0);
  Starts[Pair[1]] = -C.lesser(-Offset, 0);
  auto Left = [&](int64_t D) {
    return X.Extents[D] - C.lesser(Starts[D], X.Extents[D]);
  };
  Expr Count = C.lesser(Left(Pair[0]), Left(Pair[1]));
  Selection S;
  for (auto [D, Extent] : llvm::enumerate(X.Extents)) {
    bool Indexed = llvm::is_contained(Pair, int64_t(D));
    S.Axes.push_back(Indexed ? -1 : int64_t(S.Extents.size()));
    if (Indexed)
      S.Indices.push_back(C.ramp(Count, DType::I64, 1, Starts[D]));
    else
      S.Extents.push_back(Extent);
  }
  S.Extents.push_back(Count);
  return gather(C, X, S);
}

/// For each position on axis S.First, the last one that selects the same
/// element of \p X. The indices must be of one shape.
static Tensor lastColliding(Composer &C, const Tensor &X, Selection S) {
  unsigned D = S.First;
  S.Extents = S.Indices[0].Extents;
  const Expr &Count = S.Extents[D];
  DType Type = C.indexType(Count);
  // A table of winners spans only the axes along which the indices vary.
  Shape Table;
  Expr Choices = 1;
  for (auto [Axis, Extent] : llvm::zip_equal(S.Axes, X.Extents)) {
    Table.push_back(Axis < 0 ? Extent : S.Extents[Axis]);
    Choices = Choices * (Axis < 0 ? Extent : 1);
  }
  // Comparing all pairs needs no memory, and no kernel of its own.
  constexpr int FewIndices = 64;
  if (C.proves(FewIndices - Count) || C.proves(Choices - Count * Count)) {
    Tensor Other = C.iota(Count, Type, D + 1, S.Extents.size() + 1);
    for (const Tensor &Index : S.Indices)
      Other = C.where(C.apply(Op::Equal, {C.insertAxis(Index, D + 1),
                                          C.insertAxis(Index, D)}),
                      Other, 0);
    return C.reduce(Combiner::Max, Other, {D + 1}, false, Type);
  }
  Tensor Position = C.iota(Count, Type, D, S.Extents.size());
  return gather(
      C, scatter(C, C.convert(0, Type, Table), Position, S, Combiner::Max), S);
}

/// Gives all updates that collide the value of the last, in row-major order.
static void resolveCollisions(Composer &C, const Tensor &X, Tensor &Updates,
                              Selection &S) {
  auto Merged = [&](const Tensor &T) {
    Shape Extents = T.Extents;
    Extents[S.First] =
        product(ArrayRef(Extents).slice(S.First, S.End - S.First));
    Extents.erase(Extents.begin() + S.First + 1, Extents.begin() + S.End);
    return C.reshape(T, Extents);
  };
  Shape Common = C.commonShape(llvm::to_vector_of<Operand>(S.Indices));
  for (auto [Extent, Wanted] : llvm::zip_equal(Common, S.Extents))
    Extent = Extent == 1 ? Extent : Wanted;
  for (Tensor &Index : S.Indices)
    Index = Merged(C.expand(Index, Common));
  Updates = Merged(C.expand(Updates, S.Extents));
  S.Extents = Updates.Extents;
  for (int64_t &Axis : S.Axes)
    Axis -= Axis >= S.End ? S.End - S.First - 1 : 0;
  S.End = S.First + 1;

  Tensor Last = C.cast(lastColliding(C, X, S), DType::I64);
  Selection Winners{S.Extents, axisRange(0, Updates.rank()), {Last}};
  Winners.Axes[S.First] = -1;
  Updates = gather(C, Updates, Winners);
}

static Tensor put(Composer &C, const Tensor &X, Selection S,
                  const Operand &Values, StringRef How, bool Unique) {
  auto Names =
      llvm::to_vector_of<StringRef>(llvm::make_first_range(ScatterOps));
  Combiner Combine = ScatterOps[choose(C, "op", How, Names)].second;
  if (C.failed())
    return X;
  // Atomic operations need 4 or 8 bytes.
  DType Type = Combine == Combiner::Replace || sizeOf(X.Type) >= 4 ? X.Type
               : isFloat(X.Type)                                   ? DType::F32
                                                                   : DType::I32;
  Tensor Updates =
      C.convert(Values, X.Type,
                Values.Kind == Argument::Tensor ? Shape(C[Values.Value].Extents)
                                                : S.Extents);

  bool Vary = false;
  if (Values.Kind == Argument::Tensor && C[Values.Value].Opcode != Op::Constant)
    for (unsigned D = S.First; D < S.End; ++D)
      if (size_t Back = S.Extents.size() - D; Back <= Updates.rank())
        Vary |=
            Updates.Extents[Updates.rank() - Back] != 1 && S.Extents[D] != 1;
  if (Combine == Combiner::Replace && Vary && !Unique)
    resolveCollisions(C, X, Updates, S);
  return C.cast(scatter(C, C.cast(X, Type), C.cast(Updates, Type), S, Combine),
                X.Type);
}

static Tensor indexPut(Composer &C, Tensor X, IndexList Indices, Operand Values,
                       std::string How, bool Unique, bool Wrap) {
  return put(C, X, select(C, X, std::move(Indices), Wrap), Values, How, Unique);
}

static Tensor putAlongAxis(Composer &C, Tensor X, Tensor Index, Operand Values,
                           int64_t Axis, std::string How, bool Unique,
                           bool Wrap) {
  Selection S = selectAlong(C, X, Index, Axis, Wrap);
  return put(C, X, std::move(S), Values, How, Unique);
}

/// The selection that a primitive spells out.
static Selection checkSelection(Composer &C, const Tensor &X, Shape Extents,
                                std::vector<Tensor> Indices, AxisList Axes) {
  for (const Tensor &Index : Indices) {
    if (Index.Type != DType::I64)
      C.fail("indices must be i64, not " + nameOf(Index.Type));
    Extents = C.broadcastShapes(Extents, Index.Extents);
  }
  if (Indices.empty() || Axes.size() != X.rank() ||
      size_t(llvm::count(Axes, -1)) != Indices.size())
    C.fail("'axes' needs an item for each axis of " + shapeText(X.Extents) +
           ", and a -1 for each of one or more indices");
  for (auto [Axis, Extent] : llvm::zip(Axes, X.Extents))
    if (Axis != -1 && (uint64_t(Axis) >= Extents.size() ||
                       Extents[Axis] != Extent || llvm::count(Axes, Axis) > 1))
      C.fail("an axis of " + Extent.str() + " cannot follow axis " +
             Twine(Axis) + " of " + shapeText(Extents));
  return {std::move(Extents), std::move(Axes), std::move(Indices)};
}

static Tensor gatherPrimitive(Composer &C, Tensor X,
                              std::vector<Tensor> Indices, AxisList Axes,
                              bool NaN) {
  return gather(
      C, X, checkSelection(C, X, {}, std::move(Indices), std::move(Axes)), NaN);
}

static Tensor scatterPrimitive(Composer &C, Tensor X, Tensor Updates,
                               std::vector<Tensor> Indices, AxisList Axes,
                               Combiner Combine, bool InPlace) {
  if (Combine != Combiner::Replace &&
      (Combine > Combiner::Max || sizeOf(X.Type) < 4))
    C.fail("cannot combine " + nameOf(X.Type) + " by " + nameOf(Combine));
  return scatter(C, X, C.cast(Updates, X.Type),
                 checkSelection(C, X, Updates.Extents, std::move(Indices),
                                std::move(Axes)),
                 Combine, InPlace);
}

static constexpr OpInfo Ops[] = {
    {"take", "a, indices, axis=none, wrap=true",
     "The indices' shape replaces the axis. With `wrap=false`, here and below, "
     "a negative index is out of range",
     rule<take>},
    {"embedding", "table, indices, wrap=true", "`take` along axis 0",
     rule<embedding>},
    {"take_along_axis", "arr, indices, axis=-1, wrap=true",
     "Looks up along the axis, with indices of the same rank",
     rule<takeAlongAxis>},
    {"index", "a, indices, wrap=true",
     "Takes a tensor or `none` for each leading axis. The tensors' common "
     "shape replaces their axes if those are adjacent, and else comes first",
     rule<trace::index>},
    {"diagonal", "a, offset=0, axis1=0, axis2=1",
     "A diagonal of two axes, as the last axis", rule<diagonal>},
    {"index_put", "a, indices, values, op=set, unique=false, wrap=true",
     "`a`, with `values` combined with what `index` reads, by `set`, `add`, "
     "`multiply`, `min` or `max`. Where `set` collides the last wins; "
     "`unique=true` promises that it does not, which is faster",
     rule<indexPut>},
    {"put_along_axis",
     "arr, indices, values, axis=-1, op=set, unique=false, wrap=true",
     "The same for what `take_along_axis` reads", rule<putAlongAxis>},
    {"wrap_index", "indices, extent, wrap=true",
     "`i64` indices counted from the start. One out of range gives -1 and is "
     "reported",
     rule<wrapIndex>},
    {"gather", "a, indices, axes, nan=false",
     "Axis d of `a` follows the result's axis `axes[d]`, or where that is -1 "
     "the next of the `i64` indices. One outside [0, n) reads 0, or NaN from "
     "floats with `nan=true`, and is not reported",
     rule<gatherPrimitive>},
    {"scatter", "a, updates, indices, axes, join=replace, in_place=false",
     "Combines updates with what `gather` reads, by `sum`, `prod`, `min`, "
     "`max` or "
     "`replace`. Replacements that collide must be equal. `in_place` matters "
     "only to a [schedule](scheduling.md#kernels-and-parts)",
     rule<scatterPrimitive>}};

ArrayRef<OpInfo> trace::indexingOps() { return Ops; }
