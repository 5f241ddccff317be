//===- Kernels.cpp - Times programs on the device -------------------------===//
#include "Bench.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include <atomic>
#include <cmath>

using namespace weft;
using namespace weft::tool;
using llvm::formatv;

namespace {
/// One schedule of a workload.
struct Candidate {
  std::string Name;
  std::optional<Function> Callee;
  Error Failure;
  /// What the scheduler says of each kernel.
  std::string Choice;
  double Seconds = 0;
  /// Of the floor: each input read and each output written once.
  double Bytes = 0;
  uint64_t Launches = 0;
  uint32_t Registers = 0, SpillBytes = 0;
};

struct Entry {
  const Workload *Work;
  /// The scheduler's choice comes first. Without a sweep it is alone.
  std::deque<Candidate> Candidates;
};

class KernelSuite : public benchmark::BenchmarkReporter {
public:
  explicit KernelSuite(const Settings &S)
      : S(S), Device(exitOnError(S.Owner.describe(S.Device))) {}
  bool run(const std::vector<Workload> &Workloads);

private:
  Call callOf(const Workload &W, Span<DLTensor> Inputs = {}) const {
    return Call(Inputs).on(S.Device).with(W.Sizes);
  }
  Expected<unsigned> plan(const Workload &W, unsigned Index,
                          Candidate &C) const;
  Error compile(const Workload &W, const Candidate &C) const;
  void compileAll();
  Error measure(const Workload &W, Candidate &C);
  void runBenchmark(benchmark::State &State, Entry &E, Candidate &C);
  double shareOf(const Candidate &C) const {
    return C.Bytes / C.Seconds / Bandwidth;
  }
  static const Candidate &bestOf(const Entry &E);
  void summarize() const;
  void saveWinners() const;

  bool ReportContext(const Context &) override;
  void ReportRuns(const std::vector<Run> &) override;

  const Settings &S;
  WeftDeviceInfo Device;
  std::deque<Entry> Entries;
  bool Compiled = false, HasHeading = false;
  double Bandwidth = 0;
  /// The candidates of one workload share their inputs.
  const Workload *Loaded = nullptr;
  std::vector<Array> Inputs;
  /// What was timed last.
  const Entry *LastEntry = nullptr;
  const Candidate *Last = nullptr;
};
} // namespace

/// Makes candidate \p Index, and gives the number that the scheduler has.
Expected<unsigned> KernelSuite::plan(const Workload &W, unsigned Index,
                                     Candidate &C) const {
  Expected<Function> F =
      Function::parse(S.Owner, W.Program.Text, S.Compile(Index));
  if (!F)
    return F.error();
  C.Callee = *F;
  if (!S.Sweep)
    return 1u;
  Expected<std::string> Text = F->emit("report", callOf(W));
  if (!Text)
    return Text.error();
  Choices Report = readChoices(*Text);
  C.Choice = Report.Text;
  return Report.Candidates;
}

Error KernelSuite::compile(const Workload &W, const Candidate &C) const {
  if (!S.Check)
    return C.Callee->prepare(callOf(W)).error();
  Expected<std::vector<Array>> Random = C.Callee->createInputs(callOf(W));
  return Random ? C.Callee->check(callOf(W, views(*Random))).error()
                : Random.error();
}

/// Compiles and checks in parallel, while nothing is being timed.
void KernelSuite::compileAll() {
  std::vector<std::function<void()>> Tasks;
  std::atomic<unsigned> Done = 0;
  for (Entry &E : Entries)
    for (auto [Index, C] : llvm::enumerate(E.Candidates))
      Tasks.push_back([&, &W = *E.Work, Index = Index, &C = C] {
        if (Index && !C.Failure)
          C.Failure = plan(W, Index, C).error();
        if (!C.Failure)
          C.Failure = compile(W, C);
        if (llvm::errs().is_displayed())
          std::fprintf(stderr, "%s %u\r", S.Check ? "checked" : "compiled",
                       ++Done);
      });
  // A check holds all of a program's tensors in the host's memory.
  runAll(Tasks, /*CoresEach=*/S.Check ? 4 : 1);
}

