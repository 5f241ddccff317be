//===- Plan.cpp - Buffers, kernels and launches ---------------------------===//
#include "Planner.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using llvm::Twine;

constexpr int64_t WorkspaceAlignment = 256;

/// The distance from the lowest to the highest element, plus one.
static Expr span(ArrayRef<Expr> Extents, ArrayRef<Expr> Strides) {
  Expr Total = 1;
  for (auto [Extent, Stride] : llvm::zip_equal(Extents, Strides))
    Total = Total + (Extent - 1) * maximum(Stride, -Stride);
  return Total;
}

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
      const Buffer &B = Buffers[Argument.Index];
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

Shape weft::indexedSizes(const Schedule &S, const Fragment &F) {
  Shape Sizes;
  auto Add = [&](const Expr &Size) {
    if (Size.max() > NarrowIndexLimit && !llvm::is_contained(Sizes, Size))
      Sizes.push_back(Size);
  };
  for (ValueId V = 0; V < F.size(); ++V) {
    if (!isElementwise(F[V].Opcode))
      Add(product(F[V].Extents));
    if (F.IsResult[V] || F[V].Opcode == Op::Input)
      Add(span(F[V].Extents, S.strides(F.Origin[V])));
    for (const Expr &Offset : F[V].Offsets)
      Add(maximum(Offset, -Offset));
  }
  return Sizes;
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

static Error planKernel(KernelContext &K, Kernel &Scheduled) {
  // The driver takes 4 KB of parameters.
  constexpr size_t MaxParameters = 512;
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
          !K.S.sizes().implies(Condition::lessEqual(Size, NarrowIndexLimit));
  }
  K.Kernel.MinBlocks =
      std::min(Scheduled.MinBlocks,
               K.T.ThreadsPerSM /
                   unsigned(llvm::alignTo(K.Kernel.Block, Target::WarpSize)));
  for (auto [P, Graph] : llvm::zip_equal(Scheduled.Parts, Loops))
    if (Error Err = Planner(K, P, Graph).run())
      return Err;

  auto Note = [&](const Expr &E) {
    bool Sized = false;
    E.mentions([&](const Atom &A) {
      if (A.Kind == Atom::Symbol)
        K.parameter({LaunchArgument::Size, 0, Expr::symbol(A.Name)});
      Sized |= A.Kind == Atom::Symbol ||
               (A.Kind == Atom::Variable && !A.Operands[0].isConstant());
      return false;
    });
    // Idle iterations can take an index beyond every tensor's size.
    K.Kernel.WideIndices |=
        !Sized && (E.min() < INT32_MIN || E.max() > INT32_MAX);
  };
  for (size_t I = K.Arguments.size(); I--;)
    Note(Expr(K.Kernel.Parameters[I].Size));
  for (const PartPlan &P : K.Kernel.Parts) {
    Note(P.Clusters);
    for (const Step &S : P.Steps) {
      Note(S.Index);
      Note(S.Other);
      for (const Condition &C : S.When)
        Note(C.Value);
    }
  }
  if (K.Arguments.size() > MaxParameters)
    return makeError(ErrorCode::InvalidSchedule,
                     "a kernel may use " + Twine(MaxParameters) +
                         " tensors and sizes",
                     Scheduled.Where);
  return Error::success();
}

/// Gives each value in memory its buffer, and each output its own.
static std::vector<unsigned> assignBuffers(const Schedule &S,
                                           LaunchPlan &Calls) {
  const Graph &G = S.graph();
  std::vector<unsigned> BufferOf(S.nodes().size(), ~0u);
  auto Add = [&](ValueId V, Buffer::PlaceTy Place, unsigned Index) {
    Calls.Buffers.push_back({Place, Index, 0, S.nodes()[V].Type,
                             S.nodes()[V].Extents, S.strides(V)});
    return BufferOf[V] = Calls.Buffers.size() - 1;
  };
  for (auto [I, In] : llvm::enumerate(G.Inputs))
    Add(In.Value, Buffer::Input, I);
  for (auto [I, Out] : llvm::enumerate(G.Outputs)) {
    if (S.isWindow(Out.Value)) {
      Window W = *asWindow(G, Out.Value);
      DType Type = G[W.Base].Type;
      Calls.Outputs.push_back(Calls.Buffers.size());
      Calls.Buffers.push_back({Buffer::Input, unsigned(G[W.Base].Bits),
                               W.Offset * sizeOf(Type), Type,
                               G[Out.Value].Extents, W.Strides});
    } else {
      Calls.Outputs.push_back(Out.Updates ? BufferOf[Out.Value] = *Out.Updates
                                          : Add(Out.Value, Buffer::Output, I));
    }
  }
  for (ValueId V = S.nodes().size(); V--;)
    if (S.isStored(V) && BufferOf[V] == ~0u)
      BufferOf[V] =
          S.owner(V) == V ? Add(V, Buffer::Workspace, 0) : BufferOf[S.owner(V)];
  return BufferOf;
}

