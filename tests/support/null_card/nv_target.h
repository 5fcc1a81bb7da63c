// All that CUDA's half-precision headers need of <nv/target> in host code. torch's wheels do not bring it.
#pragma once
#define NV_IF_ELSE_TARGET(condition, on_device, ...) __VA_ARGS__
