//===- AddTensors.cpp - Caches and partial reductions ---------------------===//
#include "CommandRunner.h"

using namespace weft;

std::string CommandRunner::resultName(StringRef Suffix) {
  check(!S.Values.contains(C.Result),
        "there is a tensor named '" + C.Result + "' already");
  return C.Result.empty() ? S.freshName(part().Tensors[T].Name + Suffix.str())
                          : C.Result;
}

ValueId CommandRunner::insert(ValueId At, Node N, std::string Name) {
  Fragment &F = values();
  check(F.size() < Schedule::MaxTensors,
        "the kernel would have too many tensors");
  for (Node &Reader : F.Nodes)
    for (ValueId &Operand : Reader.Operands)
      Operand += Operand >= At;
  T += T >= At;
  part().Ids.reset();
  F.Nodes.insert(F.Nodes.begin() + At, std::move(N));
  F.Origin.insert(F.Origin.begin() + At, NoValue);
  F.IsResult.insert(F.IsResult.begin() + At, false);
  S.Values.try_emplace(Name, NoValue);
  ScheduledTensor &New = *part().Tensors.emplace(part().Tensors.begin() + At);
  New.Name = std::move(Name);
  New.Where = C.Where;
  New.Mentioned = true;
  return At;
}

void CommandRunner::cacheAfter() {
  Node N = values()[T];
  if (!check(N.Opcode != Op::Scatter,
             quoted() +
                 " is a scatter, which no tensor of its kernel can read"))
    return;
  ValueId Cache =
      insert(T + 1, {Op::Copy, N.Type, N.Extents, {T}}, resultName("_cache"));
  if (N.Opcode != Op::Reduce) {
    part().Tensors[Cache].Domain = tensor().Domain;
    part().Tensors[Cache].History = tensor().History;
  }
  if (C.Name == "cache_after")
    for (Node &Reader : llvm::drop_begin(values().Nodes, Cache + 1))
      llvm::replace(Reader.Operands, T, Cache);
}

void CommandRunner::cacheFork() {
  if (!check(values().IsResult[T], quoted() + " is not stored by this kernel"))
    return;
  cacheAfter();
  if (!Failure.empty())
    return;
  values().IsResult[T] = false;
  values().IsResult[T + 1] = true;
  values().Origin[T + 1] = values().Origin[T];
}

void CommandRunner::cacheBefore() {
  Node N = values()[T];
  if (!check(N.Opcode != Op::Input && N.Opcode != Op::Scatter &&
                 (N.Opcode != Op::Reduce || N.Offsets.empty()),
             quoted() + " is not computed here, or has no value of its own"))
    return;
  ValueId Cache = insert(T, N, resultName("_cache"));
  values().Nodes[T] = {Op::Copy, N.Type, N.Extents, {Cache}};
  part().Tensors[Cache].Domain = tensor().Domain;
  part().Tensors[Cache].History = tensor().History;
  if (N.Opcode == Op::Reduce) {
    tensor().Domain.reset();
    tensor().History.emplace();
  }
}

void CommandRunner::rfactor() {
  T = part().leader(T);
  Node N = values()[T];
  if (!check(N.Opcode == Op::Reduce && N.Offsets.empty(),
             quoted() + " is not a reduction, or is a partial one"))
    return;
  LoopDomain Domain = part().domain(T);
  ReducedLoops Reduced = findReducedLoops(Domain, N.Axes);
  SmallVector<bool> Chosen(Domain.loops().size());
  for (const Argument &A : items(1))
    if (unsigned Axis = axis(A, Chosen.size()); Failure.empty())
      Chosen[Axis] =
          check(Reduced.IsReduced[Axis] || Domain.loops()[Axis].Extent == 1,
                "axis " + Twine(Axis) + " of " + quoted() + " is not reduced");
  Shape Index = Domain.index();
  for (auto [Axis, Loop] : llvm::enumerate(Domain.loops()))
    for (auto [D, I] : llvm::enumerate(Index))
      check(!Reduced.IsReduced[Axis] ||
                llvm::is_contained(N.Axes, int64_t(D)) ||
                !Domain.inLoops(I).mentions(Loop.variable()),
            "axis " + Twine(Axis) + " of " + quoted() +
                " mixes reduced and kept axes");
  std::string Name = resultName("_partial");
  if (!Failure.empty())
    return;

  // The reduced loops that are left become leading axes of the partial result.
  auto Partial = std::make_shared<Nest>(Domain.nest()),
       Final = std::make_shared<Nest>();
  Node First{Op::Reduce, N.Type, {}, N.Operands, N.Axes, {}, 0, N.Join};
  SmallVector<AxisMap, 4> PartialAxes;
  for (const Nest::Base &B : Partial->Bases)
    if (llvm::none_of(llvm::zip_equal(Reduced.IsReduced, Partial->Loops),
                      [&](auto Pair) {
                        return std::get<0>(Pair) &&
                               B.Value.mentions(std::get<1>(Pair).variable());
                      }))
      Final->Bases.push_back(B);
  llvm::copy_if(Partial->Limits, std::back_inserter(Final->Limits),
                [&](const Condition &Limit) {
                  return !llvm::is_contained(Reduced.Mask, Limit);
                });
  for (auto [Axis, Loop] : llvm::enumerate(Partial->Loops)) {
    if (Reduced.IsReduced[Axis] && !Chosen[Axis]) {
      Nest::Base Extra{part().NextId++, Loop.Extent, Loop.variable()};
      Final->Bases.push_back(Extra);
      Extra.Redundant = true;
      Partial->Bases.push_back(Extra);
      Loop.Coordinate = Extra.variable();
      First.Offsets.push_back(Loop.Extent);
      PartialAxes.push_back({{Extra.Id}});
    }
    if (!Chosen[Axis])
      Final->Loops.push_back(Loop);
  }
  if (First.Offsets.empty()) {
    First.Offsets.push_back(1);
    PartialAxes.emplace_back();
  }
  int64_t Extras = First.Offsets.size();
  llvm::append_range(PartialAxes, Domain.axes());
  llvm::append_range(
      First.Extents,
      llvm::concat<const Expr>(First.Offsets, values()[N.Operands[0]].Extents));
  SmallVector<AxisMap, 4> FinalAxes = PartialAxes;
  for (int64_t &Axis : First.Axes) {
    First.Extents[Axis += Extras] = 1;
    FinalAxes[Axis] = {};
  }

  SmallVector<ValueId, 3> Components;
  for (ValueId Operand : N.Operands) {
    First.Type = computeType(values()[Operand].Type);
    First.Bits = Components.size();
    Components.push_back(insert(T, First, S.freshName(Name)));
  }
  part().Tensors[Components[0]].Domain.emplace(Partial, PartialAxes);
  part().Tensors[Components[0]].History.reset();
  tensor().Domain.emplace(Final, FinalAxes);
  tensor().History.reset();
  for (Node &Sibling : llvm::drop_begin(values().Nodes, T))
    if (areSiblings(Sibling, N)) {
      Sibling.Operands = Components;
      Sibling.Axes = axisRange(0, Extras);
    }
}

