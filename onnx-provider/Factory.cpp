//===- Factory.cpp - Devices, their memory and their streams --------------===//
// The simulator poses as a GPU too, so that it takes the same paths through
// ONNX Runtime: its tensors are allocated, copied and bound as a GPU's are.
#include "Provider.h"

using namespace weft;
using namespace weft::onnx;

constexpr uint32_t NVIDIA = 0x10de;

namespace {
/// A device as ONNX Runtime knows it.
struct Accelerator : Device {
  Accelerator(DLDevice Where, uint32_t Ordinal);
  ~Accelerator() { Ort::GetEpApi().ReleaseHardwareDevice(Hardware); }

  Ort::MemoryInfo Memory;
  OrtHardwareDevice *Hardware = nullptr;
  Ort::KernelRegistry Kernels;
};

struct Allocator : OrtAllocator {
  explicit Allocator(Accelerator &On);
  Accelerator &On;
};

struct Stream : OrtSyncStreamImpl {
  explicit Stream(Device &On);
  OrtStatus *wait() const {
    return guarded([&] { check(On.Owner.wait(On.Where, Handle.get())); });
  }
  Device &On;
  std::shared_ptr<void> Handle;
};

/// The provider's own work is done when it returns, but the host may have put
/// more on the stream. Activation waits for that, so no reader has to.
struct Notification : OrtSyncNotificationImpl {
  explicit Notification(const Stream &Of);
  const Stream &Of;
};

struct Factory : OrtEpFactory, OrtDataTransferImpl {
  explicit Factory(std::string Version);
  void fillFactory();
  void fillTransfer();
  /// Null unless \p Memory is that of one of the devices.
  const Accelerator *find(const OrtMemoryDevice *Memory) const;
  Accelerator &get(const OrtMemoryDevice *Memory);
  void copy(const OrtValue *From, OrtValue *To, OrtSyncStream *Queue) const;

  std::string Version; ///< Of ONNX Runtime.
  std::deque<Accelerator> Devices;
};
} // namespace

/// ONNX Runtime puts these two nodes between the provider's and the CPU's. Its
/// own stand-ins for them do not know where their results belong.
template <bool ToHost>
static void addCopyKernel(Ort::KernelRegistry &Kernels, Device &On) {
  struct Kernel : OrtKernelImpl {
    Device &On;
  };
  static constexpr auto Copy = [](OrtKernelImpl *Self,
                                  OrtKernelContext *Raw) noexcept {
    return guarded([&] {
      Device &On = static_cast<Kernel *>(Self)->On;
      Ort::KernelContext Run(Raw);
      Ort::ConstValue From = Run.GetInput(0);
      auto To = Run.GetOutput(0, From.GetTensorTypeAndShapeInfo().GetShape());
      On.copy(memoryOf(To, !ToHost), ToHost ? Host : On.Where,
              memoryOf(From, ToHost), ToHost ? On.Where : Host,
              From.GetTensorSizeInBytes(), Run.GetGPUComputeStream());
    });
  };
  auto Create = [](void *On, const OrtKernelInfo *, OrtKernelImpl **Made) {
    return guarded([&] {
      *Made = new Kernel{{ORT_API_VERSION}, *static_cast<Device *>(On)};
      (*Made)->Compute = Copy;
      (*Made)->Release = [](OrtKernelImpl *Self) noexcept {
        delete static_cast<Kernel *>(Self);
      };
    });
  };
  Ort::KernelDefBuilder Builder;
  Builder.SetOperatorType(ToHost ? "MemcpyToHost" : "MemcpyFromHost")
      .SetDomain("")
      .SetSinceVersion(1, 1)
      .SetExecutionProvider(ProviderName);
  if (ToHost)
    Builder.SetOutputMemType(0, OrtMemTypeCPUOutput);
  else
    Builder.SetInputMemType(0, OrtMemTypeCPUInput);
  Ort::ThrowOnError(Kernels.AddKernel(Builder.Build(), Create, &On));
}

/// ONNX Runtime's own list of GPUs comes from sysfs, which containers hide and
/// which ignores CUDA_VISIBLE_DEVICES. So these are the driver's.
Accelerator::Accelerator(DLDevice Where, uint32_t Ordinal)
    : Device(Where),
      Memory("Weft", OrtMemoryInfoDeviceType_GPU, NVIDIA, Ordinal,
             OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator) {
  addCopyKernel<true>(Kernels, *this);
  addCopyKernel<false>(Kernels, *this);
  Ort::ThrowOnError(Ort::GetEpApi().CreateHardwareDevice(
      OrtHardwareDeviceType_GPU, NVIDIA, Ordinal, "NVIDIA", nullptr,
      &Hardware));
}

