//===- Parser.cpp - Reading .weft files -----------------------------------===//
// Recursive descent that calls the builder as it goes, so there is no syntax
// tree. The first error turns the input into its end, which unwinds every loop.
#include "Lexer.h"
#include "OpTable.h"
#include "Syntax.h"
#include "weft/Support/Limits.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SaveAndRestore.h"
#include <charconv>
#include <cmath>

using namespace weft;
using namespace weft::trace;

namespace {
class Parser {
public:
  explicit Parser(StringRef Text) : Input(Text) {
    if (Text.size() > limits::FileBytes)
      fail({1, 1},
           "the text is longer than " + Twine(limits::FileBytes >> 20) + " MiB",
           ErrorCode::LimitExceeded);
    advance();
  }
  Expected<Module> parseFile();

private:
  void fail(Location Where, const Twine &Message,
            ErrorCode Code = ErrorCode::InvalidProgram);
  void check(Error Err, Location Where);
  void expected(const Twine &What, ArrayRef<StringRef> Choices = {});
  Token advance();
  bool at(StringRef Text) const { return Current.Text == Text; }
  bool accept(StringRef Text) { return at(Text) && (advance(), true); }
  void expect(StringRef Text);
  StringRef peek() const { return Lexer(Input).next().Text; }
  void skipNewlines();
  Token parseName(StringRef What);
  void parseList(StringRef Close, llvm::function_ref<void()> Item);
  void parseBlock(llvm::function_ref<void()> Statement);

  Argument apply(StringRef Name, ArrayRef<Argument> Arguments, Location Where);
  Argument lookUp(const Token &Name);
  Argument parseNumber(bool Negative);
  std::vector<Argument> parseArguments();
  Argument parsePrimary();
  Argument parseSubscript();
  Argument parseUnary();
  Argument parseExpression(unsigned Precedence = 1);
  Expr parseSize();
  Shape parseSizes();

  void parseCustomOp();
  void parseParameter();
  void bind(const Token &Name, Argument Value);
  void parseStatement();
  void parseFunction();
  Command parseCommand();

  Lexer Input;
  Token Current;
  std::optional<Diagnostic> Failure;
  Builder Build;
  llvm::StringMap<Argument> Values;
  llvm::StringSet<> Symbols;
  /// What a name that is neither means: a new symbol, a mistake, or a word.
  enum { Signature, Body, Schedule } Section = Signature;
  unsigned Depth = 0;
  bool Returned = false;
};
} // namespace

void Parser::fail(Location Where, const Twine &Message, ErrorCode Code) {
  if (Section == Schedule && Code == ErrorCode::InvalidProgram)
    Code = ErrorCode::InvalidSchedule;
  if (!Failure)
    Failure.emplace(Code, Message.str(), Where);
  Input = Lexer("");
  Current = {};
}

void Parser::check(Error Err, Location Where) {
  llvm::handleAllErrors(std::move(Err), [&](const Diagnostic &D) {
    fail(Where, D.Message, D.Code);
  });
}

void Parser::expected(const Twine &What, ArrayRef<StringRef> Choices) {
  std::string Found = Current.Kind == Token::End      ? "the end of the file"
                      : Current.Kind == Token::String ? "a string"
                      : Current.Kind == Token::Newline && !at(";")
                          ? "the end of the line"
                          : "'" + Current.Text.take_front(40).str() + "'";
  fail(Current.Where,
       "expected " + What + ", not " + Found +
           (Current.Kind == Token::Name ? suggest(Current.Text, Choices) : ""));
}

static std::string describeInvalid(char C) {
  if (C == '"')
    return "the string never ends";
  if (C == '\0' || C == '\xFF' || C == '\xFE')
    return "this is not UTF-8 text";
  if (!llvm::isPrint(C))
    return "only comments can hold characters other than printable ASCII";
  return std::string("unexpected '") + C + "'" +
         (C == '#'   ? "; comments start with '//'"
          : C == '.' ? "; ops are functions, as in sum(x)"
          : C == '!' ? "; 'not' is '~'"
                     : "");
}

