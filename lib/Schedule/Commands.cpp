//===- Commands.cpp - The schedule language -------------------------------===//
#include "CommandRunner.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;

void CommandRunner::bindArguments(StringRef Signature) {
  Signature.split(Parameters, ' ', -1, /*KeepEmpty=*/false);
  Arguments.resize(Parameters.size());
  for (auto [I, A] : llvm::enumerate(C.Arguments)) {
    size_t At =
        A.Keyword.empty() ? I : llvm::find_if(Parameters, [&](StringRef P) {
                                  return P.rtrim('?') == A.Keyword;
                                }) - Parameters.begin();
    if (check(At < Parameters.size() && !Arguments[At],
              C.Name + " takes (" + llvm::join(Parameters, ", ") +
                  "), each once"))
      Arguments[At] = &A;
  }
  for (auto [Name, A] : llvm::zip_equal(Parameters, Arguments))
    check(A || Name.ends_with("?"),
          C.Name + " lacks its argument '" + Name + "'");
}

ValueId CommandRunner::global(const Argument &A) {
  auto Found = S.Values.find(A.Text);
  if (check(A.Kind == Argument::Word, C.Name + " expects a tensor's name") &&
      check(Found != S.Values.end() && Found->second != NoValue,
            "no output needs a tensor named '" + A.Text + "'"))
    return Found->second;
  return 0;
}

ValueId CommandRunner::local(const Argument &A) {
  auto &Tensors = part().Tensors;
  ValueId V = std::ranges::find(Tensors, A.Text, &ScheduledTensor::Name) -
              Tensors.begin();
  if (V == Tensors.size())
    V = llvm::find(values().Origin, global(A)) - values().Origin.begin();
  if (!check(V < Tensors.size(),
             "'" + A.Text + "' is not in the current kernel"))
    return 0;
  Tensors[V].Mentioned = true;
  Tensors[V].Where = Tensors[part().leader(V)].Where = C.Where;
  return V;
}

Expr CommandRunner::size(unsigned I) {
  const Argument &A = *Arguments[I];
  Expr E = S.Sizes.refine(A.Kind == Argument::Word ? Expr::symbol(A.Text)
                                                   : A.Number);
  check(A.Kind == Argument::Word || A.Kind == Argument::Integer,
        "'" + Parameters[I].rtrim('?') + "' must be a whole number or a size");
  E.mentions([&](const Atom &Symbol) {
    // Every other symbol of the function is assumed positive, or is a constant.
    return !check(Symbol.Lowest > 0 ||
                      S.Sizes.isOpen(Expr::symbol(Symbol.Name)),
                  "the function has no size named '" + Symbol.Name + "'");
  });
  check(!E.overflowed() &&
            (!E.isConstant() || std::abs(E.constant()) < int64_t(1) << 48),
        "'" + Parameters[I].rtrim('?') + "' is too large");
  return Failure.empty() ? E : 1;
}

unsigned CommandRunner::axis(const Argument &A, size_t Count) {
  int64_t Axis = A.Number.constant(), Size = Count;
  if (check(A.Kind == Argument::Integer && A.Number.isConstant(),
            "an axis must be a whole number") &&
      check(-Size <= Axis && Axis < Size, quoted() + " has " + Twine(Count) +
                                              " axes here, so no axis " +
                                              Twine(Axis)))
    return Axis < 0 ? Axis + Size : Axis;
  return 0;
}

AxisList CommandRunner::permutation(unsigned I, size_t Count) {
  AxisList Order;
  for (const Argument &A : items(I))
    Order.push_back(axis(A, Count));
  AxisList All = axisRange(0, Count);
  check(std::is_permutation(Order.begin(), Order.end(), All.begin(), All.end()),
        "the list must have each of the " + Twine(Count) + " axes of " +
            quoted() + " once");
  return Order;
}

template <typename Enum> Enum CommandRunner::word(unsigned I, Enum Last) {
  SmallVector<StringRef> Words;
  for (Enum E : llvm::enum_seq_inclusive(
           Enum(), Last, llvm::force_iteration_on_noniterable_enum)) {
    if (Arguments[I]->Kind == Argument::Word && Arguments[I]->Text == nameOf(E))
      return E;
    Words.push_back(nameOf(E));
  }
  check(false,
        "'" + Parameters[I] + "' must be one of " + llvm::join(Words, ", "));
  return Enum();
}

