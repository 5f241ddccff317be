//===- Provider.h - What ONNX Runtime sees of Weft ------------------------===//
#ifndef WEFT_ONNX_PROVIDER_H
#define WEFT_ONNX_PROVIDER_H

#include "Device.h"
#include <onnxruntime_cxx_api.h>

namespace weft::onnx {
constexpr const char *ProviderName = "WeftExecutionProvider";

/// Runs the body of a callback, and turns an exception into a status.
OrtStatus *guarded(const std::function<void()> &Body) noexcept;

/// The memory of \p Tensor. Throws unless that is on the side that is expected,
/// which the simulator would not notice by itself.
void *memoryOf(const OrtValue *Tensor, bool OnDevice);

/// The provider of one session, under the release \p Version of ONNX Runtime.
/// \p Kernels and \p Logger must outlive it.
OrtEp *createProvider(Device &On, const OrtKernelRegistry *Kernels,
                      std::string_view Version, const OrtSessionOptions *Given,
                      const OrtLogger *Logger);
void releaseProvider(OrtEp *Provider);
} // namespace weft::onnx

#endif // WEFT_ONNX_PROVIDER_H
