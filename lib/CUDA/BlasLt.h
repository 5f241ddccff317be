//===- BlasLt.h - Matmul through cuBLASLt ---------------------------------===//
// Declared here so that building needs no toolkit. A test holds these against
// cublasLt.h.
#ifndef WEFT_LIB_CUDA_BLASLT_H
#define WEFT_LIB_CUDA_BLASLT_H

#include "weft/Device/Device.h"
#include <dlfcn.h>

namespace weft::blas {
using Status = int;
using Handle = void *;

#define WEFT_BLAS_CONSTANTS(X)                                                 \
  X(AllocationFailed, CUBLAS_STATUS_ALLOC_FAILED, 3)                           \
  X(NotSupported, CUBLAS_STATUS_NOT_SUPPORTED, 15)                             \
  X(F16, CUDA_R_16F, 2)                                                        \
  X(BF16, CUDA_R_16BF, 14)                                                     \
  X(F32, CUDA_R_32F, 0)                                                        \
  X(F64, CUDA_R_64F, 1)                                                        \
  X(ComputeF32, CUBLAS_COMPUTE_32F, 68)                                        \
  X(ComputeF64, CUBLAS_COMPUTE_64F, 70)                                        \
  X(TransposeA, CUBLASLT_MATMUL_DESC_TRANSA, 3)                                \
  X(TransposeB, CUBLASLT_MATMUL_DESC_TRANSB, 4)                                \
  X(Transposed, CUBLAS_OP_T, 1)                                                \
  X(BatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)                         \
  X(BatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)               \
  X(MaxScratch, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)                   \
  X(Reductions, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)                 \
  X(InComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)                  \
  X(AlignmentA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)                 \
  X(AlignmentB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)                 \
  X(AlignmentC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)                 \
  X(AlignmentD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)

#define WEFT_CONSTANT(Name, Original, Value) constexpr int Name = Value;
WEFT_BLAS_CONSTANTS(WEFT_CONSTANT)
#undef WEFT_CONSTANT

/// Room for any of the library's descriptors, which then need no heap.
struct Descriptor {
  uint64_t Data[64];
};

struct Heuristic {
  uint64_t Algorithm[8];
  size_t ScratchBytes;
  int Unused[6];
};

#define WEFT_BLAS_FUNCTIONS(X)                                                 \
  X(cublasLtCreate, Handle *)                                                  \
  X(cublasLtDestroy, Handle)                                                   \
  X(cublasLtMatrixLayoutInit_internal, Descriptor *, size_t, int, uint64_t,    \
    uint64_t, int64_t)                                                         \
  X(cublasLtMatrixLayoutSetAttribute, Descriptor *, int, const void *, size_t) \
  X(cublasLtMatmulDescInit_internal, Descriptor *, size_t, int, int)           \
  X(cublasLtMatmulDescSetAttribute, Descriptor *, int, const void *, size_t)   \
  X(cublasLtMatmulPreferenceInit_internal, Descriptor *, size_t)               \
  X(cublasLtMatmulPreferenceSetAttribute, Descriptor *, int, const void *,     \
    size_t)                                                                    \
  X(cublasLtMatmulAlgoGetHeuristic, Handle, Descriptor *, Descriptor *,        \
    Descriptor *, Descriptor *, Descriptor *, Descriptor *, int, Heuristic *,  \
    int *)                                                                     \
  X(cublasLtMatmul, Handle, Descriptor *, const void *, const void *,          \
    Descriptor *, const void *, Descriptor *, const void *, const void *,      \
    Descriptor *, void *, Descriptor *, const void *, void *, size_t, Stream)

/// Its members need the CUDA context in which it was opened to be current.
class Library {
public:
  using Opener = void *(const char *Name, int Mode);
  using Finder = void *(void *File, const char *Symbol);
  /// Null where no version of cuBLASLt is installed and starts.
  static std::unique_ptr<Library> open(Opener *Open = dlopen,
                                       Finder *Find = dlsym);
  ~Library();
  /// Keeps the destructor from touching a context that may be gone.
  void abandon() { Session = nullptr; }
  /// No extent may be 0.
  Error multiply(Matmul Problem, void *Scratch, Stream Queue) const;

#define WEFT_FUNCTION(Name, ...) Status (*Name)(__VA_ARGS__) = nullptr;
  WEFT_BLAS_FUNCTIONS(WEFT_FUNCTION)
#undef WEFT_FUNCTION

private:
  static std::unique_ptr<Library> start(void *File, Finder *Find);

  Handle Session = nullptr;
};
} // namespace weft::blas

#endif // WEFT_LIB_CUDA_BLASLT_H
