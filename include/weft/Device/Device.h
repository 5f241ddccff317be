//===- weft/Device/Device.h - A GPU, or the simulator ---------------------===//
#ifndef WEFT_DEVICE_DEVICE_H
#define WEFT_DEVICE_DEVICE_H

#include "weft/KernelIR/LaunchPlan.h"
#include "weft/Target/Target.h"
#include <functional>

namespace weft {
/// A CUstream. Null is the default stream, and the simulator ignores streams.
using Stream = void *;

/// What calls did. A GPU counts only the launches.
struct Counters {
  uint64_t Launches = 0;
  uint64_t BytesRead = 0, BytesWritten = 0; ///< Of global memory.
  /// The 32-byte sectors that each warp's accesses touched.
  uint64_t SectorsRead = 0, SectorsWritten = 0;
  /// The passes over shared memory that conflict-free accesses would save.
  uint64_t BankConflicts = 0;
};

/// Addresses that a simulated kernel may touch.
struct Region {
  uint64_t Begin, End;
  uint64_t Writable;
};

/// One launch, with its sizes known.
struct Dispatch {
  uint64_t Grid = 1;
  ArrayRef<uint64_t> Arguments;
  ArrayRef<Region> Regions; ///< For the simulator, one for each argument.
  Stream Queue = nullptr;
  Counters *Count = nullptr;
};

/// A kernel that is loaded on a device, which must outlive it.
class LoadedKernel {
public:
  KernelInfo Info;
  /// The CUfunction, and what each of its threads takes. Zero when simulated.
  void *Handle = nullptr;
  unsigned Registers = 0, SpillBytes = 0;

  virtual ~LoadedKernel() = default;
  /// Turns the words of a TensorMap into those that the kernel takes.
  virtual Error encode(llvm::MutableArrayRef<uint64_t>) const {
    return Error::success();
  }
  /// The device must be entered.
  virtual Error launch(const Dispatch &D) const = 0;
};

/// Work that can be enqueued again and again. Its device must outlive it.
class Capture {
public:
  virtual ~Capture() = default;
  /// Reports an index out of range as Device::enter() does.
  virtual Error replay(Stream Queue) = 0;
};

/// C[b] = A[b] B[b] for a library. Strides count elements.
struct Matmul {
  struct Operand {
    void *Data;
    int64_t BatchStride, RowStride, ColumnStride;
  };
  Operand A, B, C;
  int64_t Batch, M, N, K;
  int64_t Type; ///< A DType.
  bool isEmpty() const { return !Batch || !M || !N || !K; }
  /// Scratch memory of this size, aligned to 256 bytes, goes with each call.
  static constexpr size_t ScratchBytes = 32 << 20;
};

/// Memory, streams and kernels: a simulator, or one CUDA context on a GPU.
/// Every member works from any thread.
class Device {
public:
  virtual ~Device() = default;

  const Target &target() const { return Description; }
  /// Replaces the estimated rates. Only whoever opens the device may call this.
  void calibrate(const Rates &Measured) { Description.Card = Measured; }
  /// Such as "NVIDIA H200" or "simulator (sm_90)".
  StringRef name() const { return Name; }
  bool isSimulator() const { return DriverVersion == 0; }
  unsigned driverVersion() const { return DriverVersion; }
  size_t l2Bytes() const { return L2Bytes; }

  /// Aligned to 256 bytes, and never null.
  virtual Expected<void *> allocate(size_t Bytes) = 0;
  virtual void free(void *Memory) = 0;
  /// The same in stream order, which also works while \p Queue is captured if
  /// the GPU has memory pools.
  virtual Expected<void *> allocateAsync(size_t Bytes, Stream Queue) = 0;
  virtual void freeAsync(void *Memory, Stream Queue) = 0;
  /// In stream order, between any two of host and device. Pageable host memory
  /// is done with on return.
  virtual Error copy(void *To, const void *From, size_t Bytes,
                     Stream Queue) = 0;

  virtual Expected<Stream> createStream() = 0;
  virtual void destroyStream(Stream Queue) = 0;
  /// Whether \p Queue, as the calling thread means it, is one of this device's.
  virtual bool owns(Stream Queue) const = 0;
  /// Whether work on \p Queue goes into a CUDA graph. The device must be
  /// entered.
  virtual bool isCapturing(Stream Queue) const = 0;
  /// Waits for \p Queue, or says whether it is idle. Both report an index that
  /// any kernel of this device has found out of range, once.
  virtual Error wait(Stream Queue) = 0;
  virtual Expected<bool> poll(Stream Queue) = 0;
  /// Captures what \p Work puts on the stream that it is given into a CUDA
  /// graph. The simulator instead runs \p Work at each replay.
  virtual Expected<std::unique_ptr<Capture>>
  capture(std::function<Error(Stream)> Work) = 0;
  /// Captures \p Work, and returns the device's seconds for each of \p Replays
  /// replays. The simulator returns the host's time.
  virtual Expected<std::vector<double>>
  time(llvm::function_ref<Error(Stream)> Work, unsigned Replays) = 0;

  /// Turns finished kernel IR, which this changes, into what load() takes.
  virtual Expected<std::string> compile(llvm::Module &M,
                                        const KernelInfo &Info) = 0;
  virtual Expected<std::unique_ptr<LoadedKernel>>
  load(StringRef Binary, const KernelInfo &Info) = 0;
  /// Runs \p Launches with the device entered. If \p NeedsFlag, they get the
  /// address for LaunchArgument::ErrorFlag. A GPU reports a raised flag instead
  /// of running the next launches, and the simulator at once.
  virtual Error enter(bool NeedsFlag,
                      llvm::function_ref<Error(void *Flag)> Launches) = 0;

  /// Whether cuBLASLt is available. The first call opens it.
  virtual bool hasMatmul() = 0;
  /// The device must be entered, and \p Problem must not be empty.
  virtual Error matmul(const Matmul &Problem, void *Scratch, Stream Queue) = 0;

protected:
  Target Description;
  std::string Name;
  unsigned DriverVersion = 0;
  size_t L2Bytes = 0;
};
} // namespace weft

#endif // WEFT_DEVICE_DEVICE_H
