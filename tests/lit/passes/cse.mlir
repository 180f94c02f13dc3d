// RUN: tenjit opt %s --passes cse | FileCheck %s

// CHECK-LABEL: @chains(
// CHECK-NEXT: tj.constant
// CHECK-NEXT: tj.mul
// CHECK-NEXT: %[[E:.*]] = "tj.exp"
// CHECK-NEXT: return %[[E]], %[[E]]
func.func @chains(%arg0: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.mul"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.exp"(%1) : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %4 = "tj.mul"(%arg0, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %5 = "tj.exp"(%4) : (tensor<4xf32>) -> tensor<4xf32>
  return %2, %5 : tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @commutative(
// CHECK-NEXT: tj.add
// CHECK-NEXT: return %0, %0
func.func @commutative(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.add"(%arg0, %arg1) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.add"(%arg1, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @not_commutative(
// CHECK-NEXT: tj.sub
// CHECK-NEXT: tj.sub
func.func @not_commutative(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.sub"(%arg0, %arg1) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %1 = "tj.sub"(%arg1, %arg0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @signed_zeros(
// CHECK: dense<0.0
// CHECK: dense<-0.0
func.func @signed_zeros(%arg0: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %1 = "tj.add"(%arg0, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = "tj.constant"() {value = dense<-0.0> : tensor<f32>} : () -> tensor<f32>
  %3 = "tj.add"(%arg0, %2) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return %1, %3 : tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @other_attribute(
// CHECK-NEXT: tj.reduce
// CHECK-NEXT: tj.reduce
func.func @other_attribute(%arg0: tensor<2x2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %0 = "tj.reduce"(%arg0) {axes = array<i64: 0>, kind = "sum"} : (tensor<2x2xf32>) -> tensor<2xf32>
  %1 = "tj.reduce"(%arg0) {axes = array<i64: 1>, kind = "sum"} : (tensor<2x2xf32>) -> tensor<2xf32>
  return %0, %1 : tensor<2xf32>, tensor<2xf32>
}

// -----

// CHECK-LABEL: @other_result_type(
// CHECK-NEXT: tj.cast
// CHECK-NEXT: tj.cast
func.func @other_result_type(%arg0: tensor<4xf32>) -> (tensor<4xi32>, tensor<4xi64>) {
  %0 = "tj.cast"(%arg0) : (tensor<4xf32>) -> tensor<4xi32>
  %1 = "tj.cast"(%arg0) : (tensor<4xf32>) -> tensor<4xi64>
  return %0, %1 : tensor<4xi32>, tensor<4xi64>
}

// -----

// A branch can use what stands before it, and nothing can use what stands inside it.
// CHECK-LABEL: @branches(
// CHECK: %[[E:.*]] = "tj.exp"
// CHECK: scf.if
// CHECK-NEXT: "tj.add"(%[[E]], %[[E]])
// CHECK: else
// CHECK-NEXT: tj.add
// CHECK: }
// CHECK-NEXT: tj.add
func.func @branches(%arg0: tensor<?xf32, #tj.dims<["n"]>>, %x: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %0 = "tj.exp"(%x) : (tensor<f32>) -> tensor<f32>
  %1 = "tj.holds"() {nonzero = "n"} : () -> i1
  %2 = scf.if %1 -> tensor<f32> {
    %3 = "tj.exp"(%x) : (tensor<f32>) -> tensor<f32>
    %4 = "tj.add"(%0, %3) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    scf.yield %4 : tensor<f32>
  } else {
    %3 = "tj.add"(%0, %0) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    scf.yield %3 : tensor<f32>
  }
  %5 = "tj.add"(%0, %0) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %2, %5 : tensor<f32>, tensor<f32>
}
