// RUN: tenjit opt %s --passes own-outputs | FileCheck %s

// An input, a view and a constant.
// CHECK-LABEL: @borrowed(
// CHECK-COUNT-3: tj.copy
func.func @borrowed(%arg0: tensor<4xf32>) -> (tensor<4xf32>, tensor<2x2xf32>, tensor<2xf32>) {
  %0 = "tj.view"(%arg0) {index = ["i0*2 + i1"]} : (tensor<4xf32>) -> tensor<2x2xf32>
  %1 = "tj.constant"() {value = dense<[0.000000e+00, 1.000000e+00]> : tensor<2xf32>} : () -> tensor<2xf32>
  return %arg0, %0, %1 : tensor<4xf32>, tensor<2x2xf32>, tensor<2xf32>
}

// -----

// CHECK-LABEL: @twice(
// CHECK: %[[E:.*]] = "tj.exp"
// CHECK-NEXT: %[[C:.*]] = "tj.copy"(%[[E]])
// CHECK-NEXT: return %[[E]], %[[C]]
func.func @twice(%arg0: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  return %0, %0 : tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @computed(
// CHECK-NOT: tj.copy
// CHECK: return
func.func @computed(%arg0: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "tj.exp"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @constant_after_rebind(
// CHECK-NEXT: %[[C:.*]] = "tj.copy"(%arg0)
// CHECK-NEXT: "tj.rebind"(%[[C]])
!any = tensor<?xf32, #tj.dims<["n"]>>
func.func @constant_after_rebind(%arg0: tensor<3xf32>) -> !any {
  %0 = "tj.rebind"(%arg0) : (tensor<3xf32>) -> !any
  %1 = "tj.constant"() {value = dense<1.0> : tensor<2xf32>} : () -> tensor<2xf32>
  %2 = scf.while (%arg1 = %0) : (!any) -> !any {
    %3 = "tj.holds"() {nonzero = "iteration - 2"} : () -> i1
    scf.condition(%3) %arg1 : !any
  } do {
  ^bb0(%arg1: !any):
    %3 = "tj.rebind"(%1) : (tensor<2xf32>) -> !any
    scf.yield %3 : !any
  } attributes {tj.iteration = ["iteration"]}
  return %2 : !any
}

// -----

// The input is copied once. Of the first update's operand, only the row that is read later is kept.
// CHECK-LABEL: @swap_rows(
// CHECK: "tj.copy"(%arg0)
// CHECK-NOT: "tj.copy"{{.*}}4x8
// CHECK: return
func.func @swap_rows(%arg0: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %x = "tj.copy"(%arg0) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  %0 = "tj.view"(%x) {index = ["0", "i0"]} : (tensor<4x8xf32>) -> tensor<8xf32>
  %1 = "tj.view"(%x) {index = ["3", "i0"]} : (tensor<4x8xf32>) -> tensor<8xf32>
  %2 = "tj.update"(%x, %1) {extents = ["8"], index = ["0", "i0"]} : (tensor<4x8xf32>, tensor<8xf32>) -> tensor<4x8xf32>
  %3 = "tj.update"(%2, %0) {extents = ["8"], index = ["3", "i0"]} : (tensor<4x8xf32>, tensor<8xf32>) -> tensor<4x8xf32>
  %4 = "tj.neg"(%3) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return %4 : tensor<4x8xf32>
}
