//===- weft/Schedule/Inlining.h - Which loops are one loop ----------------===//
#ifndef WEFT_SCHEDULE_INLINING_H
#define WEFT_SCHEDULE_INLINING_H

#include "weft/IdModel/LoopClasses.h"
#include "weft/Schedule/Schedule.h"

namespace weft {
/// The loops of a part once it is inlined: each tensor's position, and how each
/// Loop class runs.
struct LoopGraph {
  /// The most unrolled points that one tensor may have.
  static constexpr int64_t MaxPoints = 1024;

  /// The last loops of a tensor with a matrix instruction, counted from the
  /// end. Only a staged one has the last three: a lane's pairs that are
  /// neighbours, its runs of those, and the warps.
  enum TileLoop : unsigned {
    Depth = 1,
    Pair,
    Half,
    ColumnLane,
    RowLane,
    Pairs,
    Runs,
    Warps
  };

  struct Class {
    enum ModeTy : uint8_t {
      Parallel,
      Looped,
      Unrolled, ///< Also a serial loop that indexes registers.
      Dropped   ///< Nothing in it depends on the iteration.
    };
    Nest::Loop Loop;
    ModeTy Mode;
  };
  struct Tensor {
    /// Readers evaluate it where they want it, so it has no storage.
    bool Transparent = false;
    /// Whether it has loops of its own, which only leaders do.
    bool HasLoops = false;
    unsigned Position = 0;
    /// Its reads of tensors with loops, including those through transparent
    /// tensors.
    std::vector<LoopClasses::Read> Reads;
    SmallVector<ValueId, 2> Readers;
    SmallVector<unsigned, 8> Classes; ///< For each loop.
    /// For each loop, whether the element that it yields depends on it.
    SmallVector<bool, 8> Varies;
    ReducedLoops Reduced; ///< Its reduced or scanned loops.
    /// For each component of a weighted sum of exponentials, the loops along
    /// which it differs. Its maximum often serves many sums.
    SmallVector<SmallVector<bool, 8>, 0> Distinct;
    /// Which operand of the product is a matrix instruction's left tile.
    unsigned LeftOperand = 0;
  };
  LoopClasses Ids;
  std::vector<Tensor> Tensors;
  std::vector<Class> Classes; ///< By the first axis of each Loop class.

  /// Checks \p P's loops and positions. It gives tensors their default domains,
  /// and moves reduced loops inwards where accumulators would not fit
  /// registers.
  static Expected<LoopGraph> build(Part &P);
  /// The text of `--emit=loops`.
  void print(llvm::raw_ostream &OS, Part &P) const;
};

/// The root index of \p V's element \p Index, with 0 on reduced axes.
Shape rootIndex(ArrayRef<Node> Nodes, ValueId V, ArrayRef<Expr> Index);

/// An error about \p V, at the last command that named it.
Error refuseTensor(const Part &P, ValueId V, const Twine &Reason,
                   Location Where = {});
} // namespace weft

#endif // WEFT_SCHEDULE_INLINING_H
