//===- Target.cpp - What a GPU offers -------------------------------------===//
#include "weft/Schedule/Target.h"

using namespace weft;

Expected<Target> Target::get(llvm::StringRef Architecture) {
  // A100, A10, L4, H100 and H200, B200, RTX 5090.
  static constexpr Target Known[] = {{80, 108, 1, 2048, 32, 164 * 1024, false},
                                     {86, 72, 1, 1536, 16, 100 * 1024, false},
                                     {89, 58, 1, 1536, 24, 100 * 1024, false},
                                     {90, 132, 16, 2048, 32, 228 * 1024, true},
                                     {100, 148, 16, 2048, 32, 228 * 1024, true},
                                     {120, 170, 8, 1536, 24, 100 * 1024, true}};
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
