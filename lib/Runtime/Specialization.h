//===- Specialization.h - A program compiled for some calls ---------------===//
#ifndef WEFT_LIB_RUNTIME_SPECIALIZATION_H
#define WEFT_LIB_RUNTIME_SPECIALIZATION_H

#include "Launcher.h"
#include "weft/Device/HostCode.h"

namespace weft {
struct ContextState;
struct OpenDevice;
struct SharedKernel;

struct Specialization {
  struct Kernel {
    KernelInfo Info;
    std::string Key; ///< Equal for identical kernels.
    std::string Binary;
    /// Null until a call has chosen this specialisation.
    std::shared_ptr<SharedKernel> Shared;
  };

  // The disk holds these, without what is loaded.
  launcher::Object Launcher;
  SizeRule Rule = SizeRule::Tuned;
  bool NeedsFlag = false;
  /// Whether cuBLASLt was found, if the plan depends on that.
  std::optional<bool> HadLibrary;
  /// For each output, the input that holds it, or -1.
  std::vector<int64_t> Aliases;
  std::vector<Kernel> Kernels;

  std::unique_ptr<HostCode> Code; ///< The launcher, loaded.

  /// Whether it serves \p Args. If so, this fills Launcher.NumValues \p Values.
  bool bind(const Arguments &Args, int64_t *Values) const {
    return Code->get<launcher::BindFunction>(0)(
        Args.Inputs.data(),
        Args.Outputs.empty() ? nullptr : Args.Outputs.data(), Args.Sizes.data(),
        Values);
  }
};

/// What a call needs compiled.
struct Request {
  const Module &Source;
  StringRef SourceDigest;
  const Arguments &Args;
  const Binding &Bound;
  CompileOptions Options;
  bool MayCompile;
};

/// Opening cuBLASLt takes longer than most compilations. So this plans as if it
/// were there, and asks \p On only if the plan calls it. \p HadLibrary then
/// gets the answer.
Expected<Compilation> planFor(Device &On, const Module &M,
                              const SymbolValues &Sizes, CompileOptions Options,
                              const OpenSymbols &Open = {},
                              std::optional<bool> *HadLibrary = nullptr);

/// Finds a specialisation in memory or on disk, or compiles one. Null if there
/// is none, and the request forbids compiling.
Expected<std::shared_ptr<const Specialization>>
specialize(ContextState &State, OpenDevice &On, const Request &R);
} // namespace weft

#endif // WEFT_LIB_RUNTIME_SPECIALIZATION_H
