//===- Record.cpp - Writes the sweeps that the cost model is fitted to ----===//
// The file has one JSON object on each line. A line with a "card" describes the
// run that measured the programs on the lines after it.
#include "Bench.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::tool;
namespace json = llvm::json;

namespace {
struct Candidate {
  std::optional<Function> Callee;
  /// The report's choice for each kernel, without the estimates.
  std::string Choice;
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
  for (StringRef Line : llvm::split(File->getBuffer(), '\n')) {
    if (Line.empty())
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
        One.Work->Program.take(C.Callee->prepare(Call().on(S.Device)));
      });
  runAll(Tasks);
}

static void timeAndWrite(const Settings &S, const Sweep &One,
                         llvm::raw_ostream &OS) {
  const Source &Program = One.Work->Program;
  std::vector<Array> Inputs =
      Program.take(One.Candidates[0].Callee->createInputs(Call().on(S.Device)));
  json::Object Times;
  for (const Candidate &C : One.Candidates) {
    rest();
    double Seconds =
        Program.take(C.Callee->time(Call(views(Inputs)).on(S.Device), S.Cache));
    Times[C.Choice] = std::llround(Seconds * 1e9);
  }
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
    if (!Recorded.contains(W.Name))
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
