//===- weft/Support/Limits.h - Stated limits ------------------------------===//
// docs/limits.md lists these. Past one, the error is ErrorCode::LimitExceeded.
#ifndef WEFT_SUPPORT_LIMITS_H
#define WEFT_SUPPORT_LIMITS_H

#include <cstdint>

namespace weft::limits {
constexpr unsigned Rank = 16;
/// Primitives in a graph.
constexpr unsigned Nodes = 1'000'000;
/// Items in a list, nested ones included: operands of a concatenation, say.
constexpr unsigned ListItems = 65'536;
/// Brackets, calls and operators around one another in a .weft file.
constexpr unsigned Nesting = 200;
/// Symbols and operations in one size expression.
constexpr unsigned SizeTerms = 2'048;
/// Conditions on the sizes of a graph.
constexpr unsigned Requirements = 4'096;
constexpr unsigned NameBytes = 4'096;
/// In a schedule block.
constexpr unsigned Commands = 250'000;
/// Elements of a tensor, and the distance between any two of them.
constexpr int64_t Elements = int64_t(1) << 56;
/// The driver takes 4 KB of parameters for a kernel.
constexpr unsigned KernelParameters = 512;
/// In a kernel that would have more, a longer sum of sizes is one parameter.
constexpr unsigned TermsOfParameter = 8;
/// The longest row that the automatic scheduler has one block sort.
constexpr int64_t BlockSort = 4096;
/// Below this many elements in every tensor and buffer, indices take 32 bits.
constexpr int64_t NarrowIndex = int64_t(1) << 30;
constexpr uint64_t FileBytes = uint64_t(64) << 20;
} // namespace weft::limits

#endif // WEFT_SUPPORT_LIMITS_H
