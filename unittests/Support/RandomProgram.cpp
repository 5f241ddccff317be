//===- RandomProgram.cpp - Seeded programs for property tests -------------===//
// Proposes one statement at a time, and keeps it if the parser accepts it.
#include "Support/Generator.h"
#include "llvm/ADT/Sequence.h"

using namespace weft;
using namespace weft::generator;

string ProgramText::str() const {
  string Text = "func fuzzed(";
  for (llvm::ListSeparator Comma(",\n            ");
       const Definition &D : Parameters)
    Text += StringRef(Comma).str() + D.Name + ": " + D.Text;
  Text += ") {\n";
  for (const Definition &D : Statements)
    Text += "  " + D.Name + " = " + D.Text + "\n";
  Text += "  return " + llvm::join(Results, ", ") + "\n}\n";
  if (!Schedule)
    return Text;
  Text += "schedule {\n";
  for (const string &Line : *Schedule)
    Text += "  " + Line + "\n";
  return Text + "}\n";
}

SmallVector<StringRef> weft::wordsOf(StringRef Text) {
  SmallVector<StringRef> Words;
  llvm::SplitString(Text, Words, " \n()[]{},:=+-*/%@<>&|^~!");
  return Words;
}

string Generator::word(StringRef Choices) {
  SmallVector<StringRef> Words;
  Choices.split(Words, ' ');
  return Words[below(Words.size())].str();
}

DType Generator::type() {
  return chance(70) ? Usual : DType(below(unsigned(DType::F64) + 1));
}

Expr Generator::extent() {
  int64_t Size = chance(2) ? 0
                 : chance(50)
                     ? pick({1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16})
                     : pick({13, 24, 31, 32, 33, 48, 63, 64, 64, 65, 97, 100,
                             127, 128, 128, 129, 255, 256, 257});
  if (Budget > 20000 && chance(30))
    Size = pick({768, 1000, 1023, 1024, 1025, 4096, 4099, 8192, 16385, 32768,
                 50257, 131072});
  if (!Symbolic || chance(50))
    return Size;
  string Name = word("B M N");
  P.Sizes.try_emplace(Name, Size);
  return Expr::symbol(Name);
}

Shape Generator::shape() {
  while (true) {
    SymbolValues Before = P.Sizes;
    Shape Extents(pick({0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5}));
    double Count = 1;
    for (Expr &E : Extents)
      Count *= std::max<int64_t>(valueOf(E = extent()), 1);
    if (Count <= Budget)
      return Extents;
    P.Sizes = Before;
  }
}

AxisList Generator::permutation(int64_t Rank) {
  AxisList Order = llvm::to_vector<4>(llvm::seq(Rank));
  for (int64_t I = 1; I < Rank; ++I)
    std::swap(Order[I], Order[below(I + 1)]);
  return Order;
}

string Generator::axes(int64_t Rank) {
  if (chance(65))
    return text(chance(50) ? -1 : below(Rank));
  AxisList Some = permutation(Rank);
  Some.resize(1 + below(Rank));
  return list(Some);
}

/// Strides in any order and with gaps.
Shape Generator::strides(ArrayRef<Expr> Extents, bool MayReverse,
                         bool MayOverlap) {
  Shape Strides(Extents.size());
  Expr Step = pick({1, 1, 1, 2});
  AxisList Order = chance(50)
                       ? permutation(Extents.size())
                       : llvm::to_vector<4>(llvm::seq<int64_t>(Extents.size()));
  for (int64_t D : llvm::reverse(Order)) {
    if (MayOverlap && chance(30))
      continue;
    Strides[D] = chance(15) && MayReverse ? -Step : Step;
    Step = Step * Extents[D] + pick({0, 0, 1, 8});
  }
  return Strides;
}

Value Generator::input(DType Type, ArrayRef<Expr> Extents) {
  Value X{"x" + text(P.Parameters.size()), Type, Shape(Extents),
          int64_t(Extents.size())};
  string Text = nameOf(Type).str() + list(Extents);
  bool Overlaps = chance(20);
  if (Extents.empty() && chance(50)) {
    Text += " host";
    ReadOnly.push_back(X.Name);
  } else if (OddLayouts) {
    if (chance(40)) {
      Text += " order " + list(permutation(X.rank()));
    } else if (chance(40)) {
      Text += " strides " + list(strides(Extents, true, Overlaps));
      if (Overlaps)
        ReadOnly.push_back(X.Name);
    }
    if (chance(20))
      Text += " align " + text(std::min<int64_t>(sizeOf(Type) << below(2), 8));
  }
  P.Parameters.push_back({X.Name, Text});
  return Values.emplace_back(X);
}

