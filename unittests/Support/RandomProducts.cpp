//===- RandomProducts.cpp - Seeded programs around sums of products -------===//
// Statements at random seldom add up to a dequantised matmul or to attention.
// So these programs follow such outlines, and draw every detail.
#include "Support/Generator.h"

using namespace weft;
using namespace weft::generator;

static Shape operator+(Shape Front, const Shape &Back) {
  Front.append(Back);
  return Front;
}

static string nameOfType(DType Type) { return nameOf(Type).str(); }

Value Generator::define(StringRef Pattern,
                        std::initializer_list<string> Parts) {
  string Name = "t" + text(P.Statements.size());
  P.Statements.push_back({Name, fill(Pattern, Parts)});
  P.Results = {Name};
  Expected<Module> M = parseModule(P.str());
  if (!M)
    llvm::reportFatalInternalError(toString(M.takeError()) + Twine(" in\n") +
                                   P.str());
  const Node &N = M->Function[M->Function.Outputs[0].Value];
  return Values.emplace_back(Name, N.Type, N.Extents, N.rank());
}

Expr Generator::size(StringRef Symbol, std::initializer_list<int64_t> Choices) {
  int64_t Size = pick(Choices);
  if (!Symbolic || chance(55))
    return Size;
  P.Sizes.try_emplace(Symbol.str(), Size);
  return Expr::symbol(Symbol);
}

Value Generator::converted(const Value &X, DType Type) {
  return X.Type == Type ? X
                        : define("astype({}, {})", {X.Name, nameOfType(Type)});
}

/// Mostly \p X. Otherwise a statement at random takes its place, or reads it.
Value Generator::disturbed(const Value &X) {
  if (!chance(7) || !addStatement(X) || Values.back().Extents != X.Extents)
    return X;
  return converted(Value(Values.back()), X.Type);
}

/// An input with the axes \p Extents after those of the batch. Where there are
/// experts, each element of the batch picks one.
Value Generator::stored(DType Type, const Shape &Extents) {
  if (Experts.empty())
    return input(Type, WeightBatch + Extents);
  return define("{}[{}]", {input(Type, Shape{3} + Extents).Name, Experts});
}

/// Small numbers with the \p Extents, packed along \p Axis, which counts from
/// the end and is a multiple of 32 long.
Value Generator::codes(const Shape &Extents, int64_t Axis) {
  auto Packed = [&](DType Type, int64_t Each, const Shape &Block = {}) {
    Shape Own = Extents;
    Own.end()[Axis] = Own.end()[Axis] / Each;
    Own.insert(Own.end() + Axis + 1, Block.begin(), Block.end());
    return stored(Type, Own).Name;
  };
  string At = text(Axis), Text;
  switch (below(7)) {
  case 0:
    return stored(pick({DType::I8, DType::I8, DType::U8}), Extents);
  case 1:
    return stored(pick({DType::F8E4M3, DType::F8E4M3, DType::F8E5M2}), Extents);
  case 2: {
    string W = Packed(DType::U8, 2);
    Text = fill(chance(70) ? "stack([{} & 15, {} >> 4], {})"
                           : "stack([{} >> 4, {} & 15], {})",
                {W, W, At});
    break;
  }
  case 3: {
    string W = Packed(DType::U8, 32, {16});
    Text = fill("concatenate([{} & 15, {} >> 4], {})", {W, W, At});
    break;
  }
  case 4: {
    string W = Packed(DType::I8, 2);
    Text = fill(chance(50) ? "stack([({} << 4) >> 4, {} >> 4], {})"
                           : "stack([(({} & 15) ^ 8) - 8, {} >> 4], {})",
                {W, W, At});
    break;
  }
  default: {
    auto [Word, Signed] = pick({std::pair(DType::U32, "i32"),
                                {DType::U32, "i32"},
                                {DType::U16, "i16"},
                                {DType::U64, "i64"},
                                {DType::U8, "i8"}});
    int64_t Width = 8 * sizeOf(Word), Bits = pick({4, 4, 4, 2, 8});
    string W = fill("expand_dims({}, {})", {Packed(Word, Width / Bits), At}),
           Type = nameOfType(Word);
    if (chance(40))
      W = fill("bitcast({}, {})", {W, Type = Signed});
    string Shifts = fill(
        "astype(arange({}) * {}, {}){}",
        {text(Width / Bits), text(Bits), Type, Axis == -1 ? "" : "[:, none]"});
    Text = chance(75)
               ? fill("({} >> {}) & {}",
                      {W, Shifts, text((1 << (Bits - chance(15))) - 1)})
               : fill("({} << {}) >> {}", {W, Shifts, text(Width - Bits)});
  }
  }
  return define("reshape({}, {})", {Text, list(WeightBatch + Extents)});
}

