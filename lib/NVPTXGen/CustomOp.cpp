//===- CustomOp.cpp - A host's own elementwise ops ------------------------===//
// LLVM's parser and backend trust their input, so the text passes one
// allow-list before it is parsed and the function another before it is used.

#include "Fatal.h"
#include "Library.h"
#include "weft/NVPTXGen/Backend.h"
#include "weft/NVPTXGen/Elementwise.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/AsmParser/LLLexer.h"
#include "llvm/AsmParser/Parser.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/Verifier.h"
#include "llvm/Support/ScopedPrinter.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/xxhash.h"

using namespace llvm;
using namespace weft;

static constexpr size_t MaxTextBytes = 64 << 10;
static constexpr unsigned MaxNesting = 8;
/// Longer functions stay calls, as a thread may have dozens of elements.
static constexpr unsigned MaxInlined = 64;

/// Intrinsics that both the GPU and the simulator lower as they are.
static constexpr Intrinsic::ID PlainIntrinsics[] = {
    Intrinsic::fabs,       Intrinsic::copysign,   Intrinsic::fma,
    Intrinsic::fmuladd,    Intrinsic::minnum,     Intrinsic::maxnum,
    Intrinsic::minimum,    Intrinsic::maximum,    Intrinsic::floor,
    Intrinsic::ceil,       Intrinsic::trunc,      Intrinsic::rint,
    Intrinsic::nearbyint,  Intrinsic::round,      Intrinsic::roundeven,
    Intrinsic::abs,        Intrinsic::smin,       Intrinsic::smax,
    Intrinsic::umin,       Intrinsic::umax,       Intrinsic::ctpop,
    Intrinsic::ctlz,       Intrinsic::cttz,       Intrinsic::bswap,
    Intrinsic::bitreverse, Intrinsic::fshl,       Intrinsic::fshr,
    Intrinsic::sadd_sat,   Intrinsic::uadd_sat,   Intrinsic::ssub_sat,
    Intrinsic::usub_sat,   Intrinsic::fptosi_sat, Intrinsic::fptoui_sat};

/// Intrinsics and instructions that become Weft's own ops, because NVPTX lacks
/// them or gets them wrong, or because they may trap.
static constexpr std::pair<unsigned, Op> MathIntrinsics[] = {
    {Intrinsic::sqrt, Op::Sqrt},   {Intrinsic::pow, Op::Pow},
    {Intrinsic::exp, Op::Exp},     {Intrinsic::exp2, Op::Exp2},
    {Intrinsic::log, Op::Log},     {Intrinsic::log2, Op::Log2},
    {Intrinsic::log10, Op::Log10}, {Intrinsic::sin, Op::Sin},
    {Intrinsic::cos, Op::Cos},     {Intrinsic::tan, Op::Tan},
    {Intrinsic::asin, Op::Asin},   {Intrinsic::acos, Op::Acos},
    {Intrinsic::atan, Op::Atan},   {Intrinsic::atan2, Op::Atan2},
    {Intrinsic::sinh, Op::Sinh},   {Intrinsic::cosh, Op::Cosh},
    {Intrinsic::tanh, Op::Tanh}};
static constexpr std::pair<unsigned, Op> Divisions[] = {
    {Instruction::SDiv, Op::TruncDiv},
    {Instruction::UDiv, Op::TruncDiv},
    {Instruction::SRem, Op::Fmod},
    {Instruction::URem, Op::Fmod},
    {Instruction::FRem, Op::Fmod}};

static std::optional<Op> lookUp(ArrayRef<std::pair<unsigned, Op>> Table,
                                unsigned Key) {
  for (auto [Candidate, Opcode] : Table)
    if (Candidate == Key)
      return Opcode;
  return std::nullopt;
}

static bool isAllowed(Intrinsic::ID Id) {
  return is_contained(PlainIntrinsics, Id) || lookUp(MathIntrinsics, Id);
}

static std::optional<DType> dtypeOf(const Type *Ty, bool Signed) {
  if (Ty->isIntegerTy(1))
    return DType::Bool;
  if (Ty->isBFloatTy())
    return DType::BF16;
  std::string Bits = utostr(Ty->getScalarSizeInBits());
  if (Ty->isIntegerTy())
    return parseDType((Signed ? "i" : "u") + Bits);
  return Ty->isFloatingPointTy() ? parseDType("f" + Bits) : std::nullopt;
}

static Error refuse(const CustomOp &Custom, const Twine &Reason,
                    ErrorCode Code = ErrorCode::InvalidProgram) {
  return makeError(Code, "custom op '" + Custom.Name + "': " + Reason);
}

static std::string spell(const auto &Printable) {
  return StringRef(to_string(Printable)).trim().str();
}

