//===- Emit.cpp - Printed stages and counters -----------------------------===//
#include "Plugin.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace weft;
using namespace weft::plugin;

/// Runs the function on the simulator, with random inputs like the call's.
static Expected<std::string> count(WeftFunctionRef Function,
                                   const WeftCall &Like) {
  DeclaredInputs Declared;
  if (Error Err = Declared.describe(Function, Like))
    return Err;
  std::vector<DLTensor> &Views = Declared.Views;
  std::copy_n(Like.Inputs, Like.NumInputs, Views.begin());
  for (DLTensor &View : Views)
    View.device = HostDevice;
  Expected<Tensors> Inputs = Declared.allocate(Function, /*Seed=*/0);
  if (!Inputs)
    return Inputs.takeError();
  for (auto [View, Tensor] : llvm::zip(Views, *Inputs))
    View = Tensor->dl_tensor;

  WeftCall Call = {.StructSize = sizeof(WeftCall),
                   .Inputs = Views.data(),
                   .NumInputs = Views.size(),
                   .Sizes = Like.Sizes,
                   .NumSizes = Like.NumSizes};
  BoundCall Bound;
  if (Error Err = Bound.bind(Function, &Call))
    return Err;
  Tensors Outputs;
  auto AllocateOutput = [&](unsigned,
                            const OutputLayout &Layout) -> Expected<void *> {
    DLTensor Output =
        describe(Layout.Type, Layout.Extents, Layout.Strides, HostDevice);
    if (Error Err = allocateTensor(Function->Owner, Output)
                        .moveInto(Outputs.emplace_back()))
      return Err;
    return Outputs.back()->dl_tensor.data;
  };
  Counters Count;
  if (Error Err = Function->Callee.call(
          *Bound.On, Bound.arguments(),
          {.AllocateOutput = AllocateOutput, .Count = &Count}))
    return Err;
  llvm::json::Value JSON =
      llvm::json::Object{{"launches", Count.Launches},
                         {"bytes_read", Count.BytesRead},
                         {"bytes_written", Count.BytesWritten},
                         {"sectors_read", Count.SectorsRead},
                         {"sectors_written", Count.SectorsWritten},
                         {"bank_conflicts", Count.BankConflicts}};
  return llvm::formatv("{0:2}\n", JSON).str();
}

static Expected<Compilation> compile(WeftFunctionRef Function,
                                     const WeftCall &Call) {
  if (BoundCall Bound; Call.NumInputs) {
    if (Error Err = Bound.bind(Function, &Call))
      return Err;
    return Function->Callee.inspect(*Bound.On, Bound.arguments());
  }
  Expected<Device &> On = findDevice(*Function->Owner, deviceOf(Call),
                                     Call.Stream, Function->Architecture);
  if (!On)
    return On.takeError();
  Expected<SymbolValues> Symbols = namedSizes(Function->graph(), Call);
  if (!Symbols)
    return Symbols.takeError();
  return Function->Callee.inspect(*On, *Symbols);
}

static Expected<std::string> print(WeftFunctionRef Function,
                                   const WeftCall &Call, StringRef Stage) {
  if (Stage == "counters")
    return count(Function, Call);
  Expected<Compilation> Compiled = compile(Function, Call);
  return Compiled ? Compiled->emit(Stage) : Compiled.takeError();
}

Error plugin::emit(WeftFunctionRef Function, const WeftCall *Call,
                   const char *Stage, char **Text) {
  WEFT_REQUIRE(Stage);
  WEFT_REQUIRE(Text);
  if (Error Err = checkCall(Function, Call))
    return Err;
  Expected<std::string> Printed = print(Function, *Call, Stage);
  if (!Printed)
    return Printed.takeError();
  *Text = new char[Printed->size() + 1];
  std::copy_n(Printed->c_str(), Printed->size() + 1, *Text);
  return Error::success();
}