Token Parser::advance() {
  Token Old = std::exchange(Current, Input.next());
  if (Current.Kind == Token::Invalid)
    fail(Current.Where, describeInvalid(Current.Text[0]));
  if (Current.Kind == Token::Name && isName(Current.Text))
    check(checkName(Current.Text), Current.Where);
  return Old;
}

void Parser::expect(StringRef Text) {
  if (!accept(Text))
    expected("'" + Text + "'", Text);
}

void Parser::skipNewlines() {
  while (Current.Kind == Token::Newline)
    advance();
}

Token Parser::parseName(StringRef What) {
  if (Current.Kind != Token::Name || !isName(Current.Text))
    expected(What);
  return advance();
}

void Parser::parseList(StringRef Close, llvm::function_ref<void()> Item) {
  for (unsigned Count = 1; !Failure && !accept(Close); ++Count) {
    if (Count > limits::ListItems)
      fail(Current.Where,
           "the list has more than " + Twine(limits::ListItems) + " items",
           ErrorCode::LimitExceeded);
    Item();
    if (!accept(",") && !at(Close))
      expected("',' or '" + Close + "'");
  }
}

void Parser::parseBlock(llvm::function_ref<void()> Statement) {
  skipNewlines();
  expect("{");
  for (skipNewlines(); !Failure && !at("}"); skipNewlines()) {
    if (Current.Kind == Token::End)
      expected("'}'");
    Statement();
    if (Current.Kind != Token::Newline && !at("}"))
      expected(Current.Kind == Token::End ? "'}'" : "the end of the line");
  }
}

Argument Parser::apply(StringRef Name, ArrayRef<Argument> Arguments,
                       Location Where) {
  if (Failure)
    return {};
  // In a command a bare name is a word, until it takes part in arithmetic.
  std::vector<Argument> Sizes;
  if (Section == Schedule) {
    Sizes = Arguments;
    for (Argument &A : Sizes)
      if (A.Kind == Argument::Word && Symbols.contains(A.Text))
        A = integerArgument(Expr::symbol(A.Text));
      else if (A.Kind == Argument::Word)
        fail(Where, "'" + A.Text + "' is not a size of the function");
    Arguments = Sizes;
  }
  auto Locate = [&](Requirement &R) { R.Where = Where; };
  Argument Result;
  check(Build.call(Name, Arguments, Locate).moveInto(Result), Where);
  if (Section != Body &&
      (Result.Kind == Argument::Tensor || Result.Kind == Argument::List))
    fail(Where, "only sizes can be computed here");
  return Result;
}

Argument Parser::lookUp(const Token &Name) {
  if (Section == Schedule)
    return wordArgument(Name.Text);
  auto Found = Values.find(Name.Text);
  if (Found == Values.end() && Section == Signature)
    Symbols.insert(Name.Text);
  if (Found != Values.end() || Symbols.contains(Name.Text)) {
    Argument Value = Found != Values.end()
                         ? Found->second
                         : integerArgument(Expr::symbol(Name.Text));
    if (Value.Kind != Argument::Word)
      Value.Text = Name.Text;
    return Value;
  }

  SmallVector<StringRef> Words = typeNames();
  for (unsigned I = 0; I < NumCombiners; ++I)
    Words.push_back(nameOf(Combiner(I)));
  llvm::append_range(Words, llvm::make_first_range(ScatterOps));
  llvm::append_range(Words, SamplingModes);
  llvm::append_range(Words, SamplingEdges);
  for (const CustomOp &Custom : Build.graph().CustomOps)
    Words.push_back(Custom.Name);
  if (!llvm::is_contained(Words, Name.Text)) {
    Words.insert(Words.begin(), Values.keys().begin(), Values.keys().end());
    Words.append(Symbols.keys().begin(), Symbols.keys().end());
    Words.append({"true", "false", "none", "inf", "nan", "return"});
    fail(Name.Where,
         "unknown name '" + Name.Text + "'" + suggest(Name.Text, Words));
  }
  return wordArgument(Name.Text);
}

