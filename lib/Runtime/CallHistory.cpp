//===- CallHistory.cpp - When to compile more general code ----------------===//
#include "CallHistory.h"
#include <numeric>

using namespace weft;

/// The counts at which a function gives up a kind of tuning. docs/runtime.md
/// lists them.
constexpr unsigned ConstantGaps = 4, MaxLayouts = 12, TunedForMany = 16,
                   TunedForFew = 64, OpenSpecializations = 8;

void CallHistory::recordSizes(const Arguments &Args, const Binding &Bound) {
  double Elements = 0;
  for (const TensorRef &T : Args.Inputs)
    Elements += llvm::product_of(T.extents(), 1.0);
  for (const auto &[Name, Value] : Bound.Sizes) {
    OpenSymbol &Before =
        Seen.try_emplace(Name, OpenSymbol{Value, false, Target::VectorBytes})
            .first->second;
    if (Before.Typical != Value)
      Varied.insert(Name);
    if (Elements >= MostElements)
      Before.Typical = Value;
    Before.Multiple = std::gcd(Before.Multiple, Value);
  }
  MostElements = std::max(MostElements, Elements);
}

SizeRule CallHistory::sizeRule(unsigned Count) {
  // The last specialisation must serve every call. If the limit is 1, the first
  // is still tuned, for a function that is always called alike.
  if (Count >= (Limit > 1 ? Limit - 1 : Limit))
    return SizeRule::Any;
  // Two varying symbols give a few dozen classes of sizes, and each further
  // symbol multiplies that number, so tuning then stops sooner.
  if (HasSchedule ||
      (!OpenSince && Count < (Varied.size() > 2 ? TunedForMany : TunedForFew)))
    return SizeRule::Tuned;
  OpenSince = OpenSince.value_or(Count);
  return Count < *OpenSince + OpenSpecializations ? SizeRule::Open
                                                  : SizeRule::Unconstrained;
}

Expected<Binding> CallHistory::bind(const Arguments &Args, unsigned Count) {
  Expected<Binding> Bound =
      Ports.bind(Args, Count < ConstantGaps ? LayoutRule::Exact
                                            : LayoutRule::SymbolicGaps);
  if (!Bound)
    return Bound;
  recordSizes(Args, *Bound);
  SizeRule Rule = sizeRule(Count);

  std::string Layout = Bound->describeLayouts();
  if (Layouts.size() < MaxLayouts)
    Layouts.insert(Layout);
  if (Rule == SizeRule::Any || !(HasSchedule || Layouts.contains(Layout)))
    if (!(Bound = Ports.bind(Args, LayoutRule::Any)))
      return Bound;

  Bound->Rule = Rule;
  for (const auto &[Name, Value] : Bound->Sizes) {
    if (Bound->Open.contains(Name) || Rule == SizeRule::Tuned ||
        (Rule != SizeRule::Any && !Varied.contains(Name)))
      continue;
    OpenSymbol Symbol = Seen.at(Name);
    if (Rule != SizeRule::Open)
      Symbol = {Symbol.Typical, /*Unconstrained=*/true};
    // Tuning for 0 or 1 would lay the loops out as if the axis were missing.
    Symbol.Typical = std::max<int64_t>({Symbol.Typical, Symbol.Multiple, 2});
    Bound->Open[Name] = Symbol;
  }
  return Bound;
}
