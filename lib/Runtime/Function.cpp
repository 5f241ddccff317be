//===- Function.cpp - A program that can be called ------------------------===//
// A warm call keeps all that it needs on the stack, whatever the program's
// size.
#include "Caches.h"
#include "CallHistory.h"
#include "Overlap.h"
#include "weft/Runtime/MatmulFallback.h"
#include "llvm/ADT/ScopeExit.h"
#include <alloca.h>

using namespace weft;

namespace {
struct Entry {
  const Device *On;
  std::shared_ptr<const Specialization> Compiled;
};
using Visitor =
    llvm::function_ref<Error(const Specialization &, const int64_t *Values)>;
} // namespace

struct Function::State {
  const std::shared_ptr<Context> Owner;
  const Module Source;
  const CompileOptions Options;
  const BadIndexPolicy BadIndices;
  const Signature Ports{Source.Function};

  std::once_flag Digested = {};
  std::string Digest = {};
  std::mutex Adding = {};
  CallHistory History{Ports, Owner->Self->Options.MaxSpecializations,
                      Source.Schedule.has_value()};
  GrowingList<Entry> Entries = {};
  MatmulFallback Fallback{Owner};

  CompileOptions optionsFor(const Arguments &Args) const;
  /// What a first call with \p Args would be compiled for.
  Expected<Binding> bindExactly(const Arguments &Args) const;
  Expected<const Specialization *> add(Device &On, const Arguments &Args,
                                       bool MayCompile);
  /// Gives \p Use the first specialisation that serves \p Args.
  Error select(Device &On, const Arguments &Args, bool MayCompile, Visitor Use);
};

Function::Function(std::shared_ptr<Context> Owner, Module Source,
                   const CompileOptions &Options,
                   const BadIndexOptions &BadIndices) {
  const Graph &G = Source.Function;
  BadIndexPolicy Policy(G, BadIndices.Action,
                        Owner->Self->intern(BadIndices.Label.empty()
                                                ? G.Name
                                                : BadIndices.Label));
  Self.reset(new State{std::move(Owner), std::move(Source), Options, Policy});
}
Function::~Function() = default;

const Module &Function::source() const { return Self->Source; }
ArrayRef<std::string> Function::freeSymbols() const {
  return Self->Ports.freeSymbols();
}
unsigned Function::numSpecializations() const { return Self->Entries.size(); }

//===----------------------------------------------------------------------===//
// Choosing a specialisation
//===----------------------------------------------------------------------===//

/// The digest also covers the symbols' ranges, which the text format leaves
/// out.
static std::string digestOf(const Module &M, const Signature &Ports) {
  std::string Text = printModule(M);
  for (const Condition &C : Ports.conditions())
    Text += C.str() + ";";
  return digest(Text);
}

CompileOptions Function::State::optionsFor(const Arguments &Args) const {
  const Graph &G = Source.Function;
  CompileOptions Chosen = Options;
  Chosen.AliasViews &= Args.Outputs.empty();
  Chosen.LibraryMatmul &= llvm::any_of(
      G.nodes(), [](const Node &N) { return N.Opcode == Op::Matmul; });
  return Chosen;
}

Expected<const Specialization *>
Function::State::add(Device &On, const Arguments &Args, bool MayCompile) {
  ContextState &Shared = *Owner->Self;
  OpenDevice *Open = Shared.Devices.find(
      [&](const OpenDevice &D) { return D.Self.get() == &On; });
  if (!Open)
    return invalidArgument("the device belongs to another context");
  std::call_once(Digested, [&] { Digest = digestOf(Source, Ports); });

  std::shared_ptr<const Specialization> Found;
  auto Obtain = [&](Expected<Binding> Bound) {
    if (!Bound)
      return Bound.takeError();
    Request R = {Source, Digest, Args, *Bound, optionsFor(Args), MayCompile};
    return specialize(Shared, *Open, R).moveInto(Found);
  };
  if (MayCompile) {
    std::unique_lock Lock(Adding);
    Expected<Binding> Bound = History.bind(Args, Entries.size());
    Lock.unlock();
    if (Error Err = Obtain(std::move(Bound)))
      return Err;
  }
  // The process that filled the caches may have seen other calls, and so have
  // compiled under any of the layout rules.
  for (LayoutRule Rule :
       {LayoutRule::Exact, LayoutRule::SymbolicGaps, LayoutRule::Any})
    if (!Found)
      if (Error Err = Obtain(Ports.bind(Args, Rule)))
        return Err;
  if (!Found)
    return makeError(ErrorCode::NotCompiled,
                     "'" + Source.Function.Name +
                         "' has not been compiled for these tensors");

  std::lock_guard Lock(Adding);
  if (!Entries.find([&](const Entry &E) { return E.Compiled == Found; }))
    Entries.append(&On, Found);
  return Found.get();
}

