//===- Plugin.cpp - The table of functions, errors and contexts -----------===//
#include "Plugin.h"
#include "weft/CUDA/GPU.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using namespace weft::plugin;

static_assert(int(ErrorCode::InvalidArgument) == WeftErrorInvalidArgument &&
              int(ErrorCode::Mismatch) == WeftErrorMismatch);

namespace {
struct OwnedError : WeftError {
  std::string Text;
};
} // namespace

static WeftError *toC(Error Err) {
  if (!Err)
    return nullptr;
  auto *Result = new OwnedError{{sizeof(WeftError), 0, 0, 0, nullptr}, {}};
  auto Take = [&](ErrorCode Code, std::string Text, Location Where) {
    if (Result->Code)
      return; // The first error is the cause of the others.
    Result->Code = int(Code);
    Result->Line = Where.Line;
    Result->Column = Where.Column;
    Result->Text = std::move(Text);
  };
  llvm::handleAllErrors(
      std::move(Err),
      [&](const Diagnostic &D) { Take(D.Code, D.Message, D.Where); },
      [&](const llvm::ErrorInfoBase &E) {
        Take(ErrorCode::Internal, E.message(), {});
      });
  Result->Message = Result->Text.c_str();
  return Result;
}

static void releaseError(WeftError *Err) {
  delete static_cast<OwnedError *>(Err);
}

static Error fromC(WeftError *Err) {
  if (!Err)
    return Error::success();
  Error Result =
      makeError(ErrorCode(Err->Code), Err->Message, {Err->Line, Err->Column});
  releaseError(Err);
  return Result;
}

static bool parseOption(StringRef Text, bool *Value) {
  *Value = Text == "1" || Text == "true";
  return *Value || Text == "0" || Text == "false";
}
static bool parseOption(StringRef Text, std::string *Value) {
  *Value = Text;
  return true;
}
static bool parseOption(StringRef Text, std::unsigned_integral auto *Value) {
  return llvm::to_integer(Text, *Value, 10);
}

Error plugin::readOptions(const WeftOption *Options, size_t NumOptions,
                          ArrayRef<OptionSlot> Slots) {
  WEFT_REQUIRE(Options || !NumOptions);
  for (const WeftOption &Option : ArrayRef(Options, NumOptions)) {
    WEFT_REQUIRE(Option.Name);
    WEFT_REQUIRE(Option.Value);
    auto Names =
        llvm::map_range(Slots, [](const OptionSlot &S) { return S.Name; });
    auto Found = llvm::find(Names, Option.Name);
    if (Found == Names.end())
      return invalidArgument(Twine("unknown option '") + Option.Name +
                             "'; the options are " + llvm::join(Names, ", "));
    if (!std::visit([&](auto *To) { return parseOption(Option.Value, To); },
                    Found.getCurrent()->Value))
      return invalidArgument(Twine("option '") + Option.Name + "' cannot be '" +
                             Option.Value + "'");
  }
  return Error::success();
}

Expected<Device &> plugin::findDevice(Context &Owner, DLDevice Where,
                                      Stream Queue, StringRef Architecture) {
  Where = accessorOf(Where);
  if (Where.device_type == kDLCUDA && Where.device_id >= 0)
    return Owner.gpu(Where.device_id, Queue);
  if (Where.device_type == kDLCPU)
    return Owner.simulator(Architecture);
  return makeError(ErrorCode::Unsupported,
                   "DLPack device " + Twine(Where.device_id) + " of type " +
                       Twine(int(Where.device_type)) +
                       " is neither a CUDA GPU nor the CPU");
}

static Error createContext(const WeftOption *Options, size_t NumOptions,
                           WeftLogCallback Log, void *User,
                           WeftContextRef *Context) {
  WEFT_REQUIRE(Context);
  ContextOptions Chosen = ContextOptions::fromEnvironment();
  if (Error Err =
          readOptions(Options, NumOptions,
                      {{"cache_dir", &Chosen.CacheDirectory},
                       {"cache_bytes", &Chosen.CacheBytes},
                       {"calibration", &Chosen.Calibration},
                       {"debug", &Chosen.DebugLevel},
                       {"max_specializations", &Chosen.MaxSpecializations}}))
    return Err;
  if (Log)
    Chosen.Log = [=](unsigned Level, StringRef Message) {
      Log(User, Level, Message.str().c_str());
    };
  *Context = new WeftOpaqueContext{std::make_shared<weft::Context>(Chosen)};
  return Error::success();
}

static Error withDevice(WeftContextRef Context, DLDevice Where, Stream Queue,
                        llvm::function_ref<Error(Device &)> Action) {
  WEFT_REQUIRE(Context);
  Expected<Device &> On = findDevice(*Context->Shared, Where, Queue);
  return On ? Action(*On) : On.takeError();
}

static Error describeDevice(WeftContextRef Context, DLDevice Where,
                            WeftDeviceInfo *Info) {
  if (Error Err = checkStruct(Info, "WeftDeviceInfo"))
    return Err;
  return withDevice(Context, Where, nullptr, [&](Device &On) {
    *Info = {Info->StructSize, On.name().data(), On.target().SM, On.l2Bytes()};
    return Error::success();
  });
}

static Error describeCache(WeftContextRef Context, WeftCacheInfo *Info) {
  WEFT_REQUIRE(Context);
  if (Error Err = checkStruct(Info, "WeftCacheInfo"))
    return Err;
  CacheStatistics Now = Context->Shared->statistics();
  *Info = {Info->StructSize, Now.Compiled, Now.FromMemory, Now.FromDisk};
  return Error::success();
}

