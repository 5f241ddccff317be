//===- weft/Schedule/Schedule.h - Every decision about a program ----------===//
#ifndef WEFT_SCHEDULE_SCHEDULE_H
#define WEFT_SCHEDULE_SCHEDULE_H

#include "weft/IdModel/LoopDomain.h"
#include "weft/Support/Guards.h"
#include "weft/Support/Limits.h"
#include "weft/Trace/MatrixInstructions.h"
#include "weft/Trace/Module.h"
#include "llvm/ADT/StringMap.h"
#include <functional>

namespace weft {
enum class Memory : uint8_t { Register, Shared, Global };
StringRef nameOf(Memory Place);

/// What the schedule says of one tensor in one part.
struct ScheduledTensor {
  static constexpr int Deepest = -1;
  std::string Name;
  std::optional<LoopDomain> Domain;
  /// The inline position. If it is not set, Part::InlineMost decides.
  std::optional<int> Position;
  /// If it is not set, the tensor takes the fastest memory that its readers can
  /// reach.
  std::optional<Memory> Place;
  AxisList Order; ///< Of its axes in shared memory.
  /// Readers compute it themselves, at the positions they want.
  bool Recomputed = false;
  /// It is loaded one iteration of its innermost serial loop ahead.
  bool Prefetched = false;
  /// It is an input that the kernel reads only once.
  bool Streamed = false;
  /// The instruction that runs the last loops of this sum of products.
  const MatrixInstruction *Instruction = nullptr;
  /// For a staged one, the iterations whose tiles are in shared memory at once.
  int64_t Stages = 0;
  bool Propagated = false;
  bool Interchanged = false; ///< Its reduced loops have been moved inwards.
  Location Where, InlinedAt;
  /// The transforms that made Domain, unless it is another tensor's.
  std::optional<std::vector<std::function<void(LoopDomain &, unsigned &)>>>
      History{std::in_place};
  bool Mentioned = false;

  /// Whether the schedule puts it in shared or global memory.
  bool isInMemory() const { return Place && Place != Memory::Register; }
  /// Takes loops that no transforms of its own have made.
  void adopt(std::optional<LoopDomain> Loops) {
    Domain = std::move(Loops);
    History.reset();
  }
};

/// One loop nest's tensors. The parts of a kernel divide its grid among them.
struct Part {
  Fragment Values;
  std::vector<ScheduledTensor> Tensors;
  bool InlineMost = false;
  /// The names of the passes that are not to run on its kernel.
  SmallVector<std::pair<std::string, Location>, 0> Disabled;
  unsigned NextId = 0;

  /// The loops of a tuple's first component serve them all.
  ValueId leader(ValueId V) const { return Values.leader(V); }
  LoopDomain &domain(ValueId V);
  /// One serial loop for each root axis, over that axis's factors.
  LoopDomain plainDomain(ValueId V);
  const IdModel &ids();
  /// Built on demand. Whoever changes Values resets it.
  std::optional<IdModel> Ids;
};

struct Kernel {
  std::vector<Part> Parts;
  ValueId Matmul = NoValue; ///< Instead of parts, a library call.
  unsigned MinBlocks = 0;
  Location Where;
  /// What the automatic scheduler picked, in a few words.
  std::string Choice;
};

/// A graph, and the commands that were applied to it. docs/scheduling.md
/// describes them.
class Schedule {
public:
  static constexpr size_t MaxTensors = 2048, MaxLoops = 64;

  /// \p Sizes has every assumption already. With \p AliasViews, outputs that
  /// are windows on inputs need no kernel.
  Schedule(const Graph &Function, const Guards &Sizes, bool AliasViews);

  /// Errors carry the command's location.
  Error apply(const Command &C);
  /// Adds a final kernel for the outputs that no kernel stores yet.
  Error finish();

  /// The function with what is assumed of the sizes folded in.
  const Graph &graph() const { return G; }
  const Guards &sizes() const { return Sizes; }
  /// The graph's nodes, and those that `defer` added or changed.
  ArrayRef<Node> nodes() const { return Nodes; }
  const std::string &name(ValueId V) const { return Names[V]; }
  const Shape &strides(ValueId V) const { return Strides[Owner[V]]; }
  /// The order that inference or a command gave \p V; empty if it is required.
  const AxisList &order(ValueId V) const { return Orders[Owner[V]]; }
  /// The last scatter that works on \p V's buffer, or \p V.
  ValueId owner(ValueId V) const { return Owner[V]; }
  bool isStored(ValueId V) const { return StoredBy[V] >= 0; }
  bool isWindow(ValueId V) const { return Windows[V]; }
  /// A name that nothing has yet.
  std::string freshName(StringRef Like) const;

  std::vector<Kernel> Kernels;
  std::vector<Command> Commands;

private:
  friend class CommandRunner;
  Graph G;
  Guards Sizes;
  std::vector<Node> Nodes;
  std::vector<std::string> Names;
  /// Tensors that commands create have no value until they are stored.
  llvm::StringMap<ValueId> Values;
  std::vector<Shape> Strides;
  std::vector<AxisList> Orders;
  std::vector<ValueId> Owner;
  std::vector<int> StoredBy; ///< Which kernel, or -1.
  /// Whether its buffer is free for other content, so that it cannot be read.
  std::vector<bool> Overwritten, Windows;

  Error addPart(ArrayRef<ValueId> Results, ArrayRef<ValueId> Recomputed,
                bool NewKernel, Location Where);
  ValueId addValue(StringRef Name, Node N, AxisList Order);
};

/// The sizes of \p F that must be known to stay below limits::NarrowIndex, if
/// its kernel is to have 32-bit indices.
Shape indexedSizes(const Schedule &S, const Fragment &F);
} // namespace weft

#endif // WEFT_SCHEDULE_SCHEDULE_H
