//===- Bench.h - The suites of weft-bench ---------------------------------===//
#ifndef WEFT_TOOLS_WEFT_BENCH_BENCH_H
#define WEFT_TOOLS_WEFT_BENCH_BENCH_H

#include "Support/Tool.h"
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

/// Each runs its benchmarks, and says whether all went well.
bool timeKernels(const Settings &S, const std::vector<Workload> &Workloads);
bool timeCalls(const Settings &S);
bool timeCompiles(const Settings &S);
bool watchMemory(const Settings &S);

/// Prints the milliseconds of each built-in workload's first call.
void printFirstCalls(const Settings &S);
} // namespace weft::tool

#endif // WEFT_TOOLS_WEFT_BENCH_BENCH_H
