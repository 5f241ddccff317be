//===- weft/Weft.h - Weft for C++ -----------------------------------------===//
// Header-only C++17 over the C API. It throws nothing, and needs no headers of
// LLVM or CUDA. docs/embedding.md is its manual.
#ifndef WEFT_WEFT_H
#define WEFT_WEFT_H

#include "weft/Embed/Safetensors.h"
#include "weft/Embed/Tracing.h"
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

namespace weft {
inline namespace v1 {
struct JitOptions {
  /// By default, the function has a context of its own.
  Context Owner = {};
  Options Compile = {};
  /// Extents that are symbolic from the first call. One name is one size.
  struct Extent {
    size_t Input;
    int Axis;
    std::string Name;
  };
  std::vector<Extent> Symbolic = {};
  std::string Name = "program";
  /// What errors and printed stages call the first inputs, instead of "in0".
  std::vector<std::string> InputNames = {};
};

namespace detail {
/// The inputs of a call, in braces or in a vector.
struct InputList {
  std::vector<DLTensor> Views;

  InputList(std::initializer_list<DLTensor> Inputs) : Views(Inputs) {}
  template <typename T>
  InputList(const std::vector<T> &Inputs)
      : Views(Inputs.begin(), Inputs.end()) {}
};
} // namespace detail

/// A C++ function on tensors, which is traced for each new combination of types
/// and ranks. Extents start static, and one that is seen to change becomes
/// symbolic, except where it is 0 or 1. Copies share the traces. Thread-safe.
class Jit {
public:
  using Tracer = std::function<Value(const std::vector<Tensor> &)>;
  /// Without an \p Arity, calls may have any number of inputs.
  Jit(Tracer Body, JitOptions Given = {}, std::optional<size_t> Arity = {})
      : Self(new State{std::move(Body), std::move(Given), Arity}) {}

  /// Enqueues the function, and allocates its outputs.
  template <typename... Ts,
            std::enable_if_t<
                (std::is_convertible_v<const Ts &, DLTensor> && ...), int> = 0>
  Expected<std::vector<Array>> operator()(const Ts &...Inputs) const {
    return run(Call(std::vector<DLTensor>{Inputs...}));
  }
  /// The same for a list of inputs. \p Sizes gives the values of the body's own
  /// symbols: `F({X, Cache}, {{"Position", 17}})`.
  Expected<std::vector<Array>> operator()(const detail::InputList &Inputs,
                                          Span<WeftSize> Sizes = {}) const {
    return run(Call(Inputs.Views).with(Sizes));
  }
  /// The same with all that a call can have, such as a stream.
  Expected<std::vector<Array>> run(const Call &C) const {
    Expected<const Function *> Found =
        find(Span<DLTensor>::of(C.Inputs, C.NumInputs));
    return Found ? (*Found)->run(C) : Found.error();
  }
  /// Enqueues the function, with the host's own outputs or allocator. Once
  /// warm, it takes no lock and allocates nothing.
  Error call(const Call &C) const {
    Expected<const Function *> Found =
        find(Span<DLTensor>::of(C.Inputs, C.NumInputs));
    return Found ? (*Found)->call(C) : Found.error();
  }
  /// The trace that serves \p Inputs, to prepare, print, check or time it.
  Expected<Function> trace(Span<DLTensor> Inputs) const {
    Expected<const Function *> Found = find(Inputs);
    return Found ? Expected<Function>(**Found) : Found.error();
  }
  const Context &context() const { return Self->Given.Owner; }

private:
  static bool hasShape(const DLTensor &T) {
    return T.ndim == 0 || (T.ndim > 0 && T.shape);
  }

  /// The inputs that a trace serves. Their extents stand in one list.
  struct Trace {
    /// A type, a rank, and whether it is a scalar in host memory.
    using Kind = std::tuple<DType, int, bool>;
    struct Extent {
      int64_t Seen;
      /// Empty if it is static. It must equal extent First of input FirstInput.
      std::string Symbol;
      size_t FirstInput;
      int First;
      bool Told;
    };
    std::vector<Kind> Kinds;
    std::vector<Extent> Extents;
    std::optional<Function> Callee;
    std::atomic<const Trace *> Next = nullptr;

    static Kind kindOf(const DLTensor &T) {
      return {fromDLPack(T.dtype), T.ndim,
              !T.ndim && T.device.device_type == kDLCPU};
    }
    bool hasKinds(Span<DLTensor> Inputs) const {
      return std::equal(Kinds.begin(), Kinds.end(), Inputs.begin(),
                        Inputs.end(), [](const Kind &K, const DLTensor &T) {
                          return hasShape(T) && K == kindOf(T);
                        });
    }
    bool serves(Span<DLTensor> Inputs) const {
      if (!hasKinds(Inputs))
        return false;
      const Extent *E = Extents.data();
      for (const DLTensor &T : Inputs)
        for (int Axis = 0; Axis < T.ndim; ++Axis, ++E) {
          int64_t Now = T.shape[Axis];
          if (E->Symbol.empty()
                  ? Now != E->Seen
                  : Now != Inputs.Data[E->FirstInput].shape[E->First] ||
                        (Now < 2 && !E->Told))
            return false;
        }
      return true;
    }
  };

  struct State {
    Tracer Body;
    JitOptions Given;
    std::optional<size_t> Arity;
    /// Calls walk this list without the mutex, oldest trace first.
    std::atomic<const Trace *> Oldest = nullptr;
    std::mutex Tracing = {};
    std::deque<Trace> Traces = {};
  };

  const Function *lookUp(Span<DLTensor> Inputs) const {
    for (const Trace *T = Self->Oldest; T; T = T->Next)
      if (T->serves(Inputs))
        return &*T->Callee;
    return nullptr;
  }

  /// Changed extents share a symbol if they have been equal in every trace.
  Expected<std::vector<Trace::Extent>> generalize(Span<DLTensor> Inputs) const {
    std::vector<Trace::Extent> Extents;
    std::map<std::string, size_t> FirstWith;
    for (size_t I = 0; I < Inputs.Size; ++I)
      for (int Axis = 0, Rank = Inputs.Data[I].ndim; Axis < Rank; ++Axis) {
        Trace::Extent E = {Inputs.Data[I].shape[Axis], "", I, Axis, false};
        std::string History = std::to_string(E.Seen);
        for (const Trace &Old : Self->Traces)
          if (Old.hasKinds(Inputs)) {
            int64_t Then = Old.Extents[Extents.size()].Seen;
            History += ' ' + std::to_string(Then);
            if (Then != E.Seen && E.Seen > 1)
              E.Symbol = "_extent" + std::to_string(Extents.size());
          }
        for (const JitOptions::Extent &Told : Self->Given.Symbolic)
          if (Told.Input == I &&
              (Told.Axis == Axis || Told.Axis == Axis - Rank)) {
            History = E.Symbol = Told.Name;
            E.Told = true;
          }
        if (!E.Symbol.empty()) {
          size_t First =
              FirstWith.emplace(History, Extents.size()).first->second;
          if (First < Extents.size() && Extents[First].Seen != E.Seen)
            return Error(WeftErrorInvalidArgument,
                         "the extents named '" + E.Symbol + "' differ");
          if (First < Extents.size())
            E = Extents[First];
        }
        Extents.push_back(E);
      }
    return Extents;
  }

  Expected<Function> build(Span<DLTensor> Inputs,
                           const std::vector<Trace::Extent> &Extents,
                           bool HostScalars) const {
    Graph G(Self->Given.Name.c_str());
    std::vector<Tensor> Parameters;
    const Trace::Extent *E = Extents.data();
    for (const DLTensor &T : Inputs) {
      std::vector<Size> Shape;
      for (int Axis = 0; Axis < T.ndim; ++Axis, ++E)
        Shape.push_back(E->Symbol.empty() ? Size(E->Seen)
                                          : Size::symbol(E->Symbol));
      auto [Type, Rank, IsHostScalar] = Trace::kindOf(T);
      const std::vector<std::string> &Names = Self->Given.InputNames;
      size_t Index = Parameters.size();
      Parameters.push_back(
          G.input(Index < Names.size() ? Names[Index].c_str() : nullptr, Type,
                  Shape, {Value(HostScalars && IsHostScalar).as("host")}));
    }
    G.output(Self->Body(Parameters));
    return G.compile(Self->Given.Owner, Self->Given.Compile);
  }

  Expected<const Function *> find(Span<DLTensor> Inputs) const {
    if (const Function *Found = lookUp(Inputs))
      return Found;
    std::lock_guard<std::mutex> Lock(Self->Tracing);
    if (const Function *Found = lookUp(Inputs))
      return Found;
    if (Self->Arity && *Self->Arity != Inputs.Size)
      return Error(
          WeftErrorInvalidArgument,
          "'" + Self->Given.Name + "' has " + std::to_string(*Self->Arity) +
              " inputs, but the call gives " + std::to_string(Inputs.Size));
    if (!std::all_of(Inputs.begin(), Inputs.end(), hasShape))
      return Error(WeftErrorInvalidArgument,
                   "a tensor has a negative rank or no shape");
    constexpr size_t MaxTraces = 256;
    if (Self->Traces.size() == MaxTraces)
      return Error(WeftErrorLimitExceeded,
                   "'" + Self->Given.Name + "' has been traced 256 times");
    Expected<std::vector<Trace::Extent>> Extents = generalize(Inputs);
    if (!Extents)
      return Extents.error();
    Expected<Function> Made = build(Inputs, *Extents, /*HostScalars=*/true);
    if (!Made) {
      // The body may need a constant extent, or update a simulated scalar.
      for (Trace::Extent &E : *Extents)
        E.Symbol = E.Told ? E.Symbol : "";
      Made = build(
          Inputs, *Extents,
          std::any_of(Inputs.begin(), Inputs.end(), [](const DLTensor &T) {
            return T.device.device_type != kDLCPU;
          }));
    }
    if (!Made)
      return Made.error();
    auto &Last = Self->Traces.empty() ? Self->Oldest : Self->Traces.back().Next;
    Trace &Added = Self->Traces.emplace_back();
    for (const DLTensor &T : Inputs)
      Added.Kinds.push_back(Trace::kindOf(T));
    Added.Extents = *std::move(Extents);
    Added.Callee = *std::move(Made);
    Last = &Added;
    return &*Added.Callee;
  }

  std::shared_ptr<State> Self;
};

namespace detail {
template <size_t> using Parameter = const Tensor &;

/// Finds how many tensors \p Body takes, and passes it those.
template <typename BodyTy, size_t... Is>
Jit spread(BodyTy Body, JitOptions Given, std::index_sequence<Is...>) {
  static_assert(sizeof...(Is) <= 32, "the function must take tensors");
  if constexpr (std::is_invocable_v<BodyTy &, Parameter<Is>...>)
    return Jit(
        [Body = std::move(Body)](
            [[maybe_unused]] const std::vector<Tensor> &Inputs) mutable {
          return Value(Body(Inputs[Is]...));
        },
        std::move(Given), sizeof...(Is));
  else if constexpr (sizeof...(Is) <= 32)
    return spread(std::move(Body), std::move(Given),
                  std::make_index_sequence<sizeof...(Is) + 1>());
}
} // namespace detail

/// \p Body takes tensors, and returns a tensor or a list of them. For a number
/// of inputs that varies, construct a Jit from a function of a vector.
template <typename BodyTy> Jit jit(BodyTy Body, JitOptions Given = {}) {
  return detail::spread(std::move(Body), std::move(Given),
                        std::index_sequence<>());
}
} // namespace v1
} // namespace weft

#endif // WEFT_WEFT_H
