//===- Printer.cpp - Writing .weft files ----------------------------------===//
// Each node is spelled as an op that, given these very operands, adds just it.
#include "Composer.h"
#include "Syntax.h"
#include "weft/Trace/Scalar.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include <charconv>
#include <cmath>
#include <set>

using namespace weft;
using namespace weft::trace;
using llvm::formatv;

template <typename Range, typename Function>
static std::string listText(const Range &Items, Function Text) {
  return "[" + llvm::join(llvm::map_range(Items, Text), ", ") + "]";
}

static std::string axesText(ArrayRef<int64_t> Axes) {
  return shapeText(Shape(Axes));
}

/// The fewest digits that give the same value of \p Type.
static std::string realText(double Value, DType Type) {
  if (!std::isfinite(Value))
    return std::string(std::signbit(Value) ? "-" : "") +
           (std::isnan(Value) ? "nan" : "inf");
  char Digits[32];
  double Short = Value;
  for (int Precision = 1; Precision <= 17; ++Precision) {
    auto Written = std::to_chars(Digits, std::end(Digits), Value,
                                 std::chars_format::general, Precision);
    if (std::from_chars(Digits, Written.ptr, Short).ec == std::errc() &&
        roundTo(Short, Type) == Value)
      break;
  }
  std::string Text(Digits, std::to_chars(Digits, std::end(Digits), Short).ptr);
  return Text.find_first_of(".e") == std::string::npos ? Text + ".0" : Text;
}

static std::string constantText(const Node &N) {
  std::string Op = "full", Value,
              Hex = "0x" + llvm::utohexstr(N.Bits, /*LowerCase=*/true);
  if (N.Type == DType::Bool) {
    Value = N.Bits ? "true" : "false";
  } else if (isInteger(N.Type)) {
    Wide Whole = toWhole(N.Bits, N.Type);
    Value = Whole > INT64_MAX ? Hex : std::to_string(int64_t(Whole));
  } else if (double Real = decodeFloat(N.Bits, N.Type);
             std::isnan(Real) &&
             N.Bits != encodeFloat(std::copysign(NAN, Real), N.Type)) {
    Op = "full_of_bits";
    Value = Hex;
  } else {
    Value = realText(Real, N.Type);
  }
  return formatv("{}({}, {}, {})", Op, shapeText(N.Extents), Value,
                 nameOf(N.Type));
}

/// "order" and the axes for dense \p Strides, else "strides" and those.
static std::pair<StringRef, std::string> layoutText(ArrayRef<Expr> Extents,
                                                    const Shape &Strides) {
  AxisList Order;
  Expr Step = 1;
  for (size_t Round = 0; Round < Extents.size(); ++Round) {
    // An axis of extent 1 shares its stride with the next one out.
    std::optional<int64_t> Next;
    for (int64_t D = Extents.size(); D--;)
      if (Strides[D] == Step && !llvm::is_contained(Order, D) &&
          (!Next || (Extents[D] == 1 && Extents[*Next] != 1)))
        Next = D;
    if (!Next)
      return {"strides", shapeText(Strides)};
    Order.insert(Order.begin(), *Next);
    Step = Step * Extents[*Next];
  }
  return {"order", axesText(Order)};
}

/// The slice as a subscript, if clamping cannot change that.
static std::optional<std::string> subscriptText(const Node &N,
                                                const Node &Source) {
  SmallVector<std::string> Items;
  for (auto [Offset, Step, Count, Extent] :
       llvm::zip_equal(N.Offsets, N.Axes, N.Extents, Source.Extents)) {
    if (Offset == 0 && Step == 1 && Count == Extent) {
      Items.push_back(":");
      continue;
    }
    Expr Stop = Offset + (Count - 1) * Step + 1;
    if (!Offset.isConstant() || !Count.isConstant() || !Extent.isConstant() ||
        Count == 0 || Step < 1 || Step > Extent.constant())
      return std::nullopt;
    Items.push_back((Offset == 0 ? "" : Offset.str()) + ":" +
                    (Stop == Extent ? "" : Stop.str()) +
                    (Step == 1 ? "" : ":" + std::to_string(Step)));
  }
  while (Items.size() > 1 && Items.back() == ":")
    Items.pop_back();
  return "[" + llvm::join(Items, ", ") + "]";
}

