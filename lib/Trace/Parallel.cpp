//===- Parallel.cpp - Tasks on threads of their own -----------------------===//
#include "weft/Trace/Parallel.h"
#include "llvm/Support/Threading.h"
#include "llvm/Support/thread.h"
#include <atomic>
#include <mutex>

using namespace weft;

Error weft::inParallel(size_t Count, llvm::function_ref<Error(size_t)> Task) {
  constexpr std::optional<unsigned> StackBytes = 16 << 20;
  std::atomic<size_t> Next = 0, Failed = Count;
  std::mutex Mutex;
  Error First = Error::success();
  auto Work = [&] {
    for (size_t Index = Next++; Index < Failed; Index = Next++)
      if (Error Err = Task(Index)) {
        std::lock_guard Lock(Mutex);
        if (Index < Failed) {
          Failed = Index;
          std::swap(First, Err);
        }
        consumeError(std::move(Err));
      }
  };
  std::vector<llvm::thread> Threads(std::min<size_t>(
      Count, llvm::hardware_concurrency().compute_thread_count()));
  for (llvm::thread &Thread : Threads)
    Thread = llvm::thread(StackBytes, Work);
  for (llvm::thread &Thread : Threads)
    Thread.join();
  return First;
}
