//===- Host.cpp - Times calls and the compiler on the host ----------------===//
#include "Bench.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/DynamicLibrary.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"
#include <chrono>
#include <sys/resource.h>

using namespace weft;
using namespace weft::tool;
using benchmark::State;

static double secondsOf(llvm::function_ref<void()> Work) {
  auto Start = std::chrono::steady_clock::now();
  Work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - Start)
      .count();
}

static double median(std::vector<double> Values) {
  llvm::sort(Values);
  return Values[Values.size() / 2];
}

/// A benchmark that runs once and returns its own time.
static void addBenchmark(const Twine &Name, benchmark::TimeUnit Unit,
                         std::function<double(State &)> Measure) {
  benchmark::RegisterBenchmark(Name.str().c_str(),
                               [Measure](State &Run) {
                                 for (auto _ : Run)
                                   Run.SetIterationTime(Measure(Run));
                               })
      ->UseManualTime()
      ->Iterations(1)
      ->Unit(Unit);
}

namespace {
/// What a host that uses the driver itself would do.
class Driver {
public:
  /// Makes the first GPU's primary context current.
  Driver() {
    void *Primary = nullptr;
    int Device = 0;
    call("cuDeviceGet", &Device, 0);
    call("cuDevicePrimaryCtxRetain", &Primary, Device);
    call("cuCtxSetCurrent", Primary);
  }
  template <typename... Ts> auto find(const char *Name) {
    return reinterpret_cast<int (*)(Ts...)>(Library.getAddressOfSymbol(Name));
  }
  template <typename... Ts> void call(const char *Name, Ts... Arguments) {
    if (int Status = find<Ts...>(Name)(Arguments...))
      fail(Name, "CUDA error " + Twine(Status));
  }

private:
  llvm::sys::DynamicLibrary Library =
      llvm::sys::DynamicLibrary::getPermanentLibrary("libcuda.so.1");
};

/// A one-kernel program that is small enough for the GPU to keep up.
struct SmallNorm {
  static constexpr int64_t MaxBatch = 16, Length = 256;
  const Settings &S;
  Jit Traced;
  Array X, W, Y;

  SmallNorm(const Settings &S, const Context &Owner)
      : S(S), Traced(jit(body, {Owner, S.Compile(0), {{0, 0, "B"}}})),
        X(tensor({MaxBatch, Length})), W(tensor({Length})),
        Y(tensor({MaxBatch, Length})) {}
  static Tensor body(const Tensor &X, const Tensor &W) {
    return X * rsqrt(mean(X * X, -1, /*KeepDims=*/true) + 1e-6) * W;
  }
  Array tensor(std::vector<int64_t> Shape) const {
    std::vector<float> Ones(MaxBatch * Length, 1);
    return exitOnError(
        S.Owner.copy(Array(DType::F32, Shape, Ones.data()), S.Device));
  }
  /// Without a GPU the launch is dropped, which leaves Weft's own share.
  template <typename CalleeTy>
  void call(const CalleeTy &Callee, int64_t Batch) {
    X.shape[0] = Y.shape[0] = Batch;
    DLTensor Inputs[] = {X, W}, Outputs[] = {Y};
    Call C(Inputs, Outputs);
    if (!S.onGPU())
      C.Intercept = [](void *, const WeftLaunch *) {};
    exitOnError(Callee.call(C));
  }
  Function function() const { return exitOnError(Traced.trace({X, W})); }
};
} // namespace

/// One kernel whose calls encode tensor maps, on sm_90.
static Workload fusedMatmul(int64_t Rows, int64_t Width) {
  return {"matmul",
          {"matmul",
           llvm::formatv("func f(x: bf16[{0}, {1}], w: bf16[{1}, {1}], "
                         "b: bf16[{1}]) {{ return gelu(x @ transpose(w) + b) }",
                         Rows, Width)}};
}

using OneCall = std::function<void(int)>;

