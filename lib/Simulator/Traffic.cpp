//===- Traffic.cpp - Counting a simulated warp's accesses -----------------===//
#include "Traffic.h"
#include "llvm/ADT/DenseMap.h"

using namespace weft;
using namespace weft::sim;

constexpr unsigned BankBytes = 4, Banks = 32;

void Traffic::drain(Counters &Count) {
  llvm::DenseMap<std::tuple<uint32_t, KindTy, uint8_t>, uint32_t> Visits;
  for (Access &A : Log)
    A.Turn = Visits[{A.Site, A.Kind, A.Lane}]++;

  // Shared memory serves wide accesses to a half or a quarter of a warp at
  // once.
  auto Request = [](const Access &A) {
    unsigned Part =
        A.Kind == Shared ? A.Lane * A.Bytes / (Banks * BankBytes) : 0;
    return std::tuple(A.Site, A.Kind, A.Turn, Part);
  };
  llvm::sort(Log, [&](const Access &A, const Access &B) {
    return std::pair(Request(A), A.Address) < std::pair(Request(B), B.Address);
  });

  for (size_t I = 0; I < Log.size();) {
    const Access &First = Log[I];
    unsigned Unit = First.Kind == Shared ? BankBytes : Target::SectorBytes;
    uint64_t Bytes = 0, Units = 0, Next = 0;
    std::array<unsigned, Banks> Passes = {};
    for (; I < Log.size() && Request(Log[I]) == Request(First); ++I) {
      Bytes += Log[I].Bytes;
      for (Next = std::max(Next, Log[I].Address / Unit);
           Next * Unit < Log[I].Address + Log[I].Bytes; ++Next, ++Units)
        ++Passes[Next % Banks];
    }
    if (First.Kind == Shared) {
      Count.BankConflicts += *llvm::max_element(Passes) - 1;
      continue;
    }
    bool Read = First.Kind == GlobalRead;
    (Read ? Count.BytesRead : Count.BytesWritten) += Bytes;
    (Read ? Count.SectorsRead : Count.SectorsWritten) += Units;
  }
  Log.clear();
}
