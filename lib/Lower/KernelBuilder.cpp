//===- KernelBuilder.cpp - A kernel's shape and parameters ----------------===//
#include "KernelBuilder.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace weft;
using namespace weft::lower;

unsigned KernelBuilder::parameter(LaunchArgument Argument, bool Written) {
  size_t I = llvm::find(Arguments, Argument) - Arguments.begin();
  if (I == Arguments.size()) {
    ir::Parameter New{Argument.Kind, Target::VectorBytes, false,
                      Argument.Value};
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
    Code.Parameters.push_back(std::move(New));
    Arguments.push_back(std::move(Argument));
  }
  Code.Parameters[I].Written |= Written;
  return I;
}

/// Makes the block and the cluster large enough for each tensor of \p P.
Error KernelBuilder::growLaunch(Part &P, const LoopGraph &Loops) {
  for (ValueId V = 0; V < P.Values.size(); ++V) {
    if (!Loops.Tensors[V].HasLoops)
      continue;
    for (auto [Kind, Limit] :
         {std::pair<LoopKind, int64_t>(LoopKind::Thread, Target::MaxBlock),
          {LoopKind::Cluster, T.MaxCluster},
          {LoopKind::Grid, INT32_MAX}}) {
      Expr Total = 1;
      for (auto [At, L] : llvm::enumerate(P.domain(V).loops()))
        if (L.Kind == Kind && (Total = Total * L.Extent).min() > Limit)
          return refuseTensor(P, V,
                              "has " + Total.str() + " iterations on its " +
                                  nameOf(Kind) + " axes, up to axis " +
                                  Twine(At) + "; the target allows " +
                                  Twine(Limit),
                              L.Where);
      unsigned &Largest =
          Kind == LoopKind::Thread ? Code.Threads : Code.Cluster;
      if (Kind != LoopKind::Grid)
        Largest = std::max<unsigned>(Largest, Total.constant());
    }
  }
  return Error::success();
}

Error KernelBuilder::disablePasses(const Part &P) {
  for (const auto &[Name, Where] : P.Disabled) {
    const StringRef *Found = llvm::find(ir::PassNames, Name);
    if (Found == std::end(ir::PassNames))
      return invalidSchedule("there is no pass '" + Name + "'; there are " +
                                 llvm::join(ArrayRef(ir::PassNames), ", "),
                             Where);
    Code.Disabled.push_back(ir::Pass(Found - ir::PassNames));
  }
  return Error::success();
}

/// Visits every expression of \p Code, and says which are addresses.
static void forEachExpr(ir::Kernel &Code,
                        llvm::function_ref<void(Expr &, bool)> Visit) {
  for (size_t I = Code.Parameters.size(); I--;)
    if (Code.Parameters[I].Kind == LaunchArgument::Address) {
      // A visit may add parameters, and so move this one.
      Expr Size = Code.Parameters[I].Size;
      Visit(Size, false);
      Code.Parameters[I].Size = Size;
    }
  for (ir::Part &P : Code.Parts) {
    Visit(P.Clusters, false);
    for (ir::Step &S : P.Steps)
      S.forEachExpr(Visit);
  }
}

/// Replaces each long sum of sizes in \p E by one symbol, which the launcher
/// computes. \p Sums maps each new symbol to its sum.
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
void KernelBuilder::addSizes() {
  llvm::StringSet<> Symbols;
  forEachExpr(Code, [&](Expr &E, bool IsAddress) {
    E.forEachSymbol([&](const Atom &A) { Symbols.insert(A.Name); });
    fitIndices(E, IsAddress);
  });
  bool TooMany = Arguments.size() + Symbols.size() > limits::KernelParameters;
  llvm::StringMap<Expr> Sums;
  forEachExpr(Code, [&](Expr &E, bool) {
    if (TooMany)
      E = nameSums(E, Sums);
    E.forEachSymbol([&](const Atom &A) {
      parameter({LaunchArgument::Size, 0, Expr::symbol(A.Name)});
    });
  });
  for (LaunchArgument &A : Arguments)
    if (const Atom *Symbol = A.Value.asAtom();
        Symbol && Sums.contains(Symbol->Name))
      A.Value = Sums[Symbol->Name];
}

Error KernelBuilder::build(Kernel &Scheduled) {
  std::vector<LoopGraph> Loops;
  for (Part &P : Scheduled.Parts) {
    if (Error Err = disablePasses(P))
      return Err;
    Expected<LoopGraph> Built = LoopGraph::build(P);
    if (!Built)
      return Built.takeError();
    if (Error Err = growLaunch(P, Loops.emplace_back(std::move(*Built))))
      return Err;
    for (const Expr &Size : indexedSizes(S, P.Values))
      Code.WideIndices |=
          !S.sizes().implies(Condition::lessEqual(Size, limits::NarrowIndex));
  }
  Code.AddsVectors = T.addsVectors();
  Code.MinBlocks = std::min<unsigned>(
      Scheduled.MinBlocks,
      T.ThreadsPerSM / llvm::alignTo(Code.Threads, Target::WarpSize));
  for (auto [P, Graph] : llvm::zip_equal(Scheduled.Parts, Loops)) {
    if (Error Err = lowerPart(*this, P, Graph))
      return Err;
    Grid = Grid + Code.Parts.back().Clusters * Code.Cluster;
  }
  addSizes();
  Code.TensorMaps = TensorMaps.size();
  for (auto &[Buffer, Words] : TensorMaps) {
    Arguments.push_back({LaunchArgument::Address, Buffer});
    Words.resize(TensorMap::Words - 1);
    for (const Expr &Word : Words)
      Arguments.push_back({LaunchArgument::Size, 0, Word});
  }
  // The maps are aligned, which may take as much room as one more.
  if (Arguments.size() + !TensorMaps.empty() * TensorMap::Words >
      limits::KernelParameters)
    return invalidSchedule("a kernel may use " +
                               Twine(limits::KernelParameters) +
                               " tensors and sizes",
                           Scheduled.Where);
  return Error::success();
}
