//===- PlanKernel.cpp - A kernel's shape and parameters -------------------===//
#include "Planner.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace weft;
using llvm::Twine;

unsigned KernelContext::parameter(LaunchArgument Argument, bool Written) {
  size_t I = llvm::find_if(Arguments,
                           [&](const LaunchArgument &A) {
                             return A.Kind == Argument.Kind &&
                                    A.Index == Argument.Index &&
                                    A.Value == Argument.Value;
                           }) -
             Arguments.begin();
  if (I == Arguments.size()) {
    Parameter New{Argument.Kind, Target::VectorBytes, false, Argument.Value};
    if (Argument.Kind == LaunchArgument::Address) {
      const Buffer &B = Argument.Index < Buffers.size()
                            ? Buffers[Argument.Index]
                            : Scratch[Argument.Index - Buffers.size()];
      if (B.Place != Buffer::Workspace)
        New.Alignment = B.Place == Buffer::Input
                            ? S.graph().Inputs[B.Index].Alignment
                            : S.graph().Outputs[B.Index].Alignment;
      if (llvm::all_of(B.Strides, std::mem_fn(&Expr::isNonNegative)))
        New.Size = span(B.Extents, B.Strides);
    }
    Kernel.Parameters.push_back(std::move(New));
    Arguments.push_back(std::move(Argument));
  }
  Kernel.Parameters[I].Written |= Written;
  return I;
}

static Error checkLaunchShape(KernelContext &K, Part &P,
                              const LoopGraph &Loops) {
  for (ValueId V = 0; V < P.Values.size(); ++V) {
    if (!Loops.Tensors[V].HasLoops)
      continue;
    auto Check = [&](LoopKind Kind, int64_t Limit, unsigned *Largest) -> Error {
      Expr Total = 1;
      for (auto [At, L] : llvm::enumerate(P.domain(V).loops()))
        if (L.Kind == Kind && (Total = Total * L.Extent).min() > Limit)
          return refuseTensor(P, V,
                              "has " + Total.str() + " iterations on its " +
                                  nameOf(Kind) + " axes, up to axis " +
                                  Twine(At) + "; the target allows " +
                                  Twine(Limit),
                              L.Where);
      if (Largest)
        *Largest = std::max<unsigned>(*Largest, Total.constant());
      return Error::success();
    };
    if (Error Err = Check(LoopKind::Thread, Target::MaxBlock, &K.Kernel.Block))
      return Err;
    if (Error Err = Check(LoopKind::Cluster, K.T.MaxCluster, &K.Kernel.Cluster))
      return Err;
    if (Error Err = Check(LoopKind::Grid, INT32_MAX, nullptr))
      return Err;
  }
  return Error::success();
}

/// Visits every expression of \p Kernel, and says which are addresses.
static void forEachExpr(KernelPlan &Kernel,
                        llvm::function_ref<void(Expr &, bool)> Visit) {
  for (size_t I = Kernel.Parameters.size(); I--;)
    if (Kernel.Parameters[I].Kind == LaunchArgument::Address) {
      // A visit may add parameters, and so move this one.
      Expr Size = Kernel.Parameters[I].Size;
      Visit(Size, false);
      Kernel.Parameters[I].Size = Size;
    }
  for (PartPlan &P : Kernel.Parts) {
    Visit(P.Clusters, false);
    for (Step &S : P.Steps) {
      Visit(S.Index, S.Kind == Step::Load || S.Kind == Step::Store);
      Visit(S.Other, S.Kind == Step::Copy);
      for (Condition &C : llvm::concat<Condition>(S.When, S.Fills))
        Visit(C.Value, false);
    }
  }
}

/// \p E, with each long sum of sizes left to the launcher. \p Sums gains their
/// values, by the names of the symbols that stand for them.
static Expr nameSums(const Expr &E, llvm::StringMap<Expr> &Sums) {
  Expr Uniform = E - E.constant(), Rest = E.constant();
  for (const Term &T : E.terms()) {
    Expr Own = Expr::of(T);
    if (Own.isUniform())
      continue;
    Uniform = Uniform - Own;
    Shape Arguments;
    for (const Expr &Argument : T.Of->arguments())
      Arguments.push_back(nameSums(Argument, Sums));
    Rest = Rest + (T.Of->Kind == Atom::Variable
                       ? Own
                       : T.Of->apply(Arguments) * T.Coefficient);
  }
  size_t Count = 0;
  Uniform.forEachSymbol([&](const Atom &) { ++Count; });
  if (Count <= limits::TermsOfParameter)
    return Rest + Uniform;
  int64_t Scale = Uniform.terms()[0].Coefficient < 0 ? -1 : 1;
  Expr Sum = *exactDiv(Uniform * Scale, Uniform.divisor());
  std::string Name = "sum." + llvm::utohexstr(Sum.hash());
  Sums[Name] = Sum;
  return Rest +
         Expr::symbol(Name, Sum.min(), Sum.max()) * (Scale * Uniform.divisor());
}

/// Passes the symbols that the steps use, and widens indices that need it.
static void addSizes(KernelContext &K) {
  llvm::StringSet<> Symbols;
  forEachExpr(K.Kernel, [&](Expr &E, bool IsAddress) {
    E.forEachSymbol([&](const Atom &A) { Symbols.insert(A.Name); });
    K.fitIndices(E, IsAddress);
  });
  bool TooMany = K.Arguments.size() + Symbols.size() > limits::KernelParameters;
  llvm::StringMap<Expr> Sums;
  forEachExpr(K.Kernel, [&](Expr &E, bool) {
    if (TooMany)
      E = nameSums(E, Sums);
    E.forEachSymbol([&](const Atom &A) {
      K.parameter({LaunchArgument::Size, 0, Expr::symbol(A.Name)});
    });
  });
  for (LaunchArgument &A : K.Arguments)
    if (const Atom *Symbol = A.Value.asAtom();
        Symbol && Sums.contains(Symbol->Name))
      A.Value = Sums[Symbol->Name];
}

Error weft::planKernel(KernelContext &K, Kernel &Scheduled) {
  std::vector<LoopGraph> Loops;
  for (Part &P : Scheduled.Parts) {
    Expected<LoopGraph> Built = LoopGraph::build(P);
    if (!Built)
      return Built.takeError();
    if (Error Err =
            checkLaunchShape(K, P, Loops.emplace_back(std::move(*Built))))
      return Err;
    for (const Expr &Size : indexedSizes(K.S, P.Values))
      K.Kernel.WideIndices |=
          !K.S.sizes().implies(Condition::lessEqual(Size, limits::NarrowIndex));
  }
  K.Kernel.MinBlocks =
      std::min(Scheduled.MinBlocks,
               K.T.ThreadsPerSM /
                   unsigned(llvm::alignTo(K.Kernel.Block, Target::WarpSize)));
  for (auto [P, Graph] : llvm::zip_equal(Scheduled.Parts, Loops))
    if (Error Err = Planner(K, P, Graph).run())
      return Err;

  for (const PartPlan &P : K.Kernel.Parts)
    K.Grid = K.Grid + P.Clusters * K.Kernel.Cluster;
  addSizes(K);
  hoistSteps(K.Kernel);
  if (K.Arguments.size() > limits::KernelParameters)
    return makeError(ErrorCode::InvalidSchedule,
                     "a kernel may use " + Twine(limits::KernelParameters) +
                         " tensors and sizes",
                     Scheduled.Where);
  return Error::success();
}