Error KernelSuite::measure(const Workload &W, Candidate &C) {
  if (std::exchange(Loaded, &W) != &W || Inputs.empty()) {
    Inputs.clear();
    Expected<std::vector<Array>> Random = C.Callee->createInputs(callOf(W));
    if (!Random)
      return Random.error();
    Inputs = *Random;
  }
  std::vector<DLTensor> Views = views(Inputs);
  Call Counted = callOf(W, Views);
  WeftCounters Count = {sizeof(WeftCounters)};
  Counted.Counters = &Count;
  Expected<std::vector<Array>> Outputs = C.Callee->run(Counted);
  if (!Outputs)
    return Outputs.error();
  if (Error Err = S.Owner.wait(S.Device))
    return Err;
  C.Launches = Count.Launches;
  C.Bytes = 0;
  for (const Array &Tensor : llvm::concat<const Array>(Inputs, *Outputs))
    C.Bytes += Tensor.bytes();

  // Nothing runs in this call, so any aligned address that a tensor map can
  // hold serves as its workspace.
  std::vector<DLTensor> Results = views(*Outputs);
  Call Observed = Call(Views, Results).on(S.Device).with(W.Sizes);
  Observed.Workspace = reinterpret_cast<void *>(uintptr_t(1) << 42);
  Observed.WorkspaceBytes = size_t(1) << 42;
  Observed.User = &C;
  Observed.Intercept = [](void *User, const WeftLaunch *Launch) {
    Candidate &Seen = *static_cast<Candidate *>(User);
    Seen.Registers = std::max(Seen.Registers, Launch->Registers);
    Seen.SpillBytes = std::max(Seen.SpillBytes, Launch->SpillBytes);
  };
  // A library's kernels cannot be intercepted.
  if (Error Err = C.Callee->call(Observed);
      Err && Err.code() != WeftErrorUnsupported)
    return Err;

  rest();
  Expected<double> Seconds = C.Callee->time(callOf(W, Views), S.Cache);
  C.Seconds = Seconds ? *Seconds : 0;
  return Seconds.error();
}

void KernelSuite::runBenchmark(benchmark::State &State, Entry &E,
                               Candidate &C) {
  if (!std::exchange(Compiled, true)) {
    compileAll();
    Bandwidth = copyBandwidth(S);
  }
  LastEntry = &E;
  Last = &C;
  if (!C.Failure)
    C.Failure = measure(*E.Work, C);
  if (C.Failure) {
    llvm::errs() << E.Work->Program.describe(C.Failure);
    return State.SkipWithError(C.Failure.message().c_str());
  }
  for (auto _ : State)
    State.SetIterationTime(C.Seconds);
  State.counters = {{"GB/s", C.Bytes / C.Seconds / 1e9},
                    {"copy GB/s", Bandwidth / 1e9},
                    {"share", shareOf(C)},
                    {"kernels", double(C.Launches)},
                    {"registers", double(C.Registers)},
                    {"spill bytes", double(C.SpillBytes)}};
  State.SetLabel(C.Choice.c_str());
}

const Candidate &KernelSuite::bestOf(const Entry &E) {
  return *llvm::min_element(
      E.Candidates, [](const Candidate &A, const Candidate &B) {
        return A.Seconds && (!B.Seconds || A.Seconds < B.Seconds);
      });
}

bool KernelSuite::ReportContext(const Context &) { return true; }

void KernelSuite::ReportRuns(const std::vector<Run> &Runs) {
  if (Runs.empty() || Runs[0].run_type != Run::RT_Iteration)
    return;
  llvm::raw_ostream &OS = llvm::outs();
  if (!std::exchange(HasHeading, true))
    OS << formatv(
        "{0}, copy {1:F0} GB/s{2}\n{3,-30}{4,10}{5,7}{6,8}{7,8}{8,6}{9,7}\n",
        Device.Name, Bandwidth / 1e9,
        S.onGPU() ? "" : "; these times say nothing about a GPU", "", "us",
        "GB/s", "share", "kernels", "regs", "spills");
  const Candidate &C = *Last;
  OS << formatv("{0,-30}", C.Name);
  if (C.Failure)
    OS << "    FAILED\n";
  else
    OS << formatv("{0,10:F1}{1,7:F0}{2,8:P1}{3,8}{4,6}{5,7}{6}{7}\n",
                  C.Seconds * 1e6, C.Bytes / C.Seconds / 1e9, shareOf(C),
                  C.Launches, C.Registers, C.SpillBytes,
                  C.Choice.empty() ? "" : "  ", C.Choice);
  const Candidate &First = LastEntry->Candidates.front(),
                  &Best = bestOf(*LastEntry);
  if (S.Sweep && &C == &LastEntry->Candidates.back() && First.Seconds)
    OS << formatv("  the first is {0:P1} slower than the best, {1}\n",
                  First.Seconds / Best.Seconds - 1, Best.Name);
  OS.flush();
}

