//===- weft/AutoSchedule/AutoSchedule.h - The automatic scheduler ---------===//
#ifndef WEFT_AUTOSCHEDULE_AUTOSCHEDULE_H
#define WEFT_AUTOSCHEDULE_AUTOSCHEDULE_H

#include "weft/AutoSchedule/Tiling.h"
#include "weft/Fusion/Matmuls.h"
#include "weft/Fusion/Segmenter.h"
#include "weft/Schedule/Schedule.h"
#include "weft/Target/Target.h"

namespace weft {
struct AutoSchedule {
  Schedule Result;
  std::vector<Cut> Cuts;
  unsigned Candidates = 1;
  double Micros = 0; ///< The estimate for all generated kernels.
};

/// Sees each kernel's problem and its ranked tilings, and returns the tilings
/// to choose from. weft-fit and the tests look behind the ranking with it.
using TilingFilter = llvm::function_ref<ArrayRef<Tiling>(const TilingProblem &,
                                                         ArrayRef<Tiling>)>;

/// Cuts \p G into kernels and writes the commands that a person could write,
/// starting with what they assume of the sizes. Each kernel takes its
/// \p Candidate-th best tiling, or its last. Kernels stay within the limits
/// of \p Refused, and one that cannot be scheduled is added to it. With
/// \p FixedOrder, the order of each sum depends on nothing but its length.
Expected<AutoSchedule>
scheduleAutomatically(const Graph &G, Guards Sizes, const Target &T,
                      bool AliasViews, unsigned Candidate, Refusals &Refused,
                      TilingFilter Filter = {}, bool FixedOrder = false);

/// The cost model's MatmulChoice. Code for all sizes must not use stages.
MatmulBy chooseMatmul(ArrayRef<MatmulSize> Chain, const Target &T,
                      bool HasLibrary, bool MayStage);
/// The most tokens that staged attention takes at a time.
int64_t stagedChunk(const Target &T);
} // namespace weft

#endif // WEFT_AUTOSCHEDULE_AUTOSCHEDULE_H
