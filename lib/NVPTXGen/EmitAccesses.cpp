//===- EmitAccesses.cpp - Vector loads and stores -------------------------===//
#include "KernelEmitter.h"
#include "llvm/ADT/MapVector.h"

using namespace weft;
using ir::Access;
using ir::Predicate;
using llvm::Align;
using llvm::Value;

/// The 16 bytes at \p Address, out of the two aligned vectors around them.
Value *KernelEmitter::extractShifted(Value *Address, Value *Low, Value *High,
                                     llvm::Type *Type) {
  Value *Offset = B.CreatePtrToInt(Address, B.getInt32Ty());
  ValueList Words;
  for (Value *Half : {Low, High})
    for (unsigned I = 0; I < 4; ++I)
      Words.push_back(B.CreateExtractElement(Half, I));
  for (unsigned Step : {2, 1}) {
    Value *Moves = B.CreateIsNotNull(B.CreateAnd(Offset, 4 * Step));
    for (unsigned I = 0; I < 4 + Step; ++I)
      Words[I] = B.CreateSelect(Moves, Words[I + Step], Words[I]);
  }
  Value *Bits = B.CreateShl(Offset, 3);
  for (unsigned I = 0; I < 4; ++I)
    Words[I] = B.CreateIntrinsic(B.getInt32Ty(), llvm::Intrinsic::fshr,
                                 {Words[I + 1], Words[I], Bits});
  return B.CreateBitCast(gpu::vectorOf(B, ArrayRef(Words).take_front(4)), Type);
}

llvm::Type *KernelEmitter::memoryType(DType Type, size_t Lanes) {
  llvm::Type *Element = Type == DType::Bool ? B.getInt8Ty() : Math.typeOf(Type);
  return Lanes == 1 ? Element : llvm::FixedVectorType::get(Element, Lanes);
}

Value *KernelEmitter::address(unsigned Buffer, const Expr &At, DType Type) {
  return Index.address(Buffer == ir::SharedBuffer ? Shared : argument(Buffer),
                       sizeOf(Type), At);
}

bool KernelEmitter::isUniform(const Access &A) const {
  auto Open = [&](const Predicate &When) {
    return llvm::make_filter_range(
        When, [&](const Condition &C) { return !Index.isAssumed(C); });
  };
  return llvm::all_of(A.Lanes, [&](const Predicate &When) {
    return llvm::equal(Open(When), Open(A.Lanes[0]));
  });
}

Value *KernelEmitter::allLanes(const Access &A) {
  Predicate All;
  for (const Predicate &When : A.Lanes)
    for (const Condition &C : When)
      ir::tighten(All, C);
  return Index.emit(All);
}

/// A condition that holds wherever some lane of \p A is active, and seldom
/// elsewhere. If the lanes differ only in the constants of their bounds, it
/// tests just the loosest bound.
Value *KernelEmitter::someLane(const Access &A) {
  if (A.Lanes.size() == 1)
    return Index.emit(A.Lanes[0]);
  Predicate Loosest;
  for (Condition C : A.Lanes[0]) {
    size_t Lanes = 0;
    for (const Predicate &When : A.Lanes)
      if (const Condition *Own = ir::findLike(When, C)) {
        ++Lanes;
        C = Own->Value.constant() > C.Value.constant() ? *Own : C;
      }
    if (Lanes == A.Lanes.size())
      Loosest.push_back(C);
    else if (Lanes == 1)
      return B.CreateOr(llvm::map_to_vector(
          A.Lanes, [&](const Predicate &When) { return Index.emit(When); }));
  }
  return Index.emit(Loosest);
}

