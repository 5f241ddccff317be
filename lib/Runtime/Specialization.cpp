//===- Specialization.cpp - A program compiled for some calls -------------===//
#include "Caches.h"
#include "weft/Support/Parallel.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using llvm::formatv;

//===----------------------------------------------------------------------===//
// The form on disk
//===----------------------------------------------------------------------===//

/// Lists the fields once, for both directions: \p Copy reads or fills each.
/// Only the build that wrote an entry reads it, after its checksum has passed.
static void transfer(Specialization &S,
                     llvm::function_ref<void(char *, size_t)> Copy) {
  auto Numbers = [&](auto &...Fields) {
    (Copy(reinterpret_cast<char *>(&Fields), sizeof(Fields)), ...);
  };
  auto Length = [&](auto &List) {
    size_t Size = List.size();
    Numbers(Size);
    List.resize(Size);
  };
  auto Array = [&](auto &List) {
    Length(List);
    Copy(reinterpret_cast<char *>(List.data()), List.size() * sizeof(List[0]));
  };
  Numbers(S.Launcher.NumValues, S.Rule, S.NeedsFlag, S.HadLibrary);
  Array(S.Launcher.Bytes);
  Array(S.Aliases);
  Length(S.Kernels);
  for (auto &[Info, Key, Binary, Shared] : S.Kernels) {
    auto &[Name, Block, Cluster, SharedBytes, EarlyLaunch, TensorMaps] = Info;
    Numbers(Block, Cluster, SharedBytes, EarlyLaunch, TensorMaps);
    for (std::string *Text : {&Name, &Key, &Binary})
      Array(*Text);
  }
}

//===----------------------------------------------------------------------===//
// Compiling and loading
//===----------------------------------------------------------------------===//

static Error loadLauncher(Specialization &S) {
  return HostCode::load(S.Launcher.Bytes, {}, launcher::Exports)
      .moveInto(S.Code);
}

/// Finds or loads what \p K names. \p Compile is asked only if there is none.
static Error shareKernel(OpenDevice &On, Specialization::Kernel &K,
                         llvm::function_ref<Expected<std::string>()> Compile) {
  std::shared_ptr<SharedKernel> Shared = On.Kernels.get(K.Key);
  std::lock_guard Lock(Shared->Filling);
  if (!Shared->Loaded) {
    if (Error Err = Compile().moveInto(Shared->Binary))
      return Err;
    if (Error Err =
            On.Self->load(Shared->Binary, K.Info).moveInto(Shared->Loaded))
      return Err;
  }
  K.Binary = Shared->Binary;
  K.Shared = Shared;
  return Error::success();
}

static Error compileKernel(ContextState &State, OpenDevice &On,
                           const Compilation &C, unsigned Index,
                           Specialization::Kernel &K) {
  llvm::LLVMContext Context;
  auto M = C.buildKernel(Index, Context);
  if (!M)
    return M.takeError();
  K.Info = C.launchPlan().Kernels[Index];
  std::string IR;
  llvm::raw_string_ostream(IR) << **M;
  K.Key = digest(IR) +
          formatv(" {} {}", K.Info.SharedBytes, K.Info.EarlyLaunch).str();
  return shareKernel(On, K, [&] {
    ++State.KernelsCompiled;
    return On.Self->compile(**M, K.Info);
  });
}

Expected<Compilation> weft::planFor(Device &On, const Module &M,
                                    const SymbolValues &Sizes,
                                    CompileOptions Options,
                                    const OpenSymbols &Open,
                                    std::optional<bool> *HadLibrary) {
  Expected<Compilation> C =
      Compilation::create(M, Sizes, On.target(), Options, Open);
  auto IsKernel = [](const Launch &L) { return L.Kernel.has_value(); };
  if (!Options.LibraryMatmul ||
      (C && llvm::all_of(C->launchPlan().Launches, IsKernel)))
    return C;
  Options.LibraryMatmul = On.hasMatmul();
  if (HadLibrary)
    *HadLibrary = Options.LibraryMatmul;
  if (Options.LibraryMatmul)
    return C;
  llvm::consumeError(C.takeError());
  return Compilation::create(M, Sizes, On.target(), Options, Open);
}

static Error compile(ContextState &State, OpenDevice &On, const Request &R,
                     Specialization &S) {
  Expected<Compilation> C =
      planFor(*On.Self, R.Bound.apply(R.Source), R.Bound.Sizes, R.Options,
              R.Bound.Open, &S.HadLibrary);
  if (!C)
    return C.takeError();
  for (auto [Level, Stage] :
       {std::pair(2U, "segments"), {2, "schedule"}, {3, "llvm"}})
    if (State.Options.DebugLevel >= Level) {
      Expected<std::string> Text = C->emit(Stage);
      State.log(Level, Text ? *Text : toString(Text.takeError()));
    }
  const LaunchPlan &Plan = C->launchPlan();
  Guards Values(R.Bound.Sizes);
  for (const Condition &Guard : Plan.Guards)
    if (!Values.holds(Guard))
      return invalidArgument("the schedule assumes " +
                             describeSizes(Guard, R.Bound.Sizes));

  S.Rule = R.Bound.Rule;
  for (unsigned Index : Plan.Outputs) {
    const Buffer &Of = Plan.Buffers[Index];
    S.Aliases.push_back(Of.Place == Buffer::Input ? int64_t(Of.Index) : -1);
  }
  for (const Launch &L : Plan.Launches)
    for (const LaunchArgument &A : L.Arguments)
      S.NeedsFlag |= A.Kind == LaunchArgument::ErrorFlag;
  if (Error Err = launcher::compile(R.Source.Function, R.Bound, Plan,
                                    On.Self->isSimulator())
                      .moveInto(S.Launcher))
    return Err;
  if (Error Err = loadLauncher(S))
    return Err;
  if (std::vector<int64_t> Values(S.Launcher.NumValues);
      !S.bind(R.Args, Values.data()))
    return limitExceeded("the sizes of this call overflow 64 bits");

  S.Kernels.resize(Plan.Kernels.size());
  return inParallel(Plan.Kernels.size(), [&](size_t Index) {
    return compileKernel(State, On, *C, Index, S.Kernels[Index]);
  });
}

