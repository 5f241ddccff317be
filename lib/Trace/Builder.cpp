//===- Builder.cpp - From ops to primitives -------------------------------===//
#include "OpTable.h"
#include "Syntax.h"
#include "weft/Support/Limits.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;
using namespace weft::trace;

static constexpr std::pair<llvm::StringLiteral, ArrayRef<OpInfo> (*)()>
    Sections[] = {{"Elementwise", elementwiseOps},
                  {"New tensors", creationOps},
                  {"Shapes", shapeOps},
                  {"Reductions and scans", reductionOps},
                  {"Windows", windowOps},
                  {"Resampling", resamplingOps},
                  {"Sorting", sortingOps},
                  {"Indexing", indexingOps},
                  {"Sizes and outputs", interfaceOps}};

/// NumPy's second names.
static constexpr std::pair<llvm::StringLiteral, llvm::StringLiteral>
    Synonyms[] = {{"absolute", "abs"},       {"acos", "arccos"},
                  {"acosh", "arccosh"},      {"amax", "max"},
                  {"amin", "min"},           {"asin", "arcsin"},
                  {"asinh", "arcsinh"},      {"atan", "arctan"},
                  {"atan2", "arctan2"},      {"atanh", "arctanh"},
                  {"bitwise_not", "invert"}, {"concat", "concatenate"},
                  {"mod", "remainder"},      {"pow", "power"},
                  {"true_divide", "divide"}};

static Expected<const OpInfo &> findOp(StringRef Name) {
  for (auto [Title, Ops] : Sections)
    for (const OpInfo &Info : Ops())
      if (Info.Name == Name && Info.Rule)
        return Info;
  for (auto [Second, First] : Synonyms)
    if (Second == Name)
      return findOp(First);
  SmallVector<StringRef> Names;
  for (auto [Title, Ops] : Sections)
    for (const OpInfo &Info : Ops())
      Names.push_back(Info.Name);
  return invalidProgram("unknown op '" + Name + "'" + suggest(Name, Names));
}

static Argument readDefault(StringRef Text) {
  if (int64_t Number = 0; !Text.getAsInteger(10, Number))
    return integerArgument(Number);
  if (Text == "true" || Text == "false")
    return booleanArgument(Text == "true");
  return Text == "none" ? Argument() : wordArgument(Text);
}

/// One argument for each parameter of \p Info.
static std::vector<Argument> bind(Composer &C, const OpInfo &Info,
                                  ArrayRef<Argument> Arguments) {
  SmallVector<StringRef, 8> Names, Defaults;
  for (StringRef Parameter : llvm::split(Info.Parameters, ", ")) {
    Names.push_back(Parameter.split('=').first);
    Defaults.push_back(Parameter.split('=').second);
  }
  auto Fail = [&](const Twine &Problem, std::string Hint = "") {
    C.fail(Problem + (Hint.empty()
                          ? "; it takes (" + Info.Parameters.str() + ")"
                          : Hint));
    return std::vector<Argument>();
  };

  std::vector<Argument> Bound(Names.size());
  bool ByName = false;
  for (auto [Position, A] : llvm::enumerate(Arguments)) {
    if (ByName && A.Keyword.empty())
      return Fail("an argument by position follows one by name");
    ByName = !A.Keyword.empty();
    size_t I = ByName ? llvm::find(Names, A.Keyword) - Names.begin() : Position;
    if (I >= Names.size())
      return ByName ? Fail("unknown argument '" + A.Keyword + "'",
                           suggest(A.Keyword, Names))
                    : Fail("too many arguments");
    if (!Bound[I].Keyword.empty())
      return Fail("'" + Names[I] + "' is given twice");
    if (A.Items.size() > limits::ListItems)
      C.fail("a list has more than " + Twine(limits::ListItems) + " items",
             ErrorCode::LimitExceeded);
    Bound[I] = A;
    Bound[I].Keyword = Names[I];
  }
  for (auto [A, Name, Default] : llvm::zip_equal(Bound, Names, Defaults)) {
    if (!A.Keyword.empty())
      continue;
    if (Default.empty())
      return Fail("'" + Name + "' is missing");
    A = readDefault(Default);
    A.Keyword = Name;
  }
  return Bound;
}