/// Nothing if \p S does not serve \p Args.
static std::optional<Error> attempt(const Specialization &S,
                                    const Arguments &Args, Visitor Use) {
  auto *Values =
      static_cast<int64_t *>(alloca(S.Launcher.NumValues * sizeof(int64_t)));
  if (!S.bind(Args, Values))
    return std::nullopt;
  return Use(S, Values);
}

Error Function::State::select(Device &On, const Arguments &Args,
                              bool MayCompile, Visitor Use) {
  if (Error Err = Ports.checkTypes(Args))
    return Err;
  for (auto *I = Entries.first(); I; I = I->Next)
    if (I->Value.On == &On)
      if (std::optional<Error> Done = attempt(*I->Value.Compiled, Args, Use))
        return std::move(*Done);
  Expected<const Specialization *> Added = add(On, Args, MayCompile);
  if (!Added)
    return Added.takeError();
  if (std::optional<Error> Done = attempt(**Added, Args, Use))
    return std::move(*Done);
  return invalidArgument("the tensors' shapes changed during the call");
}

/// Reads each output's layout from what the launcher has computed.
static Error
forEachOutput(const Graph &G, const Specialization &S, const int64_t *Values,
              llvm::function_ref<Error(unsigned, const OutputLayout &)> Visit) {
  const int64_t *Next = Values + 1;
  for (auto [Index, O] : llvm::enumerate(G.Outputs)) {
    size_t Rank = G[O.Value].rank();
    OutputLayout L = {.Type = G[O.Value].Type,
                      .Extents = {Next + 1, Rank},
                      .Strides = {Next + 1 + Rank, Rank},
                      .Offset = Next[0]};
    Next += 1 + 2 * Rank;
    if (S.Aliases[Index] >= 0) {
      L.Input = S.Aliases[Index];
    } else if (!llvm::is_contained(L.Extents, 0)) {
      // A size that saturates is one that no allocator will give.
      uint64_t Elements = 1;
      for (auto [Extent, Stride] : llvm::zip_equal(L.Extents, L.Strides))
        Elements =
            llvm::SaturatingMultiplyAdd<uint64_t>(Extent - 1, Stride, Elements);
      L.Bytes = llvm::SaturatingMultiply<uint64_t>(Elements, sizeOf(L.Type));
      if (O.Strides && !axesNest({nullptr, L.Extents.data(), L.Strides.data(),
                                  unsigned(Rank), L.Type}))
        return makeError(ErrorCode::Overlap,
                         "output " + Twine(Index) +
                             " is written, but its elements overlap");
    }
    if (Error Err = Visit(Index, L))
      return Err;
  }
  return Error::success();
}

Expected<Prepared> Function::prepare(Device &On, const Arguments &Args,
                                     bool MayCompile) {
  Prepared P;
  auto Describe = [&](const Specialization &S, const int64_t *Values) {
    P.Storage = std::make_unique<int64_t[]>(S.Launcher.NumValues);
    std::copy_n(Values, S.Launcher.NumValues, P.Storage.get());
    P.WorkspaceBytes = Values[0];
    for (const Specialization::Kernel &K : S.Kernels)
      P.Kernels.push_back(K.Shared->Loaded.get());
    return forEachOutput(source().Function, S, P.Storage.get(),
                         [&](unsigned, const OutputLayout &L) {
                           P.Outputs.push_back(L);
                           return Error::success();
                         });
  };
  if (Error Err = Self->select(On, Args, MayCompile, Describe))
    return Err;
  return P;
}