/// Buffers take the lowest slot that is free for their lifetime and suits their
/// size. A slot is as large as its largest buffer.
static void packWorkspace(LaunchPlan &Calls, ArrayRef<unsigned> Backing,
                          const Guards &Sizes) {
  struct Slot {
    Expr Bytes;
    size_t LastUse;
    SmallVector<unsigned> Buffers;
  };
  std::vector<size_t> LastUse(Calls.Buffers.size());
  for (auto [Time, L] : llvm::enumerate(Calls.Launches))
    for (const LaunchArgument &A : L.Arguments)
      if (A.Kind == LaunchArgument::Address)
        LastUse[Backing[A.Index]] = Time + 1;
  std::vector<Slot> Slots;
  for (auto [Time, L] : llvm::enumerate(Calls.Launches))
    for (const LaunchArgument &A : L.Arguments) {
      unsigned Id = A.Kind == LaunchArgument::Address ? Backing[A.Index] : 0;
      if (A.Kind != LaunchArgument::Address ||
          Calls.Buffers[Id].Place != Buffer::Workspace || !LastUse[Id])
        continue;
      const Buffer &B = Calls.Buffers[Id];
      Expr Bytes = ceilDiv(span(B.Extents, B.Strides) * sizeOf(B.Type),
                           WorkspaceAlignment) *
                   WorkspaceAlignment;
      Slot *Best = nullptr;
      auto Waste = [&](const Slot &Free) {
        return std::abs(Sizes.hint(Free.Bytes) - Sizes.hint(Bytes));
      };
      for (Slot &Free : Slots)
        if (Free.LastUse <= Time &&
            (Free.Bytes == Bytes || (Free.Bytes - Bytes).isConstant()) &&
            (!Best || Waste(Free) < Waste(*Best)))
          Best = &Free;
      if (!Best)
        Best = &Slots.emplace_back(Bytes);
      Best->Bytes = maximum(Best->Bytes, Bytes);
      Best->LastUse = std::exchange(LastUse[Id], 0);
      Best->Buffers.push_back(Id);
    }
  for (const Slot &Used : Slots) {
    for (unsigned Id : Used.Buffers)
      Calls.Buffers[Id].Offset = Calls.WorkspaceBytes;
    Calls.WorkspaceBytes = Calls.WorkspaceBytes + Used.Bytes;
  }
  for (auto [Id, B] : llvm::enumerate(Calls.Buffers))
    if (Backing[Id] != Id)
      B.Offset = B.Offset + Calls.Buffers[Backing[Id]].Offset;
}

/// A name for profilers, the same for the same code in any program.
static std::string nameKernel(const KernelPlan &Code, const Kernel &Scheduled) {
  uint64_t Hash = Code.Block;
  for (const PartPlan &P : Code.Parts)
    for (const Step &S : P.Steps)
      Hash = mixHash(Hash, S.hash());
  StringRef Kind = "map";
  for (const Node &N : Scheduled.Parts[0].Values.Nodes)
    if (isCollective(N))
      Kind = nameOf(N.Opcode);
  return ("weft_" + Kind + "_" + llvm::utohexstr(Hash >> 32, true, 8)).str();
}

