//===- weft/NVPTXGen/Elementwise.h - IR for one element -------------------===//
#ifndef WEFT_NVPTXGEN_ELEMENTWISE_H
#define WEFT_NVPTXGEN_ELEMENTWISE_H

#include "weft/Target/Target.h"
#include "weft/Trace/Graph.h"
#include "llvm/IR/IRBuilder.h"

namespace weft {
/// Emits scalar operations at a builder's insertion point, within its block.
///
/// A value is an i1 for bool, an iN for integers, an i8 for fp8, and otherwise
/// half, bfloat, float or double.
class ElementwiseEmitter {
public:
  ElementwiseEmitter(llvm::IRBuilder<> &B, const Target &T, bool Strict,
                     bool FixedOrder = false)
      : B(B), T(T), Strict(Strict), FixedOrder(FixedOrder) {}

  bool isStrict() const { return Strict; }
  bool hasFixedOrder() const { return FixedOrder; }
  /// Whether a sum may take a product in unrounded. Which ones it would take
  /// depends on what else the kernel computes.
  bool contracts() const { return !Strict && !FixedOrder; }
  /// Whether the GPU converts to and from fp8.
  bool convertsFP8() const { return T.SM >= 89; }
  llvm::Type *typeOf(DType Type) const;
  llvm::Constant *constant(DType Type, uint64_t Bits) const;
  /// Widens a bf16 in one instruction if \p V extracts a constant lane from a
  /// vector, so keep whole vectors in phis.
  llvm::Value *cast(llvm::Value *V, DType From, DType To);
  /// Casts up to four values to fp8, and gives their bytes as one integer. That
  /// takes half the instructions of single casts.
  llvm::Value *packFP8(ArrayRef<llvm::Value *> Lanes, DType From, DType To);
  /// Any elementwise op but Cast, Custom and WrapIndex. \p From is the type of
  /// the last operand and \p To the result's.
  llvm::Value *emit(Op Opcode, DType From, DType To,
                    ArrayRef<llvm::Value *> Operands);
  /// Calls \p Custom, which checkCustomOp() has accepted.
  llvm::Value *call(const CustomOp &Custom, ArrayRef<llvm::Value *> Operands);
  /// The four i32 words of Philox4x32-10, from i64 operands.
  std::array<llvm::Value *, 4> philox(llvm::Value *Key, llvm::Value *Counter,
                                      uint64_t Stream);

private:
  llvm::Value *widen(llvm::Value *V, DType From);
  llvm::Value *narrow(llvm::Value *V, DType To);
  llvm::Value *decodeE4M3(llvm::Value *V);
  llvm::Value *emitOnBits(Op Opcode, DType Type,
                          ArrayRef<llvm::Value *> Operands);

  llvm::IRBuilder<> &B;
  const Target &T;
  bool Strict, FixedOrder;
};

/// Refuses IR that does not parse, that is not a pure function of these types,
/// or that the backend or the simulator cannot lower.
Error checkCustomOp(const CustomOp &Custom, ArrayRef<DType> Operands,
                    DType Result);
} // namespace weft

#endif // WEFT_NVPTXGEN_ELEMENTWISE_H
