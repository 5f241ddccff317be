//===- TensorCores.cpp - Matrix instructions and their boxes --------------===//
// Boxes arrive and instructions end at once here. What is checked is that the
// kernel has waited for them.
#include "MachineState.h"
#include <cmath>

using namespace weft;
using namespace weft::sim;
using Tile = MatrixInstruction;

/// The elements of a register, and those of a slice of the depth.
template <DType Type> constexpr unsigned InWord = Type == DType::I8 ? 4 : 2;
template <DType Type> constexpr unsigned InSlice = 8 * InWord<Type>;

template <DType Type> static float elementOf(uint32_t Word, unsigned I) {
  return Type == DType::I8 ? int8_t(Word >> 8 * I)
                           : decodeFloat(uint16_t(Word >> 16 * I), Type);
}

/// Puts this lane's two registers of one row of a tile into \p Row.
template <DType Type>
static void putRow(const Thread &T, float *Row, uint32_t Near, uint32_t Far) {
  Row += T.lane() % 4 * InWord<Type>;
  for (unsigned I = 0; I < InWord<Type>; ++I) {
    Row[I] = elementOf<Type>(Near, I);
    Row[I + InSlice<Type> / 2] = elementOf<Type>(Far, I);
  }
}

/// Takes and gives the bits of a sum.
template <DType Type>
static uint32_t addProducts(uint32_t Sum, const float *Left,
                            const float *Right) {
  double Total = Type == DType::I8 ? 0 : llvm::bit_cast<float>(Sum);
  for (unsigned K = 0; K < InSlice<Type>; ++K)
    Total += double(Left[K]) * Right[K];
  return Type == DType::I8   ? Sum + int32_t(Total)
         : std::isnan(Total) ? INT32_MAX
                             : llvm::bit_cast<uint32_t>(float(Total));
}

/// The registers hold what the PTX manual gives for mma.m16n8k16, or for
/// m16n8k32 on i8.
template <DType Type, typename SumTy = float>
static void multiplyTiles(Thread &T, Site Where, uint32_t *Results, uint32_t A0,
                          uint32_t A1, uint32_t A2, uint32_t A3, uint32_t B0,
                          uint32_t B1, SumTy C0, SumTy C1, SumTy C2, SumTy C3) {
  Warp &W = T.warp();
  if (W.Shuffle.Size < WarpSize)
    fail(T, "a matrix instruction runs in part of a warp");
  auto &Left = W.Left[W.Turn];
  auto &Right = W.Right[W.Turn];
  unsigned Group = T.lane() / 4, First = T.lane() % 4 * 2;
  putRow<Type>(T, Left[Group], A0, A2);
  putRow<Type>(T, Left[Group + 8], A1, A3);
  putRow<Type>(T, Right[Group], B0, B1);
  syncWarp(T, Where);
  for (auto [I, Sum] : llvm::enumerate(std::array{C0, C1, C2, C3}))
    Results[I] =
        addProducts<Type>(llvm::bit_cast<uint32_t>(Sum),
                          Left[Group + I / 2 * 8], Right[First + I % 2]);
}

/// m16n8k16 on i8 has the first half of the depth.
static void multiplyShortTiles(Thread &T, Site Where, uint32_t *Results,
                               uint32_t A0, uint32_t A1, uint32_t B0,
                               uint32_t C0, uint32_t C1, uint32_t C2,
                               uint32_t C3) {
  multiplyTiles<DType::I8>(T, Where, Results, A0, A1, 0, 0, B0, 0, C0, C1, C2,
                           C3);
}

//===----------------------------------------------------------------------===//
// Boxes
//===----------------------------------------------------------------------===//

/// The hardware moves each vector of a line by the number of the line.
static uint32_t swizzle(uint32_t Offset) {
  return Offset ^ (Offset >> 3 & 0x70);
}

