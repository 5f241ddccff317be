//===- weft/Fusion/Matmuls.h - Who computes each matmul -------------------===//
#ifndef WEFT_FUSION_MATMULS_H
#define WEFT_FUSION_MATMULS_H

#include "weft/Support/Guards.h"
#include "weft/Trace/Graph.h"

namespace weft {
/// A matmul, at the sizes that are tuned for.
struct MatmulSize {
  double Batch, Rows, Columns, Depth;
  DType Type;
  /// Whether a matrix instruction can take its operands.
  bool Narrow;
  /// The bytes of its operands without their repetitions, and the bytes of
  /// those that must be written out before a library can read them.
  double OperandBytes, CopiedBytes;
};

/// Says whether the library should compute one matmul. Given several, it
/// answers for all: the last takes a softmax of the others.
using LibraryChoice = llvm::function_ref<bool(ArrayRef<MatmulSize>)>;

/// Marks the matmuls that Weft is to compute, for simplify() to expand, and
/// gives them forms that fuse:
///
/// - One that is only cut into slices becomes one matmul for each.
/// - One that weighs by a softmax of scores becomes a matmul for each chunk of
///   the depth, under that chunk's own maximum, and a reduction that rescales
///   and adds the chunks. \p Strict rules this out, as it rounds the weights
///   before they are normalised.
Graph assignMatmuls(const Graph &G, const Guards &Sizes, bool Strict,
                    LibraryChoice UsesLibrary);
} // namespace weft

#endif // WEFT_FUSION_MATMULS_H
