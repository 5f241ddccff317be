//===- Vectorize.cpp - Wide loads, stores and copies ----------------------===//
#include "weft/KernelIR/Passes.h"
#include "weft/Target/Target.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include <set>

using namespace weft;
using namespace weft::ir;

bool ir::shiftsVector(unsigned ElementBytes, unsigned AlignedBytes,
                      int64_t Elements, int64_t MostElements) {
  // A shifted vector reads twice its bytes from L1 and takes about twenty
  // instructions. It is faster only than scalar loads of narrow elements, and
  // only in a kernel that runs long enough.
  return ElementBytes <= 2 && AlignedBytes <= 4 && Elements >= 256 &&
         MostElements >= 1 << 19;
}

bool ir::storesVectors(Combiner Atomic, DType Element, bool AddsVectors) {
  return Atomic == Combiner::Replace ||
         (AddsVectors && Atomic == Combiner::Sum && Element == DType::F32);
}

/// The elements that \p S reads or writes, if it is an access.
static Access *accessOf(Step &S) {
  return S.as<Load>()    ? &S.as<Load>()->From
         : S.as<Copy>()  ? &S.as<Copy>()->From
         : S.as<Store>() ? &S.as<Store>()->To
                         : nullptr;
}

static DType elementOf(const Step &S) {
  return S.as<Load>()   ? S.Results[0].Element
         : S.as<Copy>() ? S.as<Copy>()->Element
                        : S.as<Store>()->Element;
}

namespace {
struct Vectorizer {
  /// Accesses that differ only in a constant offset, by that offset.
  using Neighbours = std::multimap<int64_t, StepId>;
  Part &P;
  const Kernel &K;
  /// Where each step of the stretch stands, and the vectors to put before it.
  llvm::DenseMap<StepId, unsigned> Place{}, Before{};
  /// The kinds of vector that were made, in words.
  std::set<std::string> Made;

  std::vector<Neighbours> findNeighbours(const Block &Stretch);
  bool mayShift(const Step &S, unsigned AlignedBytes) const;
  SmallVector<StepId, 8> takeVector(Neighbours &Left);
  void absorbCasts(Step &Wide);
  void merge(ArrayRef<StepId> Lanes);
  void rewrite(Block &Stretch);
};
} // namespace

std::vector<Vectorizer::Neighbours>
Vectorizer::findNeighbours(const Block &Stretch) {
  std::vector<Neighbours> Groups;
  std::unordered_map<Step, size_t, StepHash> GroupOf;
  for (StepId Id : Stretch) {
    if (!accessOf(P[Id]))
      continue;
    // Without its offset and predicate, the step is equal for all lanes of a
    // vector. Loads must also share their bindings, so that no lane waits for
    // another.
    Step Common = P[Id];
    Access &A = *accessOf(Common);
    auto *Copied = Common.as<Copy>();
    int64_t Offset = (Copied ? Copied->To : A.Index).constant();
    A = {A.Buffer, A.Index - Offset};
    if (Copied)
      Copied->To = Copied->To - Offset;
    if (!Common.as<Load>())
      Common = {Common.Fields};
    auto *Stored = Common.as<Store>();
    bool Alone = Stored &&
                 !storesVectors(Stored->Atomic, Stored->Element, K.AddsVectors);
    size_t Group =
        Alone ? Groups.size()
              : GroupOf.try_emplace(Common, Groups.size()).first->second;
    Groups.resize(std::max(Groups.size(), Group + 1));
    Groups[Group].emplace(Offset, Id);
  }
  return Groups;
}

bool Vectorizer::mayShift(const Step &S, unsigned AlignedBytes) const {
  if (!S.loadsGlobal())
    return false;
  const Access &A = S.as<Load>()->From;
  const Parameter &From = K.Parameters[A.Buffer];
  DType Element = elementOf(S);
  int64_t MostElements = 0;
  for (const Parameter &Other : K.Parameters)
    if (Other.Kind == LaunchArgument::Address)
      MostElements = std::max(MostElements, Other.Size.max());
  // If only the constant offset is misaligned, aligned vectors can start a few
  // lanes further on, so nothing needs shifting.
  return !From.Written && From.Alignment >= sizeOf(Element) &&
         shiftsVector(sizeOf(Element), AlignedBytes, From.Size.max(),
                      MostElements) &&
         K.alignment(A.Buffer, A.Index - A.Index.constant(), Element) <
             Target::VectorBytes;
}

