//===- AllocationOrder.cpp - Layouts of computed tensors ------------------===//
#include "weft/Schedule/AllocationOrder.h"
#include "weft/IdModel/IdModel.h"
#include <climits>
#include <cmath>

using namespace weft;

namespace {
/// How a value lies in its reference: for each factor of each root axis, the
/// stride there, which is infinite for a factor that maps to nothing.
struct Trace {
  std::tuple<unsigned, double, int> Reference = {0, 0, INT_MIN};
  SmallVector<SmallVector<double, 2>, 4> Strides;

  size_t mapped() const {
    return llvm::count_if(Strides, [](auto &Axis) {
      return !Axis.empty() && Axis.back() < INFINITY;
    });
  }
};
} // namespace

/// Gives the factors of \p Axes the strides of a dense block at \p Stride.
static void spread(Trace &T, const IdModel &Ids, ValueId V,
                   ArrayRef<int64_t> Axes, double Stride, double Span,
                   const Guards &Sizes) {
  double Total = 1;
  for (Factor F : Ids.factors(V, Axes))
    Total *= Sizes.extentHint(Ids.extent(F));
  // An axis that is longer than its source is scaled to the source's span, so
  // that it keeps its place in the order.
  double Power = Total > Span ? std::log(Span) / std::log(Total) : 1;
  for (int64_t Axis : llvm::reverse(Axes))
    for (FactorList Factors = Ids.factors(V, Axis);
         auto [Own, F] : llvm::zip_equal(llvm::reverse(T.Strides[Axis]),
                                         llvm::reverse(Factors))) {
      Own = Stride;
      Stride *= std::pow(Sizes.extentHint(Ids.extent(F)), Power);
    }
}

/// The links along which \p V takes strides from its operands. The axes of a
/// gather's indices take the place of those that they pick from, unless they
/// come first and so pick whole rows.
static SmallVector<IdModel::Link> linksOf(const Graph &G, const IdModel &Ids,
                                          ValueId V) {
  SmallVector<IdModel::Link> Links(Ids.links(V));
  if (G[V].Opcode != Op::Gather)
    return Links;
  IdModel::Link Picked{IdModel::Link::Unrelated, 0, axisRange(0, G[V].rank())};
  Picked.Source = G[V].Operands[0];
  for (const IdModel::Link &L : Links)
    if (!L.Operand && L.Axes.empty())
      Picked.OperandAxes.append(L.OperandAxes);
  llvm::erase_if(Picked.Axes, [&](int64_t Axis) {
    return llvm::is_contained(G[V].Axes, Axis);
  });
  if (!llvm::is_contained(Picked.Axes, 0))
    Links.push_back(Picked);
  return Links;
}

static AxisList orderOf(const Trace &T, ArrayRef<int64_t> RootAxes) {
  AxisList RowMajor = axisRange(0, RootAxes.size()), Moved, Order = RowMajor;
  llvm::copy_if(RowMajor, std::back_inserter(Moved),
                [&](int64_t D) { return RootAxes[D] >= 0; });
  auto Strides = [&](int64_t D) { return ArrayRef(T.Strides[RootAxes[D]]); };
  llvm::stable_sort(Moved, [&](int64_t A, int64_t B) {
    return Strides(A).back() > Strides(B).back();
  });
  SmallVector<double> All;
  for (int64_t D : Moved)
    llvm::append_range(All, Strides(D));
  if (!llvm::is_sorted(All, std::greater<>()))
    return RowMajor;
  // Axes of one element stay where they are.
  for (size_t Next = 0; int64_t &D : Order)
    if (RootAxes[D] >= 0)
      D = Moved[Next++];
  return Order;
}

std::vector<AxisList> weft::inferAllocationOrder(const Graph &G,
                                                 ArrayRef<LaidOut> Sources,
                                                 const Guards &Sizes) {
  // Over a whole graph, one tensor may have the same factor twice. So strides
  // are not properties of factors, and are instead passed along the links from
  // the sources.
  IdModel Ids(G.nodes(), /*MaySelfMap=*/true);
  std::vector<Trace> Traces(G.size());
  std::vector<const LaidOut *> SourceAt(G.size());
  for (const LaidOut &Source : Sources)
    SourceAt[Source.Value] = &Source;

  for (ValueId V = 0; V < G.size(); ++V) {
    const Node &N = G[V];
    Trace Blank;
    for (size_t Axis = 0, Rank = rootShape(G.nodes(), V).size(); Axis < Rank;
         ++Axis)
      Blank.Strides.emplace_back(Ids.factors(V, Axis).size(), INFINITY);
    Trace &Best = Traces[V] = Blank;
    if (const LaidOut *Source = SourceAt[V]) {
      double Bytes = sizeOf(N.Type);
      for (auto [Axis, Extent, Stride] :
           llvm::zip_equal(rootAxes(G.nodes(), V), N.Extents, Source->Strides))
        if (double Step = std::abs(Sizes.hint(Stride)); Step && Axis >= 0) {
          spread(Best, Ids, V, Axis, Step, INFINITY, Sizes);
          Bytes *= Sizes.extentHint(Extent);
        }
      Best.Reference = {Best.mapped(), Bytes, Sources.data() - Source};
      continue;
    }
    SmallVector<IdModel::Link> Links = linksOf(G, Ids, V);
    for (auto [I, Operand] : llvm::enumerate(N.Operands)) {
      const Trace &From = Traces[Operand];
      Trace Own = Blank;
      Own.Reference = From.Reference;
      for (const IdModel::Link &L : Links) {
        if (L.Operand != I || L.Axes.empty() || L.OperandAxes.empty())
          continue;
        SmallVector<double> Flat;
        for (int64_t Axis : L.OperandAxes)
          Flat.append(From.Strides[Axis]);
        if (L.Kind == IdModel::Link::Exact) {
          for (size_t Next = 0; int64_t Axis : L.Axes)
            for (double &Stride : Own.Strides[Axis])
              Stride = Flat[Next++];
          continue;
        }
        double Span = 1;
        for (Factor F : Ids.factors(Operand, L.OperandAxes))
          Span *= Sizes.extentHint(Ids.extent(F));
        spread(Own, Ids, V, L.Axes, *llvm::min_element(Flat), Span, Sizes);
      }
      // A gather keeps the layout of the rows that it copies, whatever the
      // layout of its indices.
      if (std::pair(Own.Reference, Own.mapped()) >
              std::pair(Best.Reference, Best.mapped()) &&
          !(N.Opcode == Op::Gather && I && Best.mapped() &&
            G[Operand].Opcode == Op::Broadcast))
        Best = std::move(Own);
    }
  }

  std::vector<AxisList> Orders;
  for (ValueId V : llvm::seq(G.size())) {
    while (G[V].Opcode == Op::Scatter)
      V = G[V].Operands[0];
    Orders.push_back(orderOf(Traces[V], rootAxes(G.nodes(), V)));
  }
  return Orders;
}
