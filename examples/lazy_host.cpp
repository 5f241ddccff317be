//===- lazy_host.cpp - A lazy-tensor runtime over the plugin --------------===//
// The runtime records ops as a program runs. Reading a value flushes the trace
// through libWeft.so, which it loads with dlopen and knows by the C API alone.
// A trace that it has seen before is a look-up and a call.
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <map>
#include <memory>
#include <string>
#include <vector>
#include <weft-c/Weft.h>

namespace {
/// A tensor of floats. Until the next flush it may be only a step of the trace.
struct Cell {
  DLManagedTensor *Memory = nullptr;
  int Step = -1;

  ~Cell() {
    if (Memory)
      Memory->deleter(Memory);
  }
};
using Lazy = std::shared_ptr<Cell>;

class Runtime {
public:
  explicit Runtime(const char *Library) {
    void *Handle = dlopen(Library, RTLD_NOW | RTLD_LOCAL);
    void *Entry = Handle ? dlsym(Handle, "weftGetPluginInfo") : nullptr;
    if (!Entry)
      die(dlerror());
    Weft = reinterpret_cast<decltype(&weftGetPluginInfo)>(Entry)();
    if (Weft->APIVersion < WEFT_API_VERSION)
      die("this Weft is too old");
    check(Weft->CreateContext(nullptr, 0, nullptr, nullptr, &Context));
    WeftDeviceInfo Info = {sizeof(Info)};
    if (WeftError *NoGPU = Weft->DescribeDevice(Context, Device, &Info)) {
      Weft->ReleaseError(NoGPU);
      Device = {kDLCPU, 0};
    }
  }
  ~Runtime() {
    for (auto &[Key, Function] : Functions)
      Weft->ReleaseFunction(Function);
    Weft->ReleaseContext(Context);
  }

  Lazy tensor(std::vector<int64_t> Shape, std::vector<float> Values) {
    DLTensor From = onHost(Shape, Values.data()), Like = From;
    Like.device = Device;
    Lazy Result = std::make_shared<Cell>();
    check(Weft->CreateTensor(Context, &Like, &Result->Memory));
    check(
        Weft->CopyTensor(Context, &Result->Memory->dl_tensor, &From, nullptr));
    return Result;
  }

  /// Records an op. A reduction also takes an axis, which it keeps.
  Lazy op(const char *Name, const std::vector<Lazy> &Operands, int Axis = -1) {
    Step Recorded = {Name, {}, Axis};
    for (const Lazy &Operand : Operands) {
      if (Operand->Step < 0) {
        Operand->Step = Trace.size();
        Trace.push_back({"input", {}, -1, Operand, Operand});
      }
      Recorded.Operands.push_back(Operand->Step);
    }
    Lazy Result = std::make_shared<Cell>();
    Result->Step = Trace.size();
    Recorded.Result = Result;
    Trace.push_back(Recorded);
    return Result;
  }

  /// The value of a tensor with one element.
  float read(const Lazy &Tensor) {
    if (!Tensor->Memory)
      flush();
    const DLTensor &From = Tensor->Memory->dl_tensor;
    std::vector<int64_t> Shape(From.ndim, 1);
    float Value;
    DLTensor To = onHost(Shape, &Value);
    check(Weft->CopyTensor(Context, &To, &From, nullptr));
    return Value;
  }

  size_t traces() const { return Functions.size(); }

private:
  struct Step {
    std::string Op;
    std::vector<int> Operands;
    int Axis;
    /// If the program has dropped a result, it is never written to memory.
    std::weak_ptr<Cell> Result = {};
    Lazy Input = nullptr;
  };
  static constexpr DLDataType Float = {kDLFloat, 32, 1};

  [[noreturn]] static void die(const char *Message) {
    std::fprintf(stderr, "error: %s\n", Message);
    std::exit(1);
  }
  static void check(WeftError *Error) {
    if (Error)
      die(Error->Message);
  }
  static DLTensor onHost(std::vector<int64_t> &Shape, float *Data) {
    return {Data, {kDLCPU, 0}, int(Shape.size()), Float, Shape.data(), nullptr,
            0};
  }

