//===- PartContext.h - What the lowering of a part is given ---------------===//
#ifndef WEFT_LIB_LOWER_PARTCONTEXT_H
#define WEFT_LIB_LOWER_PARTCONTEXT_H

#include "KernelBuilder.h"
#include "llvm/ADT/DenseMap.h"
#include <set>

namespace weft::lower {
using ir::only;
using ir::Predicate;
using ir::require;
using ir::requireBelow;
using ir::Value;
/// A predicate, or none if it can never hold.
using MaybePredicate = std::optional<Predicate>;
/// The components of a reduction's state.
using State = SmallVector<Value, 3>;

/// Where a tensor must be stored depends on how it is read, which is known only
/// once the steps are built. So each attempt at a part starts from these needs
/// and returns the ones it found. The first attempt that finds no new need is
/// kept.
struct StorageNeeds {
  /// The tensors that get a copy in memory, and those that other threads read.
  std::set<ValueId> Copied, Shared;
  /// For a padded tensor, how many elements lie between two gaps, and the size
  /// of a gap.
  llvm::DenseMap<ValueId, std::pair<int64_t, int64_t>> Padding;
  /// For a tensor with this many threads, the block's surplus threads wrap
  /// around and repeat the work of the others.
  std::set<int64_t> Wrapped;
  bool operator==(const StorageNeeds &) const = default;
};

/// The facts about a part that no attempt changes. The classes that build its
/// steps derive from it, to have these names in scope.
struct PartContext {
  KernelBuilder &K;
  Part &P;
  const Fragment &F;
  const LoopGraph &Loops;
  const StorageNeeds &Needs;
  /// The part's share of the grid, and the variables that count it.
  Expr Clusters, Thread, Rank, Cluster;
  /// The extents that may be 0, in which case the part gets no blocks.
  Shape MaybeEmpty;

  PartContext(KernelBuilder &K, Part &P, const LoopGraph &Loops,
              const StorageNeeds &Needs);
  /// The loops of \p V, which the components of a tuple share.
  const LoopGraph::Tensor &loopsOf(ValueId V) const {
    return Loops.Tensors[P.leader(V)];
  }
  /// The loops along which \p V's elements differ.
  ArrayRef<bool> distinctLoops(ValueId V) const {
    const LoopGraph::Tensor &T = loopsOf(V);
    return T.Distinct.empty() ? T.Varies : T.Distinct[F[V].Bits];
  }
  /// The product of the extents of \p V's loops of one kind.
  Expr extentOf(ValueId V, LoopKind Kind) const;
  int64_t tileExtent(ValueId V, LoopGraph::TileLoop Which) const {
    return P.domain(V).loops().end()[-int(Which)].Extent.constant();
  }
  bool isStaged(ValueId V) const {
    return P.Tensors[V].Instruction && P.Tensors[V].Instruction->isStaged();
  }
  bool isLooped(unsigned Class) const {
    return Loops.Classes[Class].Mode == LoopGraph::Class::Looped;
  }
  /// The memory of an input or a result.
  const Buffer &bufferOf(ValueId V) const {
    return K.Buffers[K.BufferOf[F.Origin[V]]];
  }
  /// The components of the tuple that \p V leads.
  SmallVector<ValueId> siblingsOf(ValueId V) const {
    return llvm::filter_to_vector(llvm::seq(V, F.size()), [&](ValueId Other) {
      return areSiblings(F[Other], F[V]);
    });
  }
  bool isOnHost(ValueId V) const;
  bool overwritesInput(ValueId V) const {
    return F.IsResult[V] && bufferOf(V).Place == Buffer::Input;
  }
  /// Whether \p V is kept in memory for the block, beside or instead of
  /// registers.
  bool hasStorage(ValueId V) const;
  /// Whether \p V is only a copy of a tensor in global memory.
  bool canFetch(ValueId V) const;
  bool isPrefetched(ValueId V) const;
  /// Whether \p V comes straight from global memory, ahead of its use.
  bool isFetched(ValueId V) const;
  /// Excludes the threads or blocks that \p V has no loop point for.
  void requireNoSurplus(MaybePredicate &When, ValueId V, LoopKind Kind) const;
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_PARTCONTEXT_H
