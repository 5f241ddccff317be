//===- Case.h - One program, and what can go wrong with it ----------------===//
#ifndef WEFT_UNITTESTS_DIFFERENTIAL_CASE_H
#define WEFT_UNITTESTS_DIFFERENTIAL_CASE_H

#include "Support/RandomProgram.h"
#include "weft/Compiler/Compile.h"

namespace weft::fuzz {
struct Case {
  ProgramText Program;
  CompileOptions Options = {.LibraryMatmul = true, .CutRefusedKernels = false};
  /// Whether the function has only the code that serves every call.
  bool General = false;
  std::string Architecture = "sm_90";
  unsigned Multiprocessors = 0; ///< Of the simulator, if not the usual number.
  /// Unless 0, picks other sizes for a second call of the same function.
  uint64_t Resize = 0;

  static Case random(uint64_t Seed, bool Scheduled, bool Products);
  /// The program, under comments that say how it runs.
  std::string str() const;
};

/// What checks have covered.
struct Coverage {
  uint64_t Elements = 0, Undecided = 0;
  uint64_t Commands = 0, Refused = 0;
  uint64_t Batches = 0; ///< Outputs that were compared across batch sizes.
  /// The programs whose plans have each of Features.
  static constexpr llvm::StringLiteral Features[] = {
      " mma ",        "fma tile",       " receive ", " splits",     "skips",
      "await_kernel", "library matmul", " wgmma ",   " load_tiles "};
  uint64_t Plans[std::size(Features)] = {};
};

/// The first line of a failure that is a mismatch with the interpreter.
constexpr llvm::StringLiteral WrongValue = "wrong value";

/// Says what is wrong, or nothing. Drops the commands of a schedule that are
/// refused. May crash.
std::string check(Case C, bool OnGPU, Coverage &Covered);

void replaceWord(ProgramText &P, StringRef Old, StringRef New);

/// A small case for which \p StillFails holds.
Case shrink(Case C, llvm::function_ref<bool(const Case &)> StillFails);
} // namespace weft::fuzz

#endif // WEFT_UNITTESTS_DIFFERENTIAL_CASE_H
