/*===- weft-c/Weft.h - The C interface of libWeft.so ----------------*- C
-*-===*\
|* One symbol, weftGetPluginInfo, gives a table of functions that only ever   *|
|* grows. A struct that may grow starts with its size: zero it, and set       *|
|* StructSize to its sizeof. docs/embedding.md lists the options by name, and *|
|* each handle's lifetime and threading.                                      *|
\*===----------------------------------------------------------------------===*/
#ifndef WEFT_C_WEFT_H
#define WEFT_C_WEFT_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Goes up whenever the table grows. */
#define WEFT_API_VERSION 2

/** DLPack's codes for the 8-bit types that its older headers lack. */
enum { WeftDLBool = 6, WeftDLFloat8E4M3 = 10, WeftDLFloat8E5M2 = 12 };

/** Devices, caches and a log. Thread-safe. */
typedef struct WeftOpaqueContext *WeftContextRef;
/** A program under construction. One thread at a time. */
typedef struct WeftOpaqueGraph *WeftGraphRef;
/** A program and its compiled specialisations. Thread-safe. */
typedef struct WeftOpaqueFunction *WeftFunctionRef;
/** Work that has been captured in a CUDA graph. One thread at a time. */
typedef struct WeftOpaqueCapture *WeftCaptureRef;
/** The named tensors of a safetensors file. Thread-safe. */
typedef struct WeftOpaqueSafetensors *WeftSafetensorsRef;

enum {
  WeftErrorInvalidArgument = 1, /**< Tensors or options do not fit. */
  WeftErrorInvalidProgram = 2,  /**< Syntax, types or shapes. */
  WeftErrorInvalidSchedule = 3,
  WeftErrorLimitExceeded = 4,
  WeftErrorUnsupported = 5, /**< No such GPU, driver or architecture. */
  WeftErrorOutOfMemory = 6,
  WeftErrorDevice = 7, /**< The driver or the simulator reports a fault. */
  WeftErrorIndexOutOfRange = 8,
  WeftErrorOverlap = 9, /**< A written tensor overlaps another. */
  WeftErrorNotCompiled = 10,
  WeftErrorIO = 11,
  WeftErrorInternal = 12,
  WeftErrorMismatch = 13 /**< Check found other values than the interpreter. */
};

/** A function that can fail returns null, or one of these for ReleaseError. */
typedef struct WeftError {
  size_t StructSize;
  int32_t Code;
  uint32_t Line, Column; /**< In the parsed text, from 1; else 0. */
  const char *Message;
} WeftError;

typedef struct WeftOption {
  const char *Name, *Value;
} WeftOption;

/** The value of a symbolic extent. */
typedef struct WeftSize {
  const char *Name;
  int64_t Value;
} WeftSize;

enum {
  WeftArgumentNone = 0,
  WeftArgumentValue = 1,   /**< A tensor, size or condition of one graph. */
  WeftArgumentInteger = 2, /**< Integer. */
  WeftArgumentReal = 3,    /**< Real. */
  WeftArgumentBoolean = 4, /**< Integer. */
  WeftArgumentWord = 5,    /**< Text, such as "f32" or "thread". */
  WeftArgumentSymbol = 6,  /**< Text names a symbolic size. */
  WeftArgumentList = 7     /**< Integer is the number of Items. */
};

/** What ops and schedule commands take and give, as in the text format. One
 * that a graph returns is valid as long as that graph. */
typedef struct WeftArgument {
  int32_t Kind;
  const char *Keyword; /**< Null if it goes by position. */
  int64_t Integer;
  double Real;
  const char *Text;
  const struct WeftArgument *Items;
} WeftArgument;

/** Valid as long as the function. */
typedef struct WeftFunctionInfo {
  size_t StructSize;
  const char *Name;
  size_t NumInputs, NumOutputs;
  const char *const *InputNames;
  size_t NumSpecializations;
} WeftFunctionInfo;

typedef struct WeftDeviceInfo {
  size_t StructSize;
  const char *Name;      /**< Valid as long as the context. */
  uint32_t Architecture; /**< 90 for sm_90. */
  size_t L2Bytes;
} WeftDeviceInfo;

