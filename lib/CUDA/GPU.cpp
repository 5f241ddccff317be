//===- GPU.cpp - A CUDA device --------------------------------------------===//
#include "weft/CUDA/GPU.h"
#include "BlasLt.h"
#include "Driver.h"
#include "weft/Device/BadIndices.h"
#include "weft/NVPTXGen/Backend.h"
#include "weft/Trace/MatrixInstructions.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include <atomic>
#include <mutex>
#include <random>

using namespace weft;
using cuda::Handle;

namespace {
class GPU final : public Device, public cuda::Driver {
public:
  explicit GPU(const cuda::Driver &D) : Driver(D) {}
  Error open(unsigned Ordinal, Stream Queue);
  ~GPU() override;

  /// Makes the device's context current, if it is not.
  class Current {
  public:
    explicit Current(const GPU &On) : On(On) {
      Handle Found = nullptr;
      On.cuCtxGetCurrent(&Found);
      Pushed = Found != On.Context && !On.cuCtxPushCurrent(On.Context);
    }
    ~Current() {
      if (Handle Popped; Pushed)
        On.cuCtxPopCurrent(&Popped);
    }

  private:
    const GPU &On;
    bool Pushed;
  };

  /// Permits what the driver would refuse while a stream is captured.
  class Relaxed {
  public:
    explicit Relaxed(const GPU &On) : On(On) {
      On.cuThreadExchangeStreamCaptureMode(&Mode);
    }
    ~Relaxed() { On.cuThreadExchangeStreamCaptureMode(&Mode); }

  private:
    const GPU &On;
    int Mode = cuda::RelaxedCapture;
  };

  struct Setup : Current, Relaxed {
    explicit Setup(const GPU &On) : Current(On), Relaxed(On) {}
  };

  Expected<void *> allocate(size_t Bytes) override {
    Setup Scope(*this);
    void *Memory;
    if (Error Err = check(cuMemAlloc(&Memory, Bytes ? Bytes : 1),
                          "allocate " + Twine(Bytes) + " bytes"))
      return Err;
    return Memory;
  }
  void free(void *Memory) override {
    Setup Scope(*this);
    cuMemFree(Memory);
  }
  Expected<void *> allocateAsync(size_t Bytes, Stream Queue) override;
  void freeAsync(void *Memory, Stream Queue) override;
  Error copy(void *To, const void *From, size_t Bytes, Stream Queue) override {
    Current Scope(*this);
    return check(Bytes ? cuMemcpyAsync(To, From, Bytes, Queue) : 0, "copy");
  }

  Expected<Stream> createStream() override {
    Setup Scope(*this);
    Stream Queue;
    if (Error Err =
            check(cuStreamCreate(&Queue, cuda::NonBlocking), "create a stream"))
      return Err;
    return Queue;
  }
  void destroyStream(Stream Queue) override {
    Setup Scope(*this);
    cuStreamDestroy(Queue);
  }
  bool owns(Stream Queue) const override;
  bool isCapturing(Stream Queue) const override {
    int Status = cuda::NotCapturing;
    cuStreamIsCapturing(Queue, &Status);
    return Status != cuda::NotCapturing;
  }
  Error wait(Stream Queue) override {
    Setup Scope(*this);
    return checkKernels(cuStreamSynchronize(Queue), "wait for the GPU");
  }
  Expected<bool> poll(Stream Queue) override {
    Setup Scope(*this);
    cuda::Result Status = cuStreamQuery(Queue);
    if (Error Err =
            checkKernels(Status == cuda::NotReady ? 0 : Status, "poll the GPU"))
      return Err;
    return Status == cuda::Success;
  }
  Expected<std::unique_ptr<Capture>>
  capture(std::function<Error(Stream)> Work) override;
  Expected<std::vector<double>> time(llvm::function_ref<Error(Stream)> Work,
                                     unsigned Replays) override;

  Expected<std::string> compile(llvm::Module &M,
                                const KernelInfo &Info) override;
  Expected<std::unique_ptr<LoadedKernel>> load(StringRef Binary,
                                               const KernelInfo &Info) override;
  Error enter(bool NeedsFlag,
              llvm::function_ref<Error(void *)> Launches) override;

