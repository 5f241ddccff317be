//===- MatmulFallback.cpp - What the library refuses ----------------------===//
#include "weft/Runtime/MatmulFallback.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;

Function &MatmulFallback::functionFor(DType Type) const {
  std::string Text = llvm::formatv(
      "func matmul(a: {0}[B, M, K], b: {0}[B, K, N]) {{ return a @ b }",
      nameOf(Type));
  std::lock_guard Lock(Adding);
  return Functions
      .try_emplace(Type, Owner, llvm::cantFail(parseModule(Text)),
                   CompileOptions{.LibraryMatmul = false})
      .first->second;
}

Error MatmulFallback::run(Device &On, const Matmul &Problem,
                          const CallOptions &Outer) const {
  auto &[A, B, C, Batch, M, N, K, Type] = Problem;
  int64_t Extents[][3] = {{Batch, M, K}, {Batch, K, N}, {Batch, M, N}},
          Strides[3][3];
  TensorRef Tensors[3];
  for (auto [I, X] : llvm::enumerate(std::array{A, B, C})) {
    llvm::copy(std::array{X.BatchStride, X.RowStride, X.ColumnStride},
               Strides[I]);
    Tensors[I] = {X.Data, Extents[I], Strides[I], 3, DType(Type)};
  }
  CallOptions Options = Outer;
  // The outer call's tensors still live in its workspace.
  Options.Workspace = nullptr;
  // Its earlier kernels may have updated inputs, so it is too late to refuse.
  Options.MayCompile = true;
  return functionFor(DType(Type))
      .call(On, {ArrayRef(Tensors).drop_back(), Tensors[2]}, Options);
}