/// Blocks of 18 bytes, each a scale and 32 nibbles.
Value Generator::blocksOfNibbles(const Expr &Columns, const Expr &Depth) {
  string W = stored(DType::U8, {Columns, Depth / 32, 18}).Name;
  // The mask keeps random scales finite.
  Value Scale = define("astype(view({}[..., :2] & 0xbb, f16), f32)", {W}),
        Codes = define("concatenate([{}[..., 2:] & 15, {}[..., 2:] >> 4], -1)",
                       {W, W});
  return define(
      "reshape((astype({}, f32) - 8) * {}, {})",
      {Codes.Name, Scale.Name, list(WeightBatch + Shape{Columns, Depth})});
}

/// The right operand of a matmul, in either layout and perhaps quantised.
Value Generator::weights(DType Type, const Expr &Depth, const Expr &Columns) {
  bool AlongDepth = chance(65);
  Shape Extents = AlongDepth ? Shape{Columns, Depth} : Shape{Depth, Columns};
  int64_t Deep = AlongDepth ? -1 : -2;
  Value W;
  if (!isFloat(Type) || Type < DType::F16 || Depth.divisor() % 32 ||
      chance(Large ? 90 : 40)) {
    W = stored(chance(85) ? Type : pick({DType::I8, DType::F8E4M3, DType::F16}),
               Extents);
  } else if (AlongDepth && chance(15)) {
    W = blocksOfNibbles(Columns, Depth);
  } else {
    DType In = chance(70) ? Type : pick({DType::F32, DType::F16});
    W = codes(Extents, Columns.divisor() % 32 || chance(50) ? Deep : -3 - Deep);
    Expr Group = chance(20) ? Depth : pick({8, 16, 32, 32, 64, 128});
    Group = exactDiv(Depth, Group) ? Group : 32;
    Expr Groups = *exactDiv(Depth, Group);
    Shape Each = AlongDepth ? Shape{Columns, Groups, 1}
                            : Shape{Groups, 1, Columns},
          All = Each;
    All.end()[Deep] = Group;
    string Q = fill("reshape({}, {})", {W.Name, list(WeightBatch + All)}),
           To = nameOfType(In), Scale = stored(In, Each).Name;
    string Zero = word("8 8 7.5 1 128 300");
    int Form = below(isFloat(W.Type) ? 3 : 6);
    W = Form == 0   ? define("astype({}, {}) * {}", {Q, To, Scale})
        : Form == 1 ? define("astype({}, {}) * {} + {}",
                             {Q, To, Scale, stored(In, Each).Name})
        : Form == 2 ? define("(astype({}, {}) - {}) * {}", {Q, To, Zero, Scale})
        : Form == 3
            ? define("(astype({}, {}) - astype({} & 15, {})) * {}",
                     {Q, To, stored(DType::U8, Each).Name, To, Scale})
            : define("astype(astype({}, {}) - {}, {}) * {}",
                     {Q, word("i8 i16 i32 u8"), word("8 2 127 -3"), To, Scale});
    W = define("reshape({}, {})", {W.Name, list(WeightBatch + Extents)});
  }
  W = converted(W, Type);
  return AlongDepth ? define("swapaxes({}, -1, -2)", {W.Name}) : W;
}