  bool hasMatmul() override {
    std::call_once(BlasOpened, [&] {
      Setup Scope(*this);
      Blas = blas::Library::open();
    });
    return Blas != nullptr;
  }
  Error matmul(const Matmul &Problem, void *Scratch, Stream Queue) override {
    if (!hasMatmul())
      return makeError(ErrorCode::Unsupported, "cuBLASLt was not found");
    return Blas->multiply(Problem, Scratch, Queue);
  }

private:
  /// Whether the calling thread's current context is on this GPU.
  bool isOnThisGPU() const {
    int Owner = 0;
    return !cuCtxGetDevice(&Owner) && Owner == Id;
  }
  Error findContext(Stream Queue);
  Error describeContext();
  Expected<unsigned> findLargestCluster();
  /// Fills \p Slot on first use. Pinned memory and pools take milliseconds to
  /// make, and most programs need neither.
  Error ensure(std::atomic<void *> &Slot, const char *What,
               llvm::function_ref<cuda::Result(void **)> Create);
  Error takeIndexError();
  /// As check(), but a bad index comes first, since it may be the cause of a
  /// fault.
  Error checkKernels(cuda::Result Status, const char *What) {
    if (Error Err = takeIndexError())
      return Err;
    return check(Status, What);
  }
  /// Gives the cubin, and sets the bytes of a thread that are \p Spilled if the
  /// driver's compiler ran.
  Expected<std::string> assemble(std::string &PTX, const KernelInfo &Info,
                                 std::optional<unsigned> &Spilled);

  int Id = 0;
  Handle Context = nullptr;
  /// Tells the context from a later one that gets the same handle.
  uint64_t ContextId = 0;
  bool Retained = false, IsGreen = false, HasPools = false;
  std::mutex Creating;
  std::atomic<void *> Flag = nullptr, Pool = nullptr;
  std::once_flag BlasOpened;
  std::unique_ptr<blas::Library> Blas;
};

class GPUKernel final : public LoadedKernel {
public:
  const GPU &On;
  /// Unlike a module, a library can be unloaded after the host has destroyed
  /// the context that it was used in.
  cuda::Handle Library = nullptr;

  explicit GPUKernel(const GPU &On) : On(On) {}
  ~GPUKernel() override {
    if (GPU::Relaxed Scope(On); Library)
      On.cuLibraryUnload(Library);
  }

  Error encode(llvm::MutableArrayRef<uint64_t> Words) const override {
    TensorMap Map;
    std::memcpy(&Map, Words.data(), sizeof(Map));
    assert(Map.ElementBytes <= 2 && "no instruction takes other elements");
    uint32_t Box[] = {uint32_t(MatrixInstruction::LineBytes / Map.ElementBytes),
                      uint32_t(Map.Lines), 1},
             Steps[] = {1, 1, 1};
    alignas(sizeof(Map)) uint64_t Encoded[TensorMap::Words];
    cuda::Result Status = On.cuTensorMapEncodeTiled(
        Encoded, Map.ElementBytes == 1 ? cuda::Bytes : cuda::Halfwords,
        std::size(Box), reinterpret_cast<void *>(Map.Address), Map.Extents,
        Map.Strides, Box, Steps, cuda::NotInterleaved, cuda::SwizzledLines,
        cuda::PromotedLines, cuda::FilledWithZeros);
    llvm::copy(Encoded, Words.begin());
    return On.check(Status, Twine("describe a tensor to '") + Info.Name + "'");
  }

  Error launch(const Dispatch &D) const override {
    cuda::LaunchAttribute Early = {cuda::EarlyLaunch, {1}};
    cuda::LaunchConfig Config = {{unsigned(D.Grid), 1, 1},
                                 {Info.Block, 1, 1},
                                 Info.SharedBytes,
                                 D.Queue,
                                 &Early,
                                 Info.EarlyLaunch};
    size_t Bytes = D.Arguments.size() * sizeof(uint64_t);
    void *Extra[] = {reinterpret_cast<void *>(cuda::ArgumentBuffer),
                     const_cast<uint64_t *>(D.Arguments.data()),
                     reinterpret_cast<void *>(cuda::ArgumentBytes), &Bytes,
                     nullptr};
    // Only the driver knows where it has aligned the tensor maps.
    SmallVector<void *, 32> Each;
    if (Info.TensorMaps)
      for (const uint64_t &Word :
           D.Arguments.drop_back(Info.TensorMaps * TensorMap::Words - 1))
        Each.push_back(const_cast<uint64_t *>(&Word));
    return On.check(On.cuLaunchKernelEx(&Config, Handle,
                                        Each.empty() ? nullptr : Each.data(),
                                        Each.empty() ? Extra : nullptr),
                    Twine("launch kernel '") + Info.Name + "'");
  }
};

class GPUCapture final : public Capture {
public:
  GPU &On;
  Handle Runnable = nullptr; ///< A CUgraphExec.

