//===- StagedOperands.h - Operands that are read as boxes -----------------===//
#ifndef WEFT_LIB_FUSION_STAGEDOPERANDS_H
#define WEFT_LIB_FUSION_STAGEDOPERANDS_H

#include "weft/Fusion/Frame.h"

namespace weft {
/// Gives each staged operand of a matmul that is not made of boxes a copy that
/// is.
Graph copyUnstageable(const Graph &G, const Guards &Sizes);

/// The operands of \p C's products that are not a feeder's, if all of them are
/// made of boxes. Otherwise there are none.
SmallVector<Contraction::Operand>
findStagedOperands(const Fragment &F, const IdModel &Ids,
                   const VaryingFactors &Varying, const Contraction &C,
                   StrideLookup StridesOf);
} // namespace weft

#endif // WEFT_LIB_FUSION_STAGEDOPERANDS_H