Value Generator::value() {
  if (Values.empty() || chance(Scheduled ? 2 : 6)) {
    DType Type = type();
    return input(Type, shape());
  }
  return chance(65) ? Values.back() : Values[below(Values.size())];
}

/// Something that broadcasts with \p X.
string Generator::partner(const Value &X, DType Type, bool Literal) {
  if (Literal && chance(25))
    return !P.Sizes.empty() && chance(20) ? P.Sizes.begin()->first
           : isFloat(Type) ? word("0.5 2 -1.5 0.1 3 0 1 1e-3 -inf")
                           : word("1 2 3 7 0 -1 100");
  std::vector<string> Fitting;
  for (const Value &Y : Values)
    if (Y.Name != X.Name && llvm::all_of(llvm::zip(llvm::reverse(X.Extents),
                                                   llvm::reverse(Y.Extents)),
                                         [](auto Pair) {
                                           auto [A, B] = Pair;
                                           return A == B || A == 1 || B == 1;
                                         }))
      Fitting.push_back(Y.Name);
  if (!Fitting.empty() && chance(70))
    return Fitting[below(Fitting.size())];
  Shape Extents(
      ArrayRef(X.Extents).drop_front(chance(30) ? below(X.rank() + 1) : 0));
  for (Expr &E : Extents)
    E = chance(20) ? 1 : E == 1 && chance(30) ? pick({2, 5, 32}) : E;
  return input(Type, Extents).Name;
}

/// Integer arithmetic on the positions along an axis of \p Extent.
string Generator::counted(const Expr &Extent) {
  string Text = fill("arange({})", {text(Extent)});
  for (int Steps = below(5); Steps--;)
    Text = chance(25)
               ? fill("{}({})", {word("abs negative"), Text})
               : fill("{}({}, {})",
                      {word("add subtract multiply floor_divide remainder "
                            "minimum maximum"),
                       Text, word("1 2 2 3 7 -3 100 1024 4194304 1000000000")});
  return Text;
}

/// Mostly in range for an axis of \p Bound.
string Generator::indices(ArrayRef<Expr> Extents, const Expr &Bound) {
  if (Extents == ArrayRef(Bound) && chance(50))
    return fill("arange({})", {text(Bound)});
  if (Extents.size() == 1 && chance(25))
    return fill(chance(50) ? "remainder({}, {})" : "clip({}, 0, {} - 1)",
                {counted(Extents[0]), text(Bound)});
  string Name =
      input(pick({DType::I64, DType::I64, DType::I32, DType::I16, DType::U8}),
            Extents)
          .Name;
  if (chance(5))
    return fill("({} ^ 5)", {Name});
  return chance(15) ? fill("(astype({}, i64) - ({}))", {Name, text(Bound)})
                    : Name;
}

string Generator::elementwise(const Value &X) {
  DType Other = chance(80) ? X.Type : type();
  switch (below(12)) {
  case 0:
  case 1:
    return fill("{}({})", {word("exp tanh sigmoid silu gelu abs negative relu "
                                "square copy floor sign erf"),
                           X.Name});
  case 2:
    if (chance(50))
      return fill("{}(abs({}) + 0.5)",
                  {word("sqrt rsqrt log reciprocal log2 lgamma"), X.Name});
    return fill("{}({})",
                {word("ceil trunc rint reciprocal sqrt exp2 expm1 log log10 "
                      "log1p erfc sin cos tan arcsin "
                      "arccos arctan sinh cosh arcsinh arccosh arctanh invert "
                      "isnan isinf isfinite signbit logical_not"),
                 X.Name});
  case 3:
    return chance(15)
               ? fill("view({}, {})", {X.Name, nameOf(DType(below(15))).str()})
               : fill("astype({}, {})",
                      {X.Name, word(chance(70) ? "f32 f32 bf16 f16 i32"
                                               : "bool i8 i16 i64 u8 u16 u32 "
                                                 "u64 f8e4m3 f8e5m2 f64")});
  case 4:
    return fill("where({} {} {}, {}, {})",
                {partner(X, Other, false), word("< <= > >= == !="),
                 partner(X, Other), X.Name, partner(X, Other)});
  case 5:
    return fill("{}({}, {})",
                {word("maximum minimum divide floor_divide trunc_divide "
                      "remainder fmod power less equal bitwise_and "
                      "bitwise_or bitwise_xor left_shift right_shift copysign "
                      "arctan2 hypot nextafter logical_or"),
                 X.Name, partner(X, Other)});
  case 6:
    return chance(20)
               ? fill("fma({}, {}, {})",
                      {X.Name, partner(X, Other), partner(X, Other)})
               : fill("{} {} {}", {partner(X, Other), word("- * /"), X.Name});
  default:
    return fill("{} {} {}", {X.Name, word("+ + - * *"), partner(X, Other)});
  }
}

