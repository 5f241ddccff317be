//===- weft-opt.cpp - Prints a stage of the compiler ----------------------===//
#include "Support/Tool.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using namespace weft::tool;

int main(int Argc, const char **Argv) {
  CommandLine Line;
  cl::cat Own(Line.Category);
  cl::opt<std::string> File(cl::Positional, cl::Required, cl::desc("FILE"),
                            Own);
  cl::opt<std::string> Stage("emit", cl::init("ptx"), cl::value_desc("STAGE"),
                             Own, cl::desc("What to print (default ptx)"));
  cl::opt<std::string> Output("o", cl::init("-"), cl::value_desc("FILE"), Own,
                              cl::desc("Where to write it"));
  cl::opt<unsigned> Candidate(
      "candidate", cl::value_desc("N"), Own,
      cl::desc("Take the scheduler's n-th alternative, as weft-bench --sweep"));
  Line.parse({Argv, size_t(Argc)},
             R"(Compiles a .weft file and prints one stage. Needs no GPU.

  graph     the primitives        llvm      the kernels' LLVM IR
  idmodel   axes and factors      ptx       the kernels' PTX
  segments  kernels and cuts      report    launches and storage, as JSON
  schedule  a whole .weft file    counters  the simulator's, as JSON
  loops     loops and classes     dot       a picture
  plan      the kernel IR

--dim says which size to tune for, and the extent stays symbolic.

EXAMPLE: weft-opt examples/rmsnorm.weft --emit=schedule --arch sm_80
)");
  const char *Stages[] = {"graph", "idmodel", "segments", "schedule",
                          "loops", "plan",    "llvm",     "ptx",
                          "dot",   "report",  "counters"};
  if (!llvm::is_contained(Stages, Stage.getValue()))
    failUsage("there is no stage '" + Stage + "'; the stages are " +
              llvm::join(std::begin(Stages), std::end(Stages), ", "));
  std::vector<WeftSize> Sizes = Line.sizes();

  Source Program = Source::read(File);
  Function F = Program.take(Function::parse(Line.createContext(), Program.Text,
                                            Line.compileOptions(Candidate)));
  std::string Text = Program.take(F.emit(Stage.c_str(), Call().with(Sizes)));
  writeFile(Output, [&](llvm::raw_ostream &OS) { OS << Text; });
}
