//===- SortingOps.cpp - Sorts and selections ------------------------------===//
#include "OpTable.h"

using namespace weft;
using namespace weft::trace;

static Tensor partialSort(Composer &C, Tensor X, Expr Count, int64_t Axis,
                          bool Descending, bool Indices) {
  unsigned D = C.axis(Axis, X.rank());
  if (C.failed())
    return X;
  auto Misfit = [&] {
    return "k is " + Count.str() + ", but axis " + std::to_string(D) + " has " +
           X.Extents[D].str() + " elements";
  };
  if (Count != X.Extents[D]) {
    C.require(Condition::lessEqual(0, Count), Misfit);
    C.require(Condition::lessEqual(Count, X.Extents[D]), Misfit);
  }
  Node N{Op::Sort, Indices ? DType::I64 : X.Type, X.Extents, {X.Id}, {D}};
  N.Offsets = {Count};
  N.Bits = Indices;
  N.Combine = Descending ? Combiner::Max : Combiner::Min;
  return C.add(std::move(N));
}

template <bool Indices>
static Tensor sortAll(Composer &C, Tensor X, int64_t Axis, bool Descending) {
  unsigned D = C.axis(Axis, X.rank());
  return C.failed() ? X
                    : partialSort(C, X, X.Extents[D], D, Descending, Indices);
}

static Operand topK(Composer &C, Tensor X, Expr Count, int64_t Axis,
                    bool Largest) {
  std::vector<Operand> Results;
  for (bool Indices : {false, true}) {
    Tensor Sorted = partialSort(C, X, Count, Axis, Largest, Indices);
    if (!C.failed())
      Results.push_back(C.sliceAxis(Sorted, C.axis(Axis, X.rank()), 0, Count));
  }
  return listOf(Results);
}

static constexpr OpInfo Ops[] = {
    {"sort", "a, axis=-1, descending=false",
     "The elements in order. NaN is the greatest, `-0` equals `0`, and equal "
     "elements keep their order",
     rule<sortAll<false>>},
    {"argsort", "a, axis=-1, descending=false",
     "The positions that they come from, as `i64`", rule<sortAll<true>>},
    {"top_k", "a, k, axis=-1, largest=true",
     "The list of the first `k` of `sort` and of `argsort`, descending if "
     "`largest`",
     rule<topK>},
    {"partial_sort", "a, k, axis=-1, descending=false, indices=false",
     "`sort`, or with `indices` `argsort`, with zeros after the first `k`",
     rule<partialSort>}};

ArrayRef<OpInfo> trace::sortingOps() { return Ops; }