Expected<Plan> weft::makePlan(Schedule &S, const Target &T) {
  if (Error Err = S.finish())
    return Err;
  Plan Result;
  LaunchPlan &Calls = Result.Calls;
  std::vector<unsigned> BufferOf = assignBuffers(S, Calls);
  llvm::DenseMap<unsigned, unsigned> WindowOn;
  llvm::StringMap<unsigned> KernelNamed;
  llvm::DenseSet<unsigned> Overwritten;
  for (Kernel &Scheduled : S.Kernels) {
    Launch &Next = Calls.Launches.emplace_back();
    Result.Placements.emplace_back();
    if (ValueId V = Scheduled.Matmul; V != NoValue) {
      for (ValueId Operand : S.nodes()[V].Operands) {
        unsigned Id = BufferOf[Operand];
        if (std::optional<Window> W = asMatrix(S.graph(), Operand)) {
          Buffer Base = Calls.Buffers[WindowOn[Id = Calls.Buffers.size()] =
                                          BufferOf[W->Base]];
          Calls.Buffers.push_back({Base.Place, Base.Index,
                                   W->Offset * sizeOf(Base.Type), Base.Type,
                                   S.nodes()[Operand].Extents, W->Strides});
        }
        if (!isMatrixLayout(Calls.Buffers[Id].Extents,
                            Calls.Buffers[Id].Strides))
          return makeError(ErrorCode::InvalidSchedule,
                           "'" + S.name(Operand) +
                               "' has a layout that a matmul cannot take",
                           Scheduled.Where);
        Next.Arguments.push_back({LaunchArgument::Address, Id});
      }
      Next.Arguments.push_back({LaunchArgument::Address, BufferOf[V]});
    } else {
      KernelContext K{S, T, {}, {}, Calls.Buffers, BufferOf};
      if (Error Err = planKernel(K, Scheduled))
        return Err;
      Next.Arguments = std::move(K.Arguments);
      Next.Grid = 0;
      for (const PartPlan &P : K.Kernel.Parts)
        Next.Grid = Next.Grid + P.Clusters * K.Kernel.Cluster;
      Result.Placements.back() = std::move(K.Placements);
      std::string Name = nameKernel(K.Kernel, Scheduled);
      while (KernelNamed.contains(Name) &&
             Result.Kernels[KernelNamed[Name]] != K.Kernel)
        Name += '_';
      auto [Entry, New] = KernelNamed.try_emplace(Name, Result.Kernels.size());
      Next.Kernel = Entry->second;
      if (New) {
        Calls.Kernels.push_back({Name, K.Kernel.Block, K.Kernel.Cluster,
                                 K.Kernel.SharedBytes, T.EarlyLaunch});
        Result.Kernels.push_back(std::move(K.Kernel));
      }
    }

    // Only the part that overwrites an input may read it from then on.
    auto ReadsOld = [&](const Part &P, unsigned Id) {
      return llvm::any_of(llvm::seq(P.Values.size()), [&](ValueId V) {
        return P.Values[V].Opcode == Op::Input &&
               Id < S.graph().Inputs.size() &&
               P.Values.Origin[V] == S.graph().Inputs[Id].Value;
      });
    };
    llvm::DenseMap<unsigned, const Part *> Writers;
    for (const Part &P : Scheduled.Parts)
      for (ValueId V = 0; V < P.Values.size(); ++V)
        if (P.Values.IsResult[V] &&
            BufferOf[P.Values.Origin[V]] < S.graph().Inputs.size())
          Writers[BufferOf[P.Values.Origin[V]]] = &P;
    Overwritten.insert_range(llvm::make_first_range(Writers));
    for (const LaunchArgument &A : Next.Arguments) {
      unsigned Id = WindowOn.lookup_or(A.Index, A.Index);
      if (A.Kind == LaunchArgument::Address && Overwritten.contains(Id) &&
          (WindowOn.contains(A.Index) ||
           llvm::any_of(Scheduled.Parts, [&](const Part &P) {
             return &P != Writers.lookup(Id) && ReadsOld(P, Id);
           })))
        return makeError(ErrorCode::InvalidSchedule,
                         "'" + S.graph().Inputs[Id].Name +
                             "' is read here, but is overwritten by then",
                         Scheduled.Where);
    }
  }
  std::vector<unsigned> Backing;
  for (unsigned Id = 0; Id < Calls.Buffers.size(); ++Id)
    Backing.push_back(WindowOn.lookup_or(Id, Id));
  packWorkspace(Calls, Backing, S.sizes());
  Calls.Guards = S.sizes().conditions();
  return Result;
}
