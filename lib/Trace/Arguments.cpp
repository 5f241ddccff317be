//===- Arguments.cpp - Making and reading arguments -----------------------===//
#include "OpTable.h"
#include "Syntax.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using namespace weft::trace;

Argument weft::tensorArgument(ValueId V) {
  return {.Kind = Argument::Tensor, .Value = V};
}
Argument weft::integerArgument(Expr Number) {
  return {.Kind = Argument::Integer, .Number = std::move(Number)};
}
Argument weft::realArgument(double Number) {
  return {.Kind = Argument::Real, .Float = Number};
}
Argument weft::booleanArgument(bool Truth) {
  return {.Kind = Argument::Boolean, .Number = Truth};
}
Argument weft::wordArgument(StringRef Text) {
  return {.Kind = Argument::Word, .Text = Text.str()};
}
Argument weft::listArgument(std::vector<Argument> Items) {
  return {.Kind = Argument::List, .Items = std::move(Items)};
}

Operand trace::listOf(ArrayRef<Operand> Items) {
  return listArgument({Items.begin(), Items.end()});
}

size_t trace::choose(Composer &C, StringRef Parameter, StringRef Word,
                     ArrayRef<StringRef> Names) {
  const StringRef *Found = llvm::find(Names, Word);
  if (Found != Names.end())
    return Found - Names.begin();
  C.fail("'" + Parameter + "' takes one of " + llvm::join(Names, ", ") +
         suggest(Word, Names));
  return 0;
}

/// Fails unless \p Fits.
static bool expect(Composer &C, bool Fits, const Argument &A, StringRef Name,
                   StringRef Wanted) {
  static constexpr llvm::StringLiteral Kinds[] = {
      "none",   "a tensor", "an integer", "a float",
      "a bool", "a word",   "a list",     "a comparison"};
  if (Fits)
    return true;
  std::string Given = Kinds[A.Kind].str();
  if (A.Kind == Argument::Word)
    Given = "'" + A.Text + "'";
  else if (A.Kind == Argument::Integer && !A.Number.isConstant())
    Given = "the size " + A.Number.str();
  C.fail("'" + Name + "' takes " + Wanted + ", not " + Given);
  return false;
}

void trace::read(Composer &, const Argument &A, StringRef, Argument &Into) {
  Into = A;
}

void trace::read(Composer &C, const Argument &A, StringRef Name,
                 Operand &Into) {
  if (!expect(C,
              A.Kind != Argument::None && A.Kind != Argument::Word &&
                  A.Kind != Argument::List,
              A, Name, "a tensor or a number"))
    return;
  if (A.Kind == Argument::Tensor && A.Value >= C.graph().size())
    return C.fail("'" + Name + "' is a tensor of another graph",
                  ErrorCode::InvalidArgument);
  if (!A.Number.isConstant())
    C.checkSize(A.Number);
  Into = A;
  // What `layout` and `update` say concerns only that very value.
  Into.Items.clear();
}

void trace::read(Composer &C, const Argument &A, StringRef Name, Tensor &Into) {
  Operand X;
  read(C, A, Name, X);
  if (!C.failed())
    Into = C.tensor(X);
}

void trace::read(Composer &C, const Argument &A, StringRef Name, Expr &Into) {
  if (expect(C, A.Kind == Argument::Integer, A, Name, "a size"))
    C.checkSize(Into = A.Number);
}

void trace::read(Composer &C, const Argument &A, StringRef Name,
                 int64_t &Into) {
  if (expect(C, A.Kind == Argument::Integer && A.Number.isConstant(), A, Name,
             "a constant integer"))
    Into = A.Number.constant();
}

void trace::read(Composer &C, const Argument &A, StringRef Name, bool &Into) {
  bool Bit = A.Kind == Argument::Integer && (A.Number == 0 || A.Number == 1);
  if (expect(C, A.Kind == Argument::Boolean || Bit, A, Name, "true or false"))
    Into = A.Number != 0;
}

void trace::read(Composer &C, const Argument &A, StringRef Name,
                 std::string &Into) {
  // The parser also gives a value's name, so a tensor `max` hides no word.
  if (expect(C, !A.Text.empty(), A, Name, "a word"))
    Into = A.Text;
}

void trace::read(Composer &C, const Argument &A, StringRef Name, DType &Into) {
  if (!expect(C, !A.Text.empty(), A, Name, "a type"))
    return;
  if (std::optional<DType> Type = parseDType(A.Text))
    Into = *Type;
  else
    C.fail("unknown type '" + A.Text + "'" + suggest(A.Text, typeNames()));
}

void trace::read(Composer &C, const Argument &A, StringRef Name,
                 Combiner &Into) {
  SmallVector<StringRef> Names;
  for (unsigned I = 0; I < NumCombiners; ++I)
    Names.push_back(nameOf(Combiner(I)));
  auto *Found = llvm::find(Names, A.Text);
  if (expect(C, Found != Names.end(), A, Name,
             "one of " + llvm::join(Names, ", ")))
    Into = Combiner(Found - Names.begin());
}

void trace::read(Composer &C, const Argument &A, StringRef Name,
                 Condition &Into) {
  // A comparison of constant sizes may have been decided already.
  if (A.Kind == Argument::Boolean)
    Into = Condition::less(0, A.Number);
  else if (expect(C, A.Kind == Argument::Test, A, Name,
                  "a comparison of sizes"))
    Into = A.Holds;
}