/// For each kind of call, the median over rounds that are too short to fill the
/// driver's queue. The kinds take turns, as the host's speed drifts.
static std::vector<double> secondsPerCall(const Settings &S,
                                          llvm::ArrayRef<OneCall> Kinds) {
  constexpr int Calls = 256, Rounds = 101;
  std::vector<std::vector<double>> Times(Kinds.size());
  for (int Round = 0; Round < Rounds; ++Round)
    for (size_t Kind = 0; Kind < Kinds.size(); ++Kind) {
      double Seconds = secondsOf([&] {
        for (int I = 0; I < Calls; ++I)
          Kinds[Kind](I);
      });
      Times[Kind].push_back(Seconds / Calls);
      exitOnError(S.Owner.wait(S.Device));
    }
  std::vector<double> Medians;
  llvm::transform(Times, std::back_inserter(Medians), median);
  return Medians;
}

/// The seconds for a call of \p Work, and for a bare launch of the kernel that
/// \p F has for \p C.
static std::vector<double> besideBareLaunch(const Settings &S,
                                            const OneCall &Work,
                                            const Function &F, Call C,
                                            Driver &CUDA) {
  struct Seen {
    WeftLaunch Launch;
    std::vector<uint64_t> Arguments;
  } Only;
  C.User = &Only;
  C.Intercept = [](void *User, const WeftLaunch *L) {
    *static_cast<Seen *>(User) = {
        *L, {L->Arguments, L->Arguments + L->NumArguments}};
  };
  exitOnError(F.call(C));
  std::vector<void *> Parameters;
  for (uint64_t &Argument : Only.Arguments)
    Parameters.push_back(&Argument);
  using U = unsigned;
  auto Launch =
      CUDA.find<void *, U, U, U, U, U, U, U, void *, void **, void **>(
          "cuLaunchKernel");
  const WeftLaunch &L = Only.Launch;
  auto Bare = [&](int) {
    if (int Status = Launch(L.Function, L.Grid, 1, 1, L.Block, 1, 1,
                            L.SharedBytes, nullptr, Parameters.data(), nullptr))
      fail("cuLaunchKernel", "CUDA error " + Twine(Status));
  };
  return secondsPerCall(S, {Work, Bare});
}

void tool::printFirstCalls(const Settings &S) {
  std::vector<Workload> All = builtIn();
  All.push_back(fusedMatmul(8192, 2048));
  for (const Workload &W : All) {
    std::optional<Function> F;
    std::optional<Function::Plan> Ready;
    double Seconds = secondsOf([&] {
      F = W.Program.take(
          Function::parse(S.Owner, W.Program.Text, S.Compile(0)));
      Ready = W.Program.take(F->prepare(Call().on(S.Device)));
    });
    // The simulator would take minutes for the launch itself.
    if (S.onGPU()) {
      std::vector<Array> Inputs =
          W.Program.take(F->createInputs(Call().on(S.Device)));
      for (Array &Output : Ready->Outputs)
        Output = W.Program.take(S.Owner.allocate(Output));
      Seconds += secondsOf([&] {
        W.Program.take(F->call({views(Inputs), views(Ready->Outputs)}));
      });
      W.Program.take(S.Owner.wait(S.Device));
    }
    llvm::outs() << Seconds << '\n';
  }
}

/// Runs printFirstCalls() in a new process, with its cache in \p Directory.
static double firstCalls(const Settings &S, const std::string &Directory,
                         State &Run) {
  std::string Log = Directory + "/times";
  setenv("WEFT_CACHE_DIR", (Directory + "/cache").c_str(), /*overwrite=*/1);
  setenv("CUDA_CACHE_DISABLE", "1", /*overwrite=*/1);
  if (llvm::sys::ExecuteAndWait(S.Executable,
                                {S.Executable, "--first-calls", "--device",
                                 S.onGPU() ? "cuda" : "sim"},
                                std::nullopt,
                                {std::nullopt, StringRef(Log), std::nullopt}))
    fail(S.Executable, "the first calls failed");
  std::vector<double> Times;
  std::unique_ptr<llvm::MemoryBuffer> Lines = readFile(Log);
  for (StringRef Line : llvm::split(Lines->getBuffer().trim(), '\n'))
    llvm::to_float(Line, Times.emplace_back());
  (void)llvm::sys::fs::remove(Log);
  Run.counters["matmul_ms"] = Times.back() * 1e3;
  Times.pop_back();
  Run.counters["first_in_process_ms"] = Times[0] * 1e3;
  Run.counters["slowest_ms"] = *llvm::max_element(Times) * 1e3;
  Run.SetLabel("median of the suite");
  return median(Times);
}

