//===- WriteTiling.h - A tiling as schedule commands ----------------------===//
#ifndef WEFT_LIB_AUTOSCHEDULE_WRITETILING_H
#define WEFT_LIB_AUTOSCHEDULE_WRITETILING_H

#include "weft/AutoSchedule/Tiling.h"
#include "weft/Schedule/Schedule.h"

namespace weft {
/// Builds commands from plain C++ values and applies them, until one fails.
class CommandWriter {
public:
  explicit CommandWriter(Schedule &S) : S(S) {}
  Schedule &S;

  static Argument argument(const Argument &A) { return A; }
  static Argument argument(const Expr &E) {
    return {.Kind = Argument::Integer, .Number = E};
  }
  static Argument argument(StringRef Name) {
    return {.Kind = Argument::Word, .Text = Name.str()};
  }
  template <typename T>
  static Argument argument(const llvm::SmallVectorImpl<T> &Items) {
    Argument List{Argument::List};
    for (const T &Item : Items)
      List.Items.push_back(argument(Item));
    return List;
  }
  template <typename T>
  static Argument named(StringRef Keyword, const T &Value) {
    Argument A = argument(Value);
    A.Keyword = Keyword;
    return A;
  }

  template <typename... Ts> void run(StringRef Name, const Ts &...Values) {
    apply({Name.str(), {argument(Values)...}});
  }
  /// Runs a command that makes a tensor, and returns its name.
  template <typename... Ts>
  std::string make(StringRef Name, const std::string &From, StringRef Suffix,
                   const Ts &...Values) {
    std::string Result = S.freshName(StringRef(From).ltrim('_').str().insert(
                                         0, From.starts_with('_') ? "t" : "") +
                                     Suffix.str());
    apply({Name.str(), {argument(From), argument(Values)...}, Result});
    return Result;
  }
  Error takeError() {
    return Failure.empty() ? Error::success()
                           : makeError(ErrorCode::Internal, Failure);
  }

private:
  std::string Failure;
  void apply(const Command &C) {
    if (Failure.empty())
      if (Error Err = S.apply(C))
        Failure = llvm::toString(std::move(Err));
  }
};

/// Schedules the current part, whose values are \p F, as \p C says. With
/// \p Backwards its blocks start at the end of the tensors.
void writeTiling(CommandWriter &Out, const Fragment &F, const Frame &Loops,
                 const Tiling &C, bool Backwards);
} // namespace weft

#endif // WEFT_LIB_AUTOSCHEDULE_WRITETILING_H
