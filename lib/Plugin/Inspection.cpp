//===- Inspection.cpp - Printed stages, test inputs and checks ------------===//
#include "Plugin.h"
#include "weft/Trace/Interpreter.h"
#include "weft/Trace/Limits.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
#include <set>

using namespace weft;
using namespace weft::plugin;

static DLDevice deviceOf(const WeftCall &Call) {
  return int(Call.Device.device_type) ? Call.Device : HostDevice;
}

/// The call's Sizes, each of which must name a symbol of \p G.
static Expected<SymbolValues> namedSizes(const Graph &G, const WeftCall &Call) {
  std::set<std::string> Known;
  if (Call.NumSizes)
    G.mapExprs([&](const Expr &E) {
      E.mentions([&](const Atom &A) { return Known.insert(A.Name), false; });
      return E;
    });
  SymbolValues Symbols;
  for (const WeftSize &Size : ArrayRef(Call.Sizes, Call.NumSizes)) {
    if (!Known.contains(Size.Name))
      return invalid(
          "'" + G.Name + "' has no size '" + Size.Name + "'" +
          (Known.empty() ? "" : "; it has " + llvm::join(Known, ", ")));
    if (Size.Value < 0 || Size.Value > limits::Elements)
      return invalid(Twine("the size '") + Size.Name + "' cannot be " +
                     Twine(Size.Value));
    Symbols[Size.Name] = Size.Value;
  }
  return Symbols;
}

/// The values of all symbols, from the call's Sizes and its Inputs, if any.
static Expected<SymbolValues> sizesOfCall(const Graph &G,
                                          const WeftCall &Call) {
  Expected<SymbolValues> Symbols = namedSizes(G, Call);
  if (!Symbols || !Call.NumInputs)
    return Symbols;
  std::vector<HostTensor> Shapes(Call.NumInputs);
  for (auto [I, Shape] : llvm::enumerate(Shapes)) {
    TensorRef Ref;
    if (Error Err = referTo(Call.Inputs[I], Ref))
      return Err;
    Shape.Type = Ref.Type;
    Shape.Extents.assign(Ref.Extents, Ref.Extents + Ref.Rank);
  }
  return solveSymbols(G, Shapes, std::move(*Symbols));
}

Error DeclaredInputs::describe(const Graph &G, const WeftCall &Call) {
  Expected<SymbolValues> Symbols = sizesOfCall(G, Call);
  if (!Symbols)
    return Symbols.takeError();
  for (const Input &I : G.Inputs) {
    auto &Extents = Arrays.emplace_back(), &Strides = Arrays.emplace_back();
    if (Error Err =
            evaluateSizes(G[I.Value].Extents, *Symbols).moveInto(Extents))
      return Err;
    if (Error Err = evaluateSizes(stridesOf(G, I), *Symbols).moveInto(Strides))
      return Err;
    Tensors.push_back(plugin::describe(G[I.Value].Type, Extents, Strides,
                                       I.OnHost ? HostDevice : deviceOf(Call)));
  }
  return Error::success();
}

using Tensors = std::vector<OwnedTensor>;

static Expected<Tensors> allocateAll(WeftFunctionRef Function,
                                     ArrayRef<DLTensor> Like) {
  Tensors Made;
  for (const DLTensor &Tensor : Like)
    if (Error Err = allocateTensor(Function->Owner, Tensor)
                        .moveInto(Made.emplace_back()))
      return Err;
  return Made;
}

static Error fillRandomly(WeftFunctionRef Function, const Tensors &Inputs,
                          const WeftCall &Call, uint64_t Seed) {
  Expected<SymbolValues> Symbols = sizesOfCall(Function->graph(), Call);
  if (!Symbols)
    return Symbols.takeError();
  // Drawing gigabytes takes seconds, so large inputs repeat. The period is a
  // prime, so that rows still differ.
  constexpr int64_t Period = 262'139;
  auto Values = randomInputs(Function->graph(), *Symbols, Seed, Period);
  if (!Values)
    return Values.takeError();
  for (auto [To, Drawn] : llvm::zip(Inputs, *Values)) {
    DLTensor From = describe(Drawn.Type, Drawn.Extents, {}, HostDevice);
    From.strides = nullptr;
    From.data = Drawn.Bytes.data();
    if (Error Err =
            Drawn.size() == Period
                ? fillTensor(*Function->Owner, To->dl_tensor, Drawn)
                : copyElements(*Function->Owner, To->dl_tensor, From, nullptr))
      return Err;
  }
  return Error::success();
}