static void electLane(Thread &T, Site Where, uint32_t *Results) {
  syncWarp(T, Where);
  Results[0] = 0;
  Results[1] = T.lane() == 0;
}

/// Fails on a map or a corner that the driver or the hardware would refuse.
static void checkBox(Thread &T, const TensorMap &Map, int32_t Along) {
  bool Valid = Map.Address % Target::VectorBytes == 0 &&
               Map.Lines - 1 < Tile::MaxStaged &&
               Along * Map.ElementBytes % Target::VectorBytes == 0;
  for (uint64_t Extent : Map.Extents)
    Valid &= Extent - 1 <= UINT32_MAX;
  for (uint64_t Stride : Map.Strides)
    Valid &= Stride % Target::VectorBytes == 0 && Stride >> 40 == 0;
  if (!Valid)
    fail(T, "a box is misaligned, or its tensor map is out of range");
}

static void checkUnread(Thread &T, const BoxLines &Lines, ByteRange Bytes) {
  for (auto [Read, Awaited, Passed] : llvm::zip_equal(
           Lines.LastReaders, T.Staged.KnownEnded, T.Home->EndedByAll))
    if (Read > std::max(Awaited, Passed))
      check(T, Bytes, {"overwrites a box that an instruction may still read"});
}

void sim::reclaimBox(Thread &T, ByteRange Bytes) {
  uint32_t Which = Bytes.start() / Tile::BlockBytes;
  if (Which >= T.Home->Boxes.size() || !T.Home->Boxes[Which].Counter)
    return;
  BoxLines &Lines = T.Home->Boxes[Which];
  if (T.Staged.AwaitedRounds.lookup(Lines.Counter) <= Lines.Round)
    check(T, Bytes, {"overwrites a box whose arrival it has not awaited"});
  checkUnread(T, Lines, Bytes);
  Lines = {};
  uint64_t Begin = Which * Tile::BlockBytes;
  T.Home->Memory.release({Begin, Begin + Tile::BlockBytes});
}

static void fenceBoxes(Thread &T) { ++T.Home->Fences; }

void sim::passBoxesOn(Thread &T) {
  Block &Home = *T.Home;
  if (std::exchange(Home.Fences, 0) == Home.Barrier.Size)
    Home.BoxHorizon = T.View.Epoch + 1;
  const Thread *First = &T - T.View.Thread;
  for (size_t Warp = 0; Warp < Home.Warps.size(); ++Warp)
    Home.EndedByAll[Warp] = First[Warp * WarpSize].Staged.Ended;
}

static void copyBox(Thread &T, Site Where, uint32_t Address,
                    const TensorMap &Map, int32_t Along, int32_t Across,
                    int32_t Rest, uint32_t MBarrierAddress) {
  checkBox(T, Map, Along);
  MBarrier &Counter = findMBarrier(T, *T.Home, MBarrierAddress);
  for (unsigned Line = 0; Line < Map.Lines; Line += 8) {
    ByteRange Bytes =
        shortRange(T, Address + Line * Tile::LineBytes, Tile::BlockBytes);
    BoxLines &Lines = T.Home->Boxes[Bytes.start() / Tile::BlockBytes];
    checkUnread(T, Lines, Bytes);
    if (!std::exchange(Lines.Counter, &Counter))
      check(T, Bytes, T.Home->Memory.reserve(T.Home->BoxHorizon, Bytes));
    Lines.Round = Counter.Round;
  }

  Where.Argument = &Map.Address - T.Owner->Launch->Arguments.data();
  Where.Bytes = Where.Alignment = Map.ElementBytes;
  uint32_t To = shortRange(T, Address, Tile::BlockBytes).start();
  for (uint64_t Line = Across; Line != Across + Map.Lines; ++Line)
    for (uint64_t I = Along; I != Along + Tile::LineBytes / Map.ElementBytes;
         ++I, To += Map.ElementBytes) {
      char *Element = T.Home->Memory.data() + swizzle(To);
      std::memset(Element, 0, Map.ElementBytes);
      if (I >= Map.Extents[0] || Line >= Map.Extents[1] ||
          uint64_t(Rest) >= Map.Extents[2])
        continue;
      uint64_t From = Map.Address + I * Map.ElementBytes +
                      Line * Map.Strides[0] + Rest * Map.Strides[1];
      checkGlobal(T, Where, From, /*Writes=*/false);
      if (Counters *Count = T.Owner->Launch->Count) {
        Count->BytesRead += Map.ElementBytes;
        Count->SectorsRead +=
            I == uint64_t(Along) || From % Target::SectorBytes == 0;
      }
      std::memcpy(Element, reinterpret_cast<char *>(From), Map.ElementBytes);
    }
  countBytes(T, Counter, Map.Lines * Tile::LineBytes);
}