Allocator::Allocator(Accelerator &On) : OrtAllocator{ORT_API_VERSION}, On(On) {
  // ONNX Runtime's own allocators throw too. It would take null for an address.
  Alloc = Reserve = [](OrtAllocator *Self, size_t Bytes) {
    return static_cast<Allocator *>(Self)->On.allocate(Bytes);
  };
  Free = [](OrtAllocator *Self, void *Memory) {
    static_cast<Allocator *>(Self)->On.free(Memory);
  };
  Info = [](const OrtAllocator *Self) -> const OrtMemoryInfo * {
    return static_cast<const Allocator *>(Self)->On.Memory;
  };
}

/// For a callback that has nothing to do.
static constexpr auto Succeed = [](auto...) noexcept -> OrtStatus * {
  return nullptr;
};

Notification::Notification(const Stream &Of)
    : OrtSyncNotificationImpl{ORT_API_VERSION}, Of(Of) {
  Activate = [](OrtSyncNotificationImpl *Self) noexcept {
    return static_cast<Notification *>(Self)->Of.wait();
  };
  WaitOnDevice = Succeed;
  WaitOnHost = Succeed;
  Release = [](OrtSyncNotificationImpl *Self) noexcept {
    delete static_cast<Notification *>(Self);
  };
}

Stream::Stream(Device &On)
    : OrtSyncStreamImpl{ORT_API_VERSION}, On(On),
      Handle(check(On.Owner.createStream(On.Where))) {
  GetHandle = [](OrtSyncStreamImpl *Self) noexcept {
    return static_cast<Stream *>(Self)->Handle.get();
  };
  CreateNotification = [](OrtSyncStreamImpl *Self,
                          OrtSyncNotificationImpl **Made) noexcept {
    return guarded(
        [&] { *Made = new Notification(*static_cast<Stream *>(Self)); });
  };
  Flush = [](OrtSyncStreamImpl *Self) noexcept {
    return static_cast<Stream *>(Self)->wait();
  };
  OnSessionRunEnd = Succeed;
  Release = [](OrtSyncStreamImpl *Self) noexcept {
    delete static_cast<Stream *>(Self);
  };
}