void CommandRunner::transform(
    std::function<void(LoopDomain &, unsigned &)> Apply) {
  if (!Failure.empty())
    return;
  Apply(part().domain(T), part().NextId);
  if (tensor().History)
    tensor().History->push_back(std::move(Apply));
  Expr Points = 1;
  for (const Nest::Loop &L : loops())
    Points = Points * L.Extent;
  check(loops().size() <= Schedule::MaxLoops && !Points.overflowed(),
        quoted() + " would have too many loops or iterations");
  // A merge uses its variable twice, so repeated merges can make an index grow
  // exponentially.
  int Budget = 4096;
  for (const Nest::Base &B : part().domain(T).nest().Bases)
    B.Value.fitsBudget(Budget);
  for (const Nest::Loop &L : loops())
    L.Coordinate.fitsBudget(Budget);
  check(Budget >= 0, "the index of " + quoted() + " would be too long");
}

void CommandRunner::begin() {
  auto Globals = [&](unsigned I) {
    return llvm::map_to_vector(items(I),
                               [&](const Argument &A) { return global(A); });
  };
  SmallVector<ValueId> Results = Globals(0), Recomputed = Globals(1);
  check(!Results.empty(), C.Name + " needs a tensor to compute");
  bool NewKernel = C.Name == "kernel";
  if (check(NewKernel ||
                (!S.Kernels.empty() && !S.Kernels.back().Parts.empty()),
            "part must follow a kernel that is not a matmul"))
    if (Error Err = S.addPart(Results, Recomputed, NewKernel, C.Where))
      Failure = llvm::toString(std::move(Err));
}

void CommandRunner::split() {
  unsigned Axis = axis(1);
  bool ByOuter = Arguments[3];
  if (!check(!Arguments[2] == ByOuter,
             "split takes the extent of either the inner or the outer part"))
    return;
  Expr Given = size(2 + ByOuter);
  // The automatic scheduler splits by extents, and none is 0 in loops that run.
  check(S.Sizes.implies(Condition::less(0, Given)) || S.Sizes.mayBeEmpty(Given),
        "axis " + Twine(Axis) + " of " + quoted() + " cannot be split by " +
            Given.str());
  transform([=](LoopDomain &D, unsigned &Id) {
    const Expr &Extent = D.loops()[Axis].Extent;
    Expr Other = exactDiv(Extent, Given).value_or(ceilDiv(Extent, Given));
    D.split(Axis, ByOuter ? Given : Other, ByOuter ? Other : Given, Id);
  });
}

void CommandRunner::merge() {
  unsigned Axis = axis(1);
  if (check(Axis + 1 < loops().size(), "axis " + Twine(Axis) +
                                           " is the last of " + quoted() +
                                           ", and has none to merge with"))
    check(loops()[Axis].Kind == loops()[Axis + 1].Kind,
          "axes " + Twine(Axis) + " and " + Twine(Axis + 1) + " of " +
              quoted() + " are of different kinds");
  transform([=](LoopDomain &D, unsigned &Id) { D.merge(Axis, Id); });
}

void CommandRunner::reorder() {
  transform([Order = permutation(1, loops().size())](
                LoopDomain &D, unsigned &) { D.reorder(Order); });
}

void CommandRunner::reverse() {
  transform([Axis = axis(1)](LoopDomain &D, unsigned &) { D.reverse(Axis); });
}

void CommandRunner::resize() {
  unsigned Axis = axis(1);
  Expr Before = size(2), After = size(3);
  if (!Failure.empty())
    return;
  Expr Extent = loops()[Axis].Extent + Before + After;
  std::string What = "axis " + std::to_string(Axis) + " of " + quoted();
  tensor().History.reset();
  bool Widens = S.Sizes.implies(Condition::lessEqual(0, Before)) &&
                S.Sizes.implies(Condition::lessEqual(0, After));
  check(Widens || S.Sizes.implies(Condition::less(0, Extent)),
        What + " would be left with no iterations");
  transform([&](LoopDomain &D, unsigned &Id) {
    // Growing by a symbolic amount only pads the loop to a bound, so the
    // positions that it reaches stay the same.
    if (!(Widens && !After.isConstant()) &&
        D.resizeBase(Axis, Before, After, Id))
      return;
    if (check(Widens,
              What + " can be narrowed only before it is split or merged"))
      D.widen(Axis, Before, Before, Extent, Id);
  });
}

