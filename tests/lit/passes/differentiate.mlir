// RUN: tenjit opt %s --passes differentiate | FileCheck %s --implicit-check-not tj.primal --implicit-check-not tj.gradient

// The derivative of exp is its result, which is not computed again.
// CHECK-LABEL: @chain_rule(
// CHECK: %[[Y:.*]] = "tj.exp"(%arg0)
// CHECK-NOT: tj.exp
// CHECK: %[[G:.*]] = "tj.mul"(%{{.*}}, %[[Y]])
// CHECK-NEXT: return %[[G]]
func.func @chain_rule(%x: tensor<4xf32>) -> tensor<4xf32> {
  %p = "tj.primal"(%x) {number = 0} : (tensor<4xf32>) -> tensor<4xf32>
  %0 = "tj.exp"(%p) : (tensor<4xf32>) -> tensor<4xf32>
  %y = "tj.reduce"(%0) {kind = "sum", axes = array<i64: 0>} : (tensor<4xf32>) -> tensor<f32>
  %g = "tj.gradient"(%y, %p) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  return %g : tensor<4xf32>
}

// -----

// CHECK-LABEL: @broadcast_becomes_a_sum(
// CHECK: "tj.reduce"{{.*}} (tensor<3x4xf32>) -> tensor<4xf32>
// CHECK-NEXT: return
func.func @broadcast_becomes_a_sum(%x: tensor<4xf32>, %w: tensor<3x4xf32>) -> tensor<4xf32> {
  %p = "tj.primal"(%x) {number = 0} : (tensor<4xf32>) -> tensor<4xf32>
  %0 = "tj.view"(%p) {index = ["i1"]} : (tensor<4xf32>) -> tensor<3x4xf32>
  %1 = "tj.mul"(%0, %w) : (tensor<3x4xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  %y = "tj.reduce"(%1) {kind = "sum", axes = array<i64: 0, 1>} : (tensor<3x4xf32>) -> tensor<f32>
  %g = "tj.gradient"(%y, %p) : (tensor<f32>, tensor<4xf32>) -> tensor<4xf32>
  return %g : tensor<4xf32>
}

// -----

// CHECK-LABEL: @one_element_becomes_an_update(
// CHECK: "tj.update"{{.*}} index = ["7"]
// CHECK-NEXT: return
func.func @one_element_becomes_an_update(%x: tensor<100xf32>) -> tensor<100xf32> {
  %p = "tj.primal"(%x) {number = 0} : (tensor<100xf32>) -> tensor<100xf32>
  %y = "tj.view"(%p) {index = ["7"]} : (tensor<100xf32>) -> tensor<f32>
  %g = "tj.gradient"(%y, %p) : (tensor<f32>, tensor<100xf32>) -> tensor<100xf32>
  return %g : tensor<100xf32>
}

// -----

// CHECK-LABEL: @gather_becomes_a_scatter(
// CHECK: "tj.scatter"{{.*}} kind = "sum"
func.func @gather_becomes_a_scatter(%x: tensor<9xf32>, %i: tensor<4xi64>) -> tensor<9xf32> {
  %p = "tj.primal"(%x) {number = 0} : (tensor<9xf32>) -> tensor<9xf32>
  %0 = "tj.gather"(%p, %i) {axis = 0} : (tensor<9xf32>, tensor<4xi64>) -> tensor<4xf32>
  %y = "tj.reduce"(%0) {kind = "sum", axes = array<i64: 0>} : (tensor<4xf32>) -> tensor<f32>
  %g = "tj.gradient"(%y, %p) : (tensor<f32>, tensor<9xf32>) -> tensor<9xf32>
  return %g : tensor<9xf32>
}
