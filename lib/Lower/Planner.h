//===- Planner.h - Turn one part into steps -------------------------------===//
#ifndef WEFT_LIB_LOWER_PLANNER_H
#define WEFT_LIB_LOWER_PLANNER_H

#include "weft/Lower/Plan.h"
#include "weft/Schedule/Inlining.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/DenseSet.h"
#include <deque>

namespace weft {
/// What the parts of one kernel share.
struct KernelContext {
  const Schedule &S;
  const Target &T;
  ArrayRef<Buffer> Buffers;
  ArrayRef<unsigned> BufferOf; ///< For each value in memory.
  /// The buffers that only this kernel uses, numbered after the others.
  std::vector<Buffer> Scratch;
  KernelPlan Kernel;
  Expr Grid;
  std::vector<LaunchArgument> Arguments; ///< One for each parameter.
  std::vector<Placement> Placements;
  /// What 32-bit indices need of the sizes.
  std::vector<Condition> NarrowIf;

  unsigned parameter(LaunchArgument Argument, bool Written = false);
  /// Widens the indices, unless \p E and its operands fit 32 bits at all
  /// points. An address may wrap, as it lies in its buffer wherever it is used.
  void fitIndices(const Expr &E, bool IsAddress = false);
};

/// Fills in \p K's kernel and arguments from the parts of \p Scheduled.
Error planKernel(KernelContext &K, Kernel &Scheduled);

/// Moves steps out of loops, and loads ahead of the first wait.
void hoistSteps(KernelPlan &Kernel);

/// The product of the extents of the loops of one kind.
Expr extentOf(const LoopDomain &Domain, LoopKind Kind);

/// Evaluates each tensor at the points of its loop domain, and finds what it
/// reads by index: in this thread's registers if a point there has the same
/// index, else in memory that the block shares.
///
/// Indices pass through the ops in terms of the bases, whose ranges let them
/// simplify, and become expressions of threads and loops only where they are
/// used. A value is right at each loop point that meets its nest's limits.
class Planner {
public:
  Planner(KernelContext &K, Part &P, const LoopGraph &Loops);
  /// Appends the part's plan to the kernel's.
  Error run();

private:
  using IndexId = unsigned;
  using PointId = unsigned;
  using State = SmallVector<StepId, 3>;

  /// One iteration of the unrolled loops.
  struct Point {
    const Nest *Of;
    Shape Loops, Bases;
    Expr evaluate(const Expr &E) const;
    Condition evaluate(const Condition &C) const;
  };
  struct SymbolicIndex {
    Shape Index, Extents;
  };
  /// An index at a point.
  struct Element {
    Shape Index;
    uint64_t Key = 0;
    /// Not 0 if the element is right only where some base is in its range.
    uint64_t Proviso = 0;
    /// None if it is known not to exist.
    std::optional<Predicate> Exists;
  };
  /// Memory in which a tensor, or a copy of it, is kept for the block.
  struct Storage {
    SmallVector<unsigned> Loops; ///< Outermost in memory first.
    Shape Extents;
    /// The last so many loops have only this many slots.
    size_t RowLoops = 0;
    Expr RowLength = 1;
    unsigned Buffer = Step::Shared;
    Expr Start, Size;
    size_t Depth = 0;
    unsigned Scope = 0; ///< The loop body in which it is valid.
    int64_t Stage = 0;  ///< From one iteration's elements to the next's.
    unsigned Batch = 0; ///< The one that has its latest copies.
    bool Copying = false, Written = false, InUse = false;