/// Reads a slice of the row or column \p Index of the tile that has
/// this \p Descriptor.
template <DType Type>
static void readTile(Thread &T, uint64_t Descriptor, bool Transposed,
                     unsigned Index, float *Elements) {
  constexpr unsigned Field = 0x3fff, Line = Tile::LineBytes;
  auto Base = reinterpret_cast<uintptr_t>(T.Home->Memory.data());
  uint32_t Start = ((Descriptor - (Base >> 4)) & Field) << 4,
           Slab = (Descriptor >> 16 & Field) << 4,
           Eight = (Descriptor >> 32 & Field) << 4;
  if (Descriptor >> 46 != 1 << 16)
    fail(T, "a matrix descriptor lacks the swizzle of 128 bytes");
  for (unsigned K = 0; K < Tile::SliceBytes / 2; ++K) {
    uint32_t At =
        Start + (Transposed ? 2 * Index / Line * Slab + 2 * Index % Line +
                                  K / 8 * Eight + K % 8 * Line
                            : Index / 8 * Eight + Index % 8 * Line + 2 * K);
    if (K % 8 == 0) {
      size_t Which = At / Tile::BlockBytes;
      if (Which >= T.Home->Boxes.size() || !T.Home->Boxes[Which].Counter)
        check(T, {At, At + 2}, {"reads what no box has written"});
      BoxLines &Lines = T.Home->Boxes[Which];
      if (T.Staged.AwaitedRounds.lookup(Lines.Counter) <= Lines.Round)
        check(T, {At, At + 2},
              {"reads a box whose arrival it has not awaited"});
      Lines.LastReaders[T.View.Thread / WarpSize] = T.Staged.Committed + 1;
    }
    uint16_t Bits;
    std::memcpy(&Bits, T.Home->Memory.data() + swizzle(At), sizeof(Bits));
    for (unsigned I = 0; I < InWord<Type> / 2; ++I)
      *Elements++ = elementOf<Type>(Bits, I);
  }
}

//===----------------------------------------------------------------------===//
// Staged instructions
//===----------------------------------------------------------------------===//

/// A sum that is not ready is a NaN that holds its place in Running.
constexpr uint32_t Placeholder = 0x7fd00000, PlaceMask = 0xfffff;

static std::pair<uint32_t, uint32_t> *findRunning(Thread &T, uint32_t Bits) {
  if ((Bits & ~PlaceMask) != Placeholder ||
      (Bits & PlaceMask) >= T.Staged.Running.size())
    return nullptr;
  return &T.Staged.Running[Bits & PlaceMask];
}

static void openProducts(Thread &T, Site Where) {
  syncWarp(T, Where);
  T.Staged.IsOpen = true;
}