/// Why the parser must not see the token at \p Lexer, or nothing.
static std::string whyRefused(const LLLexer &Lexer) {
  switch (Lexer.getKind()) {
  case lltok::less:
  case lltok::kw_x:
  case lltok::kw_type:
    return "only scalar types are allowed";
  case lltok::kw_asm:
    return "inline assembly is not allowed";
  case lltok::kw_global:
  case lltok::kw_constant:
  case lltok::kw_alias:
  case lltok::kw_ifunc:
    return "globals are not allowed";
  case lltok::SummaryID:
  case lltok::hash:
  case lltok::kw_blockaddress:
  case lltok::kw_no_cfi:
  case lltok::kw_dso_local_equivalent:
  case lltok::kw_uselistorder:
  case lltok::kw_uselistorder_bb:
    return "only a plain function without debug records is allowed";
  case lltok::Type:
    if (Type *Ty = Lexer.getTyVal(); !Ty->isLabelTy() && !dtypeOf(Ty, true))
      return "the type " + spell(*Ty) + " is not allowed";
    return "";
  case lltok::GlobalVar:
    if (StringRef Name = Lexer.getStrVal();
        Name.starts_with("llvm.") &&
        !isAllowed(Intrinsic::lookupIntrinsicID(Name)))
      return "the intrinsic " + Name.str() + " is not supported";
    return "";
  default:
    return "";
  }
}

/// The text with blanks for its metadata and declarations, unless it has a
/// token that could exhaust or crash the parser. The parser declares intrinsics
/// from their calls, whereas it trusts that calls match a written declaration.
static Expected<std::string> screenText(const CustomOp &Custom,
                                        LLVMContext &Context) {
  if (Custom.IR.size() > MaxTextBytes)
    return refuse(Custom, "the IR is longer than 64 KiB",
                  ErrorCode::LimitExceeded);
  constexpr size_t None = std::string::npos;
  std::string Text = Custom.IR;
  auto Blank = [&](size_t Begin, size_t End) {
    for (size_t I = Begin; I < std::min(End, Text.size()); ++I)
      Text[I] = Text[I] == '\n' ? '\n' : ' ';
  };
  SourceMgr Sources;
  Sources.AddNewSourceBuffer(MemoryBuffer::getMemBuffer(Text), SMLoc());
  SMDiagnostic Unused;
  LLLexer Lexer(Text, Sources, Unused, Context);
  unsigned Depth = 0;
  size_t Comma = None, Declaration = None;
  for (lltok::Kind Token; (Token = Lexer.Lex()) != lltok::Eof;) {
    size_t At = Lexer.getLoc().getPointer() - Text.data();
    if (Token == lltok::kw_define || Token == lltok::kw_attributes)
      Blank(std::exchange(Declaration, None), At);
    if (Token == lltok::kw_declare)
      Declaration = std::min(Declaration, At);
    if (Declaration != None)
      continue;
    if (Token == lltok::exclaim || Token == lltok::MetadataVar)
      Blank(std::min(Comma, At), Text.find('\n', At));
    Comma = Token == lltok::comma ? At : None;

    Depth +=
        is_contained({lltok::lparen, lltok::lsquare, lltok::lbrace}, Token);
    Depth -=
        Depth &&
        is_contained({lltok::rparen, lltok::rsquare, lltok::rbrace}, Token);
    std::string Reason =
        Depth > MaxNesting ? "brackets nest too deeply" : whyRefused(Lexer);
    if (!Reason.empty())
      return refuse(Custom, "line " +
                                Twine(Sources.FindLineNumber(Lexer.getLoc())) +
                                ": " + Reason);
  }
  Blank(Declaration, None);
  return Text;
}

static Expected<std::unique_ptr<llvm::Module>> parse(const CustomOp &Custom,
                                                     LLVMContext &Context) {
  Expected<std::string> Text = screenText(Custom, Context);
  if (!Text)
    return Text.takeError();
  // The parser needs the names of values.
  bool Discarding = Context.shouldDiscardValueNames();
  Context.setDiscardValueNames(false);
  SMDiagnostic Problem;
  std::unique_ptr<llvm::Module> M;
  Error Err = catchLLVMErrors(
      Context, [&] { M = parseAssemblyString(*Text, Problem, Context); });
  Context.setDiscardValueNames(Discarding);
  if (Err)
    return refuse(Custom, toString(std::move(Err)));
  if (!M)
    return refuse(Custom, "line " + Twine(Problem.getLineNo()) + ": " +
                              Problem.getMessage());
  return M;
}

static bool isAllowed(const Instruction &I) {
  const auto *Call = dyn_cast<CallInst>(&I);
  if (Call ? !isAllowed(Call->getIntrinsicID()) || Call->hasOperandBundles()
           : !isa<BinaryOperator, UnaryOperator, CastInst, CmpInst, SelectInst,
                  PHINode, FreezeInst, BranchInst, SwitchInst, ReturnInst>(I))
    return false;
  if (!I.isTerminator() && !dtypeOf(I.getType(), true))
    return false;
  return all_of(Call ? Call->args() : I.operands(), [](const Value *V) {
    return isa<BasicBlock>(V) ||
           (dtypeOf(V->getType(), true) && !isa<ConstantExpr>(V));
  });
}

