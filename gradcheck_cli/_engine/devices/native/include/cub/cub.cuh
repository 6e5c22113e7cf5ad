// The common parts of CUB. Each header of CUB's that is simulated leads here.
#pragma once
#define CUB_VERSION 200700

#include "gradcheck_basics.cuh"
#include "gradcheck_warp.cuh"
#include "gradcheck_block.cuh"
#include "gradcheck_device.cuh"
