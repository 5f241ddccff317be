//===- LanguageTest.cpp - The text format ---------------------------------===//
#include "Support/Programs.h"
#include "Support/RandomProgram.h"
#include "weft/Support/Limits.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace weft;
using namespace weft::test;
using testing::HasSubstr;

static std::string repeat(StringRef Text, size_t Count) {
  return llvm::join(std::vector<StringRef>(Count, Text), "");
}

TEST(LanguageTest, PrintsOneOpALine) {
  EXPECT_EQ(printModule(parse("func g(x: f32[N, 8] order [1, 0]) { y = x[:, "
                              "2:] * 0.1; z = y; return sum(z, 1) }")),
            "func g(x: f32[N, 8] order [1, 0]) {\n"
            "  _1 = x[:, 2:]                               // f32[N, 6]\n"
            "  _2 = full([N, 6], 0.1, f32)                 // f32[N, 6]\n"
            "  y = _1 * _2                                 // f32[N, 6]\n"
            "  z = y\n"
            "  _4 = sum(y, axis=1)                         // f32[N]\n"
            "  return _4\n"
            "}\n");
}

TEST(LanguageTest, EveryDeclarationReadsBack) {
  Module M = parse(R"(
    custom twice = "define float @\"twice\"(float %x) { ; \\
      ret float %x }"
    func f(x: f32[N, 4] strides [-S, 0] align 4, c: bf16[2 * N], e: f64[] host, K: size) {
      require(K <= 4096)
      max = custom(twice, [x])
      f32 = reduce(max, [max], 0, dtype=f64)
      unused = astype(arange(K), f32)
      c2, n = c * e, N + 1
      return layout(f32, strides=[2], align=8), update(c, c2), n, full([], 0xffffffffffffffff, u64), -inf, -0.0
    }
    schedule {
      assume(N % 8 == 0)
      p = rfactor(f32, [0, -1])
      split(f32, 0, outer=(N + 7) / 8)
      other(K, true, none, 0.5, [[N * K], []], 3 <= 4)
    })");
  expectReadsBack(M);
  EXPECT_EQ(M.Function.CustomOps.at(0).IR,
            "define float @\"twice\"(float %x) { ; \\\n      ret float %x }");
  const std::vector<Command> &Commands = M.Schedule.value();
  EXPECT_EQ(Commands.at(0).Arguments[0].Holds,
            Condition::equal(Expr::symbol("N") % 8, 0));
  EXPECT_EQ(Commands.at(1).Result, "p");
  EXPECT_EQ(Commands.at(1).Where.Line, 14u);
  EXPECT_EQ(Commands.at(2).Arguments[2].Number, ceilDiv(Expr::symbol("N"), 8));
  EXPECT_EQ(Commands.at(3).Arguments[0].Kind, Argument::Word);
}

TEST(LanguageTest, DeclaresSizesThatOnlyTheScheduleMentions) {
  expectReadsBack(
      parse("func f(B: size) { return 1 } schedule { assume(B <= 0) }"));
}

TEST(LanguageTest, NodesThatOnlyRewritesMakeReadBack) {
  Module M = parse("func f(x: f32[4, N], i: i8[3]) { return x }");
  Graph &G = M.Function;
  Expr N = Expr::symbol("N");
  Shape Same = {4, N};
  for (Op Unary : {Op::Cast, Op::Bitcast, Op::Broadcast, Op::Reshape, Op::Copy})
    G.add({Unary, DType::F32, Same, {0}});
  G.add({Op::Fma, DType::F32, Same, {0, 0, 0}});
  G.add({Op::Pow,
         DType::F32,
         Same,
         {0, G.add({.Extents = Same, .Bits = encodeFloat(2, DType::F32)})}});
  G.add({Op::Permute, DType::F32, Same, {0}, {0, 1}});
  G.add({Op::Slice, DType::F32, Same, {0}, {1, 1}, {0, 0}});
  G.add({Op::Slice, DType::F32, {0, N}, {0}, {7, 1}, {3, 0}});
  G.add({Op::Pad,
         DType::F32,
         {1, N + 2},
         {0, G.add({.Bits = 0x7FC00123})},
         {},
         {-9, N}});
  G.add({Op::Concatenate, DType::F32, Same, {0}, {1}});
  G.add(
      {Op::Reduce, DType::BF16, {4}, {0, 0}, {1}, {}, 1, Combiner::MaxSumExp});
  G.add({Op::Scan, DType::F32, Same, {0, 0, 0}, {0}, {}, 2, Combiner::Moments});
  G.add({Op::Reduce, DType::F32, Same, {0}});
  G.add({Op::Reduce, DType::I8, {}, {1}, {0}});
  G.add({.Opcode = Op::Size, .Type = DType::I32, .Offsets = {5}});
  for (DType Type : {DType::F8E4M3, DType::F8E5M2, DType::F16, DType::BF16,
                     DType::F32, DType::F64, DType::I64})
    for (uint64_t I = 0; I < 300; ++I)
      G.add({.Type = Type, .Bits = mixHash(I, 0) >> (64 - 8 * sizeOf(Type))});
  expectReadsBack(M);
}

