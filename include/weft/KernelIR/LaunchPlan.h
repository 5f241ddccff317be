//===- weft/KernelIR/LaunchPlan.h - What a call does ----------------------===//
// Plain data, and all that the runtime needs to know of a compiled program.
#ifndef WEFT_KERNELIR_LAUNCHPLAN_H
#define WEFT_KERNELIR_LAUNCHPLAN_H

#include "weft/Trace/Graph.h"

namespace weft {
/// A tensor in global memory.
struct Buffer {
  enum PlaceTy : uint8_t { Input, Output, Workspace };
  PlaceTy Place = Workspace;
  unsigned Index = 0; ///< Which input or output.
  Expr Offset; ///< Bytes from that tensor's, or the workspace's, address.
  DType Type = DType::F32;
  Shape Extents;
  Shape Strides; ///< In elements.
};

/// A kernel parameter. Each is 8 bytes: a global pointer or an i64.
struct LaunchArgument {
  enum KindTy : uint8_t {
    Address,    ///< Of buffer Index.
    HostScalar, ///< The bits of input Index, zero-extended.
    Size,       ///< Value.
    ErrorFlag,  ///< Address of an i64, set on an index out of range.
    /// What the ErrorFlag just before it is set to. If this is odd, the kernel
    /// then traps.
    ErrorTag,
  };
  KindTy Kind = Address;
  unsigned Index = 0;
  Expr Value;
  bool operator==(const LaunchArgument &) const = default;
};

/// What boxes of a tensor look like, as the words of a launch's arguments. The
/// device encodes them in place.
struct TensorMap {
  uint64_t Address;
  /// Along a line, across the lines, and along all other axes together.
  uint64_t Extents[3];
  uint64_t Strides[2];          ///< Of the last two, in bytes.
  uint64_t ElementBytes, Lines; ///< A box has so many lines of 128 bytes.
  uint64_t Unused[8];
  static constexpr size_t Words = 16;
};

struct Launch {
  /// An index into LaunchPlan::Kernels. None is a library matmul, whose
  /// arguments are the addresses of A, B and the result. Each has a stride of 1
  /// on one of its last two axes, and batch axes that merge into one stride.
  std::optional<unsigned> Kernel;
  Expr Grid = 1; ///< Blocks, a multiple of the cluster's. 0 launches nothing.
  std::vector<LaunchArgument> Arguments;
};

struct KernelInfo {
  std::string Name;
  unsigned Block = 1;
  unsigned Cluster = 1;     ///< Compiled into the kernel.
  unsigned SharedBytes = 0; ///< All of it dynamic.
  /// The kernel itself waits for the one ahead, so it may be launched with
  /// programmatic stream serialisation.
  bool EarlyLaunch = false;
  /// So many end its arguments. Together they are its last parameter.
  unsigned TensorMaps = 0;
};

struct LaunchPlan {
  std::vector<Buffer> Buffers;
  /// The buffer of each output. Its Place is Input if the output updates that
  /// input or is a view of it; otherwise it is that Output, at offset 0.
  std::vector<unsigned> Outputs;
  std::vector<KernelInfo> Kernels;
  std::vector<Launch> Launches;
  Expr WorkspaceBytes; ///< The workspace must be aligned to 256 bytes.
  /// The plan is right only for sizes that meet these, and for tensors with the
  /// strides and alignment that the graph declares.
  std::vector<Condition> Guards;
};
} // namespace weft

#endif // WEFT_KERNELIR_LAUNCHPLAN_H
