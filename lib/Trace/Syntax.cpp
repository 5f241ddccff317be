//===- Syntax.cpp - Names and near misses ---------------------------------===//
#include "Syntax.h"
#include "weft/Trace/DType.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;

bool trace::isName(StringRef Text) {
  static constexpr llvm::StringLiteral Reserved[] = {
      "true", "false", "none", "True", "False", "None", "inf", "nan", "return"};
  return !Text.empty() && !llvm::isDigit(Text[0]) &&
         llvm::all_of(Text,
                      [](char C) { return llvm::isAlnum(C) || C == '_'; }) &&
         !llvm::is_contained(Reserved, Text);
}

bool trace::isNumbered(StringRef Name) {
  return Name.size() > 1 && Name[0] == '_' && llvm::isDigit(Name[1]);
}

SmallVector<StringRef> trace::typeNames() {
  SmallVector<StringRef> Names;
  for (unsigned T = 0; T <= unsigned(DType::F64); ++T)
    Names.push_back(nameOf(DType(T)));
  return Names;
}

/// How PyTorch, NumPy and C spell our words.
static constexpr std::pair<llvm::StringLiteral, llvm::StringLiteral> Foreign[] =
    {{"float", "f32"},
     {"float32", "f32"},
     {"float64", "f64"},
     {"double", "f64"},
     {"float16", "f16"},
     {"half", "f16"},
     {"fp16", "f16"},
     {"bfloat16", "bf16"},
     {"float8_e4m3fn", "f8e4m3"},
     {"float8_e5m2", "f8e5m2"},
     {"int", "i32"},
     {"long", "i64"},
     {"int8", "i8"},
     {"int16", "i16"},
     {"int32", "i32"},
     {"int64", "i64"},
     {"uint8", "u8"},
     {"uint16", "u16"},
     {"uint32", "u32"},
     {"uint64", "u64"},
     {"mul", "multiply"},
     {"sub", "subtract"},
     {"div", "divide"},
     {"neg", "negative"},
     {"cast", "astype"},
     {"to", "astype"},
     {"cat", "concatenate"},
     {"permute", "transpose"},
     {"unsqueeze", "expand_dims"},
     {"expand", "broadcast_to"},
     {"flatten", "ravel"},
     {"clamp", "clip"},
     {"select", "where"},
     {"iota", "arange"},
     {"index_select", "take"},
     {"chunk", "split"},
     {"dot", "matmul"},
     {"rand", "uniform"},
     {"randn", "normal"},
     {"scatter_add", "put_along_axis"},
     {"dim", "axis"},
     {"dims", "axes"},
     {"correction", "ddof"},
     {"a_min", "min"},
     {"a_max", "max"},
     {"newaxis", "none"},
     {"def", "func"},
     {"fn", "func"},
     {"function", "func"}};

std::string trace::suggest(StringRef Text, ArrayRef<StringRef> Choices) {
  constexpr size_t LongestTypo = 64;
  StringRef Best;
  unsigned Least = std::min<size_t>(Text.size() / 3 + (Text.size() > 3), 3) + 1;
  for (auto [Theirs, Ours] : Foreign)
    if (Text.equals_insensitive(Theirs) && llvm::is_contained(Choices, Ours)) {
      Best = Ours;
      Least = 0;
    }
  for (StringRef Choice : Choices) {
    if (!Least || Text.size() > LongestTypo)
      break;
    if (unsigned Distance = Text.edit_distance_insensitive(Choice, true, Least);
        Distance < Least) {
      Best = Choice;
      Least = Distance;
    }
  }
  return Best.empty() ? "" : "; did you mean '" + Best.str() + "'?";
}
