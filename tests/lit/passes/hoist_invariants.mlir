// RUN: tenjit opt %s --passes hoist-invariants | FileCheck %s

// The loop may never run, so the read that a check guards stays in it. That check is made once.
// CHECK-LABEL: @may_not_run(
// CHECK: tj.require{{.*}}"index (n - 1)", zero = "{{.*}}n - 8
// CHECK: tj.exp
// CHECK: scf.while
// CHECK-NOT: tj.require
// CHECK: tj.sqrt
!any = tensor<?xf32, #tj.dims<["n"]>>
func.func @may_not_run(%x: !any, %y: tensor<8xf32>, %s: tensor<f32>) -> tensor<f32> {
  %0 = scf.while (%t = %s) : (tensor<f32>) -> tensor<f32> {
    %1 = "tj.holds"() {nonzero = "1"} : () -> i1
    scf.condition(%1) %t : tensor<f32>
  } do {
  ^bb0(%t: tensor<f32>):
    "tj.require"() {message = "index k", zero = "max(k - 7, 0)"} : () -> ()
    %1 = "tj.exp"(%s) : (tensor<f32>) -> tensor<f32>
    %2 = "tj.view"(%x) {index = ["0"]} : (!any) -> tensor<f32>
    %3 = "tj.sqrt"(%2) : (tensor<f32>) -> tensor<f32>
    %4 = "tj.view"(%y) {index = ["k"]} : (tensor<8xf32>) -> tensor<f32>
    %5 = "tj.sub"(%1, %3) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %6 = "tj.mul"(%5, %t) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %7 = "tj.add"(%6, %4) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    scf.yield %7 : tensor<f32>
  } attributes {tj.iteration = ["k < n"]}
  return %0 : tensor<f32>
}
