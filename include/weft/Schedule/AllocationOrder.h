//===- weft/Schedule/AllocationOrder.h - Layouts of computed tensors ------===//
#ifndef WEFT_SCHEDULE_ALLOCATIONORDER_H
#define WEFT_SCHEDULE_ALLOCATIONORDER_H

#include "weft/Support/Guards.h"
#include "weft/Trace/Graph.h"

namespace weft {
struct LaidOut {
  ValueId Value;
  Shape Strides;
};

/// For each value of \p G, its axes from outermost to innermost in memory.
///
/// A value's reference is the source it depends on that has the most
/// non-broadcast axes, then the most bytes, then comes first. The factors that
/// map to it go inside, in its order, and the others outside. Where strides
/// cannot express that, the order is row-major.
std::vector<AxisList> inferAllocationOrder(const Graph &G,
                                           ArrayRef<LaidOut> Sources,
                                           const Guards &Sizes);
} // namespace weft

#endif // WEFT_SCHEDULE_ALLOCATIONORDER_H
