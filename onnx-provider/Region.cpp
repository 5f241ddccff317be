//===- Region.cpp - Nodes that run as one Weft function -------------------===//
#include "Region.h"
#include "OpTable.h"

using namespace weft;
using namespace weft::onnx;

Region::Region(Session &Owner, std::vector<const Node *> Body,
               std::vector<const Variable *> Results)
    : Owner(Owner), Nodes(std::move(Body)), Outputs(std::move(Results)) {
  std::set<const Variable *> Defined = {nullptr};
  auto Use = [&](const Variable *V) {
    if (Defined.insert(V).second)
      Inputs.push_back(V);
  };
  for (const Node *N : Nodes) {
    std::ranges::for_each(N->Inputs, Use);
    Defined.insert(N->Outputs.begin(), N->Outputs.end());
  }
  std::ranges::for_each(Outputs, Use);
}

//===----------------------------------------------------------------------===//
// Tracing
//===----------------------------------------------------------------------===//

/// Sizes of 0 and 1 change what ops mean, and huge ones stand for "the end".
static bool canBeSymbolic(int64_t Size) { return Size > 1 && Size < INT32_MAX; }

static std::string symbolName(int64_t Slot) {
  return "S" + std::to_string(Slot);
}

bool Region::Trace::isStatic() const {
  return std::ranges::all_of(Symbols, [](int64_t Slot) { return Slot < 0; });
}

bool Region::Trace::admits(const Key &K) const {
  if (K.Fixed != Seen.Fixed || K.Aliases != Seen.Aliases)
    return false;
  for (size_t I = 0; I < Symbols.size(); ++I)
    if (Symbols[I] < 0
            ? K.Sizes[I] != Seen.Sizes[I]
            : K.Sizes[I] != K.Sizes[Symbols[I]] || !canBeSymbolic(K.Sizes[I]))
      return false;
  return true;
}

std::vector<WeftSize> Region::Trace::bind(const Key &K) const {
  std::vector<WeftSize> Sizes;
  for (size_t I = 0; I < Symbols.size(); ++I)
    if (Symbols[I] == int64_t(I))
      Sizes.push_back({Names[I].c_str(), K.Sizes[I]});
  return Sizes;
}

/// Sizes that have changed share a symbol if they have always been equal.
Integers Region::chooseSymbols(const Key &K) const {
  Integers Symbols(K.Sizes.size(), -1);
  std::map<Integers, size_t> FirstWith;
  for (size_t I = 0; I < Symbols.size(); ++I) {
    Integers History = {K.Sizes[I]};
    for (const Trace &T : Traces)
      if (T.Seen.Fixed == K.Fixed && T.Seen.Aliases == K.Aliases)
        History.push_back(T.Seen.Sizes[I]);
    if (canBeSymbolic(K.Sizes[I]) &&
        std::ranges::min(History) != std::ranges::max(History))
      Symbols[I] = FirstWith.emplace(History, I).first->second;
  }
  return Symbols;
}

/// Reads \p K in the order in which begin() writes it.
Region::Trace Region::trace(const Key &K, const Integers &Symbols,
                            Integers &Hints) const {
  Graph G("onnx");
  std::vector<std::string> Names;
  Shape Sizes;
  bool HasSymbols = false;
  for (size_t I = 0; I < Symbols.size(); ++I) {
    Names.push_back(symbolName(Symbols[I]));
    Sizes.push_back(Symbols[I] < 0 ? Size(K.Sizes[I]) : Size::symbol(Names[I]));
    HasSymbols |= Symbols[I] >= 0;
  }
  Tracer T(G, Hints, /*IsSecondPass=*/HasSymbols);
  auto NextFixed = K.Fixed.begin();
  auto NextSize = Sizes.begin();
  auto Take = [&](int64_t Count, bool IsFixed) {
    Shape Taken;
    while (Count--)
      Taken.push_back(IsFixed ? Size(*NextFixed++) : *NextSize++);
    return Taken;
  };
  for (const Variable *V : Inputs) {
    bool IsRead = Read.contains(V);
    Shape Extents = V->Extents
                        ? Value(*V->Extents).items()
                        : Take(*NextFixed++, IsRead || isPacked(V->Type));
    std::optional<Shape> Elements;
    if (IsRead)
      Elements = Take(*NextFixed++, isFloat(V->Type));
    T.addInput(*V, Extents, Elements);
  }
  for (size_t I = 0; I < Symbols.size(); ++I)
    if (Symbols[I] == int64_t(I))
      G.add(require(Sizes[I] > 1));

  for (const Node *N : Nodes)
    T.trace(*N);
  for (size_t I = 0; I < Outputs.size(); ++I) {
    Tensor Y = T.tensorOf(*Outputs[I]);
    G.output(K.Aliases.empty() || K.Aliases[I] < 0
                 ? layout(Y, axesBetween(0, T.rank(Y)))
                 : update(T.parameter(K.Aliases[I]), Y));
  }
  Function Callee = check(G.compile(Owner.Kernels, Owner.Compile));
  if (Owner.LogsPrograms)
    Owner.Log("built this program:\n" + check(Callee.emit("graph")));
  return {K, Symbols, std::move(Callee), std::move(Names)};
}

