//===- OpTable.h - The ONNX ops that Weft computes ------------------------===//
// A row alone decides whether a node is claimed, before any shape is known. So
// a rule must translate every valid node that its row admits, and throws only
// for tensors that the op itself refuses.
#ifndef WEFT_ONNX_OPTABLE_H
#define WEFT_ONNX_OPTABLE_H

#include "Tracer.h"

namespace weft::onnx {
constexpr int OldestOpset = 13, NewestOpset = 25;

struct OpInfo {
  /// With its domain in front, unless that is ONNX's own.
  const char *Name;
  /// Those that the rule knows, and where it matters the values that it knows,
  /// as in "axis mode=edge|wrap". Any other declines the node.
  const char *Attributes;
  /// Gives the output, or a list of them. Each is then cast to its type in the
  /// model, so a rule may compute in a wider one.
  Value (*Rule)(Tracer &);
  /// Computes the output on the host if it can, given that all inputs are
  /// known scalars or vectors. That is how shape arithmetic becomes sizes.
  std::optional<Known> (*Fold)(Tracer &) = nullptr;
  /// Any further reason to decline a node, or null.
  const char *(*Declines)(const Node &) = nullptr;
  /// Whether inputs may have elements of 4 bits.
  bool ReadsPacked = false;
};

/// The sections of the table.
Span<OpInfo> elementwiseOps();
Span<OpInfo> shapeOps();
Span<OpInfo> indexingOps();
Span<OpInfo> reductionOps();
Span<OpInfo> productOps();
Span<OpInfo> quantizedOps();
Span<OpInfo> imageOps();

/// The name of one of Weft's ops, as the argument of a template.
template <size_t Length> struct OpName {
  char Text[Length];
  constexpr OpName(const char (&Name)[Length]) {
    std::copy_n(Name, Length, Text);
  }
};

// What several sections build on.

/// \p X as f32 if it is a narrower float, so that a formula rounds only once.
Tensor widen(const Tensor &X);
/// The same, and f64 for integers.
Tensor asReal(const Tensor &X);
/// Limits \p X to the finite values of \p Type, if that is an fp8 type and the
/// node's attribute `saturate` is on.
Tensor saturate(Tracer &T, const Tensor &X, DType Type);
/// The vector \p X as a tensor of \p Rank axes that varies along \p Axis.
Tensor along(const Tensor &X, size_t Axis, size_t Rank);
Size productOf(const Shape &Extents, size_t Begin = 0, size_t End = SIZE_MAX);
Size ceilDivide(const Size &A, const Size &B);
Integers axesBetween(int64_t Begin, int64_t End);
} // namespace weft::onnx

#endif // WEFT_ONNX_OPTABLE_H