namespace {
struct Printer {
  const Module &M;
  llvm::raw_ostream &OS;
  const Graph &G = M.Function;
  std::vector<std::string> Names = G.valueNames();
  std::string operands(const Node &N, size_t First = 0) const {
    return listText(ArrayRef(N.Operands).drop_front(First),
                    [&](ValueId V) { return Names[V]; });
  }
  std::string reductionText(const Node &N) const;
  std::string nodeText(const Node &N) const;
  std::string outputText(const Output &O) const;
  void printSignature();
  void printFunction();
};
} // namespace

/// A reduction or a scan.
std::string Printer::reductionText(const Node &N) const {
  const Node &Source = G[N.Operands[0]];
  bool Scan = N.Opcode == Op::Scan;
  std::string Rest = "axis=" + (N.Axes.size() == 1 ? std::to_string(N.Axes[0])
                                                   : axesText(N.Axes));
  if (!Scan && !N.Axes.empty() && N.rank() == Source.rank())
    Rest += ", keepdims=true";
  bool Widens =
      N.Combine <= Combiner::Prod && !isFloat(N.Type) && sizeOf(N.Type) < 8;
  if (N.Operands.size() == 1 && N.Type == Source.Type && !N.Axes.empty() &&
      !Widens && !scansBackwards(N))
    return formatv("{}{}({}, {})", Scan ? "cum" : "", nameOf(N.Combine),
                   Names[N.Operands[0]], Rest);
  if (N.Operands.size() > 1)
    Rest += ", component=" + std::to_string(N.Bits);
  if (N.Type != G[N.Operands[N.Bits]].Type)
    Rest += ", dtype=" + nameOf(N.Type).str();
  if (scansBackwards(N))
    Rest += ", reverse=true";
  return formatv("{}({}, {}, {})", nameOf(N.Opcode), nameOf(N.Combine),
                 operands(N), Rest);
}

