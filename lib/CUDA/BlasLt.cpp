//===- BlasLt.cpp - Matmul through cuBLASLt -------------------------------===//
#include "BlasLt.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;
using namespace weft::blas;

std::unique_ptr<Library> Library::open(Opener *Open, Finder *Find) {
  // The host's own copy comes first, whichever version that is. Version 13
  // opens but does not start under a driver for CUDA 12.
  for (int Mode : {RTLD_NOLOAD, 0})
    for (const char *Name : {"libcublasLt.so.13", "libcublasLt.so.12"})
      if (void *File = Open(Name, RTLD_NOW | RTLD_LOCAL | Mode))
        if (std::unique_ptr<Library> Started = start(File, Find))
          return Started;
  return nullptr;
}

std::unique_ptr<Library> Library::start(void *File, Finder *Find) {
  auto L = std::make_unique<Library>();
  bool Complete = true;
#define WEFT_FUNCTION(Name, ...)                                               \
  Complete =                                                                   \
      Complete &&                                                              \
      (L->Name = reinterpret_cast<decltype(L->Name)>(Find(File, #Name)));
  WEFT_BLAS_FUNCTIONS(WEFT_FUNCTION)
#undef WEFT_FUNCTION
  Handle Session;
  if (!Complete || L->cublasLtCreate(&Session))
    return nullptr;
  L->Session = Session;
  return L;
}

Library::~Library() {
  if (Session)
    cublasLtDestroy(Session);
}

/// The distance between columns, if the matrix is stored column by column.
static std::optional<int64_t> leadingStride(const Matmul::Operand &X,
                                            int64_t Rows, int64_t Columns) {
  int64_t Leading = Columns == 1 ? Rows : X.ColumnStride;
  if ((Rows == 1 || X.RowStride == 1) && Leading >= Rows)
    return Leading;
  return std::nullopt;
}

static Matmul::Operand transposed(Matmul::Operand X) {
  std::swap(X.RowStride, X.ColumnStride);
  return X;
}

Error Library::multiply(Matmul P, void *Scratch, Stream Queue) const {
  // The library writes columns. For rows, it computes the transpose B'A'.
  if (!leadingStride(P.C, P.M, P.N))
    P = {transposed(P.B),
         transposed(P.A),
         transposed(P.C),
         P.Batch,
         P.N,
         P.M,
         P.K,
         P.Type};
  auto Type = DType(P.Type);
  bool Wide = Type == DType::F64;
  Status Result = Type < DType::F16 || P.Batch > INT32_MAX ? NotSupported : 0;
  auto Try = [&](auto *Function, auto... Arguments) {
    Result = Result ? Result : Function(Arguments...);
  };
  auto Set = [&](auto *Function, Descriptor &Of, int Attribute, auto Value) {
    Try(Function, &Of, Attribute, &Value, sizeof(Value));
  };

  // These compute types never round to TF32, and this reduction scheme keeps
  // split sums in full precision and in a fixed order.
  Descriptor Operation, Preference;
  Try(cublasLtMatmulDescInit_internal, &Operation, sizeof(Descriptor),
      Wide ? ComputeF64 : ComputeF32, Wide ? F64 : F32);
  Try(cublasLtMatmulPreferenceInit_internal, &Preference, sizeof(Descriptor));
  auto *Prefer = cublasLtMatmulPreferenceSetAttribute;
  Set(Prefer, Preference, MaxScratch, uint64_t(Matmul::ScratchBytes));
  Set(Prefer, Preference, Reductions, InComputeType);

  auto Describe = [&](Descriptor &Layout, Matmul::Operand X, int64_t Rows,
                      int64_t Columns, std::optional<int> Transpose) {
    if (Transpose && !leadingStride(X, Rows, Columns)) {
      Set(cublasLtMatmulDescSetAttribute, Operation, *Transpose, Transposed);
      X = transposed(X);
      std::swap(Rows, Columns);
    }
    std::optional<int64_t> Leading = leadingStride(X, Rows, Columns);
    if (!Leading)
      Result = NotSupported;
    int64_t Step = P.Batch == 1 ? 0 : X.BatchStride;
    constexpr int Types[] = {F16, BF16, F32, F64};
    Try(cublasLtMatrixLayoutInit_internal, &Layout, sizeof(Descriptor),
        Types[Result ? 0 : int(Type) - int(DType::F16)], Rows, Columns,
        Leading.value_or(0));
    Set(cublasLtMatrixLayoutSetAttribute, Layout, BatchCount, int32_t(P.Batch));
    Set(cublasLtMatrixLayoutSetAttribute, Layout, BatchStride, Step);
    // Declaring an alignment above 16 would let the algorithm, and so the
    // results, vary with the addresses.
    return uint32_t(
        llvm::MinAlign(reinterpret_cast<uint64_t>(X.Data) |
                           (Leading.value_or(0) | Step) * sizeOf(Type),
                       16));
  };
  Descriptor A, B, C;
  Set(Prefer, Preference, AlignmentA, Describe(A, P.A, P.M, P.K, TransposeA));
  Set(Prefer, Preference, AlignmentB, Describe(B, P.B, P.K, P.N, TransposeB));
  uint32_t Alignment = Describe(C, P.C, P.M, P.N, std::nullopt);
  Set(Prefer, Preference, AlignmentC, Alignment);
  Set(Prefer, Preference, AlignmentD, Alignment);

  Heuristic Best;
  int Found = 0;
  Try(cublasLtMatmulAlgoGetHeuristic, Session, &Operation, &A, &B, &C, &C,
      &Preference, 1, &Best, &Found);
  if (!Result && !Found)
    Result = NotSupported;
  const double One = 1, Zero = 0;
  const float NarrowOne = 1;
  Try(cublasLtMatmul, Session, &Operation,
      Wide ? static_cast<const void *>(&One) : &NarrowOne, P.A.Data, &A,
      P.B.Data, &B, &Zero, P.C.Data, &C, P.C.Data, &C, &Best.Algorithm, Scratch,
      Matmul::ScratchBytes, Queue);
  if (!Result)
    return Error::success();
  return makeError(Result == NotSupported       ? ErrorCode::Unsupported
                   : Result == AllocationFailed ? ErrorCode::OutOfMemory
                                                : ErrorCode::Device,
                   "cuBLASLt cannot multiply these " + nameOf(Type) +
                       " matrices (status " + Twine(Result) + ")");
}
