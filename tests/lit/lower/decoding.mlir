// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// With one query, the keys are split among tasks, and a second phase joins the parts. Vectors run
// along the head, and one load of the query serves 8 keys.
// CPU: tasks: 8
// CPU-LABEL: @attention_0(
// CPU: arith.mulf %in0_val{{.*}} : vector<8xf32>
// CPU: llvm.intr.fmuladd(%[[Q:[^,]+]], %in1_val
// CPU-COUNT-7: llvm.intr.fmuladd(%[[Q]], %in1_val
// CPU-NOT: llvm.call
// CPU-LABEL: @attention_0_next(
// CPU: llvm.store {{.*}}, %out0_ptr
//
// On a GPU, each part is a block. Eight threads share a key, and each has four keys and their values
// in flight.
// CUDA: blocks: 2, threads: 256
// CUDA-LABEL: @attention_0(
// CUDA-COUNT-4: llvm.load %in2_ptr{{.*}} -> vector<4xf32>
// CUDA: llvm.load %in1_ptr{{.*}} -> vector<4xf32>
// CUDA-COUNT-3: nvvm.shfl.sync bfly
// CUDA: llvm.store {{.*}}, %scratch_ptr
// CUDA-LABEL: @attention_0_next(
// CUDA: llvm.load %scratch_ptr
func.func @one_query(%q: tensor<1x1x32xf32>, %k: tensor<1x256x32xf32>, %v: tensor<1x256x32xf32>) -> tensor<1x1x32xf32> {
  %keep = "tj.constant"() {value = dense<true> : tensor<i1>} : () -> tensor<i1>
  %bias = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %y = "tj.attention"(%q, %k, %v, %keep, %bias) {fill = 0xFFF0000000000000 : f64, scale = 0.25 : f64, zero_nans = false} : (tensor<1x1x32xf32>, tensor<1x256x32xf32>, tensor<1x256x32xf32>, tensor<i1>, tensor<f32>) -> tensor<1x1x32xf32>
  return %y : tensor<1x1x32xf32>
}