Argument Parser::parseNumber(bool Negative) {
  Token T = advance();
  StringRef Text = T.Text;
  bool Hex = Text.consume_front_insensitive("0x");
  std::from_chars_result Read;
  Argument Result;
  if (Hex || llvm::all_of(Text, llvm::isDigit)) {
    uint64_t Bits = 0;
    Read = std::from_chars(Text.begin(), Text.end(), Bits, Hex ? 16 : 10);
    if (!Hex && Bits > uint64_t(INT64_MAX) + Negative)
      fail(T.Where,
           "an integer of 2^63 or more must be written in hexadecimal, or as a "
           "float",
           ErrorCode::LimitExceeded);
    Result = integerArgument(int64_t(Negative ? -Bits : Bits));
    Result.Unsigned = !Negative && Bits > INT64_MAX;
  } else {
    double Value = 0;
    Read = std::from_chars(Text.begin(), Text.end(), Value);
    Result = realArgument(Negative ? -Value : Value);
  }
  if (Read.ec == std::errc::result_out_of_range)
    fail(T.Where, "the number does not fit 64 bits", ErrorCode::LimitExceeded);
  else if (Read.ec != std::errc() || Read.ptr != Text.end())
    fail(T.Where, "'" + T.Text.take_front(40) + "' is not a number");
  return Result;
}

std::vector<Argument> Parser::parseArguments() {
  std::vector<Argument> Arguments;
  expect("(");
  parseList(")", [&] {
    StringRef Keyword;
    if (Current.Kind == Token::Name && peek() == "=") {
      Keyword = advance().Text;
      advance();
    }
    Arguments.push_back(parseExpression());
    Arguments.back().Keyword = Keyword;
  });
  return Arguments;
}

/// Counts the items in \p A, nested ones included. A list that is too deep
/// counts as too long.
static size_t countItems(const Argument &A, unsigned Depth = 0) {
  size_t Weight = Depth > limits::Nesting ? limits::ListItems : A.Items.size();
  for (const Argument &Item : A.Items)
    Weight += countItems(Item, Depth + 1);
  return Weight;
}

Argument Parser::parsePrimary() {
  Token First = Current;
  if (First.Kind == Token::Number)
    return parseNumber(/*Negative=*/false);
  if (at("(") || at("[")) {
    // A tuple is a list.
    Argument List = listArgument({});
    bool Grouping = advance().Text == "(";
    size_t Weight = 0;
    parseList(Grouping ? ")" : "]", [&] {
      List.Items.push_back(parseExpression());
      Grouping &= !at(",");
      // Names can put more into a list than the text shows.
      if ((Weight += countItems(List.Items.back(), 1)) > limits::ListItems)
        fail(First.Where, "the list is too long or too deep",
             ErrorCode::LimitExceeded);
    });
    return Grouping && !List.Items.empty() ? std::move(List.Items[0])
                                           : std::move(List);
  }
  if (First.Kind != Token::Name || at("return")) {
    expected("a value");
    return {};
  }
  advance();
  if (at("("))
    return apply(First.Text, parseArguments(), First.Where);
  if (isName(First.Text))
    return lookUp(First);
  std::string Literal = First.Text.lower();
  if (Literal == "inf" || Literal == "nan")
    return realArgument(Literal == "inf" ? INFINITY : NAN);
  return Literal == "none" ? Argument() : booleanArgument(Literal == "true");
}

Argument Parser::parseSubscript() {
  if (accept("..."))
    return wordArgument("...");
  auto Bound = [&] {
    return at(":") || at(",") || at("]") ? Argument() : parseExpression();
  };
  Location Where = Current.Where;
  Argument Start = at(":") ? Argument() : parseExpression();
  if (Start.Kind == Argument::List)
    fail(Where, "a list cannot be a subscript");
  if (!accept(":"))
    return Start;
  Argument Stop = Bound();
  return listArgument({Start, Stop, accept(":") ? Bound() : Argument()});
}

