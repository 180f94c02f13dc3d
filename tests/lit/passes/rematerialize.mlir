// RUN: tenjit opt %s --passes rematerialize | FileCheck %s

// CHECK-LABEL: @from_an_input(
// CHECK: %[[A:.*]] = "tj.neg"(%arg0)
// CHECK: %[[B:.*]] = "tj.neg"(%arg0)
// CHECK-DAG: "tj.{{exp|sin}}"(%[[A]])
// CHECK-DAG: "tj.{{exp|sin}}"(%[[B]])
func.func @from_an_input(%arg0: tensor<65536xf32>) -> (tensor<65536xf32>, tensor<65536xf32>) {
  %0 = "tj.neg"(%arg0) : (tensor<65536xf32>) -> tensor<65536xf32>
  %1 = "tj.exp"(%0) : (tensor<65536xf32>) -> tensor<65536xf32>
  %2 = "tj.sin"(%0) : (tensor<65536xf32>) -> tensor<65536xf32>
  return %1, %2 : tensor<65536xf32>, tensor<65536xf32>
}

// -----

// Each reader would load two tensors in place of one.
// CHECK-LABEL: @from_two_inputs(
// CHECK: tj.add
// CHECK-NOT: tj.add
func.func @from_two_inputs(%arg0: tensor<65536xf32>, %arg1: tensor<65536xf32>) -> (tensor<65536xf32>, tensor<65536xf32>) {
  %0 = "tj.add"(%arg0, %arg1) : (tensor<65536xf32>, tensor<65536xf32>) -> tensor<65536xf32>
  %1 = "tj.exp"(%0) : (tensor<65536xf32>) -> tensor<65536xf32>
  %2 = "tj.sin"(%0) : (tensor<65536xf32>) -> tensor<65536xf32>
  return %1, %2 : tensor<65536xf32>, tensor<65536xf32>
}