Expected<Function::Plan> Region::prepare(const Trace &T, const Run &R) const {
  return T.Callee.prepare(
      Call(R.Inputs, R.Outputs, R.Stream).on(Owner.On.Where).with(T.bind(R.K)));
}

std::pair<Region::Trace *, Function::Plan> Region::select(const Run &R) {
  for (Trace &T : Traces)
    if (T.admits(R.K)) {
      // A symbolic trace refuses the sizes that break its requirements.
      Expected<Function::Plan> Ready = prepare(T, R);
      if (Ready || T.isStatic())
        return {&T, check(std::move(Ready))};
    }

  auto Keep = [&](Trace T, Function::Plan Ready) {
    constexpr size_t MaxTraces = 64;
    auto Position = std::ranges::find_if_not(Traces, &Trace::isStatic);
    if (Traces.size() == MaxTraces && Position == Traces.begin())
      Traces.pop_back();
    else if (Traces.size() == MaxTraces)
      Traces.erase(std::prev(Position));
    Owner.Log("traced " + std::to_string(Nodes.size()) + " nodes from " +
              Nodes[0]->Label + " on, for " +
              (T.isStatic() ? "fixed" : "symbolic") + " sizes");
    Position = T.isStatic() ? Traces.begin() : Position;
    return std::pair(&*Traces.insert(Position, std::move(T)), std::move(Ready));
  };
  Integers Hints, Symbols = chooseSymbols(R.K);
  Trace Static = trace(R.K, Integers(Symbols.size(), -1), Hints);
  if (Symbols != Static.Symbols) {
    try {
      Trace General = trace(R.K, Symbols, Hints);
      Function::Plan Ready = check(prepare(General, R));
      return Keep(std::move(General), std::move(Ready));
    } catch (const Failure &Cause) {
      Owner.Log(std::string("the sizes cannot be symbolic: ") + Cause.what());
    }
  }
  Function::Plan Ready = check(prepare(Static, R));
  return Keep(std::move(Static), std::move(Ready));
}

//===----------------------------------------------------------------------===//
// Running
//===----------------------------------------------------------------------===//

Region::Run Region::begin(const std::vector<DLTensor> &Values,
                          void *Stream) const {
  Run R{{}, {}, {}, Stream};
  R.Inputs.reserve(Inputs.size());
  auto Append = [&](const int64_t *Numbers, size_t Count, bool IsFixed) {
    R.K.Fixed.push_back(Count);
    Integers &Into = IsFixed ? R.K.Fixed : R.K.Sizes;
    Into.insert(Into.end(), Numbers, Numbers + Count);
  };
  for (const Variable *V : Inputs) {
    DLTensor &X = R.Inputs.emplace_back(Values[V->Index]);
    bool IsRead = Read.contains(V);
    if (!V->Extents)
      Append(X.shape, X.ndim, IsRead || isPacked(V->Type));
    if (IsRead) {
      Array From(X);
      std::vector<char> Bytes(From.bytes());
      Owner.On.copy(Bytes.data(), Host, X.data, X.device, Bytes.size(), Stream);
      Integers Numbers = decode(V->Type, Bytes.data(), From.size());
      Append(Numbers.data(), Numbers.size(), isFloat(V->Type));
    }
    if (isPacked(V->Type))
      X = R.Owned.emplace_back(V->Type == I4 ? DType::I8 : DType::U8,
                               Integers{(Array(X).size() + 1) / 2}, X.data,
                               X.device);
  }
  return R;
}

