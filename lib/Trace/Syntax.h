//===- Syntax.h - What the builder, parser and printer agree on -----------===//
#ifndef WEFT_LIB_TRACE_SYNTAX_H
#define WEFT_LIB_TRACE_SYNTAX_H

#include "weft/Support/Expr.h"

namespace weft::trace {
struct BinaryOperator {
  llvm::StringLiteral Symbol, Name;
  unsigned Precedence;
};

/// All but `**`, which binds more tightly than a sign.
constexpr BinaryOperator BinaryOperators[] = {
    {"==", "equal", 1},       {"!=", "not_equal", 1},
    {"<", "less", 1},         {"<=", "less_equal", 1},
    {">", "greater", 1},      {">=", "greater_equal", 1},
    {"|", "bitwise_or", 2},   {"^", "bitwise_xor", 3},
    {"&", "bitwise_and", 4},  {"<<", "left_shift", 5},
    {">>", "right_shift", 5}, {"+", "add", 6},
    {"-", "subtract", 6},     {"*", "multiply", 7},
    {"/", "divide", 7},       {"%", "remainder", 7},
    {"@", "matmul", 7}};

/// Whether \p Text can name a value or a symbol: an identifier that is neither
/// a literal nor `return`.
bool isName(StringRef Text);
/// Whether the printer may call a temporary so.
bool isNumbered(StringRef Name);
constexpr llvm::StringLiteral NumberedSize =
    "a size's name cannot start with '_' and a digit";

/// "; did you mean 'f32'?" for the likeliest of \p Choices, or nothing.
std::string suggest(StringRef Text, ArrayRef<StringRef> Choices);

/// The names of all types.
SmallVector<StringRef> typeNames();
} // namespace weft::trace

#endif // WEFT_LIB_TRACE_SYNTAX_H
