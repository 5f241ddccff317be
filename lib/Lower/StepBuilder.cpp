//===- StepBuilder.cpp - Appends steps, and numbers their values ----------===//
#include "StepBuilder.h"

using namespace weft;
using namespace weft::lower;

void StepBuilder::fail(ValueId V, const Twine &Reason) {
  if (!Failure)
    Failure.emplace(V, Reason.str());
}

ir::StepId StepBuilder::add(ir::Step S) {
  constexpr size_t MaxSteps = 1 << 18;
  if (!Binders.empty())
    S.mentions([&](const Atom &A) {
      if (A.Kind == Atom::Variable && A.Id >= ir::FirstBoundId)
        if (Value By = Binders[A.Id - ir::FirstBoundId];
            !llvm::is_contained(S.Bindings, By))
          S.Bindings.push_back(By);
      return false;
    });
  if (S.isPure()) {
    uint64_t Hash = S.hash();
    for (const Scope &Open : Scopes)
      for (auto [Same, Id] : llvm::make_range(Open.Pure.equal_range(Hash)))
        if (Result[Id] == S)
          return Id;
    Scopes.back().Pure.emplace(Hash, Result.Steps.size());
  }
  if (Result.Steps.size() == MaxSteps)
    fail(Current,
         "takes the kernel past " + Twine(MaxSteps) + " unrolled steps");
  Stretch += S.has(ir::Boundary);
  return Scopes.back().Steps->emplace_back(Result.add(std::move(S)));
}

State StepBuilder::addResults(ir::Step S) {
  ir::StepId Id = add(std::move(S));
  return llvm::map_to_vector<3>(llvm::seq<unsigned>(Result[Id].Results.size()),
                                [&](unsigned I) { return Value{Id, I}; });
}

Value StepBuilder::select(const MaybePredicate &When,
                          llvm::function_ref<Value()> Then,
                          llvm::function_ref<Value()> Else) {
  if (!When || When->empty())
    return When ? Then() : Else();
  Value A = Then(), B = Else();
  return A == B ? A : add(ir::Select{*When}, typeOf(A), {A, B});
}

State StepBuilder::select(const MaybePredicate &When, const State &Then,
                          const State &Else) {
  State Picked;
  for (auto [A, B] : llvm::zip_equal(Then, Else))
    Picked.push_back(select(When, [A] { return A; }, [B] { return B; }));
  return Picked;
}

void StepBuilder::beginLoop(const Expr &Variable, const Expr &Start,
                            const Expr &End) {
  ir::StepId Id = add({ir::Loop{Variable, End, {}, Start}});
  Scopes.push_back({&Result[Id].as<ir::Loop>()->Body, Variable, End, Start});
}

std::pair<Expr, Expr> StepBuilder::countRounds(size_t Depth) const {
  Expr Round, Rounds = 1;
  for (size_t I = 1; I <= Depth; ++I) {
    const Scope &Loop = Scopes[I];
    Round = Round * (Loop.Count - Loop.Start) + Loop.Variable - Loop.Start;
    Rounds = Rounds * (Loop.Count - Loop.Start);
  }
  return {Round, Rounds};
}

void StepBuilder::insert(ir::Step S, size_t Depth, bool AtStart) {
  ir::StepId Id = add(std::move(S));
  Scopes.back().Steps->pop_back();
  ir::Block &Steps = *Scopes[Depth].Steps;
  Steps.insert(AtStart ? Steps.begin() : Steps.end() - 1, Id);
}