Expected<Binding> Function::State::bindExactly(const Arguments &Args) const {
  if (Error Err = Ports.checkTypes(Args))
    return Err;
  return Ports.bind(Args, LayoutRule::Exact);
}

Expected<SymbolValues> Function::sizesOf(const Arguments &Args) const {
  Expected<Binding> Bound = Self->bindExactly(Args);
  if (!Bound)
    return Bound.takeError();
  return Bound->Sizes;
}

Expected<Compilation> Function::inspect(Device &On,
                                        const Arguments &Args) const {
  Expected<Binding> Bound = Self->bindExactly(Args);
  if (!Bound)
    return Bound.takeError();
  return planFor(On, Bound->apply(source()), Bound->Sizes,
                 Self->optionsFor(Args));
}

Expected<Compilation> Function::inspect(Device &On,
                                        const SymbolValues &Sizes) const {
  return planFor(On, source(), Sizes, Self->optionsFor({}));
}

//===----------------------------------------------------------------------===//
// Calling
//===----------------------------------------------------------------------===//

namespace {
/// One call of one specialisation.
struct Call {
  const Graph &G;
  const Specialization &S;
  const int64_t *Values;
  Device &On;
  const Arguments &Args;
  const CallOptions &Options;
  const BadIndexPolicy &BadIndices;
  const MatmulFallback &Fallback;
  std::optional<Error> Failure = {};

  Error findTensors(uint64_t *Bases) const;
  Error step(int32_t Index, uint32_t NumArguments, const uint64_t *Frame) const;
  Error launch(uint64_t *Bases, void *Workspace);
  Error run(const Signature &Ports);
};
} // namespace

Error Call::findTensors(uint64_t *Bases) const {
  for (auto [I, T] : llvm::zip_equal(G.Inputs, Args.Inputs)) {
    *Bases = I.OnHost ? 0 : reinterpret_cast<uint64_t>(T.Data);
    if (I.OnHost)
      std::memcpy(Bases, T.Data, sizeOf(T.Type));
    ++Bases;
  }
  if (!Args.Outputs.empty()) {
    for (const TensorRef &T : Args.Outputs)
      *Bases++ = reinterpret_cast<uint64_t>(T.Data);
    return Error::success();
  }
  return forEachOutput(
      G, S, Values, [&](unsigned Index, const OutputLayout &L) -> Error {
        if (!Options.AllocateOutput && L.Input)
          return Error::success();
        if (!Options.AllocateOutput)
          return invalidArgument(
              "the call has neither outputs nor their allocator");
        Expected<void *> Memory = Options.AllocateOutput(Index, L);
        if (!Memory)
          return Memory.takeError();
        Bases[Index] = reinterpret_cast<uint64_t>(*Memory);
        if (L.Bytes && !*Memory)
          return makeError(ErrorCode::OutOfMemory,
                           "out of memory: output " + Twine(Index) + " needs " +
                               Twine(L.Bytes) + " bytes");
        if (L.Bytes && Bases[Index] % Target::VectorBytes)
          return invalidArgument("the memory for output " + Twine(Index) +
                                 " is not aligned to 16 bytes");
        return Error::success();
      });
}

