//===- weft/Embed/Handles.h - C++ owners of the C API's handles -----------===//
#ifndef WEFT_EMBED_HANDLES_H
#define WEFT_EMBED_HANDLES_H

#include "weft-c/Weft.h"
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace weft {
inline namespace v1 {
inline const WeftPluginInfo &api() { return *weftGetPluginInfo(); }

/// Success or a failure. It converts to true if it is a failure.
class [[nodiscard]] Error {
public:
  Error() = default;
  /// Takes over what a function of the C API returned.
  Error(WeftError *Raw) {
    if (!Raw)
      return;
    *this = Error(Raw->Code, Raw->Message, Raw->Line, Raw->Column);
    api().ReleaseError(Raw);
  }
  Error(int Code, std::string Message, unsigned Line = 0, unsigned Column = 0)
      : Code(Code), Line(Line), Column(Column), Message(std::move(Message)) {}

  explicit operator bool() const { return Code != 0; }
  /// Such as WeftErrorInvalidProgram.
  int code() const { return Code; }
  const std::string &message() const { return Message; }
  /// In the parsed text, from 1; else 0.
  unsigned line() const { return Line; }
  unsigned column() const { return Column; }

private:
  int Code = 0;
  unsigned Line = 0, Column = 0;
  std::string Message;
};

/// A value, or why there is none. It converts to true if there is one.
template <typename T> class [[nodiscard]] Expected {
public:
  Expected(T Result) : Result(std::move(Result)) {}
  Expected(Error Failure) : Failure(std::move(Failure)) {}

  explicit operator bool() const { return Result.has_value(); }
  T &operator*() & { return *Result; }
  const T &operator*() const & { return *Result; }
  T operator*() && { return std::move(*Result); }
  T *operator->() { return &*Result; }
  const T *operator->() const { return &*Result; }
  const Error &error() const { return Failure; }

private:
  std::optional<T> Result;
  Error Failure;
};

/// For small programs: prints the message of a failure and exits with 1.
inline void exitOnError(const Error &Err) {
  if (!Err)
    return;
  std::fprintf(stderr, "error: %s\n", Err.message().c_str());
  std::exit(1);
}
template <typename T> T exitOnError(Expected<T> Result) {
  exitOnError(Result.error());
  return *std::move(Result);
}

/// Borrows consecutive elements, usually until the end of the statement.
template <typename T> struct Span {
  const T *Data = nullptr;
  size_t Size = 0;

  Span() = default;
  Span(const std::vector<T> &Items) : Data(Items.data()), Size(Items.size()) {}
  Span(const std::initializer_list<T> &Items)
      : Data(std::data(Items)), Size(Items.size()) {}
  template <size_t N> Span(const T (&Items)[N]) : Data(Items), Size(N) {}
  static Span of(const T *Data, size_t Size) {
    Span Result;
    Result.Data = Data;
    Result.Size = Size;
    return Result;
  }
  const T *begin() const { return Data; }
  const T *end() const { return Data + Size; }
};

/// DLPack's type code and bits, in one number.
enum class DType : uint16_t {
  Bool = WeftDLBool << 8 | 8,
  I8 = kDLInt << 8 | 8,
  I16 = kDLInt << 8 | 16,
  I32 = kDLInt << 8 | 32,
  I64 = kDLInt << 8 | 64,
  U8 = kDLUInt << 8 | 8,
  U16 = kDLUInt << 8 | 16,
  U32 = kDLUInt << 8 | 32,
  U64 = kDLUInt << 8 | 64,
  F8E4M3 = WeftDLFloat8E4M3 << 8 | 8,
  F8E5M2 = WeftDLFloat8E5M2 << 8 | 8,
  F16 = kDLFloat << 8 | 16,
  BF16 = kDLBfloat << 8 | 16,
  F32 = kDLFloat << 8 | 32,
  F64 = kDLFloat << 8 | 64
};
constexpr DLDataType toDLPack(DType Type) {
  return {uint8_t(uint16_t(Type) >> 8), uint8_t(Type), 1};
}
constexpr DType fromDLPack(DLDataType Type) {
  return DType(Type.code << 8 | Type.bits);
}

/// Tensors in host memory run on the simulator.
constexpr DLDevice Host = {kDLCPU, 0};
constexpr DLDevice gpu(int Ordinal = 0) { return {kDLCUDA, Ordinal}; }

/// A DLTensor that owns its shape and strides, and may share in its memory.
class Array : public DLTensor {
public:
  /// Borrows the memory of \p Tensor, or has \p Owner keep it alive.
  explicit Array(const DLTensor &Tensor, std::shared_ptr<void> Owner = nullptr)
      : DLTensor(Tensor), Owner(std::move(Owner)),
        Layout(std::make_shared<std::vector<int64_t>>(shape, shape + ndim)) {
    if (strides)
      Layout->insert(Layout->end(), strides, strides + ndim);
    shape = Layout->data();
    strides = strides ? shape + ndim : nullptr;
  }
  /// Takes over \p Tensor.
  explicit Array(DLManagedTensor *Tensor)
      : Array(Tensor->dl_tensor,
              std::shared_ptr<DLManagedTensor>(Tensor, [](DLManagedTensor *T) {
                if (T->deleter)
                  T->deleter(T);
              })) {}
  /// Borrows row-major memory. Without any, it serves where only shapes count.
  Array(DType Type, std::vector<int64_t> Shape, void *Data = nullptr,
        DLDevice Device = Host)
      : Array(DLTensor{Data, Device, int(Shape.size()), toDLPack(Type),
                       Shape.data(), nullptr, 0}) {}

  template <typename T> T *as() const {
    return reinterpret_cast<T *>(static_cast<char *>(data) + byte_offset);
  }
  std::vector<int64_t> extents() const { return {shape, shape + ndim}; }
  int64_t size() const {
    int64_t Elements = 1;
    for (int Axis = 0; Axis < ndim; ++Axis)
      Elements *= shape[Axis];
    return Elements;
  }
  int64_t bytes() const { return size() * (dtype.bits / 8); }

private:
  std::shared_ptr<void> Owner;
  std::shared_ptr<std::vector<int64_t>> Layout;
};

/// The descriptions of \p Arrays, side by side as a Call needs them.
inline std::vector<DLTensor> views(const std::vector<Array> &Arrays) {
  return {Arrays.begin(), Arrays.end()};
}

/// Such as {{"strict", "1"}}. docs/embedding.md lists them.
using Options = std::vector<std::pair<std::string, std::string>>;

namespace detail {
inline std::vector<WeftOption> lower(const Options &Given) {
  std::vector<WeftOption> Raw;
  for (const auto &[Name, Value] : Given)
    Raw.push_back({Name.c_str(), Value.c_str()});
  return Raw;
}

/// A zeroed struct of the C API, with its size set.
template <typename T> T sized() {
  T Struct = {};
  Struct.StructSize = sizeof(T);
  return Struct;
}
} // namespace detail

/// Devices, caches and a log. Copies share them.
class Context {
public:
  /// With the default options, which cannot fail.
  Context() : Context(*create({})) {}
  /// \p User must outlive all that is made from the context.
  static Expected<Context> create(const Options &Given,
                                  WeftLogCallback Log = nullptr,
                                  void *User = nullptr) {
    WeftContextRef Raw;
    if (Error Err = api().CreateContext(detail::lower(Given).data(),
                                        Given.size(), Log, User, &Raw))
      return Err;
    return Context(Raw);
  }
  WeftContextRef get() const { return Handle.get(); }

  Expected<WeftDeviceInfo> describe(DLDevice Device) const {
    auto Info = detail::sized<WeftDeviceInfo>();
    if (Error Err = api().DescribeDevice(get(), Device, &Info))
      return Err;
    return Info;
  }
  /// The first GPU if there is one, else the simulator.
  DLDevice bestDevice() const { return describe(gpu()) ? gpu() : Host; }
  WeftCacheInfo cache() const {
    auto Info = detail::sized<WeftCacheInfo>();
    api().ReleaseError(api().DescribeCache(get(), &Info));
    return Info;
  }
  Error wait(DLDevice Device, void *Stream = nullptr) const {
    return api().Wait(get(), Device, Stream);
  }

  /// A stream for hosts without one. Its get() is what calls take.
  Expected<std::shared_ptr<void>> createStream(DLDevice Device) const {
    void *Raw;
    if (Error Err = api().CreateStream(get(), Device, &Raw))
      return Err;
    return std::shared_ptr<void>(Raw, [Owner = Handle, Device](void *Stream) {
      api().ReleaseStream(Owner.get(), Device, Stream);
    });
  }

  /// Uninitialised memory with the device, type and layout of \p Like.
  Expected<Array> allocate(const DLTensor &Like) const {
    DLManagedTensor *Made;
    if (Error Err = api().CreateTensor(get(), &Like, &Made))
      return Err;
    return Array(Made);
  }
  /// A row-major copy of \p From on \p Device.
  Expected<Array> copy(const DLTensor &From, DLDevice Device,
                       void *Stream = nullptr) const {
    DLTensor Like = From;
    Like.device = Device;
    Like.strides = nullptr;
    Expected<Array> To = allocate(Like);
    if (!To)
      return To;
    if (Error Err = copyInto(*To, From, Stream))
      return Err;
    return To;
  }
  /// Copies between tensors of one type and shape, in any layouts and on any
  /// devices.
  Error copyInto(const DLTensor &To, const DLTensor &From,
                 void *Stream = nullptr) const {
    return api().CopyTensor(get(), &To, &From, Stream);
  }

private:
  explicit Context(WeftContextRef Raw) : Handle(Raw, api().ReleaseContext) {}
  std::shared_ptr<WeftOpaqueContext> Handle;
};

/// Work in a CUDA graph, which one launch replays. Copies share it. One thread
/// at a time.
class Capture {
public:
  /// Enqueues calls on the stream that it is given.
  using Work = std::function<Error(void *Stream)>;

  /// Captures \p Enqueue, and runs none of it. The simulator instead calls it
  /// at each replay. The functions and tensors that it uses must outlive those.
  static Expected<Capture> create(const Context &Owner, DLDevice Device,
                                  Work Enqueue) {
    auto Self = std::make_shared<State>();
    Self->Enqueue = std::move(Enqueue);
    // A host cannot make a WeftError, so a failure waits in the state.
    auto Run = [](void *User, void *Stream) -> WeftError * {
      State &S = *static_cast<State *>(User);
      S.Failure = S.Enqueue(Stream);
      return nullptr;
    };
    if (Error Err = Self->firstOf(api().CreateCapture(Owner.get(), Device, Run,
                                                      Self.get(), &Self->Raw)))
      return Err;
    return Capture(std::move(Self));
  }
  /// Enqueues the work, and does not wait.
  Error replay(void *Stream = nullptr) const {
    return Self->firstOf(api().Replay(Self->Raw, Stream));
  }

private:
  struct State {
    Work Enqueue;
    Error Failure;
    WeftCaptureRef Raw = nullptr;

    ~State() { api().ReleaseCapture(Raw); }
    Error firstOf(Error Later) {
      return Failure ? std::exchange(Failure, {}) : std::move(Later);
    }
  };
  explicit Capture(std::shared_ptr<State> Self) : Self(std::move(Self)) {}
  std::shared_ptr<State> Self;
};

/// A WeftCall that is ready to use. It borrows what it is given.
struct Call : WeftCall {
  Call(Span<DLTensor> In = {}, Span<DLTensor> Out = {}, void *Queue = nullptr)
      : WeftCall(detail::sized<WeftCall>()) {
    Inputs = In.Data;
    NumInputs = In.Size;
    Outputs = Out.Data;
    NumOutputs = Out.Size;
    Stream = Queue;
  }
  Call &on(DLDevice Where) {
    Device = Where;
    return *this;
  }
  Call &with(Span<WeftSize> Values) {
    Sizes = Values.Data;
    NumSizes = Values.Size;
    return *this;
  }
};

/// Whether timed calls find their tensors in the L2 cache.
enum class L2 { Cold, Warm };

/// A program and its specialisations. Copies share them. Thread-safe.
class Function {
public:
  static Expected<Function> create(const Context &Owner, WeftGraphRef Graph,
                                   const Options &Given = {}) {
    WeftFunctionRef Raw;
    if (Error Err = api().CreateFunction(Owner.get(), Graph,
                                         detail::lower(Given).data(),
                                         Given.size(), &Raw))
      return Err;
    return Function(Owner, Raw);
  }
  /// From the text format.
  static Expected<Function> parse(const Context &Owner, std::string_view Text,
                                  const Options &Given = {}) {
    WeftGraphRef Graph;
    if (Error Err = api().ParseGraph(Text.data(), Text.size(), &Graph))
      return Err;
    Expected<Function> Made = create(Owner, Graph, Given);
    api().ReleaseGraph(Graph);
    return Made;
  }
  WeftFunctionRef get() const { return Handle.get(); }
  const Context &context() const { return Owner; }
  WeftFunctionInfo describe() const {
    auto Info = detail::sized<WeftFunctionInfo>();
    api().ReleaseError(api().DescribeFunction(get(), &Info));
    return Info;
  }

  /// Enqueues the program, with the host's own outputs or allocator.
  Error call(const Call &C) const { return api().Call(get(), &C); }
  /// Enqueues the program, and allocates its outputs.
  Expected<std::vector<Array>> run(const Call &C) const {
    return withOutputs(C, [&](const Call &Full) { return call(Full); });
  }
  /// Runs the program and compares its outputs with the interpreter's.
  Expected<std::vector<Array>> check(const Call &C,
                                     uint64_t *Undecided = nullptr) const {
    return withOutputs(C, [&](const Call &Full) {
      return Error(api().Check(get(), &Full, Undecided));
    });
  }

  struct Plan {
    /// They have no memory, unless they lie in an input.
    std::vector<Array> Outputs;
    /// For each, the input that it updates or is a view of, or -1.
    std::vector<int64_t> Aliases;
    size_t WorkspaceBytes = 0;
  };
  /// Compiles ahead for the call's shapes or else the declared ones, and
  /// infers the outputs.
  Expected<Plan> prepare(Call C) const {
    Plan Result;
    C.User = &Result;
    C.AllocateOutput = [](void *User, size_t,
                          const WeftOutput *Output) -> void * {
      static_cast<Plan *>(User)->Outputs.emplace_back(Output->Tensor);
      static_cast<Plan *>(User)->Aliases.push_back(Output->Input);
      return nullptr;
    };
    if (Error Err = api().Prepare(get(), &C, &Result.WorkspaceBytes))
      return Err;
    return Result;
  }

  /// A stage of weft-opt, for the call's shapes or else the declared ones.
  Expected<std::string> emit(const char *Stage, const Call &C = {}) const {
    char *Text;
    if (Error Err = api().Emit(get(), &C, Stage, &Text))
      return Err;
    std::string Result = Text;
    api().ReleaseText(Text);
    return Result;
  }

  /// Inputs as declared, on the call's Device: copies of its Inputs, or random.
  Expected<std::vector<Array>> createInputs(const Call &C,
                                            uint64_t Seed = 0) const {
    std::vector<DLManagedTensor *> Made(describe().NumInputs);
    if (Error Err = api().CreateInputs(get(), &C, Seed, Made.data()))
      return Err;
    return std::vector<Array>(Made.begin(), Made.end());
  }

  /// The device's seconds for one call, from replays of a CUDA graph whose
  /// calls take turns on copies of the inputs.
  Expected<double> time(const Call &C, L2 Cache = L2::Cold) const;

private:
  Function(Context Owner, WeftFunctionRef Raw)
      : Owner(std::move(Owner)), Handle(Raw, api().ReleaseFunction) {}

  /// \p C with its results in \p Outputs, and without the host's callbacks,
  /// which would get the wrong User.
  static Call into(Call C, std::vector<Array> &Outputs) {
    C.User = &Outputs;
    C.AllocateOutput = [](void *User, size_t Index, const WeftOutput *) {
      return (*static_cast<std::vector<Array> *>(User))[Index].data;
    };
    C.Allocate = nullptr;
    C.Free = nullptr;
    C.Intercept = nullptr;
    return C;
  }
  template <typename ActionTy>
  Expected<std::vector<Array>> withOutputs(Call C, ActionTy Action) const {
    Expected<Plan> Ready = prepare(C);
    if (!Ready)
      return Ready.error();
    for (size_t I = 0; I < Ready->Outputs.size(); ++I) {
      if (C.NumOutputs) {
        Ready->Outputs[I] = Array(C.Outputs[I]);
      } else if (Ready->Aliases[I] < 0) {
        Expected<Array> Memory = Owner.allocate(Ready->Outputs[I]);
        if (!Memory)
          return Memory.error();
        Ready->Outputs[I] = *Memory;
      }
    }
    if (Error Err = Action(into(C, Ready->Outputs)))
      return Err;
    return std::move(Ready->Outputs);
  }

  Context Owner;
  std::shared_ptr<WeftOpaqueFunction> Handle;
};

inline Expected<double> Function::time(const Call &C, L2 Cache) const {
  Expected<Plan> Ready = prepare(C);
  if (!Ready)
    return Ready.error();
  DLDevice Device = Ready->Outputs[0].device;
  // A workspace of its own keeps allocations out of the graph.
  Expected<Array> Workspace = Owner.allocate(
      Array(DType::U8, {int64_t(Ready->WorkspaceBytes)}, nullptr, Device));
  if (!Workspace)
    return Workspace.error();
  int64_t Bytes = 1;
  for (size_t I = 0; I < C.NumInputs; ++I)
    Bytes += Array(C.Inputs[I]).bytes();
  for (size_t I = 0; I < Ready->Outputs.size(); ++I)
    Bytes += Ready->Aliases[I] < 0 ? Ready->Outputs[I].bytes() : 0;
  int64_t Evicting = 2 * int64_t(Owner.describe(Device)->L2Bytes) / Bytes + 1;
  bool IsGPU = Device.device_type == kDLCUDA;
  size_t Copies =
      IsGPU && Cache == L2::Cold ? std::clamp<int64_t>(Evicting, 2, 2000) : 1;

  struct Work {
    WeftFunctionRef Callee;
    Call Base;
    size_t Calls;
    std::vector<std::vector<DLTensor>> Inputs;
    std::vector<std::vector<Array>> Outputs;
  } Turns = {get(), C, IsGPU ? (9 / Copies + 1) * Copies : 1, {}, {}};
  Turns.Base.Workspace = Workspace->data;
  Turns.Base.WorkspaceBytes = Ready->WorkspaceBytes;
  Turns.Base.NumOutputs = 0;
  std::vector<Array> Alive;
  while (Turns.Inputs.size() < Copies) {
    std::vector<DLTensor> &Inputs = Turns.Inputs.emplace_back();
    for (size_t I = 0; I < C.NumInputs; ++I) {
      Expected<Array> Copy = Owner.allocate(C.Inputs[I]);
      if (!Copy)
        return Copy.error();
      if (Error Err = Owner.copyInto(*Copy, C.Inputs[I], C.Stream))
        return Err;
      Inputs.push_back(Alive.emplace_back(*Copy));
    }
    Turns.Base.Inputs = Inputs.data();
    Expected<std::vector<Array>> Outputs = run(Turns.Base);
    if (!Outputs)
      return Outputs.error();
    Turns.Outputs.push_back(*std::move(Outputs));
  }
  if (Error Err = Owner.wait(Device, C.Stream))
    return Err;

  auto Enqueue = [](void *User, void *Stream) {
    Work &W = *static_cast<Work *>(User);
    W.Base.Stream = Stream;
    WeftError *Err = nullptr;
    for (size_t I = 0; I < W.Calls && !Err; ++I) {
      W.Base.Inputs = W.Inputs[I % W.Inputs.size()].data();
      Call Turn = into(W.Base, W.Outputs[I % W.Inputs.size()]);
      Err = api().Call(W.Callee, &Turn);
    }
    return Err;
  };
  double Seconds;
  if (Error Err = api().Time(Owner.get(), Device, Enqueue, &Turns, &Seconds))
    return Err;
  return Seconds / Turns.Calls;
}
} // namespace v1
} // namespace weft

#endif // WEFT_EMBED_HANDLES_H
