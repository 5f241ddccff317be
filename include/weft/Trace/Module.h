//===- weft/Trace/Module.h - A function and its schedule ------------------===//
#ifndef WEFT_TRACE_MODULE_H
#define WEFT_TRACE_MODULE_H

#include "weft/Trace/Graph.h"

namespace weft {
/// An argument of an op or of a schedule command.
struct Argument {
  enum KindTy : uint8_t {
    None,
    Tensor,  ///< Value. Ops only: commands name their tensors by Word.
    Integer, ///< Number, which may be symbolic.
    Real,    ///< Float.
    Boolean, ///< Number is 0 or 1.
    Word,    ///< Text. In a command, every bare name is one.
    List,    ///< Items.
    Test,    ///< Holds. A comparison of sizes.
  };
  KindTy Kind = None;
  std::string Keyword; ///< Empty if the argument goes by position.
  ValueId Value = 0;
  Expr Number;
  double Float = 0;
  std::string Text;
  std::vector<Argument> Items;
  Condition Holds;
  /// A tensor computed from literals and sizes, which promotes as they do.
  bool Weak = false;
  /// An integer that `/` has rounded down. Float is what true division gives,
  /// or NaN if that depends on symbols.
  bool Rounded = false;
  /// A literal of 2^63 or more, of which Number has the bits.
  bool Unsigned = false;

  /// Whether it promotes as a literal does.
  bool isLiteral() const { return Kind != Tensor || Weak; }
  /// The items of a list. Any other argument stands for a list of one.
  ArrayRef<Argument> asList() const {
    return Kind == List ? ArrayRef(Items) : ArrayRef(*this);
  }
};

/// One line of a schedule block: `[Result =] Name(Arguments)`.
struct Command {
  std::string Name;
  std::vector<Argument> Arguments;
  std::string Result;
  Location Where;
};

struct Module {
  Graph Function;
  /// None asks for the automatic schedule.
  std::optional<std::vector<Command>> Schedule;
};

/// Appends \p C, unless that passes the limit or \p C would not read back.
Error appendCommand(std::vector<Command> &Schedule, Command C);

/// Fails unless \p Name can stand for a tensor, a size or a word in the text.
Error checkName(StringRef Name);

/// Reads a .weft file. Errors carry their Location.
Expected<Module> parseModule(StringRef Text);

/// Prints one node a line, under Graph::valueNames(). The text reads back to
/// the same nodes in the same order, provided that the inputs come first.
std::string printModule(const Module &M);
} // namespace weft

#endif // WEFT_TRACE_MODULE_H
