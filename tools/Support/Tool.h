//===- Tool.h - What the command-line tools share -------------------------===//
#ifndef WEFT_TOOLS_SUPPORT_TOOL_H
#define WEFT_TOOLS_SUPPORT_TOOL_H

#include "weft/Weft.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/MemoryBuffer.h"

namespace weft::tool {
using llvm::StringRef;
using llvm::Twine;
namespace cl = llvm::cl;

/// Both print a message. Bad input exits with 1, and bad usage with 2.
[[noreturn]] void fail(StringRef File, const Twine &Message);
[[noreturn]] void failUsage(const Twine &Message);

/// These exit on failure. A file appears whole or not at all, and "-" is the
/// standard stream.
std::unique_ptr<llvm::MemoryBuffer> readFile(StringRef Path);
void writeFile(StringRef Path,
               llvm::function_ref<void(llvm::raw_ostream &)> Write);

/// A program's text, for messages that show the place.
struct Source {
  std::string Path, Text;

  static Source read(StringRef Path);
  /// `file:line:column: error: cause`, the line and a caret.
  std::string describe(const Error &Err) const;
  /// Exits with 1 on a failure.
  template <typename T> T take(Expected<T> Result) const {
    take(Result.error());
    return *std::move(Result);
  }
  void take(const Error &Err) const;
};

/// The options of every tool.
struct CommandLine {
  cl::OptionCategory Category{"Weft"};
  cl::list<std::string> Dims{"dim", cl::value_desc("NAME=SIZE"),
                             cl::cat(Category),
                             cl::desc("The value of a symbolic size")};
  cl::opt<std::string> Arch{
      "arch", cl::init("sm_90"), cl::value_desc("sm_NN"), cl::cat(Category),
      cl::desc("The architecture, where no GPU is used (default sm_90)")};
  cl::opt<bool> Strict{
      "strict", cl::cat(Category),
      cl::desc("IEEE division and roots, library accuracy, no contraction")};
  cl::opt<bool> BatchInvariant{
      "batch-invariant", cl::cat(Category),
      cl::desc("Give a row the same bits in any batch")};
  cl::opt<bool> NoLibrary{"no-library", cl::cat(Category),
                          cl::desc("Generate a kernel for every matmul")};

  cl::opt<std::string> Calibration{
      "calibration", cl::value_desc("FILE"), cl::cat(Category),
      cl::desc("Schedule for the rates from weft-bench --calibrate")};

  /// Exits on --help, --version and bad usage.
  void parse(llvm::ArrayRef<const char *> Arguments, StringRef Overview);
  /// Exits if the calibration is bad.
  Context createContext() const;
  Options compileOptions(unsigned Candidate = 0) const;
  /// Every combination of the sizes that `--dim NAME=1,2,3` lists.
  std::vector<std::vector<WeftSize>> sweeps();
  /// For tools that take one size for each name.
  std::vector<WeftSize> sizes();

private:
  std::deque<std::string> Names;
};

/// The option --device.
class DeviceOption {
public:
  explicit DeviceOption(cl::OptionCategory &Category);
  /// Exits if a GPU is asked for and there is none.
  DLDevice choose(const Context &Owner) const;

private:
  enum Choice { Auto, CUDA, Simulator };
  cl::opt<Choice> Chosen;
};
} // namespace weft::tool

#endif // WEFT_TOOLS_SUPPORT_TOOL_H
