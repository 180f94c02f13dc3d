// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// Each part is computed straight into its place, by its own range of the tasks or blocks.
// CPU-LABEL: @concat_0(
// CPU: scf.if
// CPU: %[[NEGATED:.+]] = arith.negf %in0_val : vector<8xf32>
// CPU: llvm.store %[[NEGATED]], %out0_ptr
// CPU: scf.if
// CPU: llvm.store %in1_val, %out0_ptr{{.*}} : vector<8xf32>
// CPU-NOT: llvm.func
//
// CUDA-LABEL: @concat_0(
// CUDA: scf.if
// CUDA: %[[NEGATED:.+]] = arith.negf %in0_val : vector<4xf32>
// CUDA: llvm.store %[[NEGATED]], %out0_ptr
// CUDA: scf.if
// CUDA: llvm.store %in1_val, %out0_ptr{{.*}} : vector<4xf32>
// CUDA-NOT: llvm.func
func.func @parts(%x: tensor<2048xf32>, %z: tensor<1024xf32>) -> tensor<3072xf32> {
  %n = "tj.neg"(%x) : (tensor<2048xf32>) -> tensor<2048xf32>
  %y = "tj.concat"(%n, %z) {axis = 0 : i64} : (tensor<2048xf32>, tensor<1024xf32>) -> tensor<3072xf32>
  return %y : tensor<3072xf32>
}
