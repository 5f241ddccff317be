//===- Simulator.cpp - The simulator as a device --------------------------===//
#include "weft/Simulator/Simulator.h"
#include "MachineState.h"
#include "weft/Device/BadIndices.h"
#include "weft/Trace/Scalar.h"
#include <chrono>
#include <mutex>

using namespace weft;

namespace {
struct SimulatedCapture final : Capture {
  std::function<Error(Stream)> Work;

  explicit SimulatedCapture(std::function<Error(Stream)> Work)
      : Work(std::move(Work)) {}
  Error replay(Stream Queue) override { return Work(Queue); }
};

class Simulator final : public Device {
public:
  explicit Simulator(const Target &T) {
    Description = T;
    Name = "simulator (sm_" + std::to_string(T.SM) + ")";
  }

  Expected<void *> allocate(size_t Bytes) override {
    void *Memory;
    if (Bytes > PTRDIFF_MAX || posix_memalign(&Memory, 256, Bytes ? Bytes : 1))
      return makeError(ErrorCode::OutOfMemory,
                       "out of memory: cannot allocate " + Twine(Bytes) +
                           " bytes");
    // What is read before it is written shows up as NaN.
    return std::memset(Memory, 0xff, Bytes);
  }
  void free(void *Memory) override { std::free(Memory); }
  Expected<void *> allocateAsync(size_t Bytes, Stream) override {
    return allocate(Bytes);
  }
  void freeAsync(void *Memory, Stream) override { free(Memory); }
  Error copy(void *To, const void *From, size_t Bytes, Stream) override {
    std::copy_n(static_cast<const char *>(From), Bytes,
                static_cast<char *>(To));
    return Error::success();
  }

  Expected<Stream> createStream() override { return nullptr; }
  void destroyStream(Stream) override {}
  bool owns(Stream) const override { return true; }
  bool isCapturing(Stream) const override { return false; }
  Error wait(Stream) override { return Error::success(); }
  Expected<bool> poll(Stream) override { return true; }
  Expected<std::unique_ptr<Capture>>
  capture(std::function<Error(Stream)> Work) override {
    return std::make_unique<SimulatedCapture>(std::move(Work));
  }
  Expected<std::vector<double>> time(llvm::function_ref<Error(Stream)> Work,
                                     unsigned Replays) override;

  Expected<std::string> compile(llvm::Module &M, const KernelInfo &) override;
  Expected<std::unique_ptr<LoadedKernel>> load(StringRef Binary,
                                               const KernelInfo &Info) override;
  Error enter(bool, llvm::function_ref<Error(void *)> Launches) override {
    uint64_t Flag = 0;
    if (Error Err = Launches(&Flag))
      return Err;
    return errorOfTag(Flag);
  }

  bool hasMatmul() override { return true; }
  Error matmul(const Matmul &Problem, void *, Stream) override;

  /// Runs \p Use on a machine that no other thread is using.
  Error withMachine(llvm::function_ref<Error(sim::Machine &)> Use);

private:
  /// Threads spread over these, so that a call seldom meets a held lock.
  struct Slot {
    std::mutex Taken;
    sim::Machine Machine;
  };
  std::array<Slot, 64> Slots;
};

class SimulatedKernel final : public LoadedKernel {
public:
  Simulator *Owner = nullptr;
  std::unique_ptr<HostCode> Code;
  uint64_t StackBytes = 0;

  Error launch(const Dispatch &D) const override {
    assert(D.Regions.size() == D.Arguments.size() && "regions are missing");
    return Owner->withMachine([&](sim::Machine &M) {
      return M.run(Info, Code->get<sim::ThreadFunction>(0), StackBytes, D);
    });
  }
};
} // namespace

Error Simulator::withMachine(llvm::function_ref<Error(sim::Machine &)> Use) {
  for (Slot &S : Slots)
    if (std::unique_lock Lock(S.Taken, std::try_to_lock); Lock)
      return Use(S.Machine);
  sim::Machine Spare;
  return Use(Spare);
}

