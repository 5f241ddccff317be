//===- Check.cpp - Comparing a call with the interpreter ------------------===//
#include "Plugin.h"
#include "weft/Interpreter/Interpreter.h"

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
    G.Inputs.push_back({.Name = "in" + std::to_string(I), .Value = V});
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
  std::vector<DLTensor> Written(Call->Outputs,
                                Call->Outputs + Call->NumOutputs);
  std::deque<std::vector<int64_t>> Arrays;
  auto Keep = [&](DLTensor T) {
    T.shape = Arrays.emplace_back(T.shape, T.shape + T.ndim).data();
    T.strides = Arrays.emplace_back(T.strides, T.strides + T.ndim).data();
    Written.push_back(T);
  };
  if (Error Err = Bound.run(Function, Call, Keep))
    return Err;
  for (auto [Output, Declared] :
       llvm::zip_equal(Written, Function->graph().Outputs))
    if (Declared.Updates)
      Output = Call->Inputs[*Declared.Updates];
  auto Outputs = downloadAll(Owner, Written, Call->Stream);
  if (!Outputs)
    return Outputs.takeError();

  InterpreterOptions Options = {.EvaluateCustom =
                                    std::bind_front(evaluateCustom, Function)};
  // The interpreter's tensors are dense, so it cannot solve for a symbol that a
  // stride determines.
  if (Error Err =
          Function->Callee.sizesOf(Bound.arguments()).moveInto(Options.Symbols))
    return Err;
  Expected<Comparison> Result =
      compareWithInterpreter(Function->graph(), *Inputs, *Outputs, Options);
  if (!Result)
    return Result.takeError();
  if (Undecided)
    *Undecided = Result->Undecided;
  return Result->matches() ? Error::success()
                           : makeError(ErrorCode::Mismatch, Result->Mismatch);
}
