//===- IndexingOps.cpp - Gathers and scatters -----------------------------===//
#include "OpTable.h"

using namespace weft;
using namespace weft::onnx;

static Value gather(Tracer &T) {
  size_t Axis = axisIn(T->integer("axis", 0), T.rank(T[0]));
  if (!T.known(1) || T.known(1)->Rank)
    return take(T[0], T[1], Axis);
  // One known position is a view.
  Size At = T.sizes(1)[0];
  Shape Key(Axis, range());
  Key.push_back(T.less(At, 0) ? At + T.shape(T[0])[Axis] : At);
  if (T.less(Key.back(), 0))
    throw Failure("an index is out of range");
  return Value::op("subscript", {T[0], Key});
}

static std::optional<Known> foldGather(Tracer &T) {
  if (T.known(1)->Varies || !T.known(0)->Rank)
    return std::nullopt;
  Known Result{{}, T.known(1)->Rank};
  auto Count = int64_t(T.known(0)->Items.size());
  for (int64_t At : T.constants(1)) {
    if (At < -Count || At >= Count)
      return std::nullopt;
    Result.Items.push_back(T.known(0)->Items[At < 0 ? At + Count : At]);
  }
  return Result;
}

/// On the other axes, the indices may cover only the start of the data.
static Value gatherElements(Tracer &T) {
  Shape Extents = T.shape(T[1]);
  size_t Rank = Extents.size(), Axis = axisIn(T->integer("axis", 0), Rank);
  Extents[Axis] = T.shape(T[0]).at(Axis);
  Tensor Data = slice(T[0], Integers(Rank, 0), Integers(Rank, 1), Extents);
  return takeAlongAxis(Data, T[1], Axis);
}

/// The coordinates that the last axis of input 1 holds, after \p Batch that
/// count its first axes.
static std::vector<Tensor> coordinates(Tracer &T, size_t Batch) {
  Shape Extents = T.shape(T[1]);
  std::vector<Tensor> Indices;
  for (size_t D = 0; D < Batch; ++D)
    Indices.push_back(along(arange(Extents.at(D)), D, Extents.size() - 1));
  // Exporters concatenate the coordinates. Those that count positions need no
  // lookup and no check, which Weft sees only while they are apart.
  size_t Last = Extents.size() - 1, Count = T.fix(Extents.at(Last));
  const Node *From = T.producer(1);
  bool AreApart = From && From->Info->Name == std::string_view("Concat") &&
                  axisIn(From->integer("axis"), Last + 1) == Last &&
                  From->Inputs.size() == Count;
  for (size_t I = 0; AreApart && I < Count; ++I)
    AreApart = T.equal(T.shape(T.tensorOf(*From->Inputs[I]))[Last], 1);
  for (size_t I = 0; I < Count; ++I)
    Indices.push_back(AreApart ? squeeze(T.tensorOf(*From->Inputs[I]), Last)
                               : T[1][{"...", I}]);
  return Indices;
}

static Value gatherND(Tracer &T) {
  return index(T[0], coordinates(T, T->integer("batch_dims", 0)));
}

static Value combinerOf(Tracer &T) {
  std::string Name = T->text("reduction", "none");
  return Name == "none" ? "set" : Name == "mul" ? "multiply" : Name.c_str();
}

static Value scatterND(Tracer &T) {
  return indexPut(T[0], coordinates(T, 0), T[2], combinerOf(T));
}

static Value scatterElements(Tracer &T) {
  Shape Whole = T.shape(T[0]), Extents = T.shape(T[1]);
  size_t Rank = Whole.size(), Axis = axisIn(T->integer("axis", 0), Rank);
  std::vector<Tensor> Indices;
  bool Covers = true;
  for (size_t D = 0; D < Rank; ++D) {
    Indices.push_back(D == Axis ? T[1] : along(arange(Extents.at(D)), D, Rank));
    Covers &= D == Axis || T.equal(Extents[D], Whole[D]);
  }
  return Covers ? putAlongAxis(T[0], T[1], T[2], Axis, combinerOf(T))
                : indexPut(T[0], Indices, T[2], combinerOf(T));
}

static Value tensorScatter(Tracer &T) {
  Shape Extents = T.shape(T[1]);
  size_t Axis = axisIn(T->integer("axis", -2), Extents.size());
  if (!Axis)
    throw Failure("the axis is that of the batch");
  Tensor At = expandDims(arange(Extents[Axis]), 0);
  if (T.has(2))
    At = At + expandDims(T[2], 1);
  if (T->text("mode", "linear") == "circular")
    At = At % T.shape(T[0]).at(Axis);
  std::vector<Value> Indices(Axis + 1, std::nullopt);
  Indices[0] = expandDims(arange(Extents[0]), 1);
  Indices[Axis] = At;
  return indexPut(T[0], Indices, moveaxis(T[1], Axis, 1), "set",
                  /*unique=*/true, /*wrap=*/false);
}

static Value oneHot(Tracer &T) {
  Size Depth = isFloat(T[1].dtype()) ? Size(int64_t(T.reals(1).at(0)))
                                     : T.sizes(1).at(0);
  size_t Rank = T.rank(T[0]) + 1, Axis = axisIn(T->integer("axis", -1), Rank);
  Tensor At = expandDims(astype(T[0], DType::I64), Axis);
  return where(where(At < 0, At + Depth, At) ==
                   along(arange(Depth), Axis, Rank),
               T[2][{1}], T[2][{0}]);
}

static constexpr OpInfo Ops[] = {
    {"Gather", "axis", gather, foldGather},
    {"GatherElements", "axis", gatherElements},
    {"GatherND", "batch_dims", gatherND},
    {"OneHot", "axis", oneHot},
    {"ScatterElements", "axis reduction=none|add|mul|min|max", scatterElements},
    {"ScatterND", "reduction=none|add|mul|min|max", scatterND},
    {"TensorScatter", "axis mode=linear|circular", tensorScatter}};

Span<OpInfo> onnx::indexingOps() { return Ops; }