string Generator::subscript(const Value &X) {
  std::vector<string> Items;
  int64_t Chosen = below(X.rank());
  for (auto [D, E] : llvm::enumerate(X.Extents)) {
    int64_t Size = valueOf(E);
    auto Bound = [&] {
      return chance(30)
                 ? ""
                 : text(chance(75) ? below(Size + 2) : -1 - below(Size + 1));
    };
    if (int64_t(D) != Chosen && chance(80))
      Items.push_back(":");
    else if (chance(30))
      Items.push_back(word("1: :-1 1:-1 ::2 1::2 ::-1 ::3 2: 0 -1"));
    else if (chance(40))
      Items.push_back(fill(chance(50) ? ":({}) / 2" : "({}) / 2:", {text(E)}));
    else
      Items.push_back(
          fill("{}:{}{}", {Bound(), Bound(), word("    :2 :-1 :-2 :5")}));
    if (chance(3))
      Items.push_back("none");
  }
  return X.Name + list(Items);
}

string Generator::reshape(const Value &X) {
  Shape Extents = X.Extents;
  for (int Steps = 1 + below(3); Steps-- && !Extents.empty();) {
    size_t D = below(Extents.size());
    if (D + 1 < Extents.size() && chance(50)) {
      Extents[D] = Extents[D] * Extents[D + 1];
      Extents.erase(Extents.begin() + D + 1);
      continue;
    }
    int64_t Factor = 1;
    for (int Tries = 0; Tries < 6 && Factor == 1; ++Tries)
      if (int64_t F = pick({2, 2, 3, 4, 5, 7, 8, 16, 32});
          valueOf(Extents[D]) % F == 0)
        Factor = F;
    Extents[D] = Extents[D] / Factor;
    Extents.insert(Extents.begin() + D + below(2), Factor);
  }
  return fill("reshape({}, {})", {X.Name, list(Extents)});
}

string Generator::resize(const Value &X) {
  int64_t D = below(X.rank());
  switch (below(8)) {
  case 0:
  case 1: {
    std::vector<string> Widths;
    for (int64_t I = 0; I < X.rank(); ++I)
      Widths.push_back(I == D || chance(20)
                           ? list(AxisList{pick({0, 0, 1, 3, 8, -1}),
                                           pick({0, 0, 1, 2, 16, -2})})
                           : "[0, 0]");
    return fill("pad({}, {}, {})",
                {X.Name, list(Widths),
                 chance(10) ? input(X.Type, {}).Name : word("0 0 1 -5")});
  }
  case 2:
  case 3:
  case 4: {
    std::vector<string> Pieces = {X.Name};
    for (int More = pick({1, 1, 1, 2, 3}); More-- && X.rank();) {
      Shape Extents = X.Extents;
      string Piece;
      for (const Value &Y : Values)
        if (Y.rank() == X.rank() &&
            (Extents[D] = Y.Extents[D], Y.Extents == Extents) && chance(40))
          Piece = Y.Name;
      Extents[D] = chance(50) ? X.Extents[D] : pick({0, 1, 3, 8, 32});
      Piece = Piece.empty() ? input(X.Type, Extents).Name : Piece;
      Pieces.insert(Pieces.begin() + below(Pieces.size() + 1), Piece);
    }
    return fill("concatenate({}, axis={})", {list(Pieces), text(D)});
  }
  case 5: {
    string Half = X.rank() ? "(" + text(X.Extents.back()) + ") / 2" : "";
    if (chance(50))
      return fill("concatenate([-{}[..., {}:], {}[..., :{}]], axis=-1)",
                  {X.Name, Half, X.Name, Half});
    return fill("stack([{}, {} + 1], axis={})",
                {X.Name, X.Name, text(below(X.rank() + 1))});
  }
  case 6:
    return fill("roll({}, {}, axis={})", {X.Name, word("1 -1 3 16"), text(D)});
  default:
    return chance(50) ? fill("slice_scatter({}, 2, {}, {}, none, {})",
                             {X.Name, text(D), word("0 1 -2"), word("1 2")})
                      : fill("{}({}, {})",
                             {word("tril triu"), X.Name, word("0 1 -2")});
  }
}

