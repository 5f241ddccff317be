//===- Workspace.cpp - Memory for the tensors between kernels -------------===//
#include "Workspace.h"

using namespace weft;

constexpr int64_t WorkspaceAlignment = 256;

void lower::packWorkspace(LaunchPlan &Calls, ArrayRef<unsigned> Backing,
                          const Guards &Sizes) {
  struct Slot {
    Expr Bytes;
    size_t LastUse;
    SmallVector<unsigned> Buffers;
  };
  std::vector<size_t> LastUse(Calls.Buffers.size());
  for (auto [Time, L] : llvm::enumerate(Calls.Launches))
    for (const LaunchArgument &A : L.Arguments)
      if (A.Kind == LaunchArgument::Address)
        LastUse[Backing[A.Index]] = Time + 1;
  std::vector<Slot> Slots;
  for (auto [Time, L] : llvm::enumerate(Calls.Launches))
    for (const LaunchArgument &A : L.Arguments) {
      unsigned Id = A.Kind == LaunchArgument::Address ? Backing[A.Index] : 0;
      if (A.Kind != LaunchArgument::Address ||
          Calls.Buffers[Id].Place != Buffer::Workspace || !LastUse[Id])
        continue;
      const Buffer &B = Calls.Buffers[Id];
      Expr Bytes = ceilDiv(span(B.Extents, B.Strides) * sizeOf(B.Type),
                           WorkspaceAlignment) *
                   WorkspaceAlignment;
      Slot *Best = nullptr;
      auto Waste = [&](const Slot &Free) {
        return std::abs(Sizes.hint(Free.Bytes) - Sizes.hint(Bytes));
      };
      for (Slot &Free : Slots)
        if (Free.LastUse <= Time &&
            (Free.Bytes == Bytes || (Free.Bytes - Bytes).isConstant()) &&
            (!Best || Waste(Free) < Waste(*Best)))
          Best = &Free;
      if (!Best)
        Best = &Slots.emplace_back(Bytes);
      Best->Bytes = maximum(Best->Bytes, Bytes);
      Best->LastUse = std::exchange(LastUse[Id], 0);
      Best->Buffers.push_back(Id);
    }
  for (const Slot &Used : Slots) {
    for (unsigned Id : Used.Buffers)
      Calls.Buffers[Id].Offset = Calls.WorkspaceBytes;
    Calls.WorkspaceBytes = Calls.WorkspaceBytes + Used.Bytes;
  }
  for (auto [Id, B] : llvm::enumerate(Calls.Buffers))
    if (Backing[Id] != Id)
      B.Offset = B.Offset + Calls.Buffers[Backing[Id]].Offset;
}
