//===- Pipeline.cpp - The order of the passes -----------------------------===//
#include "weft/KernelIR/Passes.h"

using namespace weft;
using namespace weft::ir;

/// Lowering computes some values that nothing turns out to use.
static void removeDeadSteps(Part &P) {
  std::vector<bool> Live = findLiveSteps(P);
  P.rewriteStretches(P.Body, [&](Block &Stretch) {
    llvm::erase_if(Stretch, [&](StepId Id) { return !Live[Id]; });
  });
}

Error ir::runPasses(Kernel &K) {
  for (Part &P : K.Parts) {
    auto Run = [&](Pass Which, std::string (*Apply)(Part &, const Kernel &)) {
      // A disabled vectorizer still runs, and makes vectors of one lane.
      bool Runs = K.runs(Which) || Which == Pass::Vectorize;
      if (std::string Changed = Runs ? Apply(P, K) : ""; !Changed.empty())
        K.Remarks.push_back({Which, Changed});
    };
    Run(Pass::Hoist, hoist);
    removeDeadSteps(P);
    Run(Pass::Skip, skipMasked);
    Run(Pass::Stream, hoistStreams);
    // Versioning weighs the checks of single elements, so it precedes vectors.
    Run(Pass::Version, versionInteriors);
    Run(Pass::Vectorize, vectorize);
    Run(Pass::IssueLoads, issueLoads);
    Run(Pass::Pack, packRegisters);
    Run(Pass::Stream, rotateStreams);
    Run(Pass::Stream, pinStreams);
  }
  return verify(K);
}
