// RUN: tenjit opt %s --passes forward-stores | FileCheck %s

// CHECK-LABEL: @recurrence(
// CHECK: "tj.view"(%arg0) {index = ["0"]}
// CHECK: ^bb0(%{{.*}}: tensor<32xf32>, [[LAST:%.*]]: tensor<f32>):
// CHECK-NEXT: [[NEXT:%.*]] = "tj.exp"([[LAST]])
// CHECK: scf.yield %{{.*}}, [[NEXT]] :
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

// -----

// The element was stored two iterations before.
// CHECK-LABEL: @further_back(
// CHECK: ^bb0(%{{[a-z0-9]*}}: tensor<32xf32>):
func.func @further_back(%x: tensor<32xf32>) -> tensor<32xf32> {
  %0 = scf.while (%a = %x) : (tensor<32xf32>) -> tensor<32xf32> {
    %1 = "tj.holds"() {nonzero = "1"} : () -> i1
    scf.condition(%1) %a : tensor<32xf32>
  } do {
  ^bb0(%a: tensor<32xf32>):
    %1 = "tj.view"(%a) {index = ["k"]} : (tensor<32xf32>) -> tensor<f32>
    %2 = "tj.exp"(%1) : (tensor<f32>) -> tensor<f32>
    %3 = "tj.update"(%a, %2) {extents = [], index = ["k + 2"]} : (tensor<32xf32>, tensor<f32>) -> tensor<32xf32>
    scf.yield %3 : tensor<32xf32>
  } attributes {tj.iteration = ["k < 16"]}
  return %0 : tensor<32xf32>
}
