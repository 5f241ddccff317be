//===- Native.cpp - Python's view of the C API ----------------------------===//
// Tensors arrive through DLPack's exchange table, so nothing here links against
// the framework that owns them.
#include "weft-c/Weft.h"
#include <bit>
#include <map>
#include <memory>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <string>
#include <vector>

namespace nb = nanobind;

namespace {
/// The start of DLPack 1.3's DLPackExchangeAPI, which older headers lack.
struct ExchangeTable {
  uint32_t Major, Minor;
  void *Previous, *Allocate, *Export, *Import;
  int (*Borrow)(void *Object, DLTensor *Tensor);
  int (*CurrentStream)(DLDeviceType Type, int32_t Id, void **Stream);
};

/// A tensor without memory: DLPack's type code and bits, whether it is a host
/// scalar, its shape and its strides.
using Layout = std::tuple<uint8_t, uint8_t, bool, std::vector<int64_t>,
                          std::vector<int64_t>>;

constexpr DLDevice Host = {kDLCPU, 0};

const WeftPluginInfo &api() { return *weftGetPluginInfo(); }

/// Hands \p Error, if any, to a Python function that raises.
void check(WeftError *Error, nb::handle Fail) {
  if (!Error)
    return;
  const std::unique_ptr<WeftError, void (*)(WeftError *)> Owned(
      Error, api().ReleaseError);
  Fail(Error->Code, Error->Line, Error->Message);
  throw std::runtime_error(Error->Message);
}

class Context {
public:
  explicit Context(const nb::object &Fail) : Fail(Fail) {
    check(api().CreateContext(nullptr, 0, nullptr, nullptr, &Handle), Fail);
  }
  Context(const Context &) = delete;
  Context &operator=(const Context &) = delete;
  ~Context() { api().ReleaseContext(Handle); }

  /// Raises an index error that no call has reported yet. It does not wait.
  void poll(std::pair<int, int> Device) const {
    int Idle = 0;
    check(api().Poll(Handle,
                     {static_cast<DLDeviceType>(Device.first), Device.second},
                     nullptr, &Idle),
          Fail);
  }

  WeftContextRef Handle = nullptr;

private:
  nb::object Fail;
};

/// A program on one device. Its arguments are its inputs, then its outputs,
/// then the values of its symbols.
class Function {
public:
  Function(const Context &Owner, const std::string &Source,
           const std::map<std::string, std::string> &Options,
           std::vector<std::string> Symbols, std::pair<int, int> Device,
           const nb::capsule &Exchange, nb::object Allocate, nb::object Fail);
  Function(const Function &) = delete;
  Function &operator=(const Function &) = delete;
  ~Function() { api().ReleaseFunction(Handle); }

  void call(const nb::args &Arguments) const;
  /// Compiles ahead of the first call.
  void prepare(std::vector<Layout> Tensors,
               const std::vector<int64_t> &Sizes) const;
  std::string emit(const std::string &Stage, std::vector<Layout> Tensors,
                   const std::vector<int64_t> &Sizes) const;

private:
  struct Frame;
  void describe(Frame &F, std::vector<Layout> &Tensors,
                const std::vector<int64_t> &Sizes) const;
  void borrow(nb::handle Object, DLTensor &Tensor, int64_t &Scalar) const;

  WeftFunctionRef Handle = nullptr;
  WeftFunctionInfo Info = {};
  std::vector<std::string> Symbols;
  DLDevice Device;
  const ExchangeTable *Exchange;
  nb::object Allocate, Fail;
};

/// What one call refers to.
struct Function::Frame {
  Frame(const Function &Callee, size_t NumArguments)
      : Callee(Callee), Tensors(Callee.Info.NumInputs + Callee.Info.NumOutputs),
        Sizes(Callee.Symbols.size()) {
    if (NumArguments != Tensors.size() + Sizes.size())
      throw nb::type_error("wrong number of arguments");
    for (size_t I = 0; I < Sizes.size(); ++I)
      Sizes[I].Name = Callee.Symbols[I].c_str();
    Call.StructSize = sizeof(Call);
    Call.Inputs = Tensors.data();
    Call.NumInputs = Callee.Info.NumInputs;
    Call.Outputs = Tensors.data() + Call.NumInputs;
    Call.NumOutputs = Callee.Info.NumOutputs;
    Call.Sizes = Sizes.data();
    Call.NumSizes = Sizes.size();
    Call.Device = Callee.Device;
    Call.User = this;
    Call.Allocate = allocate;
  }

  static void *allocate(void *User, size_t Bytes) noexcept {
    constexpr size_t Alignment = 256;
    auto &Self = *static_cast<Frame *>(User);
    const nb::gil_scoped_acquire Locked;
    try {
      size_t Space = Bytes + Alignment;
      Self.Workspace = Self.Callee.Allocate(Space);
      DLTensor Tensor;
      if (Self.Callee.Exchange->Borrow(Self.Workspace.ptr(), &Tensor))
        throw nb::python_error();
      return std::align(Alignment, Bytes, Tensor.data, Space);
    } catch (...) {
      Self.Failure = std::current_exception();
      return nullptr;
    }
  }

  /// Does \p Work without the GIL, and raises what went wrong.
  template <typename WorkTy> void run(WorkTy Work) {
    WeftError *Error = nullptr;
    {
      const nb::gil_scoped_release Unlocked;
      Error = Work();
    }
    if (Failure) {
      api().ReleaseError(Error);
      std::rethrow_exception(Failure);
    }
    check(Error, Callee.Fail);
  }

