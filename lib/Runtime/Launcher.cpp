//===- Launcher.cpp - The host code of a specialisation -------------------===//
#include "Launcher.h"
#include "weft/Device/HostCode.h"
#include "weft/Support/Limits.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"

using namespace weft;
using llvm::BasicBlock;
using llvm::Value;
namespace Intrinsic = llvm::Intrinsic;

namespace {
/// A TensorRef's fields, loaded.
struct Loaded {
  Value *Address = nullptr;
  SmallVector<Value *, 4> Extents, Strides;
  /// For each axis, whether its stride addresses nothing.
  SmallVector<Value *, 4> Unused;
};

struct LauncherEmitter {
  Expected<launcher::Object> run();
  llvm::Function *begin(StringRef Name, llvm::Type *Result);
  BasicBlock *newBlock() {
    return BasicBlock::Create(Context, "", B.GetInsertBlock()->getParent());
  }
  Value *word(Value *Array, unsigned Index) {
    return B.CreateConstGEP1_32(B.getInt64Ty(), Array, Index);
  }
  Value *loadWord(Value *Array, unsigned Index) {
    return B.CreateLoad(B.getInt64Ty(), word(Array, Index));
  }
  /// Leaves the function unless \p Holds.
  void require(Value *Holds);

  Value *checked(Intrinsic::ID Operation, Value *X, Value *Y);
  Value *evaluate(const Atom &A);
  Value *evaluate(const Expr &E);
  void require(const Condition &C);

  Loaded loadTensor(Value *Array, unsigned Index, unsigned Rank);
  void define(const Definition &D, Value *Sizes);
  void checkLayout(const Loaded &T, ArrayRef<Expr> Extents,
                   ArrayRef<Expr> Strides, unsigned Alignment,
                   unsigned Declared);
  void checkOutputs(Value *Outputs);
  void emitBind();

  Value *recall(const Expr &E);
  Value *addressOf(const Buffer &Of);
  void addRegion(llvm::SmallVectorImpl<Value *> &Frame, const LaunchArgument &A,
                 Value *Address);
  SmallVector<Value *> kernelFrame(const Launch &L);
  SmallVector<Value *> matmulFrame(const Launch &L);
  void emitLaunch();

  const Graph &G;
  const Binding &Bound;
  const LaunchPlan &Plan;
  bool WithRegions;
  llvm::LLVMContext Context;
  llvm::Module M{"launcher", Context};
  llvm::IRBuilder<> B{Context};
  BasicBlock *Leave = nullptr;

  /// What bind stores for launch and for its caller.
  std::vector<Expr> Values;
  std::unordered_map<Expr, unsigned, ExprHash> Slots;
  Value *ValuesArray = nullptr, *Bases = nullptr;

  std::vector<Loaded> Inputs, Outputs;
  llvm::StringMap<Value *> Symbols;
  std::unordered_map<uint64_t, Value *> Atoms;
  Value *Observed = nullptr; ///< A definition's variable.
  Value *Overflowed = nullptr;
  /// The low bits of the addresses that were compiled for less alignment.
  Value *Misalignment = nullptr;
};
} // namespace

llvm::Function *LauncherEmitter::begin(StringRef Name, llvm::Type *Result) {
  SmallVector<llvm::Type *> Parameters(4, B.getPtrTy());
  auto *F =
      llvm::Function::Create(llvm::FunctionType::get(Result, Parameters, false),
                             llvm::Function::ExternalLinkage, Name, M);
  B.SetInsertPoint(BasicBlock::Create(Context, "", F));
  Leave = newBlock();
  llvm::ReturnInst::Create(
      Context, Result->isVoidTy() ? nullptr : B.getInt8(false), Leave);
  return F;
}

void LauncherEmitter::require(Value *Holds) {
  BasicBlock *Next = newBlock();
  B.CreateCondBr(Holds, Next, Leave);
  B.SetInsertPoint(Next);
}

//===----------------------------------------------------------------------===//
// Size arithmetic
//===----------------------------------------------------------------------===//

