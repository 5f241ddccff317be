//===- Record.cpp - Writes the sweeps that the cost model is fitted to ----===//
// The file has one JSON object on each line. A line with a "card" describes the
// run that measured the programs on the lines after it.
#include "Bench.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include <thread>

using namespace weft;
using namespace weft::tool;
namespace json = llvm::json;

namespace {
struct Candidate {
  std::optional<Function> Callee;
  /// The report's choice for each kernel, without the estimates.
  std::string Choice;
  int64_t WorkspaceBytes = 0;
};

struct Sweep {
  const Workload *Work;
  std::vector<Candidate> Candidates;
};
} // namespace

static std::string withoutEstimates(StringRef Choice) {
  llvm::SmallVector<StringRef> Tilings;
  for (StringRef Tiling : llvm::split(Choice, " | "))
    Tilings.push_back(Tiling.split(" (").first);
  return llvm::join(Tilings, " | ");
}

static std::string withoutComments(StringRef Program) {
  std::string Text;
  for (StringRef Line : llvm::split(Program, '\n'))
    if (Line = Line.split("//").first.trim(); !Line.empty())
      Text += Line.str() + "\n";
  return Text;
}

/// The names of the programs that an earlier run has written to \p Path.
static llvm::StringSet<> recordedPrograms(StringRef Path) {
  llvm::StringSet<> Names;
  if (!llvm::sys::fs::exists(Path))
    return Names;
  std::unique_ptr<llvm::MemoryBuffer> File = readFile(Path);
  StringRef Text = File->getBuffer();
  Text.consume_front("\xEF\xBB\xBF");
  for (StringRef Line : llvm::split(Text, '\n')) {
    if (Line.trim().empty())
      continue;
    llvm::Expected<json::Value> Parsed = json::parse(Line);
    if (!Parsed)
      fail(Path, "a line is not JSON: " + llvm::toString(Parsed.takeError()));
    if (const json::Object *Fields = Parsed->getAsObject())
      Names.insert(Fields->getString("name").value_or(""));
  }
  return Names;
}

static void planCandidates(const Settings &S, Sweep &One) {
  const Source &Program = One.Work->Program;
  for (unsigned Index = 0, Count = 1; Index < Count; ++Index) {
    Function F =
        Program.take(Function::parse(S.Owner, Program.Text, S.Compile(Index)));
    Choices Report =
        readChoices(Program.take(F.emit("report", Call().on(S.Device))));
    Count = Report.Candidates;
    One.Candidates.push_back({F, withoutEstimates(Report.Text)});
  }
}

/// Compiles in parallel, while nothing is being timed.
static void compile(const Settings &S, llvm::MutableArrayRef<Sweep> Batch) {
  std::vector<std::function<void()>> Tasks;
  for (Sweep &One : Batch)
    Tasks.push_back([&] { planCandidates(S, One); });
  runAll(std::exchange(Tasks, {}));
  for (Sweep &One : Batch)
    for (Candidate &C : One.Candidates)
      Tasks.push_back([&] {
        C.WorkspaceBytes =
            One.Work->Program.take(C.Callee->prepare(Call().on(S.Device)))
                .WorkspaceBytes;
      });
  runAll(Tasks);
}

namespace {
/// Tensors on which all candidates of a program are timed. Function::time()
/// would allocate them for each candidate and make ten calls or more, which
/// takes several times as long over a whole suite.
class Timer {
public:
  Timer(const Settings &S, const Sweep &One);
  double seconds(const Function &F);

private:
  const Settings &S;
  const Source &Program;
  /// The calls take turns on these copies, which together evict L2.
  std::vector<std::vector<Array>> Inputs, Outputs;
  std::optional<Array> Workspace;
  WeftFunctionRef Callee = nullptr;
  WeftError *enqueue(void *Stream);
};
} // namespace