Expected<Argument>
Builder::call(StringRef Name, ArrayRef<Argument> Arguments,
              llvm::function_ref<void(Requirement &)> Explain) {
  // Given two numbers, `min` and `max` are Python's functions rather than
  // NumPy's reductions.
  if ((Name == "min" || Name == "max") && Arguments.size() == 2 &&
      Arguments[0].isLiteral() && Arguments[1].Keyword.empty())
    Name = Name == "min" ? "minimum" : "maximum";
  Expected<const OpInfo &> Info = findOp(Name);
  if (!Info)
    return Info.takeError();
  Composer C(G, Facts);
  std::vector<Argument> Bound = bind(C, *Info, Arguments);
  Argument Result = C.failed() ? Operand() : Info->Rule(C, Bound);
  Result.Keyword.clear();
  size_t Known = G.Requirements.size();
  Expected<Argument> Added = C.commit(std::move(Result), Name);
  if (Explain)
    llvm::for_each(llvm::drop_begin(G.Requirements, Known), Explain);
  return Added;
}

static void checkLayout(Composer &C, const Tensor &X,
                        const std::optional<Shape> &Strides,
                        int64_t Alignment) {
  if (Alignment < 1 || Alignment > 16 || !llvm::isPowerOf2_64(Alignment))
    C.fail("the alignment must be 1, 2, 4, 8 or 16 bytes");
  else if (Alignment < sizeOf(X.Type))
    C.fail("the alignment is less than the size of " + nameOf(X.Type));
  if (!Strides)
    return;
  if (Strides->size() != X.rank())
    return C.fail("shape " + shapeText(X.Extents) + " needs " +
                  Twine(X.rank()) + " strides, not " + Twine(Strides->size()));
  Expr Span;
  for (auto [Extent, Stride] : llvm::zip_equal(X.Extents, *Strides)) {
    C.checkSize(Stride);
    Span = Span + maximum(Stride, -Stride) *
                      std::max<int64_t>(Extent.min() - (Extent.min() > 0), 0);
  }
  if (Span.overflowed() || Span.min() > limits::Elements)
    C.fail("the strides reach too far", ErrorCode::LimitExceeded);
}

/// An output's elements must not share memory. This catches constant strides
/// that make them; a call checks the rest.
static void checkDistinct(Composer &C, const Tensor &X,
                          ArrayRef<Expr> Strides) {
  for (auto [Extent, Stride] : llvm::zip(X.Extents, Strides))
    if (Stride == 0 && Extent.min() > 1 && product(X.Extents) != 0)
      C.fail("a stride of 0 puts several results at one address");
}

Expected<Argument> Builder::addInput(Input I, DType Type,
                                     ArrayRef<Expr> Extents) {
  if (I.Name.empty())
    for (I.Name = "in" + std::to_string(G.Inputs.size());
         G.Names.count(I.Name) || Symbols.contains(I.Name);)
      I.Name += '_';
  if (Error Err = checkName(I.Name))
    return Err;

  Composer C(G, Facts);
  Tensor X = C.add({.Opcode = Op::Input,
                    .Type = Type,
                    .Extents = Shape(Extents),
                    .Bits = G.Inputs.size()});
  checkLayout(C, X, I.Strides, I.Alignment);
  if (I.OnHost && X.rank())
    C.fail("only a tensor of rank 0 can be on the host");
  if (G.Names.count(I.Name) || Symbols.contains(I.Name))
    C.fail("the name is taken");
  SmallVector<StringRef> Mentioned;
  for (ArrayRef<Expr> Sizes :
       {Extents, I.Strides ? ArrayRef(*I.Strides) : ArrayRef<Expr>()})
    for (const Expr &E : Sizes)
      E.forEachSymbol([&](const Atom &A) {
        if (!isName(A.Name) || A.Name == I.Name || G.Names.count(A.Name))
          C.fail("'" + A.Name + "' cannot name a size");
        Mentioned.push_back(A.Name);
      });

  Expected<Argument> Result = C.commit(Operand(X), "input '" + I.Name + "'");
  if (Result) {
    Symbols.insert_range(Mentioned);
    G.Names[I.Name] = I.Value = Result->Value;
    G.Inputs.push_back(std::move(I));
  }
  return Result;
}

