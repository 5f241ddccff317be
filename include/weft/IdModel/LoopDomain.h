//===- weft/IdModel/LoopDomain.h - The loops of one tensor ----------------===//
#ifndef WEFT_IDMODEL_LOOPDOMAIN_H
#define WEFT_IDMODEL_LOOPDOMAIN_H

#include "weft/IdModel/IdModel.h"

namespace weft {
enum class LoopKind : uint8_t { Serial, Grid, Cluster, Thread, Unroll, Vector };
StringRef nameOf(LoopKind Kind);

/// Loops, and the base axes that they were derived from. Tensors that are
/// scheduled alike share a nest.
struct Nest {
  struct Loop {
    unsigned Id;
    Expr Extent;
    Expr Coordinate; ///< In terms of the bases' variables.
    LoopKind Kind = LoopKind::Serial;
    Location Where; ///< Of the command that gave it its kind.

    Expr variable() const { return Expr::variable(Id, Extent); }
    /// Whether the coordinate mentions one of the bases with these ids.
    bool dependsOn(ArrayRef<unsigned> Bases) const;
  };
  struct Base {
    unsigned Id;
    Expr Extent;
    Expr Value; ///< In terms of the loops' variables.
    /// Set if the base stands for a reduced loop that rfactor left unreduced.
    /// It then adds no points, and this is that loop's coordinate in the other
    /// bases.
    std::optional<Expr> Repeats;

    Expr variable() const { return Expr::variable(Id, Extent); }
  };
  SmallVector<Loop, 6> Loops;
  SmallVector<Base, 4> Bases;
  /// The loop points that meet these conditions correspond one to one to the
  /// points of the bases. All other points are idle.
  SmallVector<Condition, 2> Limits;

  const Base *findBase(unsigned Id) const;
  /// Whether \p L has that coordinate, or had it until rfactor left it over.
  bool hasCoordinate(const Loop &L, const Expr &Coordinate) const;
};

/// A root axis as Offset + Step * (the row-major position in some bases).
struct AxisMap {
  SmallVector<unsigned, 2> Bases;
  Expr Offset;
  int64_t Step = 1;
};

/// A nest, and where in it a tensor's root axes lie. A base that no axis uses
/// is a clone: the tensor is constant along it.
///
/// Transforms draw the ids of new variables from \p NextId.
class LoopDomain {
public:
  /// One serial loop for each axis.
  LoopDomain(ArrayRef<Expr> Root, unsigned &NextId);
  LoopDomain(std::shared_ptr<const Nest> Loops, SmallVector<AxisMap, 4> Axes)
      : Shared(std::move(Loops)), Axes(std::move(Axes)) {}

  const Nest &nest() const { return *Shared; }
  ArrayRef<Nest::Loop> loops() const { return Shared->Loops; }
  ArrayRef<AxisMap> axes() const { return Axes; }

  /// The root index, in terms of the bases' variables.
  Shape index() const;
  /// \p E with the bases' variables replaced by their values.
  Expr inLoops(const Expr &E) const;
  /// \p E with the loops' variables replaced by their coordinates.
  Expr inBases(const Expr &E) const;
  Shape extentsOf(const AxisMap &Map) const;
  /// Whether \p Map reaches every position of an axis of \p Extent.
  bool covers(const AxisMap &Map, const Expr &Extent) const;
  /// Whether no axis uses the base with this \p Id.
  bool isClone(unsigned Id) const;
  /// What a loop point must meet to be the only one for its root index.
  SmallVector<Condition> uniqueness() const;
  /// The loop point that yields the root index \p Index, both in terms of
  /// \p Reader's bases. Nothing if the loops may not reach it.
  std::optional<Shape> coordinatesOf(ArrayRef<Expr> Index,
                                     ArrayRef<Expr> Extents,
                                     ArrayRef<int64_t> Reduced,
                                     const Nest &Reader) const;

  void split(unsigned Axis, const Expr &Outer, const Expr &Inner,
             unsigned &NextId);
  void merge(unsigned Axis, unsigned &NextId);
  /// Removes the bases that rfactor added, and restores their loops'
  /// coordinates.
  void removeRepeats();
  void reorder(ArrayRef<int64_t> Order);
  void reverse(unsigned Axis);
  void setKind(unsigned Axis, LoopKind Kind, Location Where);
  /// Adds idle iterations, until the loop has \p Extent. The number in front
  /// may differ from row to row: it is \p Shift in terms of the other loops,
  /// and \p Before in terms of the bases.
  void widen(unsigned Axis, const Expr &Shift, const Expr &Before,
             const Expr &Extent, unsigned &NextId);
  /// Moves the ends of a loop that is a whole axis, and with them the positions
  /// that the domain reaches. False for any other loop.
  bool resizeBase(unsigned Axis, const Expr &Before, const Expr &After,
                  unsigned &NextId);
  /// Appends a serial loop for root axis \p Axis.
  void addOwnLoop(unsigned Axis, const Expr &Extent, unsigned &NextId);
  /// Regroups the bases of \p Map so that each extent in \p Extents is a run of
  /// them, and gives those runs.
  std::optional<SmallVector<SmallVector<unsigned, 2>>>
  refine(unsigned Axis, ArrayRef<Expr> Extents, unsigned &NextId);
  /// A domain with the same loops.
  LoopDomain with(SmallVector<AxisMap, 4> Others) const {
    return {Shared, std::move(Others)};
  }

private:
  std::shared_ptr<const Nest> Shared;
  SmallVector<AxisMap, 4> Axes;

  Nest &edit();
};

/// Which loops run over root axes \p Reduced, and the conditions that tell
/// their real iterations from idle ones.
struct ReducedLoops {
  SmallVector<bool, 8> IsReduced;
  SmallVector<Condition> Mask, Rest; ///< The conditions of uniqueness(): Mask
                                     ///< has those on the reduced loops.
};
ReducedLoops findReducedLoops(const LoopDomain &Domain,
                              ArrayRef<int64_t> Reduced);
/// Whether the kept loops provably reach each element of the result at every
/// point of the reduced loops, also at the idle ones.
bool reachesAllResults(const LoopDomain &Domain, ArrayRef<int64_t> Reduced,
                       const ReducedLoops &Found);

/// Replays one tensor's loop domain on the others of its fragment.
class Propagator {
public:
  Propagator(const Fragment &F, const IdModel &Ids, ValueId From,
             LoopDomain Domain, unsigned &NextId);

  /// Nothing if no axis of \p V connects.
  std::optional<LoopDomain> domainFor(ValueId V);
  /// How far each root axis of the source must grow at either end for its loops
  /// to cover the results.
  SmallVector<std::pair<int64_t, int64_t>> shortfall() const;

private:
  const Fragment &F;
  const IdModel &Ids;
  LoopDomain Source;
  unsigned &NextId;
  std::map<Factor, SmallVector<unsigned, 2>> FactorBases;
  std::map<FactorList, AxisMap> Resized;

  std::optional<AxisMap> find(const FactorList &Axis) const;
};
} // namespace weft

#endif // WEFT_IDMODEL_LOOPDOMAIN_H