    Expr slot(ArrayRef<Expr> Coordinates, std::optional<Predicate> &When) const;
  };
  /// What earlier attempts found out. Each attempt that adds to it starts over.
  struct Findings {
    llvm::DenseSet<ValueId> Copied, CrossThread;
    /// After every so many elements, so many are left free.
    llvm::DenseMap<ValueId, std::pair<int64_t, int64_t>> Padding;
    /// Thread counts whose surplus threads repeat the others' work.
    llvm::DenseSet<int64_t> Wrapped;
  };
  struct Scope {
    unsigned Id;
    Expr Variable, Extent;
    llvm::DenseMap<uint64_t, StepId> Values{0}, Steps{0};
  };
  /// A tensor's statement, or the end of a reduction.
  struct Item {
    ValueId V;
    bool Finish;
    SmallVector<unsigned, 4> Loops; ///< The classes that really loop.
  };
  /// How a block's threads share the states of a reduction.
  struct Spread {
    uint64_t LaneMask = 0;
    int64_t Lanes = 1, Slots = 1, Groups = 1, Blocks = 1;
    /// A group of threads has one result. Its lanes join by shuffles, and its
    /// slots through shared memory.
    Expr Lane, Slot, Group;
    std::optional<Predicate> Active = Predicate();
  };
  struct Accumulation {
    ValueId V;
    SmallVector<State> States;
    SmallVector<std::pair<PointId, unsigned>> Results;
    Spread Threads;
    /// The shared array of each component, while the states pass through it.
    Shape Arrays;
    int64_t Slots = 1, Pitch = 1;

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
    State InWarp; ///< The join of the same run in the lanes before.
  };
  struct Access {
    unsigned Buffer;
    Expr Address;
    size_t Stretch;
    ValueId V;
    bool Repeated;
  };

  KernelContext &K;
  Part &P;
  const Fragment &F;
  const LoopGraph &Loops;
  Expr Thread, Rank, Cluster;
  /// The extents that may be 0. The part then gets no blocks.
  Shape Gates;
  Findings Known;
  bool Again = false;
  std::optional<Diagnostic> Failure;

  std::deque<SymbolicIndex> Indices;
  llvm::DenseMap<uint64_t, IndexId> IndexIds, Mapped;
  std::deque<Point> Points;
  llvm::DenseMap<uint64_t, std::pair<PointId, PointId>> PointRanges;
  std::unordered_map<uint64_t, Element> Elements;

  /// The current attempt.
  struct Attempt {
    PartPlan Plan;
    std::deque<Scope> Scopes = std::deque<Scope>(1);
    std::map<ValueId, Storage> Storages;
    std::map<ValueId, Accumulation> Accumulations;
    std::vector<Access> Loads, Updates;
    std::map<uint64_t, unsigned> Variables;
    std::map<std::pair<StepId, uint64_t>, unsigned> Positions;
    std::map<unsigned, StepId> Binders;
    uint64_t SharedBytes = 0;
    unsigned NextScope = 1, Exchanges = 0, Batches = 0;
    size_t Stretch = 0;
    ValueId Current = 0;
    /// What kept the last read from its element, naming an axis.
    std::string Obstacle;
  } Now;

  // Indices and values: PlanValues.cpp.
  void fail(ValueId V, const llvm::Twine &Reason, Location Where = {});
  StepId add(Step S);
  StepId constant(DType Type, uint64_t Bits) {
    return add({Step::Constant, Type, {}, 0, Bits});
  }
  StepId cast(StepId Value, DType To);
  StepId choose(const std::optional<Predicate> &When,
                llvm::function_ref<StepId()> Then,
                llvm::function_ref<StepId()> Else);
  IndexId intern(Shape Index, Shape Extents);
  /// The root index of \p V's own loops, with 0 on reduced axes if \p Kept.
  IndexId ownIndex(ValueId V, bool Kept = true);
  const Element &element(IndexId Index, PointId At);
  auto points(ValueId V) -> llvm::iota_range<PointId>;
  IndexId mapIndex(ValueId V, unsigned Operand, IndexId Root, PointId At);
  std::optional<StepId> recall(uint64_t Tensor, const Element &E) const;
  void remember(uint64_t Tensor, const Element &E, StepId Value);
  bool isLazy(ValueId V) const;
  StepId value(ValueId V, IndexId Index, PointId At);
  StepId operand(ValueId V, unsigned Operand, IndexId Root, PointId At);
  StepId compute(ValueId V, IndexId Root, PointId At);
  StepId computePad(ValueId V, IndexId Root, PointId At);
  StepId computePieces(ValueId V, IndexId Root, PointId At, unsigned Piece,
                       const Expr &Start);
  StepId computeGather(ValueId V, IndexId Root, PointId At);
  StepId computeElementwise(ValueId V, IndexId Root, PointId At);
  Predicate whereIndexCounts(IndexId Root, PointId At);
  /// Without \p When, it never happens.
  Step globalAccess(Step::KindTy Kind, ValueId V, ArrayRef<Expr> Index,
                    const std::optional<Predicate> &When);

