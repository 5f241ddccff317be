//===- Caches.h - What a context keeps ------------------------------------===//
#ifndef WEFT_LIB_RUNTIME_CACHES_H
#define WEFT_LIB_RUNTIME_CACHES_H

#include "DiskCache.h"
#include "Specialization.h"
#include "llvm/ADT/StringMap.h"
#include <mutex>
#include <set>

namespace weft {
/// A list that only grows, and that is read without a lock. Writers need one.
template <typename T> class GrowingList {
public:
  struct Item {
    T Value;
    std::atomic<Item *> Next = nullptr;
  };

  ~GrowingList() {
    for (Item *I = First; I;)
      delete std::exchange(I, I->Next);
  }
  Item *first() const { return First; }
  unsigned size() const { return Size; }
  T *find(llvm::function_ref<bool(const T &)> Test) const {
    for (Item *I = First; I; I = I->Next)
      if (Test(I->Value))
        return &I->Value;
    return nullptr;
  }
  T &append(auto... Fields) {
    auto *New = new Item{{std::move(Fields)...}};
    *std::exchange(End, &New->Next) = New;
    ++Size;
    return New->Value;
  }

private:
  std::atomic<Item *> First = nullptr, *End = &First;
  std::atomic<unsigned> Size = 0;
};

/// Maps each key to one shared object, for as long as anyone holds it. The
/// table itself keeps the \p Kept most recently requested objects alive.
template <typename T, unsigned Kept> class SharedTable {
public:
  std::shared_ptr<T> get(StringRef Key) {
    std::shared_ptr<T> Evicted; // Is released after the lock.
    std::lock_guard Lock(Mutex);
    if (Entries.size() > SweepAt) {
      for (auto &Entry : llvm::make_early_inc_range(Entries))
        if (Entry.second.expired())
          Entries.erase(Entry.first());
      SweepAt = 2 * Entries.size() + Kept;
    }
    std::weak_ptr<T> &Entry = Entries[Key];
    std::shared_ptr<T> Found = Entry.lock();
    if (!Found)
      Entry = Found = std::make_shared<T>();
    if (!llvm::is_contained(Recent, Found))
      Evicted = std::exchange(Recent[Turn++ % Kept], Found);
    return Found;
  }

private:
  std::mutex Mutex;
  llvm::StringMap<std::weak_ptr<T>> Entries;
  size_t SweepAt = Kept, Turn = 0;
  std::array<std::shared_ptr<T>, Kept> Recent;
};

/// The first thread that locks it compiles and loads the kernel.
struct SharedKernel {
  std::mutex Filling;
  std::string Binary;
  std::unique_ptr<LoadedKernel> Loaded;
};

/// The specialisations of one module for one set of layouts, which differ in
/// their guards. The disk numbers them in the same order.
struct Family {
  std::mutex Growing;
  std::vector<std::unique_ptr<Specialization>> Members;
};

struct OpenDevice {
  struct Identity {
    std::optional<unsigned> Ordinal = {}; ///< A GPU's.
    /// A simulator's.
    std::string Architecture = {};
    unsigned Multiprocessors = 0;
    bool operator==(const Identity &) const = default;
  } Asked;
  std::unique_ptr<Device> Self;
  SharedTable<SharedKernel, 64> Kernels;
  SharedTable<Family, 64> Families;
};

struct ContextState {
  const ContextOptions Options;
  DiskCache Disk{Options.CacheDirectory, Options.CacheBytes};
  std::mutex Opening = {}, Logging = {}, Naming = {};
  std::set<std::string> Names = {};
  GrowingList<OpenDevice> Devices = {};
  std::atomic<uint64_t> Compiled = 0, FromDisk = 0, FromMemory = 0;
  std::atomic<uint64_t> KernelsCompiled = 0;

  /// The caller checks the DebugLevel, since messages take long to make.
  void log(unsigned Level, StringRef Message);
  /// A copy of \p Name that outlives the devices.
  const std::string *intern(StringRef Name);
};
} // namespace weft

#endif // WEFT_LIB_RUNTIME_CACHES_H
