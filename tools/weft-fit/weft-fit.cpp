//===- weft-fit.cpp - Evaluates and refits the cost model -----------------===//
#include "Fit.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include <cmath>

using namespace weft;
using namespace weft::fit;
using llvm::formatv;
using llvm::outs;
namespace cl = llvm::cl;

static void check(StringRef Path, Error Err) {
  if (!Err)
    return;
  llvm::errs() << Path << ": error: " << llvm::toString(std::move(Err)) << '\n';
  std::exit(1);
}

static std::string readFile(StringRef Path) {
  auto File = llvm::MemoryBuffer::getFile(Path);
  check(Path, llvm::errorCodeToError(File.getError()));
  return (*File)->getBuffer().str();
}

static std::vector<Score> scoreAll(const Dataset &Data, const Coefficients &K) {
  std::vector<Score> Scores;
  for (const Sweep &S : Data.Sweeps)
    Scores.push_back(score(S, K));
  return Scores;
}

/// Scores each program with coefficients that were fitted without its family.
static std::vector<Score> crossValidate(const Dataset &Data) {
  constexpr size_t Folds = 4;
  std::map<StringRef, size_t> FoldOf;
  for (const Sweep &S : Data.Sweeps)
    FoldOf.emplace(S.family(), 0);
  for (auto [Index, Entry] : llvm::enumerate(FoldOf))
    Entry.second = Index % Folds;
  std::vector<Score> Scores(Data.Sweeps.size());
  for (size_t Fold = 0; Fold < Folds; ++Fold) {
    std::vector<const Sweep *> Training;
    for (const Sweep &S : Data.Sweeps)
      if (FoldOf[S.family()] != Fold)
        Training.push_back(&S);
    Coefficients K = fitCoefficients(Training);
    for (auto [S, Result] : llvm::zip_equal(Data.Sweeps, Scores))
      if (FoldOf[S.family()] == Fold)
        Result = score(S, K);
  }
  return Scores;
}

static void printScores(StringRef Name, ArrayRef<Score> Scores) {
  double Squared = 0, Ranking = 0, LogRegret = 0, Worst = 1;
  unsigned Unmeasured = 0;
  for (const Score &One : Scores) {
    Squared += One.SquaredError / Scores.size();
    Ranking += One.SquaredRankingError / Scores.size();
    LogRegret += std::log(One.Regret) / Scores.size();
    Worst = std::max(Worst, One.Regret);
    Unmeasured += One.Unmeasured;
  }
  outs() << formatv("{0,-36}{1,8:P1}{2,9:P1}{3,8:P2}{4,8:P1}{5,12}\n", Name,
                    std::sqrt(Squared), std::sqrt(std::max(Ranking, 0.0)),
                    std::expm1(LogRegret), Worst - 1, Unmeasured);
}

/// Prints how the choices suffer if each coefficient in turn is next to 0.
static void printAblations(const Dataset &Data) {
  constexpr double Negligible = 1e-9;
  std::vector<Score> Before = scoreAll(Data, {});
  outs() << formatv("\n{0,-32}{1,8}{2,8}{3,12}  {4}\n", "without", "mean",
                    "worst", "unmeasured", "worst program");
  for (const Parameter &P : parameters()) {
    // These are divisors, and no terms.
    if (P.Name.ends_with("Rate") || P.Name.ends_with("Power"))
      continue;
    Coefficients K;
    K.*P.Value *= Negligible;
    double Sum = 0, Worst = 1;
    unsigned Unmeasured = 0;
    StringRef Loser;
    for (auto [S, Old] : llvm::zip_equal(Data.Sweeps, Before)) {
      Score New = score(S, K);
      double Loss = New.Regret / Old.Regret;
      Sum += std::log(Loss);
      Unmeasured += New.Unmeasured && !Old.Unmeasured;
      if (Loss > Worst) {
        Worst = Loss;
        Loser = S.Name;
      }
    }
    outs() << formatv("{0,-32}{1,8:P2}{2,8:P1}{3,12}  {4}\n", P.Name,
                      std::expm1(Sum / Before.size()), Worst - 1, Unmeasured,
                      Loser);
  }
}

/// Replaces the values in the file at \p Path, and keeps its comments.
static void writeCoefficients(StringRef Path, const Coefficients &K) {
  std::string Text = readFile(Path);
  for (const Parameter &P : parameters()) {
    std::string Start = ("FITTED(" + P.Name + ", ").str(), Value;
    size_t At = Text.find(Start);
    if (At == std::string::npos)
      check(Path, llvm::createStringError("it does not define " + P.Name));
    At += Start.size();
    llvm::raw_string_ostream(Value) << llvm::format("%.4g", K.*P.Value);
    Text.replace(At, Text.find(')', At) - At, Value);
  }
  check(Path, llvm::writeToOutput(Path, [&](llvm::raw_ostream &OS) {
          OS << Text;
          return Error::success();
        }));
}

int main(int Argc, char **Argv) {
  cl::OptionCategory Category("Weft");
  cl::cat Own(Category);
  cl::list<std::string> Files(cl::Positional, cl::OneOrMore,
                              cl::desc("FILE..."), Own);
  cl::opt<bool> Fit("fit", Own,
                    cl::desc("Refit, and score on programs that are held out"));
  cl::opt<std::string> Write(
      "write", cl::value_desc("Coefficients.def"), Own,
      cl::desc(
          "Put the values that are fitted to all programs into that file"));
  cl::opt<bool> Ablate("ablate", Own,
                       cl::desc("Show what each term does for the choices"));
  cl::opt<bool> Each("each", Own, cl::desc("Print a line for each program"));
  cl::HideUnrelatedOptions(Category);
  if (!cl::ParseCommandLineOptions(
          Argc, Argv,
          R"(Compares the cost model with the files of weft-bench --record, and refits it.

EXAMPLE: weft-fit bench/sweeps/*.jsonl --fit
)",
          &llvm::errs()))
    return 2;

  Dataset Data;
  for (StringRef Path : Files)
    check(Path, Data.read(readFile(Path)));
  if (Data.Sweeps.empty())
    check(Files[0], llvm::createStringError("no program can be used"));
  std::vector<const Sweep *> All;
  size_t Samples = 0;
  for (const Sweep &S : Data.Sweeps) {
    All.push_back(&S);
    Samples += S.Samples.size();
  }
  outs() << formatv("{0} programs, {1} tilings; skipped {2} programs and {3} "
                    "stale tilings\n{4,-36}{5,8}{6,9}{7,8}{8,8}{9,12}\n",
                    All.size(), Samples, Data.SkippedPrograms,
                    Data.StaleSamples, "", "error", "ranking", "regret",
                    "worst", "unmeasured");
  auto Print = [&](StringRef Name, ArrayRef<Score> Scores) {
    printScores(Name, Scores);
    if (Each)
      for (auto [S, One] : llvm::zip_equal(All, Scores))
        printScores("  " + S->Name, One);
  };
  Print("built in", scoreAll(Data, {}));
  if (Fit || !Write.empty()) {
    Print("refitted, held out", crossValidate(Data));
    Coefficients K = fitCoefficients(All);
    Print("refitted, not held out", scoreAll(Data, K));
    if (!Write.empty())
      writeCoefficients(Write, K);
  }
  if (Ablate)
    printAblations(Data);
  return 0;
}