Error Builder::addCustomOp(CustomOp Custom) {
  if (Error Err = checkName(Custom.Name))
    return Err;
  for (const CustomOp &Known : G.CustomOps)
    if (Known.Name == Custom.Name)
      return Known.IR == Custom.IR
                 ? Error::success()
                 : invalidProgram("the custom op '" + Custom.Name +
                                  "' is defined twice");
  G.CustomOps.push_back(std::move(Custom));
  return Error::success();
}

Error Builder::setName(StringRef Name, const Argument &Value) {
  if (Error Err = checkName(Name))
    return Err;
  if (Symbols.contains(Name))
    return invalidProgram("'" + Name + "' names a size");
  if (Value.Kind != Argument::Tensor || Value.Value >= G.size())
    return invalidArgument("'" + Name +
                           "' can only name a tensor of this graph");
  auto [Entry, IsNew] = G.Names.try_emplace(Name.str(), Value.Value);
  const Node &Old = G[Entry->second];
  if (Old.Opcode != Op::Input || G.Inputs[Old.Bits].Name != Name)
    Entry->second = Value.Value;
  return Error::success();
}

Error Builder::setFunctionName(StringRef Name) {
  if (Error Err = checkName(Name))
    return Err;
  G.Name = Name;
  return Error::success();
}

static void checkOutput(Composer &C, const Tensor &X, const Output &O) {
  const Graph &G = C.graph();
  checkLayout(C, X, O.Strides, O.Alignment);
  if (O.Strides)
    checkDistinct(C, X, *O.Strides);
  if (!O.Updates) {
    // New memory starts at the first element.
    for (const Expr &Stride : O.Strides.value_or(Shape()))
      if (Stride != 0 && C.proves(-Stride))
        C.fail("a new tensor cannot have the negative stride " + Stride.str());
    return;
  }
  if (*O.Updates >= G.Inputs.size())
    return C.fail("there is no input " + Twine(*O.Updates) + " to update");
  const Input &I = G.Inputs[*O.Updates];
  const Node &Target = G[I.Value];
  if (Target.Type != X.Type || Target.Extents != X.Extents)
    C.fail(nameOf(X.Type) + shapeText(X.Extents) + " cannot update '" + I.Name +
           "', which is " + nameOf(Target.Type) + shapeText(Target.Extents));
  if (I.OnHost)
    C.fail("'" + I.Name + "' is on the host, and cannot be updated");
  if (O.Strides && *O.Strides != stridesOf(G, I))
    C.fail("an update has the layout of its input");
  checkDistinct(C, X, stridesOf(G, I));
  if (G.isUpdated(*O.Updates))
    C.fail("'" + I.Name + "' is updated twice");
}

Error Builder::addOutput(const Argument &Value) {
  Composer C(G, Facts);
  Output O;
  for (const Argument &Note : Value.Items) {
    if (Note.Keyword == "strides")
      read(C, Note, Note.Keyword, O.Strides);
    else if (Note.Keyword == "align")
      O.Alignment = std::clamp<int64_t>(Note.Number.constant(), 0, UINT32_MAX);
    else if (Note.Keyword == "updates")
      O.Updates = Note.Number.constant();
  }
  Tensor X;
  read(C, Value, "return", X);
  if (!C.failed())
    checkOutput(C, X, O);
  Expected<Argument> Result =
      C.commit(Operand(X), "output " + std::to_string(G.Outputs.size()));
  if (!Result)
    return Result.takeError();
  O.Value = Result->Value;
  G.Outputs.push_back(std::move(O));
  return Error::success();
}

std::string weft::describeOps() {
  std::string Text;
  llvm::raw_string_ostream OS(Text);
  for (auto [Title, Ops] : Sections) {
    OS << "\n### " << Title << "\n\n| Op | Result |\n|---|---|\n";
    for (const OpInfo &Info : Ops())
      if (Info.Rule)
        OS << "| `" << Info.Name << '(' << Info.Parameters << ")` | "
           << Info.Summary << " |\n";
  }
  OS << "\nNumPy's second names work too:";
  for (llvm::ListSeparator Comma(","); auto [Second, First] : Synonyms)
    OS << Comma << " `" << Second << '`';
  OS << ".\n";
  return Text;
}
