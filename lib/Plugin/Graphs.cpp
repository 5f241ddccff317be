//===- Graphs.cpp - Building graphs from C --------------------------------===//
#include "Plugin.h"
#include "weft/Support/Limits.h"
#include "weft/Trace/Builder.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/StringSaver.h"

using namespace weft;
using namespace weft::plugin;

struct WeftOpaqueGraph {
  std::optional<Module> Parsed;
  Builder Build;
  /// Tensors get their names only in moduleOf(), when all names are known.
  std::vector<Command> Commands;
  /// What the handles stand for.
  std::vector<Argument> Values;
  llvm::BumpPtrAllocator Storage;
  /// Of the next ops in the host's source, as "FILE:LINE: "; or empty.
  std::string SourceLine;

  Error read(const WeftArgument *From, int64_t Count, std::vector<Argument> &To,
             int64_t &Budget, unsigned Depth) const;
  WeftArgument publish(Argument A);
};

Error WeftOpaqueGraph::read(const WeftArgument *From, int64_t Count,
                            std::vector<Argument> &To, int64_t &Budget,
                            unsigned Depth) const {
  if (Count < 0 || (Count && !From))
    return invalidArgument("a list of arguments is null or of negative length");
  if (Count > Budget || Depth > limits::Nesting)
    return limitExceeded("the arguments have more than " +
                         Twine(limits::ListItems) + " items or " +
                         Twine(limits::Nesting) + " levels");
  Budget -= Count;
  for (const WeftArgument &Given : ArrayRef(From, Count)) {
    Argument &A = To.emplace_back();
    switch (Given.Kind) {
    case WeftArgumentNone:
      break;
    case WeftArgumentValue:
      // A handle's Text is the address of its graph, and is never read.
      if (Given.Text != reinterpret_cast<const char *>(this) ||
          uint64_t(Given.Integer) >= Values.size())
        return invalidArgument("a value does not belong to this graph");
      A = Values[Given.Integer];
      break;
    case WeftArgumentInteger:
      A = integerArgument(Given.Integer);
      break;
    case WeftArgumentReal:
      A = realArgument(Given.Real);
      break;
    case WeftArgumentBoolean:
      A = booleanArgument(Given.Integer);
      break;
    case WeftArgumentWord:
      WEFT_REQUIRE(Given.Text);
      A = wordArgument(Given.Text);
      break;
    case WeftArgumentSymbol:
      WEFT_REQUIRE(Given.Text);
      if (Error Err = checkName(Given.Text))
        return Err;
      A = integerArgument(Expr::symbol(Given.Text));
      break;
    case WeftArgumentList:
      A.Kind = Argument::List;
      if (Error Err =
              read(Given.Items, Given.Integer, A.Items, Budget, Depth + 1))
        return Err;
      break;
    default:
      return invalidArgument("no argument has the kind " + Twine(Given.Kind));
    }
    A.Keyword = Given.Keyword ? Given.Keyword : "";
  }
  return Error::success();
}

WeftArgument WeftOpaqueGraph::publish(Argument A) {
  switch (A.Kind) {
  case Argument::None:
    return {.Kind = WeftArgumentNone};
  case Argument::Real:
    return {.Kind = WeftArgumentReal, .Real = A.Float};
  case Argument::Boolean:
    return {.Kind = WeftArgumentBoolean, .Integer = A.Number.constant()};
  case Argument::Word:
    return {.Kind = WeftArgumentWord,
            .Text = llvm::StringSaver(Storage).save(A.Text).data()};
  case Argument::List: {
    auto *Items = Storage.Allocate<WeftArgument>(A.Items.size());
    for (auto [I, Item] : llvm::enumerate(A.Items))
      Items[I] = publish(std::move(Item));
    return {.Kind = WeftArgumentList,
            .Integer = int64_t(A.Items.size()),
            .Items = Items};
  }
  case Argument::Integer:
    if (A.Number.isConstant())
      return {.Kind = WeftArgumentInteger, .Integer = A.Number.constant()};
    break;
  case Argument::Tensor:
  case Argument::Test:
    break;
  }
  Values.push_back(std::move(A));
  return {.Kind = WeftArgumentValue,
          .Integer = int64_t(Values.size() - 1),
          .Text = reinterpret_cast<const char *>(this)};
}

static Error checkOpen(WeftGraphRef Graph) {
  WEFT_REQUIRE(Graph);
  return Graph->Parsed ? invalidArgument("a parsed graph takes no additions")
                       : Error::success();
}

static Expected<std::vector<Argument>>
readArguments(WeftGraphRef Graph, const WeftArgument *Arguments, size_t Count) {
  if (Error Err = checkOpen(Graph))
    return Err;
  std::vector<Argument> Result;
  int64_t Budget = limits::ListItems + 16; // An op has few parameters.
  if (Error Err = Graph->read(Arguments, Count, Result, Budget, /*Depth=*/0))
    return Err;
  return Result;
}

