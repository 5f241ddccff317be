//===- weft-bench.cpp - Times programs, calls and the compiler ------------===//
#include "Bench.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"

using namespace weft;
using namespace weft::tool;

std::vector<Workload> tool::builtIn(StringRef Folder) {
  static constexpr std::pair<const char *, const char *> Files[] = {
#include "Suite.inc"
  };
  std::vector<Workload> Found;
  for (auto [Path, Text] : Files)
    if (llvm::sys::path::parent_path(Path) == Folder)
      Found.push_back({llvm::sys::path::stem(Path).str(), {Path, Text}});
  return Found;
}

static void replaceAll(std::string &Text, StringRef From, StringRef To) {
  Text = llvm::join(llvm::split(Text, From), To);
}

/// Row lengths around each power of two, in matrices of 256 MB.
static std::vector<Workload> cliffs() {
  std::vector<int64_t> Lengths;
  for (int64_t Power = 4; Power <= 1 << 18; Power *= 2)
    Lengths.insert(Lengths.end(), {Power - 1, Power, Power + 1});
  Lengths.pop_back();
  std::vector<Workload> Points;
  for (const Workload &Kind : builtIn("cliffs"))
    for (auto [Type, Bytes] : {std::pair("bf16", 2), std::pair("f32", 4)})
      for (int64_t Length : Lengths) {
        Workload &W = Points.emplace_back(Kind);
        W.Name += (Twine('/') + Type + "/" + Twine(Length)).str();
        replaceAll(W.Program.Text, "bf16", Type);
        replaceAll(W.Program.Text, "ROWS",
                   llvm::itostr((256 << 20) / Bytes / Length));
        replaceAll(W.Program.Text, "LENGTH", llvm::itostr(Length));
      }
  return Points;
}

/// The programs of bench/models. A line `// SHAPE name: A=1 bf16=f32` makes one
/// workload, in whose text each word is replaced by its value.
static std::vector<Workload> models() {
  std::vector<Workload> Points;
  for (const Workload &Kind : builtIn("models"))
    for (StringRef Line : llvm::split(Kind.Program.Text, '\n')) {
      if (!Line.consume_front("// SHAPE "))
        continue;
      auto [Name, Values] = Line.split(": ");
      Workload &W = Points.emplace_back(Kind);
      W.Name += "/" + Name.str();
      for (StringRef Value : llvm::split(Values, ' '))
        replaceAll(W.Program.Text, Value.split('=').first,
                   Value.split('=').second);
    }
  return Points;
}

static Workload load(StringRef File) {
  if (!llvm::sys::fs::exists(File)) {
    for (Workload &W : builtIn())
      if (W.Name == File)
        return W;
    if (File != "-" && File.find_first_of("./") == StringRef::npos)
      fail(File, "there is no such file or workload; --benchmark_list_tests "
                 "names the workloads");
  }
  return {llvm::sys::path::stem(File).str(), Source::read(File)};
}

