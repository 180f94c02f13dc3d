// RUN: tenjit opt %s --passes parallelize-loops | FileCheck %s

// CHECK-LABEL: @halves(
// CHECK: tj.parallel
func.func @halves(%x: tensor<32xf32>) -> tensor<32xf32> {
  %0 = scf.while (%a = %x) : (tensor<32xf32>) -> tensor<32xf32> {
    %1 = "tj.holds"() {nonzero = "1"} : () -> i1
    scf.condition(%1) %a : tensor<32xf32>
  } do {
  ^bb0(%a: tensor<32xf32>):
    %1 = "tj.view"(%a) {index = ["k + 16"]} : (tensor<32xf32>) -> tensor<f32>
    %2 = "tj.exp"(%1) : (tensor<f32>) -> tensor<f32>
    %3 = "tj.update"(%a, %2) {extents = [], index = ["k"]} : (tensor<32xf32>, tensor<f32>) -> tensor<32xf32>
    scf.yield %3 : tensor<32xf32>
  } attributes {tj.iteration = ["k < 16"]}
  return %0 : tensor<32xf32>
}

// -----

// Another thread might overwrite an element before it is read.
// CHECK-LABEL: @reads_ahead(
// CHECK-NOT: tj.parallel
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