Error weft::checkCustomOp(const CustomOp &Custom, ArrayRef<DType> Operands,
                          DType Result) {
  LLVMContext Context;
  auto Parsed = parse(Custom, Context);
  if (!Parsed)
    return Parsed.takeError();
  Function *F = (*Parsed)->getFunction(Custom.Name);
  if (!F || F->isDeclaration())
    return refuse(Custom, "the IR defines no function of that name");
  std::string Problem;
  raw_string_ostream OS(Problem);
  if (verifyModule(**Parsed, &OS))
    return refuse(Custom, StringRef(Problem).trim());

  const Target Oldest = {.SM = 80};
  IRBuilder<> B(Context);
  ElementwiseEmitter Emitter(B, Oldest, /*Strict=*/false);
  SmallVector<Type *> Types;
  for (DType Type : Operands)
    Types.push_back(Emitter.typeOf(Type));
  auto *Wanted = FunctionType::get(Emitter.typeOf(Result), Types, false);
  if (F->getFunctionType() != Wanted)
    return refuse(Custom, "the function has the type " +
                              spell(*F->getFunctionType()) +
                              ", but its use needs " + spell(*Wanted));
  for (const Instruction &I : instructions(F))
    if (!isAllowed(I))
      return refuse(Custom, "'" + spell(I) +
                                "' is not supported: the function may compute "
                                "on scalars, branch and call math intrinsics");

  // What compiles for the oldest architecture compiles for all.
  std::unique_ptr<llvm::Module> M = createModule("trial", Context);
  Function *Caller =
      Function::Create(Wanted, Function::ExternalLinkage, "trial", *M);
  B.SetInsertPoint(BasicBlock::Create(Context, "", Caller));
  B.CreateRet(Emitter.call(
      Custom, SmallVector<Value *>(make_pointer_range(Caller->args()))));
  Error Err = finishModule(*M);
  if (!Err)
    Err = emitPTX(*M, Oldest).takeError();
  return Err ? refuse(Custom, toString(std::move(Err))) : Error::success();
}

/// What takes the place of \p I, or null if it stays.
static Value *legalize(Instruction &I, const weft::Target &T, bool Strict) {
  IRBuilder<> B(&I);
  ElementwiseEmitter Emitter(B, T, Strict);
  auto *Call = dyn_cast<CallInst>(&I);
  SmallVector<Value *, 3> Operands(Call ? Call->args() : I.operands());
  if (std::optional<Op> Opcode =
          Call ? lookUp(MathIntrinsics, Call->getIntrinsicID())
               : lookUp(Divisions, I.getOpcode())) {
    DType Type = *dtypeOf(I.getType(), I.getOpcode() == Instruction::SDiv ||
                                           I.getOpcode() == Instruction::SRem);
    return Emitter.emit(*Opcode, Type, Type, Operands);
  }
  if (!isa<SIToFPInst, UIToFPInst, FPTruncInst>(I) ||
      Operands[0]->getType()->isIntegerTy(1))
    return nullptr;
  // The way to a narrow float is through f32, as for astype.
  DType From = *dtypeOf(Operands[0]->getType(), isa<SIToFPInst>(I));
  return Emitter.cast(Operands[0], From, *dtypeOf(I.getType(), true));
}

Value *ElementwiseEmitter::call(const CustomOp &Custom,
                                ArrayRef<Value *> Operands) {
  llvm::Module &M = *B.GetInsertBlock()->getModule();
  std::string Name = "weft_custom_" + utohexstr(xxh3_64bits(Custom.Name)) +
                     "_" + utohexstr(xxh3_64bits(Custom.IR));
  if (Function *Known = M.getFunction(Name))
    return B.CreateCall(Known, Operands);

  // Only the body moves over, so no attribute or linkage of the text matters.
  std::unique_ptr<llvm::Module> Parsed =
      cantFail(parse(Custom, M.getContext()));
  Function *Source = Parsed->getFunction(Custom.Name);
  Function *F = Function::Create(Source->getFunctionType(),
                                 Function::InternalLinkage, Name, M);
  F->splice(F->end(), Source);
  for (auto [Old, New] : zip(Source->args(), F->args()))
    Old.replaceAllUsesWith(&New);
  for (Instruction &I : make_early_inc_range(instructions(F))) {
    if (Value *Legal = legalize(I, T, Strict)) {
      I.replaceAllUsesWith(Legal);
      I.eraseFromParent();
    } else if (auto *Call = dyn_cast<CallInst>(&I)) {
      Call->setCallingConv(CallingConv::C);
      Call->setCalledFunction(M.getOrInsertFunction(
          Call->getCalledFunction()->getName(), Call->getFunctionType()));
    }
  }
  normalizeFunction(*F);
  if (F->getInstructionCount() <= MaxInlined)
    F->addFnAttr(Attribute::AlwaysInline);
  return B.CreateCall(F, Operands);
}