std::string Printer::nodeText(const Node &N) const {
  StringRef X =
      N.Operands.empty() ? StringRef() : StringRef(Names[N.Operands[0]]);
  StringRef Type = nameOf(N.Type);
  auto Call = [&](const auto &...Arguments) {
    SmallVector<std::string> Texts = {Twine(Arguments).str()...};
    return nameOf(N.Opcode).str() + "(" + llvm::join(Texts, ", ") + ")";
  };
  switch (N.Opcode) {
  case Op::Cast:
  case Op::Bitcast:
    return Call(X, Type);
  case Op::Custom:
    return Call(G.CustomOps[N.Bits].Name, operands(N), Type);
  case Op::WrapIndex:
    return Call(X, N.Offsets[0].str() + (N.Bits ? "" : ", wrap=false"));
  case Op::Constant:
    return constantText(N);
  case Op::Iota:
    return Call(N.Extents[0].str(), "dtype=" + Type);
  case Op::Size:
    return Call(N.Offsets[0].str(), Type);
  case Op::Random:
    return Call(X, shapeText(N.Extents),
                "stream=" + std::to_string(int64_t(N.Bits)));
  case Op::Broadcast:
  case Op::Reshape:
    return Call(X, "shape=" + shapeText(N.Extents));
  case Op::Permute:
    return Call(X, "axes=" + axesText(N.Axes));
  case Op::Slice:
    if (std::optional<std::string> Subscript =
            subscriptText(N, G[N.Operands[0]]))
      return X.str() + *Subscript;
    return Call(X, "offsets=" + shapeText(N.Offsets),
                "steps=" + axesText(N.Axes), "shape=" + shapeText(N.Extents));
  case Op::Pad: {
    auto Pair = [&](size_t D) {
      return shapeText({N.Offsets[D], N.Extents[D] - N.Offsets[D] -
                                          G[N.Operands[0]].Extents[D]});
    };
    return Call(X, "pad_width=" + listText(llvm::seq<size_t>(N.rank()), Pair),
                "constant_values=" + Names[N.Operands[1]]);
  }
  case Op::Concatenate:
    return Call(operands(N), "axis=" + std::to_string(N.Axes[0]));
  case Op::Reduce:
  case Op::Scan:
    return reductionText(N);
  case Op::Sort: {
    std::string Rest = "axis=" + std::to_string(N.Axes[0]) +
                       (N.Combine == Combiner::Max ? ", descending=true" : "");
    if (N.Offsets[0] == N.Extents[N.Axes[0]])
      return (N.Bits ? "arg" : "") + Call(X, Rest);
    return "partial_" +
           Call(X, N.Offsets[0].str(), Rest + (N.Bits ? ", indices=true" : ""));
  }
  case Op::Gather:
    return Call(X, operands(N, 1),
                "axes=" + axesText(N.Axes) + (N.Bits ? ", nan=true" : ""));
  case Op::Scatter:
    return Call(
        X, Names[N.Operands[1]], operands(N, 2), "axes=" + axesText(N.Axes),
        "join=" + nameOf(N.Combine) + (N.Bits ? ", in_place=true" : ""));
  default:
    // With the product on the right, the rewrites pair the same two ops again.
    if (N.Opcode == Op::Fma && N.Bits)
      return formatv("{} + {} * {}", Names[N.Operands[2]], X,
                     Names[N.Operands[1]]);
    if (N.Opcode == Op::Div && N.Bits)
      return formatv("approximate_divide({}, {})", X, Names[N.Operands[1]]);
    if (N.Opcode == Op::Matmul && !isFloat(N.Type))
      return Call(X, Names[N.Operands[1]], "dtype=" + Type);
    if (N.Opcode == Op::Exp && N.Bits)
      return formatv("approximate_exp({})", X);
    for (const BinaryOperator &Infix : BinaryOperators)
      if (Infix.Name == nameOf(N.Opcode))
        return formatv("{} {} {}", X, Infix.Symbol, Names[N.Operands[1]]);
    return Call(StringRef(operands(N)).drop_front().drop_back());
  }
}

std::string Printer::outputText(const Output &O) const {
  std::string Text = Names[O.Value], Layout;
  if (O.Updates)
    Text = formatv("update({}, {})", G.Inputs[*O.Updates].Name, Text);
  if (O.Strides) {
    auto [Keyword, List] = layoutText(G[O.Value].Extents, *O.Strides);
    Layout = formatv(", {}={}", Keyword, List);
  }
  if (O.Alignment != Output().Alignment)
    Layout += ", align=" + std::to_string(O.Alignment);
  return Layout.empty() ? Text : "layout(" + Text + Layout + ")";
}

static void forEachSymbol(ArrayRef<Argument> Arguments,
                          llvm::function_ref<void(const Atom &)> Visit) {
  for (const Argument &A : Arguments) {
    A.Number.forEachSymbol(Visit);
    A.Holds.Value.forEachSymbol(Visit);
    forEachSymbol(A.Items, Visit);
  }
}

/// The symbols that no input mentions.
static std::set<StringRef> looseSymbols(const Module &M) {
  const Graph &G = M.Function;
  std::set<StringRef> Loose;
  auto Insert = [&](const Atom &A) { Loose.insert(A.Name); };
  G.forEachSymbol(Insert);
  if (M.Schedule)
    for (const Command &C : *M.Schedule)
      forEachSymbol(C.Arguments, Insert);
  for (const Input &I : G.Inputs)
    for (const Shape &Sizes : {G[I.Value].Extents, I.Strides.value_or(Shape())})
      for (const Expr &E : Sizes)
        E.forEachSymbol([&](const Atom &A) { Loose.erase(A.Name); });
  return Loose;
}