Value *LauncherEmitter::checked(Intrinsic::ID Operation, Value *X, Value *Y) {
  Value *Both = B.CreateIntrinsic(Operation, B.getInt64Ty(), {X, Y});
  Overflowed = B.CreateOr(Overflowed, B.CreateExtractValue(Both, 1));
  return B.CreateExtractValue(Both, 0);
}

Value *LauncherEmitter::evaluate(const Atom &A) {
  if (A.Kind == Atom::Variable)
    return Observed;
  if (A.Kind == Atom::Symbol)
    return Symbols.at(A.Name);
  if (auto Known = Atoms.find(A.Hash); Known != Atoms.end())
    return Known->second;
  Value *X = evaluate(A.Operands[0]), *Y = evaluate(A.Operands[1]);
  if (A.Kind == Atom::Product) {
    X = checked(Intrinsic::smul_with_overflow, X, Y);
    for (const Expr &Factor : llvm::drop_begin(A.Operands, 2))
      X = checked(Intrinsic::smul_with_overflow, X, evaluate(Factor));
  } else if (A.Kind == Atom::Min || A.Kind == Atom::Max) {
    Value *Less = B.CreateICmpSLT(X, Y);
    X = A.Kind == Atom::Min ? B.CreateSelect(Less, X, Y)
                            : B.CreateSelect(Less, Y, X);
  } else {
    // A divisor is 0 only where a tensor is empty and the result is not used.
    Y = B.CreateSelect(B.CreateICmpSGT(Y, B.getInt64(0)), Y, B.getInt64(1));
    Value *Rest = B.CreateSRem(X, Y), *Sign = B.CreateAShr(Rest, 63);
    X = A.Kind == Atom::Div ? B.CreateAdd(B.CreateSDiv(X, Y), Sign)
                            : B.CreateAdd(Rest, B.CreateAnd(Y, Sign));
  }
  return Atoms[A.Hash] = X;
}

Value *LauncherEmitter::evaluate(const Expr &E) {
  if (E.overflowed())
    Overflowed = B.getTrue();
  Value *Sum = E.constant() ? B.getInt64(E.constant()) : nullptr;
  for (const Term &T : E.terms()) {
    Value *X = evaluate(*T.Of);
    if (T.Coefficient != 1)
      X = checked(Intrinsic::smul_with_overflow, X, B.getInt64(T.Coefficient));
    Sum = Sum ? checked(Intrinsic::sadd_with_overflow, X, Sum) : X;
  }
  return Sum ? Sum : B.getInt64(0);
}

void LauncherEmitter::require(const Condition &C) {
  Value *X = evaluate(C.Value);
  require(C.Kind == Condition::NonNegative ? B.CreateIsNotNeg(X)
          : C.Kind == Condition::Zero      ? B.CreateIsNull(X)
                                           : B.CreateIsNotNull(X));
}

//===----------------------------------------------------------------------===//
// bind
//===----------------------------------------------------------------------===//

Loaded LauncherEmitter::loadTensor(Value *Array, unsigned Index,
                                   unsigned Rank) {
  auto Field = [&](size_t Offset, llvm::Type *Type) {
    return B.CreateLoad(
        Type, B.CreateConstGEP1_64(B.getInt8Ty(), Array,
                                   Index * sizeof(TensorRef) + Offset));
  };
  Loaded T;
  T.Address = Field(offsetof(TensorRef, Data), B.getInt64Ty());
  if (!Rank)
    return T;
  Value *Extents = Field(offsetof(TensorRef, Extents), B.getPtrTy());
  Value *Strides = Field(offsetof(TensorRef, Strides), B.getPtrTy());
  Value *RowMajor = B.CreateIsNull(Strides), *Elements = B.getInt64(1);
  Strides = B.CreateSelect(RowMajor, Extents, Strides);
  T.Extents.resize(Rank);
  T.Strides.resize(Rank);
  for (unsigned Axis = Rank; Axis--;) {
    T.Extents[Axis] = loadWord(Extents, Axis);
    T.Strides[Axis] =
        B.CreateSelect(RowMajor, Elements, loadWord(Strides, Axis));
    Elements =
        checked(Intrinsic::smul_with_overflow, Elements, T.Extents[Axis]);
  }
  Overflowed = B.CreateOr(
      Overflowed, B.CreateICmpUGT(Elements, B.getInt64(limits::Elements)));
  Value *Empty = B.CreateIsNull(Elements);
  for (Value *Extent : T.Extents)
    T.Unused.push_back(
        B.CreateOr(Empty, B.CreateICmpEQ(Extent, B.getInt64(1))));
  return T;
}

