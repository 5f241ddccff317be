//===- DriverFaults.cpp - PTX that the driver's compiler gets wrong -------===//
// ptxas folds an integer negation into the instructions that use it, which goes
// wrong in two ways. Both were seen with CUDA 12.6 to 13.2.
//
// - From sm_90 on, it joins two signed maxima or minima into one VIMNMX3, and
//   drops the negation: max(max(a, -b), c) becomes max(a, b, c).
// - It takes a negation or a magnitude of 16 bits in 32, so that -32768 does
//   not wrap before it is widened or compared.
#include "DriverFaults.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;

/// ptxas also derives negations, as from a - (a + b). It makes a comparison and
/// a selection one instruction again unless it has found one in their operands.
static std::string compareAndSelect(StringRef Opcode, ArrayRef<StringRef> Ops) {
  std::string Text = formatv("{{ .reg .pred p; setp.{0}.s{1} p, {3}, {4}; "
                             "selp.b{1} {2}, {3}, {4}, p; }",
                             Opcode.starts_with("max") ? "gt" : "lt",
                             Opcode.take_back(2), Ops[0], Ops[1], Ops[2]);
  if (Opcode.contains("relu"))
    Text += formatv(" max.s32 {0}, {0}, 0;", Ops[0]);
  return Text;
}

/// What to write for an instruction, or nothing if it may stay.
static std::string replacement(StringRef Opcode, StringRef Operands) {
  auto Ops = to_vector<3>(split(Operands, ", "));
  // Only the last operand can carry a negation, so a constant there is safe.
  if (!Ops.back().starts_with('%'))
    return "";
  if (is_contained({"max.s16", "max.s32", "max.relu.s32", "min.s16", "min.s32",
                    "min.relu.s32"},
                   Opcode))
    return compareAndSelect(Opcode, Ops);
  const char *Format =
      StringSwitch<const char *>(Opcode)
          .Case("neg.s16", "not.b16 {0}, {1}; add.s16 {0}, {0}, 1;")
          .Case("neg.s32", "sub.cc.u32 {0}, 0, {1};")
          .Case("abs.s16", "{{ .reg .b32 t; cvt.s32.s16 t, {1}; abs.s32 t, t; "
                           "cvt.u16.u32 {0}, t; }")
          .Default(nullptr);
  return Format ? formatv(Format, Ops[0], Ops[1]).str() : "";
}

std::string weft::avoidDriverFaults(StringRef PTX) {
  std::string Result;
  raw_string_ostream OS(Result);
  for (ListSeparator Newline("\n"); StringRef Line : split(PTX, '\n')) {
    auto [Opcode, Operands] = getToken(Line);
    std::string Instead = replacement(Opcode, Operands.trim(" \t;"));
    if (Instead.empty())
      OS << Newline << Line;
    else
      OS << Newline << '\t' << Instead;
  }
  return Result;
}