  explicit GPUCapture(GPU &On) : On(On) {}
  ~GPUCapture() override {
    if (GPU::Setup Scope(On); Runnable)
      On.cuGraphExecDestroy(Runnable);
  }

  Error replay(Stream Queue) override {
    return On.enter(/*NeedsFlag=*/false, [&](void *) {
      return On.check(On.cuGraphLaunch(Runnable, Queue), "replay a CUDA graph");
    });
  }
};
} // namespace

Error GPU::open(unsigned Ordinal, Stream Queue) {
  if (Ordinal > INT32_MAX || cuDeviceGet(&Id, Ordinal))
    return makeError(ErrorCode::Unsupported,
                     "there is no GPU " + Twine(Ordinal));
  auto Attribute = [&](int Which) -> unsigned {
    int Value = 0;
    cuDeviceGetAttribute(&Value, Which, Id);
    return Value;
  };
  char Text[256] = "";
  cuDeviceGetName(Text, sizeof(Text), Id);
  Name = Text;
  int Version = cuda::Version;
  cuDriverGetVersion(&Version);
  DriverVersion = Version;
  L2Bytes = Attribute(cuda::L2Bytes);

  unsigned SM = Attribute(cuda::Major) * 10 + Attribute(cuda::Minor);
  if (SM < 80)
    return makeError(ErrorCode::Unsupported, "the " + Name + " is sm_" +
                                                 Twine(SM) +
                                                 ", and Weft needs sm_80");
  // A driver for CUDA 12.0 lacks PTX 8.1, which has the fp8 conversions of
  // sm_89 and the st.async of clusters.
  bool HasPTX81 = Version >= 12010;
  HasPools = Attribute(cuda::HasPools);
  Description = {.SM = SM == 89 && !HasPTX81 ? 86 : SM,
                 .Multiprocessors = Attribute(cuda::Multiprocessors),
                 .MaxCluster = 1,
                 .ThreadsPerSM = Attribute(cuda::ThreadsPerSM),
                 .BlocksPerSM = Attribute(cuda::BlocksPerSM),
                 .SharedPerSM = Attribute(cuda::SharedPerSM),
                 .EarlyLaunch = SM >= 90};
  // DRAM transfers twice in each cycle. An integrated GPU has the host's
  // memory, which these attributes need not describe.
  double Peak =
      2e-6 * Attribute(cuda::MemoryKHz) * Attribute(cuda::BusBits) / 8;
  if (unsigned MHz = Attribute(cuda::ClockKHz) / 1000;
      MHz && Peak && !Attribute(cuda::Integrated))
    Description.Card = Rates::estimate(Description.Multiprocessors, MHz, Peak);
  else if (auto Usual = llvm::expectedToOptional(
               Target::get("sm_" + std::to_string(SM))))
    Description.Card = Usual->Card;

  if (Error Err = findContext(Queue))
    return Err;
  if (Error Err = describeContext())
    return Err;
  if (!HasPTX81 || !Attribute(cuda::HasClusters))
    return Error::success();
  return findLargestCluster().moveInto(Description.MaxCluster);
}

Error GPU::findContext(Stream Queue) {
  if (!cuda::isDefaultStream(Queue))
    return check(cuStreamGetCtx(Queue, &Context), "find the stream's context");
  if (isOnThisGPU())
    return check(cuCtxGetCurrent(&Context), "find the current context");
  cuda::Result Status = cuDevicePrimaryCtxRetain(&Context, Id);
  Retained = Status == cuda::Success;
  return check(Status, "open the " + Name);
}

Error GPU::describeContext() {
  Setup Scope(*this);
  if (Error Err = check(cuCtxGetId(Context, &ContextId), "open the " + Name))
    return Err;
  if (!isOnThisGPU())
    return invalidArgument(
        "the stream is not on the GPU that the tensors are on");
  Handle Green = nullptr;
  IsGreen =
      cuStreamGetGreenCtx && !cuStreamGetGreenCtx(nullptr, &Green) && Green;
  if (!IsGreen)
    return Error::success();
  // The device's attribute counts the multiprocessors of the whole GPU.
  cuda::Resource Share = {};
  cuda::Result Status =
      cuCtxGetDevResource(Context, &Share, cuda::MultiprocessorResource);
  Description.Multiprocessors = Share.Multiprocessors;
  return check(Status, "describe the green context");
}