Value *KernelEmitter::load(const Access &A, DType Type, Value *Address) {
  unsigned Bytes = std::min<unsigned>(Code.alignment(A.Buffer, A.Index, Type),
                                      A.Lanes.size() * sizeOf(Type));
  // Narrower loads share their sectors with others, and so need L1. A matrix
  // instruction's lanes take only half a line of each row at a time.
  if (Bytes == Target::VectorBytes && mayOverread(A) &&
      Code.Parameters[A.Buffer].Streamed)
    return B.CreateBitCast(gpu::loadOnce(B, Address, HasMma),
                           memoryType(Type, A.Lanes.size()));
  llvm::LoadInst *Load = B.CreateAlignedLoad(memoryType(Type, A.Lanes.size()),
                                             Address, Align(Bytes));
  // The inputs of a kernel that launches early may change until it has waited.
  if (!Code.EarlyClusters && A.Buffer != ir::SharedBuffer &&
      !Code.Parameters[A.Buffer].Written)
    Load->setMetadata(llvm::LLVMContext::MD_invariant_load,
                      llvm::MDNode::get(B.getContext(), {}));
  return Load;
}

/// The vector of \p A, with only the lanes loaded whose predicates hold, or the
/// first \p Count.
Value *KernelEmitter::loadLanes(const Access &A, DType Type, Value *Address,
                                std::optional<Expr> Count) {
  llvm::Type *Element = memoryType(Type, 1);
  if (A.Lanes.size() == 1)
    return load(A, Type, Address);
  // ptxas may merge plain loads back into a vector that reaches past the end of
  // the buffer. It does not merge atomic loads, and at block scope those still
  // use L1.
  auto Load = [&](unsigned Lane) {
    llvm::LoadInst *Load = B.CreateAlignedLoad(
        Element, B.CreateConstGEP1_32(Element, Address, Lane),
        Align(sizeOf(Type)));
    if (A.Buffer != ir::SharedBuffer)
      Load->setAtomic(llvm::AtomicOrdering::Monotonic,
                      B.getContext().getOrInsertSyncScopeID("block"));
    return Load;
  };
  ValueList Lanes;
  auto Scope = Index.enterScope();
  for (unsigned Lane = 0; Lane < A.Lanes.size(); ++Lane)
    Lanes.append(when(
        Count ? Index.emit(Condition::less(Lane, *Count))
              : Index.emit(A.Lanes[Lane]),
        [&] { return ValueList{Load(Lane)}; },
        llvm::Constant::getNullValue(Element)));
  return gpu::vectorOf(B, Lanes);
}

/// Whether \p A may take in elements that no lane wants, such as the next
/// row's.
bool KernelEmitter::mayOverread(const Access &A) const {
  return A.Buffer != ir::SharedBuffer && !Code.Parameters[A.Buffer].Written &&
         Code.Parameters[A.Buffer].Size != 0;
}

/// Returns the condition under which \p A is one vector access, and the one
/// under which it goes lane by lane. An access that \p Overreads goes by lanes
/// only at the ends of its buffer.
std::pair<Value *, Value *>
KernelEmitter::accessConditions(const Access &A, bool Shifted, bool Overreads) {
  if (isUniform(A) && !Shifted)
    return {Index.emit(A.Lanes[0]), B.getFalse()};
  Value *Wanted = someLane(A);
  if (!Overreads) {
    Value *All = allLanes(A);
    return {All, B.CreateAnd(B.CreateNot(All), Wanted)};
  }
  const ir::Parameter &From = Code.Parameters[A.Buffer];
  int64_t Lanes = A.Lanes.size(), Margin = Shifted ? Lanes : 0;
  Value *Inside = Index.emit(
      Predicate{Condition::lessEqual(
                    From.Alignment < Target::VectorBytes ? Margin : 0, A.Index),
                Condition::lessEqual(A.Index + Lanes + Margin, From.Size)});
  bool Straddles = Margin || From.Size.divisor() % Lanes;
  return {B.CreateAnd(Inside, Wanted),
          Straddles ? B.CreateAnd(B.CreateNot(Inside), Wanted) : B.getFalse()};
}

/// Runs \p Body for each of the \p Cases that holds. They are rare, so all
/// stand behind one branch. Each may replace its entry in \p Results.
void KernelEmitter::emitRareCases(ArrayRef<Value *> Cases,
                                  llvm::MutableArrayRef<Value *> Results,
                                  llvm::function_ref<ValueList(size_t)> Body) {
  SmallVector<size_t> Possible;
  ValueList Conditions, Before;
  for (auto [I, Holds] : llvm::enumerate(Cases)) {
    if (Holds == B.getFalse())
      continue;
    Possible.push_back(I);
    Conditions.push_back(Holds);
    if (!Results.empty())
      Before.push_back(Results[I]);
  }
  if (Possible.empty())
    return;
  ValueList After = when(
      B.CreateOr(Conditions),
      [&] {
        ValueList New;
        for (size_t I : Possible)
          New.append(when(
              Possible.size() == 1 ? B.getTrue() : Cases[I],
              [&] { return Body(I); },
              Results.empty() ? Results : Results.slice(I, 1)));
        return New;
      },
      Before);
  for (auto [I, Value] : llvm::zip(Possible, After))
    Results[I] = Value;
}

