// RUN: tenjit opt %s --passes fold-constants,narrow-weights | FileCheck %s --check-prefixes CHECK,GIVEN
// RUN: tenjit opt %s --passes narrow-weights --weights f16 | FileCheck %s --check-prefixes CHECK,F16
// RUN: tenjit opt %s --passes 'narrow-weights{storage=f16}' --weights bf16 | FileCheck %s --check-prefixes CHECK,F16

// CHECK-LABEL: @constant(
// GIVEN: tj.matmul{{.*}} (tensor<5x1xf32>, tensor<1x2xf32>)
// F16: tj.matmul{{.*}} {narrow} : (tensor<5x1xf32>, tensor<1x2xf16>) -> tensor<5x2xf32>
func.func @constant(%x: tensor<5x1xf32>) -> tensor<5x2xf32> {
  %0 = "tj.constant"() {value = dense<[[1.0, 2.0]]> : tensor<1x2xf32>} : () -> tensor<1x2xf32>
  %1 = "tj.matmul"(%x, %0) : (tensor<5x1xf32>, tensor<1x2xf32>) -> tensor<5x2xf32>
  return %1 : tensor<5x2xf32>
}

// -----

// CHECK-LABEL: @cast(
// CHECK-NEXT: %[[W:.*]] = "tj.weight"
// CHECK-NEXT: %[[G:.*]] = "tj.gather"(%[[W]], %arg0)
// CHECK-NEXT: %[[X:.*]] = "tj.cast"(%[[G]])
// CHECK-NEXT: "tj.matmul"(%[[X]], %[[W]])
func.func @cast(%i: tensor<5xi64>) -> tensor<5x9xf32> {
  %0 = "tj.weight"() {key = "w"} : () -> tensor<9x9xbf16>
  %1 = "tj.cast"(%0) : (tensor<9x9xbf16>) -> tensor<9x9xf32>
  %2 = "tj.gather"(%1, %i) {axis = 0} : (tensor<9x9xf32>, tensor<5xi64>) -> tensor<5x9xf32>
  %3 = "tj.matmul"(%2, %1) : (tensor<5x9xf32>, tensor<9x9xf32>) -> tensor<5x9xf32>
  return %3 : tensor<5x9xf32>
}

// -----

// CHECK-LABEL: @input(
// CHECK-NEXT: "tj.matmul"(%arg0, %arg0)
func.func @input(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = "tj.matmul"(%x, %x) : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}
