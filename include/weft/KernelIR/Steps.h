//===- weft/KernelIR/Steps.h - What one thread does -----------------------===//
// A step is one operation of one thread, in SSA form. Its operands and results
// are values. Indices and predicates are not values but expressions, over the
// sizes and over the variables of threads, blocks and loops.
#ifndef WEFT_KERNELIR_STEPS_H
#define WEFT_KERNELIR_STEPS_H

#include "weft/Support/Expr.h"
#include "weft/Trace/Ops.h"
#include <variant>
#include <vector>

namespace weft::ir {
using StepId = unsigned;
/// Steps in the order in which they run.
using Block = std::vector<StepId>;
/// All of these conditions hold.
using Predicate = SmallVector<Condition, 1>;

/// The ids of the variables that belong to no loop: a thread's number in its
/// block, the block's in its cluster, and the cluster's in its part of the
/// grid. Those that BindIndex steps define follow.
enum VariableId : unsigned {
  ThreadId = 1 << 28,
  RankId,
  ClusterId,
  FirstBoundId
};

/// The buffer that is the block's shared memory. Any other is a parameter.
constexpr unsigned SharedBuffer = ~0u;

/// One result of a step.
struct Value {
  StepId Of = 0;
  unsigned Result = 0;
  bool operator==(const Value &) const = default;
};

/// A scalar, or a vector of several.
struct Type {
  DType Element;
  unsigned Lanes = 1;
  bool operator==(const Type &) const = default;
};

/// Consecutive elements of a buffer.
struct Access {
  unsigned Buffer;
  Expr Index; ///< Of the first.
  /// For each element, where it is accessed.
  SmallVector<Predicate, 1> Lanes;
  bool operator==(const Access &) const = default;
};

/// The base of the steps that have only operands and results.
struct NoFields {
  bool operator==(const NoFields &) const = default;
};

/// The value with these bits.
struct Constant {
  uint64_t Bits;
  bool operator==(const Constant &) const = default;
};

/// A scalar that the host passes by value.
struct Argument {
  unsigned Parameter;
  bool operator==(const Argument &) const = default;
};

/// An expression, cast to the result's type.
struct IndexValue {
  Expr Of;
  bool operator==(const IndexValue &) const = default;
};

/// An elementwise op of the graph.
struct Compute {
  Op Opcode;
  uint64_t Variant = 0; ///< The Bits of its node.
  /// The driver's compiler must not merge it with an equal cast that lacks this
  /// flag, because the wide value would then stay in a register.
  bool Rematerialized = false;
  bool operator==(const Compute &) const = default;
};

/// Op::WrapIndex of the operand.
struct WrapIndex {
  Expr Extent;
  bool FromEnd;
  Predicate When; ///< Where an index out of range is an error.
  unsigned Flag;  ///< The parameter that is then set.
  bool operator==(const WrapIndex &) const = default;
};

/// Defines a variable, so that expressions can use the operand. It is 1 + the
/// operand if that is in [0, Extent), and else 0.
struct BindIndex {
  unsigned Variable;
  Expr Extent;
  /// The operand is known to be in range, and the variable is just that.
  bool InRange;
  bool operator==(const BindIndex &) const = default;
};

/// An element of Op::Random, whose seed is the operand.
struct Random {
  Expr Element;
  uint64_t Stream;
  bool operator==(const Random &) const = default;
};

/// The first operand where the predicate holds, and else the second.
struct Select {
  Predicate When;
  bool operator==(const Select &) const = default;
};

/// Lanes whose predicate is false get any value.
struct Load {
  Access From;
  /// The kernel writes this memory too, so equal loads may differ.
  bool Mutable = false;
  /// The vector is misaligned, so it is extracted from two aligned vectors.
  bool Shifted = false;
  bool operator==(const Load &) const = default;
};

/// Starts bringing global elements to L2, if all their predicates hold.
struct Prefetch {
  Access From;
  DType Element;
  bool operator==(const Prefetch &) const = default;
};

/// One lane of what a Load or a Pack gives.
struct Extract {
  unsigned Lane;
  bool operator==(const Extract &) const = default;
};

/// Two 16-bit loads in one register.
struct Pack : NoFields {};

/// Combines the states that the operands list, component by component, and
/// gives one result for each component.
struct Combine {
  Combiner By;
  /// It also combines across the threads of a warp that differ in these bits.
  unsigned LaneMask = 0;
  bool Running = false; ///< The first state is one that a loop carries.
  bool operator==(const Combine &) const = default;
};

/// Gives the operand of the thread that is Distance lanes lower in the warp.
struct ShuffleUp {
  unsigned Distance;
  bool operator==(const ShuffleUp &) const = default;
};

/// The operand of the thread of the warp that differs in these bits.
struct ShuffleXor {
  unsigned Mask;
  bool operator==(const ShuffleXor &) const = default;
};

/// A warp loads four matrices of 8 vectors from shared memory, each lane naming
/// one vector. Lane 4 * g + t gets a word of each: the t-th of its g-th vector,
/// or if it is transposed the g-th elements of the vectors 2 * t and 2 * t + 1.
struct LoadTiles {
  Expr From; ///< In bytes from the start of shared memory.
  bool Transposed;
  bool operator==(const LoadTiles &) const = default;
};

/// A MatrixInstruction. The operands are this lane's elements of the left tile,
/// of the right tile and of the sums, each row by row. It gives the new sums.
/// Operands of i8 may have twice the depth.
struct Mma : NoFields {};

/// The threads of a warp form fours. The j-th pair of operands of the t-th lane
/// becomes the t-th pair of results of the j-th, cast to their type.
struct TransposePairs : NoFields {};

/// An operand of a staged instruction, as Fetch has laid it out: in slabs that
/// are one line wide, along the depth unless it is transposed.
struct SharedTile {
  Expr Start; ///< In bytes from the start of shared memory.
  bool Transposed;
  bool operator==(const SharedTile &) const = default;
};

/// Starts a staged MatrixInstruction. The operands are the sums so far, unless
/// they are 0, and then this lane's elements of the left tile, unless that is
/// shared. Only the next such step or AwaitSums may take the results.
struct Wgmma {
  DType Element;
  unsigned Depth;
  std::optional<SharedTile> Left;
  SharedTile Right;
  bool operator==(const Wgmma &) const = default;
};

/// Waits until at most Pending of the warp's Wgmma steps are running, and then
/// gives its operands.
struct AwaitSums {
  unsigned Pending;
  bool operator==(const AwaitSums &) const = default;
};

/// Reads a variable, which holds a value from one iteration to the next.
struct Get {
  unsigned Variable;
  bool operator==(const Get &) const = default;
};

/// Writes the operand to such a variable.
struct Set {
  unsigned Variable;
  bool operator==(const Set &) const = default;
};

/// Stores one operand for each lane. Operands of another type are cast to fp8.
struct Store {
  Access To;
  DType Element;
  Combiner Atomic = Combiner::Replace;
  bool operator==(const Store &) const = default;
};

/// Starts copying from global memory to the shared elements at To.
struct Copy {
  Access From;
  Expr To;
  DType Element;
  /// Where the shared elements are written.
  Predicate Fills;
  /// Whether lanes that are not read get 0. Otherwise they may also get what
  /// lies there in the buffer.
  bool Zeroes = false;
  bool operator==(const Copy &) const = default;
};

/// Stores the operand in the shared memory of a block of the cluster, and
/// counts its bytes in that block's mbarrier.
struct Send {
  Access To;
  Expr Rank;
  Expr MBarrier; ///< In bytes from the start of shared memory.
  bool operator==(const Send &) const = default;
};

/// Commits a group of copies, and waits until at most Pending groups are in
/// flight.
struct AwaitCopies {
  unsigned Pending;
  bool operator==(const AwaitCopies &) const = default;
};

/// Waits until the mbarrier has received Bytes bytes in the round that has this
/// parity.
struct Receive {
  Expr MBarrier;
  unsigned Bytes;
  Expr Parity;
  bool operator==(const Receive &) const = default;
};

/// One warp waits for the round of the mbarrier Empty that has this parity, and
/// starts copying boxes. A round of Full ends when their Bytes have arrived.
struct Fetch {
  struct Box {
    unsigned Map; ///< One of the kernel's tensor maps.
    std::array<Expr, 3> Corner;
    Predicate Inside; ///< Elsewhere the whole box is 0.
    Expr To;          ///< In bytes, as the mbarriers are.
    bool operator==(const Box &) const = default;
  };
  Predicate When;
  Expr Empty, Parity, Full;
  std::vector<Box> Boxes;
  unsigned Bytes = 0;
  bool operator==(const Fetch &) const = default;
};

/// Waits for the round of the mbarrier that has this parity.
struct AwaitRound {
  Expr MBarrier, Parity;
  bool operator==(const AwaitRound &) const = default;
};

/// Counts this warp as one arrival at the mbarrier.
struct Release {
  Expr MBarrier;
  Predicate When;
  bool operator==(const Release &) const = default;
};

/// Waits for all threads of the block.
struct Barrier {
  /// Boxes that are fetched later may overwrite what the threads have stored.
  bool OrdersBoxes = false;
  bool operator==(const Barrier &) const = default;
};

/// Waits until the kernel before has ended. Without this step, a kernel that is
/// launched early does so first of all.
struct AwaitKernel : NoFields {};

/// Waits for the threads of the warp. The driver's compiler moves no load
/// across it, where it would otherwise delay some to save registers.
struct SyncWarp : NoFields {};

/// Emits nothing, but keeps passes from moving steps across it.
struct Fence : NoFields {};

/// Runs its body at least once, so later steps may use the body's values.
struct Loop {
  Expr Variable, Count;
  Block Body;
  Expr Start = 0; ///< The iterations before this one are left out.
  bool operator==(const Loop &) const = default;
};

/// Runs its body if the operand holds, which is the same in a whole warp. Only
/// variables carry values out of it.
struct If {
  Block Body;
  bool operator==(const If &) const = default;
};

/// A copy of some steps, and the values that later steps take from it.
struct Version {
  Block Body;
  SmallVector<Value> Yields;
  bool operator==(const Version &) const = default;
};

/// Runs one of two versions, and gives what that yields.
struct Versions {
  /// Where this holds, the version without these checks runs.
  Predicate Interior;
  Version Inside, Edge;
  bool operator==(const Versions &) const = default;
};

/// A stretch is a straight-line run of steps between two boundaries.
enum Trait : unsigned {
  None = 0,
  Pure = 1,      ///< Equal steps give equal values, unless a Load is Mutable.
  Hoistable = 2, ///< It involves no other thread, so it may run earlier.
  Effect = 4,    ///< It stays even if nothing uses its results.
  Boundary = 8,  ///< It ends a stretch, and passes regroup no steps across it.
  Wait = 16,     ///< It is a boundary without a body.
  Warp = 32,     ///< All threads of a warp must run it together.
};

struct Step {
  std::variant<
#define STEP(Name, ...) Name,
#include "weft/KernelIR/Steps.def"
      std::monostate>
      Fields;
  SmallVector<Type, 1> Results;
  SmallVector<Value, 3> Operands;
  /// The BindIndex steps that define the variables in its expressions.
  SmallVector<Value, 0> Bindings;

