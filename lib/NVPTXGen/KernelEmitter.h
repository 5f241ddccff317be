//===- KernelEmitter.h - Translates one part's steps ----------------------===//
#ifndef WEFT_LIB_NVPTXGEN_KERNELEMITTER_H
#define WEFT_LIB_NVPTXGEN_KERNELEMITTER_H

#include "IndexEmitter.h"
#include "weft/KernelIR/Kernel.h"
#include "weft/NVPTXGen/Elementwise.h"
#include "weft/NVPTXGen/Primitives.h"

namespace weft {
using ValueList = SmallVector<llvm::Value *, 3>;

/// Emits each step where it stands, and gives the values of its results.
struct KernelEmitter {
  using Value = llvm::Value;
  llvm::IRBuilder<> &B;
  IndexEmitter Index;
  ElementwiseEmitter &Math;
  const ir::Kernel &Code;
  const ir::Part &Part;
  ArrayRef<CustomOp> CustomOps;
  const ir::LiveRanges Ranges{Part};
  const bool HasMma = Part.contains<ir::Mma>(Part.Body);

  std::vector<ValueList> Values = std::vector<ValueList>(Part.Steps.size());
  /// The step that is being emitted, and the values of its operands.
  ir::StepId Current = 0;
  ValueList In;
  std::map<std::tuple<Value *, Value *, uint64_t>, std::array<Value *, 4>>
      RandomBlocks;
  std::map<unsigned, Value *> Variables;
  Value *Shared = nullptr, *Warp = nullptr;
  /// Whether an index of this stretch was out of range, and the flag to set.
  Value *BadIndex = nullptr;
  unsigned ErrorFlag = 0;
  bool MBarriersReady = true;

  DType resultType() const { return Part[Current].Results[0].Element; }
  DType operandType(unsigned I) const {
    return Part.typeOf(Part[Current].Operands[I]).Element;
  }
  Value *valueOf(ir::Value V) const { return Values[V.Of][V.Result]; }
  Value *argument(unsigned I) {
    return B.GetInsertBlock()->getParent()->getArg(I);
  }

  // Control flow and synchronisation: EmitKernel.cpp.
  void run();
  /// Runs \p Body under the condition \p Holds. The results are its values
  /// where it ran, and \p Otherwise elsewhere.
  ValueList when(Value *Holds, llvm::function_ref<ValueList()> Body,
                 ArrayRef<Value *> Otherwise = {});
  void onlyIf(Value *Holds, llvm::function_ref<void()> Body);
  void emitBlock(ArrayRef<ir::StepId> Steps);
  void reportBadIndex();
  void awaitMBarriers();
  std::map<unsigned, Value *> variablesSetIn(const ir::Block &Steps);
  void emit(const ir::Loop &S);
  ValueList emit(const ir::Versions &S);
  void emit(const ir::If &S);
  void emit(const ir::AwaitKernel &);
  void emit(const ir::Send &S);
  void emit(const ir::AwaitCopies &S);
  void emit(const ir::Receive &S);
  void emit(const ir::Barrier &S) {
    if (S.OrdersBoxes)
      gpu::fenceBoxes(B);
    gpu::barrier(B);
  }
  void emit(const ir::SyncWarp &) { gpu::syncWarp(B); }
  void emit(const ir::Fence &) {}
  void emit(const ir::Set &S) { Variables[S.Variable] = In[0]; }

  // EmitValues.cpp and EmitCombine.cpp.
  Value *wideIndex(const Expr &E) {
    return B.CreateSExt(Index.emit(E), B.getInt64Ty());
  }
  Value *emit(const ir::Constant &S) {
    return Math.constant(resultType(), S.Bits);
  }
  Value *emit(const ir::Get &S) { return Variables[S.Variable]; }
  Value *emit(const ir::ShuffleUp &S) {
    return gpu::shuffleUp(B, In[0], S.Distance);
  }
  Value *emit(const ir::ShuffleXor &S) {
    return gpu::shuffleXor(B, In[0], S.Mask);
  }
  Value *emit(const ir::Argument &S);
  Value *emit(const ir::IndexValue &S);
  Value *emit(const ir::Compute &S);
  Value *emitCast(const ir::Compute &S);
  Value *emit(const ir::WrapIndex &S);
  Value *emit(const ir::BindIndex &S);
  Value *emit(const ir::Random &S);
  Value *emit(const ir::Select &S);
  Value *emit(const ir::Extract &S);
  Value *emit(const ir::Pack &S);
  ValueList emit(const ir::Combine &S);