/// Stores the partial results of T, and has later kernels start from them.
void CommandRunner::storePartials(std::vector<bool> &Later) {
  Fragment &F = values();
  Node N = F[T];
  auto IsPartial = [&](ValueId V) {
    return F[V].Opcode == Op::Reduce && !F[V].Offsets.empty();
  };
  if (!check(N.Opcode == Op::Reduce && llvm::all_of(N.Operands, IsPartial) &&
                 F.Origin[T] != NoValue,
             quoted() +
                 " has had no rfactor, or is not a tensor of the function"))
    return;
  // Partial results lie one after another, each in the order of the loops.
  const LoopDomain &Domain = part().domain(N.Operands[0]);
  Shape Index = Domain.index();
  AxisList Order = axisRange(0, Index.size());
  auto Speed = [&](int64_t Axis) {
    int Fastest = -1;
    for (auto [I, L] : llvm::enumerate(Domain.loops()))
      if (Domain.inLoops(Index[Axis]).mentions(L.variable()))
        Fastest = I;
    return Fastest;
  };
  std::stable_sort(Order.begin() + N.Axes.size(), Order.end(),
                   [&](int64_t A, int64_t B) { return Speed(A) < Speed(B); });
  SmallVector<ValueId, 3> Stored;
  for (ValueId V : N.Operands) {
    Stored.push_back(
        F.Origin[V] = S.addValue(part().Tensors[V].Name,
                                 {Op::Input, F[V].Type, F[V].Extents}, Order));
    F.IsResult[V] = true;
  }
  for (ValueId V = 0; V < F.size(); ++V) {
    if (!areSiblings(F[V], N))
      continue;
    Later[V] = true;
    if (F.Origin[V] != NoValue) {
      S.Nodes[F.Origin[V]].Operands = Stored;
      S.Nodes[F.Origin[V]].Axes = N.Axes;
    }
  }
}

void CommandRunner::defer() {
  Fragment &F = values();
  std::vector<bool> Later(F.size());
  for (const Argument &A : items(0))
    if (T = local(A); Failure.empty() && !Later[T])
      storePartials(Later);
  if (!Failure.empty())
    return;
  SmallVector<ValueId> Results;
  for (ValueId V = 0; V < F.size(); ++V) {
    Later[V] = Later[V] ||
               llvm::any_of(F[V].Operands, [&](ValueId O) { return Later[O]; });
    if (Later[V] && F.IsResult[V])
      S.StoredBy[F.Origin[V]] = -1;
    else if (F.IsResult[V])
      Results.push_back(V);
  }
  Fragment Kept =
      extractFragment(F.Nodes, Results, [](ValueId) { return false; });
  std::vector<ScheduledTensor> Tensors;
  for (ValueId &V : Kept.Origin) {
    Tensors.push_back(part().Tensors[V]);
    Tensors.back().Domain = part().Tensors[part().leader(V)].Domain;
    V = F.Origin[V];
  }
  part().Values = std::move(Kept);
  part().Ids.reset();
  part().Tensors = std::move(Tensors);
}
