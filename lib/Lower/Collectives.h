//===- Collectives.h - Reductions, scans and sorts ------------------------===//
#ifndef WEFT_LIB_LOWER_COLLECTIVES_H
#define WEFT_LIB_LOWER_COLLECTIVES_H

#include "Evaluator.h"
#include "TileRings.h"

namespace weft::lower {
/// How a reduction is spread over a block's threads. Each group of threads
/// has one result. Within a group, the lanes of a warp combine by shuffles,
/// and each warp then writes one slot in shared memory.
struct Spread {
  unsigned LaneMask = 0;
  int64_t Lanes = 1, Slots = 1, Groups = 1, Blocks = 1;
  Expr Lane, Slot, Group;
  MaybePredicate Active = Predicate();
};

/// Combines states across whichever kinds of loop a reduction or a scan has:
/// registers, a serial loop, the lanes of a warp, shared memory and the
/// cluster.
class Collectives : AttemptContext {
public:
  Collectives(const AttemptContext &Context, SharedStorage &Storage,
              Evaluator &Values, TileRings &Tiles)
      : AttemptContext(Context), Storage(Storage), Values(Values),
        Tiles(Tiles) {}

  /// Sets the states that \p V's emitted loop number \p Depth carries, if any.
  void initialize(ValueId V, size_t Depth);
  /// Combines this thread's elements of the reduction \p V.
  void accumulate(ValueId V);
  /// Combines the states of all threads, which then all have the results.
  void exchange(ArrayRef<ValueId> Reductions);
  void scan(ValueId V);
  void sort(ValueId V);

private:
  struct Accumulation {
    ValueId V;
    SmallVector<State> States;
    SmallVector<std::pair<PointId, unsigned>> Results;
    Spread Threads;
    /// For each state that must be read again after its loop, its variables.
    SmallVector<SmallVector<unsigned, 2>, 0> Variables;
    /// The shared array of each component, while the states pass through it.
    Shape Arrays;
    int64_t Slots = 1, Pitch = 1;
    bool Running = false; ///< A staged instruction is still adding to them.

    int64_t outputs() const { return States.size() * Threads.Groups; }
    Expr output(size_t State) const {
      return Threads.Group + int64_t(State) * Threads.Groups;
    }
  };
  /// Neighbouring elements of a scanned line that one thread has.
  struct ScanRun {
    unsigned Line;
    SmallVector<PointId> Points;
    SmallVector<State> Prefix;
    State InWarp; ///< The total of the same run in the lanes before.
  };
  SharedStorage &Storage;
  Evaluator &Values;
  TileRings &Tiles;
  std::map<ValueId, Accumulation> Accumulations;

  // Reductions.cpp
  using Key = SmallVector<int64_t, 8>;
  State identity(ValueId V);
  State combine(ValueId V, ArrayRef<State> States, unsigned LaneMask = 0,
                bool Running = false);
  State combineInParts(ValueId V, ArrayRef<State> States);
  SmallVector<SmallVector<PointId>> groupPoints(ValueId V);
  MaybePredicate whereReal(ValueId V, PointId At);
  std::optional<std::pair<State, Predicate>> contribution(ValueId V,
                                                          PointId At);
  bool carries(ValueId V, std::optional<size_t> Depth = {}) const;
  State getCarried(ValueId V, unsigned Group);
  void setCarried(ValueId V, unsigned Group, const State &New);
  State combinePoints(ValueId V, ArrayRef<PointId> Members,
                      const State &Carried);
  Key keyOf(ValueId V, unsigned C, PointId At);
  Spread spreadOf(ValueId V);
  /// The number of times that the current loop body has run.
  Expr round() const { return B.countRounds(B.scopes().size() - 1).first; }
  void allocateArrays(Accumulation &A, int64_t Slots);
  void put(const Accumulation &A, const State &S, const Expr &Slot,
           const Expr &Output, const MaybePredicate &When,
           const ir::Send *Remote = nullptr);
  State take(const Accumulation &A, const Expr &Slot, const Expr &Output);
  void gather(ArrayRef<Accumulation *> All);
  void exchangeInCluster(ArrayRef<Accumulation *> All,
                         ArrayRef<Accumulation *> Combined);

  // Products.cpp
  Value narrow(Value V, DType To);
  Value tileElement(ValueId V, unsigned Operand, PointId At);
  State multiplyTile(ValueId V, PointId At, const State &Sums);
  void multiply(Accumulation &A);

  // StagedProducts.cpp
  using TilePair = std::pair<std::optional<ir::SharedTile>, ir::SharedTile>;
  int64_t sumsPerThread(ValueId V) const;
  bool checkStaged(ValueId V);
  TilePair readTiles(ValueId V, PointId At);
  void appendLeftWord(State &To, ValueId V, PointId At, int64_t Half,
                      int64_t Word);
  void multiplyInWarps(ValueId V, ArrayRef<PointId> At,
                       llvm::MutableArrayRef<State> Sums);
  State startProduct(ValueId V, PointId At, const State &Sums, bool &Running);
  void multiplyAsync(Accumulation &A, ArrayRef<SmallVector<PointId>> Steps,
                     llvm::MutableArrayRef<State> Sums);
  State awaitSums(const State &Sums);
  void multiplyStaged(Accumulation &A);
  void awaitStaged(Accumulation &A);
  void formRuns(Accumulation &A);

  // Scans.cpp
  SmallVector<ScanRun> findScanRuns(const Accumulation &A);
  State scanLanes(const Accumulation &A, State &Total);
  State scanSlots(const Accumulation &A, size_t Which, State &Carry);

  // Sorts.cpp
  void sortRow(ValueId V, const Spread &S, ArrayRef<PointId> Members);
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_COLLECTIVES_H
