//===- Lexer.h - The tokens of a .weft file -------------------------------===//
#ifndef WEFT_LIB_TRACE_LEXER_H
#define WEFT_LIB_TRACE_LEXER_H

#include "weft/Support/Error.h"
#include "weft/Support/Expr.h"

namespace weft::trace {
struct Token {
  enum KindTy : uint8_t {
    End,
    Newline, ///< Or a semicolon. There is none inside () and [].
    Name,
    Number,
    String, ///< With its quotes and escapes.
    Punctuation,
    Invalid,
  };
  KindTy Kind = End;
  StringRef Text;
  Location Where;
};

/// Cheap to copy, which is how the parser looks ahead.
class Lexer {
public:
  explicit Lexer(StringRef Text);
  Token next();

private:
  Token take(Token::KindTy Kind, size_t Length);

  StringRef Rest;
  Location Where = {1, 1};
  unsigned OpenBrackets = 0;
};
} // namespace weft::trace

#endif // WEFT_LIB_TRACE_LEXER_H
