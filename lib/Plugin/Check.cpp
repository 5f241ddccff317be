//===- Check.cpp - Comparing a call with the interpreter ------------------===//
#include "Plugin.h"
#include "weft/Interpreter/Interpreter.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using namespace weft::plugin;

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
    return invalidArgument(
        "a call that is intercepted has no results to check");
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