void CommandRunner::align() {
  unsigned Axis = axis(1);
  Expr To = size(2);
  if (!Failure.empty())
    return;
  Expr Pitch = Arguments[3] ? size(3) : loops()[Axis].Extent;
  check(To.isConstant() && To.constant() > 0, "'to' must be a positive number");
  transform([=](LoopDomain &D, unsigned &Id) {
    // Row numbers the current row, and Start is where in it the loop begins.
    Expr Row, Iteration, Start;
    SmallVector<unsigned> Own;
    for (const Nest::Base &B : D.nest().Bases)
      if (D.loops()[Axis].dependsOn(B.Id)) {
        Own.push_back(B.Id);
        Start = Start * B.Extent + B.Value;
      }
    for (const Nest::Loop &L : D.loops().drop_front(Axis))
      Start = Start.substitute(L.variable(), 0);
    for (const Nest::Loop &L : D.loops().take_front(Axis)) {
      // The tiles of the same axis are in one row.
      if (L.dependsOn(Own))
        continue;
      Row = Row * L.Extent + L.Coordinate;
      Iteration = Iteration * L.Extent + L.variable();
    }
    D.widen(Axis, (Iteration * Pitch + Start) % To,
            (Row * Pitch + D.inBases(Start)) % To,
            D.loops()[Axis].Extent + To - 1, Id);
  });
}

void CommandRunner::parallelize() {
  transform([Axis = axis(1), Kind = word(2, LoopKind::Vector),
             Where = C.Where](LoopDomain &D, unsigned &Id) {
    // These kinds need a constant extent, so they take the assumed bound.
    const Expr &Extent = D.loops()[Axis].Extent;
    if (Kind >= LoopKind::Cluster && !Extent.isConstant() &&
        Extent.max() <= INT32_MAX)
      D.widen(Axis, 0, 0, Extent.max(), Id);
    D.setKind(Axis, Kind, Where);
  });
}

void CommandRunner::setLoopDomain() {
  ValueId Like = local(*Arguments[1]);
  const IdModel &Ids = part().ids();
  std::optional<LoopDomain> Domain =
      Propagator(values(), Ids, Like, part().domain(Like), part().NextId)
          .domainFor(T);
  if (check(Domain.has_value(), "no axis of " + quoted() +
                                    " connects to one of '" +
                                    part().Tensors[Like].Name + "'"))
    tensor().adopt(Domain);
}

void CommandRunner::propagate() {
  auto Targets = llvm::map_to_vector(
      items(1), [&](const Argument &A) { return local(A); });
  if (!Arguments[1])
    llvm::append_range(Targets, llvm::seq(values().size()));
  const IdModel &Ids = part().ids();
  unsigned &NextId = part().NextId;
  std::optional<Propagator> From(std::in_place, values(), Ids, T,
                                 part().domain(T), NextId);
  // Where a result is wider than the source, one loop covers both.
  auto Needed = From->shortfall();
  if (!Arguments[1] && tensor().History &&
      llvm::count(Needed, std::pair<int64_t, int64_t>()) <
          ptrdiff_t(Needed.size())) {
    LoopDomain Wider = part().plainDomain(T);
    for (auto [Axis, Ends] : llvm::enumerate(Needed))
      if (Ends.first || Ends.second)
        Wider.resizeBase(Axis, Ends.first, Ends.second, NextId);
    for (auto &Apply : *tensor().History)
      Apply(Wider, NextId);
    tensor().adopt(Wider);
    From.emplace(values(), Ids, T, Wider, NextId);
  }
  for (ValueId V : Targets)
    if (auto Domain = part().leader(V) == part().leader(T)
                          ? std::nullopt
                          : From->domainFor(V)) {
      ScheduledTensor &Follower = part().Tensors[part().leader(V)];
      Follower.adopt(Domain);
      Follower.Propagated = true;
    }
}

void CommandRunner::inlineAt() {
  Expr Position = size(1);
  check(Position.isConstant() &&
            Position.constant() >= ScheduledTensor::Deepest &&
            Position.constant() <= int64_t(Schedule::MaxLoops),
        "a position is a number of loops, or -1 for the deepest");
  tensor().Position = Position.constant();
  tensor().InlinedAt = C.Where;
}

void CommandRunner::recompute() {
  for (const Argument &A : items(0))
    if (T = local(A); check(!isCollective(values()[T]),
                            quoted() + " is a reduction, scan, sort or "
                                       "scatter, which cannot be recomputed"))
      tensor().Recomputed = true;
}

void CommandRunner::prefetch() {
  tensor().Prefetched =
      check(values().copiesInput(T),
            quoted() + " is not the cache_after of a tensor in global memory");
}

void CommandRunner::stream() {
  for (const Argument &A : items(0))
    if (T = local(A);
        check(values()[T].Opcode == Op::Input,
              quoted() + " is not in memory, so it is not loaded"))
      tensor().Streamed = true;
}

