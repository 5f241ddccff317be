//===- weft/Target/Target.h - What a GPU offers ---------------------------===//
#ifndef WEFT_TARGET_TARGET_H
#define WEFT_TARGET_TARGET_H

#include "weft/Support/Error.h"

namespace weft {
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

  static constexpr unsigned WarpSize = 32;
  static constexpr unsigned MaxBlock = 1024;
  static constexpr unsigned RegistersPerSM = 65536;
  static constexpr unsigned VectorBytes = 16, SectorBytes = 32;
  /// From so many 16-bit loads of a tensor on, a loop holds them in pairs.
  static constexpr unsigned MinPackedLoads = 24;

  unsigned sharedPerBlock() const { return SharedPerSM - 1024; }
  /// The usual card of an architecture such as "sm_90".
  static Expected<Target> get(llvm::StringRef Architecture);
};
} // namespace weft

#endif // WEFT_TARGET_TARGET_H