void Region::launch(Trace &T, const Run &R, size_t WorkspaceBytes) {
  if (WorkspaceBytes > Owner.WorkspaceBytes) {
    Owner.Workspace.reset();
    Owner.WorkspaceBytes = 0;
    Owner.Workspace = Owner.On.allocateOwned(WorkspaceBytes);
    Owner.WorkspaceBytes = WorkspaceBytes;
  }
  auto Enqueue = [Callee = T.Callee, Sizes = T.bind(R.K),
                  Where = Owner.On.Where, Workspace = Owner.Workspace.get(),
                  WorkspaceBytes](Span<DLTensor> In, Span<DLTensor> Out,
                                  void *Stream) {
    Call C(In, Out, Stream);
    C.Workspace = Workspace;
    C.WorkspaceBytes = WorkspaceBytes;
    return Callee.call(C.on(Where).with(Sizes));
  };
  if (!Owner.UsesGraphs)
    return check(Enqueue(R.Inputs, R.Outputs, R.Stream));

  // A CUDA graph fixes sizes and addresses. The allocator hands out the same
  // blocks again and again, so even runs without bound tensors repeat them.
  constexpr size_t MaxReplays = 16;
  constexpr unsigned RunsBeforeCapture = 2;
  Integers Signature = R.K.Sizes;
  Signature.push_back(reinterpret_cast<intptr_t>(Owner.Workspace.get()));
  for (const auto *List : {&R.Inputs, &R.Outputs})
    for (const DLTensor &X : *List)
      Signature.push_back(reinterpret_cast<intptr_t>(X.data));
  auto Found = std::ranges::find(T.Replays, Signature, &Replay::Signature);
  if (Found == T.Replays.end())
    T.Replays.push_front({std::move(Signature)});
  else
    T.Replays.splice(T.Replays.begin(), T.Replays, Found);
  if (T.Replays.size() > MaxReplays)
    T.Replays.pop_back();

  Replay &Latest = T.Replays.front();
  if (!Latest.Captured && Latest.Runs++ < RunsBeforeCapture)
    return check(Enqueue(R.Inputs, R.Outputs, R.Stream));
  if (!Latest.Captured) {
    // The simulator calls this again at each replay.
    auto Work =
        [Enqueue, In = std::vector<Array>(R.Inputs.begin(), R.Inputs.end()),
         Out = std::vector<Array>(R.Outputs.begin(), R.Outputs.end())](
            void *Stream) { return Enqueue(views(In), views(Out), Stream); };
    Latest.Captured =
        check(Capture::create(Owner.Kernels, Owner.On.Where, Work));
    Owner.Log("captured a CUDA graph from " + Nodes[0]->Label + " on");
  }
  check(Latest.Captured->replay(R.Stream));
}

void Region::runWhole(const std::vector<DLTensor> &Values,
                      const Allocator &Allocate, void *Stream) {
  Run R = begin(Values, Stream);
  auto Chosen = select(R);
  Integers Aliases;
  bool IsAsPlanned = true;
  for (size_t I = 0; I < Outputs.size(); ++I) {
    Array &Y = R.Owned.emplace_back(Chosen.second.Outputs[I]);
    R.Outputs.push_back(Y);
    R.Outputs[I].data = Allocate(I, Y.extents());
    // The host may have bound an input's memory to an output, as for a cache.
    auto Shared = std::ranges::find_if(R.Inputs, [&](const DLTensor &X) {
      return X.data == R.Outputs[I].data && Y.size() &&
             fromDLPack(X.dtype) == Outputs[I]->Type &&
             Array(X).extents() == Y.extents();
    });
    Aliases.push_back(Shared == R.Inputs.end() ? -1
                                               : Shared - R.Inputs.begin());
    IsAsPlanned &= reinterpret_cast<uintptr_t>(R.Outputs[I].data) % 16 == 0;
  }
  if (std::ranges::max(Aliases) >= 0)
    R.K.Aliases = std::move(Aliases);
  if (!IsAsPlanned || !R.K.Aliases.empty())
    Chosen = select(R);

  // Even after a failure, kernels may be running on memory that is about to be
  // freed.
  try {
    launch(*Chosen.first, R, Chosen.second.WorkspaceBytes);
  } catch (...) {
    (void)Owner.Kernels.wait(Owner.On.Where, Stream);
    throw;
  }
  check(Owner.Kernels.wait(Owner.On.Where, Stream));
}

/// The second half writes all outputs, since one may overwrite an input.
void Region::cutBefore(const Node *Reader) {
  auto Cut = std::ranges::find(Nodes, Reader);
  Second =
      std::make_unique<Region>(Owner, std::vector(Cut, Nodes.end()), Outputs);
  std::vector<const Variable *> Between = Second->Inputs;
  std::erase_if(Between, [&](const Variable *V) {
    return std::ranges::count(Inputs, V);
  });
  First =
      std::make_unique<Region>(Owner, std::vector(Nodes.begin(), Cut), Between);
}

void Region::run(std::vector<DLTensor> &Values, const Allocator &Allocate,
                 void *Stream) {
  while (!First) {
    try {
      return Outputs.empty() ? void() : runWhole(Values, Allocate, Stream);
    } catch (const NeedsElements &Need) {
      Traces.clear();
      if (!std::ranges::count(Inputs, Need.Of)) {
        cutBefore(Need.Reader);
        continue;
      }
      Owner.Log("each run waits to read '" + Need.Of->Name + "' for " +
                Need.Reader->Label);
      Read.insert(Need.Of);
    }
  }
  std::deque<Array> Between;
  auto AllocateBetween = [&](size_t I, const Integers &Extents) {
    const Variable &V = *First->Outputs[I];
    Array Layout(V.Type, Extents, nullptr, Owner.On.Where);
    std::shared_ptr<void> Memory = Owner.On.allocateOwned(Layout.bytes());
    Layout.data = Memory.get();
    Values[V.Index] = Between.emplace_back(Layout, Memory);
    return Layout.data;
  };
  First->run(Values, AllocateBetween, Stream);
  Second->run(Values, Allocate, Stream);
}
