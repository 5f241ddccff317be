//===- CommandRunner.h - Apply one schedule command -----------------------===//
#ifndef WEFT_LIB_SCHEDULE_COMMANDRUNNER_H
#define WEFT_LIB_SCHEDULE_COMMANDRUNNER_H

#include "weft/Schedule/Schedule.h"

namespace weft {

/// Runs one command. The first failure is kept, and makes the accessors give
/// harmless values, so a command reads all its arguments before it checks.
class CommandRunner {
public:
  CommandRunner(Schedule &S, const Command &C) : S(S), C(C) {}
  Error run();

private:
  Schedule &S;
  const Command &C;
  SmallVector<const Argument *> Arguments;
  SmallVector<StringRef> Parameters;
  std::string Failure;
  /// The tensor that the first argument names, for most commands.
  ValueId T = 0;

  bool check(bool Holds, const Twine &Reason) {
    if (!Holds && Failure.empty())
      Failure = Reason.str();
    return Failure.empty();
  }
  void bindArguments(StringRef Signature);
  Part &part() { return S.Kernels.back().Parts.back(); }
  Fragment &values() { return part().Values; }
  ScheduledTensor &tensor() { return part().Tensors[part().leader(T)]; }
  ArrayRef<Nest::Loop> loops() { return part().domain(T).loops(); }
  std::string quoted() { return "'" + part().Tensors[T].Name + "'"; }

  ArrayRef<Argument> items(unsigned I) {
    return Arguments[I] ? Arguments[I]->asList() : ArrayRef<Argument>();
  }
  ValueId global(const Argument &A);
  ValueId local(const Argument &A);
  Expr size(unsigned I);
  unsigned axis(const Argument &A, size_t Count);
  unsigned axis(unsigned I) { return axis(*Arguments[I], loops().size()); }
  AxisList permutation(unsigned I, size_t Count);
  template <typename Enum> Enum word(unsigned I, Enum Last);

  void transform(std::function<void(LoopDomain &, unsigned &)> Apply);
  ValueId insert(ValueId At, Node N, std::string Name);
  std::string resultName(StringRef Suffix);

  void begin();
  void split();
  void merge();
  void reorder();
  void reverse();
  void resize();
  void align();
  void parallelize();
  void setLoopDomain();
  void propagate();
  void inlineAt();
  void cacheAfter();
  void cacheBefore();
  void cacheFork();
  bool checkShifts(const ReducedLoops &Reduced, ArrayRef<bool> Chosen);
  void rfactor();
  void storePartials(std::vector<bool> &Later);
  void defer();
  void setAllocationOrder();
  void setMemory() { part().Tensors[T].Place = word(1, Memory::Global); }
  void inlineMost() { part().InlineMost = true; }
  void recompute();
  void prefetch();
  void minBlocks();
  void disable() {
    for (const Argument &A : items(0))
      if (check(A.Kind == Argument::Word, "disable takes the names of passes"))
        part().Disabled.emplace_back(A.Text, C.Where);
  }
  void assume() {
    check(Arguments[0]->Kind == Argument::Test,
          "assume takes a comparison of sizes");
  }
};

} // namespace weft

#endif // WEFT_LIB_SCHEDULE_COMMANDRUNNER_H