Argument Parser::parseUnary() {
  llvm::SaveAndRestore Deeper(Depth, Depth + 1);
  if (Depth > limits::Nesting)
    fail(Current.Where,
         "expressions nest more than " + Twine(limits::Nesting) + " deep",
         ErrorCode::LimitExceeded);
  if (at("-") || at("~") || at("+")) {
    Token Sign = advance();
    // The sign is parsed with the number, because the least i64 has no positive
    // counterpart.
    if (Sign.Text == "-" && Current.Kind == Token::Number && peek() != "**")
      return parseNumber(/*Negative=*/true);
    Argument X = parseUnary();
    return Sign.Text == "+"
               ? X
               : apply(Sign.Text == "-" ? "negative" : "invert", X, Sign.Where);
  }
  Argument X = parsePrimary();
  while (at("[")) {
    Location Where = advance().Where;
    Argument Key = listArgument({});
    parseList("]", [&] { Key.Items.push_back(parseSubscript()); });
    X = apply("subscript", {std::move(X), std::move(Key)}, Where);
  }
  if (!at("**"))
    return X;
  Location Where = advance().Where;
  skipNewlines();
  return apply("power", {std::move(X), parseUnary()}, Where);
}

Argument Parser::parseExpression(unsigned Precedence) {
  Argument Left = parseUnary();
  for (bool Compared = false; Current.Kind == Token::Punctuation;) {
    const auto *Found = llvm::find_if(
        BinaryOperators, [&](const BinaryOperator &O) { return at(O.Symbol); });
    if (Found == std::end(BinaryOperators) || Found->Precedence < Precedence)
      break;
    Location Where = advance().Where;
    if (Found->Precedence == 1 && std::exchange(Compared, true))
      fail(Where, "comparisons do not chain; write (a < b) & (b < c)");
    skipNewlines();
    Left =
        apply(Found->Name,
              {std::move(Left), parseExpression(Found->Precedence + 1)}, Where);
  }
  return Left;
}

Expr Parser::parseSize() {
  Location Where = Current.Where;
  Argument Size = parseExpression();
  if (Size.Kind != Argument::Integer)
    fail(Where, "expected an integer or a symbolic size");
  return Size.Number;
}

Shape Parser::parseSizes() {
  Shape Sizes;
  expect("[");
  parseList("]", [&] { Sizes.push_back(parseSize()); });
  return Sizes;
}

void Parser::parseCustomOp() {
  Token Name = parseName("the op's name");
  expect("=");
  skipNewlines();
  if (Current.Kind != Token::String)
    return expected("LLVM IR in double quotes");
  CustomOp Custom{Name.Text.str(), ""};
  StringRef Text = advance().Text.drop_front().drop_back();
  for (size_t I = 0; I < Text.size(); ++I) {
    // Any other backslash is one of LLVM's own escapes.
    I += Text[I] == '\\' && (Text[I + 1] == '"' || Text[I + 1] == '\\');
    Custom.IR += Text[I];
  }
  check(Build.addCustomOp(std::move(Custom)), Name.Where);
}

void Parser::parseParameter() {
  Token Name = parseName("a parameter's name");
  expect(":");
  if (accept("size")) {
    if (Values.contains(Name.Text))
      fail(Name.Where, "'" + Name.Text + "' names a tensor");
    if (isNumbered(Name.Text))
      fail(Name.Where, NumberedSize);
    Symbols.insert(Name.Text);
    return;
  }
  std::optional<DType> Type = parseDType(Current.Text);
  if (!Type)
    return expected("a type", typeNames());
  advance();
  Shape Extents = parseSizes();

  weft::Input Declared{.Name = Name.Text.str()};
  while (Current.Kind == Token::Name) {
    Location Where = Current.Where;
    if ((at("order") || at("strides")) && Declared.Strides) {
      fail(Where, "the input already has a layout");
    } else if (accept("strides")) {
      Declared.Strides = parseSizes();
    } else if (accept("order")) {
      Graph Scratch;
      Guards NoFacts;
      Composer C(Scratch, NoFacts);
      AxisList Order;
      read(C, parseExpression(), "order", Order);
      Declared.Strides = stridesInOrder(C, Extents, Order);
      check(C.commit({}, "input '" + Declared.Name + "'").takeError(), Where);
    } else if (accept("align")) {
      Expr Bytes = parseSize();
      Declared.Alignment =
          Bytes.isConstant()
              ? std::clamp<int64_t>(Bytes.constant(), 0, UINT32_MAX)
              : 0;
    } else if (accept("host")) {
      Declared.OnHost = true;
    } else {
      expected("',' or ')'", {"order", "strides", "align", "host"});
    }
  }
  if (Symbols.contains(Name.Text))
    fail(Name.Where, "'" + Name.Text + "' names a size");
  if (!Failure)
    check(Build.addInput(Declared, *Type, Extents).moveInto(Values[Name.Text]),
          Name.Where);
}

