//===- Schedule.cpp - Kernels, parts and buffers --------------------------===//
#include "weft/Schedule/Schedule.h"
#include "weft/IdModel/Boxes.h"
#include "weft/IdModel/Dependence.h"
#include "weft/Schedule/AllocationOrder.h"

using namespace weft;

StringRef weft::nameOf(Memory Place) {
  static constexpr const char *Names[] = {"register", "shared", "global"};
  return Names[unsigned(Place)];
}

LoopDomain &Part::domain(ValueId V) {
  std::optional<LoopDomain> &Domain = Tensors[leader(V)].Domain;
  if (!Domain)
    Domain = plainDomain(V);
  return *Domain;
}

LoopDomain Part::plainDomain(ValueId V) {
  LoopDomain Domain(rootShape(Values.Nodes, V), NextId);
  for (unsigned Axis = 0; Axis < Domain.axes().size(); ++Axis)
    Domain.refine(Axis, extentsOf(ids(), ids().factors(V, Axis)), NextId);
  return Domain;
}

const IdModel &Part::ids() { return Ids ? *Ids : Ids.emplace(Values.Nodes); }

Schedule::Schedule(const Graph &Function, const Guards &Sizes, bool AliasViews)
    : G(Function.mapExprs([&](const Expr &E) { return Sizes.refine(E); })),
      Sizes(Sizes), Nodes(G.nodes()), Names(G.valueNames()), Strides(G.size()),
      Orders(G.size()), StoredBy(G.size(), -1), Overwritten(G.size()),
      Windows(G.size()) {
  llvm::append_range(Owner, llvm::seq(G.size()));
  for (const auto &[Name, V] : G.Names)
    Values[Name] = V;
  for (ValueId V = G.size(); V--;) {
    Values.try_emplace(Names[V], V);
    if (G[V].Opcode == Op::Scatter) {
      Owner[G[V].Operands[0]] = Owner[V];
      Overwritten[G[V].Operands[0]] = !G[V].Bits;
    }
  }

  std::vector<LaidOut> Sources;
  std::vector<bool> IsMatrix(G.size());
  for (const Input &I : G.Inputs)
    Sources.push_back({I.Value, stridesOf(G, I)});
  for (ValueId V = 0; V < G.size(); ++V)
    if (G[V].Opcode == Op::Matmul) {
      Sources.push_back({V, denseStrides(G[V].Extents)});
      IsMatrix[G[V].Operands[0]] = IsMatrix[G[V].Operands[1]] = true;
    }
  // A matmul that Weft computes is row-major too, though that is not required.
  std::vector<LaidOut> Preferred = Sources;
  for (ValueId V = 0; V < G.size(); ++V)
    if (ValueId Product = summedProduct(G.nodes(), V);
        Product != NoValue && G[V].rank() + 1 == G[Product].rank() &&
        llvm::all_of(G[Product].Operands, [&](ValueId Operand) {
          return G[Operand].Opcode == Op::Broadcast;
        }))
      Preferred.push_back({V, denseStrides(G[V].Extents)});
  Orders = inferAllocationOrder(G, Preferred, Sizes);
  for (const Node &N : G.nodes())
    for (unsigned Side = 0; isStagedProduct(N) && Side < 2; ++Side)
      if (ValueId V = sourceOf(G.nodes(), N.Operands[Side]);
          N.Bits & stagedBit(Side) &&
          !Box::find(G.nodes(), N.Operands[Side], N.rank() - 3 + 2 * Side,
                     N.rank() - 2, denseStrides(G[V].Extents, Orders[V])))
        llvm::sort(Orders[V]);
  for (ValueId V = 0; V < G.size(); ++V) {
    if (IsMatrix[V] &&
        !isMatrixLayout(G[V].Extents, denseStrides(G[V].Extents, Orders[V])))
      llvm::sort(Orders[V]);
    Strides[V] = denseStrides(G[V].Extents, Orders[V]);
  }
  auto Require = [&](ValueId V, Shape Given) {
    Strides[V] = std::move(Given);
    Orders[V].clear();
  };
  for (LaidOut &Source : Sources)
    Require(Source.Value, Source.Strides);
  for (const Output &O : G.Outputs) {
    if (O.Updates) {
      Overwritten[O.Value] = G[O.Value].Opcode == Op::Copy;
      Require(O.Value, stridesOf(G, G.Inputs[*O.Updates]));
    } else if (O.Strides) {
      Require(O.Value, *O.Strides);
    }
  }
  for (const Output &O : G.Outputs)
    if (auto W = AliasViews && !O.Strides && !O.Updates ? asWindow(G, O.Value)
                                                        : std::nullopt)
      Windows[O.Value] = G[W->Base].Opcode == Op::Input &&
                         !G.isUpdated(G[W->Base].Bits) &&
                         !G.Inputs[G[W->Base].Bits].OnHost;
}

std::string Schedule::freshName(StringRef Like) const {
  std::string Name = Like.str();
  for (unsigned I = 1; Values.contains(Name); ++I)
    Name = (Like + "_" + Twine(I)).str();
  return Name;
}

