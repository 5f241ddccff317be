//===- weft/Lower/Plan.h - From a schedule to kernel IR -------------------===//
// Lowering spells a schedule out as the steps of one thread, with every index,
// predicate, storage slot and barrier decided. A schedule is legal if it can be
// lowered.
#ifndef WEFT_LOWER_PLAN_H
#define WEFT_LOWER_PLAN_H

#include "weft/KernelIR/Kernel.h"
#include "weft/Schedule/Schedule.h"
#include "weft/Target/Target.h"

namespace weft {
/// Where an intermediate tensor lives.
struct Placement {
  std::string Name;
  Memory Place;
  Expr Elements;
  bool Recomputed;
};

/// What the report says of one launch beyond its kernel's code.
struct LaunchNotes {
  std::vector<Placement> Placements;
  std::vector<ir::Remark> Remarks;
};

struct Plan {
  LaunchPlan Calls;
  /// One for each of Calls.Kernels. Launches that run the same code share one.
  std::vector<ir::Kernel> Kernels;
  std::vector<LaunchNotes> Notes; ///< One for each of Calls.Launches.
};

/// Receives the reason why a kernel cannot be lowered, and returns the error to
/// report.
using RefusalHandler = llvm::function_ref<Error(const Kernel &, Error)>;

/// Completes \p S with its defaults and lowers it, or says why it is illegal.
/// No pass has run on the kernels yet. With \p FixedOrder, the order of a sum
/// depends on its loops alone, and not on what is known of their bounds.
Expected<Plan> lowerSchedule(Schedule &S, const Target &T, bool FixedOrder,
                             RefusalHandler OnRefusal);
} // namespace weft

#endif // WEFT_LOWER_PLAN_H
