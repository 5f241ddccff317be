//===- weft/IdModel/LoopClasses.h - Which loop is which -------------------===//
#ifndef WEFT_IDMODEL_LOOPCLASSES_H
#define WEFT_IDMODEL_LOOPCLASSES_H

#include "weft/IdModel/LoopDomain.h"
#include "llvm/ADT/IntEqClasses.h"

namespace weft {
/// The part of IdModel that relates loops. It compares indices to group the
/// loop axes of a fragment's tensors in three ways:
///
/// - Exact: the loops step through corresponding elements.
/// - Broadcast: the same, or the producer is constant along its loop.
/// - Loop: inlining has made them one loop.
///
/// A read that is shifted, reversed or gathered along a loop is "displaced"
/// there: it maps to no axis of the reader.
class LoopClasses {
public:
  enum Mode { Exact, Broadcast, Loop };
  using Axis = unsigned;
  static constexpr Axis Displaced = ~0u;

  /// One position at which a tensor reads another that has loops of its own.
  struct Read {
    ValueId Reader, Producer;
    Shape Index; ///< The producer's root index, in the reader's bases.
    /// The producer's loop point for that index, unless there may be none.
    std::optional<Shape> Point = {};
    /// For each of the producer's loops, the reader's axis that moves it.
    SmallVector<Axis, 8> Wanted = {};
    /// The same for all its thread loops together.
    Axis Threads = Displaced;
  };

  explicit LoopClasses(ArrayRef<Node> Nodes)
      : Nodes(Nodes), Tensors(Nodes.size()) {}
  /// \p Varies says along which loops the tensor's element changes.
  void addTensor(ValueId V, const LoopDomain &Domain, ArrayRef<bool> Varies);
  /// Compares the loops of a read's two tensors.
  Read relate(ValueId Reader, ValueId Producer, Shape Index) const;
  /// Builds the Exact and Broadcast classes. A read that would put two loops of
  /// one tensor into a class, as in `t + transpose(t)`, becomes displaced.
  void unify(ArrayRef<Read *> Reads);

  /// The axis of a loop. One past the last stands for the tensor's statement.
  Axis axis(ValueId V, unsigned Position) const {
    return Tensors[V].First + Position;
  }
  /// The tensor's thread loops, merged into the thread's number.
  Axis threadAxis(ValueId V) const {
    return axis(V, Tensors[V].Varies.size() + 1);
  }
  unsigned size() const { return NumAxes; }
  /// The first axis of \p A's class.
  Axis classOf(Mode M, Axis A) const { return Classes[M].findLeader(A); }
  bool maps(Mode M, Axis A, Axis B) const {
    return A != Displaced && B != Displaced && classOf(M, A) == classOf(M, B);
  }

  /// Whether each iteration of loop \p Position reads only what the same
  /// iteration of the producer computes, so that the two can share the loop.
  bool mayInline(const Read &R, unsigned Position) const;
  void inlineLoop(const Read &R, unsigned Position) {
    Classes[Loop].join(axis(R.Producer, Position), axis(R.Reader, Position));
  }
  /// Whether another thread may have made the element, so that a barrier must
  /// come between.
  bool crossesThreads(const Read &R) const {
    return !maps(Exact, threadAxis(R.Producer), R.Threads);
  }

private:
  struct Tensor {
    std::optional<LoopDomain> Domain;
    SmallVector<bool, 8> Varies;
    Axis First = 0;
  };
  ArrayRef<Node> Nodes;
  std::vector<Tensor> Tensors;
  unsigned NumAxes = 0;
  std::array<llvm::IntEqClasses, 3> Classes;

  unsigned sharedDepth(const Read &R) const;
  bool staysInThread(const Read &R) const;
};
} // namespace weft

#endif // WEFT_IDMODEL_LOOPCLASSES_H
