//===- weft/Lower/Plan.h - What each thread does --------------------------===//
// A plan spells a schedule out: the scalar steps of one thread, with every
// index, predicate, storage slot and barrier decided. A schedule is legal if it
// has a plan, and NVPTXGen only translates one.
#ifndef WEFT_LOWER_PLAN_H
#define WEFT_LOWER_PLAN_H

#include "weft/KernelIR/LaunchPlan.h"
#include "weft/Schedule/Schedule.h"
#include "weft/Target/Target.h"

namespace weft {
using StepId = unsigned;
/// All of these hold.
using Predicate = SmallVector<Condition, 1>;

struct Step {
  /// The ids of the variables that expressions have beside those of loops.
  static constexpr unsigned ThreadId = 1 << 28, RankId = ThreadId + 1,
                            ClusterId = ThreadId + 2,
                            FirstPosition = ThreadId + 3;
  /// The Buffer that is not a parameter.
  static constexpr unsigned Shared = ~0u;

  enum KindTy : uint8_t {
    // Values.
    Constant, ///< Bits.
    Scalar,   ///< Parameter Buffer.
    Number,   ///< Index, cast to Type.
    Compute, ///< Opcode, with Bits as in a Node. A cast with Bits 1 must not be
             ///< merged with one without.
    Wrap, ///< WrapIndex for extent Index, which sets the flag Buffer only When.
    Position, ///< Variable FirstPosition + Buffer is 1 + the operand if that is
              ///< below Index, else 0. With Bits 1 it is the operand itself.
    Random,   ///< Element Index of stream Bits.
    Choose,   ///< The first operand When, else the second.
    Load,     ///< Element Index of Buffer When, else anything.
    Combine,  ///< Joins the states, of Index components each, that the operands
              ///< list, then over the lanes
              ///< that differ in the mask Bits. Buffer is 1 if the first is a
              ///< loop's running state.
    Component, ///< Number Bits of a Combine.
    ShuffleUp, ///< From Bits lanes below.
    Get,       ///< Variable Bits, which loops carry.
    // Effects.
    Set,
    Store, ///< Joins the operand to element Index of Buffer When.
    Copy,  ///< Starts copying element Other of Buffer to shared element Index
           ///< When, and else a zero where Fills.
    Send, ///< Stores in shared element Index of block Other When, and tells the
          ///< mailbox at byte Mailbox.
    // Nothing moves across these.
    Await,   ///< Until at most Bits batches of copies are under way.
    Receive, ///< Waits for Bits bytes in the mailbox, in a round of parity
             ///< Other.
    Barrier,
    Fence, ///< Between a thread's own write and read.
    Begin, ///< A loop of variable Index, which runs Other >= 1 times.
    End,
  };
  KindTy Kind;
  DType Type = DType::Bool;
  SmallVector<StepId, 3> Operands;
  Expr Index;
  uint64_t Bits = 0;
  unsigned Buffer = 0;
  Predicate When;
  Expr Other, Mailbox;
  Op Opcode = Op::Copy;
  Combiner Join = Combiner::Replace;
  Predicate Fills;
  /// The Position steps whose variables the expressions have.
  SmallVector<StepId, 0> Positions;

  bool operator==(const Step &) const = default;
  uint64_t hash() const;
  /// The operands, and the positions that the expressions use.
  SmallVector<StepId> dependencies() const;
};

struct PartPlan {
  Expr Clusters; ///< Its share of the grid.
  std::vector<Step> Steps;
  SmallVector<unsigned> Mailboxes; ///< Bytes into shared memory.
  bool JoinsInParts = false; ///< Whether a thread has a long batch to join.
  bool operator==(const PartPlan &) const = default;
};

struct Parameter {
  LaunchArgument::KindTy Kind;
  unsigned Alignment = 0;
  bool Written = false;
  /// A size's symbol, or how many elements from a buffer's address may be read.
  Expr Size;
  bool operator==(const Parameter &) const = default;
};

/// All that a kernel's code depends on.
struct KernelPlan {
  unsigned Block = 1, Cluster = 1, SharedBytes = 0, MinBlocks = 0;
  bool WideIndices = false;
  std::vector<Parameter> Parameters;
  std::vector<PartPlan> Parts;
  bool operator==(const KernelPlan &) const = default;
};

/// Where an intermediate tensor lives.
struct Placement {
  std::string Name;
  Memory Place;
  Expr Elements;
  bool Recomputed;
};

struct Plan {
  LaunchPlan Calls;
  /// One for each of Calls.Kernels. Launches that run the same code share one.
  std::vector<KernelPlan> Kernels;
  /// One for each of Calls.Launches.
  std::vector<std::vector<Placement>> Placements;
};

/// Is told why a kernel has no plan, and gives the error to report.
using RefusalHandler = llvm::function_ref<Error(const Kernel &, Error)>;

/// Completes \p S with its defaults and plans it, or says why it is illegal.
Expected<Plan> makePlan(Schedule &S, const Target &T, RefusalHandler OnRefusal);
} // namespace weft

#endif // WEFT_LOWER_PLAN_H