string Generator::view(const Value &X) {
  switch (below(10)) {
  case 0:
  case 1:
  case 2:
    return reshape(X);
  case 3:
    return fill("expand_dims({}, {})", {X.Name, text(below(X.rank() + 1))});
  case 4: {
    Shape Extents = X.Extents;
    if (chance(50))
      Extents.insert(Extents.begin(), 1);
    for (Expr &E : Extents)
      E = E == 1 ? pick({2, 3, 8, 33}) : E;
    return fill("broadcast_to({}, {})", {X.Name, list(Extents)});
  }
  case 5:
    return chance(40)   ? fill("flip({}, {})", {X.Name, axes(X.rank())})
           : chance(50) ? fill("tile({}, {})", {X.Name, word("2 3 [2,1]")})
                        : fill("repeat({}, {}, {})",
                               {X.Name, word("2 3 4"), text(below(X.rank()))});
  case 6:
    return fill("{} + swapaxes({}, {}, -1)",
                {X.Name, X.Name, text(below(X.rank()))});
  default:
    return fill("transpose({}, {})", {X.Name, list(permutation(X.rank()))});
  }
}

/// A scan, often with neighbours that run along the same axis.
string Generator::scan(const Value &X) {
  string Axis = text(below(X.rank())), Text = X.Name;
  for (int Count = chance(20) ? 2 : 1; Count--;) {
    if (chance(25))
      Text = fill("({} - max({}, {}, true))", {Text, Text, Axis});
    string Name = word("cumsum cumsum cumsum cumprod cummax cummin");
    Text = chance(10)   ? fill("scan({}, [{}], {}, reverse=true)",
                               {word("sum max"), Text, Axis})
           : chance(25) ? fill("flip({}(flip({}, {}), {}), {})",
                               {Name, Text, Axis, Axis, Axis})
                        : fill("{}({}, {})", {Name, Text, Axis});
  }
  switch (below(6)) {
  case 0:
    return fill("{}({}, {})", {word("sum max argmin"), Text, Axis});
  case 1:
    return fill("{} - min({}, {}, true)", {Text, Text, Axis});
  case 2:
    return fill("{} + roll({}, 1, {})", {X.Name, Text, Axis});
  default:
    return Text;
  }
}

string Generator::reduction(const Value &X) {
  string Name = word("sum sum sum sum mean mean max max min prod any all "
                     "argmax argmin var std logsumexp");
  switch (below(12)) {
  case 0:
    return fill("{}({}, {})",
                {word("softmax softmax log_softmax"), X.Name, axes(X.rank())});
  case 1:
  case 2:
    return fill("{} {} {}({}, {}, true)",
                {X.Name, word("- * +"), Name, X.Name, axes(X.rank())});
  case 3:
  case 4:
    return scan(X);
  case 5:
    return fill("{}({} * ({} - {}({}, {}, true)), {})",
                {word("sum sum max"), X.Name, X.Name, Name, X.Name,
                 axes(X.rank()), chance(60) ? "none" : axes(X.rank())});
  default:
    return fill("{}({}, {}, {})",
                {Name, X.Name, chance(10) ? "none" : axes(X.rank()),
                 word("true false")});
  }
}

string Generator::sorting(const Value &X) {
  if (!X.rank())
    return "";
  int64_t D = chance(60) ? X.rank() - 1 : below(X.rank());
  string Count = chance(20)   ? "(" + text(X.Extents[D]) + ") / 2"
                 : chance(50) ? word("1 2 3 8")
                              : text(below(valueOf(X.Extents[D]) + 1));
  string Rest = fill("{}, {}", {text(D), word("true false")});
  switch (below(8)) {
  case 0:
  case 1:
  case 2:
    return fill("{}({}, {})", {word("sort argsort"), X.Name, Rest});
  case 3:
    return fill("partial_sort({}, {}, {}, {})",
                {X.Name, Count, Rest, word("true false")});
  case 4:
    return fill("take_along_axis({}, top_k({}, {}, {})[1], {})",
                {partner(X, X.Type, false), X.Name, Count, Rest, text(D)});
  default:
    return fill("top_k({}, {}, {})[{}]", {X.Name, Count, Rest, word("0 0 1")});
  }
}

