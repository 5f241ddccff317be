//===- DriverFaults.cpp - PTX that the driver's compiler gets wrong -------===//
// ptxas has these faults, at least in CUDA 13.0:
//
// - From sm_90 on, it joins two maxima or minima into one VIMNMX3 and drops a
//   negation, so that max(max(a, -b), c) becomes max(a, b, c).
// - It takes a magnitude to be positive, although that of the least integer is
//   not. It also negates 16 bits in 32, and so lets -32768 become positive.
// - Where it rounds two floats to 16 bits with one instruction, it drops a
//   constant mask that was applied to the first.
// - Where a store takes only the low bits of a float, it converts the float to
//   an integer instead.
//
// Some other spellings, such as sub.cc for a negation, run into the same
// faults. So run ChainsTest on a GPU after any change here.
#include "DriverFaults.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;

/// A copy of a register onto itself makes ptxas forget that it holds a float.
static std::string respellStore(StringRef Opcode,
                                ArrayRef<StringRef> Operands) {
  unsigned Stored;
  if (Opcode.rsplit(".b").second.getAsInteger(10, Stored))
    return "";
  std::string Copies;
  for (StringRef Operand : Operands.drop_front()) {
    StringRef Register = Operand.trim("{}");
    unsigned Width = StringSwitch<unsigned>(Register.rtrim("0123456789"))
                         .Case("%rs", 16)
                         .Case("%r", 32)
                         .Case("%rd", 64)
                         .Default(0);
    if (Width > Stored)
      Copies += formatv("mov.b{0} {1}, {1}; ", Width, Register);
  }
  if (Copies.empty())
    return "";
  return formatv("{0}{1} {2};", Copies, Opcode, join(Operands, ", "));
}

/// Returns what to write instead of an instruction, or nothing if it may stay.
/// \p Rounded collects the registers that hold a float rounded to 16 bits.
static std::string respell(StringRef Opcode, ArrayRef<StringRef> Operands,
                           DenseSet<StringRef> &Rounded) {
  if (Opcode.starts_with("st."))
    return respellStore(Opcode, Operands);
  auto Write = [&](const char *Format) {
    // {0} is the width, {1} the result, and {2} and {3} are the sources. {4} is
    // the comparison that selects a maximum or a minimum.
    return formatv(/*Validate=*/false, Format, Opcode.take_back(2), Operands[0],
                   Operands[1], Operands.back(),
                   Opcode.starts_with("max") ? "gt" : "lt")
        .str();
  };
  auto Is = [&](std::initializer_list<StringRef> Opcodes) {
    return is_contained(Opcodes, Opcode);
  };
  bool Copies = Is({"mov.b16", "mov.b32", "cvt.u32.u16", "cvt.s32.s16"});
  if (Is({"cvt.rn.f16.f32", "cvt.rn.bf16.f32"}) ||
      (Copies && Rounded.contains(Operands[1])))
    Rounded.insert(Operands[0]);

  if (Is({"neg.s16", "neg.s32"}))
    return Write("not.b{0} {1}, {2}; add.s{0} {1}, {1}, 1;");
  // A shift by the whole width leaves only the sign.
  if (Is({"abs.s16", "abs.s32", "abs.s64"}))
    return Write("{{ .reg .b{0} s; shr.s{0} s, {2}, {0}; xor.b{0} {1}, {2}, s; "
                 "sub.s{0} {1}, {1}, s; }");

  bool HasConstant = !Operands.back().starts_with('%');
  if (HasConstant && Opcode == "and.b32" && Rounded.contains(Operands[1]))
    return Write("lop3.b32 {1}, {2}, {3}, 0, 0xc0;");
  if (HasConstant && Opcode == "and.b16" && Rounded.contains(Operands[1]))
    return Write("{{ .reg .b32 t; cvt.u32.u16 t, {2}; "
                 "lop3.b32 t, t, {3}, 0, 0xc0; cvt.u16.u32 {1}, t; }");

  // Respelling negations is not enough, since ptxas makes its own, as out of
  // a - (a + b). So a maximum of two registers becomes a comparison and a
  // selection, which ptxas joins again only if it sees no negation. A maximum
  // with a constant is not affected.
  if (HasConstant || !Is({"max.s16", "max.s32", "max.relu.s32", "min.s16",
                          "min.s32", "min.relu.s32"}))
    return "";
  return Write("{{ .reg .pred p; setp.{4}.s{0} p, {2}, {3}; "
               "selp.b{0} {1}, {2}, {3}, p; }") +
         (Opcode.contains("relu") ? Write(" max.s32 {1}, {1}, 0;") : "");
}

std::string weft::avoidDriverFaults(StringRef PTX) {
  std::string Result;
  raw_string_ostream OS(Result);
  DenseSet<StringRef> Rounded;
  for (ListSeparator Newline("\n"); StringRef Line : split(PTX, '\n')) {
    auto [Opcode, Rest] = getToken(Line);
    auto Operands = to_vector<3>(split(Rest.trim(" \t;"), ", "));
    std::string Instead =
        Operands.size() < 2 ? "" : respell(Opcode, Operands, Rounded);
    if (Instead.empty())
      OS << Newline << Line;
    else
      OS << Newline << '\t' << Instead;
  }
  return Result;
}
