//===- Context.cpp - Devices, caches and the log --------------------------===//
#include "Caches.h"
#include "weft/CUDA/GPU.h"
#include "weft/Simulator/Simulator.h"
#include "llvm/ADT/SmallString.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"

using namespace weft;
using llvm::sys::Process;

ContextOptions ContextOptions::fromEnvironment() {
  ContextOptions Options;
  if (std::optional<std::string> Directory = Process::GetEnv("WEFT_CACHE_DIR"))
    Options.CacheDirectory = *Directory;
  else if (llvm::SmallString<128> Path; llvm::sys::path::cache_directory(Path))
    Options.CacheDirectory = (Path + "/weft/kernels").str();
  StringRef(Process::GetEnv("WEFT_DEBUG").value_or(""))
      .getAsInteger(10, Options.DebugLevel);
  Options.Calibration = Process::GetEnv("WEFT_CALIBRATION").value_or("");
  return Options;
}

void ContextState::log(unsigned Level, StringRef Message) {
  std::string Text = Message.rtrim().str();
  std::lock_guard Lock(Logging);
  if (Options.Log)
    Options.Log(Level, Text);
  else
    std::fprintf(stderr, "weft: %s\n", Text.c_str());
}

const std::string *ContextState::intern(StringRef Name) {
  std::lock_guard Lock(Naming);
  return &*Names.emplace(Name).first;
}

Context::Context(ContextOptions Options)
    : Self(new ContextState{std::move(Options)}) {}
Context::~Context() = default;

static Expected<Rates> readRates(const std::string &Path) {
  // The limit also bounds the recursion of the JSON parser.
  constexpr uint64_t MaxBytes = 1024;
  llvm::sys::fs::file_status Status;
  if (!llvm::sys::fs::status(Path, Status) &&
      (!is_regular_file(Status) || Status.getSize() > MaxBytes))
    return invalidArgument("it is not a file of at most 1 KB");
  auto File = llvm::MemoryBuffer::getFile(Path);
  return File ? Rates::parse((*File)->getBuffer())
              : llvm::errorCodeToError(File.getError());
}

static Expected<std::unique_ptr<Device>>
openDevice(const OpenDevice::Identity &Asked, Stream Queue) {
  if (Asked.Ordinal)
    return openGPU(*Asked.Ordinal, Queue);
  Expected<Target> T = Target::get(Asked.Architecture);
  if (!T)
    return T.takeError();
  if (Asked.Multiprocessors)
    T->Multiprocessors = Asked.Multiprocessors;
  return createSimulator(*T);
}

static Expected<Device &> findOrOpen(ContextState &State,
                                     const OpenDevice::Identity &Asked,
                                     Stream Queue) {
  auto Matches = [&](const OpenDevice &D) {
    return D.Asked == Asked && D.Self->owns(Queue);
  };
  if (OpenDevice *Found = State.Devices.find(Matches))
    return *Found->Self;
  std::lock_guard Lock(State.Opening);
  if (OpenDevice *Found = State.Devices.find(Matches))
    return *Found->Self;
  std::unique_ptr<Device> New;
  if (Error Err = openDevice(Asked, Queue).moveInto(New))
    return Err;
  if (const std::string &Path = State.Options.Calibration; !Path.empty()) {
    Expected<Rates> Measured = readRates(Path);
    if (!Measured)
      return invalidArgument("cannot use the calibration '" + Path +
                             "': " + llvm::toString(Measured.takeError()));
    New->calibrate(*Measured);
  }
  return *State.Devices.append(Asked, std::move(New)).Self;
}

Expected<Device &> Context::gpu(unsigned Ordinal, Stream Queue) {
  return findOrOpen(*Self, {Ordinal}, Queue);
}

Expected<Device &> Context::simulator(StringRef Architecture,
                                      unsigned Multiprocessors) {
  return findOrOpen(*Self, {{}, Architecture.str(), Multiprocessors},
                    /*Queue=*/nullptr);
}

CacheStatistics Context::statistics() const {
  return {Self->Compiled, Self->FromDisk, Self->FromMemory,
          Self->KernelsCompiled};
}
