// RUN: tenjit opt %s --passes prune-carries | FileCheck %s

// The second carry feeds only itself. The third is not returned, but the first reads it.
// CHECK-LABEL: @carries(
// CHECK: scf.while ({{[^,]*}}, {{[^,]*}}) :
// CHECK-NOT: tj.exp
// CHECK: tj.neg
func.func @carries(%x: tensor<f32>) -> tensor<f32> {
  %0:3 = scf.while (%a = %x, %b = %x, %c = %x) : (tensor<f32>, tensor<f32>, tensor<f32>) -> (tensor<f32>, tensor<f32>, tensor<f32>) {
    %1 = "tj.holds"() {nonzero = "1"} : () -> i1
    scf.condition(%1) %a, %b, %c : tensor<f32>, tensor<f32>, tensor<f32>
  } do {
  ^bb0(%a: tensor<f32>, %b: tensor<f32>, %c: tensor<f32>):
    %1 = "tj.add"(%a, %c) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %2 = "tj.exp"(%b) : (tensor<f32>) -> tensor<f32>
    %3 = "tj.neg"(%c) : (tensor<f32>) -> tensor<f32>
    scf.yield %1, %2, %3 : tensor<f32>, tensor<f32>, tensor<f32>
  } attributes {tj.iteration = ["k < 16"]}
  return %0#0 : tensor<f32>
}

// -----

// CHECK-LABEL: @results(
// CHECK: scf.if {{.*}} -> (tensor<f32>)
// CHECK-NOT: tj.exp
func.func @results(%x: tensor<f32>, %y: tensor<?xf32, #tj.dims<["n"]>>) -> tensor<f32> {
  %0 = "tj.holds"() {nonzero = "n"} : () -> i1
  %1:2 = scf.if %0 -> (tensor<f32>, tensor<f32>) {
    %2 = "tj.exp"(%x) : (tensor<f32>) -> tensor<f32>
    %3 = "tj.neg"(%x) : (tensor<f32>) -> tensor<f32>
    scf.yield %2, %3 : tensor<f32>, tensor<f32>
  } else {
    scf.yield %x, %x : tensor<f32>, tensor<f32>
  }
  return %1#1 : tensor<f32>
}