Timer::Timer(const Settings &S, const Sweep &One)
    : S(S), Program(One.Work->Program) {
  // A few calls in a row hide the gap between the replays of a graph.
  constexpr size_t MinCopies = 3, MaxCopies = 256;
  int64_t Bytes = 0, Needed = 1;
  for (const Candidate &C : One.Candidates)
    Needed = std::max(Needed, C.WorkspaceBytes);
  Workspace = Program.take(
      S.Owner.allocate(Array(DType::U8, {Needed}, nullptr, S.Device)));
  const Function &First = *One.Candidates[0].Callee;
  int64_t Evicting = 2 * exitOnError(S.Owner.describe(S.Device)).L2Bytes;
  Inputs.push_back(Program.take(First.createInputs(Call().on(S.Device))));
  for (;;) {
    Outputs.push_back(
        Program.take(First.run(Call(views(Inputs.back())).on(S.Device))));
    for (const Array &Tensor :
         llvm::concat<Array>(Inputs.back(), Outputs.back()))
      Bytes += Tensor.bytes();
    if (!S.onGPU() || Inputs.size() == MaxCopies ||
        (Inputs.size() >= MinCopies && Bytes > Evicting))
      break;
    Inputs.push_back(
        Program.take(First.createInputs(Call(views(Inputs[0])).on(S.Device))));
  }
  Program.take(S.Owner.wait(S.Device));
}

WeftError *Timer::enqueue(void *Stream) {
  for (auto [Own, Results] : llvm::zip_equal(Inputs, Outputs)) {
    std::vector<DLTensor> Views = views(Own);
    Call C = Call(Views).on(S.Device);
    C.Stream = Stream;
    C.Workspace = Workspace->data;
    C.WorkspaceBytes = Workspace->bytes();
    C.User = &Results;
    C.AllocateOutput = [](void *User, size_t Index, const WeftOutput *) {
      return (*static_cast<std::vector<Array> *>(User))[Index].data;
    };
    if (WeftError *Err = api().Call(Callee, &C))
      return Err;
  }
  return nullptr;
}

double Timer::seconds(const Function &F) {
  Callee = F.get();
  auto Enqueue = [](void *User, void *Stream) {
    return static_cast<Timer *>(User)->enqueue(Stream);
  };
  // A first call loads the kernels, which a graph cannot capture.
  Program.take(Error(enqueue(nullptr)));
  Program.take(S.Owner.wait(S.Device));
  double Seconds;
  Program.take(
      Error(api().Time(S.Owner.get(), S.Device, Enqueue, this, &Seconds)));
  // Sustained load would lower the clock.
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return Seconds / Inputs.size();
}

static void timeAndWrite(const Settings &S, const Sweep &One,
                         llvm::raw_ostream &OS) {
  const Source &Program = One.Work->Program;
  Timer Clock(S, One);
  json::Object Times;
  for (const Candidate &C : One.Candidates)
    Times[C.Choice] = std::llround(Clock.seconds(*C.Callee) * 1e9);
  OS << json::Value(json::Object{{"name", One.Work->Name},
                                 {"program", withoutComments(Program.Text)},
                                 {"nanoseconds", std::move(Times)}})
     << '\n';
}

void tool::recordSweeps(const Settings &S, llvm::ArrayRef<Workload> Workloads,
                        StringRef Path, StringRef Command) {
  // So many programs keep the cores busy, and an interruption loses little.
  constexpr size_t BatchSize = 16;
  llvm::StringSet<> Recorded = recordedPrograms(Path);
  std::vector<Sweep> Sweeps;
  for (const Workload &W : Workloads)
    if (passesFilter(W.Name) && !Recorded.contains(W.Name))
      Sweeps.push_back({&W, {}});
  if (Sweeps.empty())
    return;

  std::error_code Code;
  llvm::raw_fd_ostream OS(Path, Code, llvm::sys::fs::OF_Append);
  auto Flush = [&] {
    if (!Code) {
      OS.flush();
      Code = OS.error();
      OS.clear_error();
    }
    if (Code)
      fail(Path, "cannot write the file: " + Code.message());
  };
  Flush();
  json::Object Card = calibrate(S);
  Card["command"] = Command;
  OS << json::Value(std::move(Card)) << '\n';
  for (llvm::MutableArrayRef<Sweep> Rest = Sweeps; !Rest.empty();) {
    llvm::MutableArrayRef<Sweep> Batch = Rest.take_front(BatchSize);
    Rest = Rest.drop_front(Batch.size());
    compile(S, Batch);
    for (Sweep &One : Batch) {
      timeAndWrite(S, One, OS);
      Flush();
      llvm::outs() << llvm::formatv("{0}: {1} candidates\n", One.Work->Name,
                                    One.Candidates.size());
      One.Candidates.clear();
    }
  }
}