int main(int Argc, char **Argv) {
  enum Suite { Kernels, Models, Select, Cliffs, Calls, Compiles, Leaks };
  CommandLine Line;
  cl::cat Own(Line.Category);
  cl::list<std::string> Files(cl::Positional,
                              cl::desc("[FILE or built-in NAME...]"), Own);
  DeviceOption DeviceChoice(Line.Category);
  cl::opt<Suite> Chosen(
      "suite", cl::desc("What to time where no file is given"), Own,
      cl::values(
          clEnumValN(Kernels, "kernels", "The built-in workloads (default)"),
          clEnumValN(Models, "models",
                     "More programs, at the shapes of real models"),
          clEnumValN(Select, "select", "Sorting, top-k and sampling"),
          clEnumValN(Cliffs, "cliffs",
                     "Five programs over row lengths from 3 to 262,144"),
          clEnumValN(Calls, "calls",
                     "The host's time for warm calls and first calls"),
          clEnumValN(Compiles, "compile",
                     "From trace to PTX, also for long traces"),
          clEnumValN(Leaks, "memory",
                     "Memory over many calls and compilations")));
  cl::opt<L2> Cache(
      "l2", cl::desc("Where calls find their inputs"), Own,
      cl::values(clEnumValN(L2::Cold, "cold",
                            "In memory: copies take turns (default)"),
                 clEnumValN(L2::Warm, "warm", "In the L2 cache, if they fit")));
  cl::opt<bool> Check("check", Own,
                      cl::desc("Compare with the interpreter first"));
  cl::opt<bool> Sweep("sweep", Own,
                      cl::desc("Time the scheduler's other candidates too"));
  cl::opt<std::string> Save(
      "save", cl::value_desc("DIRECTORY"), Own,
      cl::desc("Write each sweep's winner there, with its schedule block"));
  cl::opt<std::string> Record(
      "record", cl::value_desc("FILE"), Own,
      cl::desc("Append the times of all candidates to a file for weft-fit"));
  cl::opt<std::string> Calibrate(
      "calibrate", cl::value_desc("FILE"), cl::ValueOptional, Own,
      cl::desc("Measure the device's rates, and print them or write a file"));
  cl::opt<bool> FirstCalls("first-calls", cl::ReallyHidden, Own);

  std::vector<char *> Theirs = {Argv[0]};
  std::vector<const char *> Ours;
  Settings S;
  bool OnlyLists = false;
  for (char *Argument : llvm::ArrayRef(Argv, Argc)) {
    OnlyLists |= StringRef(Argument).starts_with("--benchmark_list_tests");
    S.OwnFormat |= StringRef(Argument).starts_with("--benchmark_format");
    if (StringRef(Argument).starts_with("--benchmark_"))
      Theirs.push_back(Argument);
    else
      Ours.push_back(Argument);
  }
  Line.parse(Ours, R"(Times .weft files on the device, or a built-in suite.

`--dim B=1,8,64` times each size. Google Benchmark's options work too, such as
--benchmark_filter=REGEX, --benchmark_list_tests and --benchmark_out=FILE.

EXAMPLE: weft-bench softmax my_kernel.weft --sweep --save tuned
)");
  int Left = Theirs.size();
  benchmark::Initialize(&Left, Theirs.data());
  if (benchmark::ReportUnrecognizedArguments(Left, Theirs.data()))
    return 2;
  if (!Save.empty() && !Sweep)
    failUsage("--save needs --sweep");
  if (Chosen != Kernels && !Files.empty())
    failUsage("--suite takes no files");
  if (Calibrate.getNumOccurrences() && !Files.empty())
    failUsage("--calibrate takes no programs; write --calibrate=FILE");
  if (!Record.empty() &&
      (Chosen > Cliffs || !Line.Dims.empty() || Cache == L2::Warm))
    failUsage("--record takes programs with constant sizes, and a cold L2");

  std::vector<Workload> Programs, Workloads;
  llvm::transform(Files, std::back_inserter(Programs), load);
  if (Files.empty())
    Programs = Chosen == Cliffs   ? cliffs()
               : Chosen == Models ? models()
               : Chosen == Select ? builtIn("select")
                                  : builtIn();
  std::vector<std::vector<WeftSize>> Points = Line.sweeps();
  for (const Workload &Program : Programs)
    for (const std::vector<WeftSize> &Point : Points) {
      Workload &W = Workloads.emplace_back(Program);
      for (const WeftSize &Dim : W.Sizes = Point)
        W.Name += (Twine('/') + Dim.Name + "=" + Twine(Dim.Value)).str();
    }

  S.Owner = Line.createContext();
  S.Device = DeviceChoice.choose(S.Owner);
  S.Compile = [&](unsigned Candidate) {
    return Line.compileOptions(Candidate);
  };
  S.Cache = Cache;
  S.Check = Check;
  S.Sweep = Sweep;
  S.SaveDirectory = Save;
  S.Executable = llvm::sys::fs::getMainExecutable(
      Argv[0], reinterpret_cast<void *>(&load));
  if (FirstCalls) {
    printFirstCalls(S);
    return 0;
  }
  if (Calibrate.getNumOccurrences()) {
    llvm::json::Value Rates = calibrate(S);
    writeFile(
        Calibrate.empty() ? "-" : StringRef(Calibrate),
        [&](llvm::raw_ostream &OS) { OS << llvm::formatv("{0:2}\n", Rates); });
    return 0;
  }
  if (!Record.empty() && !OnlyLists) {
    Ours[0] = "weft-bench";
    recordSweeps(
        S, Workloads, Record,
        llvm::join(std::vector<StringRef>(Ours.begin(), Ours.end()), " "));
    return 0;
  }
  benchmark::AddCustomContext("device",
                              exitOnError(S.Owner.describe(S.Device)).Name);
  bool Good = Chosen == Calls      ? timeCalls(S)
              : Chosen == Compiles ? timeCompiles(S)
              : Chosen == Leaks    ? watchMemory(S)
                                   : timeKernels(S, Workloads);
  return Good ? 0 : 1;
}