TEST(LanguageTest, RandomProgramsReadBack) {
  for (uint64_t Seed = 0; Seed < 1000 && !HasFailure(); ++Seed)
    expectReadsBack(parse(randomProgram(Seed, Seed % 4 == 0).str()));
}

TEST(LanguageTest, DamagedProgramsAreRefusedOrReadBack) {
  constexpr StringRef Scraps[] = {"0",    "-1",   "1",    "9223372036854775807",
                                  "none", "[]",   "[",    ")",
                                  ",",    ":",    "x0",   "t0",
                                  "N",    "1e30", "bool", "\n",
                                  "\"",   "\xFF", "",     "...",
                                  "true"};
  for (uint64_t Seed = 0; Seed < 1000 && !HasFailure(); ++Seed) {
    std::string Valid = randomProgram(Seed, Seed % 4 == 0).str();
    if (Seed % 2)
      Valid = printModule(parse(Valid));
    SmallVector<StringRef> Words = wordsOf(Valid);
    for (uint64_t Round = 0; Round < 40; ++Round) {
      auto Draw = [&](uint64_t Which, size_t Count) {
        return mixHash(mixHash(Seed, Round), Which) % Count;
      };
      StringRef Old = Words[Draw(0, Words.size())];
      StringRef New = Draw(1, 2) ? Scraps[Draw(2, std::size(Scraps))]
                                 : Words[Draw(2, Words.size())];
      Expected<Module> M = parseModule(std::string(Valid).replace(
          Old.data() - Valid.data(), Old.size() + !Draw(3, 8), New));
      if (M)
        expectReadsBack(*M);
      else
        handleAllErrors(M.takeError(), [](const Diagnostic &D) {
          EXPECT_GT(D.Where.Line, 0u) << D.Message;
        });
    }
  }
}

TEST(LanguageTest, FilesAsPeopleSaveThem) {
  std::string Clean =
      printModule(parse("func f(x: f32[2, 3]) {\n  y = x * 0.5 + 1000.0\n  "
                        "return sum(y, [0, 1], true), y\n}\n"));
  for (StringRef Text :
       {"func f(x: f32[2, 3]) {\r\n  y = x * 0.5 + 1000.0 // a\r\n  return "
        "sum(y, [0, 1], true), y\r\n}\r\n",
        "func f(x: f32[2, 3]) {\r  y = x * 0.5 + 1000.0 // a\r  return sum(y, "
        "[0, 1], true), y\r}",
        "\xEF\xBB\xBF// Größe, 大小, \xE9\nfunc "
        "f(x:f32[2,3])\n{\n\ty=x*.5+1E3;\n\n\treturn sum(y,(0,1),True),y}",
        "func f(\n  x: f32[2, 3,],\n) {\n  y = x * 5e-1 +\n 1000.\n  return "
        "sum(y,\n [0, 1,], keepdims=true,),\n y,\n}\n\n"})
    EXPECT_EQ(printModule(parse(Text)), Clean);
}

