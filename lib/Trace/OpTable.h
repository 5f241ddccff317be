//===- OpTable.h - The ops that front ends call ---------------------------===//
// An op's rule is a plain function. The types of its parameters say what each
// argument must be, and the table gives their names and defaults.
#ifndef WEFT_LIB_TRACE_OPTABLE_H
#define WEFT_LIB_TRACE_OPTABLE_H

#include "Composer.h"
#include <tuple>

namespace weft::trace {
struct OpInfo {
  StringRef Name;
  /// As in "a, axis=none, keepdims=false".
  StringRef Parameters;
  StringRef Summary;
  /// Gets one argument for each parameter, with the parameter as its keyword.
  Operand (*Rule)(Composer &, ArrayRef<Argument>);
};

/// The sections of the table.
ArrayRef<OpInfo> elementwiseOps();
ArrayRef<OpInfo> creationOps();
ArrayRef<OpInfo> shapeOps();
ArrayRef<OpInfo> reductionOps();
ArrayRef<OpInfo> windowOps();
ArrayRef<OpInfo> resamplingOps();
ArrayRef<OpInfo> sortingOps();
ArrayRef<OpInfo> indexingOps();
ArrayRef<OpInfo> interfaceOps();

/// What `index_put` and `put_along_axis` call the combiners of a scatter.
constexpr std::pair<llvm::StringLiteral, Combiner> ScatterOps[] = {
    {"set", Combiner::Replace},
    {"add", Combiner::Sum},
    {"multiply", Combiner::Prod},
    {"min", Combiner::Min},
    {"max", Combiner::Max}};

/// What `interpolate` and `splat` call their modes and their edges.
constexpr StringRef SamplingModes[] = {"nearest", "linear", "cubic"};
constexpr StringRef SamplingEdges[] = {"clamp",  "exclude", "zero",
                                       "border", "reflect", "symmetric"};

// Ops that other sections build on.
Tensor squeeze(Composer &C, Tensor X, std::optional<AxisList> Axes);
Tensor transpose(Composer &C, Tensor X, std::optional<AxisList> Axes);
Tensor concatenate(Composer &C, std::vector<Tensor> Arrays, int64_t Axis);
Tensor index(Composer &C, Tensor X, std::vector<std::optional<Tensor>> Indices,
             bool Wrap);
Tensor matmul(Composer &C, Tensor A, Tensor B, std::optional<DType> Wanted);
/// Dense strides in \p Order, which must list each axis once.
Shape stridesInOrder(Composer &C, ArrayRef<Expr> Extents,
                     ArrayRef<int64_t> Order);

/// The result of an op that gives several tensors or sizes.
Operand listOf(ArrayRef<Operand> Items);

/// The position in \p Names of \p Word, the argument of \p Parameter. Fails and
/// gives 0 if it is not there.
size_t choose(Composer &C, StringRef Parameter, StringRef Word,
              ArrayRef<StringRef> Names);

/// Each reads the argument \p A of the parameter \p Name, or fails.
void read(Composer &C, const Argument &A, StringRef Name, Argument &Into);
void read(Composer &C, const Argument &A, StringRef Name, Operand &Into);
void read(Composer &C, const Argument &A, StringRef Name, Tensor &Into);
void read(Composer &C, const Argument &A, StringRef Name, Expr &Into);
void read(Composer &C, const Argument &A, StringRef Name, int64_t &Into);
void read(Composer &C, const Argument &A, StringRef Name, bool &Into);
void read(Composer &C, const Argument &A, StringRef Name, std::string &Into);
void read(Composer &C, const Argument &A, StringRef Name, DType &Into);
void read(Composer &C, const Argument &A, StringRef Name, Combiner &Into);
void read(Composer &C, const Argument &A, StringRef Name, Condition &Into);
template <typename T>
void read(Composer &C, const Argument &A, StringRef Name,
          std::optional<T> &Into);

/// One item may stand for a list.
template <typename List, typename = decltype(List().emplace_back())>
void read(Composer &C, const Argument &A, StringRef Name, List &Into) {
  for (const Argument &Item : A.asList())
    read(C, Item, Name, Into.emplace_back());
}

template <typename T>
void read(Composer &C, const Argument &A, StringRef Name,
          std::optional<T> &Into) {
  if (A.Kind != Argument::None)
    read(C, A, Name, Into.emplace());
}

template <typename Result, typename... Parameters>
Operand invoke(Result (*Rule)(Composer &, Parameters...), Composer &C,
               ArrayRef<Argument> Arguments) {
  assert(Arguments.size() == sizeof...(Parameters) && "the table is wrong");
  return std::apply(
      [&](Parameters... Values) -> Operand {
        const Argument *Next = Arguments.begin();
        ((read(C, *Next, Next->Keyword, Values), ++Next), ...);
        return C.failed() ? Operand() : Rule(C, std::move(Values)...);
      },
      std::tuple<Parameters...>());
}

/// The OpInfo::Rule for a function or a lambda.
template <auto Rule> Operand rule(Composer &C, ArrayRef<Argument> Arguments) {
  return invoke(+Rule, C, Arguments);
}

/// The op `approximate_divide`, of which softmax is also composed.
Tensor approximateDivide(Composer &C, Operand A, Operand B);
} // namespace weft::trace

#endif // WEFT_LIB_TRACE_OPTABLE_H
