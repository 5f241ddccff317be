//===- weft/Embed/Tracing.h - Graphs from C++ expressions -----------------===//
// Ops have the names and the positional arguments of docs/language.md, in
// LLVM's spelling. Tracing never fails on the spot: a graph remembers its
// first error, with the line that caused it, and reports it when it is
// compiled.
#ifndef WEFT_EMBED_TRACING_H
#define WEFT_EMBED_TRACING_H

#include "weft/Embed/Handles.h"
#include <deque>

namespace weft {
inline namespace v1 {
namespace detail {
struct GraphState {
  WeftGraphRef Raw = nullptr;
  Error Failure;

  explicit GraphState(const char *Name) {
    check(api().CreateGraph(Name, &Raw));
  }
  GraphState(const GraphState &) = delete;
  ~GraphState() { api().ReleaseGraph(Raw); }
  void check(Error Err) {
    if (!Failure)
      Failure = std::move(Err);
  }
};

/// A line of the host's source.
struct SourceLine {
  const char *File = nullptr;
  unsigned Line = 0;

  /// As a default argument, this is the line of the caller.
  static constexpr SourceLine here(const char *File = __builtin_FILE(),
                                   unsigned Line = __builtin_LINE()) {
    return {File, Line};
  }
};

/// An operator has no default arguments, so it learns its line from the
/// conversion of its arguments to one of these two.
template <typename ValueTy> struct Operand {
  ValueTy Of;
  SourceLine Where;

  template <typename T, std::enable_if_t<
                            std::is_convertible_v<const T &, ValueTy>, int> = 0>
  Operand(const T &Of, SourceLine Where = SourceLine::here())
      : Of(Of), Where(Where) {}
};
template <typename ValueTy> struct Subscript {
  ValueTy Key;
  SourceLine Where;

  Subscript(std::initializer_list<ValueTy> Key,
            SourceLine Where = SourceLine::here())
      : Key(Key), Where(Where) {}
};

constexpr std::pair<DType, const char *> TypeNames[] = {
    {DType::Bool, "bool"},     {DType::I8, "i8"},         {DType::I16, "i16"},
    {DType::I32, "i32"},       {DType::I64, "i64"},       {DType::U8, "u8"},
    {DType::U16, "u16"},       {DType::U32, "u32"},       {DType::U64, "u64"},
    {DType::F8E4M3, "f8e4m3"}, {DType::F8E5M2, "f8e5m2"}, {DType::F16, "f16"},
    {DType::BF16, "bf16"},     {DType::F32, "f32"},       {DType::F64, "f64"}};
} // namespace detail

/// Such as "bf16".
inline const char *nameOf(DType Type) {
  for (const auto &[Known, Name] : detail::TypeNames)
    if (Known == Type)
      return Name;
  return "unknown";
}

/// Whatever an op takes or gives: a tensor, a size, a literal or a list.
class Value {
  using SourceLine = detail::SourceLine;
  using Operand = detail::Operand<Value>;

public:
  template <typename T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  Value(T Number) {
    if constexpr (std::is_floating_point_v<T>) {
      Raw.Kind = WeftArgumentReal;
      Raw.Real = Number;
    } else {
      Raw.Kind =
          std::is_same_v<T, bool> ? WeftArgumentBoolean : WeftArgumentInteger;
      Raw.Integer = int64_t(Number);
    }
  }
  /// The text format's `none`.
  Value(std::nullopt_t) {}
  /// A word such as "add", or "..." in a subscript.
  Value(const char *Word) : Text(Word) { Raw.Kind = WeftArgumentWord; }
  Value(DType Type) : Value(nameOf(Type)) {}
  Value(std::initializer_list<Value> List) : Value(std::vector<Value>(List)) {}
  template <typename T>
  Value(const std::vector<T> &List) : Items(List.begin(), List.end()) {
    Raw.Kind = WeftArgumentList;
    for (const Value &Item : Items)
      Owner = Owner ? Owner : Item.Owner;
  }
  /// A size that is known only at the call.
  static Value symbol(std::string Name) {
    Value Result(Name.c_str());
    Result.Raw.Kind = WeftArgumentSymbol;
    return Result;
  }
  /// Any op of the text format. One whose arguments belong to no graph, such as
  /// arange(8), is added to the graph that uses it.
  static Value op(const char *Name, const std::vector<Value> &Arguments,
                  SourceLine Where = SourceLine::here()) {
    Value Applied(Arguments);
    Applied.Where = Where;
    Applied.Raw.Kind = Deferred;
    Applied.Text = Name;
    return Applied.Owner ? Applied.in(Applied.Owner) : Applied;
  }

  /// The same argument, given by name: `sum(X, Value(true).as("keepdims"))`.
  Value as(std::string Name) const {
    Value Result = *this;
    Result.Keyword = std::move(Name);
    return Result;
  }
  /// Names this tensor in printed stages and in the report.
  const Value &named(const char *Name) const {
    if (Owner) {
      Storage Lists;
      WeftArgument Tensor = lower(Owner, Lists);
      Owner->check(api().SetName(Owner->Raw, &Tensor, Name));
    }
    return *this;
  }

  /// The items of a list, such as what split and varMean return.
  std::vector<Value> items() const {
    if (Raw.Kind != Deferred)
      return Raw.Kind == WeftArgumentList ? Items : std::vector<Value>();
    std::vector<Value> Picks(in(scratch()).Items.size(),
                             Value(std::vector<Value>(1, *this)));
    for (size_t I = 0; I < Picks.size(); ++I)
      Picks[I].Raw = {Deferred, nullptr, int64_t(I), 0, nullptr, nullptr};
    return Picks;
  }
  /// Item \p Index of a list, counted from the end if it is negative.
  Value item(int64_t Index, SourceLine Where = SourceLine::here()) const {
    std::vector<Value> All = items();
    auto Position = size_t(Index < 0 ? Index + int64_t(All.size()) : Index);
    if (Position < All.size())
      return All[Position];
    Value Missing = std::nullopt;
    if ((Missing.Owner = Owner))
      Owner->check({WeftErrorInvalidProgram,
                    std::string(Where.File) + ":" + std::to_string(Where.Line) +
                        ": there is no item or axis " + std::to_string(Index) +
                        " among " + std::to_string(All.size())});
    return Missing;
  }
  /// The number that this size is, unless it is symbolic.
  std::optional<int64_t> constant() const {
    Value Size = Raw.Kind == Deferred ? in(scratch()) : *this;
    if (Size.Raw.Kind != WeftArgumentInteger)
      return std::nullopt;
    return Size.Raw.Integer;
  }
  /// A tensor's extents, one of them, their number, and its type.
  Value shape(SourceLine Where = SourceLine::here()) const {
    return op("shape", {*this}, Where);
  }
  Value shape(int64_t Axis, SourceLine Where = SourceLine::here()) const {
    return shape(Where).item(Axis, Where);
  }
  int64_t rank(SourceLine Where = SourceLine::here()) const {
    return int64_t(shape(Where).items().size());
  }
  DType dtype(SourceLine Where = SourceLine::here()) const {
    Value Word = op("dtype", {*this}, Where).in(Owner ? Owner : scratch());
    for (const auto &[Type, Name] : detail::TypeNames)
      if (Word.Text == Name)
        return Type;
    return DType::F32; // The graph has an error by now.
  }

  /// NumPy's subscript, with range() for a slice: `X[{"...", range(0, 64)}]`.
  Value operator[](const detail::Subscript<Value> &At) const {
    return op("subscript", {*this, At.Key}, At.Where);
  }

#define WEFT_OPERATOR(Symbol, Name)                                            \
  friend Value operator Symbol(const Operand &A, const Operand &B) {           \
    return op(Name, {A.Of, B.Of}, B.Where);                                    \
  }
  WEFT_OPERATOR(+, "add")
  WEFT_OPERATOR(-, "subtract")
  WEFT_OPERATOR(*, "multiply")
  WEFT_OPERATOR(/, "divide")
  WEFT_OPERATOR(%, "remainder")
  WEFT_OPERATOR(&, "bitwise_and")
  WEFT_OPERATOR(|, "bitwise_or")
  WEFT_OPERATOR(^, "bitwise_xor")
  WEFT_OPERATOR(<<, "left_shift")
  WEFT_OPERATOR(>>, "right_shift")
  WEFT_OPERATOR(==, "equal")
  WEFT_OPERATOR(!=, "not_equal")
  WEFT_OPERATOR(<, "less")
  WEFT_OPERATOR(<=, "less_equal")
  WEFT_OPERATOR(>, "greater")
  WEFT_OPERATOR(>=, "greater_equal")
#undef WEFT_OPERATOR
  friend Value operator-(const Operand &A) {
    return op("negative", {A.Of}, A.Where);
  }
  friend Value operator~(const Operand &A) {
    return op("invert", {A.Of}, A.Where);
  }

private:
  friend class Graph;
  using State = std::shared_ptr<detail::GraphState>;
  using Storage = std::deque<std::vector<WeftArgument>>;
  /// In no graph yet: the op Text of Items, or without a Text, item
  /// Raw.Integer of the list Items[0].
  static constexpr int32_t Deferred = -1;

  Value(const WeftArgument &Result, const State &Graph)
      : Raw(Result), Owner(Graph) {
    if (Raw.Kind == WeftArgumentWord || Raw.Kind == WeftArgumentSymbol)
      Text = Raw.Text;
    for (int64_t I = 0; Raw.Kind == WeftArgumentList && I < Raw.Integer; ++I)
      Items.push_back(Value(Raw.Items[I], Graph));
  }
  static State scratch() {
    return std::make_shared<detail::GraphState>("scratch");
  }

  const WeftArgument *lowerItems(const State &Graph, Storage &Lists) const {
    std::vector<WeftArgument> &List = Lists.emplace_back();
    for (const Value &Item : Items)
      List.push_back(Item.lower(Graph, Lists));
    return List.data();
  }
  WeftArgument lower(const State &Graph, Storage &Lists) const {
    WeftArgument Result = Raw;
    if (Raw.Kind == Deferred && Text.empty()) {
      WeftArgument List = Items[0].lower(Graph, Lists);
      Result = List.Items ? List.Items[Raw.Integer] : WeftArgument();
    } else if (Raw.Kind == Deferred) {
      Result = {};
      const WeftArgument *Arguments = lowerItems(Graph, Lists);
      Graph->check(api().SetSourceLine(Graph->Raw, Where.File, Where.Line));
      Graph->check(api().AddOp(Graph->Raw, Text.c_str(), Arguments,
                               Items.size(), &Result));
    } else if (Raw.Kind == WeftArgumentList) {
      Result.Items = lowerItems(Graph, Lists);
      Result.Integer = int64_t(Items.size());
    } else if (Raw.Kind != WeftArgumentValue) {
      Result.Text = Text.c_str();
    }
    Result.Keyword = Keyword.empty() ? nullptr : Keyword.c_str();
    return Result;
  }
  Value in(const State &Graph) const {
    Storage Lists;
    return Value(lower(Graph, Lists), Graph);
  }

  WeftArgument Raw = {};
  std::string Text, Keyword;
  std::vector<Value> Items;
  State Owner;
  SourceLine Where; ///< Of a deferred op.
};

/// For readers: which of its kinds a Value is meant to be.
using Tensor = Value;
using Size = Value;

/// The slice Start:Stop:Step of a subscript. Each may be std::nullopt.
inline Value range(const Size &Start = std::nullopt,
                   const Size &Stop = std::nullopt,
                   const Size &Step = std::nullopt) {
  return {Start, Stop, Step};
}

/// A program under construction. Copies share it. One thread at a time.
class Graph {
public:
  explicit Graph(const char *Name = "program")
      : Self(std::make_shared<detail::GraphState>(Name)) {}
  /// The graph of a traced tensor.
  explicit Graph(const Tensor &Of)
      : Self(Of.Owner ? Of.Owner : Value::scratch()) {}

  /// \p Attributes are such as `Value({1, 0}).as("order")`.
  Tensor input(const char *Name, DType Type, const std::vector<Size> &Shape,
               std::vector<Value> Attributes = {}) {
    Attributes.push_back(Value(Shape).as("shape"));
    Value List(Attributes);
    Value::Storage Lists;
    WeftArgument Result = {};
    Self->check(api().AddInput(Self->Raw, Name, toDLPack(Type),
                               List.lowerItems(Self, Lists), Attributes.size(),
                               &Result));
    return Value(Result, Self);
  }
  /// Adds an op whose arguments belong to no graph, such as a `require` of
  /// symbols, even if nothing uses it.
  Value add(const Value &Deferred) { return Deferred.in(Self); }
  /// The first failure so far, which compile() would return.
  const Error &error() const { return Self->Failure; }
  /// Adds a tensor, or each of a list.
  void output(const Tensor &Result) {
    for (const Value &Item : Result.Raw.Kind == WeftArgumentList
                                 ? Result.Items
                                 : std::vector<Value>(1, Result)) {
      Value::Storage Lists;
      WeftArgument Lowered = Item.lower(Self, Lists);
      Self->check(api().AddOutput(Self->Raw, &Lowered));
    }
  }
  /// For custom(): LLVM IR that defines the scalar function \p Name.
  void defineOp(const char *Name, const char *IR) {
    Self->check(api().DefineOp(Self->Raw, Name, IR));
  }
  /// Appends any command to the schedule, and gives the tensor that it makes.
  Tensor command(const char *Name, const std::vector<Value> &Arguments,
                 bool MakesTensor = false) {
    Value List(Arguments);
    Value::Storage Lists;
    WeftArgument Result = {};
    Self->check(api().AddCommand(Self->Raw, Name, List.lowerItems(Self, Lists),
                                 Arguments.size(),
                                 MakesTensor ? &Result : nullptr));
    return Value(Result, Self);
  }

  Expected<Function> compile(const Context &Owner,
                             const Options &Given = {}) const {
    if (Self->Failure)
      return Self->Failure;
    return Function::create(Owner, Self->Raw, Given);
  }

private:
  Value::State Self;
};

enum class Loop { Grid, Cluster, Thread, Serial, Unroll, Vector };
enum class Memory { Register, Shared, Global };

/// The commands of docs/scheduling.md, for the graph of a traced tensor. They
/// are checked when it is compiled. Graph::command() takes their optional
/// arguments too.
class Schedule {
public:
  explicit Schedule(const Tensor &Of) : G(Of) {}

  void split(const Tensor &T, int Axis, const Size &Inner) {
    G.command("split", {T, Axis, Inner});
  }
  void merge(const Tensor &T, int Axis) { G.command("merge", {T, Axis}); }
  void reorder(const Tensor &T, const std::vector<int> &Axes) {
    G.command("reorder", {T, Axes});
  }
  void resize(const Tensor &T, int Axis, const Size &Before,
              const Size &After) {
    G.command("resize", {T, Axis, Before, After});
  }
  void setLoopDomain(const Tensor &T, const Tensor &Like) {
    G.command("set_loop_domain", {T, Like.as("like")});
  }
  void parallelize(const Tensor &T, int Axis, Loop Kind) {
    const char *Names[] = {"grid",   "cluster", "thread",
                           "serial", "unroll",  "vector"};
    G.command("parallelize", {T, Axis, Names[int(Kind)]});
  }
  void propagate(const Tensor &T) { G.command("propagate", {T}); }
  void inlineAt(const Tensor &T, int Position) {
    G.command("inline_at", {T, Position});
  }
  void inlineMost() { G.command("inline_most", {}); }
  Tensor cacheAfter(const Tensor &T) {
    return G.command("cache_after", {T}, true);
  }
  Tensor cacheBefore(const Tensor &T) {
    return G.command("cache_before", {T}, true);
  }
  Tensor cacheFork(const Tensor &T) {
    return G.command("cache_fork", {T}, true);
  }
  Tensor rfactor(const Tensor &T, const std::vector<int> &Axes) {
    return G.command("rfactor", {T, Axes}, true);
  }
  void setMemory(const Tensor &T, Memory Kind) {
    const char *Names[] = {"register", "shared", "global"};
    G.command("set_memory", {T, Names[int(Kind)]});
  }
  void setAllocationOrder(const Tensor &T, const std::vector<int> &Axes) {
    G.command("set_allocation_order", {T, Axes});
  }
  void kernel(const std::vector<Tensor> &Results) {
    G.command("kernel", {Results});
  }
  void part(const std::vector<Tensor> &Results) {
    G.command("part", {Results});
  }
  void defer(const std::vector<Tensor> &Reductions) {
    G.command("defer", {Reductions});
  }
  void recompute(const std::vector<Tensor> &Tensors) {
    G.command("recompute", {Tensors});
  }
  void reverse(const Tensor &T, int Axis) { G.command("reverse", {T, Axis}); }
  void align(const Tensor &T, int Axis, int To) {
    G.command("align", {T, Axis, To});
  }
  void prefetch(const Tensor &T) { G.command("prefetch", {T}); }
  void minBlocks(int Count) { G.command("min_blocks", {Count}); }

private:
  Graph G;
};

namespace detail {
/// An argument that may be left out.
struct Optional {
  std::optional<Value> Given;

  Optional() = default;
  Optional(std::initializer_list<Value> List) : Given(Value(List)) {}
  template <typename T,
            std::enable_if_t<std::is_convertible_v<const T &, Value>, int> = 0>
  Optional(const T &Argument) : Given(Value(Argument)) {}
};

/// "takeAlongAxis" is the op "take_along_axis".
inline Value apply(std::string_view Function, const Value &First,
                   std::initializer_list<const Optional *> Others,
                   SourceLine Where) {
  std::string Name;
  for (char C : Function)
    Name += C >= 'A' && C <= 'Z' ? std::string{'_', char(C - 'A' + 'a')}
                                 : std::string{C};
  std::vector<Value> Arguments(1, First);
  for (const Optional *Argument : Others)
    if (Argument->Given)
      Arguments.push_back(*Argument->Given);
  return Value::op(Name.c_str(), Arguments, Where);
}
} // namespace detail

#define WEFT_OP(Name)                                                          \
  inline Value Name(                                                           \
      const Value &A, const detail::Optional &B = {},                          \
      const detail::Optional &C = {}, const detail::Optional &D = {},          \
      const detail::Optional &E = {}, const detail::Optional &F = {},          \
      const detail::Optional &G = {},                                          \
      detail::SourceLine Where = detail::SourceLine::here()) {                 \
    return detail::apply(#Name, A, {&B, &C, &D, &E, &F, &G}, Where);           \
  }
#include "weft/Embed/Ops.def"
#undef WEFT_OP
} // namespace v1
} // namespace weft

#endif // WEFT_EMBED_TRACING_H