/// The left operand of a matmul.
Value Generator::activations(DType Type, const Shape &Extents) {
  Value X = input(Type, Extents);
  if (!isFloat(Type) || Type < DType::F16 || chance(50))
    return X;
  if (chance(15))
    return define("silu({}) * {}", {X.Name, input(Type, Extents).Name});
  if (chance(25))
    X = define("{} + {}", {X.Name, input(Type, Extents).Name});
  X = converted(X, computeType(Type));
  X = chance(65) ? define("{} * rsqrt(mean(square({}), -1, true) + 1e-6)",
                          {X.Name, X.Name})
      : chance(60)
          ? define("({} - mean({}, -1, true)) * rsqrt(var({}, -1, true) + 0.1)",
                   {X.Name, X.Name, X.Name})
          : define(chance(50) ? "{} / max(abs({}), -1, true)"
                              : "{} * softmax({})",
                   {X.Name, X.Name});
  X = converted(X, Type);
  return chance(30)
             ? X
             : define("{} * {}", {X.Name, input(Type, Extents.back()).Name});
}

/// Turns pairs of elements of the last axis, which is even.
Value Generator::rotated(const Value &Given) {
  Value X = chance(60) ? converted(Given, DType::F32) : Given;
  Shape Table = X.Extents;
  for (Expr &E : llvm::drop_end(Table))
    E = chance(50) ? 1 : E;
  string Half = text(Table.back() / 2), Name = X.Name;
  int Form = below(3);
  if (Form)
    Table.back() = Table.back() / 2;
  string Cos = input(X.Type, Table).Name, Sin = input(X.Type, Table).Name;
  if (!Form)
    return converted(
        define("{} * {} + concatenate([-{}[..., {}:], {}[..., :{}]], -1) * {}",
               {Name, Cos, Name, Half, Name, Half, Sin}),
        Given.Type);
  string Low = define(Form == 1 ? "{}[..., :" + Half + "]" : "{}[..., ::2]",
                      {Name})
                   .Name,
         High = define(Form == 1 ? "{}[..., " + Half + ":]" : "{}[..., 1::2]",
                       {Name})
                    .Name;
  return converted(
      define("reshape({}([{} * {} - {} * {}, {} * {} + {} * {}], -1), {})",
             {Form == 1 ? "concatenate" : "stack", Low, Cos, High, Sin, High,
              Cos, Low, Sin, list(X.Extents)}),
      Given.Type);
}

/// Overwrites rows of a new input, which has \p Length of them along \p Axis.
Value Generator::cached(const Value &New, int64_t Axis, const Expr &Length) {
  Shape Extents = New.Extents;
  Expr Count = std::exchange(Extents[Axis], Length);
  Value Old = input(New.Type, Extents), Now;
  if (Count == 1 && Length.isConstant() && chance(35)) {
    int64_t At = below(Length.constant());
    Now = define("slice_scatter({}, {}, {}, {}, {})",
                 {Old.Name, New.Name, text(Axis), text(At), text(At + 1)});
  } else {
    std::vector<string> Key(Axis, "none");
    Key.push_back(input(DType::I64, Count).Name);
    Now =
        define("index_put({}, {}, {}, unique={})",
               {Old.Name, list(Key), New.Name, Count == 1 ? "true" : "false"});
  }
  if (!llvm::is_contained(ReadOnly, Old.Name) && chance(90)) {
    ReadOnly.push_back(Old.Name);
    Updates.push_back(fill("update({}, {})", {Old.Name, Now.Name}));
  }
  return Now;
}