void LauncherEmitter::define(const Definition &D, Value *Sizes) {
  const Loaded *T =
      D.Kind == Definition::Size
          ? nullptr
          : &(D.Kind == Definition::OutputStride ? Outputs : Inputs)[D.Index];
  Observed = !T                             ? loadWord(Sizes, D.Index)
             : D.Kind == Definition::Extent ? T->Extents[D.Axis]
                                            : T->Strides[D.Axis];
  Value *Found = evaluate(D.Value);
  // The stride of an axis that addresses nothing may be any number, so it is
  // replaced by one that meets the guards.
  if (!D.IsDeclared)
    Found = B.CreateSelect(T->Unused[D.Axis],
                           B.getInt64(Bound.Sizes.at(D.Symbol)), Found);
  Symbols[D.Symbol] = Found;
}

void LauncherEmitter::checkLayout(const Loaded &T, ArrayRef<Expr> Extents,
                                  ArrayRef<Expr> Strides, unsigned Alignment,
                                  unsigned Declared) {
  Value *Fits = B.CreateIsNull(B.CreateAnd(T.Address, Alignment - 1));
  for (auto [Axis, Extent] : llvm::enumerate(Extents)) {
    Value *Same = B.CreateICmpEQ(T.Strides[Axis], evaluate(Strides[Axis]));
    Fits = B.CreateAnd({Fits, B.CreateOr(Same, T.Unused[Axis]),
                        B.CreateICmpEQ(T.Extents[Axis], evaluate(Extent))});
    if (Extent.min() < 0)
      Fits = B.CreateAnd(Fits, B.CreateIsNotNeg(T.Extents[Axis]));
  }
  require(Fits);
  if (Alignment < Declared && Bound.Layouts != LayoutRule::Any) {
    Value *Low = B.CreateAnd(T.Address, Declared - 1);
    Misalignment = Misalignment ? B.CreateOr(Misalignment, Low) : Low;
  }
}

/// Given outputs must be as the plan has them, whoever chose that layout.
void LauncherEmitter::checkOutputs(Value *Array) {
  for (auto [Index, O] : llvm::enumerate(G.Outputs)) {
    if (O.Updates)
      continue;
    const Buffer &Planned = Plan.Buffers[Plan.Outputs[Index]];
    bool Chosen = !Bound.Outputs.empty(), View = Planned.Place == Buffer::Input;
    Loaded T = Chosen ? Outputs[Index]
                      : loadTensor(Array, Index, Planned.Extents.size());
    unsigned Declared = View ? 1 : O.Alignment;
    checkLayout(T, Planned.Extents, Planned.Strides,
                Chosen ? Bound.Outputs[Index].Alignment : Declared, Declared);
    if (View)
      require(
          B.CreateICmpEQ(T.Address, B.CreateAdd(Inputs[Planned.Index].Address,
                                                evaluate(Planned.Offset))));
  }
}

