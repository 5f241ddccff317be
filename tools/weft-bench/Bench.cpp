//===- Bench.cpp - What the suites of weft-bench share --------------------===//
#include "Bench.h"
#include "llvm/Support/Regex.h"
#include "llvm/Support/Threading.h"
#include <atomic>
#include <pthread.h>
#include <thread>

using namespace weft;
using namespace weft::tool;

void tool::rest() {
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
}

bool tool::passesFilter(StringRef Name) {
  std::string Filter = benchmark::GetBenchmarkFilter();
  StringRef Pattern =
      Filter.empty() || Filter == "all" ? "." : StringRef(Filter);
  bool Negated = Pattern.consume_front("-");
  llvm::Regex Matcher(Pattern);
  return Matcher.isValid() && Matcher.match(Name) != Negated;
}

// LLVM's pool is not used, because it aborts if a thread cannot start.
void tool::runAll(llvm::ArrayRef<std::function<void()>> Tasks,
                  unsigned CoresEach) {
  std::atomic<size_t> Next = 0;
  auto Work = [&] {
    for (size_t Index = Next++; Index < Tasks.size(); Index = Next++)
      Tasks[Index]();
  };
  auto Start = [](void *Shared) -> void * {
    (*static_cast<decltype(Work) *>(Shared))();
    return nullptr;
  };
  size_t Wanted =
      llvm::hardware_concurrency().compute_thread_count() / CoresEach;
  std::vector<pthread_t> Threads;
  for (pthread_t Thread; Threads.size() + 1 < Wanted &&
                         !pthread_create(&Thread, nullptr, Start, &Work);)
    Threads.push_back(Thread);
  Work();
  for (pthread_t Thread : Threads)
    pthread_join(Thread, nullptr);
}

Choices tool::readChoices(StringRef Report) {
  llvm::json::Value Parsed = llvm::cantFail(llvm::json::parse(Report));
  const llvm::json::Object &Fields = *Parsed.getAsObject();
  Choices Result = {"", unsigned(*Fields.getInteger("candidates"))};
  for (const llvm::json::Value &Kernel : *Fields.getArray("kernels"))
    Result.Text += (Result.Text.empty() ? "" : " | ") +
                   Kernel.getAsObject()->getString("choice")->str();
  return Result;
}
