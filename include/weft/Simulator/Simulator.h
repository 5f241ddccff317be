//===- weft/Simulator/Simulator.h - A GPU on the host ---------------------===//
#ifndef WEFT_SIMULATOR_SIMULATOR_H
#define WEFT_SIMULATOR_SIMULATOR_H

#include "weft/Device/Device.h"

namespace weft {
/// A device that runs kernels in the calling thread, on host memory.
Expected<std::unique_ptr<Device>> createSimulator(const Target &T);
} // namespace weft

#endif // WEFT_SIMULATOR_SIMULATOR_H
