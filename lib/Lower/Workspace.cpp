//===- Workspace.cpp - Memory for the tensors between kernels -------------===//
#include "Workspace.h"
#include "llvm/ADT/MapVector.h"

using namespace weft;

constexpr int64_t WorkspaceAlignment = 256;

void lower::packWorkspace(LaunchPlan &Calls,
                          const llvm::DenseMap<unsigned, unsigned> &WindowOn,
                          const Guards &Sizes) {
  struct Slot {
    Expr Bytes;
    size_t LastUse;
    SmallVector<unsigned> Buffers;
  };
  struct Uses {
    size_t First, Last;
  };
  llvm::MapVector<unsigned, Uses> Lifetimes;
  for (auto [Time, L] : llvm::enumerate(Calls.Launches))
    for (const LaunchArgument &A : L.Arguments)
      if (unsigned Id = WindowOn.lookup_or(A.Index, A.Index);
          A.Kind == LaunchArgument::Address &&
          Calls.Buffers[Id].Place == Buffer::Workspace)
        Lifetimes.try_emplace(Id, Time, Time).first->second.Last = Time;
  std::vector<Slot> Slots;
  for (auto [Id, Lifetime] : Lifetimes) {
    const Buffer &B = Calls.Buffers[Id];
    Expr Bytes = ceilDiv(span(B.Extents, B.Strides) * sizeOf(B.Type),
                         WorkspaceAlignment) *
                 WorkspaceAlignment;
    Slot *Best = nullptr;
    auto Waste = [&](const Slot &Free) {
      return std::abs(Sizes.hint(Free.Bytes) - Sizes.hint(Bytes));
    };
    for (Slot &Free : Slots)
      if (Free.LastUse < Lifetime.First &&
          (Free.Bytes == Bytes || (Free.Bytes - Bytes).isConstant()) &&
          (!Best || Waste(Free) < Waste(*Best)))
        Best = &Free;
    if (!Best)
      Best = &Slots.emplace_back(Bytes);
    Best->Bytes = maximum(Best->Bytes, Bytes);
    Best->LastUse = Lifetime.Last;
    Best->Buffers.push_back(Id);
  }
  for (const Slot &Used : Slots) {
    for (unsigned Id : Used.Buffers)
      Calls.Buffers[Id].Offset = Calls.WorkspaceBytes;
    Calls.WorkspaceBytes = Calls.WorkspaceBytes + Used.Bytes;
  }
  for (auto [Window, Base] : WindowOn)
    Calls.Buffers[Window].Offset =
        Calls.Buffers[Window].Offset + Calls.Buffers[Base].Offset;
}
