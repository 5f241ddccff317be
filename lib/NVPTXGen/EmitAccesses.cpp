//===- EmitAccesses.cpp - Vector loads and stores -------------------------===//
#include "KernelEmitter.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SmallVectorExtras.h"

using namespace weft;
using llvm::Align;
using llvm::Value;

/// The element that a load or a copy reads.
static const Expr &source(const Step &S) {
  return S.Kind == Step::Copy ? S.Other : S.Index;
}

unsigned KernelEmitter::alignment(unsigned Buffer, const Expr &At,
                                  DType Type) const {
  unsigned Base = Buffer == Step::Shared ? Target::VectorBytes
                                         : Code.Parameters[Buffer].Alignment;
  return llvm::MinAlign(Base, uint64_t(At.divisor()) * sizeOf(Type));
}

/// That reads twice the bytes from L1, and pays only in a kernel that is long.
bool KernelEmitter::canShift(const Step &S) const {
  constexpr int64_t ManyElements = 1 << 19;
  if (S.Buffer == Step::Shared || sizeOf(S.Type) > 2)
    return false;
  const Parameter &From = Code.Parameters[S.Buffer];
  return !From.Written && From.Size.max() >= 256 &&
         From.Alignment >= sizeOf(S.Type) &&
         llvm::any_of(Code.Parameters, [](const Parameter &P) {
           return P.Kind == LaunchArgument::Address &&
                  P.Size.max() >= ManyElements;
         });
}

bool KernelEmitter::isShifted(const Run &R) const {
  const Step &S = Steps[R[0]];
  return S.Kind == Step::Load && R.size() > 1 &&
         alignment(S.Buffer, S.Index, S.Type) < R.size() * sizeOf(S.Type);
}

/// The 16 bytes at \p Address, out of the two aligned vectors around them.
Value *KernelEmitter::cutOut(Value *Address, Value *Low, Value *High,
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
  Value *Bits = B.CreateShl(Offset, 3),
        *Result = llvm::PoisonValue::get(Low->getType());
  for (unsigned I = 0; I < 4; ++I)
    Result = B.CreateInsertElement(
        Result,
        B.CreateIntrinsic(B.getInt32Ty(), llvm::Intrinsic::fshr,
                          {Words[I + 1], Words[I], Bits}),
        I);
  return B.CreateBitCast(Result, Type);
}

void KernelEmitter::findRuns(StepId First, StepId End) {
  llvm::MapVector<uint64_t, std::multimap<int64_t, StepId>> Neighbours;
  for (StepId Id = First; Id < End; ++Id) {
    const Step &S = Steps[Id];
    if (!Live[Id] ||
        (S.Kind != Step::Load && S.Kind != Step::Store && S.Kind != Step::Copy))
      continue;
    uint64_t Key = mixHash(mixHash(S.Kind | unsigned(S.Type) << 8, S.Buffer),
                           (S.Index - S.Index.constant()).hash());
    if (S.Kind == Step::Copy)
      Key = mixHash(Key, (S.Other - S.Index.constant()).hash());
    // The lanes of a load must not wait for one another.
    for (StepId Needed :
         S.Kind == Step::Load ? dependencies(Id) : SmallVector<StepId>())
      Key = mixHash(Key, Needed);
    Neighbours[(S.Join == Combiner::Replace ? Key : mixHash(Key, Id)) >> 1]
        .emplace(S.Index.constant(), Id);
  }
  for (auto &[Key, Left] : Neighbours)
    while (!Left.empty()) {
      auto [Start, Id] = *Left.begin();
      const Step &S = Steps[Id];
      unsigned Bytes = alignment(S.Kind == Step::Copy ? Step::Shared : S.Buffer,
                                 S.Index, S.Type);
      if (S.Kind == Step::Copy)
        Bytes = std::min(Bytes, alignment(S.Buffer, S.Other, S.Type));
      // A whole vector off its alignment can still be cut from two that are on
      // it.
      int64_t Whole = Target::VectorBytes / sizeOf(S.Type);
      if (S.Kind == Step::Load && Bytes <= 4 && canShift(S) &&
          llvm::all_of(
              llvm::seq(Whole),
              [&](int64_t Lane) { return Left.contains(Start + Lane); }) &&
          alignment(S.Buffer, S.Index - Start, S.Type) < Target::VectorBytes)
        Bytes = Target::VectorBytes;
      int64_t Lanes = 1;
      while (Lanes < Bytes / sizeOf(S.Type) && Left.contains(Start + Lanes))
        ++Lanes;
      Run &R = Runs.emplace_back();
      for (int64_t Lane = 0; Lane < int64_t(llvm::bit_floor(uint64_t(Lanes)));
           ++Lane) {
        R.push_back(Left.extract(Left.lower_bound(Start + Lane)).mapped());
        RunOf[R.back()] = Runs.size() - 1;
      }
    }
}

