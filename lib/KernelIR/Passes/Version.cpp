//===- Version.cpp - Code without bounds checks for interior tiles --------===//
#include "weft/KernelIR/Passes.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::ir;

static bool isThread(const Atom &A) {
  return A.Kind == Atom::Variable && A.Id == ThreadId;
}
static bool isOuter(const Atom &A) {
  return A.Kind == Atom::Variable && !isThread(A);
}

/// Whether \p C is a bound that holds for whole blocks or iterations in the
/// middle of a tensor.
static bool holdsInside(const Condition &C) {
  bool Symbolic = false;
  Expr Middle = C.Value.substitute([&](const Atom &A) -> std::optional<Expr> {
    Symbolic |= A.Kind == Atom::Symbol ||
                (A.Kind == Atom::Variable && !A.Operands[0].isConstant());
    // The sample is at 3/7 of the range, because halves and quarters are often
    // the seams of a concatenation.
    return isOuter(A)
               ? std::optional(Expr(A.Highest / 7 * 3 + A.Highest % 7 / 2))
               : std::nullopt;
  });
  auto MixesThreads = [](const Term &T) {
    Expr E = Expr::of(T);
    return E.mentions(isOuter) && E.mentions([](const Atom &A) {
      return isThread(A) || A.Id >= FirstBoundId;
    });
  };
  return C.Kind == Condition::NonNegative && C.Value.mentions(isOuter) &&
         (Symbolic || Middle.min() >= 0) &&
         llvm::none_of(C.Value.terms(), MixesThreads);
}

namespace {
struct Versioner {
  Part &P;
  LiveRanges Ranges{P};
  std::vector<bool> Exempt = std::vector<bool>(P.Steps.size());
  /// Maps a step that is used after its versions to the first result of the
  /// Versions step that replaces it.
  llvm::DenseMap<StepId, Value> Replacements{};

  bool escapes(StepId Id, const Block &Stretch) const {
    return Ranges.LastUse[Id] > Ranges.Position[Stretch.back()];
  }
  Predicate findInterior(const Block &Stretch) const;
  void duplicate(Block &Stretch, Predicate Interior);
  size_t run();
};
} // namespace

/// The bounds that interior tiles meet, or none if a second version would save
/// too few checks.
Predicate Versioner::findInterior(const Block &Stretch) const {
  constexpr size_t MinSaved = 16, MaxSteps = 2000;
  if (Stretch.size() > MaxSteps || Exempt[Stretch[0]])
    return {};
  Predicate Interior;
  std::unordered_map<Expr, bool, ExprHash> Seen;
  size_t Saved = 0;
  for (StepId Id : Stretch) {
    const Step &S = P[Id];
    // The threads of a warp may take different versions, so they cannot
    // exchange values inside one. A load that is used later would need a phi,
    // which waits for the data.
    if (S.needsWarp() || S.as<Send>() ||
        (escapes(Id, Stretch) && (S.as<BindIndex>() || S.as<Load>())))
      return {};
    for (const Predicate &When : S.predicates())
      for (const Condition &C : When) {
        if (C.Kind != Condition::NonNegative)
          continue;
        auto [Entry, New] = Seen.try_emplace(C.Value);
        if (New && (Entry->second = holdsInside(C)))
          tighten(Interior, C);
        Saved += Entry->second * (2 * New + (S.as<Select>() != nullptr));
      }
  }
  return Saved >= MinSaved ? Interior : Predicate();
}

void Versioner::duplicate(Block &Stretch, Predicate Interior) {
  StepId Id = P.add({Versions{std::move(Interior)}});
  Versions &Both = *P[Id].as<Versions>();
  Block Constants;
  llvm::DenseMap<StepId, StepId> Clones;
  for (StepId Old : Stretch) {
    if (P[Old].as<Constant>()) {
      Constants.push_back(Old);
      continue;
    }
    StepId New = Clones[Old] = P.add(P[Old]);
    for (Value &V : P[New].uses())
      V.Of = Clones.lookup_or(V.Of, V.Of);
    Both.Inside.Body.push_back(New);
    Both.Edge.Body.push_back(Old);
    if (!escapes(Old, Stretch))
      continue;
    Replacements[Old] = {Id, unsigned(P[Id].Results.size())};
    for (auto [Result, T] : llvm::enumerate(P[Old].Results)) {
      P[Id].Results.push_back(T);
      Both.Inside.Yields.push_back({New, unsigned(Result)});
      Both.Edge.Yields.push_back({Old, unsigned(Result)});
    }
  }
  Stretch = std::move(Constants);
  Stretch.push_back(Id);
}

size_t Versioner::run() {
  // A warp at an edge runs both versions. In a loop that sends to other blocks,
  // the whole cluster would wait for that warp in every iteration.
  for (StepId Id : P.Body)
    if (P[Id].as<Loop>() && P.contains<Send>(Id))
      P.walk(Id, [&](StepId Inner) { Exempt[Inner] = true; });
  size_t Count = 0;
  auto Redirect = [&](StepId Id) {
    for (Value &V : P[Id].Operands)
      if (auto Found = Replacements.find(V.Of); Found != Replacements.end())
        V = {Found->second.Of, Found->second.Result + V.Result};
  };
  P.rewriteStretches(P.Body, [&](Block &Stretch) {
    llvm::for_each(Stretch, Redirect);
    if (Predicate Interior = findInterior(Stretch); !Interior.empty()) {
      duplicate(Stretch, std::move(Interior));
      ++Count;
    }
  });
  // The steps between the stretches may have operands too.
  P.walk(P.Body, [&](StepId Id) {
    if (P[Id].has(Boundary))
      Redirect(Id);
  });
  return Count;
}

std::string ir::versionInteriors(Part &P, const Kernel &) {
  if (size_t Count = Versioner{P}.run())
    return llvm::formatv("stretches with a version for interior tiles: {}",
                         Count);
  return "";
}