template <DType Type>
static void startProduct(Thread &T, Site Where, uint32_t *Results,
                         const uint64_t *Operands, uint32_t Count,
                         uint32_t All) {
  if (!T.Staged.IsOpen || T.Owner->Info->Block % (4 * WarpSize))
    fail(T,
         "a staged instruction has no fence before it, or no whole warpgroup");
  ArrayRef Others(Operands + Count, Operands + All);
  bool LeftIsShared = Others.size() == 5;
  auto &Left = T.warp().Left[T.warp().Turn];
  unsigned Group = T.lane() / 4;
  for (unsigned Half : {0, 1})
    if (float *Row = Left[Group + 8 * Half]; LeftIsShared)
      readTile<Type>(T, Others[0], Others[3],
                     T.View.Thread / WarpSize % 4 * 16 + Group + 8 * Half, Row);
    else
      putRow<Type>(T, Row, Others[Half], Others[Half + 2]);
  syncWarp(T, Where);

  uint64_t Descriptor = Others[LeftIsShared ? 1 : 4];
  bool Adds = Others[LeftIsShared ? 2 : 5];
  float Right[2][InSlice<Type>];
  for (unsigned I = 0; I < Count; ++I) {
    if (I % 4 < 2)
      readTile<Type>(T, Descriptor, Others.back(),
                     I / 4 * 8 + T.lane() % 4 * 2 + I % 2, Right[I % 2]);
    auto *Sum = Adds ? findRunning(T, Operands[I]) : nullptr;
    if (!Sum)
      Sum = &T.Staged.Running.emplace_back(Adds ? Operands[I] : 0, 0);
    *Sum = {addProducts<Type>(Sum->first, Left[Group + I / 2 % 2 * 8],
                              Right[I % 2]),
            T.Staged.Committed};
    Results[I] = Placeholder | (Sum - T.Staged.Running.data());
  }
}

static void commitProducts(Thread &T) {
  T.Staged.IsOpen = false;
  ++T.Staged.Committed;
}

static void awaitProducts(Thread &T, Site Where, uint64_t Pending) {
  syncWarp(T, Where);
  if (T.Staged.Ended + Pending < T.Staged.Committed)
    T.Staged.Ended = T.Staged.Committed - Pending;
}

static void takeSums(Thread &T, Site, uint32_t *Results,
                     const uint64_t *Operands, uint32_t Count) {
  for (unsigned I = 0; I < Count; ++I) {
    auto *Sum = findRunning(T, Results[I] = Operands[I]);
    if (!Sum)
      continue;
    if (Sum->second >= T.Staged.Ended)
      fail(T, "it takes the sums of an instruction that it has not awaited");
    Results[I] = Sum->first;
    ++T.Staged.HandedOver;
  }
  if (T.Staged.HandedOver == T.Staged.Running.size()) {
    T.Staged.Running.clear();
    T.Staged.HandedOver = 0;
  }
}

ArrayRef<Import> sim::tensorCoreOperations() {
  static const Import All[] = {
      {"nvvm.mma.m16n8k16.row.col.bf16", (void *)multiplyTiles<DType::BF16>},
      {"nvvm.mma.m16n8k16.row.col.f32.f32", (void *)multiplyTiles<DType::F16>},
      {"nvvm.mma.m16n8k16.row.col.s8", (void *)multiplyShortTiles},
      {"nvvm.mma.m16n8k32.row.col.s8",
       (void *)multiplyTiles<DType::I8, uint32_t>},
      {"nvvm.elect.sync", (void *)electLane},
      {"cp.async.bulk.tensor.3d", (void *)copyBox},
      {"nvvm.fence.proxy.async.shared_cta", (void *)fenceBoxes},
      {"nvvm.wgmma.fence.sync.aligned", (void *)openProducts},
      {"k16.f32.bf16.bf16", (void *)startProduct<DType::BF16>},
      {"k16.f32.f16.f16", (void *)startProduct<DType::F16>},
      {"k32.s32.s8.s8", (void *)startProduct<DType::I8>},
      {"nvvm.wgmma.commit_group.sync.aligned", (void *)commitProducts},
      {"nvvm.wgmma.wait_group.sync.aligned", (void *)awaitProducts},
      {"The sums have arrived", (void *)takeSums}};
  return All;
}