string Generator::indexing(const Value &X) {
  if (!X.rank())
    return "";
  int64_t D = below(X.rank());
  Shape Along = X.Extents, Some = {pick({1, 2, 5, 16, 33, 100})};
  Along[D] = chance(40) ? Along[D] : Some[0];
  string How = word("set set add add multiply min max");
  auto Updates = [&](const Shape &Extents) {
    return chance(15)   ? "3"
           : chance(30) ? input(X.Type, Extents).Name + " * 2"
                        : input(X.Type, Extents).Name;
  };
  std::vector<string> Key(D, "none");
  switch (below(8)) {
  case 0:
  case 1:
    if (chance(30))
      Some.push_back(pick({1, 3, 4}));
    return fill(
        "take({}, {}, {})",
        {X.Name, indices(chance(10) ? Shape() : Some, X.Extents[D]), text(D)});
  case 2:
    return fill("take_along_axis({}, {}, {})",
                {X.Name,
                 chance(30) ? fill("argmax({}, {}, true)", {X.Name, text(D)})
                            : indices(Along, X.Extents[D]),
                 text(D)});
  case 3:
    if (chance(30))
      return fill("diagonal({}, {}, {}, -1)",
                  {X.Name, word("0 1 -2"), text(D)});
    Key.push_back(indices(Some, X.Extents[D]));
    for (int64_t Next = D + 1; Next < X.rank(); ++Next)
      Key.push_back(chance(50) ? "none"
                               : indices(chance(50) ? Some : Shape{3, 1},
                                         X.Extents[Next]));
    return fill("index({}, {})", {X.Name, list(Key)});
  case 4:
  case 5:
    return fill("put_along_axis({}, {}, {}, {}, {})",
                {chance(30) ? "zeros_like(" + X.Name + ")" : X.Name,
                 indices(Along, X.Extents[D]), Updates(Along), text(D), How});
  default:
    Key.push_back(indices(Along[D], X.Extents[D]));
    if (D + 1 < X.rank() && chance(40)) {
      Key.push_back(indices(Along[D], X.Extents[D + 1]));
      Along.erase(Along.begin() + D + 1);
    }
    return fill("index_put({}, {}, {}, {})",
                {X.Name, list(Key), Updates(Along), How});
  }
}

string Generator::creation(const Value &X) {
  if (X.rank() && chance(30))
    return fill("{} * ({} {} {})",
                {X.Name, counted(X.Extents.back()), word("< == >= +"),
                 counted(X.Extents.back())});
  if (chance(50))
    return fill("{} + arange({}, dtype={})",
                {X.Name, X.rank() ? text(X.Extents.back()) : "5",
                 nameOf(type()).str()});
  if (chance(20))
    return fill("full({}, 3, {})", {list(X.Extents), nameOf(type()).str()});
  return fill("{} * {}({}, {}, stream={})",
              {X.Name, word("random_bits uniform uniform normal"),
               input(DType::I64, {}).Name, list(X.Extents), word("0 1")});
}

string Generator::matmul(const Value &X) {
  if (!X.rank() || valueOf(product(X.Extents)) > 5000)
    return "";
  if (X.rank() > 1 && chance(30))
    return fill("{} @ swapaxes({}, -1, -2)", {X.Name, X.Name});
  Shape Extents = {X.Extents.back(), pick({1, 3, 8, 17})};
  if (X.rank() > 2 && chance(50))
    Extents.insert(Extents.begin(), X.Extents.end()[-3]);
  return fill("{} @ {}", {X.Name, input(X.Type, Extents).Name});
}

