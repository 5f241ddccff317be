//===- Plugin.h - What stands behind the C API ----------------------------===//
// Each entry point is written with llvm::Error. Plugin.cpp puts them in the
// table, and weft-c/Weft.h says what they do.
#ifndef WEFT_LIB_PLUGIN_PLUGIN_H
#define WEFT_LIB_PLUGIN_PLUGIN_H

#include "weft-c/Weft.h"
#include "weft/Interpreter/HostTensor.h"
#include "weft/Runtime/Function.h"
#include <deque>
#include <variant>

struct WeftOpaqueContext {
  std::shared_ptr<weft::Context> Shared;
};

struct WeftOpaqueFunction {
  std::shared_ptr<weft::Context> Owner;
  /// Of the simulator, and of stages printed without a GPU.
  std::string Architecture;
  weft::Function Callee;
  std::vector<const char *> InputNames = {};

  const weft::Graph &graph() const { return Callee.source().Function; }
};

struct WeftOpaqueCapture {
  std::shared_ptr<weft::Context> Owner;
  std::unique_ptr<weft::Capture> Work;
};

namespace weft::plugin {

constexpr DLDevice HostDevice = {kDLCPU, 0};

/// Returns from an entry point if the host has left out \p Pointer.
#define WEFT_REQUIRE(Pointer)                                                  \
  if (!(Pointer))                                                              \
  return invalidArgument(#Pointer " is null")

template <typename T> Error checkStruct(const T *Struct, const char *Name) {
  if (Struct && Struct->StructSize >= sizeof(T))
    return Error::success();
  return invalidArgument(Twine(Name) +
                         " is null, or its StructSize is not set");
}

/// An option's name, and where its value goes.
struct OptionSlot {
  StringRef Name;
  std::variant<bool *, unsigned *, uint64_t *, std::string *> Value;
};
Error readOptions(const WeftOption *Options, size_t NumOptions,
                  ArrayRef<OptionSlot> Slots);
Expected<Device &> findDevice(Context &Owner, DLDevice Where, Stream Queue,
                              StringRef Architecture = "sm_90");

// Graphs.cpp
Module moduleOf(WeftGraphRef Graph);
void releaseGraph(WeftGraphRef Graph);
Error parseGraph(const char *Text, size_t Size, WeftGraphRef *Graph);
Error createGraph(const char *Name, WeftGraphRef *Graph);
Error addInput(WeftGraphRef Graph, const char *Name, DLDataType Type,
               const WeftArgument *Attributes, size_t NumAttributes,
               WeftArgument *Result);
Error addOp(WeftGraphRef Graph, const char *Name, const WeftArgument *Arguments,
            size_t NumArguments, WeftArgument *Result);
Error addOutput(WeftGraphRef Graph, const WeftArgument *Tensor);
Error addCommand(WeftGraphRef Graph, const char *Name,
                 const WeftArgument *Arguments, size_t NumArguments,
                 WeftArgument *Result);
Error defineOp(WeftGraphRef Graph, const char *Name, const char *IR);
Error setName(WeftGraphRef Graph, const WeftArgument *Tensor, const char *Name);
Error setSourceLine(WeftGraphRef Graph, const char *File, uint32_t Line);

// Tensors.cpp
struct TensorDeleter {
  void operator()(DLManagedTensor *T) const { T->deleter(T); }
};
using OwnedTensor = std::unique_ptr<DLManagedTensor, TensorDeleter>;
using Tensors = std::vector<OwnedTensor>;

Expected<DType> typeOf(DLDataType Type);
/// The device whose kernels reach memory at \p Where.
inline DLDevice accessorOf(DLDevice Where) {
  if (Where.device_type == kDLCPU || Where.device_type == kDLCUDAHost)
    return HostDevice;
  return Where.device_type == kDLCUDAManaged
             ? DLDevice{kDLCUDA, Where.device_id}
             : Where;
}
inline bool isSameDevice(DLDevice A, DLDevice B) {
  return A.device_type == B.device_type && A.device_id == B.device_id;
}
Error referTo(const DLTensor &Tensor, TensorRef &Result);
/// A tensor without data, which borrows the arrays.
DLTensor describe(DType Type, ArrayRef<int64_t> Extents,
                  ArrayRef<int64_t> Strides, DLDevice Where);
Expected<OwnedTensor> allocateTensor(std::shared_ptr<Context> Owner,
                                     const DLTensor &Like);
Expected<HostTensor> download(Context &Owner, const DLTensor &From,
                              Stream Queue);
/// Repeats \p Values over all the memory that \p To spans.
Error fillTensor(Context &Owner, const DLTensor &To, const HostTensor &Values);
Error copyElements(Context &Owner, const DLTensor &To, const DLTensor &From,
                   Stream Queue);

// Safetensors.cpp
Error openSafetensors(const char *Path, WeftSafetensorsRef *File);
Error parseSafetensors(const void *Data, size_t Size, WeftSafetensorsRef *File);
void releaseSafetensors(WeftSafetensorsRef File);
Error listTensors(WeftSafetensorsRef File, const char *const **Names,
                  size_t *NumNames);
Error findTensor(WeftSafetensorsRef File, const char *Name,
                 DLManagedTensor **Tensor);
Error writeSafetensors(WeftContextRef Context, const char *const *Names,
                       const DLTensor *Tensors, size_t NumTensors,
                       WeftWriteCallback Write, void *User);

// Calls.cpp
/// A WeftCall in the runtime's terms. Calls of usual size stay off the heap.
struct BoundCall {
  SmallVector<TensorRef, 64> Inputs, Outputs;
  SmallVector<int64_t, 16> Sizes;
  DLDevice Where = HostDevice;
  Device *On = nullptr;

  /// Checks and converts \p Call, and finds its device.
  Error bind(WeftFunctionRef Function, const WeftCall *Call);
  Arguments arguments() const { return {Inputs, Outputs, Sizes}; }
  /// Makes the call. \p Observe is shown each output that the call does not
  /// give, whose shape and strides it may only borrow.
  Error run(WeftFunctionRef Function, const WeftCall *Call,
            llvm::function_ref<void(DLTensor)> Observe = {}) const;
};
Error checkCall(WeftFunctionRef Function, const WeftCall *Call);
Error createFunction(WeftContextRef Context, WeftGraphRef Graph,
                     const WeftOption *Options, size_t NumOptions,
                     WeftFunctionRef *Function);
Error describeFunction(WeftFunctionRef Function, WeftFunctionInfo *Info);
Error call(WeftFunctionRef Function, const WeftCall *Call);
Error prepare(WeftFunctionRef Function, const WeftCall *Call,
              size_t *WorkspaceBytes);

// Inputs.cpp
/// The inputs that a function declares, without data, for the sizes of a call.
struct DeclaredInputs {
  SymbolValues Symbols;
  std::vector<DLTensor> Views;
  std::deque<SmallVector<int64_t, 4>> Arrays;

  Error describe(WeftFunctionRef Function, const WeftCall &Call);
  /// Memory for each of the Views. With a \p Seed, it holds random values.
  Expected<Tensors> allocate(WeftFunctionRef Function,
                             std::optional<uint64_t> Seed) const;
};
DLDevice deviceOf(const WeftCall &Call);
/// The call's Sizes, each of which must name a symbol of \p G.
Expected<SymbolValues> namedSizes(const Graph &G, const WeftCall &Call);
Error createInputs(WeftFunctionRef Function, const WeftCall *Call,
                   uint64_t Seed, DLManagedTensor **Results);

// Check.cpp
Error check(WeftFunctionRef Function, const WeftCall *Call,
            uint64_t *Undecided);

// Emit.cpp
Error emit(WeftFunctionRef Function, const WeftCall *Call, const char *Stage,
           char **Text);
} // namespace weft::plugin

#endif // WEFT_LIB_PLUGIN_PLUGIN_H