void Generator::addEpilogue(Value Y, int Steps) {
  if (!Steps || Y.rank() < 2 || !isFloat(Y.Type) || Y.Type < DType::F16 ||
      llvm::is_contained(Y.Extents, Expr(0)))
    return;
  Expr Columns = Y.Extents.back();
  int64_t Count = Columns.isConstant() ? Columns.constant() : 0;
  switch (below(10)) {
  case 0:
    Y = define("{} {} {}",
               {Y.Name, word("+ + *"), input(Y.Type, Columns).Name});
    break;
  case 1:
    Y = define("{} + {}", {Y.Name, input(Y.Type, Y.Extents).Name});
    break;
  case 2:
    Y = define(word("relu({}) gelu({}) astype({},f32) astype({},f16)"),
               {Y.Name});
    break;
  case 3:
    if (Count % 2 || !Count)
      break;
    Y = chance(50)
            ? define("silu({}[..., ::2]) * {}[..., 1::2]", {Y.Name, Y.Name})
            : define("silu({}[..., :{}]) * {}[..., {}:]",
                     {Y.Name, text(Count / 2), Y.Name, text(Count / 2)});
    break;
  case 4:
  case 5: {
    int64_t Head = pick({4, 6, 8, 12, 16, 20, 24, 32});
    if (Count % Head || !Count)
      break;
    Shape Extents = Y.Extents;
    Extents.back() = Count / Head;
    Y = define("reshape({}, {})", {Y.Name, list(Extents + Shape{Head})});
    if (Count / Head < 3 || chance(40)) {
      Y = rotated(Y);
      break;
    }
    // These are the queries, the keys and the values of a projection.
    string Keys = text(Count / Head - 2), Rest = text(Count / Head - 1);
    rotated(define("{}[..., :{}, :]", {Y.Name, Keys}));
    Value K = rotated(define("{}[..., {}:{}, :]", {Y.Name, Keys, Rest})),
          V = define("{}[..., {}:, :]", {Y.Name, Rest});
    for (const Value &New : {K, V})
      if (chance(60))
        cached(New, New.rank() - 3, 40);
    return;
  }
  case 6: {
    int64_t Axis = chance(75) ? Y.rank() - 1 : below(Y.rank());
    string Whole = Y.Name, Before;
    for (int64_t D = 0; D < Axis; ++D)
      Before += ":, ";
    string Cut = text(below(valueOf(Y.Extents[Axis]) + 1));
    if (chance(70))
      addEpilogue(define("{}[{}{}:]", {Whole, Before, Cut}), Steps - 1);
    Y = define("{}[{}:{}]", {Whole, Before, Cut});
    break;
  }
  case 7:
    cached(Y, Y.rank() - 2, pick({8, 50}));
    return;
  case 8:
    if (Count > 256 || !Count)
      break;
    WeightBatch.clear();
    Experts.clear();
    Y = define("{} @ {}",
               {Y.Name, weights(Y.Type, Columns, pick({8, 24})).Name});
    break;
  default:
    Y = define(word("softmax({}) argmax({},-1) sum({},-1) sum({},-2) "
                    "logsumexp({},-1) swapaxes({},-1,-2)"),
               {Y.Name});
  }
  addEpilogue(Y, Steps - 1);
}

