//===- Parallel.cpp - Tasks on threads of their own -----------------------===//
#include "weft/Support/Parallel.h"
#include "llvm/Support/Errno.h"
#include "llvm/Support/Threading.h"
#include <atomic>
#include <mutex>
#include <pthread.h>

using namespace weft;

Error weft::inParallel(size_t Count, llvm::function_ref<Error(size_t)> Task) {
  constexpr size_t StackBytes = 16 << 20;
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
  auto Start = [](void *Shared) -> void * {
    (*static_cast<decltype(Work) *>(Shared))();
    return nullptr;
  };

  // llvm::thread and std::thread abort the process if a thread cannot start.
  size_t Wanted = std::min<size_t>(
      Count, llvm::hardware_concurrency().compute_thread_count());
  std::vector<pthread_t> Threads;
  pthread_attr_t Attributes;
  pthread_attr_init(&Attributes);
  int Status = pthread_attr_setstacksize(&Attributes, StackBytes);
  for (pthread_t Thread; !Status && Threads.size() < Wanted;)
    if (!(Status = pthread_create(&Thread, &Attributes, Start, &Work)))
      Threads.push_back(Thread);
  pthread_attr_destroy(&Attributes);
  for (pthread_t Thread : Threads)
    pthread_join(Thread, nullptr);
  if (First || !Status || !Threads.empty())
    return First;
  return makeError(ErrorCode::OutOfMemory,
                   "cannot start a thread: " + llvm::sys::StrError(Status));
}