  WeftFunctionRef translate() const {
    WeftGraphRef Graph;
    check(Weft->CreateGraph("trace", &Graph));
    std::vector<WeftArgument> Values;
    for (const Step &S : Trace) {
      std::vector<WeftArgument> Arguments;
      WeftArgument Result;
      if (S.Input) {
        const DLTensor &T = S.Input->Memory->dl_tensor;
        for (int Axis = 0; Axis < T.ndim; ++Axis)
          Arguments.push_back({WeftArgumentInteger, nullptr, T.shape[Axis]});
        WeftArgument Shape = {WeftArgumentList, "shape", T.ndim};
        Shape.Items = Arguments.data();
        check(Weft->AddInput(Graph, nullptr, Float, &Shape, 1, &Result));
      } else {
        for (int Operand : S.Operands)
          Arguments.push_back(Values[Operand]);
        if (S.Axis >= 0)
          Arguments.insert(Arguments.end(),
                           {{WeftArgumentInteger, "axis", S.Axis},
                            {WeftArgumentBoolean, "keepdims", 1}});
        check(Weft->AddOp(Graph, S.Op.c_str(), Arguments.data(),
                          Arguments.size(), &Result));
        if (!S.Result.expired())
          check(Weft->AddOutput(Graph, &Result));
      }
      Values.push_back(Result);
    }
    WeftFunctionRef Function;
    check(Weft->CreateFunction(Context, Graph, nullptr, 0, &Function));
    Weft->ReleaseGraph(Graph);
    return Function;
  }

  void flush() {
    std::string Key;
    std::vector<DLTensor> Inputs;
    for (const Step &S : Trace) {
      Key += ';' + S.Op + std::to_string(S.Axis);
      for (int Operand : S.Operands)
        Key += ' ' + std::to_string(Operand);
      if (S.Input) {
        const DLTensor &T = Inputs.emplace_back(S.Input->Memory->dl_tensor);
        for (int Axis = 0; Axis < T.ndim; ++Axis)
          Key += 'x' + std::to_string(T.shape[Axis]);
      } else if (!S.Result.expired()) {
        Key += " out";
        Outputs.push_back(S.Result.lock());
      }
    }
    WeftFunctionRef &Function = Functions[Key];
    if (!Function)
      Function = translate();

    WeftCall Call = {sizeof(Call), Inputs.data(), Inputs.size()};
    Call.User = this;
    Call.AllocateOutput = [](void *User, size_t Index,
                             const WeftOutput *Output) {
      auto &Self = *static_cast<Runtime *>(User);
      DLManagedTensor *&Memory = Self.Outputs[Index]->Memory;
      check(Self.Weft->CreateTensor(Self.Context, &Output->Tensor, &Memory));
      return Memory->dl_tensor.data;
    };
    check(Weft->Call(Function, &Call));
    // The inputs that only the trace keeps alive are about to be freed.
    check(Weft->Wait(Context, Device, nullptr));
    for (const Step &S : Trace)
      if (Lazy Result = S.Result.lock())
        Result->Step = -1;
    Trace.clear();
    Outputs.clear();
  }

  const WeftPluginInfo *Weft;
  WeftContextRef Context;
  DLDevice Device = {kDLCUDA, 0};
  std::vector<Step> Trace;
  std::vector<Lazy> Outputs;
  std::map<std::string, WeftFunctionRef> Functions;
};
} // namespace

/// Fits y = 3 a - 2 b by gradient descent.
int main(int Argc, char **Argv) {
  Runtime R(Argc > 1 ? Argv[1] : "libWeft.so");
  Lazy X = R.tensor({4, 2}, {1, 0, 0, 1, 1, 1, 1, -1});
  Lazy Y = R.tensor({4, 1}, {3, -2, 1, 5});
  Lazy W = R.tensor({1, 2}, {0, 0});
  Lazy Rate = R.tensor({}, {0.5});

  float Loss = 0;
  for (int Iteration = 0; Iteration < 20; ++Iteration) {
    Lazy Error =
        R.op("subtract", {R.op("sum", {R.op("multiply", {X, W})}, 1), Y});
    Lazy Gradient = R.op("mean", {R.op("multiply", {Error, X})}, 0);
    W = R.op("subtract", {W, R.op("multiply", {Rate, Gradient})});
    Lazy MeanSquare = R.op("mean", {R.op("square", {Error})}, 0);
    Loss = R.read(MeanSquare);
  }
  std::printf("loss %g after 20 steps, from %zu trace\n", Loss, R.traces());
  return Loss < 1e-5 && R.traces() == 1 ? 0 : 1;
}
