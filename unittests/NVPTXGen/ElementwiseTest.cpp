//===- ElementwiseTest.cpp - Scalar IR and its PTX ------------------------===//
#include "weft/NVPTXGen/Elementwise.h"
#include "Support/ElementwiseOps.h"
#include "Support/Testing.h"
#include "weft/NVPTXGen/Backend.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/Module.h"
#include "gmock/gmock.h"
#include <thread>
#if LLVM_ADDRESS_SANITIZER_BUILD
#include <sanitizer/lsan_interface.h>
#endif

using namespace llvm;
using namespace weft;
using testing::HasSubstr;
using testing::Not;

namespace {
/// A kernel under construction, whose every access has an address of its own.
struct TestKernel {
  LLVMContext Context;
  std::unique_ptr<llvm::Module> M = createModule("test", Context);
  IRBuilder<> B{Context};
  weft::Target T;
  ElementwiseEmitter E;
  Function *F;
  unsigned Slots = 0;

  explicit TestKernel(unsigned SM = 90, bool Strict = false)
      : T{.SM = SM}, E(B, T, Strict),
        F(Function::Create(
            FunctionType::get(B.getVoidTy(), {B.getPtrTy(1)}, false),
            Function::ExternalLinkage, "test", *M)) {
    F->setCallingConv(CallingConv::PTX_Kernel);
    B.SetInsertPoint(BasicBlock::Create(Context, "", F));
  }
  Value *slot() {
    return B.CreateConstGEP1_32(B.getInt128Ty(), F->getArg(0), Slots++);
  }
  Value *load(Type *Ty) {
    LoadInst *Load = B.CreateAlignedLoad(Ty, slot(), Align(16));
    Load->setMetadata(LLVMContext::MD_invariant_load, MDNode::get(Context, {}));
    return Load;
  }
  Value *load(DType Type) { return load(E.typeOf(Type)); }
  void store(Value *V) { B.CreateAlignedStore(V, slot(), Align(16)); }
  Value *apply(Op Opcode, ArrayRef<Value *> Operands, DType Type = DType::F32) {
    return E.emit(Opcode, Type, Type, Operands);
  }

  /// The finished IR or the PTX, or else the error's message.
  std::string ir() {
    B.CreateRetVoid();
    if (Error Err = finishModule(*M))
      return toString(std::move(Err));
    std::string Text;
    raw_string_ostream(Text) << *M;
    return Text;
  }
  std::string ptx() {
    B.CreateRetVoid();
    if (Error Err = finishModule(*M))
      return toString(std::move(Err));
    Expected<std::string> Text = emitPTX(*M, T);
    return Text ? *Text : toString(Text.takeError());
  }
};

class EveryOpTest : public testing::TestWithParam<unsigned> {};
} // namespace

TEST_P(EveryOpTest, AssemblesInEveryType) {
  WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
  for (DType Type : allTypes()) {
    TestKernel K(GetParam());
    ElementwiseEmitter Strict(K.B, K.T, /*Strict=*/true);
    Value *Operands[] = {K.load(Type), K.load(Type), K.load(Type)};
    for (auto [Opcode, Arity, Result] : opsOn(Type)) {
      K.store(K.E.emit(Opcode, Type, Result, {Operands, Arity}));
      if (Type == DType::F32)
        K.store(Strict.emit(Opcode, Type, Result, {Operands, Arity}));
    }
    K.store(K.apply(Op::Select, {K.load(DType::Bool), Operands[0], Operands[1]},
                    Type));
    for (DType To : allTypes()) {
      K.store(K.E.cast(Operands[0], Type, To));
      if (sizeOf(To) == sizeOf(Type))
        K.store(K.E.emit(Op::Bitcast, Type, To, Operands[0]));
    }
    EXPECT_TRUE(ptxasAccepts(K.ptx(), "sm_" + std::to_string(GetParam())))
        << nameOf(Type).str();
  }
}
INSTANTIATE_TEST_SUITE_P(Architectures, EveryOpTest,
                         testing::Values(80, 90, 120));

