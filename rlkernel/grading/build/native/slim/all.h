// Stands in for torch/all.h.
#pragma once

#include "parallel.h"
#include "types.h"
