//===- weft/CUDA/GPU.h - A GPU, through the driver API --------------------===//
#ifndef WEFT_CUDA_GPU_H
#define WEFT_CUDA_GPU_H

#include "weft/Device/Device.h"

namespace weft {
/// Opens the driver, and works in the CUDA context of \p Queue. That of a
/// default stream is the calling thread's if that is on GPU \p Ordinal, else
/// the GPU's primary one. Without a usable GPU the error is
/// ErrorCode::Unsupported.
Expected<std::unique_ptr<Device>> openGPU(unsigned Ordinal, Stream Queue);
/// Creates no CUDA context, and gives 0 without a usable driver.
size_t countGPUs();
} // namespace weft

#endif // WEFT_CUDA_GPU_H