void LauncherEmitter::emitBind() {
  llvm::Function *F = begin(launcher::Exports[0], B.getInt8Ty());
  Value *Given = F->getArg(1);
  Overflowed = B.getFalse();
  for (auto [Index, I] : llvm::enumerate(G.Inputs))
    Inputs.push_back(loadTensor(F->getArg(0), Index, G[I.Value].rank()));
  if (!Bound.Outputs.empty()) {
    require(B.CreateIsNotNull(Given));
    for (auto [Index, O] : llvm::enumerate(G.Outputs))
      Outputs.push_back(
          O.Updates ? Loaded() : loadTensor(Given, Index, G[O.Value].rank()));
  }
  for (const Definition &D : Bound.Definitions)
    define(D, F->getArg(2));

  // The guards come first, as they most often tell specialisations apart.
  for (const Condition &C :
       llvm::concat<const Condition>(Plan.Guards, Bound.Conditions))
    require(C);
  for (auto [I, T, L] : llvm::zip_equal(G.Inputs, Inputs, Bound.Inputs))
    if (!I.OnHost)
      checkLayout(T, G[I.Value].Extents, L.Strides, L.Alignment, I.Alignment);
  for (auto [Slot, E] : llvm::enumerate(Values))
    B.CreateStore(evaluate(E), word(F->getArg(3), Slot));
  require(B.CreateNot(std::exchange(Overflowed, B.getFalse())));

  // Code for misaligned tensors refuses a call whose tensors are all aligned,
  // so that this gets faster kernels of its own.
  auto Finish = [&] {
    if (Misalignment)
      require(B.CreateIsNotNull(Misalignment));
    B.CreateRet(B.CreateZExt(B.CreateNot(Overflowed), B.getInt8Ty()));
  };
  if (Bound.Outputs.empty()) {
    BasicBlock *With = newBlock(), *Without = newBlock();
    B.CreateCondBr(B.CreateIsNotNull(Given), With, Without);
    B.SetInsertPoint(Without);
    Finish();
    B.SetInsertPoint(With);
  }
  checkOutputs(Given);
  Finish();
}

//===----------------------------------------------------------------------===//
// launch
//===----------------------------------------------------------------------===//

/// The value of \p E, which bind will compute.
Value *LauncherEmitter::recall(const Expr &E) {
  if (E.isConstant() && !E.overflowed())
    return B.getInt64(E.constant());
  auto [Slot, New] = Slots.try_emplace(E, Values.size());
  if (New)
    Values.push_back(E);
  return loadWord(ValuesArray, Slot->second);
}

Value *LauncherEmitter::addressOf(const Buffer &Of) {
  unsigned Base = Of.Place == Buffer::Input ? Of.Index
                  : Of.Place == Buffer::Output
                      ? G.Inputs.size() + Of.Index
                      : G.Inputs.size() + G.Outputs.size();
  Value *Address = loadWord(Bases, Base);
  return Of.Offset == 0 ? Address : B.CreateAdd(Address, recall(Of.Offset));
}

void LauncherEmitter::addRegion(llvm::SmallVectorImpl<Value *> &Frame,
                                const LaunchArgument &A, Value *Address) {
  Expr Begin, End = A.Kind == LaunchArgument::ErrorFlag ? sizeof(int64_t) : 0;
  bool Writable = true;
  if (A.Kind == LaunchArgument::Address) {
    const Buffer &Of = Plan.Buffers[A.Index];
    End = 1;
    for (auto [Extent, Stride] : llvm::zip_equal(Of.Extents, Of.Strides)) {
      Begin = Begin + minimum(0, (Extent - 1) * Stride);
      End = End + maximum(0, (Extent - 1) * Stride);
    }
    Expr Bytes = minimum(1, product(Of.Extents)) * sizeOf(Of.Type);
    Begin = Begin * Bytes;
    End = End * Bytes;
    Writable = Of.Place != Buffer::Input || G.isUpdated(Of.Index);
  }
  Frame.append({B.CreateAdd(Address, recall(Begin)),
                B.CreateAdd(Address, recall(End)), B.getInt64(Writable)});
}

SmallVector<Value *> LauncherEmitter::kernelFrame(const Launch &L) {
  SmallVector<Value *> Frame = {recall(L.Grid)};
  for (const LaunchArgument &A : L.Arguments)
    switch (A.Kind) {
    case LaunchArgument::Address:
      Frame.push_back(addressOf(Plan.Buffers[A.Index]));
      break;
    case LaunchArgument::HostScalar:
      Frame.push_back(loadWord(Bases, A.Index));
      break;
    case LaunchArgument::Size:
      Frame.push_back(recall(A.Value));
      break;
    case LaunchArgument::ErrorFlag:
      Frame.push_back(loadWord(Bases, G.Inputs.size() + G.Outputs.size() + 1));
      break;
    case LaunchArgument::ErrorTag:
      Frame.push_back(loadWord(Bases, G.Inputs.size() + G.Outputs.size() + 2));
    }
  if (WithRegions)
    for (auto [Index, A] : llvm::enumerate(L.Arguments))
      addRegion(Frame, A, Frame[1 + Index]);
  return Frame;
}