/// How large a cluster can be depends on how the context's multiprocessors are
/// grouped, which the driver reveals only for a given kernel. This asks about
/// one whose blocks each fill a multiprocessor, so that every other fits too.
Expected<unsigned> GPU::findLargestCluster() {
  constexpr unsigned Largest = 16;
  constexpr const char *Empty =
      ".version 8.0\n.target sm_90\n.address_size 64\n"
      ".visible .entry probe() { ret; }\n";
  KernelInfo Info = {"probe", Target::MaxBlock, Largest,
                     Description.sharedPerBlock()};
  Expected<std::unique_ptr<LoadedKernel>> Probe = load(Empty, Info);
  if (!Probe)
    return Probe.takeError();
  Setup Scope(*this);
  cuda::LaunchConfig Config = {
      {Largest, 1, 1}, {Info.Block, 1, 1}, Info.SharedBytes};
  int Blocks = 0;
  if (Error Err = check(cuOccupancyMaxPotentialClusterSize(
                            &Blocks, (*Probe)->Handle, &Config),
                        "find the largest cluster"))
    return Err;
  return std::clamp<unsigned>(Blocks, 1, Largest);
}

bool GPU::owns(Stream Queue) const {
  Handle Found = nullptr;
  bool IsDefault = cuda::isDefaultStream(Queue);
  if (IsDefault ? cuCtxGetCurrent(&Found) : cuStreamGetCtx(Queue, &Found))
    return false;
  // For a thread with no context on this GPU, a default stream belongs to any
  // context that is not green.
  if (Found != Context)
    return IsDefault && !IsGreen && !isOnThisGPU();
  uint64_t FoundId = 0;
  return cuCtxGetId(Found, &FoundId) || FoundId == ContextId;
}

GPU::~GPU() {
  if (Relaxed Scope(*this); Pool)
    cuMemPoolDestroy(Pool);
  // The host may have destroyed a context that is neither held nor current, and
  // its handle must then not be used. What is in it is left to the driver.
  Handle Found = nullptr;
  cuCtxGetCurrent(&Found);
  if (Retained || (Found && Found == Context && owns(nullptr))) {
    Setup Scope(*this);
    Blas.reset();
    if (Flag)
      cuMemFreeHost(Flag);
  } else if (Blas) {
    Blas->abandon();
  }
  if (Retained)
    cuDevicePrimaryCtxRelease(Id);
}

Error GPU::ensure(std::atomic<void *> &Slot, const char *What,
                  llvm::function_ref<cuda::Result(void **)> Create) {
  if (Slot)
    return Error::success();
  std::lock_guard Lock(Creating);
  Setup Scope(*this);
  void *Made = Slot;
  if (Error Err = check(Made ? 0 : Create(&Made), What))
    return Err;
  Slot = Made;
  return Error::success();
}

Expected<void *> GPU::allocateAsync(size_t Bytes, Stream Queue) {
  if (!HasPools) {
    if (Current Scope(*this); isCapturing(Queue))
      return makeError(ErrorCode::Unsupported,
                       "the " + Name +
                           " has no memory pools, so a call that is captured "
                           "must be given its workspace");
    return allocate(Bytes);
  }
  // A pool of Weft's own leaves the host's settings alone. Up to the threshold
  // it keeps its memory, rather than return it at every wait.
  if (Error Err = ensure(Pool, "create a memory pool", [&](Handle *Made) {
        cuda::PoolProperties Properties = {cuda::Pinned, 0, cuda::OnDevice, Id};
        uint64_t Threshold = uint64_t(1) << 30;
        cuda::Result Status = cuMemPoolCreate(Made, &Properties);
        if (!Status)
          cuMemPoolSetAttribute(*Made, cuda::ReleaseThreshold, &Threshold);
        return Status;
      }))
    return Err;
  Setup Scope(*this);
  void *Memory;
  if (Error Err = check(
          cuMemAllocFromPoolAsync(&Memory, Bytes ? Bytes : 1, Pool, Queue),
          "allocate " + Twine(Bytes) + " bytes"))
    return Err;
  return Memory;
}

void GPU::freeAsync(void *Memory, Stream Queue) {
  Setup Scope(*this);
  if (HasPools) {
    cuMemFreeAsync(Memory, Queue);
    return;
  }
  cuStreamSynchronize(Queue);
  cuMemFree(Memory);
}

