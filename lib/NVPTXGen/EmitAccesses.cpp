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
    for (const Condition &C : S.Fills)
      Key = mixHash(Key, C.Value.hash());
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
/// only in their bounds share the loosest, which for the last lanes may be
/// none.
Value *KernelEmitter::someLane(const Run &R) {
  if (R.size() == 1)
    return Index.emit(Steps[R[0]].When);
  Predicate Loosest;
  for (Condition C : Steps[R[0]].When) {
    size_t Lanes = 0;
    for (StepId Id : R)
      if (const Condition *Own = findLike(Steps[Id].When, C)) {
        ++Lanes;
        C = Own->Value.constant() > C.Value.constant() ? *Own : C;
      }
    if (Lanes == R.size())
      Loosest.push_back(C);
    else if (Lanes == 1)
      return B.CreateOr(llvm::map_to_vector(
          R, [&](StepId Id) { return Index.emit(Steps[Id].When); }));
  }
  return Index.emit(Loosest);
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

/// The vector of \p R, with only the lanes loaded whose conditions hold, or the
/// first \p Count.
Value *KernelEmitter::loadLanes(const Run &R, Value *Address,
                                std::optional<Expr> Count) {
  const Step &S = Steps[R[0]];
  llvm::Type *Element = memoryType(S.Type, 1);
  if (R.size() == 1)
    return load(S.Buffer, source(S), S.Type, 1, Address);
  // ptxas may join plain loads into one vector again, which reaches past the
  // end of the buffer. It leaves atomic ones apart, and a block's still use L1.
  auto Load = [&](unsigned Lane) {
    llvm::LoadInst *Load = B.CreateAlignedLoad(
        Element, B.CreateConstGEP1_32(Element, Address, Lane),
        Align(sizeOf(S.Type)));
    if (S.Buffer != Step::Shared)
      Load->setAtomic(llvm::AtomicOrdering::Monotonic,
                      B.getContext().getOrInsertSyncScopeID("block"));
    return Load;
  };
  ValueList Lanes;
  Index.enterScope();
  for (unsigned Lane = 0; Lane < R.size(); ++Lane)
    Lanes.append(when(
        Count ? Index.emit(Condition::less(Lane, *Count))
              : Index.emit(Steps[R[Lane]].When),
        [&] { return ValueList{Load(Lane)}; },
        llvm::Constant::getNullValue(Element)));
  Index.leaveScope();
  return join(Lanes);
}

/// Whether \p R may take in elements that no lane wants, such as the next
/// row's.
bool KernelEmitter::mayOverread(const Run &R) const {
  unsigned Buffer = Steps[R[0]].Buffer;
  return Buffer != Step::Shared && !Code.Parameters[Buffer].Written &&
         Code.Parameters[Buffer].Size != 0;
}

/// Where \p R moves as one vector, and where it must go lane by lane. If it may
/// overread, that is only at the ends of its buffer.
std::pair<Value *, Value *> KernelEmitter::howToMove(const Run &R) {
  const Step &S = Steps[R[0]];
  if (isUniform(R) && !isShifted(R))
    return {Index.emit(S.When), B.getFalse()};
  Value *Wanted = someLane(R);
  if (!mayOverread(R)) {
    Value *All = allLanes(R);
    return {All, B.CreateAnd(B.CreateNot(All), Wanted)};
  }
  const Parameter &From = Code.Parameters[S.Buffer];
  int64_t Lanes = R.size(), Margin = isShifted(R) ? Lanes : 0;
  Value *Inside = Index.emit(Predicate{
      Condition::lessEqual(From.Alignment < Target::VectorBytes ? Margin : 0,
                           source(S)),
      Condition::lessEqual(source(S) + Lanes + Margin, From.Size)});
  bool Straddles = Margin || From.Size.divisor() % Lanes;
  return {B.CreateAnd(Inside, Wanted),
          Straddles ? B.CreateAnd(B.CreateNot(Inside), Wanted) : B.getFalse()};
}

/// Runs \p Body for each of the \p Cases that holds. They are rare, so all
/// stand behind one branch. Each may replace its entry in \p Results.
void KernelEmitter::rarely(ArrayRef<Value *> Cases,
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

void KernelEmitter::emitLoads(ArrayRef<unsigned> Which) {
  struct Pending {
    const Run *R;
    Value *Address, *ByLane, *Loaded, *High;
  };
  llvm::MapVector<Value *, SmallVector<Pending, 1>> ByPredicate;
  for (unsigned Id : Which) {
    const Step &S = Steps[Runs[Id][0]];
    Pending Next{&Runs[Id], address(S.Buffer, S.Index, S.Type)};
    auto [Whole, ByLane] = howToMove(Runs[Id]);
    Next.ByLane = ByLane;
    ByPredicate[Whole].push_back(std::move(Next));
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
  SmallVector<const Pending *> All;
  ValueList ByLane, Loaded;
  for (auto &[Whole, Loads] : ByPredicate)
    for (const Pending &L : Loads) {
      All.push_back(&L);
      ByLane.push_back(L.ByLane);
      Loaded.push_back(L.High ? cutOut(L.Address, L.Loaded, L.High, TypeOf(L))
                              : L.Loaded);
    }
  // Single lanes wait for their data, so they come after all whole vectors.
  rarely(ByLane, Loaded, [&](size_t I) {
    return ValueList{loadLanes(*All[I]->R, All[I]->Address)};
  });
  for (auto [L, Vector] : llvm::zip_equal(All, Loaded))
    for (auto [Lane, Id] : llvm::enumerate(*L->R))
      Vectors[Id] = {Vector, Lane};
}

void KernelEmitter::emitCopies(ArrayRef<unsigned> Which) {
  struct Pending {
    const Run *R;
    Value *From, *To, *Fills, *Loaded;
    Align Bytes;
    std::optional<Expr> Left;
  };
  // Copies of under four bytes pass through a register.
  SmallVector<Pending> Wide, Narrow;
  ValueList ByLane;
  for (unsigned Id : Which) {
    const Run &R = Runs[Id];
    const Step &S = Steps[R[0]];
    Pending Next{&R,
                 address(S.Buffer, S.Other, S.Type),
                 address(Step::Shared, S.Index, S.Type),
                 Index.emit(S.Fills),
                 nullptr,
                 Align(R.size() * sizeOf(S.Type))};
    if (Next.Bytes < 4) {
      Next.Loaded = when(
          someLane(R), [&] { return ValueList{loadLanes(R, Next.From)}; },
          llvm::Constant::getNullValue(memoryType(S.Type, R.size())))[0];
      Narrow.push_back(Next);
      continue;
    }
    auto [Whole, Lanes] = howToMove(R);
    Value *From = Next.From;
    // Only a buffer's last vector is left, which is the same in all iterations.
    // A copy could stop short, but memcheck would report it.
    if (Lanes != B.getFalse() && mayOverread(R)) {
      Expr Size = Code.Parameters[S.Buffer].Size;
      Next.Left = Size % int64_t(R.size());
      Next.From = address(S.Buffer, Size - *Next.Left, S.Type);
      Lanes = Index.emit(Condition::equal(S.Other, Size - *Next.Left));
    }
    when(B.CreateAnd(Next.Fills, B.CreateNot(Lanes)), [&] {
      gpu::copyAsync(B, Next.To, From, Next.Bytes.value(),
                     Whole == Next.Fills ? B.getTrue() : Whole);
      return ValueList();
    });
    Wide.push_back(Next);
    ByLane.push_back(Lanes == B.getFalse() ? Lanes
                                           : B.CreateAnd(Next.Fills, Lanes));
  }
  rarely(ByLane, {}, [&](size_t I) {
    const Pending &C = Wide[I];
    B.CreateAlignedStore(loadLanes(*C.R, C.From, C.Left), C.To, C.Bytes);
    return ValueList();
  });
  for (const Pending &C : Narrow)
    when(C.Fills, [&] {
      B.CreateAlignedStore(C.Loaded, C.To, C.Bytes);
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
  Value *New = Math.emit(scalarOpOf(S.Join, S.Type), S.Type, S.Type,
                         {B.CreateBitCast(Old, Update->getType()), Update});
  Value *Swap = B.CreateAtomicCmpXchg(Address, Old, B.CreateBitCast(New, Word),
                                      Bytes, Relaxed, Relaxed, Device);
  Old->addIncoming(llvm::ConstantInt::get(Word, 0), Before);
  Old->addIncoming(B.CreateExtractValue(Swap, 0), Retry);
  B.CreateCondBr(B.CreateExtractValue(Swap, 1), Done, Retry);
  B.SetInsertPoint(Done);
}

/// What \p R stores, in a stretch that begins at \p First.
Value *KernelEmitter::storedVector(const Run &R, StepId First) {
  DType Type = Steps[R[0]].Type;
  const Step &Lead = Steps[Steps[R[0]].Operands[0]];
  ValueList Lanes, Sources;
  for (StepId Id : R) {
    StepId Stored = Steps[Id].Operands[0];
    Lanes.push_back(B.CreateZExtOrBitCast(Values[Stored], memoryType(Type, 1)));
    if (const Step &S = Steps[Stored];
        Stored >= First && S.Kind == Step::Compute && S.Opcode == Op::Cast &&
        Sources.size() + 1 == Lanes.size() &&
        Steps[S.Operands[0]].Type == Steps[Lead.Operands[0]].Type)
      Sources.push_back(Values[S.Operands[0]]);
  }
  if (!isFloat(Type) || sizeOf(Type) > 1 || Sources.size() < R.size())
    return join(Lanes);
  ValueList Words;
  for (size_t I = 0; I < R.size(); I += 4)
    Words.push_back(Math.packFP8(ArrayRef(Sources).drop_front(I).take_front(4),
                                 Steps[Lead.Operands[0]].Type, Type));
  return B.CreateBitCast(join(Words), memoryType(Type, R.size()));
}

void KernelEmitter::emitStore(const Run &R, StepId First) {
  const Step &S = Steps[R[0]];
  Value *Address = address(S.Buffer, S.Index, S.Type), *Whole = allLanes(R);
  llvm::Type *Element = memoryType(S.Type, 1);
  Value *Vector = storedVector(R, First);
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