  // Operands in their packed forms: EmitPacked.cpp.
  struct BitField;
  bool areAlignedLanes(ArrayRef<ir::Value> Elements) const;
  std::optional<BitField> findLane(ir::Value V);
  Value *pairOfBytes(const BitField &Low, const BitField &High);
  std::optional<BitField> asBitField(ir::Value V, unsigned Depth = 0);
  Value *spliceFloat(const BitField &Field);
  Value *pairOfFields(const BitField &Low, const BitField &High, DType Type);
  Value *pairOfFloat8(ir::Value Low, ir::Value High, DType Type);
  bool isExact(ir::Value V, DType Type);
  Value *pairOf(ir::Value Low, ir::Value High, DType Type, unsigned Depth = 0);
  Value *wordOfBytes(ArrayRef<ir::Value> Bytes);
  ValueList wordsOf(ArrayRef<ir::Value> Elements, DType Type);
  Value *unpackToFloat(ir::Value V);
  ValueList emit(const ir::Mma &S);

  // Boxes and staged instructions: EmitStaged.cpp.
  Value *sharedByte(const Expr &At) {
    return address(ir::SharedBuffer, At, DType::U8);
  }
  Value *narrowIndex(const Expr &E) {
    return B.CreateTrunc(Index.emit(E), B.getInt32Ty());
  }
  Value *emit(const ir::LoadTiles &S);
  void emit(const ir::Fetch &S);
  void emit(const ir::AwaitRound &S);
  void emit(const ir::Release &S);
  ValueList emit(const ir::Wgmma &S);
  ValueList emit(const ir::AwaitSums &S) {
    return gpu::awaitProducts(B, S.Pending, In);
  }
  ValueList emit(const ir::TransposePairs &S);

  // Accesses with a predicate for each lane: EmitAccesses.cpp.
  llvm::Type *memoryType(DType Type, size_t Lanes);
  Value *address(unsigned Buffer, const Expr &At, DType Type);
  Value *extractShifted(Value *Address, Value *Low, Value *High,
                        llvm::Type *Type);
  bool isUniform(const ir::Access &A) const;
  Value *allLanes(const ir::Access &A);
  Value *someLane(const ir::Access &A);
  bool mayOverread(const ir::Access &A) const;
  std::pair<Value *, Value *> accessConditions(const ir::Access &A,
                                               bool Shifted, bool Overreads);
  void emitRareCases(ArrayRef<Value *> Cases,
                     llvm::MutableArrayRef<Value *> Results,
                     llvm::function_ref<ValueList(size_t)> Body);
  Value *load(const ir::Access &A, DType Type, Value *Address);
  Value *loadLanes(const ir::Access &A, DType Type, Value *Address,
                   std::optional<Expr> Count = {});
  /// Consecutive loads, and consecutive copies, share their branches.
  void emitLoads(ArrayRef<ir::StepId> Which);
  void emitCopies(ArrayRef<ir::StepId> Which);
  void emit(const ir::Prefetch &S);
  Value *storedVector(const ir::Store &S);
  void emit(const ir::Store &S);

  // EmitAtomics.cpp.
  void emitAtomicExtreme(Value *Address, Value *Update, bool Least);
  void emitAtomicProduct(Value *Address, Value *Factor, DType Type);
  void emitAtomicSum(Value *Address, ArrayRef<Value *> Terms);
  void emitAtomic(const ir::Store &S, Value *Address,
                  ArrayRef<Value *> Updates);
};
} // namespace weft

#endif // WEFT_LIB_NVPTXGEN_KERNELEMITTER_H
