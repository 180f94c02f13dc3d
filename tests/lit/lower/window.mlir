// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// Neighbouring windows share loads: a row of 3 taps for 6 pixels takes 8 vector loads, not 18.
// CPU-LABEL: @window_0(
// CPU-COUNT-8: llvm.load %in0_ptr{{.*}} -> vector<8xf32>
// CPU-NOT: llvm.load %in0_ptr
//
// A GPU thread has 2 pixels, so it takes 4 loads, not 6.
// CUDA-LABEL: @window_0(
// CUDA-COUNT-4: llvm.load %in0_ptr{{.*}} -> vector<4xf32>
// CUDA-NOT: llvm.load %in0_ptr
func.func @max_pool(%x: tensor<1x8x14x16xf32>) -> tensor<1x6x12x16xf32> {
  %y = "tj.pool"(%x) {dilations = array<i64: 1, 1>, kind = "max", pad_after = ["0", "0"], pad_before = ["0", "0"], strides = array<i64: 1, 1>, window = array<i64: 3, 3>} : (tensor<1x8x14x16xf32>) -> tensor<1x6x12x16xf32>
  return %y : tensor<1x6x12x16xf32>
}
