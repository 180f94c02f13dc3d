// RUN: tenjit opt %s --passes cse,form-scale-bias --locations | FileCheck %s

// A replacement names the source ops that it stands for, and not those that shared a constant.
// CHECK: tj.scale_bias{{.*}} loc(fused["Mul 'a'", "Add 'b'"])
// CHECK: tj.scale_bias{{.*}} loc("Mul 'c'")
func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32> loc("Mul 'a'")
  %1 = "tj.mul"(%x, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32> loc("Mul 'a'")
  %2 = "tj.add"(%1, %0) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32> loc("Add 'b'")
  %3 = "tj.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32> loc("Mul 'c'")
  %4 = "tj.mul"(%y, %3) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32> loc("Mul 'c'")
  return %2, %4 : tensor<4xf32>, tensor<4xf32>
}
