//===- KernelEmitter.h - Translate one part's steps -----------------------===//
#ifndef WEFT_LIB_NVPTXGEN_KERNELEMITTER_H
#define WEFT_LIB_NVPTXGEN_KERNELEMITTER_H

#include "weft/Lower/Plan.h"
#include "weft/NVPTXGen/Elementwise.h"
#include "weft/NVPTXGen/Primitives.h"

namespace weft {
using ValueList = SmallVector<llvm::Value *>;

/// Emits index expressions, each once for the loop body that it is used in.
class IndexEmitter {
public:
  using Value = llvm::Value;
  IndexEmitter(llvm::IRBuilder<> &B, llvm::IntegerType *Type)
      : Type(Type), B(B) {}
  llvm::IntegerType *const Type;

  void bind(const Expr &Variable, Value *V);
  void enterScope() { Scopes.emplace_back(); }
  void leaveScope() { Scopes.pop_back(); }
  /// Until the scope ends, \p C and what is weaker count as true.
  void assume(const Condition &C) { Scopes.back().Assumed.push_back(C); }
  /// Until the scope ends, comparisons are not shared with the code around it.
  /// Hoisted out of a loop, they would fill the few predicate registers.
  void compareAnew() { Scopes.back().Anew = true; }
  bool isAssumed(const Condition &C) const;
  Value *emit(const Expr &E);
  Value *emit(const Condition &C);
  Value *emit(const Predicate &When);
  /// The address of an element, with the constant part added last.
  Value *address(Value *Base, unsigned ElementBytes, const Expr &Index);

private:
  struct Division {
    int64_t Offset;
    Value *Quotient, *Remainder;
  };
  struct Scope {
    llvm::DenseMap<uint64_t, Value *> Values;
    llvm::DenseMap<uint64_t, Division> Divisions;
    Predicate Assumed;
    bool Anew = false;
  };
  llvm::IRBuilder<> &B;
  std::vector<Scope> Scopes{1};

  Value *constant(int64_t V) {
    return llvm::ConstantInt::get(Type, V, true, true);
  }
  Value *cached(uint64_t Key, llvm::function_ref<Value *()> Make);
  Value *emit(const Atom &A);
  Division divide(const Expr &A, const Expr &By);
};

class KernelEmitter {
public:
  using Value = llvm::Value;
  KernelEmitter(llvm::IRBuilder<> &B, IndexEmitter Index,
                ElementwiseEmitter &Math, const KernelPlan &Code,
                const PartPlan &Part, ArrayRef<CustomOp> CustomOps,
                bool Invariant)
      : B(B), Index(std::move(Index)), Math(Math), Code(Code), Part(Part),
        Steps(Part.Steps), CustomOps(CustomOps), Invariant(Invariant),
        Values(Steps.size()), Live(Steps.size()), LastUse(Steps.size()),
        RunOf(Steps.size()) {}
  void run();

private:
  /// Accesses to neighbouring elements, which move as one vector.
  using Run = SmallVector<StepId, 8>;
  struct OpenLoop {
    Value *Count;
    llvm::PHINode *Counter;
    bool Sends; ///< To other blocks, in each iteration.
    SmallVector<std::pair<uint64_t, llvm::PHINode *>> Carried;
  };

  llvm::IRBuilder<> &B;
  IndexEmitter Index;
  ElementwiseEmitter &Math;
  const KernelPlan &Code;
  const PartPlan &Part;
  ArrayRef<Step> Steps;
  ArrayRef<CustomOp> CustomOps;
  /// Whether what the kernel only reads is constant from its start.
  bool Invariant;

  std::vector<Value *> Values;
  std::vector<bool> Live;
  std::vector<StepId> LastUse;
  std::vector<Run> Runs;
  std::vector<unsigned> RunOf;
  /// For a load, the vector that it is a lane of.
  llvm::DenseMap<StepId, std::pair<Value *, unsigned>> Vectors;
  llvm::DenseMap<StepId, SmallVector<Value *, 3>> Tuples;
  std::map<std::tuple<Value *, Value *, uint64_t>, std::array<Value *, 4>>
      RandomBlocks;
  std::map<uint64_t, Value *> Variables;
  std::vector<OpenLoop> Loops;
  Value *Shared = nullptr, *BadIndex = nullptr;
  unsigned ErrorFlag = 0;
  bool MailboxesReady = true;

  // EmitKernel.cpp
  Value *argument(unsigned I) {
    return B.GetInsertBlock()->getParent()->getArg(I);
  }
  SmallVector<StepId> dependencies(StepId Id) const {
    return Steps[Id].dependencies();
  }
  /// Runs \p Body where \p Holds, and gives its values there, else \p
  /// Otherwise.
  ValueList when(Value *Holds, llvm::function_ref<ValueList()> Body,
                 ArrayRef<Value *> Otherwise = {});
  Value *isFirstThread();
  void ensure(StepId Id);
  void emitStretch(StepId First, StepId End);
  Predicate interiorOf(StepId First, StepId End) const;
  void emitVersions(StepId First, StepId End);
  void emitBoundary(StepId Id);
  void beginLoop(StepId Id);
  void endLoop();

  // EmitValues.cpp
  Value *emitValue(StepId Id);
  void packHeld(ArrayRef<unsigned> Which, StepId End);
  Value *emitCompute(const Step &S, ArrayRef<Value *> Operands);

  // EmitCombine.cpp
  SmallVector<Value *, 3> emitCombine(const Step &S,
                                      ArrayRef<Value *> Operands);

  // EmitAccesses.cpp
  void findRuns(StepId First, StepId End);
  unsigned alignment(unsigned Buffer, const Expr &At, DType Type) const;
  llvm::Type *memoryType(DType Type, size_t Lanes);
  Value *address(unsigned Buffer, const Expr &At, DType Type);
  Value *join(ArrayRef<Value *> Lanes);
  bool canShift(const Step &S) const;
  bool isShifted(const Run &R) const;
  Value *cutOut(Value *Address, Value *Low, Value *High, llvm::Type *Type);
  bool isUniform(const Run &R) const;
  Value *allLanes(const Run &R);
  Value *someLane(const Run &R);
  bool mayOverread(const Run &R) const;
  std::pair<Value *, Value *> howToMove(const Run &R);
  void rarely(ArrayRef<Value *> Cases, llvm::MutableArrayRef<Value *> Results,
              llvm::function_ref<ValueList(size_t)> Body);
  Value *load(unsigned Buffer, const Expr &At, DType Type, size_t Lanes,
              Value *Address);
  Value *loadLanes(const Run &R, Value *Address,
                   std::optional<Expr> Count = {});
  void emitLoads(ArrayRef<unsigned> Which);
  Value *storedVector(const Run &R, StepId First);
  void emitStore(const Run &R, StepId First);
  void emitAtomic(const Step &S, Value *Address);
  void emitCopies(ArrayRef<unsigned> Which);
};

/// \p C in \p Among, or a bound on the same sum; null if there is neither.
const Condition *findLike(ArrayRef<Condition> Among, const Condition &C);
/// Adds \p C to \p All, where of bounds on one sum only the strictest stays.
void tighten(Predicate &All, const Condition &C);
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_KERNELEMITTER_H
