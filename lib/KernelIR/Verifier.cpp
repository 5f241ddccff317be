//===- Verifier.cpp - The rules of well-formed kernels --------------------===//
#include "weft/KernelIR/Kernel.h"
#include "weft/Target/Target.h"
#include "weft/Trace/MatrixInstructions.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/StringSet.h"

using namespace weft;
using namespace weft::ir;
using Tile = MatrixInstruction;

namespace {
struct Verifier {
  const Kernel &K;
  const Part &P;
  const llvm::StringSet<> &Symbols; ///< The sizes that are parameters.
  /// The steps that dominate the current one, and the variables that have a
  /// value.
  std::vector<bool> Defined = std::vector<bool>(P.Steps.size());
  llvm::DenseSet<unsigned> Indices{ThreadId, RankId, ClusterId}, Variables;
  StepId Current = 0;
  std::string Failure;

  bool check(bool Holds, const Twine &Rule) {
    if (!Holds && Failure.empty())
      Failure = ("step " + Twine(Current) + " (" + P[Current].mnemonic() +
                 ") " + Rule)
                    .str();
    return Failure.empty();
  }
  bool checkUse(Value V) {
    return check(V.Of < Defined.size() && Defined[V.Of] &&
                     V.Result < P[V.Of].Results.size(),
                 "uses a value that is not defined there");
  }
  void checkArity(const Step &S, size_t Operands, size_t Results) {
    check(S.Operands.size() == Operands && S.Results.size() == Results,
          "has the wrong number of operands or results");
  }
  void checkAccess(const Access &A, DType Element, bool Writes,
                   bool Shifted = false);
  void checkCounts(const Step &S);
  void checkTypes(const Step &S);
  void checkVersion(StepId Id, const Version &One);
  void verify(const Block &Steps, bool Divergent);
};
} // namespace

void Verifier::checkAccess(const Access &A, DType Element, bool Writes,
                           bool Shifted) {
  if (A.Buffer == SharedBuffer)
    check(K.SharedBytes, "uses shared memory, but the kernel has none");
  else if (check(A.Buffer < K.Parameters.size() &&
                     K.Parameters[A.Buffer].Kind == LaunchArgument::Address,
                 "names no buffer"))
    check(!Writes || K.Parameters[A.Buffer].Written,
          "writes a buffer that is only read");
  size_t Bytes = A.Lanes.size() * sizeOf(Element);
  if (check(llvm::has_single_bit(Bytes) && Bytes <= Target::VectorBytes,
            "has a width that no instruction has"))
    check(A.Lanes.size() == 1 || Shifted ||
              K.alignment(A.Buffer, A.Index, Element) >= Bytes,
          "is a vector that may be misaligned");
}

void Verifier::checkCounts(const Step &S) {
  if (auto *Own = S.as<Combine>())
    check(S.Results.size() == componentsOf(Own->By) && !S.Operands.empty() &&
              S.Operands.size() % S.Results.size() == 0,
          "has incomplete states");
  else if (auto *Own = S.as<Store>())
    checkArity(S, Own->To.Lanes.size(), 0);
  else if (S.as<Compute>())
    check(S.Results.size() == 1 && isElementwise(S.as<Compute>()->Opcode),
          "is not one elementwise op");
  else if (S.as<Select>() || S.as<Pack>())
    checkArity(S, 2, 1);
  else if (S.as<Mma>()) {
    size_t Usual = Tile::Left + Tile::Right;
    bool Deep = S.Operands.size() > 2 * Usual &&
                S.Results.size() == Tile::Sums &&
                S.Results[0].Element == DType::I32;
    checkArity(S, (1 + Deep) * Usual + Tile::Sums, Tile::Sums);
  } else if (auto *Own = S.as<Wgmma>()) {
    size_t Left = Own->Left ? 0 : Own->Depth / Tile::Depth * Tile::Left;
    check(S.Results.size() % Tile::Sums == 0 &&
              (S.Operands.size() == Left ||
               S.Operands.size() == Left + S.Results.size()),
          "has incomplete tiles");
  } else if (S.as<AwaitSums>())
    checkArity(S, S.Operands.size(), S.Operands.size());
  else if (S.as<TransposePairs>())
    checkArity(S, 2 * Tile::ColumnLanes, 2 * Tile::ColumnLanes);
  else if (S.as<Set>() || S.as<Send>() || S.as<If>())
    checkArity(S, 1, 0);
  else if (S.as<Constant>() || S.as<Argument>() || S.as<IndexValue>() ||
           S.as<Load>() || S.as<LoadTiles>() || S.as<Get>())
    checkArity(S, 0, 1);
  else if (!S.as<Versions>())
    checkArity(S, !S.has(Effect), !S.has(Effect));
}