llvm::Type *KernelEmitter::memoryType(DType Type, size_t Lanes) {
  llvm::Type *Element = Type == DType::Bool ? B.getInt8Ty() : Math.typeOf(Type);
  return Lanes == 1 ? Element : llvm::FixedVectorType::get(Element, Lanes);
}

/// A vector of \p Lanes, or the only one.
Value *KernelEmitter::join(ArrayRef<Value *> Lanes) {
  if (Lanes.size() == 1)
    return Lanes[0];
  Value *Vector = llvm::PoisonValue::get(
      llvm::FixedVectorType::get(Lanes[0]->getType(), Lanes.size()));
  for (auto [Lane, V] : llvm::enumerate(Lanes))
    Vector = B.CreateInsertElement(Vector, V, Lane);
  return Vector;
}

Value *KernelEmitter::address(unsigned Buffer, const Expr &At, DType Type) {
  return Index.address(Buffer == Step::Shared ? Shared : argument(Buffer),
                       sizeOf(Type), At);
}

bool KernelEmitter::isUniform(const Run &R) const {
  auto Open = [&](StepId Id) {
    return llvm::make_filter_range(Steps[Id].When, [&](const Condition &C) {
      return !Index.isAssumed(C);
    });
  };
  return llvm::all_of(
      R, [&](StepId Id) { return llvm::equal(Open(Id), Open(R[0])); });
}

Value *KernelEmitter::allLanes(const Run &R) {
  Predicate All;
  for (StepId Id : R)
    for (const Condition &C : Steps[Id].When)
      tighten(All, C);
  return Index.emit(All);
}

/// Holds where a lane of \p R does, and seldom elsewhere: lanes that differ
/// only in their bounds share the loosest.
Value *KernelEmitter::someLane(const Run &R) {
  Predicate Loosest = Steps[R[0]].When;
  bool Alike = true;
  for (StepId Id : R)
    for (Condition &C : Loosest) {
      const Condition *Own = findLike(Steps[Id].When, C);
      Alike &= Own != nullptr;
      if (Own && Own->Value.constant() > C.Value.constant())
        C = *Own;
    }
  if (Alike)
    return Index.emit(Loosest);
  return B.CreateOr(llvm::map_to_vector(
      R, [&](StepId Id) { return Index.emit(Steps[Id].When); }));
}

Value *KernelEmitter::load(unsigned Buffer, const Expr &At, DType Type,
                           size_t Lanes, Value *Address) {
  unsigned Bytes =
      std::min<unsigned>(alignment(Buffer, At, Type), Lanes * sizeOf(Type));
  llvm::LoadInst *Load =
      B.CreateAlignedLoad(memoryType(Type, Lanes), Address, Align(Bytes));
  if (Invariant && Buffer != Step::Shared && !Code.Parameters[Buffer].Written)
    Load->setMetadata(llvm::LLVMContext::MD_invariant_load,
                      llvm::MDNode::get(B.getContext(), {}));
  return Load;
}

/// The vector of \p R, with only the lanes loaded whose conditions hold.
Value *KernelEmitter::loadLanes(const Run &R, Value *Address) {
  const Step &S = Steps[R[0]];
  llvm::Type *Element = memoryType(S.Type, 1);
  auto Load = [&](unsigned Lane) {
    return load(S.Buffer, source(Steps[R[Lane]]), S.Type, 1,
                B.CreateConstGEP1_32(Element, Address, Lane));
  };
  if (R.size() == 1)
    return Load(0);
  ValueList Lanes;
  Index.enterScope();
  for (unsigned Lane = 0; Lane < R.size(); ++Lane)
    Lanes.append(when(
        Index.emit(Steps[R[Lane]].When), [&] { return ValueList{Load(Lane)}; },
        llvm::Constant::getNullValue(Element)));
  Index.leaveScope();
  return join(Lanes);
}

/// Whether \p R moves as one vector wherever a lane of it is wanted.
bool KernelEmitter::isAlwaysWhole(const Run &R) const {
  return isUniform(R) && !isShifted(R);
}