void Generator::addLinear() {
  Expr Rows = size("M", {1, 1, 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 70, 80}),
       Columns = size("N", {1, 3, 8, 16, 24, 32, 33, 48, 64, 64, 96, 100, 128}),
       Depth = chance(60)
                   ? size("K", {1, 2, 3, 4, 5, 8, 16, 16, 17, 32, 64}) * 32
                   : size("K", {1, 2, 7, 8, 16, 24, 50, 72, 129, 520, 1001});
  // The library takes only what is wide both ways.
  if (chance(8))
    std::tie(Rows, Columns, Depth) = std::tuple(66, 72, pick({9, 32, 40}));
  if (Large) {
    Rows = size("M", {16, 65, 70, 100, 128, 129, 200, 260, 520});
    Columns = size("N", {9, 9, 12, 16, 24, 33, 48}) * 8 + chance(10);
    Depth = size("K", {1, 2, 5, 8, 9, 16, 25, 40, 64}) * 8 + chance(10);
  }
  Shape Batch(pick({0, 0, 0, 0, 1, 1, 2}));
  for (Expr &E : Batch)
    E = size("B", {1, 2, 2, 3});
  Shape Own = Batch;
  WeightBatch = chance(30) ? Shape() : Batch;
  for (Shape *Side : {&Own, &WeightBatch})
    for (Expr &E : *Side)
      E = chance(15) ? 1 : E;
  if (!WeightBatch.empty() && chance(40))
    Experts = input(pick({DType::I32, DType::I64}), WeightBatch).Name;

  Value X = activations(Usual, Own + Shape{Rows, Depth});
  X = disturbed(X);
  auto Multiply = [&](const Expr &Width) {
    Value W = disturbed(weights(Usual, Depth, Width));
    bool Bytes = Usual == DType::I8 && chance(85);
    string Wide = nameOfType(Bytes ? DType::I32 : computeType(Usual));
    switch (Bytes                                  ? pick({0, 5, 5, 5})
            : Usual < DType::F16 && isFloat(Usual) ? below(3)
                                                   : below(14)) {
    case 0:
      return define("astype({}, {}) @ astype({}, {})",
                    {X.Name, Wide, W.Name, Wide});
    case 1:
      return define("sum(astype({}, {})[..., none] * astype({}, {})[..., none, "
                    ":, :], -2)",
                    {X.Name, Wide, W.Name, Wide});
    case 5:
      return define("matmul({}, {}, {})", {X.Name, W.Name, Wide});
    case 3:
      return define(
          "swapaxes(swapaxes({}, -1, -2) @ swapaxes({}, -1, -2), -1, -2)",
          {W.Name, X.Name});
    case 4:
      return define("sum({}[..., none, :] * swapaxes({}, -1, -2)[..., none, :, "
                    ":], -1)",
                    {X.Name, W.Name});
    default:
      return define("{} @ {}", {X.Name, W.Name});
    }
  };
  Value Y = Multiply(Columns);
  if (chance(15) && Y.Type >= DType::F16)
    Y = define("silu({}) * {}", {Y.Name, Multiply(Columns).Name});
  else if (chance(12))
    addEpilogue(Multiply(chance(50) ? Columns : 16), below(2));
  addEpilogue(Y, pick({0, 1, 1, 2, 3}));
}

void Generator::addGroupSums() {
  Expr Columns = size("N", {1, 8, 20, 64, 70, 128}),
       Groups = size("K", {1, 2, 3, 8, 16, 33}),
       Depth = pick({4, 7, 16, 32, 32, 64, 128});
  Shape Rows = chance(50) ? Shape() : Shape{size("M", {1, 2, 4, 9, 16}), 1};
  DType Float = Usual >= DType::F16 ? Usual : DType::BF16;
  bool Whole = chance(25);
  string Wide = Whole ? "i32" : "f32";
  Value X = input(Whole ? DType::I8 : Float, Rows + Shape{Groups, Depth}),
        W = Depth.divisor() % 32 ? input(DType::I8, {Columns, Groups, Depth})
                                 : codes({Columns, Groups, Depth}, -1);
  Value Terms = define(
      "astype(sum(astype({}, {}) * astype({}, {}), -1), f32) * astype({}, f32)",
      {W.Name, Wide, X.Name, Wide, input(Float, {Columns, Groups}).Name});
  if (chance(35))
    Terms = define("{} + sum(astype({}, f32), -1) * astype({}, f32)",
                   {Terms.Name, X.Name, input(Float, {Columns, Groups}).Name});
  if (chance(25))
    Terms = define("{} * {}",
                   {Terms.Name, input(DType::F32, Rows + Shape{Groups}).Name});
  addEpilogue(
      define("{}({}, -1)",
             {word("sum sum sum sum sum mean max logsumexp"), Terms.Name}),
      below(3));
}

/// Keys or values, with the axes batch, head, token and \p Width.
Value Generator::cache(const Shape &Heads, const Expr &Tokens,
                       const Expr &Width, int Form, const string &Pages) {
  DType Type = chance(88) ? Usual : pick({DType::F8E4M3, DType::I8});
  auto [B, H] = std::pair(Heads[0], Heads[1]);
  Value X;
  switch (Form) {
  case 0:
    X = define("swapaxes({}, 1, 2)", {input(Type, {B, Tokens, H, Width}).Name});
    break;
  case 1:
    X = define("{}[:, :, :{}]",
               {input(Type, {B, H, Tokens + 24, Width}).Name, text(Tokens)});
    break;
  case 2:
    X = cached(input(Type, {B, H, pick({1, 1, 2}), Width}), 2, Tokens);
    break;
  case 3:
    X = define("concatenate([{}, {}], 2)",
               {input(Type, {B, H, Tokens - 1, Width}).Name,
                input(Type, {B, H, 1, Width}).Name});
    break;
  case 4:
    X = define("reshape(swapaxes({}[{}], 1, 2), {})",
               {input(Type, {5, H, 8, Width}).Name, Pages,
                list(Shape{B, H, Tokens, Width})});
    break;
  default:
    X = input(Type, {B, H, Tokens, Width});
  }
  X = disturbed(converted(X, Usual));
  return Type != DType::I8
             ? X
             : define("{} * ({} / 64)",
                      {X.Name, input(Usual, {B, H, Tokens, 1}).Name});
}