void KernelEmitter::emitLoads(ArrayRef<ir::StepId> Which) {
  struct Pending {
    ir::StepId Id;
    const ir::Load *S;
    DType Element;
    llvm::Type *Type;
    Value *Address, *ByLane;
  };
  llvm::MapVector<Value *, SmallVector<Pending, 1>> ByPredicate;
  for (ir::StepId Id : Which) {
    const ir::Load *S = Part[Id].as<ir::Load>();
    auto [Element, Lanes] = Part[Id].Results[0];
    Value *Address = address(S->From.Buffer, S->From.Index, Element);
    auto [Whole, ByLane] =
        accessConditions(S->From, S->Shifted, mayOverread(S->From));
    ByPredicate[Whole].push_back(
        {Id, S, Element, memoryType(Element, Lanes), Address, ByLane});
  }
  llvm::Type *Words = llvm::FixedVectorType::get(B.getInt32Ty(), 4);
  auto LoadWhole = [&](const Pending &L) -> ValueList {
    if (!L.S->Shifted)
      return {load(L.S->From, L.Element, L.Address)};
    Value *Back = B.CreateNeg(B.CreateAnd(
        B.CreatePtrToInt(L.Address, B.getInt64Ty()), Target::VectorBytes - 1));
    Value *Low = B.CreatePtrAdd(L.Address, Back),
          *High = B.CreateConstGEP1_32(Words, Low, 1);
    return {B.CreateAlignedLoad(Words, Low, Align(Target::VectorBytes)),
            B.CreateAlignedLoad(Words, High, Align(Target::VectorBytes))};
  };
  SmallVector<Pending> All;
  // Each load's vector, or the two that it is cut out of.
  ValueList Pieces;
  for (auto &[Whole, Loads] : ByPredicate) {
    ValueList Zeros;
    for (const Pending &L : Loads)
      Zeros.append(1 + L.S->Shifted,
                   llvm::Constant::getNullValue(L.S->Shifted ? Words : L.Type));
    Pieces.append(when(
        Whole,
        [&] {
          ValueList Results;
          for (const Pending &L : Loads)
            Results.append(LoadWhole(L));
          return Results;
        },
        Zeros));
    All.append(Loads);
  }
  ValueList ByLane, Loaded;
  for (ArrayRef<Value *> Rest = Pieces; const Pending &L : All) {
    ByLane.push_back(L.ByLane);
    Value *Vector = Rest.consume_front();
    if (L.S->Shifted)
      Vector = extractShifted(L.Address, Vector, Rest.consume_front(), L.Type);
    Loaded.push_back(Vector);
  }
  // Single lanes wait for their data, so they come after all whole vectors.
  emitRareCases(ByLane, Loaded, [&](size_t I) {
    return ValueList{loadLanes(All[I].S->From, All[I].Element, All[I].Address)};
  });
  for (auto [L, Vector] : llvm::zip_equal(All, Loaded))
    Values[L.Id] = {Vector};
}

