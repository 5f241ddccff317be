//===- weft-fuzz.cpp - The differential fuzzer ----------------------------===//
// Checks run in child processes, so a crash, a hang or a broken CUDA context is
// one more failure. The parents never compile and never open the driver.
#include "Case.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Signals.h"
#include "llvm/Support/xxhash.h"
#include <cstring>
#include <set>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

using namespace weft;
using namespace weft::fuzz;
namespace cl = llvm::cl;

namespace {
enum class DeviceKind { Simulator, GPU };

struct Options {
  cl::OptionCategory Own{"Options"};
  cl::opt<uint64_t> First{"seed", cl::cat(Own), cl::desc("The first seed")};
  cl::opt<uint64_t> Count{"count", cl::cat(Own), cl::init(1000),
                          cl::desc("How many seeds (default 1000)")};
  cl::opt<unsigned> Jobs{"jobs", cl::cat(Own), cl::init(1),
                         cl::desc("How many to check at once")};
  cl::opt<DeviceKind> Device{
      "device", cl::cat(Own), cl::desc("Where kernels run"),
      cl::values(
          clEnumValN(DeviceKind::Simulator, "sim", "The simulator (default)"),
          clEnumValN(DeviceKind::GPU, "cuda", "GPU 0"))};
  cl::opt<bool> Schedules{"schedules", cl::cat(Own),
                          cl::desc("Apply random schedule commands")};
  cl::opt<bool> Products{"products", cl::cat(Own),
                         cl::desc("Draw matmuls and attention")};
  cl::opt<unsigned> Timeout{
      "timeout", cl::cat(Own), cl::init(120),
      cl::desc("The seconds after which a program hangs (default 120)")};
  cl::opt<std::string> Directory{
      "failures", cl::cat(Own), cl::init("fuzz-failures"),
      cl::desc("The folder for shrunk failures (default fuzz-failures)")};
  cl::opt<bool> Shrink{"shrink", cl::cat(Own), cl::init(true),
                       cl::desc("Make failures small (default true)")};
  cl::opt<bool> Print{"print", cl::cat(Own),
                      cl::desc("Print the programs and check nothing")};
};

/// One job's state, in memory that all processes share.
struct Progress {
  uint64_t Seed = 0, Failures = 0;
  Coverage Covered;
};
} // namespace

/// Runs \p Work in a child. Returns what it says is wrong, or how it died.
static std::string isolated(llvm::function_ref<std::string()> Work) {
  int Pipe[2];
  pid_t Child = pipe(Pipe) ? -1 : fork();
  if (Child < 0)
    llvm::reportFatalUsageError("cannot start a process");
  if (!Child) {
    dup2(Pipe[1], STDERR_FILENO);
    std::string Failure = Work();
    llvm::errs() << Failure;
    _exit(!Failure.empty());
  }
  close(Pipe[1]);
  llvm::SmallString<0> Output;
  consumeError(llvm::sys::fs::readNativeFileToEOF(Pipe[0], Output));
  close(Pipe[0]);
  int Status = 0;
  waitpid(Child, &Status, 0);
  if (WIFSIGNALED(Status))
    Output += strsignal(WTERMSIG(Status));
  return !Status          ? ""
         : Output.empty() ? "silent exit"
                          : Output.str().trim().str();
}

/// The first line of \p Failure, without the names and numbers of its program.
static std::string kindOf(StringRef Failure) {
  std::string Kind;
  bool Quoted = false;
  for (char C : Failure.split('\n').first) {
    Quoted ^= C == '\'';
    if (!Quoted &&
        (llvm::isAlpha(C) || (C == ' ' && !StringRef(Kind).ends_with(" "))))
      Kind += C;
  }
  return Kind;
}

static std::string checkInTime(const Case &C, const Options &O,
                               Coverage &Covered) {
  alarm(O.Timeout);
  return check(C, O.Device == DeviceKind::GPU, Covered);
}

