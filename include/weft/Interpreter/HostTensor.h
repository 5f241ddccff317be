//===- weft/Interpreter/HostTensor.h - Tensors in host memory -------------===//
#ifndef WEFT_INTERPRETER_HOSTTENSOR_H
#define WEFT_INTERPRETER_HOSTTENSOR_H

#include "weft/Support/Guards.h"
#include "weft/Trace/Graph.h"

namespace weft {
/// A dense, row-major tensor.
struct HostTensor {
  DType Type = DType::F32;
  SmallVector<int64_t, 4> Extents;
  std::vector<uint8_t> Bytes;

  HostTensor() = default;
  /// All zeros.
  HostTensor(DType Type, ArrayRef<int64_t> Extents);
  /// \p Values, each cast to \p Type.
  HostTensor(DType Type, ArrayRef<int64_t> Extents, ArrayRef<double> Values);

  int64_t size() const { return Bytes.size() / sizeOf(Type); }
  /// The bits of element \p I, zero-extended.
  uint64_t bits(int64_t I) const;
  void setBits(int64_t I, uint64_t Bits);
  /// The value of element \p I, and of all.
  double operator[](int64_t I) const;
  std::vector<double> values() const;

  /// Copies to and from the tensor whose first element is at \p Data and whose
  /// \p Strides count elements.
  void store(void *Data, ArrayRef<int64_t> Strides) const;
  void load(const void *Data, ArrayRef<int64_t> Strides);
};

/// The values of \p Sizes. Fails if a symbol has none, or on overflow.
Expected<SmallVector<int64_t, 4>> evaluateSizes(ArrayRef<Expr> Sizes,
                                                const SymbolValues &Symbols);

/// \p Known and the symbols that the extents of \p Inputs settle. Fails unless
/// the inputs have the declared types and shapes, and meet the requirements.
Expected<SymbolValues> solveSymbols(const Graph &G, ArrayRef<HostTensor> Inputs,
                                    SymbolValues Known = {});

/// Fails if the machine has less memory than that.
Error checkHostMemory(double Bytes);

/// Seeded inputs for \p G. Integers that serve as indices are in range, floats
/// that go straight into a root or a logarithm are positive, and elements that
/// the declared strides put at one address are equal. An input of more than
/// \p MaxElements comes back as a sample of that many, of rank 1.
Expected<std::vector<HostTensor>> randomInputs(const Graph &G,
                                               const SymbolValues &Symbols,
                                               uint64_t Seed,
                                               int64_t MaxElements = INT64_MAX);
} // namespace weft

#endif // WEFT_INTERPRETER_HOSTTENSOR_H
