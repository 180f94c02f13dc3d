// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// `x * 0.5 + 1` is one vector FMA between a load and a store.
// CPU-LABEL: in0: tensor<4096xf32>
// CPU-NEXT: @loop_0(
// CPU-DAG: %[[HALF:.+]] = arith.constant dense<5.000000e-01> : vector<8xf32>
// CPU-DAG: %[[ONE:.+]] = arith.constant dense<1.000000e+00> : vector<8xf32>
// CPU: scf.for
// CPU: %[[X:.+]] = llvm.load %in0_ptr {{.*}} -> vector<8xf32>
// CPU-NEXT: %[[Y:.+]] = llvm.intr.fmuladd(%[[X]], %[[HALF]], %[[ONE]])
// CPU-NEXT: llvm.getelementptr %out0
// CPU-NEXT: llvm.store %[[Y]], %out0_ptr
// CPU-NEXT: {{^ *[}]$}}
//
// A GPU thread has no loop. Its 16 bytes are aligned, so they move in one instruction.
// CUDA-LABEL: in0: tensor<4096xf32>
// CUDA-NEXT: @loop_0(
// CUDA-NOT: scf.
// CUDA: %[[X:.+]] = llvm.load %in0_ptr {alignment = 16 : i64} {{.*}} -> vector<4xf32>
// CUDA-NEXT: %[[Y:.+]] = llvm.intr.fmuladd(%[[X]],
// CUDA: llvm.store %[[Y]], %out0_ptr {alignment = 16 : i64}
func.func @scale_bias(%x: tensor<4096xf32>) -> tensor<4096xf32> {
  %half = "tj.constant"() {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %one = "tj.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %scaled = "tj.mul"(%x, %half) : (tensor<4096xf32>, tensor<f32>) -> tensor<4096xf32>
  %y = "tj.add"(%scaled, %one) : (tensor<4096xf32>, tensor<f32>) -> tensor<4096xf32>
  return %y : tensor<4096xf32>
}

// -----

// A view is only index arithmetic: the slice is read in vectors where it lies, by the same kernel.
// CPU-LABEL: in0: tensor<64x100xf32>, out0: tensor<64x64xf32>
// CPU: scf.for %i0
// CPU-NEXT: arith.muli %i0, %c100_i64
// CPU: scf.for %i1
// CPU: %[[X:.+]] = llvm.load %in0_ptr {{.*}} -> vector<8xf32>
// CPU-NEXT: arith.negf %[[X]]
// CPU-NOT: llvm.func
//
// CUDA-LABEL: in0: tensor<64x100xf32>, out0: tensor<64x64xf32>
// CUDA: %[[X:.+]] = llvm.load %in0_ptr {alignment = 16 : i64} {{.*}} -> vector<4xf32>
// CUDA-NEXT: arith.negf %[[X]]
// CUDA-NOT: llvm.func
func.func @slice(%x: tensor<64x100xf32>) -> tensor<64x64xf32> {
  %v = "tj.view"(%x) {index = ["i0", "i1 + 4"]} : (tensor<64x100xf32>) -> tensor<64x64xf32>
  %y = "tj.neg"(%v) : (tensor<64x64xf32>) -> tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}