/// Returns whether the statement that it has drawn is valid.
bool Generator::addStatement(const std::optional<Value> &Operand) {
  ProgramText Before = P;
  size_t Known = Values.size();
  Value X = Operand ? *Operand : value();
  int Kind = below(Scheduled ? 87 : 100);
  string Name = "t" + text(P.Statements.size());
  string Text = Kind < 35   ? elementwise(X)
                : Kind < 50 ? view(X)
                : Kind < 59 ? subscript(X)
                : Kind < 69 ? resize(X)
                : Kind < 82 ? reduction(X)
                : Kind < 85 ? sorting(X)
                : Kind < 95 ? indexing(X)
                : Kind < 98 ? creation(X)
                            : matmul(X);
  P.Statements.push_back({Name, Text.empty() ? "?" : Text});
  P.Results = {Name};
  Expected<Module> M = parseModule(P.str());
  Guards Sizes(P.Sizes);
  bool Fits =
      M && llvm::all_of(M->Function.Requirements,
                        [&](const Condition &C) { return Sizes.holds(C); });
  for (ValueId V = 0; Fits && V < M->Function.size(); ++V)
    Fits = Sizes.hint(product(M->Function[V].Extents)) <= 2 * Budget &&
           M->Function[V].rank() <= 6;
  const Node *N = Fits ? &M->Function[M->Function.Outputs[0].Value] : nullptr;
  // An empty tensor makes all that follows trivial.
  if (N && (valueOf(product(N->Extents)) || chance(25))) {
    Values.push_back({Name, N->Type, N->Extents,
                      N->Opcode == Op::Reduce
                          ? M->Function[N->Operands[0]].rank()
                          : N->rank()});
    return true;
  }
  consumeError(M.takeError());
  P = Before;
  Values.resize(Known);
  return false;
}

/// Overwrites rows of an input with what it held in others, among statements
/// that may read any of its states.
void Generator::addRewrite() {
  Value X = input(Usual, {pick({2, 7, 64}), pick({1, 5, 32})}), Now = X;
  if (llvm::is_contained(ReadOnly, X.Name))
    return;
  ReadOnly.push_back(X.Name);
  for (int Count = 1 + below(3); Count--;) {
    Shape Some = {pick({1, 2, 7})};
    string Rows = indices(Some, X.Extents[0]);
    Value Old =
        define("take({}, {}, 0)",
               {Now.Name, chance(50) ? Rows : indices(Some, X.Extents[0])});
    if (chance(50))
      addStatement(chance(50) ? Now : Old);
    Now = define(
        "index_put({}, [{}], {}{}, {})",
        {Now.Name, Rows, Old.Name, word("[::-1] [:1] *2"), word("set max")});
  }
  Updates.push_back(fill("update({}, {})", {X.Name, Now.Name}));
}

void Generator::addResults() {
  P.Results.clear();
  for (const Value &X : Values) {
    bool Read =
        X.Name[0] == 'x' ||
        llvm::any_of(P.Statements,
                     [&](const ProgramText::Definition &D) {
                       return llvm::is_contained(wordsOf(D.Text), X.Name);
                     }) ||
        llvm::any_of(Updates, [&](StringRef Text) {
          return wordsOf(Text).back() == X.Name;
        });
    if (Read && !chance(X.Name[0] == 'x' ? !Products : Products ? 2 : 10))
      continue;
    string Text = X.Name;
    for (const Value &Target : Values)
      if (Text == X.Name && Target.Name[0] == 'x' &&
          Target.Extents == X.Extents &&
          !llvm::is_contained(ReadOnly, Target.Name) &&
          chance(Target.Type == X.Type ? 15 : 3)) {
        Text = fill("update({}, {})", {Target.Name, X.Name});
        ReadOnly.push_back(Target.Name);
      }
    if (Text == X.Name && OddLayouts && chance(30))
      Text = chance(70) ? fill("layout({}, order={})",
                               {X.Name, list(permutation(X.rank()))})
                        : fill("layout({}, strides={}, align={})",
                               {X.Name, list(strides(X.Extents, false, false)),
                                text(sizeOf(X.Type))});
    P.Results.push_back(Text);
  }
  llvm::append_range(P.Results, Updates);
}

ProgramText Generator::run() {
  Budget = Scheduled ? 1500 : chance(12) ? 300000 : 12000;
  Usual = pick({DType::F32, DType::F32, DType::F32, DType::BF16, DType::F16,
                DType::I32, DType::I32, DType::I64});
  Symbolic = chance(Scheduled ? 10 : 30);
  OddLayouts = chance(50);
  size_t Length = 1 + below(Scheduled || Budget > 20000 ? 5
                            : chance(85)                ? 8
                                                        : 24);
  while (P.Statements.size() < Length)
    if (chance(4))
      addRewrite();
    else
      addStatement();
  addResults();
  if (Scheduled)
    addSchedule();
  return P;
}

ProgramText weft::randomProgram(uint64_t Seed, bool Scheduled) {
  return Generator(Seed, Scheduled).run();
}

ProgramText weft::randomProducts(uint64_t Seed, bool Scheduled) {
  return Generator(Seed, Scheduled).runProducts();
}