static Error createStream(WeftContextRef Context, DLDevice Where,
                          void **Queue) {
  WEFT_REQUIRE(Queue);
  return withDevice(Context, Where, nullptr, [&](Device &On) {
    return On.createStream().moveInto(*Queue);
  });
}

static void releaseStream(WeftContextRef Context, DLDevice Where, void *Queue) {
  if (Queue)
    consumeError(withDevice(Context, Where, Queue, [&](Device &On) {
      On.destroyStream(Queue);
      return Error::success();
    }));
}

static Error waitFor(WeftContextRef Context, DLDevice Where, void *Queue) {
  return withDevice(Context, Where, Queue,
                    [&](Device &On) { return On.wait(Queue); });
}

static Error poll(WeftContextRef Context, DLDevice Where, void *Queue,
                  int *Idle) {
  WEFT_REQUIRE(Idle);
  return withDevice(Context, Where, Queue,
                    [&](Device &On) { return On.poll(Queue).moveInto(*Idle); });
}

static Error timeWork(WeftContextRef Context, DLDevice Where,
                      WeftWorkCallback Work, void *User, double *Seconds) {
  WEFT_REQUIRE(Work);
  WEFT_REQUIRE(Seconds);
  return withDevice(Context, Where, nullptr, [&](Device &On) -> Error {
    Expected<std::vector<double>> Times =
        On.time([&](Stream Queue) { return fromC(Work(User, Queue)); },
                /*Replays=*/On.isSimulator() ? 1 : 11);
    if (!Times)
      return Times.takeError();
    llvm::sort(*Times);
    *Seconds = (*Times)[Times->size() / 2];
    return Error::success();
  });
}

static Error createCapture(WeftContextRef Context, DLDevice Where,
                           WeftWorkCallback Work, void *User,
                           WeftCaptureRef *Capture) {
  WEFT_REQUIRE(Work);
  WEFT_REQUIRE(Capture);
  return withDevice(Context, Where, nullptr, [&](Device &On) -> Error {
    auto Captured =
        On.capture([=](Stream Queue) { return fromC(Work(User, Queue)); });
    if (!Captured)
      return Captured.takeError();
    *Capture = new WeftOpaqueCapture{Context->Shared, std::move(*Captured)};
    return Error::success();
  });
}

static Error replay(WeftCaptureRef Capture, void *Queue) {
  WEFT_REQUIRE(Capture);
  return Capture->Work->replay(Queue);
}

static Error createTensor(WeftContextRef Context, const DLTensor *Like,
                          DLManagedTensor **Tensor) {
  WEFT_REQUIRE(Context);
  WEFT_REQUIRE(Like);
  WEFT_REQUIRE(Tensor);
  Expected<OwnedTensor> Made = allocateTensor(Context->Shared, *Like);
  if (!Made)
    return Made.takeError();
  *Tensor = Made->release();
  return Error::success();
}

static Error copyTensor(WeftContextRef Context, const DLTensor *To,
                        const DLTensor *From, void *Queue) {
  WEFT_REQUIRE(Context);
  WEFT_REQUIRE(To);
  WEFT_REQUIRE(From);
  return copyElements(*Context->Shared, *To, *From, Queue);
}

/// Converts to a pointer to \p Function, with its error turned into C's.
template <auto Function>
static constexpr auto Entry = [](auto... Arguments) -> WeftError * {
  return toC(Function(Arguments...));
};

const WeftPluginInfo *weftGetPluginInfo() {
  static constexpr WeftPluginInfo Table = {
      .StructSize = sizeof(WeftPluginInfo),
      .APIVersion = WEFT_API_VERSION,
      .Version = WEFT_VERSION,
      .ReleaseError = releaseError,
      .ReleaseText = [](char *Text) { delete[] Text; },
      .ReleaseContext = [](WeftContextRef Context) { delete Context; },
      .ReleaseGraph = releaseGraph,
      .ReleaseFunction = [](WeftFunctionRef Function) { delete Function; },
      .CreateContext = Entry<createContext>,
      .DescribeDevice = Entry<describeDevice>,
      .DescribeCache = Entry<describeCache>,
      .ParseGraph = Entry<parseGraph>,
      .CreateGraph = Entry<createGraph>,
      .AddInput = Entry<addInput>,
      .AddOp = Entry<addOp>,
      .AddOutput = Entry<addOutput>,
      .AddCommand = Entry<addCommand>,
      .DefineOp = Entry<defineOp>,
      .SetName = Entry<setName>,
      .CreateFunction = Entry<createFunction>,
      .DescribeFunction = Entry<describeFunction>,
      .Call = Entry<call>,
      .Prepare = Entry<prepare>,
      .Check = Entry<check>,
      .Emit = Entry<emit>,
      .Wait = Entry<waitFor>,
      .Poll = Entry<poll>,
      .Time = Entry<timeWork>,
      .CreateTensor = Entry<createTensor>,
      .CreateInputs = Entry<createInputs>,
      .CopyTensor = Entry<copyTensor>,
      .SetSourceLine = Entry<setSourceLine>,
      .CreateCapture = Entry<createCapture>,
      .Replay = Entry<replay>,
      .ReleaseCapture = [](WeftCaptureRef Capture) { delete Capture; },
      .OpenSafetensors = Entry<openSafetensors>,
      .ParseSafetensors = Entry<parseSafetensors>,
      .ListTensors = Entry<listTensors>,
      .FindTensor = Entry<findTensor>,
      .WriteSafetensors = Entry<writeSafetensors>,
      .ReleaseSafetensors = releaseSafetensors,
      .CountGPUs = countGPUs,
      .CreateStream = Entry<createStream>,
      .ReleaseStream = releaseStream};
  return &Table;
}