/// Tensors that fit in the L2 cache are bound by latency, so they do not count.
void KernelSuite::summarize() const {
  double Chosen = 0, Best = 0;
  const Candidate *Worst = nullptr;
  unsigned Large = 0;
  for (const Entry &E : Entries) {
    const Candidate &C = E.Candidates.front();
    if (!C.Seconds || C.Bytes <= Device.L2Bytes)
      continue;
    ++Large;
    Chosen += std::log(shareOf(C));
    Best += std::log(shareOf(bestOf(E)));
    Worst = Worst && shareOf(*Worst) < shareOf(C) ? Worst : &C;
  }
  if (!Large)
    return;
  llvm::outs() << formatv(
      "geometric mean of {0} larger than L2: {1:P1}; lowest: {2} at {3:P1}\n",
      Large, std::exp(Chosen / Large), Worst->Name, shareOf(*Worst));
  if (S.Sweep)
    llvm::outs() << formatv("with the best candidates: {0:P1}\n",
                            std::exp(Best / Large));
}

void KernelSuite::saveWinners() const {
  for (const Entry &E : Entries) {
    const Candidate &Best = bestOf(E);
    if (!Best.Seconds)
      continue;
    std::string Text =
        E.Work->Program.take(Best.Callee->emit("schedule", callOf(*E.Work)));
    std::string Name = E.Work->Name;
    llvm::replace(Name, '/', '_');
    writeFile(S.SaveDirectory + "/" + Name + ".weft",
              [&](llvm::raw_ostream &OS) { OS << Text; });
  }
}

bool KernelSuite::run(const std::vector<Workload> &Workloads) {
  if (!S.SaveDirectory.empty())
    if (std::error_code Code =
            llvm::sys::fs::create_directories(S.SaveDirectory))
      fail(S.SaveDirectory, "cannot create the directory: " + Code.message());

  // The filter is applied here, so that nothing is compiled in vain.
  std::vector<std::function<void()>> Tasks;
  for (const Workload &W : Workloads)
    if (passesFilter(W.Name))
      Tasks.push_back([this, &E = Entries.emplace_back(&W)] {
        Candidate &First = E.Candidates.emplace_back();
        Expected<unsigned> Count = plan(*E.Work, 0, First);
        First.Failure = Count.error();
        E.Candidates.resize(Count ? std::max(*Count, 1u) : 1);
      });
  runAll(Tasks);
  if (Entries.empty())
    failUsage("no workload matches '" + benchmark::GetBenchmarkFilter() + "'");

  for (Entry &E : Entries)
    for (auto [Index, C] : llvm::enumerate(E.Candidates)) {
      C.Name = E.Work->Name + (S.Sweep ? "#" + llvm::utostr(Index) : "");
      benchmark::RegisterBenchmark(C.Name.c_str(),
                                   [this, &E, &C = C](benchmark::State &State) {
                                     runBenchmark(State, E, C);
                                   })
          ->UseManualTime()
          ->Iterations(1)
          ->Unit(benchmark::kMicrosecond);
    }
  benchmark::RunSpecifiedBenchmarks(S.OwnFormat ? nullptr : this, ".");
  if (!S.OwnFormat)
    summarize();
  if (!S.SaveDirectory.empty())
    saveWinners();
  bool Good = llvm::all_of(Entries, [](const Entry &E) {
    return llvm::none_of(E.Candidates,
                         [](const Candidate &C) { return bool(C.Failure); });
  });
  if (Good && S.Check && Compiled && !S.OwnFormat)
    llvm::outs() << "all match the interpreter\n";
  return Good;
}

bool tool::timeKernels(const Settings &S,
                       const std::vector<Workload> &Workloads) {
  return KernelSuite(S).run(Workloads);
}