Error plugin::createInputs(WeftFunctionRef Function, const WeftCall *Call,
                           uint64_t Seed, DLManagedTensor **Results) {
  if (Error Err = checkCall(Function, Call))
    return Err;
  WEFT_REQUIRE(Results || Function->InputNames.empty());
  DeclaredInputs Declared;
  if (Error Err = Declared.describe(Function->graph(), *Call))
    return Err;
  Expected<Tensors> Made = allocateAll(Function, Declared.Tensors);
  if (!Made)
    return Made.takeError();
  if (!Call->NumInputs)
    if (Error Err = fillRandomly(Function, *Made, *Call, Seed))
      return Err;
  for (size_t I = 0; I < Call->NumInputs; ++I)
    if (Error Err = copyElements(*Function->Owner, (*Made)[I]->dl_tensor,
                                 Call->Inputs[I], Call->Stream))
      return Err;
  for (OwnedTensor &Tensor : *Made)
    *Results++ = Tensor.release();
  return Error::success();
}

/// A custom op has no meaning but its IR, so the simulator runs it alone.
static Expected<HostTensor> evaluateCustom(WeftFunctionRef Function,
                                           const CustomOp &Custom,
                                           ArrayRef<HostTensor> Operands,
                                           DType Type) {
  HostTensor Result(Type, Operands[0].Extents);
  int64_t Size = Result.size();
  auto Flat = [&](const HostTensor &T) {
    return TensorRef{const_cast<uint8_t *>(T.Bytes.data()), &Size, nullptr, 1,
                     T.Type};
  };
  Module M;
  Graph &G = M.Function;
  G.CustomOps = {Custom};
  Node Applied = {.Opcode = Op::Custom, .Type = Type, .Extents = {Size}};
  std::vector<TensorRef> Inputs;
  for (auto [I, Operand] : llvm::enumerate(Operands)) {
    ValueId V = G.add({.Opcode = Op::Input,
                       .Type = Operand.Type,
                       .Extents = {Size},
                       .Bits = I});
    G.Inputs.push_back({.Name = "in" + llvm::utostr(I), .Value = V});
    Applied.Operands.push_back(V);
    Inputs.push_back(Flat(Operand));
  }
  G.Outputs.push_back({.Value = G.add(Applied)});
  Expected<Device &> On = Function->Owner->simulator(Function->Architecture);
  if (!On)
    return On.takeError();
  if (Error Err = weft::Function(Function->Owner, std::move(M))
                      .call(*On, {Inputs, Flat(Result)}, {}))
    return Err;
  return Result;
}

namespace {
/// Stands between a call and the host's callbacks, to learn where the outputs
/// are.
struct Observer {
  const WeftCall &Host;
  std::vector<DLTensor> Outputs;
  std::deque<std::vector<int64_t>> Arrays = {};

  static Observer &of(void *User) { return *static_cast<Observer *>(User); }
  int64_t *keep(const int64_t *Array, int Size) {
    return Arrays.emplace_back(Array, Array + Size).data();
  }
  WeftCall observed() {
    WeftCall Call = Host;
    Call.User = this;
    if (Host.AllocateOutput)
      Call.AllocateOutput = [](void *User, size_t Index,
                               const WeftOutput *Output) {
        Observer &Self = of(User);
        void *Memory = Self.Host.AllocateOutput(Self.Host.User, Index, Output);
        DLTensor &Seen = Self.Outputs.emplace_back(Output->Tensor);
        Seen.shape = Self.keep(Seen.shape, Seen.ndim);
        Seen.strides = Self.keep(Seen.strides, Seen.ndim);
        if (Output->Input < 0)
          Seen.data = Memory;
        return Memory;
      };
    if (Host.Allocate)
      Call.Allocate = [](void *User, size_t Bytes) {
        return of(User).Host.Allocate(of(User).Host.User, Bytes);
      };
    if (Host.Free)
      Call.Free = [](void *User, void *Memory) {
        of(User).Host.Free(of(User).Host.User, Memory);
      };
    return Call;
  }
};
} // namespace

