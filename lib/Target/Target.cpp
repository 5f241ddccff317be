//===- Target.cpp - What a GPU offers -------------------------------------===//
#include "weft/Target/Target.h"
#include "llvm/Support/JSON.h"

using namespace weft;

Expected<Rates> Rates::parse(llvm::StringRef Text) {
  constexpr int64_t MaxRate = 1'000'000;
  Text.consume_front("\xEF\xBB\xBF");
  Expected<llvm::json::Value> Parsed = llvm::json::parse(Text);
  if (!Parsed)
    return invalidArgument("it is not JSON: " +
                           llvm::toString(Parsed.takeError()));
  const llvm::json::Object *Fields = Parsed->getAsObject();
  Rates Read;
  for (auto [Key, Rate] :
       {std::pair("dram_gb_per_s", &Read.DRAMBytes),
        {"l2_gb_per_s", &Read.CacheBytes},
        {"warp_instructions_per_ns", &Read.WarpInstructions}}) {
    int64_t Value = Fields ? Fields->getInteger(Key).value_or(0) : 0;
    if (Value < 1 || Value > MaxRate)
      return invalidArgument(Twine("'") + Key +
                             "' must be a whole number from 1 to " +
                             Twine(MaxRate));
    *Rate = Value;
  }
  return Read;
}

Expected<Target> Target::get(llvm::StringRef Architecture) {
  constexpr auto From = Rates::estimate;
  static constexpr Target Known[] = {
      // A100 with 80 GB, A10, Jetson AGX Orin and L4
      {80, 108, 1, 2048, 32, 164 * 1024, false, From(108, 1410, 2039)},
      {86, 72, 1, 1536, 16, 100 * 1024, false, From(72, 1695, 600)},
      {87, 16, 1, 1536, 16, 164 * 1024, false, From(16, 1300, 205)},
      {89, 58, 1, 1536, 24, 100 * 1024, false, From(58, 2040, 300)},
      // H200, which is the default, B200 and B300
      {},
      {100, 148, 16, 2048, 32, 228 * 1024, true, From(148, 1965, 7700)},
      {103, 148, 16, 2048, 32, 228 * 1024, true, From(148, 1965, 7700)},
      // Jetson AGX Thor, RTX 5090 and GB10
      {110, 20, 8, 1536, 24, 228 * 1024, true, From(20, 1575, 273)},
      {120, 170, 8, 1536, 24, 100 * 1024, true, From(170, 2407, 1792)},
      {121, 48, 8, 1536, 24, 100 * 1024, true, From(48, 2418, 273)}};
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
