//===- weft/KernelIR/Passes.h - Rewrites of a kernel's steps --------------===//
// Each pass returns what it has changed in a few words, or nothing.
#ifndef WEFT_KERNELIR_PASSES_H
#define WEFT_KERNELIR_PASSES_H

#include "weft/KernelIR/Kernel.h"

namespace weft::ir {
/// Runs the passes that \p K does not disable, and verifies the result.
Error runPasses(Kernel &K);

/// Moves invariant steps out of loops, and small loads ahead of the first wait.
/// ptxas does neither. Both cost registers, and so have a budget.
std::string hoist(Part &P, const Kernel &K);

/// Lets a warp skip the iterations in which a mask excludes all its scores from
/// a weighted sum of exponentials. It then loads only what the mask needs.
std::string skipMasked(Part &P, const Kernel &K);

/// Moves the loads of streamed buffers to the start of their loop or kernel.
std::string hoistStreams(Part &P, const Kernel &K);

/// Does the same for the first iteration of a loop that streams.
std::string rotateStreams(Part &P, const Kernel &K);

/// Keeps those loads first, and starts those of settled buffers before the
/// previous kernel has ended.
std::string pinStreams(Part &P, const Kernel &K);

/// Gives a stretch with many bounds checks a second version without them, for
/// the tiles that are away from the tensors' edges.
std::string versionInteriors(Part &P, const Kernel &K);

/// Merges accesses to consecutive elements into the widest vectors that their
/// alignment allows. An Extract step takes the place of each load.
std::string vectorize(Part &P, const Kernel &K);

/// Starts the copies and global loads of each stretch before its other steps,
/// so that their latencies overlap.
std::string issueLoads(Part &P, const Kernel &K);

/// Puts single 16-bit loads that outlast a loop into registers in pairs.
std::string packRegisters(Part &P, const Kernel &K);

// The rules that the cost model must know, to predict these passes.

/// Whether 16 bytes that are aligned only to \p AlignedBytes are cut out of two
/// aligned vectors. \p Elements are those of the tensor that is read, and
/// \p MostElements those of the kernel's largest.
bool shiftsVector(unsigned ElementBytes, unsigned AlignedBytes,
                  int64_t Elements, int64_t MostElements);
/// Whether stores that combine by \p Atomic can move a whole vector.
bool storesVectors(Combiner Atomic, DType Element, bool AddsVectors);

/// Whether this number of scalar \p Loads from one tensor are packed in pairs.
bool packsInPairs(unsigned ElementBytes, size_t Loads);
} // namespace weft::ir

#endif // WEFT_KERNELIR_PASSES_H
