//===- weft/Runtime/Function.h - A program that can be called -------------===//
#ifndef WEFT_RUNTIME_FUNCTION_H
#define WEFT_RUNTIME_FUNCTION_H

#include "weft/Compiler/Compile.h"
#include "weft/Device/BadIndices.h"
#include "weft/Runtime/Context.h"

namespace weft {
/// A tensor that somebody else owns.
struct TensorRef {
  /// The element whose indices are all 0. Where nothing runs it may be null,
  /// which stands for an aligned address.
  void *Data = nullptr;
  const int64_t *Extents = nullptr;
  const int64_t *Strides = nullptr; ///< In elements. Null means row-major.
  unsigned Rank = 0;
  DType Type = DType::F32;

  ArrayRef<int64_t> extents() const { return {Extents, Rank}; }
};

/// What an output looks like for some inputs. The arrays are borrowed.
struct OutputLayout {
  DType Type;
  ArrayRef<int64_t> Extents, Strides;
  /// The input that this output updates or is a view of, and how many bytes
  /// after that input's Data it starts. Such an output needs no memory.
  std::optional<unsigned> Input;
  int64_t Offset = 0;
  /// The memory that any other needs, aligned to 16 bytes.
  size_t Bytes = 0;
};

/// The tensors of a call, which select a specialisation.
struct Arguments {
  /// On the device, but for those that the graph declares Input::OnHost.
  ArrayRef<TensorRef> Inputs;
  /// One for each output, in any layout, or none to leave the layouts to Weft.
  /// For an output that updates an input, give that input or a null Data. A
  /// written tensor that shares an element with another is ErrorCode::Overlap.
  ArrayRef<TensorRef> Outputs;
  /// The values of Function::freeSymbols().
  ArrayRef<int64_t> Sizes;
};

struct CallOptions {
  Stream Queue = nullptr;
  /// If not, a call that no cache can serve is ErrorCode::NotCompiled.
  bool MayCompile = true;
  /// Needed where no outputs are given. It is told of each output in turn and
  /// returns its memory, which is ignored for one with OutputLayout::Input.
  llvm::function_ref<Expected<void *>(unsigned Index, const OutputLayout &)>
      AllocateOutput;
  /// The workspace, aligned to 256 bytes. If it is null, the call gets one from
  /// Allocate, or else from Device::allocateAsync().
  void *Workspace = nullptr;
  size_t WorkspaceBytes = 0;
  /// Null means out of memory. Free, if any, is called once all is enqueued.
  llvm::function_ref<void *(size_t Bytes)> Allocate;
  llvm::function_ref<void(void *Memory)> Free;
  /// If set, it receives each launch instead of the device. A call that uses a
  /// workspace must then be given one, and a library matmul is
  /// ErrorCode::Unsupported.
  llvm::function_ref<Error(const LoadedKernel &, const Dispatch &)> Intercept;
  /// The call adds its counts to this.
  Counters *Count = nullptr;
};

/// What a call with some arguments will need. It borrows from the function.
struct Prepared {
  std::vector<OutputLayout> Outputs;
  size_t WorkspaceBytes = 0;
  std::vector<const LoadedKernel *> Kernels;
  /// Holds the outputs' extents and strides.
  std::unique_ptr<int64_t[]> Storage;
};

/// A module and its specialisations. Thread-safe.
class Function {
public:
  /// With CompileOptions::LibraryMatmul, devices that have the library use it.
  Function(std::shared_ptr<Context> Owner, Module Source,
           const CompileOptions &Options = {.LibraryMatmul = true},
           const BadIndexOptions &BadIndices = {});
  ~Function();

  const Module &source() const;
  /// The symbols that the inputs' extents do not determine, sorted by name.
  ArrayRef<std::string> freeSymbols() const;
  /// The value that \p Args give each symbol.
  Expected<SymbolValues> sizesOf(const Arguments &Args) const;
  unsigned numSpecializations() const;

  /// Enqueues the program on \p On, a device of the function's context. A warm
  /// call takes no lock and allocates nothing on the heap.
  Error call(Device &On, const Arguments &Args, const CallOptions &Options);
  /// Compiles ahead and infers the outputs. Reads no tensor's data. Outputs
  /// that are then given in the inferred layouts need no second compilation.
  Expected<Prepared> prepare(Device &On, const Arguments &Args,
                             bool MayCompile = true);
  /// What a first call would compile, for its stages: with \p Args, or with the
  /// declared inputs at \p Sizes. Uses no cache.
  Expected<Compilation> inspect(Device &On, const Arguments &Args) const;
  Expected<Compilation> inspect(Device &On, const SymbolValues &Sizes) const;

private:
  struct State;
  std::unique_ptr<State> Self;
};
} // namespace weft

#endif // WEFT_RUNTIME_FUNCTION_H
