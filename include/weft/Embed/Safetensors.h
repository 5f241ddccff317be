//===- weft/Embed/Safetensors.h - Files of named tensors ------------------===//
#ifndef WEFT_EMBED_SAFETENSORS_H
#define WEFT_EMBED_SAFETENSORS_H

#include "weft/Embed/Handles.h"
#include <cerrno>
#include <system_error>

namespace weft {
inline namespace v1 {
/// A safetensors file. Copies share it. Thread-safe.
class Safetensors {
public:
  /// Maps the file into memory. Errors, also later ones, start with \p Path.
  static Expected<Safetensors> open(const std::string &Path) {
    WeftSafetensorsRef Raw;
    if (Error Err = api().OpenSafetensors(Path.c_str(), &Raw))
      return Err;
    return Safetensors(Raw);
  }
  /// The tensors borrow \p Contents.
  static Expected<Safetensors> parse(std::string_view Contents) {
    WeftSafetensorsRef Raw;
    if (Error Err =
            api().ParseSafetensors(Contents.data(), Contents.size(), &Raw))
      return Err;
    return Safetensors(Raw);
  }

  /// In sorted order.
  std::vector<std::string> names() const {
    const char *const *Names = nullptr;
    size_t Count = 0;
    api().ReleaseError(api().ListTensors(Handle.get(), &Names, &Count));
    return {Names, Names + Count};
  }
  /// A row-major host tensor, which keeps the file mapped.
  Expected<Array> find(const std::string &Name) const {
    DLManagedTensor *Found;
    if (Error Err = api().FindTensor(Handle.get(), Name.c_str(), &Found))
      return Err;
    return Array(Found);
  }

  /// Tensors of any layout and device, with their names.
  using Entries = std::vector<std::pair<std::string, Array>>;

  /// Gives \p Write the contents of a file, piece by piece.
  static Error write(const Context &Owner, const Entries &Tensors,
                     std::function<void(std::string_view)> Write) {
    std::vector<const char *> Names;
    std::vector<DLTensor> Views;
    for (const auto &[Name, Values] : Tensors) {
      Names.push_back(Name.c_str());
      Views.push_back(Values);
    }
    auto Forward = [](void *User, const void *Data, size_t Size) {
      (*static_cast<decltype(Write) *>(User))(
          {static_cast<const char *>(Data), Size});
    };
    return api().WriteSafetensors(Owner.get(), Names.data(), Views.data(),
                                  Views.size(), Forward, &Write);
  }
  /// Writes the file \p Path, in which none of \p Tensors may lie.
  static Error save(const Context &Owner, const Entries &Tensors,
                    const std::string &Path) {
    std::FILE *File = nullptr;
    int Cause = 0;
    Error Err = write(Owner, Tensors, [&](std::string_view Bytes) {
      // Opening empties the file, so it waits until the tensors are accepted.
      if (!File && !Cause)
        File = std::fopen(Path.c_str(), "wb");
      if (!Cause && (!File || std::fwrite(Bytes.data(), 1, Bytes.size(),
                                          File) != Bytes.size()))
        Cause = errno;
    });
    if (File && std::fclose(File))
      Cause = errno;
    if (Err || !Cause)
      return Err;
    return {WeftErrorIO, Path + ": cannot write the file: " +
                             std::generic_category().message(Cause)};
  }

private:
  explicit Safetensors(WeftSafetensorsRef Raw)
      : Handle(Raw, api().ReleaseSafetensors) {}
  std::shared_ptr<WeftOpaqueSafetensors> Handle;
};
} // namespace v1
} // namespace weft

#endif // WEFT_EMBED_SAFETENSORS_H