  // Values that are indices: PlanIndices.cpp.
  std::optional<Expr> asIndex(StepId Id) const;
  std::optional<Expr> asFixedPoint(StepId Id, unsigned Depth) const;
  bool isWithin(StepId Id, const Expr &Extent) const;
  Expr position(StepId Id, const Expr &Extent);
  std::optional<StepId> foldIndices(const Step &S);

  // Statements and their order: Planner.cpp.
  void emitLevel(ArrayRef<const Item *> Items, size_t Depth);
  void emitLoop(ArrayRef<const Item *> Items, size_t Depth);
  void emitStatement(ValueId V);
  void publish(ValueId V, PointId At, StepId Value);
  void store(ValueId V, PointId At, StepId Value);
  /// Excludes the threads or blocks that \p V has no loop point for.
  void requireNoSurplus(std::optional<Predicate> &When, ValueId V,
                        LoopKind Kind);
  void checkUpdates();
  void describePlacements();

  // Shared memory: PlanStorage.cpp.
  bool hasStorage(ValueId V) const;
  bool canFetch(ValueId V) const;
  Error checkPrefetch(ValueId V);
  bool isFetched(ValueId V) const;
  bool isRewritten(ValueId V) const;
  Expr allocateShared(int64_t Count, DType Type);
  SmallVector<unsigned> storageLoops(ValueId V) const;
  Storage &storage(ValueId V);
  Expr address(ValueId V, const Expr &Slot);
  std::optional<Step> slotWrite(ValueId V, PointId At);
  void write(ValueId V, PointId At, StepId Value);
  void fetch(ValueId V, const Scope *Loop, const Expr &Iteration);
  bool locate(ValueId V, Shape &Wanted, PointId At, bool &SameThread);
  void choosePadding(ValueId V, const Expr &Slot);
  std::optional<StepId> read(ValueId V, IndexId Root, PointId At);
  void settle(ValueId V);
  void await(unsigned Pending);
  void awaitUnread(size_t Depth);
  void barrier();

  // Reductions: PlanReductions.cpp.
  State identity(ValueId V);
  State combine(ValueId V, ArrayRef<State> States, uint64_t LaneMask = 0,
                bool Running = false);
  State combineInParts(ValueId V, ArrayRef<State> States);
  SmallVector<SmallVector<PointId>> groupPoints(ValueId V);
  std::optional<std::pair<State, Predicate>> contribution(ValueId V,
                                                          PointId At);
  bool carries(ValueId V, std::optional<size_t> Depth = {}) const;
  State select(const std::optional<Predicate> &When, const State &Then,
               const State &Else);
  State carried(ValueId V, unsigned Group, const State *New);
  Spread spreadOf(ValueId V);
  void accumulate(ValueId V);
  void allocateArrays(Accumulation &A, int64_t Slots);
  void put(const Accumulation &A, const State &S, const Expr &Slot,
           const Expr &Output, const std::optional<Predicate> &When,
           Step Template = {Step::Store});
  State take(const Accumulation &A, const Expr &Slot, const Expr &Output);
  void gather(ArrayRef<Accumulation *> All);
  void exchangeInCluster(ArrayRef<Accumulation *> All,
                         ArrayRef<Accumulation *> Joined);
  void exchange(ArrayRef<ValueId> Reductions);
  Expr round() const;

  // Scans: PlanScans.cpp.
  void scan(ValueId V);
  SmallVector<ScanRun> findScanRuns(const Accumulation &A);
  State scanLanes(const Accumulation &A, State &Total);
  State scanSlots(const Accumulation &A, size_t Which, State &Carry);
};

/// The predicate of \p C alone, or none if that can never hold.
std::optional<Predicate> only(const Condition &C);
/// Adds \p C to \p When, which becomes none if that can never hold.
void require(std::optional<Predicate> &When, const Condition &C);
/// The same for 0 <= \p Index < \p Extent.
void requireBelow(std::optional<Predicate> &When, const Expr &Index,
                  const Expr &Extent);
} // namespace weft

#endif // WEFT_LIB_LOWER_PLANNER_H
