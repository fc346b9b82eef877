// The part of torch's header that DeepSpeed's Adams use. The whole takes twice as long to compile.
#pragma once

#include <torch/csrc/utils/pybind.h>
#include <torch/types.h>
