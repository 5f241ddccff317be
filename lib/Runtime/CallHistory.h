//===- CallHistory.h - When to compile more general code ------------------===//
#ifndef WEFT_LIB_RUNTIME_CALLHISTORY_H
#define WEFT_LIB_RUNTIME_CALLHISTORY_H

#include "Signature.h"
#include <set>

namespace weft {
/// Remembers the calls that a function has had to compile for. As their number
/// grows, each new specialisation fixes less of what differed among them. So
/// compilations become rare, and nothing is ever evicted.
class CallHistory {
public:
  /// A function with a schedule block keeps it until \p Limit is reached.
  CallHistory(const Signature &Ports, unsigned Limit, bool HasSchedule)
      : Ports(Ports), Limit(Limit), HasSchedule(HasSchedule) {}

  /// Records a call that none of \p Count specialisations serves, and says what
  /// to compile for it.
  Expected<Binding> bind(const Arguments &Args, unsigned Count);

private:
  const Signature &Ports;
  const unsigned Limit;
  const bool HasSchedule;
  std::set<std::string> Layouts, Varied;
  /// Each symbol's value in the call with the most elements, and the power of
  /// two that has divided all its values.
  OpenSymbols Seen;
  double MostElements = -1;
  /// The count at which symbols were first left open.
  std::optional<unsigned> OpenSince;

  void recordSizes(const Arguments &Args, const Binding &Bound);
  SizeRule sizeRule(unsigned Count);
};
} // namespace weft

#endif // WEFT_LIB_RUNTIME_CALLHISTORY_H