bool tool::timeCalls(const Settings &S) {
  std::optional<Driver> CUDA;
  if (S.onGPU())
    CUDA.emplace();
  SmallNorm Norm(S, S.Owner);
  Function F = Norm.function();
  DLTensor NormInputs[] = {Norm.X, Norm.W}, NormOutputs[] = {Norm.Y};
  auto Beside = [&](const char *Name, const Function &Bare, const Call &C,
                    const OneCall &Work) {
    addBenchmark(Twine("call/") + Name, benchmark::kNanosecond,
                 [&, C, Work](State &Run) {
                   if (!CUDA)
                     return secondsPerCall(S, Work)[0];
                   // The bare launch is of the largest batch.
                   Norm.call(F, SmallNorm::MaxBatch);
                   std::vector<double> Both =
                       besideBareLaunch(S, Work, Bare, C, *CUDA);
                   Run.counters["bare_launch_ns"] = Both[1] * 1e9;
                   Run.counters["extra_ns"] = (Both[0] - Both[1]) * 1e9;
                   return Both[0];
                 });
  };
  auto Warm = [&](const char *Name, const OneCall &Work) {
    Beside(Name, F, {NormInputs, NormOutputs}, Work);
  };
  Warm("warm", [&](int) { Norm.call(F, SmallNorm::MaxBatch); });
  Warm("changing_batch",
       [&](int I) { Norm.call(F, 1 + I % SmallNorm::MaxBatch); });
  Warm("jit",
       [&](int I) { Norm.call(Norm.Traced, 1 + I % SmallNorm::MaxBatch); });

  Function Matmul = exitOnError(Function::parse(
      S.Owner, fusedMatmul(256, 256).Program.Text, S.Compile(0)));
  std::vector<Array> Operands =
                         exitOnError(Matmul.createInputs(Call().on(S.Device))),
                     Results = exitOnError(Matmul.run(Call(views(Operands))));
  std::vector<DLTensor> Inputs = views(Operands), Outputs = views(Results);
  Call Multiply(Inputs, Outputs);
  if (!S.onGPU())
    Multiply.Intercept = [](void *, const WeftLaunch *) {};
  Beside("matmul", Matmul, Multiply,
         [&](int) { exitOnError(Matmul.call(Multiply)); });

  llvm::SmallString<64> Path;
  if (std::error_code Code =
          llvm::sys::fs::createUniqueDirectory("weft-bench", Path))
    fail("", "cannot create a temporary directory: " + Code.message());
  std::string Directory(Path);
  addBenchmark("first_call/cold", benchmark::kMillisecond, [&](State &Run) {
    (void)llvm::sys::fs::remove_directories(Directory + "/cache");
    return firstCalls(S, Directory, Run);
  });
  addBenchmark("first_call/from_disk", benchmark::kMillisecond,
               [&](State &Run) {
                 if (!llvm::sys::fs::exists(Directory + "/cache"))
                   firstCalls(S, Directory, Run);
                 return firstCalls(S, Directory, Run);
               });
  bool Ran = benchmark::RunSpecifiedBenchmarks();
  (void)llvm::sys::fs::remove_directories(Directory);
  return Ran;
}

/// From the first op of a trace of about \p Ops, made of \p Step, to its PTX.
static double traceToPTX(const Settings &S, int Ops, int OpsPerStep,
                         Tensor (*Step)(const Tensor &, int)) {
  return secondsOf([&] {
    Graph G;
    Tensor X = G.input("x", DType::F32, {1024, 1024});
    for (int I = 0; I < Ops / OpsPerStep; ++I)
      X = Step(X, I);
    G.output(X);
    exitOnError(exitOnError(G.compile(S.Owner, S.Compile(0))).emit("ptx"));
  });
}

