//===- Calls.cpp - Creating and calling functions from C ------------------===//
#include "Plugin.h"

using namespace weft;
using namespace weft::plugin;

Error plugin::createFunction(WeftContextRef Context, WeftGraphRef Graph,
                             const WeftOption *Options, size_t NumOptions,
                             WeftFunctionRef *Function) {
  WEFT_REQUIRE(Context);
  WEFT_REQUIRE(Graph);
  WEFT_REQUIRE(Function);
  CompileOptions Chosen = {.LibraryMatmul = true};
  std::string Architecture = "sm_90", Action = "report";
  BadIndexOptions BadIndices;
  if (Error Err = readOptions(Options, NumOptions,
                              {{"strict", &Chosen.Strict},
                               {"alias_views", &Chosen.AliasViews},
                               {"library_matmul", &Chosen.LibraryMatmul},
                               {"batch_invariant", &Chosen.BatchInvariant},
                               {"candidate", &Chosen.Candidate},
                               {"arch", &Architecture},
                               {"bad_index", &Action},
                               {"label", &BadIndices.Label}}))
    return Err;
  if (Error Err = Target::get(Architecture).takeError())
    return Err;
  // In the order of BadIndexOptions::ActionTy.
  constexpr StringRef Actions[] = {"report", "nan_or_trap", "trap",
                                   "never_trap"};
  const StringRef *Known = llvm::find(Actions, Action);
  if (Known == std::end(Actions))
    return invalidArgument("option 'bad_index' cannot be '" + Action +
                           "'; it is never_trap, report, nan_or_trap or trap");
  BadIndices.Action = BadIndexOptions::ActionTy(Known - Actions);
  Module Source = moduleOf(Graph);
  if (Source.Function.Outputs.empty())
    return invalidProgram("the graph has no output");
  auto *Made = new WeftOpaqueFunction{
      Context->Shared, Architecture,
      weft::Function(Context->Shared, std::move(Source), Chosen, BadIndices)};
  for (const Input &I : Made->graph().Inputs)
    Made->InputNames.push_back(I.Name.c_str());
  *Function = Made;
  return Error::success();
}

Error plugin::describeFunction(WeftFunctionRef Function,
                               WeftFunctionInfo *Info) {
  WEFT_REQUIRE(Function);
  if (Error Err = checkStruct(Info, "WeftFunctionInfo"))
    return Err;
  const Graph &G = Function->graph();
  *Info = {Info->StructSize,
           G.Name.c_str(),
           G.Inputs.size(),
           G.Outputs.size(),
           Function->InputNames.data(),
           Function->Callee.numSpecializations()};
  return Error::success();
}

Error plugin::checkCall(WeftFunctionRef Function, const WeftCall *Call) {
  WEFT_REQUIRE(Function);
  if (Error Err = checkStruct(Call, "WeftCall"))
    return Err;
  WEFT_REQUIRE(Call->Inputs || !Call->NumInputs);
  WEFT_REQUIRE(Call->Outputs || !Call->NumOutputs);
  WEFT_REQUIRE(Call->Sizes || !Call->NumSizes);
  for (const WeftSize &Size : ArrayRef(Call->Sizes, Call->NumSizes))
    WEFT_REQUIRE(Size.Name);
  if (Call->Flags & ~uint64_t(WeftCallNoCompile))
    return invalidArgument(
        "the call has a flag that this release does not know");
  return Call->Counters ? checkStruct(Call->Counters, "WeftCounters")
                        : Error::success();
}

static Error wrongCount(const Graph &G, StringRef What, size_t Expected,
                        size_t Given) {
  return invalidArgument("'" + G.Name + "' has " + Twine(Expected) + " " +
                         What + ", but the call gives " + Twine(Given));
}

Error BoundCall::bind(WeftFunctionRef Function, const WeftCall *Call) {
  if (Error Err = checkCall(Function, Call))
    return Err;
  const Graph &G = Function->graph();
  if (Call->NumInputs != G.Inputs.size())
    return wrongCount(G, "inputs", G.Inputs.size(), Call->NumInputs);
  if (Call->NumOutputs && Call->NumOutputs != G.Outputs.size())
    return wrongCount(G, "outputs", G.Outputs.size(), Call->NumOutputs);

  bool Placed = int(Call->Device.device_type) != 0;
  if (Placed)
    Where = accessorOf(Call->Device);
  auto IsReachable = [&](const DLTensor &Tensor, bool OnHost) {
    DLDevice Owner = accessorOf(Tensor.device);
    if (!OnHost && !std::exchange(Placed, true))
      Where = Owner;
    return isSameDevice(Owner, OnHost ? HostDevice : Where);
  };
  Inputs.resize(Call->NumInputs);
  for (size_t I = 0; I < Call->NumInputs; ++I) {
    if (Error Err = referTo(Call->Inputs[I], Inputs[I]))
      return Err;
    bool OnHost = G.Inputs[I].OnHost;
    if (!IsReachable(Call->Inputs[I], OnHost))
      return invalidArgument(
          "input '" + G.Inputs[I].Name + "' is not " +
          (OnHost ? "in host memory" : "on the call's device"));
  }
  Outputs.resize(Call->NumOutputs);
  for (size_t I = 0; I < Call->NumOutputs; ++I) {
    if (Error Err = referTo(Call->Outputs[I], Outputs[I]))
      return Err;
    if (!IsReachable(Call->Outputs[I], /*OnHost=*/false))
      return invalidArgument("output " + Twine(I) +
                             " is not on the call's device");
  }

  ArrayRef<WeftSize> Given(Call->Sizes, Call->NumSizes);
  for (const std::string &Symbol : Function->Callee.freeSymbols()) {
    const WeftSize *Found = llvm::find_if(
        Given, [&](const WeftSize &Size) { return Symbol == Size.Name; });
    if (Found == Given.end())
      return invalidArgument("the size '" + Symbol + "' has no value");
    Sizes.push_back(Found->Value);
  }
  Expected<Device &> Found =
      findDevice(*Function->Owner, Where, Call->Stream, Function->Architecture);
  if (!Found)
    return Found.takeError();
  On = &*Found;
  return Error::success();
}

