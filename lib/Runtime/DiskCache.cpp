//===- DiskCache.cpp - Compiled code between processes --------------------===//
#include "DiskCache.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CachePruning.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/raw_ostream.h"
#include "llvm/Support/xxhash.h"
#include <fcntl.h>
#include <link.h>
#include <random>
#include <unistd.h>

using namespace llvm;
using namespace weft;

std::string weft::digest(StringRef Data) {
  XXH128_hash_t Hash = xxh3_128bits(arrayRefFromStringRef(Data));
  return toHex(StringRef(reinterpret_cast<char *>(&Hash), sizeof(Hash)),
               /*LowerCase=*/true);
}

/// The linker puts the ELF header of the file that holds this code here.
extern const ElfW(Ehdr) OwnHeader __asm__("__ehdr_start")
    __attribute__((visibility("hidden")));

/// The file's notes, among which is the linker's hash of all of it.
static std::string readBuildId() {
  const char *Start = reinterpret_cast<const char *>(&OwnHeader);
  std::string Notes;
  for (const ElfW(Phdr) &Segment :
       ArrayRef(reinterpret_cast<const ElfW(Phdr) *>(Start + OwnHeader.e_phoff),
                OwnHeader.e_phnum))
    if (Segment.p_type == PT_NOTE)
      Notes.append(Start + Segment.p_offset, Segment.p_filesz);
  return Notes;
}

DiskCache::DiskCache(std::string Directory, uint64_t MaxBytes)
    : Directory(std::move(Directory)), BuildId(readBuildId()),
      MaxBytes(MaxBytes) {
  if (!MaxBytes)
    this->Directory.clear();
}

std::string DiskCache::pathOf(StringRef Key) const {
  // pruneCache() removes no file that lacks this prefix.
  return Directory + "/llvmcache-" + digest((BuildId + Key).str());
}

/// Covers the name too, so that an entry under another's name is refused.
static std::string checksum(StringRef Path, StringRef Data) {
  return digest((sys::path::filename(Path) + Data).str());
}

static bool isOwnedByUserOrRoot(const sys::fs::file_status &Status) {
  return Status.getUser() == geteuid() || Status.getUser() == 0;
}

/// Whoever can write to a directory can give one of the user's other files the
/// name of an entry, unless the directory is sticky. Its group may, because a
/// umask of 002 grants that to the user's own group.
static bool isTrustedDirectory(StringRef Path) {
  sys::fs::file_status Status;
  return !sys::fs::status(Path, Status) && isOwnedByUserOrRoot(Status) &&
         (!(Status.permissions() & sys::fs::others_write) ||
          (Status.permissions() & sys::fs::sticky_bit));
}

std::optional<std::string> DiskCache::read(StringRef Key) const {
  if (!isTrustedDirectory(Directory))
    return std::nullopt;
  // An entry is code, and anyone can compute its checksum, so it counts only if
  // no other user could have written it. The check is of the open file, which
  // cannot be swapped for another, and a pipe in its place must not block.
  std::string Path = pathOf(Key);
  int Descriptor =
      open(Path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (Descriptor < 0)
    return std::nullopt;
  scope_exit Close([&] { close(Descriptor); });
  sys::fs::file_status Status;
  if (sys::fs::status(Descriptor, Status) ||
      !sys::fs::is_regular_file(Status) || Status.getSize() > MaxBytes ||
      !isOwnedByUserOrRoot(Status) ||
      (Status.permissions() & (sys::fs::group_write | sys::fs::others_write)))
    return std::nullopt;
  auto File = MemoryBuffer::getOpenFile(Descriptor, Path, Status.getSize(),
                                        /*RequiresNullTerminator=*/true,
                                        /*IsVolatile=*/true);
  if (!File)
    return std::nullopt;
  auto [Sum, Data] = (*File)->getBuffer().split('\n');
  if (Sum != checksum(Path, Data))
    return std::nullopt;
  return Data.str();
}

void DiskCache::write(StringRef Key, StringRef Data) {
  // Entries are code that will run, so they are the owner's alone.
  using sys::fs::perms;
  if (Directory.empty() ||
      sys::fs::create_directories(Directory, true, perms::owner_all) ||
      !isTrustedDirectory(Directory))
    return;
  // LLVM's own atomic writes would install signal handlers in the host.
  std::string Path = pathOf(Key);
  std::string Temporary = Path + "." + utohexstr(std::random_device()());
  int Descriptor;
  if (sys::fs::openFileForWrite(Temporary, Descriptor, sys::fs::CD_CreateNew,
                                sys::fs::OF_None,
                                perms::owner_read | perms::owner_write))
    return;
  raw_fd_ostream OS(Descriptor, /*shouldClose=*/true);
  OS << checksum(Path, Data) << '\n' << Data;
  OS.close();
  if (OS.has_error() || sys::fs::rename(Temporary, Path))
    (void)sys::fs::remove(Temporary);
  OS.clear_error();

  // Pruning looks at every file, so it waits for a minute, or until the cache
  // has grown by a sixteenth. It leaves room for that.
  uint64_t Slack = MaxBytes / 16;
  CachePruningPolicy Policy;
  Policy.Interval = std::chrono::minutes(1);
  Policy.Expiration = std::chrono::days(30);
  Policy.MaxSizeBytes = MaxBytes - Slack;
  if ((SincePruning += OS.tell()) > Slack) {
    SincePruning = 0;
    Policy.Interval = std::chrono::seconds(0);
  }
  // LLVM aborts if the directory is removed while it prunes. The path of an
  // open descriptor stays valid even then.
  if (int Held = open(Directory.c_str(), O_PATH | O_CLOEXEC); Held >= 0) {
    pruneCache("/proc/self/fd/" + std::to_string(Held), Policy);
    close(Held);
  }
}