Error Call::step(int32_t Index, uint32_t NumArguments,
                 const uint64_t *Frame) const {
  Matmul Problem;
  if (Index < 0)
    std::memcpy(&Problem, Frame + 1, sizeof(Problem));
  if (Index < 0 ? Problem.isEmpty() : !Frame[0])
    return Error::success();
  if (Options.Count)
    ++Options.Count->Launches;
  if (Index < 0) {
    if (Options.Intercept)
      return makeError(ErrorCode::Unsupported,
                       "a matmul through cuBLASLt has no launch to hand over");
    return llvm::handleErrors(
        On.matmul(Problem, reinterpret_cast<void *>(Frame[0]), Options.Queue),
        [&](std::unique_ptr<Diagnostic> Why) {
          return Why->Code == ErrorCode::Unsupported
                     ? Fallback.run(On, Problem, Options)
                     : Error(std::move(Why));
        });
  }

  const LoadedKernel &K = *S.Kernels[Index].Shared->Loaded;
  if (Frame[0] > INT32_MAX)
    return limitExceeded("kernel '" + K.Info.Name + "' needs " +
                         Twine(Frame[0]) +
                         " blocks, and a grid has at most 2^31 - 1");
  Dispatch D = {Frame[0],
                {Frame + 1, NumArguments},
                {reinterpret_cast<const Region *>(Frame + 1 + NumArguments),
                 On.isSimulator() ? NumArguments : 0},
                Options.Queue,
                Options.Count};
  SmallVector<uint64_t, 8 * TensorMap::Words> Encoded;
  if (K.Info.TensorMaps) {
    Encoded.append(Frame + 1, Frame + 1 + NumArguments);
    D.Arguments = Encoded;
  }
  for (size_t Map = 1; Map <= K.Info.TensorMaps; ++Map)
    if (Error Err = K.encode(
            {Encoded.end() - Map * TensorMap::Words, TensorMap::Words}))
      return Err;
  return Options.Intercept ? Options.Intercept(K, D) : K.launch(D);
}

Error Call::launch(uint64_t *Bases, void *Workspace) {
  uint64_t *Last = Bases + G.Inputs.size() + G.Outputs.size();
  Last[0] = reinterpret_cast<uint64_t>(Workspace);
  if (Values[0] && Last[0] % 256)
    return invalidArgument("the workspace is not aligned to 256 bytes");
  auto Step = [](void *State, int32_t Index, uint32_t NumArguments,
                 const uint64_t *Frame) {
    Call &C = *static_cast<Call *>(State);
    if (Error Err = C.step(Index, NumArguments, Frame))
      C.Failure = std::move(Err);
    return !C.Failure;
  };
  return On.enter(S.NeedsFlag, [&](void *Flag) {
    Last[1] = reinterpret_cast<uint64_t>(Flag);
    if (S.NeedsFlag)
      Last[2] = BadIndices.tagFor(On, Options.Queue, bool(Options.Intercept));
    S.Code->get<launcher::LaunchFunction>(1)(Values, Bases, Step, this);
    return Failure ? std::move(*Failure) : Error::success();
  });
}

Error Call::run(const Signature &Ports) {
  size_t Bytes = Values[0];
  char *Given = static_cast<char *>(Options.Workspace);
  if ((Given || Options.Intercept) &&
      Bytes > (Given ? Options.WorkspaceBytes : 0))
    return invalidArgument("the call needs a workspace of " + Twine(Bytes) +
                           " bytes");
  if (Error Err =
          checkOverlap(G, Ports, Args, S.Aliases, {Given, Given ? Bytes : 0}))
    return Err;
  auto *Bases = static_cast<uint64_t *>(
      alloca((G.Inputs.size() + G.Outputs.size() + 3) * sizeof(uint64_t)));
  if (Error Err = findTensors(Bases))
    return Err;
  if (Given || !Bytes)
    return launch(Bases, Given);

  Expected<void *> Workspace = Options.Allocate
                                   ? Options.Allocate(Bytes)
                                   : On.allocateAsync(Bytes, Options.Queue);
  if (!Workspace)
    return Workspace.takeError();
  if (!*Workspace)
    return makeError(ErrorCode::OutOfMemory,
                     "out of memory: the workspace needs " + Twine(Bytes) +
                         " bytes");
  llvm::scope_exit Release([&] {
    if (!Options.Allocate)
      On.freeAsync(*Workspace, Options.Queue);
    else if (Options.Free)
      Options.Free(*Workspace);
  });
  return launch(Bases, *Workspace);
}

Error Function::call(Device &On, const Arguments &Args,
                     const CallOptions &Options) {
  auto Run = [&](const Specialization &S, const int64_t *Values) {
    Call C{source().Function, S, Values, On, Args, Options, Self->BadIndices,
           Self->Fallback};
    return C.run(Self->Ports);
  };
  return Self->select(On, Args, Options.MayCompile, Run);
}