Error GPU::takeIndexError() {
  auto *Word = static_cast<uint64_t *>(Flag.load());
  if (Word && std::atomic_ref(*Word).load())
    return errorOfTag(std::atomic_ref(*Word).exchange(0));
  return Error::success();
}

Error GPU::enter(bool NeedsFlag, llvm::function_ref<Error(void *)> Launches) {
  if (Error Err = takeIndexError())
    return Err;
  // With unified addressing, mapped memory has one address on host and device.
  if (NeedsFlag)
    if (Error Err = ensure(Flag, "allocate pinned memory", [&](void **Made) {
          cuda::Result Status = cuMemHostAlloc(Made, sizeof(uint64_t),
                                               cuda::Portable | cuda::Mapped);
          if (!Status)
            *static_cast<uint64_t *>(*Made) = 0;
          return Status;
        }))
      return Err;
  Current Scope(*this);
  return Launches(Flag);
}

Expected<std::unique_ptr<Capture>>
GPU::capture(std::function<Error(Stream)> Work) {
  Current Scope(*this);
  // The default stream cannot be captured.
  Expected<Stream> Queue = createStream();
  if (!Queue)
    return Queue.takeError();
  Handle Graph = nullptr;
  llvm::scope_exit Release([&] {
    if (Graph)
      cuGraphDestroy(Graph);
    cuStreamDestroy(*Queue);
  });
  cuda::Result Status = cuStreamBeginCapture(*Queue, cuda::RelaxedCapture);
  if (!Status) {
    Error Failed = Work(*Queue);
    Status = cuStreamEndCapture(*Queue, &Graph);
    if (Failed)
      return Failed;
  }
  auto Made = std::make_unique<GPUCapture>(*this);
  if (!Status)
    Status = cuGraphInstantiateWithFlags(&Made->Runnable, Graph, 0);
  if (Error Err = check(Status, "capture a CUDA graph"))
    return Err;
  return Made;
}

Expected<std::vector<double>> GPU::time(llvm::function_ref<Error(Stream)> Work,
                                        unsigned Replays) {
  Current Scope(*this);
  Expected<std::unique_ptr<Capture>> Captured = capture(Work);
  if (!Captured)
    return Captured.takeError();
  Handle Runnable = static_cast<GPUCapture &>(**Captured).Runnable;
  Expected<Stream> Queue = createStream();
  if (!Queue)
    return Queue.takeError();
  Handle Start = nullptr, End = nullptr;
  llvm::scope_exit Release([&] {
    for (Handle Event : {Start, End})
      if (Event)
        cuEventDestroy(Event);
    cuStreamDestroy(*Queue);
  });
  cuda::Result Status = cuda::Success;
  auto Try = [&](auto *Function, auto... Arguments) {
    Status = Status ? Status : Function(Arguments...);
  };

  Try(cuEventCreate, &Start, 0);
  Try(cuEventCreate, &End, 0);
  std::vector<double> Seconds(Replays);
  for (double &Taken : Seconds) {
    // The first replay keeps the GPU busy, so that the timed one starts at
    // once.
    Try(cuGraphLaunch, Runnable, *Queue);
    Try(cuEventRecord, Start, *Queue);
    Try(cuGraphLaunch, Runnable, *Queue);
    Try(cuEventRecord, End, *Queue);
    Try(cuStreamSynchronize, *Queue);
    float Milliseconds = 0;
    Try(cuEventElapsedTime, &Milliseconds, Start, End);
    Taken = Milliseconds / 1e3;
  }
  if (Error Err = checkKernels(Status, "time a CUDA graph"))
    return Err;
  return Seconds;
}

/// A binary is a cubin. A limit on registers is lifted if the driver's compiler
/// reports that many of them spill.
Expected<std::string> GPU::compile(llvm::Module &M, const KernelInfo &Info) {
  Expected<std::string> PTX = emitPTX(M, Description);
  if (!PTX)
    return PTX.takeError();
  std::optional<unsigned> Spilled;
  Expected<std::string> Cubin = assemble(*PTX, Info, Spilled);
  size_t Limit = PTX->find(".minnctapersm");
  if (!Cubin || Limit == std::string::npos)
    return Cubin;
  // A hit in the driver's own cache gives no report of spills, so a random
  // comment forces a compilation.
  if (!Spilled) {
    *PTX += "// " + llvm::utostr(std::random_device()()) + "\n";
    if (!(Cubin = assemble(*PTX, Info, Spilled)))
      return Cubin;
  }
  // Lifting the limit may cost a block on each multiprocessor. That hurts more
  // when there are few, so more spilling is then tolerated.
  unsigned Blocks = 1;
  StringRef(*PTX)
      .substr(Limit)
      .split(' ')
      .second.split('\n')
      .first.getAsInteger(10, Blocks);
  if (Spilled.value_or(0) <= std::max(16u, 256 / (Blocks * Blocks)))
    return Cubin;
  return assemble(PTX->insert(Limit, "// "), Info, Spilled);
}

