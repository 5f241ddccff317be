//===- weft/NVPTXGen/Primitives.h - The GPU's own operations --------------===//
// Kernels reach the hardware only through these, and the simulator gives each a
// meaning. None of them adds a basic block.
#ifndef WEFT_NVPTXGEN_PRIMITIVES_H
#define WEFT_NVPTXGEN_PRIMITIVES_H

#include "weft/KernelIR/LaunchPlan.h"
#include "llvm/IR/IRBuilder.h"
#include <variant>

namespace weft::gpu {
using Builder = llvm::IRBuilder<>;
using llvm::Value;

constexpr unsigned GlobalSpace = 1, SharedSpace = 3;

/// Declares a kernel. \p MinBlocks, unless 0, is how many blocks must fit on a
/// multiprocessor, which caps the registers. Its tensor maps follow the
/// \p Parameters.
llvm::Function *createKernel(llvm::Module &M, const KernelInfo &Info,
                             ArrayRef<llvm::Type *> Parameters,
                             unsigned MinBlocks);

/// All i32. A block's rank in its cluster is blockId() % KernelInfo::Cluster.
Value *threadId(Builder &B);
Value *blockId(Builder &B);
/// The thread's warp, which must be whole. It passes through a shuffle, so that
/// the driver's compiler can keep what follows from it in uniform registers.
Value *warpId(Builder &B);
/// The block's dynamic shared memory, aligned to 128 bytes, or as boxes
/// need if the kernel has tensor maps.
Value *sharedMemory(Builder &B);
void barrier(Builder &B);
void syncWarp(Builder &B);

/// Exchanges among all 32 lanes of a warp, of a scalar of up to 64 bits. Below
/// \p Distance, shuffleUp gives a lane its own value.
Value *shuffleXor(Builder &B, Value *V, unsigned Mask);
Value *shuffleUp(Builder &B, Value *V, unsigned Distance);

/// Whether the i1 \p Holds in any of a warp's 32 lanes.
Value *anyLane(Builder &B, Value *Holds);
/// The same among the lanes that happen to run together, which may be just one.
Value *anyActiveLane(Builder &B, Value *Holds);

/// prmt: each digit of \p Selector picks one of the eight bytes of two i32.
Value *permute(Builder &B, Value *Low, Value *High, unsigned Selector);
/// A vector of \p Lanes, or the only one.
Value *vectorOf(Builder &B, ArrayRef<Value *> Lanes);
/// The i32 number \p Index of \p Vector, which is a whole number of them long.
Value *wordOf(Builder &B, Value *Vector, unsigned Index);

/// The result of PTX that has no effect, and that the simulator knows.
Value *computeInAssembly(Builder &B, llvm::Type *Result, StringRef Text,
                         StringRef Constraints,
                         ArrayRef<Value *> Operands = {});

/// Runs a matrix instruction, and gives the four new \p Sums. The \p Words are
/// those of two rows of the left tile, and then those of a column of the right.
SmallVector<Value *, 3> multiplyTiles(Builder &B, DType Element,
                                      ArrayRef<Value *> Words,
                                      ArrayRef<Value *> Sums);
/// ldmatrix, which gives a vector of four i32.
Value *loadTiles(Builder &B, Value *Shared, bool Transposed);

/// Loads four aligned i32 that will not be read again, so that they displace
/// nothing in L1 and are the first to leave L2. With \p FetchesAround, L2 gets
/// their whole 256 bytes.
Value *loadOnce(Builder &B, Value *Global, bool FetchesAround);
/// Starts bringing an address to L2. This reads nothing, so it cannot race.
void prefetch(Builder &B, Value *Global);
/// Adds to one f32, or to each of four aligned ones, atomically. Subnormal
/// operands and sums are flushed to zero.
void add(Builder &B, Value *Global, ArrayRef<Value *> Terms);
/// The same, and returns the old elements.
SmallVector<Value *, 3> fetchAndAdd(Builder &B, Value *Global,
                                    ArrayRef<Value *> Terms);

/// Copies 4, 8 or 16 aligned bytes, which are zeros unless \p Reads. They
/// arrive when the issuing thread has committed their group and waited until at
/// most \p Pending groups are left.
void copyAsync(Builder &B, Value *Shared, Value *Global, unsigned Bytes,
               Value *Reads);
void commitCopies(Builder &B);
void awaitCopies(Builder &B, unsigned Pending);

/// The two halves of a barrier over all threads of the cluster. A relaxed
/// arrival orders no memory access except initMBarrier().
void clusterArrive(Builder &B, bool Relaxed);
void clusterWait(Builder &B);

/// An mbarrier is 8 bytes of shared memory that count arriving data.
/// One thread initialises it before a cluster barrier, and in each round one
/// thread says how many bytes to expect, before or after they arrive.
/// A round also ends after so many \p Arrivals, of which that is one.
void initMBarrier(Builder &B, Value *MBarrier, unsigned Arrivals = 1);
void arrive(Builder &B, Value *MBarrier);
void expectBytes(Builder &B, Value *MBarrier, unsigned Bytes);
/// Stores an i32 or i64 at \p Shared in block \p Rank, and counts it in that
/// block's \p MBarrier.
void send(Builder &B, Value *V, Value *Shared, Value *MBarrier, Value *Rank);
/// Waits for the round whose number has the i32 \p Parity.
void awaitMBarrier(Builder &B, Value *MBarrier, Value *Parity,
                   bool FromOtherBlocks = true);

/// True in one lane of the warp, all of which must ask.
Value *electLane(Builder &B);
/// Starts copying the box at the three i32 \p Corner of the kernel's tensor map
/// \p Map, and counts its bytes in \p MBarrier.
void copyBox(Builder &B, Value *Shared, unsigned Map, ArrayRef<Value *> Corner,
             Value *MBarrier);
/// Orders this thread's accesses to shared memory before the boxes that any
/// thread copies after the next barrier.
void fenceBoxes(Builder &B);

/// The part of a staged tile that one instruction reads.
struct TileSlice {
  Value *Start; ///< In shared memory.
  unsigned Offset, SlabBytes;
  bool Transposed;
};
/// A warpgroup opens a group of instructions, starts them, commits the group,
/// and waits until at most \p Pending are left. Only the next instruction may
/// take their sums until those have passed through that wait.
void openProducts(Builder &B);
/// The left operand is a slice or four words. Unless \p Adds, the \p Sums count
/// as 0.
SmallVector<Value *, 3>
startProduct(Builder &B, DType Element,
             const std::variant<TileSlice, ArrayRef<Value *>> &Left,
             const TileSlice &Right, ArrayRef<Value *> Sums, bool Adds);
void commitProducts(Builder &B);
SmallVector<Value *, 3> awaitProducts(Builder &B, unsigned Pending,
                                      ArrayRef<Value *> Sums);

/// Lets the next kernel of the stream start, and waits until the previous one
/// has ended and its writes are visible.
void releaseNextKernel(Builder &B);
void awaitPreviousKernel(Builder &B);

/// Ends the kernel, and its CUDA context, with a fault. The host still sees
/// what this thread has written.
void trap(Builder &B);
} // namespace weft::gpu

#endif // WEFT_NVPTXGEN_PRIMITIVES_H
