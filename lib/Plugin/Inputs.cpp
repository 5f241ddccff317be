//===- Inputs.cpp - Inputs made from their declarations -------------------===//
#include "Plugin.h"
#include "weft/Support/Limits.h"
#include "llvm/ADT/StringExtras.h"
#include <set>

using namespace weft;
using namespace weft::plugin;

DLDevice plugin::deviceOf(const WeftCall &Call) {
  return int(Call.Device.device_type) ? Call.Device : HostDevice;
}

Expected<SymbolValues> plugin::namedSizes(const Graph &G,
                                          const WeftCall &Call) {
  std::set<std::string> Known;
  if (Call.NumSizes)
    G.forEachSymbol([&](const Atom &A) { Known.insert(A.Name); });
  SymbolValues Symbols;
  for (const WeftSize &Size : ArrayRef(Call.Sizes, Call.NumSizes)) {
    if (!Known.contains(Size.Name))
      return invalidArgument(
          "'" + G.Name + "' has no size '" + Size.Name + "'" +
          (Known.empty() ? "" : "; it has " + llvm::join(Known, ", ")));
    if (Size.Value < 0 || Size.Value > limits::Elements)
      return invalidArgument(Twine("the size '") + Size.Name + "' cannot be " +
                             Twine(Size.Value));
    Symbols[Size.Name] = Size.Value;
  }
  return Symbols;
}

/// The values of all symbols, from the call's Sizes and its Inputs, if any.
static Expected<SymbolValues> sizesOfCall(WeftFunctionRef Function,
                                          const WeftCall &Call) {
  const Graph &G = Function->graph();
  Expected<SymbolValues> Symbols = namedSizes(G, Call);
  if (!Symbols || !Call.NumInputs)
    return Symbols;
  // Strides determine symbols only where the inputs are laid out as declared.
  if (BoundCall Bound; !llvm::errorToBool(Bound.bind(Function, &Call)))
    if (auto All = llvm::expectedToOptional(
            Function->Callee.sizesOf(Bound.arguments())))
      Symbols->merge(*All);
  std::vector<HostTensor> Shapes(Call.NumInputs);
  for (auto [I, Shape] : llvm::enumerate(Shapes)) {
    TensorRef Ref;
    if (Error Err = referTo(Call.Inputs[I], Ref))
      return Err;
    Shape.Type = Ref.Type;
    Shape.Extents.assign(Ref.extents());
  }
  return solveSymbols(G, Shapes, std::move(*Symbols));
}

Error DeclaredInputs::describe(WeftFunctionRef Function, const WeftCall &Call) {
  const Graph &G = Function->graph();
  if (Error Err = sizesOfCall(Function, Call).moveInto(Symbols))
    return Err;
  for (const Input &I : G.Inputs) {
    auto &Extents = Arrays.emplace_back(), &Strides = Arrays.emplace_back();
    if (Error Err =
            evaluateSizes(G[I.Value].Extents, Symbols).moveInto(Extents))
      return Err;
    if (Error Err = evaluateSizes(stridesOf(G, I), Symbols).moveInto(Strides))
      return Err;
    Views.push_back(plugin::describe(G[I.Value].Type, Extents, Strides,
                                     I.OnHost ? HostDevice : deviceOf(Call)));
  }
  return Error::success();
}

Expected<Tensors> DeclaredInputs::allocate(WeftFunctionRef Function,
                                           std::optional<uint64_t> Seed) const {
  Tensors Made;
  for (const DLTensor &Tensor : Views)
    if (Error Err = allocateTensor(Function->Owner, Tensor)
                        .moveInto(Made.emplace_back()))
      return Err;
  if (!Seed)
    return Made;

  // Drawing gigabytes takes seconds, so large inputs repeat. The period is a
  // prime, so that rows still differ.
  constexpr int64_t Period = 262'139;
  auto Values = randomInputs(Function->graph(), Symbols, *Seed, Period);
  if (!Values)
    return Values.takeError();
  for (auto [To, Drawn] : llvm::zip(Made, *Values)) {
    DLTensor From =
        plugin::describe(Drawn.Type, Drawn.Extents, /*Strides=*/{}, HostDevice);
    From.data = Drawn.Bytes.data();
    if (Error Err =
            Drawn.size() == Period
                ? fillTensor(*Function->Owner, To->dl_tensor, Drawn)
                : copyElements(*Function->Owner, To->dl_tensor, From, nullptr))
      return Err;
  }
  return Made;
}

Error plugin::createInputs(WeftFunctionRef Function, const WeftCall *Call,
                           uint64_t Seed, DLManagedTensor **Results) {
  if (Error Err = checkCall(Function, Call))
    return Err;
  WEFT_REQUIRE(Results || Function->InputNames.empty());
  DeclaredInputs Declared;
  if (Error Err = Declared.describe(Function, *Call))
    return Err;
  Expected<Tensors> Made = Declared.allocate(
      Function, Call->NumInputs ? std::nullopt : std::optional(Seed));
  if (!Made)
    return Made.takeError();
  for (size_t I = 0; I < Call->NumInputs; ++I)
    if (Error Err = copyElements(*Function->Owner, (*Made)[I]->dl_tensor,
                                 Call->Inputs[I], Call->Stream))
      return Err;
  for (OwnedTensor &Tensor : *Made)
    *Results++ = Tensor.release();
  return Error::success();
}