Module plugin::moduleOf(WeftGraphRef Graph) {
  if (Graph->Parsed)
    return *Graph->Parsed;
  Module M = {Graph->Build.graph(), std::nullopt};
  if (Graph->Commands.empty())
    return M;
  // Only a name that is no temporary's keeps its tensor through the rewrites.
  auto &Names = M.Function.Names;
  std::vector<std::string> Known = M.Function.valueNames();
  auto Spell = [&](auto &Self, Argument &A) -> void {
    for (Argument &Item : A.Items)
      Self(Self, Item);
    if (A.Kind != Argument::Tensor)
      return;
    std::string &Name = Known[A.Value];
    if (Name[0] == '_' && M.Function[A.Value].Opcode != Op::Input)
      for (Name = "t" + Name; llvm::count(Known, Name) > 1 ||
                              !Names.emplace(Name, A.Value).second;)
        Name += '_';
    A.Kind = Argument::Word;
    A.Text = Name;
  };
  for (Command &C : M.Schedule.emplace(Graph->Commands))
    for (Argument &A : C.Arguments)
      Spell(Spell, A);
  return M;
}

void plugin::releaseGraph(WeftGraphRef Graph) { delete Graph; }

Error plugin::parseGraph(const char *Text, size_t Size, WeftGraphRef *Graph) {
  WEFT_REQUIRE(Text || !Size);
  WEFT_REQUIRE(Graph);
  auto Made = std::make_unique<WeftOpaqueGraph>();
  if (Error Err = parseModule({Text, Size}).moveInto(Made->Parsed))
    return Err;
  *Graph = Made.release();
  return Error::success();
}

Error plugin::createGraph(const char *Name, WeftGraphRef *Graph) {
  WEFT_REQUIRE(Name);
  WEFT_REQUIRE(Graph);
  auto Made = std::make_unique<WeftOpaqueGraph>();
  if (Error Err = Made->Build.setFunctionName(Name))
    return Err;
  *Graph = Made.release();
  return Error::success();
}

static std::optional<Shape> sizesOf(const Argument &List) {
  Shape Sizes;
  for (const Argument &Item : List.Items)
    if (Item.Kind == Argument::Integer)
      Sizes.push_back(Item.Number);
  if (List.Kind != Argument::List || Sizes.size() != List.Items.size())
    return std::nullopt;
  return Sizes;
}

/// The strides of a dense tensor, if \p Order lists each of its axes once.
static std::optional<Shape> stridesFor(const Shape &Extents,
                                       const Shape &Order) {
  AxisList Axes;
  for (const Expr &Axis : Order)
    Axes.push_back(Axis.isConstant() ? Axis.constant() : -1);
  auto All = llvm::seq<int64_t>(Extents.size());
  if (!std::is_permutation(Axes.begin(), Axes.end(), All.begin(), All.end()))
    return std::nullopt;
  return denseStrides(Extents, Axes);
}

Error plugin::addInput(WeftGraphRef Graph, const char *Name, DLDataType Type,
                       const WeftArgument *Attributes, size_t NumAttributes,
                       WeftArgument *Result) {
  WEFT_REQUIRE(Result);
  auto Given = readArguments(Graph, Attributes, NumAttributes);
  if (!Given)
    return Given.takeError();
  Input Declared = {.Name = Name ? Name : ""};
  std::optional<Shape> Extents, Order;
  for (const Argument &A : *Given) {
    std::optional<Shape> Sizes = sizesOf(A);
    if (Sizes && Sizes->size() > limits::Rank)
      return limitExceeded("an input has at most " + Twine(limits::Rank) +
                           " axes");
    if (A.Keyword == "shape" && Sizes)
      Extents = Sizes;
    else if (A.Keyword == "order" && Sizes && !Declared.Strides)
      Order = Sizes;
    else if (A.Keyword == "strides" && Sizes && !Order)
      Declared.Strides = Sizes;
    else if (A.Keyword == "align" && A.Kind == Argument::Integer &&
             A.Number.isConstant() && llvm::isUInt<32>(A.Number.constant()))
      Declared.Alignment = A.Number.constant();
    else if (A.Keyword == "host" && A.Kind == Argument::Boolean)
      Declared.OnHost = A.Number.constant();
    else
      return invalidArgument("bad attribute '" + A.Keyword +
                             "': an input takes shape=[..], order=[..] or "
                             "strides=[..], align=N and host=true");
  }
  if (!Extents)
    return invalidArgument("an input needs the attribute 'shape'");
  if (Order && !(Declared.Strides = stridesFor(*Extents, *Order)))
    return invalidArgument("an input's order must list each of its axes once");
  Expected<DType> Element = typeOf(Type);
  if (!Element)
    return Element.takeError();
  Expected<Argument> Added =
      Graph->Build.addInput(Declared, *Element, *Extents);
  if (!Added)
    return Added.takeError();
  *Result = Graph->publish(std::move(*Added));
  return Error::success();
}