/// Whether \p R moves as one vector. At the end of a row that may take in
/// elements of the next, so that only the ends of a buffer go lane by lane.
Value *KernelEmitter::movesWhole(const Run &R) {
  const Step &S = Steps[R[0]];
  if (isAlwaysWhole(R))
    return Index.emit(S.When);
  if (S.Buffer == Step::Shared || Code.Parameters[S.Buffer].Written ||
      Code.Parameters[S.Buffer].Size == 0)
    return allLanes(R);
  int64_t Lanes = R.size(), Margin = isShifted(R) ? Lanes : 0;
  Value *Inside = Index.emit(
      Predicate{Condition::lessEqual(Margin, source(S)),
                Condition::lessEqual(source(S) + Lanes + Margin,
                                     Code.Parameters[S.Buffer].Size)});
  return B.CreateAnd(someLane(R), Inside);
}

void KernelEmitter::emitLoads(ArrayRef<unsigned> Which) {
  struct Pending {
    const Run *R;
    Value *Address, *Whole, *Loaded, *High;
  };
  llvm::MapVector<Value *, SmallVector<Pending, 1>> ByPredicate;
  for (unsigned Id : Which) {
    const Step &S = Steps[Runs[Id][0]];
    Pending Next{&Runs[Id], address(S.Buffer, S.Index, S.Type)};
    Next.Whole = movesWhole(Runs[Id]);
    ByPredicate[Next.Whole].push_back(std::move(Next));
  }
  auto TypeOf = [&](const Pending &L) {
    return memoryType(Steps[L.R->front()].Type, L.R->size());
  };
  llvm::Type *Words = llvm::FixedVectorType::get(B.getInt32Ty(), 4);
  for (auto &[Whole, Loads] : ByPredicate) {
    ValueList Zeros;
    for (const Pending &L : Loads)
      Zeros.append(
          1 + isShifted(*L.R),
          llvm::Constant::getNullValue(isShifted(*L.R) ? Words : TypeOf(L)));
    ValueList Loaded = when(
        Whole,
        [&] {
          ValueList Results;
          for (const Pending &L : Loads) {
            const Step &S = Steps[L.R->front()];
            if (!isShifted(*L.R)) {
              Results.push_back(
                  load(S.Buffer, S.Index, S.Type, L.R->size(), L.Address));
              continue;
            }
            Value *Back = B.CreateNeg(
                B.CreateAnd(B.CreatePtrToInt(L.Address, B.getInt64Ty()),
                            Target::VectorBytes - 1));
            Value *Low = B.CreatePtrAdd(L.Address, Back);
            for (Value *Half : {Low, B.CreateConstGEP1_32(Words, Low, 1)})
              Results.push_back(
                  B.CreateAlignedLoad(Words, Half, Align(Target::VectorBytes)));
          }
          return Results;
        },
        Zeros);
    for (Value **Next = Loaded.begin(); Pending &L : Loads) {
      L.Loaded = *Next++;
      L.High = isShifted(*L.R) ? *Next++ : nullptr;
    }
  }
  for (auto &[Whole, Loads] : ByPredicate)
    for (Pending &L : Loads)
      if (L.High)
        L.Loaded = cutOut(L.Address, L.Loaded, L.High, TypeOf(L));
  // Single lanes wait for their data, so they come after all whole vectors.
  for (auto &[Whole, Loads] : ByPredicate)
    for (Pending &L : Loads)
      if (!isAlwaysWhole(*L.R))
        L.Loaded = when(
            B.CreateAnd(someLane(*L.R), B.CreateNot(Whole)),
            [&] { return ValueList{loadLanes(*L.R, L.Address)}; }, L.Loaded)[0];
  for (auto &[Whole, Loads] : ByPredicate)
    for (Pending &L : Loads)
      for (auto [Lane, Id] : llvm::enumerate(*L.R))
        Vectors[Id] = {L.Loaded, Lane};
}