  const Function &Callee;
  std::vector<DLTensor> Tensors;
  std::vector<WeftSize> Sizes;
  WeftCall Call = {};
  nb::object Workspace;
  std::exception_ptr Failure;
};

Function::Function(const Context &Owner, const std::string &Source,
                   const std::map<std::string, std::string> &Options,
                   std::vector<std::string> Symbols, std::pair<int, int> Device,
                   const nb::capsule &Exchange, nb::object Allocate,
                   nb::object Fail)
    : Symbols(std::move(Symbols)),
      Device{static_cast<DLDeviceType>(Device.first), Device.second},
      Exchange(static_cast<const ExchangeTable *>(
          Exchange.data("dlpack_exchange_api"))),
      Allocate(std::move(Allocate)), Fail(std::move(Fail)) {
  if (this->Exchange->Major != 1 || !this->Exchange->Borrow)
    throw nb::value_error("the DLPack exchange table is not of version 1");
  std::vector<WeftOption> Settings;
  Settings.reserve(Options.size());
  for (const auto &[Name, Value] : Options)
    Settings.push_back({Name.c_str(), Value.c_str()});
  WeftGraphRef Graph = nullptr;
  check(api().ParseGraph(Source.data(), Source.size(), &Graph), this->Fail);
  WeftError *Error = api().CreateFunction(Owner.Handle, Graph, Settings.data(),
                                          Settings.size(), &Handle);
  api().ReleaseGraph(Graph);
  check(Error, this->Fail);
  Info.StructSize = sizeof(Info);
  check(api().DescribeFunction(Handle, &Info), this->Fail);
}

/// A Python number becomes a host scalar, whose bits go to \p Scalar.
void Function::borrow(nb::handle Object, DLTensor &Tensor,
                      int64_t &Scalar) const {
  DLDataType Type = {kDLInt, 64, 1};
  if (PyLong_Check(Object.ptr())) {
    Scalar = nb::cast<int64_t>(nb::int_(Object));
  } else if (PyFloat_CheckExact(Object.ptr())) {
    Type.code = kDLFloat;
    Scalar = std::bit_cast<int64_t>(nb::cast<double>(Object));
  } else {
    if (Exchange->Borrow(Object.ptr(), &Tensor))
      throw nb::python_error();
    return;
  }
  Tensor = {&Scalar, Host, 0, Type, nullptr, nullptr, 0};
}

void Function::call(const nb::args &Arguments) const {
  Frame F(*this, Arguments.size());
  std::vector<int64_t> Scalars(F.Tensors.size());
  for (size_t I = 0; I < F.Tensors.size(); ++I)
    borrow(Arguments[I], F.Tensors[I], Scalars[I]);
  for (size_t I = 0; I < F.Sizes.size(); ++I)
    F.Sizes[I].Value = nb::cast<int64_t>(Arguments[F.Tensors.size() + I]);
  if (Device.device_type != kDLCPU &&
      Exchange->CurrentStream(Device.device_type, Device.device_id,
                              &F.Call.Stream))
    throw nb::python_error();
  F.run([&] { return api().Call(Handle, &F.Call); });
}

void Function::describe(Frame &F, std::vector<Layout> &Tensors,
                        const std::vector<int64_t> &Sizes) const {
  for (size_t I = 0; I < F.Tensors.size(); ++I) {
    auto &[Code, Bits, OnHost, Shape, Strides] = Tensors.at(I);
    if (Shape.size() != Strides.size())
      throw nb::value_error("a layout needs one stride for each extent");
    F.Tensors[I] = {nullptr,
                    OnHost ? Host : Device,
                    static_cast<int>(Shape.size()),
                    {Code, Bits, 1},
                    Shape.data(),
                    Strides.data(),
                    0};
  }
  for (size_t I = 0; I < F.Sizes.size(); ++I)
    F.Sizes[I].Value = Sizes.at(I);
}

void Function::prepare(std::vector<Layout> Tensors,
                       const std::vector<int64_t> &Sizes) const {
  Frame F(*this, Tensors.size() + Sizes.size());
  describe(F, Tensors, Sizes);
  size_t WorkspaceBytes = 0;
  F.run([&] { return api().Prepare(Handle, &F.Call, &WorkspaceBytes); });
}

std::string Function::emit(const std::string &Stage,
                           std::vector<Layout> Tensors,
                           const std::vector<int64_t> &Sizes) const {
  Frame F(*this, Tensors.size() + Sizes.size());
  describe(F, Tensors, Sizes);
  char *Text = nullptr;
  F.run([&] { return api().Emit(Handle, &F.Call, Stage.c_str(), &Text); });
  const std::unique_ptr<char, void (*)(char *)> Owned(Text, api().ReleaseText);
  return Text;
}
} // namespace

NB_MODULE(_native, Module) {
  // Compiled graphs live in PyTorch's caches until the process ends.
  nb::set_leak_warnings(false);
  Module.attr("version") = api().Version;
  nb::class_<Context>(Module, "Context")
      .def(nb::init<const nb::object &>())
      .def("poll", &Context::poll);
  nb::class_<Function>(Module, "Function")
      .def(nb::init<const Context &, const std::string &,
                    const std::map<std::string, std::string> &,
                    std::vector<std::string>, std::pair<int, int>,
                    const nb::capsule &, nb::object, nb::object>())
      .def("call", &Function::call)
      .def("prepare", &Function::prepare)
      .def("emit", &Function::emit);
}
