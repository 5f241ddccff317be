//===- Launcher.h - The host code of a specialisation ---------------------===//
// Every size expression of a LaunchPlan is compiled into two functions. They
// are all that a call needs of the plan, and all of it that the disk keeps.
#ifndef WEFT_LIB_RUNTIME_LAUNCHER_H
#define WEFT_LIB_RUNTIME_LAUNCHER_H

#include "Signature.h"

namespace weft::launcher {
/// Checks the guards and layouts, after Signature::checkTypes(), and fills
/// \p Values: the bytes of workspace; each output's offset, extents and
/// strides; and what LaunchFunction needs. \p Outputs may be null.
using BindFunction = bool(const TensorRef *Inputs, const TensorRef *Outputs,
                          const int64_t *Sizes, int64_t *Values);

/// Makes one launch, and says whether to go on. \p Frame holds the grid, the
/// arguments and, for the simulator, their regions. For the kernel -1, it holds
/// the address of scratch memory and a Matmul.
using StepFunction = bool(void *State, int32_t Kernel, uint32_t NumArguments,
                          const uint64_t *Frame);

/// Takes every step. \p Bases has the address of each input (or its bits, if it
/// is on the host), of each output, of the workspace and of the error flag, and
/// then the error tag.
using LaunchFunction = void(const int64_t *Values, const uint64_t *Bases,
                            StepFunction *Step, void *State);

constexpr StringRef Exports[] = {"bind", "launch"};

struct Object {
  std::string Bytes;
  uint64_t NumValues = 0;
};
Expected<Object> compile(const Graph &G, const Binding &Bound,
                         const LaunchPlan &Plan, bool WithRegions);
} // namespace weft::launcher

#endif // WEFT_LIB_RUNTIME_LAUNCHER_H