void Parser::bind(const Token &Name, Argument Value) {
  if (Symbols.contains(Name.Text))
    fail(Name.Where, "'" + Name.Text + "' names a size");
  if (Value.Kind == Argument::Tensor && !Failure)
    check(Build.setName(Name.Text, Value), Name.Where);
  Values[Name.Text] = std::move(Value);
}

void Parser::parseStatement() {
  Location Where = Current.Where;
  if (Returned)
    return expected("'}' after the return");
  if (accept("return")) {
    Returned = true;
    do {
      Where = Current.Where;
      Argument Value = parseExpression();
      for (const Argument &Item : Value.asList())
        if (!Failure)
          check(Build.addOutput(Item), Where);
    } while (accept(",") && (skipNewlines(), !at("}")));
    return;
  }
  if (StringRef Next = peek(); Next != "=" && Next != ",") {
    if (parseExpression().Kind != Argument::None)
      fail(Where, "the value is not used; assign it or return it");
    return;
  }

  SmallVector<Token, 2> Names;
  bool Unpack = false;
  do
    Names.push_back(parseName("a name"));
  while (accept(",") && (Unpack = true) && !at("="));
  expect("=");
  skipNewlines();
  Argument Value = parseExpression();
  if (!Unpack)
    return bind(Names[0], std::move(Value));
  if (at(","))
    Value = listArgument({std::move(Value)});
  while (Value.Items.size() <= Names.size() && accept(","))
    Value.Items.push_back(parseExpression());
  if (Value.Kind != Argument::List || Value.Items.size() != Names.size())
    return fail(Where, "expected a list of " + Twine(Names.size()) +
                           " values for these names");
  for (auto [Name, Item] : llvm::zip_equal(Names, Value.Items))
    bind(Name, std::move(Item));
}

void Parser::parseFunction() {
  expect("func");
  Token Name = parseName("the function's name");
  check(Build.setFunctionName(Name.Text), Name.Where);
  expect("(");
  parseList(")", [&] { parseParameter(); });
  Section = Body;
  parseBlock([&] { parseStatement(); });
  if (Build.graph().Outputs.empty())
    fail(Current.Where, "the function returns nothing");
  expect("}");
}

Command Parser::parseCommand() {
  Command C{.Where = Current.Where};
  if (peek() == "=") {
    C.Result = parseName("a name").Text;
    advance();
  }
  C.Name = parseName("a schedule command").Text;
  C.Arguments = parseArguments();
  return C;
}

Expected<Module> Parser::parseFile() {
  Module M;
  for (skipNewlines(); accept("custom"); skipNewlines())
    parseCustomOp();
  parseFunction();
  // The schedule's arithmetic leaves the function alone.
  M.Function = std::exchange(Build, {}).take();
  skipNewlines();
  if (accept("schedule")) {
    Section = Schedule;
    M.Schedule.emplace();
    parseBlock([&] {
      Location Where = Current.Where;
      check(appendCommand(*M.Schedule, parseCommand()), Where);
    });
    expect("}");
    skipNewlines();
  }
  if (Current.Kind != Token::End)
    expected(M.Schedule ? "the end of the file"
                        : "'schedule' or the end of the file",
             {"schedule"});
  if (Failure)
    return makeError(Failure->Code, Failure->Message, Failure->Where);
  return M;
}

Expected<Module> weft::parseModule(StringRef Text) {
  return Parser(Text).parseFile();
}