TEST(LanguageTest, ErrorsHaveTheirPlaceAndTheRightSpelling) {
  std::pair<StringRef, StringRef> Cases[] = {
      {"func f(x: float32[4]) { return x }",
       "1:11: expected a type, not 'float32'; did you mean 'f32'?"},
      {"func f(x: f32[4]) {\r\n  return rsqr(x)\r\n}",
       "2:10: unknown op 'rsqr'; did you mean 'rsqrt'?"},
      {"func f(x: f32[4]) { return cat([x, x]) }",
       "1:28: unknown op 'cat'; did you mean 'concatenate'?"},
      {"func f(x: f32[4]) { return sum(x, dim=0) }",
       "1:28: sum: unknown argument 'dim'; did you mean 'axis'?"},
      {"func f(x: f32[4]) { return astype(x, bfloat16) }",
       "1:38: unknown name 'bfloat16'; did you mean 'bf16'?"},
      {"func f(scale: f32[4]) { return scal }",
       "1:32: unknown name 'scal'; did you mean 'scale'?"},
      {"def f() {}", "1:1: expected 'func', not 'def'; did you mean 'func'?"},
      {"# note", "1:1: unexpected '#'; comments start with '//'"},
      {"", "1:1: expected 'func', not the end of the file"},
      {"\xFF\xFE"
       "f",
       "1:1: this is not UTF-8 text"},
      {"func f(x: f32[4]) { return x * 1.0f }", "1:32: '1.0f' is not a number"},
      {"func f(x: f32[4]) { return x",
       "1:29: expected '}', not the end of the file"},
      {"func f(x: f32[4]) { y = x }", "1:27: the function returns nothing"},
      {"func f(x: f32[4]) { exp(x)\n return x }",
       "1:21: the value is not used; assign it or return it"},
      {"func f(x: f32[4], x: f32[4]) { return x }",
       "1:19: input 'x': the name is taken"},
      {"func f(x: f32[N]) { N = x\n return x }", "1:21: 'N' names a size"},
      {"func f(x: f32[_1]) { return -x }",
       "1:8: input 'x': a size's name cannot start with '_' and a digit"},
      {"func f(_1: size) { return 1 }",
       "1:8: a size's name cannot start with '_' and a digit"},
      {"func f(x: f32[4] order [1]) { return x }",
       "1:18: input 'x': axis 1 is out of range for rank 1"},
      {"func f(x: f32[4] align 2) { return x }",
       "1:8: input 'x': the alignment is less than the size of f32"}};
  for (auto [Text, Message] : Cases)
    EXPECT_EQ(refusal(Text), Message.str());
}

TEST(LanguageTest, RefusesWhatIsPastALimit) {
  std::pair<std::string, StringRef> Cases[] = {
      {"return x[" + repeat("none, ", limits::Rank) + "]", "rank 17"},
      {"return " + repeat("(", 100000) + "x", "nest more than"},
      {"return " + repeat("-", 100000) + "x", "nest more than"},
      {"return [" + repeat("1,", limits::ListItems + 1) + "]",
       "more than 65536 items"},
      {"a = [1]\n" + repeat("a = [a, a]\n", 64), "too long or too deep"},
      {"a = [1]\n" + repeat("a = [a]\n", 1000), "too long or too deep"},
      {"n = N\n" + repeat("n = max(n, 7) % (n + 9)\n", 64), "terms"},
      {"return zeros([4294967296, 4294967296])", "too many elements"},
      {"return zeros([0, 4294967296, 4294967296])", "too many elements"},
      {"return zeros([N * 9223372036854775806 * 2])", "overflows"},
      {"return " + repeat("x", limits::NameBytes + 1), "4096 characters"},
      {"return x\n}\nschedule {\n" +
           repeat("inline_most()\n", limits::Commands + 1),
       "250000 commands"},
      {"return 2 ** 200", "overflows"},
      {"return 9223372036854775808", "hexadecimal"},
      {"return 1e999", "does not fit"},
      {"return layout(zeros([3]), strides=[1 << 60])", "reach too far"},
      {std::string(limits::FileBytes, ' '), "longer than 64 MiB"}};
  for (const auto &[Body, Message] : Cases)
    EXPECT_THAT(refusal(function("x: f32[N]", Body), ErrorCode::LimitExceeded),
                HasSubstr(Message.str()));
}

TEST(LanguageTest, LongProgramsReadBack) {
  Module M = parse(function(
      "x: f32[N]", "y = x\n" +
                       repeat("y = concatenate([y[1:], y[:1]]) * y\n", 2500) +
                       "return y"));
  EXPECT_EQ(M.Function.size(), 10001u);
  EXPECT_EQ(parse(printModule(M)).Function.size(), 10001u);
}

TEST(LanguageTest, ManualIsCurrent) {
  const char *Path = "docs/language.md";
  auto File = llvm::MemoryBuffer::getFile(Path, /*IsText=*/true,
                                          /*RequiresNullTerminator=*/false,
                                          /*IsVolatile=*/true);
  ASSERT_TRUE(bool(File)) << "run the tests from the project's root";
  auto [Prose, Reference] = (*File)->getBuffer().split("-->\n");
  if (std::getenv("WEFT_UPDATE_DOCS"))
    cantFail(llvm::writeToOutput(Path, [&](llvm::raw_ostream &OS) {
      OS << Prose << "-->\n" << describeOps();
      return Error::success();
    }));
  else
    EXPECT_EQ(Reference.str(), describeOps());
  for (StringRef Example : llvm::drop_begin(llvm::split(Prose, "```weft\n")))
    expectReadsBack(parse(Example.split("```").first));
}
