//===- weft/Device/BadIndices.h - Indices out of range --------------------===//
// No launch waits, so a GPU reports an index out of range only after the call
// has returned. A host that reads results before it asks for that report must
// not find plausible values there: either they are NaN, or the kernel traps and
// the read fails.
#ifndef WEFT_DEVICE_BADINDICES_H
#define WEFT_DEVICE_BADINDICES_H

#include "weft/Device/Device.h"

namespace weft {
/// What a function does about an index out of range, besides reporting it.
struct BadIndexOptions {
  enum ActionTy : uint8_t {
    /// Nothing, since the host asks for the report. A call that goes into a
    /// CUDA graph acts as under NaNOrTrap.
    Report,
    NaNOrTrap, ///< It traps unless showsBadIndices().
    Trap,
    NeverTrap, ///< The host asks for the report after each replay too.
  };
  ActionTy Action = Report;
  /// What the report calls the function, if not its name.
  std::string Label = {};
};

/// Whether an index out of range makes NaN of every output element of \p G that
/// it affects. It does not where it drops a write or reads an integer, or where
/// the NaN is then compared or cast to an integer.
bool showsBadIndices(const Graph &G);

/// Gives the calls of one function their LaunchArgument::ErrorTag, which is the
/// address of the function's label, plus 1 if the kernel is to trap.
class BadIndexPolicy {
public:
  /// \p Label must outlive the devices.
  BadIndexPolicy(const Graph &G, BadIndexOptions::ActionTy Action,
                 const std::string *Label)
      : Action(Action), Shows(showsBadIndices(G)), Label(Label) {}
  /// The device must be entered.
  uint64_t tagFor(const Device &On, Stream Queue, bool Intercepted) const;

private:
  BadIndexOptions::ActionTy Action;
  bool Shows;
  const std::string *Label;
};

/// The error that a kernel has reported with \p Tag, or success for 0.
Error errorOfTag(uint64_t Tag);
} // namespace weft

#endif // WEFT_DEVICE_BADINDICES_H
