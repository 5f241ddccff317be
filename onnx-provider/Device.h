//===- Device.h - The memory of one GPU -----------------------------------===//
#ifndef WEFT_ONNX_DEVICE_H
#define WEFT_ONNX_DEVICE_H

#include "Model.h"
#include <mutex>
#include <unordered_map>

namespace weft::onnx {
/// A GPU or the simulator, which all sessions share. Thread-safe.
///
/// Whatever the provider enqueues, it waits for before it returns. So memory
/// that is freed may go to any stream at once.
class Device {
public:
  explicit Device(DLDevice Where) : Where(Where) {}

  /// Reuses a freed block if there is one, as the driver's allocator is slow.
  void *allocate(size_t Bytes);
  void free(void *Memory);
  std::shared_ptr<void> allocateOwned(size_t Bytes) {
    return {allocate(Bytes), [this](void *Memory) { free(Memory); }};
  }
  /// Gives the freed blocks back to the driver.
  void trim();
  /// To or from this device. It waits.
  void copy(void *To, DLDevice ToDevice, const void *From, DLDevice FromDevice,
            size_t Bytes, void *Stream) const;

  const DLDevice Where;
  /// It launches no kernel, so it never reports another's index out of range.
  const Context Owner;

private:
  std::mutex Changing;
  std::unordered_map<void *, Array> Used;
  std::map<size_t, std::vector<Array>> Freed;
  size_t FreedBytes = 0;
};
} // namespace weft::onnx

#endif // WEFT_ONNX_DEVICE_H