/// Which of the scores \p S count.
string Generator::mask(const Value &S) {
  string Tokens = text(S.Extents.back()), Rows = text(S.Extents.end()[-2]),
         Token = fill("arange({})", {Tokens});
  auto Length = [&] {
    Shape Extents(S.rank(), 1);
    for (auto [E, Whole] : llvm::zip(llvm::drop_end(Extents), S.Extents))
      E = chance(40) ? Whole : E;
    return fill("{} % max({}, 1)",
                {input(pick({DType::I32, DType::I64}), Extents).Name, Tokens});
  };
  string Position =
      fill("(arange({})[:, none] + ({}) - ({}))", {Rows, Tokens, Rows});
  switch (below(8)) {
  case 0:
    return fill("({} < {})", {Token, word("0 1 5 16 33 100")});
  case 1:
    return fill("({} <= {})", {Token, Position});
  case 2: {
    string End = define("{}", {Length()}).Name;
    return fill("(({} <= {}) & ({} > {} - {}))",
                {Token, End, Token, End, word("1 8 40")});
  }
  case 3: {
    Shape Extents = S.Extents;
    for (Expr &E : Extents)
      E = chance(30) ? 1 : E;
    return chance(50) ? input(DType::Bool, Extents).Name
                      : fill("({} > 1.5)", {input(DType::F32, Extents).Name});
  }
  case 4:
    return fill("({} >= {})", {Token, Length()});
  default:
    return fill("({} {} {})", {Token, word("< <= <="), Length()});
  }
}

