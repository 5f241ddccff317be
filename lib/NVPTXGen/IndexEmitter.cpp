//===- IndexEmitter.cpp - IR for index expressions ------------------------===//
#include "IndexEmitter.h"

using namespace weft;
using llvm::Value;

static Expr termsOf(const Expr &E) { return E - E.constant(); }

Value *IndexEmitter::cached(uint64_t Key, llvm::function_ref<Value *()> Make) {
  for (const Scope &Open : Scopes)
    if (Value *Known = Open.Values.lookup(Key >> 1))
      return Known;
  Value *V = Make();
  return Scopes.back().Values[Key >> 1] = V;
}

void IndexEmitter::bind(const Expr &Variable, Value *V) {
  if (const Atom *A = Variable.asAtom())
    Scopes.back().Values[A->Hash >> 1] = B.CreateZExtOrTrunc(V, Type);
}

IndexEmitter::Division IndexEmitter::divide(const Expr &A, const Expr &By) {
  // An empty tensor's index is computed too, although nothing is read there.
  Value *Divisor = emit(maximum(By, 1));
  if (By.isConstant() && llvm::isPowerOf2_64(By.constant()) &&
      By.constant() <= INT32_MAX)
    return {0, B.CreateAShr(emit(A), llvm::Log2_64(By.constant())),
            B.CreateAnd(emit(A), By.constant() - 1)};
  // The lanes of a vector share one division. A later lane adds its offset to
  // the remainder, which wraps at most once.
  uint64_t Key = mixHash(termsOf(A).hash(), By.hash()) >> 1;
  for (const Scope &Open : llvm::reverse(Scopes))
    if (auto Near = Open.Divisions.find(Key); Near != Open.Divisions.end()) {
      auto [Offset, Quotient, Remainder] = Near->second;
      int64_t Ahead = A.constant() - Offset;
      if (!Ahead)
        return Near->second;
      if (Ahead < 0 || Ahead > std::min<int64_t>(By.min(), 64))
        break;
      Value *Rest = B.CreateAdd(Remainder, constant(Ahead)),
            *Wraps = B.CreateICmpUGE(Rest, Divisor);
      return {0, B.CreateAdd(Quotient, B.CreateZExt(Wraps, Type)),
              B.CreateSelect(Wraps, B.CreateSub(Rest, Divisor), Rest)};
    }
  // For a negative X, X / N rounded down is ~(~X / N).
  Value *X = emit(A), *Sign = A.min() >= 0
                                  ? nullptr
                                  : B.CreateAShr(X, Type->getBitWidth() - 1);
  Value *Quotient =
      Sign ? B.CreateXor(B.CreateUDiv(B.CreateXor(X, Sign), Divisor), Sign)
           : B.CreateUDiv(X, Divisor);
  return Scopes.back().Divisions[Key] = {
             A.constant(), Quotient,
             B.CreateSub(X, B.CreateMul(Quotient, Divisor))};
}

Value *IndexEmitter::emit(const Atom &A) {
  return cached(A.Hash, [&]() -> Value * {
    ArrayRef<Expr> X = A.Operands;
    switch (A.Kind) {
    case Atom::Product: {
      Value *Total = emit(X[0]);
      for (const Expr &Factor : X.drop_front())
        Total = B.CreateMul(Total, emit(Factor));
      return Total;
    }
    case Atom::Div:
      return divide(X[0], X[1]).Quotient;
    case Atom::Mod:
      return divide(X[0], X[1]).Remainder;
    case Atom::Min:
    case Atom::Max: {
      Value *Left = emit(X[0]);
      return B.CreateBinaryIntrinsic(
          A.Kind == Atom::Min ? llvm::Intrinsic::smin : llvm::Intrinsic::smax,
          Left, emit(X[1]));
    }
    default:
      llvm_unreachable("a variable is used outside its loop");
    }
  });
}

Value *IndexEmitter::emit(const Expr &E) {
  if (E.isConstant())
    return constant(E.constant());
  return cached(E.hash(), [&] {
    if (E.constant())
      return B.CreateAdd(emit(termsOf(E)), constant(E.constant()));
    // What a loop changes is added last, so that the rest can be hoisted.
    SmallVector<Term, 4> Terms(E.terms());
    std::stable_partition(Terms.begin(), Terms.end(), [](const Term &T) {
      return !Expr::of(T).mentions([](const Atom &A) {
        return A.Kind == Atom::Variable && A.Id < ir::ThreadId;
      });
    });
    Value *Total = nullptr;
    for (const Term &T : Terms) {
      Value *V = emit(*T.Of);
      V = T.Coefficient == 1 ? V : B.CreateMul(V, constant(T.Coefficient));
      Total = Total ? B.CreateAdd(Total, V) : V;
    }
    return Total;
  });
}

bool IndexEmitter::isAssumed(const Condition &C) const {
  const Condition *Given = ir::findLike(Assumed, C);
  return Given && Given->Value.constant() <= C.Value.constant();
}

Value *IndexEmitter::emit(const Condition &C) {
  if (isAssumed(C))
    return B.getTrue();
  return cached(mixHash(mixHash(C.Kind, OwnComparisons), C.Value.hash()), [&] {
    bool Flip = !C.Value.isConstant() && C.Value.terms()[0].Coefficient < 0;
    Value *Left = emit(termsOf(Flip ? -C.Value : C.Value));
    if (OwnComparisons)
      Left = B.CreateFreeze(Left);
    Value *Right = constant(Flip ? C.Value.constant() : -C.Value.constant());
    if (C.Kind != Condition::NonNegative)
      return C.Kind == Condition::Zero ? B.CreateICmpEQ(Left, Right)
                                       : B.CreateICmpNE(Left, Right);
    return Flip ? B.CreateICmpSLE(Left, Right) : B.CreateICmpSGE(Left, Right);
  });
}

Value *IndexEmitter::emit(const ir::Predicate &When) {
  Value *All = B.getTrue();
  for (const Condition &C : When)
    if (Value *Next = emit(C); All == B.getTrue())
      All = Next;
    else if (Next != B.getTrue())
      All = cached(mixHash(uintptr_t(All), uintptr_t(Next)),
                   [&] { return B.CreateAnd(All, Next); });
  return All;
}

Value *IndexEmitter::address(Value *Base, unsigned ElementBytes,
                             const Expr &Index) {
  llvm::Type *Element = B.getIntNTy(ElementBytes * 8);
  if (!Index.isConstant())
    Base = cached(
        mixHash(uintptr_t(Base) + ElementBytes, termsOf(Index).hash()),
        [&] { return B.CreateGEP(Element, Base, emit(termsOf(Index))); });
  return Index.constant()
             ? B.CreateConstGEP1_64(Element, Base, Index.constant())
             : Base;
}
