//===- Device.cpp - The memory of one GPU ---------------------------------===//
#include "Device.h"
#include <bit>

using namespace weft;
using namespace weft::onnx;

static Array bytesAt(const void *Memory, size_t Bytes, DLDevice Where) {
  return {DType::U8, {int64_t(Bytes)}, const_cast<void *>(Memory), Where};
}

void *Device::allocate(size_t Bytes) {
  // Sizes go up in steps of a sixteenth, so a growing cache mostly finds a
  // block. Those that it has outgrown go once there are too many.
  constexpr size_t Smallest = 512, MaxFreed = size_t(1) << 30;
  size_t Step = std::max(std::bit_floor(Bytes) / 16, Smallest);
  Bytes = (std::max<size_t>(Bytes, 1) + Step - 1) / Step * Step;

  std::unique_lock Lock(Changing);
  std::optional<Array> Block;
  if (std::vector<Array> &Blocks = Freed[Bytes]; !Blocks.empty()) {
    Block = std::move(Blocks.back());
    Blocks.pop_back();
    FreedBytes -= Bytes;
  } else {
    bool HasTooMany = FreedBytes > MaxFreed;
    Lock.unlock();
    if (HasTooMany)
      trim();
    Expected<Array> Made = Owner.allocate(bytesAt(nullptr, Bytes, Where));
    if (!Made)
      trim();
    Block = check(Made ? Made : Owner.allocate(bytesAt(nullptr, Bytes, Where)));
    Lock.lock();
  }
  return Used.emplace(Block->data, *Block).first->first;
}

void Device::free(void *Memory) {
  std::lock_guard Lock(Changing);
  if (auto Entry = Used.extract(Memory)) {
    FreedBytes += Entry.mapped().bytes();
    Freed[Entry.mapped().bytes()].push_back(Entry.mapped());
  }
}

void Device::trim() {
  std::lock_guard Lock(Changing);
  Freed.clear();
  FreedBytes = 0;
}

void Device::copy(void *To, DLDevice ToDevice, const void *From,
                  DLDevice FromDevice, size_t Bytes, void *Stream) const {
  if (!Bytes || To == From)
    return;
  check(Owner.copyInto(bytesAt(To, Bytes, ToDevice),
                       bytesAt(From, Bytes, FromDevice), Stream));
  // Only a copy within one GPU has not waited yet.
  if (ToDevice.device_type == FromDevice.device_type)
    check(Owner.wait(Where, Stream));
}
