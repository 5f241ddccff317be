//===- LoopPrinter.cpp - Loops and their classes as text ------------------===//
#include "weft/Schedule/Inlining.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using Axis = LoopClasses::Axis;

void LoopGraph::print(llvm::raw_ostream &OS, Part &P) const {
  // Classes are numbered in the order of the text.
  std::array<std::map<Axis, size_t>, 3> Numbers;
  auto NameOf = [&](LoopClasses::Mode M, Axis A) -> std::string {
    if (A == LoopClasses::Displaced)
      return "displaced";
    auto &Known = Numbers[M];
    return "ebl"[M] +
           std::to_string(Known.try_emplace(Ids.classOf(M, A), Known.size())
                              .first->second);
  };
  for (auto [V, T] : llvm::enumerate(Tensors)) {
    const ScheduledTensor &Asked = P.Tensors[V];
    if (!T.HasLoops) {
      if (Asked.Recomputed)
        OS << "  " << Asked.Name << ": recomputed by its readers\n";
      continue;
    }
    OS << "  " << Asked.Name << ": inlined at " << T.Position
       << (Asked.Interchanged ? ", interchanged\n" : "\n");
    for (auto [At, L] : llvm::enumerate(P.domain(V).loops())) {
      Axis A = Ids.axis(V, At);
      Class::ModeTy Mode = Classes[T.Classes[At]].Mode;
      OS << llvm::formatv("    {}: {,-14} exact {} broadcast {} loop {}", At,
                          nameOf(L.Kind).str() + " " + L.Extent.str(),
                          NameOf(LoopClasses::Exact, A),
                          NameOf(LoopClasses::Broadcast, A),
                          NameOf(LoopClasses::Loop, A));
      if (T.Reduced.IsReduced[At])
        OS << (P.Values[V].Opcode == Op::Scan   ? ", scanned"
               : P.Values[V].Opcode == Op::Sort ? ", sorted"
                                                : ", reduced");
      if (L.Kind == LoopKind::Serial && Mode != Class::Looped)
        OS << (Mode == Class::Dropped ? ", dropped" : ", unrolled");
      OS << "\n";
    }
    for (const LoopClasses::Read &R : T.Reads) {
      OS << "    reads " << P.Tensors[R.Producer].Name << " at [";
      llvm::interleaveComma(R.Wanted, OS, [&](Axis A) {
        OS << NameOf(LoopClasses::Broadcast, A);
      });
      // Every thread that takes part in a reduction has its result.
      bool Everywhere =
          llvm::all_of(llvm::seq(R.Wanted.size()), [&](size_t At) {
            return P.domain(R.Producer).loops()[At].Kind != LoopKind::Thread ||
                   !Tensors[R.Producer].Varies[At] || Ids.mayInline(R, At);
          });
      bool InRegisters = !P.Tensors[R.Producer].isInMemory();
      OS << (Ids.crossesThreads(R) && !(Everywhere && InRegisters)
                 ? "], from other threads\n"
                 : "]\n");
    }
  }
}