/// Such as "'x' f32[2, 3]", or for a tensor without a name "f32[3, 2] from
/// 'x'". That name is the nearest along the first operands.
static std::string describeTensor(const Graph &G, ValueId V) {
  std::string Type = nameOf(G[V].Type).str() + shapeText(G[V].Extents);
  // A name that the host has given to an input replaces the input's own.
  llvm::DenseMap<ValueId, StringRef> Names;
  for (const auto &[Name, Of] : G.Names)
    if (!Names.contains(Of) || G[Of].Opcode != Op::Input ||
        G.Inputs[G[Of].Bits].Name != Name)
      Names[Of] = Name;
  for (ValueId From = V;; From = G[From].Operands[0]) {
    if (std::string Name = Names.lookup(From).str(); !Name.empty())
      return From == V ? "'" + Name + "' " + Type
                       : Type + " from '" + Name + "'";
    if (G[From].Operands.empty())
      return Type;
  }
}

/// A host has no text in which a caret could show the op at fault, so this adds
/// the op's line in the host's source and its first tensors to \p Message.
static std::string explain(const WeftOpaqueGraph &Graph, StringRef Message,
                           ArrayRef<Argument> Arguments) {
  constexpr size_t MaxTensors = 4;
  SmallVector<std::string> Tensors;
  for (const Argument &A : Arguments)
    for (const Argument &Item : A.asList())
      if (Item.Kind == Argument::Tensor && Tensors.size() <= MaxTensors)
        Tensors.push_back(Tensors.size() < MaxTensors
                              ? describeTensor(Graph.Build.graph(), Item.Value)
                              : "more");
  std::string Text = Graph.SourceLine + Message.str();
  return Tensors.empty()
             ? Text
             : Text + " (given " + llvm::join(Tensors, " and ") + ")";
}

Error plugin::setSourceLine(WeftGraphRef Graph, const char *File,
                            uint32_t Line) {
  if (Error Err = checkOpen(Graph))
    return Err;
  Graph->SourceLine =
      File ? (File + Twine(':') + Twine(Line) + ": ").str() : "";
  return Error::success();
}

Error plugin::addOp(WeftGraphRef Graph, const char *Name,
                    const WeftArgument *Arguments, size_t NumArguments,
                    WeftArgument *Result) {
  WEFT_REQUIRE(Name);
  WEFT_REQUIRE(Result);
  if (Error Err = checkOpen(Graph))
    return Err;
  auto Explained = [&](Error Err, ArrayRef<Argument> Given) {
    return llvm::handleErrors(std::move(Err), [&](const Diagnostic &D) {
      return makeError(D.Code, explain(*Graph, D.Message, Given));
    });
  };
  auto Given = readArguments(Graph, Arguments, NumArguments);
  if (!Given)
    return Explained(Given.takeError(), {});
  Expected<Argument> Added =
      Graph->Build.call(Name, *Given, [&](Requirement &R) {
        R.Reason = explain(*Graph, R.Reason, *Given);
      });
  if (!Added)
    return Explained(Added.takeError(), *Given);
  *Result = Graph->publish(std::move(*Added));
  return Error::success();
}

Error plugin::addOutput(WeftGraphRef Graph, const WeftArgument *Tensor) {
  auto Given = readArguments(Graph, Tensor, 1);
  return Given ? Graph->Build.addOutput(Given->front()) : Given.takeError();
}

Error plugin::addCommand(WeftGraphRef Graph, const char *Name,
                         const WeftArgument *Arguments, size_t NumArguments,
                         WeftArgument *Result) {
  WEFT_REQUIRE(Name);
  auto Given = readArguments(Graph, Arguments, NumArguments);
  if (!Given)
    return Given.takeError();
  if (Error Err = appendCommand(Graph->Commands, {Name, std::move(*Given)}))
    return Err;
  if (Result) {
    Command &Added = Graph->Commands.back();
    Added.Result = (Name + Twine('_') + Twine(Graph->Commands.size())).str();
    *Result = Graph->publish(wordArgument(Added.Result));
  }
  return Error::success();
}

Error plugin::defineOp(WeftGraphRef Graph, const char *Name, const char *IR) {
  WEFT_REQUIRE(Name);
  WEFT_REQUIRE(IR);
  if (Error Err = checkOpen(Graph))
    return Err;
  return Graph->Build.addCustomOp({Name, IR});
}

Error plugin::setName(WeftGraphRef Graph, const WeftArgument *Tensor,
                      const char *Name) {
  WEFT_REQUIRE(Name);
  auto Given = readArguments(Graph, Tensor, 1);
  return Given ? Graph->Build.setName(Name, Given->front()) : Given.takeError();
}