/// Saves a small case that fails as \p Seed does. Cases that fail in one way
/// and have the same ops share a file.
static void report(uint64_t Seed, std::string Failure, const Options &O,
                   std::set<std::string> &Shrunk) {
  Case C = Case::random(Seed, O.Schedules, O.Products);
  std::string Kind = kindOf(Failure);
  // One fault can fail many seeds, and shrinking is slow.
  if (!Shrunk.insert(Kind).second && Kind != WrongValue) {
    llvm::errs() << ("seed " + llvm::Twine(Seed) + ": as before\n").str();
    return;
  }
  if (O.Shrink)
    C = shrink(C, [&](const Case &Smaller) {
      Coverage Ignored;
      std::string Now =
          isolated([&] { return checkInTime(Smaller, O, Ignored); });
      if (kindOf(Now) != Kind)
        return false;
      Failure = Now;
      return true;
    });

  // Once more, for the stack trace of a crash, which takes time.
  if (std::string Traced = isolated([&] {
        llvm::sys::PrintStackTraceOnErrorSignal("");
        Coverage Ignored;
        return checkInTime(C, O, Ignored);
      });
      !Traced.empty())
    Failure = Traced;

  std::string Text = C.Program.str();
  std::set<StringRef> Ops;
  for (StringRef Word : wordsOf(Text))
    if (*Word.end() == '(')
      Ops.insert(Word);
  std::string Path =
      llvm::formatv("{}/{:x-4}-{:x-4}.weft", O.Directory.getValue(),
                    llvm::xxh3_64bits(Kind) & 0xFFFF,
                    llvm::xxh3_64bits(llvm::join(Ops, " ")) & 0xFFFF);
  std::error_code Problem = llvm::sys::fs::create_directories(O.Directory);
  llvm::raw_fd_ostream File(Path, Problem);
  if (!Problem) {
    File << "// weft-fuzz --count 1 --seed " << Seed
         << (O.Products ? " --products" : "")
         << (O.Schedules ? " --schedules\n" : "\n");
    for (StringRef Line : llvm::split(Failure, '\n'))
      File << "// " << Line << '\n';
    File << C.str();
  }
  llvm::errs() << llvm::formatv("seed {}: {} ({})\n", Seed,
                                StringRef(Failure).split('\n').first,
                                Problem ? Path + ": " + Problem.message()
                                        : Path)
                      .str();
}

static void runJob(Progress &P, const Options &O) {
  // One child takes seeds until one fails, which spares opening a GPU for each.
  auto CheckRest = [&]() -> std::string {
    for (; P.Seed - O.First < O.Count; P.Seed += O.Jobs) {
      if (std::string Failure = checkInTime(
              Case::random(P.Seed, O.Schedules, O.Products), O, P.Covered);
          !Failure.empty())
        return Failure;
      if ((P.Seed - O.First) % 500 == 499)
        (llvm::outs() << "seed " << P.Seed << '\n').flush();
    }
    return "";
  };
  std::set<std::string> Shrunk;
  for (std::string Failure; !(Failure = isolated(CheckRest)).empty();
       P.Seed += O.Jobs) {
    ++P.Failures;
    report(P.Seed, Failure, O, Shrunk);
  }
}

int main(int Count, char **Arguments) {
  Options O;
  cl::HideUnrelatedOptions(O.Own);
  if (!cl::ParseCommandLineOptions(
          Count, Arguments,
          "Compares the kernels of random programs with the interpreter.\n\n"
          "  weft-fuzz --count 20000 --jobs 16\n",
          &llvm::errs()))
    return 2;
  if (O.Print) {
    for (uint64_t I = 0; I < O.Count; ++I)
      llvm::outs() << Case::random(O.First + I, O.Schedules, O.Products).str();
    return 0;
  }

  O.Jobs = std::clamp<unsigned>(O.Jobs, 1, 1024);
  void *Shared =
      mmap(nullptr, O.Jobs * sizeof(Progress), PROT_READ | PROT_WRITE,
           MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (Shared == MAP_FAILED)
    llvm::reportFatalUsageError("cannot share memory");
  llvm::MutableArrayRef Jobs(static_cast<Progress *>(Shared),
                             O.Jobs.getValue());
  for (auto [I, P] : llvm::enumerate(Jobs)) {
    P = {O.First + I};
    if (!fork()) {
      runJob(P, O);
      _exit(0);
    }
  }
  while (wait(nullptr) > 0)
    ;

  uint64_t Failures = 0;
  Coverage Total;
  for (const Progress &P : Jobs) {
    // A job that ended early did not check its seeds.
    Failures += P.Failures + (P.Seed - O.First < O.Count);
    for (auto Field :
         {&Coverage::Elements, &Coverage::Undecided, &Coverage::Commands,
          &Coverage::Refused, &Coverage::Batches})
      Total.*Field += P.Covered.*Field;
    for (auto [Sum, Own] : llvm::zip_equal(Total.Plans, P.Covered.Plans))
      Sum += Own;
  }
  llvm::outs() << O.Count << " programs, " << Failures << " failures; "
               << Total.Elements << " elements compared, " << Total.Undecided
               << " of them undecided";
  if (O.Schedules)
    llvm::outs() << "; " << Total.Commands << " commands accepted, "
                 << Total.Refused << " refused";
  if (Total.Batches)
    llvm::outs() << "; " << Total.Batches
                 << " outputs equal in smaller batches";
  if (O.Products)
    for (auto [Feature, Plans] :
         llvm::zip_equal(Coverage::Features, Total.Plans))
      llvm::outs() << "; " << Plans << " with '" << Feature.trim() << "'";
  llvm::outs() << '\n';
  return Failures != 0;
}
