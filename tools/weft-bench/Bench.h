//===- Bench.h - The suites of weft-bench ---------------------------------===//
#ifndef WEFT_TOOLS_WEFT_BENCH_BENCH_H
#define WEFT_TOOLS_WEFT_BENCH_BENCH_H

#include "Support/Tool.h"
#include "llvm/Support/JSON.h"
#include <benchmark/benchmark.h>

namespace weft::tool {
struct Settings {
  Context Owner;
  DLDevice Device = Host;
  /// The compile options for a candidate.
  std::function<Options(unsigned)> Compile;
  L2 Cache = L2::Cold;
  bool Check = false, Sweep = false;
  /// Where a sweep's winners go, if anywhere.
  std::string SaveDirectory;
  /// Whether the user has asked for one of Google Benchmark's formats.
  bool OwnFormat = false;
  /// This program, for measurements that need a new process.
  std::string Executable;

  bool onGPU() const { return Device.device_type == kDLCUDA; }
};

/// A program at one point of its symbolic sizes.
struct Workload {
  std::string Name;
  Source Program;
  std::vector<WeftSize> Sizes = {};
};

/// The files that are built in: those of bench/, or of a folder in it.
std::vector<Workload> builtIn(StringRef Folder = "");

/// Whether --benchmark_filter selects the workload.
bool passesFilter(StringRef Name);
/// Sleeps briefly. Sustained load lowers the clock, which would penalise what
/// is timed later.
void rest();
/// Runs \p Tasks on this thread and on as many others as will start, up to one
/// for every \p CoresEach cores.
void runAll(llvm::ArrayRef<std::function<void()>> Tasks,
            unsigned CoresEach = 1);

/// What a report says of the scheduler's choice.
struct Choices {
  std::string Text; ///< The tilings of all kernels.
  unsigned Candidates;
};
Choices readChoices(StringRef Report);

/// Bytes a second, read plus written: the best of the driver's copy and of two
/// kernels.
double copyBandwidth(const Settings &S);
/// Measures the device, and returns the contents of a calibration file.
llvm::json::Object calibrate(const Settings &S);
/// Times every candidate of the \p Workloads that the file at \p Path lacks,
/// and appends them to it. \p Command is noted there.
void recordSweeps(const Settings &S, llvm::ArrayRef<Workload> Workloads,
                  StringRef Path, StringRef Command);

/// Each runs its benchmarks, and says whether all went well.
bool timeKernels(const Settings &S, const std::vector<Workload> &Workloads);
bool timeCalls(const Settings &S);
bool timeCompiles(const Settings &S);
bool watchMemory(const Settings &S);

/// Prints the milliseconds of each built-in workload's first call.
void printFirstCalls(const Settings &S);
} // namespace weft::tool

#endif // WEFT_TOOLS_WEFT_BENCH_BENCH_H
