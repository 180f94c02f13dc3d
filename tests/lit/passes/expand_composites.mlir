// RUN: tenjit opt %s --passes expand-composites | FileCheck %s
// RUN: tenjit opt %s --passes 'expand-composites{device=cuda}' | FileCheck %s --check-prefixes CHECK,CUDA

// One division a row, and none for each element.
// CHECK-LABEL: @softmax(
// CHECK: kind = "max"
// CHECK: tj.sub
// CHECK: tj.exp
// CHECK: kind = "sum"
// CHECK: tj.div{{.*}} -> tensor<2x1xf32>
// CHECK: tj.mul
func.func @softmax(%arg0: tensor<2x8xf32>) -> tensor<2x8xf32> {
  %0 = "tj.softmax"(%arg0) {axes = array<i64: 1>} : (tensor<2x8xf32>) -> tensor<2x8xf32>
  return %0 : tensor<2x8xf32>
}

// -----

// It is centred before it is squared, in float32.
// CHECK-LABEL: @layer_norm_in_halves(
// CHECK: tj.cast{{.*}} -> tensor<2x8xf32>
// CHECK: tj.reduce
// CHECK: %[[C:.*]] = "tj.sub"
// CHECK: "tj.mul"(%[[C]], %[[C]])
// CHECK: tj.sqrt
// CHECK: tj.cast{{.*}} -> tensor<2x8xf16>
func.func @layer_norm_in_halves(%arg0: tensor<2x8xf16>) -> tensor<2x8xf16> {
  %0 = "tj.layer_norm"(%arg0) {axes = array<i64: 1>, epsilon = 5.000000e-01 : f64} : (tensor<2x8xf16>) -> tensor<2x8xf16>
  return %0 : tensor<2x8xf16>
}

// -----

// It has a lowering of its own.
// CHECK-LABEL: @gelu(
// CHECK-NEXT: tj.gelu
func.func @gelu(%arg0: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "tj.gelu"(%arg0) {approximate = false} : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK-LABEL: @routine(
// CUDA-NOT: tj.sort
// CUDA: tj.argsort
func.func @routine(%x: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %y = "tj.sort"(%x) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}