void KernelEmitter::emitCopies(ArrayRef<unsigned> Which) {
  struct Pending {
    const Run *R;
    Value *From, *To, *Needed, *Loaded;
  };
  SmallVector<Pending> Plain;
  for (unsigned Id : Which) {
    const Run &R = Runs[Id];
    const Step &S = Steps[R[0]];
    Pending Next{&R, address(S.Buffer, S.Other, S.Type),
                 address(Step::Shared, S.Index, S.Type)};
    unsigned Bytes = R.size() * sizeOf(S.Type);
    Value *Whole = B.getFalse();
    if (Bytes >= 4 && alignment(S.Buffer, S.Other, S.Type) >= Bytes) {
      when(Whole = movesWhole(R), [&] {
        gpu::copyAsync(B, Next.To, Next.From, Bytes);
        return ValueList();
      });
      if (isAlwaysWhole(R))
        continue;
    }
    Next.Needed = B.CreateAnd(someLane(R), B.CreateNot(Whole));
    Plain.push_back(std::move(Next));
  }
  for (Pending &C : Plain)
    C.Loaded = when(
        C.Needed, [&] { return ValueList{loadLanes(*C.R, C.From)}; },
        llvm::Constant::getNullValue(
            memoryType(Steps[C.R->front()].Type, C.R->size())))[0];
  for (Pending &C : Plain)
    when(C.Needed, [&] {
      B.CreateAlignedStore(
          C.Loaded, C.To,
          Align(C.R->size() * sizeOf(Steps[C.R->front()].Type)));
      return ValueList();
    });
}

void KernelEmitter::emitAtomic(const Step &S, Value *Address) {
  using llvm::AtomicRMWInst;
  constexpr auto Relaxed = llvm::AtomicOrdering::Monotonic;
  llvm::SyncScope::ID Device = B.getContext().getOrInsertSyncScopeID("device");
  Value *Update = Values[S.Operands[0]];
  Align Bytes(sizeOf(S.Type));
  if (S.Join == Combiner::Sum) {
    B.CreateAtomicRMW(isFloat(S.Type) ? AtomicRMWInst::FAdd
                                      : AtomicRMWInst::Add,
                      Address, Update, Bytes, Relaxed, Device);
    return;
  }
  if (!isFloat(S.Type) && S.Join != Combiner::Prod) {
    bool Least = S.Join == Combiner::Min;
    B.CreateAtomicRMW(isSigned(S.Type)
                          ? (Least ? AtomicRMWInst::Min : AtomicRMWInst::Max)
                          : (Least ? AtomicRMWInst::UMin : AtomicRMWInst::UMax),
                      Address, Update, Bytes, Relaxed, Device);
    return;
  }
  llvm::Type *Word = B.getIntNTy(Bytes.value() * 8);
  llvm::BasicBlock *Before = B.GetInsertBlock();
  auto *Retry =
      llvm::BasicBlock::Create(B.getContext(), "retry", Before->getParent());
  auto *Done =
      llvm::BasicBlock::Create(B.getContext(), "joined", Before->getParent());
  B.CreateBr(Retry);
  B.SetInsertPoint(Retry);
  llvm::PHINode *Old = B.CreatePHI(Word, 2);
  Value *New = Math.emit(joinOp(S.Join, S.Type), S.Type, S.Type,
                         {B.CreateBitCast(Old, Update->getType()), Update});
  Value *Swap = B.CreateAtomicCmpXchg(Address, Old, B.CreateBitCast(New, Word),
                                      Bytes, Relaxed, Relaxed, Device);
  Old->addIncoming(llvm::ConstantInt::get(Word, 0), Before);
  Old->addIncoming(B.CreateExtractValue(Swap, 0), Retry);
  B.CreateCondBr(B.CreateExtractValue(Swap, 1), Done, Retry);
  B.SetInsertPoint(Done);
}

void KernelEmitter::emitStore(const Run &R) {
  const Step &S = Steps[R[0]];
  Value *Address = address(S.Buffer, S.Index, S.Type), *Whole = allLanes(R);
  llvm::Type *Element = memoryType(S.Type, 1);
  auto Lanes = llvm::map_to_vector(R, [&](StepId Id) {
    return B.CreateZExtOrBitCast(Values[Steps[Id].Operands[0]], Element);
  });
  Value *Vector = join(Lanes);
  when(Whole, [&] {
    if (S.Join == Combiner::Replace)
      B.CreateAlignedStore(Vector, Address, Align(R.size() * sizeOf(S.Type)));
    else
      emitAtomic(S, Address);
    return ValueList();
  });
  if (isUniform(R))
    return;
  when(B.CreateAnd(someLane(R), B.CreateNot(Whole)), [&] {
    Index.enterScope();
    for (auto [Lane, Id] : llvm::enumerate(R))
      when(Index.emit(Steps[Id].When), [&] {
        B.CreateAlignedStore(B.CreateExtractElement(Vector, Lane),
                             B.CreateConstGEP1_32(Element, Address, Lane),
                             Align(sizeOf(S.Type)));
        return ValueList();
      });
    Index.leaveScope();
    return ValueList();
  });
}
