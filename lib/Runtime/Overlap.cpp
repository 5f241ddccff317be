//===- Overlap.cpp - Whether a call's tensors share memory ----------------===//
#include "Overlap.h"
#include "weft/Support/Limits.h"
#include <alloca.h>

using namespace weft;

namespace {
/// The bytes from a tensor's lowest element to its highest.
struct Span {
  int64_t Begin, End;
  const TensorRef *Tensor;
  unsigned Index;
  enum : uint8_t { Input, Output, Workspace } Kind;
  bool Written;
};

/// An offset that is Bytes times any number from 0 to Last.
struct Step {
  int64_t Bytes, Last;
  auto operator<=>(const Step &) const = default;
};
using Steps = SmallVector<Step, 2 * limits::Rank + 2>;
} // namespace

static void addSteps(Steps &All, const TensorRef &T) {
  int64_t Size = sizeOf(T.Type);
  All.push_back({1, Size - 1});
  for (unsigned Axis = 0; Axis < T.Rank; ++Axis)
    if (T.Extents[Axis] > 1)
      All.push_back({std::abs(strideOf(T, Axis)) * Size, T.Extents[Axis] - 1});
}

/// Whether the steps can add up to \p Distance, or \p Budget ran out. They add
/// up to \p Reach at most. Layouts that nest leave two choices at each level.
static bool canReach(ArrayRef<Step> All, int64_t Reach, int64_t Distance,
                     int &Budget) {
  if (All.empty() || !All[0].Bytes)
    return Distance == 0;
  Step First = All[0];
  for (All = All.drop_front(); !All.empty() && All[0].Bytes == First.Bytes;
       All = All.drop_front())
    First.Last += All[0].Last;
  Reach -= First.Bytes * First.Last;
  for (int64_t I = std::min(First.Last, Distance / First.Bytes);
       I >= 0 && Distance - I * First.Bytes <= Reach; --I)
    if (--Budget < 0 ||
        canReach(All, Reach, Distance - I * First.Bytes, Budget))
      return true;
  return false;
}

/// Searches for an offset from the start of \p A and one from the end of \p B
/// that reach the same byte.
static bool shareAByte(const Span &A, const Span &B) {
  Steps All;
  addSteps(All, *A.Tensor);
  addSteps(All, *B.Tensor);
  std::ranges::sort(All, std::greater());
  int Budget = 1 << 16;
  return canReach(All, (A.End - A.Begin - 1) + (B.End - B.Begin - 1),
                  B.End - 1 - A.Begin, Budget);
}

bool weft::axesNest(const TensorRef &T) {
  Steps All;
  addSteps(All, T);
  std::ranges::sort(All);
  int64_t Covered = 1;
  for (Step S : All) {
    if (S.Last && S.Bytes < Covered)
      return false;
    Covered += S.Bytes * S.Last;
  }
  return true;
}

Error weft::checkOverlap(const Graph &G, const Signature &Names,
                         const Arguments &Args, ArrayRef<int64_t> Aliases,
                         ArrayRef<char> Workspace) {
  size_t Inputs = Args.Inputs.size(), Count = Inputs;
  auto *Spans = static_cast<Span *>(
      alloca((Inputs + Args.Outputs.size() + 1) * sizeof(Span)));
  for (unsigned I = 0; I < Inputs; ++I)
    Spans[I] = {0, 0, &Args.Inputs[I], I, Span::Input, false};
  bool AnyWritten = false;
  for (auto [I, O] : llvm::enumerate(G.Outputs))
    if (O.Updates)
      AnyWritten = Spans[*O.Updates].Written = true;
    else if (!Args.Outputs.empty() && Aliases[I] < 0)
      Spans[Count++] = {0,   0, &Args.Outputs[I], unsigned(I), Span::Output,
                        true};
  int64_t Bytes = Workspace.size();
  TensorRef Scratch = {const_cast<char *>(Workspace.data()), &Bytes, nullptr, 1,
                       DType::U8};
  if (Bytes)
    Spans[Count++] = {0, 0, &Scratch, 0, Span::Workspace, true};
  AnyWritten |= Count > Inputs;

  auto NameOf = [&](const Span &S) {
    return S.Kind == Span::Workspace
               ? "the workspace"
               : Names.nameOf(S.Kind == Span::Output, S.Index);
  };
  for (Span &S : llvm::MutableArrayRef(Spans, Count)) {
    const TensorRef &T = *S.Tensor;
    if (isEmpty(T))
      continue;
    if (!T.Data)
      return invalidArgument(NameOf(S) + " has no data");
    if (!AnyWritten)
      continue;
    int64_t Size = sizeOf(T.Type), Covered = 1, Below = 0;
    bool InOrder = true;
    for (unsigned Axis = T.Rank; Axis--;) {
      int64_t Stride = T.Strides ? T.Strides[Axis] : Covered;
      int64_t Reach = Stride * (T.Extents[Axis] - 1);
      InOrder &= T.Extents[Axis] == 1 || Stride >= Covered;
      Covered += std::abs(Reach);
      Below += std::min<int64_t>(Reach, 0);
    }
    S.Begin = reinterpret_cast<int64_t>(T.Data) + Below * Size;
    S.End = S.Begin + Covered * Size;
    if (S.Written && !InOrder && !axesNest(T))
      return makeError(ErrorCode::Overlap,
                       NameOf(S) + " is written, but its elements overlap");
    if (S.Written && S.Begin & (Size - 1))
      return invalidArgument(NameOf(S) +
                             " is written, so its address must be a "
                             "multiple of the size of its elements");
  }
  if (!AnyWritten)
    return Error::success();

  Span *End = Spans + Count;
  std::sort(Spans, End,
            [](const Span &A, const Span &B) { return A.Begin < B.Begin; });
  for (Span *A = Spans; A != End; ++A)
    for (Span *B = A + 1; B != End && B->Begin < A->End; ++B)
      if ((A->Written || B->Written) && shareAByte(*A, *B))
        return makeError(ErrorCode::Overlap, NameOf(B->Written ? *B : *A) +
                                                 " is written, but overlaps " +
                                                 NameOf(B->Written ? *A : *B));
  return Error::success();
}
