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
  /// The bytes of its operands whose rows start at no multiples of 16 bytes.
  double MisalignedBytes;
  /// The instructions for each result of its epilogue, if that would save a
  /// kernel.
  std::optional<double> Epilogue;
};

enum class MatmulBy : uint8_t {
  Library,
  /// Weft, with operands that may be computed where they are multiplied.
  Lanes,
  /// Weft, with operands that go from memory to shared memory as they are.
  Stages
};

/// Says who should compute one matmul. Given several, it answers for all: the
/// last takes a softmax of the others.
using MatmulChoice = llvm::function_ref<MatmulBy(ArrayRef<MatmulSize>)>;

/// Marks the matmuls that Weft is to compute, for simplify() to expand, and
/// gives them forms that fuse:
///
/// - One that is only cut into slices becomes one matmul for each.
/// - One that weighs by a softmax of scores becomes a matmul for each chunk of
///   the depth, under that chunk's own maximum, and a reduction that rescales
///   and adds the chunks. \p Strict rules this out, as it rounds the weights
///   before they are normalised. In stages a chunk is at most \p StagedChunk
///   long.
/// - One in stages gets a copy of each operand that is not made of boxes.
Graph assignMatmuls(const Graph &G, const Guards &Sizes, bool Strict,
                    MatmulChoice Choose, int64_t StagedChunk);
} // namespace weft

#endif // WEFT_FUSION_MATMULS_H