ValueId Schedule::addValue(StringRef Name, Node N, AxisList Order) {
  ValueId V = Values[Name] = Nodes.size();
  Names.push_back(Name.str());
  Strides.push_back(denseStrides(N.Extents, Order));
  Orders.push_back(std::move(Order));
  Nodes.push_back(std::move(N));
  Owner.push_back(V);
  StoredBy.push_back(Kernels.size() - 1);
  Overwritten.push_back(false);
  Windows.push_back(false);
  return V;
}

Error Schedule::addPart(ArrayRef<ValueId> Results, ArrayRef<ValueId> Recomputed,
                        bool NewKernel, Location Where) {
  auto Refuse = [&](ValueId V, const Twine &Reason) {
    return invalidSchedule("'" + Names[V] + "' " + Reason, Where);
  };
  if (NewKernel)
    Kernels.emplace_back().Where = Where;
  int Current = Kernels.size() - 1;
  auto IsReady = [&](ValueId V) {
    return Nodes[V].Opcode == Op::Input ||
           (isStored(V) && StoredBy[V] < Current);
  };
  for (ValueId V : Results) {
    const Node &N = Nodes[V];
    if (N.Opcode == Op::Input || isStored(V) || isEmpty(N))
      return Refuse(V, "is in memory already");
    StoredBy[V] = Current;
    if (N.Opcode == Op::Scatter)
      Overwritten[N.Operands[0]] = true;
    for (auto [I, Operand] : llvm::enumerate(N.Operands))
      if (((N.Opcode == Op::Scatter && I == 0) || N.Opcode == Op::Matmul) &&
          !IsReady(Operand)) {
        std::optional<Window> W =
            N.Opcode == Op::Matmul ? asMatrix(G, Operand) : std::nullopt;
        if (!W || !IsReady(W->Base))
          return Refuse(V, "needs an earlier kernel to store '" +
                               Names[Operand] + "'; add kernel(" +
                               Names[Operand] + ")");
      }
  }
  if (NewKernel && Results.size() == 1 &&
      Nodes[Results[0]].Opcode == Op::Matmul) {
    Kernels.back().Matmul = Results[0];
    return Error::success();
  }

  Part P{extractFragment(Nodes, Results, [&](ValueId V) {
    return IsReady(V) && !Overwritten[V] && !llvm::is_contained(Recomputed, V);
  })};
  if (P.Values.size() > MaxTensors)
    return makeError(ErrorCode::LimitExceeded,
                     "a kernel's part may have " + Twine(MaxTensors) +
                         " tensors; divide it with kernel(...)",
                     Where);
  for (auto [V, N] : llvm::enumerate(P.Values.Nodes)) {
    ValueId Origin = P.Values.Origin[V];
    P.Tensors.emplace_back().Name = Names[Origin];
    P.Tensors.back().Where = Where;
    bool Unreadable = N.Opcode == Op::Matmul ||
                      (N.Opcode == Op::Scatter && !P.Values.IsResult[V]);
    for (ValueId Operand : readOperands(N))
      if (P.Values[Operand].Opcode == Op::Scatter)
        Unreadable = true, Origin = P.Values.Origin[Operand];
    if (Unreadable)
      return Refuse(
          Origin,
          "must be finished by a kernel before others read it; add kernel(" +
              Names[Origin] + ")");
  }
  Kernels.back().Parts.push_back(std::move(P));
  for (const Part &Each : Kernels.back().Parts)
    for (auto [N, Origin] :
         llvm::zip_equal(Each.Values.Nodes, Each.Values.Origin))
      if (N.Opcode == Op::Input && Overwritten[Origin])
        return Refuse(Origin,
                      "is read here, but a scatter overwrites it by then");
  return Error::success();
}

Error Schedule::finish() {
  SmallVector<ValueId> Left;
  for (const Output &O : G.Outputs)
    if (!isStored(O.Value) && !isEmpty(G[O.Value]) && !Windows[O.Value])
      Left.push_back(O.Value);
  return Left.empty()
             ? Error::success()
             : addPart(Left, {}, true,
                       Commands.empty() ? Location() : Commands.back().Where);
}

Shape weft::indexedSizes(const Schedule &S, const Fragment &F) {
  Shape Sizes;
  auto Add = [&](const Expr &Size) {
    if (Size.max() > limits::NarrowIndex && !llvm::is_contained(Sizes, Size))
      Sizes.push_back(Size);
  };
  for (ValueId V = 0; V < F.size(); ++V) {
    // No index runs over all the terms of a matmul.
    if (!isElementwise(F[V].Opcode) && F[V].Opcode != Op::Broadcast)
      Add(product(F[V].Extents));
    if (F.IsResult[V] || F[V].Opcode == Op::Input)
      Add(span(F[V].Extents, S.strides(F.Origin[V])));
    for (const Expr &Offset : F[V].Offsets)
      Add(maximum(Offset, -Offset));
  }
  return Sizes;
}