TEST(BackendTest, AsksForTheOldestPTXThatWillDo) {
  WEFT_REQUIRE_TOOL(hasPtxas(), "ptxas");
  struct {
    unsigned SM;
    const char *Header;
  } Cases[] = {{80, "8.0\n.target sm_80"},   {86, "8.0\n.target sm_86"},
               {87, "8.0\n.target sm_87"},   {89, "8.1\n.target sm_89"},
               {90, "8.0\n.target sm_90"},   {100, "8.6\n.target sm_100"},
               {103, "8.8\n.target sm_103"}, {110, "9.0\n.target sm_110"},
               {120, "8.7\n.target sm_120"}, {121, "8.8\n.target sm_121"}};
  for (auto [SM, Header] : Cases) {
    TestKernel K(SM);
    K.store(K.E.cast(K.load(DType::F32), DType::F32, DType::F8E4M3));
    std::string PTX = K.ptx();
    EXPECT_THAT(PTX, HasSubstr(std::string(".version ") + Header));
    EXPECT_EQ(StringRef(PTX).contains("e4m3x2"), SM >= 89);
    EXPECT_TRUE(ptxasAccepts(PTX, "sm_" + std::to_string(SM)));
  }
  EXPECT_EQ(TestKernel(75).ptx(), "sm_75 is older than sm_80");
}

TEST(BackendTest, FailuresAreErrorsOnAnyThread) {
  auto Work = [] {
    // The back end cannot lower these.
    for (Intrinsic::ID Id : {Intrinsic::sin, Intrinsic::exp}) {
#if LLVM_ADDRESS_SANITIZER_BUILD
      // A fatal error abandons the passes, which cannot be destroyed midway.
      __lsan::ScopedDisabler Abandoned;
#endif
      TestKernel K;
      K.store(K.B.CreateUnaryIntrinsic(Id, K.load(DType::F32)));
      EXPECT_THAT(K.ptx(), testing::StartsWith("LLVM: "));
    }
    TestKernel Unfinished;
    BasicBlock::Create(Unfinished.Context, "", Unfinished.F);
    EXPECT_THAT(Unfinished.ptx(), HasSubstr("invalid kernel IR"));
    EXPECT_THAT(TestKernel().ptx(), HasSubstr(".entry test"));
  };
  std::jthread Others[] = {std::jthread(Work), std::jthread(Work)};
  Work();
}