SmallVector<Value *> LauncherEmitter::matmulFrame(const Launch &L) {
  // The library's scratch memory follows the plan's workspace.
  Buffer Scratch;
  Scratch.Offset = ceilDiv(Plan.WorkspaceBytes, 256) * 256;
  Values[0] = Scratch.Offset + Matmul::ScratchBytes;
  SmallVector<Value *> Frame = {addressOf(Scratch)};
  for (const LaunchArgument &A : L.Arguments) {
    const Buffer &Of = Plan.Buffers[A.Index];
    size_t Rows = Of.Extents.size() - 2;
    Expr BatchStride;
    for (size_t Axis = 0; Axis < Rows; ++Axis)
      if (Of.Extents[Axis] != 1)
        BatchStride = Of.Strides[Axis];
    Frame.append({addressOf(Of), recall(BatchStride), recall(Of.Strides[Rows]),
                  recall(Of.Strides[Rows + 1])});
  }
  const Buffer &A = Plan.Buffers[L.Arguments[0].Index];
  ArrayRef<Expr> C = Plan.Buffers[L.Arguments[2].Index].Extents;
  Frame.append({recall(product(C.drop_back(2))), recall(C[C.size() - 2]),
                recall(C.back()), recall(A.Extents.back()),
                B.getInt64(uint64_t(A.Type))});
  assert(sizeof(Matmul) == (Frame.size() - 1) * 8 && "Matmul has changed");
  return Frame;
}

void LauncherEmitter::emitLaunch() {
  llvm::Function *F = begin(launcher::Exports[1], B.getVoidTy());
  ValuesArray = F->getArg(0);
  Bases = F->getArg(1);
  auto *StepType = llvm::FunctionType::get(
      B.getInt8Ty(),
      {B.getPtrTy(), B.getInt32Ty(), B.getInt32Ty(), B.getPtrTy()}, false);
  llvm::AllocaInst *Storage = B.CreateAlloca(B.getInt64Ty());
  size_t Words = 1;
  for (const Launch &L : Plan.Launches) {
    SmallVector<Value *> Frame = L.Kernel ? kernelFrame(L) : matmulFrame(L);
    Words = std::max(Words, Frame.size());
    for (auto [Index, V] : llvm::enumerate(Frame))
      B.CreateStore(V, word(Storage, Index));
    require(B.CreateIsNotNull(
        B.CreateCall(StepType, F->getArg(2),
                     {F->getArg(3), B.getInt32(L.Kernel.value_or(~0U)),
                      B.getInt32(L.Arguments.size()), Storage})));
  }
  Storage->setOperand(0, B.getInt32(Words));
  B.CreateRetVoid();
}

Expected<launcher::Object> LauncherEmitter::run() {
  Values = {Plan.WorkspaceBytes};
  for (unsigned Index : Plan.Outputs) {
    const Buffer &Of = Plan.Buffers[Index];
    Values.push_back(Of.Offset);
    llvm::append_range(Values, Of.Extents);
    llvm::append_range(Values, Of.Strides);
  }
  emitLaunch();
  emitBind();
  Expected<HostObject> Compiled = compileForHost(M);
  if (!Compiled)
    return Compiled.takeError();
  return launcher::Object{std::move(Compiled->Bytes), Values.size()};
}

Expected<launcher::Object> launcher::compile(const Graph &G,
                                             const Binding &Bound,
                                             const LaunchPlan &Plan,
                                             bool WithRegions) {
  return LauncherEmitter{G, Bound, Plan, WithRegions}.run();
}