/** Where the specialisations of a context's functions came from. */
typedef struct WeftCacheInfo {
  size_t StructSize;
  uint64_t Compiled, FromMemory, FromDisk;
} WeftCacheInfo;

/** An output whose layout Weft chose. Valid during the callback. */
typedef struct WeftOutput {
  size_t StructSize;
  DLTensor Tensor; /**< Its data is null, unless it lies in an input. */
  /** The input that it updates or is a view of, or -1. */
  int64_t Input;
  /** The memory that it needs otherwise, aligned to 16 bytes. */
  size_t Bytes;
} WeftOutput;

/** One kernel launch. Valid during the callback. */
typedef struct WeftLaunch {
  size_t StructSize;
  const char *Name;
  void *Function; /**< A CUfunction that lives as long as the Weft function. */
  /** All along x. The cluster size is compiled into the kernel. */
  uint32_t Grid, Block, Cluster;
  uint32_t SharedBytes; /**< All of it dynamic. */
  uint32_t Registers, SpillBytes;
  /** Parameter i starts at word i. Each is 8 bytes, but a last one that holds
   * tensor maps takes all the remaining words. */
  const uint64_t *Arguments;
  size_t NumArguments;
} WeftLaunch;

/** What calls did. A GPU counts only the launches. */
typedef struct WeftCounters {
  size_t StructSize;
  uint64_t Launches;
  uint64_t BytesRead, BytesWritten;     /**< Of global memory. */
  uint64_t SectorsRead, SectorsWritten; /**< 32 bytes each, for each warp. */
  uint64_t BankConflicts;
} WeftCounters;

/** A call that no cache can serve is WeftErrorNotCompiled. */
enum { WeftCallNoCompile = 1 };

/** Everything about one call. Whatever is not needed stays zero. */
typedef struct WeftCall {
  size_t StructSize;
  const DLTensor *Inputs;
  size_t NumInputs;
  /** One for each output, in any layout; or none, and AllocateOutput. For an
   * output that updates an input, give that input. */
  const DLTensor *Outputs;
  size_t NumOutputs;
  /** Symbols that no input's extent determines. Call ignores any others. */
  const WeftSize *Sizes;
  size_t NumSizes;
  /** Zero means the tensors' device. kDLCPU is the simulator. */
  DLDevice Device;
  void *Stream; /**< A CUstream. */
  uint64_t Flags;

  void *User; /**< The first argument of each callback. */
  /** Is told of each output in turn, and returns its memory. Null means out of
   * memory, unless none is needed. */
  void *(*AllocateOutput)(void *User, size_t Index, const WeftOutput *Output);
  /** The workspace, aligned to 256 bytes, is the first there is of: this one,
   * one from Allocate, and one from the driver's stream-ordered pool. */
  void *Workspace;
  size_t WorkspaceBytes;
  void *(*Allocate)(void *User, size_t Bytes);
  /** Is called, if given, once the work that uses the memory is enqueued. */
  void (*Free)(void *User, void *Memory);
  /** Gets each launch instead of the device, for a host's own CUDA graph. */
  void (*Intercept)(void *User, const WeftLaunch *Launch);
  WeftCounters *Counters; /**< Is added to. */
} WeftCall;

typedef void (*WeftLogCallback)(void *User, uint32_t Level,
                                const char *Message);
/** Enqueues work on \p Stream, and returns null or an error from Weft. */
typedef WeftError *(*WeftWorkCallback)(void *User, void *Stream);
/** Gets the next bytes of a file. */
typedef void (*WeftWriteCallback)(void *User, const void *Data, size_t Size);