void KernelEmitter::emitCopies(ArrayRef<ir::StepId> Which) {
  struct Pending {
    const ir::Copy *S;
    Value *From, *To, *Fills, *Loaded;
    Align Bytes;
    std::optional<Expr> Left;
  };
  // Copies of under four bytes pass through a register.
  SmallVector<Pending> Wide, Narrow;
  ValueList ByLane;
  for (ir::StepId Id : Which) {
    const ir::Copy &S = *Part[Id].as<ir::Copy>();
    const Access &A = S.From;
    int64_t Count = A.Lanes.size();
    Pending Next{&S,
                 address(A.Buffer, A.Index, S.Element),
                 address(ir::SharedBuffer, S.To, S.Element),
                 Index.emit(S.Fills),
                 nullptr,
                 Align(Count * sizeOf(S.Element))};
    if (Next.Bytes < 4) {
      Next.Loaded = when(
          someLane(A),
          [&] { return ValueList{loadLanes(A, S.Element, Next.From)}; },
          llvm::Constant::getNullValue(memoryType(S.Element, Count)))[0];
      Narrow.push_back(Next);
      continue;
    }
    bool Overreads = !S.Zeroes && mayOverread(A);
    auto [Whole, Lanes] = accessConditions(A, /*Shifted=*/false, Overreads);
    Value *From = Next.From;
    // Only the buffer's last vector goes lane by lane, and its address is the
    // same in all iterations. A shortened asynchronous copy would do, but
    // memcheck reports it as out of bounds.
    if (Lanes != B.getFalse() && Overreads) {
      Expr Size = Code.Parameters[A.Buffer].Size;
      Next.Left = Size % Count;
      Next.From = address(A.Buffer, Size - *Next.Left, S.Element);
      Lanes = Index.emit(Condition::equal(A.Index, Size - *Next.Left));
    }
    onlyIf(B.CreateAnd(Next.Fills, B.CreateNot(Lanes)), [&] {
      gpu::copyAsync(B, Next.To, From, Next.Bytes.value(),
                     Whole == Next.Fills ? B.getTrue() : Whole);
    });
    Wide.push_back(Next);
    ByLane.push_back(Lanes == B.getFalse() ? Lanes
                                           : B.CreateAnd(Next.Fills, Lanes));
  }
  emitRareCases(ByLane, {}, [&](size_t I) {
    const Pending &C = Wide[I];
    B.CreateAlignedStore(loadLanes(C.S->From, C.S->Element, C.From, C.Left),
                         C.To, C.Bytes);
    return ValueList();
  });
  for (const Pending &C : Narrow)
    onlyIf(C.Fills, [&] { B.CreateAlignedStore(C.Loaded, C.To, C.Bytes); });
}

void KernelEmitter::emit(const ir::Prefetch &S) {
  Value *Address = address(S.From.Buffer, S.From.Index, S.Element);
  onlyIf(allLanes(S.From), [&] { gpu::prefetch(B, Address); });
}

Value *KernelEmitter::storedVector(const ir::Store &S) {
  ValueList Pieces;
  if (operandType(0) == S.Element) {
    for (Value *V : In)
      Pieces.push_back(B.CreateZExtOrBitCast(V, memoryType(S.Element, 1)));
    return gpu::vectorOf(B, Pieces);
  }
  for (size_t I = 0; I < In.size(); I += 4)
    Pieces.push_back(Math.packFP8(ArrayRef(In).drop_front(I).take_front(4),
                                  operandType(0), S.Element));
  return B.CreateBitCast(gpu::vectorOf(B, Pieces),
                         memoryType(S.Element, In.size()));
}

void KernelEmitter::emit(const ir::Store &S) {
  const Access &A = S.To;
  Value *Address = address(A.Buffer, A.Index, S.Element), *Whole = allLanes(A);
  llvm::Type *Element = memoryType(S.Element, 1);
  Value *Vector = storedVector(S);
  onlyIf(Whole, [&] {
    if (S.Atomic == Combiner::Replace)
      B.CreateAlignedStore(Vector, Address,
                           Align(In.size() * sizeOf(S.Element)));
    else
      emitAtomic(S, Address, In);
  });
  if (isUniform(A))
    return;
  onlyIf(B.CreateAnd(someLane(A), B.CreateNot(Whole)), [&] {
    auto Scope = Index.enterScope();
    for (auto [Lane, When] : llvm::enumerate(A.Lanes))
      onlyIf(Index.emit(When), [&] {
        Value *Own = B.CreateConstGEP1_32(Element, Address, Lane);
        if (S.Atomic == Combiner::Replace)
          B.CreateAlignedStore(B.CreateExtractElement(Vector, Lane), Own,
                               Align(sizeOf(S.Element)));
        else
          emitAtomic(S, Own, In[Lane]);
      });
  });
}
