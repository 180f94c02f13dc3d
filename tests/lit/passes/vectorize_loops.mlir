// RUN: tenjit opt %s --passes vectorize-loops | FileCheck %s

// Each element is read before a later iteration overwrites it.
// CHECK-LABEL: @reads_ahead(
// CHECK-NOT: scf.while
// CHECK: "tj.view"(%arg0) {index = ["i0 + 1"]}
// CHECK: tj.exp{{.*}}tensor<16xf32>
// CHECK: tj.update{{.*}}extents = ["16"], index = ["i0"]
func.func @reads_ahead(%x: tensor<32xf32>) -> tensor<32xf32> {
  %0 = scf.while (%a = %x) : (tensor<32xf32>) -> tensor<32xf32> {
    %1 = "tj.holds"() {nonzero = "1"} : () -> i1
    scf.condition(%1) %a : tensor<32xf32>
  } do {
  ^bb0(%a: tensor<32xf32>):
    %1 = "tj.view"(%a) {index = ["k + 1"]} : (tensor<32xf32>) -> tensor<f32>
    %2 = "tj.exp"(%1) : (tensor<f32>) -> tensor<f32>
    %3 = "tj.update"(%a, %2) {extents = [], index = ["k"]} : (tensor<32xf32>, tensor<f32>) -> tensor<32xf32>
    scf.yield %3 : tensor<32xf32>
  } attributes {tj.iteration = ["k < 16"]}
  return %0 : tensor<32xf32>
}

// -----

// CHECK-LABEL: @recurrence(
// CHECK: scf.while
func.func @recurrence(%x: tensor<32xf32>) -> tensor<32xf32> {
  %0 = scf.while (%a = %x) : (tensor<32xf32>) -> tensor<32xf32> {
    %1 = "tj.holds"() {nonzero = "1"} : () -> i1
    scf.condition(%1) %a : tensor<32xf32>
  } do {
  ^bb0(%a: tensor<32xf32>):
    %1 = "tj.view"(%a) {index = ["k"]} : (tensor<32xf32>) -> tensor<f32>
    %2 = "tj.exp"(%1) : (tensor<f32>) -> tensor<f32>
    %3 = "tj.update"(%a, %2) {extents = [], index = ["k + 1"]} : (tensor<32xf32>, tensor<f32>) -> tensor<32xf32>
    scf.yield %3 : tensor<32xf32>
  } attributes {tj.iteration = ["k < 16"]}
  return %0 : tensor<32xf32>
}
