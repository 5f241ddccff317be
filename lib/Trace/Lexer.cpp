//===- Lexer.cpp - The tokens of a .weft file -----------------------------===//
#include "Lexer.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using namespace weft::trace;

Lexer::Lexer(StringRef Text) : Rest(Text) {
  Rest.consume_front("\xEF\xBB\xBF");
}

Token Lexer::take(Token::KindTy Kind, size_t Length) {
  Token T{Kind, Rest.take_front(Length), Where};
  for (size_t I = 0; I < T.Text.size(); ++I)
    if (Rest[I] == '\n' ||
        (Rest[I] == '\r' && !Rest.substr(I).starts_with("\r\n")))
      Where = {Where.Line + 1, 1};
    else
      ++Where.Column;
  Rest = Rest.drop_front(T.Text.size());
  return T;
}

static bool continuesName(char C) { return llvm::isAlnum(C) || C == '_'; }

/// Takes letters too, so that "1.0f" is one bad number.
static size_t numberLength(StringRef Text) {
  bool Hex = Text.starts_with_insensitive("0x");
  size_t I = 0;
  while (I < Text.size() && (continuesName(Text[I]) || Text[I] == '.' ||
                             (!Hex && (Text[I] == '-' || Text[I] == '+') &&
                              llvm::toLower(Text[I - 1]) == 'e')))
    ++I;
  return I;
}

Token Lexer::next() {
  while (true) {
    size_t Blank =
        Rest.starts_with("//")
            ? Rest.find_first_of("\r\n")
            : Rest.find_first_not_of(OpenBrackets ? " \t\f\r\n" : " \t\f");
    if (Rest.empty())
      return take(Token::End, 0);
    if (!Blank)
      break;
    take(Token::End, Blank);
  }

  char C = Rest[0];
  if (C == '\n' || C == '\r' || C == ';')
    return take(Token::Newline, Rest.starts_with("\r\n") ? 2 : 1);
  if (llvm::isDigit(C) ||
      (C == '.' && Rest.size() > 1 && llvm::isDigit(Rest[1])))
    return take(Token::Number, numberLength(Rest));
  if (continuesName(C))
    return take(Token::Name, Rest.find_if_not(continuesName));
  if (C == '"') {
    for (size_t I = 1; I < Rest.size(); I += 1 + (Rest[I] == '\\'))
      if (Rest[I] == '"')
        return take(Token::String, I + 1);
    return take(Token::Invalid, 1);
  }
  for (StringRef Long : {"...", "**", "==", "!=", "<=", ">=", "<<", ">>"})
    if (Rest.starts_with(Long))
      return take(Token::Punctuation, Long.size());
  if (C == '(' || C == '[')
    ++OpenBrackets;
  else if ((C == ')' || C == ']') && OpenBrackets)
    --OpenBrackets;
  return take(StringRef("()[]{},:=+-*/%@<>&|^~").contains(C)
                  ? Token::Punctuation
                  : Token::Invalid,
              1);
}