typedef struct WeftPluginInfo {
  size_t StructSize;
  uint32_t APIVersion; /**< At least WEFT_API_VERSION, if the table fits. */
  const char *Version; /**< The release, such as "0.1.0". */

  /* Releasing null does nothing. Handles may be released in any order. */
  void (*ReleaseError)(WeftError *Error);
  void (*ReleaseText)(char *Text);
  void (*ReleaseContext)(WeftContextRef Context);
  void (*ReleaseGraph)(WeftGraphRef Graph);
  void (*ReleaseFunction)(WeftFunctionRef Function);

  /** Opens no device yet. Without \p Log, messages go to standard error. */
  WeftError *(*CreateContext)(const WeftOption *Options, size_t NumOptions,
                              WeftLogCallback Log, void *User,
                              WeftContextRef *Context);
  /** WeftErrorUnsupported says why there is no such device. */
  WeftError *(*DescribeDevice)(WeftContextRef Context, DLDevice Device,
                               WeftDeviceInfo *Info);
  WeftError *(*DescribeCache)(WeftContextRef Context, WeftCacheInfo *Info);

  /** Reads the text format. The graph is complete, and takes no additions. */
  WeftError *(*ParseGraph)(const char *Text, size_t Size, WeftGraphRef *Graph);
  WeftError *(*CreateGraph)(const char *Name, WeftGraphRef *Graph);
  /** \p Attributes go by keyword: shape, and optionally order, strides, align
   * and host. */
  WeftError *(*AddInput)(WeftGraphRef Graph, const char *Name, DLDataType Type,
                         const WeftArgument *Attributes, size_t NumAttributes,
                         WeftArgument *Result);
  /** Any op of the text format. The ops shape and dtype describe a tensor. */
  WeftError *(*AddOp)(WeftGraphRef Graph, const char *Name,
                      const WeftArgument *Arguments, size_t NumArguments,
                      WeftArgument *Result);
  WeftError *(*AddOutput)(WeftGraphRef Graph, const WeftArgument *Tensor);
  /** Appends to the schedule, which is checked when it is compiled. Give \p
   * Result only to a command that makes a tensor. */
  WeftError *(*AddCommand)(WeftGraphRef Graph, const char *Name,
                           const WeftArgument *Arguments, size_t NumArguments,
                           WeftArgument *Result);
  /** For the op custom: LLVM IR that defines the scalar function \p Name. */
  WeftError *(*DefineOp)(WeftGraphRef Graph, const char *Name, const char *IR);
  /** Names a tensor in printed stages and in the report. */
  WeftError *(*SetName)(WeftGraphRef Graph, const WeftArgument *Tensor,
                        const char *Name);

  /** Copies \p Graph, and compiles nothing yet. */
  WeftError *(*CreateFunction)(WeftContextRef Context, WeftGraphRef Graph,
                               const WeftOption *Options, size_t NumOptions,
                               WeftFunctionRef *Function);
  WeftError *(*DescribeFunction)(WeftFunctionRef Function,
                                 WeftFunctionInfo *Info);
  /** Enqueues the program, compiling it first if no specialisation fits. */
  WeftError *(*Call)(WeftFunctionRef Function, const WeftCall *Call);
  /** Compiles ahead, for the declared inputs if the call has none. It reads no
   * tensor's data, which may be null. It tells AllocateOutput, if any, of each
   * output and ignores what that returns. */
  WeftError *(*Prepare)(WeftFunctionRef Function, const WeftCall *Call,
                        size_t *WorkspaceBytes);
  /** As Call, but waits and compares the outputs with the interpreter's. \p
   * Undecided, if not null, gets the number of elements that permitted rounding
   * errors could turn into anything. */
  WeftError *(*Check)(WeftFunctionRef Function, const WeftCall *Call,
                      uint64_t *Undecided);
  /** Prints graph, idmodel, segments, schedule, loops, plan, llvm, ptx, dot,
   * report, or the simulator's counters. Without Inputs it takes the declared
   * ones, tuned for Sizes. Unless the call names a GPU, it needs none. */
  WeftError *(*Emit)(WeftFunctionRef Function, const WeftCall *Call,
                     const char *Stage, char **Text);

  /** Both report an index that a kernel has found out of range. */
  WeftError *(*Wait)(WeftContextRef Context, DLDevice Device, void *Stream);
  WeftError *(*Poll)(WeftContextRef Context, DLDevice Device, void *Stream,
                     int *Idle);
  /** Captures \p Work in a CUDA graph, and gives the device's median time for a
   * replay. On the simulator it gives the host's time. */
  WeftError *(*Time)(WeftContextRef Context, DLDevice Device,
                     WeftWorkCallback Work, void *User, double *Seconds);

  /* For hosts without an allocator. Each tensor's deleter releases it. */
  /** Uninitialised memory with the device, type and layout of \p Like. */
  WeftError *(*CreateTensor)(WeftContextRef Context, const DLTensor *Like,
                             DLManagedTensor **Tensor);
  /** One tensor for each input, laid out as declared, on the call's Device.
   * They hold the values of its Inputs; without any, random values, with
   * indices in range and the extents that Sizes gives. */
  WeftError *(*CreateInputs)(WeftFunctionRef Function, const WeftCall *Call,
                             uint64_t Seed, DLManagedTensor **Tensors);
  /** Copies elements between any layouts and devices, after the work on \p
   * Stream. It waits, except between equal dense layouts on one GPU. */
  WeftError *(*CopyTensor)(WeftContextRef Context, const DLTensor *To,
                           const DLTensor *From, void *Stream);

  /* Since API version 2. */
  /** Says where in the host's source the next ops are written. Their errors
   * name that place, and so does the error of a call whose sizes they refuse.
   * A null \p File means nowhere. */
  WeftError *(*SetSourceLine)(WeftGraphRef Graph, const char *File,
                              uint32_t Line);

  /** Captures what \p Work enqueues in a CUDA graph, and runs none of it. The
   * simulator instead calls \p Work at each replay. So \p User, and the
   * functions and tensors that \p Work uses, must outlive the last replay. */
  WeftError *(*CreateCapture)(WeftContextRef Context, DLDevice Device,
                              WeftWorkCallback Work, void *User,
                              WeftCaptureRef *Capture);
  /** Enqueues the captured work, and does not wait. */
  WeftError *(*Replay)(WeftCaptureRef Capture, void *Stream);
  void (*ReleaseCapture)(WeftCaptureRef Capture);

  /** Maps a file into memory. Writing to its tensors leaves the file alone. */
  WeftError *(*OpenSafetensors)(const char *Path, WeftSafetensorsRef *File);
  /** The same for a file's contents, which its tensors borrow. */
  WeftError *(*ParseSafetensors)(const void *Data, size_t Size,
                                 WeftSafetensorsRef *File);
  /** The sorted names, which are valid as long as \p File. */
  WeftError *(*ListTensors)(WeftSafetensorsRef File, const char *const **Names,
                            size_t *NumNames);
  /** A row-major host tensor, which keeps the file mapped until its deleter
   * runs. Only the tensors that are asked for need to be valid. */
  WeftError *(*FindTensor)(WeftSafetensorsRef File, const char *Name,
                           DLManagedTensor **Tensor);
  /** Gives \p Write a safetensors file with tensors of any layout and device.
   * It waits for the default stream. */
  WeftError *(*WriteSafetensors)(WeftContextRef Context,
                                 const char *const *Names,
                                 const DLTensor *Tensors, size_t NumTensors,
                                 WeftWriteCallback Write, void *User);
  void (*ReleaseSafetensors)(WeftSafetensorsRef File);

  /** Opens none of them. Without a driver there are none. */
  size_t (*CountGPUs)(void);
  /** A CUstream that does not synchronise with the default stream, for hosts
   * without one. The simulator gives null. */
  WeftError *(*CreateStream)(WeftContextRef Context, DLDevice Device,
                             void **Stream);
  void (*ReleaseStream)(WeftContextRef Context, DLDevice Device, void *Stream);
} WeftPluginInfo;

/** Never null, and valid while the library is loaded. */
__attribute__((visibility("default"))) const WeftPluginInfo *
weftGetPluginInfo(void);

#ifdef __cplusplus
} /* extern "C" */
#endif

#endif /* WEFT_C_WEFT_H */
