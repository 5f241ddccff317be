//===- weft/KernelIR/Kernel.h - All that a kernel's code depends on -------===//
#ifndef WEFT_KERNELIR_KERNEL_H
#define WEFT_KERNELIR_KERNEL_H

#include "weft/KernelIR/LaunchPlan.h"
#include "weft/KernelIR/Steps.h"
#include <deque>

namespace weft::ir {
/// The program of some blocks of the grid.
struct Part {
  Expr Clusters; ///< Its share of the grid.
  /// Every step that was made. Those that are in no block have been deleted.
  std::deque<Step> Steps;
  Block Body;
  struct MBarrier {
    unsigned Offset;       ///< In bytes from the start of shared memory.
    unsigned Arrivals = 1; ///< So many end a round.
    bool operator==(const MBarrier &) const = default;
  };
  SmallVector<MBarrier> MBarriers;
  /// Whether a thread combines more states than its registers can hold at once.
  bool HasLongCombines = false;

  StepId add(Step S) {
    Steps.push_back(std::move(S));
    return Steps.size() - 1;
  }
  Step &operator[](StepId Id) { return Steps[Id]; }
  const Step &operator[](StepId Id) const { return Steps[Id]; }
  Type typeOf(Value V) const { return Steps[V.Of].Results[V.Result]; }
  /// Returns the select that defines \p V, if a user of \p V may evaluate its
  /// predicate again. A select that masks a running sum does not qualify,
  /// because its predicate uses the variables of a loop that may have ended.
  const Select *asPlainSelect(Value V) const {
    const Step &S = Steps[V.Of];
    const Combine *Sum =
        S.as<Select>() ? Steps[S.Operands[0].Of].as<Combine>() : nullptr;
    return Sum && Sum->Running ? nullptr : S.as<Select>();
  }

  /// Visits the steps of \p Within in order, each before those inside it.
  void walk(ArrayRef<StepId> Within,
            llvm::function_ref<void(StepId)> Visit) const;
  template <typename T> bool contains(ArrayRef<StepId> Within) const {
    bool Found = false;
    walk(Within, [&](StepId Id) { Found |= Steps[Id].as<T>() != nullptr; });
    return Found;
  }
  /// Lets \p Rewrite replace each stretch of \p Within and of the blocks in it.
  void rewriteStretches(Block &Within,
                        llvm::function_ref<void(Block &)> Rewrite);
  bool operator==(const Part &) const = default;
};

/// Finds the steps that have an effect, or that one of those needs. Each step
/// must have a higher id than the steps it uses, which holds until a pass adds
/// steps.
std::vector<bool> findLiveSteps(const Part &P);

/// Finds the \p Wanted steps, and all that they need of the steps \p Among.
std::vector<bool> findNeededSteps(const Part &P, ArrayRef<StepId> Among,
                                  ArrayRef<StepId> Wanted);

/// Where each step stands in the order of walk(), and where its last user does.
struct LiveRanges {
  std::vector<unsigned> Position, LastUse;
  explicit LiveRanges(const Part &P);
};

struct Parameter {
  LaunchArgument::KindTy Kind;
  unsigned Alignment = 0;
  bool Written = false;
  /// A size's symbol, or how many elements from a buffer's address may be read.
  Expr Size;
  bool Streamed = false; ///< The kernel reads each element only once.
  /// No kernel that may still be running when this one starts writes it.
  bool Settled = false;
  bool operator==(const Parameter &) const = default;
};

/// The decisions that follow a schedule. `disable` turns them off by name.
enum class Pass : uint8_t {
#define PASS(Id, Name) Id,
#include "weft/KernelIR/Passes.def"
};
constexpr StringRef PassNames[] = {
#define PASS(Id, Name) Name,
#include "weft/KernelIR/Passes.def"
};
inline StringRef nameOf(Pass P) { return PassNames[unsigned(P)]; }

/// What a pass has changed, for the report.
struct Remark {
  Pass By;
  std::string Text;
  bool operator==(const Remark &) const = default;
};

/// When a kernel that is launched early lets the next one start: once the
/// previous one has ended, at its own start, or at its own end.
enum class Handover : uint8_t { AfterWait, AtStart, AtEnd };

struct Kernel {
  unsigned Threads = 1, Cluster = 1, SharedBytes = 0, MinBlocks = 0;
  bool WideIndices = false;
  /// About so many clusters may start before the previous kernel has ended, or
  /// 0 if the kernel is not launched early.
  unsigned EarlyClusters = 0;
  Handover Next = Handover::AfterWait;
  bool AddsVectors = false; ///< As its Target does.
  std::vector<Parameter> Parameters;
  unsigned TensorMaps = 0; ///< They follow the parameters.
  std::vector<Part> Parts;
  SmallVector<Pass> Disabled;
  std::vector<Remark> Remarks;

  bool runs(Pass P) const { return !llvm::is_contained(Disabled, P); }
  bool streams() const {
    return llvm::any_of(Parameters, std::mem_fn(&Parameter::Streamed));
  }
  /// The bytes that the address of element \p Index of \p Buffer is known to be
  /// a multiple of.
  unsigned alignment(unsigned Buffer, const Expr &Index, DType Element) const;
  bool operator==(const Kernel &) const = default;
};

void print(llvm::raw_ostream &OS, const Kernel &K);

/// Checks that each value and variable is defined where it is used, that
/// operands have the types that their steps expect, and that no thread waits
/// where others may not. A failure is an internal error that names the step.
Error verify(const Kernel &K);
} // namespace weft::ir

#endif // WEFT_KERNELIR_KERNEL_H
