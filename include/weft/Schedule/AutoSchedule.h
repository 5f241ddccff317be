//===- weft/Schedule/AutoSchedule.h - The automatic scheduler -------------===//
#ifndef WEFT_SCHEDULE_AUTOSCHEDULE_H
#define WEFT_SCHEDULE_AUTOSCHEDULE_H

#include "weft/Fusion/Segmenter.h"
#include "weft/Schedule/Schedule.h"
#include "weft/Schedule/Target.h"

namespace weft {
/// Adds the assumptions that every schedule needs: each extent of \p G is
/// positive, or folds to the constant 0, unless it is unconstrained. The error
/// names a negative extent.
Error assumeExtents(const Graph &G, Guards &Sizes);

struct AutoSchedule {
  Schedule Result;
  std::vector<Cut> Cuts;
  unsigned Candidates = 1;
};

/// Replays a schedule block. \p Sizes has its assumptions already.
Expected<AutoSchedule> applySchedule(const Graph &G, ArrayRef<Command> Commands,
                                     const Guards &Sizes, bool AliasViews);

/// Cuts \p G into kernels and writes the commands that a person could have,
/// starting with what they assume of the sizes. Each kernel takes its
/// \p Candidate-th best tiling, or its last. Kernels stay within the limits
/// of \p Refused, and one that cannot be scheduled is added to it.
Expected<AutoSchedule> scheduleAutomatically(const Graph &G, Guards Sizes,
                                             const Target &T, bool AliasViews,
                                             unsigned Candidate,
                                             Refusals &Refused);
} // namespace weft

#endif // WEFT_SCHEDULE_AUTOSCHEDULE_H