TEST(BackendTest, ContractsOnlyExplicitFMAs) {
  TestKernel K;
  Value *X = K.load(DType::F32), *Y = K.load(DType::F32);
  Value *Sum = K.apply(Op::Add, {K.apply(Op::Mul, {X, Y}), Y});
  K.store(K.apply(Op::Fma, {Sum, X, Y}));
  EXPECT_TRUE(matchesFileCheck(K.ptx(), R"(
    CHECK:      mul.rn.f32
    CHECK-NEXT: add.rn.f32
    CHECK-NEXT: fma.rn.f32
  )"));
}

TEST(BackendTest, LeavesLoadsAndLoopsWhereTheyAre) {
  TestKernel K;
  IRBuilder<> &B = K.B;
  Value *Early = K.load(DType::F64), *Taken = K.load(DType::Bool);
  BasicBlock *Entry = B.GetInsertBlock(),
             *Loop = BasicBlock::Create(K.Context, "", K.F),
             *Exit = BasicBlock::Create(K.Context, "", K.F);
  B.CreateCondBr(Taken, Loop, Exit);
  B.SetInsertPoint(Loop);
  PHINode *I = B.CreatePHI(B.getInt32Ty(), 2);
  B.CreateStore(Early, B.CreateGEP(B.getDoubleTy(), K.slot(), I));
  Value *Next = B.CreateAdd(I, B.getInt32(1));
  I->addIncoming(B.getInt32(0), Entry);
  I->addIncoming(Next, Loop);
  B.CreateCondBr(B.CreateICmpULT(Next, B.getInt32(4)), Loop, Exit);
  B.SetInsertPoint(Exit);
  EXPECT_TRUE(matchesFileCheck(K.ptx(), R"(
    CHECK-NOT: bra
    CHECK:     ld.global.nc.b64
    CHECK:     bra
    CHECK:     st.global.b64
    CHECK-NOT: st.global
  )"));
}

TEST(ElementwiseTest, WidensEachBF16WithOneShiftOrMask) {
  TestKernel K;
  Value *In = K.load(FixedVectorType::get(K.B.getBFloatTy(), 8));
  Value *Out = PoisonValue::get(In->getType());
  for (unsigned Lane = 0; Lane < 8; ++Lane) {
    Value *X = K.B.CreateExtractElement(In, Lane);
    Out = K.B.CreateInsertElement(Out, K.apply(Op::Exp, X, DType::BF16), Lane);
  }
  K.store(Out);
  std::string Text = K.ptx();
  StringRef PTX = Text;
  EXPECT_EQ(PTX.count("ld.global.nc.v4.b32"), 1U) << Text;
  EXPECT_EQ(PTX.count("shl.b32"), 4U);
  EXPECT_EQ(PTX.count("and.b32"), 4U);
  EXPECT_EQ(PTX.count("cvt.f32"), 0U);
  EXPECT_EQ(PTX.count("prmt"), 0U);
  EXPECT_EQ(PTX.count("st.global.v4.b32"), 1U);
}

TEST(ElementwiseTest, RoundsThroughBF16InOneConversion) {
  TestKernel K;
  Value *Narrow = K.E.cast(K.load(DType::F32), DType::F32, DType::BF16);
  K.store(K.E.cast(Narrow, DType::BF16, DType::F32));
  EXPECT_TRUE(matchesFileCheck(K.ptx(), R"(
    CHECK:      cvt.rn.bf16x2.f32 [[ROUNDED:%r[0-9]+]]
    CHECK-NEXT: st.global.b32 {{.*}}, [[ROUNDED]]
  )"));
}

TEST(ElementwiseTest, ExpIsAnApproximationThatIsScaledForSubnormals) {
  TestKernel K;
  K.store(K.apply(Op::Exp, K.load(DType::F32)));
  EXPECT_TRUE(matchesFileCheck(K.ir(), R"(
    CHECK:      [[T:%.+]] = fmul float
    CHECK-NEXT: [[LOW:%.+]] = fcmp olt float [[T]], -1.26
    CHECK:      [[POWER:%.+]] = call float @llvm.nvvm.ex2.approx.ftz.f32
    CHECK-NEXT: [[SCALED:%.+]] = fmul float [[POWER]]
    CHECK-NEXT: select i1 [[LOW]], float [[SCALED]], float [[POWER]]
    CHECK-NEXT: getelementptr
    CHECK-NEXT: store
  )"));
}

TEST(ElementwiseTest, HotFunctionsAreShortAndStraight) {
  for (Op Opcode :
       {Op::Exp2, Op::Expm1, Op::Log, Op::Log2, Op::Log10, Op::Log1p, Op::Tanh,
        Op::Gelu, Op::Erf, Op::Sqrt, Op::Rsqrt}) {
    TestKernel K;
    Value *X = K.load(DType::F32);
    size_t Before = K.F->getInstructionCount();
    Value *Y = K.apply(Opcode, X);
    EXPECT_LE(K.F->getInstructionCount() - Before, 18U) << nameOf(Opcode).str();
    K.store(Y);
    EXPECT_THAT(K.ptx(), Not(testing::ContainsRegex("bra|call|div\\.")));
  }
}

TEST(ElementwiseTest, QuotientsShareAReciprocalAndASlowPath) {
  TestKernel K;
  Value *Divisor = K.load(DType::F32);
  SmallVector<Value *> Quotients;
  for (int I = 0; I < 4; ++I)
    Quotients.push_back(K.apply(Op::Div, {K.load(DType::F32), Divisor}));
  for (Value *Quotient : Quotients)
    K.store(Quotient);
  EXPECT_TRUE(matchesFileCheck(K.ptx(), R"(
    CHECK:         rcp.approx
    CHECK-NOT:     {{rcp|div|f64}}
    CHECK:         @{{.*}} bra
    CHECK-NOT:     @
    CHECK-COUNT-4: cvt.rn.f32.f64
    CHECK-NOT:     {{rcp|div|@}}
  )"));
}

TEST(ElementwiseTest, WholeDivisorsNeedNoSlowPath) {
  TestKernel K;
  for (double Divisor : {3, -768})
    K.store(K.apply(Op::Div, {K.load(DType::F32),
                              ConstantFP::get(K.B.getFloatTy(), Divisor)}));
  EXPECT_THAT(K.ptx(), Not(testing::ContainsRegex("bra|rcp|div\\.")));
}

TEST(ElementwiseTest, SigmoidComputesItsTailOnlyOnASlowPath) {
  for (Op Opcode : {Op::Sigmoid, Op::Silu}) {
    TestKernel K;
    K.store(K.apply(Opcode, K.load(DType::F32)));
    EXPECT_TRUE(matchesFileCheck(K.ptx(), R"(
      CHECK-NOT: fma
      CHECK:     ex2.approx
      CHECK-NOT: {{ex2|fma|selp}}
      CHECK:     @{{.*}} bra
      CHECK:     ex2.approx
      CHECK-NOT: {{call|div}}
    )"));
  }
}

TEST(ElementwiseTest, StrictApproximatesNothing) {
  TestKernel K(90, /*Strict=*/true);
  Value *X = K.load(DType::F32), *Y = K.load(DType::F32);
  for (auto [Opcode, Arity, Result] : opsOn(DType::F32))
    K.store(K.E.emit(Opcode, DType::F32, Result,
                     ArrayRef({X, Y, X}).take_front(Arity)));
  std::string PTX = K.ptx();
  EXPECT_THAT(PTX, HasSubstr("div.rn.f32"));
  EXPECT_THAT(PTX, HasSubstr("sqrt.rn.f32"));
  EXPECT_THAT(PTX, Not(testing::ContainsRegex("approx|div\\.full|ftz")));
}

TEST(ElementwiseTest, LinksOnlyTheCalledFunctionAndOnce) {
  TestKernel K;
  for (int I = 0; I < 32; ++I)
    K.store(K.apply(Op::Tan, K.load(DType::F32)));
  std::string IR = K.ir();
  EXPECT_EQ(StringRef(IR).count("define internal"), 1U);
  EXPECT_EQ(StringRef(IR).count("call float @_Z3tanf"), 32U);
  EXPECT_THAT(IR, Not(HasSubstr("call float @llvm.fmuladd")));
}

TEST(ElementwiseTest, PhiloxGivesThePublishedWords) {
  TestKernel K;
  auto Words = [&](uint64_t Key, uint64_t Counter, uint64_t Stream) {
    std::vector<uint64_t> Result;
    for (Value *V :
         K.E.philox(K.B.getInt64(Key), K.B.getInt64(Counter), Stream))
      Result.push_back(cast<ConstantInt>(V)->getZExtValue());
    return Result;
  };
  EXPECT_THAT(Words(0, 0, 0), testing::ElementsAre(0x6627e8d5, 0xe169c58d,
                                                   0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(
      Words(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e),
      testing::ElementsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

/// Why \p IR is no op "f" from f32 to f32.
static std::string refusal(const std::string &IR) {
  return toString(checkCustomOp({"f", IR}, DType::F32, DType::F32));
}
static std::string withBody(const std::string &Body) {
  return "define float @f(float %x) {\n" + Body + "\nret float %x\n}\n";
}

TEST(CustomOpTest, InlinesClangsOutput) {
  CustomOp Custom = {"f", R"(
    source_filename = "f.c"
    target triple = "x86_64-pc-linux-gnu"
    define dso_local noundef float @f(float noundef %x) local_unnamed_addr #0 {
      %e = tail call fast float @llvm.exp.f32(float %x), !fpmath !1
      %y = tail call float @llvm.fmuladd.f32(float %e, float %x, float 1.0) #1
      ret float %y
    }
    declare float @llvm.exp.f32(float) #1
    declare float @llvm.fmuladd.f32(float, float, float) #1
    attributes #0 = { nounwind memory(none) uwtable "target-cpu"="x86-64" }
    attributes #1 = { nounwind }
    !llvm.module.flags = !{!0}
    !0 = !{i32 1, !"wchar_size", i32 4}
    !1 = !{float 2.5})"};
  ASSERT_EQ(refusal(Custom.IR), "");
  TestKernel K;
  K.Context.setDiscardValueNames(true);
  K.store(K.E.call(Custom, K.E.call(Custom, K.load(DType::F32))));
  EXPECT_TRUE(matchesFileCheck(K.ir(), R"(
    CHECK:     call float @llvm.nvvm.ex2
    CHECK:     call float @llvm.fma.f32
    CHECK:     call float @llvm.nvvm.ex2
    CHECK:     call float @llvm.fma.f32
    CHECK-NOT: define
  )"));
}

TEST(CustomOpTest, OpsOfOneNameStayApart) {
  TestKernel K;
  Value *X = K.load(DType::F32);
  for (std::string Name : {"fadd", "fmul"})
    X = K.E.call({"test", "define float @test(float %x) { %y = " + Name +
                              " float %x, 3.0 ret float %y }"},
                 X);
  K.store(X);
  EXPECT_TRUE(matchesFileCheck(K.ir(), "CHECK: fadd\nCHECK-NEXT: fmul"));
}

TEST(CustomOpTest, LowersEveryListedIntrinsicInEveryType) {
  auto Check = [](StringRef Names, unsigned Arity, const std::string &Ty,
                  DType Type, const std::string &Extra = "") {
    std::string Body;
    unsigned N = 0;
    for (StringRef Name : split(Names, ' ')) {
      std::string Last = Ty + " %v" + std::to_string(N++);
      Body += "%v" + std::to_string(N) + " = call " + Ty + " @llvm." +
              Name.str() + "(" + Last;
      for (unsigned I = 1; I < Arity; ++I)
        Body += ", " + Ty + " %y";
      Body += Extra + ")\n";
    }
    std::string IR = "define " + Ty + " @f(" + Ty + " %v0, " + Ty + " %y) {\n" +
                     Body + "ret " + Ty + " %v" + std::to_string(N) + "}";
    EXPECT_EQ(toString(checkCustomOp({"f", IR}, {Type, Type}, Type)), "") << IR;
  };
  for (auto [Ty, Type] : {std::pair("half", DType::F16),
                          {"bfloat", DType::BF16},
                          {"float", DType::F32},
                          {"double", DType::F64}}) {
    Check("fabs floor sqrt ceil exp trunc exp2 rint log nearbyint log2 round "
          "log10 roundeven sin cos tan asin acos atan sinh cosh tanh",
          1, Ty, Type);
    Check("copysign minnum maxnum minimum maximum pow atan2", 2, Ty, Type);
    Check("fma fmuladd", 3, Ty, Type);
  }
  for (DType Type : {DType::I8, DType::I16, DType::I32, DType::I64}) {
    std::string Ty = nameOf(Type).str();
    Check(Type == DType::I8 ? "ctpop bitreverse" : "ctpop bitreverse bswap", 1,
          Ty, Type);
    Check("abs ctlz cttz", 1, Ty, Type, ", i1 false");
    Check("smin sadd.sat smax uadd.sat umin ssub.sat umax usub.sat", 2, Ty,
          Type);
    Check("fshl fshr", 3, Ty, Type);
  }
}

TEST(CustomOpTest, RefusalsNameTheCause) {
  const std::pair<std::string, const char *> Cases[] = {
      {"", "defines no function"},
      {"declare float @f(float)", "defines no function"},
      {"\nnonsense", "line 2: expected top-level entity"},
      {std::string("\0\xff\"", 3), "line 1"},
      {"define double @f(float %x) { ret double 0.0 }", "needs float (float)"},
      {"define float @f(float %x, ...) { ret float %x }",
       "needs float (float)"},
      {"define float @f(float %x) { unreachable }", "'unreachable' is not"},
      {withBody("%y = fadd float %y, %x"), "Only PHI nodes"},
      {withBody("%y = call float @f(float %x)"), "is not supported"},
      {withBody("%y = call float @sinf(float %x)") +
           "declare float @sinf(float)",
       "undefined value '@sinf'"},
      {withBody("%p = alloca float"), "alloca float"},
      {withBody("store float %x, ptr null"), "line 2: the type ptr"},
      {withBody("fence seq_cst"), "'fence seq_cst' is not"},
      {withBody("%y = call i32 asm \"trap;\", \"=r\"()"), "inline assembly"},
      {withBody("%y = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()"),
       "intrinsic llvm.nvvm.read.ptx.sreg.tid.x is not"},
      {withBody("%y = call i32 @llvm.ctlz.i32()") +
           "declare i32 @llvm.ctlz.i32(i32)",
       "intrinsic"},
      {withBody("%y = call i32 @llvm.fabs.f32(i32 0)"), "custom op 'f'"},
      {withBody("%y = call float @llvm.sin.f32(float %x) [ \"a\"() ]"),
       "is not supported"},
      {withBody("%y = fpext float %x to fp128"), "the type fp128"},
      {withBody("%y = mul i8388607 1, 1"), "the type i8388607"},
      {withBody("%y = add <4000000000 x i8> splat (i8 1), splat (i8 1)"),
       "only scalar types"},
      {withBody("%y = freeze {float} poison"), "is not supported"},
      {"@g = global float 0.0\n" + withBody(""), "globals"},
      {withBody("%y = freeze " + std::string(60000, '{')), "nest too deeply"},
      {withBody(std::string(70000, ' ')), "longer than 64 KiB"}};
  for (const auto &[IR, Cause] : Cases)
    EXPECT_THAT(refusal(IR), HasSubstr(Cause)) << IR.substr(0, 200);
}
