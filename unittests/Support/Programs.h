//===- Programs.h - Small programs for the tests of Trace -----------------===//
#ifndef WEFT_UNITTESTS_SUPPORT_PROGRAMS_H
#define WEFT_UNITTESTS_SUPPORT_PROGRAMS_H

#include "weft/Interpreter/Interpreter.h"
#include "weft/Trace/Builder.h"
#include "gmock/gmock.h"
#include <cmath>
#include <iomanip>

namespace weft::test {
/// A module that returns 0 if \p Text is refused, which fails the test.
inline Module parse(StringRef Text) {
  Expected<Module> M = parseModule(Text);
  if (M)
    return std::move(*M);
  ADD_FAILURE() << toString(M.takeError()) << " in\n" << Text.str();
  return cantFail(parseModule("func f() { return 0 }"));
}

/// "line:column: message", or "accepted".
inline std::string refusal(StringRef Text,
                           ErrorCode Code = ErrorCode::InvalidProgram) {
  std::string Message = "accepted";
  handleAllErrors(parseModule(Text).takeError(), [&](const Diagnostic &D) {
    EXPECT_EQ(D.Code, Code) << D.Message;
    Message = std::to_string(D.Where.Line) + ":" +
              std::to_string(D.Where.Column) + ": " + D.Message;
  });
  return Message;
}

inline std::string function(StringRef Parameters, StringRef Body) {
  return ("func f(" + Parameters + ") {\n" + Body + "\n}").str();
}

/// Such as "f32[2, 1] 0.5 3".
inline std::string show(const HostTensor &T) {
  std::ostringstream OS;
  OS << nameOf(T.Type).str() << '[';
  for (size_t D = 0; D < T.Extents.size(); ++D)
    OS << (D ? ", " : "") << T.Extents[D];
  OS << ']';
  for (double Value : T.values())
    if (isFloat(T.Type))
      OS << ' ' << (std::isnan(Value) ? NAN : Value);
    else
      OS << ' ' << std::fixed << std::setprecision(0) << Value;
  return OS.str();
}

/// Whether printing \p M and reading it back changes nothing.
inline void expectReadsBack(const Module &M) {
  std::string Text = printModule(M);
  Module Read = parse(Text);
  const Graph &A = M.Function, &B = Read.Function;
  ASSERT_EQ(A.size(), B.size()) << Text;
  for (ValueId V = 0; V < A.size(); ++V)
    ASSERT_TRUE(A[V] == B[V]) << "node " << V << " of\n" << Text;
  EXPECT_EQ(A.valueNames(), B.valueNames());
  EXPECT_THAT(B.Names, testing::IsSupersetOf(A.Names));
  for (auto [X, Y] : llvm::zip_equal(A.Inputs, B.Inputs))
    EXPECT_TRUE(X.Strides == Y.Strides && X.Alignment == Y.Alignment &&
                X.OnHost == Y.OnHost)
        << Text;
  for (auto [X, Y] : llvm::zip_equal(A.Outputs, B.Outputs))
    EXPECT_TRUE(X.Value == Y.Value && X.Strides == Y.Strides &&
                X.Alignment == Y.Alignment && X.Updates == Y.Updates)
        << Text;
  EXPECT_EQ(printModule(Read), Text);
}
} // namespace weft::test

#endif // WEFT_UNITTESTS_SUPPORT_PROGRAMS_H
