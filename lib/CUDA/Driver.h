//===- Driver.h - The part of the CUDA driver that Weft uses --------------===//
// Declared here so that building needs no toolkit. A test holds these against
// cuda.h.
#ifndef WEFT_LIB_CUDA_DRIVER_H
#define WEFT_LIB_CUDA_DRIVER_H

#include "weft/Device/Device.h"

namespace weft::cuda {
using Result = int;
using Handle = void *; ///< Any of the driver's opaque pointers.

/// Entry points are asked for as of this version, and none older will do.
constexpr int Version = 12000;

// The name here, the name in cuda.h, and the value.
#define WEFT_CUDA_CONSTANTS(X)                                                 \
  X(Success, CUDA_SUCCESS, 0)                                                  \
  X(OutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                                  \
  X(NoCompiler, CUDA_ERROR_JIT_COMPILER_NOT_FOUND, 221)                        \
  X(UnsupportedPTX, CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)                   \
  X(NotReady, CUDA_ERROR_NOT_READY, 600)                                       \
  X(Multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)             \
  X(ClockKHz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 13)                              \
  X(Integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED, 18)                            \
  X(MemoryKHz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 36)                      \
  X(BusBits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 37)                  \
  X(L2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                            \
  X(ThreadsPerSM, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 39)      \
  X(Major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                   \
  X(Minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                   \
  X(SharedPerSM, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81) \
  X(BlocksPerSM, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 106)       \
  X(HasPools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115)                 \
  X(HasClusters, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 120)                      \
  X(LocalBytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, 3)                         \
  X(Registers, CU_FUNC_ATTRIBUTE_NUM_REGS, 4)                                  \
  X(MaxShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)             \
  X(LargeClusters, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 14)    \
  X(EarlyLaunch, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)     \
  X(ArgumentBuffer, CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, 1)                  \
  X(ArgumentBytes, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, 2)                      \
  X(InfoLog, CU_JIT_INFO_LOG_BUFFER, 3)                                        \
  X(InfoLogBytes, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, 4)                        \
  X(Verbose, CU_JIT_LOG_VERBOSE, 12)                                           \
  X(ErrorLog, CU_JIT_ERROR_LOG_BUFFER, 5)                                      \
  X(ErrorLogBytes, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, 6)                      \
  X(InputPTX, CU_JIT_INPUT_PTX, 1)                                             \
  X(MultiprocessorResource, CU_DEV_RESOURCE_TYPE_SM, 1)                        \
  X(NotCapturing, CU_STREAM_CAPTURE_STATUS_NONE, 0)                            \
  X(NonBlocking, CU_STREAM_NON_BLOCKING, 1)                                    \
  X(RelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                         \
  X(Portable, CU_MEMHOSTALLOC_PORTABLE, 1)                                     \
  X(Mapped, CU_MEMHOSTALLOC_DEVICEMAP, 2)                                      \
  X(Pinned, CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                  \
  X(OnDevice, CU_MEM_LOCATION_TYPE_DEVICE, 1)                                  \
  X(Bytes, CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                   \
  X(Halfwords, CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                              \
  X(NotInterleaved, CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                          \
  X(SwizzledLines, CU_TENSOR_MAP_SWIZZLE_128B, 3)                              \
  X(PromotedLines, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                      \
  X(FilledWithZeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                     \
  X(ReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 4)

#define WEFT_CONSTANT(Name, Original, Value) constexpr int Name = Value;
WEFT_CUDA_CONSTANTS(WEFT_CONSTANT)
#undef WEFT_CONSTANT

struct LaunchAttribute {
  int Id;
  alignas(8) int Value[16];
};

struct LaunchConfig {
  unsigned Grid[3], Block[3], SharedBytes;
  Handle Stream;
  LaunchAttribute *Attributes;
  unsigned NumAttributes;
};

struct PoolProperties {
  int AllocationType, HandleTypes, LocationType, Ordinal;
  uint64_t Unused[9];
};

struct Resource {
  int Type, Internal[23];
  unsigned Multiprocessors, Unused[11];
};

/// Whether \p Queue is null, CU_STREAM_LEGACY or CU_STREAM_PER_THREAD. These
/// name a stream of whichever context is current.
inline bool isDefaultStream(Stream Queue) {
  return reinterpret_cast<uintptr_t>(Queue) <= 2;
}

// The name, the version of its signature, and the parameters. Device addresses
// are pointers here.
#define WEFT_CUDA_FUNCTIONS(X)                                                 \
  X(cuInit, 2000, unsigned)                                                    \
  X(cuDriverGetVersion, 2020, int *)                                           \
  X(cuGetErrorString, 6000, Result, const char **)                             \
  X(cuDeviceGet, 2000, int *, int)                                             \
  X(cuDeviceGetName, 2000, char *, int, int)                                   \
  X(cuDeviceGetAttribute, 2000, int *, int, int)                               \
  X(cuDevicePrimaryCtxRetain, 7000, Handle *, int)                             \
  X(cuDevicePrimaryCtxRelease, 11000, int)                                     \
  X(cuCtxGetCurrent, 4000, Handle *)                                           \
  X(cuCtxGetDevice, 2000, int *)                                               \
  X(cuCtxGetId, 12000, Handle, uint64_t *)                                     \
  X(cuCtxPushCurrent, 4000, Handle)                                            \
  X(cuCtxPopCurrent, 4000, Handle *)                                           \
  X(cuMemAlloc, 3020, void **, size_t)                                         \
  X(cuMemFree, 3020, void *)                                                   \
  X(cuMemHostAlloc, 2020, void **, size_t, unsigned)                           \
  X(cuMemFreeHost, 2000, void *)                                               \
  X(cuMemPoolCreate, 11020, Handle *, const PoolProperties *)                  \
  X(cuMemPoolSetAttribute, 11020, Handle, int, void *)                         \
  X(cuMemPoolDestroy, 11020, Handle)                                           \
  X(cuMemAllocFromPoolAsync, 11020, void **, size_t, Handle, Handle)           \
  X(cuMemFreeAsync, 11020, void *, Handle)                                     \
  X(cuMemcpyAsync, 4000, void *, const void *, size_t, Handle)                 \
  X(cuStreamCreate, 2000, Handle *, unsigned)                                  \
  X(cuStreamDestroy, 4000, Handle)                                             \
  X(cuStreamGetCtx, 9020, Handle, Handle *)                                    \
  X(cuStreamIsCapturing, 10000, Handle, int *)                                 \
  X(cuStreamSynchronize, 2000, Handle)                                         \
  X(cuStreamQuery, 2000, Handle)                                               \
  X(cuStreamBeginCapture, 10010, Handle, int)                                  \
  X(cuStreamEndCapture, 10000, Handle, Handle *)                               \
  X(cuThreadExchangeStreamCaptureMode, 10010, int *)                           \
  X(cuGraphInstantiateWithFlags, 11040, Handle *, Handle, uint64_t)            \
  X(cuGraphLaunch, 10000, Handle, Handle)                                      \
  X(cuGraphExecDestroy, 10000, Handle)                                         \
  X(cuGraphDestroy, 10000, Handle)                                             \
  X(cuEventCreate, 2000, Handle *, unsigned)                                   \
  X(cuEventRecord, 2000, Handle, Handle)                                       \
  X(cuEventElapsedTime, 2000, float *, Handle, Handle)                         \
  X(cuEventDestroy, 4000, Handle)                                              \
  X(cuLinkCreate, 6050, unsigned, int *, void **, Handle *)                    \
  X(cuLinkAddData, 6050, Handle, int, void *, size_t, const char *, unsigned,  \
    int *, void **)                                                            \
  X(cuLinkComplete, 5050, Handle, void **, size_t *)                           \
  X(cuLinkDestroy, 5050, Handle)                                               \
  X(cuLibraryLoadData, 12000, Handle *, const void *, int *, void **,          \
    unsigned, int *, void **, unsigned)                                        \
  X(cuLibraryGetKernel, 12000, Handle *, Handle, const char *)                 \
  X(cuLibraryUnload, 12000, Handle)                                            \
  X(cuKernelGetFunction, 12000, Handle *, Handle)                              \
  X(cuFuncGetAttribute, 2020, int *, int, Handle)                              \
  X(cuFuncSetAttribute, 9000, Handle, int, int)                                \
  X(cuOccupancyMaxPotentialClusterSize, 11070, int *, Handle,                  \
    const LaunchConfig *)                                                      \
  X(cuTensorMapEncodeTiled, 12000, void *, int, uint32_t, void *,              \
    const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *,    \
    int, int, int, int)                                                        \
  X(cuLaunchKernelEx, 11060, const LaunchConfig *, Handle, void **, void **)

// These are null in a driver that is too old to have green contexts.
#define WEFT_CUDA_GREEN_FUNCTIONS(X)                                           \
  X(cuStreamGetGreenCtx, 12040, Handle, Handle *)                              \
  X(cuCtxGetDevResource, 12040, Handle, Resource *, int)

struct Driver {
#define WEFT_FUNCTION(Name, Since, ...) Result (*Name)(__VA_ARGS__);
  WEFT_CUDA_FUNCTIONS(WEFT_FUNCTION)
  WEFT_CUDA_GREEN_FUNCTIONS(WEFT_FUNCTION)
#undef WEFT_FUNCTION

  /// Opens and initialises the driver, which then stays open.
  static Expected<Driver> open();
  /// The same through its cuGetProcAddress_v2, which an old one lacks.
  using Finder = Result(const char *, void **, int, uint64_t, int *);
  static Expected<Driver> open(Finder *Find);
  Expected<std::unique_ptr<Device>> openDevice(unsigned Ordinal,
                                               Stream Queue = nullptr) const;

  /// The error, if any, for what was tried: "cannot <What>: <the cause>".
  Error check(Result Status, const Twine &What) const {
    return Status == Success ? Error::success() : failure(Status, What);
  }

private:
  Error failure(Result Status, const Twine &What) const;
};
} // namespace weft::cuda

#endif // WEFT_LIB_CUDA_DRIVER_H
