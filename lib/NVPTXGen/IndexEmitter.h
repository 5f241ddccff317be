//===- IndexEmitter.h - IR for index expressions --------------------------===//
#ifndef WEFT_LIB_NVPTXGEN_INDEXEMITTER_H
#define WEFT_LIB_NVPTXGEN_INDEXEMITTER_H

#include "weft/KernelIR/Steps.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/IR/IRBuilder.h"

namespace weft {
/// Emits index expressions, each once for the loop body that it is used in.
class IndexEmitter {
public:
  using Value = llvm::Value;
  IndexEmitter(llvm::IRBuilder<> &B, llvm::IntegerType *Type)
      : Type(Type), B(B) {}
  llvm::IntegerType *const Type;
  /// These conditions, and what is weaker, count as true.
  ir::Predicate Assumed;
  /// While this is set, comparisons are not shared with the code around them.
  /// Hoisted out of a loop, they would fill the few predicate registers.
  bool OwnComparisons = false;

  void bind(const Expr &Variable, Value *V);
  /// What is emitted or bound while the result lives is forgotten afterwards.
  [[nodiscard]] auto enterScope() {
    Scopes.emplace_back();
    return llvm::scope_exit([this] { Scopes.pop_back(); });
  }
  bool isAssumed(const Condition &C) const;
  Value *emit(const Expr &E);
  Value *emit(const Condition &C);
  Value *emit(const ir::Predicate &When);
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
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_INDEXEMITTER_H
