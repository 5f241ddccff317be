//===- SharedLayout.cpp - Offsets in a block's shared memory --------------===//
#include "SharedLayout.h"

using namespace weft;
using namespace weft::lower;

/// The arrays' variables count up from here, far from those of loops.
constexpr unsigned FirstArrayId = ir::ThreadId / 2;

Expr SharedLayout::allocate(int64_t Count, DType Type, int64_t Alignment) {
  int64_t Size = std::min<int64_t>(Count, INT32_MAX) * sizeOf(Type);
  // Asynchronous copies are slower if the buffer is not aligned to 128 bytes.
  Alignment = std::max<int64_t>(Size > 128 ? 128 : 0, Alignment);
  Arrays.push_back({int64_t(llvm::alignTo(Bytes, Alignment)), Size, Alignment});
  Bytes = Arrays.back().end();
  return Expr::unknown(FirstArrayId + Arrays.size() - 1) *
         (Alignment / sizeOf(Type));
}

SharedLayout::Array *SharedLayout::arrayAt(const Atom &Variable) {
  unsigned Index = Variable.Id - FirstArrayId;
  return Variable.Kind == Atom::Variable && Index < Arrays.size()
             ? &Arrays[Index]
             : nullptr;
}

void SharedLayout::findLifetimes(const ir::Part &P) {
  auto LivesDuring = [&](size_t First, size_t Last) {
    return [this, First, Last](const Atom &A) {
      if (Array *Used = arrayAt(A)) {
        Used->First = std::min(Used->First, First);
        Used->Last = std::max(Used->Last, Last);
      }
      return false;
    };
  };
  for (const Expr &At : llvm::make_first_range(MBarriers))
    At.mentions(LivesDuring(0, SIZE_MAX));
  // A life starts with its stretch, because a barrier within one would keep its
  // loads from moving ahead of its updates.
  for (size_t Stretch = 0; auto [Time, Outer] : llvm::enumerate(P.Body)) {
    bool IsBoundary = P[Outer].has(ir::Boundary);
    size_t Start = IsBoundary ? Time : Stretch;
    P.walk(Outer, [&](ir::StepId Id) {
      // Another block may be far ahead of this one when it sends.
      P[Id].mentions(LivesDuring(P[Id].as<ir::Send>() ? 0 : Start, Time));
    });
    Stretch = IsBoundary ? Time + 1 : Stretch;
  }
}

/// Gives each array the lowest offset that is free during its life. The most
/// aligned go first, and of those the largest.
void SharedLayout::pack() {
  auto Order = llvm::to_vector(llvm::make_pointer_range(Arrays));
  llvm::stable_sort(Order, [](const Array *A, const Array *B) {
    return std::tie(A->Alignment, A->Size) > std::tie(B->Alignment, B->Size);
  });
  SmallVector<const Array *> Placed; // By their offsets.
  Bytes = 0;
  for (Array *New : Order) {
    New->Start = 0;
    for (const Array *Old : Placed)
      if (New->First <= Old->Last && Old->First <= New->Last &&
          New->overlaps(*Old))
        New->Start = llvm::alignTo(Old->end(), New->Alignment);
    Placed.insert(
        llvm::partition_point(
            Placed, [&](const Array *Old) { return Old->Start < New->Start; }),
        New);
    Bytes = std::max(Bytes, New->end());
  }
}

/// Ends all use of an array's memory before its next owner first touches it.
void SharedLayout::handOver(ir::Part &P) const {
  // For each step that starts a life, the last that used the same bytes.
  std::map<size_t, size_t> LastUse;
  for (const Array &New : Arrays)
    for (const Array &Old : Arrays)
      if (Old.First <= Old.Last && Old.Last < New.First && New.overlaps(Old))
        LastUse[New.First] = std::max(LastUse[New.First], Old.Last);

  std::vector<ir::Step> Waits;
  if (P.contains<ir::Copy>(P.Body))
    Waits.push_back({ir::AwaitCopies{0}});
  if (P.contains<ir::Wgmma>(P.Body))
    Waits.push_back({ir::AwaitSums{0}});
  Waits.push_back({ir::Barrier{P.contains<ir::Fetch>(P.Body)}});
  size_t Waited = 0;
  for (auto [Time, Id] : llvm::enumerate(std::exchange(P.Body, {}))) {
    if (LastUse.contains(Time) && LastUse[Time] >= Waited) {
      for (const ir::Step &Wait : Waits)
        P.Body.push_back(P.add(Wait));
      Waited = Time;
    }
    P.Body.push_back(Id);
    if (Waits.size() == 1 && P[Id].as<ir::Barrier>())
      Waited = Time;
  }
}

void SharedLayout::assign(ir::Part &P, int64_t Budget) {
  if (Bytes > Budget) {
    findLifetimes(P);
    pack();
    handOver(P);
  }
  // A variable is always a term of its own, so the rest can keep its form.
  auto Resolve = [&](const Expr &E) {
    for (const Term &T : E.terms())
      if (const Array *Used = arrayAt(*T.Of))
        return E - Expr::of(T) + Used->Start / Used->Alignment * T.Coefficient;
    return E;
  };
  for (ir::Step &S : P.Steps)
    S.forEachExpr([&](Expr &E, bool) { E = Resolve(E); });
  for (const auto &[At, Arrivals] : MBarriers)
    P.MBarriers.push_back({unsigned(Resolve(At).constant()), Arrivals});
}
