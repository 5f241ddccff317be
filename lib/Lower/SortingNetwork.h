//===- SortingNetwork.h - A bitonic network over a group of threads -------===//
#ifndef WEFT_LIB_LOWER_SORTINGNETWORK_H
#define WEFT_LIB_LOWER_SORTINGNETWORK_H

#include "Collectives.h"

namespace weft::lower {
/// Finds, in order, the least of the items that a group of threads holds. An
/// item is a list of words, the most significant first.
///
/// Each stage compares the items whose places in the network differ in one bit.
/// The low bits have the most stages, so they number a thread's registers. The
/// next ones are a warp's lanes, which exchange by shuffles, and the highest
/// are the slots, which exchange through shared memory.
class SortingNetwork {
public:
  /// The numbers of the lanes and of the slots are powers of two.
  SortingNetwork(StepBuilder &B, SharedStorage &Storage, Spread Layout)
      : B(B), Storage(Storage), Layout(std::move(Layout)) {}

  /// Leaves the least \p Count of all threads' \p Items in shared memory,
  /// behind a barrier. Both numbers are powers of two. Words of type f64 must
  /// be integers from 2^52 to 2^53.
  void run(ArrayRef<State> Items, int64_t Count);
  /// The item of this \p Rank in the thread's group.
  State read(const Expr &Rank, const Predicate &When);

private:
  /// One bit of a place.
  struct Wire {
    /// Exactly one of these is not 0: the bit of a register's number, of a
    /// thread's number or of a slot's number that it is.
    unsigned Register = 0, Lane = 0, Slot = 0;
    Expr Bit = 0; ///< Its value in this thread, unless it picks a register.
  };
  StepBuilder &B;
  SharedStorage &Storage;
  Spread Layout;
  /// The thread's items, by the number of their register.
  std::vector<State> Held;
  SmallVector<Wire> Wires; ///< The least significant comes first.
  /// Which threads hold the result, where several have the same items.
  MaybePredicate Writes = Predicate();
  /// The shared array of each word.
  Shape Arrays;
  /// The layout of the result: the items of a group, those of one thread, and
  /// the free slots behind each thread's.
  int64_t Kept = 0, Run = 0, Gap = 0;

  Value isSet(const Wire &W, unsigned Register);
  Value isDescending(size_t Bits, unsigned Register);
  Value less(const State &X, const State &Y);
  State select(Value Test, const State &Then, const State &Else);
  State pick(const State &X, const State &Y, Value Greater);
  void order(State &X, State &Y, Value Descending);
  State shuffle(State Item, unsigned Mask);
  Expr addressOf(const Expr &Rank) const;
  void prepareArrays(int64_t Count);
  void store(const State &Item, const Expr &Index, const Predicate &When);
  State load(const Expr &Index, const Predicate &When);
  std::vector<State> partners(const Wire &W);
  void sortRegisters(size_t Bits);
  void merge(size_t Bits);
  void dropGreaterHalf(size_t Bits);
};
} // namespace weft::lower

#endif // WEFT_LIB_LOWER_SORTINGNETWORK_H