  template <typename T> T *as() { return std::get_if<T>(&Fields); }
  template <typename T> const T *as() const { return std::get_if<T>(&Fields); }
  bool has(Trait T) const;
  StringRef mnemonic() const;
  auto uses() { return llvm::concat<Value>(Operands, Bindings); }
  auto uses() const { return llvm::concat<const Value>(Operands, Bindings); }
  /// The blocks inside it.
  SmallVector<Block *, 2> blocks();
  SmallVector<const Block *, 2> blocks() const;
  /// Where each of its lanes takes effect, if it has a predicate.
  ArrayRef<Predicate> predicates() const;
  /// Whether an equal step always gives the same values.
  bool isPure() const {
    return has(Pure) && !(as<Load>() && as<Load>()->Mutable);
  }
  /// Whether all threads of a warp must run it together.
  bool needsWarp() const {
    return has(Warp) || (as<Combine>() && as<Combine>()->LaneMask);
  }
  bool computes(Op Opcode) const {
    return as<Compute>() && as<Compute>()->Opcode == Opcode;
  }
  /// Whether it is a Load from global memory.
  bool loadsGlobal() const;

  /// Visits its expressions, and says which are the indices of accesses.
  void forEachExpr(llvm::function_ref<void(Expr &, bool IsAddress)> Visit);
  bool mentions(llvm::function_ref<bool(const Atom &)> Test) const;

  bool operator==(const Step &) const = default;
  uint64_t hash() const;
};

struct StepHash {
  size_t operator()(const Step &S) const { return S.hash(); }
};

/// The predicate of \p C alone, or none if that can never hold.
std::optional<Predicate> only(const Condition &C);
/// Adds \p C to \p When, which becomes none if that can never hold.
void require(std::optional<Predicate> &When, const Condition &C);
/// The same for 0 <= \p Index < \p Extent.
void requireBelow(std::optional<Predicate> &When, const Expr &Index,
                  const Expr &Extent);
/// \p When, or a predicate that is false if there is none.
Predicate orNever(const std::optional<Predicate> &When);
/// \p C in \p Among, or a bound on the same sum; null if there is neither.
const Condition *findLike(ArrayRef<Condition> Among, const Condition &C);
/// Adds \p C to \p All, where of bounds on one sum only the strictest stays.
void tighten(Predicate &All, const Condition &C);
} // namespace weft::ir

#endif // WEFT_KERNELIR_STEPS_H