void Printer::printSignature() {
  SmallVector<std::string> Parameters;
  for (const Input &I : G.Inputs) {
    const Node &N = G[I.Value];
    std::string Text =
        formatv("{}: {}{}", I.Name, nameOf(N.Type), shapeText(N.Extents));
    if (I.Strides) {
      auto [Keyword, List] = layoutText(N.Extents, *I.Strides);
      Text += formatv(" {} {}", Keyword, List);
    }
    if (I.Alignment != Input().Alignment)
      Text += " align " + std::to_string(I.Alignment);
    Parameters.push_back(Text + (I.OnHost ? " host" : ""));
  }
  for (StringRef Symbol : looseSymbols(M))
    Parameters.push_back(Symbol.str() + ": size");
  std::string Head = "func " + G.Name + "(",
              List = llvm::join(Parameters, ", ");
  if (Head.size() + List.size() > 96)
    List = llvm::join(Parameters, ",\n" + std::string(Head.size(), ' '));
  OS << Head << List << ") {\n";
}

void Printer::printFunction() {
  for (const CustomOp &Custom : G.CustomOps) {
    OS << "custom " << Custom.Name << " = \"";
    for (char C : Custom.IR)
      OS << (C == '"' || C == '\\' ? "\\" : "") << C;
    OS << "\"\n";
  }
  printSignature();
  for (const Condition &C : G.Requirements)
    OS << "  require(" << C.str() << ")\n";

  llvm::StringSet<> Printed(llvm::from_range, Names);
  std::vector<SmallVector<StringRef, 0>> Aliases(G.size());
  for (const auto &[Name, V] : G.Names)
    if (!Printed.contains(Name))
      Aliases[V].push_back(Name);
  for (ValueId V = 0; V < G.size(); ++V) {
    if (const Node &N = G[V]; N.Opcode != Op::Input)
      OS << formatv("  {0,-43} // {1}{2}\n", Names[V] + " = " + nodeText(N),
                    nameOf(N.Type), shapeText(N.Extents));
    for (StringRef Alias : Aliases[V])
      OS << "  " << Alias << " = " << Names[V] << '\n';
  }
  OS << "  return ";
  for (llvm::ListSeparator Comma; const Output &O : G.Outputs)
    OS << Comma << outputText(O);
  OS << "\n}\n";
}

static std::string argumentText(const Argument &A) {
  std::string Keyword = A.Keyword.empty() ? "" : A.Keyword + "=";
  switch (A.Kind) {
  case Argument::None:
    return Keyword + "none";
  case Argument::Integer:
    return Keyword + (A.Number.isConstant()
                          ? std::to_string(A.Number.constant())
                          : A.Number.str());
  case Argument::Real:
    return Keyword + realText(A.Float, DType::F64);
  case Argument::Boolean:
    return Keyword + (A.Number == 0 ? "false" : "true");
  case Argument::Word:
    return Keyword + A.Text;
  case Argument::List:
    return Keyword + listText(A.Items, argumentText);
  case Argument::Test:
    return Keyword + A.Holds.str();
  case Argument::Tensor:
    break;
  }
  llvm_unreachable("commands name their tensors by word");
}

std::string weft::printModule(const Module &M) {
  std::string Text;
  llvm::raw_string_ostream OS(Text);
  Printer{M, OS}.printFunction();
  if (!M.Schedule)
    return Text;
  OS << "schedule {\n";
  for (const Command &C : *M.Schedule)
    OS << "  " << C.Result << (C.Result.empty() ? "" : " = ") << C.Name << '('
       << llvm::join(llvm::map_range(C.Arguments, argumentText), ", ") << ")\n";
  OS << "}\n";
  return Text;
}