bool tool::timeCompiles(const Settings &S) {
  addBenchmark("to_ptx/suite", benchmark::kMillisecond, [&](State &Run) {
    std::vector<double> Times;
    for (const Workload &W : builtIn())
      Times.push_back(secondsOf([&] {
        W.Program.take(
            W.Program
                .take(Function::parse(S.Owner, W.Program.Text, S.Compile(0)))
                .emit("ptx"));
      }));
    auto Slowest = llvm::max_element(Times);
    Run.counters["slowest_ms"] = *Slowest * 1e3;
    Run.SetLabel(
        ("median; the slowest is " + builtIn()[Slowest - Times.begin()].Name)
            .c_str());
    return median(Times);
  });

  // The constants differ from step to step, so that no two kernels are equal.
  static constexpr struct {
    const char *Name;
    int OpsPerStep;
    Tensor (*Step)(const Tensor &, int);
  } Traces[] = {
      {"chain", 2, [](const Tensor &X, int I) { return abs(X - (I + 0.5)); }},
      {"used_twice", 3,
       [](const Tensor &X, int I) { return X * (I + 0.5) - abs(X); }},
      {"slices", 4,
       [](const Tensor &X, int I) {
         int Cut = 1 + I % 1000;
         return concatenate(
             {X[{"...", range(Cut)}], -X[{"...", range(0, Cut)}]}, -1);
       }},
      {"norms", 5, [](const Tensor &X, int I) {
         return X * rsqrt(mean(X * X, I % 2, /*KeepDims=*/true) + (I + 0.5));
       }}};
  for (const auto &Trace : Traces)
    for (int Ops : {1'000, 10'000})
      addBenchmark(Twine("to_ptx/") + Trace.Name + "/" + Twine(Ops),
                   benchmark::kMillisecond, [&, Ops](State &Run) {
                     double Seconds =
                         traceToPTX(S, Ops, Trace.OpsPerStep, Trace.Step);
                     rusage Usage;
                     getrusage(RUSAGE_SELF, &Usage);
                     Run.counters["process_peak_MB"] = Usage.ru_maxrss >> 10;
                     return Seconds;
                   });
  return benchmark::RunSpecifiedBenchmarks();
}

/// Repeats \p Work, and counts how memory grows after the first tenth.
static double growth(const Settings &S, State &Run, int Repeats,
                     llvm::function_ref<void(int)> Work) {
  std::optional<Driver> CUDA;
  if (S.onGPU())
    CUDA.emplace();
  auto Sample = [&](int Sign) {
    exitOnError(S.Owner.wait(S.Device));
    Run.counters["heap_growth_KB"] +=
        Sign * double(llvm::sys::Process::GetMallocUsage() >> 10);
    rusage Usage;
    getrusage(RUSAGE_SELF, &Usage);
    Run.counters["resident_growth_KB"] += Sign * double(Usage.ru_maxrss);
    size_t Free, Total;
    if (CUDA) {
      CUDA->call("cuMemGetInfo_v2", &Free, &Total);
      Run.counters["device_growth_KB"] += Sign * double((Total - Free) >> 10);
    }
  };
  return secondsOf([&] {
           for (int I = 0; I < Repeats; ++I) {
             if (I == Repeats / 10)
               Sample(-1);
             if (I % (Repeats / 100) == 0 && llvm::errs().is_displayed())
               llvm::errs() << I / (Repeats / 100) << "%\r";
             Work(I);
           }
           Sample(+1);
         }) /
         Repeats;
}

bool tool::watchMemory(const Settings &S) {
  addBenchmark("memory/million_calls", benchmark::kMicrosecond,
               [&](State &Run) {
                 SmallNorm Norm(S, S.Owner);
                 return growth(S, Run, 1'000'000, [&](int I) {
                   Norm.X.shape[0] = Norm.Y.shape[0] = 1 + I % 2;
                   exitOnError(Norm.Traced.call({{Norm.X, Norm.W}, {Norm.Y}}));
                 });
               });
  addBenchmark(
      "memory/compile_and_release", benchmark::kMillisecond, [&](State &Run) {
        Context Uncached = exitOnError(Context::create({{"cache_dir", ""}}));
        float Values[8] = {};
        return growth(S, Run, 10'000, [&](int I) {
          Jit Add = jit([I](Tensor X) { return X + I; }, {Uncached});
          exitOnError(Add(Array(DType::F32, {8}, Values)));
        });
      });
  return benchmark::RunSpecifiedBenchmarks();
}
