//===- SharedMemory.h - A simulated block's shared memory -----------------===//
// Barriers divide a block's time into epochs. Two threads race if they touch a
// byte, one of them changes it, and the later one has not synchronised with the
// end of the epoch in which the earlier one did so.
#ifndef WEFT_LIB_SIMULATOR_SHAREDMEMORY_H
#define WEFT_LIB_SIMULATOR_SHAREDMEMORY_H

#include "llvm/ADT/AddressRanges.h"
#include "llvm/ADT/ArrayRef.h"
#include <vector>

namespace weft::sim {
/// Offsets from the start of shared memory.
using ByteRange = llvm::AddressRange;

/// What one thread may rely on.
struct Observer {
  uint16_t Thread = 0;
  uint32_t Epoch = 0;   ///< Of its own accesses.
  uint32_t Horizon = 0; ///< It comes after all accesses of earlier epochs.
  /// Bytes of newer epochs that it may still read, because it wrote the same
  /// values or waited for them.
  llvm::AddressRanges Known;
};

class SharedMemory {
public:
  /// Why an access is wrong, or nothing.
  struct Hazard {
    const char *Cause = nullptr;
    int Other = -1; ///< The thread that it conflicts with, if known.
    explicit operator bool() const { return Cause; }
  };

  /// Makes \p Bytes bytes that nobody has written.
  void reset(uint32_t Bytes);
  char *data() const { return Data; }
  uint32_t size() const { return Cells.size(); }

  Hazard read(const Observer &Who, ByteRange Bytes);
  Hazard write(Observer &Who, ByteRange Bytes, const char *Value);
  /// Starts an asynchronous write, from another block if \p Who is null. Until
  /// a thread finishes it, nothing may touch the bytes.
  Hazard startWrite(const Observer *Who, ByteRange Bytes, const char *Value);
  void finishWrite(Observer &Who, ByteRange Bytes);
  /// Takes the bytes out of ordinary use, for an mbarrier or a box. Their last
  /// accesses must be in epochs before \p Horizon.
  Hazard reserve(uint32_t Horizon, ByteRange Bytes);
  /// Returns them to it, as bytes that nobody has written.
  void release(ByteRange Bytes);

private:
  static constexpr uint32_t Never = 0, Reserved = ~1U, InFlight = ~0U;
  static constexpr uint16_t Several = 0xffff;
  struct Cell {
    uint32_t Written = Never, Read = Never; ///< Epochs.
    uint16_t Writer = 0, Reader = 0;
  };
  static Hazard checkWrite(const Observer &Who, const Cell &C);
  llvm::MutableArrayRef<Cell> cells(ByteRange Bytes) {
    return llvm::MutableArrayRef(Cells).slice(Bytes.start(), Bytes.size());
  }

  std::vector<Cell> Cells;
  std::vector<char> Storage;
  char *Data = nullptr;
};
} // namespace weft::sim

#endif // WEFT_LIB_SIMULATOR_SHAREDMEMORY_H
