// RUN: tenjit opt %s --passes speculate-branches | FileCheck %s

// The second branch reads an element that may not exist unless it is taken.
// CHECK: scf.while
// CHECK: tj.select
// CHECK: tj.update
// CHECK: scf.if
// CHECK-NEXT: tj.view
func.func @main(%x: tensor<32xf32>, %s: tensor<f32>) -> tensor<32xf32> {
  %0 = scf.while (%a = %x) : (tensor<32xf32>) -> tensor<32xf32> {
    %1 = "tj.holds"() {nonzero = "1"} : () -> i1
    scf.condition(%1) %a : tensor<32xf32>
  } do {
  ^bb0(%a: tensor<32xf32>):
    %odd = "tj.holds"() {nonzero = "k%2"} : () -> i1
    %b = scf.if %odd -> tensor<32xf32> {
      %1 = "tj.update"(%a, %s) {extents = [], index = ["k"]} : (tensor<32xf32>, tensor<f32>) -> tensor<32xf32>
      scf.yield %1 : tensor<32xf32>
    } else {
      scf.yield %a : tensor<32xf32>
    }
    %later = "tj.holds"() {nonzero = "k"} : () -> i1
    %c = scf.if %later -> tensor<32xf32> {
      %1 = "tj.view"(%x) {index = ["k - 1"]} : (tensor<32xf32>) -> tensor<f32>
      %2 = "tj.update"(%b, %1) {extents = [], index = ["k"]} : (tensor<32xf32>, tensor<f32>) -> tensor<32xf32>
      scf.yield %2 : tensor<32xf32>
    } else {
      scf.yield %b : tensor<32xf32>
    }
    scf.yield %c : tensor<32xf32>
  } attributes {tj.iteration = ["k < 32"]}
  return %0 : tensor<32xf32>
}
