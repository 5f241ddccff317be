//===- weft/NVPTXGen/Primitives.h - The GPU's own operations --------------===//
// Kernels reach the hardware only through these, and the simulator gives each a
// meaning. None of them adds a basic block.
#ifndef WEFT_NVPTXGEN_PRIMITIVES_H
#define WEFT_NVPTXGEN_PRIMITIVES_H

#include "weft/KernelIR/LaunchPlan.h"
#include "llvm/IR/IRBuilder.h"

namespace weft::gpu {
using Builder = llvm::IRBuilder<>;
using llvm::Value;

constexpr unsigned GlobalSpace = 1, SharedSpace = 3;

/// Declares a kernel. \p MinBlocks, unless 0, is how many blocks must fit on a
/// multiprocessor, which caps the registers.
llvm::Function *createKernel(llvm::Module &M, const KernelInfo &Info,
                             ArrayRef<llvm::Type *> Parameters,
                             unsigned MinBlocks);

/// All i32. A block's rank in its cluster is blockId() % KernelInfo::Cluster.
Value *threadId(Builder &B);
Value *blockId(Builder &B);
/// The block's dynamic shared memory, aligned to 128 bytes.
Value *sharedMemory(Builder &B);
void barrier(Builder &B);

/// Exchanges among all 32 lanes of a warp, of a scalar of up to 64 bits. Below
/// \p Distance, shuffleUp gives a lane its own value.
Value *shuffleXor(Builder &B, Value *V, unsigned Mask);
Value *shuffleUp(Builder &B, Value *V, unsigned Distance);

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
void initMBarrier(Builder &B, Value *MBarrier);
void expectBytes(Builder &B, Value *MBarrier, unsigned Bytes);
/// Stores an i32 or i64 at \p Shared in block \p Rank, and counts it in that
/// block's \p MBarrier.
void send(Builder &B, Value *V, Value *Shared, Value *MBarrier, Value *Rank);
/// Waits for the round whose number has the i32 \p Parity.
void awaitMBarrier(Builder &B, Value *MBarrier, Value *Parity);

/// Lets the next kernel of the stream start, and waits until the previous one
/// has ended and its writes are visible.
void releaseNextKernel(Builder &B);
void awaitPreviousKernel(Builder &B);

/// Ends the kernel, and its CUDA context, with a fault. The host still sees
/// what this thread has written.
void trap(Builder &B);
} // namespace weft::gpu

#endif // WEFT_NVPTXGEN_PRIMITIVES_H