static bool isHost(const OrtMemoryDevice *Memory) {
  const OrtEpApi &API = Ort::GetEpApi();
  return API.MemoryDevice_GetDeviceType(Memory) ==
             OrtMemoryInfoDeviceType_CPU ||
         API.MemoryDevice_GetMemoryType(Memory) ==
             OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

const Accelerator *Factory::find(const OrtMemoryDevice *Memory) const {
  const OrtEpApi &API = Ort::GetEpApi();
  uint32_t Ordinal = API.MemoryDevice_GetDeviceId(Memory);
  bool IsOurs =
      API.MemoryDevice_GetDeviceType(Memory) == OrtMemoryInfoDeviceType_GPU &&
      API.MemoryDevice_GetVendorId(Memory) == NVIDIA && !isHost(Memory);
  return IsOurs && Ordinal < Devices.size() ? &Devices[Ordinal] : nullptr;
}

Accelerator &Factory::get(const OrtMemoryDevice *Memory) {
  if (!find(Memory))
    throw Failure("the memory is not that of a GPU which Weft has");
  return Devices[Ort::GetEpApi().MemoryDevice_GetDeviceId(Memory)];
}

void Factory::copy(const OrtValue *From, OrtValue *To,
                   OrtSyncStream *Queue) const {
  const Device *Source = find(Ort::GetEpApi().Value_GetMemoryDevice(From));
  const Device *Target = find(Ort::GetEpApi().Value_GetMemoryDevice(To));
  size_t Bytes = Ort::ConstValue(From).GetTensorSizeInBytes();
  if ((!Source && !Target) ||
      Bytes != Ort::ConstValue(To).GetTensorSizeInBytes())
    throw Failure("the tensors of a copy differ in size, or are on no GPU");
  // Between two GPUs, the stream could be that of either.
  bool UsesQueue = Queue && (!Source || !Target || Source == Target);
  (Source ? Source : Target)
      ->copy(Ort::UnownedValue(To).GetTensorMutableRawData(),
             Target ? Target->Where : Host,
             Ort::ConstValue(From).GetTensorRawData(),
             Source ? Source->Where : Host, Bytes,
             UsesQueue ? Ort::GetApi().SyncStream_GetHandle(Queue) : nullptr);
}

void Factory::fillTransfer() {
  CanCopy = [](const OrtDataTransferImpl *Self, const OrtMemoryDevice *From,
               const OrtMemoryDevice *To) noexcept {
    const auto &F = *static_cast<const Factory *>(Self);
    return F.find(From) ? F.find(To) || isHost(To) : F.find(To) && isHost(From);
  };
  CopyTensors = [](OrtDataTransferImpl *Self, const OrtValue **From,
                   OrtValue **To, OrtSyncStream **Queues,
                   size_t Count) noexcept {
    return guarded([&] {
      for (size_t I = 0; I < Count; ++I)
        static_cast<Factory *>(Self)->copy(From[I], To[I],
                                           Queues ? Queues[I] : nullptr);
    });
  };
  Release = [](OrtDataTransferImpl *) noexcept {};
}

void Factory::fillFactory() {
  GetName = [](const OrtEpFactory *) noexcept { return ProviderName; };
  GetVendor = [](const OrtEpFactory *) noexcept { return "Weft"; };
  GetVendorId = [](const OrtEpFactory *) noexcept { return 0u; };
  GetVersion = [](const OrtEpFactory *) noexcept { return api().Version; };
  IsStreamAware = [](const OrtEpFactory *) noexcept { return true; };
  GetSupportedDevices = [](OrtEpFactory *Self, const OrtHardwareDevice *const *,
                           size_t, OrtEpDevice **Made, size_t Room,
                           size_t *Count) noexcept {
    return guarded([&] {
      std::deque<Accelerator> &Devices = static_cast<Factory *>(Self)->Devices;
      for (*Count = 0; *Count < std::min(Room, Devices.size()); ++*Count) {
        const OrtEpApi &API = Ort::GetEpApi();
        Ort::ThrowOnError(API.CreateEpDevice(Self, Devices[*Count].Hardware,
                                             nullptr, nullptr, &Made[*Count]));
        Ort::ThrowOnError(API.EpDevice_AddAllocatorInfo(
            Made[*Count], Devices[*Count].Memory));
      }
    });
  };
  CreateEp = [](OrtEpFactory *Self, const OrtHardwareDevice *const *Chosen,
                const OrtKeyValuePairs *const *, size_t Count,
                const OrtSessionOptions *Given, const OrtLogger *Logger,
                OrtEp **Made) noexcept {
    return guarded([&] {
      if (Count != 1)
        throw Failure("a session runs on one GPU, not " +
                      std::to_string(Count));
      auto &F = *static_cast<Factory *>(Self);
      Accelerator &On =
          F.Devices.at(Ort::GetApi().HardwareDevice_DeviceId(Chosen[0]));
      *Made = createProvider(On, On.Kernels, F.Version, Given, Logger);
    });
  };
  ReleaseEp = [](OrtEpFactory *, OrtEp *Made) noexcept {
    releaseProvider(Made);
  };
  CreateAllocator = [](OrtEpFactory *Self, const OrtMemoryInfo *Memory,
                       const OrtKeyValuePairs *, OrtAllocator **Made) noexcept {
    return guarded([&] {
      *Made = !Memory
                  ? nullptr
                  : new Allocator(static_cast<Factory *>(Self)->get(
                        Ort::GetEpApi().MemoryInfo_GetMemoryDevice(Memory)));
    });
  };
  ReleaseAllocator = [](OrtEpFactory *, OrtAllocator *Made) noexcept {
    if (auto *Own = static_cast<Allocator *>(Made)) {
      Own->On.trim();
      delete Own;
    }
  };
  CreateDataTransfer = [](OrtEpFactory *Self,
                          OrtDataTransferImpl **Made) noexcept {
    return guarded([&] { *Made = static_cast<Factory *>(Self); });
  };
  CreateSyncStreamForDevice =
      [](OrtEpFactory *Self, const OrtMemoryDevice *Memory,
         const OrtKeyValuePairs *, OrtSyncStreamImpl **Made) noexcept {
        return guarded([&] {
          *Made = new Stream(static_cast<Factory *>(Self)->get(Memory));
        });
      };
}

Factory::Factory(std::string Version)
    : OrtEpFactory{ORT_API_VERSION}, OrtDataTransferImpl{ORT_API_VERSION},
      Version(std::move(Version)) {
  if (api().StructSize < sizeof(WeftPluginInfo))
    throw Failure("libWeft.so is older than libWeftONNX.so");
  const char *Simulate = std::getenv("WEFT_SIMULATE");
  if (Simulate && std::string_view(Simulate) == "1")
    Devices.emplace_back(Host, 0);
  else
    for (size_t I = 0, Count = api().CountGPUs(); I < Count; ++I)
      Devices.emplace_back(gpu(I), I);
  fillFactory();
  fillTransfer();
}

// NOLINTBEGIN(readability-identifier-naming): ONNX Runtime looks these up.
extern "C" OrtStatus *CreateEpFactories(const char *, const OrtApiBase *Base,
                                        const OrtLogger *Logger,
                                        OrtEpFactory **Made, size_t,
                                        size_t *Count) {
  const OrtApi *API = Base->GetApi(ORT_API_VERSION);
  if (!API)
    return Base->GetApi(1)->CreateStatus(
        ORT_FAIL,
        "this ONNX Runtime is older than the one that Weft was built for");
  Ort::InitApi(API);
  return guarded([&] {
    auto *Weft = new Factory(Base->GetVersionString());
    *Made = Weft;
    *Count = 1;
    if (Weft->Devices.empty())
      ORT_CXX_LOG_NOEXCEPT(
          Ort::Logger(Logger), ORT_LOGGING_LEVEL_WARNING,
          "Weft has found no GPU; WEFT_SIMULATE=1 gives its simulator");
  });
}

extern "C" OrtStatus *ReleaseEpFactory(OrtEpFactory *Made) {
  delete static_cast<Factory *>(Made);
  return nullptr;
}
// NOLINTEND(readability-identifier-naming)
