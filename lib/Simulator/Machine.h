//===- Machine.h - The simulated GPU --------------------------------------===//
// A kernel becomes a host function for one thread, which calls the machine for
// each primitive and each access to global or shared memory. The machine runs
// one cluster at a time, and gives a thread its own fiber only when it waits.
#ifndef WEFT_LIB_SIMULATOR_MACHINE_H
#define WEFT_LIB_SIMULATOR_MACHINE_H

#include "weft/Device/Device.h"
#include "weft/Device/HostCode.h"

namespace weft::sim {
struct Thread;
using ThreadFunction = void(Thread *Self, const uint64_t *Arguments);

/// An instruction of the kernel. It is passed as one i64.
struct Site {
  static constexpr uint16_t AnyArgument = 0xffff;
  uint32_t Index = 0;
  /// The parameter from which a global address derives.
  uint16_t Argument = AnyArgument;
  uint8_t Bytes = 0, Alignment = 1;
};

/// The functions that give the GPU's operations their meaning. Each takes the
/// Thread, the Site and then the operands, and is named after its intrinsic
/// (without "llvm."), its PTX instruction or its kind of access. Several
/// results come back in memory, whose address precedes the operands. Assembly
/// that updates registers in place gets its operands as an array of words, and
/// then the numbers of its results and its operands.
ArrayRef<Import> operations();
/// The same for approximations and conversions, which take just the operands.
ArrayRef<Import> arithmetic();
/// A sum whose operands and result are flushed to zero if they are subnormal.
float addFlushed(float X, float Y);

constexpr llvm::StringLiteral EntryName = "weft.thread";
/// Turns the kernel in \p M into the ThreadFunction EntryName.
Error retarget(llvm::Module &M);

} // namespace weft::sim

#endif // WEFT_LIB_SIMULATOR_MACHINE_H
