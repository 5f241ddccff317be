//===- Traffic.h - Counting a simulated warp's accesses -------------------===//
#ifndef WEFT_LIB_SIMULATOR_TRAFFIC_H
#define WEFT_LIB_SIMULATOR_TRAFFIC_H

#include "Machine.h"

namespace weft::sim {
/// Lanes run one after another, so their accesses are logged, and later grouped
/// into the instructions that a warp would have issued.
class Traffic {
public:
  enum KindTy : uint8_t { GlobalRead, GlobalWrite, Shared };

  void record(KindTy Kind, Site Where, unsigned Lane, uint64_t Address) {
    Log.push_back({Address, Where.Index, 0, Kind, uint8_t(Lane), Where.Bytes});
  }
  /// Counts and forgets the accesses, when all lanes are at the same place.
  void drain(Counters &Count);
  void clear() { Log.clear(); }

private:
  struct Access {
    uint64_t Address;
    uint32_t Site;
    uint32_t Turn; ///< How often the lane had been at this site before.
    KindTy Kind;
    uint8_t Lane, Bytes;
  };
  std::vector<Access> Log;
};
} // namespace weft::sim

#endif // WEFT_LIB_SIMULATOR_TRAFFIC_H