void Verifier::checkTypes(const Step &S) {
  for (auto [I, V] : llvm::enumerate(S.Operands)) {
    Type T = P.typeOf(V);
    check(T.Lanes == 1 || S.as<Extract>() || S.as<Set>(), "takes a vector");
    if (S.as<Combine>() || S.as<Select>() || S.as<ShuffleUp>() ||
        S.as<ShuffleXor>())
      check(T == S.Results[I % S.Results.size()],
            "has operands of another type than its results");
    else if (auto *Own = S.as<Extract>())
      check(Own->Lane < T.Lanes && T.Element == S.Results[0].Element,
            "takes a lane that its operand lacks");
    else if (auto *Own = S.as<Store>())
      check(T.Element == Own->Element ||
                (isFloat(Own->Element) && sizeOf(Own->Element) == 1),
            "stores a value of another type");
    else if (S.as<Pack>())
      check(sizeOf(T.Element) == 2 && S.Results[0] == Type{T.Element, 2},
            "packs no pair of 16-bit values");
    else if (S.as<Mma>())
      check(llvm::any_of(MatrixInstructions,
                         [&, I = I](const Tile &Known) {
                           return Known.sums() == S.Results[0].Element &&
                                  Known.Operands ==
                                      P.typeOf(S.Operands[0]).Element &&
                                  T.Element ==
                                      (I + Tile::Sums < S.Operands.size()
                                           ? Known.Operands
                                           : Known.sums());
                         }),
            "has operands of types that no instruction takes");
    else if (S.as<If>())
      check(T.Element == DType::Bool && !P.contains<Barrier>(S.as<If>()->Body),
            "tests no bool, or keeps warps from a barrier");
    else if (S.as<BindIndex>())
      check(T.Element == DType::I64 || T.Element == DType::I32,
            "binds no i32 or i64");
  }
  if (auto *Own = S.as<Load>()) {
    check(S.Results[0].Lanes == Own->From.Lanes.size(),
          "lacks a predicate for each lane");
    checkAccess(Own->From, S.Results[0].Element, false, Own->Shifted);
  } else if (auto *Own = S.as<Store>()) {
    checkAccess(Own->To, Own->Element, true);
  } else if (auto *Own = S.as<Copy>()) {
    checkAccess(Own->From, Own->Element, false);
    checkAccess({SharedBuffer, Own->To, Own->From.Lanes}, Own->Element, true);
  } else if (S.as<Send>() || S.as<Receive>()) {
    check(K.Cluster > 1 && !P.MBarriers.empty(),
          "needs a cluster and an mbarrier");
  } else if (auto *Own = S.as<Fetch>()) {
    for (const Fetch::Box &One : Own->Boxes)
      check(One.Map < K.TensorMaps && One.To.divisor() % Tile::BlockBytes == 0,
            "has no such tensor map, or a misaligned box");
  }
}

/// Only what a version yields is visible after it.
void Verifier::checkVersion(StepId Id, const Version &One) {
  verify(One.Body, /*Divergent=*/true);
  Current = Id;
  if (check(One.Yields.size() == P[Id].Results.size(),
            "yields the wrong number of values"))
    for (auto [V, T] : llvm::zip_equal(One.Yields, P[Id].Results))
      if (checkUse(V))
        check(P.typeOf(V) == T, "yields a value of another type");
  P.walk(One.Body, [&](StepId Inner) { Defined[Inner] = false; });
}

void Verifier::verify(const Block &Steps, bool Divergent) {
  SmallVector<unsigned> Bound;
  for (StepId Id : Steps) {
    const Step &S = P[Current = Id];
    check(!Defined[Id], "stands twice");
    for (Value V : S.uses())
      checkUse(V);
    checkCounts(S);
    if (!Failure.empty())
      return;
    checkTypes(S);
    auto *L = S.as<Loop>();
    if (L && check(L->Variable.asAtom(), "has no variable"))
      check(Indices.insert(L->Variable.asAtom()->Id).second,
            "hides the variable of an outer loop");
    check(!S.mentions([&](const Atom &A) {
      return A.Kind == Atom::Symbol ? !Symbols.contains(A.Name)
                                    : !Indices.contains(A.Id);
    }),
          "has an expression with an unbound size or variable");
    check(!Divergent || !(S.has(Wait) || S.needsWarp()),
          "needs threads that may be in the other version");
    if (auto *Own = S.as<Get>())
      check(Variables.contains(Own->Variable),
            "reads a variable that is not set");
    if (!Failure.empty())
      return;

    if (auto *Own = S.as<Set>())
      Variables.insert(Own->Variable);
    if (auto *Own = S.as<BindIndex>();
        Own && Indices.insert(Own->Variable).second)
      Bound.push_back(Own->Variable);
    if (auto *Both = S.as<Versions>()) {
      checkVersion(Id, Both->Inside);
      checkVersion(Id, Both->Edge);
    } else if (auto *Guarded = S.as<If>()) {
      verify(Guarded->Body, Divergent);
      P.walk(Guarded->Body, [&](StepId Inner) { Defined[Inner] = false; });
    } else if (L) {
      verify(L->Body, Divergent);
      Indices.erase(L->Variable.asAtom()->Id);
    }
    Defined[Id] = true;
  }
  for (unsigned Id : Bound)
    Indices.erase(Id);
}

Error ir::verify(const Kernel &K) {
  llvm::StringSet<> Symbols;
  for (const Parameter &Size : K.Parameters)
    if (Size.Kind == LaunchArgument::Size)
      Symbols.insert(Size.Size.asAtom()->Name);
  for (const Part &P : K.Parts) {
    Verifier Check{K, P, Symbols};
    Check.verify(P.Body, /*Divergent=*/false);
    if (!Check.Failure.empty())
      return makeError(ErrorCode::Internal,
                       "the kernel IR is broken: " + Check.Failure);
  }
  return Error::success();
}
