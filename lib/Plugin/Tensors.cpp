//===- Tensors.cpp - DLPack tensors and their memory ----------------------===//
#include "Plugin.h"
#include "weft/Support/Limits.h"
#include "llvm/Support/MathExtras.h"

using namespace weft;
using namespace weft::plugin;

/// In the order of DType.
static constexpr DLDataType Types[] = {
    {WeftDLBool, 8, 1},       {kDLInt, 8, 1},           {kDLInt, 16, 1},
    {kDLInt, 32, 1},          {kDLInt, 64, 1},          {kDLUInt, 8, 1},
    {kDLUInt, 16, 1},         {kDLUInt, 32, 1},         {kDLUInt, 64, 1},
    {WeftDLFloat8E4M3, 8, 1}, {WeftDLFloat8E5M2, 8, 1}, {kDLFloat, 16, 1},
    {kDLBfloat, 16, 1},       {kDLFloat, 32, 1},        {kDLFloat, 64, 1}};

Expected<DType> plugin::typeOf(DLDataType Type) {
  for (unsigned I = std::size(Types); I--;) // Floats are the most common.
    if (!memcmp(&Types[I], &Type, sizeof(Type)))
      return DType(I);
  return invalidArgument(
      "no type has the DLPack code " + Twine(unsigned(Type.code)) + " with " +
      Twine(unsigned(Type.bits)) + " bits and " + Twine(Type.lanes) + " lanes");
}

Error plugin::referTo(const DLTensor &Tensor, TensorRef &Result) {
  if (Tensor.ndim < 0 || (Tensor.ndim && !Tensor.shape))
    return invalidArgument("a tensor has a negative rank or no shape");
  if (unsigned(Tensor.ndim) > limits::Rank)
    return limitExceeded("a tensor has " + Twine(Tensor.ndim) +
                         " axes, and the limit is " + Twine(limits::Rank));
  Result.Data =
      reinterpret_cast<void *>(uintptr_t(Tensor.data) + Tensor.byte_offset);
  Result.Extents = Tensor.shape;
  Result.Strides = Tensor.strides;
  Result.Rank = Tensor.ndim;
  return typeOf(Tensor.dtype).moveInto(Result.Type);
}

DLTensor plugin::describe(DType Type, ArrayRef<int64_t> Extents,
                          ArrayRef<int64_t> Strides, DLDevice Where) {
  return {nullptr,
          Where,
          int(Extents.size()),
          Types[unsigned(Type)],
          const_cast<int64_t *>(Extents.data()),
          const_cast<int64_t *>(Strides.data()),
          0};
}

namespace {
/// A checked tensor, and the memory from its lowest element to its highest.
struct Span {
  DType Type = DType::F32;
  SmallVector<int64_t, 4> Extents, Strides;
  int64_t Elements = 1;
  int64_t Before = 0; ///< Bytes that lie below the first element.
  int64_t Bytes = 0;
  char *Begin = nullptr;
  Device *On = nullptr;

  static Expected<Span> of(Context &Owner, const DLTensor &Tensor, Stream Queue,
                           bool HasData = true);
  /// Whether each element has an address of its own, with no gaps between.
  bool isDense() const;
  /// Brings the memory of a GPU's tensor to \p Mirror, and points Begin there.
  Error mirror(std::vector<char> &Mirror, Stream Queue);
};

struct Allocation : DLManagedTensor {
  std::shared_ptr<Context> Owner;
  Span Memory;
};
} // namespace

Expected<Span> Span::of(Context &Owner, const DLTensor &Tensor, Stream Queue,
                        bool HasData) {
  TensorRef Ref;
  if (Error Err = referTo(Tensor, Ref))
    return Err;
  Span S = {Ref.Type, {Ref.Extents, Ref.Extents + Ref.Rank}};
  S.Strides.resize(Ref.Rank);
  uint64_t Elements = 1, Below = 0, Reach = 1;
  for (unsigned Axis = Ref.Rank; Axis--;) {
    int64_t Extent = S.Extents[Axis];
    if (Extent < 0)
      return invalidArgument("a tensor has the extent " + Twine(Extent));
    int64_t Stride = S.Strides[Axis] =
        Ref.Strides ? Ref.Strides[Axis] : Elements;
    Elements = llvm::SaturatingMultiply<uint64_t>(Elements,
                                                  std::max<int64_t>(Extent, 1));
    uint64_t Distance = llvm::SaturatingMultiply<uint64_t>(
        llvm::AbsoluteValue(Stride), Extent ? Extent - 1 : 0);
    Reach = llvm::SaturatingAdd(Reach, Distance);
    Below += Stride < 0 ? Distance : 0;
  }
  if (std::max(Elements, Reach) > uint64_t(limits::Elements))
    return limitExceeded("a tensor has or spans more than 2^56 elements");
  S.Elements = llvm::is_contained(S.Extents, 0) ? 0 : Elements;
  if (S.Elements) {
    if (HasData && !Tensor.data)
      return invalidArgument("a tensor's data is null");
    S.Before = Below * sizeOf(S.Type);
    S.Bytes = Reach * sizeOf(S.Type);
  }
  S.Begin = reinterpret_cast<char *>(uintptr_t(Ref.Data) - S.Before);
  Expected<Device &> On = findDevice(Owner, Tensor.device, Queue);
  if (!On)
    return On.takeError();
  S.On = &*On;
  return S;
}

bool Span::isDense() const {
  SmallVector<std::pair<int64_t, int64_t>, 4> Axes;
  for (auto [Stride, Extent] : llvm::zip(Strides, Extents))
    if (Extent > 1)
      Axes.emplace_back(std::abs(Stride), Extent);
  llvm::sort(Axes);
  int64_t Next = 1;
  return llvm::all_of(Axes, [&](auto Axis) {
    return Axis.first == std::exchange(Next, Next * Axis.second);
  });
}

