#include "weft/KernelIR/LaunchPlan.h"
