//===- weft/Target/Target.h - What a GPU offers ---------------------------===//
#ifndef WEFT_TARGET_TARGET_H
#define WEFT_TARGET_TARGET_H

#include "weft/Support/Error.h"

namespace weft {
/// What a whole card sustains in a nanosecond. For bytes that is GB/s.
struct Rates {
  unsigned DRAMBytes, CacheBytes, WarpInstructions;

  /// Derives the rates from a data sheet. The shares of the peaks that kernels
  /// reach are those of a Hopper card.
  static constexpr Rates estimate(unsigned Multiprocessors, unsigned MHz,
                                  double PeakDRAMBytes) {
    constexpr double DRAMShare = 0.8857, CacheBytesPerCycle = 36.2,
                     InstructionsPerCycle = 3.8;
    double Cycles = Multiprocessors * (MHz / 1e3);
    return {unsigned(DRAMShare * PeakDRAMBytes) + 1,
            unsigned(CacheBytesPerCycle * Cycles) + 1,
            unsigned(InstructionsPerCycle * Cycles) + 1};
  }
  /// Reads the JSON object that `weft-bench --calibrate` writes.
  static Expected<Rates> parse(llvm::StringRef Text);
};

struct Target {
  unsigned SM = 90; ///< Compute capability, times ten.
  unsigned Multiprocessors = 132;
  unsigned MaxCluster = 16; ///< 1 without clusters.
  unsigned ThreadsPerSM = 2048;
  unsigned BlocksPerSM = 32;
  /// A block can have all of this but the 1 KB that the driver reserves.
  unsigned SharedPerSM = 228 * 1024;
  /// Whether a kernel can start before the one ahead of it has ended.
  bool EarlyLaunch = true;
  Rates Card = Rates::estimate(132, 1980, 4814);
  /// The multiprocessors that share those rates. A green context has fewer to
  /// itself.
  unsigned CardMultiprocessors = Multiprocessors;

  static constexpr unsigned WarpSize = 32;
  static constexpr unsigned MaxBlock = 1024;
  static constexpr unsigned RegistersPerSM = 65536;
  static constexpr unsigned VectorBytes = 16, SectorBytes = 32;

  /// One multiprocessor's share of one of the card's rates, in a microsecond.
  double share(unsigned Rate) const { return 1e3 * Rate / CardMultiprocessors; }
  /// Whether it adds four f32 atomically at once. That needs PTX 8.1, as
  /// clusters do.
  bool addsVectors() const { return MaxCluster > 1; }
  /// Whether it computes in f64 as fast as it compares and selects integers.
  bool hasFastDoubles() const { return SM == 80 || SM == 90 || SM == 100; }
  /// The multiply-adds of 16-bit floats that a multiprocessor's tensor cores
  /// finish in the time in which it issues one instruction.
  double tensorRate() const {
    return SM == 90 ? 512 : SM == 80 ? 256 : SM / 10 == 10 ? 1024 : 128;
  }
  /// What Weft's staged instructions can have of that. Only wgmma has it all.
  double stagedRate() const {
    return SM == 90 ? tensorRate() : 0.8 * std::min(tensorRate(), 384.0);
  }
  /// The shared memory that each of so many resident \p Blocks can have.
  unsigned sharedPerBlock(unsigned Blocks = 1) const {
    return SharedPerSM / Blocks - 1024;
  }
  /// The usual card of an architecture such as "sm_90".
  static Expected<Target> get(llvm::StringRef Architecture);
};
} // namespace weft

#endif // WEFT_TARGET_TARGET_H