static Error copyAndWait(Device &On, void *To, const void *From, size_t Bytes,
                         Stream Queue) {
  if (Error Err = On.copy(To, From, Bytes, Queue))
    return Err;
  return On.wait(Queue);
}

Error Span::mirror(std::vector<char> &Mirror, Stream Queue) {
  if (On->isSimulator())
    return Error::success();
  if (Error Err = checkHostMemory(Bytes))
    return Err;
  Mirror.resize(Bytes);
  return copyAndWait(*On, Mirror.data(), std::exchange(Begin, Mirror.data()),
                     Bytes, Queue);
}

Expected<OwnedTensor> plugin::allocateTensor(std::shared_ptr<Context> Owner,
                                             const DLTensor &Like) {
  Expected<Span> Memory =
      Span::of(*Owner, Like, /*Queue=*/nullptr, /*HasData=*/false);
  if (!Memory)
    return Memory.takeError();
  // With negative strides too, it is the first element that is aligned.
  uint64_t Offset = llvm::alignTo(Memory->Before, 256);
  Expected<void *> Data =
      Memory->On->allocate(Offset + Memory->Bytes - Memory->Before);
  if (!Data)
    return Data.takeError();
  auto *Made = new Allocation{{}, std::move(Owner), std::move(*Memory)};
  Made->dl_tensor = describe(Made->Memory.Type, Made->Memory.Extents,
                             Made->Memory.Strides, accessorOf(Like.device));
  Made->dl_tensor.data = static_cast<char *>(*Data) + Offset;
  Made->manager_ctx = *Data;
  Made->deleter = [](DLManagedTensor *Self) {
    auto *Whole = static_cast<Allocation *>(Self);
    Whole->Memory.On->free(Self->manager_ctx);
    delete Whole;
  };
  return OwnedTensor(Made);
}

Expected<HostTensor> plugin::download(Context &Owner, const DLTensor &From,
                                      Stream Queue) {
  Expected<Span> Source = Span::of(Owner, From, Queue);
  if (!Source)
    return Source.takeError();
  if (Error Err = checkHostMemory(Source->Elements * sizeOf(Source->Type)))
    return Err;
  HostTensor Values(Source->Type, Source->Extents);
  if (!Source->Elements)
    return Values;
  std::vector<char> Mirror;
  if (Error Err = Source->mirror(Mirror, Queue))
    return Err;
  Values.load(Source->Begin + Source->Before, Source->Strides);
  return Values;
}

Error plugin::fillTensor(Context &Owner, const DLTensor &To,
                         const HostTensor &Values) {
  Expected<Span> Target = Span::of(Owner, To, /*Queue=*/nullptr);
  if (!Target)
    return Target.takeError();
  const void *From = Values.Bytes.data();
  int64_t Available = Values.Bytes.size();
  for (int64_t Done = 0; Done < Target->Bytes; Available = Done) {
    int64_t Bytes = std::min(Available, Target->Bytes - Done);
    if (Error Err =
            Target->On->copy(Target->Begin + Done, From, Bytes, nullptr))
      return Err;
    From = Target->Begin;
    Done += Bytes;
  }
  return Target->On->wait(nullptr);
}

Error plugin::copyElements(Context &Owner, const DLTensor &To,
                           const DLTensor &From, Stream Queue) {
  // Between two GPUs, the stream is the source's.
  DLDevice ToDevice = accessorOf(To.device),
           FromDevice = accessorOf(From.device);
  bool TwoGPUs = ToDevice.device_type == kDLCUDA &&
                 FromDevice.device_type == kDLCUDA &&
                 !isSameDevice(ToDevice, FromDevice);
  Stream TargetQueue = TwoGPUs ? nullptr : Queue;
  Expected<Span> Target = Span::of(Owner, To, TargetQueue);
  if (!Target)
    return Target.takeError();
  Expected<Span> Source = Span::of(Owner, From, Queue);
  if (!Source)
    return Source.takeError();
  if (Target->Type != Source->Type || Target->Extents != Source->Extents)
    return invalidArgument("the two tensors of a copy differ in type or shape");
  if (!Target->Elements)
    return Error::success();

  bool SameLayout = llvm::all_of(llvm::seq(To.ndim), [&](int Axis) {
    return To.shape[Axis] == 1 ||
           Target->Strides[Axis] == Source->Strides[Axis];
  });
  bool Overlap = Target->Begin < Source->Begin + Source->Bytes &&
                 Source->Begin < Target->Begin + Target->Bytes;
  bool OneDevice = Target->On == Source->On;
  if (SameLayout && Target->isDense() && !Overlap && !TwoGPUs) {
    Device &On = *(Target->On->isSimulator() ? Source : Target)->On;
    return OneDevice
               ? On.copy(Target->Begin, Source->Begin, Target->Bytes, Queue)
               : copyAndWait(On, Target->Begin, Source->Begin, Target->Bytes,
                             Queue);
  }

  Expected<HostTensor> Values = download(Owner, From, Queue);
  if (!Values)
    return Values.takeError();
  // What lies between the target's elements must survive.
  char *Memory = Target->Begin;
  std::vector<char> Mirror;
  if (Error Err = Target->mirror(Mirror, TargetQueue))
    return Err;
  Values->store(Target->Begin + Target->Before, Target->Strides);
  if (Mirror.empty())
    return Error::success();
  return copyAndWait(*Target->On, Memory, Mirror.data(), Mirror.size(),
                     TargetQueue);
}