/// Stands in for the library, and sums in f64.
Error Simulator::matmul(const Matmul &Problem, void *, Stream) {
  auto Type = DType(Problem.Type);
  auto Offset = [](const Matmul::Operand &Of, int64_t Batch, int64_t Row,
                   int64_t Column) {
    return Batch * Of.BatchStride + Row * Of.RowStride +
           Column * Of.ColumnStride;
  };
  auto Read = [&](const Matmul::Operand &Of, auto... Index) {
    return decodeFloat(
        trace::loadBits(Of.Data, Offset(Of, Index...), sizeOf(Type)), Type);
  };
  std::vector<double> Right(Problem.K * Problem.N), Sums(Problem.N);
  for (int64_t Batch = 0; Batch < Problem.Batch; ++Batch) {
    for (auto [I, Value] : llvm::enumerate(Right))
      Value = Read(Problem.B, Batch, I / Problem.N, I % Problem.N);
    for (int64_t Row = 0; Row < Problem.M; ++Row) {
      llvm::fill(Sums, 0);
      for (int64_t K = 0; K < Problem.K; ++K) {
        double Left = Read(Problem.A, Batch, Row, K);
        for (auto [Column, Sum] : llvm::enumerate(Sums))
          Sum += Left * Right[K * Problem.N + Column];
      }
      for (auto [Column, Sum] : llvm::enumerate(Sums))
        trace::storeBits(Problem.C.Data, Offset(Problem.C, Batch, Row, Column),
                         sizeOf(Type), encodeFloat(Sum, Type));
    }
  }
  return Error::success();
}

Expected<std::vector<double>>
Simulator::time(llvm::function_ref<Error(Stream)> Work, unsigned Replays) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> Seconds(Replays);
  for (double &Taken : Seconds) {
    Clock::time_point Start = Clock::now();
    if (Error Err = Work(nullptr))
      return Err;
    Taken = std::chrono::duration<double>(Clock::now() - Start).count();
  }
  return Seconds;
}

/// A binary is an object, followed by the size of the stack that it needs.
Expected<std::string> Simulator::compile(llvm::Module &M, const KernelInfo &) {
  if (Error Err = sim::retarget(M))
    return Err;
#ifdef __x86_64__
  // This has FMA and F16C, and not the bfloat16 conversion that flushes to 0.
  constexpr StringRef CPU = "x86-64-v3";
#else
  constexpr StringRef CPU = "";
#endif
  Expected<HostObject> Object = compileForHost(M, CPU);
  if (!Object)
    return Object.takeError();
  return Object->Bytes.append(reinterpret_cast<char *>(&Object->StackBytes),
                              sizeof(uint64_t));
}

Expected<std::unique_ptr<LoadedKernel>>
Simulator::load(StringRef Binary, const KernelInfo &Info) {
  if (Info.Block - 1 >= Target::MaxBlock ||
      Info.Cluster - 1 >= Description.MaxCluster ||
      Info.SharedBytes > Description.sharedPerBlock())
    return makeError(
        ErrorCode::Device,
        "kernel '" + Info.Name + "' does not fit the " + Name + ": " +
            Twine(Info.Block) + " threads, " + Twine(Info.SharedBytes) +
            " bytes of shared memory, clusters of " + Twine(Info.Cluster));
  SmallVector<Import, 64> Imports(sim::operations());
  llvm::append_range(Imports, sim::arithmetic());
  StringRef Object = Binary.drop_back(sizeof(uint64_t));
  auto Code = HostCode::load(Object, Imports, {sim::EntryName});
  if (!Code)
    return Code.takeError();
  auto Loaded = std::make_unique<SimulatedKernel>();
  Loaded->Info = Info;
  Loaded->Owner = this;
  Loaded->Code = std::move(*Code);
  std::memcpy(&Loaded->StackBytes, Object.end(), sizeof(uint64_t));
  return Loaded;
}

Expected<std::unique_ptr<Device>> weft::createSimulator(const Target &T) {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2"))
    return makeError(ErrorCode::Unsupported,
                     "the simulator needs a processor with AVX2");
#endif
  return std::make_unique<Simulator>(T);
}