void CommandRunner::minBlocks() {
  Expr Count = size(0);
  if (check(Count.isConstant() && Count.constant() >= 1 &&
                Count.constant() <= 32,
            "'count' must be from 1 to 32"))
    S.Kernels.back().MinBlocks = Count.constant();
}

void CommandRunner::setAllocationOrder() {
  ValueId V = values().Origin[T];
  AxisList Order = permutation(1, values()[T].rank());
  if (!Failure.empty())
    return;
  if (!values().IsResult[T]) {
    check(values()[T].Opcode != Op::Input, quoted() + " is in memory already");
    part().Tensors[T].Order = Order;
    return;
  }
  Shape Strides = denseStrides(values()[T].Extents, Order);
  if (S.order(V).empty()) {
    check(Strides == S.strides(V), quoted() + " has a required layout");
    return;
  }
  S.Strides[S.Owner[V]] = Strides;
  S.Orders[S.Owner[V]] = Order;
}

Error CommandRunner::run() {
  enum Needs { Nothing, InKernel, Tensor, Creates };
  static constexpr struct {
    llvm::StringLiteral Name, Signature;
    Needs Kind;
    void (CommandRunner::*Run)();
  } Table[] = {
      {"assume", "condition", Nothing, &CommandRunner::assume},
      {"kernel", "results recomputes?", Nothing, &CommandRunner::begin},
      {"part", "results recomputes?", Nothing, &CommandRunner::begin},
      {"split", "t axis inner? outer?", Tensor, &CommandRunner::split},
      {"merge", "t axis", Tensor, &CommandRunner::merge},
      {"reorder", "t order", Tensor, &CommandRunner::reorder},
      {"reverse", "t axis", Tensor, &CommandRunner::reverse},
      {"resize", "t axis before after", Tensor, &CommandRunner::resize},
      {"align", "t axis to pitch?", Tensor, &CommandRunner::align},
      {"parallelize", "t axis kind", Tensor, &CommandRunner::parallelize},
      {"set_loop_domain", "t like", Tensor, &CommandRunner::setLoopDomain},
      {"propagate", "t to?", Tensor, &CommandRunner::propagate},
      {"inline_at", "t position", Tensor, &CommandRunner::inlineAt},
      {"inline_most", "", InKernel, &CommandRunner::inlineMost},
      {"cache_after", "t", Creates, &CommandRunner::cacheAfter},
      {"cache_before", "t", Creates, &CommandRunner::cacheBefore},
      {"cache_fork", "t", Creates, &CommandRunner::cacheFork},
      {"rfactor", "t axes", Creates, &CommandRunner::rfactor},
      {"defer", "tensors", InKernel, &CommandRunner::defer},
      {"recompute", "tensors", InKernel, &CommandRunner::recompute},
      {"prefetch", "t", Tensor, &CommandRunner::prefetch},
      {"stream", "tensors", InKernel, &CommandRunner::stream},
      {"tensorize", "t instruction stages? run?", Tensor,
       &CommandRunner::tensorize},
      {"set_memory", "t memory", Tensor, &CommandRunner::setMemory},
      {"set_allocation_order", "t order", Tensor,
       &CommandRunner::setAllocationOrder},
      {"disable", "passes", InKernel, &CommandRunner::disable},
      {"min_blocks", "count", InKernel, &CommandRunner::minBlocks}};
  const auto *Found =
      llvm::find_if(Table, [&](const auto &E) { return E.Name == C.Name; });
  auto Distance = [&](const auto &E) {
    return E.Name.edit_distance_insensitive(C.Name);
  };
  const auto &Entry = Found != std::end(Table)
                          ? *Found
                          : *std::ranges::min_element(Table, {}, Distance);
  if (check(Entry.Name == C.Name, "unknown command '" + C.Name +
                                      "'; did you mean '" + Entry.Name + "'?"))
    bindArguments(Entry.Signature);
  check(C.Result.empty() || Entry.Kind == Creates, C.Name + " gives no tensor");
  if (Failure.empty() && Entry.Kind != Nothing) {
    if (S.Kernels.empty())
      if (Error Err = S.finish())
        return locate(std::move(Err), C.Where);
    if (check(!S.Kernels.empty() && !S.Kernels.back().Parts.empty(),
              "there is no kernel with loops to schedule here") &&
        Entry.Kind >= Tensor)
      T = local(*Arguments[0]);
  }
  if (Failure.empty())
    (this->*Entry.Run)();
  return Failure.empty() ? Error::success() : invalidSchedule(Failure, C.Where);
}

Error Schedule::apply(const Command &C) {
  Commands.push_back(C);
  return CommandRunner(*this, C).run();
}