void Generator::addAttention() {
  Usual = Usual >= DType::F16 ? Usual : DType::BF16;
  int Form = below(9);
  Shape Heads = {size("B", {1, 1, 2, 3}), pick({1, 1, 2})};
  Expr Rows = size("M", {1, 1, 1, 2, 4, 4, 7, 8, 9, 16, 20}),
       Tokens = Form == 4 ? size("T", {2, 5, 8, 16, 33}) * 8
                          : size("T", {1, 17, 33, 48, 64, 64, 100, 128, 200,
                                       256, 333, 512, 1030}),
       Depth = pick({8, 16, 16, 20, 32, 32, 64, 64, 80, 128}),
       Width = chance(75) ? Depth : pick({1, 5, 8, 24, 48, 128});
  if (Large) {
    Rows = size("M", {17, 64, 64, 65, 100, 128, 130, 200});
    Depth = chance(10) ? pick({192, 256}) : Depth;
  }
  Form = Form == 3 && !Tokens.isConstant() ? 0 : Form;
  string Pages =
      Form == 4 ? input(DType::I32, {Heads[0], Tokens / 8}).Name : "";
  Value K = cache(Heads, Tokens, Depth, Form, Pages),
        V = chance(88)   ? cache(Heads, Tokens, Width, Form, Pages)
            : chance(50) ? K
                         : define("{}[..., :{}]", {K.Name, text(Depth / 2)});
  // Several heads of queries share each head of the cache.
  if (chance(35)) {
    int64_t Group = pick({2, 3, 4});
    bool Repeats = chance(50);
    for (Value *X : {&K, &V})
      *X = Repeats ? define("repeat({}, {}, 1)", {X->Name, text(Group)})
                   : define("{}[:, :, none]", {X->Name});
    Heads = Repeats ? Shape{Heads[0], Heads[1] * Group} : Heads + Shape{Group};
  }
  Value Q = chance(85) ? input(Usual, Heads + Shape{Rows, Depth})
                       : activations(Usual, Heads + Shape{Rows, Depth});
  if (chance(10))
    Q = rotated(Q);

  DType Wide = chance(85) ? computeType(Usual) : Usual;
  if (chance(20)) {
    Q = converted(Q, Wide);
    K = converted(K, Wide);
  }
  Value S = define("{} @ swapaxes({}, -1, -2)", {Q.Name, K.Name});
  if (chance(8))
    S = define("{} + {} @ {}",
               {S.Name, input(Usual, Heads + Shape{Rows, 16}).Name,
                input(Usual, {16, Tokens}).Name});
  S = disturbed(converted(S, Wide));
  for (int64_t Step : permutation(4)) {
    if (Step == 0 && chance(90))
      S = define(word("{}*0.125 {}*0.25 {}/8 0.2*{} {}*-0.125"), {S.Name});
    if (Step == 1 && chance(12))
      S = define("tanh({} / 5) * 5", {S.Name});
    if (Step == 2 && chance(12))
      S = define(
          "{} + {}",
          {S.Name,
           input(Wide, ArrayRef(S.Extents).drop_front(below(S.rank()))).Name});
    for (int Count = Step == 3 ? pick({0, 1, 1, 1, 1, 2}) : 0; Count--;) {
      string Keep = mask(S), Low = word("-inf -inf -inf -inf -inf -1e4");
      S = chance(65)   ? define("where({}, {}, {})", {Keep, S.Name, Low})
          : chance(50) ? define("where(~{}, {}, {})", {Keep, Low, S.Name})
                       : define("{} + astype(where({}, 0.0, {}), {})",
                                {S.Name, Keep, Low, nameOfType(Wide)});
    }
  }
  Value Weights = disturbed(define("softmax({})", {S.Name}));
  if (chance(85))
    Weights = converted(Weights, Usual);
  Value O = define("{} @ {}", {Weights.Name, converted(V, Weights.Type).Name});
  if (chance(15))
    Updates.push_back(
        define(word("logsumexp({},-1) max({},-1)"), {S.Name}).Name);
  if (chance(25))
    O = define("swapaxes({}, 1, -2)", {converted(O, Usual).Name});
  addEpilogue(O, pick({0, 0, 0, 1}));
}

ProgramText Generator::runProducts() {
  // This keeps the simulator's time near the compiler's.
  constexpr int64_t MaxProducts = 600000, MaxStagedProducts = 3000000;
  bool Large = mixHash(State, 3) % 3 == 0;
  while (true) {
    Generator Trial(State = mixHash(State, 2), Scheduled);
    Trial.Large = Large;
    Trial.drawProducts();
    Graph G = cantFail(parseModule(Trial.P.str())).Function;
    Guards Sizes(Trial.P.Sizes);
    bool Fits = llvm::all_of(
        G.Requirements, [&](const Condition &C) { return Sizes.holds(C); });
    for (const Node &N : G.nodes())
      Fits &=
          Sizes.hint(product(N.Extents) * (N.Opcode == Op::Matmul
                                               ? G[N.Operands[0]].Extents.back()
                                               : 1)) <=
          (Large ? MaxStagedProducts : MaxProducts);
    if (Fits)
      return Trial.P;
  }
}

void Generator::drawProducts() {
  Products = true;
  Budget = 100000;
  Usual = chance(92) ? pick({DType::BF16, DType::BF16, DType::BF16, DType::F16,
                             DType::F16, DType::F32})
                     : pick({DType::F64, DType::I32, DType::I8, DType::I64,
                             DType::F8E4M3});
  Usual = Large ? pick({DType::BF16, DType::F16}) : Usual;
  Symbolic = chance(25);
  OddLayouts = chance(25);
  if (Scheduled)
    return addTensorized();
  int Kind = below(100);
  if (Kind < 8)
    Usual = DType::I8;
  Kind < 52             ? addLinear()
  : Kind < 60 && !Large ? addGroupSums()
                        : addAttention();
  for (int Count = chance(20) ? 1 + below(2) : 0; Count--;)
    addStatement(Value(Values.back()));
  addResults();
}
