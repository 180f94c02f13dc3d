// RUN: tenjit opt %s --passes lower --target x86-64-v3 | FileCheck %s --strict-whitespace --check-prefix CPU
// RUN: tenjit opt %s --passes lower --device cuda --cuda-arch sm_80 | FileCheck %s --check-prefix CUDA

// The scores are never written out whole. One loop over blocks of keys holds both products and the
// online softmax between them, which has one query in each lane. It runs again if a sum overflows.
// CPU-LABEL: @attention_0(
// CPU: {{^  }}{{.*}}scf.while
// CPU: {{^    }}scf.for
// CPU: llvm.call @microkernel_{{.*}}_stride_1_
// CPU-NOT: {{^    [}]}}
// CPU: arith.cmpf ogt, {{.*}} : vector<16xf32>
// CPU-NOT: {{^    [}]}}
// CPU: llvm.call @microkernel_{{.*}}_stride_32_
// CPU: arith.divf
// CPU: llvm.store {{.*}}, %out0_ptr
// CPU-NOT: tasks:
//
// On a GPU, the values are on their way while the scores are computed, the maximum needs only
// shuffles, and the next keys are on their way during the second product.
// CUDA-LABEL: @attention_0(
// CUDA: scf.for {{.*}} iter_args(%carry
// CUDA: cp.async.cg.shared.global.16.s"({{.*}}, %in2_ptr
// CUDA-NOT: wait.group
// CUDA: llvm.intr.fmuladd
// CUDA-NOT: nvvm.barrier0
// CUDA: nvvm.shfl.sync bfly
// CUDA-NEXT: arith.maxnumf
// CUDA: cp.async.cg.shared.global.16.s"({{.*}}, %in1_ptr
// CUDA-NOT: wait.group
// CUDA: llvm.intr.fmuladd
// CUDA-NOT: llvm.func
func.func @prefill(%q: tensor<1x64x32xf32>, %k: tensor<1x512x32xf32>, %v: tensor<1x512x32xf32>) -> tensor<1x64x32xf32> {
  %keep = "tj.constant"() {value = dense<true> : tensor<i1>} : () -> tensor<i1>
  %bias = "tj.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %y = "tj.attention"(%q, %k, %v, %keep, %bias) {fill = 0xFFF0000000000000 : f64, scale = 0.25 : f64, zero_nans = false} : (tensor<1x64x32xf32>, tensor<1x512x32xf32>, tensor<1x512x32xf32>, tensor<i1>, tensor<f32>) -> tensor<1x64x32xf32>
  return %y : tensor<1x64x32xf32>
}
