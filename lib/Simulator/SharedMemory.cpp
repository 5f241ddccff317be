//===- SharedMemory.cpp - A simulated block's shared memory ---------------===//
#include "SharedMemory.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/Alignment.h"

using namespace weft::sim;
using Hazard = SharedMemory::Hazard;

constexpr Hazard Unawaited = {"touches data whose arrival nobody has awaited"};
constexpr Hazard OnMBarrier = {"touches an mbarrier or a box"};

void SharedMemory::reset(uint32_t Bytes) {
  constexpr llvm::Align Alignment = llvm::Align::Constant<1024>();
  Cells.assign(Bytes, Cell());
  Storage.resize(Bytes + Alignment.value());
  Data = reinterpret_cast<char *>(llvm::alignAddr(Storage.data(), Alignment));
}

Hazard SharedMemory::read(const Observer &Who, ByteRange Bytes) {
  for (uint64_t Byte = Bytes.start(); Byte < Bytes.end(); ++Byte) {
    Cell &C = Cells[Byte];
    if (C.Written == Never)
      return {"reads what nobody has written"};
    if (C.Written >= Reserved)
      return C.Written == InFlight ? Unawaited : OnMBarrier;
    if (C.Written >= Who.Horizon && C.Writer != Who.Thread &&
        !Who.Known.contains(Byte))
      return {"races with a write", C.Writer};
    bool Alone = C.Read < Who.Horizon || C.Reader == Who.Thread;
    C.Reader = Alone ? Who.Thread : Several;
    C.Read = std::max(C.Read, Who.Epoch);
  }
  return {};
}

Hazard SharedMemory::checkWrite(const Observer &Who, const Cell &C) {
  if (C.Written >= Reserved)
    return C.Written == InFlight ? Unawaited : OnMBarrier;
  if (C.Written >= Who.Horizon && C.Writer != Who.Thread)
    return {"races with a write", C.Writer};
  if (C.Read >= Who.Horizon && C.Reader != Who.Thread)
    return {"races with an earlier access",
            C.Reader == Several ? -1 : C.Reader};
  return {};
}

Hazard SharedMemory::write(Observer &Who, ByteRange Bytes, const char *Value) {
  bool Same = std::equal(Data + Bytes.start(), Data + Bytes.end(), Value);
  bool Repeats = false;
  for (Cell &C : cells(Bytes)) {
    if (Same && C.Written >= Who.Horizon && C.Written < Reserved) {
      // Repeating a write is harmless, but then nobody may change the byte.
      if (C.Writer != Who.Thread) {
        Repeats = true;
        C.Read = std::max(C.Read, Who.Epoch);
        C.Reader = Several;
      }
      continue;
    }
    if (Hazard H = checkWrite(Who, C))
      return H;
    C.Written = Who.Epoch;
    C.Writer = Who.Thread;
  }
  if (Repeats)
    Who.Known.insert(Bytes);
  std::copy_n(Value, Bytes.size(), Data + Bytes.start());
  return {};
}

Hazard SharedMemory::startWrite(const Observer *Who, ByteRange Bytes,
                                const char *Value) {
  bool Same = std::equal(Data + Bytes.start(), Data + Bytes.end(), Value);
  for (Cell &C : cells(Bytes)) {
    if (Same && Who && C.Written >= Who->Horizon && C.Written != Reserved)
      continue;
    // Blocks share no epochs. A sender that comes too early is caught by the
    // reader, who then finds the bytes in flight.
    if (Hazard H = checkWrite(Who ? *Who : Observer{.Horizon = Reserved}, C))
      return H;
    C.Written = InFlight;
  }
  std::copy_n(Value, Bytes.size(), Data + Bytes.start());
  return {};
}

void SharedMemory::finishWrite(Observer &Who, ByteRange Bytes) {
  bool First = true;
  for (Cell &C : cells(Bytes)) {
    if (C.Written != InFlight) {
      First = false;
      continue;
    }
    C.Written = Who.Epoch;
    C.Writer = Who.Thread;
  }
  if (!First)
    Who.Known.insert(Bytes);
}

Hazard SharedMemory::reserve(uint32_t Horizon, ByteRange Bytes) {
  for (Cell &C : cells(Bytes)) {
    if (std::max(C.Written, C.Read) >= Horizon)
      return {"takes over memory that no fence and barrier have freed"};
    C.Written = Reserved;
  }
  return {};
}

void SharedMemory::release(ByteRange Bytes) {
  llvm::fill(cells(Bytes), Cell());
}