/// Tells the host of an output. The tensor that is returned has the host's
/// memory, unless it lies in an input.
static DLTensor announce(const WeftCall &Call, const BoundCall &Bound,
                         unsigned Index, const OutputLayout &Layout) {
  WeftOutput Output = {
      sizeof(WeftOutput),
      describe(Layout.Type, Layout.Extents, Layout.Strides, Bound.Where), -1,
      Layout.Bytes};
  if (Layout.Input) {
    Output.Input = *Layout.Input;
    Output.Tensor.data = reinterpret_cast<void *>(
        uintptr_t(Bound.Inputs[*Layout.Input].Data) + Layout.Offset);
  }
  void *Memory = Call.AllocateOutput
                     ? Call.AllocateOutput(Call.User, Index, &Output)
                     : nullptr;
  if (!Layout.Input)
    Output.Tensor.data = Memory;
  return Output.Tensor;
}

Error BoundCall::run(WeftFunctionRef Function, const WeftCall *Call,
                     llvm::function_ref<void(DLTensor)> Observe) const {
  auto AllocateOutput = [&](unsigned Index,
                            const OutputLayout &Layout) -> Expected<void *> {
    if (!Call->AllocateOutput && !Layout.Input)
      return invalidArgument(
          "the call has neither outputs nor their allocator");
    DLTensor Output = announce(*Call, *this, Index, Layout);
    if (Observe)
      Observe(Output);
    return Output.data;
  };
  auto Allocate = [&](size_t Bytes) {
    return Call->Allocate(Call->User, Bytes);
  };
  auto Free = [&](void *Memory) { Call->Free(Call->User, Memory); };
  auto Intercept = [&](const LoadedKernel &K, const Dispatch &D) -> Error {
    WeftLaunch Launch = {
        sizeof(WeftLaunch), K.Info.Name.c_str(), K.Handle,
        uint32_t(D.Grid),   K.Info.Block,        K.Info.Cluster,
        K.Info.SharedBytes, K.Registers,         K.SpillBytes,
        D.Arguments.data(), D.Arguments.size()};
    Call->Intercept(Call->User, &Launch);
    return Error::success();
  };
  Counters Count;
  CallOptions Options = {.Queue = Call->Stream,
                         .MayCompile = !(Call->Flags & WeftCallNoCompile),
                         .Workspace = Call->Workspace,
                         .WorkspaceBytes = Call->WorkspaceBytes,
                         .Count = Call->Counters ? &Count : nullptr};
  if (Call->AllocateOutput || Observe)
    Options.AllocateOutput = AllocateOutput;
  if (Call->Allocate)
    Options.Allocate = Allocate;
  if (Call->Free)
    Options.Free = Free;
  if (Call->Intercept)
    Options.Intercept = Intercept;
  Error Result = Function->Callee.call(*On, arguments(), Options);
  if (WeftCounters *Total = Call->Counters) {
    Total->Launches += Count.Launches;
    Total->BytesRead += Count.BytesRead;
    Total->BytesWritten += Count.BytesWritten;
    Total->SectorsRead += Count.SectorsRead;
    Total->SectorsWritten += Count.SectorsWritten;
    Total->BankConflicts += Count.BankConflicts;
  }
  return Result;
}

Error plugin::call(WeftFunctionRef Function, const WeftCall *Call) {
  BoundCall Bound;
  if (Error Err = Bound.bind(Function, Call))
    return Err;
  return Bound.run(Function, Call);
}

Error plugin::prepare(WeftFunctionRef Function, const WeftCall *Call,
                      size_t *WorkspaceBytes) {
  if (Error Err = checkCall(Function, Call))
    return Err;
  WeftCall Complete = *Call;
  DeclaredInputs Declared;
  if (!Call->NumInputs) {
    if (Error Err = Declared.describe(Function, *Call))
      return Err;
    Complete.Inputs = Declared.Views.data();
    Complete.NumInputs = Declared.Views.size();
  }
  BoundCall Bound;
  if (Error Err = Bound.bind(Function, &Complete))
    return Err;
  Expected<Prepared> Ready = Function->Callee.prepare(
      *Bound.On, Bound.arguments(), !(Call->Flags & WeftCallNoCompile));
  if (!Ready)
    return Ready.takeError();
  if (Call->AllocateOutput)
    for (auto [Index, Layout] : llvm::enumerate(Ready->Outputs))
      announce(*Call, Bound, Index, Layout);
  if (WorkspaceBytes)
    *WorkspaceBytes = Ready->WorkspaceBytes;
  return Error::success();
}
