//===- SharedStorage.h - Tensors that the threads of a block share --------===//
#ifndef WEFT_LIB_LOWER_SHAREDSTORAGE_H
#define WEFT_LIB_LOWER_SHAREDSTORAGE_H

#include "SharedLayout.h"
#include "StepBuilder.h"

namespace weft::lower {
/// Keeps tensors in shared memory, and places the barriers between their writes
/// and their reads. What does not fit goes to the workspace.
class SharedStorage : AttemptContext, public SharedLayout {
public:
  explicit SharedStorage(const AttemptContext &Context)
      : AttemptContext(Context), Found(Needs) {}
  /// The given needs, and those that reads have shown.
  StorageNeeds Found;
  /// Why the last read failed, as a phrase that names an axis.
  std::string Obstacle;

  void write(ValueId V, PointId At, Value Content);
  /// Starts copying \p V's element at \p At from \p Source, for \p Iteration of
  /// \p Loop if there is one. Nothing is read unless \p When.
  void copy(ValueId V, PointId At, ir::Access Source, MaybePredicate When,
            const Nest::Loop *Loop, const Expr &Iteration);
  /// Reads an element that this thread does not hold, if its block has it.
  std::optional<Value> read(ValueId V, IndexId Root, PointId At);

  /// Commits a group of copies, and waits until at most \p Pending groups are
  /// in flight.
  void awaitCopies(unsigned Pending);
  /// Puts the copies for this iteration into a group of their own, so that
  /// their readers need not wait for those of the next.
  void closeCurrentCopies();
  void barrier();
  /// Makes readable what has been written to the components of \p Leader.
  void makeTupleReadable(ValueId Leader);
  /// Ends a loop body at \p Depth, or the part, so that no copy is in flight
  /// and no slot is still being read.
  void finishBody(size_t Depth);
  /// Adds the storage to the kernel and to its report, or refuses if it is too
  /// much.
  void commit();
  /// How \p V's storage appears in the report, if it has any.
  std::optional<Placement> placementOf(ValueId V) const;

private:
  struct Storage {
    SmallVector<unsigned> Loops; ///< Outermost in memory first.
    Shape Extents;
    /// The innermost RowLoops loops together take only RowLength slots.
    size_t RowLoops = 0;
    Expr RowLength = 1;
    unsigned Buffer = ir::SharedBuffer;
    Expr Start, Size;
    /// If it is padded, Free elements follow after Every slots.
    int64_t Every = 0, Free = 0;
    size_t Depth = 0;
    const ir::Block *Body = nullptr; ///< The block in which it is valid.
    /// The distance from the first buffer to the second, if it is prefetched.
    int64_t SecondBuffer = 0;
    unsigned Group = 0; ///< The group of its latest copies.
    bool Copying = false, Written = false, InUse = false;

    Expr slot(ArrayRef<Expr> Coordinates, MaybePredicate &When) const;
    Expr address(const Expr &Slot) const {
      return Start + Slot + (Every ? Slot / Every * Free : 0);
    }
  };
  std::map<ValueId, Storage> Storages;
  std::map<std::tuple<ValueId, ValueId, IndexId>, LoopClasses::Read> Reads;
  std::set<ValueId> PaddingChosen;
  unsigned Groups = 0;

  SmallVector<unsigned> storageLoops(ValueId V) const;
  void trimRows(ValueId V, Storage &Held) const;
  void trimSortedRows(ValueId V, Storage &Held) const;
  Storage &storage(ValueId V);
  std::optional<ir::Access> slotToWrite(ValueId V, PointId At);
  void makeReadable(ValueId V);
  bool locate(ValueId V, Shape &Wanted, PointId At, bool SameThread);
  void choosePadding(ValueId V, const Expr &Slot);
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_SHAREDSTORAGE_H
