// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --check-prefix CPU

// One kernel has all five products: the scores, the cotangents of the weights, and those of q, which
// reads k transposed, of k and of v.
// CPU-LABEL: @attention_gradients_0(
// CPU: llvm.call @microkernel_{{.*}}_stride_1_
// CPU: llvm.call @microkernel_{{.*}}_stride_1_
// CPU: arith.divf
// CPU: llvm.call @microkernel_{{.*}}_stride_32_
// CPU: llvm.store {{.*}}, %out0_ptr
// CPU: llvm.call @microkernel_{{.*}}_stride_1_
// CPU: llvm.call @microkernel_{{.*}}_stride_1_
// CPU: llvm.store {{.*}}, %out0_ptr
func.func @backward(%q: tensor<2x64x32xf32>, %k: tensor<2x48x32xf32>, %v: tensor<2x48x32xf32>, %g: tensor<2x64x32xf32>) -> tensor<2x160x32xf32> {
  %all = "tj.constant"() {value = dense<true> : tensor<i1>} : () -> tensor<i1>
  %bias = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %unlimited = "tj.constant"() {value = dense<0> : tensor<i64>} : () -> tensor<i64>
  %y = "tj.attention_gradients"(%q, %k, %v, %all, %bias, %unlimited, %all, %g) {fill = 0xFFF0000000000000 : f64, scale = 0.25 : f64, zero_nans = false} : (tensor<2x64x32xf32>, tensor<2x48x32xf32>, tensor<2x48x32xf32>, tensor<i1>, tensor<f32>, tensor<i64>, tensor<i1>, tensor<2x64x32xf32>) -> tensor<2x160x32xf32>
  return %y : tensor<2x160x32xf32>
}