/// Removes from \p Left the lanes of the widest vector at its lowest offset.
SmallVector<StepId, 8> Vectorizer::takeVector(Neighbours &Left) {
  auto [Start, Id] = *Left.begin();
  Step &S = P[Id];
  DType Element = elementOf(S);
  unsigned Bytes =
      K.alignment(accessOf(S)->Buffer, accessOf(S)->Index, Element);
  if (auto *Copied = S.as<Copy>())
    Bytes = std::min(Bytes, K.alignment(SharedBuffer, Copied->To, Element));
  unsigned Whole = K.runs(Pass::Vectorize)
                       ? Target::VectorBytes / sizeOf(Element)
                       : 1,
           Count = 1;
  while (Count < Whole && Left.contains(Start + Count))
    ++Count;
  if (Count < Whole || !mayShift(S, Bytes))
    Count = llvm::bit_floor(std::clamp(Bytes / sizeOf(Element), 1u, Count));
  if (S.as<Store>() && S.as<Store>()->Atomic != Combiner::Replace &&
      Count < Whole)
    Count = 1;
  SmallVector<StepId, 8> Lanes;
  for (unsigned Lane = 0; Lane < Count; ++Lane)
    Lanes.push_back(Left.extract(Left.lower_bound(Start + Lane)).mapped());
  return Lanes;
}

/// One instruction converts two values to fp8, so such a store takes the
/// operands of the casts that feed it.
void Vectorizer::absorbCasts(Step &Wide) {
  SmallVector<Value, 3> Sources;
  for (Value V : Wide.Operands)
    if (P[V.Of].computes(Op::Cast) && Place.contains(V.Of))
      Sources.push_back(P[V.Of].Operands[0]);
  if (Sources.size() == Wide.Operands.size() &&
      llvm::all_equal(
          llvm::map_range(Sources, [&](Value V) { return P.typeOf(V); })))
    Wide.Operands = Sources;
}

/// A load takes the place of its first lane, and any other access of its last.
void Vectorizer::merge(ArrayRef<StepId> Lanes) {
  StepId Id = P.add(P[Lanes[0]]);
  Step &Wide = P[Id];
  Access &A = *accessOf(Wide);
  for (StepId Lane : Lanes.drop_front()) {
    A.Lanes.push_back(accessOf(P[Lane])->Lanes[0]);
    Wide.Operands.append(P[Lane].Operands);
    for (Value V : P[Lane].Bindings)
      if (!llvm::is_contained(Wide.Bindings, V))
        Wide.Bindings.push_back(V);
  }
  auto [First, Last] =
      std::ranges::minmax(Lanes, {}, [&](StepId Lane) { return Place[Lane]; });
  DType Element = elementOf(Wide);
  unsigned Bytes = Lanes.size() * sizeOf(Element);
  auto *Read = Wide.as<Load>();
  Before[Read ? First : Last] = Id;
  if (Read) {
    Wide.Results[0].Lanes = Lanes.size();
    Read->Shifted =
        Lanes.size() > 1 && K.alignment(A.Buffer, A.Index, Element) < Bytes;
    for (auto [Lane, Old] : llvm::enumerate(Lanes))
      P[Old] = {Extract{unsigned(Lane)}, {{Element}}, {{Id}}};
  } else if (Wide.as<Store>() && isFloat(Element) && sizeOf(Element) == 1) {
    absorbCasts(Wide);
  }
  if (Lanes.size() > 1)
    Made.insert(llvm::formatv("{}{} of {} bytes",
                              Read && Read->Shifted ? "shifted " : "",
                              Wide.mnemonic(), Bytes));
}

void Vectorizer::rewrite(Block &Stretch) {
  Place.clear();
  Before.clear();
  for (auto [At, Id] : llvm::enumerate(Stretch))
    Place[Id] = At;
  for (Neighbours &Left : findNeighbours(Stretch))
    while (!Left.empty())
      merge(takeVector(Left));
  for (StepId Id : std::exchange(Stretch, {})) {
    if (Before.contains(Id))
      Stretch.push_back(Before[Id]);
    if (!accessOf(P[Id]))
      Stretch.push_back(Id);
  }
}

std::string ir::vectorize(Part &P, const Kernel &K) {
  Vectorizer Pass{P, K};
  P.rewriteStretches(P.Body, [&](Block &Stretch) { Pass.rewrite(Stretch); });
  return llvm::join(Pass.Made, "; ");
}
