//===- Module.cpp - What a module may hold --------------------------------===//
// A module is printed as it stands, so each of its names must read back as one.
#include "weft/Trace/Module.h"
#include "Syntax.h"
#include "weft/Support/Limits.h"

using namespace weft;

Error weft::checkName(StringRef Name) {
  if (Name.size() > limits::NameBytes)
    return limitExceeded("a name has more than " + Twine(limits::NameBytes) +
                         " characters");
  if (trace::isName(Name))
    return Error::success();
  return invalidProgram("'" + Name +
                        "' cannot be a name: it must be ASCII letters, "
                        "digits and '_', and no literal or keyword");
}

static Error checkWords(ArrayRef<Argument> Arguments) {
  for (const Argument &A : Arguments) {
    if (A.Kind == Argument::Word)
      if (Error Err = checkName(A.Text))
        return Err;
    if (!A.Keyword.empty())
      if (Error Err = checkName(A.Keyword))
        return Err;
    if (Error Err = checkWords(A.Items))
      return Err;
  }
  return Error::success();
}

Error weft::appendCommand(std::vector<Command> &Schedule, Command C) {
  if (Schedule.size() == limits::Commands)
    return limitExceeded("the schedule has more than " +
                         Twine(limits::Commands) + " commands");
  if (Error Err = llvm::joinErrors(checkName(C.Name), checkWords(C.Arguments)))
    return Err;
  Schedule.push_back(std::move(C));
  return Error::success();
}