Expected<std::string> GPU::assemble(std::string &PTX, const KernelInfo &Info,
                                    std::optional<unsigned> &Spilled) {
  Setup Scope(*this);
  char Log[8192] = "", Usage[sizeof(Log)] = "";
  void *Room = reinterpret_cast<void *>(sizeof(Log) - 1);
  int Options[] = {cuda::ErrorLog, cuda::ErrorLogBytes, cuda::InfoLog,
                   cuda::InfoLogBytes, cuda::Verbose};
  void *Values[] = {Log, Room, Usage, Room, reinterpret_cast<void *>(1)};
  Handle Link;
  if (Error Err =
          check(cuLinkCreate(std::size(Options), Options, Values, &Link),
                "start the driver's compiler"))
    return Err;
  llvm::scope_exit Release([&] { cuLinkDestroy(Link); });
  void *Cubin;
  size_t Bytes;
  cuda::Result Status =
      cuLinkAddData(Link, cuda::InputPTX, PTX.data(), PTX.size() + 1,
                    Info.Name.c_str(), 0, nullptr, nullptr);
  Status = Status ? Status : cuLinkComplete(Link, &Cubin, &Bytes);
  if (Error Err =
          check(Status, "compile kernel '" + Info.Name + "' (" + Log + ")"))
    return Err;
  // Each function has a report, and the kernel's need not be the first.
  SmallVector<StringRef> Reports;
  StringRef(Usage).split(Reports, " bytes spill stores");
  for (StringRef Before : ArrayRef(Reports).drop_back())
    if (unsigned Count; llvm::to_integer(Before.rsplit(' ').second, Count))
      Spilled = std::max(Spilled.value_or(0), Count);
  return std::string(static_cast<char *>(Cubin), Bytes);
}

Expected<std::unique_ptr<LoadedKernel>> GPU::load(StringRef Binary,
                                                  const KernelInfo &Info) {
  Setup Scope(*this);
  auto K = std::make_unique<GPUKernel>(*this);
  K->Info = Info;
  cuda::Result Status = cuLibraryLoadData(&K->Library, Binary.data(), nullptr,
                                          nullptr, 0, nullptr, nullptr, 0);
  auto Try = [&](auto *Function, auto... Arguments) {
    Status = Status ? Status : Function(Arguments...);
  };
  Handle Kernel = nullptr;
  Try(cuLibraryGetKernel, &Kernel, K->Library, Info.Name.c_str());
  Try(cuKernelGetFunction, &K->Handle, Kernel);
  if (Info.SharedBytes > 48 * 1024)
    Try(cuFuncSetAttribute, K->Handle, cuda::MaxShared, Info.SharedBytes);
  if (Info.Cluster > 8)
    Try(cuFuncSetAttribute, K->Handle, cuda::LargeClusters, 1);
  int Registers = 0, LocalBytes = 0;
  Try(cuFuncGetAttribute, &Registers, cuda::Registers, K->Handle);
  Try(cuFuncGetAttribute, &LocalBytes, cuda::LocalBytes, K->Handle);
  if (Error Err = check(Status, "load kernel '" + Info.Name + "'"))
    return Err;
  K->Registers = Registers;
  K->SpillBytes = LocalBytes;
  return K;
}

Expected<std::unique_ptr<Device>> cuda::Driver::openDevice(unsigned Ordinal,
                                                           Stream Queue) const {
  auto Opened = std::make_unique<GPU>(*this);
  if (Error Err = Opened->open(Ordinal, Queue))
    return Err;
  return Opened;
}

Expected<std::unique_ptr<Device>> weft::openGPU(unsigned Ordinal,
                                                Stream Queue) {
  Expected<cuda::Driver> Driver = cuda::Driver::open();
  return Driver ? Driver->openDevice(Ordinal, Queue) : Driver.takeError();
}

size_t weft::countGPUs() {
  auto Driver = llvm::expectedToOptional(cuda::Driver::open());
  int Count = 0;
  for (int Id; Driver && !Driver->cuDeviceGet(&Id, Count);)
    ++Count;
  return Count;
}