static Expected<std::vector<HostTensor>>
downloadAll(Context &Owner, ArrayRef<DLTensor> From, Stream Queue) {
  std::vector<HostTensor> Values;
  for (const DLTensor &Tensor : From)
    if (Error Err =
            download(Owner, Tensor, Queue).moveInto(Values.emplace_back()))
      return Err;
  return Values;
}

Error plugin::check(WeftFunctionRef Function, const WeftCall *Call,
                    uint64_t *Undecided) {
  BoundCall Bound;
  if (Error Err = Bound.bind(Function, Call))
    return Err;
  if (Call->Intercept)
    return invalid("a call that is intercepted has no results to check");
  Context &Owner = *Function->Owner;
  // The call may update its inputs, so they are read first.
  auto Inputs =
      downloadAll(Owner, {Call->Inputs, Call->NumInputs}, Call->Stream);
  if (!Inputs)
    return Inputs.takeError();
  Observer Seen = {*Call, {Call->Outputs, Call->Outputs + Call->NumOutputs}};
  WeftCall Observed = Seen.observed();
  if (Error Err = call(Function, &Observed))
    return Err;
  Seen.Outputs.resize(Function->graph().Outputs.size());
  for (auto [Output, Declared] :
       llvm::zip(Seen.Outputs, Function->graph().Outputs))
    if (Declared.Updates)
      Output = Call->Inputs[*Declared.Updates];
  auto Outputs = downloadAll(Owner, Seen.Outputs, Call->Stream);
  if (!Outputs)
    return Outputs.takeError();

  InterpreterOptions Options = {.EvaluateCustom =
                                    std::bind_front(evaluateCustom, Function)};
  for (auto [Symbol, Value] :
       llvm::zip(Function->Callee.freeSymbols(), Bound.Sizes))
    Options.Symbols[Symbol] = Value;
  Expected<Comparison> Result =
      compareWithInterpreter(Function->graph(), *Inputs, *Outputs, Options);
  if (!Result)
    return Result.takeError();
  if (Undecided)
    *Undecided = Result->Undecided;
  return Result->matches() ? Error::success()
                           : makeError(ErrorCode::Mismatch, Result->Mismatch);
}

/// Runs the function on the simulator, with random inputs like the call's.
static Expected<std::string> count(WeftFunctionRef Function,
                                   const WeftCall &Like) {
  DeclaredInputs Declared;
  if (Error Err = Declared.describe(Function->graph(), Like))
    return Err;
  std::vector<DLTensor> Views = Declared.Tensors;
  std::copy_n(Like.Inputs, Like.NumInputs, Views.begin());
  for (DLTensor &View : Views)
    View.device = HostDevice;
  Expected<Tensors> Inputs = allocateAll(Function, Views);
  if (!Inputs)
    return Inputs.takeError();
  if (Error Err = fillRandomly(Function, *Inputs, Like, /*Seed=*/0))
    return Err;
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
  Expected<Device &> On = Function->Owner->simulator(Function->Architecture);
  if (!On)
    return On.takeError();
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
          *On, Bound.arguments(),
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
  BoundCall Bound;
  Bound.Where = deviceOf(Call);
  if (Call.NumInputs)
    if (Error Err = Bound.bind(Function, &Call))
      return Err;
  Expected<Device &> On =
      findDevice(*Function->Owner, Bound.Where, Function->Architecture);
  if (!On)
    return On.takeError();
  CompileOptions Options = Function->Options;
  Options.LibraryMatmul =
      Options.LibraryMatmul &&
      llvm::any_of(llvm::seq(Function->graph().size()),
                   [&](ValueId V) {
                     return Function->graph()[V].Opcode == Op::Matmul;
                   }) &&
      On->hasMatmul();
  if (Call.NumInputs)
    return Function->Callee.inspect(On->target(), Bound.arguments(),
                                    Options.LibraryMatmul);
  Expected<SymbolValues> Symbols = namedSizes(Function->graph(), Call);
  if (!Symbols)
    return Symbols.takeError();
  return Compilation::create(Function->Callee.source(), *Symbols, On->target(),
                             Options);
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
