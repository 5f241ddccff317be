//===- Target.cpp - What a GPU offers -------------------------------------===//
#include "weft/Target/Target.h"

using namespace weft;

Expected<Target> Target::get(llvm::StringRef Architecture) {
  static constexpr Target Known[] = {
      {80, 108, 1, 2048, 32, 164 * 1024, false},  // A100
      {86, 72, 1, 1536, 16, 100 * 1024, false},   // A10
      {87, 16, 1, 1536, 16, 164 * 1024, false},   // Jetson AGX Orin
      {89, 58, 1, 1536, 24, 100 * 1024, false},   // L4
      {90, 132, 16, 2048, 32, 228 * 1024, true},  // H100 and H200
      {100, 148, 16, 2048, 32, 228 * 1024, true}, // B200
      {103, 148, 16, 2048, 32, 228 * 1024, true}, // B300
      {110, 20, 8, 1536, 24, 228 * 1024, true},   // Jetson AGX Thor
      {120, 170, 8, 1536, 24, 100 * 1024, true},  // RTX 5090
      {121, 48, 8, 1536, 24, 100 * 1024, true}};  // GB10
  std::string Names;
  for (const Target &T : Known) {
    std::string Name = "sm_" + std::to_string(T.SM);
    if (Architecture == Name)
      return T;
    Names += (Names.empty() ? "" : ", ") + Name;
  }
  return makeError(ErrorCode::Unsupported, "unknown architecture '" +
                                               Architecture + "'; Weft knows " +
                                               Names);
}