/// Everything but the sizes that decides what is compiled.
static std::string familyKey(const Device &On, const Request &R) {
  auto [SM, Multiprocessors, MaxCluster, Threads, Blocks, Shared, EarlyLaunch,
        Card, CardMultiprocessors] = On.target();
  auto [DRAM, Cache, Issue] = Card;
  auto [Strict, LibraryMatmul, AliasViews, Candidate, CutRefused,
        BatchInvariant] = R.Options;
  std::string Text = (R.SourceDigest + R.Bound.describeLayouts()).str();
  for (unsigned Number : std::initializer_list<unsigned>{
           On.driverVersion(), SM, Multiprocessors, MaxCluster, Threads, Blocks,
           Shared, EarlyLaunch, DRAM, Cache, Issue, CardMultiprocessors, Strict,
           LibraryMatmul, AliasViews, Candidate, CutRefused, BatchInvariant})
    Text += " " + std::to_string(Number);
  return digest(Text);
}

static void logKernels(ContextState &State, const Request &R,
                       const Specialization &S, StringRef Origin,
                       std::chrono::duration<double, std::milli> Taken) {
  std::string Text = formatv("{} {} in {:F1} ms", R.Source.Function.Name,
                             Origin, Taken.count());
  for (const auto &[Symbol, Value] : R.Bound.Sizes)
    Text += formatv(", {} = {}", Symbol, Value);
  for (const Specialization::Kernel &Kernel : S.Kernels) {
    const LoadedKernel &K = *Kernel.Shared->Loaded;
    Text +=
        formatv("\n  {}: block {}, cluster {}, {} shared bytes", K.Info.Name,
                K.Info.Block, K.Info.Cluster, K.Info.SharedBytes);
    if (K.Registers)
      Text += formatv(", {} registers, {} bytes spilled", K.Registers,
                      K.SpillBytes);
  }
  State.log(1, Text);
}

Expected<std::shared_ptr<const Specialization>>
weft::specialize(ContextState &State, OpenDevice &On, const Request &R) {
  auto Start = std::chrono::steady_clock::now();
  std::string Key = familyKey(*On.Self, R);
  std::shared_ptr<Family> Relatives = On.Families.get(Key);
  std::lock_guard Lock(Relatives->Growing);
  auto &Members = Relatives->Members;
  auto Found = [&](Specialization &S, std::atomic<uint64_t> &Count,
                   StringRef Origin) {
    ++Count;
    if (State.Options.DebugLevel)
      logKernels(State, R, S, Origin, std::chrono::steady_clock::now() - Start);
    return std::shared_ptr<const Specialization>(Relatives, &S);
  };

  size_t InMemory = Members.size();
  for (size_t Index = 0;; ++Index) {
    if (Index == Members.size()) {
      std::optional<std::string> Entry =
          State.Disk.read(Key + std::to_string(Index));
      if (!Entry)
        break;
      auto Stored = std::make_unique<Specialization>();
      size_t At = 0;
      transfer(*Stored,
               [&](char *To, size_t Size) { At += Entry->copy(To, Size, At); });
      if (Error Err = loadLauncher(*Stored))
        return Err;
      Members.push_back(std::move(Stored));
    }
    Specialization &S = *Members[Index];
    // Code that is more general than the call needs is slower, so it is
    // skipped. But a function's last specialisation must serve every call.
    bool Suits = R.Bound.Rule == SizeRule::Any ? S.Rule == SizeRule::Any
                                               : S.Rule <= R.Bound.Rule;
    if (std::vector<int64_t> Values(S.Launcher.NumValues);
        (R.MayCompile && !Suits) || !S.bind(R.Args, Values.data()) ||
        (S.HadLibrary && *S.HadLibrary != On.Self->hasMatmul()))
      continue;
    for (Specialization::Kernel &K : S.Kernels)
      if (!K.Shared)
        if (Error Err = shareKernel(On, K, [&] { return K.Binary; }))
          return Err;
    return Index < InMemory ? Found(S, State.FromMemory, "found in memory")
                            : Found(S, State.FromDisk, "loaded from disk");
  }

  if (!R.MayCompile)
    return nullptr;
  auto S = std::make_unique<Specialization>();
  if (Error Err = compile(State, On, R, *S))
    return Err;
  std::string Bytes;
  transfer(*S, [&](char *From, size_t Size) { Bytes.append(From, Size); });
  State.Disk.write(Key + std::to_string(Members.size()), Bytes);
  return Found(*Members.emplace_back(std::move(S)), State.Compiled, "compiled");
}
